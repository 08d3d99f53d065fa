"""Decides which of a script's trainings the kept state belongs to, and keeps one of them."""

from __future__ import annotations

import functools
import os
from collections.abc import Callable
from typing import Any

from .._errors import Error
from ..state import _random
from ..state._session import Session, agent_socket
from ..state._tensors import make_all
from ..state._training import advice
from ._calls import present_call

HINT = "go on with the earlier value, or change it from a callback"
STOPPED_EARLY = "early stopping has ended this training; to train on, give it more patience"
# A checkpoint has no random generators or place in the loader, so these steps are worth redoing.
INTERVALS_REDONE = 2


def is_asked_for() -> bool:
    return os.environ.get("RUNYARD_KEEP_STATE") == "1"


def refuse(what: str) -> Error:
    return Error(
        f"runyard cannot keep the state of {what}; leave out --keep-state and KeepState, and go on "
        "from the trainer's own checkpoints"
    )


def wrap(owner: Any, name: str) -> Callable[[Callable[..., Any]], None]:
    """Replaces a method with the decorated function, whose first argument is that method."""

    def replace(wrapper: Callable[..., Any]) -> None:
        plain = getattr(owner, name)

        @functools.wraps(plain)
        def wrapped(*arguments: Any, **named: Any) -> Any:
            return wrapper(plain, *arguments, **named)

        setattr(owner, name, wrapped)

    return replace


class Script:
    """What the trainings of a worker share."""

    def __init__(self) -> None:
        self.session = session = Session(agent_socket() or "")
        # The kept state, until a training has taken it or begun in its place.
        self.saved, session.saved = session.saved, None
        if self.saved and "training" not in self.saved["loops"]:
            raise Error(f"the kept state is not a trainer's. {advice()}")
        record = self.saved["loops"]["training"] if self.saved else {"earlier": []}
        # The names of the trainings that have finished, in any attempt and in this one.
        self.earlier: list[Any] = list(record["earlier"])
        self.finished: list[Any] = []
        # Where trainings that were done again have written checkpoints over those of others.
        self.overwritten: set[str] = set()


@functools.cache
def script() -> Script:
    return Script()


class KeptTraining:
    """Its user calls `use`, and `restore` and `finish_restoring` if there is a `saved` state.

    `step` is where the trainer stands, perhaps from a checkpoint of its own. `folders` are those in
    which it replaces checkpoints. A position begins with the training's number and its step.
    """

    def __init__(self, step: int, folders: set[str]) -> None:
        self.script, self.session = script(), script().session
        call = present_call()
        self.call, self.source = (call.sites, call.turns), call.source
        self.name = (*self.call, self.script.finished.count(self.call))
        self.number = self.session.position[0] + 1 if self.session.position else 0
        # The run's step is that of all its trainings together.
        self.base = self.session.step - step * bool(self.session.step)
        # It had finished before the kept one began, so it runs again and keeps nothing.
        self.is_repeat = bool(self.script.saved) and self.name in self.script.earlier
        self.saved: dict[str, Any] | None = None
        if self.is_repeat:
            self.script.overwritten |= folders
            self.session.say(
                "the kept state is that of a later training, and the script does those before it "
                "again; to save that time, let it skip the ones that it has finished"
            )
        elif self.script.saved:
            self.take(step, folders)

    def take(self, step: int, folders: set[str]) -> None:
        script, session = self.script, self.session
        saved: Any = script.saved
        record, script.saved = saved["loops"]["training"], None
        if not self.is_that_of(record):
            if record["is_finished"]:
                script.earlier.append(record["name"])
            if not record["is_finished"] or record["source"] != self.source:
                session.say(
                    "the kept state is that of a training from another call or another turn of a "
                    "loop, so this one begins without it",
                    is_warning=True,
                )
        elif folders & script.overwritten:
            session.say(
                "an earlier training has run again in this one's folder of checkpoints, so this "
                "one begins again too; give each training a folder of its own",
                is_warning=True,
            )
        elif step > saved["position"][1] + INTERVALS_REDONE * record["every"]:
            self.number, self.base = saved["position"][0], record["base"]
            session.say(
                f"the trainer's checkpoint of step {step} is newer than the kept state, so it goes "
                "on from there, as exactly as the trainer itself can"
            )
        else:
            self.number, self.base = saved["position"][0], record["base"]
            session.saved, self.saved = saved, saved["loops"]

    def is_that_of(self, record: dict[str, Any]) -> bool:
        if record["source"] == self.source or record["is_finished"] or self.script.earlier:
            return bool(self.name == record["name"])
        # An edit may have changed the call of a script's first training.
        return bool(self.name[1:] == record["name"][1:])

    def use(self, objects: dict[str, Any]) -> None:
        if not self.is_repeat:
            self.session.use({name: it for name, it in objects.items() if it is not None}, HINT)
            if self.session.saved and not self.session.training.has_loaded:
                self.session.training.note_other_weights(self.session.saved)
            self.session.enter(1)

    def made(self, key: str) -> Any:
        """A part of the saved state, with tensors of its own."""
        return make_all(self.saved[key]) if self.saved else None

    def finish_restoring(self) -> None:
        self.saved = None
        self.session.finish_restoring()

    def count(self, step: int) -> bool:
        """Returns whether an optimizer has made a step since the last call."""
        if self.is_repeat:
            return False
        has_stepped = self.session.count()
        self.session.step = self.base + step
        return has_stepped

    def keep(
        self,
        place: list[int],
        capture: Callable[[], dict[str, Any]],
        is_forced: bool,
        is_finished: bool = False,
        if_succeeds: bool = False,
    ) -> None:
        session, position = self.session, [self.number, *place]
        if self.is_repeat or position <= session.position:
            return
        if is_forced or is_finished or session.is_due(position):
            record = {
                **{"name": self.name, "source": self.source, "earlier": self.script.earlier},
                **{"base": self.base, "every": session.every, "is_finished": is_finished},
            }
            session.keep(
                position, lambda: {**capture(), "training": record}, is_finished, if_succeeds
            )

    def end(self, is_finished: bool) -> None:
        if is_finished:
            self.script.finished.append(self.call)
            self.script.earlier += [self.name] * (self.name not in self.script.earlier)
        self.session.saved = None
        self.session.enter(0)
        _random.forget_others()
