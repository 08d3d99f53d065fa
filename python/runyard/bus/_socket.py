"""Frames on a worker's socket to its agent's hub. `crates/bus/src/frames.rs` is the other end."""

from __future__ import annotations

import contextlib
import io
import json
import os
import select
import socket
import struct
import threading
from time import monotonic

from .._errors import Error
from ._payloads import WITH_ARRAYS

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import Any

    from ._payloads import Part

    # A subscription's number, the sender, the form and the body. Number 0 is a notice, in JSON.
    Frame = tuple[int, int, int, Any]

# The form, the head's length and the body's.
HEADER = struct.Struct("<HHI")
# The same, with the head of a message for this worker.
MESSAGE_HEADER = struct.Struct("<HHIIQ")
# The kernel takes a frame of this size whole or not at all, whatever signal comes.
ATOMIC_BYTES = 16 << 10
READ_BYTES = 64 << 10
BUFFER_BYTES = 1 << 20
# Waking a thread on an idle core takes longer than all else in a round trip, so it spins for up to
# SPIN seconds. If that took CROWDED, others need the core or the GIL, and it does not for REST.
SPIN, CROWDED, REST = 100e-6, 1e-3, 0.25
CLOSED = "this worker's connection to the bus is closed"
TORN = "this worker's connection to the bus was interrupted in the middle of a message"


class Socket:
    """Any thread may send, and one at a time may read."""

    def __init__(self, path: str) -> None:
        self._socket = socket.socket(socket.AF_UNIX)
        try:
            self._socket.setblocking(True)
            self._socket.setsockopt(socket.SOL_SOCKET, socket.SO_SNDBUF, BUFFER_BYTES)
            self._socket.connect(path)
        except OSError as error:
            self._socket.close()
            raise Error(f"cannot reach this node's agent at {path}: {error}") from None
        self._poll = select.poll()
        self._poll.register(self._socket, select.POLLIN)
        # A signal's handler may send, too.
        self.lock = threading.RLock()
        # Why nothing can be sent, if so.
        self._send_error: str | None = None
        self._is_out_of_step = False
        self._rest = b""
        self._has_emitted = self._answers_are_quick = False
        self._spins_from = 0.0

    def request(self, request: object) -> None:
        body = json.dumps(request).encode()
        self.send(0, b"", [body], len(body))

    def send(self, form: int, head: bytes, parts: list[Part], size: int) -> None:
        start = HEADER.pack(form, len(head), size)
        if head:
            self._has_emitted = True
        with self.lock:
            if self._send_error is not None:
                raise Error(self._send_error)
            try:
                if size <= ATOMIC_BYTES:
                    self._socket.sendall(b"".join([start, head, *parts]))
                    return
                self._send_error = TORN
                small: list[Part] = [start, head]
                for part in parts:
                    if len(part) <= ATOMIC_BYTES:
                        small.append(part)
                        continue
                    self._socket.sendall(b"".join(small))
                    self._socket.sendall(part)
                    small.clear()
                if any(small):
                    self._socket.sendall(b"".join(small))
                self._send_error = None
            except (BrokenPipeError, ConnectionResetError):
                raise Error(CLOSED) from None

    def read(self, seconds: float, frames: list[Frame]) -> None:
        """Adds those that have arrived, after waiting that long for any."""
        if self._is_out_of_step:
            raise Error(TORN)
        if not self._await_data(seconds):
            return
        try:
            data = self._socket.recv(READ_BYTES, socket.MSG_DONTWAIT)
        except BlockingIOError:
            return
        except ConnectionResetError:
            data = b""
        if not data:
            raise Error(CLOSED)
        data, at = self._rest + data, 0
        size, unpack, add = len(data), MESSAGE_HEADER.unpack_from, frames.append
        # Every notice is as long as a message's head.
        while at + MESSAGE_HEADER.size <= size:
            form, head, length, number, sender = unpack(data, at)
            start = at + HEADER.size + head
            end = start + length
            body: bytes | bytearray
            if end <= size:
                body = bytearray(data[start:end]) if form == WITH_ARRAYS else data[start:end]
            elif length > ATOMIC_BYTES:
                body = self._read_large(form, length, memoryview(data)[start:])
            else:
                break
            add((number if head else 0, sender, form, body))
            at = end
        self._rest = data[at:]

    def _await_data(self, seconds: float) -> object:
        """While answers come at once, it stays awake for the next."""
        poll = self._poll.poll
        if not (self._has_emitted and seconds):
            return poll(seconds * 1000)
        self._has_emitted, began = False, monotonic()
        has_data = poll(0)
        if self._answers_are_quick and began >= self._spins_from:
            now = began
            while not has_data and now < began + SPIN:
                os.sched_yield()
                has_data, now = poll(0), monotonic()
            if now > began + CROWDED:
                self._spins_from = now + REST
        has_data = has_data or poll(seconds * 1000)
        self._answers_are_quick = monotonic() < began + 2 * SPIN
        return has_data

    def _read_large(self, form: int, length: int, start: memoryview) -> bytes | bytearray:
        """Straight into its own memory. The hub has all of it, so this is not a long wait."""
        # A BytesIO is the one way to fill bytes in place.
        memory = bytearray(length) if form == WITH_ARRAYS else io.BytesIO(bytes(length))
        with memory.getbuffer() if isinstance(memory, io.BytesIO) else memoryview(memory) as view:
            filled = len(start)
            view[:filled] = start
            try:
                while filled < length:
                    count = self._socket.recv_into(view[filled:], 0, socket.MSG_WAITALL)
                    if not count:
                        raise Error(CLOSED)
                    filled += count
            except BaseException:
                self._is_out_of_step = True
                raise
        return memory.getvalue() if isinstance(memory, io.BytesIO) else memory

    def hang_up(self) -> None:
        """Returns when the hub has passed on all that was sent."""
        with contextlib.suppress(OSError):
            with self.lock:
                self._socket.shutdown(socket.SHUT_WR)
            closed = select.poll()
            closed.register(self._socket, select.POLLHUP)
            closed.poll()

    def close(self, reason: str = CLOSED) -> None:
        self.lock, self._send_error = threading.RLock(), reason
        self._socket.close()
