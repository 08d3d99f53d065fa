"""The variables of the project's modules that a function uses, and that the script has changed.

They are told from the source, since importing a project once more may take many seconds.
"""

from __future__ import annotations

import functools
import operator
import os
import sys
from collections.abc import Iterator
from types import BuiltinFunctionType, FunctionType, ModuleType
from typing import Any

from ._module_source import Change, Source, scripts_changes, source

SCALARS = (type(None), bool, int, float, complex, str, bytes)
DEFINITIONS = (type, FunctionType, BuiltinFunctionType, ModuleType)
PYTHONS = os.path.dirname(os.__file__) + os.sep  # noqa: PTH120
# A module's name, and a name in it.
Variable = tuple[str, str]

# A worker may still have such a value after the script has put the first one back.
_ever_changed: set[Variable] = set()


def is_users(name: str) -> bool:
    """Whether that module is imported, from a source that is neither installed nor Python's."""
    file = getattr(sys.modules.get(name), "__file__", None) or ""
    if name.partition(".")[0] in ("__main__", "runyard") or not file.endswith(".py"):
        return False
    return not ("/site-packages/" in file or "/dist-packages/" in file or file.startswith(PYTHONS))


def _is_plain(value: Any) -> bool:
    if type(value) in (list, tuple, set, dict):
        return all(map(_is_plain, value.items() if type(value) is dict else value))
    return type(value) in SCALARS


def _variables(module: str) -> Iterator[tuple[str, Any, str, Any]]:
    """With those of its classes: the whole name, the owner, the name there, and the value."""
    owner = sys.modules[module]
    for name, value in list(vars(owner).items()):
        yield name, owner, name, value
        if issubclass(type(value), type) and value.__module__ == module:
            yield from ((f"{name}.{k}", value, k, it) for k, it in list(vars(value).items()))


def _is_changed(name: str, owner: object, value: Any, own: Source, changes: set[Change]) -> bool:
    last = name.rpartition(".")[2]
    is_object = not issubclass(type(value), (*DEFINITIONS, *SCALARS))
    is_by_script = (id(owner), last) in changes or (is_object and (id(value), "") in changes)
    if name not in own.constants:
        return is_by_script
    first, is_plain = own.constants[name], _is_plain(value)
    if is_plain and type(value) is type(first) and value == first:
        return False
    # A module fills its caches and opens its handles again in each process.
    is_bookkeeping = last.startswith("_") or (not first and last in own.written)
    return is_by_script or (is_plain and not is_bookkeeping)


class Watch:
    """For code that has these words, and refers to these modules."""

    def __init__(self, modules: frozenset[str], words: frozenset[str]) -> None:
        sources, waiting = {}, list(modules)
        while waiting:
            if (name := waiting.pop()) not in sources and is_users(name):
                sources[name] = source(sys.modules[name])
                waiting += [*sources[name].imports, name.rpartition(".")[0]]
        words = words.union(*(it.words for it in sources.values()))
        changes = scripts_changes()
        self.values: dict[Variable, Any] = {}
        self._spaces, self._names, self._seen = [], [], []
        # The constant containers that are as an import gives them, and what that gives.
        self._containers, self._contents = [], []
        borrowed = []
        for module, own in sorted(sources.items()):
            for name, owner, last, value in _variables(module):
                if last not in words or last.startswith("__"):
                    continue
                is_changed = _is_changed(name, owner, value, own, changes)
                if is_changed or (module, name) in _ever_changed:
                    self.values[module, name] = value
                elif issubclass(type(value), DEFINITIONS):
                    continue
                elif name in own.borrowed:
                    borrowed.append((module, name, own.borrowed[name], value))
                elif type(value) in (list, dict, set) and _are_equal(
                    value, own.constants.get(name)
                ):
                    self._containers.append(value)
                    self._contents.append(own.constants[name])
                self._spaces.append(vars(owner))
                self._names.append(last)
                self._seen.append(value)
        changed = {name for _, name in self.values}
        self.values.update({(at, name): it for at, name, other, it in borrowed if other in changed})
        _ever_changed.update(self.values)

    def is_current(self) -> bool:
        try:
            now = map(operator.getitem, self._spaces, self._names)
            is_same = all(map(operator.is_, now, self._seen))
        except KeyError:
            return False
        return is_same and _are_equal(self._containers, self._contents)


def _are_equal(one: object, other: object) -> bool:
    try:
        return one == other
    except (ValueError, RuntimeError):  # An array has been put into it.
        return False


@functools.lru_cache(64)
def _kept(_modules: frozenset[str], _words: frozenset[str], _cells: int) -> list[Watch]:
    return []


def watch(modules: frozenset[str], words: frozenset[str]) -> Watch:
    kept = _kept(modules, words, len(vars(sys.modules["__main__"]).get("_ih", ())))
    if not (kept and kept[0].is_current()):
        kept[:] = [Watch(modules, words)]
    return kept[0]
