"""Follows a loader that a trainer iterates, so that it can go on in the middle."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from typing import Any

from ..state import _random
from ..state._loaders import Replayed, Say, Source
from ..state._tensors import make_all


def _itself(value: Any) -> Any:
    return value


class _Batches:
    """A loader's processes may get the trainer as a pickle, with its iterators."""

    def __init__(self, batches: Iterator[Any]) -> None:
        self.batches = batches

    def __iter__(self) -> Iterator[Any]:
        return self

    def __next__(self) -> Any:
        return next(self.batches)

    def __reduce__(self) -> Any:
        return _itself, (None,)


class Followed:
    """Stands in for a loader. With `looks_ahead`, its user holds one batch that it has not used.

    That batch is loaded again after a restart, with the random generators as they were for it.
    """

    def __init__(self, source: Source, say: Say, looks_ahead: bool = False) -> None:
        self.source, self.say, self.looks_ahead = source, say, looks_ahead
        # A sampler draws its seed at the first batch, and a trainer's hooks come before that.
        self.first: dict[str, Any] = {}
        self.before_last: dict[str, Any] = {}
        # Where its next iterator is to begin, and what to call once it is there.
        self.saved: dict[str, Any] | None = None
        self.on_resumed: Callable[[], None] = lambda: None
        self.is_after_restart = False

    def __getattr__(self, name: str) -> Any:
        return getattr(vars(self)["source"].items, name)

    def __len__(self) -> int:
        return len(self.source.items)

    def __reduce__(self) -> Any:
        return _itself, (self.source.items,)

    def __iter__(self) -> Iterator[Any]:
        return _Batches(self.begin())

    def begin(self) -> Iterator[Any]:
        source, saved, self.saved = self.source, self.saved, None
        if saved is None:
            source.taken, self.first = 0, {}
            return self.follow(source.begin(self.is_after_restart), is_resumed=False)
        self.first = saved["first"]
        # Its processes were started for this iterator, which drew a seed for them.
        if not saved.get("was_running", True) and is_running(source.items):
            source.items._iterator._shutdown_workers()
            source.items._iterator = None

        def iterate() -> Iterator[Any]:
            iterator = type(source).iterate(source)
            if self.first and isinstance(source, Replayed):
                source.set_random_state(self.first)
            return iterator

        vars(source)["iterate"] = iterate
        iterator = source.resume(saved, self.say)
        del vars(source)["iterate"]
        source.finish_resuming(saved)
        if self.looks_ahead:
            return self.follow(iterator, is_resumed=True, random=saved.get("random"))
        self.on_resumed()
        return self.follow(iterator, is_resumed=False)

    def follow(
        self, iterator: Iterator[Any], is_resumed: bool, random: Any = None
    ) -> Iterator[Any]:
        source = self.source
        if random:
            _random.restore(random)
        while True:
            if not self.first and isinstance(source, Replayed):
                self.first = source.random_state()
            if self.looks_ahead:
                self.before_last = {**source.capture(), "random": _random.capture()}
            try:
                item = next(iterator)
            except StopIteration:
                return
            finally:
                if is_resumed:
                    is_resumed = False
                    self.on_resumed()
            source.taken += 1
            yield item

    def capture(self) -> dict[str, Any]:
        return {**(self.before_last or self.source.capture()), "first": self.first}

    def capture_between_epochs(self) -> dict[str, Any]:
        return {"left": self.source.left()}

    def restore_between_epochs(self, saved: dict[str, Any]) -> None:
        self.is_after_restart = True
        self.source.take_over(make_all(saved["left"]))


def is_running(loader: Any) -> bool:
    """Whether it has persistent processes, which drew a seed when they began and draw no other."""
    return getattr(loader, "_iterator", None) is not None
