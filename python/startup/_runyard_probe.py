"""Tells the agent of each optimizer step. It is imported once the program has imported torch."""

from __future__ import annotations

import contextlib
import fcntl
import functools
import inspect
import itertools
import os
import sys
import time
import weakref
from collections.abc import Callable, Iterator
from types import FrameType
from typing import Any

import _runyard_collectives
import _runyard_slots as at
from _runyard_pauses import watch_pauses
from _runyard_waits import Waits

# An optimizer gives way to another that has made this many steps since its own last one.
IDLE_STEPS = 20
# A program may make a few steps to warm up before it loads its checkpoint.
WARM_UP_STEPS = 10
UNKNOWN = -1


def install(torch: Any) -> None:
    # The variable may have been passed to another machine, and a torch before 2.0 has no hooks.
    with contextlib.suppress(OSError, AttributeError, KeyError):
        Probe(torch, os.environ["RUNYARD_PROBE"]).attach()


def _before_first_call(owner: Any, name: str, action: Callable[..., None]) -> None:
    """It then steps aside, so that it is in no later stack."""
    original = getattr(owner, name)

    @functools.wraps(original)
    def once(*arguments: Any, **named: Any) -> Any:
        if getattr(owner, name) is once:
            setattr(owner, name, original)
        action(*arguments)
        return original(*arguments, **named)

    vars(once)["__signature__"] = inspect.signature(original)
    setattr(owner, name, once)


def _frames() -> Iterator[FrameType]:
    frame: FrameType | None = sys._getframe()
    while frame:
        yield frame
        frame = frame.f_back


def _trainers_counter() -> Callable[[], Any]:
    """Lightning and Transformers count steps themselves, for optimizers with no count too."""
    for frame in _frames():
        package = frame.f_globals.get("__name__", "").partition(".")[0]
        if package in ("lightning", "pytorch_lightning", "transformers"):
            owner = frame.f_locals.get("self")
            for holder in (getattr(owner, "__dict__", {}).get(key) for key in ("trainer", "state")):
                if isinstance(getattr(holder, "global_step", None), int):
                    return weakref.ref(holder)
    return lambda: None


def _size(optimizer: Any) -> int:
    return sum(it.numel() for group in optimizer.param_groups for it in group["params"])


def _check_gpus(torch: Any, optimizer: Any) -> None:
    """Most scripts fall back to the CPU, and would hold their GPUs for days."""
    is_hidden = os.environ.get("CUDA_VISIBLE_DEVICES") in ("", "-1")
    if "RUNYARD_GPUS" not in os.environ or is_hidden:
        return
    parameters = (it for group in optimizer.param_groups for it in group["params"])
    if not all(getattr(it, "is_cpu", False) for it in parameters):
        return
    if not any(getattr(torch, it).is_available() for it in ("cuda", "xpu") if hasattr(torch, it)):
        is_built = torch.version.cuda or getattr(torch.version, "hip", None)
        reason = (
            "check the driver on this node and in the image"
            if is_built
            else "it is a build for CPUs"
        )
        raise RuntimeError(
            f"the job has asked for GPUs, and would train on the CPU, as PyTorch "
            f"{torch.__version__} sees none: {reason}. To train on the CPU, leave out --gpus"
        )


