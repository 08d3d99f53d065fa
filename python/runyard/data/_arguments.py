"""Checks the arguments of a frame's methods, and gives them the form that steps take."""

from __future__ import annotations

import numbers
import re
from typing import Any

import pyarrow as pa

from .._errors import BadInput
from . import _files, _options, _shuffle
from ._function import Function
from ._steps import Sql
from ._udf import UserDefinedFunction
from ._writers import COMPRESSIONS, Layout

MOST_PARTITIONS = 100_000
SEVERAL_GROUPINGS = re.compile(r"\s*(rollup|cube|grouping\s+sets)\s*\(", re.IGNORECASE)


def sql_step(text: str, frames: int, options: dict[str, Any], method: str = "partial_sql") -> Sql:
    """Takes `udfs` out of the options."""
    udfs = []
    for udf in options.pop("udfs", None) or ():
        if not isinstance(udf, UserDefinedFunction) and not str(udf).endswith(".duckdb_extension"):
            advice = "give functions with @runyard.data.udf(...), or paths of DuckDB extensions"
            raise BadInput(f"udfs has {udf!r}\n  help: {advice}")
        udfs.append(udf if isinstance(udf, UserDefinedFunction) else _files.absolute(udf))
    step = Sql(text, udfs, method=method)
    if (highest := step.template.highest_frame()) >= frames:
        advice = "{0} is the first frame after the query"
        raise BadInput(f"the query has {{{highest}}}, and {frames} frame(s)\n  help: {advice}")
    return step


def key_list(name: str, keys: Any) -> list[str]:
    listed = [keys] if isinstance(keys, str) else keys
    if not isinstance(listed, (list, tuple)) or {*map(type, listed)} != {str} or not all(listed):
        raise BadInput(f"{name} is {keys!r}\n  help: give a column or an expression, or a list")
    return list(listed)


def partition_count(npartitions: Any) -> int:
    return _options.whole_number("npartitions", npartitions, least=1, most=MOST_PARTITIONS)


def group_keys(keys: Any, *more: Any) -> list[str]:
    listed = key_list("keys", [*key_list("keys", keys), *more])
    for found in filter(None, map(SEVERAL_GROUPINGS.match, _shuffle.terms(listed, []))):
        advice = "group by each set of keys, and put the results together with union"
        raise BadInput(f"group_by takes one set of keys, and no {found[1]}\n  help: {advice}")
    return listed


def is_share(value: Any) -> bool:
    return (
        isinstance(value, numbers.Real) and not isinstance(value, bool) and 0 <= float(value) <= 1
    )


def layout_of(format_: str, partition_by: Any, file_size: Any, compression: Any = None) -> Layout:
    if compression not in list(COMPRESSIONS):
        raise BadInput(f'compression is {compression!r}\n  help: give "gzip" or "zstd", or none')
    columns = [] if partition_by is None else key_list("partition_by", partition_by)
    if len({name.lower() for name in columns}) < len(columns):
        raise BadInput(f"partition_by is {partition_by!r}\n  help: give each column once")
    size = None if file_size is None else _options.size("file_size", file_size, least=1 << 10)
    return Layout(format_, tuple(columns), size, compression)


def function_of(method: str, target: Any, arguments: Any = None) -> Function:
    if not callable(target):
        takes = "a function or a class" if method == "map_batches" else "SQL or a function"
        raise BadInput(f"{method} takes {takes}, and not {target!r:.80}")
    return Function(target, arguments)


def schema_of(schema: Any) -> Any:
    try:
        return None if schema is None else pa.schema(schema)
    except (TypeError, ValueError) as error:
        raise BadInput(f"schema is no pyarrow.Schema: {error}") from None
