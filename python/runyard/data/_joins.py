"""The steps of a join, and of a union."""

from __future__ import annotations

from collections import Counter
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any, NamedTuple

from . import _engine
from ._engine import Query
from ._key_types import compared_as
from ._shuffle import BUCKET, Route, expressions, weighted_sample
from ._sql import checked_cast, identifier, no_rows
from ._steps import Built, Sql, Step

if TYPE_CHECKING:
    from ._task import Task

HOWS = ("inner", "left", "right", "outer", "semi", "anti")
LEFT, RIGHT = 0, 1
# The keys that are sampled from each side, for each partition of the join.
SAMPLES = 400
# A key is frequent with this part of a partition's fair number of rows.
FREQUENT = 0.25


class Pairing(NamedTuple):
    how: str
    # Of the left side, and of the right.
    keys: tuple[list[str], list[str]]
    # The keys are columns of both sides, which the result has once.
    is_shared: bool
    suffix: str

    def only_filters(self) -> bool:
        return self.how in ("semi", "anti")

    def keeps_unmatched(self, side: int) -> bool:
        return self.how in (("left", "outer", "anti"), ("right", "outer"))[side]

    def may_go_to_all(self, side: int) -> bool:
        """Whether the result is right if every task has all of that side."""
        return not self.keeps_unmatched(side) and not (side == LEFT and self.only_filters())

    def text(self) -> str:
        left, right = (", ".join(keys) for keys in self.keys)
        return f"{self.how} join on {left}" + ("" if self.is_shared else f" = {right}")


def _key_names(count: int) -> list[str]:
    return [f"__key{place}__" for place in range(count)]


def _named_keys(query: Query, view: str, keys: Sequence[str]) -> str:
    found = expressions(query, view, keys)
    return ", ".join(f"{key} as {name}" for key, name in zip(found, _key_names(len(found))))


class KeySample(Built):
    """Keys from all over a partition, each with the number of rows that it stands for."""

    def __init__(self, keys: Sequence[str], size: int) -> None:
        self.keys, self.size = list(keys), size

    def content(self) -> object:
        return self.keys, self.size

    def summary(self) -> str:
        return f"sample of {', '.join(self.keys)}"

    def keeps_columns(self) -> bool:
        return False

    def sql(self, query: Query, views: list[str]) -> str:
        return weighted_sample(_named_keys(query, views[0], self.keys), views[0], self.size)


class Skew:
    """The keys that would overload a partition. Every task finds the same in the two samples.

    Such a key's rows are dealt out evenly on the side that has more of them, and the other side's
    go to every partition.
    """

    def __init__(self, query: Query, samples: Sequence[str], pairing: Pairing, count: int) -> None:
        left, right = (list(query.types(view).values())[:-1] for view in samples)
        if len(left) != len(right):
            raise ValueError(f"it has {len(left)} key(s) on the left and {len(right)} on the right")
        self.types = [compared_as(query, *pair) for pair in zip(left, right)]
        names = _key_names(len(left))
        rows: list[Counter[int]] = [Counter(), Counter()]
        frequent = set()
        for side, view in enumerate(samples[: 1 if pairing.only_filters() else 2]):
            found = query.cursor.execute(
                f"select {self.hash(names)}, sum(weight), count(*) from {view} "
                f"where not ({self.has_null(names)}) group by 1"
            ).fetchall()
            rows[side].update({key: round(weight) for key, weight, _ in found})
            least = sum(rows[side].values()) * FREQUENT / count
            frequent |= {key for key, weight, seen in found if weight > least and seen > 2}
        on_left = {key for key in frequent if rows[LEFT][key] >= rows[RIGHT][key]}
        self._dealt = sorted(on_left), sorted(frequent - on_left)

    def hash(self, keys: Sequence[str]) -> str:
        return f"hash({', '.join(f'{key}::{kind}' for key, kind in zip(keys, self.types))})"

    @staticmethod
    def has_null(keys: Sequence[str]) -> str:
        return " or ".join(f"{key} is null" for key in keys)

    def is_dealt(self, side: int, keys: Sequence[str]) -> str | None:
        """A condition, if any key is dealt out on that side."""
        hashes = ", ".join(f"{key}::ubigint" for key in self._dealt[side])
        is_listed = f"list_contains([{hashes}], {self.hash(keys)})"
        return f"({is_listed} and not ({self.has_null(keys)}))" if hashes else None


class ByJoinKey(Route):
    """Its inputs are one side's rows, and the samples of both sides."""

    def __init__(self, count: int, pairing: Pairing, side: int) -> None:
        super().__init__(count, pairing.keys[side])
        self.pairing, self.side = pairing, side

    def content(self) -> object:
        return self.count, self.pairing, self.side

    def summary(self) -> str:
        return f"hash of {', '.join(self.keys)}, with frequent keys shared out"

    def keeps_columns(self) -> bool:
        return False

    def sql(self, query: Query, views: list[str]) -> str:
        skew = Skew(query, views[1:], self.pairing, self.count)
        keys, rows = expressions(query, views[0], self.keys), views[0]
        is_dealt = skew.is_dealt(self.side, keys) or "false"
        # A null matches nothing, so its row may go anywhere.
        if self.pairing.keeps_unmatched(self.side):
            is_dealt += f" or {skew.has_null(keys)}"
        else:
            rows += f" where not ({skew.has_null(keys)})"
        bucket = f"hash({skew.hash(keys)})"
        if is_dealt != "false":
            bucket = f"if({is_dealt}, (row_number() over ())::ubigint, {bucket})"
        bucket = f"({bucket} % {self.count})::integer"
        if is_copied := skew.is_dealt(1 - self.side, keys):
            bucket = f"unnest(if({is_copied}, range({self.count})::integer[], [{bucket}]))"
        return f"select *, {bucket} as {BUCKET} from {rows}"


