"""The files that tasks write: one each, whatever the number of partitions that it feeds."""

from __future__ import annotations

import json
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import TYPE_CHECKING, Any

import pyarrow as pa

from . import _arrow, _engine
from ._arrow import TYPES, UNKNOWN, Stream

if TYPE_CHECKING:
    from ._task import Task

# The schema, the number of rows, and the lengths of the batches.
Written = tuple[Any, int, list[int]]
# A run of rows is ordered in memory. It is small, to stay in the CPU's cache, unless its pieces
# would then be too small to read well.
RUN_BYTES, PIECE_BYTES = 4 << 20, 256 << 10
ROW_GROUP_ROWS = 122_880


def write_arrow(path: Path, schema: Any, batches: Iterable[Any]) -> Written:
    lengths = []
    with pa.OSFile(str(path), "wb") as raw:
        file = pa.BufferedOutputStream(raw, 64 << 10)
        with file, pa.ipc.new_file(file, schema) as writer:
            for batch in batches:
                writer.write_batch(batch)
                lengths.append(batch.num_rows)
    return schema, sum(lengths), lengths


class Sink:
    """The rows in their order, in an Arrow file."""

    def summary(self) -> str:
        return "keep"

    def write(self, task: Task, path: Path) -> Written:
        return write_arrow(path, *task.plan.step.stream(task, task.index))


class Scatter(Sink):
    """Batch I of its Arrow file is for partition I modulo their number, so it needs no index."""

    def __init__(self, count: int) -> None:
        self.count = count

    def summary(self) -> str:
        return f"shuffle into {self.count} partitions"

    def write(self, task: Task, path: Path) -> Written:
        stream = task.plan.step.stream(task, task.index)
        if not stream.schema:
            return write_arrow(path, UNKNOWN, [])
        types = json.dumps(json.loads(stream.schema.metadata[TYPES])[:-1])
        schema = stream.schema.remove(len(stream.schema) - 1).with_metadata({TYPES: types})
        return schema, write_arrow(path, schema, self._pieces(stream))[1], []

    def _pieces(self, stream: Stream) -> Iterator[Any]:
        import pyarrow.compute as pc

        most = min(max(RUN_BYTES, self.count * PIECE_BYTES), _engine.task_memory() // 32)
        for table in _arrow.rebatch(stream, 1 << 30, most):
            run = pa.concat_batches(table.to_batches())
            last = run.num_columns - 1
            order = pc.array_sort_indices(run[last])
            ranges = pc.run_end_encode(pc.take(run[last], order, boundscheck=False))
            ends = dict(zip(ranges.values.to_pylist(), ranges.run_ends.to_pylist()))
            run, start = pc.take(run.remove_column(last), order, boundscheck=False), 0
            for bucket in range(self.count):
                end = ends.get(bucket, start)
                yield run.slice(start, end - start)
                start = end
