"""Python's values on their way into Arrow, which converts all of a column to its first's type."""

from __future__ import annotations

import datetime
import itertools
from collections.abc import Sequence
from typing import Any

import pyarrow as pa

IMMUTABLE = frozenset([int, float, str, bytes, bool, type(None), datetime.date, datetime.datetime])


def copied(value: Any) -> Any:
    """A function may go on to change what it has given."""
    if isinstance(value, dict):
        return {key: it if type(it) in IMMUTABLE else copied(it) for key, it in value.items()}
    if type(value) in (list, tuple):
        is_flat = IMMUTABLE.issuperset(map(type, value))
        return type(value)(value if is_flat else map(copied, value))
    return value.copy() if isinstance(value, (set, bytearray)) or _is_array(value) else value


def _is_array(value: Any) -> bool:
    return type(value).__name__ == "ndarray"


def nanoseconds(value: Any) -> int:
    """Those beyond the microseconds, which pandas' times have."""
    count = getattr(value, "nanosecond", 0) or getattr(value, "nanoseconds", 0)
    return count if isinstance(count, int) else 0


def exact_type(values: Sequence[Any], kind: Any, name: str) -> Any:
    """`kind` is Arrow's guess. Raises `TypeError` if no type leaves all values as they are."""
    if pa.types.is_struct(kind):
        rows = [it for it in values if isinstance(it, dict)]
        return pa.struct(
            field.with_type(exact_type([it.get(field.name) for it in rows], field.type, name))
            for field in kind
        )
    if pa.types.is_list(kind):
        lists = (it for it in values if it is not None and (not _is_array(it) or it.dtype == "O"))
        items = list(itertools.chain.from_iterable(lists))
        return pa.list_(exact_type(items, kind.value_type, name))
    is_time = pa.types.is_temporal(kind)
    if not (is_time or pa.types.is_floating(kind) or pa.types.is_binary(kind)):
        return kind
    classes = set(map(type, values)) - {type(None)}
    sorts = {_sort(it) for it in classes}
    if sorts & {"datetime", "time"}:
        zones = {getattr(it, "tzinfo", None) is not None for it in values if it is not None}
        if True in zones and "time" in sorts:
            raise TypeError(f"{name!r} has a time of day with a zone, which Arrow would drop")
        sorts |= {"datetime with a zone"} if len(zones) > 1 else set()
    if len(sorts) > 1:
        raise TypeError(f"the values of {name!r} have no one type: {', '.join(sorted(sorts))}")
    from_pandas = any(it.__module__.startswith("pandas") for it in classes)
    if is_time and from_pandas and any(map(nanoseconds, values)):
        return pa.timestamp("ns", kind.tz) if "datetime" in sorts else pa.duration("ns")
    return kind


def _sort(kind: type) -> str:
    """Classes of one sort share a type in Arrow."""
    for base in (datetime.datetime, datetime.date, datetime.time, datetime.timedelta, bool, str):
        if issubclass(kind, base):
            return base.__name__
    if issubclass(kind, (bytes, bytearray, memoryview)):
        return "bytes"
    of_numpy = {"datetime64": "datetime", "timedelta64": "timedelta", "bool_": "bool"}
    return {**of_numpy, "bool": "bool"}.get(kind.__name__, "number")