class Match(Built):
    """Joins a partition of each side. After a shuffle, its inputs also have the two samples."""

    def __init__(self, pairing: Pairing, smaller: int | None) -> None:
        """The `smaller` side is put in a hash table. With None, DuckDB chooses."""
        self.pairing, self.smaller = pairing, smaller

    def content(self) -> object:
        return self.pairing, self.smaller

    def summary(self) -> str:
        return self.pairing.text()

    def keeps_columns(self) -> bool:
        return False

    def sql_in_task(self, task: Task, query: Query, views: list[str], index: int) -> str:
        # DuckDB takes a stream for one row, and would hash the larger side. The setting holds for
        # the whole task, so it is left alone where a user's query may have a join of its own.
        steps = task.plan.step.fused()
        if self.smaller is not None and not any(
            isinstance(it, Sql) and len(it.template.frames) > 1 for it in steps
        ):
            query.cursor.execute("set disabled_optimizers = 'join_order,build_side_probe_side'")
        return self.sql(query, views)

    def sql(self, query: Query, views: list[str]) -> str:
        pairing, how = self.pairing, self.pairing.how
        counts = [len(expressions(query, *it)) for it in zip(views, pairing.keys)]
        if counts[LEFT] != counts[RIGHT]:
            raise ValueError(f"it has {counts[0]} key(s) on the left and {counts[1]} on the right")
        sides = [
            f"(select *, {_named_keys(query, view, keys)} from {view}) as {alias}"
            for view, keys, alias in zip(views, pairing.keys, "lr")
        ]
        left, right = ([f"{alias}.{name}" for name in _key_names(counts[0])] for alias in "lr")
        equal = " and ".join(f"{ours} = {theirs}" for ours, theirs in zip(left, right))
        if self.smaller == LEFT and not pairing.only_filters():
            sides, how = sides[::-1], {"left": "right", "right": "left"}.get(how, how)
        conditions = ["true"]
        if views[2:] and how in ("left", "right", "outer"):
            # A row that went to every partition has a match, though perhaps not in this one.
            skew = Skew(query, views[2:], pairing, self.partitions)
            for side, dealt, copied in ((LEFT, left, right), (RIGHT, right, left)):
                if is_copy := skew.is_dealt(side, copied):
                    conditions.append(f"not ({dealt[0]} is null and {is_copy})")
        join = f"{sides[0]} {'full' if how == 'outer' else how} join {sides[1]} on {equal}"
        return f"select {self._columns(query, views)} from {join} where {' and '.join(conditions)}"

    def _columns(self, query: Query, views: list[str]) -> str:
        pairing = self.pairing
        left, right = (query.types(view) for view in views[:2])
        chosen = {name.lower(): (f"l.{identifier(name)}", name) for name in left}
        shared = expressions(query, views[LEFT], pairing.keys[LEFT]) if pairing.is_shared else []
        for name in () if pairing.only_filters() else right:
            value, folded = f"r.{identifier(name)}", name.lower()
            if identifier(folded) in map(str.lower, shared):
                ours, title = chosen[folded]
                if pairing.how == "outer":
                    kind = compared_as(query, left[title], right[name])
                    chosen[folded] = f"coalesce({ours}::{kind}, {value}::{kind})", title
                elif pairing.how == "right":
                    chosen[folded] = value, title
                continue
            title = name + pairing.suffix * (folded in map(str.lower, left))
            if title.lower() in chosen:
                advice = "give another suffix=, or rename it with map"
                raise ValueError(f"two columns would be named {title}\n  help: {advice}")
            chosen[title.lower()] = value, title
        return ", ".join(f"{value} as {identifier(title)}" for value, title in chosen.values())


class Concatenate(Step):
    """Its partitions are those of its inputs in turn, or one with them all."""

    def summary(self) -> str:
        return f"the rows of {len(self.inputs)} frames, by name"

    def hashed(self, task: Task) -> None:
        return None

    def view(self, task: Task, query: Query, index: int) -> str:
        sides, first = [], 0
        for step in self.inputs:
            own = index - first if self.partitions > 1 else 0
            is_here = 0 <= own < step.partitions
            view = step.view(task, query, own if is_here else 0)
            if types := query.types(view):
                sides.append((f"(from {view})" if is_here else f"({no_rows(types)})", types))
            first += step.partitions
        query.labels.append(self.label)
        with task.blame(self.label):
            return query.view(_united(query, sides)) if sides else view


def _united(query: Query, sides: Sequence[tuple[str, dict[str, Any]]]) -> str:
    """Of selects with those types. DuckDB would round values to a column's common type."""
    selects = [select for select, _ in sides]
    casts: list[list[str]] = [[] for _ in sides]
    for name, common in query.types(f"({' union all by name '.join(selects)})").items():
        found = [
            (place, column, str(kind))
            for place, (_, types) in enumerate(sides)
            for column, kind in types.items()
            if column.lower() == name.lower() and kind.id != "null"
        ]
        if len({kind for *_, kind in found}) < 2 or not _engine.MAY_ROUND.search(str(common)):
            continue
        wider = str(common)
        said = f"a value in {name!r} would change as a {wider}, which another frame needs"
        said += "\n  help: cast the column to one type in all frames first: "
        for place, column, kind in (it for it in found if it[2] != wider):
            casts[place].append(
                f"{checked_cast(column, kind, wider, said)} as {identifier(column)}"
            )
    return " union all by name ".join(
        f"(select * replace ({', '.join(own)}) from {select})" if own else select
        for select, own in zip(selects, casts)
    )
