"""Has Lightning save on the run's signal and go on from there, as it does on USR1 under srun.

Its own handler cannot serve. It is off under torchrun's variables, saves in the middle of a step
while other ranks wait in a collective, and requeues a job that is runyard's to requeue.
"""

from __future__ import annotations

import collections
import contextlib
import dis
import functools
import hashlib
import linecache
import os
import re
import signal
import sys
import threading
import traceback
from collections.abc import Callable, Iterator
from types import FrameType
from typing import Any

# In the output folder. Its file is named after a fit, and has the path of that one's checkpoint.
NOTES = ".lightning"
PLAIN = (int, float, str, tuple, list, dict, os.PathLike)
_fits_so_far: collections.Counter[str] = collections.Counter()


def install(package: Any) -> None:
    """A version that lacks one of these names is left as it is."""
    with contextlib.suppress(AttributeError):
        _overlook_a_lone_task(package.trainer.connectors.accelerator_connector.SLURMEnvironment)
    with contextlib.suppress(AttributeError):
        # Lightning would exit with 0, and the unfinished training would count as a success.
        package.utilities.exceptions.SIGTERMException.code = 128 + signal.SIGTERM
        if "RUNYARD_SIGNAL" in os.environ:
            _save_on_signal(package.trainer.connectors, package.loops)


def _overlook_a_lone_task(environment: Any) -> None:
    """As under plain python, Lightning then starts a process for each device."""
    detect = environment.detect

    def is_among_ranks() -> bool:
        return "RANK" in os.environ or os.environ.get("SLURM_NTASKS") != "1"

    environment.detect = staticmethod(lambda: is_among_ranks() and detect())


def _save_on_signal(connectors: Any, loops: Any) -> None:
    checkpoints = connectors.checkpoint_connector._CheckpointConnector
    wrappers: list[tuple[Any, str, Callable[..., Any]]] = [
        (checkpoints, "_parse_ckpt_path", _choose_checkpoint),
        (checkpoints, "_hpc_resume_path", _hide_earlier_saves),
        (connectors.signal_connector._SignalConnector, "register_signal_handlers", _take_signals),
        (loops._TrainingEpochLoop, "on_advance_end", _then_check),
        (loops._FitLoop, "on_advance_end", _then_check),
        (loops._EvaluationLoop, "on_run_start", _count_batches),
        (loops._EvaluationLoop, "_evaluation_step", _check_in_validation),
    ]
    if all(hasattr(owner, name) for owner, name, _ in wrappers):
        for owner, name, wrapper in wrappers:
            _wrap(owner, name, wrapper)


def _wrap(owner: Any, name: str, wrapper: Callable[..., Any]) -> None:
    """`wrapper` gets the plain method first."""
    plain = getattr(owner, name)
    if isinstance(plain, property):
        setattr(owner, name, property(lambda self: wrapper(plain.fget, self)))
    else:
        setattr(owner, name, functools.wraps(plain)(lambda *a, **k: wrapper(plain, *a, **k)))


def place_in_script() -> list[str]:
    """The user's lines that have led here, and the values of the loops around them.

    A count cannot tell two fits apart, since a script may skip those that it has finished.
    """
    place = []
    for frame, number in traceback.walk_stack(sys._getframe(1)):
        file = frame.f_code.co_filename
        if file != __file__ and not re.search(r"^<|/(site|dist)-packages/|/lib/python\d", file):
            values = (repr(value) for value in _loop_values(frame) if isinstance(value, PLAIN))
            place.append(linecache.getline(file, number).strip())
            place += [text for text in values if " at 0x" not in text]
    return place


def _loop_values(frame: FrameType) -> Iterator[object]:
    is_target = False
    for step in dis.get_instructions(frame.f_code):
        if step.opname == "FOR_ITER":
            is_target = step.offset < frame.f_lasti < step.argval
        elif is_target and step.opname.startswith("STORE_"):
            # Python 3.13 joins a store to the next store or load.
            names = step.argval if isinstance(step.argval, tuple) else (step.argval,)
            yield from map(frame.f_locals.get, names[: step.opname.count("STORE_")])
            is_target = "LOAD" not in step.opname
        elif not step.opname.startswith(("UNPACK_", "EXTENDED_ARG")):
            is_target = False


class Fit:
    """One call of `fit`. A script may make several, and each goes on from its own checkpoint."""

    def __init__(self, trainer: Any) -> None:
        model = type(trainer.lightning_module).__qualname__
        identity = repr((str(trainer.default_root_dir), model, place_in_script()))
        kind = hashlib.sha256(os.fsencode(identity)).hexdigest()[:16]
        number = _fits_so_far[kind]
        _fits_so_far[kind] += 1
        self.note = os.path.join(_notes(), f"{kind}.{number}")
        # If the script skips what it has finished, this fit will have that one's number.
        with contextlib.suppress(OSError):
            os.remove(os.path.join(_notes(), f"{kind}.{number - 1}"))
        self.is_resumed = self.is_listening = self.is_signalled = self.has_even_validation = False

    def saved(self) -> str | None:
        with contextlib.suppress(OSError), open(self.note) as file:
            return file.read()
        return None

    def check(self, trainer: Any, prepare: Callable[[], None] = lambda: None) -> None:
        """All ranks call it at the same points, since each gets the signal at another moment."""
        strategy = trainer.strategy
        if not strategy.reduce_boolean_decision(self.is_signalled, all=False):
            return
        prepare()
        # Elsewhere the root may be a pod's own disk, or a project that the next run works in too.
        is_on_slurm = "SLURM_JOB_ID" in os.environ
        folder = trainer.default_root_dir if is_on_slurm else os.environ["RUNYARD_OUTPUT_DIR"]
        path = strategy.broadcast(trainer._checkpoint_connector.hpc_save_path(folder))
        trainer.save_checkpoint(path)
        strategy.checkpoint_io.teardown()  # It waits for an asynchronous save.
        if trainer.is_global_zero:
            os.makedirs(_notes(), exist_ok=True)
            with open(f"{self.note}.draft", "w") as file:
                file.write(path)
                file.flush()
                os.fsync(file.fileno())
            os.replace(file.name, self.note)
            # A later fit's checkpoint has come of this one's earlier result.
            for name in set(os.listdir(_notes())) - {os.path.basename(self.note)}:
                os.remove(os.path.join(_notes(), name))
            print(f"runyard: saved step {trainer.global_step} in {path}", file=sys.stderr)
        strategy.barrier()
        _stop(trainer)


