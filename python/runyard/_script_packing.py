"""Pickles a function together with the script that it belongs to. `_namespace` is the other side.

What the function names must travel, whatever its size. The rest of the script goes name by name, so
that one which is large, secret or unpicklable can stay behind.
"""

from __future__ import annotations

import dis
import functools
import io
import operator
import os
import pickle
import re
import sys
import warnings
from collections.abc import Collection, Iterator, Mapping
from types import BuiltinFunctionType, CodeType, FunctionType, ModuleType
from typing import IO, Any

from . import _module_changes, _namespace
from ._decorated import CachedFunction
from ._namespace import COPIED, EVERYTHING, FUNCTION, Part
from ._pickling import UNPICKLABLE, TrackingPickler, unsendable

VARIABLE_BYTES, ALL_VARIABLES_BYTES = 256 << 10, 1 << 20
TOO_LARGE = "it is too large"
DEFINITIONS = (type, FunctionType, CachedFunction, BuiltinFunctionType, ModuleType)
# Python's own names, and a notebook's history.
NOT_THE_SCRIPTS = re.compile(r"__.*__|_+|_i*\d*|_[iod]h|In|Out|get_ipython|exit|quit")
SECRET_NAME = re.compile(r"(secret|passw(or)?d|credentials?|api_?key)$", re.I)
# Also `sort_key` and `pad_token`, whose values are short.
DOUBTFUL_NAME = re.compile(r"(token|key|auth)$", re.I)
LOGIN_IN_URL = re.compile(r"://[^/@:\s]*:[^/@\s]+@")
# Unpickling an object of another installed package may use a device or the network.
QUIET_PACKAGES = ("numpy", "torch", "omegaconf", "runyard", "typing_extensions")


class Globals(dict):  # type: ignore[type-arg]
    """Stands for the script's variables, which its functions have as their globals."""

    def __reduce__(self) -> Any:
        return _namespace.script_globals, ()


class ScriptPickler(TrackingPickler):
    def __init__(self, file: IO[bytes]) -> None:
        super().__init__(file)
        self.variables = vars(sys.modules["__main__"])
        self.globals_ref[id(self.variables)] = Globals(is_filled=True)
        self.definitions: dict[str, object] = {}
        # The script's variables that its code names, and those that go with that code.
        self.uses: set[str] = set()
        self.taken: set[str] = set()
        self.is_of_script = False
        # Those that it refers to by name, and what it may read of the project's.
        self.watch: _module_changes.Watch | None = None

    def reducer_override(self, value: Any) -> Any:
        reduced: Any = super().reducer_override(value)
        if isinstance(value, (type, FunctionType, CachedFunction)) and (
            value.__module__ == "__main__"
        ):
            name = getattr(value, "__qualname__", "")
            if self.variables.get(name) is value:
                self.definitions[name] = value
            # Libraries look those that are text up in the module.
            hints = [it for it in getattr(value, "__annotations__", {}).values() if type(it) is str]
            self.uses.update(re.findall(r"\w+", " ".join(hints)))
        if isinstance(value, FunctionType) and value.__globals__ is self.variables:
            self.is_of_script = True
            self.uses |= _global_names(value.__code__)
            self.on_variables(reduced[2][1]["__globals__"])
        return reduced

    def on_variables(self, taken: dict[str, object]) -> None:
        self.taken.update(taken)

    def dump_function(self, value: object) -> None:
        self.dump(value)
        in_modules = self._changed_in_modules()
        self.dump((dict(self.definitions), sorted(self.uses - self.taken), in_modules))

    def _changed_in_modules(self) -> dict[tuple[str, str], object]:
        codes = [it.__code__ for it in self.by_value]
        modules = frozenset(filter(_is_users, self.imported.union(*map(_imports, codes))))
        if not modules:
            return {}
        self.watch = _module_changes.watch(modules, frozenset().union(*map(_words, codes)))
        for (module, name), value in self.watch.values.items():
            if type(value) not in _module_changes.SCALARS:
                # Its error names the variable, and its functions may name more of the script.
                trial = ScriptPickler(io.BytesIO())
                try:
                    trial.dump(value)
                except UNPICKLABLE as error:
                    what = f"{module}.{name}, which the script has changed,"
                    raise unsendable(what, error) from error
                self.uses |= trial.uses
        return self.watch.values


