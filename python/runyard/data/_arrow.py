"""Streams of Arrow batches, and their schemas."""

from __future__ import annotations

import contextlib
import datetime
import itertools
import numbers
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import pyarrow as pa

from . import _objects

# The schema of rows that a function never made.
UNKNOWN = pa.schema([])
# In a schema's metadata: DuckDB's types of its columns, some of which Arrow lacks.
TYPES = b"runyard.duckdb_types"

# Polars has these, which many of Arrow's functions do not take.
VIEWS = {pa.string_view(): pa.large_string(), pa.binary_view(): pa.large_binary()}


class Stream(NamedTuple):
    schema: Any
    batches: Iterator[Any]


def rebatch(stream: Stream, rows: int, most_bytes: float = float("inf")) -> Iterator[Any]:
    """Tables of so many rows, but for the last, and for those that reach `most_bytes` first."""
    held, count, size = [], 0, 0
    for batch in stream.batches:
        while batch.num_rows:
            part, batch = batch.slice(0, rows - count), batch.slice(min(rows - count, len(batch)))
            held.append(part)
            count, size = count + part.num_rows, size + part.nbytes
            if count == rows or size >= most_bytes:
                yield pa.Table.from_batches(held, stream.schema)
                held, count, size = [], 0, 0
    if held:
        yield pa.Table.from_batches(held, stream.schema)


def head(batches: Iterator[Any], rows: int) -> Iterator[Any]:
    """Asks for no batch that it does not need."""
    while rows > 0 and (batch := next(batches, None)) is not None:
        yield batch.slice(0, rows)
        rows -= batch.num_rows


def _plain(kind: Any) -> Any:
    if pa.types.is_dictionary(kind):
        return _plain(kind.value_type)
    if pa.types.is_struct(kind):
        return pa.struct([field.with_type(_plain(field.type)) for field in kind])
    if pa.types.is_list(kind) or pa.types.is_large_list(kind):
        return pa.list_(_plain(kind.value_type))
    return replaced(kind, _without_view)


def _without_view(kind: Any) -> Any:
    return next((new for old, new in VIEWS.items() if kind == old), kind)


def replaced(kind: Any, others: Callable[[Any], Any]) -> Any:
    """With the type that `others` gives for each simple one, at any depth."""
    if pa.types.is_struct(kind):
        return pa.struct([field.with_type(replaced(field.type, others)) for field in kind])
    if pa.types.is_map(kind):
        key, item = replaced(kind.key_type, others), replaced(kind.item_type, others)
        return kind if (key, item) == (kind.key_type, kind.item_type) else pa.map_(key, item)
    if pa.types.is_dictionary(kind):
        return pa.dictionary(kind.index_type, replaced(kind.value_type, others), kind.ordered)
    if is_list(kind):
        field = kind.value_field.with_type(replaced(kind.value_type, others))
        is_large = pa.types.is_large_list(kind)
        return pa.large_list(field) if is_large else pa.list_(field, getattr(kind, "list_size", -1))
    return others(kind)


def is_list(kind: Any) -> bool:
    return isinstance(kind, (pa.ListType, pa.LargeListType, pa.FixedSizeListType))


def _with(schema: Any, others: Callable[[Any], Any]) -> Any:
    return pa.schema([it.with_type(replaced(it.type, others)) for it in schema], schema.metadata)


def without_halves(schema: Any) -> Any:
    """DuckDB has no float16."""
    return _with(schema, lambda kind: pa.float32() if kind == pa.float16() else kind)


def in_microseconds(schema: Any, is_cut: Callable[[Any], bool]) -> Any:
    """With microseconds in the types of nanoseconds for which `is_cut` is true."""

    def coarser(kind: Any) -> Any:
        if getattr(kind, "unit", "") != "ns" or not is_cut(kind):
            return kind
        if pa.types.is_timestamp(kind):
            return pa.timestamp("us", kind.tz)
        return pa.time64("us") if pa.types.is_time(kind) else pa.duration("us")

    return _with(schema, coarser)


