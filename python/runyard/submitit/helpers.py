"""What `submitit.helpers` has."""

from __future__ import annotations

import contextlib
import os
import shutil
import subprocess
import sys
import threading
import time
from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping, Sequence
from fnmatch import fnmatch
from pathlib import Path
from typing import IO, Any, TypeVar

from ._environment import TORCH_RANKS, JobEnvironment
from ._jobs import Job
from .core.utils import DelayedSubmission as DelayedSubmission
from .core.utils import FailedJobError

Result = TypeVar("Result")


class Checkpointable:
    """A callable that keeps its attributes over a preemption or a time-out."""

    def checkpoint(self, *args: Any, **kwargs: Any) -> DelayedSubmission:
        return DelayedSubmission(self, *args, **kwargs)  # type: ignore[arg-type]


class FunctionSequence(Checkpointable):
    """Makes calls one after another. After a checkpoint, those that are done are not made again."""

    def __init__(self, verbose: bool = False) -> None:
        self.verbose = verbose
        self.delayed_functions: list[DelayedSubmission] = []

    def add(self, function: Callable[..., Any], /, *args: Any, **kwargs: Any) -> None:
        self.delayed_functions.append(DelayedSubmission(function, *args, **kwargs))

    def __len__(self) -> int:
        return len(self.delayed_functions)

    def __iter__(self) -> Iterator[DelayedSubmission]:
        return iter(self.delayed_functions)

    def __call__(self) -> list[Any]:
        if self.verbose:
            print(f"{sum(it.done() for it in self)} of {len(self)} calls are done")
        return [it.result() for it in self]


class CommandFunction:
    """Runs a command with any further arguments, and returns its stdout."""

    def __init__(
        self,
        command: list[str],
        verbose: bool = True,
        cwd: str | os.PathLike[str] | None = None,
        env: Mapping[str, str] | None = None,
    ) -> None:
        if not isinstance(command, list):
            raise TypeError("give the command as a list of its words")
        self.command, self.verbose, self.cwd, self.env = command, verbose, cwd, env

    def __call__(self, *args: Any, **kwargs: Any) -> str:
        words = [*self.command, *map(str, args), *(f"--{name}={it}" for name, it in kwargs.items())]
        out: list[str] = []
        errors: list[str] = []
        pipes: dict[str, Any] = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE}
        with subprocess.Popen(
            words, cwd=self.cwd, env=self.env, errors="replace", **pipes
        ) as child:
            reader = threading.Thread(
                target=self._read, args=(child.stderr, errors, sys.stderr), daemon=True
            )
            reader.start()
            try:
                self._read(child.stdout, out, sys.stdout)
            except BaseException:
                # A checkpoint ends the worker, which must not wait for the command.
                child.kill()
                raise
            reader.join()
        stdout, stderr = "".join(out).strip(), "".join(errors).strip()
        if child.returncode:
            cause = subprocess.CalledProcessError(child.returncode, words, stdout, stderr)
            raise FailedJobError(stderr) from cause
        return stdout

    def _read(self, pipe: IO[str] | None, lines: list[str], echo: IO[str]) -> None:
        for line in pipe or ():
            lines.append(line)
            if self.verbose:
                print(line, end="", file=echo, flush=True)


class TorchDistributedEnvironment:
    """The values that `init_process_group` reads."""

    def __init__(self) -> None:
        job = JobEnvironment()
        self.master_addr = os.environ.get("MASTER_ADDR", "127.0.0.1")
        self.master_port = int(os.environ.get("MASTER_PORT", 29500))
        self.rank, self.world_size, self.local_rank = job.global_rank, job.num_tasks, job.local_rank
        self.local_world_size = job.num_tasks // job.num_nodes

    def export(
        self, set_cuda_visible_devices: bool = True, overwrite: bool = False
    ) -> TorchDistributedEnvironment:
        """The variables that are set already have these values, so `overwrite` changes nothing."""
        for name in ("MASTER_ADDR", "MASTER_PORT", *TORCH_RANKS):
            os.environ[name] = str(getattr(self, name.lower()))
        if set_cuda_visible_devices:
            granted = os.environ.get("CUDA_VISIBLE_DEVICES")
            devices = range(self.local_world_size) if granted is None else granted.split(",")
            os.environ["CUDA_VISIBLE_DEVICES"] = str(devices[self.local_rank % len(devices)])
        return self


