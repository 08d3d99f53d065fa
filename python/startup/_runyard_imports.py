"""Does the imports of the Python that workers are forked from.

An import cannot be undone, so after one that was unsafe, Python starts again and leaves it out.
"""

from __future__ import annotations

import contextlib
import importlib
import os
import shutil
import sys
from collections.abc import Iterable
from typing import Any

import _runyard_forks as forks
from _runyard_history import is_installed
from _runyard_later import Later
from _runyard_opening import Opening

# What a module would import on first use. For torch, that is in every optimizer, and takes seconds.
COMPANIONS = {"torch": ["torch.distributed", "torch._dynamo"]}
Stamps = dict[str, tuple[int, int, int]]


class Again(Exception):
    """The orders now say what to leave out."""


class Imports:
    def __init__(self, orders: dict[str, Any], folder: str) -> None:
        self.orders, self.folder = orders, folder
        self.refused: dict[str, str] = orders.setdefault("refused", {})
        # What the refused ones have set, which later imports must find.
        self.left_variables: dict[str, dict[str, str]] = orders.setdefault("left_variables", {})
        self.observer = forks.Observer(orders["variables"])
        self.is_useful = False
        # For workers: what the imports have printed to stdout and stderr, and their generators.
        self.output: list[bytes] = []
        self.seeds: forks.Seeds
        self.environment_copies: list[dict[str, str]] = []
        # Files that must be as they were for a fork to pass for a cold start.
        self.stamps: Stamps = {}
        self.later: Later | None = None
        # The variables that the program sets in its opening, with their values then.
        self.constants: dict[str, str] = {}

    def do_listed(self, script: str | None) -> None:
        modules = [name for name in self.orders["modules"] if name not in self.refused]
        for name in modules:
            try:
                with self.observer.watch():
                    importlib.import_module(name)
                self.observer.check_script(script, name)
            except forks.Unsafe as reason:
                self.refused[name] = str(reason)[:500]
                raise Again from None
            self.is_useful = True
        self._do_companions(modules, None)

    def do_opening(self) -> None:
        """Does what the program begins with, but for its own modules."""
        if any(map(self._is_hidden, sys.modules)) or not _starts_plainly(self.orders["python"]):
            return
        opening = Opening(self.orders["arguments"])
        self.stamps = stamps(filter(None, opening.sources))
        given: dict[str, str | None] = {}
        for module, code in opening.statements:
            if code == self.orders.get("last"):
                break
            if module in self.refused:
                os.environ.update(self.left_variables.get(module, {}))
                # Packages that read the rank, such as Lightning, spend most of their time on this.
                if self.refused[module] != "torch" or "torch" in self.refused:
                    continue
                module, code = "torch", "import torch"
            self._do_statement(module, code, given)
        if self.is_useful:
            self._do_companions(list(sys.modules), opening)
        self.constants = {name: os.environ[name] for name in given}
        self._finish(given, [])
        self.later = Later(os.environ["RUNYARD_IMPORTS"], self.observer, opening.sources)

    def do_later(self) -> bool:
        """Does what workers have imported since the last call. Returns whether there was any."""
        if not self.later or not self.later.has_news():
            return False
        given = {name: os.environ.get(name) for name in self.constants}
        os.environ.update(self.constants)
        done = self.later.do()
        self._finish(given, filter(None, self.later.sources))
        files = (forks.file_of(sys.modules[name]) or "" for name in done)
        self.is_useful |= any("-packages/" in file for file in files)
        return bool(done)

    def _finish(self, given: dict[str, str | None], sources: Iterable[str]) -> None:
        # The program sets these itself.
        for name, value in given.items():
            os.environ.pop(name) if value is None else os.environ.update({name: value})
        files = filter(None, map(forks.file_of, list(sys.modules.values())))
        self.stamps = {**stamps({*sources, *files} - set(self.stamps)), **self.stamps}

    def _do_statement(self, module: str, code: str, given: dict[str, str | None]) -> None:
        before, known, hooks = dict(os.environ), set(sys.modules), _import_hooks()
        problem = None
        try:
            with self.observer.watch():
                exec(code, {"os": os})
        except forks.Unsafe as reason:
            problem = reason
        changed = {name for name, _ in before.items() ^ os.environ.items()}
        added = set(sys.modules) - known
        files = list(filter(None, (forks.file_of(sys.modules[name]) for name in added)))
        # The program would undo what this import has done to a variable.
        is_undone = bool(module and changed.intersection(given))
        if not problem and not is_undone and all(map(is_installed, files)):
            given.update({name: before.get(name) for name in changed - set(given) if not module})
            self.is_useful |= any("-packages/" in file for file in files)
            return
        has_torch = "torch" in added and module != "torch"
        leaves_a_mark = is_undone or hooks != _import_hooks() or self.observer.may_act_on_rank()
        if not module or leaves_a_mark or isinstance(problem, forks.Failed):
            # Later imports may depend on it.
            self.orders["last"] = code
        else:
            self.refused[module] = "torch" if has_torch else ""
            self.left_variables[module] = {it: os.environ[it] for it in changed & set(os.environ)}
        if code == "import torch":
            self.refused["torch"] = ""
        raise Again

    def _do_companions(self, modules: list[str], opening: Opening | None) -> None:
        for name in [name for module in modules for name in COMPANIONS.get(module, [])]:
            if name in self.orders.setdefault("unfit_companions", []):
                return
            is_fit = name in sys.modules
            with contextlib.suppress(forks.Unsafe):
                with self.observer.watch():
                    importlib.import_module(name)
                is_fit = is_fit or not opening or not opening.may_set(self.observer.variables)
            if not is_fit:
                self.orders["unfit_companions"].append(name)
                raise Again

    def _is_hidden(self, module: str) -> bool:
        """Whether the program would get a file of its own in place of one that is imported here."""
        paths = [os.path.join(self.folder, module + end) for end in (".py", "/__init__.py")]
        return module != "__main__" and any(map(os.path.exists, paths))


def _starts_plainly(python: str) -> bool:
    """As against below a wrapper, through one that looks at the rank, or with a `sitecustomize`."""
    with open(shutil.which(python) or sys.executable, "rb") as file:
        start = file.read(1 << 16)
    files = filter(None, map(forks.file_of, list(sys.modules.values())))
    others = [it for it in files if os.path.dirname(it) != os.path.dirname(__file__)]
    is_by_rank = start.startswith(b"#!") and b"RANK" in start
    return os.getsid(0) == os.getpid() and not is_by_rank and all(map(is_installed, others))


def _import_hooks() -> tuple[object, ...]:
    return tuple(sys.path), __import__


def stamps(paths: Any) -> Stamps:
    found = {}
    for path in paths:
        with contextlib.suppress(OSError):
            status = os.stat(path)
            found[path] = (status.st_ino, status.st_size, status.st_mtime_ns)
    return found