def _is_users(module: str) -> bool:
    return module in sys.modules and _is_imported_users(module)


_is_imported_users = functools.cache(_module_changes.is_users)


@functools.lru_cache(1024)
def _words(code: CodeType) -> frozenset[str]:
    """With its texts, which `getattr` may be given."""
    texts = (it for it in code.co_consts if isinstance(it, str))
    inner = (_words(it) for it in code.co_consts if isinstance(it, CodeType))
    return frozenset(code.co_names).union(texts, *inner)


@functools.lru_cache(1024)
def _imports(code: CodeType) -> frozenset[str]:
    names = {it.argval for it in dis.get_instructions(code) if it.opname == "IMPORT_NAME"}
    parts = (f"{name}.{part}" for name in names for part in code.co_names)
    inner = (_imports(it) for it in code.co_consts if isinstance(it, CodeType))
    return frozenset(names.union(parts, *inner))


@functools.lru_cache(1024)
def _global_names(code: CodeType) -> frozenset[str]:
    loads = ("LOAD_GLOBAL", "LOAD_NAME")
    names = {it.argval for it in dis.get_instructions(code) if it.opname in loads}
    finds_its_module = "__main__" in code.co_names or {"sys", "modules"} <= set(code.co_names)
    if names & {"globals", "eval", "exec"} or finds_its_module:
        names.add(EVERYTHING)
    inner = (_global_names(it) for it in code.co_consts if isinstance(it, CodeType))
    return frozenset(names.union(*inner))


def _secrets(named: Mapping[Any, object]) -> set[str]:
    texts = ((k, v) for k, v in named.items() if type(v) is str and len(v) > 7 and type(k) is str)
    return {
        text
        for name, text in texts
        if SECRET_NAME.search(name)
        or (len(text) >= 24 and DOUBTFUL_NAME.search(name))
        or LOGIN_IN_URL.search(text)
    }


class StaysBehind(Exception):
    pass


class PartPickler(ScriptPickler):
    """For one name. `sent` says where the objects of earlier ones are, which stay shared."""

    def __init__(self, sent: dict[int, tuple[Any, object]], secrets: set[str], room: int) -> None:
        self.sent, self.secrets, self.room = sent, secrets, room
        self.data, self.is_quiet = bytearray(), True
        super().__init__(self)

    def write(self, data: Any) -> None:
        view = data.raw() if isinstance(data, pickle.PickleBuffer) else data
        if len(self.data) + len(view) > self.room:
            raise StaysBehind(TOO_LARGE)
        self.data += view

    def on_variables(self, taken: dict[str, object]) -> None:
        taken.clear()

    def _is_secret(self, value: object) -> bool:
        if type(value) is str:
            return any(it in value for it in self.secrets)
        return value is os.environ or (type(value) is dict and bool(_secrets(value)))

    def persistent_id(self, value: object) -> Any:
        if type(value) is str and len(value) > self.room:
            raise StaysBehind(TOO_LARGE)
        if self._is_secret(value):
            raise StaysBehind("it may hold a secret")
        place = self.sent.get(id(value), [None])[0]
        if place and place[0] != FUNCTION:
            self.uses.add(place[0])
        return place

    def reducer_override(self, value: Any) -> Any:
        kind = type(value)
        if not issubclass(kind, DEFINITIONS):
            # Pickling these would copy all of their data first.
            size = value.nbytes if hasattr(kind, "nbytes") else 0
            if (size() if callable(size) else size) > self.room:
                raise StaysBehind(TOO_LARGE)
            if issubclass(kind, io.TextIOWrapper) or (hasattr(kind, "is_cuda") and value.is_cuda):
                raise StaysBehind("it holds a file or a GPU's memory")
            file = getattr(sys.modules.get(kind.__module__), "__file__", None) or ""
            is_installed = "-packages" in file and kind.__module__ != "__main__"
            self.is_quiet &= not is_installed or kind.__module__.startswith(QUIET_PACKAGES)
        return super().reducer_override(value)


