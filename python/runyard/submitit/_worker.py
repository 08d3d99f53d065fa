"""What a task does around its function: its variables, its log files and its checkpoints."""

from __future__ import annotations

import contextlib
import os
import signal
import subprocess
import sys
import threading
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from .. import _binary
from .._callee import save
from ..client import _call
from . import _environment
from ._environment import JobEnvironment, results_folder
from .core.utils import DelayedSubmission, UncompletedJobError

# In the results: the call to go on with, and why the job is not to go on.
CHECKPOINT, REFUSAL = "checkpoint.pickle", "not-requeued"
# Of an allocation's usable time. An attempt that is ended later has timed out.
LATE = 0.8
# Slurm's own SIGTERM may come this long before the signal that asks for a checkpoint.
SIGNAL_WAIT = 3


@dataclass
class Settings:
    folder: str
    cluster: str
    writes_logs: bool
    stderr_to_stdout: bool
    usable_seconds: float | None
    max_num_timeout: int


def process(settings: Settings, call: DelayedSubmission) -> Any:
    place = describe_place(settings)
    if settings.writes_logs:
        copy_output(place, settings.stderr_to_stdout)
    elif settings.stderr_to_stdout:
        os.dup2(1, 2)
    if (checkpoint := results_folder() / CHECKPOINT).exists():
        call = _call.load(checkpoint)
    requeues = Requeues(settings, call, is_first_task=not place.global_rank)
    # A task that hung could not answer its signal.
    if reason := requeues.refusal():
        raise UncompletedJobError(reason)
    requeues.watch()
    try:
        return call.result()
    except Exception:
        # A late failure is no time-out, unless it comes of the first task's leaving.
        if not requeues.is_signalled:
            requeues.late_mark.unlink(missing_ok=True)
        raise


def describe_place(settings: Settings) -> JobEnvironment:
    known = os.environ
    known.update(
        _environment.variables(
            settings.folder,
            settings.cluster,
            job_id=known["RUNYARD_RUN_ID"],
            num_tasks=known["WORLD_SIZE"],
            num_nodes=known["GROUP_WORLD_SIZE"],
            node=known["GROUP_RANK"],
            global_rank=known["RANK"],
            local_rank=known["LOCAL_RANK"],
        )
    )
    place = JobEnvironment()
    if place.node and not place.local_rank:
        _environment.host_file(place.node).write_text(f"{place.hostname}\n")
    # Many scripts take RANK for an order to start a process group.
    for name in list(known) if place.num_tasks == 1 else ():
        if name in _environment.TORCH_RANKS or name.startswith("TORCHELASTIC_"):
            del known[name]
    return place


def copy_output(place: JobEnvironment, stderr_to_stdout: bool) -> None:
    """To the executor's folder too. Slurm signals every process, and `tee` must outlive that."""
    place.paths.folder.mkdir(parents=True, exist_ok=True)
    for stream, path in enumerate([place.paths.stdout, place.paths.stderr], 1):
        if stream == 2 and stderr_to_stdout:
            path = place.paths.stdout
        source, sink = os.pipe()
        line = 'trap "" TERM INT HUP USR1 USR2; exec 3<&0; tee -a -- "$0" <&3 &'
        subprocess.run(["sh", "-c", line, path], stdin=source, stdout=stream, check=True)
        os.dup2(sink, stream)
        os.close(source)
        os.close(sink)


def checkpoint_method(call: DelayedSubmission) -> Callable[..., Any] | None:
    names = ("__submitit_checkpoint__", "checkpoint")
    return next(filter(None, (getattr(call.function, name, None) for name in names)), None)


def later(seconds: float, action: Callable[[], object]) -> threading.Timer:
    timer = threading.Timer(seconds, action)
    timer.daemon = True
    timer.start()
    return timer


class Requeues:
    """runyard requeues a job after any checkpoint signal, so this ends one that is not to go on."""

    def __init__(self, settings: Settings, call: DelayedSubmission, is_first_task: bool) -> None:
        self.settings, self.call, self.is_first_task = settings, call, is_first_task
        self.folder = results_folder()
        self.late_mark = self.folder / f"attempt{os.environ['RUNYARD_ATTEMPT']}.timeout"
        self.is_signalled = False

    def refusal(self) -> str | None:
        if (self.folder / REFUSAL).exists():
            return (self.folder / REFUSAL).read_text()
        timeouts = len(list(self.folder.glob("*.timeout")))
        if timeouts and not checkpoint_method(self.call):
            return "the job has timed out, and its function has no `checkpoint` method"
        if timeouts > self.settings.max_num_timeout:
            return f"the job has timed out {timeouts} times, which is more than max_num_timeout"
        return None

    def watch(self) -> None:
        before = {
            it: signal.signal(it, handler)
            for it, handler in ((signal.SIGUSR2, self.on_checkpoint), (signal.SIGTERM, self.on_end))
        }
        # A loader's process must end when it is told to.
        os.register_at_fork(after_in_child=lambda: self.give_back(before))
        if self.settings.usable_seconds and self.is_first_task:
            later(self.settings.usable_seconds * LATE, self.late_mark.touch)

    def give_back(self, handlers: dict[signal.Signals, Any]) -> None:
        for number, handler in handlers.items():
            if getattr(signal.getsignal(number), "__self__", None) is self:
                signal.signal(number, handler)

    def on_end(self, *_: object) -> None:
        later(SIGNAL_WAIT, lambda: self.is_signalled or os._exit(128 + signal.SIGTERM))

    def on_checkpoint(self, *_: object) -> None:
        """The other tasks go on meanwhile, since a checkpoint may need them."""
        if self.is_signalled:
            return
        self.is_signalled = True
        saved = self.folder / f"attempt{os.environ['RUNYARD_ATTEMPT']}.saved"
        if not self.is_first_task:
            leave_once_there(saved)
            return
        method, reason = checkpoint_method(self.call), None
        if method:
            next_call = method(*self.call.args, **self.call.kwargs)
            if next_call is None:
                reason = "the job was stopped, and its `checkpoint` method has returned None"
            else:
                function, args, kwargs = next_call.function, next_call.args, next_call.kwargs
                save(self.folder / CHECKPOINT, DelayedSubmission(function, *args, **kwargs))
        if reason := reason or self.refusal():
            (self.folder / REFUSAL).write_text(reason)
            print(reason, file=sys.stderr)
            self.cancel()
        saved.touch()
        sys.exit(128 + signal.SIGUSR2)

    def cancel(self) -> None:
        """Where the record is out of reach, the next attempt fails at its start instead."""
        with contextlib.suppress(Exception):
            _binary.call("cancel", "--force", "--", os.environ["RUNYARD_RUN_ID"], timeout=10)


def leave_once_there(file: Path) -> None:
    if file in file.parent.iterdir():
        os._exit(128 + signal.SIGUSR2)
    later(0.2, lambda: leave_once_there(file))
