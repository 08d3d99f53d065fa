"""The callback that keeps a Lightning trainer's state, for `lightning` and `pytorch_lightning`."""

from __future__ import annotations

import functools
import importlib.util
import sys
from typing import Any

from .state._session import agent_socket
from .trainers import _lightning
from .trainers._training import wrap

__all__ = ["KeepState"]

PACKAGES = ("lightning.pytorch", "pytorch_lightning")


class KeepState:
    """After a fault, `fit` goes on from the last finished step. Outside runyard it does nothing.

    trainer = Trainer(callbacks=[runyard.lightning.KeepState()])
    """

    def __new__(cls) -> Any:
        """It is also a `Callback` of each package that the script has imported."""
        installed = PACKAGES[importlib.util.find_spec("lightning") is None]
        names = [name for name in PACKAGES if name in sys.modules] or [installed]
        return object.__new__(_with_bases(*(importlib.import_module(it).Callback for it in names)))

    def __reduce__(self) -> Any:
        return KeepState, ()

    def setup(self, trainer: Any, pl_module: Any, stage: str) -> None:
        if stage == "fit" and agent_socket():
            loaded = (sys.modules[name] for name in PACKAGES if name in sys.modules)
            package = next(it for it in loaded if isinstance(trainer, it.Trainer))
            _lightning.check(trainer)
            _lightning.watch(package)
            _lightning.fits[id(trainer)] = _lightning.Fit(package, trainer)

    def teardown(self, trainer: Any, pl_module: Any, stage: str) -> None:
        if stage == "fit":
            _lightning.end(trainer, is_finished=True)

    def on_exception(self, trainer: Any, pl_module: Any, exception: BaseException) -> None:
        _lightning.end(trainer, is_finished=False)


@functools.cache
def _with_bases(*callbacks: type) -> type:
    return type("KeepState", (KeepState, *callbacks), {"__module__": __name__})


def _add_to_trainers(package: Any) -> None:
    """For `--keep-state`. A model's own callbacks are known only when a trainer begins to run."""
    connector = package.trainer.connectors.callback_connector._CallbackConnector

    @wrap(connector, "_attach_model_callbacks")
    def attach(plain: Any, self: Any) -> None:
        plain(self)
        trainer = self.trainer
        is_there = any(isinstance(it, KeepState) for it in trainer.callbacks)
        if trainer.state.fn == "fit" and not is_there:
            trainer.callbacks = self._reorder_callbacks([*trainer.callbacks, KeepState()])