class RsyncSnapshot:
    """Inside it, the current folder is a copy of the files that git tracks."""

    def __init__(
        self,
        snapshot_dir: str | os.PathLike[str],
        root_dir: str | os.PathLike[str] | None = None,
        with_submodules: bool = False,
        exclude: Sequence[str] = (),
        include: Sequence[str] = (),
    ) -> None:
        self.snapshot_dir = Path(snapshot_dir).absolute()
        self.root_dir = Path(root_dir or _git(Path(), "rev-parse", "--show-toplevel").strip())
        self.with_submodules, self.exclude, self.include = with_submodules, exclude, include

    def __enter__(self) -> None:
        root, copy = self.root_dir.absolute(), self.snapshot_dir
        if not copy.exists():
            _git(root, "clone", "-q", "--no-checkout", "--depth=2", root.as_uri(), str(copy))
            _git(copy, "reset", "-q")
        tracked = _git(root, "ls-files", "-z", *["--recurse-submodules"] * self.with_submodules)
        for name in filter(None, [*tracked.split("\0"), *self.include]):
            parts = [name, *Path(name).parts]
            if any(fnmatch(part, it.strip("/")) for part in parts for it in self.exclude):
                continue
            if (root / name).is_file() or (root / name).is_symlink():
                (copy / name).parent.mkdir(parents=True, exist_ok=True)
                (copy / name).unlink(missing_ok=True)
                shutil.copy2(root / name, copy / name, follow_symlinks=False)
            elif name in self.include:
                shutil.copytree(root / name, copy / name, symlinks=True, dirs_exist_ok=True)
        self.original_dir = Path.cwd()
        os.chdir(copy)

    def __exit__(self, *_: object) -> None:
        os.chdir(self.original_dir)


def _git(folder: Path, *arguments: str) -> str:
    return os.fsdecode(subprocess.check_output(["git", *arguments], cwd=folder))


def as_completed(
    jobs: Sequence[Job[Result]], timeout: float | None = None, poll_frequency: float = 1
) -> Iterator[Job[Result]]:
    began, waiting = time.monotonic(), dict(enumerate(jobs))
    while True:
        yield from (waiting.pop(at) for at, job in list(waiting.items()) if job.done())
        if not waiting:
            return
        if timeout is not None and time.monotonic() - began > timeout:
            raise TimeoutError(f"{len(waiting)} jobs have not ended after {timeout} s")
        time.sleep(poll_frequency)


def _print_counts(began: float, count: int, states: Mapping[str, set[int]]) -> None:
    counts = ", ".join(f"{len(it)} {state.lower()}" for state, it in sorted(states.items()) if it)
    print(f"of {count} jobs, after {(time.time() - began) / 60:.0f} minutes: {counts}", flush=True)


def monitor_jobs(
    jobs: Sequence[Job[Any]],
    poll_frequency: float = 30,
    test_mode: bool = False,
    custom_logging: Callable[[float, int, dict[str, set[int]]], None] = _print_counts,
) -> None:
    """Prints how many jobs are in each state, until all have ended."""
    began = time.time()
    while True:
        states: dict[str, set[int]] = defaultdict(set)
        for index, job in enumerate(jobs):
            for state in {job.state, *["DONE"] * job.done()}:
                states[state].add(index)
        if len(states["DONE"]) == len(jobs):
            _print_counts(began, len(jobs), states)
            return
        custom_logging(began, len(jobs), states)
        time.sleep(poll_frequency)


@contextlib.contextmanager
def _changing(changes: Mapping[str, str | None]) -> Iterator[None]:
    def apply(values: Mapping[str, str | None]) -> None:
        for name, value in values.items():
            os.environ.pop(name, None)
            os.environ.update({} if value is None else {name: value})

    before = {name: os.environ.get(name) for name in changes}
    apply(changes)
    try:
        yield
    finally:
        apply(before)


def environment_variables(**values: object) -> contextlib.AbstractContextManager[None]:
    return _changing({name: str(value) for name, value in values.items()})


def clean_env(extra_names: Sequence[str] = ()) -> contextlib.AbstractContextManager[None]:
    """Hides the variables that describe this job, for a job that submits another."""
    prefixes = ("SLURM_", "SLURMD_", "SRUN_", "SBATCH_", "SUBMITIT_")
    names = [name for name in os.environ if name.startswith(prefixes) and name != "SLURM_CONF"]
    return _changing(
        dict.fromkeys([*names, "MASTER_ADDR", "MASTER_PORT", *TORCH_RANKS, *extra_names])
    )
