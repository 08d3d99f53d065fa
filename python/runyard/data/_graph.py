"""The steps that a script makes and the planner replaces, and what follows from their graph."""

from __future__ import annotations

from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

from . import _chance, _engine, _shuffle, _syntax
from ._groups import Grouping
from ._joins import RIGHT, Pairing
from ._steps import Sql, Step
from ._syntax import Columns, together

if TYPE_CHECKING:
    from ._publish import Delivery


class Table(Step):
    def __init__(self, table: Any) -> None:
        self.table = table


class Regroup(Step):
    """Other partitions for the same rows, in the same order."""

    def __init__(self, by_rows: bool) -> None:
        self.by_rows = by_rows


class Shuffle(Step):
    def __init__(self, route: _shuffle.Route) -> None:
        self.route = route

    def summary(self) -> str:
        return self.route.summary()


class Sort(Step):
    def __init__(self, by: Sequence[str], *, is_whole: bool) -> None:
        self.by, self.is_whole = by, is_whole

    def summary(self) -> str:
        return ", ".join(self.by)


class Head(Step):
    def __init__(self, rows: int) -> None:
        self.rows = rows


class Join(Step):
    def __init__(self, pairing: Pairing, *, is_whole: bool) -> None:
        self.pairing, self.is_whole = pairing, is_whole

    def summary(self) -> str:
        return self.pairing.text()


class Group(Step):
    def __init__(self, grouping: Grouping, *, is_whole: bool) -> None:
        self.grouping, self.is_whole = grouping, is_whole

    def summary(self) -> str:
        return self.grouping.text()


class Union(Step):
    pass


class Write(Step):
    def __init__(self, delivery: Delivery) -> None:
        self.delivery = delivery


def stored(step: Step) -> Step | None:
    return step.stored() if step.stored else None


def in_order(targets: Sequence[Step], *, past_stored: bool = False) -> list[Step]:
    """Each after its inputs. A long chain must not recurse."""
    ordered: dict[Step, None] = {}
    stack = list(reversed(targets))
    while stack:
        inputs = stack[-1].inputs if past_stored or not stored(stack[-1]) else ()
        if waiting := [it for it in inputs if it not in ordered]:
            stack += reversed(waiting)
        else:
            ordered.setdefault(stack.pop())
    return list(ordered)


def _sql_of(step: Step) -> str:
    is_sql = isinstance(step, (Sql, Shuffle, Sort, _shuffle.Order, Join, Group))
    return step.summary() if is_sql else ""


def may_have_collation(step: Step) -> bool:
    """Whether a step before it may have given a column one."""
    makers = (Sql, Group)
    before = (it for it in in_order(step.inputs, past_stored=True) if isinstance(it, makers))
    selects = (it for it in before if not (isinstance(it, Sql) and it.is_filter))
    return any(_engine.COLLATE.search(it.summary()) for it in selects)


def keeps_order(step: Step) -> bool:
    """Whether rows that come in a fixed order leave in one. A sort leaves ties to chance."""
    if isinstance(step, Sql):
        return not _chance.REORDERING_SQL.search(step.text)
    return not isinstance(step, (Sort, _shuffle.Order, Join, Group))


def may_vary(step: Step, *, is_in_order: bool) -> bool:
    """Whether it may give other rows when it is computed again from the same ones."""
    if isinstance(step, _chance.Lots) or _chance.RANDOM_SQL.search(_sql_of(step)):
        return True
    if step.functions():
        return True
    if is_in_order and (keeps_order(step) or not isinstance(step, Sql)):
        return False
    if isinstance(step, Shuffle) and isinstance(step.route, _chance.AtRandom):
        return True
    is_cut = isinstance(step, Head) or (isinstance(step, Regroup) and step.partitions > 1)
    return is_cut or bool(_chance.ORDER_DEPENDENT_SQL.search(_sql_of(step)))


def needed_of(step: Step, place: int, wanted: Columns) -> Columns:
    """The columns that a step needs of one input, to give those that are `wanted` of it."""
    if isinstance(step, Sql):
        query = step.plain_query()
        return _syntax.columns_of(query, wanted) if query else None
    if isinstance(step, Group):
        return step.grouping.columns()
    if isinstance(step, Join):
        pairing = step.pairing
        if place == RIGHT and pairing.only_filters():
            wanted = frozenset()
        elif wanted:
            # A column has the suffix only while the left side has one of its name.
            wanted |= {name.removesuffix(pairing.suffix.lower()) for name in wanted}
        keys = pairing.keys[place]
        return None if wanted is None else together(wanted, _shuffle.columns_of(keys))
    if wanted is None or isinstance(step, (Regroup, Head, Union)):
        return wanted
    if isinstance(step, (Sort, _shuffle.Order)):
        return together(wanted, _shuffle.columns_of(step.by))
    return None


def needed_columns(steps: Sequence[Step], targets: Sequence[Step]) -> dict[Step, Columns]:
    """Of each join, sort or grouping, and each step after one. Other plans need no parser."""
    relevant: set[Step] = set()
    for step in steps:
        is_mover = isinstance(step, (Join, Group, Sort)) and not stored(step)
        if is_mover or relevant.intersection(step.inputs):
            relevant.add(step)
    needed: dict[Step, Columns] = dict.fromkeys(targets)
    for step in reversed(steps):
        for place, below in enumerate(step.inputs if step in relevant else ()):
            if below in relevant:
                own = needed_of(step, place, needed.get(step))
                needed[below] = together(needed.get(below, frozenset()), own)
    return needed


def gives_durations(last: Step) -> bool:
    """Whether it comes from Parquet files that have some."""
    sources = (getattr(it, "source", None) for it in in_order([last], past_stored=True))
    return any(any(getattr(it, "durations", {}).values()) for it in sources)
