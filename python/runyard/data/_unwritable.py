"""The values that a format cannot hold, which DuckDB would change or write all the same."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from . import _engine
from ._engine import Query
from ._sql import identifier, literal

PARTS = ("year", "month", "day", "hour", "minute", "microsecond")
# Their milliseconds fit. DuckDB 2 makes days of more, where DuckDB 1 lets them overflow.
MOST_HOURS = 1192
# Gives the conditions under which a value of a simple type is one.
Tests = Callable[[str, Any], list[str]]


def _in_parquet(value: str, kind: Any) -> list[str]:
    """Its intervals are months, days and milliseconds, in 32 bits each and with no sign."""
    if kind.id != "interval":
        return []
    tests = [f"{part}({value}) < 0" for part in PARTS] + [f"microsecond({value}) % 1000 > 0"]
    return tests + [f"hour({value}) > {MOST_HOURS}"] * _engine.version().startswith("1.")


def _in_json(value: str, kind: Any) -> list[str]:
    if str(kind) in ("JSON", "VARIANT"):
        outside_strings = rf"""regexp_replace({value}::json, '"(\\.|[^"\\])*"', '', 'g')"""
        return [f"regexp_matches({outside_strings}, '(?i)nan|inf')"]
    return [f"not isfinite({value})"] if kind.id in ("float", "double") else []


FORMATS: dict[str, tuple[Tests, str]] = {
    "parquet": (
        _in_parquet,
        "an interval that Parquet cannot hold, as one that is negative, very long or finer than "
        "milliseconds\n  help: write its seconds, as with epoch({0}), or cast it to text",
    ),
    "json": (
        _in_json,
        "a NaN or an infinity, which JSON cannot hold\n  help: make those null, as with "
        "if(isfinite({0}), {0}, null), or cast it to text",
    ),
}


def checked(query: Query, view: str, format_: str) -> str:
    """A view of the same rows, which fails at such a value."""
    if format_ not in FORMATS:
        return view
    (tests, fault), columns = FORMATS[format_], []
    for name, kind in query.types(view).items():
        column = identifier(name)
        if is_unfit := _has_unfit(column, kind, tests):
            said = f"the column {name!r} has {fault.format(column)}: "
            failure = f"error({literal(said)} || left({column}::varchar, 80))"
            columns.append(f"case when {is_unfit} then {failure} else true end")
    return query.view(f"from {view} where {' and '.join(columns)}") if columns else view


def _has_unfit(value: str, kind: Any, tests: Tests) -> str:
    """A condition, which is empty for a type that has no such value at any depth."""
    found = tests(value, kind)
    if kind.id in ("struct", "tuple"):
        for place, (_, part) in enumerate(kind.children, 1):
            found.append(_has_unfit(f"struct_extract_at({value}, {place})", part, tests))
    elif kind.id == "union":
        for name, part in kind.children:
            found.append(_has_unfit(f"union_extract({value}, {literal(name)})", part, tests))
    elif kind.id in ("list", "array", "map"):
        lists = [f"map_keys({value})", f"map_values({value})"] if kind.id == "map" else [value]
        for items, (_, part) in zip(lists, kind.children):
            if test := _has_unfit("item", part, tests):
                found.append(f"list_bool_or(list_transform({items}, lambda item: {test}))")
    return " or ".join(filter(None, found))
