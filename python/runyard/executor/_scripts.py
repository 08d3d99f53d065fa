"""In a worker, each function has a `__main__` of its own, as the script was when it was sent."""

from __future__ import annotations

import contextlib
import io
import operator
import os
import pickle
import sys
import weakref

from .._callee import FUNCTION_VARIABLE
from .._namespace import Script, current

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Callable
    from typing import Any


class WithScript:
    """A function's pickle, and the rest of its script unless that is as the Executor found it."""

    def __init__(self, function: bytes, rest: bytes | None) -> None:
        self.function, self.rest = function, rest

    def __reduce__(self) -> Any:
        return WithScript, (self.function, self.rest)


class Function:
    def __init__(self, call: Any, script: Script, file: str | None = None) -> None:
        self.call, self.script, self.file = call, script, file


class Scripts:
    def __init__(self) -> None:
        first = current()
        assert first
        self.first = self.active = first
        # What the initializer has set, which every function finds.
        self.initialized: dict[str, object] = {}
        # For children. A fork server keeps its first variables, so this name never changes.
        self.link = f"{os.environ['RUNYARD_HEARTBEAT']}.function.{os.getpid()}"
        os.environ[FUNCTION_VARIABLE] = self.link

    def initialize(self, initializer: Callable[[], object]) -> None:
        variables = self.first.variables
        before = {name: _contents(value) for name, value in variables.items()}
        initializer()
        for name, value in variables.items():
            old, new = before.get(name, []), _contents(value)
            is_changed = len(old) != len(new) or any(map(operator.is_not, old, new))
            if is_changed and not self.first.has_loaded(name, value):
                self.initialized[name] = value

    def load(self, key: int, sent: Any) -> Function:
        if type(sent) is not WithScript:
            return Function(sent, self.first)
        script = Script(self.first.rest if sent.rest is None else sent.rest, self.first.own)
        function = Function(None, script, f"{self.link}.{key}")
        assert function.file
        with contextlib.suppress(OSError), open(function.file, "wb") as file:  # noqa: PTH123
            weakref.finalize(function, _remove, function.file, os.getpid())
            pickle.dump((sent.function, sent.rest), file)
        self.activate(function)
        function.call = script.load_function(io.BytesIO(sent.function))
        script.variables.update(self.initialized)
        return function

    def activate(self, function: Function) -> None:
        if function.script is not self.active:
            self.active, sys.modules["__main__"] = function.script, function.script.module
            if function.script is not self.first:
                function.script.assign_in_modules()
            _remove(self.link, os.getpid())
            if function.file:
                with contextlib.suppress(OSError):
                    os.symlink(function.file, self.link)  # noqa: PTH211


def _contents(value: Any) -> list[object]:
    inner = value.values() if isinstance(value, dict) else value if type(value) is list else ()
    return [value, *inner]


def _remove(path: str, owner: int) -> None:
    with contextlib.suppress(OSError):
        if os.getpid() == owner:
            os.remove(path)  # noqa: PTH107
