"""Which of some files are opened, by native code too. Linux tells that to any user."""

from __future__ import annotations

import contextlib
import os
import struct
from collections.abc import Collection, Iterator
from pathlib import Path

MODIFY, OPEN, OVERFLOW = 0x2, 0x20, 0x4000
# The watch, what happened, a cookie, and the length of the name that follows.
EVENT = struct.Struct("iIII")


@contextlib.contextmanager
def reads_of(paths: Collection[str]) -> Iterator[set[str]]:
    """By its end, the set has those of the files, and of the folders' files, that were only read.

    It has all of a path where the kernel has no room to watch it.
    """
    read: set[str] = set()
    if not paths:
        yield read
        return
    import ctypes

    libc = ctypes.CDLL(None)
    queue = libc.inotify_init1(os.O_NONBLOCK | os.O_CLOEXEC)
    try:
        watches = {
            it: libc.inotify_add_watch(queue, os.fsencode(it), OPEN | MODIFY) for it in paths
        }
        yield read
        events = set(_events(queue))
    finally:
        if queue >= 0:
            os.close(queue)
    has_gaps = any(kind & OVERFLOW for _, kind, _ in events)
    for path, watch in watches.items():
        opened, changed = (
            {name for at, kind, name in events if at == watch and kind == wanted}
            for wanted in (OPEN, MODIFY)
        )
        if watch < 0 or has_gaps:
            opened = {"", *(it.name for it in Path(path).glob("*"))}
        # A file of a folder that changes meanwhile is somebody's output, such as a log.
        read.update(str(Path(path, name)) for name in opened if not name or name not in changed)


def _events(queue: int) -> Iterator[tuple[int, int, str]]:
    with contextlib.suppress(OSError):  # There are no more.
        while data := os.read(queue, 1 << 16):
            at = 0
            while at < len(data):
                watch, kind, _, length = EVENT.unpack_from(data, at)
                at += EVENT.size + length
                yield watch, kind, os.fsdecode(data[at - length : at].rstrip(b"\0"))
