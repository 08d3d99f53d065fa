"""How each kind of object gives its state, and takes it back."""

from __future__ import annotations

import copy
import pickle
import random
import sys
from collections.abc import Iterator, Sequence
from typing import Any

from .._errors import Error
from . import _random
from ._tensors import Stored, is_sharded, make_all

NAMES_SHOWN = 5


def is_a(value: Any, module: str, name: str) -> bool:
    """It imports nothing, since no object can be of a class that has not been imported."""
    return isinstance(value, getattr(sys.modules.get(module), name, ()))


def refuse(name: str, differences: Sequence[str]) -> None:
    if differences:
        more = len(differences) - NAMES_SHOWN
        listed = "; ".join(differences[:NAMES_SHOWN]) + (f"; and {more} more" if more > 0 else "")
        raise Error(f"the kept state does not fit `{name}` as the script now builds it: {listed}")


class Stateful:
    """Anything with `state_dict` and `load_state_dict`."""

    # An edit to what it starts with takes effect, where other objects' values are all state.
    has_settings = False

    def __init__(self, name: str, value: Any) -> None:
        self.name, self.value = name, value

    def capture(self) -> Any:
        return self.value.state_dict()

    def restore(self, saved: Any) -> None:
        self.value.load_state_dict(make_all(saved, self.capture()))


class Schedule(Stateful):
    has_settings = True


class Module(Stateful):
    def __init__(self, name: str, value: Any) -> None:
        self.outermost = value
        wrappers = ("DistributedDataParallel", "DataParallel", "OptimizedModule")
        while any(kind.__name__ in wrappers for kind in type(value).__mro__):
            value = value._modules.get("_orig_mod", value._modules.get("module"))
        if any(type(it).__name__ == "FullyShardedDataParallel" for it in value.modules()):
            raise Error(f"`{name}` uses the first FSDP, whose state is not kept; use fully_shard")
        super().__init__(name, value)

    def restore(self, saved: Any) -> None:
        present, torch = self.capture(), sys.modules["torch"]
        is_lazy = torch.nn.parameter.is_lazy
        differences = [f"{key} is new" for key in present if key not in saved]
        differences += [f"{key} is gone" for key in saved if key not in present]
        differences += [
            f"{key} has the shape {tuple(now.shape)}, not {saved[key].shape}"
            for key, now in present.items()
            if isinstance(saved.get(key), Stored) and isinstance(now, torch.Tensor)
            if not is_lazy(now) and tuple(now.shape) != saved[key].shape
        ]
        refuse(self.name, differences)
        state = copy.copy(saved)
        for key, value in saved.items():
            # A module copies its tensors' values, and may hold on to anything else.
            is_copied = isinstance(value, Stored) and not key.endswith("_extra_state")
            is_plain = is_copied and not is_sharded(present[key])
            state[key] = value.view() if is_plain else make_all(value, present[key])
        # Such a LightningModule leaves some weights out of its state.
        options = {} if getattr(self.value, "strict_loading", True) else {"strict": False}
        self.value.load_state_dict(state, **options)


