"""Runs stages on the Executor, each as soon as its inputs are done."""

from __future__ import annotations

import contextlib
import queue
import sys
import weakref
from collections import Counter
from collections.abc import Callable, Iterator, Mapping, Sequence
from concurrent.futures import BrokenExecutor, Future, wait
from typing import TYPE_CHECKING, Any

from .._errors import BadInput
from . import _explain, _files, _graph, _inspection, _opened
from ._errors import StepFailed
from ._progress import Progress
from ._publish import Publish
from ._rewrites import Rewrites
from ._scans import Scan, Stored
from ._stages import Compute, Stage, Work
from ._steps import Sql, Step
from ._store import Store, digest, token
from ._validate import validate

if TYPE_CHECKING:
    from ..executor._executor import Executor


class Driver:
    def __init__(
        self,
        pool: Executor,
        store: Store,
        defaults: Mapping[str, Any],
        progress: bool | None,
        environment: str,
    ) -> None:
        self.pool, self.store, self.defaults, self.progress = pool, store, defaults, progress
        self.has_failed, self._environment = False, environment
        self._may_have_stale_stages = store.is_named
        # Those of a failed computation may still run.
        self.calls: set[Future[Any]] = set()
        # What a named job would want back after a crash.
        self._kept: dict[str, Stage] = {}
        self._retained: list[tuple[weakref.ref[Step], Stage]] = []
        self._alive: weakref.WeakValueDictionary[str, Stage] = weakref.WeakValueDictionary()
        # The keys of the writes that this run has made.
        self.written: set[str] = set()
        self._counts: Counter[str] = Counter()
        self._rewrites = Rewrites(store.folder)

    def numbered(self, *likeness: object) -> str:
        """Another at each call, and the same in each run of a named job."""
        key = digest(likeness)
        self._counts[key] += 1
        return digest(self.store.job, key, self._counts[key])

    def check_writes(self, targets: Sequence[Step]) -> None:
        """Before any work is done for them."""
        steps = _graph.in_order(targets)
        writes = [it for it in steps if isinstance(it, _graph.Write) and not _graph.stored(it)]
        for write in (it for it in writes if not it.delivery.key):
            if self.store.is_named and write.delivery.mode != "overwrite":
                self._restore_input(write)
            lineage = _lineage(write) if self.store.is_named else None
            write.delivery.key = self.numbered(write.delivery.folder.real_location(), lineage)
        for step in steps if self.store.is_named else ():
            if isinstance(step, Scan):
                self._rewrites.note_read(step.source.files)
            elif isinstance(step, Sql):
                self._rewrites.note_read(_files.named_in(step.text))
        deliveries = [write.delivery for write in writes]
        for delivery in deliveries:
            place = delivery.folder.real_location()
            for other in (it for it in deliveries if it is not delivery):
                is_same = other.folder.real_location() == place
                is_nested = delivery.folder.holds(other.folder) or other.folder.holds(
                    delivery.folder
                )
                if (is_nested and delivery.mode == "overwrite") or (
                    is_same and other.layout.kind() != delivery.layout.kind()
                ):
                    advice = 'give each its own folder, or the same form and no mode="overwrite"'
                    raise BadInput(f"two frames are written to {place}\n  help: {advice}")
            delivery.folder.check()
            try:
                if self.store.is_named:
                    self._rewrites.admit(delivery)
                delivery.check({it.key for it in deliveries})
            except OSError as error:
                raise BadInput(f"cannot write to {place}: {error}") from None

    def _restore_input(self, write: _graph.Write) -> None:
        """If an earlier run has made this write, what it and later ones added is not its input."""
        added, folder = self._rewrites.names_ahead(self.written), write.delivery.folder
        scans = (it for it in _graph.in_order([write]) if isinstance(it, Scan))
        sources = {it: it.source for it in scans if added and not _graph.stored(it)}
        for scan, source in sources.items():
            if 0 < len((earlier := source.without(added)).files) < len(source.files):
                scan.source = earlier
        if sources:
            likeness = digest((folder.real_location(), _lineage(write)))
            key = digest(self.store.job, likeness, self._counts[likeness] + 1)
            if key not in folder.manifest().writes:
                for scan, source in sources.items():
                    scan.source = source

    def run(self, leaves: Sequence[Step], duckdb_version: str) -> None:
        if not sys.exc_info()[1]:
            self._retained = [it for it in self._retained if it[0]()]
        computation = Computation(self, self._prepare(leaves, duckdb_version))
        try:
            computation.run()
        except BaseException as error:
            self.has_failed = True
            computation.abandon(is_interrupted=not isinstance(error, Exception))
            raise
        if self.store.is_named:
            self._kept.update({it.stage.key: it.stage for it in leaves if isinstance(it, Stored)})

    def retain(self, leaf: Step) -> None:
        """A frame keeps it, and may come back for the partitions that are not computed yet."""
        for stage in _explain.stages([leaf], lambda stage: stage.result is None):
            stage.is_retained = True
        if self.store.is_named and isinstance(leaf, Stored):
            # Only the next computation shows that it was not a failure that dropped the frame.
            self._retained.append((weakref.ref(leaf), leaf.stage))

    def _prepare(self, leaves: Sequence[Step], duckdb_version: str) -> list[Stage]:
        """Returns the stages that must run, each with its key."""
        stages = _explain.stages(leaves, lambda stage: stage.result is None)
        validate(stages, duckdb_version)
        self._drop_stale_stages()
        for stage in (it for it in stages if not it.key):
            stage.key = self._key(stage, duckdb_version) if self.store.is_named else token()
        stages = _explain.stages(leaves, self._is_needed) if self.store.is_named else stages
        last: dict[str, Stage] = {}
        for publish in (stage for stage in stages if isinstance(stage, Publish)):
            publish.delivery.check_origin(publish.origin())
            if (place := publish.destination.real_location()) in last:
                publish.follow(last[place])
            last[place] = publish
        return _without_on_demand(stages, leaves)

    def _drop_stale_stages(self) -> None:
        """Before this run has any of its own."""
        if self._may_have_stale_stages and (path := _opened.changed(self.store.folder)):
            sys.stderr.write(f"runyard: {path} has changed, so no kept partition is used\n")
            _opened.forget(self.store.folder)
            self.store.clear()
        self._may_have_stale_stages = False

    def _key(self, stage: Stage, duckdb_version: str) -> str:
        # Another DuckDB may hash keys otherwise, and another runyard may write other files.
        versions = duckdb_version, _inspection.version()
        environment = self._environment, _opened.generation(self.store.folder)
        key = digest(versions, environment, type(stage).__name__, stage.content())
        # Two stages that are alive never share a folder, since either would remove it.
        while self._alive.setdefault(key, stage) is not stage:
            key = digest(key)
        return key

    def _is_needed(self, stage: Stage) -> bool:
        if stage.result is None and stage.recover(self.store):
            stage.forget_inputs()
        return stage.result is None

    def give_up(self, stage: Stage) -> None:
        """A named job's next try takes over its folder."""
        if stage.is_retained:
            return
        if self.store.is_named:
            stage.discard.detach()
            self._alive.pop(stage.key, None)
        else:
            stage.discard()


