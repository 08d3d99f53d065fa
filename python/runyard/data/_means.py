"""A mean in two rounds, with the very digits of DuckDB's `avg`.

That divides an exact sum once: as a double for types of 16 bits, and else as a C long double.
"""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

import pyarrow as pa

if TYPE_CHECKING:
    from ._task import Task

NARROW = ("tinyint", "utinyint", "smallint")
WIDE = ("usmallint", "integer", "uinteger", "bigint", "ubigint", "hugeint")
DIVIDE = "__divide__"


def part(arguments: str, kind: Any) -> str:
    """The aggregate of a part of a group, whose values have that type."""
    total, scale, is_wide = f"sum{arguments}", 0, kind.id in WIDE
    if kind.id == "decimal":
        digits, scale = (value for _, value in kind.children)
        total, is_wide = f"replace(({total})::varchar, '.', '')::hugeint", digits > 4
    elif kind.id not in (*NARROW, *WIDE, "float", "double"):
        return f"list{arguments}"  # Times have a mean, and no sum.
    name = "wide" if is_wide else "total"
    return f"struct_pack({name} := {total}, count := count{arguments}, scale := 1e{scale})"


def merge(kind: Any, task: Task | None) -> str:
    """Of parts of that type, in the column `{0}`. Without a task, it is only to be bound."""
    if kind.id == "list":
        return "list_avg(flatten(list({0})))"
    name = kind.children[0][0]
    total, count, scale = f"sum({{0}}.{name})", "nullif(sum({0}.count), 0)", "max({0}.scale)"
    if name != "wide" or not task:
        return f"{total} / ({count} * {scale})"
    if DIVIDE not in task.udfs:
        task.udfs[DIVIDE] = _divide
        parameters = ["UBIGINT", "UBIGINT", "UBIGINT", "DOUBLE"]
        task.database().create_function(DIVIDE, _divide, parameters, "DOUBLE", type="arrow")
    halves = f"(abs({total}) >> 64)::ubigint, (abs({total}) & {2**64 - 1})::ubigint"
    return f"sign({total}) * {DIVIDE}({halves}, {count}::ubigint, {scale})"


def _divide(upper: Any, lower: Any, count: Any, scale: Any) -> Any:
    import numpy as np

    upper, lower, count, scale = (
        it.to_numpy().astype(np.longdouble) for it in (upper, lower, count, scale)
    )
    return pa.array(((upper * 2.0**64 + lower) / (count * scale)).astype(np.float64))
