"""A user's function or class, on its way to the workers."""

from __future__ import annotations

import copy
import functools
import io
import pickle
from typing import Any

# So many stay loaded in a worker, each with its model.
KEPT = 8


class Function:
    """It travels with the variables that it uses, as they are when a frame is computed."""

    _pickled = b""

    def __init__(self, target: Any, arguments: Any = None) -> None:
        """With `arguments`, the target is a class, and each worker makes one instance of it."""
        self._parts = target, arguments
        self.name = getattr(getattr(target, "func", target), "__name__", type(target).__name__)
        # The files and folders that it names, as `fingerprint` has found them.
        self.paths: set[str] = set()

    def fingerprint(self) -> str:
        from ._fingerprint import fingerprint

        return fingerprint(self._parts, self.paths)

    def frozen(self) -> Function:
        return copy.copy(self)  # By way of `__getstate__`.

    def __getstate__(self) -> dict[str, Any]:
        if self._pickled:
            return vars(self)
        from .._pickling import UNPICKLABLE, Pickler, unsendable

        file = io.BytesIO()
        try:
            Pickler(file).dump(self._parts)
        except UNPICKLABLE as error:
            raise unsendable(self.name, error) from error
        return {"name": self.name, "paths": self.paths, "_pickled": file.getvalue()}

    def load(self) -> Any:
        return _load(self._pickled)


@functools.lru_cache(maxsize=KEPT)
def _load(pickled: bytes) -> Any:
    target, arguments = pickle.loads(pickled)
    return target if arguments is None else target(*arguments[0], **arguments[1])
