"""Cuts a graph of steps into stages, wherever rows move between partitions or are needed twice."""

from __future__ import annotations

from collections import Counter
from collections.abc import Sequence

from . import _graph, _one_query, _options, _sinks, _strategies
from ._apply import Apply
from ._cuts import leaf, part_of, read, regroup, shuffle, spread
from ._graph import Group, Head, Join, Regroup, Shuffle, Sort, Table, Union, Write, stored
from ._one_query import OnlyNode
from ._publish import Publish, Written
from ._scans import Scan, Stored
from ._stages import Compute, Upload
from ._steps import Limit, Sql, Step
from ._strategies import Run
from ._syntax import Columns
from ._writers import Writer

# DuckDB binds each view anew for every one above it, and Python's stack has an end.
MOST_FUSED = 48


def plan(targets: Sequence[Step], only_node: OnlyNode, run: Run = None) -> list[Step]:
    """For each target, a step that only reads: input files, or a stage's."""
    steps = _graph.in_order(targets)
    uses = Counter(below for step in steps if not stored(step) for below in step.inputs)
    needed = _graph.needed_columns(steps, targets)
    for scan in (it for it in steps if isinstance(it, Scan) and not stored(it)):
        scan.source.survey()
    nodes = _one_query.chosen(steps, targets, only_node)
    planned: dict[Step, Step] = {}
    for step in steps:
        if not (made := stored(step)):
            inputs = _apart(step, [planned[below] for below in step.inputs])
            if step not in nodes:
                made = _translate(step, inputs, needed.get(step), run)
            elif isinstance(step, Write):
                made = _write(step, _one_query.with_all_of(nodes[step], inputs[0]))
            else:
                made = _one_query.translate(step, inputs)
        if uses[step] > 1 or step in targets or len(made.fused()) > MOST_FUSED:
            made = leaf(made)
        planned[step] = made
    return [planned[target] for target in targets]


def _apart(step: Step, inputs: list[Step]) -> list[Step]:
    """A process has one environment, and one value for each variable of a module."""
    needs = [{it.process() for it in below.fused()} - {None} for below in inputs]
    if len({step.process(), *(it for own in needs for it in own)} - {None}) < 2:
        return inputs
    return [leaf(below) if own else below for below, own in zip(inputs, needs)]


def _translate(step: Step, inputs: list[Step], wanted: Columns, run: Run) -> Step:
    if isinstance(step, Table):
        return read(step, Upload(step.label, step.table), "files", 1)
    if isinstance(step, Regroup):
        regrouped = regroup(inputs[0], step, step.partitions, by_rows=step.by_rows)
        options = {**regrouped.options, **step.options}
        return regrouped.changed(options=options, is_whole=step.partitions == 1)
    if isinstance(step, Shuffle):
        return shuffle(step, step.route, inputs[0])
    if isinstance(step, Sort):
        return _strategies.sort(step, inputs[0], wanted)
    if isinstance(step, Join):
        return _strategies.join(step, inputs, wanted, run)
    if isinstance(step, Group):
        return _strategies.group(step, inputs[0], run)
    if isinstance(step, Union):
        return _strategies.union(step, inputs)
    if isinstance(step, Head):
        return _head(step, inputs[0])
    if isinstance(step, Write):
        return _write(step, inputs[0])
    if isinstance(step, Sql) and step.template.has_several_statements():
        # What it defines or sets holds for its whole task, so no other step may share that.
        return leaf(step.changed(inputs=tuple(map(leaf, inputs))))
    # What goes to every partition is computed once.
    inputs = [leaf(it) if it.partitions < step.partitions else it for it in inputs]
    if isinstance(step, Apply):
        return step.changed(inputs=tuple(inputs), has_durations=_graph.gives_durations(step))
    return step.changed(inputs=tuple(inputs))


def _write(write: Write, rows: Step) -> Step:
    rows = spread(rows)
    # The step before it may say how to write, though its rows have been kept.
    form = {name: it for name, it in write.inputs[0].options.items() if name in _options.PARQUET}
    needs = _options.needs([rows.options, write.options])
    options = {**form, **rows.options, **write.options, **needs}
    rows = rows.changed(options=options, identity=f"{rows.identity} {write.identity}")
    files = Compute(rows, Writer(write.delivery.layout, options, _graph.gives_durations(write)))
    return part_of(write, Written(Publish(write.label, files, write.delivery)), partitions=1)


def _head(step: Head, rows: Step) -> Step:
    is_at_hand = isinstance(rows, Scan) or (isinstance(rows, Stored) and rows.stage.result)
    rows = rows if is_at_hand and not rows.spread else spread(rows)
    limited = part_of(step, Limit(step.rows), rows)
    if rows.partitions == 1:
        return limited
    enough = None if any(it.may_widen() for it in rows.fused()) else step.rows
    return read(step, Compute(limited, _sinks.Sink(), enough), "rows", 1, step.rows)
