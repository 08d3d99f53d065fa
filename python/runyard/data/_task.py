"""What a worker does for one partition of a stage."""

from __future__ import annotations

import contextlib
import functools
import itertools
import pickle
import re
import shutil
import socket
import threading
from collections import Counter
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple

from .._errors import BadInput
from . import _arrow, _durations, _engine, _files, _function, _isolation, _opened
from ._errors import StepFailed
from ._files import S3, File
from ._scans import Scan
from ._store import UNSHARED, sync, token
from ._surroundings import Surroundings

if TYPE_CHECKING:
    from ._key_types import Hashed
    from ._sinks import Sink
    from ._sources import Source
    from ._steps import Step

# In a task's folder. Neither has a suffix, so that no pattern takes them for results.
ROWS, RECORD = "rows", "record"
# The last bytes of an Arrow file, and of a Parquet file.
ENDINGS = (b"ROW1", b"PAR1")
# What DuckDB 1.4 says when a query reads a stream twice.
REREAD = re.compile("ArrowArrayStream was (already )?released")
OUT_OF_MEMORY = "Out of Memory Error"


class Piece(NamedTuple):
    """A file of a result, in its task's folder."""

    name: str
    size: int
    ending: bytes
    rows: int
    # Where it goes below the destination, and the names and types of the columns that say so.
    folder: str
    keys: tuple[tuple[str, str], ...]

    @classmethod
    def of(
        cls, path: Path, rows: int, folder: str = "", keys: tuple[tuple[str, str], ...] = ()
    ) -> Piece:
        size = path.stat().st_size
        return cls(path.name, size, _ending(path, size), rows, folder, keys)


class Output(NamedTuple):
    """A task's file. Two attempts may make different files, and their tokens tell them apart."""

    path: str
    size: int
    token: str
    schema: Any
    rows: int
    # Of its batches, for an Arrow file that is not split into buckets.
    lengths: list[int]
    hashed: Hashed | None = None
    pieces: tuple[Piece, ...] = ()


class Outcome(NamedTuple):
    """It has an error in place of an output where other types or more memory may cure that."""

    output: Output | None
    # The schema that each function's rows had here, by its step's identity.
    inferred: dict[str, Any]
    error: str | None = None
    # The task's bytes of memory, if they were too few.
    outgrown: int = 0


class Plan(NamedTuple):
    token: str
    step: Step
    sink: Sink
    # What functions' rows are known to need, from other partitions.
    inferred: dict[str, Any]
    # As a stage has it.
    job_began: int | None = None


class Restart(Exception):
    """The task has learned something that its earlier rows should have had."""


