"""On its way back to its place, a script runs an epoch's top, and the code between loops, again.

That code must find the random generators and the named values as it did the first time.
"""

from __future__ import annotations

import pickle
from collections.abc import Callable
from typing import Any

from . import _random
from ._format import transform
from ._objects import Generator
from ._training import Training
from ._values import Values

# Of tensors in one dict or list. More is a dataset or a replay buffer.
MOST_BYTES = 16 << 20


def _is_small(state: Any) -> bool:
    sizes: list[int] = []
    transform(state, lambda _, value: sizes.append(getattr(value, "nbytes", 0)))
    return sum(sizes) <= MOST_BYTES


def mark(training: Training, has_values: bool) -> bytes:
    values = [(it, it.capture()) for it in training.of_kind(Values) if has_values]
    small = {it.name: (state, it.history()) for it, state in values if _is_small(state)}
    generators = {it.name: it.capture() for it in training.of_kind(Generator)}
    try:
        return pickle.dumps((_random.capture(), generators, small))
    except Exception:  # Keeping the next step fails on it too, and names the object.
        return b""


def go_back(training: Training, marked: bytes, is_new_rank: bool) -> None:
    states, generators, small = pickle.loads(marked)
    if not is_new_rank:
        _random.restore(states)
    for generator in training.of_kind(Generator):
        generator.restore(generators[generator.name])
    for values in training.of_kind(Values):
        if values.name in small:
            values.restore_values(*small[values.name])


def watch_models(training: Training, say: Callable[[str], None]) -> list[Any]:
    """There is no copy of the weights as that code first saw them. Returns the hooks to remove."""
    message = (
        "code that runs again before the restored step has used the model, which now has that "
        "step's weights; if the training depends on the result, keep the result too, in a dict"
    )
    modules = (it.value for it in training.modules)
    return [it.register_forward_pre_hook(lambda *_: say(message)) for it in modules]
