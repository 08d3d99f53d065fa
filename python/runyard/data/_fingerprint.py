"""Digests of code and data that are the same in each run, until that code or data changes.

A pickle is not: it has line numbers, random ids and sets in any order. And it has only the name of
a function from one of the user's modules, whose source may have changed.
"""

from __future__ import annotations

import contextlib
import dis
import functools
import hashlib
import importlib.machinery
import importlib.util
import os
import pickle
import re
import sys
from collections.abc import Iterator
from pathlib import Path
from types import CodeType, FunctionType, ModuleType
from typing import Any

import pyarrow as pa

from .._decorated import is_dispatcher
from .._pickling import UNPICKLABLE, Pickler
from ._lookups import is_only_looked_up
from ._opened import paths_in
from ._store import token
from ._surroundings import PLACEMENT

# Bookkeeping, of which some changes from run to run.
NOT_CONTENT = ("__dict__", "__weakref__", "__firstlineno__", "__slotnames__", "_abc_impl")
INSTALLED, PYTHONS = {"site-packages", "dist-packages"}, Path(os.__file__).parent


class Digest:
    """A file that keeps only a hash of what is written to it."""

    closed = False

    def __init__(self) -> None:
        self.hash = hashlib.sha256()

    def write(self, data: Any) -> None:
        self.hash.update(data.raw() if isinstance(data, pickle.PickleBuffer) else data)


def of_table(table: Any) -> str:
    digest = Digest()
    with pa.ipc.new_stream(pa.PythonFile(digest, "w"), table.schema) as writer:
        writer.write_table(table)
    return digest.hash.hexdigest()


def fingerprint(value: object, paths: set[str] | None = None) -> str:
    """Adds to `paths` the files and folders that its variables and its code name."""
    nearby = {"", "..", "~", *(it.name for it in Path().glob("*"))}
    return _fingerprint(value, set() if paths is None else paths, nearby)


def _fingerprint(value: object, paths: set[str], nearby: set[str]) -> str:
    """A path starts with one of the `nearby` names, so that other text costs no system call."""
    digest = Digest()
    pickler = StablePickler(digest, paths, nearby)
    try:
        pickler.dump(value)
    except UNPICKLABLE:
        return token()  # Sending it will fail too, and say why.
    versions = _module_versions(pickler.modules, pickler.words)
    # Code that reads a variable has its name somewhere.
    named = [
        name for name in pickler.words.intersection(os.environ) if not PLACEMENT.fullmatch(name)
    ]
    variables = sorted((name, os.environ[name]) for name in named)
    for text in (*pickler.words, *(text for _, text in variables)):
        pickler.note_path(text)
    digest.write(repr((versions, variables)).encode(errors="surrogatepass"))
    return digest.hash.hexdigest()


class StablePickler(Pickler):
    def __init__(self, file: Digest, paths: set[str], nearby: set[str]) -> None:
        super().__init__(file)
        self._paths, self._nearby = paths, nearby
        self.modules: set[str] = set()
        self.words: set[str] = set()
        self._variables = set(os.environ)
        self._classes: dict[type, int] = {}

    def note_path(self, text: str) -> None:
        self._paths.update(paths_in(text))
        first = text.removeprefix("./").partition("/")[0]
        if first in self._nearby and text.strip("./~"):
            path = os.path.expanduser(text) if first == "~" else text  # noqa: PTH111
            if os.path.lexists(path):
                self._paths.add(path)

    def reducer_override(self, value: object) -> object:
        """A dict that was made from a set has another order in each run."""
        reduced = super().reducer_override(value)
        if not (isinstance(value, FunctionType) and isinstance(reduced, tuple)):
            return reduced
        if is_dispatcher(value):
            return reduced
        code, slots = value.__code__, reduced[2][1]

        def stable(name: str, it: Any) -> Any:
            if type(it) is dict and is_only_looked_up(name, code):
                return sorted(it.items(), key=lambda item: repr(item[0]))
            return it

        slots["__globals__"] = {k: stable(k, it) for k, it in slots["__globals__"].items()}
        cells = dict(zip(code.co_freevars, slots["__closure__"] or ()))
        for name, cell in cells.items():
            with contextlib.suppress(ValueError):  # It has no value yet.
                cells[name] = stable(name, cell.cell_contents)
        slots["__closure__"] = cells
        return reduced

    def persistent_id(self, value: Any) -> object:
        kind = type(value)
        if kind is str:  # Whether two equal strings are one object is an accident.
            if value in self._variables:
                self.words.add(value)
            self.note_path(value)
            return value.encode(errors="surrogatepass")
        if kind in (set, frozenset):
            return sorted(_fingerprint(it, self._paths, self._nearby) for it in value)
        if isinstance(value, Path):
            self.note_path(str(value))
        if kind is CodeType:
            self.modules.update(imports(value, None))
            names = value.co_names, value.co_varnames, value.co_freevars, value.co_cellvars
            shape = value.co_argcount, value.co_kwonlyargcount, value.co_flags
            handlers = getattr(value, "co_exceptiontable", b"")
            return [value.co_code, value.co_consts, names, shape, handlers]
        if isinstance(value, ModuleType):
            self.modules.add(value.__name__)
            return [value.__name__]
        if callable(value):
            self.modules.add(str(getattr(value, "__module__", "")))
        is_own_class = isinstance(value, type) and value.__module__ != "builtins"
        if is_own_class and self.reducer_override(value) is not NotImplemented:
            if value in self._classes:
                return [self._classes[value]]
            self._classes[value] = len(self._classes)
            members = [it for it in vars(value).items() if it[0] not in NOT_CONTENT]
            return [value.__qualname__, value.__bases__, members]
        return None


