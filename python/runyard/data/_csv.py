"""CSV files as a source. Each may have its own dialect, and its own order of columns."""

from __future__ import annotations

import functools
import re
from collections.abc import Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

from .._errors import BadInput
from . import _csv_layout, _engine, _hive, _unpacking
from ._csv_layout import NUMBER, Layout, Row
from ._files import File
from ._sources import BY_NAME, FILES_AT_ONCE
from ._sql import call, identifier, literal
from ._store import token
from ._text import FILE, TOO_LONG, TextFiles, types_to_try
from ._values import Conversion

START_BYTES = 256 << 10
ALIASES = {"sep": "delim", "delimiter": "delim", "column_names": "names"}
ALIASES |= dict.fromkeys(("dtypes", "column_types"), "types")
FORMATS = {"dateformat": "DateFormat", "timestampformat": "TimestampFormat"}
# Options that only the sniffer gets. The reader is told what it has found, and gives text.
FINDING = (*FORMATS, "names", "types", "all_varchar", "auto_type_candidates", "normalize_names")
NOT_DIALECT = (*FINDING, "columns", "auto_detect", "sample_size", "decimal_separator", "thousands")
DECIMAL_COMMA = re.compile(r"-?\d+(\.\d{3})*(,\d+)?")
INFINITIES = ("inf", "-inf")
NAME = r"(?!(?i:true|false|nan|inf)$)[^\W\d].*"


