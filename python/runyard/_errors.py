"""What the package raises."""

from __future__ import annotations

from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from .client._status import Status


class Error(Exception):
    """runyard or its backend failed. The message is the command line's."""


class BadInput(Error, ValueError):
    """A job, an option, a team file or a run's id is wrong. Nothing was started."""


class RunFailed(Error):
    """A run ended without its results, and with no exception to raise in their place."""

    def __init__(self, message: str, status: Status) -> None:
        super().__init__(message, status)
        self.status = status

    def __str__(self) -> str:
        return str(self.args[0])


class TaskFailed(Error):
    """A call of an Executor ended with no exception to raise, as by a segfault or a time-out."""


class RemoteTraceback(Exception):
    """The `__cause__` of an exception that a worker raised. Its message is the traceback there."""
