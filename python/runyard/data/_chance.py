"""Steps that draw rows at random, and how to tell that a user's SQL may do so."""

from __future__ import annotations

import re
from typing import TYPE_CHECKING

from ._engine import Query
from ._shuffle import BUCKET, Route
from ._sql import identifier
from ._steps import Built
from ._store import digest

if TYPE_CHECKING:
    from ._task import Task

LOT = "__lot__"
# These patterns may match too much, which costs only a copy of the rows.
RANDOM_SQL = re.compile(
    r"\b(random|uuid(v\d)?|gen_random_uuid|nextval|now|today|ago|reservoir_quantile)\s*\("
    r"|\b(get_current_\w+|current_(date|(local)?time(stamp)?)|localtime(stamp)?|tablesample)\b"
    r"|\btransaction_timestamp\b|\busing\s+sample\b|\{rand_seed\}",
    re.IGNORECASE,
)
REORDERING_SQL = re.compile(
    r"\b(join|group|distinct|union|intersect|except|order|partition|pivot|select.*select)\b"
    r"|\}[^{]*,\s*\{\d*\}",
    re.IGNORECASE | re.DOTALL,
)
ORDER_DEPENDENT_SQL = re.compile(
    r"\b(over|limit|offset|fetch|positional|distinct\s+on)\b|\b(first|last|any_value|arbitrary|list"
    r"|\w+_?agg|group_concat|json_group_\w+|arg_?m(in|ax)\w*|m(in|ax)_by|mode|approx_\w+)\s*\(",
    re.IGNORECASE,
)


class Draw(Built):
    """Gives each row a lot: a number from 0 to 2**64 that the seed and the row's place decide."""

    def __init__(self, seed: str, *, is_in_order: bool) -> None:
        """Rows that come in no fixed order go by their values, and equal ones by their number."""
        self.seed, self.is_in_order = seed, is_in_order

    def content(self) -> object:
        return self.seed, self.is_in_order

    def use(self, lots: str) -> str:
        return lots

    def sql(self, query: Query, views: list[str], index: int = 0) -> str:
        place = "hash(row_number() over ())"
        if not self.is_in_order:
            values = f"hash({', '.join(map(identifier, query.types(views[0])))})"
            place = f"hash(xor(hash({values}), row_number() over (partition by {values})::ubigint))"
        salt = int(digest(self.seed, index)[:16], 16)
        return self.use(f"select *, hash(xor({place}, {salt}::ubigint)) as {LOT} from {views[0]}")

    def sql_in_task(self, task: Task, query: Query, views: list[str], index: int) -> str:
        return self.sql(query, views, index)


class Lots(Draw):
    """The rows whose lots are in the lowest `share`, with those lots."""

    is_by_row = True

    def __init__(self, seed: str, share: float, *, is_in_order: bool) -> None:
        super().__init__(seed, is_in_order=is_in_order)
        self.share = share

    def content(self) -> object:
        return super().content(), self.share

    def summary(self) -> str:
        return f"lots for {self.share * 100:g}% of the rows"

    def use(self, lots: str) -> str:
        return f"from ({lots}) where {LOT} < {int(self.share * 2**64)}"


class Share(Built):
    """The rows whose lots are between two shares of the whole, without those lots."""

    is_by_row = True

    def __init__(self, low: float, high: float) -> None:
        self.low, self.high = low, high

    def content(self) -> object:
        return self.low, self.high

    def summary(self) -> str:
        return f"lots from {self.low:g} to {self.high:g}"

    def sql(self, query: Query, views: list[str]) -> str:
        is_within = f"{LOT} >= {int(self.low * 2**64)} and {LOT} < {int(self.high * 2**64)}"
        return f"select * exclude ({LOT}) from {views[0]} where {is_within}"


class AtRandom(Draw, Route):
    def __init__(self, seed: str, count: int, *, is_in_order: bool) -> None:
        super().__init__(seed, is_in_order=is_in_order)
        self.count = count

    def content(self) -> object:
        return super().content(), self.count

    def summary(self) -> str:
        return "at random"

    def use(self, lots: str) -> str:
        bucket = f"({LOT} % {self.count})::integer as {BUCKET}"
        return f"select * exclude ({LOT}), {bucket} from ({lots})"


class RandomOrder(Draw):
    def summary(self) -> str:
        return "in a random order"

    def use(self, lots: str) -> str:
        return f"select * exclude ({LOT}) from ({lots}) order by {LOT}"
