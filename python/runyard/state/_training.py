"""All the objects that a script keeps, as one state."""

from __future__ import annotations

import os
from collections.abc import Callable, Iterable, MutableMapping, Sequence
from pathlib import Path
from typing import Any, TypeVar

from .._errors import Error
from . import _ddp, _objects, _settings
from ._attributes import ModelAttributes
from ._growth import Growth
from ._objects import (
    Generator,
    Module,
    Optimizer,
    Schedule,
    Stateful,
    ZeroOptimizer,
    has_state,
    is_a,
    is_generator,
)
from ._settings import Settings
from ._tensors import address, digest_of
from ._values import Values

Kind = TypeVar("Kind", bound=Stateful)


def _addresses(tensors: Iterable[Any]) -> set[int]:
    return set(map(address, tensors)) - {0}


def kind_of(name: str, value: Any) -> type[Stateful]:
    if is_a(value, "torch.nn", "Module"):
        return Module
    if is_a(value, "torch.optim", "Optimizer"):
        return ZeroOptimizer if type(value).__name__ == "ZeroRedundancyOptimizer" else Optimizer
    schedules = (("torch.optim.lr_scheduler", "LRScheduler"), ("torch.amp", "GradScaler"))
    if any(is_a(value, *kind) for kind in schedules):
        return Schedule
    if has_state(value):
        return Generator if is_generator(value) else Stateful
    arrays = (("torch", "Tensor"), ("numpy", "ndarray"))
    holds_objects = type(value) is tuple and all(map(has_state, value))
    if (
        holds_objects
        or isinstance(value, (MutableMapping, list))
        or any(is_a(value, *kind) for kind in arrays)
    ):
        return Values
    raise TypeError(
        f"cannot keep `{name}`, a {type(value).__name__}: give an object with state_dict() and "
        "load_state_dict(), a random generator, a tensor, or a dict or list that holds the value"
    )


