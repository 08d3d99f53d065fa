"""A submitted call: its state, its logs and its results."""

from __future__ import annotations

import asyncio
import contextlib
import os
import subprocess
import tempfile
import time
import uuid
import zipfile
from collections.abc import Awaitable, Callable, Iterator, Sequence
from pathlib import Path
from typing import Any, Generic, TypeVar

from .. import _binary
from .._errors import Error
from ..client import _call
from ..client._run import Run
from ..client._status import Status
from . import _environment
from ._worker import REFUSAL
from .core.utils import DelayedSubmission, FailedJobError, JobPaths, UncompletedJobError

Result = TypeVar("Result", covariant=True)
STATES = {"succeeded": "COMPLETED", "lost": "NODE_FAIL"}
CAUSES = {"oom": "OUT_OF_MEMORY", "timeout": "TIMEOUT", "node-lost": "NODE_FAIL"}
# A status is used again for this share of the jobs' age, within these seconds.
FRESH_SHARE, FRESH = 0.1, (0.2, 30.0)


class Statuses:
    """Those of one run or of a sweep's, since a script may ask each of its jobs in a loop."""

    def __init__(self, owner: str) -> None:
        self.owner, self.made, self.asked = owner, time.time(), 0.0
        self.known: dict[str, Status] = {}

    def of(self, run: str, is_forced: bool) -> Status:
        known, now = self.known.get(run), time.time()
        fresh = min(max((now - self.made) * FRESH_SHARE, FRESH[0]), FRESH[1])
        if not known or (known.exit_code is None and (is_forced or now - self.asked > fresh)):
            answer = _binary.answer(_binary.call("status", "--json", "--", self.owner))
            points = (it for it in answer.get("points", [answer]) if it.get("id"))
            self.known.update((it["id"], Status.of(it)) for it in points)
            self.asked = time.time()
        return self.known[run]


class Job(Generic[Result]):
    """`job_id` is a run's id, so every runyard command takes it."""

    _cancels_at_deletion = False

    def __init__(
        self,
        folder: str | os.PathLike[str],
        job_id: str,
        tasks: Sequence[int] = (0,),
        statuses: Statuses | None = None,
        array: tuple[str, int] | None = None,
    ) -> None:
        self.job_id, self.num_tasks = job_id, len(tasks)
        self.task_id = tasks[0] if len(tasks) == 1 else None
        self.paths = JobPaths(Path(folder).expanduser().absolute(), job_id, self.task_id, array)
        self._folder, self._tasks, self._array = folder, tasks, array
        self._statuses = statuses or Statuses(job_id)

    @classmethod
    def unsubmitted(cls, submit: Callable[[], None]) -> Job[Any]:
        """A job of a batch, which calls `submit` if it is used before `become`."""
        job = cls.__new__(cls)
        vars(job)["_submit"] = submit
        return job

    def become(self, other: Job[Any]) -> None:
        self.__dict__ = vars(other)

    def __getattr__(self, name: str) -> Any:
        if "_submit" in vars(self) and not name.startswith("__"):
            vars(self)["_submit"]()
        return object.__getattribute__(self, name)

    def task(self, task_id: int) -> Job[Result]:
        if task_id not in range(self.num_tasks):
            raise ValueError(f"the job's tasks are 0 to {self.num_tasks - 1}, not {task_id}")
        return Job(self._folder, self.job_id, [self._tasks[task_id]], self._statuses, self._array)

    def _status(self, is_forced: bool = False) -> Status:
        return self._statuses.of(self.job_id, is_forced)

    @property
    def state(self) -> str:
        """By Slurm's names."""
        status = self._status()
        if status.state in ("failed", "cancelled"):
            with self._results() as folder:
                if "timed out" in _text(folder / REFUSAL):
                    return "TIMEOUT"
        by_cause = status.cause and status.state == "failed" and CAUSES.get(status.cause.kind)
        return by_cause or STATES.get(status.state, status.state.upper())

    def get_info(self, mode: str = "force") -> dict[str, str]:
        self._status(mode == "force")
        return {"JobID": self.job_id, "State": self.state}

    def done(self, force_check: bool = False) -> bool:
        return self._status(force_check).exit_code is not None

    def wait(self) -> None:
        if not self.done():
            self._statuses.known[self.job_id] = Run(self.job_id).wait()

    def cancel(self, check: bool = True) -> None:
        with contextlib.suppress(*() if check else (Error,)):
            self._statuses.known[self.job_id] = Run(self.job_id).cancel(force=True)

    def _interrupt(self, timeout: bool = False) -> None:
        """Ends the allocation, to try a checkpoint out. Only the clock makes it a time-out."""
        status = self._status(is_forced=True)
        commands = {"slurm": ["scancel", "--signal=USR2"], "local": ["kill", "-USR2"]}
        if status.backend not in commands or status.state != "running":
            raise RuntimeError("only a job that is running on Slurm or locally can be interrupted")
        subprocess.run([*commands[status.backend], *str(status.backend_id).split(",")], check=True)

    def cancel_at_deletion(self, value: bool = True) -> Job[Result]:
        self._cancels_at_deletion = value
        return self

    def __del__(self) -> None:
        if self._cancels_at_deletion:
            self.cancel(check=False)

    @contextlib.contextmanager
    def _results(self) -> Iterator[Path]:
        own = Path(self._status().output_dir, _call.RESULTS)
        if own.exists():
            yield own
            return
        with tempfile.TemporaryDirectory(prefix="runyard-") as folder:
            try:
                copy = Run(self.job_id).copy(_call.RESULTS, folder)
            except Error:
                if self._status().state == "succeeded":
                    raise
                copy = Path(folder)
            yield copy

    def results(self) -> list[Result]:
        """Waits, and returns each task's value."""
        self.wait()
        with self._results() as folder:
            if error := self._error(folder):
                raise error
            return [_call.load(folder / _call.value_file(task)) for task in self._tasks]

    def result(self) -> Result:
        """A job of several tasks gives a list."""
        results: Any = self.results()
        return results[0] if self.num_tasks == 1 else results  # type: ignore[no-any-return]

    def exception(self) -> UncompletedJobError | None:
        self.wait()
        with self._results() as folder:
            return self._error(folder)

    def _error(self, folder: Path) -> UncompletedJobError | None:
        missing = [it for it in self._tasks if not (folder / _call.value_file(it)).exists()]
        if not missing:
            return None
        cause, logs = self._status().cause, f"`runyard why {self.job_id}` and job.stderr() say more"
        if reason := _text(folder / REFUSAL):
            return UncompletedJobError(f"{self.job_id} was not requeued: {reason}")
        # The task that failed first comes first, since the others may have failed of that.
        for task in sorted(missing, key=lambda task: task != cause.rank) if cause else ():
            file = folder / _call.exception_file(task, cause.attempt if cause else None)
            if file.exists():
                trace = _call.load(file)[0]
                return FailedJobError(f"task {task} of {self.job_id} has failed:\n{trace}{logs}")
        why = cause.message if cause else f"it is {self.state}"
        return UncompletedJobError(
            f"{self.job_id} has no result for task {missing[0]}: {why}; {logs}"
        )

    def _log(self, stream: str) -> str | None:
        if self._status(is_forced=True).state == "pending" and not self._status().restarts:
            return None
        logs = (
            _binary.call("logs", "--raw", f"--rank={it}", "--", self.job_id) for it in self._tasks
        )
        return "\n".join(_binary.text(getattr(it, stream)) for it in logs)

    def stdout(self) -> str | None:
        return self._log("stdout")

    def stderr(self) -> str | None:
        return self._log("stderr")

    def submission(self) -> DelayedSubmission:
        with (
            zipfile.ZipFile(Path(self._status().dir, "call.zip")) as call,
            call.open(_call.PICKLE) as file,
        ):
            submitted: DelayedSubmission = _call.Unpickler(file).load()[1][1]
        return submitted

    def awaitable(self) -> AsyncJobProxy[Result]:
        return AsyncJobProxy(self)

    def __repr__(self) -> str:
        if "_submit" in vars(self):
            return "Job<not yet submitted>"
        return f'Job<job_id={self.job_id}, task_id={self.task_id}, state="{self.state}">'


