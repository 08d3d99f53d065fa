"""The variables of the modules that a function uses, and that the script has changed.

A worker imports a module anew. Only such an import here can tell what that would not give.
"""

from __future__ import annotations

import contextlib
import functools
import importlib
import inspect
import io
import sys
from collections.abc import Iterable, Iterator
from types import BuiltinFunctionType, CodeType, FunctionType, ModuleType
from typing import Any

from .._module_changes import is_users
from .._pickling import UNPICKLABLE, Pickler, unsendable
from . import _library_settings, _package_variables, _statements
from ._fingerprint import Digest, StablePickler, fingerprint, imports, is_installed
from ._fresh_import import ask
from ._generators import is_generator
from ._isolation import may_remember

# By a module's name, and the name in it, such as "MIN" or "Config.size".
Values = dict[tuple[str, str], Any]


class Nowhere(io.RawIOBase):
    def write(self, data: Any) -> int:
        return 0


class Reach(Pickler):
    """Finds the user's modules that a value leads to, and the names in the code on the way."""

    def __init__(self) -> None:
        super().__init__(Nowhere())
        self.modules: set[str] = set()
        # The installed ones, which are not looked into.
        self.packages: set[str] = set()
        # The first part of the name of each module, with Python's own.
        self.tops: set[str] = set()
        self.names: set[str] = set()
        self.has_generator = False
        self._waiting: list[Any] = []

    def follow(self, value: object) -> None:
        self._waiting.append(value)
        while self._waiting:
            with contextlib.suppress(*UNPICKLABLE, ValueError):
                self.dump(self._waiting.pop())

    def reducer_override(self, value: Any) -> object:
        reduced = super().reducer_override(value)
        self.has_generator |= is_generator(value)
        if isinstance(value, ModuleType):
            self._add_module(value.__name__)
        elif isinstance(value, FunctionType):
            if reduced is not NotImplemented:
                self._add_code(value)
            elif self._add_module(value.__module__):
                self._add_code(value)
                self._waiting += [value.__defaults__, value.__kwdefaults__]
                self._waiting += [*(value.__closure__ or ()), *vars(value).values()]
        elif isinstance(value, type):
            if reduced is NotImplemented and self._add_module(value.__module__):
                self.names.add(value.__name__)
                self._waiting += [*value.__bases__, *filter(_is_code, vars(value).values())]
        elif callable(value) and "__wrapped__" in getattr(value, "__dict__", ()):
            self._waiting.append(value.__wrapped__)
        elif isinstance(value, BuiltinFunctionType):
            self._add_module(value.__module__)
        return reduced

    def _add_module(self, name: str | None) -> bool:
        if name is None:
            return False
        self.tops.add(name.partition(".")[0])
        if is_users(name):
            self.modules.add(name)
        elif is_installed(name):
            self.packages.add(name.partition(".")[0])
        return name in self.modules

    def _add_code(self, function: FunctionType) -> None:
        self.names.update(_words(function.__code__))
        for name in imports(function.__code__, function.__globals__.get("__package__")):
            self._add_module(name)
            self._add_module(name.partition(".")[0])


def _words(code: CodeType) -> Iterator[str]:
    yield from code.co_names
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from _words(constant)
        elif isinstance(constant, str):  # For getattr.
            yield constant


def _is_code(value: object) -> bool:
    return callable(value) or hasattr(type(value), "__get__")


def _variables(module: str) -> dict[str, Any]:
    """With those of its classes."""
    found = {k: it for k, it in vars(sys.modules[module]).items() if not k.startswith("__")}
    for name, kind in list(found.items()):
        if isinstance(kind, type) and kind.__module__ == module:
            for key, it in vars(kind).items():
                if not (key.startswith("__") or _is_code(it) or isinstance(it, kind)):
                    found[f"{name}.{key}"] = it
    return found


def _is_definition(name: str, value: object) -> bool:
    """What `import`, `def` or `class` has made, which is not worth an import to compare."""
    if isinstance(value, (type, FunctionType)):
        return value.__name__ == name and value.__module__ != "__main__"
    return isinstance(value, ModuleType)


