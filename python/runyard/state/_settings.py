"""Tells an edit of the script from what the training has changed, so that none is undone."""

from __future__ import annotations

import functools
import math
from collections import Counter
from typing import Any

from ._format import PLAIN, Path
from ._tensors import Stored

Settings = dict[Path, Any]
# Larger containers hold data.
MOST_ITEMS = 200


def _is_simple(value: Any) -> bool:
    if isinstance(value, (list, tuple)):
        return len(value) <= MOST_ITEMS and all(type(item) in PLAIN for item in value)
    return isinstance(value, (int, float, str, Counter)) or value is None


def _plain(value: Any) -> Any:
    """A learning rate may be a tensor, or NumPy's."""
    value = value.local if isinstance(value, Stored) else value
    return value.item() if getattr(value, "ndim", None) == 0 else value


def settings_of(state: Any, path: Path = ()) -> Settings:
    """The simple values in a state, by their paths, without an optimizer's for each parameter."""
    if isinstance(state, dict) and "param_groups" in state:
        groups = [{**group, "params": None} for group in state["param_groups"]]
        return settings_of(groups, (*path, "param_groups"))
    if _is_simple(_plain(state)):
        return {path: state.copy() if isinstance(state, (list, Counter)) else _plain(state)}
    if not isinstance(state, (dict, list, tuple)) or len(state) > MOST_ITEMS:
        return {}
    items = state.items() if isinstance(state, dict) else enumerate(state)
    return {at: it for key, item in items for at, it in settings_of(item, (*path, key)).items()}


def changes(before: Settings, after: Settings) -> Settings:
    """NaN is the same as NaN here."""
    common = ((at, before[at], value) for at, value in after.items() if at in before)
    return {at: new for at, old, new in common if old != new and repr(old) != repr(new)}


def repeats(change: tuple[Any, Any], earlier: tuple[Any, Any]) -> bool:
    """Whether one line of a script could have made both changes, as `lr = 1` or `lr *= 8` does."""
    (old, new), (earlier_old, earlier_new) = change, earlier
    are_numbers = all(isinstance(it, (int, float)) and it for it in (*change, *earlier))
    return bool(
        new == earlier_new or (are_numbers and math.isclose(new / old, earlier_new / earlier_old))
    )


def describe(path: Path) -> str:
    return str(path[0]) + "".join(f"[{key!r}]" for key in path[1:])


def assign(states: Any, path: Path, value: Any) -> None:
    holder = functools.reduce(lambda inner, key: inner[key], path[:-1], states)
    if isinstance(holder[path[-1]], Stored):
        holder[path[-1]].local = holder[path[-1]].local.new_tensor(value)
    else:
        holder[path[-1]] = value


def apply_edits(states: dict[str, Any], first: Settings, now: Settings) -> dict[Path, str]:
    """Puts into `states` each edit of a value that training has left alone, and names the rest."""
    kept, conflicts = settings_of(states), {}
    for path, value in changes(first, now).items():
        if kept.get(path) == first[path]:
            assign(states, path, value)
        elif kept.get(path, value) != value:
            conflicts[path] = (
                f"{describe(path)} now starts as {value!r}, not {first[path]!r}, and the training "
                f"has changed it to {kept[path]!r}"
            )
    return conflicts


class Watched(float):
    """A kept setting that notes whether the script computes another from it."""

    is_used = False


def _noting(name: str) -> Any:
    def operation(self: Watched, *others: Any) -> Any:
        self.is_used = True
        return getattr(float, name)(self, *others)

    return operation


for _name in ("add", "sub", "mul", "truediv", "pow"):
    for _method in (f"__{_name}__", f"__r{_name}__"):
        setattr(Watched, _method, _noting(_method))
for _method in ("__lt__", "__le__", "__gt__", "__ge__"):
    setattr(Watched, _method, _noting(_method))
