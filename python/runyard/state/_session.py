"""A worker's dealings with its agent: restoring its state, and keeping it whenever that is due."""

from __future__ import annotations

import contextlib
import os
import statistics
import sys
from collections import Counter, deque
from collections.abc import Callable, Iterator
from pathlib import Path
from time import perf_counter
from typing import Any

from .._errors import Error
from . import _random, _tensors
from ._agent import Agent
from ._format import STRUCTURE, Part
from ._slots import Slots
from ._training import Training, advice

STEPS_TIMED = 25
SLOW_STEP = 0.1
MOST_LEFT_OUT = 63
# A long wait for the other ranks says little about what the next copy will cost.
WAIT_PER_COPY = 3
ASSIGN = (
    "to go on with another value, undo that edit and assign the value between "
    "`state = runyard.keep(...)` and a loop over `state.steps(...)`"
)


def agent_socket() -> str | None:
    return os.environ.get("RUNYARD_STATE_SOCKET") or None


def read_ranks(parts: list[Part], rank: int) -> dict[str, Any]:
    """From one rank's parts, or from all, which give a partitioned optimizer all its state."""
    count = sum(STRUCTURE in part.header for part in parts)
    saved = _tensors.read(parts, rank % count)
    for other in range(count if count > 1 and saved["partitioned"] else 0):
        theirs = _tensors.read(parts, other)["objects"]
        for name in saved["partitioned"]:
            saved["objects"][name]["state"].update(theirs[name]["state"])
    return saved


def _given_back_bytes() -> int:
    """How far this process is below its peak, which it will reach again in the next step."""
    with Path("/proc/self/status").open(encoding="utf-8", errors="replace") as file:
        sizes = [int(line.split()[1]) for line in file if line.startswith(("VmHWM", "VmRSS"))]
    return (max(sizes, default=0) - min(sizes, default=0)) << 10


