"""The files that a named job's steps read or look for by themselves, such as a model's weights.

A worker may keep what it has read for later tasks, so a change to one voids all kept partitions.
Where reads could not be watched, any file there counts as read.
"""

from __future__ import annotations

import contextlib
import functools
import glob
import json
import os
import pathlib
import re
import sys
import threading
from collections.abc import Callable, Collection, Iterator
from pathlib import Path
from typing import Any

import pyarrow as pa

from ._destination import MANIFEST, OURS
from ._inotify import Watch
from ._store import token, write_whole

PREFIX, GENERATION = "opened-", "generation"
# Code has a fingerprint of its own, and the system's files are no input.
CODE = (".py", ".pyc")
SYSTEM = re.compile(r"/(dev(?!/shm/)|etc|proc|run|sys)/")
NO_DATA = re.compile(r"/(\.[^/]*|__pycache__|node_modules|(site|dist)-packages)$")
# A path within a command or a query, up to any wildcard.
PATH_IN_TEXT = re.compile(r"(?:(?<![\w/.:*}])|(?<=file://))(?:~|\.\.)?/[\w.][\w./=@+-]*")
FOLDER_IN_VALUE = re.compile(r"^(?:file://)?(?P<folder>(?:\.\.)?/[^\n\x00]+)/")
# How a path was used. TREE is for all below it, and ALIKE for all with its suffix beside it.
READ, WRITTEN, ASKED, TREE, ALIKE = "read", "written", "asked", "tree", "alike"
MISSING = -1

# A folder that was listed ends in a slash.
_uses: set[tuple[str, str]] = set()
_watch: Watch | None = None
# The thread that is adding to it, whose own looking around is no use of a file.
_adding = 0
_turn = threading.Lock()


def _note(path: Any, use: str) -> None:
    if _watch and _adding != threading.get_ident() and isinstance(path, (str, bytes, os.PathLike)):
        _uses.add((os.fsdecode(path), use))


def _hook(event: str, arguments: tuple[Any, ...]) -> None:
    if event == "open":
        _note(arguments[0], READ if arguments[2] & os.O_ACCMODE == os.O_RDONLY else WRITTEN)
    elif event == "sqlite3.connect":
        name = os.fsdecode(arguments[0])
        if path := name[5:].partition("?")[0] if name.startswith("file:") else name:
            _note(path, READ)
            _note(f"{path}-wal", READ)
    elif event in ("os.listdir", "os.scandir") and not isinstance(arguments[0], int):
        caller = sys._getframe(1).f_globals.get("__name__", "")
        if "importlib" not in caller:  # Imports list the folders of code.
            _note(os.path.join(os.fsdecode(arguments[0] or "."), ""), READ)  # noqa: PTH118


def _asking(function: Callable[..., Any]) -> Callable[..., Any]:
    @functools.wraps(function)
    def noted(path: Any, *arguments: Any, **keywords: Any) -> Any:
        _note(path, ASKED)
        return function(path, *arguments, **keywords)

    for able in (os.supports_fd, os.supports_dir_fd, os.supports_follow_symlinks):
        able.update([noted] * (function in able))
    return noted


@functools.cache
def _listen() -> None:
    """Python has no event for asking whether a file exists."""
    sys.addaudithook(_hook)
    for name in ("stat", "lstat", "access"):
        setattr(os, name, _asking(getattr(os, name)))
    if accessor := getattr(pathlib, "_normal_accessor", None):  # Before Python 3.11.
        accessor.stat = os.stat


def paths_in(text: str) -> Iterator[str]:
    """The files and folders outside the working folder that it names, or whose names it starts."""
    for start in PATH_IN_TEXT.findall(text) if "/" in text else ():
        start = os.path.expanduser(start)  # noqa: PTH111
        if os.path.lexists(start):
            yield start
        elif start.count("/") > 1:
            yield from glob.glob(f"{glob.escape(start)}*")  # noqa: PTH207


