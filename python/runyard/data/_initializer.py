"""The session's `initializer`, on which any step's rows may depend."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Sequence

from . import _module_variables, _opened
from ._fingerprint import fingerprint
from ._store import Store


class Initializer:
    def __init__(
        self, function: Callable[..., object], given: Sequence[object], store: Store
    ) -> None:
        self._function, self._given = function, tuple(given)
        self._variables = _module_variables.changed((function, self._given), is_initializer=True)
        self._job = (store.folder, store.began) if store.is_named else None
        self._paths: set[str] = set()
        parts = function, self._given, self._variables
        self.fingerprint = fingerprint(parts, self._paths) if store.is_named else ""

    def __call__(self) -> None:
        _module_variables.assign(self._variables)
        with contextlib.ExitStack() as stack:
            if self._job and self._job[0].is_dir():  # Or else `init` refuses the node.
                stack.enter_context(_opened.noted_in(*self._job, self._paths, ()))
            self._function(*self._given)