SlurmJob = LocalJob = Job


def _text(file: Path) -> str:
    return file.read_text() if file.exists() else ""


class DebugJob(Job[Result]):
    """Its call is made in this process when its result is wanted, and raises what it raises."""

    def __init__(self, folder: Path, call: DelayedSubmission) -> None:
        super().__init__(folder, f"debug-{uuid.uuid4().hex[:6]}")
        self._call, self._is_cancelled = call, False

    def results(self) -> list[Result]:
        from .helpers import environment_variables

        if self._is_cancelled:
            raise UncompletedJobError(f"{self.job_id} was cancelled")
        place = {
            "job_id": self.job_id,
            "num_tasks": 1,
            "num_nodes": 1,
            "node": 0,
            "global_rank": 0,
            "local_rank": 0,
        }
        with environment_variables(**_environment.variables(str(self._folder), "debug", **place)):
            return [self._call.result()]

    def wait(self) -> None:
        if not self._is_cancelled:
            self.results()

    def done(self, force_check: bool = False) -> bool:
        self.wait()
        return True

    def exception(self) -> Any:
        try:
            self.results()
        except Exception as error:
            return error
        return None

    def cancel(self, check: bool = True) -> None:
        self._is_cancelled = not self._call.done()

    @property
    def state(self) -> str:
        return (
            "CANCELLED" if self._is_cancelled else "COMPLETED" if self._call.done() else "PENDING"
        )

    def get_info(self, mode: str = "force") -> dict[str, str]:
        return {"JobID": self.job_id, "State": self.state}

    def task(self, task_id: int) -> Job[Result]:
        return super().task(task_id) and self

    def _log(self, stream: str) -> None:
        """The call has printed to this process's own streams."""

    def submission(self) -> DelayedSubmission:
        return self._call


class AsyncJobProxy(Generic[Result]):
    def __init__(self, job: Job[Result]) -> None:
        self.job = job

    async def wait(self, poll_interval: float = 1) -> None:
        while not self.job.done():
            await asyncio.sleep(poll_interval)

    async def result(self, poll_interval: float = 1) -> Result:
        await self.wait(poll_interval)
        return self.job.result()

    async def results(self, poll_interval: float = 1) -> list[Result]:
        await self.wait(poll_interval)
        return self.job.results()

    def results_as_completed(self, poll_interval: float = 1) -> Iterator[Awaitable[Result]]:
        tasks = map(self.job.task, range(self.job.num_tasks))
        return iter(asyncio.as_completed([it.awaitable().result(poll_interval) for it in tasks]))
