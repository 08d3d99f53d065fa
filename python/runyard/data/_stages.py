"""A stage: the tasks that run the same fused steps, each on its own partition."""

from __future__ import annotations

import pickle
import sys
import weakref
from collections import Counter
from collections.abc import Callable, Generator, Sequence
from concurrent.futures import Future
from pathlib import Path
from typing import TYPE_CHECKING, Any

import pyarrow as pa

from . import _arrow, _files, _options, _sinks, _task
from ._apply import MOST_ROUNDS, UNSETTLED, Apply
from ._errors import StepFailed
from ._scans import Read, Result, Stored
from ._steps import Built, Step
from ._store import digest, remove, token, write_whole
from ._surroundings import Surroundings
from ._task import Outcome, Output, Plan

if TYPE_CHECKING:
    from ._store import Store

    # With a function, its arguments, what it needs, and what it is called in messages.
    Submit = Callable[[Callable[..., Any], Sequence[Any], dict[str, Any], str], Future[Any]]

# It yields calls, and goes on when they have all returned.
Work = Generator[list["Future[Any]"], None, None]
DONE, SEEN = "done", "seen"
# By how much each wave of a `limit` is larger than the last.
WAVE_GROWTH = 8


class Stage:
    """Its folder is removed with the last reference to it. Once done, it lets go of its inputs."""

    key = ""
    # How many it has, and how many of them have returned in this run.
    tasks = calls = 0
    is_recovered = False
    # A frame holds it unfinished, so it outlasts a computation that fails.
    is_retained = False
    result: Result | None = None
    # Its first partitions, where a `limit` has needed no more.
    so_far: Result | None = None
    # The inputs of which it computes, by itself, only the partitions that it comes to.
    on_demand: Sequence[Compute] = ()
    folder: Path
    # When a named job began. Only such a job's partitions outlast a crash.
    job_began: int | None = None

    def __init__(self, label: str) -> None:
        self.label = label

    def inputs(self) -> list[Stage]:
        return []

    def is_ready(self) -> bool:
        return all(it.is_ready() if it in self.on_demand else it.result for it in self.inputs())

    def content(self) -> object:
        raise NotImplementedError

    def work(self, submit: Submit) -> Work:
        """Sets `result`."""
        raise NotImplementedError

    def open(self, store: Store) -> None:
        if hasattr(self, "folder"):
            return
        self.folder = store.folder / f"stage-{self.key}"
        self.folder.mkdir(exist_ok=True)
        self.job_began = store.began if store.is_named else None
        self.discard = weakref.finalize(self, store.discard, self.folder)
        self.discard.atexit = False

    def recover(self, store: Store) -> bool:
        """Takes the result that an earlier run has left."""
        try:
            result = pickle.loads((store.folder / f"stage-{self.key}" / DONE).read_bytes())
        except (OSError, EOFError, pickle.UnpicklingError):
            return False
        if not self.is_intact(result):
            return False
        self.open(store)
        self.result, self.is_recovered = result, True
        self.say_reused(self.tasks)
        return True

    def say_reused(self, count: int) -> None:
        if count and self.job_began:
            reused = f"{count} of {self.tasks} partition(s) of {self.label}"
            sys.stderr.write(f"runyard: reusing {reused} from an earlier run\n")

    def is_intact(self, result: Result) -> bool:
        found = (_task.finished(Path(output.path).parent) for output in result.outputs)
        return all(it and it.output == output for it, output in zip(found, result.outputs))

    def record(self) -> None:
        write_whole(self.folder / DONE, pickle.dumps(self.result))

    def forget_inputs(self) -> None:
        raise NotImplementedError


class Upload(Stage):
    """A table of the caller's."""

    def __init__(self, label: str, table: Any) -> None:
        super().__init__(label)
        self.table = table

    def content(self) -> object:
        from ._fingerprint import of_table

        return of_table(self.table)

    def work(self, submit: Submit) -> Work:
        table = self.table.unify_dictionaries().replace_schema_metadata()
        draft, folder = self.folder / f"draft-{token()}", self.folder / token()
        draft.mkdir()
        batches = table.to_batches(_sinks.ROW_GROUP_ROWS)
        written = _sinks.write_arrow(draft / _task.ROWS, table.schema, batches)
        output = _task.commit(draft, folder, written, {}, is_kept=bool(self.job_began)).output
        assert output
        self.result = Result([output], table.schema)
        yield []

    def forget_inputs(self) -> None:
        self.table = None


