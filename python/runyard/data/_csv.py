"""CSV files as a source. Each may have its own dialect, and its own order of columns."""

from __future__ import annotations

import functools
import re
from collections.abc import Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

from .._errors import BadInput
from . import _csv_cells, _csv_header, _csv_layout, _engine, _hive, _unpacking
from ._csv_layout import Layout
from ._destination import OURS, Destination
from ._files import FILES_AT_ONCE, File
from ._hive import FILE
from ._sources import BY_NAME
from ._sql import call, identifier, literal
from ._store import token
from ._text import OWN_OR_HIVE, TOO_LONG, TextFiles, types_to_try
from ._values import Conversion

START_BYTES = 256 << 10
ALIASES = {"sep": "delim", "delimiter": "delim", "column_names": "names"}
ALIASES |= dict.fromkeys(("dtypes", "column_types"), "types")
FORMATS = {"dateformat": "DateFormat", "timestampformat": "TimestampFormat"}
# Options that only the sniffer gets. The reader is told what it has found, and gives text.
FINDING = (*FORMATS, "names", "types", "all_varchar", "auto_type_candidates", "normalize_names")
NOT_DIALECT = (*FINDING, *OWN_OR_HIVE, "columns", "auto_detect", "sample_size")
NOT_DIALECT += ("decimal_separator", "thousands")
INFINITIES = ("inf", "-inf")


class CsvFiles(TextFiles):
    function, suffixes = "read_csv", (".csv", ".tsv")
    record_bytes, size_options = 2 << 20, ("max_line_size", "maximum_line_size", "buffer_size")
    advice = "give types={COLUMN: TYPE}, or sample_size=-1 to find the types in all rows"

    def __init__(self, paths: Any, schema: Any, options: Mapping[str, Any]) -> None:
        super().__init__(paths, schema, {ALIASES.get(k, k): v for k, v in options.items()})

    def _settings(self, file: File) -> dict[str, Any]:
        """In a file of `write_csv`, an empty row is one of nulls, and every quote is meant."""
        known: dict[str, Any] = {"skip_empty_rows": False, "quote": '"', "skip": 0}
        known = {**known, **self.dialects[file]} if file in self.dialects else {}
        if self.given.get("skip"):
            known.pop("header", None)
        return {**({"delim": ","} if "columns" in self.given else {}), **known, **self.given}

    def _find_dialects(self, files: list[File]) -> None:
        """Those that `write_csv` has noted need no guess."""
        self.dialects: dict[File, dict[str, Any]] = {}
        noted: dict[tuple[str, int], dict[str, Any]] = {}
        searched = set()
        for file in filter(_is_ours, files):
            folder, _, name = file.path.rpartition("/")
            if (name, file.size) not in noted and folder not in searched:
                searched.add(folder)
                noted |= Destination(folder).dialects()
            self.dialects[file] = noted.get((name, file.size), {})

    def corrected(self, error: str) -> str:
        """Without DuckDB's list of all its settings."""
        return re.sub(r"(?s)\n(\n  file = [^\n]*)\n  delimiter = .*", r"\1", error)

    def _dialect(self, file: File, cursor: Any, scratch: Path) -> tuple[Layout, str]:
        """Also the file's first text."""
        with _unpacking.opened(file.path, self._codec(file)) as stream:
            data = stream.read(START_BYTES)
        encoding = self.given.get("encoding", "utf-8")
        start = data.decode(encoding, "replace").removeprefix("\ufeff")
        given = {k: v for k, v in self._settings(file).items() if k not in NOT_DIALECT}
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

        return _csv_layout.dialect(start, given, sniff), start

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
        self._find_dialects(files)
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
        if (
            "skip" not in self._settings(file)
            and not layout["comment"]
            and "null_padding" not in layout
        ):
            may_have_title = "header" not in self.given and "names" not in self.given
            rows = _csv_layout.head(start, layout)
            layout |= _csv_layout.table_start(file.path, rows, may_have_title=may_have_title)
        layout.setdefault("skip", 0)
        rows = _csv_layout.head(start, layout)
        _csv_cells.check_first_rows(file.path, rows, layout, self._settings(file))
        options = {**self.options(), **layout, "ignore_errors": True}
        options.pop("sample_size", None)
        is_open = bool(rows) and "header" not in options and "names" not in options
        if is_open and _csv_header.has_only_names(rows):
            options["header"] = True
        sniffed = self._sniff(file, cursor, scratch, options)
        layout["header"] = sniffed["HasHeader"]
        if is_open and _csv_header.is_doubtful(rows, is_header=layout["header"]):
            advice = "give header=True or header=False"
            raise BadInput(f"{file.path}:{rows[0][0]} may be a header or a row\n  help: {advice}")
        # To DuckDB, an infinity among numbers is text.
        infinite = {n for _, cells in rows[1:] for n, it in enumerate(cells) if it in INFINITIES}
        infinite = set() if self.given.get("all_varchar") else infinite
        names = [it["name"] for it in sniffed["Columns"]]
        is_renamed = "names" in self.given or self.given.get("normalize_names")
        if self.dialects.get(file) and layout["header"] and not (is_renamed or layout["skip"]):
            names = _csv_header.as_written(start, layout, names)
        columns = enumerate(zip(names, sniffed["Columns"]))
        return layout, {k: "DOUBLE" if n in infinite else it["type"] for n, (k, it) in columns}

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
        layout, start = self._dialect(file, cursor, scratch)
        keys = _hive.values(file.path) if self.given.get("hive_partitioning", True) else {}
        names = _csv_header.in_file(start, layout, list(self.types), set(map(str.lower, keys)))
        return _csv_header.by_schema(file.path, start, layout, names)

    def _has_only_ours(self) -> bool:
        return all(map(_is_ours, self.files))

    def _conversion(self, name: str, kind: Any) -> Conversion:
        reading, cell = self._reading(name, **self.formats), identifier(name)
        # Some programs quote every cell, also that of a missing number.
        if kind.id not in ("varchar", "blob") and (reading.is_chosen or not self._has_only_ours()):
            cell = f"nullif({cell}, '')"
        if kind.id not in ("list", "array", "struct", "map"):
            return reading.scalar(cell, kind)
        parts = f"try_cast({cell} as {reading.as_text(kind)})"
        value, fits = reading.convert(parts, kind)
        return Conversion(value, f"({cell} is null or {parts} is not null) and {fits}")

    def _select(self, file: File, cursor: Any, scratch: Path, **more: Any) -> str:
        layout, names = self.found.get(file) or self._by_schema(file, cursor, scratch)
        options = {**layout, **more, "columns": dict.fromkeys(names, "VARCHAR")}
        options |= {"auto_detect": False, "hive_partitioning": False}
        options.setdefault("allow_quoted_nulls", "nullstr" in options)
        select = f"from {self._call('read_csv', file, scratch, options)}"
        select += _csv_cells.where(file.path, list(names), layout, self._settings(file))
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


def _is_ours(file: File) -> bool:
    return bool(OURS.fullmatch(file.path.rpartition("/")[2]))
