"""Large values on their way between the caller and the broker, as files in a private folder."""

from __future__ import annotations

import os
import pickle
import shutil
import tempfile
import weakref
from collections.abc import Callable
from pathlib import Path
from typing import Any

from .._errors import TaskFailed
from ..client import _call
from . import _broker as wire


class Values:
    ask: Callable[[int, int], wire.Message]

    def __init__(self) -> None:
        self.folder = Path(tempfile.mkdtemp(prefix="runyard-executor-"))
        weakref.finalize(self, _remove, self.folder, os.getpid())
        # What came of each fetch that has not been loaded.
        self._fetched: dict[int, wire.Message] = {}

    def outgoing(self, key: int) -> str:
        return str(self.folder / str(key))

    def fetch(self, key: int) -> wire.Message:
        if key not in self._fetched:
            self._fetched[key] = self.ask(wire.FETCH, key)
        return self._fetched[key]

    def load(self, key: int) -> Any:
        kind, _, body = self.fetch(key)
        if kind == wire.SMALL:  # It was made again, and came out smaller.
            return _call.loads(body)
        if kind != wire.LARGE:
            raise self.failure(kind, body)
        # The broker removes the file when the future is dropped.
        with (self.folder / f"{key}.value").open("rb") as file:
            return _call.Unpickler(file).load()

    @staticmethod
    def failure(kind: int, body: bytes) -> BaseException:
        """The line says where it happened, and what."""
        line, _, packed = body.partition(b"\0")
        said = line.decode(errors="replace")
        if kind != wire.RAISED:
            return TaskFailed(said)
        traceback, pickled = pickle.loads(packed)
        return _call.unpack_exception(traceback, pickled, said.split(": ")[0], TaskFailed(said))


def _remove(folder: Path, owner: int) -> None:
    if os.getpid() == owner:
        shutil.rmtree(folder, ignore_errors=True)
