"""What CSV and JSON files share: their cells are read as text, and then given checked types."""

from __future__ import annotations

import copy
import glob
import re
import sys
import tempfile
from collections.abc import Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

from .._errors import BadInput
from . import _engine, _hive, _unpacking, _values
from ._files import FILES_AT_ONCE, File
from ._hive import FILE
from ._sources import Source
from ._sql import identifier, literal, no_rows, union
from ._store import token
from ._values import Conversion, Reading

# Types are found in all the rows of an input up to this size, and else in each file's first rows.
WHOLE_BYTES, SAMPLE_ROWS = 16 << 20, 20_480
TOO_LONG = re.compile(r'Maximum line size of|"maximum_object_size" of')
MOST_RECORD_BYTES = 1 << 30
IS_DUCKDB_1 = _engine.version().startswith("1.")
# DuckDB does not notice that such a file was cut short.
UNCHECKED = ("zstd", "gzip") if IS_DUCKDB_1 else ("zstd",)
SKIPPED = {"file": "VARCHAR", "line": "BIGINT", "record": "VARCHAR", "reason": "VARCHAR"}
# These options are not passed on to DuckDB's reader.
OWN = ("filename", "union_by_name", "ignore_errors", "compression", "skip_empty_rows")
OWN_OR_HIVE = (*OWN, "hive_partitioning", "hive_types", "hive_types_autocast")


def say(message: str) -> None:
    sys.stderr.write(f"runyard: {message}\n")


