"""A worker at a debugger's prompt has not hung, and with no stdin it waits for `runyard attach`."""

import contextlib
import os
import stat
import sys

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import Any

# The agent marks the pipe that it gives a worker in place of /dev/null.
EMPTY_STDIN = stat.S_IFIFO | 0o700
WAIT_MINUTES = 10
_has_told = False


def has_empty_stdin() -> bool:
    try:
        return os.fstat(0).st_mode == EMPTY_STDIN
    except OSError:
        return False


def renew_empty_stdin() -> None:
    """A forked worker must not get what is typed for another."""
    if has_empty_stdin():
        reader, writer = os.pipe()
        os.fchmod(reader, stat.S_IMODE(EMPTY_STDIN))
        os.dup2(reader, 0)
        os.close(reader)
        os.close(writer)


def watch(pdb: "Any") -> None:
    if not hasattr(pdb, "Pdb"):  # A module of the user's.
        return
    interaction, path = pdb.Pdb.interaction, os.environ["RUNYARD_PROBE"] + ".prompt"

    def note_and_interact(*arguments: "Any", **named: "Any") -> "Any":
        with contextlib.ExitStack() as stack:
            with contextlib.suppress(OSError):
                os.mkdir(path)
                stack.callback(os.rmdir, path)
                if has_empty_stdin():
                    _wait_for_attach(stack)
            return interaction(*arguments, **named)

    pdb.Pdb.interaction = note_and_interact


def _wait_for_attach(stack: contextlib.ExitStack) -> None:
    """While stdin has a writer, a read waits."""
    import threading

    global _has_told
    writer = stack.enter_context(open("/proc/self/fd/0", "wb", buffering=0))  # noqa: SIM115
    timer = threading.Timer(WAIT_MINUTES * 60, writer.close)
    timer.daemon = True
    timer.start()
    stack.callback(timer.cancel)
    if not _has_told:
        _has_told = True
        run, rank = os.environ.get("RUNYARD_RUN_ID"), os.environ.get("RUNYARD_RANK")
        print(
            f"runyard: this worker is at a debugger's prompt, and waits {WAIT_MINUTES} minutes for"
            f" `runyard attach {run} --rank {rank}`",
            file=sys.stderr,
            flush=True,
        )