class Session:
    """Its user calls `restore`, `finish_restoring` and `enter`, then `count` after each turn.

    At a turn where `is_due`, it calls `keep`. Positions must grow, and be the same on all ranks.
    """

    def __init__(self, socket: str, objects: dict[str, Any] | None = None) -> None:
        self.said: set[str] = set()
        self.agent = Agent(socket)
        greeting = self.agent.greeting
        self.rank, self.ranks, self.is_strict = (
            greeting[it] for it in ("rank", "ranks", "is_strict")
        )
        self.every, self.shares = greeting["pace"]["every"], greeting["pace"]["shares"]
        self.slots = Slots(greeting["piece"], greeting["pieces"])
        self.training = Training({}, self.say)
        parts = list(map(Part, self.agent.map_parts()))
        self.saved: dict[str, Any] | None = read_ranks(parts, self.rank) if parts else None
        self.step = self.kept_step = self.saved["step"] if self.saved else 0
        self.position: list[int] = self.saved["position"] if self.saved else []
        self.said.update(self.saved["said"] if self.saved else ())
        self.known: dict[Any, _tensors.Known] = {}
        self.wanted: list[int] | None = None
        self.depth = self.left_out = 0
        # The steps of each optimizer since the last turn.
        self.updates: Counter[int] = Counter()
        self.has_optimizer = False
        self.step_times: deque[float] = deque(maxlen=STEPS_TIMED)
        self.last_step = self.looping = self.keeping = 0.0
        self.agent.note_turn(self.step, 0)
        self.watch_optimizers()
        if objects is not None:
            self.use(objects)

    def use(self, objects: dict[str, Any], hint: str = ASSIGN) -> None:
        """Makes these the objects to keep. `hint` says what to do about an edit that is refused."""
        self.training = Training(objects, self.say)
        self.has_optimizer = bool(self.training.optimizers)
        if self.saved:
            with self.explaining():
                self.training.take_edits(self.saved, hint)
            if self.saved["ranks"] != self.ranks:
                self.say(
                    f"the state was kept by {self.saved['ranks']} ranks and goes on with "
                    f"{self.ranks}, so its batches and random numbers are not an undisturbed run's"
                )

    def say(self, message: str, is_warning: bool = False) -> None:
        """Once, and from one rank."""
        if message not in self.said and self.rank == 0:
            self.said.add(message)
            self.agent.tell("say", message=message, is_warning=is_warning)

    @contextlib.contextmanager
    def explaining(self) -> Iterator[None]:
        try:
            yield
        except Error as error:
            raise Error(f"{error}. {advice()}") from None

    def watch_optimizers(self) -> None:
        hooks = sys.modules.get("torch.optim.optimizer")
        if hooks:
            # torch.compile would trace the hooks once, and never run them.
            untraced = sys.modules["torch"]._disable_dynamo
            hooks.register_optimizer_step_pre_hook(untraced(lambda *_: self.before_update()))
            hooks.register_optimizer_step_post_hook(untraced(lambda it, *_: self.on_update(it)))

    def before_update(self) -> None:
        self.slots.cuda.before_update()
        if self.training.unsettled and not self.saved:
            with self.explaining():
                self.training.settle_edits()

    def on_update(self, optimizer: Any) -> None:
        if not self.depth:
            return
        self.has_optimizer = True
        self.updates[id(optimizer)] += 1
        self.agent.note_turn(self.step, self.depth)
        training = self.training
        for kept in training.optimizers:
            if kept.inner is optimizer:
                kept.note_step()
        if not training.is_kept(optimizer):
            self.say(
                "an optimizer makes steps whose state is not kept, so a restart would reset it; "
                "keep it too, as in runyard.steps(..., optimizer=optimizer)",
                is_warning=True,
            )

    def restore(self) -> None:
        """Gives the objects their state. It may be repeated until `finish_restoring`."""
        if self.saved:
            with self.explaining():
                self.training.restore(self.saved, self.saved["ranks"] == self.ranks)
            for optimizer in self.training.optimizers:
                # Not every optimizer counts its steps, and the probe needs to know.
                optimizer.value._runyard_step = optimizer.inner._runyard_step = self.step

    def finish_restoring(self) -> None:
        """The random generators come last, since making a loader's iterator draws from them."""
        saved, self.saved = self.saved, None
        # A new rank must not draw what another does.
        if saved and self.rank < saved["ranks"]:
            _random.restore(saved["random"])
        self.updates.clear()
        self.last_step = perf_counter()

    def enter(self, depth: int) -> None:
        """Says how many loops are open. With none, a pause is no deadlock."""
        if depth and not self.depth:
            self.last_step = perf_counter()
        self.depth = depth
        self.agent.note_turn(self.step, depth)

    def count(self, is_innermost: bool = True) -> bool:
        """Returns whether the turn has made a step. If it has not, gradients may be pending."""
        steps = max(self.updates.values(), default=int(is_innermost and not self.has_optimizer))
        self.updates.clear()
        if steps:
            self.step, now = self.step + steps, perf_counter()
            self.step_times.append((now - self.last_step) / steps)
            self.looping, self.last_step = self.looping + now - self.last_step, now
        self.agent.note_turn(self.step, self.depth)
        return steps > 0

    def is_slow(self) -> bool:
        return not self.step_times or self.step_times[-1] > SLOW_STEP

    def is_due(self, position: list[int]) -> bool:
        if self.wanted is not None:
            return position >= self.wanted
        return bool(self.step // self.every > self.kept_step // self.every)

    def keep(
        self,
        position: list[int],
        loops: Callable[[], Any],
        is_last: bool = False,
        if_succeeds: bool = False,
    ) -> None:
        """`loops` gives what the caller needs to go on from there.

        The last state goes to the output folder, but with `if_succeeds` only if the worker does.
        """
        # A state that was kept before an edit is settled would pass for one that has it.
        if os.getpid() != self.agent.pid or (self.training.unsettled and not is_last):
            return
        began = perf_counter()
        self.slots.cuda.wait()
        waited = perf_counter() - began
        state = {
            **self.training.capture(),
            **{"step": self.step, "position": position, "ranks": self.ranks, "loops": loops()},
            "random": _random.capture(),
            "said": self.said,
        }
        flattened = _tensors.Flattened(state, *self.training.weights(self.shares), self.known)
        self.known = flattened.known
        structure, sizes = self.slots.plan(flattened)
        headroom = 0 if len(self.slots.mappings) > 2 * len(sizes) else _given_back_bytes()
        asked = perf_counter()
        answer, files = self.agent.ask(
            "open",
            position=position,
            step=self.step,
            sizes=sizes,
            headroom=headroom,
            is_last=is_last,
        )
        answered, setup = perf_counter(), answer.get("setup", 0.0)
        self.every, self.wanted, self.kept_step = (
            answer["pace"]["every"],
            answer.get("wanted"),
            self.step,
        )
        shared, self.shares = self.shares, answer["pace"]["shares"]
        if files:
            mappings, mapping = self.slots.map(flattened, answer["slots"], files)
            if shared != self.shares:
                self.keep(position, loops, is_last, if_succeeds)
                return
            wait, stalled = answered - asked - setup, self.slots.cuda.take_stalled_seconds()
            timings = {"looping": self.looping, "keeping": self.keeping}
            if self.step_times:
                timings["step"] = statistics.median(self.step_times)
            launched: list[float] = []

            def commit(digest: int | None) -> None:
                now = perf_counter()
                # On a GPU the training has gone on since the launch.
                held = (launched[0] if launched else now) - began - waited - setup - mapping - wait
                timings["copy"] = held + min(wait, WAIT_PER_COPY * held) + stalled
                timings["delay"] = now - launched[0] if launched else 0.0
                waits = is_last or (self.is_strict and not self.slots.cuda.thread)
                flags = {"is_last": is_last, "if_succeeds": if_succeeds, "waits": waits}
                (self.agent.ask if waits else self.agent.tell)(
                    "commit", digest=digest, timings=timings, **flags
                )

            self.slots.fill(flattened, structure, mappings, commit)
            launched.append(perf_counter())
            self.position, self.keeping, self.left_out = position, self.keeping + stalled, 0
            if is_last and not if_succeeds:
                self.slots.cuda.wait()
        elif self.wanted is None:
            # The others are far behind, or there is no room, so it asks less often.
            self.kept_step += self.every * self.left_out * (not self.is_strict)
            self.left_out = min(2 * self.left_out + 1, MOST_LEFT_OUT)
        seconds = perf_counter() - began - waited
        self.keeping, self.looping = self.keeping + seconds, self.looping + seconds
        self.last_step += seconds
