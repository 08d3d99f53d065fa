"""A session: the nodes of one run, a shared folder, and the frames that are computed there."""

from __future__ import annotations

import atexit
import sys
import weakref
from collections import Counter
from collections.abc import Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any, NoReturn

from .._errors import BadInput, Error
from . import _arrow, _graph, _keeping, _objects, _options, _sources
from ._apply import Apply
from ._arguments import sql_step
from ._driver import Driver
from ._ending import Ending, is_failure
from ._files import NAMED, Location
from ._frame import DataFrame, compute_together
from ._one_query import Capacity
from ._scans import Scan
from ._steps import Sql, Step
from ._store import Store, digest
from ._surroundings import Start

if TYPE_CHECKING:
    from concurrent.futures import Future

    import pandas
    import pyarrow

    from ..client._run import Run
    from ..executor._executor import Executor

INSTEAD = {
    "graph": "a frame's explain() shows its plan",
    "dump_graph": "a frame's explain() shows its plan",
    "dump_timeline": "`runyard report` shows the run",
    "runtime_ctx": "the session has `run` and `folder`",
    "config": "the session has `run` and `folder`",
}


class Session:
    """Made by `init`. It ends with its `with` block, at `shutdown`, or when Python exits."""

    def __init__(
        self,
        pool: Executor,
        store: Store,
        inspection: Future[tuple[str, int]],
        defaults: Mapping[str, Any],
        progress: bool | None,
        environment: str,
        has_one_node: bool,
    ) -> None:
        self._driver = Driver(pool, store, defaults, progress, environment)
        self._inspection, self._has_one_node = inspection, has_one_node
        self._start = Start()
        self._made: Counter[str] = Counter()
        self._frames: weakref.WeakValueDictionary[int, DataFrame] = weakref.WeakValueDictionary()
        self._ending = Ending(is_watched=store.is_named)
        atexit.register(self._at_exit)

    @property
    def run(self) -> Run:
        """For its status and its logs."""
        return self._driver.pool.run

    @property
    def folder(self) -> Path:
        """Where its intermediate files are."""
        return self._driver.store.folder

    def read_parquet(
        self,
        paths: Location | Sequence[Location],
        recursive: bool = False,
        columns: Sequence[str] | None = None,
        union_by_name: bool = False,
        *,
        hive_partitioning: bool | None = None,
    ) -> DataFrame:
        """One partition with all of those files, patterns and folders, which may be on S3."""
        source = _sources.ParquetFiles(paths, recursive, columns, union_by_name, hive_partitioning)
        return self._frame("read_parquet", Scan(source))

    def read_csv(
        self,
        paths: Location | Sequence[Location],
        schema: Mapping[str, str] | None = None,
        delim: str | None = None,
        **options: Any,
    ) -> DataFrame:
        """With a `schema`, the files have commas, and a first line with its names is a header.

        Without one, DuckDB finds all of that out. `options` are those of its `read_csv`.
        """
        from ._csv import CsvFiles

        if delim is not None:
            options["delim"] = delim or ","
        return self._frame("read_csv", Scan(CsvFiles(paths, schema, options)))

    def read_json(
        self,
        paths: Location | Sequence[Location],
        schema: Mapping[str, str] | None = None,
        **options: Any,
    ) -> DataFrame:
        """Without a `schema`, this process first reads all the files. `options` are DuckDB's."""
        from ._json import JsonFiles

        return self._frame("read_json", Scan(JsonFiles(paths, schema, options)))

    def from_items(self, items: Iterable[Any]) -> DataFrame:
        """Each dict is a row. Other values go in the column `item`."""
        if isinstance(items, (str, bytes, Mapping)) or not isinstance(items, Iterable):
            raise BadInput(f"from_items takes a list, and not a {type(items).__name__}")
        rows = list(map(_objects.copied, items))
        if rows and not isinstance(rows[0], dict):
            rows = [{"item": item} for item in rows]
        try:
            return self._frame("from_items", _graph.Table(_arrow.from_rows(rows)))
        except TypeError as error:
            raise BadInput(f"from_items cannot make a table: {error}") from None

    def from_pandas(self, df: pandas.DataFrame) -> DataFrame:
        """Its columns, after those of its index that have names."""
        return self._table("from_pandas", df)

    def from_arrow(self, table: pyarrow.Table) -> DataFrame:
        return self._table("from_arrow", table)

    def _table(self, method: str, value: object) -> DataFrame:
        try:
            return self._frame(method, _graph.Table(_arrow.as_table(value)))
        except (TypeError, ValueError) as error:
            raise BadInput(f"{method} cannot make a table: {error}") from None

    def partial_sql(
        self, query: str | Sequence[str], *inputs: DataFrame, **options: Any
    ) -> DataFrame:
        """Runs a query on each partition, with `{0}`, `{1}` and so on for those of the inputs.

        They must have as many partitions as each other, or one, which then goes to all.
        """
        self._check_own("partial_sql", inputs)
        counts = sorted({frame.num_partitions for frame in inputs} - {1})
        if len(counts) > 1:
            advice = "repartition them alike, as with repartition(N, hash_by=KEY)"
            raise BadInput(f"partial_sql has frames of {counts} partitions\n  help: {advice}")
        statements = [query] if isinstance(query, str) else query
        if not isinstance(statements, (list, tuple)) or {*map(type, statements)} != {str}:
            raise BadInput(f"partial_sql takes the query first, and not {query!r:.80}")
        step = sql_step("\n;".join(statements), len(inputs), options)
        return self._frame("partial_sql", step, inputs, max(counts, default=1), options)

    def wait(self, *dfs: DataFrame) -> None:
        """Computes these frames together, so that what they share is computed once."""
        self._check_own("wait", dfs)
        compute_together(self, dfs)

    def shutdown(self) -> None:
        """Frees the nodes, and removes the folder, unless this is a named job that has failed."""
        self._end(has_failed=False)

    def __enter__(self) -> Session:
        return self

    def __exit__(self, kind: object, error: BaseException | None, trace: object) -> None:
        self._end(has_failed=is_failure(error))

    if not TYPE_CHECKING:

        def __getattr__(self, name: str) -> NoReturn:
            advice = f"\n  help: {INSTEAD[name]}" if name in INSTEAD else ""
            raise AttributeError(f"a runyard session has no {name!r}{advice}")

    def _at_exit(self) -> None:
        self._end(has_failed=self._ending.may_have_failed())

    def _end(self, *, has_failed: bool) -> None:
        driver = self._driver
        if not driver.store.is_open():
            return
        # `finally: session.shutdown()` runs while an exception is on its way.
        has_failed = has_failed or driver.has_failed or is_failure(sys.exc_info()[1])
        atexit.unregister(self._at_exit)
        self._ending.close()
        try:
            if driver.calls or (has_failed and not self._inspection.done()):
                driver.pool._client.abort()
            else:
                driver.pool._client.finish_at_exit()
        finally:
            driver.store.close(has_failed=has_failed)

    def _check_own(self, method: str, frames: Sequence[object]) -> None:
        for frame in frames:
            if not isinstance(frame, DataFrame):
                raise BadInput(f"{method} takes frames, and not a {type(frame).__name__}")
            if frame.session is not self:
                advice = "write it with write_parquet, and read that"
                raise BadInput(f"{method} is given a frame of another session\n  help: {advice}")

    def _frame(
        self,
        method: str,
        step: Step,
        inputs: Sequence[DataFrame] = (),
        partitions: int = 1,
        options: Mapping[str, Any] | None = None,
    ) -> DataFrame:
        step.options = _options.read(method, options or {})
        for function in step.functions():
            function.capture(with_fingerprint=self._driver.store.is_named)
        names_files = isinstance(step, Sql) and NAMED.search(step.text)
        if names_files or (isinstance(step, (Apply, Sql)) and step.may_read_files()):
            step.surroundings = self._start.changes()
        step.label, step.partitions = f"{method}{_call_site()}", partitions
        step.inputs = tuple(frame._step for frame in inputs)
        # Two calls that look alike, as of random_shuffle, must not share a result.
        said = step.source.patterns if isinstance(step, Scan) else step.summary()
        likeness = digest(method, said, [below.identity for below in step.inputs])
        if isinstance(step, _graph.Table) and self._driver.store.is_named:
            from ._fingerprint import of_table

            likeness = digest(likeness, of_table(step.table))  # Threads make them in any order.
        self._made[likeness] += 1
        step.identity = digest(likeness, self._made[likeness])
        frame = DataFrame(self, step, inputs)
        self._frames[id(frame)] = frame
        return frame

    def _held(self) -> Iterator[_keeping.Node]:
        """The frames that the script still refers to. Other threads may be making more."""
        return (frame._node for weak in self._frames.valuerefs() if (frame := weak()))

    def _compute(self, leaves: Sequence[Step]) -> None:
        self._check_open()
        self._driver.run(leaves, self._check_nodes()[0])

    def _check_open(self) -> None:
        if not self._driver.store.is_open():
            raise Error("this session has been shut down\n  help: call init() for a new one")

    def _only_node(self) -> Capacity | None:
        """A named job may go on with other nodes, so its stages must not depend on these."""
        if not self._has_one_node or self._driver.store.is_named:
            return None
        _, memory = self._check_nodes()
        slots = self._driver.pool._client.slots
        return Capacity(slots, slots * memory)

    def _check_nodes(self) -> tuple[str, int]:
        """Returns their version of DuckDB, and the memory of a task."""
        try:
            return self._inspection.result()
        except Exception as error:
            self._end(has_failed=True)
            if isinstance(error, BadInput):
                raise error from None
            raise


def _call_site() -> str:
    frame: Any = sys._getframe()
    while frame and frame.f_globals.get("__name__", "").startswith(f"{__package__}."):
        frame = frame.f_back
    return f" at {Path(frame.f_code.co_filename).name}:{frame.f_lineno}" if frame else ""