class Task:
    def __init__(self, plan: Plan, index: int, draft: Path) -> None:
        self.plan, self.index, self.draft = plan, index, draft
        self.inferred = dict(plan.inferred)
        # How often each batch of each function has needed wider types.
        self.widenings: Counter[tuple[str, int]] = Counter()
        # DuckDB has tried to read a stream twice, so streams are first put in tables.
        self.keeps_streams = False
        self.hashed: Hashed | None = None
        self.pieces: list[Piece] = []
        # For copies of input files that DuckDB cannot read as they are.
        self.scratch = draft / "inputs"
        self._reset()

    def _reset(self) -> None:
        self._database: Any = None
        self.udfs: dict[str, Any] = {}
        self.files: list[tuple[Source, File]] = []
        # Each as it was just before it was read.
        self.inputs: list[File] = []
        self._unfinished: list[Iterator[Any]] = []
        # DuckDB keeps only the text of an exception that passes through it.
        self._raised: BaseException | None = None

    def database(self) -> Any:
        if self._database is None:
            has_extensions = any(step.extensions for step in self.plan.step.fused())
            spill = self.draft / "spill"
            self._database = _engine.connect_in_task(
                spill, self.plan.step.threads, has_extensions=has_extensions
            )
        return self._database

    def query(self) -> _engine.Query:
        return _engine.Query(self.database())

    def restart(self) -> Restart:
        self._raised = Restart()
        return self._raised

    @contextlib.contextmanager
    def blame(self, *labels: str, note: str = "") -> Iterator[None]:
        """The innermost one names the step."""
        try:
            yield
        except (Exception, SystemExit) as error:
            if REREAD.search(str(error)) and not self.keeps_streams:
                self.keeps_streams = True
                self.restart()
            sources = dict.fromkeys(source for source, _ in self.files)
            if self._raised is None and [it for it in sources if it.learn(str(error))]:
                self.restart()
            if self._raised is None:
                self._raised = StepFailed(self._describe(labels, error, note))
                self._raised.__cause__ = error
            raise self._raised from self._raised.__cause__

    def blamed(self, batches: Iterator[Any], *labels: str) -> Iterator[Any]:
        while True:
            with self.blame(*labels):
                batch = next(batches, None)
            if batch is None:
                return
            yield batch

    def to_its_end(self, batches: Iterator[Any]) -> Iterator[Any]:
        """What a `limit` leaves of them is read afterwards, since it may need wider types."""
        turn = threading.Lock()  # A thread of DuckDB's may still be reading ahead.

        def in_turn() -> Iterator[Any]:
            while True:
                with turn:
                    batch = next(batches, None)
                if batch is None:
                    return
                yield batch

        self._unfinished.append(in_turn())
        return in_turn()

    def _describe(self, labels: tuple[str, ...], error: BaseException, note: str) -> str:
        is_duckdbs = isinstance(error, _engine.duckdb.Error)
        said = _engine.brief(error) if "CSV Error" in str(error) else str(error)
        said = said if is_duckdbs else f"{type(error).__name__}: {error}"
        said = said.removeprefix("OSError: ").strip()
        for source in dict.fromkeys(source for source, _ in self.files):
            said = source.corrected(said)
        if OUT_OF_MEMORY in said:
            said = said.splitlines()[0]
            note += "\n  help: make more partitions, or give the step more memory="
        elif not note and (is_duckdbs or isinstance(error, OSError)):
            said = self._damaged_file(said) or said
        if re.search(r"(Binder|Conversion) Error.*\bINTERVAL\b", said):
            note += _durations.HELP
        place = f"partition {self.index} of {self.plan.step.partitions}"
        return f"{' or '.join(dict.fromkeys(labels))} failed on {place}: {said}{note}"

    def _damaged_file(self, said: str) -> str | None:
        """DuckDB does not say which file has a page that it cannot decode."""
        if not self.files or any(file.path in said for _, file in self.files):
            return None
        with _engine.connect_in_task(self.draft / "check", has_extensions=False) as database:
            for source, file in self.files:
                try:
                    if file.path.startswith(S3):
                        _engine.reach_s3(database)
                    for select in source.selects([file], database, self.scratch):
                        database.sql(f"select max(hash(columns(*))) from ({select})").fetchall()
                except (_engine.duckdb.Error, BadInput) as error:
                    return f"cannot read {file.path}: {_engine.brief(error)}"
        return None

    def _check_inputs(self) -> None:
        for file, now in zip(self.inputs, _files.as_they_are_now(self.inputs)):
            if now != file:
                raise OSError(f"{file.path} has changed while it was read\n  help: read it again")

    def write(self) -> tuple[Any, int, list[int]]:
        try:
            with self.blame(self.plan.step.label):
                written = self.plan.sink.write(self, self.draft / ROWS)
                for _ in itertools.chain(*reversed(self._unfinished)):
                    pass
                if self._raised:
                    raise self._raised
                self._check_inputs()
                return written
        finally:
            if self._database is not None:
                self._database.close()
            shutil.rmtree(self.scratch, ignore_errors=True)
            self._reset()


@functools.lru_cache(maxsize=4)
def _plan(path: str) -> Plan:
    try:
        plan: Plan = pickle.loads(Path(path).read_bytes())
    except FileNotFoundError:
        raise StepFailed(f"{socket.gethostname()} lacks {path}\n  help: {UNSHARED}") from None
    return plan


def _ending(path: Path, size: int) -> bytes:
    """A machine that lost power may have kept a file's name, or its size, and not its bytes."""
    with path.open("rb", buffering=0) as file:
        file.seek(max(0, size - len(ENDINGS[0])))
        return file.read(len(ENDINGS[0]) + 1)


