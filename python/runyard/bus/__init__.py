"""Messages by topic between a run's workers.

bus = runyard.bus.connect()
bus.on("rollout", learn)
bus.barrier()
bus.emit("weights", model.state_dict(), role="actor")
"""

from __future__ import annotations

import atexit
import json
import os
import threading
from time import monotonic

from .._errors import BadInput, Error
from . import _checks as check
from ._connection import NEVER, OVERHEAD_BYTES, Connection, Subscription
from ._handlers import Handlers
from ._payloads import BYTES, decode, encode

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Callable, Iterable
    from typing import Any

    from ._payloads import Part

__all__ = ["MAX_MESSAGE_BYTES", "Bus", "Peer", "connect"]

MAX_MESSAGE_BYTES = 2 << 30
_REMEMBERED_HEADS = 1024

_connecting = threading.RLock()
_current: Bus | None = None


class Peer:
    """One attempt of another worker."""

    def __init__(self, node_id: int, role: str, labels: Iterable[str], attempt: int) -> None:
        self.node_id, self.role, self.attempt = node_id, role, attempt
        self.labels = frozenset(labels)

    def __repr__(self) -> str:
        return f"Peer({self.node_id}, {self.role!r}, {sorted(self.labels)}, attempt={self.attempt})"


def connect(
    *,
    labels: str | Iterable[str] | None = None,
    node_id: int | None = None,
    topology: str | None = None,
    attach_to: int | str | Iterable[int | str] | None = None,
    roles: str | Iterable[str] | None = None,
    listen: str | None = None,
    redis: str | None = None,
) -> Bus:
    """Joins the run's bus, or returns the connection that this process has.

    labels: for others to address this worker by.
    node_id: in place of its rank.
    topology: `mesh` (the default) attaches it to all, `star` to rank 0, and `alone` to none.
    attach_to: more peers, as node ids, roles, or other runs' addresses such as tcp://HOST:PORT.
    roles: those that `barrier` waits for. Default: all.
    listen: an address at which other runs can attach to it.
    redis: a server's URL, to carry what goes between nodes. Default: RUNYARD_BUS_REDIS.
    """
    if topology not in (None, "mesh", "star", "alone"):
        raise BadInput(f"unknown topology {topology!r}; use mesh, star or alone")
    hello = {
        "labels": None if labels is None else check.names("label", labels),
        "node_id": None if node_id is None else check.node(node_id),
        "topology": topology,
        "attach_to": None if attach_to is None else check.attachments(attach_to),
        "roles": None if roles is None else check.names("role", roles),
        "listen": None if listen is None else check.name("address", listen),
        "redis": None if redis is None else check.name("URL", redis),
    }
    return _connect({key: value for key, value in hello.items() if value is not None})


def _connect(hello: dict[str, Any]) -> Bus:
    global _current
    with _connecting:
        if _current is None:
            _current = Bus(hello)
        elif changed := [key for key in hello if hello[key] != _current._hello.get(key)]:
            raise BadInput(
                f"this worker is connected already, with other {' and '.join(changed)}; "
                "call connect() with no arguments to get that connection"
            )
        return _current


