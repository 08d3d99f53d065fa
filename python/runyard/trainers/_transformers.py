"""One `train` of Transformers' Trainer. Its state is kept between steps, and between epochs."""

from __future__ import annotations

import contextlib
import io
import json
import math
import pickle
import time
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from .._errors import Error
from ..state._loaders import Replayed, source_of
from ..state._objects import Generator, is_a
from ._attributes import Attributes, StateDicts, by_type
from ._loaders import Followed, is_running
from ._training import STOPPED_EARLY, KeptTraining, refuse

# The rest of its `state` comes from the arguments, which may have been edited.
PROGRESS = (
    *("epoch", "global_step", "num_input_tokens_seen", "total_flos"),
    *("best_metric", "best_global_step", "best_model_checkpoint"),
)
TOTALS = (
    *("_tr_loss", "_total_loss_scalar", "_globalstep_last_logged", "current_flos"),
    *("_initial_global_step", "_initial_num_input_tokens_seen"),
)
# Of a subclass's attributes, these are not its own, or are kept in another way.
INHERITED = (
    *TOTALS,
    *("train_dataset", "eval_dataset", "control", "_eval_dataloaders", "_signature_columns"),
    *("get_batch_samples", "get_resumed_dataloader", "_load_rng_state", "gather_function"),
    "lr_scheduler",
)


def check(trainer: Any) -> None:
    kind = trainer.accelerator.distributed_type.name
    sharding = getattr(trainer.accelerator, "parallelism_config", None)
    if kind != "NO" and not kind.startswith("MULTI_"):
        raise refuse(f"a Trainer with {kind}, only with one device or DDP")
    if getattr(trainer, "is_distributed_loading_by_transformers", False) or (
        sharding and sharding.total_size > sharding.dp_replicate_size
    ):
        raise refuse("a Trainer with a sharded model, only with one device or DDP")
    if trainer.args.auto_find_batch_size:
        raise refuse("a Trainer with auto_find_batch_size")
    if getattr(trainer.model, "is_quantized", False):
        raise refuse("a quantized model")


def whole_checkpoint(asked: Any, output_dir: str) -> Any:
    """What to resume from. A kill may have cut the newest short. Its state is written last."""

    def is_whole(folder: Path) -> bool:
        with contextlib.suppress(OSError, ValueError):
            return bool(json.loads((folder / "trainer_state.json").read_bytes()))
        return False

    folder = Path(output_dir if asked is True else Path(asked).parent)
    numbered = {
        int(it.name[11:]): it for it in folder.glob("checkpoint-*") if it.name[11:].isdigit()
    }
    newest = [numbered[step] for step in sorted(numbered, reverse=True)]
    if not newest or is_whole(newest[0]) or asked not in (True, newest[0], str(newest[0])):
        return asked
    return next(map(str, filter(is_whole, newest)), None)


def _is_ours(value: Any) -> bool:
    return type(value).__module__.startswith(("transformers.", "runyard."))


@contextlib.contextmanager
def _replacing(owner: Any, **attributes: Any) -> Iterator[None]:
    own = {name: vars(owner)[name] for name in attributes if name in vars(owner)}
    vars(owner).update(attributes)
    try:
        yield
    finally:
        for name in attributes:
            del vars(owner)[name]
        vars(owner).update(own)


