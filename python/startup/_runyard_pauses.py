"""Tells a pause between steps in which the program works, as on an evaluation, from a hang.

Printed lines cannot: a hung program may print from another thread, and a healthy one may be silent.
"""

from __future__ import annotations

import _thread
import contextlib
import sys
from time import sleep
from types import FrameType

import _runyard_slots as at

LOOK_SECONDS, LOOK_SECONDS_IN_A_PAUSE = 1, 0.2
DEBUGGERS = ("/bdb.py", "/pydevd.py")
MODEL = "/torch/nn/modules/module.py"
# More than a thread writes that only logs.
WORK_BYTES = 32 << 10
# Of 10 ms each, from one look to the next. More than a child takes that only polls.
BUSY_TICKS = 5
PLACES_KEPT = 10_000

Place = tuple[tuple[str, int, int], ...]


def watch_pauses(slots: memoryview[float]) -> None:
    """Watches the calling thread, from one that `threading` neither lists nor waits for."""
    _thread.start_new_thread(_watch, (slots, _thread.get_ident(), _thread.get_native_id()))


def _place(frame: FrameType | None) -> Place:
    place = []
    while frame:
        place.append((frame.f_code.co_filename, frame.f_code.co_firstlineno, frame.f_lasti))
        frame = frame.f_back
    return tuple(place)


def transferred(path: str) -> int:
    """The bytes that a process or a thread has read and written, from its `io` in /proc."""
    with contextlib.suppress(OSError), open(path, "rb") as file:
        return sum(int(line.split()[1]) for line in file if line.startswith((b"rchar", b"wchar")))
    return 0


def _ticks_below(task: str) -> int:
    """The CPU time of all processes below a thread, given its folder in /proc."""
    ticks = 0
    with contextlib.suppress(OSError), open(f"{task}/children") as children:
        for pid in children.read().split():
            with open(f"/proc/{pid}/stat", "rb") as file:
                ticks += sum(map(int, file.read().rpartition(b")")[2].split()[11:15]))
            ticks += _ticks_below(f"/proc/{pid}/task/{pid}")
    return ticks


def _watch(slots: memoryview[float], thread: int, native_id: int) -> None:
    count, done, ticks = 0.0, 0, 0
    last: Place = ()
    seen: set[int] = set()
    while True:
        sleep(LOOK_SECONDS_IN_A_PAUSE if seen else LOOK_SECONDS)
        if slots[at.COUNT] != count:
            count, slots[at.IS_DEBUGGED] = slots[at.COUNT], 0
            seen.clear()
            continue
        place = _place(sys._current_frames().get(thread))
        before, done = done, transferred(f"/proc/self/task/{native_id}/io")
        # A loop that polls or retries soon has no new place to show. One that runs a model counts.
        is_new = hash(place) not in seen
        runs_model = place != last and any(file.endswith(MODEL) for file, *_ in place + last)
        ticks_before = ticks
        if any(file.endswith("/subprocess.py") for file, *_ in place):
            ticks = _ticks_below(f"/proc/self/task/{native_id}")
        has_busy_child = ticks - ticks_before >= BUSY_TICKS
        if seen and (is_new or runs_model or has_busy_child or done - before > WORK_BYTES):
            slots[at.MOVES] += 1
        slots[at.IS_DEBUGGED] = any(file.endswith(DEBUGGERS) for file, *_ in place)
        if len(seen) == PLACES_KEPT:
            seen.clear()
        seen.add(hash(place))
        last = place
