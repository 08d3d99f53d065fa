"""One `fit` of a Lightning trainer. Its state is kept between batches, and between epochs."""

from __future__ import annotations

import functools
import sys
from typing import Any

from .._errors import Error
from ..state import _random
from ..state._loaders import source_of
from ..state._objects import is_a
from ._attributes import Attributes, StateDicts, by_type
from ._lightning_files import Stamps
from ._lightning_optimizers import Replacements
from ._loaders import Followed, is_running
from ._training import STOPPED_EARLY, KeptTraining, refuse, script, wrap

# They replace the scheduler, or the model's parameters, in the middle of the training.
UNSUPPORTED = ("StochasticWeightAveraging", "ModelPruning")
# Of Lightning's own callbacks, these have their state in attributes, and settings in `state_dict`.
WITH_ATTRIBUTES = ("ModelCheckpoint", "EarlyStopping", "WeightAveraging")
FILES = ("best_model_path", "best_k_models", "kth_best_model_path", "last_model_path")
# What a hook may change in the trainer and its loops.
SETTINGS = (
    *(
        "accumulate_grad_batches",
        "gradient_clip_val",
        "gradient_clip_algorithm",
        "log_every_n_steps",
    ),
    *("check_val_every_n_epoch", "val_check_interval", "val_check_batch", "limit_train_batches"),
    *("limit_val_batches", "max_epochs", "min_epochs", "max_steps", "min_steps"),
)
METRICS = ("_callback_metrics", "_logged_metrics", "_progress_bar_metrics")


def _is_one_of(value: Any, *names: str) -> bool:
    return any(kind.__name__ in names for kind in type(value).__mro__)


class _Except(frozenset[str]):
    def __contains__(self, name: object) -> bool:
        return not super().__contains__(name)


def _numbered(name: str, values: list[Any]) -> dict[str, Any]:
    return {f"{name}_{at}" if at else name: it for at, it in enumerate(values)}


def check(trainer: Any) -> None:
    strategy = trainer.strategy
    is_sharded = _is_one_of(strategy, "DeepSpeedStrategy", "XLAStrategy", "SingleDeviceXLAStrategy")
    if is_sharded or not _is_one_of(strategy, "SingleDeviceStrategy", "DDPStrategy"):
        raise refuse(f"a trainer with {type(strategy).__name__}, only with one device or DDP")
    for callback in trainer.callbacks:
        if _is_one_of(callback, *UNSUPPORTED):
            raise refuse(f"a trainer with {type(callback).__name__}")
    if trainer.world_size not in (1, script().session.ranks):
        raise Error(
            "runyard keeps the state only of processes that it has started, so run this with "
            f"-j {trainer.world_size}"
        )


