"""Submits calls: one as a run, and several as a sweep."""

from __future__ import annotations

import contextlib
import os
import shutil
import tempfile
import uuid
import warnings
from collections.abc import Callable, Iterable, Iterator, Sequence
from pathlib import Path
from typing import Any, TypeVar

from .. import _binary
from .._errors import Error
from ..client import _call, _job, _submit
from ..client._site import site
from . import _parameters, _worker
from ._environment import ARRAY_ID, ARRAY_INDEX
from ._jobs import DebugJob, Job, Statuses
from .core.utils import DelayedSubmission, FailedSubmissionError

Result = TypeVar("Result")


class Executor:
    """`cluster` is a backend's name, or `debug` to make each call in this process."""

    def __init__(
        self, folder: str | os.PathLike[str], cluster: str | None = None, **parameters: Any
    ) -> None:
        self.folder, self.cluster = Path(folder).expanduser().absolute(), cluster or self.which()
        self.parameters: dict[str, Any] = {}
        self._batch: list[tuple[Job[Any], DelayedSubmission]] | None = None
        self.update_parameters(**parameters)

    @staticmethod
    def which() -> str:
        """The backend that RUNYARD_BACKEND or the team file names, or else Slurm if it is here."""
        if named := os.environ.get("RUNYARD_BACKEND"):
            return named
        backend = site().backend
        return "slurm" if backend == "local" and shutil.which("srun") else backend

    def update_parameters(self, **parameters: Any) -> None:
        if self._batch is not None:
            raise RuntimeError("the jobs of a batch have the same parameters; set them before it")
        self.parameters.update(_parameters.for_cluster(parameters, self.cluster))

    def submit(self, function: Callable[..., Result], /, *args: Any, **kwargs: Any) -> Job[Result]:
        call = DelayedSubmission(function, *args, **kwargs)
        if self._batch is None or self.cluster == "debug":
            return self._start([call])[0]
        job: Job[Result] = Job.unsubmitted(self._on_early_use)
        self._batch.append((job, call))
        return job

    def map_array(
        self, function: Callable[..., Result], *iterables: Iterable[Any]
    ) -> list[Job[Result]]:
        return self._start([DelayedSubmission(function, *args) for args in zip(*iterables)])

    def submit_array(self, functions: Sequence[Callable[[], Result]]) -> list[Job[Result]]:
        return self._start([DelayedSubmission(function) for function in functions])

    def map(self, function: Callable[..., Result], *iterables: Iterable[Any]) -> Iterator[Result]:
        return (job.result() for job in self.map_array(function, *iterables))

    @contextlib.contextmanager
    def batch(self, allow_implicit_submissions: bool = False) -> Iterator[None]:
        """What is submitted inside becomes one array at the end, unless an exception comes."""
        if self._batch is not None:
            raise RuntimeError("a batch cannot be inside another")
        self._batch, self._allows_early_use = [], allow_implicit_submissions
        try:
            yield
            self._start_batch()
        finally:
            self._batch = None

    def _on_early_use(self) -> None:
        if self._batch is None or not self._allows_early_use:
            raise AttributeError("a job of a batch can be used once that batch has been submitted")
        self._start_batch()

    def _start_batch(self) -> None:
        if self._batch:
            (waiting, calls), self._batch = zip(*self._batch), []
            for job, started in zip(waiting, self._start(calls)):
                job.become(started)

    def _start(self, calls: Sequence[DelayedSubmission]) -> list[Job[Any]]:
        if not calls:
            warnings.warn("there are no jobs in this array", stacklevel=3)
            return []
        if self.cluster == "debug":
            return [DebugJob(self.folder, call) for call in calls]
        parameters = _parameters.Parameters(self.parameters, self.cluster)
        keys, array = parameters.keys(), uuid.uuid4().hex[:12] if len(calls) > 1 else ""
        # As with submitit, a job works in the current folder. A container does not have that.
        keys.setdefault("in_place", not keys.get("image") and self.cluster in self._native())
        keys["name"] = keys["name"] or _submit.name_of(calls[0].function)
        keys["env"][ARRAY_ID] = array
        settings = _worker.Settings(
            folder=str(self.folder),
            cluster=self.cluster,
            writes_logs=keys["in_place"],
            stderr_to_stdout=self.parameters.get("stderr_to_stdout", False),
            usable_seconds=parameters.seconds and parameters.seconds - parameters.grace,
            max_num_timeout=self.parameters.get("max_num_timeout", _parameters.MAX_NUM_TIMEOUT),
        )
        try:
            owner, runs = self._send(keys, settings, calls)
        except Error as error:
            raise FailedSubmissionError(str(error)) from None
        statuses, tasks = Statuses(owner), range((keys["nodes"] or 1) * keys["procs"])
        places = [(array, index) if array else None for index in range(len(runs))]
        return [Job(self.folder, run, tasks, statuses, it) for run, it in zip(runs, places)]

    @staticmethod
    def _native() -> set[str]:
        """The backends whose workers can be processes in this machine's folders."""
        backends = _binary.answer(_binary.call("backends", "--json"))
        able = ((it["name"], it["capabilities"]) for it in backends if it.get("capabilities"))
        return {name for name, it in able if it["shared_folder"] and it["images"] != "required"}

    def _send(
        self, keys: dict[str, Any], settings: _worker.Settings, calls: Sequence[DelayedSubmission]
    ) -> tuple[str, list[str]]:
        """Returns the id of the run or the sweep, and of each call's run."""
        options, flags = keys.pop("options"), [f"--backend={self.cluster}"]
        job = _job.with_options(_job.Job(_call.COMMAND, **keys), options, self.cluster, None)
        with tempfile.TemporaryDirectory(prefix="runyard-") as folder:
            rest = _call.shared_rest(keys, is_whole=True) if len(calls) > 1 else None
            for index, call in enumerate(calls):
                file = Path(folder, f"{index}.zip")
                _call.pack(file, _worker.process, (settings, call), {}, keys, rest)
            if len(calls) == 1:
                run = _submit.start(
                    "run", job, [*flags, f"--call={folder}/0.zip"], _call.environment()
                )
                return run["id"], [run["id"]]
            limit = self.parameters.get("array_parallelism")
            if limit or self.cluster == "slurm":
                flags.append(f"--max-parallel={limit or _parameters.ARRAY_PARALLELISM}")
            grid = {"index": list(range(len(calls)))}
            job = job.replace(grid=grid, env={**keys["env"], ARRAY_INDEX: "{index}"})
            sweep = _submit.start("sweep", job, [*flags, f"--call={folder}"], _call.environment())
        if any(point["state"] == "unsubmitted" for point in sweep["points"]):
            _binary.call("cancel", "--force", "--", sweep["id"])
            raise Error("the cluster has not taken all jobs of the array, so it is cancelled")
        return sweep["id"], [point["id"] for point in sweep["points"]]


class AutoExecutor(Executor):
    """It takes Slurm where that is installed, and this machine otherwise."""


class SlurmExecutor(Executor):
    def __init__(self, folder: str | os.PathLike[str], **parameters: Any) -> None:
        super().__init__(folder, "slurm", **parameters)


class LocalExecutor(Executor):
    def __init__(self, folder: str | os.PathLike[str], **parameters: Any) -> None:
        super().__init__(folder, "local", **parameters)

    def update_parameters(self, **parameters: Any) -> None:
        own = _parameters.BY_PREFIX["local"]
        named = {f"local_{name}" if name in own else name: it for name, it in parameters.items()}
        super().update_parameters(**named)


class DebugExecutor(Executor):
    def __init__(self, folder: str | os.PathLike[str]) -> None:
        super().__init__(folder, "debug")
