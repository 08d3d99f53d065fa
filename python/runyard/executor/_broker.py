"""The connection to `runyard executor`, which holds the nodes and knows where each value is.

Each message is its body's length, a kind and a key, and then that body.
"""

from __future__ import annotations

import contextlib
import os
import socket
import struct
import subprocess
import threading
import weakref
from collections import deque
from collections.abc import Iterator

from .. import _binary
from ..client import _call

HEADER = struct.Struct("<IBI")
# To the broker. A PUT with no body is in the file of its key.
PUT, CALL, RELEASE, CANCEL, FETCH, SPEC, FINISH = range(7)
# From it: the five ways in which a call ends. With FETCHED added, they answer a FETCH.
SMALL, LARGE, RAISED, FAILED, CANCELLED = range(5)
UNCANCELLED, SPEC_READ, STARTED, SLOTS, BROKEN = range(5, 10)
FETCHED = 128

Message = tuple[int, int, bytes]
_all: weakref.WeakSet[Broker] = weakref.WeakSet()


class Broker:
    def __init__(self, flags: list[str], job: bytes) -> None:
        self._socket, theirs = socket.socketpair()
        with theirs:
            # In a session of its own, it outlives a Ctrl-C that the caller handles.
            self._process = _binary.start(
                *("executor", f"--socket={theirs.fileno()}", "-f", "/dev/stdin", *flags),
                pass_fds=[theirs.fileno()],
                start_new_session=True,
                env=_call.environment(),
                stdin=subprocess.PIPE,
                stdout=None,
                stderr=None,
            )
        self._sending = threading.Lock()
        self._received = bytearray()
        self._released: deque[int] = deque()
        _all.add(self)
        assert self._process.stdin
        with contextlib.suppress(BrokenPipeError), self._process.stdin as stdin:
            stdin.write(job)

    def send(self, kind: int, key: int, body: bytes = b"") -> None:
        """If the broker has gone, whoever receives learns why."""
        with self._sending:
            self._write(HEADER.pack(len(body), kind, key) + body)

    def release(self, key: int, *, now: bool) -> None:
        """Safe in a finalizer, which may interrupt this very thread in `send`."""
        self._released.append(key)
        if now:
            self.flush_releases()

    def flush_releases(self) -> None:
        if self._released and self._sending.acquire(blocking=False):
            try:
                self._write(b"")
            finally:
                self._sending.release()

    def _write(self, message: bytes) -> None:
        if count := len(self._released):
            keys = [self._released.popleft() for _ in range(count)]
            message += HEADER.pack(4 * count, RELEASE, 0) + struct.pack(f"<{count}I", *keys)
        try:  # noqa: SIM105
            self._socket.sendall(message, socket.MSG_NOSIGNAL)
        except OSError:
            pass

    def receive(self) -> Iterator[Message]:
        """Waits for more, and gives the messages that are then whole, or BROKEN at the end."""
        try:
            block = self._socket.recv(1 << 18)
        except OSError:
            block = b""
        if not block:
            yield BROKEN, 0, b"the runyard process that held its nodes has ended"
            return
        received, at = self._received, 0
        received += block
        while at + HEADER.size <= len(received):
            length, kind, key = HEADER.unpack_from(received, at)
            end = at + HEADER.size + length
            if end > len(received):
                break
            yield kind, key, bytes(received[end - length : end])
            at = end
        del received[:at]

    def hang_up(self) -> None:
        """Unless FINISH came first, this cancels the run."""
        with contextlib.suppress(OSError):
            self._socket.shutdown(socket.SHUT_WR)

    def wait(self) -> None:
        """Returns once the nodes are free."""
        self._process.wait()
        self._socket.close()


def _let_go_in_child() -> None:
    """A forked child must not keep the nodes after the caller's death, or speak for it."""
    for broker in _all:
        broker._socket.close()
        broker._sending = threading.Lock()


os.register_at_fork(after_in_child=_let_go_in_child)
