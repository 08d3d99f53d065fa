"""Generators of random numbers among a function's variables, whose copies would all draw alike."""

from __future__ import annotations

import random
import sys
from typing import Any

from ._store import digest

KINDS = {"numpy.random": ("Generator", "RandomState", "BitGenerator"), "torch": ("Generator",)}


def is_generator(value: object) -> bool:
    kinds = (getattr(sys.modules.get(it), name, None) for it in KINDS for name in KINDS[it])
    return issubclass(type(value), (random.Random, *filter(None, kinds)))


class Generators:
    """Each partition's draws follow from the state in the script, the step and the partition."""

    def __init__(self, found: list[Any]) -> None:
        own = (getattr(it, "bit_generator", getattr(it, "_bit_generator", it)) for it in found)
        self._origins = [(it, _state(it)) for it in {id(it): it for it in own}.values()]

    def seed(self, step: str, partition: int) -> None:
        for generator, origin in self._origins:
            seed = int(digest(origin, step, partition)[:16], 16)
            if isinstance(generator, random.Random):
                generator.seed(seed)
            elif hasattr(generator, "manual_seed"):
                generator.manual_seed(seed)
            else:
                generator.state = type(generator)(seed).state


def _state(generator: Any) -> list[int]:
    if isinstance(generator, random.Random):
        return [generator.getrandbits(128)]
    if hasattr(generator, "manual_seed"):
        return list(generator.get_state().tolist())
    return list(generator.random_raw(4).tolist())
