"""The steps that sort a partition, or give each row the number of the partition that it goes to."""

from __future__ import annotations

import re
from collections.abc import Sequence
from typing import TYPE_CHECKING, NamedTuple

from . import _syntax
from ._engine import Query
from ._key_types import Hashed, portable_hash, types_of
from ._sql import column_or_expression, identifier, literal
from ._steps import Built
from ._syntax import Columns

if TYPE_CHECKING:
    from ._task import Task

BUCKET = "__bucket__"
NESTED = ("list", "array", "struct", "map", "union")
ORDER = re.compile(
    r"(.*?)(?:\s+(asc|desc)(?:ending)?)?(?:\s+nulls\s+(first|last))?\s*", re.IGNORECASE | re.DOTALL
)


def _split(text: str) -> list[str]:
    """At the commas between expressions."""
    parts, depth = [""], 0
    for piece in re.findall(r"""'[^']*'|"[^"]*"|.""", text, re.DOTALL):
        depth += (piece in ("(", "[", "{")) - (piece in (")", "]", "}"))
        if piece == "," and not depth:
            parts.append("")
        else:
            parts[-1] += piece
    return [part.strip() for part in parts]


def terms(keys: Sequence[str], columns: Sequence[str]) -> list[str]:
    """Like smallpond, it takes "a, b" for two keys, unless that is a column."""
    names = {name.lower() for name in columns}

    def is_column(key: str) -> bool:
        order = ORDER.fullmatch(key)
        return key.lower() in names or bool(order and order[1].lower() in names)

    return [term for key in keys for term in ([key] if is_column(key) else _split(key))]


def expressions(query: Query, view: str, keys: Sequence[str]) -> list[str]:
    columns = list(query.types(view))
    return [column_or_expression(key, columns) for key in terms(keys, columns)]


def columns_of(keys: Sequence[str]) -> Columns:
    """Those that keys may name, be each a column or an expression, with an order or without."""
    names: list[Columns] = []
    for term in {*keys, *(part for key in keys for part in _split(key))}:
        order = ORDER.fullmatch(term)
        assert order
        if order[1].isdecimal() or order[1].lower() == "all":
            return None
        names.append(frozenset([term.lower(), order[1].lower()]))
        if _syntax.parse(query := f"select {order[1]}\nfrom {_syntax.TABLE}"):
            names.append(_syntax.columns_of(query))
    return _syntax.together(*names)


def weighted_sample(select: str, view: str, size: int) -> str:
    """So many rows from all over the view, each with the number that it stands for as `weight`."""
    # The lowest K of N random numbers reach up to about K / N.
    weight = f"if(count(*) over () < {size}, 1, {2**64} / max(__lot__) over ())"
    lowest = f"select {select}, hash(row_number() over ()) as __lot__ from {view} order by __lot__"
    return f"select * exclude (__lot__), {weight} as weight from ({lowest} limit {size})"


class Route(Built):
    """Adds a last column, with each row's new partition."""

    is_by_row = True

    def __init__(self, count: int, keys: Sequence[str] = ()) -> None:
        self.count, self.keys = count, list(keys)

    def content(self) -> object:
        return self.count, self.keys

    def hashed(self, task: Task) -> Hashed | None:
        return None

    def bucket(self, query: Query, views: list[str]) -> str:
        raise NotImplementedError

    def sql(self, query: Query, views: list[str]) -> str:
        return f"select *, ({self.bucket(query, views)})::integer as {BUCKET} from {views[0]}"


class ByHash(Route):
    def summary(self) -> str:
        return f"hash of {', '.join(self.keys)}"

    def sql_in_task(self, task: Task, query: Query, views: list[str], index: int) -> str:
        keys = expressions(query, views[0], self.keys)
        task.hashed = Hashed(keys, list(map(str, types_of(query, views[0], keys))))
        return self.sql(query, views)

    def hashed(self, task: Task) -> Hashed | None:
        return task.hashed

    def bucket(self, query: Query, views: list[str]) -> str:
        keys = expressions(query, views[0], self.keys)
        types = types_of(query, views[0], keys)
        for key, kind in zip(keys, types):
            if kind.id == "varchar" and query.collation(views[0], key):
                advice = "hash by a value that equal keys share, such as lower(KEY)"
                raise ValueError(f"the key {key} has a collation\n  help: {advice}")
        hashes = list(map(portable_hash, keys, types))
        if len(hashes) > 1:  # Frames that list the same keys in another order must match.
            hashes = [" + ".join(f"(hash({it}) >> 16)" for it in hashes)]
        # Hashed again, or a partition's keys would crowd into a part of DuckDB's own hash tables.
        return f"hash({hashes[0]}) % {self.count}"


class ByValue(Route):
    def summary(self) -> str:
        return f"value of {self.keys[0]}"

    def bucket(self, query: Query, views: list[str]) -> str:
        key = column_or_expression(self.keys[0], list(query.types(views[0])))
        error = (
            f"'partition key ' || coalesce({key}::varchar, 'NULL') || "
            f"' is out of range 0-{self.count - 1}'"
        )
        number = f"try_cast({key} as integer)"
        is_valid = f"{number} between 0 and {self.count - 1} and {number} = {key}"
        return f"case when {is_valid} then {number} else error({error}) end"


class Key(NamedTuple):
    expression: str
    is_descending: bool
    has_nulls_first: bool

    def order(self) -> str:
        direction = "desc" if self.is_descending else "asc"
        return f"{direction} nulls {'first' if self.has_nulls_first else 'last'}"

    def is_before(self, bound: str | None) -> str:
        if bound is None:
            return "false" if self.has_nulls_first else f"{self.expression} is not null"
        before = f"{self.expression} {'>' if self.is_descending else '<'} {bound}"
        return f"({self.expression} is null or {before})" if self.has_nulls_first else before


