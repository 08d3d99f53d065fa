"""Cuts a graph of steps into stages, wherever rows move between partitions or are needed twice."""

from __future__ import annotations

import weakref
from collections import Counter
from collections.abc import Sequence
from typing import Any, Literal

from . import _keys, _options, _sinks
from ._leaves import Read, Scan, Stored, Written
from ._publish import Publish
from ._stages import Compute, Stage, Upload
from ._steps import Limit, Step

# Input files that nothing holds to one partition get a task for each so many bytes, up to a limit.
# Neither depends on the nodes, so a job that goes on with other nodes has the same tasks.
TASK_BYTES, MOST_TASKS = 64 << 20, 512
# DuckDB binds each view anew for every one above it, and Python's stack has an end.
MOST_FUSED = 48
# For each partition of a sort. Their sizes then differ by about a twentieth.
SAMPLES = 400


class Table(Step):
    def __init__(self, table: Any) -> None:
        self.table = table


class Regroup(Step):
    """Other partitions for the same rows, in the same order."""

    def __init__(self, by_rows: bool) -> None:
        self.by_rows = by_rows


class Shuffle(Step):
    def __init__(self, route: _keys.Route) -> None:
        self.route = route


class Sort(Step):
    def __init__(self, by: Sequence[str], *, is_whole: bool) -> None:
        self.by, self.is_whole = by, is_whole


class Head(Step):
    def __init__(self, rows: int) -> None:
        self.rows = rows


class Write(Step):
    def __init__(self, location: str) -> None:
        self.location = location


def _stored(step: Step) -> Step | None:
    return step.stored() if step.stored else None


def _as(origin: Step, step: Step, *inputs: Step, partitions: int | None = None) -> Step:
    """A step that does some of the work of `origin`."""
    return step.changed(
        label=origin.label,
        identity=origin.identity,
        options={} if isinstance(step, Stored) else origin.options,
        inputs=inputs,
        partitions=partitions or inputs[0].partitions,
    )


def _in_order(targets: Sequence[Step]) -> list[Step]:
    """Each after its inputs. A long chain must not recurse."""
    ordered: dict[Step, None] = {}
    stack = list(reversed(targets))
    while stack:
        waiting = [] if _stored(stack[-1]) else [it for it in stack[-1].inputs if it not in ordered]
        if waiting:
            stack += reversed(waiting)
        else:
            ordered.setdefault(stack.pop())
    return list(ordered)


def plan(targets: Sequence[Step]) -> list[Step]:
    """For each target, a step that only reads: input files, or a stage's."""
    steps = _in_order(targets)
    uses = Counter(below for step in steps if not _stored(step) for below in step.inputs)
    planned: dict[Step, Step] = {}
    for step in steps:
        made = _stored(step) or _translate(step, [planned[below] for below in step.inputs])
        if uses[step] > 1 or step in targets or len(made.fused()) > MOST_FUSED:
            made = leaf(made)
        planned[step] = made
    return [planned[target] for target in targets]


def remember(step: Step, planned: Step) -> None:
    step.stored = weakref.ref(planned)


def leaf(step: Step) -> Step:
    return keep(step) if step.inputs else step


def keep(step: Step) -> Read:
    return _read(step, Compute(_spread(step), _sinks.Sink()), "files", step.partitions)


def _read(
    origin: Step,
    stage: Stage,
    by: Literal["bucket", "files", "rows"],
    partitions: int,
    most: int | None = None,
) -> Read:
    read = _as(origin, Read(stage, by, most), partitions=partitions)
    assert isinstance(read, Read)
    return read


def _is_spreadable(step: Step) -> bool:
    if step.is_whole:
        return False
    if isinstance(step, Scan) or step.spread:
        return True
    return step.is_by_row and _is_spreadable(step.inputs[0])


