"""Input files: what the caller learns of them, and the SQL that reads them."""

from __future__ import annotations

import copy
import glob
import itertools
import re
import socket
import threading
import time
from collections.abc import Collection, Iterable, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

import pyarrow as pa

from .._errors import BadInput
from . import _arrow, _durations, _engine, _files, _hive
from ._files import FILES_AT_ONCE, S3, File
from ._sql import call, checked_cast, column_or_expression, identifier, no_rows

# S3 and some file systems keep whole seconds.
CLOCK_STEP = 10**9
BY_NAME = "\n  help: union_by_name=True takes the columns of all files"

_surveying = threading.Lock()


class Source:
    """It is listed at once, and looked into when a frame that needs it is first planned."""

    function = ""
    suffixes: Sequence[str] = ()
    # Of each file, where that is known without reading it.
    rows: list[int] | None = None
    # The most parts into which it can be split without reading anything twice.
    parts = 0
    # The types of the columns that its folders' names give.
    hive: dict[str, str]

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

    def without(self, names: Collection[str]) -> Source:
        other = copy.copy(self)
        other.files = [it for it in self.files if it.path.rpartition("/")[2] not in names]
        other.is_surveyed = False
        return other

    def _list(self) -> None:
        self.listed_at = time.time_ns()
        self.files = _files.find(self.patterns, self.suffixes, recursive=self.recursive)
        self.is_surveyed = False

    def check_unchanged(self, files: Sequence[File]) -> list[File]:
        """The plan rests on the rows and columns that they had. Returns them as they are here."""
        found = []
        for file, now in zip(files, _files.as_they_are_now(files)):
            if now is None:
                raise OSError(_absence(file.path))
            # A node may have its own copy, which was made later than the original.
            is_newer = now.modified > max(file.modified, self.listed_at - CLOCK_STEP)
            if is_newer or now.size != file.size:
                raise OSError(f"{file.path} has changed since it was listed\n  help: read it again")
            found.append(now)
        return found

    def content(self) -> object:
        return self.function, self.files, self.given

    def survey(self) -> None:
        with _surveying:  # Frames of two threads may share it.
            if not self.is_surveyed:
                self._survey()

    def _survey(self) -> None:
        self.parts = len(self.files)
        self._look_inside()
        # Left to itself, DuckDB would find other types in each partition's paths.
        hive = _hive.types([file.path for file in self.files])
        if not self.given.get("hive_partitioning", True):
            hive = {}
        if not self.given.get("hive_types_autocast", True):
            hive = dict.fromkeys(hive, "VARCHAR")
        self.hive = {key: self.given.get("hive_types", {}).get(key, it) for key, it in hive.items()}
        self.is_surveyed = True

    def _look_inside(self) -> None:
        raise NotImplementedError

    def trusts_paths(self) -> bool:
        """Whether a folder's name overrules a column of that name in the files."""
        return bool(self.given.get("hive_partitioning"))

    def learn(self, error: str) -> bool:
        """Whether it now reads its files in a way that may avoid that error of DuckDB's."""
        return False

    def corrected(self, error: str) -> str:
        """DuckDB's message, where that would mislead."""
        return error

    def connect(self) -> Any:
        database = _engine.connect()
        if any(pattern.startswith(S3) for pattern in self.patterns):
            _engine.reach_s3(database)
        return database

    def selects(self, files: Sequence[File], cursor: Any, scratch: Path) -> list[str]:
        """Their union is the rows of those files. They may need what it puts in `scratch`."""
        raise NotImplementedError

    def template(self) -> str:
        """No rows, with the columns of all files."""
        raise NotImplementedError

    def projection(self, columns: Sequence[str]) -> str:
        return "*"


