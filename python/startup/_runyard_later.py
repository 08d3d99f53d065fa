"""Does the imports that workers were seen to do after their opening, where the result is the same.

An import cannot be undone, so each is first tried in a fork.
"""

from __future__ import annotations

import ast
import contextlib
import importlib.machinery
import logging
import marshal
import os
import random
import re
import signal
import sys
from collections.abc import Iterable, Iterator
from typing import Any

import _runyard_forks as forks
from _runyard_history import ALWAYS_NOTED, is_installed, surroundings
from _runyard_opening import is_installed_package

Entry = dict[str, Any]
SETS_VARIABLE = re.compile(
    r"""(?:environ\[(?=[^]]*\]\s*\+?=[^=])|environ\.(?:setdefault|pop)\(|putenv\()\s*["'](\w+)"""
)
REPLACES_MODULES = re.compile(
    r"sys\.modules\[[^]]*\]\s*=[^=]|sys\.modules\.(update|setdefault)|monkey"
)
SETTER = re.compile(r"\.(use|update|configure|(set|enable|disable|patch)(_\w+)?)$")
# No import reads these, or `surroundings` has what they change.
READ_LATER = re.compile(r"(os|sys|torch\.(backends|.*\bconfig))\..*|(torch|numpy)\..*\(")


class Later:
    def __init__(self, folder: str, observer: forks.Observer, sources: dict[str, str]) -> None:
        self.folder, self.observer, self.sources = folder, observer, dict(sources)
        self.sizes: dict[str, int] = {}
        self.tried: set[str] = set()
        # Installed modules that workers import and this process may not.
        self.barred: set[str] = set()
        self.sought: set[str] = set()

    def has_news(self) -> bool:
        before = self.sizes
        self.sizes = {it.path: it.stat().st_size for it in os.scandir(self.folder)}
        return self.sizes != before

    def do(self) -> list[str]:
        """Returns the modules that it has imported."""
        histories = [list(_read(path)) for path in self.sizes]
        entries = [entry for history in histories for entry in history]
        if all(entry["name"] in self.tried for entry in entries):
            return []
        for path in {path for entry in entries for path in entry["own_files"]} - set(self.sources):
            with contextlib.suppress(OSError), open(path, errors="replace") as file:
                self.sources[path] = file.read() if path.endswith(".py") else ""
        if any(map(REPLACES_MODULES.search, self.sources.values())):
            return []
        own = {name for text in self.sources.values() for name in SETS_VARIABLE.findall(text)}
        changes = {change for text in self.sources.values() for change in _changes(text)}
        done = []
        for name in (entry["name"] for entry in entries):
            is_new = name not in sys.modules and name not in self.tried
            self.tried.add(name)
            if not is_new:
                continue
            seen = [entry for entry in entries if entry["name"] == name]
            if self._is_fit(name, seen, own, changes):
                with self.observer.watch():
                    importlib.import_module(name)
                done.append(name)
            else:
                self.barred.add(name)
        return done

    def find_spec(self, name: str, *_: object) -> None:
        """In a trial, it sees each import."""
        self.sought.add(name)
        if name in self.barred and _is_there(name):
            os._exit(1)

    def _is_fit(
        self, name: str, seen: list[Entry], own: set[str], changes: set[tuple[str, str]]
    ) -> bool:
        top = name.partition(".")[0]
        if top == "runyard" or not is_installed_package(top):
            return False
        trial = os.fork()
        if trial:
            return os.waitpid(trial, 0)[1] == 0
        try:
            for number in (1, 2):
                os.dup2(os.open(os.devnull, os.O_WRONLY), number)
            os._exit(any(self._objections(name, seen, own, changes)))
        finally:
            os._exit(1)

    def _objections(
        self, name: str, seen: list[Entry], own: set[str], changes: set[tuple[str, str]]
    ) -> Iterator[object]:
        here, known, shared = surroundings(), set(sys.modules), _shared_state()
        sys.meta_path.insert(0, self)
        with self.observer.watch():
            importlib.import_module(name)
        added = [sys.modules[it] for it in set(sys.modules) - known]
        files = list(filter(None, map(forks.file_of, added)))
        yield not all(map(is_installed, files))
        yield any(value != _shared_state()[key] for key, value in shared.items())

        noticed = self.observer.variables | _differing(here, surroundings())
        is_native = any(file.endswith(".so") and "-packages/" in file for file in files)
        tops = {it.partition(".")[0] for it in self.sought}
        for there in seen:
            differing = _differing(here, there) - set(self.observer.per_worker)
            # Compiled code reads variables out of Python's sight.
            yield differing if is_native else differing & noticed
            yield there["settings"] != here["settings"] or set(here["path"]) - set(there["path"])
            for folder in set(there["path"]) - set(here["path"]):
                with contextlib.suppress(OSError):
                    yield tops.intersection(it.partition(".")[0] for it in os.listdir(folder))
        # Another attempt, or another rank, may take a branch that these did not.
        yield own & noticed or (is_native and any(it.startswith(forks.NATIVE) for it in own))
        words = [word for package, word in changes if package in known]
        for file in files if words and name not in ALWAYS_NOTED else []:
            with open(file, errors="replace") as source:
                yield re.search(rf"\b({'|'.join(words)})\b", source.read())