class Probe:
    def __init__(self, torch: Any, path: str) -> None:
        self.torch, self.path = torch, path
        self.file, self.slots = at.attach(path)
        self.has_loaded_weights = self.has_empty_step = self.is_hooked = False
        self.newest_loaded, self.began = 0.0, time.time()
        self.loaded_counts: weakref.WeakKeyDictionary[Any, int] = weakref.WeakKeyDictionary()
        self.seen: weakref.WeakSet[Any] = weakref.WeakSet()
        self.forget()

    def forget(self) -> None:
        """A fork holds neither the lock nor the thread."""
        self.optimizer: Callable[[], Any] = lambda: None
        self.other: Callable[[], Any] = lambda: None
        self.trainer: Callable[[], Any] = lambda: None
        self.waits: Waits | None = None
        self.is_owner = self.is_in_step = self.is_unsure = False
        self.step = self.others = 0
        self.last = self.next_claim = 0.0

    def attach(self) -> None:
        torch = self.torch
        self.hooks = sys.modules["torch.optim.optimizer"]
        self.register_before = self.hooks.register_optimizer_step_pre_hook
        self.slots[at.USES_TORCH] = 1
        os.register_at_fork(after_in_child=self.forget)
        _before_first_call(torch.optim.Optimizer, "__init__", self.on_optimizer)
        _before_first_call(torch.nn.Module, "load_state_dict", self.on_weights)
        open_file = torch.serialization._open_file_like

        def note_and_open(source: Any, mode: str) -> Any:
            if "r" in mode:
                self.on_file(source)
            return open_file(source, mode)

        torch.serialization._open_file_like = note_and_open
        if torch.distributed.is_available():
            groups = torch.distributed.distributed_c10d
            _before_first_call(groups, "rendezvous", self.on_rendezvous)
            _before_first_call(groups, "_update_default_pg", self.on_group)
        check = torch.serialization._check_save_filelike

        def note_and_check(target: Any) -> None:
            path = target if isinstance(target, (str, os.PathLike)) else getattr(target, "name", 0)
            if isinstance(path, (str, os.PathLike)):
                self.on_save(path)
                if os.path.exists(path):
                    self.wait_for_copies()
                    sys.audit("runyard.write", path)
            check(target)

        torch.serialization._check_save_filelike = note_and_check

    def on_save(self, path: Any) -> None:
        """A later attempt's agent looks there for checkpoints."""
        with contextlib.suppress(OSError, ValueError), open(self.path + ".saved", "wb") as file:
            file.write(os.fsencode(os.path.abspath(path)) + b"\0")
        self.slots[at.SAVES] += 1

    def on_rendezvous(self, *_: object) -> None:
        self.slots[at.IS_JOINING] = 1

    def on_group(self, *_: object) -> None:
        self.slots[at.IS_JOINING] = 0
        _runyard_collectives.serve(self.torch._C._distributed_c10d)

    def on_file(self, source: Any) -> None:
        """What `torch.load` reads may be this run's checkpoint, unless it is older than the run."""
        self.has_loaded_weights, written = True, time.time()
        with contextlib.suppress(Exception):
            written = os.stat(source.fileno() if hasattr(source, "fileno") else source).st_mtime
        self.newest_loaded = max(self.newest_loaded, written)
        if self.slots[at.NEWEST_EARLIER_LOADED] < written < self.began:
            self.slots[at.NEWEST_EARLIER_LOADED] = written

    def on_weights(self, *_: object) -> None:
        self.has_loaded_weights = True

    def on_optimizer(self, *_: object) -> None:
        if self.is_hooked:
            return
        self.is_hooked, self.slots[at.HAS_OPTIMIZER] = True, 1
        kind = self.torch.optim.Optimizer
        load = kind.load_state_dict

        @functools.wraps(load)
        def load_state_dict(optimizer: Any, *arguments: Any, **named: Any) -> Any:
            loaded = load(optimizer, *arguments, **named)
            self.on_loaded(optimizer)
            return loaded

        kind.load_state_dict = load_state_dict
        # torch.compile would trace the hooks once, and never run them.
        untraced = getattr(self.torch, "_disable_dynamo", lambda function: function)
        self.register_before(untraced(lambda optimizer, *_: self.before(optimizer)))
        self.hooks.register_optimizer_step_post_hook(
            untraced(lambda optimizer, *_: self.after(optimizer))
        )

    def on_loaded(self, optimizer: Any) -> None:
        """Loading has just waited for the device, so this is when a count on a GPU can be read."""
        with contextlib.suppress(Exception):
            self.loaded_counts[optimizer] = self.count_of(optimizer, may_wait=True)
            if optimizer is self.optimizer() and self.loaded_counts[optimizer] != self.step:
                self.optimizer = lambda: None

    def count_of(self, optimizer: Any, may_wait: bool) -> int:
        states = itertools.islice(optimizer.state.values(), 64)
        counts = [
            holder["step"]
            for holder in [*states, *optimizer.param_groups]
            if isinstance(holder, dict) and "step" in holder
        ]
        if not counts:
            # A restore of kept state says which step it is.
            return int(getattr(optimizer, "_runyard_step", UNKNOWN if optimizer.state else 0))
        if may_wait or all(getattr(count, "is_cpu", True) for count in counts):
            return max(map(int, counts))
        return self.loaded_counts.get(optimizer, UNKNOWN)

    def before(self, optimizer: Any) -> None:
        current = self.optimizer()
        if optimizer is not current:
            is_another = current is not None or self.is_ahead_of_the_usual(optimizer)
            if is_another and not self.has_given_way(optimizer):
                return
            if not self.is_owner:
                _check_gpus(self.torch, optimizer)
            try:
                self.follow(optimizer)
            except Exception:  # An odd optimizer must not end a training.
                self.next_claim = time.monotonic() + 1
            if optimizer is not self.optimizer():
                return
        if self.is_unsure:
            self.slots[at.HAS_BEGUN_AGAIN], self.is_unsure = 0, False
        self.is_in_step, self.others = True, 0
        if self.waits:
            self.waits.on_update()

    def is_ahead_of_the_usual(self, optimizer: Any) -> bool:
        """Of a GAN's optimizers, the one that counted before may be the second after a resume."""
        usual = int(self.slots[at.EARLIER_OPTIMIZER])
        if not usual or self.slots[at.COUNT] or _size(optimizer) == usual:
            return False
        return usual in map(_size, self.loaded_counts)

    def has_given_way(self, other: Any) -> bool:
        """There may be an optimizer for each parameter, so the steps of one other are counted."""
        if other not in self.seen:
            self.seen.add(other)
            # That of a script's next training must not wait, or its steps would pass for lost.
            trainer = _trainers_counter()()
            if trainer is not None and trainer is not self.trainer():
                return True
            # Until the counted one steps again, this may be the next training of a plain loop.
            if not self.slots[at.HAS_BEGUN_AGAIN]:
                self.slots[at.HAS_BEGUN_AGAIN], self.is_unsure = 1, True
        self.slots[at.OTHER_STEPS] += 1
        if not self.others or self.other() is None:
            self.other = weakref.ref(other)
        self.others += other is self.other()
        return self.others > IDLE_STEPS

    def follow(self, optimizer: Any) -> None:
        """Makes it the one whose steps count, unless another process of the worker has one."""
        if time.monotonic() < self.next_claim:
            return
        # Distributed checkpoints make a step that changes nothing, to have a state to load into.
        if any(frame.f_code.co_name == "_init_optim_state" for frame in _frames()):
            self.has_empty_step = True
            return
        slots, self.trainer = self.slots, _trainers_counter()
        trainer = self.trainer()
        base = trainer.global_step if trainer else self.count_of(optimizer, may_wait=False)
        if not self.is_owner:
            fcntl.lockf(self.file, fcntl.LOCK_EX | fcntl.LOCK_NB)
            self.is_owner = True
            watch_pauses(slots)
        if slots[at.COUNT] < WARM_UP_STEPS and self.loaded_counts.get(optimizer):
            slots[at.COUNT] = 0
        if not slots[at.COUNT]:
            slots[at.OPTIMIZER] = 0 if trainer else _size(optimizer)
            slots[at.BASE] = 0 if base == 1 and self.has_empty_step else base
            slots[at.HAS_TRAINER] = trainer is not None
            slots[at.HAS_LOADED_WEIGHTS] = self.has_loaded_weights or "safetensors" in sys.modules
            slots[at.NEWEST_LOADED] = self.newest_loaded
            # Lightning writes its checkpoints through fsspec.
            folder = getattr(getattr(trainer, "checkpoint_callback", None), "dirpath", None)
            if folder:
                self.on_save(os.path.join(folder, "last.ckpt"))
            if not slots[at.BASE]:
                self.wait_for_copies()
        elif base != slots[at.STEP]:
            slots[at.HAS_BEGUN_AGAIN], self.is_unsure = 1, False
            if trainer is None and not self.loaded_counts.get(optimizer):
                base = int(slots[at.STEP]) + self.others - bool(self.others)
        self.step, self.optimizer = max(base, 0), weakref.ref(optimizer)
        distributed = self.torch.distributed
        if distributed.is_available() and distributed.is_initialized():
            slots[at.IS_DISTRIBUTED] = distributed.get_world_size() > 1
        if slots[at.IS_DISTRIBUTED]:
            self.waits = self.waits or Waits(self.torch, slots)
            self.waits.watch(optimizer)

    def wait_for_copies(self) -> None:
        """The agent copies earlier attempts' checkpoints if this one has not read them."""
        if self.slots[at.HOLD]:
            self.slots[at.WAITS_FOR_COPIES] = 1
        while self.slots[at.HOLD]:
            time.sleep(0.01)

    def after(self, optimizer: Any) -> None:
        # A subclass's step may call its parent's, and both have the hooks.
        if not self.is_in_step or optimizer is not self.optimizer():
            return
        self.is_in_step = False
        slots, trainer, now = self.slots, self.trainer(), time.perf_counter()
        self.step = self.step + 1 if trainer is None else trainer.global_step + 1
        count = int(slots[at.COUNT])
        slots[at.LAST_TIME] = time.time()
        place = at.RECENT + 4 * (count % at.RECENT_STEPS)
        if self.last:
            slots[place + at.WHOLE] = now - self.last
        if self.waits:
            self.waits.write(place, count)
        if not count:
            slots[at.FIRST_TIME] = slots[at.LAST_TIME]
        self.last, slots[at.STEP], slots[at.COUNT] = now, self.step, count + 1
