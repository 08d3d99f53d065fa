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
import sys
import threading
from time import monotonic

from ._bus_line import NEVER, OVERHEAD_BYTES, Line, Subscription
from ._bus_payloads import BYTES, decode, encode
from ._errors import BadInput, Error

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Callable, Iterable
    from typing import Any, NoReturn

    from ._bus_payloads import Part
    from ._bus_socket import Frame

__all__ = ["MAX_MESSAGE_BYTES", "Bus", "Peer", "connect"]

MAX_MESSAGE_BYTES = 2 << 30
_NAME_BYTES = 1024
_REMEMBERED_HEADS = 1024
# How long `close` waits for a handler that is running.
_HANDLER_GRACE = 5.0

_connecting = threading.RLock()
_current: Bus | None = None


class Peer:
    """One attempt of another worker."""

    def __init__(self, node_id: int, role: str, labels: Iterable[str], attempt: int) -> None:
        self.node_id, self.role, self.labels, self.attempt = (
            node_id,
            role,
            frozenset(labels),
            attempt,
        )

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
        "labels": None if labels is None else [_name("label", it) for it in _many(labels)],
        "node_id": None if node_id is None else _node(node_id),
        "topology": topology,
        "attach_to": None if attach_to is None else [_attachment(it) for it in _many(attach_to)],
        "roles": None if roles is None else [_name("role", it) for it in _many(roles)],
        "listen": None if listen is None else _name("address", listen),
        "redis": None if redis is None else _name("URL", redis),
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
        # By the subscription's number: its topic, and each handler with `once` and `with_sender`.
        self._handlers: dict[int, tuple[str, list[tuple[Callable[..., object], bool, bool]]]] = {}
        self._watchers: dict[str, list[Callable[[Peer], object]]] = {"joined": [], "left": []}
        self._on_error: Callable[[Exception], object] = _fail_worker
        self._present: dict[int, Peer] = {}
        self._senders: dict[int, Peer] = {}
        self._nng_addresses: list[str] = []
        self._roles: list[str] | None = None
        self._thread: threading.Thread | None = None
        self._is_closing = False
        self._line = Line(path, self._on_notice)
        own = {
            "rank": int(os.environ["RUNYARD_RANK"]),
            "attempt": int(os.environ["RUNYARD_ATTEMPT"]),
            "redis": os.environ.get("RUNYARD_BUS_REDIS") or None,
            "secret": os.environ.get("RUNYARD_BUS_SECRET") or None,
        }
        try:
            self._line.socket.request({**own, **hello})
            with self._line.lock:
                self._line.wait(lambda: hasattr(self, "node_id"))
        except BaseException:
            self._line.socket.close()
            raise

    @property
    def peers(self) -> list[Peer]:
        """Those that this worker can emit to now, by node id."""
        with self._line.lock:
            self._line.catch_up()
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
        line = self._line
        if line.credit <= 0:
            line.wait_for_credit(size + OVERHEAD_BYTES)
        line.credit -= size + OVERHEAD_BYTES
        line.socket.send(form, head, parts, size)

    def _head(
        self, key: object, topic: str, role: str | None, label: str | None, node: int | None
    ) -> bytes:
        destination: dict[str, object] = {"topic": _name("topic", topic)}
        if role is not None:
            destination["role"] = _name("role", role)
            if self._roles is not None and role not in self._roles:
                raise BadInput(f"this run has no role `{role}`; it has {', '.join(self._roles)}")
        if label is not None:
            destination["label"] = _name("label", label)
        if node is not None:
            destination["node"] = _node(node)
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
        _ensure_callable(entry[0])
        with self._line.lock:
            number = self._subscribe(topic, latest, True).number
            self._handlers[number][1].append(entry)
            self._start_thread()

    def subscribe(self, topic: str, *, latest: bool = False) -> None:
        """Keeps the topic's messages for `receive`, or only the latest."""
        with self._line.lock:
            self._subscribe(topic, latest, False)

    def _subscribe(self, topic: str, latest: bool, has_handlers: bool) -> Subscription:
        subscription = self._subscriptions.get(_name("topic", topic))
        if subscription is None:
            subscription = self._line.subscribe(topic, bool(latest), has_handlers)
            self._subscriptions[topic] = subscription
            if has_handlers:
                self._handlers[subscription.number] = (topic, [])
                self._fetch(topic, subscription.number)
        elif (subscription.number in self._handlers) != has_handlers:
            raise BadInput(f"topic {topic!r} can have handlers or be received, but not both")
        elif subscription.latest != bool(latest):
            raise BadInput(f"topic {topic!r} is subscribed to with latest={subscription.latest}")
        return subscription

    def _fetch(self, topic: str, number: int) -> None:
        if number & 1:
            self._line.socket.request({"fetch": {"topic": topic}})

    def off(self, topic: str, handler: Callable[..., object] | None = None) -> None:
        """Removes a handler. Without one, or after the last, it ends the subscription."""
        with self._line.lock:
            subscription = self._subscriptions.get(topic)
            if subscription is None:
                return
            _, entries = self._handlers.get(subscription.number, (topic, []))
            entries[:] = [entry for entry in entries if handler is not None and entry[0] != handler]
            if not entries:
                del self._subscriptions[topic]
                self._handlers.pop(subscription.number, None)
                self._line.unsubscribe(topic, subscription)

    def receive(
        self, topic: str, timeout: float | None = None, *, with_sender: bool = False
    ) -> Any:
        """Returns the topic's next payload, or `(payload, peer)`. It subscribes if need be.

        Raises TimeoutError after `timeout` seconds, which may be 0.
        """
        line, subscription = self._line, self._subscriptions.get(topic)
        with line.lock:
            if subscription is None or subscription.queue is line.handled:
                subscription = self._subscribe(topic, False, False)
            queue, subscription.consumer = subscription.queue, threading.get_ident()
            if subscription.latest:
                self._fetch(topic, subscription.number)
                line.catch_up()
            if not queue and not line.wait(queue.__len__, _deadline(timeout)):
                raise TimeoutError(f"no message on topic {topic!r} within {timeout} s")
            frame = queue.popleft()
        line.consume(frame)
        payload = decode(frame[2], frame[3])
        return (payload, self._senders[frame[1]]) if with_sender else payload

    def barrier(self, timeout: float | None = None) -> None:
        """Waits until every worker has called it as often as this one, or has succeeded.

        Then all subscriptions made before it are in force, and this worker's handlers have had
        the messages emitted before it. After a TimeoutError, the next call waits on for the same.
        """
        line, deadline = self._line, _deadline(timeout)
        with line.lock:
            count = line.passed + 1
            line.socket.request({"barrier": {"count": count}})
            if not line.stall("barrier()", lambda: line.passed >= count, deadline):
                awaited = line.ask("explain")
                if line.passed < count:
                    line.socket.request("withdraw")
                    line.catch_up()
                if line.passed < count:
                    raise TimeoutError(f"barrier() has waited {timeout} s for {awaited}")
            if line.handler_thread not in (None, threading.get_ident()):
                reached: list[None] = []
                self._enqueue(self._announce, reached)
                line.stall("barrier()", lambda: reached)

    def _announce(self, reached: list[None]) -> None:
        with self._line.lock:
            reached.append(None)
            self._line.wake()

    def on_join(self, handler: Callable[[Peer], object]) -> None:
        """Calls `handler(peer)` for each peer that is there, and for each that joins."""
        with self._line.lock:
            self._watch("joined", handler)
            for peer in self._present.values():
                self._enqueue(handler, peer)

    def on_leave(self, handler: Callable[[Peer], object]) -> None:
        """Calls `handler(peer)` for each peer that exits or dies, after its last message."""
        with self._line.lock:
            self._watch("left", handler)

    def on_error(self, handler: Callable[[Exception], object]) -> None:
        """Gives it what any handler raises, which would otherwise fail this worker."""
        self._on_error = _ensure_callable(handler)

    def _watch(self, kind: str, handler: Callable[[Peer], object]) -> None:
        self._watchers[kind].append(_ensure_callable(handler))
        self._start_thread()

    def close(self) -> None:
        """Leaves the bus, once all that was emitted has arrived. Python's exit does this."""
        global _current
        with _connecting:
            if self is not _current:
                return
            _current = None
            with self._line.lock:
                self._is_closing = True
                self._line.wake()
            if self._thread is not None and self._thread is not threading.current_thread():
                self._thread.join(_HANDLER_GRACE)
            self._line.close()

    def __enter__(self) -> Bus:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def _on_notice(self, kind: str, notice: dict[str, Any]) -> None:
        if kind == "welcome":
            self.role, self.address, self._line.passed = (
                notice["role"],
                notice["address"],
                notice["passed"],
            )
            self._roles, self.node_id = notice["roles"], notice["node_id"]
        elif kind == "di-engine":
            self._nng_addresses.append(notice["address"])
            if not self._hello.get("gathers"):
                self._line.failure = f"{notice['address']} is DI-engine's own, and proves no secret"
        else:
            member = notice.pop("member")
            if kind == "joined":
                self._present[member] = self._senders[member] = Peer(**notice)
            else:
                del self._present[member]
            for handler in self._watchers[kind]:
                self._enqueue(handler, self._senders[member])

    def _enqueue(self, call: Callable[[Any], object], argument: object) -> None:
        """Has the handlers' thread make a call, after the messages that have arrived."""
        self._line.handled.append((0, 0, 0, (call, argument)))
        self._line.wake()

    def _start_thread(self) -> None:
        if self._thread is None:
            self._thread = threading.Thread(target=self._serve, name="runyard-bus", daemon=True)
            self._thread.start()
            self._line.handler_thread = self._thread.ident

    def _serve(self) -> None:
        line, queue = self._line, self._line.handled
        try:
            while not self._is_closing:
                if queue:
                    self._handle(queue.popleft())
                    continue
                with line.lock:
                    line.wait(lambda: queue or self._is_closing)
        except BaseException as error:
            if not (self._is_closing and isinstance(error, Error)):
                _fail_worker(error)

    def _handle(self, frame: Frame) -> None:
        number, sender, form, body = frame
        if not number:
            call, argument = body
            return self._guard(call, argument)
        self._line.consume(frame)
        topic, entries = self._handlers.get(number, ("", []))
        if not entries:
            return None
        try:
            payload = decode(form, body)
        except Exception as error:
            self._on_error(error)
        else:
            for entry in entries[:]:
                handler, once, with_sender = entry
                if once and entry in entries:
                    entries.remove(entry)
                if with_sender:
                    self._guard(handler, payload, self._senders[sender])
                else:
                    self._guard(handler, payload)
        if number & 1 or not entries:
            # Only now, since a handler of `once` may have registered the next.
            with self._line.lock:
                if entries:
                    self._fetch(topic, number)
                elif number in self._handlers:
                    self.off(topic)
        return None

    def _guard(self, handler: Callable[..., object], *arguments: object) -> None:
        try:
            handler(*arguments)
        except Exception as error:
            # One that outlasts `close` finds the bus closed, which is no fault of its own.
            if not (self._is_closing and isinstance(error, Error)):
                self._on_error(error)


