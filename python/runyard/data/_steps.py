"""The steps that work on one partition at a time, and so can share a task."""

from __future__ import annotations

import copy
import functools
import re
from collections.abc import Iterator, Sequence
from typing import TYPE_CHECKING, Any, TypeVar

from . import _arrow, _engine, _files, _key_types, _library_settings, _opened, _syntax
from ._arrow import Stream
from ._engine import Query
from ._function import Function
from ._key_types import Hashed
from ._sql import PARTITION, Template, identifier
from ._store import digest

if TYPE_CHECKING:
    import weakref

    from ._surroundings import Surroundings
    from ._task import Task

Self = TypeVar("Self", bound="Step")
UNKNOWN_COLUMNS = (
    "\n  help: a function before it made no rows at all, so its columns are unknown; "
    "give that step a schema="
)
# A query without any of these cannot bring the rows of two frames together.
COMPARES = re.compile(
    r"=|\b(join|in|exists|intersect|except|distinct|group|over|union(?!\s+all))\b", re.IGNORECASE
)


class Step:
    """A step gives its rows as a view in DuckDB, or as a stream. Each kind defines at least one."""

    # Where the script made it, as in "filter at main.py:12".
    label = ""
    # The same in each run of a script, and different for each call in it.
    identity = ""
    options: dict[str, Any] = {}  # noqa: RUF012
    inputs: tuple[Step, ...] = ()
    partitions = 1
    # It makes the same rows however they are split into partitions.
    is_by_row = False
    # The script has asked for its one partition, which therefore is one task and one file.
    is_whole = False
    # In the caller: the same rows in the same order, from many tasks.
    spread: Step | None = None
    # Where its task has a whole node: DuckDB's threads, which then keep no order of rows.
    threads = 0
    extensions: Sequence[str] = ()
    # Of a step that may read them, as they were when it was made.
    surroundings: Surroundings | None = None
    # In the caller: the step that reads its computed rows, for as long as a frame keeps them.
    stored: weakref.ref[Step] | None = None

    def content(self) -> object:
        """All that decides its rows, beside its inputs."""
        return None

    def summary(self) -> str:
        return ""

    def functions(self) -> list[Function]:
        return []

    def process(self) -> object:
        """What its task's process must be set to, or None if any will do."""
        if self.surroundings is None:
            return None
        return self.surroundings, tuple(it for own in self.functions() for it in own.settings())

    def may_widen(self) -> bool:
        """Whether later rows or partitions may give it more columns, or wider types."""
        return False

    def may_read_files(self) -> bool:
        """Other than the job's inputs."""
        return bool(self.functions() or _files.READER.search(self.summary()))

    def view(self, task: Task, query: Query, index: int) -> str:
        stream = self.stream(task, index)
        was_read = False

        def batches() -> Iterator[Any]:
            nonlocal was_read
            if was_read:
                task.keeps_streams = True
                raise task.restart()
            was_read = True
            yield from stream.batches

        with task.blame(self.label):
            view = query.scan(stream.schema, batches)
            return query.table(view) if task.keeps_streams else view

    def stream(self, task: Task, index: int) -> Stream:
        query = task.query()
        view = self.view(task, query, index)
        labels = query.labels or [self.label]
        with task.blame(*labels):
            stream = query.export(view)
        return Stream(stream.schema, task.blamed(stream.batches, *labels))

    def is_arrow(self) -> bool:
        """Whether its rows have Arrow's types, which DuckDB would change."""
        return False

    def hashed(self, task: Task) -> Hashed | None:
        """The keys by which `repartition` has placed the rows that its own come from."""
        found = (step.hashed(task) for step in self.inputs if step.partitions > 1)
        return next(filter(None, found), None)

    def changed(self: Self, **attributes: Any) -> Self:
        other = copy.copy(self)
        vars(other).update(attributes, stored=None)
        return other

    def fused(self) -> list[Step]:
        """It and all below it, each after its inputs."""
        return [*(step for below in self.inputs for step in below.fused()), self]

    def __copy__(self: Self) -> Self:
        other = object.__new__(type(self))
        vars(other).update(vars(self))
        return other

    def __getstate__(self) -> dict[str, Any]:
        return {**vars(self), "stored": None, "spread": None, "surroundings": None}


def _own(step: Step, index: int) -> int:
    """A frame of one partition goes to every partition of the others."""
    return index if step.partitions > 1 else 0


class Built(Step):
    """SQL that runyard writes, once it knows the columns."""

    def sql(self, query: Query, views: list[str]) -> str:
        raise NotImplementedError

    def sql_in_task(self, task: Task, query: Query, views: list[str], index: int) -> str:
        return self.sql(query, views)

    def input_views(self, task: Task, query: Query, index: int) -> list[str]:
        return [step.view(task, query, _own(step, index)) for step in self.inputs]

    def keeps_columns(self) -> bool:
        return True

    def view(self, task: Task, query: Query, index: int) -> str:
        views = self.input_views(task, query, index)
        lacks_columns = not all(map(query.types, views))
        if lacks_columns and self.keeps_columns():
            return views[0]
        query.labels.append(self.label)
        note = f"\n  in: {self.summary()}" + UNKNOWN_COLUMNS * lacks_columns
        with task.blame(self.label, note=note):
            return query.view(self.sql_in_task(task, query, views, index))


