"""Input files: what the caller learns of them, and the SQL that reads them."""

from __future__ import annotations

import copy
import glob
from collections.abc import Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import pyarrow as pa

from .._errors import BadInput
from . import _arrow, _engine, _files
from ._files import S3, File
from ._sql import column_or_expression, literal

FILES_AT_ONCE = 16
BY_NAME = "\n  help: union_by_name=True takes the columns of all files"


class Source:
    """It is listed at once, and looked into when a frame that needs it is first planned."""

    function = ""
    suffixes: Sequence[str] = ()
    # Of each file, where that is known without reading it.
    rows: list[int] | None = None
    # The most parts into which it can be split without reading anything twice.
    parts = 0

    def __init__(self, paths: Any, recursive: bool, settings: Mapping[str, Any]) -> None:
        given = list(paths) if isinstance(paths, (list, tuple, set)) else [paths]
        if not given:
            raise BadInput(f"{self.function} is given no paths\n  help: give at least one")
        self.patterns, self.recursive = [_files.absolute(path) for path in given], recursive
        for name in settings:
            if not name.isidentifier():
                raise BadInput(f"{self.function} has no option {name!r}")
        self.given = dict(settings)
        self._list()

    def listed_again(self) -> Source:
        other = copy.copy(self)
        other._list()
        return other

    def _list(self) -> None:
        self.files = _files.find(self.patterns, self.suffixes, recursive=self.recursive)
        self.settings, self.is_surveyed = dict(self.given), False

    def content(self) -> object:
        return self.function, self.files, self.given

    def survey(self) -> None:
        if self.is_surveyed:
            return
        self.parts = len(self.files)
        self._look_inside()
        # Left to itself, DuckDB would find other types in each partition's paths.
        if "hive_partitioning" not in self.given:
            hive = {}
            if any("=" in file.path for file in self.files):
                own = self._describe(self.files[:1], hive_partitioning=False)
                hive = {k: v for k, v in self._describe(self.files).items() if k not in own}
                hive = {k: v for k, v in hive.items() if f"/{k}=" in self.files[0].path}
            self.settings["hive_partitioning"] = bool(hive)
            if hive:
                self.settings["hive_types"] = hive
        self.is_surveyed = True

    def _look_inside(self) -> None:
        raise NotImplementedError

    def _describe(self, files: Sequence[File], **more: Any) -> dict[str, str]:
        with self.connect() as database:
            return self._describe_in(database, files, **more)

    def connect(self) -> Any:
        database = _engine.connect()
        if any(pattern.startswith(S3) for pattern in self.patterns):
            _engine.reach_s3(database)
        return database

    def _describe_in(self, database: Any, files: Sequence[File], **more: Any) -> dict[str, str]:
        try:
            relation = database.cursor().sql(f"from {self.call(files, **more)}")
            return dict(zip(relation.columns, map(str, relation.types)))
        except _engine.duckdb.Error as error:
            what = files[0].path if len(files) == 1 else ", ".join(self.patterns[:3])
            said = str(error).partition("\n\nLINE 1:")[0]
            raise BadInput(f"cannot read {what}: {said}") from None

    def call(self, files: Sequence[File], **more: Any) -> str:
        # DuckDB takes each path for a pattern.
        paths = literal([glob.escape(file.path) for file in files])
        settings = {**self.settings, **more}.items()
        return f"{self.function}({paths}{''.join(f', {k} = {literal(v)}' for k, v in settings)})"

    def selects(self, files: Sequence[File], cursor: Any) -> list[str]:
        """Their union is the rows of those files."""
        return [f"from {self.call(files)}"]

    def template(self) -> str | None:
        """No rows, with the columns of all files. None if each file has just those."""
        return None

    def projection(self, columns: Sequence[str]) -> str:
        return "*"