def check_microseconds(rows: Any, coarse: Any, reader: str) -> None:
    """Raises if a value does not fit the schema that `in_microseconds` has made of its own."""
    for column, field in zip(rows.columns, coarse):
        try:
            if column.type != field.type:
                column.cast(field.type)
        except pa.ArrowInvalid:
            raise ValueError(
                f"the column {field.name!r} has nanoseconds, which {reader} drops from a "
                f"{column.type}\n  help: leave it out, or cast it to integers or microseconds"
            ) from None


def bare(schema: Any) -> Any:
    """Its names and types, with ordinary lists, and values in place of dictionaries.

    An Arrow file has one dictionary for a column, where each batch may have its own.
    """
    return pa.schema([(field.name, _plain(field.type)) for field in schema])


def unify(schemas: Sequence[Any]) -> Any:
    """The schema that holds the rows of them all. Raises `pa.ArrowException` if there is none."""
    if all(schema == schemas[0] for schema in schemas):
        return schemas[0]
    unified = pa.unify_schemas(list(schemas), promote_options="permissive")
    for place, field in enumerate(unified):
        kinds = {it.field(field.name).type for it in schemas if field.name in it.names}
        # Arrow would choose a type that holds only some of the integers.
        if pa.uint64() in kinds and pa.types.is_signed_integer(field.type):
            unified = unified.set(place, field.with_type(pa.decimal128(38, 0)))
    # Beside a wider scale, the 38 digits that DuckDB can hold would become more.
    return pa.schema(
        (field.name, pa.decimal128(38, field.type.scale))
        if pa.types.is_decimal256(field.type)
        else field
        for field in unified
    )


def conform(rows: Any, schema: Any) -> Any:
    """A table or a batch, in a schema that `unify` has made of its own."""
    if rows.schema == schema:
        return rows
    columns = [
        rows[field.name].cast(field.type)
        if field.name in rows.schema.names
        else pa.nulls(rows.num_rows, field.type)
        for field in schema
    ]
    return type(rows).from_arrays(columns, schema=schema)


def is_vague(schema: Any) -> bool:
    """Whether other rows may yet say more about its types."""

    def has_null(kind: Any) -> bool:
        inner = (kind.field(place).type for place in range(kind.num_fields))
        return pa.types.is_null(kind) or any(map(has_null, inner))

    return not schema or any(map(has_null, schema.types))


def with_integers(table: Any) -> Any:
    """A sum of integers has 128 bits, which only a decimal holds. In Python it is an integer."""
    for place, field in enumerate(table.schema):
        if field.type == pa.decimal128(38, 0):
            try:
                table = table.set_column(place, field.name, table[place].cast(pa.int64()))
            except pa.ArrowInvalid:
                continue
    return table


def to_pandas(table: Any) -> Any:
    """Integers beside nulls become floats, as is usual there, unless that could round one."""
    import pandas as pd
    import pyarrow.compute as pc

    table = with_integers(table)
    frame = table.to_pandas()
    nullable = {pa.int64(): pd.Int64Dtype(), pa.uint64(): pd.UInt64Dtype()}
    for place, column in enumerate(table.columns):
        may_round = pa.types.is_integer(column.type) and 0 < column.null_count < len(column)
        if may_round and max(map(abs, pc.min_max(column).as_py().values())) > 2**53:
            frame.isetitem(place, column.to_pandas(types_mapper=nullable.get).array)
    return frame


def to_rows(table: Any) -> list[dict[str, Any]]:
    check_microseconds(table, in_microseconds(table.schema, pa.types.is_time), "Python")
    rows: list[dict[str, Any]] = table.to_pylist()
    for name in [field.name for field in table.schema if field.type == pa.decimal128(38, 0)]:
        for row in rows:
            row[name] = None if row[name] is None else int(row[name])
    return rows


def from_rows(rows: Sequence[Any], schema: Any = None, origin: Any = UNKNOWN) -> Any:
    """Has the keys of every row. `origin` has the types of values that do not tell theirs."""
    for row in rows:
        if not isinstance(row, dict) or not row:
            raise TypeError(f"a row is a dict of its columns, and this is {row!r:.80}")
    if schema is not None:
        _check_kept(rows, pa.struct(schema), "a row")
        return pa.Table.from_pylist(rows, schema=schema)
    columns = {}
    for name in dict.fromkeys(key for row in rows for key in row):
        try:
            columns[name] = _column([row.get(name) for row in rows], name, origin)
        except (pa.ArrowException, OverflowError) as error:
            raise TypeError(f"the values of {name!r} have no one type: {error}") from None
    return pa.table(columns)


