"""The numbers that a worker's Pythons share with their agent, which reads them in `probe.rs`.

They are doubles in a mapped file, so that writing one takes no system call.
"""

from __future__ import annotations

import mmap
import os

# Any Python of the worker sets these, except that the agent sets and clears HOLD.
USES_TORCH, HAS_OPTIMIZER, HOLD, WAITS_FOR_COPIES = range(4)
# The rest belong to the one process that holds the file's lock.
COUNT, STEP, BASE, HAS_TRAINER, HAS_LOADED_WEIGHTS, HAS_BEGUN_AGAIN = range(4, 10)
FIRST_TIME, LAST_TIME, MOVES, IS_DEBUGGED, IS_DISTRIBUTED = range(10, 15)
OTHER_STEPS, NEWEST_LOADED, SAVES, OPTIMIZER = range(15, 19)
# The agent sets the first of these, and any Python the others.
EARLIER_OPTIMIZER, IS_JOINING, NEWEST_EARLIER_LOADED = range(19, 22)
# For each of the latest steps: its seconds, those not spent waiting for peers, those for data,
# and those in which it had no CPU.
RECENT, RECENT_STEPS = 22, 40
WHOLE, OWN, DATA, QUEUED = range(4)
SIZE = (RECENT + 4 * RECENT_STEPS) * 8


def attach(path: str) -> tuple[int, memoryview[float]]:
    file = os.open(path, os.O_RDWR | os.O_CREAT, 0o600)
    # On a full disk, a write to a page that has no room would kill the process.
    os.posix_fallocate(file, 0, SIZE)
    return file, memoryview(mmap.mmap(file, SIZE)).cast("d")