def watch_paths_in(rows: Any) -> None:
    """Before a function gets these rows, which may name the files that it reads."""
    if not _watch:
        return
    import pyarrow.compute as pc

    columns = [chunk for column in rows.columns for chunk in column.chunks]
    while columns:
        column = columns.pop()
        if pa.types.is_struct(column.type):
            columns += column.flatten()
        elif pa.types.is_dictionary(column.type):
            columns.append(column.dictionary)
        elif hasattr(column.type, "value_field"):
            columns.append(column.values)
        elif column.type in (pa.string(), pa.large_string()):
            found = pc.extract_regex(column, FOLDER_IN_VALUE.pattern)
            _add(pc.unique(found.flatten()[0]).drop_null().to_pylist())


def watching(udf: Callable[..., Any]) -> Callable[..., Any]:
    """Its arguments may name the files that it reads."""

    @functools.wraps(udf)
    def watched(*arguments: Any) -> Any:
        values = list(arguments)
        while values:
            if isinstance(value := values.pop(), str):
                if found := FOLDER_IN_VALUE.match(value):
                    _add([found["folder"]])
            elif isinstance(value, (list, tuple, dict)):
                values += value.values() if isinstance(value, dict) else value
            elif isinstance(value, (pa.Array, pa.ChunkedArray)):
                watch_paths_in(pa.table({"": value}))
        return udf(*arguments)

    return watched if _watch else udf


def _add(paths: Collection[str]) -> None:
    global _adding
    assert _watch
    with _turn:
        _adding = threading.get_ident()
        try:
            new = (it for it in map(os.path.abspath, paths) if it not in _watch)
            _watch.add(it for it in new if not _is_the_systems(it))
        finally:
            _adding = 0


def _is_the_systems(path: str) -> bool:
    """Text such as "/." names the root by accident, and so may a link."""
    real = os.path.realpath(path)
    return real == "/" or any(SYSTEM.match(f"{it}/") for it in (path, real))


@contextlib.contextmanager
def noted_in(
    folder: Path,
    began: int,
    named: Collection[str],
    inputs: Collection[str],
    *,
    has_moved: bool = False,
) -> Iterator[None]:
    """Around a task, in a job's `folder`. `began` is when the job did, in nanoseconds.

    Python does not see what native code opens, so the kernel watches the working folder and the
    `named` paths. The `inputs` are in the stage's key already. With `has_moved`, the working
    folder is not the project's.
    """
    global _watch
    _listen()
    _uses.clear()
    real = os.path.realpath(folder)

    def is_left_out(path: str) -> bool:
        is_own = os.path.realpath(path) == real
        return is_own or bool(NO_DATA.search(path)) or _is_the_systems(path)

    with contextlib.closing(Watch(is_left_out)) as watch:
        _watch = watch
        try:
            _add([".", *sorted(named)])
            yield
        finally:
            _watch = None
        native = {it for it in watch.reads() if it not in inputs}
    uses = {*_uses, *((it, READ) for it in native), *((it, TREE) for it in watch.unwatched)}
    uses.update((it, ALIKE) for it in _patterns(native))
    others = (f"{Path(os.__file__).parent}/", f"{folder}/")
    noted = []
    for path, use in uses:
        is_code = path.endswith(CODE) or "-packages/" in path or (path in sys.path and use != TREE)
        is_other = SYSTEM.match(path) or f"{path}/".startswith(others) or path.endswith(MANIFEST)
        if path and not (is_code or is_other or "\0" in path):
            # A file that was opened for writing, and has not changed, was only read.
            is_read = use == WRITTEN and _is_older(path, began)
            noted.append(
                (_as_in_project(path, has_moved), READ if is_read else use, _place(path, began))
            )
    if noted:
        write_whole(folder / f"{PREFIX}{token()}", json.dumps([began, noted]).encode())


