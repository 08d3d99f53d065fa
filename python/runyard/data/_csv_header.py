"""Whether a CSV file has a header, where DuckDB would guess wrongly."""

from __future__ import annotations

import csv
import io
import re

from .._errors import BadInput
from . import _csv_layout
from ._csv_layout import NUMBER, Layout, Row
from ._hive import FILE

NAME = re.compile(r"(?!(?i:true|false|nan|inf)$)[^\W\d].*")
YEAR = re.compile(r"(19|20)\d\d")


def has_only_names(rows: list[Row]) -> bool:
    """Of the first row. DuckDB misses a header that has an empty cell, or is above ragged lines."""
    used = {place for _, cells in rows for place, it in enumerate(cells) if it}
    words = [it for place, it in enumerate(rows[0][1]) if place in used and (it or place)]
    return bool(words) and all(map(NAME.fullmatch, words))


def as_written(start: str, layout: Layout, names: list[str]) -> list[str]:
    """DuckDB's `names` have lost the spaces around them."""
    delimiter = layout["delim"].replace("\\t", "\t")
    cells = next(csv.reader(io.StringIO(start, newline=""), delimiter=delimiter[0]), [])
    return cells if len(cells) == len(names) == len(set(filter(None, cells))) else names


def is_doubtful(rows: list[Row], *, is_header: bool) -> bool:
    """Of DuckDB's guess. One word above numbers makes a header to it, and numbers make a row."""
    first = rows[0][1]
    if is_header:
        starts = [cells[0] for _, cells in rows]
        return len(rows) > 1 and all(map(NUMBER.fullmatch, starts)) and not YEAR.match(first[0])
    # As pandas writes a table with an index, and a pivot.
    is_counted = any(first[1:] == [str(n + it) for n in range(len(first) - 1)] for it in (0, 1))
    is_labelled = not NUMBER.fullmatch(first[0]) and len(first) > (3 if first[0] else 2)
    return (is_counted and is_labelled) or _may_have_numbers_for_names(rows)


def _may_have_numbers_for_names(rows: list[Row]) -> bool:
    """Whether the first row's numbers are years, or the columns' places, and later ones are not."""
    first, below = rows[0][1], [cells for _, cells in rows[1:] if len(cells) == len(rows[0][1])]
    places = [place for place, cell in enumerate(first) if NUMBER.fullmatch(cell)]
    numbers, values = [first[n] for n in places], [it[n] for it in below for n in places]
    if len(numbers) > 1 and numbers == list(map(str, range(len(numbers)))):
        return any("." in it for it in values)
    are_years = bool(values) and all(map(YEAR.fullmatch, numbers))
    return are_years and 2 * sum(bool(YEAR.fullmatch(it)) for it in values) < len(values)


def in_file(start: str, layout: Layout, schema: list[str], keys: set[str]) -> list[str]:
    """The schema's names, without those `keys` of its folders that the file lacks."""
    rows = _csv_layout.head(start, layout) if keys else []
    words = [cell.lower() for cell in rows[0][1]] if rows else []
    own = [name for name in schema if name.lower() in words or name.lower() not in keys]
    is_enough = len(own) == len(words) or all(name.lower() in words for name in own)
    return own if own and is_enough else schema


def by_schema(path: str, start: str, layout: Layout, schema: list[str]) -> tuple[Layout, list[str]]:
    """The layout with its header, and the name of each column of the file.

    smallpond expects no header, and DuckDB would guess one in any file of text.
    """
    names = {name.lower(): name for name in schema}
    rows = _csv_layout.head(start, layout)
    rows = [it for it in rows if not it[1][0].startswith(layout["comment"] or "\n")]
    # Decimal commas may split some rows, but no header.
    if len(schema) > 1 and rows and len(rows[0][1]) == 1 and len(rows[-1][1]) != len(schema):
        for other in (it for it in ",;\t|" if rows[0][1][0].count(it) >= len(schema) - 1):
            fault = f"{path} has {other!r} between its cells, and not {layout['delim']!r}"
            raise BadInput(f"{fault}\n  help: give delim={other!r}")
    if not rows or not layout.get("header", True):
        return {"header": False, **layout}, schema
    for place, (number, cells) in enumerate(rows):
        words = [cell.lower() for cell in cells]
        if all(words.count(name) == 1 for name in names) and (len(names) > 1 or not place):
            skip = {"skip": number - 1} if place else {}
            columns = [names.get(it, f"{FILE}{n}") for n, it in enumerate(words)]
            return {**layout, **skip, "header": True}, columns
        if sum(map(bool, cells)) > 1 or any(map(NUMBER.fullmatch, cells)):
            break
    words = [cell.lower() for cell in rows[0][1]]
    known = [word for word in words if word in names]
    is_moved = any(word in names and word != name for word, name in zip(words, names))
    is_text = not any(map(NUMBER.fullmatch, words))
    is_header = len(set(known)) > len(names) / 2 or (bool(known) and is_text)
    if is_moved if layout.get("header") else is_header:
        missing = next((names[it] for it in names if it not in known), known[0])
        raise BadInput(
            f"the header of {path} does not have the column {missing!r} once\n  help: "
            "use its names in the schema, or give header=False and skip=1 to go by position; "
            "if that line is a row, give only header=False"
        )
    return {"header": False, **layout}, schema
