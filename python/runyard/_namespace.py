"""Makes a `__main__` of what the submitter's script defines, without running that script.

`_script_packing` is the other side.
"""

from __future__ import annotations

import collections
import contextlib
import functools
import importlib
import io
import os
import pickle
import sys
import threading
from importlib.machinery import ModuleSpec
from types import CodeType, ModuleType

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import IO, Any

# One name's pickle, the names that it needs, and whether loading it has no effect on the world.
Part = collections.namedtuple("Part", "data uses is_quiet")
# Among the names that code uses: it may look up any. Among parts: the function's own pickle.
EVERYTHING, FUNCTION = "*", ""
# Parts share no such objects. A tensor's bytes would otherwise stay in memory beside it.
COPIED = (str, bytes, tuple, CodeType)


def script_globals() -> dict[str, Any]:
    """Pickles name it, and a worker's unpickler gives its script's instead."""
    return {"__name__": "__main__"}


class Unpickler(pickle.Unpickler):
    def __init__(self, file: IO[bytes], script: Script) -> None:
        super().__init__(file)
        self.script = script

    def find_class(self, module: str, name: str) -> Any:
        if (module, name) == (__name__, "script_globals"):
            return lambda: self.script.variables
        from .client._call import moved

        return super().find_class(moved(module, name), name)

    def persistent_load(self, place: tuple[str, int | None]) -> object:
        name, index = place
        if index is None:
            self.script.load_part(name)
            return self.script.variables[name]
        return self.script.memo(name)[index]


class Script:
    """`rest` is what its function does not name. `module` is one to fill in place of a new one."""

    def __init__(self, rest: bytes, own: dict[str, Any], module: ModuleType | None = None) -> None:
        self.rest, self.own, self.module = rest, own, module or ModuleType("__main__")
        self.variables = vars(self.module)
        # multiprocessing runs that module as a spawned child's `__main__`.
        spec = ModuleSpec("runyard._script", None)
        self.variables.update(own, __getattr__=self.get, __dir__=self.names, __spec__=spec)
        self.variables["__name__"] = "__main__"
        # What the script has changed in the project's modules, by module and name.
        self._in_modules: dict[tuple[str, str], object] = {}
        self._parts: dict[str, Part | str] | None = None
        self._memos: dict[str, Any] = {}
        self._loaded: dict[str, object] = {}
        self._visited: set[str] = set()
        self._lock = threading.RLock()

    @property
    def parts(self) -> dict[str, Part | str]:
        """Text says why that name has stayed behind."""
        if self._parts is None:
            self._parts = pickle.loads(self.rest) if self.rest else {}
        return self._parts

    def load_function(self, file: IO[bytes]) -> Any:
        unpickler = Unpickler(file, self)
        function = unpickler.load()
        with contextlib.suppress(EOFError):  # An earlier version has recorded it.
            definitions, uses, *in_modules = unpickler.load()
            self._in_modules.update(*in_modules)
            self.assign_in_modules()
            self.variables.update(definitions)
            memo = unpickler.memo.copy().items()
            self._memos[FUNCTION] = {k: it for k, it in memo if type(it) not in COPIED}
            self.load(uses)
        return function

    def assign_in_modules(self) -> None:
        for (module, name), value in self._in_modules.items():
            *above, last = name.split(".")
            setattr(functools.reduce(getattr, above, importlib.import_module(module)), last, value)

    def memo(self, name: str) -> Any:
        if name not in self._memos:
            part = self.parts[name]
            if isinstance(part, str):
                raise pickle.UnpicklingError(part)
            unpickler = Unpickler(io.BytesIO(part.data), self)
            self._loaded[name] = unpickler.load()
            self.variables.setdefault(name, self._loaded[name])
            self._memos[name] = unpickler.memo.copy()
        return self._memos[name]

    def has_loaded(self, name: str, value: object) -> bool:
        return name in self._loaded and self._loaded[name] is value

    def load_part(self, name: str) -> None:
        if name not in self.variables:
            try:
                self.memo(name)
            except Exception as error:
                self.parts[name] = f"it cannot be loaded here ({type(error).__name__}: {error})"

    def _needed_for(self, names: list[str]) -> list[str]:
        needed, waiting = {}, names[::-1]
        while waiting:
            name = waiting.pop()
            if name not in needed and name not in self._visited:
                needed[name] = part = self.parts.get(name)
                uses = part.uses if isinstance(part, Part) else []
                waiting += reversed(self.parts if name == EVERYTHING else uses)
        return [name for name, part in needed.items() if isinstance(part, Part)]

    def load(self, names: list[str]) -> None:
        with self._lock:
            for name in self._needed_for(names):
                self._visited.add(name)
                self.load_part(name)

    def load_quiet(self) -> None:
        """Imports and classes may register something that a function then finds by its name."""
        for name in list(self.parts):
            needed = [self.parts[it] for it in self._needed_for([name])]
            if all(isinstance(part, Part) and part.is_quiet for part in needed):
                self.load([name])

    def get(self, name: str) -> object:
        if not name.startswith("__"):
            self.load([name])
        if name not in self.variables:
            raise AttributeError(f"module '__main__' has no attribute {name!r}{self.absence(name)}")
        return self.variables[name]

    def names(self) -> list[str]:
        self.load([EVERYTHING])
        return list(self.variables)

    def absence(self, name: str) -> str:
        """What to add to the error for a missing name."""
        reason = None if name.startswith("__") else self.parts.get(name)
        if not isinstance(reason, str):
            return ""
        return f"; the script has it, but {reason}. Name it in the function, or make it there"


def current() -> Script | None:
    script = getattr(vars(sys.modules["__main__"]).get("__getattr__"), "__self__", None)
    return script if isinstance(script, Script) else None


def load_everything() -> None:
    if script := current():
        script.load([EVERYTHING])


def explain(error: BaseException) -> None:
    """Adds to the error for a variable that has stayed behind."""
    script = current()
    if script and type(error) is NameError and str(error).endswith("' is not defined"):
        error.args = (str(error) + script.absence(str(error).split("'")[1]),)


def own_variables(header: dict[str, Any]) -> dict[str, Any]:
    """A script's `__file__` is relative if it is in the project, and so leads into the snapshot."""
    own = dict(header.get("script", {}))
    if "__file__" in own:
        own["__file__"] = os.path.abspath(own["__file__"])  # noqa: PTH100
    return own
