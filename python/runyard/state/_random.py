"""The global random generators of Python, NumPy and torch, and those that are used as widely."""

from __future__ import annotations

import pickle
import random
import sys
from typing import Any

# A collator serves the training and its evaluations, whose draws come between its own.
_others: dict[str, Any] = {}
# The states of those that were restored before the script had come to them.
_waiting: dict[str, Any] = {}


def add(name: str, generator: Any) -> None:
    _others[name] = generator
    if name in _waiting:
        generator.restore(_waiting.pop(name))


def forget_others() -> None:
    _others.clear()
    _waiting.clear()


def to_bytes(state: Any) -> bytes:
    import ctypes

    return ctypes.string_at(state.data_ptr(), state.numel())


def to_tensor(state: bytes) -> Any:
    torch = sys.modules["torch"]
    return torch.frombuffer(bytearray(state), dtype=torch.uint8)


def capture() -> dict[str, Any]:
    """Each is bytes, which takes no walk to copy."""
    states: dict[str, Any] = {"python": pickle.dumps(random.getstate())}
    states["others"] = {**_waiting, **{name: it.capture() for name, it in _others.items()}}
    if numpy := sys.modules.get("numpy.random"):
        states["numpy"] = pickle.dumps(numpy.get_state(legacy=False))
    if torch := sys.modules.get("torch"):
        states["torch"] = to_bytes(torch.get_rng_state())
        if torch.cuda.is_initialized():
            # From the current device on, since a rank may get another GPU in the next attempt.
            states["cuda"] = [to_bytes(torch.cuda.get_rng_state(it)) for it in _gpus(torch)]
    return states


def restore(states: dict[str, Any]) -> None:
    random.setstate(pickle.loads(states["python"]))
    _waiting.clear()
    _waiting.update(states.get("others", {}))
    for name, generator in list(_others.items()):
        add(name, generator)
    if "numpy" in states:
        __import__("numpy.random").random.set_state(pickle.loads(states["numpy"]))
    if "torch" in states:
        torch = __import__("torch")
        torch.set_rng_state(to_tensor(states["torch"]))
        for state, device in zip(states.get("cuda", ()), _gpus(torch)):
            torch.cuda.set_rng_state(to_tensor(state), device)


def _gpus(torch: Any) -> list[int]:
    count = torch.cuda.device_count()
    return [(torch.cuda.current_device() + offset) % count for offset in range(count)]
