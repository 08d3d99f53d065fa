"""What a worker tells its agent. Outside a worker, these do nothing."""

from __future__ import annotations

import contextlib
import json
import os
import time


def heartbeat() -> None:
    """Says that this worker is making progress. It is one system call, so call it at each step."""
    path = os.environ.get("RUNYARD_HEARTBEAT")
    if not path:
        return
    try:
        os.utime(path)
    except OSError:
        # Training must not die of a full disk.
        with contextlib.suppress(OSError):
            os.close(os.open(path, os.O_WRONLY | os.O_CREAT, 0o600))


def log(**values: object) -> None:
    """Records metrics, like `log(step=10, loss=0.3)`. NumPy's and torch's scalars are numbers.

    A value called `step` tells runyard how far the run has come.
    """
    path = os.environ.get("RUNYARD_METRICS")
    if not path:
        return
    import fcntl  # Not on every system that may import this module.

    stamp = "@time" if "time" in values else "time"  # A metric may have that name.
    line = json.dumps({stamp: time.time(), **values}, default=_number).encode() + b"\n"
    with contextlib.suppress(OSError):
        # The path is a pipe. If its agent has gone, a blocking open would never return.
        file = os.open(path, os.O_WRONLY | os.O_APPEND | os.O_CREAT | os.O_NONBLOCK, 0o600)
        try:
            os.set_blocking(file, True)
            # A pipe keeps only short lines of several processes apart.
            with contextlib.suppress(OSError):
                fcntl.lockf(file, fcntl.LOCK_EX)
            while line:  # A signal may cut a long write short.
                line = line[os.write(file, line) :]
        finally:
            os.close(file)


def _number(value: object) -> object:
    try:
        item = value.item() if hasattr(value, "item") else value
        return item if isinstance(item, (int, float, str)) else float(item)  # type: ignore[arg-type]
    except (TypeError, ValueError, RuntimeError):
        message = f"cannot log a {type(value).__name__} that is not one number; log its mean, say"
        raise TypeError(message) from None
