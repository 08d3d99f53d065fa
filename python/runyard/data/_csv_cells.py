"""Refuses the rows of a CSV file that have two readings, until an option settles which is meant."""

from __future__ import annotations

import re
from collections.abc import Mapping
from typing import Any

from .._errors import BadInput
from ._csv_layout import Layout, Row
from ._sql import identifier, literal

DECIMAL_COMMA = re.compile(r"-?\d+([.\s]\d{3})*(,\d+)?")
FOR_EMPTY_ROWS = "\n  help: give skip_empty_rows=True, or False to read such lines as rows of nulls"
FOR_QUOTES = "\n  help: give quote='' if quotes are ordinary text, or else quote='\"'"


def check_first_rows(path: str, rows: list[Row], layout: Layout, given: Mapping[str, Any]) -> None:
    if "skip_empty_rows" not in given:
        for number, _ in (it for it in rows[1:] if len(it[1]) > 1 and not any(it[1])):
            raise BadInput(f"{path}:{number} has only empty cells{FOR_EMPTY_ROWS}")
    settled = ("decimal_separator", "thousands", "all_varchar", "types")
    if layout["delim"] == "," or any(name in given for name in settled):
        return
    for cells in zip(*(cells for _, cells in rows[1:] if len(cells) == len(rows[0][1]))):
        example = next((cell for cell in cells if "," in cell), None)
        if example and all(DECIMAL_COMMA.fullmatch(cell) for cell in cells if cell):
            raise BadInput(
                f"{path} has numbers with a comma, such as {example}\n  help: give "
                "decimal_separator=',' or thousands=',', or decimal_separator='.' for text"
            )


def where(path: str, names: list[str], layout: Layout, given: Mapping[str, Any]) -> str:
    """A clause for the reader's select, which sees every row of the file."""
    cells, cases = list(map(identifier, names)), []
    if layout["delim"] in ("\t", r"\t") and layout["quote"] and "quote" not in given:
        start = literal(f"{path} has a quote that joins lines which look like whole rows, before: ")
        joins = (
            f"when {_has_whole_rows(it, n, len(cells))} then {it}" for n, it in enumerate(cells)
        )
        joined = f"case {' '.join(joins)} end"
        said = f"{start} || left(split_part({joined}, chr(10), 1), 80) || {literal(FOR_QUOTES)}"
        has_lines = f"contains(concat({', '.join(cells)}), chr(10))"
        cases.append(f"when if({has_lines}, {joined} is not null, false) then error({said})")
    is_empty = " and ".join(f"coalesce({cell}, '') = ''" for cell in cells)
    if given.get("skip_empty_rows"):
        cases.append(f"when {is_empty} then false")
    elif "skip_empty_rows" not in given and len(cells) > 1:
        said = literal(f"a line of {path} has only empty cells{FOR_EMPTY_ROWS}")
        cases.append(f"when {is_empty} then error({said})")
    return f" where case {' '.join(cases)} else true end" if cases else ""


def _has_whole_rows(cell: str, place: int, width: int) -> str:
    """Many programs that write tabs quote nothing, so two stray quotes would merge their lines."""
    before, after, row = (f"repeat(chr(9), {it})" for it in (place, width - 1 - place, width - 1))
    filled = rf"regexp_replace({cell}, '\n(\r?\n)+', chr(10), 'g')"
    tabs = rf"{before} || regexp_replace({filled}, '[^\t\n]+', '', 'g') || {after} || chr(10)"
    return f"if(contains({cell}, chr(10)), replace({tabs}, {row} || chr(10), '') = '', false)"
