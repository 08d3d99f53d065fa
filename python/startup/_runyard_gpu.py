"""Times a rank's own part of a step on its GPU, which the CPU runs ahead of.

That part lasts from the end of one update to the next step's last gradient: DDP has the GPU wait
for its peers only after that. Events are read once they have passed, so nothing waits for them.
"""

from __future__ import annotations

from collections import deque
from typing import Any

import _runyard_slots as at

NOT_TIMED = -1.0


def _is_timed(count: int) -> bool:
    """Events cost time, so two steps in five have them: alike on all ranks, and with no period."""
    return count * 0.618034 % 1 < 0.4


class GpuClock:
    def __init__(self, cuda: Any, device: Any, slots: memoryview[float]) -> None:
        self.cuda, self.device, self.slots = cuda, device, slots
        self.start = self.end = None
        self.has_failed = False
        # Each step whose events have yet to pass: its count, its place, and the events.
        self.pending: deque[tuple[int, int, Any, Any]] = deque()

    def record(self) -> Any:
        try:
            # An event would become part of a CUDA graph.
            if not self.cuda.is_current_stream_capturing():
                event = self.cuda.Event(enable_timing=True)
                event.record(self.cuda.current_stream(self.device))
                return event
        except Exception:  # An odd device must not end a training.
            self.has_failed = True
        return None

    def on_gradient(self) -> None:
        if self.start is not None:
            self.end = self.record()

    def on_step(self, place: int, count: int) -> bool:
        """Returns whether it still works."""
        self.slots[place + at.OWN] = NOT_TIMED
        if self.start is not None and self.end is not None:
            self.pending.append((count, place, self.start, self.end))
        self.start, self.end = self.record() if _is_timed(count) else None, None
        try:
            # A query would break a capture, and `record` has just shown that there is none.
            while self.start is not None and self.pending and self.pending[0][3].query():
                its_count, its_place, start, end = self.pending.popleft()
                if count - its_count < at.RECENT_STEPS:
                    self.slots[its_place + at.OWN] = start.elapsed_time(end) / 1e3
        except Exception:
            self.has_failed = True
        return not self.has_failed
