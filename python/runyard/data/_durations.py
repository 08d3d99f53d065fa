"""Follows the durations of Parquet files, which DuckDB reads as counts with no unit.

A column is one for as long as steps pass it on as it is. So is its sum, or one of its values
that an aggregate picks. Anything else that a step computes from it is a number.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from . import _graph, _syntax, _units
from ._apply import Apply
from ._graph import Group, Join, Table, Union, Write
from ._scans import Scan
from ._sources import Duration, ParquetFiles
from ._sql import VARIABLES, identifier
from ._steps import Sql, Step
from ._units import OTHERS, Columns


def followed(targets: Sequence[Step]) -> dict[Step, Columns]:
    """Raises where counts of two units would meet, or a step would lose their unit."""
    steps = _graph.in_order(targets, past_stored=True)
    columns: dict[Step, Columns] = {}
    if any(getattr(it.source, "durations", None) for it in steps if isinstance(it, Scan)):
        for step in steps:
            columns[step] = _columns(step, [columns[it] for it in step.inputs])
    return columns


def kinds(step: Step) -> dict[str, Any]:
    """Arrow's type of each."""
    return {name: own.kind for name, own in _durations(step).items()}


def written(write: Write) -> dict[str, Any]:
    """Arrow's type of each that it writes. Raises where the unit would be lost."""
    layout, found = write.delivery.layout, _durations(write.inputs[0])
    for name, own in found.items():
        if layout.format != "parquet" or name in map(str.lower, layout.partition_by):
            raise own.lost(name, f"{write.label} would write")
    return {name: own.kind for name, own in found.items()}


def _durations(last: Step) -> dict[str, Duration]:
    found = {name: it for name, it in followed([last]).get(last, {}).items() if it}
    for own in (it for it in found.values() if it.doubted_by):
        how = f"{own.doubted_by} puts it after columns whose names are unknown, so it would give"
        raise own.lost(own.name, how)
    return found


def _columns(step: Step, inputs: list[Columns]) -> Columns:
    if isinstance(step, Scan):
        return _read(step)
    if isinstance(step, Table):
        return dict.fromkeys(map(str.lower, step.table.column_names))
    if isinstance(step, Sql):
        tables = {f"{_syntax.TABLE}{place}": it for place, it in enumerate(inputs)}
        query = step.template.fill(list(tables), dict.fromkeys(VARIABLES, 0))
        return _units.selected(query, tables, step.label, step.udf_names)
    if isinstance(step, Group) and step.grouping.aggregates:
        places = {str(place): name for place, name in enumerate(inputs[0], 1)}
        keys = (places.get(it.strip(), it) for it in step.grouping.keys)
        items = [identifier(it) if it.lower() in inputs[0] else it for it in keys]
        listed = "\n, ".join([*items, step.grouping.aggregates])
        query = f"select {listed}\nfrom {_syntax.TABLE}"
        return _units.selected(query, {_syntax.TABLE: inputs[0]}, step.label)
    if isinstance(step, Join):
        return _joined(step, *inputs)
    if isinstance(step, Union):
        return _units.united(inputs)
    if isinstance(step, Apply) and step.method != "filter":
        return dict.fromkeys([OTHERS] if step.schema is None else map(str.lower, step.schema.names))
    return inputs[0]


def _read(scan: Scan) -> Columns:
    from ._text import TextFiles

    source = scan.source
    if isinstance(source, ParquetFiles) and source.is_surveyed:
        names = [*(it for own in source.names for it in own), *map(str.lower, source.hive)]
        own: Columns = {name: source.durations.get(name) for name in names}
        query = f"select {source.projection(names)} from {_syntax.TABLE}"
        return _units.selected(query, {_syntax.TABLE: own}, scan.label)
    if isinstance(source, TextFiles) and source.is_surveyed and not source.gives_skipped:
        return dict.fromkeys(map(str.lower, [*source.types, *source.hive, *source.file_column()]))
    return {OTHERS: None}


def _joined(join: Join, left: Columns, right: Columns) -> Columns:
    pairing = join.pairing
    keys = [[key.strip('"').lower() for key in side] for side in pairing.keys]
    for ours, theirs in zip(*keys):
        if (first := left.get(ours)) and (second := right.get(theirs)):
            second.check_like(first)
    found = dict(left)
    for name, own in () if pairing.only_filters() else right.items():
        if pairing.is_shared and name in keys[0]:
            found[name] = left.get(name) or own
        elif name in left and name != OTHERS:
            found[name + pairing.suffix.lower()] = own
        else:
            found[name] = own._replace(doubted_by=join.label) if own and OTHERS in left else own
    return dict(sorted(found.items(), key=lambda item: item[0] == OTHERS))