def _check_kept(values: Sequence[Any], kind: Any, name: str) -> None:
    """Arrow would drop keys, fractions and times of day that the type has no room for."""
    lost: Iterator[Any] = iter(())
    if pa.types.is_struct(kind):
        rows = [row for row in values if isinstance(row, dict)]
        if others := set().union(*rows) - {field.name for field in kind}:
            raise TypeError(f"{name} has the key {min(map(str, others))!r}, which the schema lacks")
        for field in kind:
            _check_kept([row.get(field.name) for row in rows], field.type, repr(field.name))
    elif pa.types.is_map(kind):
        maps = (dict(it) for it in values if it is not None)
        _check_kept([item for it in maps for item in it.values()], kind.item_type, name)
    elif is_list(kind):
        if not pa.types.is_floating(kind.value_type):
            lists = (it for it in values if hasattr(it, "__iter__"))
            _check_kept([item for it in lists for item in it], kind.value_type, name)
    elif pa.types.is_integer(kind):
        if not set(map(type, values)) <= {int, type(None)}:
            lost = (it for it in values if isinstance(it, numbers.Number) and it % 1)  # type: ignore[operator]
    elif pa.types.is_date(kind) or pa.types.is_timestamp(kind):
        times = (it for it in values if isinstance(it, datetime.datetime))
        if pa.types.is_date(kind):
            lost = (it for it in times if it.time() != datetime.time())
        else:
            lost = (
                it for it in times if it.microsecond % {"s": 10**6, "ms": 1000}.get(kind.unit, 1)
            )
    if getattr(kind, "unit", "ns") != "ns":
        lost = itertools.chain(lost, filter(_objects.nanoseconds, values))
    for value in lost:
        raise TypeError(f"{name} has {value!r}, which the schema's {kind} would change")


def _column(values: Sequence[Any], name: str, origin: Any) -> Any:
    try:
        column = pa.array(values)
    except (pa.ArrowException, OverflowError):
        # A map's pairs, or an integer of over 63 bits.
        kinds = [origin.field(name).type] if name in origin.names else []
        if all(isinstance(it, numbers.Integral) for it in values if it is not None):
            kinds = [*filter(pa.types.is_decimal, kinds), pa.uint64(), pa.decimal128(38, 0)]
        for kind in [*kinds, pa.list_(pa.uint64())]:
            with contextlib.suppress(pa.ArrowException, OverflowError, TypeError, ValueError):
                _check_kept(values, kind, name)
                return pa.array(values, kind)
        raise
    if pa.types.is_decimal128(column.type):  # Its digits would differ from batch to batch.
        return column.cast(pa.decimal128(38, column.type.scale))
    kind = _objects.exact_type(values, column.type, name)
    return column if kind == column.type else pa.array(values, kind)


def as_table(value: Any) -> Any:
    table = _table(value)
    return conform(table, _with(table.schema, _without_view))


def _from_pandas(frame: Any) -> Any:
    # An index with a name holds data, as the keys of a `groupby` do.
    named = [it for it in frame.index.names if it is not None and it not in frame.columns]
    frame = frame.reset_index(named) if named else frame
    table = pa.Table.from_pandas(frame, preserve_index=False)
    for place, field in enumerate(table.schema):
        if (column := frame.iloc[:, place]).dtype == object:
            kind = _objects.exact_type(column.dropna().tolist(), field.type, field.name)
            if kind != field.type:
                table = table.set_column(place, field.name, pa.array(column, kind))
    return table


def _table(value: Any) -> Any:
    if isinstance(value, pa.Table):
        return value
    if type(value).__module__.startswith("pandas") and hasattr(value, "columns"):
        return _from_pandas(value)
    if isinstance(value, dict) or hasattr(value, "__arrow_c_stream__"):
        return pa.table(value)
    raise TypeError(f"a pyarrow.Table is needed, and this is {value!r:.80}")