class ParquetFiles(Source):
    function, suffixes = "read_parquet", (".parquet", ".pq", ".parq")

    def __init__(
        self, paths: Any, recursive: bool, columns: Any, union_by_name: bool, hive: bool | None
    ) -> None:
        self.columns = [columns] if isinstance(columns, str) else list(columns or [])
        # As in smallpond, files need only agree on the columns that are read.
        self.may_differ = union_by_name or bool(self.columns)
        self.is_by_name = union_by_name
        super().__init__(paths, recursive, {} if hive is None else {"hive_partitioning": hive})

    def content(self) -> object:
        return super().content(), self.columns, self.is_by_name

    def _look_inside(self) -> None:
        # The first file with each schema.
        kinds: dict[bytes, tuple[File, Any]] = {}
        self.rows, self.parts = [], 0
        self.example_of: dict[File, File] = {}
        with ThreadPoolExecutor(FILES_AT_ONCE) as threads:
            for file, (schema, rows, groups) in zip(self.files, threads.map(_footer, self.files)):
                first, _ = kinds.setdefault(schema.serialize().to_pybytes(), (file, schema))
                self.example_of[file] = first
                self.rows.append(rows)
                self.parts += groups
        self.examples = [file for file, _ in kinds.values()]
        self.names = [{it.lower(): it for it in schema.names} for _, schema in kinds.values()]
        self.has_row_numbers = any("file_row_number" in names for names in self.names)
        for file, schema in kinds.values():
            self._check_digits(file, schema)
        # For each example, its columns with durations.
        self.durations = {
            file: _durations.among(self._chosen(schema)) for file, schema in kinds.values()
        }
        # For each example, its columns with nanoseconds.
        self.fine = {
            file: pa.schema(it for it in self._chosen(schema) if "[ns" in str(it.type))
            for file, schema in kinds.values()
        }
        # For each example, the columns that need a checked cast.
        self.casts: dict[File, dict[str, tuple[str, str]]] = {}
        self.types: dict[str, str] = {}
        if len(kinds) > 1:
            if not self.is_by_name:
                self._compare(list(kinds.values()))
            self._find_common_types()

    def _chosen(self, schema: Any) -> list[Any]:
        chosen = " ".join(self.columns).lower() or "*"
        return [it for it in schema if "*" in chosen or it.name.lower() in chosen]

    def _check_nanoseconds(self, file: File, rows: range | None = None) -> None:
        """pandas writes such types for any time, so only the values can tell."""

        def is_cut(kind: Any) -> bool:
            return not pa.types.is_duration(kind) and _engine.drops_nanoseconds(kind)

        fine = self.fine[self.example_of[file]]
        coarse = _arrow.in_microseconds(fine, is_cut)
        if not (names := [it.name for it, other in zip(fine, coarse) if it != other]):
            return
        import pyarrow.parquet as pq

        system, path = _files.file_system(file.path)
        with system.open_input_file(path) as opened:
            reader, stop = pq.ParquetFile(opened), 0
            for group in range(reader.num_row_groups):
                start, stop = stop, stop + reader.metadata.row_group(group).num_rows
                if rows is not None and (stop <= rows.start or rows.stop <= start):
                    continue
                for batch in reader.iter_batches(row_groups=[group], columns=names):
                    wanted = _arrow.in_microseconds(batch.schema, is_cut)
                    try:
                        _arrow.check_microseconds(batch, wanted, f"DuckDB {_engine.version()}")
                    except ValueError as error:
                        raise BadInput(f"{file.path}: {error}, or use DuckDB 2") from None

    def _check_digits(self, file: File, schema: Any) -> None:
        for field in self._chosen(schema):
            if any(int(it) > 38 for it in re.findall(r"decimal256\((\d+)", str(field.type))):
                raise BadInput(
                    f"the column {field.name!r} of {file.path} is {field.type}, and DuckDB keeps "
                    "38 digits\n  help: leave it out with columns=[...], or save it as text"
                )

    def _find_common_types(self) -> None:
        def describe(files: Sequence[File]) -> dict[str, str]:
            how = call(
                "read_parquet", _patterns(files), union_by_name=True, hive_partitioning=False
            )
            own = {it.name.lower(): it for file in files for it in self.durations[file]}
            try:
                relation = database.sql(f"select {_with_intervals(own.values())} from {how}")
            except _engine.duckdb.Error as error:
                raise BadInput(f"cannot read {files[-1].path}: {_engine.brief(error)}") from None
            return dict(zip(relation.columns, map(str, relation.types)))

        with self.connect() as database:
            self.types = describe(self.examples)
            own = {file: describe([file]) for file in self.examples}
            for name, common in self.types.items():
                found = {
                    file: (column, kind)
                    for file, columns in own.items()
                    for column, kind in columns.items()
                    if column.lower() == name.lower() and kind != '"NULL"'
                }
                if len({kind for _, kind in found.values()}) < 2 or not _engine.MAY_ROUND.search(
                    common
                ):
                    continue
                # DuckDB would put integers of any size in a FLOAT.
                wider = _engine.retyped(database.type(common), {"float": "DOUBLE"})
                self.types[name] = wider
                for file, (column, kind) in found.items():
                    if kind != wider:
                        self.casts.setdefault(file, {})[column] = kind, wider

    def _compare(self, kinds: list[tuple[File, Any]]) -> None:
        """DuckDB would drop a later file's other columns, and round its numbers."""
        wanted = {name.lower() for name in self.columns}
        seen: dict[str, tuple[File, Any]] = {}
        for file, schema in kinds:
            odd = set(map(str.lower, schema.names)) ^ set(map(str.lower, kinds[0][1].names))
            odd -= set(map(str.lower, _hive.values(file.path)))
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

    def template(self) -> str:
        if not self.types:
            return f"{self._select(self.files[:1])} limit 0"
        own = {name.lower(): name for name in self.types}
        from_paths = {
            own.get(key.lower(), key): kind
            for key, kind in self.hive.items()
            if not self._is_in_files(key)
        }
        return no_rows({**self.types, **from_paths})

    def _is_in_files(self, key: str) -> bool:
        """Whether a column of the folders' names has the type that the files give it."""
        return not self.trusts_paths() and all(key.lower() in names for names in self.names)

    def selects(self, files: Sequence[File], cursor: Any, scratch: Path) -> list[str]:
        for file in files:
            self._check_nanoseconds(file)
        runs = itertools.groupby(files, lambda file: self.example_of[file])
        return [self._select(list(run)) for _, run in runs]

    def _select(self, files: Sequence[File]) -> str:
        """Of files with one schema."""
        durations = self.durations[self.example_of[files[0]]]
        changed = {it.name: _durations.from_counts(it) for it in durations}
        for name, (kind, wider) in self.casts.get(self.example_of[files[0]], {}).items():
            like = " or one like it" * (len(files) > 1)
            said = f"{files[0].path}{like} has a value in {name!r} that would change as a {wider}"
            said += ", which other files need\n  help: read them apart, and cast it: "
            changed.setdefault(name, checked_cast(name, kind, wider, said))
        own = self.names[self.examples.index(self.example_of[files[0]])]
        shared = {key for key in self.hive if key.lower() in own}
        how: dict[str, Any] = {"hive_partitioning": False}
        star, added = "*", []
        if self.hive and not shared and all(_hive.is_plain(file.path) for file in files):
            how = {"hive_types": self.hive}  # DuckDB then skips the files that a filter rules out.
        elif self.hive:
            star, how["filename"] = f"* exclude ({_hive.FILE})", _hive.FILE
            for key, kind in self.hive.items():
                value = text = _hive.text_in_sql(key, files[0].path)
                if key not in shared:
                    added.append(f"{text}::{kind} as {identifier(key)}")
                    continue
                name = own[key.lower()]
                if not self.trusts_paths():
                    value = _hive.agreed(name, changed.get(name, identifier(name)), text)
                changed[name] = value if self._is_in_files(key) else f"({value})::{kind}"
        replaced = ", ".join(f"{value} as {identifier(name)}" for name, value in changed.items())
        columns = ", ".join([f"{star} replace ({replaced})" if changed else star, *added])
        return f"select {columns} from {call('read_parquet', _patterns(files), **how)}"

    def some_rows(self, file: File, start: int, stop: int) -> str:
        self._check_nanoseconds(file, range(start, stop))
        if self.has_row_numbers:  # The file's own column hides DuckDB's.
            return f"{self._select([file])} limit {stop - start} offset {start}"
        return f"{self._select([file])} where file_row_number between {start} and {stop - 1}"

    def projection(self, columns: Sequence[str]) -> str:
        chosen = (it if it == "*" else column_or_expression(it, columns) for it in self.columns)
        # An expression may have an alias, which cannot be in parentheses.
        return ", ".join(it[1:-1] if it.startswith("(") else it for it in chosen) or "*"


