"""Follows the durations of Parquet files, which DuckDB reads as counts with no unit.

A column is one for as long as steps pass it on as it is. So is its sum, or one of its values
that an aggregate picks. Anything else that a step computes from it is a number.
"""

from __future__ import annotations

from typing import Any, Optional

from .._errors import BadInput
from . import _graph, _syntax
from ._apply import Apply
from ._graph import Group, Join, Table, Union, Write
from ._scans import Scan
from ._sources import Duration, ParquetFiles
from ._steps import Sql, Step

# A frame's columns, in lower case, as far as they are known. OTHERS is there if it may have more.
Columns = dict[str, Optional[Duration]]
OTHERS = "*"
WITH_UNIT = ("sum", "min", "max", "first", "last", "any_value", "mode", "arg_min", "arg_max")


def check_units(step: Union | Join) -> None:
    """Counts must have one unit where two frames meet."""
    sides = [_durations(it) for it in step.inputs]
    if isinstance(step, Join):
        for keys in zip(*step.pairing.keys):
            left, right = (side.get(key.strip('"').lower()) for side, key in zip(sides, keys))
            if left and right:
                right.check_like(left)
        return
    seen: dict[str, Duration] = {}
    for name, own in (item for side in sides for item in side.items()):
        own.check_like(seen.setdefault(name, own))


def kinds(step: Step) -> dict[str, Any]:
    """Arrow's type of each."""
    return {name: own.kind for name, own in _durations(step).items()}


def written(write: Write) -> dict[str, Any]:
    """Arrow's type of each that it writes. Raises where the unit would be lost."""
    layout, found = write.delivery.layout, _durations(write.inputs[0])
    for name, own in found.items():
        if layout.format != "parquet" or name in map(str.lower, layout.partition_by):
            raise BadInput(
                f"the column {name!r} is {own.kind} in {own.path}, and {write.label} would write "
                "counts with no unit\n  help: say what they are with map, as in "
                f'"* replace ({name}::bigint as {name})" for the counts, or with a function such '
                f"as to_microseconds({name}) for an interval"
            )
    return {name: own.kind for name, own in found.items()}


def _durations(last: Step) -> dict[str, Duration]:
    steps = _graph.in_order([last], past_stored=True)
    if not any(getattr(it.source, "durations", None) for it in steps if isinstance(it, Scan)):
        return {}
    columns: dict[Step, Columns] = {}
    for step in steps:
        columns[step] = _columns(step, [columns[it] for it in step.inputs])
    return {name: it for name, it in columns[last].items() if it}


def _columns(step: Step, inputs: list[Columns]) -> Columns:
    if isinstance(step, Scan) and isinstance(step.source, ParquetFiles) and step.source.is_surveyed:
        source = step.source
        names = [*(it for own in source.names for it in own), *map(str.lower, source.hive)]
        own: Columns = {name: source.durations.get(name) for name in names}
        return _selected(f"select {source.projection(names)} from {_syntax.TABLE}", own)
    if isinstance(step, Table):
        return dict.fromkeys(map(str.lower, step.table.column_names))
    if isinstance(step, Sql) and not step.is_filter:
        query = step.plain_query()
        return _selected(query, inputs[0]) if query else {OTHERS: None}
    if isinstance(step, Group) and step.grouping.aggregates:
        keys = {key.lower(): inputs[0].get(key.lower()) for key in step.grouping.keys}
        return {**_selected(step.grouping.query(), inputs[0]), **keys}
    if isinstance(step, Join) and not step.pairing.only_filters():
        left, right = inputs
        suffix = step.pairing.suffix.lower()
        # Where the left's names are unknown, so are those that the right's columns get.
        added = {k + suffix * (k in left): it for k, it in right.items() if OTHERS not in left}
        return {**added, **left}
    if isinstance(step, Union):
        return {k: next((it[k] for it in inputs if it.get(k)), None) for own in inputs for k in own}
    if not inputs or (isinstance(step, Apply) and step.method != "filter"):
        return {OTHERS: None}
    return inputs[0]


def _argument(call: dict[str, Any]) -> str:
    """The column that is its first one, if any is."""
    first = (call.get("children") or call.get("arguments") or [{}])[0]
    names = first.get("expression", first).get("column_names", [])
    return str(names[0]).lower() if len(names) == 1 else ""


def _selected(query: str, columns: Columns) -> Columns:
    select = _syntax.parse(query)
    if not select or not _syntax.is_of_one_table(select):
        return {OTHERS: None}
    found: Columns = {}
    for item in select["select_list"]:
        own: Columns = {item["alias"].lower(): None}
        if _syntax.function_of(item) in WITH_UNIT and (inner := _argument(item)):
            named = {**select, "select_list": [item]}
            own = {_syntax.output_names(named)[0].lower(): columns.get(inner)}
        elif item["class"] == "COLUMN_REF":
            name = item["column_names"][-1].lower()
            is_column = item["column_names"][:-1] in ([], [_syntax.TABLE])
            own = {item["alias"].lower() or name: columns.get(name) if is_column else None}
        elif item["class"] == "STAR" and not any(map(item.get, ("columns", "rename_list", "expr"))):
            left_out = {str(it).lower() for it in item["exclude_list"]}
            own = {name: it for name, it in columns.items() if name not in left_out}
            own |= dict.fromkeys(it["key"].lower() for it in item["replace_list"])
        elif not item["alias"]:
            own = {OTHERS: None}
        found = {**own, **found}
    return found
