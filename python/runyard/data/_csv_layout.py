"""Finds where a CSV file's table starts, and stops where DuckDB would guess without a word.

Left to itself, DuckDB takes a spreadsheet's title for the header, reads a file with one ragged
line as a single column or leaves out all above that line, takes a row for a comment or two
apostrophes for quotes, and picks a reading of 01/02/2024.
"""

from __future__ import annotations

import contextlib
import csv
import glob
import io
import itertools
import re
from collections import Counter
from collections.abc import Iterator, Mapping
from typing import Any

from .._errors import BadInput
from . import _engine, _files
from ._files import File
from ._sql import literal

# Options of DuckDB's `read_csv`.
Layout = dict[str, Any]
# A line's number, and its cells without the space around them.
Row = tuple[int, list[str]]

HEAD_ROWS = 32
# DuckDB guesses from so many.
SNIFFED_ROWS = 20_480
ONE_COLUMN = "for a single column, give a delim that is in no line"
DELIMITERS = ",;\t|"
DIALECT = ("delim", "sep", "quote", "escape", "new_line", "encoding", "compression")
# With one of these, the caller has said which lines hold the table.
SAYS_WHERE = ("skip", "comment", "ignore_errors", "null_padding", "strict_mode")
SAYS_HEADER = ("header", "names", "column_names")
FORMATS = {"dateformat": "DateFormat", "timestampformat": "TimestampFormat"}
SNIFFED = (*DIALECT, *SAYS_WHERE, *SAYS_HEADER, *FORMATS, "all_varchar", "sample_size")


def find(cursor: Any, file: File, given: Mapping[str, Any]) -> Layout:
    """What to add to the caller's options."""
    layout: Layout = {}
    if not any(name in given for name in (*SAYS_WHERE, "encoding", "compression")):
        layout = _table(cursor, file, given)
    check_dates(cursor, file, {**given, **layout})
    return layout


def _sniff(cursor: Any, file: File, options: Mapping[str, Any]) -> dict[str, Any]:
    """Empty if DuckDB cannot read the file. It says why when it is asked to."""
    settings = "".join(
        f", {name} = {literal(options[name])}" for name in SNIFFED if name in options
    )
    try:
        found = cursor.sql(f"from sniff_csv({literal(glob.escape(file.path))}{settings})")
        return dict(zip(found.columns, found.fetchall()[0]))
    except _engine.duckdb.Error:
        return {}


@contextlib.contextmanager
def _text(file: File) -> Iterator[io.TextIOWrapper]:
    system, path = _files.file_system(file.path)
    try:
        stream = system.open_input_stream(path)
        with io.TextIOWrapper(stream, "utf-8-sig", "replace", newline="") as text:
            yield text
    except OSError as error:
        raise BadInput(f"cannot read {file.path}: {error}") from None


def _rows(file: File, delimiter: str) -> Iterator[Row]:
    # Python's limit on the size of a cell only ends the search.
    with _text(file) as text, contextlib.suppress(csv.Error):
        reader = csv.reader(text, delimiter=delimiter)
        yield from ((reader.line_num, [cell.strip() for cell in row]) for row in reader if row)


def _head(file: File, delimiter: str) -> list[Row]:
    return list(itertools.islice(_rows(file, delimiter), HEAD_ROWS))


def _filled(cells: list[str]) -> set[int]:
    return {place for place, cell in enumerate(cells) if cell}


def _table(cursor: Any, file: File, options: Mapping[str, Any]) -> Layout:
    has_delimiter = "delim" in options or "sep" in options
    with _text(file) as text:
        start = text.read(1 << 16)
    if for_excel := re.match(r"sep=(.)[\r\n]", start):
        return {"skip": 1} if has_delimiter else {"skip": 1, "delim": for_excel[1]}
    if not (sniffed := _sniff(cursor, file, options)):
        if "\r\n" in start and re.search(r"(?<!\r)\n", start):
            advice = "save it with one kind, or give strict_mode=False"
            raise BadInput(f"{file.path} has two kinds of line end\n  help: {advice}")
        return {}
    layout: Layout = {}
    if sniffed["Quote"] == "'" and "quote" not in options:
        plain = _sniff(cursor, file, {**options, "quote": '"'})
        if len(plain.get("Columns", ())) == len(sniffed["Columns"]):
            layout, sniffed = {"quote": '"'}, plain
    if len(sniffed["Columns"]) == 1:
        for delimiter in "" if has_delimiter else DELIMITERS:
            _check_widths(file, delimiter)
    elif len(sniffed["Delimiter"]) == 1:
        head = _head(file, sniffed["Delimiter"])
        _check_left_out(file, head, sniffed)
        table = [it for it in head if it[0] > sniffed["SkipRows"] and not _is_comment(it)]
        if table and not any(name in options for name in SAYS_HEADER):
            layout |= _header(file, table, sniffed)
    return layout


