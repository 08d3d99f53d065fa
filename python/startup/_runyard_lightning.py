"""Has Lightning save on the run's signal and go on from there, as it does on USR1 under srun.

Its own handler cannot serve. It is off under torchrun's variables, saves in the middle of a step
while other ranks wait in a collective, and requeues a job that is runyard's to requeue.
"""

from __future__ import annotations

import ast
import contextlib
import dis
import functools
import hashlib
import inspect
import itertools
import json
import linecache
import os
import re
import signal
import sys
import threading
import traceback
from collections.abc import Callable, Iterator, Mapping
from types import FrameType
from typing import Any, NamedTuple

# In the output folder. It has a file of notes for each group of workers that train together.
NOTES = ".lightning"
PLAIN = (int, float, str, tuple, list, dict, os.PathLike)
LOOPS = (ast.For, ast.While, ast.ListComp, ast.DictComp, ast.GeneratorExp, ast.Lambda)
NOT_SHARED = (
    "only some ranks have found the checkpoint to go on from; "
    "the nodes need an output folder that they share"
)
ADVICE = "have the script skip the fits that it has finished"
_fits_so_far: list[Identity] = []
_finished: dict[str, list[Note]] = {}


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
        (checkpoints, "_parse_ckpt_path", _begin_fit),
        (checkpoints, "_restore_modules_and_callbacks", _restore),
        (checkpoints, "_hpc_resume_path", _hide_earlier_saves),
        (connectors.signal_connector._SignalConnector, "register_signal_handlers", _take_signals),
        (loops._TrainingEpochLoop, "on_advance_end", _check_after_batch),
        (loops._FitLoop, "on_advance_end", _check_after_epoch),
        (loops._FitLoop, "run", _then_finish),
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


def _users_frames() -> Iterator[FrameType]:
    for frame, _ in traceback.walk_stack(sys._getframe(1)):
        file = frame.f_code.co_filename
        if file != __file__ and not re.search(r"^<|/(site|dist)-packages/|/lib/python\d", file):
            yield frame


def _is_in_loop(frame: FrameType) -> bool:
    try:
        tree = ast.parse("".join(linecache.getlines(frame.f_code.co_filename)))
    except (SyntaxError, ValueError):
        return True
    loops = [it for it in ast.walk(tree) if isinstance(it, LOOPS)]
    return any(it.lineno <= frame.f_lineno <= (it.end_lineno or 0) for it in loops)


def _arguments(frame: FrameType) -> list[object]:
    found = inspect.getargvalues(frame)
    return [found.locals.get(name or "") for name in (*found.args, found.varargs, found.keywords)]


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


