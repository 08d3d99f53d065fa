"""DuckDB within one task's CPUs and memory, and the ways between it and Arrow."""

from __future__ import annotations

import functools
import importlib
import itertools
import json
import os
import re
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path
from typing import Any

import pyarrow as pa

from . import _arrow, _files
from ._arrow import TYPES, UNKNOWN, Stream, bare, conform, without_halves
from ._sql import checked_cast, identifier

BATCH_ROWS = 16_384
# What Python, Arrow and DuckDB take before any data.
BASE_BYTES = 128 << 20
# Of the rest. DuckDB does not count all that it uses, and batches on their way need room too.
DUCKDB_SHARE = 0.6
# The only column of a view of rows whose columns are unknown.
NO_COLUMNS = "__no_columns__"
# Types that would change on their way through Arrow or Parquet, and those that carry them there.
IN_ARROW = dict.fromkeys(["uhugeint", "time with time zone", "bit", "bignum", "enum"], "VARCHAR")
AS_JSON = {"variant": "JSON"}
IN_PARQUET = dict.fromkeys(["uhugeint", "time with time zone"], "VARCHAR")
IN_PARQUET["hugeint"] = "DECIMAL(38,0)"
MAY_ROUND = re.compile("FLOAT|DOUBLE|DECIMAL|TIMESTAMP")
COLLATE = re.compile(r"\bcollate\b", re.IGNORECASE)


def __getattr__(name: str) -> Any:
    """Its `duckdb`, which many scripts need only in their workers."""
    if name != "duckdb":
        raise AttributeError(name)
    return importlib.import_module(name)


def version() -> str:
    import duckdb

    return str(duckdb.__version__)


def task_memory() -> int:
    return int(os.environ["RUNYARD_TASK_MEMORY"])


def task_cpus() -> int:
    return int(os.environ["RUNYARD_TASK_CPUS"])


def connect(**settings: Any) -> Any:
    import duckdb

    # Nodes often have no route out, and nothing should be downloaded unasked.
    config = {"autoinstall_known_extensions": False, "arrow_large_buffer_size": True, **settings}
    return duckdb.connect(config=config)


def connect_in_task(spill: Path, threads: int = 0, *, has_extensions: bool) -> Any:
    memory = max(int((task_memory() - BASE_BYTES) * DUCKDB_SHARE), 32 << 20)
    return connect(
        threads=threads or task_cpus(),
        preserve_insertion_order=not threads,
        memory_limit=f"{memory}B",
        temp_directory=str(spill),
        allow_unsigned_extensions=has_extensions,
    )


def brief(error: BaseException) -> str:
    """DuckDB quotes the query, and a bad line of any length."""
    lines = str(error).partition("\n\nLINE 1:")[0].splitlines()
    return "\n".join(line if len(line) < 1000 else f"{line[:1000]}..." for line in lines)


class _Buckets:
    """What fsspec takes for one of Arrow's file systems. Each call goes to that of its bucket."""

    type_name = "s3"

    def __getattr__(self, method: str) -> Any:
        def call(target: Any, *arguments: Any, **options: Any) -> Any:
            first = target[0] if isinstance(target, list) else target
            system = _files.s3(first if isinstance(first, str) else first.base_dir)
            return getattr(system, method)(target, *arguments, **options)

        return call


def reach_s3(database: Any) -> None:
    from fsspec.implementations.arrow import ArrowFSWrapper

    class Objects(ArrowFSWrapper):  # type: ignore[misc]
        @classmethod
        def _strip_protocol(cls, path: str) -> str:
            """fsspec would parse it as a URL, and drop what follows a question mark."""
            return path.removeprefix(_files.S3)

    if not database.filesystem_is_registered("s3"):
        database.register_filesystem(Objects(_Buckets(), skip_instance_cache=True))


def retyped(kind: Any, carriers: Mapping[str, str]) -> str:
    """A type's name, with others in place of those, at any depth."""
    if kind.id not in ("list", "array", "map", "struct", "union"):
        return carriers.get(kind.id, str(kind))
    parts = [(name, part) for name, part in kind.children if not isinstance(part, int)]
    parts = parts[1:] if kind.id == "union" else parts  # The first is its tag.
    inner = [retyped(part, carriers) for _, part in parts]
    if inner == [str(part) for _, part in parts]:
        return str(kind)
    if kind.id in ("struct", "union"):
        fields = (f"{identifier(name)} {part}" for (name, _), part in zip(parts, inner))
        return f"{kind.id.upper()}({', '.join(fields)})"
    if kind.id == "map":
        return f"MAP({inner[0]}, {inner[1]})"
    return f"{inner[0]}[{kind.children[1][1] if kind.id == 'array' else ''}]"


@functools.cache
def drops_nanoseconds(kind: Any) -> bool:
    """Of that type of Arrow's. Each version of DuckDB keeps them in more types."""
    with connect() as database:
        database.register("probe", Scannable(pa.schema([("value", kind)]), lambda: iter(())))
        return not str(database.sql("from probe").types[0]).endswith("_NS")


