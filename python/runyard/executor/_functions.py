"""Tells when a function would pickle as it did before, so that it is pickled and sent once."""

from __future__ import annotations

import contextlib
import io
import sys
from collections.abc import Callable, Iterator
from functools import partial
from types import BuiltinFunctionType, CodeType, FunctionType, ModuleType
from typing import Any

from .._pickling import TrackingPickler

UNCHANGING = (type(None), bool, int, float, complex, str, bytes, range, type, ModuleType)
UNSET = object()


class Pickled:
    """A function's pickle, and the variables that went into it."""

    def __init__(self, function: Callable[..., object]) -> None:
        file = io.BytesIO()
        pickler = TrackingPickler(file)
        pickler.dump(function)
        self.data = file.getvalue()
        self._function = function
        self._seen = [(read, read()) for read in _variables(pickler.by_value)]
        # A list or an object may have changed in place, which only pickling it again would show.
        self._is_fixed = _is_unchanging(function) and all(
            _is_unchanging(it) for _, it in self._seen
        )

    def is_current(self, function: Callable[..., object]) -> bool:
        if function is not self._function or not self._is_fixed:
            return False
        return all(read() is value for read, value in self._seen)


def _is_unchanging(value: object) -> bool:
    if type(value) in (tuple, frozenset):
        return all(map(_is_unchanging, value))  # type: ignore[call-overload]
    if isinstance(value, BuiltinFunctionType):
        return isinstance(value.__self__, UNCHANGING)
    if isinstance(value, type):
        return _is_imported(value)
    return (
        value is UNSET or type(value) in UNCHANGING or isinstance(value, (FunctionType, ModuleType))
    )


def _is_imported(cls: type) -> bool:
    """Any other class is pickled with its attributes."""
    module = sys.modules.get(cls.__module__) if cls.__module__ != "__main__" else None
    return getattr(module, cls.__qualname__, None) is cls


def _variables(functions: list[FunctionType]) -> Iterator[Callable[[], Any]]:
    for function in functions:
        yield from _own_variables(function)


def _own_variables(function: FunctionType) -> Iterator[Callable[[], Any]]:
    for name in _names(function.__code__) & function.__globals__.keys():
        yield partial(function.__globals__.get, name, UNSET)
    for cell in function.__closure__ or ():
        yield partial(_contents, cell)
    yield partial(getattr, function, "__defaults__")
    for keyed in (function.__kwdefaults__ or {}, vars(function)):
        for name in keyed:
            yield partial(keyed.get, name, UNSET)


def _contents(cell: Any) -> object:
    with contextlib.suppress(ValueError):
        return cell.cell_contents
    return UNSET


def _names(code: CodeType) -> set[str]:
    inner = (_names(constant) for constant in code.co_consts if isinstance(constant, CodeType))
    return set(code.co_names).union(*inner)