class Training:
    def __init__(self, objects: dict[str, Any], say: Callable[..., None]) -> None:
        self.say = say
        self.objects = {name: kind_of(name, it)(name, it) for name, it in objects.items()}
        for values in self.of_kind(Values):
            for name, it in values.inner_objects():
                self.objects[name] = kind_of(name, it)(name, it)
        self.modules, self.optimizers = self.of_kind(Module), self.of_kind(Optimizer)
        self.attributes = {it.name: ModelAttributes(it.value) for it in self.modules}
        self.growth = {it.name: Growth(it.value) for it in self.modules}
        outermost = [it.outermost for it in self.modules]
        self.wrappers = list(map(_ddp.Wrapper, _ddp.wrappers_of(outermost))) if outermost else []
        # Such an object may have a model, an optimizer or a schedule inside.
        self.has_opaque = any(type(it) is Stateful for it in self.objects.values())
        self.check_schedules()
        self.has_loaded = self.has_loaded_a_checkpoint()
        self.first, self.first_defaults = self.settings(self.tunable()), self.defaults()
        self.first_losses = {path: it.tolist() for path, it in self.loss_buffers().items()}
        others = [it for it in self.objects.values() if type(it) in (Stateful, Values)]
        self.first_values = self.settings(others)
        # Of the weights that the script has given its models, and of those that they last had.
        self.first_weights = self.last_weights = self.weights_digest()
        # The old and new value of what the script assigns between `keep` and its loop.
        self.assigned: Settings = {}
        # Why each edit is refused, unless the script assigns that setting before its next update.
        self.unsettled: Settings = {}
        self.watched: Settings = {}
        self.before_assigning: Settings | None = self.assignable()

    def of_kind(self, kind: type[Kind]) -> list[Kind]:
        return [it for it in self.objects.values() if isinstance(it, kind)]

    def tunable(self) -> list[Stateful]:
        return [it for it in self.objects.values() if it.has_settings]

    def settings(self, objects: Iterable[Stateful]) -> Settings:
        return _settings.settings_of({it.name: it.capture() for it in objects})

    def defaults(self) -> Settings:
        """What the optimizers were built with, whatever has been loaded into them since."""
        groups = {
            it.name: [it.value.defaults] * len(it.value.param_groups) for it in self.optimizers
        }
        return _settings.settings_of({name: {"param_groups": it} for name, it in groups.items()})

    def weights_digest(self) -> int:
        losses = set(map(id, self.loss_buffers().values()))
        models = [it.value for it in self.modules]
        tensors = (it for model in models for it in (*model.parameters(), *model.buffers()))
        return digest_of(it for it in tensors if id(it) not in losses)

    def loss_buffers(self) -> dict[tuple[str, str], Any]:
        """Such as class weights. They are settings, though a model's state dict has them."""
        return {
            (model.name, key): it
            for model in self.modules
            for name, module in model.value.named_modules()
            if is_a(module, "torch.nn.modules.loss", "_Loss")
            for key, it in module.named_buffers(name, recurse=False)
            if not it.is_meta
        }

    def note_other_weights(self, saved: dict[str, Any]) -> None:
        if saved["settings"].get("weights", self.first_weights) != self.first_weights:
            self.say(
                "the script starts with other weights or buffers, and the kept ones replace them"
            )

    def grow(self, saved: dict[str, Any]) -> None:
        for name, growth in saved.get("growth", {}).items():
            self.growth[name].restore(growth)

    def replace_optimizer(self, name: str, value: Any) -> None:
        """The training has put another in its place."""
        self.objects[name] = kind_of(name, value)(name, value)
        self.optimizers = self.of_kind(Optimizer)

    def check_schedules(self) -> None:
        scheduled = {id(getattr(it.value, "optimizer", None)) for it in self.objects.values()}
        for it in () if self.has_opaque else self.optimizers:
            if it.is_scheduled() and scheduled.isdisjoint(map(id, it.layers)):
                raise Error(
                    f"`{it.name}` has a learning-rate scheduler, which a restart would reset; "
                    "keep it too, as in runyard.steps(..., schedule=schedule)"
                )

    def has_loaded_a_checkpoint(self) -> bool:
        states = (it for optimizer in self.optimizers for it in optimizer.inner.state.values())
        state = next((it for it in states if it and isinstance(it, dict)), {"step": 0})
        epochs = (getattr(it.value, "last_epoch", 0) for it in self.tunable())
        return float(state.get("step", 1)) > 0 or any(epoch > 0 for epoch in epochs)

    def loose_parameters(self) -> dict[str, Any]:
        """Those that an optimizer trains and no kept module has, such as a temperature."""
        known = {
            id(it) for model in self.attributes.values() for it, _ in model.parameters.values()
        }
        return {
            f"{optimizer.name}/{index}": it
            for optimizer in self.optimizers
            for index, it in enumerate(optimizer.parameters())
            if id(it) not in known
        }

    def capture(self) -> dict[str, Any]:
        for values in self.of_kind(Values):
            if values.is_abandoned():
                self.say(
                    f"the script has replaced `{values.name}`, so what is kept is stale; "
                    "change it in place, or keep it in a dict or with runyard.variables",
                    is_warning=True,
                )
        return {
            "objects": {name: it.capture() for name, it in self.objects.items()},
            "parameters": self.loose_parameters(),
            "gradients": {it.name: it.pending_gradients() for it in self.optimizers},
            "attributes": {name: it.capture() for name, it in self.attributes.items()},
            "growth": {name: it.capture() for name, it in self.growth.items()},
            "ddp": [it.capture() for it in self.wrappers],
            "partitioned": [it.name for it in self.of_kind(ZeroOptimizer)],
            "settings": {
                "first": self.first,
                "has_loaded": self.has_loaded,
                "defaults": self.first_defaults,
                "losses": self.first_losses,
                "assigned": self.assigned,
                "values": self.first_values,
                "weights": self.first_weights,
                "history": {it.name: it.history() for it in self.of_kind(Values)},
            },
        }

    def has(self, value: Any) -> bool:
        return any(it is value for values in self.of_kind(Values) for it in values.first.values())

    def weights(self, shares: bool) -> tuple[set[int], set[int]]:
        """The addresses of what the optimizers change, and of what every rank has alike."""
        alike = _addresses(it for wrapper in self.wrappers if shares for it in wrapper.replicated)
        weights, replicated = set(), set(alike)
        for optimizer in self.optimizers:
            weights |= _addresses(optimizer.parameters())
            for parameter, tensor in optimizer.states():
                weights.add(place := address(tensor))
                if alike and optimizer.is_replicated and address(parameter) in alike:
                    replicated.add(place)
        if not self.optimizers:
            weights = _addresses(it for module in self.modules for it in module.value.parameters())
        return weights - {0}, replicated - {0}

    def take_edits(self, saved: dict[str, Any], hint: str) -> None:
        """Call once, before the first restore."""
        then, states = saved["settings"], saved["objects"]
        if states.keys() != self.objects.keys():
            names = [", ".join(sorted(it)) for it in (self.objects, states)]
            self.refuse([f"the script now keeps {names[0]}, and the state has {names[1]}"])
        tunable = {it.name: states[it.name] for it in self.tunable()}
        if self.has_loaded or then["has_loaded"]:
            conflicts = _settings.apply_edits(tunable, then["defaults"], self.first_defaults)
        else:
            conflicts = _settings.apply_edits(tunable, then["first"], self.first)
        if not all(map(self.may_be_assigned, conflicts)):
            self.refuse([*conflicts.values(), hint])
        self.unsettled = {path: f"{reason}; {hint}" for path, reason in conflicts.items()}
        for (name, key), buffer in self.loss_buffers().items():
            kept = states[name].get(key)
            if (
                kept
                and kept.shape == buffer.shape
                and kept.view().tolist() == then.get("losses", {}).get((name, key))
            ):
                kept.local = buffer.detach().clone()
        edited = _settings.changes(then["values"], self.first_values)
        if edited:
            values = ", ".join(map(_settings.describe, list(edited)[: _objects.NAMES_SHOWN]))
            self.say(
                f"the script now starts {values} with other values, and the kept ones replace them"
            )

    def may_be_assigned(self, path: Any) -> bool:
        """Whether it is an optimizer's number that only the script itself can have changed."""
        it = self.objects[path[0]]
        is_unscheduled = isinstance(it, Optimizer) and not it.is_scheduled()
        return is_unscheduled and len(path) == 4 and type(self.group_of(path).get(path[3])) is float

    def group_of(self, path: Any) -> Any:
        return self.objects[path[0]].value.param_groups[path[2]]

    def settle_edits(self) -> None:
        """Call before an update. A script that has assigned a value anew has made its own edit."""
        for path, reason in self.unsettled.items():
            value, watched = self.group_of(path)[path[3]], self.watched.get(path)
            if watched is not None and (value is watched or watched.is_used):
                self.refuse([reason])
        self.unsettled = {}

    def refuse(self, reasons: Sequence[str]) -> None:
        raise Error(f"the kept state does not fit the script: {'; '.join(reasons)}")

    def restore(self, saved: dict[str, Any], is_same_size: bool) -> None:
        self.grow(saved)
        for wrapper, state in zip(self.wrappers, saved["ddp"] if is_same_size else ()):
            wrapper.restore(state)
        # An optimizer's state is laid out as its parameters are, and a schedule changes no rate.
        for it in sorted(self.objects.values(), key=lambda it: not isinstance(it, Module)):
            if isinstance(it, Values):
                it.restore_values(saved["objects"][it.name], saved["settings"]["history"][it.name])
            else:
                it.restore(saved["objects"][it.name])
        for path in self.unsettled:
            group = self.group_of(path)
            group[path[3]] = self.watched[path] = _settings.Watched(group[path[3]])
        for optimizer in self.optimizers:
            optimizer.restore_gradients(saved["gradients"][optimizer.name])
        for name, attributes in self.attributes.items():
            attributes.restore(saved["attributes"][name])
        loose = self.loose_parameters()
        if {key: tuple(it.shape) for key, it in loose.items()} != {
            key: it.shape for key, it in saved["parameters"].items()
        }:
            self.refuse(["the optimizers train other parameters"])
        for key, parameter in loose.items():
            saved["parameters"][key].fill(parameter)
        if self.before_assigning is not None:
            self.before_assigning, self.last_weights = self.assignable(), self.weights_digest()

    def before_loop(self, saved: dict[str, Any] | None) -> None:
        """An assignment that earlier attempts made too is no edit: the training came after it."""
        if self.before_assigning is None:
            return
        before, self.before_assigning = self.before_assigning, None
        if (weights := self.weights_digest()) != self.last_weights:
            self.first_weights = weights
        if saved:
            self.note_other_weights(saved)
        earlier = saved["settings"]["assigned"] if saved else {}
        self.assigned = dict(earlier)
        for path, value in _settings.changes(before, self.assignable()).items():
            first = self.first.get(path, self.first_values.get(path))
            if _settings.repeats((before[path], value), earlier.get(path, (first, first))):
                continue
            self.assigned[path], name = (before[path], value), _settings.describe(path)
            if saved and path in self.first:
                self.unsettled.pop(path, None)
                _settings.assign(saved["objects"], path, value)
                self.say(f"{name} goes on as {value!r}, as the script assigns before its loop")
            elif saved:
                self.say(
                    f"the script assigns {name} before its loop, and the kept value replaces that"
                )

    def assignable(self) -> Settings:
        return self.settings([*self.tunable(), *self.of_kind(Values)])

    def is_kept(self, optimizer: Any) -> bool:
        return self.has_opaque or any(optimizer in it.layers for it in self.optimizers)


def advice() -> str:
    folder = Path(os.environ.get("RUNYARD_OUTPUT_DIR", ""), "kept-state")
    return f"To begin from nothing, start a new run or remove {folder}"
