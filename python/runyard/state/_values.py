"""Dicts, lists and tensors as kept objects."""

from __future__ import annotations

import sys
from collections.abc import Iterator, MutableMapping
from typing import Any

from ._format import PLAIN, Path, transform
from ._objects import Stateful, has_state, is_a, refuse
from ._tensors import Stored, make_all


class Values(Stateful):
    """A dict, a list or a tensor. What the training has changed in place is restored in place.

    What it has replaced is replaced, since the first value may be a view of the dataset.
    """

    def __init__(self, name: str, value: Any) -> None:
        super().__init__(name, value)
        self.first = dict(_contents(value, ()))
        self.inner = {path: it for path, it in self.first.items() if path and has_state(it)}

    def inner_objects(self) -> list[tuple[str, Any]]:
        """Such as a list's optimizers. A copy of one would not be the one that the script uses."""
        return [("/".join(map(str, (self.name, *path))), it) for path, it in self.inner.items()]

    def capture(self) -> Any:
        state = dict(self.value) if isinstance(self.value, MutableMapping) else self.value
        if not self.inner:
            return state
        return transform(state, lambda path, it: ... if it is self.inner.get(path) else it)

    def is_abandoned(self) -> bool:
        """Whether it is an array that only this refers to, twice, beside the call's argument."""
        is_array = is_a(self.value, "torch", "Tensor") or is_a(self.value, "numpy", "ndarray")
        return is_array and sys.getrefcount(self.value) <= 3

    def history(self) -> dict[Path, bool]:
        """For each thing that it began with, whether that is still there."""
        return {path: _at(self.value, path) is value for path, value in self.first.items()}

    def restore_values(self, saved: Any, history: dict[Path, bool]) -> None:
        if _update(self.value, saved, (), history) is not self.value:
            refuse(self.name, ["it has another type or shape"])


def _contents(value: Any, path: Path) -> Iterator[tuple[Path, Any]]:
    yield path, value
    if isinstance(value, MutableMapping):
        for key, item in value.items():
            yield from _contents(item, (*path, key))
    elif isinstance(value, (list, tuple)):
        for index, item in enumerate(value):
            if type(item) not in PLAIN:
                yield from _contents(item, (*path, index))


def _at(value: Any, path: Path) -> Any:
    for key in path:
        is_there = key in value if isinstance(value, MutableMapping) else False
        if not is_there and not (isinstance(value, (list, tuple)) and key in range(len(value))):
            return None
        value = value[key]
    return value


def update(present: Any, saved: Any) -> Any:
    """For a value with no history. All in it but views of other tensors is changed in place."""
    history = {path: getattr(it, "_base", None) is None for path, it in _contents(present, ())}
    return _update(present, saved, (), history)


def _update(present: Any, saved: Any, path: Path, history: dict[Path, bool]) -> Any:
    if saved is ...:
        return present
    if not history.get(path):
        return make_all(saved)
    if isinstance(present, MutableMapping) and isinstance(saved, dict):
        for key in [key for key in present if key not in saved and (*path, key) in history]:
            del present[key]
        for key, value in saved.items():
            present[key] = _update(present.get(key), value, (*path, key), history)
    elif isinstance(present, list) and isinstance(saved, list):
        old = iter(list(present))
        present[:] = [
            _update(next(old, None), it, (*path, at), history) for at, it in enumerate(saved)
        ]
    elif type(present) is tuple and type(saved) is tuple and len(present) == len(saved):
        items = [
            _update(old, it, (*path, at), history)
            for at, (old, it) in enumerate(zip(present, saved))
        ]
        return present if all(a is b for a, b in zip(items, present)) else tuple(items)
    elif is_a(present, "numpy", "ndarray") and _fits(present, saved) and present.flags.writeable:
        present[...] = saved
    elif is_a(present, "torch", "Tensor") and isinstance(saved, Stored) and _fits(present, saved):
        saved.fill(present)
    elif all(is_a(it, "torch", "Tensor") for it in (present, saved)) and _fits(present, saved):
        present.detach().copy_(saved.detach())
    else:
        return make_all(saved)
    return present


def _fits(present: Any, saved: Any) -> bool:
    kind = (getattr(saved, "shape", None), getattr(saved, "dtype", None))
    return bool((tuple(present.shape), present.dtype) == kind)