def _read(path: str) -> Iterator[Entry]:
    with contextlib.suppress(EOFError, ValueError, TypeError), open(path, "rb") as file:
        while True:
            yield marshal.load(file)


def _is_there(name: str) -> bool:
    """Packages try for modules that are not installed, and do without."""
    finder = importlib.machinery.PathFinder
    parent = sys.modules.get(name.rpartition(".")[0])
    return finder.find_spec(name, getattr(parent, "__path__", None)) is not None


def _differing(one: Entry, other: Entry) -> set[str]:
    names = {name for name, _ in one["variables"].items() ^ other["variables"].items()}
    return {name for name in names if not name.startswith("RUNYARD_")}


def _shared_state() -> dict[str, object]:
    """What the program may have set before an import, and an import must therefore leave alone."""
    state: dict[str, object] = {
        "random": random.getstate(),
        "hooks": (sys.excepthook, sys.stdout, sys.stderr, tuple(sys.path), __import__),
        "logging": (logging.root.level, list(logging.root.handlers)),
        "signals": [signal.getsignal(number) for number in signal.valid_signals()],
    }
    if numpy := sys.modules.get("numpy.random"):
        _, keys, *position = numpy.get_state()
        state["numpy"] = (keys.tolist(), position)
    if torch := sys.modules.get("torch"):
        state["torch"] = (torch.get_rng_state().tolist(), torch.get_default_dtype())
    return state


def _changes(source: str) -> Iterable[tuple[str, str]]:
    """Each package whose settings the source changes, with a word that their readers must use."""
    try:
        nodes = list(ast.walk(ast.parse(source)))
    except (SyntaxError, ValueError):
        return
    modules = {}
    for node in nodes:
        if isinstance(node, ast.Import):
            for it in node.names:
                top = it.name.partition(".")[0]
                modules[it.asname or top] = it.name if it.asname else top
        elif isinstance(node, ast.ImportFrom) and not node.level:
            modules.update({it.asname or it.name: f"{node.module}.{it.name}" for it in node.names})
    for node in nodes:
        is_set = isinstance(node, (ast.Attribute, ast.Subscript)) and isinstance(
            node.ctx, ast.Store
        )
        if not is_set and not isinstance(node, ast.Call):
            continue
        code = ast.unparse(getattr(node, "func", node)).partition("[")[0]
        first, dot, rest = code.partition(".")
        if first in modules:
            name = modules[first] + dot + rest
            package = name.partition(".")[0]
            if is_set and not READ_LATER.fullmatch(name):
                yield package, re.escape(name.rpartition(".")[2])
            elif not is_set and SETTER.search(name) and not READ_LATER.fullmatch(name + "("):
                yield package, package
