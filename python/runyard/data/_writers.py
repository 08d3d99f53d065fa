"""Writes a partition as the Parquet, JSON or CSV files of a result."""

from __future__ import annotations

import base64
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple

import pyarrow as pa

from . import _arrow, _durations, _engine, _hive, _unwritable
from ._arrow import UNKNOWN, Stream
from ._engine import Query
from ._sinks import ROW_GROUP_ROWS, Sink, Written, write_arrow
from ._sql import identifier, literal, no_rows
from ._task import Piece

if TYPE_CHECKING:
    from ._task import Task

ROW_GROUP_BYTES = 128 << 20
SUFFIXES = {"parquet": ".parquet", "json": ".jsonl", "csv": ".csv"}
COMPRESSIONS = {None: "", "gzip": ".gz", "zstd": ".zst"}
# With a `file_size`: the rows of the first try, what each try aims at, and what is good enough.
FIRST_ROWS, AIM, ENOUGH = 10_000, 0.95, 0.75
ROW = "__row__"


class Layout(NamedTuple):
    """The form of a result's files."""

    format: str
    partition_by: tuple[str, ...] = ()
    file_size: int | None = None
    # Of JSON and CSV.
    compression: str | None = None
    # Of CSV: the options that write it, and that read it again.
    dialect: dict[str, Any] = {}  # noqa: RUF012

    def suffix(self) -> str:
        return SUFFIXES[self.format] + COMPRESSIONS[self.compression]

    def kind(self) -> str:
        """Files of two kinds cannot be read as one table."""
        by = f" by {', '.join(self.partition_by)}" if self.partition_by else ""
        return self.format + by.lower()