def _shared(pickler: ScriptPickler, name: str) -> Iterator[tuple[int, tuple[Any, object]]]:
    """The pickled objects whose identity matters, each with its place."""
    for key, (index, value) in pickler.memo.copy().items():
        is_imported = issubclass(type(value), DEFINITIONS) and (
            getattr(value, "__module__", None) != "__main__"
        )
        if not is_imported and type(value) not in (*COPIED, Globals):
            yield key, ((name, index), value)


def _script_variables() -> dict[str, Any]:
    _namespace.load_everything()
    variables = vars(sys.modules["__main__"]).copy()
    return {
        k: v for k, v in variables.items() if type(k) is str and not NOT_THE_SCRIPTS.fullmatch(k)
    }


class Rest:
    """The script's definitions and variables, apart from those that `function` has taken.

    `secrets` names environment variables. Without `is_whole`, only the variables that definitions
    use are in it. `restless` names those that are left out because they keep changing.
    """

    def __init__(
        self,
        function: ScriptPickler | None,
        secrets: Collection[str],
        is_whole: bool = True,
        restless: Collection[str] = (),
    ) -> None:
        self._variables, self.secret_names = _script_variables(), secrets
        self._size = len(vars(sys.modules["__main__"]))
        self._sent = dict(_shared(function, FUNCTION)) if function else {}
        self._secrets = _secrets(os.environ) | _secrets(self._variables)
        self._secrets.update(os.environ[it] for it in secrets if len(os.environ.get(it, "")) > 3)
        self._parts: dict[str, Part | str] = dict.fromkeys(restless, "it keeps changing")
        self._room = ALL_VARIABLES_BYTES
        taken = function.taken if function else ()
        names = [name for name in self._variables if name not in taken and name not in restless]
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")
            for name in filter(self._is_definition, names):
                self._add(name)
            while wanted := [
                it for it in names if it not in self._parts and (is_whole or self._is_used(it))
            ]:
                for name in sorted(wanted, key=lambda it: not self._is_used(it)):
                    self._add(name)
        self.data = pickle.dumps(self._parts)
        self._watched = {k: self._variables[k] for k, it in self._parts.items() if type(it) is Part}
        self._unset = self._uses() - self._variables.keys()
        self._variables, self._sent, self._secrets = {}, {}, set()

    def _is_definition(self, name: str) -> bool:
        return issubclass(type(self._variables[name]), DEFINITIONS)

    def _uses(self) -> set[str]:
        return {name for it in self._parts.values() if type(it) is Part for name in it.uses}

    def _is_used(self, name: str) -> bool:
        parts = (it for it in self._parts.values() if type(it) is Part)
        return any(name in it.uses or EVERYTHING in it.uses for it in parts)

    def _add(self, name: str) -> None:
        value, is_definition = self._variables[name], self._is_definition(name)
        room = VARIABLE_BYTES if is_definition else min(self._room, VARIABLE_BYTES)
        pickler = PartPickler(self._sent, self._secrets, room)
        try:
            pickler.dump(value)
        except StaysBehind as reason:
            self._parts[name] = str(reason)
        except Exception as error:
            self._parts[name] = f"it cannot be pickled ({type(error).__name__})"
        else:
            self._parts[name] = Part(bytes(pickler.data), sorted(pickler.uses), pickler.is_quiet)
            self._room -= 0 if is_definition else len(pickler.data)
            for key, (place, shared) in _shared(pickler, name):
                self._sent[key] = ((name, None) if shared is value else place, shared)

    def changes(self) -> list[str]:
        """The names that have been bound anew since. A change in place is not seen."""
        variables, watched = vars(sys.modules["__main__"]), self._watched
        if len(variables) != self._size:
            for name, value in _script_variables().items():
                is_wanted = name in self._unset or issubclass(type(value), DEFINITIONS)
                if is_wanted and name not in self._parts:
                    watched[name] = object()
            self._size = len(variables)
        if all(map(operator.is_, map(variables.get, watched), watched.values())):
            return []
        return [name for name, it in watched.items() if variables.get(name) is not it]