class Train:
    def __init__(
        self, trainer: Any, steps_per_epoch: int, epochs: int, own: tuple[int, int]
    ) -> None:
        """`own` has the epoch and the batches at which the Trainer itself would begin."""
        self.trainer, args = trainer, trainer.args
        folders = set() if args.save_strategy == "no" else {str(Path(args.output_dir).resolve())}
        self.training = KeptTraining(trainer.state.global_step, folders)
        # Without a length, an epoch counts as all the steps.
        has_length = trainer.train_dataset is None or hasattr(trainer.train_dataset, "__len__")
        self.shape = (
            steps_per_epoch * has_length,
            args.gradient_accumulation_steps,
            args.world_size,
        )
        # Of the epoch's batches that are done, the first `skipped` are left out by the Trainer.
        self.epoch, self.batches = own
        self.skipped = self.batches
        self.is_restored = bool(self.training.saved)
        self.seconds_before = 0.0
        self.loader: Any = None
        self.followed: Followed | None = None
        self.history, self.entries = io.BytesIO(), 0
        self.has_saved = False
        # What the loaders are to take up when the first epoch begins.
        self.place: dict[str, Any] | None = None
        self.generators: dict[str, Any] | None = None
        if self.training.saved:
            self.find_place(self.training.saved, epochs)

    def find_place(self, saved: dict[str, Any], epochs: int) -> None:
        self.epoch, self.batches, self.skipped = saved["epoch"], saved["batches"], saved["skipped"]
        self.place, self.generators = saved["place"], saved["generators"]
        self.seconds_before, step = saved["seconds"], saved["progress"]["global_step"]
        if saved["shape"] != self.shape and self.shape[0]:
            self.epoch, steps = divmod(step, self.shape[0])
            self.batches = self.skipped = steps * self.shape[1]
            self.place = None
            self.training.session.say(
                f"an epoch now has other batches, so step {step} lies elsewhere in the data, and "
                "some samples may be left out or used twice"
            )
        callbacks = by_type(self.trainer.callback_handler.callbacks)
        is_stopped = saved["has_stopped"] and any(
            it.get("early_stopping_patience_counter", -1)
            >= getattr(callbacks.get(name), "early_stopping_patience", math.inf)
            for name, it in saved["exported"].items()
        )
        if is_stopped:
            self.training.session.say(STOPPED_EARLY)
        if is_stopped or step >= self.trainer.state.max_steps:
            self.epoch = epochs

    def begin(self) -> None:
        """Comes after `on_train_begin`, which so sees what it saw in the first attempt."""
        trainer, self.began = self.trainer, time.time()
        callbacks = by_type(trainer.callback_handler.callbacks)
        trained = {id(it) for it in (*trainer.model.modules(), trainer.model_wrapped)}
        self.attributes = {
            name: Attributes(it, (), trained) for name, it in callbacks.items() if not _is_ours(it)
        }
        if not _is_ours(trainer):
            self.attributes["trainer"] = Attributes(trainer, INHERITED)
        self.exportable = {
            name: it
            for name, it in callbacks.items()
            if is_a(it, "transformers.trainer_callback", "ExportableState")
        }
        stateful = {name: it for name, it in callbacks.items() if hasattr(it, "load_state_dict")}
        self.training.use(
            {
                "model": trainer.model_wrapped,
                "optimizer": trainer.optimizer,
                "schedule": trainer.lr_scheduler,
                "scaler": trainer.accelerator.scaler,
                "callbacks": StateDicts(stateful),
            }
        )
        if self.training.saved:
            self.restore(is_last=not self.batches)
            # Between epochs, `on_epoch_begin` comes after the kept state.
            if not self.batches:
                self.training.finish_restoring()

    def capture(self, is_in_epoch: bool, has_stopped: bool) -> dict[str, Any]:
        trainer, state = self.trainer, self.trainer.state
        # Walking the whole history at each step would cost more and more.
        if len(state.log_history) < self.entries:
            self.history, self.entries = io.BytesIO(), 0
        if len(state.log_history) > self.entries:
            pickle.dump(state.log_history[self.entries :], self.history)
            self.entries = len(state.log_history)
        followed: Any = self.followed
        return {
            **{"epoch": self.epoch, "batches": self.batches, "skipped": self.skipped},
            **{"shape": self.shape, "has_stopped": has_stopped},
            "seconds": self.seconds_before + time.time() - self.began,
            "progress": {name: getattr(state, name) for name in PROGRESS},
            "totals": {name: vars(trainer)[name] for name in TOTALS if name in vars(trainer)},
            "history": self.history.getvalue(),
            "place": followed.capture() if is_in_epoch else None,
            "generators": None if is_in_epoch else followed.capture_between_epochs(),
            "evaluating": [
                name for name, it in self.evaluation_loaders().items() if is_running(it)
            ],
            "attributes": {name: it.capture() for name, it in self.attributes.items()},
            "exported": {name: it.state()["attributes"] for name, it in self.exportable.items()},
        }

    def evaluation_loaders(self) -> dict[str, Any]:
        return getattr(self.trainer, "_eval_dataloaders", {})

    def restore(self, is_last: bool) -> None:
        trainer, training = self.trainer, self.training
        saved: Any = training.saved
        for name in self.attributes.keys() & saved["attributes"].keys():
            say = training.session.say if is_last else None
            self.attributes[name].restore(saved["attributes"][name], say)
        for name, attributes in training.made("exported").items():
            if name in self.exportable:
                vars(self.exportable[name]).update(attributes)
        training.session.restore()
        self.follow_schedule()
        vars(trainer.state).update(saved["progress"])
        vars(trainer).update(training.made("totals"))
        history, trainer.state.log_history = io.BytesIO(saved["history"]), []
        while history.tell() < len(saved["history"]):
            trainer.state.log_history += pickle.load(history)
        for name in set(saved["evaluating"]) - self.evaluation_loaders().keys():
            loader = trainer.get_eval_dataloader(None if name == "eval" else name)
            iter(getattr(loader, "base_dataloader", loader))

    def follow_schedule(self) -> None:
        """After an edit of the rate or the length, the next step would still have the old rate."""
        schedule = self.trainer.lr_scheduler
        if type(schedule).__name__ == "LambdaLR":
            for at, group in enumerate(schedule.optimizer.param_groups):
                if type(group["lr"]) is float and group["lr"] == schedule._last_lr[at]:
                    rate = schedule.base_lrs[at] * schedule.lr_lambdas[at](schedule.last_epoch)
                    group["lr"] = schedule._last_lr[at] = rate

    def follow(self, loader: Any) -> Followed:
        if loader is not self.loader or self.followed is None:
            say, self.loader = self.training.session.say, loader
            kind = type(loader).__name__
            if kind == "DataLoaderShard":
                source = source_of(loader.base_dataloader)
                if isinstance(source, Replayed) and loader.synchronized_generator is not None:
                    source.generators.append(Generator("", loader.synchronized_generator))
            else:
                # Only one of a dispatcher's ranks takes batches from the loader in it.
                source = Replayed(loader) if kind == "DataLoaderDispatcher" else source_of(loader)
            self.followed = Followed(source, say, looks_ahead=kind == "DataLoaderShard")
        return self.followed

    def run_epoch(self, plain: Any, **named: Any) -> None:
        trainer, training, loader = self.trainer, self.training, named["train_dataloader"]
        self.epoch = named["epoch"]
        if self.skipped:
            loader = trainer.get_resumed_dataloader(loader, self.skipped)
        followed, batch_samples = self.follow(loader), trainer.get_batch_samples
        replaced: dict[str, Any] = {"get_resumed_dataloader": lambda loader, _: loader}
        if self.is_restored:
            replaced["_load_rng_state"], named["resume_from_checkpoint"] = lambda _: None, ""
        if self.generators:
            followed.restore_between_epochs(self.generators)
        if training.saved:
            # `on_epoch_begin` has run again, and may have changed what is kept.
            self.restore(is_last=True)
            followed.saved, followed.on_resumed = self.place, training.finish_restoring
            if not self.place:
                training.finish_restoring()
        self.place = self.generators = None

        def get_batch_samples(*arguments: Any, **options: Any) -> Any:
            is_at_the_end = getattr(loader, "end_of_dataloader", False)
            if (
                not training.saved
                and training.count(trainer.state.global_step)
                and not is_at_the_end
            ):
                self.keep(is_in_epoch=True)
            samples = batch_samples(*arguments, **options)
            self.batches += len(samples[0])
            return samples

        with contextlib.ExitStack() as stack:
            stack.enter_context(
                _replacing(trainer, get_batch_samples=get_batch_samples, **replaced)
            )
            if followed.looks_ahead:
                stack.enter_context(_replacing(loader.base_dataloader, __iter__=followed.__iter__))
            named["train_dataloader"] = loader if followed.looks_ahead else followed
            named["start_time"] -= self.seconds_before
            plain(trainer, **named)
        self.end_epoch(loader, named["steps_in_epoch"])

    def end_epoch(self, loader: Any, length: int) -> None:
        trainer, state = self.trainer, self.trainer.state
        self.training.count(state.global_step)
        stops = trainer.control.should_training_stop
        is_at_the_end = getattr(loader, "end_of_dataloader", False) or self.batches >= length
        # A resume with more steps goes on in this epoch.
        is_in_epoch = stops and not is_at_the_end
        if not is_in_epoch:
            self.epoch, self.batches, self.skipped = self.epoch + 1, 0, 0
        has_stopped = stops and any(
            it.early_stopping_patience_counter >= it.early_stopping_patience
            for it in self.exportable.values()
            if is_a(it, "transformers.trainer_callback", "EarlyStoppingCallback")
        )
        # Any other callback may have stopped it for a signal or a time limit.
        is_paused = stops and not has_stopped and state.global_step < state.max_steps
        is_finished = stops or self.epoch >= state.num_train_epochs
        self.keep(is_in_epoch, has_stopped, is_finished=is_finished, if_succeeds=is_paused)

    def keep(self, is_in_epoch: bool, has_stopped: bool = False, **options: bool) -> None:
        self.training.keep(
            [self.trainer.state.global_step, self.epoch],
            lambda: self.capture(is_in_epoch, has_stopped),
            # Saving again would find that older checkpoints have been removed.
            is_forced=self.has_saved,
            **options,
        )
        self.has_saved = False

    def finish(self) -> None:
        trainer = self.trainer
        if self.training.saved:
            self.training.finish_restoring()
        best = trainer.args.load_best_model_at_end and trainer.state.best_model_checkpoint
        # The Trainer would only warn, and end with the last weights.
        if self.is_restored and best and trainer.args.should_save and not Path(best).is_dir():
            raise Error(
                f"the best checkpoint, {best}, has gone since the state was kept; put output_dir "
                "where every attempt finds it, such as in the run's output folder"
            )
