"""The steps with which a task begins: they read input files, or those of an earlier stage."""

from __future__ import annotations

import itertools
from collections.abc import Iterator, Sequence
from typing import TYPE_CHECKING, Any, Literal, NamedTuple

import pyarrow as pa

from . import _arrow, _engine
from ._arrow import TYPES, Stream
from ._engine import Query
from ._files import S3
from ._sources import ParquetFiles, Source
from ._sql import union
from ._steps import Step

if TYPE_CHECKING:
    from ._key_types import Hashed
    from ._stages import Stage
    from ._task import Output, Task


def share(total: int, index: int, count: int) -> range:
    """One of so many runs of almost equal length. The longer ones come first."""
    size, extra = divmod(total, count)
    return range(index * size + min(index, extra), (index + 1) * size + min(index + 1, extra))


def overlaps(lengths: Sequence[int], rows: range) -> Iterator[tuple[int, int, int]]:
    """Each part that has some of those rows: its place, and where they start and stop in it."""
    start = 0
    for place, length in enumerate(lengths):
        if start >= rows.stop:
            return
        if max(start, rows.start) < min(start + length, rows.stop):
            yield place, max(rows.start - start, 0), min(rows.stop - start, length)
        start += length


class Scan(Step):
    by_rows = False

    def __init__(self, source: Source) -> None:
        self.source = source

    def content(self) -> object:
        return self.source.content(), self.by_rows

    def summary(self) -> str:
        files = f"{len(self.source.files)} file(s) of {', '.join(self.source.patterns[:3])}"
        return files + (f", split by {'rows' if self.by_rows else 'files'}") * (self.partitions > 1)

    def may_read_files(self) -> bool:
        return False

    def _parts(self, task: Task, index: int, cursor: Any) -> list[str]:
        source = self.source
        rows = source.rows or []
        parts = (
            list(overlaps(rows, share(sum(rows), index, self.partitions))) if self.by_rows else []
        )
        places = share(len(source.files), index, self.partitions)
        files = [source.files[n] for n in ([it[0] for it in parts] if self.by_rows else places)]
        task.inputs += source.check_unchanged(files or source.files[:1])
        task.files += [(source, file) for file in files]
        if not self.by_rows:
            return source.selects(files, cursor, task.scratch)
        assert isinstance(source, ParquetFiles)
        selects = []
        for is_whole, run in itertools.groupby(parts, lambda it: it[2] - it[1] == rows[it[0]]):
            if is_whole:
                whole = [source.files[place] for place, _, _ in run]
                selects += source.selects(whole, cursor, task.scratch)
            else:
                selects += [source.some_rows(source.files[n], *span) for n, *span in run]
        return selects

    def view(self, task: Task, query: Query, index: int) -> str:
        source = self.source
        query.labels.append(self.label)
        with task.blame(self.label):
            if any(pattern.startswith(S3) for pattern in source.patterns):
                _engine.reach_s3(task.database())
            return self.union(query, self._parts(task, index, query.cursor))

    def union(self, query: Query, selects: list[str]) -> str:
        source = self.source
        # A lone select is planned better, and Parquet files with one schema need no more.
        is_alike = selects and isinstance(source, ParquetFiles) and not source.types
        view = query.view(union(selects if is_alike else [source.template(), *selects]))
        return query.view(f"select {source.projection(list(query.types(view)))} from {view}")


class Result(NamedTuple):
    """What a stage has made."""

    outputs: list[Output]
    schema: Any


class Stored(Step):
    """It keeps its stage's files from being removed. Workers are sent only the result."""

    stage: Stage

    @property
    def result(self) -> Result:
        result: Result | None = vars(self).get("sent") or self.stage.result or self.stage.so_far
        assert result
        return result

    def content(self) -> object:
        return self.stage.key

    def rows(self) -> int:
        return sum(output.rows for output in self.result.outputs)

    def __getstate__(self) -> dict[str, Any]:
        return {**super().__getstate__(), "stage": None, "sent": self.result}


class Read(Stored):
    """A partition is a bucket of every file, some whole files, or some of the first `most` rows."""

    def __init__(
        self, stage: Stage, by: Literal["bucket", "files", "rows"], most: int | None = None
    ) -> None:
        self.stage, self.by, self.most = stage, by, most

    def content(self) -> object:
        return super().content(), self.by, self.most

    def summary(self) -> str:
        return f"by {self.by}" if self.most is None else f"the first {self.most} rows"

    def rows(self) -> int:
        return super().rows() if self.most is None else min(super().rows(), self.most)

    def hashed(self, task: Task) -> Hashed | None:
        return None if self.by == "rows" else self.result.outputs[0].hashed

    def is_arrow(self) -> bool:
        return TYPES not in (self.result.schema.metadata or {})

    def view(self, task: Task, query: Query, index: int) -> str:
        with task.blame(self.label):
            view = query.scan(self.result.schema, lambda: self.stream(task, index).batches)
            return query.table(view) if task.keeps_streams else view

    def stream(self, task: Task, index: int) -> Stream:
        return Stream(self.result.schema, task.blamed(self.batches(index), self.label))

    def batches(self, index: int) -> Iterator[Any]:
        outputs = self.result.outputs
        if self.by == "rows":
            rows = share(self.rows(), index, self.partitions)
            for place, start, stop in overlaps([output.rows for output in outputs], rows):
                with pa.OSFile(outputs[place].path) as file:
                    reader = pa.ipc.open_file(file)
                    for number, low, high in overlaps(outputs[place].lengths, range(start, stop)):
                        yield self._conformed(reader.get_batch(number).slice(low, high - low))
            return
        first, stride = index, self.partitions
        if self.by == "files":
            outputs = [outputs[place] for place in share(len(outputs), index, self.partitions)]
            first, stride = 0, 1
        for output in (output for output in outputs if output.rows):
            with pa.OSFile(output.path) as file:
                reader = pa.ipc.open_file(file)
                for number in range(first, reader.num_record_batches, stride):
                    if (batch := reader.get_batch(number)).num_rows:
                        yield self._conformed(batch)

    def all_batches(self) -> Iterator[Any]:
        return (batch for index in range(self.partitions) for batch in self.batches(index))

    def _conformed(self, batch: Any) -> Any:
        return _arrow.conform(batch, self.result.schema)