class Writer(Sink):
    def __init__(self, layout: Layout, options: Mapping[str, Any], has_durations: bool) -> None:
        """With `has_durations`, Parquet files get intervals as Arrow's durations."""
        self.layout, self.has_durations = layout, has_durations
        self.codec = options.get("parquet_compression", "zstd")
        self.level = options.get("parquet_compression_level", 1) if self.codec == "zstd" else None
        self.group_rows = options.get("parquet_row_group_size", ROW_GROUP_ROWS)

    def summary(self) -> str:
        name = self.layout.format
        return f"write {name.title() if name == 'parquet' else name.upper()}"

    def write(self, task: Task, path: Path) -> Written:
        """One Parquet file is the task's own. Any others are beside an empty one."""
        layout, step = self.layout, task.plan.step
        is_cut = bool(layout.partition_by or layout.file_size)
        is_own = layout.format == "parquet" and not is_cut
        task.pieces = []
        if is_own and step.is_arrow():
            written = self._from_arrow(step.stream(task, task.index), path)
            task.pieces = [Piece.of(path, written[1])] if written[0] else []
            return written
        query = task.query()
        view = step.view(task, query, task.index)
        with task.blame(*query.labels or [step.label]):
            if query.types(view) and is_cut:
                task.pieces = list(self._pieces(query, view, path))
            elif query.types(view):
                file = path if is_own else path.with_name("piece")
                task.pieces = [Piece.of(file, self._copy(query, view, file))]
        rows = sum(piece.rows for piece in task.pieces)
        if not (is_own and task.pieces):
            write_arrow(path, UNKNOWN, [])
        return UNKNOWN, rows, []

    def _copy(self, query: Query, view: str, path: Path) -> int:
        layout = self.layout
        units = ""
        if layout.format == "parquet" and self.has_durations:
            view, units = self._with_counts(query, view)
        view = _unwritable.checked(query, view, layout.format)
        select = f"from {view}"
        how = f"compression '{layout.compression or 'none'}'"
        how += "".join(f", {name} {literal(it)}" for name, it in layout.dialect.items())
        if layout.format == "parquet":
            select = query.carried(view, _engine.IN_PARQUET)
            level = "" if self.level is None else f", compression_level {self.level}"
            how = f"compression '{self.codec}'{level}, row_group_size {self.group_rows}"
            how += units
        copy = f"copy ({select}) to {literal(path)} (format {layout.format}, {how})"
        return int(query.cursor.execute(copy).fetchall()[0][0])

    def _with_counts(self, query: Query, view: str) -> tuple[str, str]:
        """Parquet has no durations. Arrow notes them in a schema, whose nulls change no column."""
        types = query.types(view)
        if not (own := {name: it for name, it in types.items() if "INTERVAL" in str(it)}):
            return view, ""
        found = _arrow.bare(query.cursor.sql(no_rows(own)).arrow().schema)
        counts = ", ".join(f"{_durations.to_counts(it)} as {identifier(it.name)}" for it in found)
        kinds = {it.name: _durations.noted(it.type) for it in found}
        schema = pa.schema((it, kinds.get(it, pa.null())) for it in types)
        noted = {"ARROW:schema": base64.b64encode(schema.serialize()).decode()}
        view = query.view(f"select * replace ({counts}) from {view}")
        return view, f", kv_metadata {literal(noted)}"

    def _pieces(self, query: Query, view: str, path: Path) -> Iterator[Piece]:
        """Each file is a range of a table's rows, so one is open at a time.

        DuckDB's own options cannot be combined, and let a file pass its size by a row group.
        """
        types = query.types(view)
        columns = {name.lower(): name for name in types}
        for name in self.layout.partition_by:
            if name.lower() not in columns:
                raise ValueError(f"partition_by has {name!r}, and the columns are {list(types)}")
        names = [columns[name.lower()] for name in self.layout.partition_by]
        if len(names) == len(types):
            raise ValueError("partition_by has every column, which leaves none for the files")
        keys, texts = ([f"{identifier(name)}{to}" for name in names] for to in ("", "::varchar"))
        table = f"select *, row_number() over () as {ROW} from {view}"
        if names:
            place = f"row_number() over (order by {', '.join([*texts, ROW])})"
            table = f"select * replace ({place} as {ROW}) from ({table}) order by {ROW}"
        table = query.table(query.view(table))
        spans = ", ".join([f"coalesce(min({ROW}), 1)", "count(*)", *texts])
        groups = query.cursor.execute(f"select {spans} from {table} group by all order by 1")
        select = f"select * exclude ({', '.join([ROW, *keys])}) from {table}"
        key_types = tuple((name, str(types[name])) for name in names)
        # With no rows, a file in the folder of nulls has the columns.
        for first, count, *values in groups.fetchall() or [(1, 0, *[None] * len(names))]:
            folder = "".join(f"{_hive.folder_name(*it)}/" for it in zip(names, values))
            for file, rows in self._files(query, select, range(first, first + count), path):
                yield Piece.of(file, rows, folder, key_types)

    def _files(
        self, query: Query, select: str, span: range, path: Path
    ) -> Iterator[tuple[Path, int]]:
        """A file that comes out too large, or far too small, is written again."""
        most, start = self.layout.file_size, span.start
        wanted, may_grow = FIRST_ROWS if most else len(span), True
        while True:
            file, rows = path.with_name(f"piece-{start}"), min(wanted, span.stop - start)
            self._copy(
                query, f"({select} where {ROW} between {start} and {start + rows - 1})", file
            )
            is_last = start + rows == span.stop
            if most:
                size = max(file.stat().st_size, 1)
                wanted = max(1, int(rows * most * AIM / size))
                if size > most and rows > 1:
                    may_grow = False
                    continue
                if size < most * ENOUGH and may_grow and not is_last and wanted > rows:
                    continue
            yield file, rows
            if is_last:
                return
            start, may_grow = start + rows, True

    def _from_arrow(self, stream: Stream, path: Path) -> Written:
        import pyarrow.parquet as pq

        if not stream.schema:
            return write_arrow(path, UNKNOWN, [])
        codec, rows = "none" if self.codec == "uncompressed" else self.codec, 0
        most = min(ROW_GROUP_BYTES, _engine.task_memory() // 8)
        how = {"compression": codec, "compression_level": self.level}
        with (
            pa.OSFile(str(path), "wb") as file,
            pq.ParquetWriter(file, stream.schema, **how) as out,
        ):
            for table in _arrow.rebatch(stream, self.group_rows, most):
                out.write_table(table, self.group_rows)
                rows += table.num_rows
        return stream.schema, rows, []
