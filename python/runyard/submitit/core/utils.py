"""What the submitter and the workers both use."""

from __future__ import annotations

import os
import re
from collections.abc import Callable
from pathlib import Path
from typing import Any


class UncompletedJobError(RuntimeError):
    """The job has ended without a result."""


class FailedJobError(UncompletedJobError):
    """The job's function has raised an exception."""


class FailedSubmissionError(RuntimeError):
    """The job was not started."""


class DelayedSubmission:
    """A call that is yet to be made. It is made once, and then remembers its result."""

    def __init__(self, function: Callable[..., Any], /, *args: Any, **kwargs: Any) -> None:
        self.function, self.args, self.kwargs = function, args, kwargs
        self._results: list[Any] = []

    def result(self) -> Any:
        if not self._results:
            self._results = [self.function(*self.args, **self.kwargs)]
        return self._results[0]

    def done(self) -> bool:
        return bool(self._results)


class JobPaths:
    """A task's files in an executor's folder. `array` has the array's id and the job's index."""

    def __init__(
        self,
        folder: str | os.PathLike[str],
        job_id: str,
        task_id: int | None = None,
        array: tuple[str, int] | None = None,
    ) -> None:
        self.job_id, self.task_id = job_id, task_id or 0
        array_id, index = array or (job_id, 0)
        values = {"j": job_id, "t": self.task_id, "A": array_id, "a": index}
        self.folder = Path(re.sub("%([jtAa])", lambda it: str(values[it[1]]), os.fspath(folder)))
        self.stdout = self.folder / f"{job_id}_{self.task_id}_log.out"
        self.stderr = self.stdout.with_suffix(".err")
