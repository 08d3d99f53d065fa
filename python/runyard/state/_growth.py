"""What a training adds to a model, such as a teacher or a memory bank, and a new one lacks."""

from __future__ import annotations

import contextlib
import io
import pickle
import sys
from typing import Any


def _shapes(module: Any) -> dict[str, Any]:
    return {name: getattr(it, "shape", None) for name, it in module._buffers.items()}


def _describe(tensor: Any) -> tuple[Any, ...]:
    is_parameter = isinstance(tensor, sys.modules["torch"].nn.Parameter)
    kind = (tensor.dtype, tensor.device.type, is_parameter, tensor.requires_grad and is_parameter)
    return tuple(tensor.shape), *kind


def _empty(shape: Any, dtype: Any, device: str, is_parameter: bool, is_trained: bool) -> Any:
    torch = sys.modules["torch"]
    tensor = torch.zeros(shape, dtype=dtype, device=device)
    return torch.nn.Parameter(tensor, is_trained) if is_parameter else tensor


class Growth:
    """It gives the model its shape. The values then come with the model's state dict."""

    def __init__(self, model: Any) -> None:
        is_lazy = sys.modules["torch"].nn.parameter.is_lazy
        self.modules = {
            name: (it, dict(it._modules), _shapes(it))
            for name, it in model.named_modules()
            if not any(map(is_lazy, it._buffers.values()))
        }
        # An added module may share these, and must then share the new model's.
        self.known = dict([*model.named_modules(), *model.named_parameters()])
        self.names = {id(it): name for name, it in self.known.items()}
        self.pickles: dict[tuple[str, str], tuple[Any, bytes | None]] = {}

    def capture(self) -> dict[str, Any]:
        added, buffers = {}, {}
        for name, (module, children, shapes) in self.modules.items():
            for key, child in module._modules.items():
                if child is not children.get(key) and child is not None:
                    modes = [it.training for it in child.modules()]
                    added[name, key] = self.pickle_once((name, key), child), modes
            for key, buffer in module._buffers.items():
                if buffer is not None and buffer.shape != shapes.get(key):
                    buffers[name, key] = (
                        _describe(buffer),
                        key in module._non_persistent_buffers_set,
                    )
        return {"modules": added, "buffers": buffers}

    def pickle_once(self, place: tuple[str, str], child: Any) -> bytes | None:
        """Without the tensors of its state dict. None leaves it to the check of the shapes."""
        if self.pickles.get(place, (None,))[0] is not child:
            own = {
                id(it) for it in child.state_dict(keep_vars=True).values() if hasattr(it, "dtype")
            }
            names, file, pickled = self.names, io.BytesIO(), None

            class Pickler(pickle.Pickler):
                def persistent_id(self, value: Any) -> Any:
                    if id(value) in names:
                        return (names[id(value)],)
                    return (id(value), *_describe(value)) if id(value) in own else None

            with contextlib.suppress(Exception):
                Pickler(file).dump(child)
                pickled = file.getvalue()
            self.pickles[place] = child, pickled
        return self.pickles[place][1]

    def unpickle(self, pickled: bytes) -> Any:
        known: dict[Any, Any] = dict(self.known)

        class Unpickler(pickle.Unpickler):
            def persistent_load(self, key: Any) -> Any:
                if key[0] not in known:
                    known[key[0]] = _empty(*key[1:])
                return known[key[0]]

        return Unpickler(io.BytesIO(pickled)).load()

    def restore(self, saved: dict[str, Any]) -> None:
        for (name, key), (pickled, modes) in saved["modules"].items():
            if name in self.modules and pickled:
                module, children, _ = self.modules[name]
                # The code that has run again may have made it.
                if module._modules.get(key) is children.get(key):
                    setattr(module, key, self.unpickle(pickled))
                for inner, mode in zip(module._modules[key].modules(), modes):
                    inner.training = mode
        for (name, key), (kind, is_passing) in saved["buffers"].items():
            if name in self.modules:
                module = self.modules[name][0]
                if getattr(module._buffers.get(key), "shape", None) != kind[0] and not is_passing:
                    vars(module).pop(key, None)
                    module.register_buffer(key, _empty(*kind))
