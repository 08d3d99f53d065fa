"""The steps of `group_by` and `distinct`, and how an aggregate is split into two rounds."""

from __future__ import annotations

import re
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any, NamedTuple

from . import _means, _shuffle, _syntax
from ._engine import Query
from ._key_types import types_of
from ._sql import column_or_expression, identifier
from ._steps import Built

if TYPE_CHECKING:
    from ._task import Task

# How the results of an aggregate on parts of a group give its result on the whole.
MERGES = {
    **dict.fromkeys(["count", "count_star"], "sum({})::bigint"),
    **dict.fromkeys(["sum", "count_if", "countif"], "sum({})"),
    **{name: name + "({})" for name in ("min", "max", "any_value", "bool_and", "bool_or")},
    **{name: name + "({})" for name in ("bit_and", "bit_or", "bit_xor", "product")},
}
MEANS = ("avg", "mean")
# A row that is there twice makes no difference to these.
IDEMPOTENT = ("min", "max", "bool_and", "bool_or", "bit_and", "bit_or")
TOKEN = re.compile(rf"{_syntax.QUOTED}|[\w.]+|\S", re.DOTALL)
ALIAS = re.compile(r'(.*\S)\s+as\s+(\w+|"(?:[^"]|"")+")\s*', re.IGNORECASE | re.DOTALL)


class Call(NamedTuple):
    function: str
    # With their parentheses, and any FILTER after those.
    arguments: str


class Split(NamedTuple):
    """A select list whose aggregates can all be merged from their results on parts."""

    calls: list[Call]
    # The text before, between and after the calls.
    rest: list[str]
    names: list[str]


class Grouping(NamedTuple):
    """Without `aggregates`, every column is a key."""

    keys: list[str]
    aggregates: str | None

    def text(self) -> str:
        if self.aggregates is None:
            return "distinct rows"
        by = f" by {', '.join(self.keys)}" if self.keys else ""
        return " ".join(self.aggregates.split()) + by

    def query(self) -> str:
        return f"select {self.aggregates}\nfrom {_syntax.TABLE}"

    def columns(self) -> _syntax.Columns:
        if self.aggregates is None:
            return None
        return _syntax.together(_shuffle.columns_of(self.keys), _syntax.columns_of(self.query()))

    def needs_all_groups(self) -> bool:
        """As a window over the groups does."""
        return _syntax.looks_beyond_group(self.aggregates and _syntax.parse(self.query()))

    def ignores_repeats(self) -> bool:
        if self.aggregates is None:
            return True
        select = _syntax.parse(self.query())
        return select is not None and all(
            it.get("distinct") or _syntax.function_of(it) in {"", *IDEMPOTENT}
            for it in _syntax.expressions(select)
            if _syntax.function_of(it) not in _syntax.row_functions()
        )

    def split(self) -> Split | None:
        select = _syntax.parse(self.query()) if self.aggregates else None
        if not select or self.columns() is None:
            return None
        assert self.aggregates
        if "collate" in self.aggregates.lower():  # Not every aggregate keeps a collation.
            return None
        known, count = {*MERGES, *MEANS}, 0
        for it in _syntax.expressions(select, stop_at=known):
            function = _syntax.function_of(it)
            if function in known:
                arguments = it.get("arguments", it.get("children", ()))
                if it["distinct"] or it["order_bys"]["orders"] or len(arguments) > 1:
                    return None
                count += 1
            elif _is_foreign(it, self.keys):
                return None
        calls, rest = _cut(self.aggregates, known)
        # The two differ where a call is written otherwise, as in `x.sum()`.
        return Split(calls, rest, _syntax.output_names(select)) if len(calls) == count > 0 else None

    def select_keys(self, query: Query, view: str) -> list[tuple[str, str]]:
        """Each key's expression, and that as an item of a select list."""
        columns = list(query.types(view))
        if self.aggregates is None:
            return [(identifier(name),) * 2 for name in columns]
        found = []
        for term in _shuffle.terms(self.keys, columns):
            if term.isdecimal() and term not in columns:  # As in `sort`, it is a column's place.
                if not 0 < int(term) <= len(columns):
                    raise ValueError(f"the key {term} is not the place of one of {columns}")
                found.append((identifier(columns[int(term) - 1]),) * 2)
                continue
            value = column_or_expression(term, columns)
            alias = None if value == identifier(term) else ALIAS.fullmatch(term)
            value = column_or_expression(alias[1], columns) if alias else value
            found.append((value, f"{value} as {alias[2]}" if alias else value))
        return found


def _is_foreign(expression: dict[str, Any], keys: Sequence[str]) -> bool:
    """Whether it needs more than the keys and the merged results."""
    if function := _syntax.function_of(expression):
        return function not in _syntax.row_functions()
    return ".".join(expression.get("column_names", ())) not in ("", *keys)


