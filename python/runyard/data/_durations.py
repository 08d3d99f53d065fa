"""Parquet keeps a duration as a count, whose unit only Arrow knows. In SQL it is an INTERVAL.

An INTERVAL has one unit, so steps need no record of which columns were durations. A frame that
comes from such files gives all of its intervals as durations of microseconds.
"""

from __future__ import annotations

from collections.abc import Callable, Iterable
from typing import Any

import pyarrow as pa

from .._errors import BadInput
from . import _arrow
from ._sql import identifier, literal

DURATION, INTERVAL = pa.duration("us"), pa.month_day_nano_interval()
NANOSECONDS = {"s": 10**9, "ms": 10**6, "us": 1000, "ns": 1}
DAY = 86_400 * 10**6
# For an error of DuckDB's that names the type.
HELP = (
    "\n  help: a duration is an INTERVAL in SQL, but a count in a file that a query names; "
    "epoch_us(column) gives a number, and to_microseconds(number) an interval"
)
MONTHS = (
    "the column {!r} has an interval with months, in a frame whose intervals are durations"
    "\n  help: cast it to text, or take its seconds with epoch"
)


def among(fields: Iterable[Any]) -> list[Any]:
    """Those that have durations, at any depth."""
    return [it for it in fields if _arrow.replaced(it.type, _as_interval) != it.type]


def _as_interval(kind: Any) -> Any:
    return INTERVAL if pa.types.is_duration(kind) else kind


def _as_duration(kind: Any) -> Any:
    return DURATION if kind == INTERVAL else kind


def noted(kind: Any) -> Any:
    """The type as which one with intervals leaves SQL."""
    return _arrow.replaced(kind, _as_duration)


def from_counts(field: Any) -> str:
    """SQL for a column of a Parquet file."""

    def interval(count: str, kind: Any) -> str:
        if not pa.types.is_duration(kind):
            return count
        size = NANOSECONDS[kind.unit]
        if size == 1:
            fault, is_unfit = "has nanoseconds, which SQL drops", f"{count} % 1000 <> 0"
            microseconds = f"{count} // 1000"
        else:  # Between tasks, it is 64 bits of nanoseconds.
            most = (2**63 - 1) // size
            fault, is_unfit = "has over 292 years", f"{count} not between {-most} and {most}"
            microseconds = f"{count} * {size // 1000}"
        said = f"the {kind} column {field.name!r} {fault}\n  help: leave it out, or read its "
        said += "counts by naming the file in partial_sql: "
        failure = f"error({literal(said)} || {count})"
        return f"case when {is_unfit} then {failure} else to_microseconds({microseconds}) end"

    return _each(identifier(field.name), field.type, interval)


def to_counts(field: Any) -> str:
    """SQL for a column with intervals, in microseconds."""

    def count(value: str, kind: Any) -> str:
        if kind != INTERVAL:
            return value
        failure = f"error({literal(MONTHS.format(field.name))})"
        has_months = f"year({value}) <> 0 or month({value}) <> 0"
        return f"case when {has_months} then {failure} else epoch_us({value}) end"

    return _each(identifier(field.name), field.type, count)


def _each(value: str, kind: Any, change: Callable[[str, Any], str]) -> str:
    """With `change` made to each simple value in it."""
    if pa.types.is_map(kind):
        entries = pa.list_(pa.struct([("key", kind.key_type), ("value", kind.item_type)]))
        return f"map_from_entries({_each(f'map_entries({value})', entries, change)})"
    if pa.types.is_struct(kind):
        parts = (
            f"{identifier(it.name)} := "
            + _each(f"struct_extract_at({value}, {place})", it.type, change)
            for place, it in enumerate(kind, 1)
        )
        return f"case when {value} is not null then struct_pack({', '.join(parts)}) end"
    if _arrow.is_list(kind):
        return f"list_transform({value}, lambda item: {_each('item', kind.value_type, change)})"
    return change(value, kind)


def in_python(rows: Any) -> Any:
    """A table or a batch, with durations in place of its intervals."""
    for place, field in enumerate(rows.schema):
        if (kind := noted(field.type)) != field.type:
            column = rows.column(place)
            if isinstance(column, pa.ChunkedArray):
                column = pa.chunked_array([_array(it, field.name) for it in column.chunks], kind)
            else:
                column = _array(column, field.name)
            rows = rows.set_column(place, field.name, column)
    return rows


def _array(array: Any, name: str) -> Any:
    import numpy as np

    kind = noted(array.type)
    if kind == array.type or not len(array):
        return array if len(array) else pa.array([], kind)
    if pa.types.is_struct(kind):
        parts = [_array(it, name) for it in array.flatten()]
        return pa.StructArray.from_arrays(parts, fields=list(kind), mask=array.is_null())
    if kind != DURATION:
        own = array.buffers()[: kind.num_buffers]
        values = [_array(array.values, name)]
        return pa.Array.from_buffers(kind, len(array), own, offset=array.offset, children=values)
    layout = np.dtype([("months", "i4"), ("days", "i4"), ("nanoseconds", "i8")])
    spans = np.frombuffer(array.buffers()[1], layout, len(array), array.offset * layout.itemsize)
    is_null = array.is_null().to_numpy(zero_copy_only=False)
    if spans["months"][~is_null].any():
        raise BadInput(MONTHS.format(name))
    counts = spans["days"].astype("i8") * DAY + spans["nanoseconds"] // 1000
    return pa.array(counts, mask=is_null).cast(DURATION)
