"""Parquet's intervals are months, days and milliseconds, in 32 bits each and with no sign."""

from __future__ import annotations

from typing import Any

from . import _engine
from ._engine import Query
from ._sql import identifier, literal

PARTS = ("year", "month", "day", "hour", "minute", "microsecond")
# Their milliseconds fit. DuckDB 2 makes days of more, where DuckDB 1 lets them overflow.
MOST_HOURS = 1192


def checked(query: Query, view: str) -> str:
    """A view of the same rows, which fails at an interval that Parquet would change."""
    columns = []
    for name, kind in query.types(view).items():
        column = identifier(name)
        if is_unfit := _has_unfit(column, kind):
            said = (
                f"the column {name!r} has an interval that Parquet cannot hold, as one that is "
                "negative, very long or finer than milliseconds\n  help: write its seconds, as "
                f"with epoch({column}), or cast it to text: "
            )
            failure = f"error({literal(said)} || {column}::varchar)"
            columns.append(f"case when {is_unfit} then {failure} else true end")
    return query.view(f"from {view} where {' and '.join(columns)}") if columns else view


def _has_unfit(value: str, kind: Any) -> str:
    """A condition, which is empty for a type that has no interval at any depth."""
    tests = []
    if kind.id == "interval":
        tests = [f"{part}({value}) < 0" for part in PARTS] + [f"microsecond({value}) % 1000 > 0"]
        if _engine.version().startswith("1."):
            tests.append(f"hour({value}) > {MOST_HOURS}")
    elif kind.id in ("struct", "tuple"):
        for place, (_, part) in enumerate(kind.children, 1):
            tests.append(_has_unfit(f"struct_extract_at({value}, {place})", part))
    elif kind.id == "union":
        for name, part in kind.children:
            tests.append(_has_unfit(f"union_extract({value}, {literal(name)})", part))
    elif kind.id in ("list", "array", "map"):
        lists = [f"map_keys({value})", f"map_values({value})"] if kind.id == "map" else [value]
        for items, (_, part) in zip(lists, kind.children):
            if test := _has_unfit("item", part):
                tests.append(f"list_bool_or(list_transform({items}, lambda item: {test}))")
    return " or ".join(filter(None, tests))
