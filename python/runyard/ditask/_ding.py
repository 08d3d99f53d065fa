"""Puts the bus under DI-engine's `Parallel`, as one of its message queues."""

from __future__ import annotations

import contextlib
import importlib.machinery
import sys
import threading

from .. import bus
from ..bus._handlers import fail_worker

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Callable, Iterator, Sequence
    from types import ModuleType
    from typing import Any

QUEUE_NAME = "runyard"
DEFAULT_INTERVAL = 1


def on_import(activate: Callable[[], object]) -> None:
    """Calls it now or, for a program that imports DI-engine inside `main`, then."""
    if "ding" in sys.modules:
        activate()
        return

    class Loader(importlib.machinery.SourceFileLoader):
        def exec_module(self, module: ModuleType) -> None:
            super().exec_module(module)
            activate()

    class Finder:
        def find_spec(
            self, name: str, path: Sequence[str] | None, target: ModuleType | None = None
        ) -> importlib.machinery.ModuleSpec | None:
            if name != "ding":
                return None
            others = (finder for finder in sys.meta_path if finder is not self)
            spec = next(filter(None, (finder.find_spec(name, path) for finder in others)), None)
            if (
                spec
                and spec.origin
                and isinstance(spec.loader, importlib.machinery.SourceFileLoader)
            ):
                spec.loader = Loader(name, spec.origin)
            return spec

    sys.meta_path.insert(0, Finder())


@contextlib.contextmanager
def router(node: dict[str, Any], local_id: int) -> Iterator[None]:
    """Makes `Parallel` active, as its own runner would have."""
    import logging

    from ding.framework import Parallel
    from ding.utils import MQ_REGISTRY

    MQ_REGISTRY.register(QUEUE_NAME)(Queue)
    logging.getLogger().setLevel(logging.INFO)
    worker = node["workers"][local_id]
    with Parallel() as parallel:
        parallel.is_active = True
        parallel._run(
            node_id=worker["id"],
            local_id=local_id,
            n_parallel_workers=len(node["workers"]),
            labels=set(node["labels"]),
            mq_type=QUEUE_NAME,
            # One that was given has been waited already.
            startup_interval=DEFAULT_INTERVAL if node["startup_interval"] is None else 0,
            deliver=parallel._handle_message,
            dials=worker["dials"],
        )
        yield


class Queue:
    """It delivers messages itself, since an exception would end DI-engine's listener alone."""

    def __init__(self, deliver: Callable[[str, bytes], None], dials: int) -> None:
        self._bus, self._deliver = bus.connect(), deliver
        self._topics: set[str] = set()
        self._lock = threading.Lock()
        # DI-engine reads only its length.
        self.attach_to = range(dials)
        self._nng: Any = None
        if self._bus._nng_addresses:
            import pynng

            self._nng = pynng.Bus0()
            for address in self._bus._nng_addresses:
                self._nng.dial(address)
            threading.Thread(target=self._read_nng, args=[self._nng], daemon=True).start()

    def _read_nng(self, socket: Any) -> None:
        import pynng

        try:
            while True:
                topic, _, data = socket.recv().partition(b"::")
                self._deliver(topic.decode(), data)
        except pynng.Closed:
            pass
        except Exception as error:
            fail_worker(error)

    def listen(self) -> None:
        pass

    def recv(self) -> None:
        """Ends the listener."""

    def publish(self, topic: str, data: bytes) -> None:
        self._bus.emit(topic, data)
        if self._nng is not None:
            self._nng.send(f"{topic}::".encode() + data)

    def subscribe(self, topic: str) -> None:
        with self._lock:
            if topic not in self._topics:
                self._topics.add(topic)
                self._bus.on(topic, lambda data: self._deliver(topic, data))
                # nng sends all to everyone, so programs expect a subscription to hold at once.
                with self._bus._connection.lock:
                    self._bus._connection.ask("flush")

    def unsubscribe(self, topic: str) -> None:
        from fnmatch import fnmatch

        with self._lock:
            for name in [name for name in self._topics if fnmatch(name, topic)]:
                self._topics.remove(name)
                self._bus.off(name)

    def stop(self) -> None:
        self.unsubscribe("*")
        if self._nng is not None:
            self._nng.close()