def _describe(value: Any, depth: int = 5) -> object:
    """A sample of the value, without what looks like a time or an id and so changes each attempt.

    It only reads attributes: to load an item of a data set could use up random numbers.
    """
    if isinstance(value, (str, os.PathLike)):
        return str(value) if len(re.findall(r"\d", str(value))) < 5 else None
    if isinstance(value, (int, float, range)):
        return None if isinstance(value, float) and value > 1e9 else repr(value)
    with contextlib.suppress(Exception):
        package = type(value).__module__.partition(".")[0]
        if package == "pandas":
            return value.shape, _describe(value.index[:4096].to_numpy())
        if package in ("numpy", "torch") and hasattr(value, "shape"):
            if getattr(value, "requires_grad", False):
                return value.shape
            rows = value[:: len(value) // 64 + 1] if value.shape else value
            items = rows.reshape(-1)
            return value.shape, _describe(items[:: len(items) // 64 + 1].tolist())
        if not depth or type(value).__name__ == "Trainer" or inspect.ismodule(value):
            return None
        if inspect.isroutine(value) or inspect.isclass(value):
            return value.__qualname__
        if package == "omegaconf":
            value = sys.modules[package].OmegaConf.to_container(value)
        if isinstance(value, (list, tuple)):
            return len(value), [_describe(it, depth - 1) for it in value[:: len(value) // 64 + 1]]
        if not isinstance(value, Mapping):
            public = {name: it for name, it in vars(value).items() if not name.startswith("_")}
            return type(value).__qualname__, _describe(public, depth)
        pairs = itertools.islice(value.items(), 256)
        return sorted(repr((_describe(key, 0), _describe(it, depth - 1))) for key, it in pairs)
    return None


def _hash(*parts: object) -> str:
    return hashlib.sha256(ascii(parts).encode()).hexdigest()[:16]


class Identity(NamedTuple):
    """Each field covers the one before it. A count will not do, since a script may skip fits."""

    call: str
    settings: str
    inputs: str


def identify(root: str, model: Any, data: object) -> Identity:
    frames = list(_users_frames())
    lines = [linecache.getline(it.f_code.co_filename, it.f_lineno).strip() for it in frames]
    values = [value for frame in frames for value in _loop_values(frame)]
    texts = [repr(value) for value in values if isinstance(value, PLAIN)]
    call = _hash(type(model).__qualname__, lines)
    hyperparameters = _describe(getattr(model, "hparams", None))
    settings = _hash(call, root, [it for it in texts if " at 0x" not in it], hyperparameters)
    inputs = [model, data, *values, *(it for frame in frames for it in _arguments(frame))]
    return Identity(call, settings, _hash(settings, *map(_describe, inputs)))


class Note(NamedTuple):
    """Says whose a checkpoint is."""

    path: str
    settings: str
    inputs: str
    earlier: list[str]  # The inputs of the fits that its attempt had made before.
    is_first: bool  # Of those from its line.
    is_sequel: bool  # Its model had been through another fit.
    is_finished: bool = False


class Notes:
    """Chooses the checkpoint of one fit, and keeps those that other fits can still use."""

    def __init__(
        self, file: str, identity: Identity, before: list[Identity], is_sequel: bool
    ) -> None:
        self.file, earlier = file, [it.inputs for it in before]
        is_first = all(it.call != identity.call for it in before)
        self.own = Note("", identity.settings, identity.inputs, earlier, is_first, is_sequel)
        self.is_twin = identity.inputs in earlier
        notes = []
        with contextlib.suppress(FileNotFoundError), open(file) as text:
            notes = [Note(*fields) for fields in json.load(text)]
        self.had_unfinished = any(not it.is_finished for it in notes)
        found = next(filter(self._is_own, notes), None)
        if found:
            self.own = self.own._replace(path=found.path)
        notes = [it for it in notes if it is not found and it.inputs != identity.inputs]
        so_far = [*earlier, identity.inputs]
        self.past = [it for it in _finished.get(file, []) if it.inputs != identity.inputs]
        self.later = [
            it
            for it in notes
            if it.earlier[: len(so_far)] == so_far
            or not (it.is_finished or it.inputs in earlier or (found and found.earlier != earlier))
        ]
        if self.is_twin:
            self._write(self.later)

    def _is_own(self, note: Note) -> bool:
        own = self.own
        if self.is_twin:
            return False
        if note.is_finished:
            return note.inputs == own.inputs and note.earlier == own.earlier
        # A script comes to the unfinished fit before those that follow it.
        is_first = note.is_first and own.is_first and note.settings == own.settings
        return is_first or note.inputs == own.inputs

    def _ahead(self) -> list[Note]:
        return [it for it in self.later if len(it.earlier) > len(self.own.earlier)]

    def save(self, path: str) -> None:
        if self.is_twin:
            self._write(self._ahead())
            _say(
                "only its order tells this fit from an earlier one, so it will start afresh, "
                f"and the run may never end; {ADVICE}, or give each its own default_root_dir"
            )
            return
        # A sequel's checkpoint has come of this fit's earlier result.
        kept = [it for it in self._ahead() if not it.is_sequel]
        if kept != self._ahead():
            _say(f"a later fit of the same model will start afresh; to keep its progress, {ADVICE}")
        self._write([*self.past, self.own._replace(path=path), *kept])

    def finish(self, is_in_loop: bool) -> None:
        """A script that skips nothing makes this fit again, and can begin at its checkpoint."""
        own = [self.own._replace(is_finished=True)] if self.own.path else []
        _finished[self.file] = past = self.past + own
        # With no unfinished fit to come to first, the loop's next fit could pass for this one.
        is_safe = not is_in_loop or any(not it.is_finished for it in self._ahead())
        pending = [it for it in self.later if is_safe or not it.is_finished]
        self._write((past if is_safe else []) + pending)

    def _write(self, notes: list[Note]) -> None:
        if not notes and not os.path.exists(self.file):
            return
        os.makedirs(os.path.dirname(self.file), exist_ok=True)
        with open(f"{self.file}.draft", "w") as draft:
            json.dump(notes, draft)
            draft.flush()
            os.fsync(draft.fileno())
        os.replace(draft.name, self.file)


def _say(text: str) -> None:
    print(f"runyard: {text}", file=sys.stderr)


def _group(trainer: Any) -> str:
    """Names a worker that trains apart from the others. It is empty for the first and for all."""
    environment = type(trainer._accelerator_connector.cluster_environment).__name__
    has_own_ranks = environment == "LightningEnvironment" and "RANK" not in os.environ
    if trainer.world_size > 1 and not (has_own_ranks and trainer.num_nodes == 1):
        return ""
    worker = os.environ.get("RUNYARD_RANK", "0")
    rank = os.environ.get("RANK", worker)
    name = f"rank-{worker}" if rank == worker else f"rank-{worker}-{rank}"
    return "" if name == "rank-0" else name


class Fit:
    """One call of `fit`. A script may make several, and each goes on from its own checkpoint."""

    notes: Notes  # Rank 0 alone has them, since the ranks' inputs may differ.

    def __init__(self, trainer: Any, given: Any) -> None:
        model, self.given = trainer.lightning_module, given
        data = trainer.fit_loop._data_source.instance
        limits = (trainer.max_epochs, trainer.max_steps)
        self.identity = identify(str(trainer.default_root_dir), model, (data, limits))
        self.is_in_loop = any(map(_is_in_loop, _users_frames()))
        self.is_sequel = getattr(model, "_runyard_was_fitted", False)
        model._runyard_was_fitted = True
        self.lightnings_choice: Callable[[], Any] | None = None
        self.is_resumed = self.is_listening = self.is_signalled = self.has_even_validation = False

    def choose(self, trainer: Any, path: Any) -> Any:
        """Returns a checkpoint to load in place of `path`, if there is one."""
        file = os.path.join(_notes(), f"{_group(trainer) or 'fits'}.json")
        notes = self.notes = Notes(file, self.identity, _fits_so_far, self.is_sequel)
        if self.given not in (None, "hpc", "last"):
            return None
        saved = notes.own.path
        with contextlib.suppress(OSError):
            if saved and (not path or os.path.getmtime(path) < os.path.getmtime(saved)):
                return saved
        if notes.had_unfinished and not path:
            _say("this fit starts afresh, since no checkpoint is known to be its own")
        return self.lightnings_choice() if self.lightnings_choice else None

    def check(self, trainer: Any, prepare: Callable[[], None] = lambda: None) -> None:
        """All ranks call it at the same points, since each gets the signal at another moment."""
        strategy = trainer.strategy
        if not strategy.reduce_boolean_decision(self.is_signalled, all=False):
            return
        prepare()
        # Elsewhere the root may be a pod's own disk, or a project that the next run works in too.
        is_on_slurm = "SLURM_JOB_ID" in os.environ
        folder = trainer.default_root_dir if is_on_slurm else os.environ["RUNYARD_OUTPUT_DIR"]
        if group := _group(trainer):
            folder = os.path.join(folder, group)
        path = strategy.broadcast(trainer._checkpoint_connector.hpc_save_path(folder))
        trainer.save_checkpoint(path)
        strategy.checkpoint_io.teardown()  # It waits for an asynchronous save.
        if trainer.is_global_zero:
            os.makedirs(_notes(), exist_ok=True)
            self.notes.save(path)
            _say(f"saved step {trainer.global_step} in {path}")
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


def _begin_fit(plain: Any, self: Any, state_fn: Any, given: Any, **rest: Any) -> Any:
    choose = functools.partial(plain, self, state_fn, given, **rest)
    if state_fn != "fit":
        return choose()
    fit = self.trainer._runyard_fit = Fit(self.trainer, given)
    if given != "hpc":
        return choose()
    fit.lightnings_choice = choose  # It fails if it sees no checkpoint, so it comes second.
    return None


def _restore(plain: Any, self: Any, path: Any = None, *arguments: Any, **named: Any) -> Any:
    """The ranks are connected by now, so one can choose for all."""
    trainer = self.trainer
    fit = getattr(trainer, "_runyard_fit", None)
    if fit and trainer.state.fn == "fit":
        chosen = fit.choose(trainer, path) if trainer.is_global_zero else None
        _fits_so_far.append(fit.identity)
        fit.lightnings_choice = None
        if chosen := trainer.strategy.broadcast(chosen):
            path = self._ckpt_path = chosen
            is_seen = "://" in str(path) or os.path.exists(path)
            if trainer.strategy.reduce_boolean_decision(is_seen, all=False) and not is_seen:
                raise RuntimeError(NOT_SHARED)
        fit.is_resumed = bool(path)
    return plain(self, path, *arguments, **named)


def _then_finish(plain: Any, loop: Any) -> None:
    plain(loop)
    fit = getattr(loop.trainer, "_runyard_fit", None)
    if fit and hasattr(fit, "notes"):
        fit.notes.finish(fit.is_in_loop)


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
        raise RuntimeError(NOT_SHARED)

    def note_signal(number: int, frame: Any) -> None:
        fit.is_signalled = True
        if callable(scripts_handler := before[signal.Signals(number)]):
            scripts_handler(number, frame)

    # When Slurm preempts a job, its own SIGTERM comes first.
    for number in before:
        signal.signal(number, note_signal)
    fit.is_listening = True


def _check_after_batch(plain: Any, loop: Any, *arguments: Any) -> None:
    """From a save after an epoch's last batch, Lightning would make one batch too many."""
    plain(loop, *arguments)
    fit = _listening_fit(loop.trainer)
    if fit and not loop._is_training_done:
        fit.check(loop.trainer)


def _check_after_epoch(plain: Any, loop: Any) -> None:
    def begin_next_epoch() -> None:
        """With `max_steps`, Lightning would go on counting the batches of the last one."""
        loop.epoch_loop.batch_progress.reset_on_run()

    plain(loop)
    if fit := _listening_fit(loop.trainer):
        fit.check(loop.trainer, begin_next_epoch)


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
