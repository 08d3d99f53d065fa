"""A `concurrent.futures.Executor` whose calls are the tasks of one run."""

from __future__ import annotations

import atexit
import concurrent.futures
import copy
import itertools
import os
import weakref
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from functools import partial
from types import TracebackType
from typing import TYPE_CHECKING, Any, TypeVar

from .._errors import BadInput
from ..client import _call
from ..client._job import Job, with_options
from . import _broker as wire
from ._broker_client import BrokerClient
from ._future import Future
from ._outgoing import Outgoing, Sent
from ._values import Values

if TYPE_CHECKING:
    from ..client._run import Run

T = TypeVar("T")
STAGE = {"calls": {"command": ["-m", "runyard._serve"]}}
# Those that may still have calls to finish when Python exits, each with its process's id.
_clients: dict[BrokerClient, int] = {}


class Executor(concurrent.futures.Executor):
    """Takes nodes once, and calls functions in long-lived workers on them.

    `max_workers` caps the calls that run at once on each node. `backend`, `cluster` and `options`
    are `runyard run`'s -b, --cluster and -o. Other keywords are keys of a job file, such as `nodes`
    and `resources`. A future among a call's arguments is a dependency, and becomes its value.
    """

    def __init__(
        self,
        max_workers: int | None = None,
        *,
        initializer: Callable[..., object] | None = None,
        initargs: Sequence[object] = (),
        backend: str | None = None,
        cluster: str | None = None,
        options: Mapping[str, Any] | None = None,
        **keys: Any,
    ) -> None:
        if clash := {"command", "roles", "tasks"}.intersection(keys):
            raise BadInput(f"an Executor runs functions\n  help: leave out {clash.pop()}")
        if stays_in_worker(backend=backend, cluster=cluster, options=options, **keys):
            backend = "local"
        job = Job(**{"name": "executor", "procs": max_workers, "tasks": STAGE, **keys})
        file = with_options(job, options, backend, cluster).to_json()
        values = Values()
        call = values.folder / "call.zip"
        rest = _call.shared_rest(keys, is_whole=False)
        _call.pack(call, initializer, initargs, {}, keys, rest)
        chosen = {"backend": backend, "cluster": cluster, "call": call, "folder": values.folder}
        flags = [f"--{name}={value}" for name, value in chosen.items() if value]
        self._client = BrokerClient(
            wire.Broker(flags, file.encode(errors="surrogateescape")), values
        )
        self._outgoing = Outgoing(self._client, rest)
        self._options: dict[str, Any] = {}
        self._spec = self._outgoing.spec(self._options)
        # Views from `options` share it, so it is dropped with the last of them.
        weakref.finalize(self._outgoing, self._client.shutdown, wait=False).atexit = False
        for ended in [client for client in _clients if client.has_ended()]:
            del _clients[ended]
        _clients[self._client] = os.getpid()

    @property
    def run(self) -> Run:
        """For its status and its logs."""
        from ..client._run import Run

        return Run(self._client.run_id)

    @property
    def _max_workers(self) -> int:
        """Dask keeps so many calls under way. Twice the slots leave no node waiting for it."""
        if not self._client.slots:
            self.submit(int).result()
        return 2 * self._client.slots

    def options(
        self,
        *,
        cpus: float | None = None,
        gpus: float | None = None,
        memory: str | None = None,
        retries: int | None = None,
        timeout: object = None,
        speculate: bool | None = None,
    ) -> Executor:
        """The same Executor, whose calls each get these. `timeout` is seconds, or like "5m"."""
        given = {"cpus": cpus, "gpus": gpus, "memory": memory, "retries": retries}
        if isinstance(timeout, (int, float)):
            timeout = f"{round(timeout * 1000)}ms"
        changes = {**given, "timeout": timeout, "speculate": speculate}.items()
        view = copy.copy(self)
        view._options = {**self._options, **{key: it for key, it in changes if it is not None}}
        view._spec = self._outgoing.spec(view._options)
        return view

    def submit(self, fn: Callable[..., T], /, *args: Any, **kwargs: Any) -> Future[T]:
        return self._outgoing.submit(fn, args, kwargs, self._spec)

    def map(
        self, fn: Callable[..., T], *iterables: Iterable[Any], chunksize: int = 1, **more: Any
    ) -> Iterator[T]:
        """Like the standard one. `chunksize` items make one task."""
        if chunksize < 1:
            raise ValueError("chunksize must be at least 1")
        if chunksize == 1:
            return super().map(Sent(self._outgoing, fn), *iterables, **more)  # type: ignore[arg-type]
        from ._worker import call_each

        items = zip(*iterables)
        chunks = iter(lambda: list(itertools.islice(items, chunksize)), [])
        function = Sent(self._outgoing, partial(call_each, fn), named_after=fn)
        return itertools.chain.from_iterable(super().map(function, chunks, **more))  # type: ignore[arg-type]

    def shutdown(self, wait: bool = True, *, cancel_futures: bool = False) -> None:
        """Frees the nodes once the calls have ended, and their futures' values are fetched."""
        try:
            self._client.shutdown(wait=wait, cancel_futures=cancel_futures)
        except KeyboardInterrupt:
            self._client.abort()
            raise

    def __exit__(
        self,
        kind: type[BaseException] | None,
        error: BaseException | None,
        traceback: TracebackType | None,
    ) -> None:
        if isinstance(error, KeyboardInterrupt):
            self._client.abort()
        else:
            self.shutdown()


def stays_in_worker(**keys: Any) -> bool:
    """A worker already has a node, so it takes others only if it says something about them."""
    asks = (keys.get(name) for name in ("backend", "cluster", "options", "image", "resources"))
    return "RUNYARD_OUTPUT_DIR" in os.environ and not any(asks) and keys.get("nodes") in (None, 1)


@atexit.register
def _finish_all() -> None:
    for client, owner in list(_clients.items()):
        if owner == os.getpid():
            client.finish_at_exit()