def _keys(query: Query, view: str, by: Sequence[str]) -> list[Key]:
    columns, keys = list(query.types(view)), []
    for term in terms(by, columns):
        order = ORDER.fullmatch(term)
        assert order
        is_column = term.lower() in map(str.lower, columns)
        text, direction, nulls = (term, None, None) if is_column else order.groups()
        # As in ORDER BY, a number is a column's place.
        is_place = text.isdecimal() and text not in columns and 0 < int(text) <= len(columns)
        texts = [columns[int(text) - 1]] if is_place else [text]
        if text.lower() == "all" and "all" not in map(str.lower, columns):
            texts = columns
        flags = (direction or "").lower() == "desc", (nulls or "").lower() == "first"
        keys += [Key(column_or_expression(it, columns), *flags) for it in texts]
    return keys


def _comparable_keys(query: Query, view: str, by: Sequence[str]) -> list[Key]:
    """`<` treats the nulls within a nested value otherwise than ORDER BY does."""
    keys = _keys(query, view, by)
    return [
        Key(f"create_sort_key({key.expression}, '{key.order()}')", False, False)
        if kind.id in NESTED
        else key
        for key, kind in zip(keys, types_of(query, view, [key.expression for key in keys]))
    ]


class Order(Built):
    def __init__(self, by: Sequence[str]) -> None:
        self.by = list(by)

    def content(self) -> object:
        return self.by

    def summary(self) -> str:
        return f"order by {', '.join(self.by)}"

    def sql(self, query: Query, views: list[str]) -> str:
        terms = (f"{key.expression} {key.order()}" for key in _keys(query, views[0], self.by))
        return f"from {views[0]} order by {', '.join(terms)}"


class Sample(Built):
    """Random keys, each with the number of rows that it stands for. Its names say how to sort."""

    def __init__(self, by: Sequence[str], size: int) -> None:
        self.by, self.size = list(by), size

    def content(self) -> object:
        return self.by, self.size

    def summary(self) -> str:
        return f"sample of {', '.join(self.by)}"

    def sql(self, query: Query, views: list[str]) -> str:
        keys = ", ".join(
            f'{key.expression} as "{place} {key.order()}"'
            for place, key in enumerate(_comparable_keys(query, views[0], self.by))
        )
        return weighted_sample(keys, views[0], self.size)


class Bounds(Built):
    """The sampled keys at which each partition but the first begins, as text."""

    def __init__(self, count: int) -> None:
        self.count = count

    def content(self) -> object:
        return self.count

    def summary(self) -> str:
        return f"bounds of {self.count} ranges"

    def sql(self, query: Query, views: list[str]) -> str:
        names = list(query.types(views[0]))[:-1]
        order = ", ".join(f"{identifier(name)} {name.split(' ', 1)[1]}" for name in names)
        before = f"sum(weight) over (order by {order} rows unbounded preceding) - weight"
        shares = f"select *, ({before}) / sum(weight) over () as share from {views[0]}"
        texts = ", ".join(f"{identifier(name)}::varchar" for name in names)
        return (
            f"select {texts} from ({shares}) where floor(share * {self.count}) > 0 "
            f"qualify row_number() over (partition by floor(share * {self.count}) order by share) "
            "= 1 order by share"
        )


class ByRange(Route):
    """Its second input has the bounds. Any give the right order, and good ones give even sizes."""

    def summary(self) -> str:
        return f"range of {', '.join(self.keys)}"

    def view(self, task: Task, query: Query, index: int) -> str:
        self._bounds = [
            list(row.values())
            for batch in self.inputs[1].stream(task, 0).batches
            for row in batch.to_pylist()
        ]
        return super().view(task, query, index)

    def input_views(self, task: Task, query: Query, index: int) -> list[str]:
        return [self.inputs[0].view(task, query, index)]

    def bucket(self, query: Query, views: list[str]) -> str:
        keys = _comparable_keys(query, views[0], self.keys)
        types = types_of(query, views[0], [key.expression for key in keys])

        def values(bound: list[str | None]) -> list[tuple[Key, str | None]]:
            return [
                (key, None if text is None else f"({literal(text)})::{kind}")
                for key, kind, text in zip(keys, types, bound)
            ]

        def is_tied(key: Key, value: str | None) -> str:
            return f"{key.expression} is not distinct from {value or 'null'}"

        def is_before(bound: list[str | None]) -> str:
            test = ""
            for key, value in reversed(values(bound)):
                tied = f" or ({is_tied(key, value)} and ({test}))" if test else ""
                test = key.is_before(value) + tied
            return test

        def partition(last: int) -> str:
            """A key at which several partitions begin is frequent, and they share its rows."""
            first = self._bounds.index(self._bounds[last - 1]) if last else 0
            if last - first < 2:
                return str(last)
            is_frequent = " and ".join(is_tied(*it) for it in values(self._bounds[last - 1]))
            return f"if({is_frequent}, {first} + row_number() over () % {last - first + 1}, {last})"

        def search(low: int, high: int) -> str:
            if low == high:
                return partition(low)
            middle = (low + high) // 2
            below, above = search(low, middle), search(middle + 1, high)
            return f"case when {is_before(self._bounds[middle])} then {below} else {above} end"

        return search(0, min(len(self._bounds), self.count - 1))