def _fail_worker(error: BaseException) -> NoReturn:
    """The main thread may be waiting for what the handler was to do, and would wait for ever."""
    status = 1
    try:
        if isinstance(error, SystemExit) and not isinstance(error.code, str):
            status = error.code or 0
        else:
            sys.excepthook(type(error), error, error.__traceback__)
        sys.stdout.flush()
        sys.stderr.flush()
    finally:
        os._exit(status)


def _deadline(timeout: float | None) -> float:
    return NEVER if timeout is None else monotonic() + timeout


def _many(given: Any) -> list[Any]:
    return [given] if isinstance(given, str) or not hasattr(given, "__iter__") else list(given)


def _name(what: str, name: object) -> str:
    if not isinstance(name, str) or not 0 < len(name.encode()) <= _NAME_BYTES:
        raise BadInput(f"a {what} is text of 1 to {_NAME_BYTES} bytes, not {name!r:.80}")
    return name


def _node(node: Any) -> int:
    if not hasattr(node, "__index__") or abs(int(node)) >= 1 << 63:
        raise BadInput(f"a node id is an integer of 64 bits, not {node!r:.80}")
    return int(node)


def _attachment(target: object) -> dict[str, object]:
    if not isinstance(target, str):
        return {"node": _node(target)}
    return {"address" if ":" in target else "role": _name("role or address", target)}


def _ensure_callable(handler: Callable[..., object]) -> Callable[..., object]:
    if not callable(handler):
        raise BadInput(f"a handler is a function, not {handler!r:.80}")
    return handler


@atexit.register
def _leave() -> None:
    if _current is not None:
        _current.close()


def _disown() -> None:
    """A forked child, such as a data loader, must neither use nor hold open its parent's socket."""
    global _connecting, _current
    if _current is not None:
        _current._line.disown()
    _connecting, _current = threading.RLock(), None


os.register_at_fork(after_in_child=_disown)
