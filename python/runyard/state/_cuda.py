"""Copies from a GPU during the next forward and backward pass, which only read the weights."""

from __future__ import annotations

import atexit
import contextlib
import ctypes
import mmap
import sys
import threading
from collections.abc import Callable
from typing import Any

Copy = tuple[Any, Any, bool]  # The target, the source, and whether only an optimizer changes it.


def _address(buffer: mmap.mmap) -> int:
    return ctypes.addressof(ctypes.c_char.from_buffer(buffer))


class CudaCopies:
    def __init__(self, cuda: Any = None) -> None:
        self.given_cuda = cuda
        self.streams: dict[Any, Any] = {}
        self.pinned: set[int] = set()
        self.thread: threading.Thread | None = None
        self.lock = threading.Lock()
        # The weights that are being read, each with its version, until they are known to be intact.
        self.reading: list[tuple[Any, int]] = []
        self.ends: dict[Any, Any] = {}
        self.is_torn = False
        self.overlaps = True
        # Pairs of events around what has held the training's own stream up.
        self.stalls: list[tuple[Any, Any]] = []
        atexit.register(self.wait)

    @property
    def cuda(self) -> Any:
        return self.given_cuda or sys.modules["torch"].cuda

    def pin(self, buffer: mmap.mmap) -> None:
        """A slot that cannot be pinned still works, with copies that block."""
        if not int(self.cuda.cudart().cudaHostRegister(_address(buffer), len(buffer), 0)):
            self.pinned.add(_address(buffer))
            return
        # CUDA would report the error at the program's next kernel.
        with contextlib.suppress(RuntimeError):
            sys.modules["torch"].ones(1, device="cuda")

    def unpin(self, buffer: mmap.mmap) -> None:
        if _address(buffer) in self.pinned:
            self.pinned.remove(_address(buffer))
            self.cuda.cudart().cudaHostUnregister(_address(buffer))

    def start(self, copies: list[Copy], commit: Callable[[], None]) -> None:
        """It waits for nothing. A thread calls `commit`, unless a weight has changed too soon."""
        ends, self.is_torn = {}, False
        for device in {source.device for _, source, _ in copies}:
            main = self.cuda.current_stream(device)
            side = self.streams.get(device) or self.streams.setdefault(
                device, self.cuda.Stream(device)
            )
            own = [copy for copy in copies if copy[1].device == device]
            # A forward pass changes buffers, so those are copied before it.
            with self.timing(main):
                for target, source, is_weight in own:
                    if not (is_weight and self.overlaps):
                        target.copy_(source, non_blocking=True)
            side.wait_stream(main)
            with self.cuda.stream(side):
                for target, source, is_weight in own:
                    if is_weight and self.overlaps:
                        target.copy_(source, non_blocking=True)
                        self.reading.append((source, source._version))
            ends[device] = side.record_event(self.cuda.Event(blocking=True))
        self.ends = dict(ends)

        def finish() -> None:
            for end in ends.values():
                end.synchronize()
            copies.clear()  # Until now, their memory was not to be used again.
            self.check()
            if not self.is_torn:
                commit()

        self.thread = threading.Thread(target=finish, name="runyard-keep", daemon=True)
        self.thread.start()

    def check(self) -> None:
        """A weight's version grows when a change is queued, which is before the change."""
        with self.lock:
            if any(weight._version != version for weight, version in self.reading):
                self.is_torn, self.overlaps = True, False
            self.reading = []

    def before_update(self) -> None:
        """Makes the optimizer's kernels wait for the copy. The CPU goes on."""
        ends, self.ends = self.ends, {}
        if ends:
            self.check()
        for device, end in ends.items():
            main = self.cuda.current_stream(device)
            with self.timing(main):
                main.wait_event(end)

    @contextlib.contextmanager
    def timing(self, stream: Any) -> Any:
        before = stream.record_event(self.cuda.Event(enable_timing=True))
        yield
        self.stalls.append((before, stream.record_event(self.cuda.Event(enable_timing=True))))

    def wait(self) -> None:
        if self.thread:
            self.thread.join()
        self.thread, self.ends = None, {}

    def take_stalled_seconds(self) -> float:
        """Of those that the GPU has got past."""
        seconds = 0.0
        while self.stalls and self.stalls[0][1].query():
            before, after = self.stalls.pop(0)
            seconds += before.elapsed_time(after) / 1000
        return seconds