class ParquetFiles(Source):
    function, suffixes = "read_parquet", (".parquet", ".pq", ".parq")

    def __init__(self, paths: Any, recursive: bool, columns: Any, union_by_name: bool) -> None:
        self.columns = [columns] if isinstance(columns, str) else list(columns or [])
        # As in smallpond, files need only agree on the columns that are read.
        self.may_differ = union_by_name or bool(self.columns)
        self.is_by_name = union_by_name
        super().__init__(paths, recursive, {})

    def content(self) -> object:
        return super().content(), self.columns, self.is_by_name

    def _look_inside(self) -> None:
        # The first file with each schema.
        kinds: dict[bytes, tuple[File, Any]] = {}
        self.rows, self.parts = [], 0
        with ThreadPoolExecutor(FILES_AT_ONCE) as threads:
            for file, (schema, rows, groups) in zip(self.files, threads.map(_footer, self.files)):
                kinds.setdefault(schema.serialize().to_pybytes(), (file, schema))
                self.rows.append(rows)
                self.parts += groups
        self.examples = [file for file, _ in kinds.values()]
        names = {name.lower() for _, schema in kinds.values() for name in schema.names}
        self.has_row_numbers = "file_row_number" in names
        if len(kinds) > 1:
            self.settings["union_by_name"] = True
            if not self.is_by_name:
                self._compare(list(kinds.values()))

    def _compare(self, kinds: list[tuple[File, Any]]) -> None:
        """DuckDB would drop a later file's other columns, and round its numbers."""
        wanted = {name.lower() for name in self.columns}
        seen: dict[str, tuple[File, Any]] = {}
        for file, schema in kinds:
            odd = set(map(str.lower, schema.names)) ^ set(map(str.lower, kinds[0][1].names))
            if odd and not self.may_differ:
                both = f"{file.path} and {kinds[0][0].path}"
                raise BadInput(f"only one of {both} has the column {min(odd)!r}{BY_NAME}")
            for name, kind in zip(map(str.lower, schema.names), schema.types):
                if wanted and name not in wanted:
                    continue
                first, known = seen.get(name, (file, kind))
                try:
                    wider = _arrow.unify([pa.schema([(name, it)]) for it in (known, kind)]).types[0]
                except pa.ArrowException:
                    raise BadInput(
                        f"the column {name!r} is {kind} in {file.path}, and {known} in "
                        f"{first.path}\n  help: union_by_name=True converts both to one type"
                    ) from None
                seen[name] = (first if wider == known else file, wider)

    def template(self) -> str | None:
        return f"from {self.call(self.examples)} limit 0" if len(self.examples) > 1 else None

    def some_rows(self, file: File, start: int, stop: int) -> str:
        if self.has_row_numbers:  # The file's own column hides DuckDB's.
            return f"from {self.call([file])} limit {stop - start} offset {start}"
        return f"from {self.call([file])} where file_row_number between {start} and {stop - 1}"

    def projection(self, columns: Sequence[str]) -> str:
        chosen = (it if it == "*" else column_or_expression(it, columns) for it in self.columns)
        # An expression may have an alias, which cannot be in parentheses.
        return ", ".join(it[1:-1] if it.startswith("(") else it for it in chosen) or "*"


def _footer(file: File) -> tuple[Any, int, int]:
    import pyarrow.parquet as pq

    system, path = _files.file_system(file.path)
    try:
        with system.open_input_file(path) as opened:
            footer = pq.read_metadata(opened)
        return _arrow.bare(footer.schema.to_arrow_schema()), footer.num_rows, footer.num_row_groups
    except (OSError, pa.ArrowException) as error:
        raise BadInput(f"cannot read {file.path} as Parquet: {error}") from None


class TextFiles(Source):
    """Each partition is read with the types of all, though its own rows would suggest others."""

    types: dict[str, str]

    def __init__(self, paths: Any, schema: Any, options: Mapping[str, Any]) -> None:
        settings = dict(options)
        if schema is not None:
            if not isinstance(schema, Mapping) or not schema:
                advice = "give each column's type, as in {'id': 'bigint', 'text': 'varchar'}"
                raise BadInput(f"the schema is {schema!r:.80}\n  help: {advice}")
            settings["columns"] = {name: str(kind) for name, kind in schema.items()}
        super().__init__(paths, bool(settings.pop("recursive", False)), settings)

    def _look_inside(self) -> None:
        if "columns" not in self.given:
            self._infer([file for file in self.files if file.size] or self.files)

    def _infer(self, files: list[File]) -> None:
        raise NotImplementedError


class JsonFiles(TextFiles):
    function, suffixes = "read_json", (".json", ".jsonl", ".ndjson")

    def _infer(self, files: list[File]) -> None:
        # A key that a sample lacks would be dropped without a word.
        whole = {"sample_size": -1, "union_by_name": True, **self.given, "hive_partitioning": False}
        self.settings["columns"] = self._describe(files, **whole)