class Optimizer(Stateful):
    has_settings = True

    def __init__(self, name: str, value: Any) -> None:
        # With those that only wrap it, as Accelerate's does.
        self.layers = [value]
        while is_a(vars(value).get("optimizer"), "torch.optim", "Optimizer"):
            value = value.optimizer
            self.layers.append(value)
        super().__init__(name, value)
        self.inner, self.is_replicated = value, True

    def is_scheduled(self) -> bool:
        return any(hasattr(it.step, "_wrapped_by_lr_sched") for it in self.layers)

    def first_gradient(self) -> Any:
        gradients = (it.grad for group in self.value.param_groups for it in group["params"])
        return next((it for it in gradients if it is not None), None)

    def note_step(self) -> None:
        """The mark is on the tensor, since a later one may have the same id and version."""
        if (gradient := self.first_gradient()) is not None:
            gradient._runyard_applied = gradient._version

    def pending_gradients(self) -> dict[int, Any]:
        """Those from after its last step, as when one of a GAN's optimizers accumulates."""
        first = self.first_gradient()
        if first is None or getattr(first, "_runyard_applied", None) == first._version:
            return {}
        return {at: it.grad for at, it in enumerate(self.parameters()) if it.grad is not None}

    def restore_gradients(self, saved: dict[int, Any]) -> None:
        for at, parameter in enumerate(self.parameters()):
            parameter.grad = make_all(saved.get(at), parameter)

    def parameters(self) -> list[Any]:
        return [it for group in self.value.param_groups for it in group["params"]]

    def states(self) -> Iterator[tuple[Any, Any]]:
        """Each tensor of its state, after its parameter."""
        tensor = sys.modules["torch"].Tensor
        for parameter, state in self.inner.state.items():
            if isinstance(state, dict) and isinstance(parameter, tensor):
                yield from ((parameter, it) for it in state.values() if isinstance(it, tensor))

    def check(self, saved: Any) -> None:
        now, then = (
            [len(it["params"]) for it in groups]
            for groups in (self.value.param_groups, saved["param_groups"])
        )
        refuse(self.name, [f"its groups have {now} parameters, not {then}"] * (now != then))

    def make_states(self, saved: Any) -> dict[Any, Any]:
        likes = dict(enumerate(self.parameters()))
        return {
            index: {key: make_all(value, likes.get(index)) for key, value in state.items()}
            if type(state) is dict
            else make_all(state)
            for index, state in saved["state"].items()
        }

    def restore(self, saved: Any) -> None:
        if "param_groups" not in saved or "state" not in saved:
            super().restore(saved)
            return
        self.check(saved)
        states = self.make_states(saved)
        rest = make_all({key: value for key, value in saved.items() if key != "state"})
        self.value.load_state_dict({**rest, "state": states})
        # Loading casts the state to its parameter's type, which would round it.
        for index, parameter in enumerate(self.parameters()):
            loaded = self.value.state.get(parameter, {})
            for key, value in states.get(index, {}).items():
                if getattr(value, "dtype", None) != getattr(loaded.get(key, value), "dtype", None):
                    loaded[key] = value


class ZeroOptimizer(Optimizer):
    """Each rank has the state of some parameters. Its own `state_dict` would gather them."""

    def __init__(self, name: str, value: Any) -> None:
        super().__init__(name, value)
        self.inner, self.is_replicated = value.optim, False
        self.layers.append(self.inner)

    def capture(self) -> Any:
        indices = {it: index for index, it in enumerate(self.parameters())}
        groups = [
            {**group, "params": [indices[it] for it in group["params"]]}
            for group in self.value.param_groups
        ]
        states = {indices[it]: state for it, state in self.inner.state.items()}
        return {"state": states, "param_groups": groups}

    def restore(self, saved: Any) -> None:
        self.check(saved)
        own = {it for group in self.inner.param_groups for it in group["params"]}
        parameters = dict(enumerate(self.parameters()))
        states = {index: it for index, it in saved["state"].items() if parameters[index] in own}
        self.inner.state.clear()
        for index, state in self.make_states({"state": states}).items():
            self.inner.state[parameters[index]] = state
        for optimizer in (self.value, self.inner):
            for group, kept in zip(optimizer.param_groups, make_all(saved["param_groups"])):
                group.update(kept, params=group["params"])


class Generator(Stateful):
    """A random generator of Python, NumPy or torch."""

    def capture(self) -> Any:
        if is_a(self.value, "torch", "Generator"):
            return _random.to_bytes(self.value.get_state())
        if is_a(self.value, "numpy.random", "Generator"):
            return pickle.dumps(self.value.bit_generator.state)
        return pickle.dumps(self.value.__reduce__()[2])

    def restore(self, saved: Any) -> None:
        if is_a(self.value, "torch", "Generator"):
            self.value.set_state(_random.to_tensor(saved))
        elif is_a(self.value, "numpy.random", "Generator"):
            self.value.bit_generator.state = pickle.loads(saved)
        else:
            self.value.__setstate__(pickle.loads(saved))


def is_generator(value: Any) -> bool:
    kinds = (("torch", "Generator"), ("numpy.random", "Generator"), ("numpy.random", "RandomState"))
    return type(value) is random.Random or any(is_a(value, *kind) for kind in kinds)


def has_state(value: Any) -> bool:
    return is_generator(value) or all(
        hasattr(value, it) for it in ("state_dict", "load_state_dict")
    )
