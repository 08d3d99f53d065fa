"""Pickles what the decorators of `functools` make, which cloudpickle cannot send by value."""

from __future__ import annotations

import functools
import sys
from types import FunctionType

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import Any

CachedFunction: Any = type(functools.cache(int))
_DISPATCHER = getattr(functools.singledispatch(int), "__code__", None)


def is_dispatcher(value: object) -> bool:
    return type(value) is FunctionType and value.__code__ is _DISPATCHER


def reduce(value: Any) -> object:
    """None for any other value, and for one that a worker can import."""
    if type(value) is functools.cached_property:  # Before Python 3.12 it holds a lock.
        return functools.cached_property, (value.func,), {"attrname": value.attrname}
    if type(value) is CachedFunction and not _is_imported(value):
        attributes = {k: it for k, it in vars(value).items() if k != "cache_parameters"}
        return _cached, (value.__wrapped__, value.cache_parameters()), attributes
    if is_dispatcher(value) and not _is_imported(value):
        return functools.singledispatch, (value.__wrapped__,), {**value.registry}, None, None, _fill
    return None


def _is_imported(value: Any) -> bool:
    found = None if value.__module__ == "__main__" else sys.modules.get(value.__module__)
    for name in getattr(value, "__qualname__", "").split("."):
        found = getattr(found, name, None)
    return found is value


def _cached(function: Any, parameters: dict[str, Any]) -> object:
    return functools.lru_cache(**parameters)(function)


def _fill(dispatcher: Any, registry: dict[type, Any]) -> None:
    for kind, function in registry.items():
        dispatcher.register(kind, function)
