"""JSON files as a source."""

from __future__ import annotations

import glob
import itertools
import json
import re
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import pyarrow as pa

from .._errors import BadInput
from . import _engine, _unpacking
from ._files import S3, File
from ._hive import FILE
from ._sql import call, identifier, literal
from ._store import token
from ._text import IS_DUCKDB_1, TextFiles, say, types_to_try
from ._unpacking import BadLine
from ._values import Conversion, Reading

# DuckDB would make these of strings, and keep the quotes of a string that is among numbers.
GUESSED = ("uuid", "time", "date", "timestamp", "timestamp with time zone", "timestamp_ns")
AS_TEXT = dict.fromkeys((*GUESSED, "timestamptz_ns", "varchar", "null", '"null"'), "VARCHAR")
# Types that it may give to values that they do not hold. Version 1 takes 2**63 for a BIGINT.
DOUBTFUL = ("double", "date", "time", *["bigint"] * IS_DUCKDB_1)
# Its options for finding types.
FINDING = ("sample_size", "maximum_depth", "field_appearance_threshold", "map_inference_threshold")
AT_LINE = re.compile(
    r'in file "(?P<path>.*?)",( at byte \d+)? in (?P<unit>line|record/value) (?P<line>\d+)'
)


class JsonFiles(TextFiles):
    function, suffixes = "read_json", (".json", ".jsonl", ".ndjson")
    record_bytes, size_options = 16 << 20, ("maximum_object_size",)
    advice = "give a schema, or sample_size=-1 to find the types in all rows"
    # Some file has what DuckDB cannot parse, so it reads copies.
    needs_repair = False
    # Lists of floats are several times slower as text, which only numbers above 2**53 need.
    has_large_numbers = False
    # Columns whose types, as DuckDB found them, may have changed a value.
    doubtful: Sequence[str] = ()

    def learn(self, error: str) -> bool:
        if not self.needs_repair and re.search("Malformed JSON.*(surrogate|byte order)", error):
            self.needs_repair = True
            return True
        if not self.has_large_numbers and re.search("which is no .*DOUBLE", error):
            self.has_large_numbers = True
            return True
        return super().learn(error)

    def corrected(self, error: str) -> str:
        """DuckDB counts no blank lines, and in a syntax error one record too many."""
        found = AT_LINE.search(error)
        files = [it for it in self.files if found and it.path.removeprefix(S3) in found["path"]]
        if not found or not files:
            return error
        file, count = max(files, key=lambda it: len(it.path)), int(found["line"])
        is_malformed = "Malformed" in error
        if found["unit"] == "line":
            with _unpacking.opened(file.path, self._codec(file)) as stream:
                filled = (it for it in enumerate(stream, 1) if it[1].strip())
                near = list(itertools.islice(filled, max(count - 2, 0), count))
            near = [it for it in near if not _is_json(it[1])][:1] if is_malformed else near
            place = f" in line {near[-1][0]}" if near else ""
        else:
            place = f" in record {count - is_malformed}"
        return f'{error[: found.start()]}in file "{file.path}"{place}{error[found.end() :]}'

    def _repair(self, file: File, scratch: Path) -> tuple[str, list[BadLine]]:
        copy = _unpacking.place_of_copy(file.path, scratch / "repaired")
        lines, bad = _unpacking.repair_json(file.path, self._codec(file), copy, skips=self.skips)
        if lines and self.is_surveyed:
            say(f"{lines} line(s) of {file.path} have half of a surrogate pair, read as U+FFFD")
        return glob.escape(str(copy)), bad

    def _readable(self, file: File, scratch: Path) -> tuple[str, str]:
        if self.needs_repair or self.skips:
            return self._repair(file, scratch)[0], "uncompressed"
        return super()._readable(file, scratch)

    def _call(self, paths: Sequence[str], compression: str, **more: Any) -> str:
        options = {"maximum_object_size": self.record_bytes, **self.options(), **more}
        if "columns" in more:
            options = {name: it for name, it in options.items() if name not in FINDING}
        return call("read_json", paths, compression=compression, hive_partitioning=False, **options)

    def _examine(self, database: Any, files: list[File], scratch: Path) -> None:
        if self.chosen or not files:
            return
        paths = {file: self._readable(file, scratch) for file in files}
        for file, (path, codec) in paths.items():
            # One call finds the types of all, and tells each one's compression by its name.
            if codec != {".gz": "gzip", ".zst": "zstd"}.get(Path(path).suffix, "uncompressed"):
                copy = _unpacking.place_of_copy(file.path, scratch)
                _unpacking.unpack(file.path, self._codec(file), copy)
                paths[file] = glob.escape(str(copy)), "uncompressed"
        # A key that a sample lacks would be dropped without a word.
        everything = [path for path, _ in paths.values()]
        whole = self._call(everything, "auto_detect", sample_size=-1, union_by_name=True)
        relation = database.sql(f"from {whole}")
        found = dict(zip(relation.columns, relation.types))
        self.types = {name: _engine.retyped(kind, AS_TEXT) for name, kind in found.items()}

        def cells(names: Sequence[str], types: Mapping[str, str] | None = None) -> dict[File, str]:
            columns = types or dict.fromkeys(names, "VARCHAR")
            return {
                file: f"from {self._call([path], codec, columns=columns)}"
                for file, (path, codec) in paths.items()
            }

        for name in (name for name in found if _may_be_renamed(name, found)):
            values = f"select 1 from ({{}}) where {identifier(name)} is not null limit 1"
            selects = (values.replace("{}", it, 1) for it in cells([name]).values())
            if not any(database.sql(select).fetchall() for select in selects):
                raise BadInput(
                    f"{', '.join(self.patterns[:3])} has a key that is empty, or differs from "
                    f"another only in case; DuckDB would call it {name!r}\n  help: give a schema "
                    "with the keys that you need, or {'json': 'json'} and records=False"
                )

        def overflows(names: Sequence[str]) -> bool:
            try:
                for select in cells(names, {it: self.types[it] for it in names}).values():
                    database.sql(f"select count(columns(*)) {select}").fetchall()
            except _engine.duckdb.InvalidInputException as error:
                return bool(re.search(r"to numerical: \d{19}", str(error)))
            return False

        nested = [k for k, v in found.items() if v.id != "bigint" and "BIGINT" in str(v)]
        if IS_DUCKDB_1 and nested and overflows(nested):
            for name in [it for it in nested if overflows([it])]:
                self.types[name] = _engine.retyped(found[name], {**AS_TEXT, "bigint": "HUGEINT"})
        tried = {
            name: types_to_try([str(kind)])
            for name, kind in found.items()
            if kind.id.startswith(DOUBTFUL) and list(found) != ["json"]
        }
        if tried := {name: kinds for name, kinds in tried.items() if kinds}:
            self.doubtful = list(tried)
            self._settle(database, cells(list(tried)), tried)

    def _reading(self, name: str, **options: Any) -> Reading:
        reading = super()._reading(name, **options)
        # Where it chose the types, DuckDB has seen every value.
        native: tuple[str, ...] = ("boolean", "bigint", "ubigint", "hugeint")
        if reading.is_chosen:
            native = () if self.skips else ("float", "double", "boolean")
        elif not self.skips and not self.has_large_numbers:
            native += ("double",)
        return reading._replace(native=("varchar", *native))

    def _conversion(self, name: str, kind: Any) -> Conversion:
        reading = self._reading(name)
        convert = reading.scalar if name in self.doubtful else reading.convert
        return convert(identifier(name), kind)

    def _text_types(self, cursor: Any) -> dict[str, str]:
        types = {k: self._reading(k).as_text(cursor.type(v)) for k, v in self.types.items()}
        return types | dict.fromkeys(self.doubtful, "VARCHAR")

    def _has_objects(self, file: File) -> bool:
        with _unpacking.opened(file.path, self._codec(file)) as stream:
            return bool(re.match(rb"(\xef\xbb\xbf)?\s*(\[\s*)?\{", stream.read(4096)))

    def _select(self, cursor: Any, files: Sequence[File], paths: Sequence[str], codec: str) -> str:
        more: dict[str, Any] = {"columns": self._text_types(cursor)}
        if list(self.types) == ["json"] and not self.chosen:
            more["auto_detect"] = True  # Only it knows whether that is a key, or the whole value.
        elif len(self.types) == 1 and "records" not in self.given and self._has_objects(files[0]):
            more["records"] = "true"  # One other value would make each object the column's text.
        if len(files) > 1:
            more["filename"] = FILE
        name = "" if len(files) > 1 else f", {literal(files[0].path)} as {FILE}"
        return f"select *{name}{self._beside(files[0])} from {self._call(paths, codec, **more)}"

    def _cells(self, files: Sequence[File], cursor: Any, scratch: Path) -> list[str]:
        paths = {file: self._readable(file, scratch) for file in files}

        def likeness(file: File) -> tuple[str, object]:
            path, codec = paths[file]
            return codec, self._beside(file) if path == glob.escape(file.path) else file

        runs = ((codec, list(run)) for (codec, _), run in itertools.groupby(files, likeness))
        return [self._select(cursor, run, [paths[it][0] for it in run], how) for how, run in runs]

    def _all_cells(self, file: File, cursor: Any, scratch: Path) -> tuple[str, str]:
        path, bad = self._repair(file, scratch)
        lines, schema = f"lines_{token()}", {"l": pa.int64(), "r": pa.string(), "w": pa.string()}
        rows = pa.Table.from_pylist([dict(zip(schema, it)) for it in bad], pa.schema(schema))
        cursor.register(lines, _engine.Scannable(rows.schema, lambda: iter(rows.to_batches())))
        return f"({self._select(cursor, [file], [path], 'uncompressed')})", f"from {lines}"


def _is_json(line: bytes) -> bool:
    try:
        json.loads(line)
    except ValueError:
        return False
    return True


def _may_be_renamed(name: str, found: dict[str, Any]) -> bool:
    """Whether it looks like what DuckDB calls a key that it cannot use, and has values."""
    base = re.fullmatch(r"(.*)_\d+", name)
    is_twin = bool(base and any(it != base[1] and it.lower() == base[1].lower() for it in found))
    has_values = str(found[name]) not in ("JSON", '"NULL"')
    return is_twin or (has_values and bool(re.fullmatch(r"C\d+", name)))