class CsvFiles(TextFiles):
    function, suffixes = "read_csv", (".csv", ".tsv")
    record_bytes, size_options = 2 << 20, ("max_line_size", "maximum_line_size", "buffer_size")
    advice = "give types={COLUMN: TYPE}, or sample_size=-1 to find the types in all rows"

    def __init__(self, paths: Any, schema: Any, options: Mapping[str, Any]) -> None:
        super().__init__(paths, schema, {ALIASES.get(k, k): v for k, v in options.items()})

    def _dialect(self, file: File, cursor: Any, scratch: Path) -> tuple[Layout, str]:
        """Also the file's first text."""
        with _unpacking.opened(file.path, self._codec(file)) as stream:
            data = stream.read(START_BYTES)
        encoding = self.given.get("encoding", "utf-8")
        start = data.decode(encoding, "replace").removeprefix("\ufeff")
        given = {name: it for name, it in self.options().items() if name not in NOT_DIALECT}
        # Within quotes, a line may end as it likes.
        ends = set(re.findall("\r?\n", re.sub(r'"[^"]*("|\Z)', "", start)))
        if len(ends) > 1 and given.get("strict_mode", True):
            advice = "save it with one kind, or give strict_mode=False"
            raise BadInput(f"{file.path} has two kinds of line end\n  help: {advice}")

        def sniff(layout: Layout) -> dict[str, Any]:
            try:
                return self._sniff(file, cursor, scratch, layout)
            except _engine.duckdb.Error as error:
                if TOO_LONG.search(str(error)):
                    raise
                return {}

        layout = _csv_layout.dialect(start, given, sniff)
        if layout["delim"] in ("\t", r"\t") and layout["quote"] == '"' and "quote" not in given:
            _csv_layout.check_quotes(file.path, start)
        return layout, start

    def _call(self, function: str, file: File, scratch: Path, options: Layout) -> str:
        path, codec = self._readable(file, scratch)
        if self.record_bytes > CsvFiles.record_bytes:
            size = self.record_bytes
            options = {"max_line_size": size, "buffer_size": 4 * size, **options}
        return call(function, path, compression=codec, **options)

    def _sniff(self, file: File, cursor: Any, scratch: Path, options: Layout) -> dict[str, Any]:
        found = cursor.sql(f"from {self._call('sniff_csv', file, scratch, options)}")
        return dict(zip(found.columns, found.fetchall()[0]))

    def _examine(self, database: Any, files: list[File], scratch: Path) -> None:
        # For each file, how it is read, and each column's type as DuckDB would guess it.
        self.found: dict[File, tuple[Layout, dict[str, str]]] = {}
        self.formats: dict[str, str] = {}
        has_schema = "columns" in self.given
        has_dates = any(it.lower().startswith(("date", "timestamp")) for it in self.types.values())
        if not files or (has_schema and not has_dates):
            return
        with ThreadPoolExecutor(FILES_AT_ONCE) as threads:
            found = threads.map(lambda file: self._guess(file, database.cursor(), scratch), files)
            self.found = {file: it for file, it in zip(files, found) if it[1]}
        self._choose_formats(database, scratch)
        if has_schema:
            return
        guesses: dict[str, list[str]] = {}
        spellings: dict[str, str] = {}
        first = next(iter(self.found), None)
        for file, (layout, columns) in self.found.items():
            named = {spellings.setdefault(k.lower(), k): kind for k, kind in columns.items()}
            self.found[file] = layout, named
            odd = (set(named) ^ set(guesses or named)) - set(_hive.values(file.path))
            if first and odd and not self.given.get("union_by_name"):
                both = f"{file.path} and {first.path}"
                raise BadInput(f"only one of {both} has the column {min(odd)!r}{BY_NAME}")
            for name, kind in named.items():
                guesses.setdefault(name, []).append(kind)
        chosen = self.given.get("types", {})
        chosen = chosen if isinstance(chosen, Mapping) else dict(zip(guesses, chosen))
        chosen = {spellings.get(name.lower(), name): str(kind) for name, kind in chosen.items()}
        self.types, self.chosen = dict.fromkeys(guesses, "VARCHAR") | chosen, set(chosen)
        tried = {k: types_to_try(v) for k, v in guesses.items() if k not in chosen}
        lenient = {"ignore_errors": True} if self.skips else {}
        cells = {it: self._select(it, database, scratch, **lenient) for it in self.found}
        self._settle(database, cells, {name: kinds for name, kinds in tried.items() if kinds})

    def _guess(self, file: File, cursor: Any, scratch: Path) -> tuple[Layout, dict[str, str]]:
        if "columns" in self.given:
            layout, names = self._by_schema(file, cursor, scratch)
            return layout, {name: self.types.get(name, "").upper() for name in names}
        layout, start = self._dialect(file, cursor, scratch)
        if not start.strip():
            return layout, {}
        if "skip" not in self.given and not layout["comment"] and "null_padding" not in layout:
            may_have_title = "header" not in self.given and "names" not in self.given
            rows = _csv_layout.head(start, layout)
            layout |= _csv_layout.table_start(file.path, rows, may_have_title=may_have_title)
        layout.setdefault("skip", 0)
        rows = _csv_layout.head(start, layout)
        self._check_cells(file, rows, layout)
        options = {**self.options(), **layout, "ignore_errors": True}
        options.pop("sample_size", None)
        if rows and "header" not in options and "names" not in options:
            # DuckDB misses a header that has an empty cell, or that is above ragged lines.
            used = {place for _, cells in rows for place, it in enumerate(cells) if it}
            words = [it for place, it in enumerate(rows[0][1]) if place in used and (it or place)]
            if words and all(re.fullmatch(NAME, it) for it in words):
                options["header"] = True
        sniffed = self._sniff(file, cursor, scratch, options)
        layout["header"] = sniffed["HasHeader"]
        is_guessed = rows and "header" not in options and "names" not in options
        if is_guessed and not layout["header"] and _csv_layout.may_be_header(rows):
            raise BadInput(
                f"{file.path}:{rows[0][0]} may be a header or a row\n"
                "  help: give header=True or header=False"
            )
        # To DuckDB, an infinity among numbers is text.
        infinite = {n for _, cells in rows[1:] for n, it in enumerate(cells) if it in INFINITIES}
        infinite = set() if self.given.get("all_varchar") else infinite
        columns = enumerate(sniffed["Columns"])
        return layout, {it["name"]: "DOUBLE" if n in infinite else it["type"] for n, it in columns}

    def _check_cells(self, file: File, rows: list[Row], layout: Layout) -> None:
        if "skip_empty_rows" not in self.given:
            for number, _ in (it for it in rows[1:] if len(it[1]) > 1 and not any(it[1])):
                advice = "give skip_empty_rows=True, or False to read such lines as rows of nulls"
                raise BadInput(f"{file.path}:{number} has only empty cells\n  help: {advice}")
        settled = ("decimal_separator", "thousands", "all_varchar", "types")
        if layout["delim"] == "," or any(name in self.given for name in settled):
            return
        for cells in zip(*(cells for _, cells in rows[1:] if len(cells) == len(rows[0][1]))):
            example = next((cell for cell in cells if "," in cell), None)
            if example and all(DECIMAL_COMMA.fullmatch(cell) for cell in cells if cell):
                raise BadInput(
                    f"{file.path} has numbers with a comma, such as {example}\n  help: give "
                    "decimal_separator=',' or thousands=',', or decimal_separator='.' for text"
                )

    def _choose_formats(self, database: Any, scratch: Path) -> None:
        """All files have the same order of day and month, which some date must tell."""
        wanted = [option for option in FORMATS if option not in self.given]
        possible: dict[str, tuple[File, set[str]]] = {}
        for file, (layout, columns) in self.found.items():
            if not any(it.startswith(("DATE", "TIMES")) for it in columns.values()):
                continue
            sniff = functools.partial(self._sniff, file, database, scratch)
            sniffed = sniff(options := {**layout, "ignore_errors": True})
            for option in wanted:
                guess = sniffed[FORMATS[option]] or ""
                parts = re.fullmatch(r"(%[dm])(.)(%[dm])(.%Y.*)", guess)
                if not parts:
                    continue
                forms = {guess, parts.expand(r"\3\2\1\4")}
                forms = {
                    it
                    for it in forms
                    if it == guess
                    or sniff({**options, option: it})["Columns"] == sniffed["Columns"]
                }
                possible[option] = file, forms & possible.get(option, (file, forms))[1]
        for option, (file, forms) in possible.items():
            if len(forms) > 1:
                advice = " or ".join(f"{option}={form!r}" for form in sorted(forms))
                raise BadInput(
                    f"the dates in {file.path} may have the day or the month first\n"
                    f"  help: give {advice}"
                )
            self.formats |= dict(zip([option], forms))

    def _by_schema(self, file: File, cursor: Any, scratch: Path) -> tuple[Layout, list[str]]:
        """smallpond expects no header, and DuckDB would guess one in any file of text."""
        layout, start = self._dialect(file, cursor, scratch)
        names = {name.lower(): name for name in self.types}
        rows = _csv_layout.head(start, layout)
        rows = [it for it in rows if not it[1][0].startswith(layout["comment"] or "\n")]
        if not rows or not layout.get("header", True):
            return {"header": False, **layout}, list(self.types)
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
                f"the header of {file.path} does not have the column {missing!r} once\n  help: "
                "use its names in the schema, or give header=False and skip=1 to go by position; "
                "if that line is a row, give only header=False"
            )
        return {"header": False, **layout}, list(self.types)

    def _conversion(self, name: str, kind: Any) -> Conversion:
        reading, cell = self._reading(name, **self.formats), identifier(name)
        if kind.id not in ("list", "array", "struct", "map"):
            return reading.scalar(cell, kind)
        parts = f"try_cast({cell} as {reading.as_text(kind)})"
        value, fits = reading.convert(parts, kind)
        return Conversion(value, f"({cell} is null or {parts} is not null) and {fits}")

    def _select(self, file: File, cursor: Any, scratch: Path, **more: Any) -> str:
        layout, names = self.found.get(file) or self._by_schema(file, cursor, scratch)
        options = {**layout, **more, "columns": dict.fromkeys(names, "VARCHAR")}
        options |= {"auto_detect": False, "hive_partitioning": False}
        select = f"from {self._call('read_csv', file, scratch, options)}"
        if self.given.get("skip_empty_rows"):
            select += f" where coalesce({', '.join(map(identifier, names))}) is not null"
        beside = self._beside(file) if self.is_surveyed else ""
        return f"select *, {literal(file.path)} as {FILE}{beside} {select}"

    def selects(self, files: Sequence[File], cursor: Any, scratch: Path) -> list[str]:
        with_rows = [file for file in files if file in self.found or "columns" in self.given]
        return super().selects(with_rows, cursor, scratch)

    def _cells(self, files: Sequence[File], cursor: Any, scratch: Path) -> list[str]:
        return [self._select(file, cursor, scratch) for file in files]

    def _all_cells(self, file: File, cursor: Any, scratch: Path) -> tuple[str, str]:
        table = f"cells_{token()}"
        rejects = {"rejects_table": f"{table}_bad", "rejects_scan": f"{table}_scan"}
        select = self._select(file, cursor, scratch, store_rejects=True, **rejects)
        cursor.execute(f"create temp table {table} as {select}")
        reasons = f"select distinct left(error_message, 100) from {table}_bad"
        for (reason,) in cursor.sql(reasons).fetchall():
            if TOO_LONG.search(reason):  # It is no bad record, and the reader needs more room.
                raise _engine.duckdb.InvalidInputException(f"{file.path}: {reason}")
        text = "trim(any_value(csv_line), chr(10) || chr(13))"
        return (
            table,
            f"select line, {text}, min(error_message) from {table}_bad group by 1 order by 1",
        )
