"""The callback that keeps the state of Transformers' Trainer."""

from __future__ import annotations

from typing import Any

from transformers.trainer import Trainer
from transformers.trainer_callback import CallbackHandler, TrainerCallback

from .state._session import agent_socket
from .trainers._training import is_asked_for, refuse, script, wrap
from .trainers._transformers import Train, check, whole_checkpoint

__all__ = ["KeepState"]

# No callback can say where the loop begins, or is called once a step's checkpoint is written.
HOOKS = ("_init_training_state", "_run_epoch", "_finalize_training", "get_resumed_dataloader")
_HAS_HOOKS = all(hasattr(Trainer, name) for name in HOOKS)
_trains: dict[int, Train] = {}


class KeepState(TrainerCallback):  # type: ignore[misc]
    """After a fault, `train` goes on from the last finished step. Outside runyard it does nothing.

    trainer = Trainer(model, args, callbacks=[runyard.transformers.KeepState()])
    """

    def on_train_begin(self, args: Any, state: Any, control: Any, **_: Any) -> None:
        if agent_socket() and not any(it.trainer.state is state for it in _trains.values()):
            raise refuse("a Trainer that has a training loop of its own")

    def on_save(self, args: Any, state: Any, control: Any, **_: Any) -> None:
        for train in _trains.values():
            train.has_saved |= train.trainer.state is state


def _is_kept(trainer: Any) -> bool:
    callbacks = trainer.callback_handler.callbacks
    return bool(agent_socket()) and any(isinstance(it, KeepState) for it in callbacks)


@wrap(Trainer, "train")
def _train(plain: Any, self: Any, *arguments: Any, **named: Any) -> Any:
    if is_asked_for() and agent_socket() and not _is_kept(self):
        self.add_callback(KeepState())
    if not _is_kept(self):
        return plain(self, *arguments, **named)
    if not _HAS_HOOKS:
        raise refuse("the Trainer of this version of Transformers; 5.27 is known to work")
    check(self)
    asked = arguments[0] if arguments else named.get("resume_from_checkpoint")
    if asked and script().saved:
        whole = whole_checkpoint(asked, self.args.output_dir)
        arguments, named = (
            ((whole, *arguments[1:]), named)
            if arguments
            else ((), {**named, "resume_from_checkpoint": whole})
        )
    is_finished = False
    try:
        result, is_finished = plain(self, *arguments, **named), True
        return result
    finally:
        if train := _trains.pop(id(self), None):
            train.training.end(is_finished)


def _watch() -> None:
    @wrap(Trainer, "_init_training_state")
    def find_place(
        plain: Any, self: Any, steps: int, per_epoch: int, epochs: int, *rest: Any
    ) -> Any:
        own = plain(self, steps, per_epoch, epochs, *rest)
        if not _is_kept(self):
            return own
        train = _trains[id(self)] = Train(self, per_epoch, epochs, own)
        return train.epoch, train.batches

    @wrap(CallbackHandler, "on_train_begin")
    def begin(plain: Any, self: Any, *arguments: Any, **named: Any) -> Any:
        control = plain(self, *arguments, **named)
        for train in _trains.values():
            if train.trainer.callback_handler is self:
                train.begin()
        return control

    @wrap(Trainer, "_evaluate")
    def evaluate(plain: Any, self: Any, *arguments: Any, **named: Any) -> Any:
        train = _trains.get(id(self))
        # Only `eval_on_start` skips the scheduler, and the first attempt has done that.
        if train and train.is_restored and named.get("skip_scheduler"):
            return {}
        return plain(self, *arguments, **named)

    @wrap(Trainer, "_run_epoch")
    def run_epoch(plain: Any, self: Any, *arguments: Any, **named: Any) -> Any:
        train = _trains.get(id(self))
        if train and arguments:
            raise refuse("a Trainer that has a training loop of its own")
        return train.run_epoch(plain, **named) if train else plain(self, *arguments, **named)

    @wrap(Trainer, "_finalize_training")
    def finalize(plain: Any, self: Any, trial: Any, samples: int, start_time: float) -> Any:
        if train := _trains.get(id(self)):
            train.finish()
            start_time -= train.seconds_before
        return plain(self, trial, samples, start_time)


if _HAS_HOOKS:
    _watch()