def imports(code: CodeType, package: str | None) -> Iterator[str]:
    """Also those within its functions, which have not run yet."""
    module, constants = "", [0, 0]
    for instruction in dis.get_instructions(code):
        if instruction.opname == "IMPORT_NAME":
            level = constants[-2] if isinstance(constants[-2], int) else 0
            with contextlib.suppress(ImportError):
                module = importlib.util.resolve_name("." * level + instruction.argval, package)
                yield module
        elif instruction.opname == "IMPORT_FROM":
            yield f"{module}.{instruction.argval}"
        elif instruction.opname.startswith("LOAD_"):
            constants = [constants[-1], instruction.argval]
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from imports(constant, package)


def _module_versions(names: set[str], words: set[str]) -> list[tuple[str, str]]:
    """The source of each of the user's modules, and of all that those import.

    Adds the quoted words of those sources to `words`.
    """
    versions: dict[str, str] = {}
    waiting = list(names - {"__main__"})
    while waiting:
        if (name := waiting.pop()) and name not in versions:
            versions[name], imported, own = _version(name)
            words.update(own)
            waiting += [*imported, name.rpartition(".")[0]]
    return sorted(item for item in versions.items() if item[1])


def _spec(name: str) -> Any:
    """Unlike `find_spec`, it imports no package."""
    if name in sys.modules:
        return getattr(sys.modules[name], "__spec__", None)
    above = name.rpartition(".")[0]
    if not above:
        return importlib.util.find_spec(name)
    folders = getattr(_spec(above), "submodule_search_locations", None)
    return importlib.machinery.PathFinder.find_spec(name, list(folders)) if folders else None


def is_installed(name: str) -> bool:
    """Whether that module is imported, from an installed package other than this one."""
    file = getattr(sys.modules.get(name), "__dict__", {}).get("__file__") or ""
    is_other = name.partition(".")[0] not in ("__main__", "runyard")
    return is_other and not INSTALLED.isdisjoint(file.split("/"))


def _version(name: str) -> tuple[str, list[str], set[str]]:
    spec = None if name.partition(".")[0] == "runyard" else _spec(name)  # Keys have its version.
    if not spec or not spec.has_location or not (path := Path(spec.origin)).is_file():
        return "", [], set()
    in_package = bool(INSTALLED.intersection(path.parts))
    if not in_package and path.is_relative_to(PYTHONS):
        return "", [], set()
    stat = path.stat()
    if in_package or path.suffix != ".py":  # An upgrade writes all of its files anew.
        return f"{stat.st_size} {stat.st_mtime_ns}", [], set()
    return _source(path, spec.parent, stat.st_mtime_ns)


@functools.cache
def _source(path: Path, package: str, _modified: int) -> tuple[str, list[str], set[str]]:
    source, imported = path.read_bytes(), []
    with contextlib.suppress(SyntaxError, ValueError):
        imported = list(imports(compile(source, path, "exec", dont_inherit=True), package))
    quoted = re.findall(r"""["']([\w./~-]+)(?=["'])""", source.decode(errors="replace"))
    return hashlib.sha256(source).hexdigest(), imported, set(quoted)
