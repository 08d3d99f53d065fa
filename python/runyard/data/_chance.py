"""Steps that draw rows at random, and how to tell that a user's SQL or function may do so."""

from __future__ import annotations

import functools
import re
import sys
import sysconfig
from collections.abc import Iterator
from types import CodeType, FunctionType, MethodType, ModuleType
from typing import TYPE_CHECKING, Any

from ._engine import Query
from ._keys import BUCKET, Route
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
RANDOM_NAME = re.compile(
    r"_?random\w*|rand(n|int|perm|range|bytes)?(_like)?|\w*rng|urandom|secrets|uuid[1467]|shuffle"
    r"|sample|rvs|choices?|permutation|multinomial|bernoulli|dropout|generate|faker|now|utcnow|today"
    r"|time_ns|monotonic|perf_counter|time",
    re.IGNORECASE,
)
# Of a collection, so many items are looked at for functions and generators.
MOST_ITEMS = 100


def may_draw(target: object) -> bool:
    """Whether a function, or the user's code that it reaches, names a source of chance."""
    seen: dict[int, object] = {}
    stack = [target]
    while stack:
        value = stack.pop()
        if id(value) in seen:
            continue
        seen[id(value)] = value
        named = value if isinstance(value, type) or hasattr(value, "__name__") else type(value)
        module = str(getattr(named, "__module__", None) or getattr(named, "__name__", ""))
        words = [*module.split("."), str(getattr(named, "__name__", ""))]
        if isinstance(value, FunctionType) and _is_users(module):
            words = list(_names(value.__code__))
            stack += _used_by(value, words)
        elif isinstance(value, functools.partial):
            stack += [value.func, value.args, value.keywords]
        elif isinstance(value, (MethodType, staticmethod, classmethod)):
            stack += [value.__func__, getattr(value, "__self__", None)]
        elif isinstance(value, (list, tuple, dict)):
            items = value.values() if isinstance(value, dict) else value
            stack += [item for item, _ in zip(items, range(MOST_ITEMS))]
        elif isinstance(value, ModuleType):
            continue
        elif _is_users(module) or module.startswith(__package__) or hasattr(value, "__wrapped__"):
            words = []
            bases = value.__bases__ if isinstance(value, type) else [type(value)]
            stack += [*getattr(value, "__dict__", {}).values(), *bases]
        if any(map(RANDOM_NAME.fullmatch, words)):
            return True
    return False


def _is_users(module: str) -> bool:
    path = getattr(sys.modules.get(module), "__file__", None)
    if path is None:
        return module == "__main__" or module not in sys.modules
    return "-packages/" not in path and not path.startswith(sysconfig.get_path("stdlib"))


def _names(code: CodeType) -> Iterator[str]:
    yield from (part for name in code.co_names for part in name.split("."))
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from _names(constant)


def _used_by(function: FunctionType, names: list[str]) -> list[Any]:
    used: list[Any] = [function.__defaults__, function.__kwdefaults__]
    for cell in function.__closure__ or ():
        try:
            used.append(cell.cell_contents)
        except ValueError:  # It is not assigned yet.
            continue
    used += [function.__globals__.get(name, sys.modules.get(name)) for name in names]
    modules = [it for it in used if isinstance(it, ModuleType) and _is_users(it.__name__)]
    return used + [vars(module).get(name) for module in modules for name in names]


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