class Bus:
    """A worker's connection, from `connect`. Any thread may use it."""

    node_id: int
    role: str
    labels: frozenset[str]
    # Where other runs can attach to this worker, if it listens.
    address: str | None

    def __init__(self, hello: dict[str, Any]) -> None:
        path = os.environ.get("RUNYARD_BUS")
        if not path:
            raise Error(
                "only a worker has a bus; start this program with `runyard run` or `runyard ditask`"
            )
        self._hello = hello
        self.labels = frozenset(hello.get("labels", ()))
        self._heads: dict[object, bytes] = {}
        self._subscriptions: dict[str, Subscription] = {}
        self._watchers: dict[str, list[Callable[[Peer], object]]] = {"joined": [], "left": []}
        self._present: dict[int, Peer] = {}
        self._senders: dict[int, Peer] = {}
        self._nng_addresses: list[str] = []
        self._roles: list[str] | None = None
        self._connection = Connection(path, self._on_notice)
        self._handlers = Handlers(self._connection, self._senders, self.off)
        own = {
            "rank": int(os.environ["RUNYARD_RANK"]),
            "attempt": int(os.environ["RUNYARD_ATTEMPT"]),
            "redis": os.environ.get("RUNYARD_BUS_REDIS") or None,
            "secret": os.environ.get("RUNYARD_BUS_SECRET") or None,
        }
        try:
            self._connection.socket.request({**own, **hello})
            with self._connection.lock:
                self._connection.wait(lambda: hasattr(self, "node_id"))
        except BaseException:
            self._connection.socket.close()
            raise

    @property
    def peers(self) -> list[Peer]:
        """Those that this worker can emit to now, by node id."""
        with self._connection.lock:
            self._connection.catch_up()
            return sorted(self._present.values(), key=lambda peer: peer.node_id)

    def emit(
        self,
        topic: str,
        payload: object = None,
        *,
        role: str | None = None,
        label: str | None = None,
        node: int | None = None,
    ) -> None:
        """Sends to each peer that subscribes to `topic` and has that role, label and node id.

        It waits while a receiver is far behind. Once it returns, the payload may be changed.
        """
        key = (
            topic if role is None and label is None and node is None else (topic, role, label, node)
        )
        head = self._heads.get(key) or self._head(key, topic, role, label, node)
        parts: list[Part]
        if type(payload) is bytes:
            form, parts, size = BYTES, [payload], len(payload)
        else:
            form, parts = encode(payload)
            size = sum(map(len, parts))
        if size > MAX_MESSAGE_BYTES:
            raise BadInput(
                f"a message of {size:,} bytes passes the limit of 2 GiB; send it in parts"
            )
        connection = self._connection
        if connection.credit <= 0:
            connection.wait_for_credit(size + OVERHEAD_BYTES)
        connection.credit -= size + OVERHEAD_BYTES
        connection.socket.send(form, head, parts, size)

    def _head(
        self, key: object, topic: str, role: str | None, label: str | None, node: int | None
    ) -> bytes:
        destination: dict[str, object] = {"topic": check.name("topic", topic)}
        if role is not None:
            destination["role"] = check.name("role", role)
            if self._roles is not None and role not in self._roles:
                raise BadInput(f"this run has no role `{role}`; it has {', '.join(self._roles)}")
        if label is not None:
            destination["label"] = check.name("label", label)
        if node is not None:
            destination["node"] = check.node(node)
        if len(self._heads) >= _REMEMBERED_HEADS:
            self._heads.clear()
        return self._heads.setdefault(key, json.dumps(destination, separators=(",", ":")).encode())

    def on(
        self,
        topic: str,
        handler: Callable[..., object],
        *,
        latest: bool = False,
        with_sender: bool = False,
    ) -> None:
        """Calls `handler(payload)` for each message. All handlers take turns on one thread.

        latest: skip messages that a newer one has overtaken, and never slow their sender.
        with_sender: call `handler(payload, peer)`.
        """
        self._add_handler(topic, latest, (handler, False, with_sender))

    def once(
        self,
        topic: str,
        handler: Callable[..., object],
        *,
        latest: bool = False,
        with_sender: bool = False,
    ) -> None:
        """Like `on`, for the next message alone."""
        self._add_handler(topic, latest, (handler, True, with_sender))

    def _add_handler(
        self, topic: str, latest: bool, entry: tuple[Callable[..., object], bool, bool]
    ) -> None:
        check.handler(entry[0])
        with self._connection.lock:
            number = self._subscribe(topic, latest, True).number
            self._handlers.topics[number][1].append(entry)
            self._handlers.start()

    def subscribe(self, topic: str, *, latest: bool = False) -> None:
        """Keeps the topic's messages for `receive`, or only the latest."""
        with self._connection.lock:
            self._subscribe(topic, latest, False)

    def _subscribe(self, topic: str, latest: bool, has_handlers: bool) -> Subscription:
        subscription = self._subscriptions.get(check.name("topic", topic))
        if subscription is None:
            subscription = self._connection.subscribe(topic, bool(latest), has_handlers)
            self._subscriptions[topic] = subscription
            if has_handlers:
                self._handlers.topics[subscription.number] = (topic, [])
                self._connection.fetch(topic, subscription.number)
        elif (subscription.number in self._handlers.topics) != has_handlers:
            raise BadInput(f"topic {topic!r} can have handlers or be received, but not both")
        elif subscription.latest != bool(latest):
            raise BadInput(f"topic {topic!r} is subscribed to with latest={subscription.latest}")
        return subscription

    def off(self, topic: str, handler: Callable[..., object] | None = None) -> None:
        """Removes a handler. Without one, or after the last, it ends the subscription."""
        with self._connection.lock:
            subscription = self._subscriptions.get(topic)
            if subscription is None:
                return
            _, entries = self._handlers.topics.get(subscription.number, (topic, []))
            entries[:] = [entry for entry in entries if handler is not None and entry[0] != handler]
            if not entries:
                del self._subscriptions[topic]
                self._handlers.topics.pop(subscription.number, None)
                self._connection.unsubscribe(topic, subscription)

    def receive(
        self, topic: str, timeout: float | None = None, *, with_sender: bool = False
    ) -> Any:
        """Returns the topic's next payload, or `(payload, peer)`. It subscribes if need be.

        Raises TimeoutError after `timeout` seconds, which may be 0.
        """
        connection, subscription = self._connection, self._subscriptions.get(topic)
        with connection.lock:
            if subscription is None or subscription.queue is connection.handled:
                subscription = self._subscribe(topic, False, False)
            queue, subscription.consumer = subscription.queue, threading.get_ident()
            if subscription.latest:
                self._connection.fetch(topic, subscription.number)
                connection.catch_up()
            if not queue and not connection.wait(queue.__len__, _deadline(timeout)):
                raise TimeoutError(f"no message on topic {topic!r} within {timeout} s")
            frame = queue.popleft()
        connection.consume(frame)
        payload = decode(frame[2], frame[3])
        return (payload, self._senders[frame[1]]) if with_sender else payload

    def barrier(self, timeout: float | None = None) -> None:
        """Waits until every worker has called it as often as this one, or has succeeded.

        Then all subscriptions made before it are in force, and this worker's handlers have had
        the messages emitted before it. After a TimeoutError, the next call waits on for the same.
        """
        connection, deadline = self._connection, _deadline(timeout)
        with connection.lock:
            count = connection.passed + 1
            connection.socket.request({"barrier": {"count": count}})
            if not connection.stall("barrier()", lambda: connection.passed >= count, deadline):
                awaited = connection.ask("explain")
                if connection.passed < count:
                    connection.socket.request("withdraw")
                    connection.catch_up()
                if connection.passed < count:
                    raise TimeoutError(f"barrier() has waited {timeout} s for {awaited}")
            if connection.handler_thread not in (None, threading.get_ident()):
                connection.stall("barrier()", self._handlers.mark())

    def on_join(self, handler: Callable[[Peer], object]) -> None:
        """Calls `handler(peer)` for each peer that is there, and for each that joins."""
        with self._connection.lock:
            self._watch("joined", handler)
            for peer in self._present.values():
                self._handlers.enqueue(handler, peer)

    def on_leave(self, handler: Callable[[Peer], object]) -> None:
        """Calls `handler(peer)` for each peer that exits or dies, after its last message."""
        with self._connection.lock:
            self._watch("left", handler)

    def on_error(self, handler: Callable[[Exception], object]) -> None:
        """Gives it what any handler raises, which would otherwise fail this worker."""
        self._handlers.on_error = check.handler(handler)

    def _watch(self, kind: str, handler: Callable[[Peer], object]) -> None:
        self._watchers[kind].append(check.handler(handler))
        self._handlers.start()

    def close(self) -> None:
        """Leaves the bus, once all that was emitted has arrived. Python's exit does this."""
        global _current
        with _connecting:
            if self is not _current:
                return
            _current = None
            self._handlers.stop()
            self._connection.close()

    def __enter__(self) -> Bus:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def _on_notice(self, kind: str, notice: dict[str, Any]) -> None:
        if kind == "welcome":
            self.role, self.address = notice["role"], notice["address"]
            self._connection.passed = notice["passed"]
            self._roles, self.node_id = notice["roles"], notice["node_id"]
        elif kind == "di-engine":
            self._nng_addresses.append(notice["address"])
            if not self._hello.get("gathers"):
                self._connection.failure = (
                    f"{notice['address']} is DI-engine's own, and proves no secret"
                )
        else:
            member = notice.pop("member")
            if kind == "joined":
                self._present[member] = self._senders[member] = Peer(**notice)
            else:
                del self._present[member]
            for handler in self._watchers[kind]:
                self._handlers.enqueue(handler, self._senders[member])


def _deadline(timeout: float | None) -> float:
    return NEVER if timeout is None else monotonic() + timeout


@atexit.register
def _leave() -> None:
    if _current is not None:
        _current.close()


def _disown() -> None:
    """A forked child, such as a data loader, must neither use nor hold open its parent's socket."""
    global _connecting, _current
    if _current is not None:
        _current._connection.disown()
    _connecting, _current = threading.RLock(), None


os.register_at_fork(after_in_child=_disown)
