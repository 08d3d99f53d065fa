"""A worker's end of the bus: its queues, its credit, and its waits.

No thread exists just to read. Whichever waits reads the socket for all, so a message wakes the
thread that wants it and no other. `crates/bus/src/requests.rs` describes what is said.
"""

from __future__ import annotations

import json
import sys
import threading
from collections import deque
from time import monotonic

from .._errors import Error
from ._socket import CLOSED, Socket

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Callable
    from typing import Any

    from ._socket import Frame

OVERHEAD_BYTES = 128
REPORT_BYTES = 32 << 10
NEVER = float("inf")
# A wait is first suspected of being a deadlock after this many seconds, and then more seldom.
FIRST_SUSPICION, LONGEST_SLICE = 0.02, 1.0
WARN_AFTER = 60.0
# The handlers' thread is expected back this soon. Taking its place each time would cost every
# message two more wake-ups.
HANDLER_TIME = 0.001
EMIT = "emit()"


class Subscription:
    def __init__(self, number: int, queue: deque[Frame], latest: bool) -> None:
        self.number, self.queue, self.latest = number, queue, latest
        # The thread that takes its messages.
        self.consumer: int | None = threading.get_ident()


class Connection:
    def __init__(self, path: str, on_notice: Callable[[str, dict[str, Any]], None]) -> None:
        self.socket = Socket(path)
        self.lock = threading.RLock()
        self.failure: str | None = None
        self.credit = 0
        self.passed = 0
        # The messages of all topics that have handlers, in order, and the thread that calls those.
        # One of number 0 has a call and its argument for a body.
        self.handled: deque[Frame] = deque()
        self.handler_thread: int | None = None
        self._on_notice = on_notice
        self._subscriptions: dict[int, Subscription] = {}
        self._numbers = 0
        self._frames: list[Frame] = []
        self._reader: int | None = None
        # Threads that wait while another reads: for what, and whether they will look again soon.
        self._sleepers: dict[threading.Condition, tuple[Callable[[], object], bool]] = {}
        self._handlers_busy_until = 0.0
        self._unreported: dict[int, int] = {}
        self._answers: dict[int, str] = {}
        self._wants_credit = False
        self._overdraft: int | None = 0
        # The call that each stalled thread is in, and what the hub has last been told of them.
        self._stalled: dict[int, str] = {}
        self._report: object = None
        self._overdrawers: set[int | None] = set()

    def subscribe(self, topic: str, latest: bool, has_handlers: bool) -> Subscription:
        # An odd number marks a `latest` message, which costs no credit, even after an `off`.
        self._numbers += 2
        queue = self.handled if has_handlers else deque(maxlen=1 if latest else None)
        subscription = Subscription(self._numbers + latest, queue, latest)
        self._subscriptions[subscription.number] = subscription
        request = {"topic": topic, "number": subscription.number, "latest": latest}
        self.socket.request({"subscribe": request})
        return subscription

    def unsubscribe(self, topic: str, subscription: Subscription) -> None:
        del self._subscriptions[subscription.number]
        self.socket.request({"unsubscribe": {"topic": topic}})
        while subscription.queue and subscription.queue is not self.handled:
            self.consume(subscription.queue.popleft())

    def fetch(self, topic: str, number: int) -> None:
        """Asks for the next message, which the hub holds back if only the latest is wanted."""
        if number & 1:
            self.socket.request({"fetch": {"topic": topic}})

    def consume(self, frame: Frame) -> None:
        """Gives its sender the room back."""
        number, sender, _, body = frame
        if number & 1:
            return
        with self.socket.lock:
            size = self._unreported.get(sender, 0) + len(body) + OVERHEAD_BYTES
            self._unreported[sender] = size if size < REPORT_BYTES else 0
            if size >= REPORT_BYTES:
                self.socket.request({"consumed": {"from": sender, "bytes": size}})

    def wait(self, is_over: Callable[[], object], deadline: float = NEVER) -> bool:
        """Call with `lock` held once. What has arrived is read even if the deadline has passed."""
        me = threading.get_ident()
        try:
            while not is_over():
                if self.failure is not None:
                    raise Error(self.failure)
                now = monotonic()
                left = max(0.0, deadline - now) if deadline < now + LONGEST_SLICE else LONGEST_SLICE
                is_brief = (
                    now < self._handlers_busy_until and left > 0 and me != self.handler_thread
                )
                if (self._reader is None and not is_brief) or self._reader == me:
                    if not self._read(me, left) and not left:
                        break
                elif left:
                    self._sleep(is_over, min(left, HANDLER_TIME) if is_brief else left, is_brief)
                else:
                    break
            else:
                return True
            return bool(is_over())
        finally:
            if me == self.handler_thread:
                self._handlers_busy_until = monotonic() + HANDLER_TIME
            if self._sleepers and self._reader is None:
                for condition, (_, is_brief) in self._sleepers.items():
                    if not is_brief:
                        condition.notify()

    def _sleep(self, is_over: Callable[[], object], seconds: float, is_brief: bool) -> None:
        condition = threading.Condition(self.lock)
        self._sleepers[condition] = (is_over, is_brief)
        try:
            condition.wait(seconds)
        finally:
            del self._sleepers[condition]

    def _notify_sleepers(self) -> None:
        for condition, (is_over, _) in self._sleepers.items():
            if self.failure is not None or is_over():
                condition.notify()

    def _read(self, me: int, seconds: float) -> bool:
        self._reader = me
        self.lock.release()
        try:
            self.socket.read(seconds, self._frames)
        except Error as error:
            self.failure = self.failure or str(error)
        finally:
            self.lock.acquire()
            self._reader = None
        frames, self._frames = self._frames, []
        for frame in frames:
            subscription = self._subscriptions.get(frame[0])
            if subscription is not None:
                subscription.queue.append(frame)
            elif frame[0]:
                self.consume(frame)
            else:
                self._take_notice(*json.loads(frame[3]).popitem())
        if self._sleepers:
            self._notify_sleepers()
            if self.handled and me != self.handler_thread:
                self._handlers_busy_until = monotonic() + HANDLER_TIME
        return bool(frames)

    def _take_notice(self, kind: str, notice: dict[str, Any]) -> None:
        if kind == "credit":
            # A thread that floods must not starve the handlers, or answers to it would pile up.
            is_shared = self._stalled.get(self.handler_thread or 0) == EMIT
            self._overdraft, self._overdrawers = (
                is_shared * notice["bytes"] // 2,
                {self.handler_thread},
            )
            self.credit, self._wants_credit = notice["bytes"] - self._overdraft, False
        elif kind == "overdraft":
            self._overdraft = notice["bytes"]
        elif kind == "passed":
            self.passed = notice["count"]
        elif kind == "answer":
            self._answers[notice["request_id"]] = notice["text"]
        elif kind == "echo":
            pass
        elif kind == "warning":
            warn(notice["message"])
        elif kind == "failed":
            self.failure, self.credit = self.failure or notice["message"], 0
        else:
            self._on_notice(kind, notice)
        if kind in ("credit", "overdraft", "passed"):
            # With each of these the hub has forgotten the stall.
            self._report = None

    def wake(self) -> None:
        """Has each waiting thread look again at what it waits for. Call with `lock` held."""
        self._notify_sleepers()
        if self._reader is not None and self.failure is None:
            self.socket.request("echo")

    def catch_up(self) -> None:
        """Reads all that the hub has for this worker now."""
        self.ask("explain")

    def ask(self, question: str) -> str:
        """Call with `lock` held."""
        self._numbers += 2
        request_id = self._numbers
        self.socket.request({question: {"request_id": request_id}})
        self.wait(lambda: request_id in self._answers)
        return self._answers.pop(request_id)

    def wait_for_credit(self, size: int) -> None:
        me = threading.get_ident()

        def may_overdraw() -> bool:
            return self._overdraft != 0 and me in self._overdrawers

        with self.lock:
            while self.credit <= 0 or self.failure is not None:
                if self.failure is not None:
                    raise Error(self.failure)
                if may_overdraw():
                    return self._overdraw(size)
                if not self._wants_credit:
                    self._wants_credit = True
                    self.socket.request("credit")
                self.stall(EMIT, lambda: not self._wants_credit or may_overdraw())
        return None

    def _overdraw(self, size: int) -> None:
        if self._overdraft is None:
            self._overdraft = 0
            raise Error(
                "this worker and its peers have each emitted gigabytes that the others wait to "
                "receive until they have emitted more; receive in between, or use handlers"
            )
        self._overdraft = max(0, self._overdraft - size)

    def stall(self, call: str, is_over: Callable[[], object], deadline: float = NEVER) -> bool:
        """Like `wait`, for other workers, which may in turn be waiting for this thread."""
        me, began, pause = threading.get_ident(), monotonic(), FIRST_SUSPICION
        warn_after = WARN_AFTER
        self._stalled[me] = call
        try:
            while not self.wait(is_over, min(deadline, monotonic() + pause)):
                if monotonic() >= deadline:
                    return False
                self._report_stall()
                pause = min(2 * pause, LONGEST_SLICE)
                if monotonic() - began >= warn_after:
                    warn(f"{call} has waited {warn_after:.0f} s for {self.ask('explain')}")
                    warn_after *= 5
            return True
        finally:
            self._stalled.pop(me, None)
            if self._report and self.failure is None:
                self._report_stall()

    def _report_stall(self) -> None:
        queues = [(self.handler_thread, self.handled)]
        queues += [
            (it.consumer, it.queue)
            for it in self._subscriptions.values()
            if it.queue is not self.handled
        ]
        held: dict[int, int] = {}
        holders = {self.handler_thread}
        for thread, queue in queues:
            if thread in self._stalled:
                for number, sender, _, body in queue:
                    if number and not number & 1:
                        held[sender] = held.get(sender, 0) + len(body) + OVERHEAD_BYTES
                        holders.add(thread)
        emitters: set[int | None] = {
            thread for thread, call in self._stalled.items() if call == EMIT
        }
        if emitters and held:
            # Another thread that floods would use up an overdraft, and bring no end to the stall.
            self._overdrawers = emitters & holders or emitters
        report = {"held": list(held.items()), "in_emit": bool(emitters)}
        if report != self._report and (held or self._report):
            self._report = report if held else None
            self.socket.request({"stalled": report})

    def close(self) -> None:
        with self.lock:
            self.failure, self.credit = CLOSED, 0
            self._notify_sleepers()
        self.socket.hang_up()
        with self.lock:
            while self._reader not in (None, threading.get_ident()):
                self._sleep(bool, LONGEST_SLICE, False)
        self.socket.close(CLOSED)

    def disown(self) -> None:
        """In a forked child, where another thread may have held a lock."""
        self.failure, self.credit = "a forked process cannot use its parent's bus", 0
        self.lock, self._reader, self._sleepers = threading.RLock(), None, {}
        self.socket.close(self.failure)


def warn(message: str) -> None:
    print(f"runyard: warning: {message}", file=sys.stderr, flush=True)