def _patterns(read: set[str]) -> Iterator[str]:
    """Native code that reads all of a folder's files of one kind has probably listed them."""
    for above, suffix in {(Path(it).parent, Path(it).suffix) for it in read}:
        pattern = f"{glob.escape(str(above))}/*{glob.escape(suffix)}"
        if all(it in read for it in glob.iglob(pattern)):  # noqa: PTH207
            yield f"{above}/*{suffix}"


def _is_older(path: str, began: int) -> bool:
    return 0 < _changed_at(path) <= began


def _as_in_project(path: str, has_moved: bool) -> str:
    """A worker's folder may be a snapshot of the caller's."""
    whole = os.path.abspath(path) + "/" * path.endswith("/")  # noqa: PTH100
    if has_moved:
        return "." if whole.rstrip("/") == str(Path.cwd()) else whole
    return "." if whole == str(Path.cwd()) else whole.removeprefix(f"{Path.cwd()}/")


def changed(folder: Path) -> str | None:
    """A file that an earlier run has used, and that has changed since that run began."""
    used: dict[tuple[str, str, int], int] = {}
    written = set()
    for note in folder.glob(f"{PREFIX}*"):
        with contextlib.suppress(OSError, ValueError):
            began, uses = json.loads(note.read_bytes())
            for path, use, place in uses:
                if use == WRITTEN:
                    written.update([path, f"{Path(path).parent}/"])
                else:
                    used[path, use, place] = min(began, used.get((path, use, place), began))
    for (path, use, place), began in used.items():
        if not path or path in written:
            continue
        if use not in (TREE, ALIKE) and _has_come_or_gone(path, place, began):
            return path
        for file in _files_of(path, use, folder):
            if file not in written and _changed_at(file) > began:
                return file
    return None


def _place(path: str, began: int) -> int:
    """For a file that the job found, its folder's inode, since a node may have its own /tmp."""
    with contextlib.suppress(OSError):
        if Path(path).is_file() and _is_older(path, began):
            return Path(path).parent.stat().st_ino
    return 0 if os.path.lexists(path) else MISSING


def _has_come_or_gone(path: str, place: int, began: int) -> bool:
    with contextlib.suppress(OSError):
        if place == MISSING:
            return Path(path).is_dir() and Path(path).stat().st_ctime_ns > began
        if place and not os.path.lexists(path):
            return not Path(path).is_absolute() or Path(path).parent.stat().st_ino == place
    return False


def _files_of(path: str, use: str, job: Path) -> Iterator[str]:
    if use == ALIKE:
        yield from map(str, Path(path).parent.glob(f"[!._]{Path(path).name}"))
        return
    yield path
    for above, folders, names in os.walk(path) if use == TREE else ():
        below = (Path(above, it).absolute() for it in folders)
        folders[:] = [it.name for it in below if it != job and not NO_DATA.search(str(it))]
        names = [it for it in names if not (OURS.fullmatch(it) or it.endswith((*CODE, MANIFEST)))]
        yield from (str(Path(above, it)) for it in names)


def _changed_at(path: str) -> int:
    """A link on the way to it may have been pointed elsewhere. What only nodes have is unknown."""
    try:
        links = [part for part in (Path(path), *Path(path).parents) if part.is_symlink()]
        times = [link.lstat().st_mtime_ns for link in links]
        # A reader of SQLite makes such a file.
        is_empty_log = path.endswith("-wal") and not Path(path).stat().st_size
        is_input = (Path(path).is_file() and not is_empty_log) or path.endswith("/")
        return max([Path(path).stat().st_ctime_ns, *times]) if is_input else 0
    except (OSError, ValueError):
        return 0


def generation(folder: Path) -> str:
    """It is another after each change, and so is every stage's key."""
    return (folder / GENERATION).read_text() if (folder / GENERATION).exists() else ""


def forget(folder: Path) -> None:
    write_whole(folder / GENERATION, token().encode())
    for note in list(folder.glob(f"{PREFIX}*")):
        note.unlink(missing_ok=True)