def _notes() -> str:
    return os.path.join(os.environ["RUNYARD_OUTPUT_DIR"], NOTES)


def _stop(trainer: Any) -> None:
    connector = trainer._signal_connector
    connector.received_sigterm = True
    package = sys.modules[type(connector).__module__].pl
    raise package.utilities.exceptions.SIGTERMException


def _listening_fit(trainer: Any) -> Fit | None:
    fit: Fit | None = getattr(trainer, "_runyard_fit", None)
    return fit if fit and fit.is_listening and trainer.state.fn == "fit" else None


def _choose_checkpoint(plain: Any, self: Any, state_fn: Any, given: Any, **rest: Any) -> Any:
    if state_fn != "fit":
        return plain(self, state_fn, given, **rest)
    fit = self.trainer._runyard_fit = Fit(self.trainer)
    saved = fit.saved() if given in (None, "hpc", "last") else None
    path = saved if saved and given == "hpc" else plain(self, state_fn, given, **rest)
    with contextlib.suppress(OSError):
        if saved and (not path or os.path.getmtime(path) < os.path.getmtime(saved)):
            path = saved
    fit.is_resumed = bool(path)
    return path


def _hide_earlier_saves(plain: Any, self: Any) -> Any:
    """On Slurm, Lightning would load them for any later `fit` or `test`, over the final weights."""
    return None if os.path.isdir(_notes()) else plain(self)


def _take_signals(plain: Any, self: Any) -> None:
    trainer, wanted = self.trainer, signal.Signals["SIG" + os.environ["RUNYARD_SIGNAL"]]
    before = {number: signal.getsignal(number) for number in (wanted, signal.SIGTERM)}
    plain(self)
    environment = trainer._accelerator_connector.cluster_environment
    is_main = threading.current_thread() is threading.main_thread()
    is_free = before[wanted] == signal.SIG_DFL and is_main
    is_free = is_free and getattr(environment, "auto_requeue", True)
    fit = getattr(trainer, "_runyard_fit", None)
    is_kept = any(type(it).__module__ == "runyard.lightning" for it in trainer.callbacks)
    if not fit or trainer.state.fn != "fit" or is_kept:
        if is_free and wanted != signal.SIGTERM:
            signal.signal(wanted, lambda *_: _stop(trainer))
        return
    # A script may have its own handler on one rank alone.
    if not trainer.strategy.reduce_boolean_decision(is_free):
        return
    if trainer.strategy.broadcast(fit.is_resumed) != fit.is_resumed:
        raise RuntimeError(
            "only some ranks have found the checkpoint to go on from; "
            "the nodes need an output folder that they share"
        )

    def note_signal(number: int, frame: Any) -> None:
        fit.is_signalled = True
        if callable(scripts_handler := before[signal.Signals(number)]):
            scripts_handler(number, frame)

    # When Slurm preempts a job, its own SIGTERM comes first.
    for number in before:
        signal.signal(number, note_signal)
    fit.is_listening = True


def _then_check(plain: Any, loop: Any, *arguments: Any) -> None:
    plain(loop, *arguments)
    if fit := _listening_fit(loop.trainer):
        fit.check(loop.trainer)


def _count_batches(plain: Any, loop: Any) -> None:
    """Ranks can check after each batch only if all will make the same number."""
    plain(loop)
    if fit := _listening_fit(loop.trainer):
        strategy, loaders = loop.trainer.strategy, loop._combined_loader.flattened
        streams = sys.modules["torch"].utils.data.IterableDataset
        datasets = [getattr(loader, "dataset", None) for loader in loaders]
        is_sure = all(it is not None and not isinstance(it, streams) for it in datasets)
        is_even = strategy.broadcast(loop.max_batches) == loop.max_batches and is_sure
        is_alone = loop.trainer.world_size == 1
        fit.has_even_validation = strategy.reduce_boolean_decision(is_even or is_alone)


def _check_in_validation(plain: Any, loop: Any, *arguments: Any, **named: Any) -> Any:
    def start_again() -> None:
        """By these counts, Lightning resumes with the whole of this validation."""
        loop.batch_progress.reset_on_run()
        total = loop.batch_progress.total
        total.ready = total.started = total.completed + 1
        total.processed = total.completed

    fit = _listening_fit(loop.trainer)
    if fit and fit.has_even_validation and not loop.trainer.sanity_checking:
        fit.check(loop.trainer, start_again)
    return plain(loop, *arguments, **named)
