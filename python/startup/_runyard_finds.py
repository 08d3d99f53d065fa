"""Notes what a program finds of the files that its earlier attempts have left.

A program that skips finished work also begins from step 0 each time, but it finds more each time.
This runs only after an allocation of which nothing seems to have been kept.
"""

from __future__ import annotations

import contextlib
import functools
import os
import sys
from collections.abc import Callable
from typing import Any

STDLIB = os.path.dirname(os.__file__)
NOT_STATE = ("/proc/", "/sys/", "/dev/", os.path.dirname(os.environ["RUNYARD_PROBE"]) + "/")
# They look only to number their own logs and checkpoints.
NUMBERING = ("/lightning/", "/pytorch_lightning/", "/lightning_fabric/", "/tensorboard/")
# Through these a program may learn what is finished with no call that shows here.
NATIVE_STORES = {
    *("MySQLdb", "duckdb", "grpc", "h5py", "lmdb", "netCDF4", "polars", "psycopg", "psycopg2"),
    *("pyarrow", "tables", "tensorflow", "tensorstore"),
}
STARTS = {"os.exec", "os.posix_spawn", "os.spawn", "os.system", "subprocess.Popen"}


def _caller() -> str:
    """The file of the code that wants the call, past those that only pass it on."""
    frame: Any = sys._getframe(1)
    while frame:
        file: str = frame.f_code.co_filename
        is_standard = file.startswith(("<frozen", STDLIB)) and "-packages/" not in file
        if is_standard and "importlib" in file:
            break
        if not is_standard and file != __file__ and "/fsspec/" not in file:
            return file
        frame = frame.f_back
    return ""


class Finds:
    def __init__(self, times: str) -> None:
        self.since, self.began = map(int, times.split())
        self.path = os.environ["RUNYARD_PROBE"] + ".found"
        self.noted: set[str] = set()
        # Other programs change the folders above these, and none of those marks finished work.
        self.places = [
            os.getcwd() + "/",
            os.environ.get("RUNYARD_OUTPUT_DIR", "") + "/",
            *NOT_STATE,
        ]
        self.lstat, self.stat = os.lstat, os.stat

    def watch(self) -> None:
        # Below a shell, the shell may do the skipping. An old pathlib has kept its own `stat`.
        has_old_pathlib = sys.version_info < (3, 11) and "pathlib" in sys.modules
        if has_old_pathlib or NATIVE_STORES.intersection(sys.modules):
            self.note("unknown")
        elif os.getsid(0) == os.getpid():
            self.note("watched")
        for name in ("stat", "lstat", "access"):
            plain = getattr(os, name)
            # Unlike a function, this does not become a method in a class.
            noting = functools.update_wrapper(functools.partial(self.look_and_call, plain), plain)
            setattr(os, name, noting)
            for features in (os.supports_fd, os.supports_dir_fd, os.supports_follow_symlinks):
                features.update([noting] if plain in features else [])
        sys.addaudithook(self.on_event)

    def note(self, find: str) -> None:
        if find not in self.noted:
            self.noted.add(find)
            with open(self.path, "ab") as file:
                file.write(os.fsencode(find) + b"\0")

    def look_and_call(self, plain: Callable[..., Any], *arguments: Any, **named: Any) -> Any:
        self.look(arguments[0] if arguments else named.get("path"))
        return plain(*arguments, **named)

    def on_event(self, event: str, arguments: tuple[Any, ...]) -> None:
        if event == "open":
            if not arguments[2] & os.O_TRUNC and arguments[2] & os.O_ACCMODE != os.O_WRONLY:
                self.look(arguments[0], is_read=True)
            elif arguments[2] & os.O_EXCL:
                self.look(arguments[0])
        elif event in ("os.listdir", "os.scandir"):
            self.look_into(arguments[0] or ".")
        elif event == "os.mkdir":
            self.look(arguments[0])
        elif (
            event == "sqlite3.connect"
            or (event == "socket.connect" and "/_runyard_" not in _caller())
            or (event == "import" and arguments[0].partition(".")[0] in NATIVE_STORES)
            or (event in STARTS and _caller() and "-packages/" not in _caller())
        ):
            with contextlib.suppress(OSError):
                self.note("unknown")

    def look(self, path: Any, is_read: bool = False) -> None:
        with contextlib.suppress(OSError, TypeError, ValueError):
            status = self.stat(path) if is_read else self.lstat(path)
            is_left = status.st_ctime_ns < self.began
            if status.st_ctime_ns < self.since or not (is_left or is_read):
                return
            name = os.path.abspath(os.fsdecode(path))
            is_above = any(place.startswith(name + "/") for place in self.places)
            if is_above or name.startswith(NOT_STATE) or not _is_the_programs(_caller()):
                return
            # What this attempt has written may be an addition to what an earlier one had.
            self.note(
                f"{name} {status.st_size} {is_left and status.st_mtime_ns}" if is_read else name
            )

    def look_into(self, folder: Any) -> None:
        with contextlib.suppress(OSError, TypeError, ValueError):
            if sys._getframe(2).f_code.co_filename == __file__ or not _is_the_programs(_caller()):
                return
            if self.stat(folder).st_ctime_ns >= self.since:
                for entry in list(os.scandir(folder)):
                    self.look(entry.path)


def _is_the_programs(caller: str) -> bool:
    return bool(caller) and not ("-packages/" in caller and any(it in caller for it in NUMBERING))