class Fit:
    def __init__(self, package: Any, trainer: Any) -> None:
        self.package, self.trainer, self.module = package, trainer, trainer.lightning_module
        self.loop, self.epoch_loop = trainer.fit_loop, trainer.fit_loop.epoch_loop
        self.checkpoints = [it for it in trainer.callbacks if _is_one_of(it, "ModelCheckpoint")]
        # The logger gives these a new folder in each attempt.
        self.unplaced = [it for it in self.checkpoints if it.dirpath is None]
        self.training: KeptTraining | None = None
        self.attributes: dict[str, Attributes] = {}
        self.combined: Any = None
        self.loaders: list[Followed] = []
        # The random generators before the loaders were made, if that is done again and again.
        self.before_loaders: dict[str, Any] | None = None
        self.has_saved = False

    def is_ours(self, callback: Any) -> bool:
        return type(callback).__module__.startswith((self.package.__name__ + ".", "runyard."))

    def find_attributes(self) -> None:
        module = self.module
        found: dict[str, tuple[Any, Any, Any]] = {}
        trained = {id(it) for it in (*module.modules(), self.trainer.strategy.model)}
        for name, it in by_type(self.trainer.callbacks).items():
            is_shown = _is_one_of(it, "ProgressBar", "ModelSummary", "Timer")
            if _is_one_of(it, *WITH_ATTRIBUTES) or not (self.is_ours(it) or is_shown):
                ignored = ("log", "log_dict", "_last_time_checked", "dirpath", "_fs")
                found[name] = (it, ignored, trained)
        found["model"] = (module, set(vars(self.package.LightningModule())), None)
        if isinstance(module.hparams, dict):
            found["hparams"] = (module.hparams, (), None)
        for name, it in {
            "trainer": self.trainer,
            "fit": self.loop,
            "epoch": self.epoch_loop,
        }.items():
            found[name] = (it, _Except(SETTINGS), None)
        inherited = {*vars(sys.modules["torch"].nn.Module()), "_defaults", "_computed", "_device"}
        for name, it in module.named_modules():
            if is_a(it, "torchmetrics", "Metric"):
                found[f"model.{name}"] = (it, inherited, None)
        for name, arguments in found.items():
            self.attributes.setdefault(name, Attributes(*arguments)).begin()
            # An earlier fit of this trainer that has run again may have written other files.
            if _is_one_of(arguments[0], "ModelCheckpoint"):
                self.attributes[name].changed.update(FILES)

    def objects(self) -> dict[str, Any]:
        trainer = self.trainer
        callbacks = {
            name: it
            for name, it in by_type(trainer.callbacks).items()
            if type(it).state_dict.__qualname__.partition(".")[0] not in WITH_ATTRIBUTES
        }
        # The time that it has measured would look like an edit.
        self.timers = StateDicts({n: it for n, it in callbacks.items() if _is_one_of(it, "Timer")})
        others = {name: it for name, it in callbacks.items() if name not in self.timers.objects}
        return {
            "model": trainer.strategy.model,
            **_numbered("optimizer", trainer.optimizers),
            **_numbered("schedule", [it.scheduler for it in trainer.lr_scheduler_configs]),
            "scaler": getattr(trainer.precision_plugin, "scaler", None),
            "datamodule": StateDicts({"state": trainer.datamodule} if trainer.datamodule else {}),
            "callbacks": StateDicts(others),
        }

    def follow(self, combined: Any) -> list[Followed]:
        if combined is not self.combined:
            say, self.combined = script().session.say, combined
            self.loaders = [Followed(source_of(it), say) for it in combined.flattened]
        return self.loaders

    def begin(self) -> None:
        """Comes after `on_train_start`, which so sees what it saw in the first attempt."""
        folders = {str(it.dirpath) for it in self.checkpoints if not it._enable_version_counter}
        self.training = training = KeptTraining(self.trainer.global_step, folders)
        self.stamps = Stamps(training.name)
        self.find_attributes()
        self.first_groups = [len(it.param_groups) for it in self.trainer.optimizers]
        training.use(self.objects())
        self.optimizers = Replacements(self.trainer, training.session)
        if not training.saved:
            return
        self.make_loaders_again(training.saved)
        self.restore(training, is_last=training.saved["is_between_epochs"])
        if training.saved["is_between_epochs"]:
            for loader, saved in zip(self.loaders, training.saved["loaders"]):
                loader.restore_between_epochs(saved)
            training.finish_restoring()

    def make_loaders_again(self, saved: dict[str, Any]) -> None:
        loop, val_loop = self.loop, self.epoch_loop.val_loop
        if saved["before_loaders"] and saved["loaders_epoch"] != loop._last_train_dl_reload_epoch:
            current = loop.epoch_progress.current
            current.processed = current.completed = saved["loaders_epoch"]
            loop._combined_loader = None
            _random.restore(saved["before_loaders"])
            loop.setup_data()
        if any(saved["validating"]):
            self.trainer.validating = True
            val_loop.setup_data()
            self.trainer.training = True
            for loader, was_running in zip(self.validation_loaders(), saved["validating"]):
                if was_running and not is_running(loader):
                    iter(loader)

    def validation_loaders(self) -> list[Any]:
        return getattr(self.epoch_loop.val_loop._combined_loader, "flattened", [])

    def progress(self) -> dict[str, Any]:
        epoch_loop = self.epoch_loop
        return {
            "epochs": self.loop.epoch_progress,
            "batches": epoch_loop.batch_progress,
            "schedulers": epoch_loop.scheduler_progress,
            "automatic": epoch_loop.automatic_optimization.optim_progress,
            "manual": epoch_loop.manual_optimization.optim_step_progress,
            "validation": epoch_loop.val_loop.batch_progress,
        }

    def capture(self, is_between_epochs: bool, should_stop: bool) -> dict[str, Any]:
        trainer, loop, val_loop = self.trainer, self.loop, self.epoch_loop.val_loop
        capture = Followed.capture_between_epochs if is_between_epochs else Followed.capture
        iterator, fetcher = self.combined._iterator, loop._data_fetcher
        # With manual optimization, gradients may be pending after any batch.
        manual = () if self.module.automatic_optimization else self.module.named_parameters()
        return {
            "is_between_epochs": is_between_epochs,
            "should_stop": should_stop,
            "progress": {name: it.state_dict() for name, it in self.progress().items()},
            "batches_that_stepped": self.epoch_loop._batches_that_stepped,
            "is_restarting": loop._restarting,
            "loaders": list(map(capture, self.loaders)),
            "loaders_epoch": loop._last_train_dl_reload_epoch,
            "before_loaders": self.before_loaders,
            "length": loop.max_batches,
            "fetched": fetcher.fetched,
            "iterator": {
                key: it for key, it in vars(iterator).items() if key in ("_idx", "_consumed")
            },
            "validating": list(map(is_running, self.validation_loaders())),
            "validated": dict(val_loop._seen_batches_per_dataloader),
            "attributes": {name: it.capture() for name, it in self.attributes.items()},
            "timers": self.timers.state_dict(),
            "folders": [it.dirpath for it in self.checkpoints],
            "groups": self.added_groups(),
            "optimizers": self.optimizers.capture(),
            "gradients": {name: it.grad for name, it in manual if it.grad is not None},
            "metrics": {name: getattr(trainer._logger_connector, name) for name in METRICS},
            "results": {} if is_between_epochs else self.results(),
        }

    def added_groups(self) -> list[list[list[str]]]:
        """The names in each optimizer's groups, if a callback has added one for fine-tuning."""
        optimizers = self.trainer.optimizers
        if self.first_groups == [len(it.param_groups) for it in optimizers]:
            return []
        names = {it: name for name, it in self.module.named_parameters()}
        return [
            [[names.get(it, "") for it in group["params"]] for group in optimizer.param_groups]
            for optimizer in optimizers
        ]

    def results(self) -> dict[str, Any]:
        """The sums behind `self.log(..., on_epoch=True)`."""
        return {
            key: {
                "meta": {**vars(it.meta), "_sync": None},
                "sync": {
                    "_should": it.meta.sync.should,
                    "rank_zero_only": it.meta.sync.rank_zero_only,
                },
                "state": {name: getattr(it, name) for name in (*it._defaults, "_update_count")},
            }
            for key, it in self.epoch_loop._results.items()
            if it.is_tensor and it.meta.on_epoch and not it.has_reset and it.meta.sync.group is None
        }

    def restore(self, training: KeptTraining, is_last: bool) -> None:
        trainer, epoch_loop = self.trainer, self.epoch_loop
        saved: Any = training.saved
        training.session.training.grow(training.session.saved or {})
        self.optimizers.restore(saved.get("optimizers", {}))
        parameters = dict(self.module.named_parameters())
        for optimizer, groups in zip(trainer.optimizers, saved["groups"]):
            for names in groups[len(optimizer.param_groups) :]:
                optimizer.add_param_group({"params": [parameters[it] for it in names]})
            self.first_groups = []
        say = training.session.say if is_last else None
        for name in self.attributes.keys() & saved["attributes"].keys():
            self.attributes[name].restore(saved["attributes"][name], say)
        training.session.restore()
        self.timers.load_state_dict(saved["timers"])
        for callback, folder in zip(self.checkpoints, saved["folders"]):
            if callback in self.unplaced:
                callback.dirpath = folder
        for name, progress in self.progress().items():
            progress.load_state_dict(saved["progress"][name])
        # Lightning must not also go on in its own way, from an older checkpoint.
        for loop in (self.loop, epoch_loop, epoch_loop.val_loop):
            loop.on_iteration_done()
        epoch_loop._batches_that_stepped = saved["batches_that_stepped"]
        epoch_loop.val_loop._seen_batches_per_dataloader.update(saved["validated"])
        vars(trainer._logger_connector).update(training.made("metrics"))
        trainer.should_stop = saved["should_stop"] and not self.regains_patience()
        for name, gradient in saved["gradients"].items() if is_last else ():
            parameters[name].grad = gradient.make(parameters[name])

    def regains_patience(self) -> bool:
        """Whether early stopping has ended the training, and an edit has given it more patience."""
        stoppers = (it for it in self.trainer.callbacks if _is_one_of(it, "EarlyStopping"))
        stopped = list(filter(_has_stopped, stoppers))
        if not stopped or not all(map(_has_patience, stopped)):
            if stopped:
                script().session.say(STOPPED_EARLY)
            return False
        for stopper in stopped:
            stopper.stopped_epoch = 0
            if hasattr(stopper, "stopping_reason"):
                stopper.stopping_reason = type(stopper.stopping_reason)(0)
        return True

    def resume_epoch(self, training: KeptTraining, fetcher: Any) -> None:
        """Comes after `on_train_epoch_start`, which may set what is not kept, or change what is."""
        saved: Any = training.saved
        self.restore(training, is_last=True)
        self.restore_results(training.made("results"))
        self.loop._restarting = saved["is_restarting"]
        for loader, state in zip(self.loaders, saved["loaders"]):
            loader.saved = state
        iter(fetcher)
        fetcher.fetched = saved["fetched"]
        vars(self.combined._iterator).update(saved["iterator"])
        if saved["length"] != self.loop.max_batches:
            training.session.say(
                f"an epoch now has {self.loop.max_batches} batches, not {saved['length']}, so some "
                "samples of this one may be left out or used twice"
            )
            current = self.epoch_loop.batch_progress.current
            fetcher.fetched = max(it.source.taken for it in self.loaders)
            vars(current).update(dict.fromkeys(vars(current), fetcher.fetched))
        training.finish_restoring()

    def restore_results(self, results: dict[str, Any]) -> None:
        collection, connector = self.epoch_loop._results, self.trainer._logger_connector
        kinds = sys.modules[type(collection).__module__]
        for key, saved in results.items():
            meta = kinds._Metadata(**saved["meta"])
            meta.sync = kinds._Sync(fn=self.trainer.strategy.reduce, **saved["sync"])
            collection[key] = kinds._ResultMetric(meta, True)
            vars(collection[key]).update(saved["state"])
        # An epoch's first batch would reset them.
        connector._first_loop_iter = False

    def keep(self, training: KeptTraining, is_between_epochs: bool) -> None:
        trainer, loop = self.trainer, self.loop
        is_finished = is_between_epochs and self.is_done()
        stoppers = (it for it in trainer.callbacks if _is_one_of(it, "EarlyStopping"))
        # Any other callback may have stopped it for a signal or a time limit.
        is_paused = is_finished and trainer.should_stop and not any(map(_has_stopped, stoppers))
        batches, epochs = self.epoch_loop.batch_progress.total, loop.epoch_progress.total
        if not training.is_repeat:
            self.optimizers.follow()
        training.keep(
            [trainer.global_step, batches.completed, epochs.completed],
            lambda: self.capture(is_between_epochs, trainer.should_stop and not is_paused),
            # Saving again would find that older checkpoints have been removed.
            is_forced=self.has_saved,
            is_finished=is_finished,
            if_succeeds=is_paused,
        )
        self.has_saved = False

    def is_done(self) -> bool:
        """The loop's own `done` prints."""
        trainer, loop = self.trainer, self.loop
        limits = ((trainer.global_step, loop.max_steps), (trainer.current_epoch, loop.max_epochs))
        is_stopped = trainer.should_stop and loop._can_stop_early
        return is_stopped or any(limit != -1 and count >= limit for count, limit in limits)