class Sql(Built):
    def __init__(self, text: str, udfs: Sequence[Any] = (), *, method: str = "partial_sql") -> None:
        self.text, self.is_filter = text, method == "filter"
        self.template = Template(text, is_as_typed=method != "partial_sql")
        self.extensions = [path for path in udfs if isinstance(path, str)]
        self.udfs = [Function(udf) for udf in udfs if not isinstance(udf, str)]

    def plain_query(self) -> str | None:
        """Its text for the parser, if it reads one frame once and is the same in every task."""
        is_plain = self.template.frames == [0] and not self.template.has_variables()
        is_plain = is_plain and self.template.highest_frame() == 0
        return self.template.fill([_syntax.TABLE], {}) if is_plain else None

    @functools.cached_property
    def is_by_row(self) -> bool:  # type: ignore[override]
        query = self.plain_query()
        return bool(query and (self.is_filter or _syntax.is_by_row(query)))

    def content(self) -> object:
        functions = [udf.fingerprint() for udf in self.udfs]
        return self.text, self.extensions, functions, self.surroundings

    def summary(self) -> str:
        return " ".join(self.text.split())

    def functions(self) -> list[Function]:
        return self.udfs

    def may_widen(self) -> bool:
        # In quotes, the partition's number may name another file in each.
        names_files = self.template.has_variables() and "'" in self.text
        return names_files or bool(re.search(r"\bpivot", self.text, re.IGNORECASE))

    def keeps_columns(self) -> bool:
        return self.is_filter

    def input_views(self, task: Task, query: Query, index: int) -> list[str]:
        views = super().input_views(task, query, index)
        # A stream can be read once, and `random()` must not differ between two readings.
        for place, step in enumerate(self.inputs):
            if self.template.frames.count(place) > 1 and step.inputs:
                with task.blame(*query.labels or [self.label]):
                    views[place] = query.table(views[place])
        return views

    def sql(self, query: Query, views: list[str]) -> str:
        return self.template.fill(views, {})

    def sql_in_task(self, task: Task, query: Query, views: list[str], index: int) -> str:
        self._check_keys(task, query, index)
        for path in self.extensions:
            query.cursor.load_extension(path)
        for place, function in enumerate(self.udfs):
            udf = function.load(task.plan.token, f"{self.identity} {place}", task.index)
            if task.udfs.get(udf.name, function.pickled()) != function.pickled():
                raise ValueError(f"another step of this task has another udf named {udf.name}")
            if udf.name not in task.udfs:
                task.udfs[udf.name] = function.pickled()
                kind = "arrow" if udf.use_arrow_type else "native"
                # A function belongs to the connection that made it, and this one outlives cursors.
                called = _opened.watching(_library_settings.in_any_thread(udf.func))
                task.database().create_function(
                    udf.name, called, udf.params, udf.return_type, type=kind
                )
        variables = {
            PARTITION: index,
            "cpu_limit": _engine.task_cpus(),
            "memory_limit": _engine.task_memory(),
            "rand_seed": int(digest(str(task.draft))[:8], 16),
            "batch_index": 0,
        }
        return self.template.fill(views, variables)

    def _check_keys(self, task: Task, query: Query, index: int) -> None:
        found = [(it, it.hashed(task)) for it in self.inputs if it.partitions > 1]
        sides = [(step, hashed) for step, hashed in found if hashed]
        if len({tuple(hashed.types) for _, hashed in sides}) < 2 or not COMPARES.search(self.text):
            return

        def as_hashed(step: Step) -> str | None:
            while step.inputs:
                step = next(it for it in step.inputs if it.partitions > 1 and it.hashed(task))
            return step.view(task, query, index) if getattr(step, "by", "") == "bucket" else None

        _key_types.check_alike(query, [(hashed, as_hashed(step)) for step, hashed in sides])


class Project(Built):
    """Leaves out the columns that no later step names. A row needs at least one."""

    is_by_row = True

    def __init__(self, names: frozenset[str]) -> None:
        self.names = sorted(names)

    def content(self) -> object:
        return self.names

    def summary(self) -> str:
        return f"no columns but {', '.join(filter(None, self.names))}"

    def sql(self, query: Query, views: list[str]) -> str:
        kept = [identifier(name) for name in query.types(views[0]) if name.lower() in self.names]
        return f"select {', '.join(kept) or 'true as __no_column__'} from {views[0]}"


class Limit(Built):
    def __init__(self, rows: int) -> None:
        self.rows = rows

    def content(self) -> object:
        return self.rows

    def summary(self) -> str:
        return f"the first {self.rows} rows"

    def is_arrow(self) -> bool:
        return self.inputs[0].is_arrow()

    def sql(self, query: Query, views: list[str]) -> str:
        return f"from {views[0]} limit {self.rows}"

    def stream(self, task: Task, index: int) -> Stream:
        if not self.is_arrow():
            return super().stream(task, index)
        schema, batches = self.inputs[0].stream(task, index)
        return Stream(schema, _arrow.head(batches, self.rows))