class Scannable:
    """DuckDB would pass a reader to `pyarrow.dataset`, which reads ahead and imports pandas."""

    def __init__(self, schema: Any, batches: Callable[[], Iterator[Any]]) -> None:
        self._schema, self._batches = schema, batches

    def __arrow_c_schema__(self) -> object:
        return self._schema.__arrow_c_schema__()

    def __arrow_c_stream__(self, requested_schema: object = None) -> object:
        reader = pa.RecordBatchReader.from_batches(self._schema, self._batches())
        return reader.__arrow_c_stream__()


class Query:
    """Consecutive SQL steps, as views of each other. A connection streams one result at a time."""

    _numbers = itertools.count()

    def __init__(self, database: Any) -> None:
        self.cursor = database.cursor()
        self.labels: list[str] = []
        self._may_collate = False

    def name(self, relation: Any) -> str:
        name = f"frame_{next(self._numbers)}"
        self.cursor.register(name, relation)
        return name

    def view(self, sql: str) -> str:
        self._may_collate |= bool(COLLATE.search(sql))
        relation = self.cursor.sql(sql)
        if relation is None:
            raise ValueError("its last statement gives no rows; end it with a select")
        return self.name(relation)

    def table(self, view: str) -> str:
        """For rows that are read more than once. It stays in memory while that has room."""
        self.cursor.execute(f"create temp table {view}_kept as from {view}")
        return f"{view}_kept"

    def types(self, view: str) -> dict[str, Any]:
        relation = self.cursor.sql(f"from {view}")
        found = zip(relation.columns, relation.types)
        return {name: kind for name, kind in found if name != NO_COLUMNS}

    def collation(self, view: str, text: str) -> str:
        """The clause of an expression of text, if it has one. Only a table's definition says."""
        if not self._may_collate:
            return ""
        table = f"collated_{next(self._numbers)}"
        self.cursor.execute(f"create temp table {table} as select {text} as c from {view} limit 0")
        definition = f"select sql from duckdb_tables() where table_name = '{table}'"
        found = re.search(r"( COLLATE .*)\);", self.cursor.execute(definition).fetchall()[0][0])
        return found[1] if found else ""

    def scan(self, schema: Any, batches: Callable[[], Iterator[Any]]) -> str:
        if not schema:
            return self.view(f"select null as {NO_COLUMNS} where false")
        spellings: dict[str, str] = {}
        for name in schema.names:
            if (other := spellings.setdefault(name.lower(), name)) != name and name.isascii():
                fault = f"the columns {other!r} and {name!r} differ only in case, which SQL ignores"
                raise ValueError(f"{fault}\n  help: rename one")
        plain = without_halves(schema)
        coarse = _arrow.in_microseconds(plain, drops_nanoseconds)

        def checked() -> Iterator[Any]:
            for batch in (conform(it, plain) for it in batches()):
                if coarse != plain:
                    _arrow.check_microseconds(batch, coarse, f"DuckDB {version()}")
                yield batch

        view = self.name(Scannable(plain, checked))
        if TYPES not in (schema.metadata or {}):
            return view
        types = json.loads(schema.metadata[TYPES])
        if any("VARIANT" in it for it in types):  # Arrow's text would become a VARIANT of text.
            parsed = [
                retyped(self.cursor.type(it), AS_JSON) if "VARIANT" in it else it for it in types
            ]
            view = self.view(self._cast(view, parsed))
        return self.view(self._cast(view, types))

    def _without_variants(self, view: str) -> str:
        changed = []
        for name, kind in self.types(view).items():
            if (carrier := retyped(kind, AS_JSON)) != str(kind):
                said = f"the VARIANT {name!r} has a value that would change as JSON, in which it "
                said += "leaves a task\n  help: cast it to JSON, or take out its fields: "
                value = checked_cast(name, str(kind), carrier, said)
                changed.append(f"{value} as {identifier(name)}")
        listed = ", ".join(changed)
        return self.view(f"select * replace ({listed}) from {view}") if changed else view

    def carried(self, view: str, carriers: Mapping[str, str]) -> str:
        return self._cast(view, [retyped(kind, carriers) for kind in self.types(view).values()])

    def _cast(self, view: str, wanted: list[str]) -> str:
        columns = (
            f"{identifier(name)}{'' if str(kind) == to else f'::{to}'} as {identifier(name)}"
            for (name, kind), to in zip(self.types(view).items(), wanted)
        )
        return f"select {', '.join(columns)} from {view}"

    def export(self, view: str) -> Stream:
        types = [
            str(kind) + (self.collation(view, identifier(name)) if kind.id == "varchar" else "")
            for name, kind in self.types(view).items()
        ]
        if not types:
            return Stream(UNKNOWN, iter(()))
        view = self._without_variants(view)
        reader = self.cursor.sql(self.carried(view, IN_ARROW)).arrow(BATCH_ROWS)
        schema = bare(reader.schema).with_metadata({TYPES: json.dumps(types)})
        return Stream(schema, (conform(batch, schema) for batch in reader))
