"""A process of its own for a stage whose functions use modules that may remember rows.

A module's variables last as long as its process, so no such process serves two plans.
"""

from __future__ import annotations

import contextlib
import functools
import importlib
import itertools
import os
import pickle
import re
import subprocess
import sys
from collections.abc import Callable
from importlib.machinery import PathFinder
from typing import Any, TypeVar

from .. import _callee

T = TypeVar("T")
# These remember no rows, and are slow to import again.
LIBRARIES = re.compile(
    "runyard|cloudpickle|duckdb|pyarrow|numpy|pandas|polars|scipy|sklearn|PIL|jax"
    "|torch(audio|vision)?|tokenizers|transformers"
)
# Stages that run side by side take turns in a worker.
KEPT = 4

# By the path of its plan, with the last that was used at the end.
_processes: dict[str, Process] = {}


@functools.cache
def may_remember(module: str) -> bool:
    """Any but Python's own and the LIBRARIES. `importlib` leads to any other."""
    top, python = module.partition(".")[0], os.path.dirname(os.__file__)  # noqa: PTH120
    if LIBRARIES.fullmatch(top) or top in sys.builtin_module_names:
        return False
    return top == "importlib" or not PathFinder.find_spec(top, [python, f"{python}/lib-dynload"])


def before_engines(packages: set[str]) -> list[str]:
    """Those that the script imported before Arrow and DuckDB, since order matters to linking."""
    tops = dict.fromkeys(name.partition(".")[0] for name in list(sys.modules))
    earlier = itertools.takewhile(lambda it: it not in ("pyarrow", "duckdb"), tops)
    return [it for it in earlier if it in packages and it != "runyard"]


class Traceback(Exception):
    """The text of one in another process."""


class Process:
    def __init__(self, imports: list[str]) -> None:
        from multiprocessing.connection import Pipe

        self._link, theirs = Pipe()
        with theirs:
            start = f"from {__name__} import serve; serve({theirs.fileno()}, {imports})"
            self._child = subprocess.Popen(
                [sys.executable, "-u", "-c", start], pass_fds=[theirs.fileno()]
            )

    def call(self, function: Callable[..., T], *arguments: Any) -> T:
        own = {name: it for name, it in os.environ.items() if name.startswith("RUNYARD_")}
        try:
            self._link.send((own, function, arguments))
            while not self._link.poll(1):
                if self._child.poll() is not None:  # What it has forked keeps the link open.
                    raise EOFError
            value, failure = self._link.recv()
        except (EOFError, OSError):
            # The node reports a crash, or gives more memory, by how the worker has ended.
            if (status := self._child.wait()) < 0:
                os.kill(os.getpid(), -status)
            os._exit(status if status >= 0 else 128 - status)
        if failure:
            text, pickled = failure
            error = pickle.loads(pickled) if pickled else RuntimeError(text.splitlines()[-1])
            raise error from Traceback(f"\n{text}")
        return value  # type: ignore[no-any-return]

    def end(self) -> None:
        """It has time to flush what its functions have written, as a worker has."""
        self._link.close()
        try:
            self._child.wait(5)
        except subprocess.TimeoutExpired:
            self._child.kill()
            self._child.wait()


def process_for(plan: str, imports: list[str]) -> Process:
    _processes[plan] = _processes.pop(plan) if plan in _processes else Process(imports)
    return _processes[plan]


def end(plan: str) -> None:
    if process := _processes.pop(plan, None):
        process.end()


def end_finished() -> None:
    """Each may hold a model. A plan's file goes when its tasks are done."""
    for place, plan in enumerate(reversed(list(_processes))):
        if place >= KEPT or not os.path.lexists(plan):
            end(plan)


def serve(descriptor: int, imports: list[str]) -> None:
    from multiprocessing.connection import Connection

    os.set_inheritable(descriptor, False)
    link, pid = Connection(descriptor), os.getpid()
    initializer, given, _ = _callee.load_call("runyard._serve")
    if initializer:
        initializer(*given)
    for name in imports:
        with contextlib.suppress(Exception):  # The step that needs it reports that.
            importlib.import_module(name)
    while True:
        try:
            variables, function, arguments = link.recv()
        except EOFError:
            return
        os.environ.update(variables)
        answer: tuple[Any, Any]
        try:
            answer = function(*arguments), None
        except BaseException as error:
            answer = None, _callee.pack_exception(error)
        if os.getpid() != pid:  # The function has forked, and its child has returned too.
            os._exit(0)
        link.send(answer)
