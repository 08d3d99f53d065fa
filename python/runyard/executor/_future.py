"""The futures of an Executor, and what becomes of one that is an argument."""

from __future__ import annotations

import concurrent.futures
import threading
from collections.abc import Callable
from typing import TYPE_CHECKING, Any, TypeVar

from .._errors import BadInput, Error

if TYPE_CHECKING:
    from ._broker_client import BrokerClient

T = TypeVar("T")
# Stands for a large value that is still on its node.
ON_A_NODE: Any = object()
# While a call's arguments are pickled, `inputs` has the places of the futures among them.
pickling = threading.local()


class BrokenExecutor(Error, concurrent.futures.BrokenExecutor):
    """An Executor's run has ended before its calls have."""


class Key:
    """Keeps something that the broker knows by a number."""

    def __init__(self, client: BrokerClient, key: int) -> None:
        self._client, self._key = client, key

    def __del__(self) -> None:
        self._client.broker.release(self._key, now=False)


class Future(concurrent.futures.Future[T]):
    """Its large value stays on a node until `result()` asks for it, or the future is dropped."""

    _value: Any = ON_A_NODE

    def __init__(self, client: BrokerClient, key: int) -> None:
        self._client, self._key = client, key
        super().__init__()

    def __del__(self) -> None:
        self._client.broker.release(self._key, now=self._result is ON_A_NODE)

    def result(self, timeout: float | None = None) -> T:
        value = super().result(timeout)
        if value is not ON_A_NODE:
            return value
        if self._value is ON_A_NODE:
            self._value = self._client.values.load(self._key)
        return self._value  # type: ignore[no-any-return]

    def cancel(self) -> bool:
        """Asks the node, so it is True only if the call will never start."""
        if not self.done():
            self._client.cancel([self])
        return self.cancelled()

    def _set_cancelled(self) -> None:
        super().cancel()

    def __reduce__(self) -> tuple[Callable[[int], Any], tuple[int]]:
        from ._worker import input_value

        if getattr(pickling, "client", None) is not self._client:
            advice = "pass it as an argument to the Executor that made it, or pass its result()"
            raise BadInput(f"this future cannot be sent\n  help: {advice}")
        # The function is input 0.
        return input_value, (pickling.inputs.setdefault(self, len(pickling.inputs) + 1),)
