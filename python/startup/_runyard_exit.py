"""Tells the agent that the main thread has died of an exception, while the process may live on.

The file has the process's id and the traceback. It is touched while the process saves its work.
"""

from __future__ import annotations

import _thread
import os
import sys
import time
import traceback
from types import FrameType

from _runyard_pauses import WORK_BYTES, transferred

LOOK_SECONDS = 0.2
SAVING = ("save", "checkpoint", "dump")
# Where the main thread waits for other threads or processes, and runs no exit handler.
WAITING = ("/threading.py", "/multiprocessing/util.py")


def report(error: BaseException) -> None:
    if not _is_the_program():
        return
    path = os.environ["RUNYARD_PROBE"] + ".died"
    lines = traceback.format_exception(type(error), error, error.__traceback__)
    with open(path, "w", encoding="utf-8", errors="replace") as file:
        file.write(f"{os.getpid()}\n{''.join(lines)}")
    _thread.start_new_thread(_touch_while_saving, (path, _thread.get_ident()))


def _is_the_program() -> bool:
    """As against a helper that the worker's program has started. A worker leads its session."""
    if os.getsid(0) != os.getppid():
        return os.getsid(0) == os.getpid()
    with open(f"/proc/{os.getppid()}/comm", encoding="utf-8") as file:
        return file.read().strip() in ("sh", "bash", "dash", "zsh")


def _is_saving(frame: FrameType, is_main: bool) -> bool:
    codes = [frame.f_code for frame, _ in traceback.walk_stack(frame)]
    if is_main:
        outermost = next(
            (it for it in reversed(codes) if "sitecustomize" not in it.co_filename), None
        )
        return outermost is not None and not outermost.co_filename.endswith(WAITING)
    return any(word in code.co_name for code in codes for word in SAVING)


def _touch_while_saving(path: str, main: int) -> None:
    done = transferred("/proc/self/io")
    while True:
        time.sleep(LOOK_SECONDS)
        before, done = done, transferred("/proc/self/io")
        threads = sys._current_frames().items()
        if done - before > WORK_BYTES or any(_is_saving(it, key == main) for key, it in threads):
            os.utime(path)
