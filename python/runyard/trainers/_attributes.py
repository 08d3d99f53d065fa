"""Keeps the attributes that a training changes in callbacks, metrics and the like.

Their own checkpoints hold only some of those, and the hooks for that may gather or write files.
"""

from __future__ import annotations

import enum
import sys
from collections import Counter, deque
from collections.abc import Callable, Collection
from typing import Any

from ..state._format import MAPPINGS, PLAIN, transform
from ..state._objects import Generator, Module, Stateful, is_a, is_generator
from ..state._tensors import Stored
from ..state._values import update

# More than this is a dataset or a vocabulary, and too slow to walk at each step.
MOST_ITEMS = 10_000
MISSING = object()


def _count(value: Any, tensor: Any) -> tuple[int, bool]:
    """How many items it has, and whether they are all plain. An object counts as too many."""
    kind = type(value)
    if kind in PLAIN or isinstance(value, enum.Enum) or is_a(value, "numpy", "generic"):
        return 1, True
    # An optimizer has one that is trained.
    if kind is tensor and not (value.requires_grad and value.is_leaf):
        return 1, False
    if is_a(value, "numpy", "ndarray") and not value.dtype.hasobject:
        return 1, False
    if kind not in (*MAPPINGS, Counter, list, tuple, set, deque) or len(value) > MOST_ITEMS:
        return MOST_ITEMS + 1, False
    if getattr(getattr(value, "default_factory", None), "__module__", "builtins") != "builtins":
        return MOST_ITEMS + 1, False
    total, is_plain = 0, True
    for item in value.values() if isinstance(value, dict) else value:
        count, is_item_plain = _count(item, tensor)
        total, is_plain = total + count, is_plain and is_item_plain
        if total > MOST_ITEMS:
            break
    return total, is_plain


def _make_scalar(_: object, value: Any) -> Any:
    """Scores are often one tensor under two names, so they must not be changed in place."""
    return value.make(None) if isinstance(value, Stored) and not value.shape else value


class Attributes:
    """One that the training has left alone is not restored, so that an edit of it takes effect.

    With `trained`, it also keeps the modules among them, except for these.
    """

    def __init__(
        self, owner: Any, ignored: Collection[str] = (), trained: set[int] | None = None
    ) -> None:
        self.owner, self.ignored, self.trained = owner, ignored, trained
        self.fields: dict[str, Any] = owner if isinstance(owner, dict) else vars(owner)
        self.tensor = sys.modules["torch"].Tensor
        self.changed: set[str] = set()
        self.begin()

    def begin(self) -> None:
        """What differs from now on counts as changed."""
        self.first = {name: signature for name, _, signature, _ in self.look()}

    def look(self) -> list[tuple[str, Any, Any, bool]]:
        """Each one's name, its value, what tells whether it has changed, and whether it is data."""
        found: list[tuple[str, Any, Any, bool]] = []
        for name, value in self.fields.items():
            if name not in self.ignored:
                count, is_plain = _count(value, self.tensor)
                if count > MOST_ITEMS:
                    size = len(value) if isinstance(value, (list, dict, set, deque)) else 0
                    found.append((name, value, (id(value), size), False))
                else:
                    found.append((name, value, repr(value) if is_plain else object(), True))
        return found

    def stateful(self, name: str, value: Any) -> Stateful | None:
        if is_a(value, "torch.nn", "Module"):
            is_kept = self.trained is not None and id(value) not in self.trained
            return Module(name, value) if is_kept else None
        if is_generator(value):
            return Generator(name, value)
        is_the_trainers = is_a(value, "torch.optim", "Optimizer") or is_a(
            value, "torch.utils.data", "DataLoader"
        )
        has_state = hasattr(type(value), "state_dict") and hasattr(type(value), "load_state_dict")
        return Stateful(name, value) if has_state and not is_the_trainers else None

    def capture(self) -> dict[str, Any]:
        values, objects, lost = {}, {}, []
        for name, value, signature, is_data in self.look():
            has_changed = signature != self.first.get(name, MISSING)
            if is_data:
                values[name] = value
                self.changed.update([name] * has_changed)
            elif stateful := self.stateful(name, value):
                objects[name] = stateful.capture()
            elif has_changed:
                lost.append(name)
        return {"values": values, "objects": objects, "lost": lost, "changed": sorted(self.changed)}

    def restore(self, saved: dict[str, Any], say: Callable[..., None] | None) -> None:
        """With `say`, it is the last time."""
        owner, kind = self.fields, type(self.owner).__name__
        absent = [it for it in (*saved["objects"], *saved["lost"]) if owner.get(it) is None]
        names = ", ".join(f"{kind}.{it}" for it in absent or saved["lost"])
        if say and names:
            say(
                f"a restart does not restore {names}{' or its other attributes' * bool(absent)}, "
                "so the result may differ if the training depends on that",
                is_warning=True,
            )
        # The others may say that it has been made.
        if absent:
            return
        self.changed.update(saved["changed"])
        for name in self.changed & saved["values"].keys():
            value = transform(saved["values"][name], _make_scalar)
            owner[name] = update(owner.get(name), value)
        for name, state in saved["objects"].items():
            if stateful := self.stateful(name, owner[name]):
                stateful.restore(state)


class StateDicts:
    """Objects with `state_dict`, as one. A resumed script may have added some, or dropped some."""

    def __init__(self, objects: dict[str, Any]) -> None:
        self.objects = objects

    def state_dict(self) -> dict[str, Any]:
        return {name: it.state_dict() for name, it in self.objects.items()}

    def load_state_dict(self, states: dict[str, Any]) -> None:
        for name, it in self.objects.items():
            if states.get(name):
                it.load_state_dict(states[name])


def by_type(objects: list[Any]) -> dict[str, Any]:
    """Each under the name of its class, and its number among those."""
    names = [type(it).__qualname__ for it in objects]
    return {f"{name}.{names[:at].count(name)}": objects[at] for at, name in enumerate(names)}
