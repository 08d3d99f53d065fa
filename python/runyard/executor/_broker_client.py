"""One Executor's run: it sends calls, and a thread of its own settles their futures."""

from __future__ import annotations

import contextlib
import itertools
import queue
import struct
import threading
import weakref
from collections import defaultdict, deque
from collections.abc import Iterable
from typing import Any

from .._errors import BadInput, Error
from ..client import _call
from . import _broker as wire
from ._broker import Broker, Message
from ._future import ON_A_NODE, BrokenExecutor, Future, Key
from ._values import Values
from ._worker import INITIALIZER_FAILED

# The spec, and how many inputs and bytes of the name follow. The arguments come last.
CALL = struct.Struct("<IIB")
BAD_INPUT = 2
SHUT_DOWN = "cannot schedule new futures after shutdown"


class BrokerClient:
    def __init__(self, broker: Broker, values: Values) -> None:
        self.broker, self.values, self.slots = broker, values, 0
        self.keys = itertools.count()
        self._pending: dict[int, Future[Any]] = {}
        self._on_nodes: weakref.WeakSet[Future[Any]] = weakref.WeakSet()
        self._endings: deque[Message] = deque()
        # Who waits for an answer, by the kind of their question and its key.
        self._askers: dict[tuple[int, int], list[queue.SimpleQueue[Message]]] = defaultdict(list)
        self._lock = threading.Lock()
        self._is_closing = False
        self._broken: str | None = None
        self._idle = threading.Event()
        self._reader = threading.Thread(target=self._settle, name="runyard-executor", daemon=True)
        self._closer = threading.Thread(target=self._close, name="runyard-shutdown", daemon=True)
        self.run_id, self._status = "", 0
        try:
            while not self.run_id and not self._broken:
                self._read()
            if not self.run_id:
                raise (BadInput if self._status == BAD_INPUT else Error)(self._broken)
        except BaseException:
            broker.hang_up()
            broker.wait()
            raise
        values.ask = self.ask
        self._reader.start()

    def submit(
        self, name: bytes, spec: int, inputs: list[Key | Future[Any]], data: bytes
    ) -> Future[Any]:
        keys = struct.pack(f"<{len(inputs)}I", *[held._key for held in inputs])
        body = CALL.pack(spec, len(inputs), len(name)) + keys + name + data
        with self._lock:
            self.check_open()
            key = next(self.keys)
            future = self._pending[key] = Future(self, key)
        self.broker.send(wire.CALL, key, body)
        return future

    def check_open(self) -> None:
        if self._broken:
            raise BrokenExecutor(self._broken)
        if self._is_closing:
            raise RuntimeError(SHUT_DOWN)

    def cancel(self, futures: Iterable[Future[Any]]) -> None:
        # The last first, so that none starts in the place of one before it.
        chosen = sorted(futures, key=lambda future: -future._key)
        asked = [(future, self._send_request(wire.CANCEL, future._key)) for future in chosen]
        for future, answers in asked:
            if self._wait_for(answers)[0] == wire.CANCELLED:
                future._set_cancelled()

    def ask(self, kind: int, key: int, body: bytes = b"") -> Message:
        answer = self._wait_for(self._send_request(kind, key, body))
        if answer[0] == wire.BROKEN:
            raise BrokenExecutor(self._broken)
        return answer

    def _send_request(self, kind: int, key: int, body: bytes = b"") -> queue.SimpleQueue[Message]:
        answers: queue.SimpleQueue[Message] = queue.SimpleQueue()
        with self._lock:
            if self._broken:
                answers.put((wire.BROKEN, 0, b""))
            self._askers[kind, key].append(answers)
        self.broker.send(kind, key, body)
        return answers

    def _wait_for(self, answers: queue.SimpleQueue[Message]) -> Message:
        # A future's callback runs on the thread that reads.
        while threading.current_thread() is self._reader and answers.empty():
            self._read()
        return answers.get()

    def _read(self) -> None:
        """Answers questions, and queues the ends of calls. It runs none of the user's code."""
        for message in self.broker.receive():
            kind, key, body = message
            if kind <= wire.CANCELLED:
                self._endings.append(message)
                if self._askers:
                    self._answer((wire.CANCEL, key), message)
            elif kind >= wire.FETCHED:
                self._answer((wire.FETCH, key), (kind - wire.FETCHED, key, body))
            elif kind in (wire.UNCANCELLED, wire.SPEC_READ):
                self._answer((wire.CANCEL if kind == wire.UNCANCELLED else wire.SPEC, key), message)
            elif kind == wire.SLOTS:
                self.slots = key
            elif kind == wire.STARTED:
                self.run_id = body.decode()
            else:
                self._status = key
                self._break(body.decode(errors="replace"))

    def _break(self, why: str) -> None:
        with self._lock:
            self._broken = self._broken or why
        for question in list(self._askers):
            self._answer(question, (wire.BROKEN, 0, b""))

    def _answer(self, question: tuple[int, int], message: Message) -> None:
        with self._lock:
            askers = self._askers.pop(question, ())
        for answers in askers:
            answers.put(message)

    def _settle(self) -> None:
        while not self._broken:
            self._read()
            while self._endings:
                self._end(*self._endings.popleft())
            self.broker.flush_releases()
            if self._is_closing and not self._pending:
                self._idle.set()
        while self._pending:
            self._pending.popitem()[1].set_exception(BrokenExecutor(self._broken))
        self._idle.set()
        self.broker.hang_up()
        self.broker.wait()

    def _end(self, kind: int, key: int, body: bytes) -> None:
        future = self._pending[key]
        if kind == wire.SMALL:
            try:
                value = _call.loads(body)
            except Exception as error:
                future.set_exception(error)
            else:
                future.set_result(value)
        elif kind == wire.LARGE:
            self._on_nodes.add(future)
            future.set_result(ON_A_NODE)
        elif kind == wire.CANCELLED:
            future._set_cancelled()
            future.set_running_or_notify_cancel()
        else:
            future.set_exception(self._failure(kind, body))
        del self._pending[key]

    def _failure(self, kind: int, body: bytes) -> BaseException:
        """A failed initializer breaks the Executor, as it does the standard ones."""
        error = self.values.failure(kind, body)
        said = body.partition(b"\0")[0].decode(errors="replace")
        if not said.partition(": ")[2].startswith(INITIALIZER_FAILED):
            return error
        self._break(said)
        broken = BrokenExecutor(said)
        broken.__cause__ = error
        return broken

    def shutdown(self, *, wait: bool, cancel_futures: bool = False) -> None:
        with self._lock:
            was_closing, self._is_closing = self._is_closing, True
        if cancel_futures:
            self.cancel(list(self._pending.values()))
        if not was_closing:
            self._closer.start()
        if wait and threading.current_thread() is not self._reader:
            self._reader.join()

    def _close(self) -> None:
        if self._pending:
            self._idle.wait()
        # Their result() must still work once the nodes have gone.
        for future in list(self._on_nodes):
            if future._value is ON_A_NODE:
                with contextlib.suppress(Exception):
                    self.values.fetch(future._key)
        self.broker.send(wire.FINISH, 0)

    def finish_at_exit(self) -> None:
        """Waits for the calls, as the standard executors do. No thread can be started by now."""
        with self._lock:
            was_closing, self._is_closing = self._is_closing, True
        if not was_closing:
            self._on_nodes.clear()
            if self._pending:
                self._idle.wait()
            self.broker.send(wire.FINISH, 0)
        self._reader.join()

    def abort(self) -> None:
        self.broker.hang_up()
        self._reader.join()

    def has_ended(self) -> bool:
        return not self._reader.is_alive()
