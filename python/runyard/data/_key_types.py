"""Hashes of keys, and whether keys of two types that are equal also hash alike."""

from __future__ import annotations

import json
import re
from collections.abc import Sequence
from typing import Any, NamedTuple

from ._engine import Query
from ._sql import literal

SMALL_INTEGERS = "tinyint smallint integer bigint utinyint usmallint uinteger".split()  # noqa: SIM905
# Within each, `portable_hash` is the same for all equal values.
FAMILIES = (
    {*SMALL_INTEGERS, "ubigint", "hugeint", "decimal"},
    {*SMALL_INTEGERS, "double"} - {"bigint"},
    {"float", "double"},
    {"varchar", "enum"},
    {"date", "timestamp", "timestamp_s", "timestamp_ms", "timestamp_ns"},
)


class Hashed(NamedTuple):
    """The keys by which `repartition` has placed some rows, as SQL, and their types."""

    keys: list[str]
    types: list[str]


def types_of(query: Query, view: str, expressions: Sequence[str]) -> list[Any]:
    return list(query.cursor.sql(f"select {', '.join(expressions)} from {view}").types)


def compared_as(query: Query, left: object, right: object) -> str:
    """The type in which DuckDB compares two. Only its plan says so: `coalesce` has other rules."""
    if str(left) == str(right):
        return str(left)
    with query.cursor.cursor() as cursor:
        cursor.execute("pragma disable_optimizer")
        join = f"from (select null::{left} as a) join (select null::{right} as b) on a = b"
        nodes = json.loads(cursor.execute(f"explain (format json) {join}").fetchall()[0][1])
    while nodes:
        node = nodes.pop()
        nodes += node["children"]
        condition = str(node["extra_info"].get("Conditions"))
        if cast := re.search(r"CAST\([ab] AS (.*?)\)(?:$| = (?:b$|CAST\(b ))", condition, re.S):
            return cast[1]
    return str(left)


def portable_hash(value: str, kind: Any, depth: int = 0) -> str:
    """The same for values that a join finds equal, though their types differ. DuckDB's is not."""
    as_integer = f"try_cast({value} as bigint)"
    if kind.id in SMALL_INTEGERS:
        return f"hash({value}::bigint)"
    if kind.id in ("ubigint", "hugeint", "uhugeint", "decimal", "float", "double"):
        # Through text, a decimal's scale has no part in how it is rounded.
        real = f"{value}::double" if kind.id in ("float", "double") else f"{value}::varchar::double"
        is_whole = f"try_cast({as_integer} as {kind}) = {value}"
        return f"if({is_whole}, hash({as_integer}), hash({real}))"
    if kind.id in ("varchar", "enum", "uuid"):
        text = value if str(kind) == "VARCHAR" else f"{value}::varchar"
        # A cast that fails is slow.
        number = f"if(regexp_full_match({text}, '-?[0-9]+'), try_cast({text} as bigint), null)"
        number = f"if(ascii({text}) < 58, {number}, null)"
        return f"coalesce(nullif(hash({number}), hash(null)), hash({text}))"
    if kind.id in ("date", "timestamp_s", "timestamp_ms", "timestamp_ns"):
        return f"hash(try_cast({value} as timestamp))"
    if kind.id in ("list", "array"):
        item = portable_hash(f"item{depth}", kind.children[0][1], depth + 1)
        return f"hash(list_transform({value}, lambda item{depth}: {item}))"
    if kind.id == "struct" and all(name for name, _ in kind.children):
        fields = sorted(kind.children, key=lambda field: field[0].lower())
        parts = (
            portable_hash(f"struct_extract({value}, {literal(n)})", it, depth) for n, it in fields
        )
        return f"hash({', '.join(parts)})"
    return f"hash({value})"


def _always_alike(left: Any, right: Any) -> bool:
    if {left.id, right.id} <= {"list", "array"}:
        return _always_alike(left.children[0][1], right.children[0][1])
    if left.id == right.id == "struct":
        ours, theirs = ({name.lower(): it for name, it in k.children} for k in (left, right))
        return set(ours) == set(theirs) and all(_always_alike(ours[n], theirs[n]) for n in ours)
    ids = {left.id, right.id}
    return str(left) == str(right) or "null" in ids or any(ids <= family for family in FAMILIES)


def check_alike(query: Query, sides: Sequence[tuple[Hashed, str | None]]) -> None:
    """Raises unless equal keys are in the same partition of all sides.

    Each side may have a view of this partition as it was hashed, in which the values can show that.
    """
    advice = (
        "help: use frame.join(other, on=...), or cast the keys to one type before repartition, "
        "and list them in the same order"
    )
    for ours, view in sides:
        for theirs, _ in sides:
            if len(ours.keys) != len(theirs.keys):
                counts = f"{len(ours.keys)} and by {len(theirs.keys)} key(s)"
                raise ValueError(f"its frames are hashed by {counts}\n  {advice}")
            for key, *names in zip(ours.keys, ours.types, theirs.types):
                own, other = types_of(query, "range(0)", [f"null::{name}" for name in names])
                if _always_alike(own, other):
                    continue
                (common,) = types_of(query, "range(0)", [f"null::{compared_as(query, *names)}"])
                if _always_alike(own, common):
                    continue
                cast = portable_hash(f"try_cast({key} as {common})", common)
                moved = f"select 1 from {view} where {portable_hash(key, own)} <> {cast} limit 1"
                if view is None or query.cursor.execute(moved).fetchall():
                    raise ValueError(
                        f"its frames are hashed by keys of the types {own} and {other}, so equal "
                        f"keys may be in different partitions\n  {advice}"
                    )
