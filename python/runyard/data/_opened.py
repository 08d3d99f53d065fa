"""The files that a named job's functions open or list by themselves, such as a model's weights.

A worker may keep what it has read for later tasks, so a change to one voids all kept partitions.
"""

from __future__ import annotations

import contextlib
import functools
import json
import os
import sys
from collections.abc import Collection, Iterator
from pathlib import Path
from typing import Any

from . import _inotify
from ._store import token, write_whole

PREFIX, GENERATION = "opened-", "generation"
# Code has a fingerprint of its own, and the system's files are no input.
CODE = (".py", ".pyc")
SYSTEM = ("/dev/", "/etc/", "/proc/", "/run/", "/sys/")

# Each path, and whether it was opened for writing. A folder that was listed ends in a slash.
_opens: set[tuple[str, bool]] = set()


@functools.cache
def _listen() -> None:
    def hook(event: str, arguments: tuple[Any, ...]) -> None:
        if event == "open" and not isinstance(arguments[0], int):
            _opens.add((os.fsdecode(arguments[0]), arguments[2] & os.O_ACCMODE != os.O_RDONLY))
        elif event == "sqlite3.connect":
            name = os.fsdecode(arguments[0])
            path = name[5:].partition("?")[0] if name.startswith("file:") else name
            _opens.update((path + suffix, False) for suffix in ("", "-wal") if path)
        elif event in ("os.listdir", "os.scandir") and not isinstance(arguments[0], int):
            caller = sys._getframe(1).f_globals.get("__name__", "")
            if "importlib" not in caller:  # Imports list the folders of code.
                _opens.add((os.path.join(os.fsdecode(arguments[0] or "."), ""), False))  # noqa: PTH118

    sys.addaudithook(hook)


@contextlib.contextmanager
def noted_in(folder: Path, began: int, named: Collection[str]) -> Iterator[None]:
    """Around a task, in a job's `folder`. `began` is when the job did, in nanoseconds.

    Python does not see what native code opens, so the kernel watches the `named` paths.
    """
    _listen()
    _opens.clear()
    with _inotify.reads_of(named) as read:
        yield
    _opens.update((path, False) for path in read)
    others = (*SYSTEM, f"{Path(os.__file__).parent}/", f"{folder}/")
    opens = [
        (_as_in_project(path), writes)
        for path, writes in _opens.copy()
        if not (path.endswith(CODE) or path.startswith(others) or "-packages/" in path)
        and path not in sys.path  # An archive of code, which each run makes anew.
    ]
    if opens:
        write_whole(folder / f"{PREFIX}{token()}", json.dumps([began, opens]).encode())


def _as_in_project(path: str) -> str:
    """A worker's folder may be a snapshot of the caller's."""
    whole = os.path.abspath(path) + "/" * path.endswith("/")  # noqa: PTH100
    return whole.removeprefix(f"{Path.cwd()}/")


def changed(folder: Path) -> str | None:
    """A file that an earlier run has read, and that has changed since that run began."""
    read: dict[str, int] = {}
    written = set()
    for note in folder.glob(f"{PREFIX}*"):
        with contextlib.suppress(OSError, ValueError):
            began, opens = json.loads(note.read_bytes())
            for path, writes in opens:
                if writes:
                    written.update([path, f"{Path(path).parent}/"])
                else:
                    read[path] = min(began, read.get(path, began))
    return next((it for it in read if it not in written and _changed_at(it) > read[it]), None)


def _changed_at(path: str) -> int:
    """A link on the way to it may have been pointed elsewhere. What only nodes have is unknown."""
    try:
        links = [part for part in (Path(path), *Path(path).parents) if part.is_symlink()]
        times = [link.lstat().st_mtime_ns for link in links]
        # A reader of SQLite makes such a file.
        is_empty_log = path.endswith("-wal") and not Path(path).stat().st_size
        is_input = (Path(path).is_file() and not is_empty_log) or path.endswith("/")
        return max([Path(path).stat().st_ctime_ns, *times]) if is_input else 0
    except OSError:
        return 0


def generation(folder: Path) -> str:
    """It is another after each change, and so is every stage's key."""
    return (folder / GENERATION).read_text() if (folder / GENERATION).exists() else ""


def forget(folder: Path) -> None:
    write_whole(folder / GENERATION, token().encode())
    for note in list(folder.glob(f"{PREFIX}*")):
        note.unlink(missing_ok=True)
