"""The planner's means: ending a stage, shuffling, and sharing one partition among many tasks."""

from __future__ import annotations

import math
from typing import Literal

from . import _shuffle, _sinks
from ._joins import Concatenate
from ._scans import Read, Scan, Stored
from ._stages import Compute, Stage
from ._steps import Project, Sql, Step
from ._syntax import Columns

# Input files that nothing holds to one partition get a task for each so many bytes, up to a limit.
# Neither depends on the nodes, so a job that goes on with other nodes has the same tasks.
TASK_BYTES, MOST_TASKS = 64 << 20, 512
# So few tasks keep all cores busy only if they are equal, and as many as the cores or twice that.
FEW_TASKS = 16


def part_of(origin: Step, step: Step, *inputs: Step, partitions: int | None = None) -> Step:
    """A step that does some of the work of `origin`."""
    return step.changed(
        label=origin.label,
        identity=origin.identity,
        options={} if isinstance(step, Stored) else origin.options,
        inputs=inputs,
        partitions=partitions or inputs[0].partitions,
    )


def leaf(step: Step) -> Step:
    if not isinstance(step, (Scan, Stored)):
        return keep(step)
    return step.changed(spread=None) if step.spread else step


def keep(step: Step) -> Read:
    kept = read(step, Compute(spread(step), _sinks.Sink()), "files", step.partitions)
    kept.is_whole = step.is_whole
    return kept


def read(
    origin: Step,
    stage: Stage,
    by: Literal["bucket", "files", "rows"],
    partitions: int,
    most: int | None = None,
) -> Read:
    step = part_of(origin, Read(stage, by, most), partitions=partitions)
    assert isinstance(step, Read)
    return step


def is_plain(step: Step) -> bool:
    """Whether it only picks from files, so that doing it twice costs less than keeping its rows."""
    return all(
        isinstance(it, (Scan, Stored, Project, Concatenate))
        or (isinstance(it, Sql) and not it.udfs and it.is_by_row)
        for it in step.fused()
    )


def spread(step: Step, *, evenly: bool = False) -> Step:
    """As in smallpond, files are one partition. Where no step could tell, many tasks read them."""
    if step.partitions > 1 or step.is_whole:
        return step
    if step.spread:
        return step.spread
    if isinstance(step, Scan):
        return _spread_files(step, evenly=evenly)
    if isinstance(step, Read):
        is_split = step.by == "files" and step.stage.tasks > 1
        return step.changed(partitions=step.stage.tasks) if is_split else step
    below = spread(step.inputs[0], evenly=evenly) if step.inputs else step
    if below.partitions == 1 or not step.is_by_row:
        return step
    return step.changed(inputs=(below, *step.inputs[1:]), partitions=below.partitions)


def _spread_files(scan: Scan, *, evenly: bool) -> Step:
    source = scan.source
    tasks = max(1, -(-sum(file.size for file in source.files) // TASK_BYTES))
    evenly = evenly and 1 < tasks < FEW_TASKS
    tasks = 2 ** round(math.log2(tasks)) if evenly else tasks
    tasks = max(1, min(tasks, MOST_TASKS, source.parts))
    by_rows = bool(source.rows) and tasks > 1 and (evenly or tasks > len(source.files))
    return scan.changed(partitions=tasks, by_rows=by_rows)


def project(origin: Step, rows: Step, columns: Columns) -> Step:
    return rows if columns is None else part_of(origin, Project(columns), rows)


def regroup(rows: Step, origin: Step, count: int, *, by_rows: bool) -> Step:
    if count == rows.partitions and (count == 1 or not by_rows):
        return rows
    if isinstance(rows, Scan) and (by_rows or 1 in (count, rows.partitions)):  # noqa: SIM102
        if rows.source.rows or not by_rows:
            return rows.changed(partitions=count, by_rows=by_rows)
    # Fewer partitions take whole ones, so rows that were together stay together.
    by_rows = by_rows or count > rows.partitions
    can_reuse = isinstance(rows, Read) and rows.by != "bucket" and (by_rows or count == 1)
    kept = rows if isinstance(rows, Read) and can_reuse else keep(rows)
    return read(origin, kept.stage, "rows" if by_rows else kept.by, count, kept.most)


def fit(origin: Step, rows: Step) -> Step:
    """The rows in as many partitions as `origin` has promised, however many tasks make them."""
    if rows.partitions == origin.partitions:
        return rows.changed(is_whole=origin.is_whole)
    fitted = regroup(rows, origin, origin.partitions, by_rows=False)
    if origin.is_whole:
        return fitted.changed(is_whole=True)
    return fitted.changed(spread=rows) if origin.partitions == 1 else fitted


def shuffle(step: Step, route: _shuffle.Route, *inputs: Step) -> Read:
    routed = spread(part_of(step, route, *inputs))
    return read(step, Compute(routed, _sinks.Scatter(route.count)), "bucket", route.count)
