"""Keeps a data loader's processes alive through the SIGTERM that Slurm sends to all of a job.

The trainer takes that signal for a request to save, and would die of a loader's end first.
"""

from __future__ import annotations

import _thread
import os
import signal
from typing import Any


def install(signal_handling: Any) -> None:
    set_handlers = getattr(signal_handling, "_set_worker_signal_handlers", None)
    if set_handlers is None:
        return

    def set_handlers_and_wait() -> None:
        set_handlers()
        signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGTERM])
        _thread.start_new_thread(_obey_the_parent, ())

    signal_handling._set_worker_signal_handlers = set_handlers_and_wait


def _obey_the_parent() -> None:
    """As torch's own handler does. Once the trainer has gone, the parent is the agent."""
    while signal.sigwaitinfo([signal.SIGTERM]).si_pid != os.getppid():
        pass
    os._exit(0)
