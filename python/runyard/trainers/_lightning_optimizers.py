"""The optimizers that a Lightning hook puts in place of those from `configure_optimizers`."""

from __future__ import annotations

import inspect
from typing import Any

from ..state._session import Session


def _schedulers(trainer: Any) -> list[int]:
    return [id(it.scheduler) for it in trainer.lr_scheduler_configs]


class Replacements:
    def __init__(self, trainer: Any, session: Session) -> None:
        self.trainer, self.session = trainer, session
        self.first, self.schedulers = list(trainer.optimizers), _schedulers(trainer)

    def follow(self) -> None:
        """Makes the trainer's present ones those that are kept."""
        optimizers, training = self.trainer.optimizers, self.session.training
        if len(optimizers) != len(self.first) or _schedulers(self.trainer) != self.schedulers:
            self.session.say(
                "the training has replaced a scheduler, or has another number of optimizers; a "
                "restart does not restore that, so its result may differ",
                is_warning=True,
            )
        for kept, optimizer in zip(list(training.optimizers), optimizers):
            if optimizer not in kept.layers:
                training.replace_optimizer(kept.name, optimizer)

    def capture(self) -> dict[int, Any]:
        pairs = enumerate(zip(self.trainer.optimizers, self.first))
        replaced = {at: it for at, (it, first) in pairs if it is not first}
        model = self.trainer.lightning_module
        names = {it: name for name, it in model.named_parameters()} if replaced else {}
        return {
            at: (
                type(it),
                it.defaults,
                [[names.get(one) for one in group["params"]] for group in it.param_groups],
            )
            for at, it in replaced.items()
        }

    def restore(self, saved: dict[int, Any]) -> None:
        optimizers = list(self.trainer.optimizers)
        parameters = dict(self.trainer.lightning_module.named_parameters())
        for at, (kind, defaults, groups) in saved.items():
            accepted = inspect.signature(kind).parameters
            settings = {name: it for name, it in defaults.items() if name in accepted}
            optimizers[at] = kind(
                [{"params": [parameters[name] for name in it]} for it in groups], **settings
            )
        if saved:
            self.trainer.optimizers = optimizers
            self.follow()
