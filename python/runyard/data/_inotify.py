"""Which files below some folders are opened, by native code too. Linux tells that to any user."""

from __future__ import annotations

import contextlib
import os
import struct
from collections import defaultdict, deque
from collections.abc import Callable, Iterable, Iterator

MODIFY, OPEN, OVERFLOW = 0x2, 0x20, 0x4000
# The watch, what happened, a cookie, and the length of the name that follows.
EVENT = struct.Struct("iIII")
# Each task pays for these anew, and all of a user's tasks share the kernel's watches.
MOST_WATCHES, MOST_ENTRIES = 2000, 50_000


class Watch:
    def __init__(self, is_left_out: Callable[[str], bool]) -> None:
        """`is_left_out` says so of a folder below one that is added."""
        import ctypes

        self._libc, self._is_left_out = ctypes.CDLL(None), is_left_out
        self._queue = self._libc.inotify_init1(os.O_NONBLOCK | os.O_CLOEXEC)
        self._watches: dict[str, int] = {}
        self._entries = 0
        # Anything at or below these may have been read unseen.
        self.unwatched: set[str] = set()

    def __contains__(self, path: str) -> bool:
        return path in self._watches or path in self.unwatched

    def add(self, paths: Iterable[str]) -> None:
        """With the folders and links below them, the nearest first."""
        waiting = deque(paths)
        while waiting:
            if (path := waiting.popleft()) in self or not os.access(path, os.R_OK):
                continue
            watch = -1
            if len(self._watches) < MOST_WATCHES:
                watch = self._libc.inotify_add_watch(self._queue, os.fsencode(path), OPEN | MODIFY)
            if watch < 0:
                self.unwatched.add(path)
            else:
                self._watches[path] = watch
                waiting += self._below(path)

    def _below(self, folder: str) -> Iterator[str]:
        with contextlib.suppress(OSError), os.scandir(folder) as entries:
            for entry in entries:
                self._entries += 1
                if self._entries > MOST_ENTRIES:
                    self.unwatched.add(folder)
                    return
                if (entry.is_symlink() or entry.is_dir()) and not self._is_left_out(entry.path):
                    yield entry.path

    def reads(self) -> set[str]:
        """A file that changes meanwhile is somebody's output, such as a log."""
        names: dict[tuple[int, int], set[str]] = defaultdict(set)
        for watch, kind, name in self._events():
            names[watch, kind].add(name)
            if kind & OVERFLOW:
                self.unwatched.update(self._watches)
        return {
            f"{path}/{name}" if name else path
            for path, watch in self._watches.items()
            for name in names[watch, OPEN] - (names[watch, MODIFY] - {""})
        }

    def close(self) -> None:
        if self._queue >= 0:
            os.close(self._queue)

    def _events(self) -> Iterator[tuple[int, int, str]]:
        with contextlib.suppress(OSError):  # There are no more.
            while data := os.read(self._queue, 1 << 16):
                at = 0
                while at < len(data):
                    watch, kind, _, length = EVENT.unpack_from(data, at)
                    at += EVENT.size + length
                    yield watch, kind, os.fsdecode(data[at - length : at].rstrip(b"\0"))
