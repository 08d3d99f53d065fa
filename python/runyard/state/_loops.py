"""The loops that go on from the last finished step."""

from __future__ import annotations

import contextlib
import inspect
import itertools
import linecache
import opcode
import sys
from collections.abc import Iterable, Iterator, MutableMapping
from dataclasses import dataclass
from operator import length_hint
from types import FrameType
from typing import Any, Generic, TypeVar

from .._errors import Error
from . import _replay
from ._loaders import Source, source_of
from ._session import Session, agent_socket
from ._tensors import make_all
from ._training import kind_of

Item = TypeVar("Item")
ENDS_KEPT = 8


def keep(**objects: Any) -> State:
    """Keeps these objects' state across faults, and restores it now if this run has any.

    Each is anything with `state_dict()`, a random generator, a tensor, or a dict or list.
    """
    return State(objects)


def steps(count: int, /, **objects: Any) -> Loop[int]:
    """Like `range(count)`, but after a fault it goes on from the last finished step.

    for step in runyard.steps(1000, model=model, optimizer=optimizer):
    """
    return State(objects, restores_at_once=False).steps(count)


def variables(*names: str) -> MutableMapping[str, Any]:
    """Global variables of the calling module, as a dict for `keep` or `steps` to keep."""
    return _Variables(sys._getframe(1).f_globals, names)


class _Variables(MutableMapping[str, Any]):
    def __init__(self, scope: dict[str, Any], names: tuple[str, ...]) -> None:
        missing = [name for name in names if name not in scope]
        if missing:
            raise NameError(f"{missing[0]} is no global variable yet; keep a local one in a dict")
        self.scope, self.names = scope, names

    def __getitem__(self, name: str) -> Any:
        return self.scope[name]

    def __setitem__(self, name: str, value: Any) -> None:
        self.scope[name] = value

    def __delitem__(self, name: str) -> None:
        del self.scope[name]

    def __iter__(self) -> Iterator[str]:
        return (name for name in self.names if name in self.scope)

    def __len__(self) -> int:
        return sum(1 for _ in self)


@dataclass(eq=False, repr=False)
class Loop(Generic[Item]):
    """What `steps`, `epochs` and `batches` give. Its length is that of an undisturbed loop."""

    _loops: _Loops | None
    _items: Iterable[Any]
    _count: int | None
    _is_numbered: bool = False

    def __len__(self) -> int:
        if self._count is None:
            return len(self._items)  # type: ignore[arg-type]
        return min(self._count, length_hint(self._items, self._count))

    def __iter__(self) -> Iterator[Item]:
        if self._loops is None:
            items = itertools.islice(self._items, self._count)
            return iter(enumerate(items) if self._is_numbered else items)
        caller = sys._getframe(1)
        line = linecache.getline(caller.f_code.co_filename, caller.f_lineno)
        is_miscounted = "enumerate(" in line and not self._is_numbered
        return self._loops.run(self._items, self._count, self._is_numbered, is_miscounted)


class State:
    """What `runyard.keep` gives. Its loops may follow each other, or be one inside another."""

    def __init__(self, objects: dict[str, Any], restores_at_once: bool = True) -> None:
        objects = {name: value for name, value in objects.items() if value is not None}
        for name, value in objects.items():
            kind_of(name, value)
        socket = agent_socket()
        self._loops = _Loops(Session(socket, objects)) if socket else None
        if self._loops and restores_at_once:
            self._loops.session.restore()

    def steps(self, count: int) -> Loop[int]:
        """Like `range(count)`."""
        return Loop(self._loops, range(count), max(count, 0))

    def epochs(self, count: int) -> Loop[int]:
        """Like `range(count)`. After a fault, it begins with the epoch that was under way."""
        return self.steps(count)

    def batches(self, loader: Iterable[Item], count: int | None = None) -> Loop[Item]:
        """The loader's batches, or `count` of them. After a fault, it skips those that are done."""
        return Loop(self._loops, loader, count)

    def enumerate(self, loader: Iterable[Item], count: int | None = None) -> Loop[tuple[int, Item]]:
        """Like `batches`, with each batch's number in its epoch."""
        return Loop(self._loops, loader, count, True)


def _is_breaking(frame: FrameType | None) -> bool:
    """Whether a `break` or a `return` closes this generator. An exception may come in mid-step."""
    while frame and frame.f_code.co_flags & inspect.CO_GENERATOR:
        frame = frame.f_back
    instruction = frame and opcode.opname[frame.f_code.co_code[frame.f_lasti]]
    return instruction in ("POP_TOP", "POP_ITER")


