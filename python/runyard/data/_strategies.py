"""Chooses the stages of a join, of groups, of a union and of a sort."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Optional

from . import _chance, _cuts, _engine, _groups, _joins, _shuffle, _sinks
from ._cuts import fit, is_plain, keep, part_of, project, read, regroup, shuffle, spread
from ._graph import Group, Join, Sort, Union, may_have_collation, needed_of
from ._joins import LEFT, RIGHT
from ._scans import Read, Scan, Stored
from ._stages import Compute, Upload
from ._steps import Step
from ._syntax import Columns

# Computes a step that the rest of the plan depends on. There is none for `explain`.
Run = Optional[Callable[[Step], None]]
# For each partition of a sort. Their sizes then differ by about a twentieth.
SAMPLES = 400
# A side of a join goes to every task if it has few bytes, or if it has up to the most and all its
# copies are smaller than the other side.
FEW_BYTES, MOST_BYTES = 16 << 20, 128 << 20
# How much larger rows are guessed to be in memory than in input files.
EXPANSION = 3
# Where more of the first rows have a key of their own, aggregating them early saves nothing.
MOST_VARIETY = 0.9


def _bytes(step: Step) -> int:
    """Exact for computed rows. Others are guessed to be as large as what they are made of."""
    total, stack, seen = 0, [step], set()
    while stack:
        for it in stack.pop().fused():
            if isinstance(it, Scan):
                total += EXPANSION * sum(file.size for file in it.source.files)
            elif isinstance(it, Stored) and it.stage not in seen:
                seen.add(stage := it.stage)
                if stage.result:
                    total += sum(output.size for output in stage.result.outputs)
                elif isinstance(stage, Upload):
                    total += stage.table.nbytes
                elif isinstance(stage, Compute):
                    stack.append(stage.step)
    return total


def _one(origin: Step, rows: Step) -> Step:
    return regroup(rows, origin, 1, by_rows=False)


def _count(step: Step, *inputs: Step) -> int:
    return step.partitions if step.partitions > 1 else max(it.partitions for it in inputs)


def _cannot_be_hashed(step: Step, keys: Sequence[str]) -> bool:
    """Some versions of DuckDB hash text without regard to its collation."""
    text = " ".join(keys)
    is_collated = _engine.COLLATE.search(text) or may_have_collation(step)
    return bool(is_collated or _chance.RANDOM_SQL.search(text))


def join(step: Join, inputs: Sequence[Step], wanted: Columns, run: Run) -> Step:
    pairing = step.pairing
    sides = [
        spread(project(step, rows, needed_of(step, side, wanted)), evenly=True)
        for side, rows in enumerate(inputs)
    ]
    count = _count(step, *sides)
    if count == 1 or _cannot_be_hashed(step, pairing.keys[LEFT] + pairing.keys[RIGHT]):
        # DuckDB knows the sizes of files, and not those of streams.
        is_known = all(
            isinstance(it, Scan) for side in sides for it in side.fused() if not it.inputs
        )
        smaller = None if is_known else _smaller(sides)
        return fit(
            step, part_of(step, _joins.Match(pairing, smaller), *(_one(step, it) for it in sides))
        )
    if pairing.only_filters():
        distinct = _groups.Aggregate(_groups.Grouping([], None))
        sides[RIGHT] = part_of(step, distinct, sides[RIGHT])
    for side in (first := _smaller(sides), 1 - first):
        other = sides[1 - side]
        may_go_to_all = pairing.may_go_to_all(side) and other.partitions > 1
        # What is not plain would be kept anyway, since a shuffle reads it twice.
        is_promising = may_go_to_all and side == first and _bytes(sides[side]) <= 2 * MOST_BYTES
        if is_promising or not is_plain(sides[side]):
            kept = sides[side] if isinstance(sides[side], Read) else keep(sides[side])
            if run:
                run(kept)
            sides[side], size = kept, _bytes(kept)
            most = min(MOST_BYTES, max(FEW_BYTES, _bytes(other) // other.partitions))
            if may_go_to_all and size <= most:
                sides[side] = _one(step, kept)
                match = _joins.Match(pairing, side)
                return fit(step, part_of(step, match, *sides, partitions=other.partitions))
    samples = []
    for keys, rows in zip(pairing.keys, sides):
        sample = _joins.KeySample(keys, max(_joins.SAMPLES * count // rows.partitions, 32))
        samples.append(read(step, Compute(part_of(step, sample, rows), _sinks.Sink()), "files", 1))
    shuffled = [
        shuffle(step, _joins.ByJoinKey(count, pairing, side), rows, *samples)
        for side, rows in enumerate(sides)
    ]
    return fit(step, part_of(step, _joins.Match(pairing, _smaller(sides)), *shuffled, *samples))


def _smaller(sides: Sequence[Step]) -> int:
    return LEFT if _bytes(sides[LEFT]) < _bytes(sides[RIGHT]) else RIGHT


def group(step: Group, rows: Step, run: Run) -> Step:
    grouping, whole = step.grouping, _groups.Aggregate(step.grouping)
    rows = spread(project(step, rows, grouping.columns()), evenly=True)
    has_keys = bool(grouping.keys) or grouping.aggregates is None
    count = _count(step, rows) if has_keys else 1
    is_one_task = rows.partitions == count == 1
    if is_one_task or grouping.needs_all_groups() or _cannot_be_hashed(step, grouping.keys):
        return fit(step, part_of(step, whole, _one(step, rows)))
    split = grouping.split()
    may_shrink = bool(split) or grouping.ignores_repeats()
    if may_shrink and not (has_keys and _has_many_keys(step, rows, run)):
        if split:
            parts = part_of(step, _groups.Partial(grouping, split), rows)
            parts = shuffle(step, _groups.ByPartialKey(count, split), parts)
            return fit(step, part_of(step, _groups.Merge(grouping, split), parts))
        rows = part_of(step, _groups.Aggregate(_groups.Grouping([], None)), rows)
    return fit(step, part_of(step, whole, shuffle(step, _groups.ByGroup(count, grouping), rows)))


def _has_many_keys(step: Group, rows: Step, run: Run) -> bool:
    if not run or not is_plain(rows) or _bytes(rows) < _cuts.TASK_BYTES:
        return False
    first = Compute(part_of(step, _groups.Variety(step.grouping), rows), _sinks.Sink(), enough=1)
    run(shares := read(step, first, "files", 1))
    return any(it["share"][0].as_py() > MOST_VARIETY for it in shares.all_batches() if len(it))


def union(step: Union, inputs: Sequence[Step]) -> Step:
    sides = [spread(it) if step.partitions == 1 else it for it in inputs]
    count = sum(it.partitions for it in sides)
    if step.partitions == 1 and count == len(sides):
        return part_of(step, _joins.Concatenate(), *sides)
    # Each task needs the columns of all sides.
    sides = [it if is_plain(it) else keep(it) for it in sides]
    return fit(step, part_of(step, _joins.Concatenate(), *sides, partitions=count))


def sort(step: Sort, rows: Step, wanted: Columns) -> Step:
    rows = project(step, rows, needed_of(step, 0, wanted))
    if step.partitions > 1:
        return _sort_in_ranges(step, rows, step.partitions)
    whole = part_of(step, _shuffle.Order(step.by), _one(step, rows))
    whole.is_whole = step.is_whole
    if not step.is_whole and (tasks := spread(rows).partitions) > 1:
        whole.spread = _sort_in_ranges(step, rows, tasks)
    return whole


def _sort_in_ranges(step: Sort, rows: Step, count: int) -> Step:
    # It is read twice: for a sample, and then for the shuffle.
    rows = spread(rows)
    rows = rows if is_plain(rows) else keep(rows)
    size = max(SAMPLES * count // rows.partitions, 32)
    samples = Compute(part_of(step, _shuffle.Sample(step.by, size), rows), _sinks.Sink())
    bounds = keep(part_of(step, _shuffle.Bounds(count), read(step, samples, "files", 1)))
    ranges = shuffle(step, _shuffle.ByRange(count, step.by), rows, bounds)
    return part_of(step, _shuffle.Order(step.by), ranges)
