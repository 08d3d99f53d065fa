"""A user's function or class, on its way to the workers."""

from __future__ import annotations

import contextlib
import dis
import io
import pickle
import re
import weakref
from collections.abc import Iterator
from types import CodeType, FunctionType, ModuleType
from typing import Any, NamedTuple

from .._pickling import UNPICKLABLE, TrackingPickler, unsendable
from . import _module_variables
from ._fingerprint import fingerprint
from ._generators import Generators, is_generator
from ._isolation import before_engines, may_remember

# So many stay loaded in a worker, each with its model.
KEPT = 8
CLASS_ID = re.compile("[0-9a-f]{32}")
# A function, and the name of one of its variables.
Variable = tuple[FunctionType, str]


class Part:
    """Some bytes of a pickle. Steps that use the same large object share its parts."""

    def __init__(self, data: bytes) -> None:
        self.data = data


_parts: weakref.WeakValueDictionary[bytes, Part] = weakref.WeakValueDictionary()


class Pickle(list[Part]):
    def write(self, chunk: Any) -> None:
        data = bytes(chunk.raw() if isinstance(chunk, pickle.PickleBuffer) else chunk)
        self.append(_parts.setdefault(data, Part(data)))


class SeparatePickler(TrackingPickler):
    """Without cloudpickle's id of a class, by which two steps would share it and its variables."""

    def __init__(self, file: Any) -> None:
        super().__init__(file)
        # Those that it refers to by name.
        self.modules: set[str] = set()
        self.generators: list[Any] = []

    def reducer_override(self, value: object) -> object:
        reduced = super().reducer_override(value)
        if is_generator(value):
            self.generators.append(value)
        elif isinstance(value, ModuleType):
            self.modules.add(value.__name__)
        elif reduced is NotImplemented and callable(value):
            self.modules.add(str(getattr(value, "__module__", None) or "builtins"))
        if not (isinstance(value, type) and isinstance(reduced, tuple)):
            return reduced
        build, arguments, *rest = reduced
        kept = (None if isinstance(it, str) and CLASS_ID.fullmatch(it) else it for it in arguments)
        return build, tuple(kept), *rest


class Loaded(NamedTuple):
    pickled: list[list[bytes]]
    target: Any
    generators: Generators
    # The partitions whose rows it has been given.
    seen: set[int]


# By the token of its plan and the identity of its step, with the last that was used at the end.
_loaded: dict[tuple[str, str], Loaded] = {}


class Function:
    """It travels with the variables that it uses, as they are when its step is made.

    One that the script defines only later is added when the frame is computed.
    """

    def __init__(self, target: Any, arguments: Any = None) -> None:
        """With `arguments`, the target is a class, and each worker makes one instance of it."""
        self._given = target, arguments
        self.name = getattr(getattr(target, "func", target), "__name__", type(target).__name__)
        # The files and folders that it names, as its fingerprint has found them.
        self.paths: set[str] = set()
        # Whether it uses one that may remember rows.
        self.uses_modules = False
        # Those of its packages that a process of its own imports first.
        self.first_imports: list[str] = []
        self._pickles: list[Pickle] = []
        self._fingerprints: list[str] = []
        # Digests of the variables that it sets in modules.
        self._settings: list[str] = []
        # In the order of the pickles. Each is None once it has been added.
        self._undefined: list[Variable | None] = []

    def capture(self, *, with_fingerprint: bool) -> None:
        self._with_fingerprint = with_fingerprint
        self._add(self._given)
        del self._given

    def _add(self, value: object) -> None:
        pickled = Pickle()
        pickler = SeparatePickler(pickled)
        reach = _module_variables.Reach()
        in_modules = _module_variables.changed(value, reach)
        self.first_imports += before_engines(reach.packages)
        if in_modules:
            self.uses_modules = True
            self._settings.append(fingerprint(in_modules))
        try:
            pickler.dump((value, in_modules))
            undefined = [(it, name) for it in pickler.by_value for name in _undefined(it)]
            # By way of the memo, these are the same objects.
            pickler.dump((undefined, pickler.generators))
        except UNPICKLABLE as error:
            raise unsendable(self.name, error) from error
        self._pickles.append(pickled)
        imported = (name for it in pickler.by_value for name in _names(it.__code__, "IMPORT_NAME"))
        self.uses_modules |= any(map(may_remember, {*pickler.modules, *imported} - {"__main__"}))
        self._undefined += undefined
        if self._with_fingerprint:
            self._fingerprints.append(fingerprint((value, in_modules), self.paths))

    def _add_late_variables(self) -> None:
        values = {}
        for place, variable in enumerate(self._undefined):
            with contextlib.suppress(KeyError, ValueError):
                if variable:
                    values[place] = _value(*variable)
        if values:
            self._add(values)
            for place in values:
                self._undefined[place] = None

    def fingerprint(self) -> list[str]:
        self._add_late_variables()
        return self._fingerprints

    def settings(self) -> list[str]:
        self._add_late_variables()
        return self._settings

    def __getstate__(self) -> dict[str, Any]:
        self._add_late_variables()
        return {**vars(self), "_undefined": []}

    def pickled(self) -> list[list[bytes]]:
        return [[part.data for part in it] for it in self._pickles]

    def load(self, plan: str, step: str, partition: int) -> Any:
        """It may remember rows, so no copy serves two steps, or sees a partition twice."""
        key, pickled = (plan, step), self.pickled()
        loaded = _loaded.pop(key, None)
        if loaded is None or partition in loaded.seen:
            del loaded  # A GPU may have room for one copy of a model.
            for old in [k for k, it in _loaded.items() if k[0] != plan and it.pickled == pickled]:
                del _loaded[old]
            loaded = Loaded(pickled, *_unpickled(pickled), set())
        loaded.seen.add(partition)
        loaded.generators.seed(step, partition)
        _loaded[key] = loaded
        for old in list(_loaded)[:-KEPT]:
            del _loaded[old]
        return loaded.target


def forget(plan: str) -> None:
    for key in [it for it in _loaded if it[0] == plan]:
        del _loaded[key]


def _names(code: CodeType, operation: str) -> Iterator[str]:
    for instruction in dis.get_instructions(code):
        if instruction.opname == operation:
            yield instruction.argval
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from _names(constant, operation)


def _cells(function: FunctionType) -> dict[str, Any]:
    return dict(zip(function.__code__.co_freevars, function.__closure__ or ()))


def _value(function: FunctionType, name: str) -> Any:
    cells = _cells(function)
    return cells[name].cell_contents if name in cells else function.__globals__[name]


def _undefined(function: FunctionType) -> Iterator[str]:
    for name in dict.fromkeys([*_names(function.__code__, "LOAD_GLOBAL"), *_cells(function)]):
        try:
            _value(function, name)
        except (KeyError, ValueError):
            yield name


def _unpickled(pickled: list[list[bytes]]) -> tuple[Any, Generators]:
    values, variables, generators = [], [], []
    in_modules: _module_variables.Values = {}
    for parts in pickled:
        unpickler = pickle.Unpickler(io.BytesIO(b"".join(parts)))
        (value, own), (undefined, found) = unpickler.load(), unpickler.load()
        values.append(value)
        variables += undefined
        generators += found
        in_modules = {**own, **in_modules}
    _module_variables.assign(in_modules)
    (target, arguments), *late = values
    for place, value in (item for it in late for item in it.items()):
        function, name = variables[place]
        if name in (cells := _cells(function)):
            cells[name].cell_contents = value
        else:
            function.__globals__[name] = value
    made = target if arguments is None else target(*arguments[0], **arguments[1])
    return made, Generators(generators)
