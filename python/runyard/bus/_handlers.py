"""The thread on which a worker's handlers take turns."""

from __future__ import annotations

import os
import sys
import threading

from .._errors import Error
from ._payloads import decode

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Callable, Mapping
    from typing import Any, NoReturn

    from ._connection import Connection
    from ._socket import Frame

# How long `stop` waits for a handler that is running.
GRACE = 5.0


class Handlers:
    def __init__(
        self, connection: Connection, senders: Mapping[int, object], off: Callable[[str], None]
    ) -> None:
        """`off` ends the subscription to a topic whose last handler has gone."""
        self._connection, self._senders, self._off = connection, senders, off
        # By the subscription's number: its topic, and each handler with `once` and `with_sender`.
        self.topics: dict[int, tuple[str, list[tuple[Callable[..., object], bool, bool]]]] = {}
        self.on_error: Callable[[Exception], object] = fail_worker
        self._thread: threading.Thread | None = None
        self._is_closing = False

    def enqueue(self, call: Callable[[Any], object], argument: object) -> None:
        """Has the thread make a call, after the messages that have arrived."""
        self._connection.handled.append((0, 0, 0, (call, argument)))
        self._connection.wake()

    def start(self) -> None:
        if self._thread is None:
            self._thread = threading.Thread(target=self._serve, name="runyard-bus", daemon=True)
            self._thread.start()
            self._connection.handler_thread = self._thread.ident

    def stop(self) -> None:
        with self._connection.lock:
            self._is_closing = True
            self._connection.wake()
        if self._thread is not None and self._thread is not threading.current_thread():
            self._thread.join(GRACE)

    def mark(self) -> Callable[[], object]:
        """Returns what tells whether the messages that have arrived by now have been handled."""
        reached: list[None] = []
        self.enqueue(self._announce, reached)
        return reached.__len__

    def _announce(self, reached: list[None]) -> None:
        with self._connection.lock:
            reached.append(None)
            self._connection.wake()

    def _serve(self) -> None:
        connection, queue = self._connection, self._connection.handled
        try:
            while not self._is_closing:
                if queue:
                    self._handle(queue.popleft())
                    continue
                with connection.lock:
                    connection.wait(lambda: queue or self._is_closing)
        except BaseException as error:
            if not (self._is_closing and isinstance(error, Error)):
                fail_worker(error)

    def _handle(self, frame: Frame) -> None:
        number, sender, form, body = frame
        if not number:
            call, argument = body
            return self._guard(call, argument)
        self._connection.consume(frame)
        topic, entries = self.topics.get(number, ("", []))
        if not entries:
            return None
        try:
            payload = decode(form, body)
        except Exception as error:
            self.on_error(error)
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
            with self._connection.lock:
                if entries:
                    self._connection.fetch(topic, number)
                elif number in self.topics:
                    self._off(topic)
        return None

    def _guard(self, handler: Callable[..., object], *arguments: object) -> None:
        try:
            handler(*arguments)
        except Exception as error:
            # One that outlasts `close` finds the bus closed, which is no fault of its own.
            if not (self._is_closing and isinstance(error, Error)):
                self.on_error(error)


def fail_worker(error: BaseException) -> NoReturn:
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
