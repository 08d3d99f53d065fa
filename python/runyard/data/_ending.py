"""How a script has ended. Python does not tell the functions that it calls at exit."""

from __future__ import annotations

import builtins
import dis
import sys
import threading
from collections.abc import Callable
from typing import Any, NoReturn


def is_failure(error: BaseException | None) -> bool:
    return error.code not in (None, 0) if isinstance(error, SystemExit) else error is not None


def _raises_success(frame: Any) -> bool:
    """Whether it has ended at `raise SystemExit`, with no status or a constant or variable of 0."""
    values = {**vars(builtins), **frame.f_globals}
    run = [it for it in dis.get_instructions(frame.f_code) if it.offset <= frame.f_lasti]
    if run[-1].opname != "RAISE_VARARGS":
        return False
    status = None
    for it in reversed(run):
        value = values.get(it.argval) if it.opname == "LOAD_NAME" else it.argval
        if value is SystemExit:
            return status in (None, [None], [0])
        if it.is_jump_target:
            break
        if status is None and it.opname in ("LOAD_NAME", "LOAD_CONST", "LOAD_SMALL_INT"):
            status = [value]
        elif it is not run[-1] and not it.opname.startswith(("CALL", "PRECALL", "PUSH_NULL")):
            break
    return False


class _Return:
    """Sees what the script's statement raises once its call has returned, as `sys.exit(main())`.

    That has looked up `exit` before there was a session. Tracing slows Python down, so it starts
    only when the call's frame goes, and this with it, and ends with the statement.
    """

    def __init__(self, script: Any, note: Callable[[BaseException], None]) -> None:
        self._script, self._note = script, note

    def __call__(self, *_: object) -> None:
        pass

    def __del__(self) -> None:
        note = self._note

        def trace(script: Any, event: str, raised: Any) -> None:
            if event == "exception":
                note(raised[1])
            script.f_trace = None
            sys.settrace(None)

        if sys.gettrace() is None and threading.current_thread() is threading.main_thread():
            self._script.f_trace = trace
            sys.settrace(lambda *_: None)


class Ending:
    def __init__(self, *, is_watched: bool) -> None:
        self._last_error = getattr(sys, "last_value", None)
        self._exit, self._has_succeeded = sys.exit, False
        # The script's outermost frame, which remembers its last instruction.
        self._frame: Any = None
        if is_watched:
            self._frame = sys._current_frames().get(threading.main_thread().ident or 0)
            while self._frame and self._frame.f_back:
                called, self._frame = self._frame, self._frame.f_back
                names = self._frame.f_globals.get("__name__"), self._frame.f_code.co_name
                if names == ("__main__", "<module>") and not called.f_trace:
                    called.f_trace = _Return(self._frame, self._note_raised)
            sys.exit = self._note_exit

    def _note_exit(self, status: Any = None, /) -> NoReturn:
        if threading.current_thread() is threading.main_thread():
            self._has_succeeded = status in (None, 0)
        self._exit(status)

    def _note_raised(self, error: BaseException) -> None:
        self._has_succeeded = not is_failure(error)

    def may_have_failed(self) -> bool:
        """An exit whose status was not seen, as by `raise SystemExit(a or b)`, may be one."""
        if getattr(sys, "last_value", None) is not self._last_error:
            return True
        if self._frame is None or self._has_succeeded or _raises_success(self._frame):
            return False
        return not dis.opname[self._frame.f_code.co_code[self._frame.f_lasti]].startswith("RETURN")

    def close(self) -> None:
        self._frame = None
        if sys.exit == self._note_exit:
            sys.exit = self._exit