def changed(target: object, reach: Reach | None = None, *, is_initializer: bool = False) -> Values:
    """With any that holds a generator of random numbers, since each partition needs its own."""
    reach, used = reach or Reach(), {}
    reach.follow(target)
    while more := {
        (module, name): value
        for module in reach.modules
        for name, value in _variables(module).items()
        if reach.names.issuperset(name.split(".")) and (module, name) not in used
    }:
        used.update(more)
        for value in more.values():
            reach.follow(value)
    found: Values = {}
    imported = functools.cache(lambda it: _as_imported(it, fingerprint(sys.modules[it])))
    for (module, name), value in sorted(used.items(), key=lambda item: item[0]):
        if _is_definition(name, value):
            continue
        is_changed = _digest(value) != imported(module).get(name)
        if is_changed or (reach.has_generator and _has_generator(value)):
            try:
                Pickler(Nowhere()).dump(value)
            except UNPICKLABLE as error:
                if is_changed:
                    what = f"{module}.{name}, which the script has changed,"
                    raise unsendable(what, error) from error
            else:
                found[module, name] = value
    if is_initializer:
        _statements.in_initializers.update(reach.names)
    compared = sorted(filter(may_remember, _with_dependencies(reach)))
    search = _statements.Search(
        lambda it: _is_hidden(it, reach, compared), reach.names, reach.modules
    )
    if statements := list(search.in_frame(inspect.currentframe())):
        found["__main__", ""] = _statements.Statements(statements)
    for package in compared:
        found.update(_package_variables.changed(package))
    by_method = {"pandas"} if "to_pandas" in reach.names else set()
    found.update(_library_settings.changed(reach.packages | by_method))
    if not is_initializer:
        found.update(_library_settings.of_python(search.called, reach.packages))
    return found


def _is_hidden(package: str, reach: Reach, compared: list[str]) -> bool:
    """Whether the function may depend on settings of that package which no variable shows."""
    if package in compared:
        own = (it for name, it in list(sys.modules.items()) if name.partition(".")[0] == package)
        return any(str(getattr(it, "__dict__", {}).get("__file__")).endswith(".so") for it in own)
    if package == "runyard" or may_remember(package):
        return False
    # A package may call any of the common libraries.
    others = reach.packages.difference(_library_settings.IN_ROWS)
    return package in reach.tops or bool(others and is_installed(package))


def _with_dependencies(reach: Reach) -> set[str]:
    """Its packages, and those that they import and that the script has imported to set."""

    def imported_by(modules: Iterable[str]) -> set[str]:
        spaces = (getattr(sys.modules[name], "__dict__", {}) for name in modules)
        values = [it for space in spaces for it in list(space.values())]
        names = {it.__name__ for it in values if type(it) is ModuleType}
        names.update(it.__module__ for it in values if issubclass(type(it), (type, FunctionType)))
        return {it.partition(".")[0] for it in names if isinstance(it, str) and is_installed(it)}

    own = set(filter(may_remember, reach.packages))
    parts = [it for it in list(sys.modules) if it.partition(".")[0] in own]
    return own and own | (imported_by(parts) & imported_by(["__main__", *reach.modules]))


def _has_generator(value: object) -> bool:
    reach = Reach()
    reach.follow(value)
    return reach.has_generator


def assign(values: Values) -> None:
    for (module, name), value in values.items():
        if isinstance(
            value, (_library_settings.Setting, _package_variables.Variable, _statements.Statements)
        ):
            value.assign(module, name)
        else:
            *above, last = name.split(".")
            setattr(functools.reduce(getattr, above, importlib.import_module(module)), last, value)


def _digest(value: object) -> str:
    digest = Digest()
    try:
        StablePickler(digest, set(), set()).dump(value)
    except (*UNPICKLABLE, ValueError):
        return type(value).__qualname__
    return digest.hash.hexdigest()


@functools.cache
def _as_imported(module: str, _version: str) -> dict[str, str]:
    """The digest of each variable in another process. A module that fails there has none."""
    return ask(_digests, module)


def _digests(module: str) -> dict[str, str]:
    importlib.import_module(module)
    return {name: _digest(it) for name, it in _variables(module).items()}
