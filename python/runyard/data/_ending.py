"""How a script has ended. Python does not tell the functions that it calls at exit."""

from __future__ import annotations

import dis
import sys
import threading
from typing import Any, NoReturn


def is_failure(error: BaseException | None) -> bool:
    return error.code not in (None, 0) if isinstance(error, SystemExit) else error is not None


class Ending:
    def __init__(self, *, is_watched: bool) -> None:
        self._last_error = getattr(sys, "last_value", None)
        self._exit, self._has_succeeded = sys.exit, False
        # The script's outermost frame, which remembers its last instruction.
        self._frame: Any = None
        if is_watched:
            self._frame = sys._current_frames().get(threading.main_thread().ident or 0)
            while self._frame and self._frame.f_back:
                self._frame = self._frame.f_back
            sys.exit = self._note_exit

    def _note_exit(self, status: Any = None, /) -> NoReturn:
        if threading.current_thread() is threading.main_thread():
            self._has_succeeded = status in (None, 0)
        self._exit(status)

    def may_have_failed(self) -> bool:
        """An exit whose status was not seen, as by `raise SystemExit`, may be a failure."""
        if getattr(sys, "last_value", None) is not self._last_error:
            return True
        if self._frame is None or self._has_succeeded:
            return False
        return not dis.opname[self._frame.f_code.co_code[self._frame.f_lasti]].startswith("RETURN")

    def close(self) -> None:
        self._frame = None
        if sys.exit == self._note_exit:
            sys.exit = self._exit
