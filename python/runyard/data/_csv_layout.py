"""Finds a CSV file's dialect and where its table starts, as options of DuckDB's reader.

Left to itself, DuckDB takes a title for the header, a row for a comment and two apostrophes for
quotes, and reads a file with one ragged line as a single column or leaves out all above that line.
"""

from __future__ import annotations

import contextlib
import csv
import io
import itertools
import re
from collections import Counter
from collections.abc import Callable, Mapping
from typing import Any

from .._errors import BadInput

# Options of DuckDB's `read_csv`.
Layout = dict[str, Any]
# A line's number, and its cells without the space around them.
Row = tuple[int, list[str]]

HEAD_ROWS = 1000
# Dialects that are tried where the usual quotes fail, each after a sign of it in the text.
UNUSUAL = {
    r'\\"': {"quote": '"', "escape": "\\"},
    r'(?m)^"[^\t\n]*\t|\t"': {"quote": "", "escape": "", "delim": "\t"},
    r"(?m)(^|[,;\t|])'": {"quote": "'", "escape": "'"},
}
ONE_COLUMN = "for a single column, give a delim that is in no line"
NUMBER = re.compile(r"-?\d[\d.,:/ -]*")


def head(start: str, layout: Layout) -> list[Row]:
    """The first rows of the table."""
    delimiter, skip = layout["delim"].replace("\\t", "\t"), layout.get("skip", 0)
    lines = itertools.islice(io.StringIO(start, newline=""), skip, None)
    quote = layout.get("quote", '"') or None
    reader = csv.reader(
        (line.replace(delimiter, "\x1f") for line in lines),
        delimiter="\x1f",
        quotechar=quote,
        quoting=csv.QUOTE_MINIMAL if quote else csv.QUOTE_NONE,
    )
    rows, number = [], skip + 1
    with contextlib.suppress(csv.Error):  # Python's limit on a cell only ends the search.
        for row in itertools.islice(reader, HEAD_ROWS):
            if row:
                rows.append((number, [cell.replace("\x1f", delimiter).strip() for cell in row]))
            number = skip + reader.line_num + 1
    return rows


def _width(rows: list[Row]) -> int:
    """That of most rows, and of the later ones in a tie."""
    widths = Counter(len(cells) for _, cells in reversed(rows) if not cells[0].startswith("#"))
    return widths.most_common(1)[0][0] if widths else 1


def dialect(start: str, given: Layout, sniff: Callable[[Layout], Mapping[str, Any]]) -> Layout:
    """`start` is the file's first text. `sniff` gives nothing where DuckDB cannot read it."""
    layout = {"comment": "", **given}
    if for_excel := re.match(r"sep=(.)[\r\n]", start):
        layout = {"skip": 1, "delim": for_excel[1], **layout}
    quote = given.get("quote", '"')
    usual = {"quote": quote, "escape": quote, **layout}
    others = [{**it, **layout} for sign, it in UNUSUAL.items() if re.search(sign, start)]
    if "delim" in layout and not others:
        return usual
    for tried in [usual, *others]:
        # Among commas, a stray quote is more likely damage than text.
        is_plausible = tried["quote"] or tried.get("delim") != ","
        if is_plausible and len((found := sniff(tried)).get("Columns", ())) > 1:
            return {"delim": found["Delimiter"], **tried}
    widths = {it: _width(head(start, {**layout, "delim": it})) for it in ",;\t|"}
    return {"delim": max(widths, key=widths.__getitem__), **usual}


def _filled(cells: list[str]) -> set[int]:
    return {place for place, cell in enumerate(cells) if cell}


def table_start(path: str, rows: list[Row], *, may_have_title: bool) -> Layout:
    """Leaves out titles and comments, and nothing that looks like a part of the table."""
    width = _width(rows)
    wide = [it for it in rows if len(it[1]) == width and not re.match("# ", it[1][0])]
    if not wide:
        return {}
    first = wide[0]
    used = set().union(*(_filled(cells) for _, cells in wide))
    # pandas gives its index no name.
    named = next((it for it in wide if _filled(it[1]) | {0} >= used), first)
    if may_have_title and named != first and not any(map(NUMBER.fullmatch, named[1])):
        sizes = [len(_filled(cells)) for _, cells in wide[: wide.index(named)]]
        has_numbers = any(NUMBER.fullmatch(it) for _, cells in wide for it in cells)
        is_data = any(map(NUMBER.fullmatch, first[1]))
        if not is_data and max(sizes) <= 1 and (len(used) > 2 or 0 in sizes or has_numbers):
            first = named
        elif not is_data:
            raise BadInput(
                f"{path}:{first[0]} leaves a column without a name\n  help: give skip="
                f"{named[0] - 1} if the header is line {named[0]}, or else header=True or False"
            )
    above = rows[: rows.index(first)]
    is_text = not any(NUMBER.fullmatch(it) for _, cells in wide for it in cells)
    if above and len(_filled(above[-1][1])) == width > 1:
        advice = f"give skip={above[-1][0] - 1} for a header, or comment='#'"
        raise BadInput(f"{path}:{above[-1][0]} may be a header or a comment\n  help: {advice}")
    for number, cells in (it for it in above if not it[1][0].startswith("#")):
        # One cell right above text may be the header of sentences with commas.
        is_header = len(cells) == 1 and number + 1 == first[0] and is_text
        # A title stands above a header, and is no number.
        is_record = any(cells) and any(map(NUMBER.fullmatch, [*cells, *first[1]]))
        if len(_filled(cells)) > 1 or is_header or is_record:
            raise BadInput(
                f"{path}:{number} has {len(cells)} cell(s), and line {first[0]} has {width}\n"
                f"  help: give skip={first[0] - 1} if the table starts there, and names=[...] too "
                f"if line {number} is a header that lacks a name; {ONE_COLUMN}"
            )
    return {"skip": first[0] - 1}