def _with_intervals(durations: Iterable[Any]) -> str:
    changed = ", ".join(
        f"{_durations.from_counts(it)} as {identifier(it.name)}" for it in durations
    )
    return f"* replace ({changed})" if changed else "*"


def star_of_written(paths: Sequence[str], star: str) -> str:
    """For the files of one write, which agree on each column's unit."""
    with ThreadPoolExecutor(FILES_AT_ONCE) as threads:
        footers = threads.map(_footer, (File(it, 0, 0) for it in paths))
        own = {it.name: it for schema, _, _ in footers for it in _durations.among(schema)}
    return star + _with_intervals(own.values()).removeprefix("*")


def _absence(path: str) -> str:
    again = "if it was removed or overwritten, read the folder again"
    if path.startswith(S3):
        return f"{path} is gone\n  help: {again}"
    advice = "every node needs the inputs at the same path; a container needs mounts=[...]"
    advice = f"{again}; {advice}" if Path(path).parent.is_dir() else advice
    return f"{socket.gethostname()} has no {path}\n  help: {advice}"


def _patterns(files: Sequence[File]) -> list[str]:
    """DuckDB takes each path for one."""
    return [glob.escape(file.path) for file in files]


def _footer(file: File) -> tuple[Any, int, int]:
    import pyarrow.parquet as pq

    system, path = _files.file_system(file.path)
    try:
        with system.open_input_file(path) as opened:
            footer = pq.read_metadata(opened)
        groups = footer.num_row_groups
        # Some writers get the footer's own total wrong.
        rows = sum(footer.row_group(place).num_rows for place in range(groups))
        return _arrow.bare(footer.schema.to_arrow_schema()), rows, groups
    except (OSError, pa.ArrowException) as error:
        raise BadInput(f"cannot read {file.path} as Parquet: {error}") from None
