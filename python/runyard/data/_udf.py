"""Python functions that SQL can call, declared as in `smallpond.logical.udf`."""

from __future__ import annotations

import enum
from collections.abc import Callable, Mapping, Sequence
from typing import Any, Union

from ._sql import identifier


class UDFType(enum.Enum):
    """DuckDB's name of any type may stand in place of one of these."""

    SQLNULL = '"NULL"'
    BOOLEAN = "BOOLEAN"
    TINYINT = "TINYINT"
    UTINYINT = "UTINYINT"
    SMALLINT = "SMALLINT"
    USMALLINT = "USMALLINT"
    INTEGER = "INTEGER"
    UINTEGER = "UINTEGER"
    BIGINT = "BIGINT"
    UBIGINT = "UBIGINT"
    HUGEINT = "HUGEINT"
    UUID = "UUID"
    FLOAT = "FLOAT"
    DOUBLE = "DOUBLE"
    DATE = "DATE"
    TIMESTAMP = "TIMESTAMP"
    TIMESTAMP_MS = "TIMESTAMP_MS"
    TIMESTAMP_NS = "TIMESTAMP_NS"
    TIMESTAMP_S = "TIMESTAMP_S"
    TIME = "TIME"
    TIME_TZ = "TIMETZ"
    TIMESTAMP_TZ = "TIMESTAMPTZ"
    VARCHAR = "VARCHAR"
    BLOB = "BLOB"
    BIT = "BIT"
    INTERVAL = "INTERVAL"

    def __str__(self) -> str:
        return self.value


Type = Union[UDFType, str]


def UDFListType(child: Type) -> str:
    return f"{child}[]"


def UDFMapType(key: Type, value: Type) -> str:
    return f"MAP({key}, {value})"


def UDFStructType(fields: Mapping[str, Type] | Sequence[Type]) -> str:
    """Fields without names are `v1`, `v2` and so on."""
    if not isinstance(fields, Mapping):
        fields = {f"v{place}": kind for place, kind in enumerate(fields, 1)}
    return f"STRUCT({', '.join(f'{identifier(name)} {kind}' for name, kind in fields.items())})"


def UDFAnyParameters() -> None:
    """As `params`, it leaves their types to the function's annotations, or open."""


class UserDefinedFunction:
    def __init__(
        self,
        name: str,
        func: Callable[..., Any],
        params: Sequence[Type] | None,
        return_type: Type,
        use_arrow_type: bool,
    ) -> None:
        self.name, self.func, self.use_arrow_type = name, func, use_arrow_type
        self.params = None if params is None else [str(kind) for kind in params]
        self.return_type = str(return_type)

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        return self.func(*args, **kwargs)


def udf(
    params: Sequence[Type] | None,
    return_type: Type,
    use_arrow_type: bool = False,
    name: str | None = None,
) -> Callable[[Callable[..., Any]], UserDefinedFunction]:
    """Decorates a function, which a SQL step can then call if it is among that step's `udfs`."""
    return lambda func: UserDefinedFunction(
        name or func.__name__, func, params, return_type, use_arrow_type
    )