def _without_on_demand(stages: list[Stage], leaves: Sequence[Step]) -> list[Stage]:
    """Leaves the stages that only lead to one `limit` for that to compute, as far as it needs."""
    uses = Counter(below for stage in stages for below in stage.inputs())
    uses.update(leaf.stage for leaf in leaves if isinstance(leaf, Stored))
    left: set[Stage] = set()
    for stage in (it for it in reversed(stages) if isinstance(it, Compute)):
        aligned = stage.aligned_inputs() if stage.enough is not None or stage in left else []
        stage.on_demand = [it for it in aligned if uses[it] == 1]
        left.update(stage.on_demand)
    return [stage for stage in stages if stage not in left]


def _lineage(write: Step) -> list[object]:
    """The steps and inputs of a write, though not its functions' code or its files' contents."""
    from ._fingerprint import of_table

    found: list[object] = []
    for step in _graph.in_order([write], past_stored=True):
        found += [type(step).__name__, step.summary()]
        if isinstance(step, Scan):
            found += [file.path for file in step.source.files]
        elif isinstance(step, _graph.Table):
            found.append(of_table(step.table))
    return found


class Computation:
    def __init__(self, driver: Driver, stages: list[Stage]) -> None:
        self._driver, self._waiting = driver, stages
        # What each running stage does next, and the calls that it waits for.
        self._running: dict[Stage, tuple[Work, set[Future[Any]]]] = {}
        self._failures: dict[Future[Any], tuple[str, dict[str, Any]]] = {}
        self._ended: queue.SimpleQueue[Future[Any]] = queue.SimpleQueue()
        self._progress = Progress(driver.progress, [stage.tasks for stage in stages])
        self._may_start = True
        # The stages whose folders it has taken.
        self._made: weakref.WeakSet[Stage] = weakref.WeakSet()
        self._made.update(it for stage in stages for it in stage.inputs() if it.is_recovered)

    def run(self) -> None:
        with self._progress:
            while self._waiting or self._running:
                if not self._start_one():
                    self._take_one()

    @contextlib.contextmanager
    def _writing(self, stage: Stage) -> Iterator[None]:
        try:
            yield
        except OSError as error:
            advice = "free some space there, or give another data_root"
            place = self._driver.store.folder
            message = f"{stage.label} cannot write to {place}: {error}\n  help: {advice}"
            raise StepFailed(message) from error

    def abandon(self, *, is_interrupted: bool) -> None:
        # All at once, since each `cancel()` would wait for its node.
        unfinished: list[Any] = [call for call in self._failures if not call.done()]
        self._driver.pool._client.cancel(unfinished)
        for stage, (work, calls) in self._running.items():
            if isinstance(stage, Publish) and not is_interrupted:
                wait(calls)  # It can take its files back only once no more arrive.
            work.close()
        for stage in list(self._made):
            self._driver.give_up(stage)

    def _start_one(self) -> bool:
        ready = (it for it in self._waiting if it.is_ready())
        stage = next(ready, None) if self._may_start else None
        if stage is None:
            self._may_start = False
            return False
        self._waiting.remove(stage)
        self._open(stage)
        self._running[stage] = (stage.work(self._submit), set())
        self._progress.begin(stage.label)
        self._advance(stage)
        return True

    def _open(self, stage: Stage) -> None:
        with self._writing(stage):
            stage.open(self._driver.store)
        self._made.add(stage)
        for below in stage.on_demand:
            self._open(below)

    def _advance(self, stage: Stage) -> None:
        work, calls = self._running[stage]
        with self._writing(stage):
            for submitted in work:
                if submitted:
                    calls.update(submitted)
                    return
            del self._running[stage]
            if self._driver.store.is_named:
                stage.record()
        stage.forget_inputs()
        self._progress.count(stage.tasks - stage.calls)
        self._may_start = True

    def _submit(
        self, function: Callable[..., Any], args: Sequence[Any], needs: dict[str, Any], failure: str
    ) -> Future[Any]:
        options = {**self._driver.defaults, **needs}
        if "memory" in options:
            options["memory"] = f"{options['memory']}B"
        call = self._driver.pool.options(**options).submit(function, *args)
        self._failures[call] = failure, needs
        self._driver.calls.add(call)
        call.add_done_callback(self._driver.calls.discard)
        call.add_done_callback(self._ended.put)
        return call

    def _take_one(self) -> None:
        try:
            call = self._ended.get(timeout=self._progress.PERIOD)
        except queue.Empty:
            self._progress.draw()
            return
        failure, needs = self._failures.pop(call)
        if error := call.exception():
            if isinstance(error, (StepFailed, BrokenExecutor)):
                raise error
            asked = ", ".join(f"{name}={amount}" for name, amount in needs.items())
            note = f"\n  it asks for {asked}" if asked else ""
            raise StepFailed(f"{failure}: {error}{note}") from error
        stage = next(stage for stage, (_, calls) in self._running.items() if call in calls)
        calls = self._running[stage][1]
        calls.remove(call)
        if stage.calls < stage.tasks:
            stage.calls += 1
            self._progress.count(1)
        if not calls:
            self._advance(stage)