def _has_patience(stopper: Any) -> bool:
    reason = getattr(getattr(stopper, "stopping_reason", None), "name", "PATIENCE_EXHAUSTED")
    return bool(reason == "PATIENCE_EXHAUSTED" and 0 < stopper.wait_count < stopper.patience)


def _has_stopped(stopper: Any) -> bool:
    return bool(
        stopper.stopped_epoch or getattr(getattr(stopper, "stopping_reason", 0), "value", 0)
    )


# The fits that are under way, by their trainers' ids.
fits: dict[int, Fit] = {}


def _begun(trainer: Any) -> tuple[Fit, KeptTraining] | None:
    fit = fits.get(id(trainer))
    # The tuner takes all callbacks away while it tries values.
    is_there = any(_is_one_of(it, "KeepState") for it in trainer.callbacks)
    return (fit, fit.training) if fit and fit.training and is_there else None


@functools.cache
def watch(package: Any) -> None:
    """No callback's hook comes once a batch or an epoch is over, or around a loader's iterator."""
    fit_loop, epoch_loop = package.loops._FitLoop, package.loops._TrainingEpochLoop
    connector = package.trainer.connectors.checkpoint_connector._CheckpointConnector

    @wrap(connector, "_restore_modules_and_callbacks")
    def load(plain: Any, self: Any, *arguments: Any, **named: Any) -> None:
        fit = fits.get(id(self.trainer))
        if fit:
            fit.find_attributes()
        plain(self, *arguments, **named)
        # What the checkpoint changes is state too, even if the kept training has not changed it.
        for attributes in fit.attributes.values() if fit else ():
            attributes.capture()

    @wrap(connector, "dump_checkpoint")
    def dump(plain: Any, self: Any, *arguments: Any, **named: Any) -> Any:
        checkpoint = plain(self, *arguments, **named)
        if begun := _begun(self.trainer):
            begun[0].stamps.add_to(checkpoint)
        return checkpoint

    @wrap(package.callbacks.ModelCheckpoint, "_save_checkpoint")
    def save(plain: Any, self: Any, trainer: Any, path: str) -> None:
        plain(self, trainer, path)
        if begun := _begun(trainer):
            begun[0].has_saved = True

    @wrap(package.callbacks.ModelCheckpoint, "file_exists")
    def file_exists(plain: Any, self: Any, filepath: str, trainer: Any) -> bool:
        exists: bool = plain(self, filepath, trainer)
        if exists and (begun := _begun(trainer)):
            stamps, step = begun[0].stamps, trainer.global_step
            is_redone = trainer.is_global_zero and stamps.is_redone(self._fs, filepath, step)
            return not trainer.strategy.broadcast(is_redone)
        return exists

    @wrap(package.utilities.CombinedLoader, "__iter__")
    def iterate(plain: Any, self: Any) -> Any:
        fit = next((it for it in fits.values() if it.loop._combined_loader is self), None)
        if not fit:
            return plain(self)
        loaders, self._flattened = self._flattened, fit.follow(self)
        try:
            plain(self)
        finally:
            self._flattened = loaders
        prefetches = getattr(fit.loop._data_fetcher, "prefetch_batches", 0)
        for loader in fit.loaders:
            loader.looks_ahead = bool(prefetches) and self._iterator.__len__() == float("inf")
        return self

    @wrap(fit_loop, "setup_data")
    def setup_data(plain: Any, self: Any) -> None:
        fit, before = fits.get(id(self.trainer)), self._combined_loader
        reloads = fit and self.trainer.reload_dataloaders_every_n_epochs
        state = _random.capture() if reloads else None
        plain(self)
        if fit and self._combined_loader is not before:
            fit.before_loaders = state

    @wrap(fit_loop, "on_run_start")
    def begin_fit(plain: Any, self: Any) -> None:
        plain(self)
        fit = fits.get(id(self.trainer))
        if fit and any(_is_one_of(it, "KeepState") for it in self.trainer.callbacks):
            fit.begin()

    @wrap(epoch_loop, "on_run_start")
    def begin_epoch(plain: Any, self: Any, fetcher: Any) -> None:
        plain(self, fetcher)
        if (begun := _begun(self.trainer)) and begun[1].saved:
            begun[0].resume_epoch(begun[1], fetcher)

    @wrap(epoch_loop, "on_advance_end")
    def end_batch(plain: Any, self: Any, fetcher: Any) -> None:
        plain(self, fetcher)
        if begun := _begun(self.trainer):
            fit, training = begun
            has_stepped = training.count(self.trainer.global_step)
            is_stopped = self.trainer.should_stop and fit.loop._can_stop_early
            # The hooks at an epoch's end may need it to have had a batch.
            if has_stepped and not self._is_training_done and not is_stopped:
                fit.keep(training, is_between_epochs=False)

    @wrap(fit_loop, "on_advance_end")
    def end_epoch(plain: Any, self: Any) -> None:
        plain(self)
        if begun := _begun(self.trainer):
            self._restarting = False
            begun[0].keep(begun[1], is_between_epochs=True)


def end(trainer: Any, is_finished: bool) -> None:
    fit = fits.pop(id(trainer), None)
    if fit and fit.training:
        fit.training.end(is_finished)