def _spread(step: Step) -> Step:
    """As in smallpond, files are one partition. Where no step could tell, many tasks read them."""
    if step.partitions > 1 or not _is_spreadable(step):
        return step
    if step.spread:
        return step.spread
    if not isinstance(step, Scan):
        below = _spread(step.inputs[0])
        return step.changed(inputs=(below, *step.inputs[1:]), partitions=below.partitions)
    source = step.source
    size = sum(file.size for file in source.files)
    tasks = max(1, min(-(-size // TASK_BYTES), MOST_TASKS, source.parts))
    return step.changed(partitions=tasks, by_rows=bool(source.rows) and tasks > len(source.files))


def _translate(step: Step, inputs: list[Step]) -> Step:
    if isinstance(step, Scan):
        step.source.survey()
    if isinstance(step, Table):
        return _read(step, Upload(step.label, step.table), "files", 1)
    if isinstance(step, Regroup):
        regrouped = _regroup(inputs[0], step, step.partitions, by_rows=step.by_rows)
        options = {**regrouped.options, **step.options}
        return regrouped.changed(options=options, is_whole=step.partitions == 1)
    if isinstance(step, Shuffle):
        return _shuffle(step, step.route, inputs[0])
    if isinstance(step, Sort):
        return _sort(step, inputs[0])
    if isinstance(step, Head):
        return _head(step, inputs[0])
    if isinstance(step, Write):
        written = _parquet(step, inputs[0])
        return _as(step, Written(Publish(step.label, written, step.location)), partitions=1)
    # What goes to every partition is computed once.
    inputs = [leaf(it) if it.partitions < step.partitions else it for it in inputs]
    return step.changed(inputs=tuple(inputs))


def _parquet(write: Write, rows: Step) -> Stage:
    rows = _spread(rows)
    options = {**rows.options, **write.options, **_options.needs([rows.options, write.options])}
    identity = f"{rows.identity} {write.identity}"
    return Compute(rows.changed(options=options, identity=identity), _sinks.Parquet(options))


def _head(step: Head, rows: Step) -> Step:
    rows = _spread(rows) if rows.inputs else rows
    limited = _as(step, Limit(step.rows), rows)
    if rows.partitions == 1:
        return limited
    return _read(step, Compute(limited, _sinks.Sink(), step.rows), "rows", 1, step.rows)


def _regroup(rows: Step, origin: Step, count: int, *, by_rows: bool) -> Step:
    if count == rows.partitions and (count == 1 or not by_rows):
        return rows
    if isinstance(rows, Scan) and (by_rows or 1 in (count, rows.partitions)):  # noqa: SIM102
        if rows.source.rows or not by_rows:
            return rows.changed(partitions=count, by_rows=by_rows)
    # Fewer partitions take whole ones, so rows that were together stay together.
    by_rows = by_rows or count > rows.partitions
    can_reuse = isinstance(rows, Read) and rows.by != "bucket" and (by_rows or count == 1)
    kept = rows if isinstance(rows, Read) and can_reuse else keep(rows)
    return _read(origin, kept.stage, "rows" if by_rows else kept.by, count, kept.most)


def _shuffle(step: Step, route: _keys.Route, *inputs: Step) -> Read:
    routed = _spread(_as(step, route, *inputs))
    return _read(step, Compute(routed, _sinks.Scatter(route.count)), "bucket", route.count)


def _sort(step: Sort, rows: Step) -> Step:
    if step.partitions > 1:
        return _sort_in_ranges(step, rows, step.partitions)
    whole = _as(step, _keys.Order(step.by), _regroup(rows, step, 1, by_rows=False))
    if not step.is_whole and (tasks := _spread(rows).partitions) > 1:
        whole.spread = _sort_in_ranges(step, rows, tasks)
    return whole


def _sort_in_ranges(step: Sort, rows: Step, count: int) -> Step:
    # It is read twice: for a sample, and then for the shuffle.
    if rows.inputs:
        spread = _spread(rows)
        rows = _read(rows, Compute(spread, _sinks.Sink()), "files", spread.partitions)
    rows = _spread(rows)
    size = max(SAMPLES * count // rows.partitions, 32)
    samples = Compute(_as(step, _keys.Sample(step.by, size), rows), _sinks.Sink())
    bounds = keep(_as(step, _keys.Bounds(count), _read(step, samples, "files", 1)))
    ranges = _shuffle(step, _keys.ByRange(count, step.by), rows, bounds)
    return _as(step, _keys.Order(step.by), ranges)