def _cut(text: str, functions: set[str]) -> tuple[list[Call], list[str]]:
    tokens = [it for it in TOKEN.finditer(text) if not it[0].startswith(("--", "/*"))]
    words = [*(it[0].lower() for it in tokens), "", ""]

    def after_parentheses(place: int) -> int:
        depth = 1
        while depth:
            place += 1
            depth += (words[place] == "(") - (words[place] == ")")
        return place + 1

    calls, rest, done, place = [], [], 0, 0
    while place < len(tokens):
        if words[place] not in functions or words[place + 1] != "(":
            place += 1
            continue
        after = after_parentheses(place + 1)
        if words[after : after + 2] == ["filter", "("]:
            after = after_parentheses(after + 1)
        rest.append(text[done : tokens[place].start()])
        done = tokens[after - 1].end()
        calls.append(Call(words[place], text[tokens[place].end() : done]))
        place = after
    return calls, [*rest, text[done:]]


def _group_by(count: int) -> str:
    return f"group by {', '.join(map(str, range(1, count + 1))) or '()'}"


def _bucket(keys: Sequence[str], count: int) -> str:
    # Hashed again, or a partition's keys would crowd into a part of DuckDB's own hash tables.
    return f"hash(hash({', '.join(keys) or 0})) % {count}"


class OfGroups(Built):
    def __init__(self, grouping: Grouping) -> None:
        self.grouping = grouping

    def content(self) -> object:
        return self.grouping

    def summary(self) -> str:
        return self.grouping.text()

    def keeps_columns(self) -> bool:
        return self.grouping.aggregates is None


class Aggregate(OfGroups):
    """Of groups that are whole."""

    def sql(self, query: Query, views: list[str]) -> str:
        if self.grouping.aggregates is None:
            return f"select distinct * from {views[0]}"
        keys = [item for _, item in self.grouping.select_keys(query, views[0])]
        items = ", ".join([*keys, self.grouping.aggregates])
        return f"select {items}\nfrom {views[0]} {_group_by(len(keys))}"


class Variety(OfGroups):
    """The share of the first rows that have a key of their own."""

    ROWS = 200_000

    def summary(self) -> str:
        return "count the keys of the first rows"

    def sql(self, query: Query, views: list[str]) -> str:
        keys = ", ".join(key for key, _ in self.grouping.select_keys(query, views[0]))
        first = f"select hash({keys}) as key from {views[0]} limit {self.ROWS}"
        return f"select count(distinct key) / {self.ROWS} as share from ({first})"


class ByGroup(_shuffle.Route):
    def __init__(self, count: int, grouping: Grouping) -> None:
        super().__init__(count, grouping.keys)
        self.grouping = grouping

    def content(self) -> object:
        return self.count, self.grouping

    def summary(self) -> str:
        return f"hash of {', '.join(self.keys) or 'the row'}"

    def bucket(self, query: Query, views: list[str]) -> str:
        return _bucket([key for key, _ in self.grouping.select_keys(query, views[0])], self.count)


class Partial(OfGroups):
    """The keys, and then a column for each call, on the part of each group that is here."""

    def __init__(self, grouping: Grouping, split: Split) -> None:
        super().__init__(grouping)
        self.split = split

    def summary(self) -> str:
        return f"partial {super().summary()}"

    def sql(self, query: Query, views: list[str]) -> str:
        keys = [item for _, item in self.grouping.select_keys(query, views[0])]
        parts = [
            f"{self._part(query, views[0], call)} as __part{place}__"
            for place, call in enumerate(self.split.calls)
        ]
        return f"select {', '.join(keys + parts)} from {views[0]} {_group_by(len(keys))}"

    def _part(self, query: Query, view: str, call: Call) -> str:
        function, arguments = call
        if function not in MEANS:
            return function + arguments
        _, kind = types_of(query, view, [f"avg{arguments}", f"min{arguments}"])
        return _means.part(arguments, kind)


class ByPartialKey(_shuffle.Route):
    def __init__(self, count: int, split: Split) -> None:
        super().__init__(count)
        self.split = split

    def summary(self) -> str:
        return "hash of the keys"

    def bucket(self, query: Query, views: list[str]) -> str:
        keys = list(query.types(views[0]))[: -len(self.split.calls)]
        return _bucket(list(map(identifier, keys)), self.count)


class Merge(Partial):
    def summary(self) -> str:
        return f"merge {self.grouping.text()}"

    def sql_in_task(self, task: Task, query: Query, views: list[str], index: int) -> str:
        return self.sql(query, views, task)

    def sql(self, query: Query, views: list[str], task: Task | None = None) -> str:
        (calls, rest, names), columns = self.split, list(query.types(views[0]).items())
        keys = [name for name, _ in columns[: -len(calls)]]
        items = rest[0]
        for (function, _), (part, kind), after in zip(calls, columns[len(keys) :], rest[1:]):
            merge = MERGES.get(function) or _means.merge(kind, task)
            items += f"({merge.format(part)}){after}"
        merged = f"{', '.join([*map(identifier, keys), items])}\nfrom {views[0]}"
        titles = ", ".join(map(identifier, keys + names))
        return f"from (select {merged} {_group_by(len(keys))}) as groups({titles})"
