"""The variables of installed packages that the script has changed, as by `mpmath.mp.dps = 50`.

A package's own functions may have made the change, anywhere in the package. So all of its
variables are compared with those that an import in another process gives.
"""

from __future__ import annotations

import contextlib
import enum
import functools
import hashlib
import importlib
import re
import sys
import threading
from collections.abc import Iterator
from types import FunctionType, ModuleType, SimpleNamespace
from typing import Any, NamedTuple

import cloudpickle

from .._errors import BadInput
from .._pickling import UNPICKLABLE
from ._fresh_import import ask

# What such a variable says is true of one process alone.
BOOKKEEPING = re.compile(
    r"(?i)^__|^_abc_|cache|memo(iz|$)|initiali[sz]ed|(^|_)(init|inited|loaded|started|warned|pid)$"
    r"|refcount|counter$|^_latest$|^std(in|out|err)$"
)
OF_A_PROCESS = re.compile(r"_?(io|thread|threading|weakref|weakrefset|logging|itertools|tempfile)")
WITH_REPR = ("datetime", "decimal", "fractions", "pathlib", "re", "zoneinfo")
SCALARS = (type(None), bool, int, float, complex, str, bytes)
# Stands for an object that no other process can use, such as a lock or a cache.
HANDLE = object()
# How far objects, and the containers in them, are looked into.
OBJECT_DEPTH, CONTAINER_DEPTH = 2, 4


class Variable(NamedTuple):
    value: Any

    def assign(self, module: str, name: str) -> None:
        *above, last = name.split(".")
        owner: Any = importlib.import_module(module)
        for part in above:
            owner = vars(owner)[part]
        old, new = vars(owner).get(last), self.value
        # The package may refer to a container from other places too.
        if old is not new and type(old) is type(new) and type(new) in (dict, list, set):
            old.clear()
            (old.extend if type(new) is list else old.update)(new)
        elif isinstance(owner, type):
            setattr(owner, last, new)
        else:
            vars(owner)[last] = new


def _top(value: object) -> str:
    return str(type(value).__module__).partition(".")[0]


def _describe(value: Any, depth: int = CONTAINER_DEPTH) -> str:
    """The same in each process. It asks only a value's type, since a proxy may load on a touch."""
    kind = type(value)
    if kind in SCALARS:
        return hex(value) if kind is int else repr(value)
    if _top(value) in WITH_REPR or issubclass(kind, enum.Enum):
        return repr(value)
    if issubclass(kind, (type, FunctionType)):
        return f"{value.__module__}.{value.__qualname__}"
    for container in (dict, list, tuple, set, frozenset):
        if depth and issubclass(kind, container):
            own = dict.items(value) if container is dict else container.__iter__(value)
            parts = [_describe(it, depth - 1) for it in list(own)]
            return f"[{','.join(parts if container in (list, tuple) else sorted(parts))}]"
    if _top(value) == "numpy" and hasattr(value, "tobytes") and value.dtype != object:
        return hashlib.sha256(value.tobytes()).hexdigest()
    return kind.__qualname__


def _variables(module: str, owner: object, above: str = "") -> Iterator[tuple[str, Any]]:
    """With those of the module's classes, and of the package's objects."""
    package = module.partition(".")[0]
    for key, value in list(getattr(owner, "__dict__", {}).items()):
        kind = type(value)
        is_method = isinstance(owner, type) and hasattr(kind, "__get__")
        if not isinstance(key, str) or "." in key or is_method:
            continue
        is_holder = issubclass(kind, (SimpleNamespace, threading.local))
        origins = (str(it.__module__).partition(".")[0] for it in kind.__mro__)
        is_passing = any(map(OF_A_PROCESS.fullmatch, origins)) and not is_holder
        if is_passing or issubclass(kind, ModuleType) or BOOKKEEPING.search(key):
            yield above + key, None if kind in SCALARS else HANDLE
            continue
        yield above + key, value
        if issubclass(kind, type):
            is_own = not above and value.__module__ == module and not issubclass(value, enum.Enum)
        else:
            is_own = is_holder or (_top(value) == package and not issubclass(kind, enum.Enum))
        if is_own and above.count(".") < OBJECT_DEPTH:
            yield from _variables(module, value, f"{above}{key}.")


def _digest(value: object) -> str:
    return hashlib.sha256(_describe(value).encode(errors="surrogatepass")).hexdigest()[:16]


def digests(*modules: str) -> dict[str, dict[str, str]]:
    """In the other process. A module that cannot be imported there has none."""
    imported = {}
    for name in modules:
        with contextlib.suppress(Exception):
            imported[name] = importlib.import_module(name)
    return {
        name: {key: _digest(it) for key, it in _variables(name, module)}
        for name, module in imported.items()
    }


@functools.cache
def _as_imported(modules: tuple[str, ...], _turn: int) -> dict[str, dict[str, str]]:
    return ask(digests, *modules)


def _differences(modules: tuple[str, ...]) -> Iterator[tuple[str, str, Any]]:
    for module, fresh in _as_imported(modules, 0).items():
        whole: tuple[str, ...] = ()
        for name, value in _variables(module, sys.modules[module]):
            # An object that a package adds to itself is made on its first use.
            is_lazy = name not in fresh and type(value) not in SCALARS
            if name.startswith(whole) or _digest(value) == fresh.get(name, _digest(None)):
                continue
            # Some differ in each import, as a time or a random name does.
            if _as_imported(modules, 1).get(module, {}).get(name) == fresh.get(name):
                whole += (f"{name}.",)
                yield module, name, HANDLE if is_lazy else value


def changed(package: str) -> dict[tuple[str, str], Variable]:
    own = (it for it in list(sys.modules) if it.partition(".")[0] == package)
    modules = tuple(sorted(it for it in own if not it.endswith(".__main__")))
    found, with_handle = {}, set()
    for module, name, value in _differences(modules):
        owner, _, last = name.rpartition(".")
        if value is HANDLE:
            with_handle.add((module, owner))
            continue
        try:
            cloudpickle.dumps(value)
        except (*UNPICKLABLE, ValueError) as error:
            if not last.startswith("_"):
                advice = "undo that before the step, and do it in the function or the initializer"
                raise BadInput(
                    f"{module}.{name}, which the script has changed, cannot be sent: {error}\n"
                    f"  help: {advice}"
                ) from error
            with_handle.add((module, owner))
        else:
            found[module, name] = Variable(value)

    def is_sent(module: str, name: str) -> bool:
        """A package opens a private handle again by itself, unless a flag says that it has."""
        owner, _, last = name.rpartition(".")
        is_flag = last.startswith("_") and found[module, name].value is True
        return not (is_flag and (module, owner) in with_handle)

    return {key: it for key, it in found.items() if is_sent(*key)}