class TextFiles(Source):
    """Each partition is read with the types of all, though its own rows would suggest others."""

    # Each column's type, and the columns whose types the caller gave.
    types: dict[str, str]
    chosen: set[str]
    # The longest record that the reader has room for, and the options that say it.
    record_bytes = 0
    size_options: Sequence[str] = ()
    # How the caller gives a column's type.
    advice = ""
    # In place of its rows, it gives the records that `ignore_errors` leaves out.
    gives_skipped = False

    def __init__(self, paths: Any, schema: Any, options: Mapping[str, Any]) -> None:
        settings = dict(options)
        if schema is not None:
            if not isinstance(schema, Mapping) or not schema:
                advice = "give each column's type, as in {'id': 'bigint', 'text': 'varchar'}"
                raise BadInput(f"the schema is {schema!r:.80}\n  help: {advice}")
            settings["columns"] = {name: str(kind) for name, kind in schema.items()}
        if settings.pop("store_rejects", False):
            settings["ignore_errors"] = True
        self.skips = bool(settings.get("ignore_errors"))
        super().__init__(paths, bool(settings.pop("recursive", False)), settings)

    def content(self) -> object:
        return super().content(), self.gives_skipped

    def of_skipped(self) -> TextFiles:
        other = copy.copy(self)
        other.gives_skipped = True
        return other

    def options(self) -> dict[str, Any]:
        return {name: it for name, it in self.given.items() if name not in OWN_OR_HIVE}

    def learn(self, error: str) -> bool:
        is_given = any(name in self.given for name in self.size_options)
        if is_given or not TOO_LONG.search(error) or self.record_bytes >= MOST_RECORD_BYTES:
            return False
        self.record_bytes *= 2
        return True

    def _look_inside(self) -> None:
        self.types = dict(self.given.get("columns", {}))
        self.chosen = set(self.types)
        files = [file for file in self.files if file.size]
        with self.connect() as database, tempfile.TemporaryDirectory() as scratch:
            while True:
                try:
                    self._examine(database, files, Path(scratch))
                    self.types = {k: str(database.type(v)) for k, v in self.types.items()}
                    break
                except _engine.duckdb.Error as error:
                    if not self.learn(str(error)):
                        said = self.corrected(_engine.brief(error)).replace(scratch, "")
                        what = ", ".join(self.patterns[:3])
                        raise BadInput(f"cannot read {what}: {said}") from None
        if not self.types:
            advice = "give a schema, if no rows are expected"
            raise BadInput(f"{self.files[0].path} is empty\n  help: {advice}")

    def _examine(self, database: Any, files: list[File], scratch: Path) -> None:
        """Sets `types`, if the caller has not."""
        raise NotImplementedError

    def _cells(self, files: Sequence[File], cursor: Any, scratch: Path) -> list[str]:
        """Selects of the files' text, with the columns of `_beside`."""
        raise NotImplementedError

    def _all_cells(self, file: File, cursor: Any, scratch: Path) -> tuple[str, str]:
        """A table of the file's text, and a select of the records that could not be parsed."""
        raise NotImplementedError

    def _text_types(self, cursor: Any) -> dict[str, str]:
        return dict.fromkeys(self.types, "VARCHAR")

    def _conversion(self, name: str, kind: Any) -> Conversion:
        raise NotImplementedError

    def _reading(self, name: str, **options: Any) -> Reading:
        return Reading(name in self.chosen, {**self.given, **options})

    def _codec(self, file: File) -> str | None:
        return _unpacking.codec_of(file.path, self.given.get("compression"))

    def _readable(self, file: File, scratch: Path) -> tuple[str, str]:
        """A path and its compression, both as DuckDB takes them."""
        codec = self._codec(file)
        if codec is None or codec in _unpacking.IN_DUCKDB:
            return glob.escape(file.path), codec or "uncompressed"
        copy = _unpacking.place_of_copy(file.path, scratch)
        if not copy.exists():
            _unpacking.unpack(file.path, codec, copy)
        return glob.escape(str(copy)), "uncompressed"

    def _beside(self, file: File) -> str:
        """The columns that come from its path."""
        values = _hive.values(file.path)
        return "".join(
            f", {literal(values[key])}::varchar as {identifier(FILE + key)}" for key in self.hive
        )

    def _settle(
        self, database: Any, cells: Mapping[File, str], tried: dict[str, list[str]]
    ) -> None:
        """Gives each column the first of its types that changes no value, or else text."""
        is_small = sum(file.size * (5 if self._codec(file) else 1) for file in cells) <= WHOLE_BYTES
        rows = self.given.get("sample_size", -1 if is_small else SAMPLE_ROWS)
        limit = "" if rows < 0 else f" limit {int(rows)}"
        absent = no_rows(dict.fromkeys(tried, "VARCHAR"))

        def misfits(tests: str, select: str) -> list[Any]:
            sample = union([absent, f"from ({select}){limit}"])
            with database.cursor() as cursor:
                return list(cursor.execute(f"select {tests} from ({sample})").fetchall()[0])

        with ThreadPoolExecutor(FILES_AT_ONCE) as threads:
            while tried:
                self.types |= {name: kinds[0] for name, kinds in tried.items()}
                each = (self._conversion(name, database.type(self.types[name])) for name in tried)
                tests = ", ".join(f"bool_or(not ({it.fits}))" for it in each)
                found = zip(*threads.map(misfits, [tests] * len(cells), cells.values()))
                failed = [name for name, in_files in zip(tried, found) if any(in_files)]
                self.types |= dict.fromkeys(failed, "VARCHAR")
                tried = {name: tried[name][1:] for name in failed if tried[name][1:]}

    def selects(self, files: Sequence[File], cursor: Any, scratch: Path) -> list[str]:
        if not (files := [file for file in files if file.size]):
            return []
        for file in files:
            if (codec := self._codec(file)) in UNCHECKED:
                _unpacking.check_whole(file.path, str(codec))
        converted = {k: self._conversion(k, cursor.type(v)) for k, v in self.types.items()}
        absent = no_rows(self._text_types(cursor))
        if self.skips:
            parts = [self._sift(file, cursor, scratch, absent, converted) for file in files]
            if self.gives_skipped:
                return [skipped for _, skipped in parts]
            cells = [kept for kept, _ in parts]
        else:
            cells = self._cells(files, cursor, scratch)
        aliases = {name: f"__value{place}__" for place, name in enumerate(converted)}
        values = ", ".join(f"{it.value} as {aliases[name]}" for name, it in converted.items())
        columns = {k: self._checked(k, it.named(aliases[k])) for k, it in converted.items()}
        for key, kind in self.hive.items():
            name, text = self._named(key), identifier(FILE + key)
            kind = self.types.get(name, kind)
            value = f"{text}::{kind}"
            if name in self.types or key in self.given.get("hive_types", {}):
                fits = Reading(True, {}).scalar(text, cursor.type(kind)).fits
                said = literal(f" is in a folder whose {key!r} is no {kind}")
                value = f"case when {fits} then {value} else error({FILE} || {said}) end"
            if name in columns and not self.trusts_paths():
                agreed = _hive.agreed(name, f"({columns[name]})", text)
                value = f"coalesce(if(({columns[name]}) is not null, {agreed}, null), {value})"
            columns[name] = value
        columns |= dict.fromkeys(self.file_column(), FILE)
        listed = ", ".join(f"{value} as {identifier(name)}" for name, value in columns.items())
        return [f"select {listed} from (select *, {values} from ({union([absent, *cells])}))"]

    def _named(self, key: str) -> str:
        return next((name for name in self.types if name.lower() == key.lower()), key)

    def file_column(self) -> list[str]:
        name = self.given.get("filename")
        return [name if isinstance(name, str) else "filename"] if name else []

    def _misfit(self, name: str) -> str:
        start = literal(f"the column {name!r} has '")
        end = literal(f"', which is no {self.types[name]}")
        return f"{start} || left({identifier(name)}::varchar, 80) || {end}"

    def _checked(self, name: str, conversion: Conversion) -> str:
        if conversion.fits == "true" or self.skips:
            return conversion.value
        advice = "give it a type that holds this" if name in self.chosen else self.advice
        advice = f"\n  help: {advice}, or give ignore_errors=True to skip such records"
        message = f"{FILE} || ': ' || {self._misfit(name)} || {literal(advice)}"
        return f"case when {conversion.fits} then {conversion.value} else error({message}) end"

    def _sift(
        self, file: File, cursor: Any, scratch: Path, absent: str, columns: Mapping[str, Conversion]
    ) -> tuple[str, str]:
        """Selects of the file's good text, and of its bad records."""
        table, unparsed = self._all_cells(file, cursor, scratch)
        cells = union([absent, f"from {table}"])
        reasons = (f"when not ({it.fits}) then {self._misfit(k)}" for k, it in columns.items())
        reason = f"case {' '.join(reasons)} end"
        record = f"to_json(struct_pack({', '.join(map(identifier, columns))}))::varchar"
        misfits = f"select null, {record}, {reason} from ({cells}) where {reason} is not null"
        skipped = f"skipped_{token()}"
        ((count,),) = cursor.execute(
            f"create temp table {skipped} as select {literal(file.path)} as file, line::bigint as "
            f"line, record, why as reason from (({unparsed}) union all ({misfits})) "
            "t(line, record, why)"
        ).fetchall()
        if count and not self.gives_skipped:
            say(f"skipped {count} bad record(s) of {file.path}; skipped_records() has them")
        return f"from ({cells}) where {reason} is null", f"from {skipped}"

    def template(self) -> str:
        if self.gives_skipped:
            return no_rows(SKIPPED)
        hive = {key: kind for key, kind in self.hive.items() if self._named(key) not in self.types}
        return no_rows({**self.types, **hive, **dict.fromkeys(self.file_column(), "VARCHAR")})


def types_to_try(guesses: Sequence[str]) -> list[str]:
    """For a column to which DuckDB gives those types in one file or another."""
    guessed = {"HUGEINT" if it in ("UBIGINT", "UHUGEINT", "BIGNUM") else it for it in guesses}
    guessed |= {"TIMESTAMP" for it in guesses if it.startswith("TIMESTAMP")}
    return [kind for family in _values.FAMILIES if guessed & set(family) for kind in family]