def finished(folder: Path) -> Outcome | None:
    try:
        outcome: Outcome = pickle.loads((folder / RECORD).read_bytes())
        output = outcome.output
        if (
            output
            and _ending(folder / ROWS, output.size) in ENDINGS
            and all(_ending(folder / it.name, it.size) == it.ending for it in output.pieces)
        ):
            return outcome._replace(output=output._replace(path=str(folder / ROWS)))
    except (OSError, EOFError, pickle.UnpicklingError):
        pass
    return None


def commit(
    draft: Path,
    folder: Path,
    written: tuple[Any, int, list[int]],
    inferred: dict[str, Any],
    *,
    is_kept: bool = False,
    hashed: Hashed | None = None,
    pieces: Sequence[Piece] = (),
) -> Outcome:
    """A rename onto a folder that has files fails, so only the first attempt to finish counts."""
    output = Output(str(folder / ROWS), (draft / ROWS).stat().st_size, token(), *written)
    outcome = Outcome(output._replace(hashed=hashed, pieces=tuple(pieces)), inferred)
    (draft / RECORD).write_bytes(pickle.dumps(outcome))
    if is_kept:
        for name in {ROWS, RECORD, *(piece.name for piece in pieces)}:
            sync(draft / name)
    try:
        draft.rename(folder)
    except OSError:
        if not (first := finished(folder)):
            raise
        return first
    return outcome


def _noting(plan: Plan, job: Path, has_moved: bool) -> contextlib.AbstractContextManager[None]:
    steps = plan.step.fused()
    if not plan.job_began or not any(step.may_read_files() for step in steps):
        return contextlib.nullcontext()
    named = {path for step in steps for it in step.functions() for path in it.paths}
    named.update(_opened.paths_in(" ".join(it.summary() for it in steps if it.may_read_files())))
    inputs = {file.path for it in steps if isinstance(it, Scan) for file in it.source.files}
    return _opened.noted_in(job, plan.job_began, named, inputs, has_moved=has_moved)


def run(plan_path: str, index: int, name: str, surroundings: Surroundings) -> Outcome:
    _isolation.end_finished()
    plan, folder = _plan(plan_path), Path(plan_path).with_name(name)
    if outcome := finished(folder):
        return outcome
    functions = [it for step in plan.step.fused() for it in step.functions()]
    is_apart = any(it.uses_modules for it in functions)
    imports = [name for it in functions for name in it.first_imports]
    draft = folder.with_name(f"draft-{token()}")
    draft.mkdir()
    result: Outcome | Task | None = None
    try:
        while not isinstance(result, Outcome):
            arguments = plan_path, index, draft, folder, surroundings, result
            try:
                if is_apart:
                    result = _isolation.process_for(plan_path, imports).call(_attempt, *arguments)
                else:
                    result = _attempt(*arguments)
            finally:
                # Its functions must not remember rows that are in no output.
                if draft.exists():
                    _function.forget(plan.token)
                    _isolation.end(plan_path)
        return result
    finally:
        shutil.rmtree(draft, ignore_errors=True)


def _attempt(
    plan_path: str,
    index: int,
    draft: Path,
    folder: Path,
    surroundings: Surroundings,
    earlier: Task | None,
) -> Outcome | Task:
    """Returns the task if it must start again, with what it has learned."""
    task = earlier or Task(_plan(plan_path), index, draft)
    plan = task.plan
    try:
        with contextlib.ExitStack() as stack:
            with task.blame(plan.step.label):
                stack.enter_context(surroundings.entered())
            stack.enter_context(_noting(plan, folder.parents[1], bool(surroundings.folder)))
            written = task.write()
        return commit(
            task.draft,
            folder,
            written,
            task.inferred,
            is_kept=bool(plan.job_began),
            hashed=plan.step.hashed(task),
            pieces=task.pieces,
        )
    except Restart:
        return task
    except StepFailed as error:
        if isinstance(error.__cause__, (_engine.duckdb.Error, OSError)) and OUT_OF_MEMORY in str(
            error
        ):
            return Outcome(None, task.inferred, str(error), _engine.task_memory())
        is_sqls = isinstance(error.__cause__, _engine.duckdb.Error)
        # A function may give the missing column, or a wider type, in another partition.
        is_unbound = isinstance(error.__cause__, _engine.duckdb.BinderException)
        may_widen = any(is_unbound or _arrow.is_vague(it) for it in task.inferred.values())
        if is_sqls and may_widen:
            return Outcome(None, task.inferred, str(error))
        raise
