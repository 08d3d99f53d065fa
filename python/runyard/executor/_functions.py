"""Tells when a function would pickle as it did before, so that it is pickled and sent once."""

from __future__ import annotations

import contextlib
import io
import pickle
import sys
from collections import Counter
from collections.abc import Callable, Iterator
from functools import partial
from types import BuiltinFunctionType, CodeType, FunctionType, ModuleType
from typing import Any

from .._decorated import CachedFunction
from .._namespace import EVERYTHING
from .._script_packing import DEFINITIONS, Rest, ScriptPickler
from ._scripts import WithScript

UNCHANGING = (type(None), bool, int, float, complex, str, bytes, range, type, ModuleType)
UNSET = object()
# Each makes workers load every function again, which a loop's variable must not keep doing.
CHANGES_FOLLOWED = 3


class Rests:
    """What a script has beside a function. Workers have the first version from their start."""

    def __init__(self, first: Rest) -> None:
        self.first = self._latest = first
        self._changes: Counter[str] = Counter()

    def latest(self, taken: set[str]) -> Rest:
        """For a function that takes those names itself."""
        changed = self._latest.changes()
        if changed and not taken.issuperset(changed):
            variables = vars(sys.modules["__main__"])
            is_variable = (it for it in changed if not isinstance(variables.get(it), DEFINITIONS))
            self._changes.update(set(is_variable) - taken)
            restless = [name for name, count in self._changes.items() if count > CHANGES_FOLLOWED]
            self._latest = Rest(None, self.first.secret_names, False, restless)
        return self._latest


class Pickled:
    """A function's pickle, and the variables that went into it."""

    def __init__(
        self, function: Callable[..., object], rests: Rests, modules: frozenset[str]
    ) -> None:
        """`modules` are those that its arguments may lead to."""
        file = io.BytesIO()
        pickler = ScriptPickler(file)
        pickler.imported |= modules
        pickler.dump_function(function)
        self.data, self._rests = file.getvalue(), rests
        self._taken = pickler.taken | pickler.definitions.keys()
        if EVERYTHING in pickler.uses:
            self._rest = Rest(pickler, rests.first.secret_names)
        else:
            self._rest = rests.latest(self._taken)
        rest = None if self._rest is rests.first else self._rest.data
        self._watch = pickler.watch
        in_modules = self._watch.values if self._watch else {}
        if rest or pickler.is_of_script or in_modules:
            self.data = pickle.dumps(WithScript(self.data, rest))
        self._function = function
        self._seen = [(read, read()) for read in _variables(pickler.by_value)]
        # A list or an object may have changed in place, which only pickling it again would show.
        values = (function, *(it for _, it in self._seen), *in_modules.values())
        self._is_fixed = all(map(_is_unchanging, values))

    def is_current(self, function: Callable[..., object]) -> bool:
        if function is not self._function or not self._is_fixed:
            return False
        if self._watch and not self._watch.is_current():
            return False
        is_same = all(read() is value for read, value in self._seen)
        return is_same and self._rests.latest(self._taken) is self._rest


def _is_unchanging(value: object) -> bool:
    if type(value) in (tuple, frozenset):
        return all(map(_is_unchanging, value))  # type: ignore[call-overload]
    if isinstance(value, BuiltinFunctionType):
        return isinstance(value.__self__, UNCHANGING)
    if isinstance(value, type):
        return _is_imported(value)
    if type(value) is CachedFunction:
        return _is_unchanging(vars(value)["__wrapped__"])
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
