"""A lazy table in partitions."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from typing import TYPE_CHECKING, Any

import pyarrow as pa

from .._errors import BadInput
from . import _arrow, _explain, _files, _keys, _options, _planner
from ._apply import ROWS_AT_ONCE, Apply
from ._function import Function
from ._leaves import Read, Scan, Stored
from ._sql import PARTITION, identifier
from ._steps import Sql, Step
from ._store import token
from ._udf import UserDefinedFunction

if TYPE_CHECKING:
    import pandas

    from ._session import Session

Row = dict[str, Any]
MOST_PARTITIONS = 100_000


def sql_step(text: str, frames: int, options: dict[str, Any], *, is_filter: bool = False) -> Sql:
    """Takes `udfs` out of the options."""
    udfs = []
    for udf in options.pop("udfs", None) or ():
        if not isinstance(udf, UserDefinedFunction) and not str(udf).endswith(".duckdb_extension"):
            advice = "give functions with @runyard.data.udf(...), or paths of DuckDB extensions"
            raise BadInput(f"udfs has {udf!r}\n  help: {advice}")
        udfs.append(udf if isinstance(udf, UserDefinedFunction) else _files.absolute(udf))
    step = Sql(text, udfs, is_filter=is_filter)
    if (highest := step.template.highest_frame()) >= frames:
        advice = "{0} is the first frame after the query"
        raise BadInput(f"the query has {{{highest}}}, and {frames} frame(s)\n  help: {advice}")
    return step


def _key_list(name: str, keys: Any) -> list[str]:
    listed = [keys] if isinstance(keys, str) else keys
    if not isinstance(listed, (list, tuple)) or {*map(type, listed)} != {str} or not all(listed):
        raise BadInput(f"{name} is {keys!r}\n  help: give a column or an expression, or a list")
    return list(listed)


def _count(npartitions: Any) -> int:
    return _options.whole_number("npartitions", npartitions, least=1, most=MOST_PARTITIONS)


class DataFrame:
    """Steps make a new frame, and nothing runs until rows are asked for.

    Steps take `cpus`, `gpus`, `memory`, `retries` and `speculate` for their tasks, and smallpond's
    `cpu_limit`, `gpu_limit` and `memory_limit`.
    """

    def __init__(self, session: Session, step: Step, inputs: Sequence[DataFrame]) -> None:
        self.session, self._step = session, step
        # A computed frame's files last as long as it does, or a frame that still needs it.
        self._inputs = inputs
        self._leaf: Step | None = None

    def __repr__(self) -> str:
        return f"<DataFrame from {self._step.label}, in {self.num_partitions} partition(s)>"

    @property
    def num_partitions(self) -> int:
        return self._step.partitions

    def repartition(
        self,
        npartitions: int,
        hash_by: str | Sequence[str] | None = None,
        by: str | None = None,
        by_rows: bool = False,
        **options: Any,
    ) -> DataFrame:
        """Splits by whole files, into equal numbers of rows, by a hash of keys, or `by` a column.

        That column has each row's partition, from 0. Expressions may stand for columns.
        """
        count, column = _count(npartitions), options.pop("data_partition_column", None)
        if by is not None and hash_by is not None:
            raise BadInput("repartition has both by and hash_by\n  help: leave out one of them")
        step: Step = _planner.Regroup(by_rows)
        if hash_by is not None:
            step = _planner.Shuffle(_keys.ByHash(count, _key_list("hash_by", hash_by)))
        elif by is not None:
            step = _planner.Shuffle(_keys.ByValue(count, _key_list("by", [by])))
        frame = self._then("repartition", step, options, count)
        if column is None or options.get("drop_partition_column"):
            return frame
        return frame.map(f"*, {{{PARTITION}}}::ubigint as {identifier(column)}")

    def random_shuffle(self, **options: Any) -> DataFrame:
        """All rows in a random order, in as many partitions as before."""
        frame = self
        if self.num_partitions > 1:
            step = _planner.Shuffle(_keys.AtRandom(self.num_partitions))
            frame = self._then("random_shuffle", step, options)
        return frame._then("random_shuffle", _keys.Order(["random()"]), options)

    def partial_sort(self, by: str | Sequence[str], **options: Any) -> DataFrame:
        """Sorts each partition, as by `["a", "b desc"]`."""
        return self._then("partial_sort", _keys.Order(_key_list("by", by)), options)

    def sort(
        self, by: str | Sequence[str], npartitions: int | None = None, **options: Any
    ) -> DataFrame:
        """Sorts all rows: each partition is in order, and comes wholly before the next."""
        count = self.num_partitions if npartitions is None else _count(npartitions)
        step = _planner.Sort(_key_list("by", by), is_whole=npartitions == 1)
        return self._then("sort", step, options, count)

    def filter(self, sql_or_func: str | Callable[[Row], object], **options: Any) -> DataFrame:
        """The rows for which a SQL condition, or a function of a row's dict, is true."""
        if isinstance(sql_or_func, str):
            query = f"select * from {{0}} where ({sql_or_func}\n)"
            return self._then("filter", sql_step(query, 1, options, is_filter=True), options)
        return self._each_row("filter", sql_or_func, None, options)

    def map(
        self,
        sql_or_func: str | Callable[[Row], Row],
        *,
        schema: pa.Schema | None = None,
        **options: Any,
    ) -> DataFrame:
        """A SQL select list, or a function from a row's dict to another."""
        return self._select("map", sql_or_func, schema, options)

    def flat_map(
        self,
        sql_or_func: str | Callable[[Row], Sequence[Row]],
        *,
        schema: pa.Schema | None = None,
        **options: Any,
    ) -> DataFrame:
        """A SQL select list, as with `unnest`, or a function from a row's dict to many."""
        return self._select("flat_map", sql_or_func, schema, options)

    def map_batches(
        self,
        func: Callable[[pa.Table], pa.Table] | type,
        *,
        batch_size: int = 122880,
        schema: pa.Schema | None = None,
        fn_constructor_args: Sequence[Any] = (),
        fn_constructor_kwargs: Mapping[str, Any] | None = None,
        **options: Any,
    ) -> DataFrame:
        """A function from one Arrow table to another.

        Given a class, each worker makes one instance and calls that, so a model is loaded once.
        """
        arguments = (tuple(fn_constructor_args), dict(fn_constructor_kwargs or {}))
        if not isinstance(func, type):
            if any(arguments):
                raise BadInput("a constructor's arguments need a class\n  help: leave them out")
        elif "__call__" not in dir(func):
            raise BadInput(f"a {func.__name__} cannot be called\n  help: give it a __call__")
        function = _function("map_batches", func, arguments if isinstance(func, type) else None)
        rows = _options.whole_number("batch_size", batch_size, least=1)
        step = Apply("map_batches", function, _schema(schema), rows)
        return self._then("map_batches", step, options)

    def limit(self, limit: int) -> DataFrame:
        """The first rows, as one partition. Later partitions are computed only if it needs them."""
        rows = _options.whole_number("limit", limit, least=0)
        return self._then("limit", _planner.Head(rows), {}, 1)

    def write_parquet(self, path: _files.Location, **options: Any) -> None:
        """Writes the files of a folder, in place of those that an earlier call wrote there."""
        self.write_parquet_lazy(path, **options).compute()

    def write_parquet_lazy(self, path: _files.Location, **options: Any) -> DataFrame:
        """A frame that is written when it is computed, as by `session.wait`."""
        return self._then("write_parquet", _planner.Write(_files.absolute(path)), options, 1)

    def compute(self) -> None:
        """Keeps its rows on disk, for as long as it or a frame that needs it exists."""
        self.session.wait(self)

    def is_computed(self) -> bool:
        return self._leaf is not None

    def recompute(self) -> DataFrame:
        """Drops its rows, and reuses none from an earlier run for it or for what follows it."""
        self._leaf, self._step.stored, self._step.identity = None, None, token()
        if isinstance(self._step, Scan):
            self._step.source = self._step.source.listed_again()
        return self

    def explain(self) -> str:
        """The stages that computing it would run, with the steps that each task fuses."""
        return _explain.explain(_planner.plan([self._step])[0])

    def count(self) -> int:
        leaf = self._computed()
        if isinstance(leaf, Stored):
            return leaf.rows()
        assert isinstance(leaf, Scan)
        if leaf.source.rows and leaf.source.projection([]) == "*":
            return sum(leaf.source.rows)
        step = Sql("select count(*) as count from {0}")
        # Its rows differ with the partitions, but their sum does not.
        step.is_by_row = True
        return sum(row["count"] for row in self._then("count", step, {}).take_all())

    def take(self, limit: int) -> list[Row]:
        """Its first rows."""
        rows = _options.whole_number("limit", limit, least=0)
        read = self._read() if isinstance(self._leaf, Read) else self.limit(rows)._read()
        batches = _arrow.head(read.all_batches(), rows)
        return [row for batch in batches for row in _arrow.to_rows(batch)]

    def take_all(self) -> list[Row]:
        return [row for batch in self._read().all_batches() for row in _arrow.to_rows(batch)]

    def to_arrow(self) -> pa.Table:
        read = self._read()
        table = pa.Table.from_batches(read.all_batches(), read.result.schema)
        return table.replace_schema_metadata()

    def to_pandas(self) -> pandas.DataFrame:
        return _arrow.with_integers(self.to_arrow()).to_pandas()

    def _then(
        self, method: str, step: Step, options: Mapping[str, Any], partitions: int | None = None
    ) -> DataFrame:
        return self.session._frame(method, step, [self], partitions or self.num_partitions, options)

    def _select(self, method: str, what: Any, schema: Any, options: dict[str, Any]) -> DataFrame:
        if isinstance(what, str):
            return self._then(method, sql_step(f"select {what}\nfrom {{0}}", 1, options), options)
        return self._each_row(method, what, schema, options)

    def _each_row(self, method: str, what: Any, schema: Any, options: dict[str, Any]) -> DataFrame:
        rows = options.pop("streaming_batch_size", None) or ROWS_AT_ONCE
        rows = _options.whole_number("streaming_batch_size", rows, least=1)
        step = Apply(method, _function(method, what), _schema(schema), rows)
        return self._then(method, step, options)

    def _keep(self, leaf: Step) -> None:
        self._leaf, self._inputs = leaf, ()
        _planner.remember(self._step, leaf)

    def _computed(self) -> Step:
        self.session._check_open()
        self.compute()
        assert self._leaf
        return self._leaf

    def _read(self) -> Read:
        """Input files are copied for the one who asks, and not kept."""
        leaf = self._computed()
        if not isinstance(leaf, Read):
            leaf = _planner.keep(leaf)
            self.session._compute([leaf])
        return leaf


def _function(method: str, target: Any, arguments: Any = None) -> Function:
    if not callable(target):
        takes = "a function or a class" if method == "map_batches" else "SQL or a function"
        raise BadInput(f"{method} takes {takes}, and not {target!r:.80}")
    return Function(target, arguments)


def _schema(schema: Any) -> Any:
    try:
        return None if schema is None else pa.schema(schema)
    except (TypeError, ValueError) as error:
        raise BadInput(f"schema is no pyarrow.Schema: {error}") from None
