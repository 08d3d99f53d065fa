"""Goes on in the middle of a loader, without loading the batches that are skipped."""

from __future__ import annotations

import contextlib
import copy
import itertools
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any

from . import _random
from ._objects import Generator, is_a, is_generator
from ._tensors import make_all

Say = Callable[[str], None]


class Source:
    """A sequence, such as a range."""

    def __init__(self, items: Any) -> None:
        self.items: Any = items
        # How many of its items have been given.
        self.taken = 0

    def iterate(self) -> Iterator[Any]:
        iterator: Iterator[Any] = iter(self.items)
        return iterator

    def begin(self, is_after_restart: bool) -> Iterator[Any]:
        return self.iterate()

    def capture(self) -> dict[str, Any]:
        return {"taken": self.taken}

    def resume(self, saved: dict[str, Any], say: Say) -> Iterator[Any]:
        self.taken = saved["taken"]
        return (self.items[index] for index in range(self.taken, len(self.items)))

    def finish_resuming(self, saved: dict[str, Any]) -> None:
        """Comes after the other objects have been restored."""

    def left(self) -> Any:
        """What a finished loop leaves in the loader for the next."""

    def take_over(self, left: Any) -> None:
        """Gives that to the loader after a restart."""

    def is_at_the_end(self) -> bool:
        with contextlib.suppress(TypeError):
            return self.taken == len(self.items)
        return False


def _follow_collator(collator: Any) -> None:
    """Transformers wraps it, and its own makes a generator only at the first batch."""
    collator = getattr(collator, "data_collator", collator)
    if hasattr(collator, "create_rng") and collator.seed and collator.generator is None:
        collator.create_rng()
    for name, value in getattr(collator, "__dict__", {}).items():
        if is_generator(value):
            _random.add(f"{type(collator).__name__}.{name}", Generator(name, value))


class Replayed(Source):
    """It is begun again with the random generators as they were, so that it has the same order."""

    def __init__(self, items: Any) -> None:
        super().__init__(items)
        self.start: dict[str, Any] = {}
        batches = getattr(items, "batch_sampler", None)
        self.sampler = getattr(batches, "sampler", getattr(items, "sampler", None))
        owners = (items, batches, self.sampler, getattr(items, "dataset", None))
        values = [it for owner in owners for it in getattr(owner, "__dict__", {}).values()]
        self.generators = [Generator("", it) for it in values if is_generator(it)]
        if not getattr(items, "num_workers", 0):
            _follow_collator(getattr(items, "collate_fn", None))

    def random_state(self) -> dict[str, Any]:
        return {"global": _random.capture(), "own": [it.capture() for it in self.generators]}

    def set_generators(self, states: list[Any]) -> None:
        for generator, state in zip(self.generators, states):
            generator.restore(state)

    def set_random_state(self, state: dict[str, Any]) -> None:
        _random.restore(state["global"])
        self.set_generators(state["own"])

    def begin(self, is_after_restart: bool) -> Iterator[Any]:
        self.start = self.random_state()
        return self.iterate()

    def capture(self) -> dict[str, Any]:
        own = [it.capture() for it in self.generators]
        return {"taken": self.taken, "start": self.start, "own": own}

    def resume(self, saved: dict[str, Any], say: Say) -> Iterator[Any]:
        self.taken, self.start = saved["taken"], saved["start"]
        self.set_random_state(self.start)
        say(
            "this loader has neither indices nor state_dict(), so the batches that were done are "
            "loaded again and skipped; that is exact only if its order comes from a seed"
        )
        iterator = self.iterate()
        next(itertools.islice(iterator, self.taken, self.taken), None)
        return iterator

    def finish_resuming(self, saved: dict[str, Any]) -> None:
        self.set_generators(saved["own"])

    def left(self) -> Any:
        return [it.capture() for it in self.generators]

    def take_over(self, left: Any) -> None:
        self.set_generators(left)


class Stateful(Replayed):
    """Its state may leave its generators out, as torchdata's does."""

    def capture(self) -> dict[str, Any]:
        return {**super().capture(), "state": self.items.state_dict()}

    def resume(self, saved: dict[str, Any], say: Say) -> Iterator[Any]:
        self.taken, self.start = saved["taken"], saved["start"]
        self.set_random_state(self.start)
        self.items.load_state_dict(make_all(saved["state"]))
        return self.iterate()

    def left(self) -> Any:
        # A DataLoader begins afresh in each epoch.
        goes_on = not is_a(self.items, "torch.utils.data", "DataLoader")
        return super().left(), copy.deepcopy(self.items.state_dict()) if goes_on else None

    def take_over(self, left: Any) -> None:
        super().take_over(left[0])
        if left[1] is not None:
            self.items.load_state_dict(left[1])


class _Skipping:
    """A sampler that leaves out its first indices while `count` is set."""

    def __init__(self, sampler: Any, count: int) -> None:
        self.sampler, self.count = sampler, count

    def __iter__(self) -> Iterator[Any]:
        return itertools.islice(iter(self.sampler), self.count, None)

    def __len__(self) -> int:
        return len(self.sampler)


class Indexed(Replayed):
    """A DataLoader of a dataset with indices."""

    def start_processes(self) -> None:
        """Those that persist draw a seed only in their first epoch, which is over."""
        if self.items.persistent_workers and self.items._iterator is None:
            before = self.random_state()
            iter(self.items)
            self.set_random_state(before)

    def begin(self, is_after_restart: bool) -> Iterator[Any]:
        if is_after_restart:
            self.start_processes()
        self.was_running = self.items._iterator is not None
        return super().begin(is_after_restart)

    def capture(self) -> dict[str, Any]:
        replicas = getattr(self.sampler, "num_replicas", 1)
        return {**super().capture(), "was_running": self.was_running, "replicas": replicas}

    def resume(self, saved: dict[str, Any], say: Say) -> Iterator[Any]:
        loader, self.start, self.was_running = self.items, saved["start"], saved["was_running"]
        # A DistributedSampler deals one order out in turn, whatever the number of ranks.
        self.taken = saved["taken"] * saved["replicas"] // getattr(self.sampler, "num_replicas", 1)
        if self.was_running:
            self.start_processes()
        self.set_random_state(self.start)
        if not loader.num_workers:
            iterator = self.iterate()
            next(itertools.islice(vars(iterator)["_sampler_iter"], self.taken, self.taken), None)
            return iterator
        say(
            "the loader goes on with the same samples, but its processes have new random states; "
            "if the dataset draws random numbers there, they differ from an undisturbed run's"
        )
        # Its processes are given their first indices while the iterator is made.
        key = "sampler" if loader.batch_sampler is None else "batch_sampler"
        skipping = vars(loader)[key] = _Skipping(getattr(loader, key), self.taken)
        if loader._iterator is not None:
            loader._iterator._index_sampler = skipping
        try:
            return self.iterate()
        finally:
            vars(loader)[key], skipping.count = skipping.sampler, 0


def source_of(items: Iterable[Any]) -> Source:
    if hasattr(items, "state_dict") and hasattr(items, "load_state_dict"):
        return Stateful(items)
    if isinstance(items, Sequence):
        return Source(items)
    if is_a(items, "torch.utils.data", "DataLoader"):
        # A subclass may make its batches in its own way.
        is_ordinary = type(items).__iter__.__qualname__ == "DataLoader.__iter__"
        if is_ordinary and not is_a(vars(items)["dataset"], "torch.utils.data", "IterableDataset"):
            return Indexed(items)
    return Replayed(items)
