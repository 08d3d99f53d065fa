"""What a training changes in a model beside its state dict: modes, rates, counters and caches."""

from __future__ import annotations

import sys
from typing import Any

from ._format import PLAIN
from ._tensors import make_all

MISSING = object()


def _values(module: Any) -> dict[str, Any]:
    """With the buffers that a state dict leaves out."""
    passing = module._non_persistent_buffers_set
    return (
        {**vars(module), **{it: module._buffers.get(it) for it in passing}}
        if passing
        else vars(module)
    )


class ModelAttributes:
    """One that the training has left alone is not kept, so an edit of it takes effect."""

    def __init__(self, model: Any) -> None:
        self.tensor = sys.modules["torch"].Tensor
        self.modules = {name: (it, dict(_values(it))) for name, it in model.named_modules()}
        self.versions = {
            id(value): value._version
            for _, first in self.modules.values()
            for value in first.values()
            if type(value) is self.tensor and not value.is_inference()
        }
        self.parameters = {name: (it, it.requires_grad) for name, it in model.named_parameters()}

    def changes_of(self, module: Any, first: dict[str, Any]) -> dict[str, Any]:
        versions = self.versions
        changed = {
            key: value
            for key, value in _values(module).items()
            if value is not first.get(key, MISSING)
            or (id(value) in versions and value._version != versions[id(value)])
        }
        kept = {key: value for key, value in changed.items() if self.can_keep(key, value)}
        if any(type(value) in (tuple, list, dict) for value in changed.values()):
            # A number may say how large a cache is that is not kept.
            return {key: value for key, value in kept.items() if type(value) in (float, bool)}
        return kept

    def can_keep(self, key: str, value: Any) -> bool:
        """Frameworks have private flags for what they are doing."""
        if type(value) is self.tensor:
            return not value.requires_grad
        return type(value) in ((int, float) if key.startswith("_") else PLAIN)

    def capture(self) -> dict[str, Any]:
        changes = ((name, self.changes_of(*it)) for name, it in self.modules.items())
        trained = self.parameters.items()
        return {
            "modules": {name: changed for name, changed in changes if changed},
            "thawed": {name: not was for name, (it, was) in trained if it.requires_grad != was},
        }

    def restore(self, saved: dict[str, Any]) -> None:
        for name, (module, first) in self.modules.items():
            module.training = first["training"]
            for key, value in make_all(saved["modules"].get(name, {})).items():
                (module._buffers if key in module._buffers else vars(module))[key] = value
        for name, (parameter, was) in self.parameters.items():
            if parameter.requires_grad != saved["thawed"].get(name, was):
                parameter.requires_grad = not parameter.requires_grad