class _Open:
    """A loop that has begun and not ended."""

    def __init__(self, number: int, source: Source) -> None:
        self.number, self.source = number, source
        # Its finished turns, the loops begun in the present one, and the step before that one.
        self.turns = self.inner = self.first_step = 0
        # What the present turn began with, if a restart may come back to a loop inside it.
        self.start = b""
        self.has_inner_steps = False


class _Loops:
    """A position has each open loop's number among those of its level, and its finished turns."""

    def __init__(self, session: Session) -> None:
        self.session = session
        self.open: list[_Open] = []
        self.outermost = 0
        # What the latest loops of each open turn have ended with, by their paths.
        self.ends: dict[tuple[int, ...], bytes] = (
            dict(session.saved["loops"]["ends"]) if session.saved else {}
        )
        # Of the latest outermost loops that have one, by their numbers.
        self.counts: dict[int, int] = (
            dict(session.saved["loops"].get("counts", {})) if session.saved else {}
        )
        self.hooks: list[Any] | None = None
        self.last_list: tuple[Any, int] = (None, 0)
        # Whether the last turn left no gradients pending.
        self.is_clean = True
        # What each loader's last loop has left in it, by the loop's place among its epoch's.
        self.left: dict[tuple[int, int], Any] = {}
        self.unrestored = make_all(session.saved["loops"]["left"]) if session.saved else {}

    def position(self) -> list[int]:
        return [number for loop in self.open for number in (loop.number, loop.turns)]

    def capture(self) -> dict[str, Any]:
        return {
            "open": [{**loop.source.capture(), "turn": loop.start} for loop in self.open],
            "left": {**self.unrestored, **self.left},
            "ends": self.ends,
            "counts": self.counts,
        }

    def run(
        self, items: Iterable[Any], count: int | None, is_numbered: bool, is_miscounted: bool
    ) -> Iterator[Any]:
        session, depth = self.session, len(self.open)
        session.training.before_loop(session.saved)
        if self.open:
            number, self.open[-1].inner = self.open[-1].inner, self.open[-1].inner + 1
        else:
            number, self.outermost = self.outermost, self.outermost + 1
        path = [*self.position(), number]
        first = (
            getattr(items, "__dict__", {}).setdefault("_runyard_loop", number) if not depth else 0
        )
        if session.saved and path < session.position[: len(path)]:
            if not depth and self.counts.get(number, count) != count:
                session.say(
                    f"a loop now has a count of {count}, not {self.counts[number]}, which has no "
                    "effect, since the kept state is that of a later loop",
                    is_warning=True,
                )
            self.replay(self.ends.get(tuple(path), b""))
            return
        if not depth and count is not None:
            self.counts = dict([*self.counts.items(), (number, count)][-ENDS_KEPT:])
        loop = _Open(number, source_of(items))
        # Outside `epochs`, a loader is known by the first loop that it was in.
        key = (depth, number if depth else first)
        has_ended = self.has_ended_early(path, count)
        iterator = self.begin(loop, path, key)
        left = None if count is None else max(count - loop.source.taken, 0)
        if loop.turns and is_miscounted:
            session.say(
                "enumerate() counts from 0 again after a restart; for each batch's own number, "
                "use state.enumerate(loader)",
                is_warning=True,
            )
        self.open.append(loop)
        session.enter(len(self.open))
        self.check_order(items)
        is_first = True
        try:
            for item in itertools.islice(iterator, 0 if has_ended else left):
                self.begin_turn(loop, is_first)
                is_first = False
                loop.source.taken += 1
                yield (loop.source.taken - 1, item) if is_numbered else item
                if self.open[depth : depth + 1] != [loop]:
                    raise Error("runyard's loops must follow each other, or be one inside another")
                del self.open[depth + 1 :]
                self.finish_turn(loop, count)
        except GeneratorExit:
            if self.open[:1] == [loop] and not session.saved and _is_breaking(sys._getframe()):
                with contextlib.suppress(Exception):
                    self.finish_early(loop, count)
            raise
        else:
            if session.saved and session.position[: len(path)] == path:
                self.finish_restoring()
            if not depth and self.position() > session.position:
                is_loader = type(items) is not range
                session.keep(self.position(), self.capture, is_last=True, if_succeeds=is_loader)
        finally:
            if self.open[depth : depth + 1] == [loop]:
                self.left[key] = loop.source.left()
                del self.open[depth:]
                session.enter(depth)
                self.note_end(path)

    def has_ended_early(self, path: list[int], count: int | None) -> bool:
        """The turn that came to the `break` is done, so nothing would end the loop there again."""
        session = self.session
        if not session.saved or session.position[:-1] != path:
            return False
        earlier = session.saved["loops"].get("broken_count", ...)
        if earlier != count:
            if earlier is not ... and not session.has_optimizer:
                session.say("the turn that ended with `break` is done again, from its start")
            return False
        session.say(
            f"the loop has ended with `break` after step {session.step}, so it is not run again; "
            "to train on, give it another count"
        )
        return True

    def begin(self, loop: _Open, path: list[int], key: tuple[int, int]) -> Iterator[Any]:
        session, source = self.session, loop.source
        left = self.unrestored.pop(key, None)
        if not session.saved or session.position[: len(path)] != path:
            self.finish_restoring()
            if left is not None:
                source.take_over(left)
            return source.begin(is_after_restart=left is not None)
        saved, loop.turns = (
            session.saved["loops"]["open"][len(self.open)],
            session.position[len(path)],
        )
        is_innermost = len(session.position) == len(path) + 1
        # An outer loop gives its unfinished turn again.
        iterator = source.resume(
            {**saved, "taken": saved["taken"] - (not is_innermost)}, session.say
        )
        if is_innermost:
            self.finish_restoring()
            source.finish_resuming(saved)
        return iterator

    def finish_restoring(self) -> None:
        """The code on the way here has run again, and may have changed what is kept."""
        while self.hooks:
            self.hooks.pop().remove()
        if self.session.saved:
            self.session.restore()
            self.session.finish_restoring()

    def check_order(self, items: Iterable[Any]) -> None:
        if type(items) is not list:
            return
        (last, order), self.last_list = self.last_list, (items, hash(tuple(map(id, items))))
        if last is items and order != self.last_list[1] and not self.session.training.has(items):
            self.session.say(
                "a list of batches is changed in place, and a restart would give it another order; "
                "keep it too, as in runyard.keep(..., order=batches)",
                is_warning=True,
            )

    def replay(self, marked: bytes) -> None:
        """The code that follows runs again, on the way to the restored step."""
        session = self.session
        if marked and session.saved:
            _replay.go_back(session.training, marked, session.rank >= session.saved["ranks"])
        if self.hooks is None:
            self.hooks = _replay.watch_models(session.training, session.say)

    def note_end(self, path: list[int]) -> None:
        if (not self.open or self.open[-1].start) and not sys.is_finalizing():
            self.ends[tuple(path)] = _replay.mark(self.session.training, has_values=True)
            self.ends = dict(list(self.ends.items())[-ENDS_KEPT:])

    def begin_turn(self, loop: _Open, is_first: bool) -> None:
        session, depth = self.session, 2 * len(self.open)
        if session.saved:
            loop.start = session.saved["loops"]["open"][len(self.open) - 1]["turn"]
            self.replay(loop.start)
        else:
            # A mark takes too long to make at each of many quick steps.
            is_likely = is_first or loop.has_inner_steps
            is_marked = is_likely or session.is_slow()
            loop.start = _replay.mark(session.training, is_likely) if is_marked else b""
            if loop.inner:
                self.ends = {path: it for path, it in self.ends.items() if len(path) < depth}
        loop.inner, loop.first_step, loop.has_inner_steps = 0, session.step, False

    def finish_turn(self, loop: _Open, count: int | None) -> None:
        session = self.session
        if session.saved:
            raise Error("the script has not come to the loop in which its state was kept")
        loop.turns, loop.has_inner_steps = loop.turns + 1, session.step > loop.first_step
        has_stepped = session.count(is_innermost=not loop.inner)
        self.is_clean = has_stepped or (self.is_clean and loop.inner > 0)
        # The code after an inner loop may need that loop to have had a turn.
        is_at_the_end = loop.source.taken == count or loop.source.is_at_the_end()
        if self.is_clean and not is_at_the_end and session.is_due(self.position()):
            session.keep(self.position(), self.capture)

    def finish_early(self, loop: _Open, count: int | None) -> None:
        """After a fault the loop must come to its `break` again, so this counts only at success."""
        session = self.session
        del self.open[1:]
        session.count(is_innermost=False)
        has_stepped = session.step > loop.first_step
        if has_stepped:
            loop.turns += 1
        else:
            loop.source.taken -= 1
        # Only an optimizer shows that the `break` came before the turn's work.
        ending = {"broken_count": count} if has_stepped or not session.has_optimizer else {}
        if self.position() > session.position:
            session.keep(
                self.position(), lambda: self.capture() | ending, is_last=True, if_succeeds=True
            )