def _is_text(sniffed: Mapping[str, Any]) -> bool:
    return all(column["type"] == "VARCHAR" for column in sniffed["Columns"])


def _check_left_out(file: File, head: list[Row], sniffed: Mapping[str, Any]) -> None:
    """What DuckDB would leave out must not look like a part of the table."""
    skipped, width = sniffed["SkipRows"], len(sniffed["Columns"])
    for number, cells in head:
        # One cell right above text may be the header of sentences with commas.
        is_title = len(_filled(cells)) <= 1 and not (number == skipped and _is_text(sniffed))
        if number <= skipped and not is_title and not _is_comment((number, cells)):
            raise BadInput(
                f"{file.path}:{number} has {len(cells)} cell(s), and line {skipped + 1} has {width}"
                f"\n  help: give skip={skipped} if the table starts there; {ONE_COLUMN}"
            )
    if sniffed["Comment"] == "#":
        rows = itertools.dropwhile(_is_comment, _rows(file, sniffed["Delimiter"]))
        for number, cells in filter(_is_comment, itertools.islice(rows, SNIFFED_ROWS)):
            if len(cells) == width:
                advice = "give comment='#' to leave out such lines, or comment='' to keep them"
                raise BadInput(f"{file.path}:{number} may be a row or a comment\n  help: {advice}")


def _is_comment(row: Row) -> bool:
    return row[1][0].startswith("#")


def _check_widths(file: File, delimiter: str) -> None:
    """For a file in which DuckDB has found one column."""
    head = _head(file, delimiter)
    for width, count in Counter(len(cells) for _, cells in head).most_common(1):
        if width == 1 or count <= len(head) / 2:
            return
        for number, cells in _rows(file, delimiter):
            if len(cells) != width:
                raise BadInput(
                    f"{file.path}:{number} has {len(cells)} cell(s) where most lines have {width}\n"
                    f"  help: mend the line, or give delim={delimiter!r} and ignore_errors=True to "
                    f"leave such lines out; {ONE_COLUMN}"
                )


def _header(file: File, table: list[Row], sniffed: Mapping[str, Any]) -> Layout:
    used = set().union(*(_filled(cells) for _, cells in table))
    # pandas gives its index no name.
    named = (place for place, (_, cells) in enumerate(table) if _filled(cells) | {0} >= used)
    place = next(named, None)
    is_text = _is_text(sniffed)
    if not place:
        # A separator at the end of each line hides a header that is above text.
        return {"header": True} if place == 0 and is_text and not sniffed["HasHeader"] else {}
    if not is_text:
        return {}  # Names would have made their columns text.
    number, sizes = table[place][0], [len(_filled(cells)) for _, cells in table[:place]]
    if max(sizes) <= 1 and (len(used) > 2 or 0 in sizes):
        return {"skip": number - 1, "header": True}
    raise BadInput(
        f"{file.path}:{table[0][0]} leaves a column without a name\n  help: give skip={number - 1} "
        f"if the header is line {number}, or else header=True or header=False"
    )


def check_dates(cursor: Any, file: File, options: Mapping[str, Any]) -> None:
    sniffed = _sniff(cursor, file, options)
    for option, key in FORMATS.items():
        guess = sniffed.get(key) or ""
        if option in options or not (parts := re.fullmatch(r"(%[dm])(.)(%[dm])(.*)", guess)):
            continue
        other = parts.expand(r"\3\2\1\4")
        if _sniff(cursor, file, {**options, option: other}).get("Columns") == sniffed["Columns"]:
            raise BadInput(
                f"the dates in {file.path} may have the day or the month first\n"
                f"  help: give {option}={guess!r} or {option}={other!r}"
            )
