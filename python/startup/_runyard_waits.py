"""Measures how long a rank waits for its peers and for data in each step.

All ranks' steps take equally long, so the slow rank is the one that does not wait for the others.
"""

from __future__ import annotations

import contextlib
import functools
import os
from collections.abc import Callable
from threading import get_ident
from time import perf_counter
from typing import Any

import _runyard_slots as at
from _runyard_gpu import GpuClock

PEERS, DATA = 0, 1


class Waits:
    def __init__(self, torch: Any, slots: memoryview[float]) -> None:
        self.torch, self.slots, self.seconds = torch, slots, [0.0, 0.0]
        self.gpu: GpuClock | None = None
        self.scheduling = self.queued = 0
        with contextlib.suppress(OSError):
            self.scheduling = os.open("/proc/thread-self/schedstat", os.O_RDONLY)
        self.is_timing, self.thread = False, get_ident()
        self.gradient_time = self.waited_before = 0.0
        self.is_compiling: Callable[[], bool] = torch._dynamo.is_compiling
        self.time(torch._C._distributed_c10d.Work, "wait", PEERS)
        self.time(torch.nn.parallel.DistributedDataParallel, "_sync_module_buffers", PEERS)
        self.time(torch.utils.data.dataloader._BaseDataLoaderIter, "__next__", DATA)

    def time(self, owner: Any, name: str, kind: int) -> None:
        original = getattr(owner, name, None)
        if original is None:
            return

        @functools.wraps(original)
        def timed(*arguments: Any, **named: Any) -> Any:
            if self.is_compiling() or self.is_timing or get_ident() != self.thread:
                return original(*arguments, **named)
            began, self.is_timing = perf_counter(), True
            try:
                return original(*arguments, **named)
            finally:
                self.seconds[kind] += perf_counter() - began
                self.is_timing = False

        setattr(owner, name, timed)

    def watch(self, optimizer: Any) -> None:
        """The first parameter's gradient comes last, and DDP then waits for the other ranks'."""
        parameters = (it for group in optimizer.param_groups for it in group["params"])
        first = next((it for it in parameters if it.requires_grad), None)
        if hasattr(first, "register_post_accumulate_grad_hook") and first is not None:
            first.register_post_accumulate_grad_hook(self.on_gradient)
            self.gpu = (
                GpuClock(self.torch.cuda, first.device, self.slots) if first.is_cuda else None
            )

    def on_gradient(self, _: object) -> None:
        if not self.is_compiling():
            self.gradient_time, self.waited_before = perf_counter(), self.seconds[PEERS]
            if self.gpu:
                self.gpu.on_gradient()

    def on_update(self) -> None:
        if self.gradient_time:
            self.seconds[PEERS] = self.waited_before + perf_counter() - self.gradient_time
            self.gradient_time = 0.0

    def write(self, place: int, count: int) -> None:
        """Completes the slots of the step that has just ended."""
        slots, (for_peers, for_data), self.seconds = self.slots, self.seconds, [0.0, 0.0]
        slots[place + at.OWN], slots[place + at.DATA] = (
            slots[place + at.WHOLE] - for_peers,
            for_data,
        )
        with contextlib.suppress(OSError):
            if self.scheduling:
                before, self.queued = self.queued, int(os.pread(self.scheduling, 64, 0).split()[1])
                slots[place + at.QUEUED] = (self.queued - before) / 1e9
        if self.gpu and not self.gpu.on_step(place, count):
            self.gpu = None