class Compute(Stage):
    def __init__(self, step: Step, sink: _sinks.Sink, enough: int | None = None) -> None:
        """It stops once the first partitions have `enough` rows."""
        super().__init__(step.label)
        self.step, self.sink, self.enough, self.tasks = step, sink, enough, step.partitions

    def inputs(self) -> list[Stage]:
        return [step.stage for step in self.step.fused() if isinstance(step, Stored)]

    def content(self) -> object:
        steps = [
            (type(it).__name__, it.identity, it.partitions, len(it.inputs), it.content())
            for it in self.step.fused()
        ]
        queries = (it.summary() for it in self.step.fused() if isinstance(it, Built))
        files = [file for query in queries for file in _files.named_in(query)]
        return steps, files, type(self.sink).__name__, vars(self.sink), self.enough

    def needs(self) -> dict[str, Any]:
        return _options.needs(step.options for step in self.step.fused())

    def forget_inputs(self) -> None:
        self.step, self.on_demand = Step(), ()

    def aligned_inputs(self) -> list[Compute]:
        """The unfinished ones of which each task needs only the partition with its own number."""
        reads = (it for it in self.step.fused() if isinstance(it, Read) and it.by == "files")
        return [
            it.stage
            for it in reads
            if isinstance(it.stage, Compute) and not it.stage.result and it.stage.enough is None
            if it.partitions == it.stage.tasks == self.tasks > 1
            if not any(step.may_widen() for step in it.stage.step.fused())
        ]

    def work(self, submit: Submit) -> Work:
        yield from self._compute(submit, self.tasks if self.enough is None else 1)
        self.result = self.so_far

    def _compute(self, submit: Submit, wanted: int, *, is_preview: bool = False) -> Work:
        """Sets `so_far` to at least so many partitions. Those of a preview never change again."""
        outcomes: dict[int, Outcome] = {}
        rounds: Counter[int] = Counter()
        while True:
            for below in self.on_demand:
                if not below.so_far or len(below.so_far.outputs) < wanted:
                    yield from below._compute(submit, wanted, is_preview=True)
            seen = self._seen()
            outcomes |= seen
            wanted, inferred = max(wanted, len(seen)), self._unified(outcomes)
            stale = [n for n in range(len(seen), wanted) if not _agrees(outcomes.get(n), inferred)]
            if stale:
                rounds[wanted] += 1
                self._check_rounds(rounds[wanted])
                yield from self._run(submit, stale, inferred, outcomes)
            elif wanted < self.tasks and not self._has_enough(outcomes):
                wanted = min(wanted * WAVE_GROWTH, self.tasks)
            else:
                break
        for index in range(wanted):
            if error := outcomes[index].error:
                raise StepFailed(error)
        outputs = [output for _, (output, *_) in sorted(outcomes.items()) if output]
        self.so_far = Result(outputs, self._schema(outputs))
        if is_preview:
            write_whole(self.folder / SEEN, pickle.dumps((self._input_tokens(), outcomes)))

    def _check_rounds(self, rounds: int) -> None:
        """Each round settles the types of one more function, unless they are left to chance."""
        labels = [step.label for step in self.step.fused() if isinstance(step, Apply)]
        if rounds > len(labels) + MOST_ROUNDS:
            raise StepFailed(f"{' or '.join(dict.fromkeys(labels))} failed: {UNSETTLED}")

    def _input_tokens(self) -> list[str]:
        """Inputs that were made again may have other rows in each partition than they had."""
        results = (stage.result or stage.so_far for stage in self.inputs())
        return [output.token for result in results if result for output in result.outputs]

    def _seen(self) -> dict[int, Outcome]:
        """The partitions of its previews, also those in an earlier run of a named job."""
        try:
            tokens, outcomes = pickle.loads((self.folder / SEEN).read_bytes())
        except (OSError, EOFError, pickle.UnpicklingError):
            return {}
        is_intact = self.is_intact(Result([it.output for it in outcomes.values()], None))
        return outcomes if is_intact and set(tokens) <= set(self._input_tokens()) else {}

    def _has_enough(self, outcomes: dict[int, Outcome]) -> bool:
        outputs = [outcome.output for outcome in outcomes.values() if outcome.output]
        has_all = len(outputs) == len(outcomes) and any(output.schema for output in outputs)
        return has_all and sum(output.rows for output in outputs) >= (self.enough or 0)

    def _run(
        self,
        submit: Submit,
        indexes: list[int],
        inferred: dict[str, Any],
        outcomes: dict[int, Outcome],
    ) -> Work:
        types = [(key, schema.serialize().to_pybytes()) for key, schema in sorted(inferred.items())]
        generation = digest(self._input_tokens(), types)[:12]
        present = {path.name for path in self.folder.glob(f"{generation}-*")}
        plan = self.folder / f"plan-{token()}"
        contents = Plan(plan.name, self.step, self.sink, inferred, self.job_began)
        plan.write_bytes(pickle.dumps(contents))
        labels = [step.label for step in self.step.fused() if step.inputs] or [self.label]
        who, needs, calls = " or ".join(dict.fromkeys(labels)), self.needs(), {}
        # What a task prints comes from a function.
        printers = [step.label for step in self.step.fused() if isinstance(step, Apply)]
        function = _named(_task.run, (printers or labels)[-1].partition(" ")[0])
        # Variables may be secrets, so they go with each call, and not into the plan's file.
        around = next(filter(None, (it.surroundings for it in self.step.fused())), Surroundings())
        for index in indexes:
            name = f"{generation}-{index}"
            if name in present:
                if outcome := _task.finished(self.folder / name):
                    outcomes[index] = outcome
                    continue
                remove(self.folder / name)
            failure = f"{who} failed on partition {index} of {self.step.partitions}"
            calls[index] = submit(function, (str(plan), index, name, around), needs, failure)
        self.say_reused(len(indexes) - len(calls))
        while calls:
            yield list(calls.values())
            outcomes.update({index: call.result() for index, call in calls.items()})
            # One large group may need more than a task's share of its node.
            outgrown, calls = [index for index in calls if outcomes[index].outgrown], {}
            for index in outgrown:
                error, memory = str(outcomes[index].error), 2 * outcomes[index].outgrown
                if "memory" in needs:
                    raise StepFailed(error)
                arguments = (str(plan), index, f"{generation}-{index}", around)
                failure = f"{error}\n  with twice the memory"
                calls[index] = submit(function, arguments, {**needs, "memory": memory}, failure)
        plan.unlink()

    def _unified(self, outcomes: dict[int, Outcome]) -> dict[str, Any]:
        unified: dict[str, Any] = {}
        for step in self.step.fused():
            for index, outcome in sorted(outcomes.items()):
                if isinstance(step, Apply) and step.identity in outcome.inferred:
                    known = unified.get(step.identity, _arrow.UNKNOWN)
                    try:
                        unified[step.identity] = step.widened(
                            known, outcome.inferred[step.identity]
                        )
                    except TypeError as error:
                        raise self._mismatch(step.label, index, error) from None
        return unified

    def _schema(self, outputs: list[Output]) -> Any:
        """SQL such as PIVOT may give each partition other columns."""
        schema = outputs[0].schema
        for index, output in enumerate(outputs):
            try:
                schema = _arrow.unify([schema, output.schema]) if schema else output.schema
            except pa.ArrowException as error:
                raise self._mismatch(self.label, index, error) from None
        return schema

    def _mismatch(self, label: str, index: int, error: Exception) -> StepFailed:
        place = f"partition {index} of {self.tasks}"
        return StepFailed(f"{label} failed on {place}, which differs from those before: {error}")


def _agrees(outcome: Outcome | None, inferred: dict[str, Any]) -> bool:
    return bool(outcome and all(inferred[key] == it for key, it in outcome.inferred.items()))


def _named(function: Callable[..., Any], name: str) -> Callable[..., Any]:
    """Tasks are named after their function, in logs and before what they print."""

    def call(*arguments: Any) -> Any:
        return function(*arguments)

    call.__name__ = name
    return call
