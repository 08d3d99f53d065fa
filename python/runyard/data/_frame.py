"""A lazy table in partitions."""

from __future__ import annotations

import itertools
import math
import weakref
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import TYPE_CHECKING, Any

import pyarrow as pa

from .._errors import BadInput
from . import (
    _arrow,
    _chance,
    _cuts,
    _durations,
    _explain,
    _files,
    _graph,
    _joins,
    _options,
    _planner,
    _shuffle,
)
from ._apply import ROWS_AT_ONCE, Apply
from ._arguments import (
    function_of,
    group_keys,
    is_share,
    key_list,
    layout_of,
    partition_count,
    schema_of,
    sql_step,
)
from ._groups import Grouping
from ._keeping import Node, kept_on_the_way
from ._publish import MODES, Delivery
from ._scans import Read, Scan, Stored
from ._sql import PARTITION, identifier
from ._steps import Sql, Step
from ._store import digest, token
from ._strategies import Run
from ._writers import Layout

if TYPE_CHECKING:
    import pandas

    from ._session import Session

Row = dict[str, Any]


def _plan(session: Session, targets: Sequence[Node], run: Run = None) -> dict[Node, Step]:
    """The step that reads each of them, and each frame that is kept on the way."""
    nodes = [*targets, *kept_on_the_way(targets, session._held())]
    return dict(zip(nodes, _planner.plan([it.step for it in nodes], session._only_node, run)))


def compute_together(session: Session, wanted: Sequence[DataFrame]) -> None:
    targets = list(dict.fromkeys(frame._node for frame in wanted if not frame.is_computed()))
    session._check_open()
    session._driver.check_writes([it.step for it in targets])
    leaves = _plan(session, targets, lambda step: session._compute([step]))
    session._compute([leaves[it] for it in targets])
    for node, leaf in leaves.items():
        node.leaf, node.inputs, node.step.stored = leaf, (), weakref.ref(leaf)
        session._driver.retain(leaf)


class DataFrame:
    """Steps make a new frame, and nothing runs until rows are asked for.

    Steps take `cpus`, `gpus`, `memory`, `retries` and `speculate` for their tasks, and smallpond's
    `cpu_limit`, `gpu_limit` and `memory_limit`.
    """

    def __init__(self, session: Session, step: Step, inputs: Sequence[DataFrame]) -> None:
        self.session, self._step = session, step
        self._node: Node = Node(step, [frame._node for frame in inputs])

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
        count, column = partition_count(npartitions), options.pop("data_partition_column", None)
        if by is not None and hash_by is not None:
            raise BadInput("repartition has both by and hash_by\n  help: leave out one of them")
        step: Step = _graph.Regroup(by_rows)
        if hash_by is not None:
            step = _graph.Shuffle(_shuffle.ByHash(count, key_list("hash_by", hash_by)))
        elif by is not None:
            step = _graph.Shuffle(_shuffle.ByValue(count, key_list("by", [by])))
        frame = self._then("repartition", step, options, count)
        if column is None or options.get("drop_partition_column"):
            return frame
        return frame.map(f"*, {{{PARTITION}}}::ubigint as {identifier(column)}")

    def random_shuffle(self, seed: int | None = None, **options: Any) -> DataFrame:
        """All rows in a random order, in as many partitions as before."""
        frame, drawn, is_in_order = self, self._seed(seed), self._node.is_in_order
        if self.num_partitions > 1:
            route = _chance.AtRandom(drawn, self.num_partitions, is_in_order=is_in_order)
            frame = self._then("random_shuffle", _graph.Shuffle(route), options)
        order = _chance.RandomOrder(digest(drawn), is_in_order=is_in_order)
        return frame._then("random_shuffle", order, options)

    def sample(self, fraction: float, seed: int | None = None, **options: Any) -> DataFrame:
        """Each row with that probability."""
        if not is_share(fraction):
            raise BadInput(f"fraction is {fraction!r}\n  help: give a number from 0 to 1")
        return self._shares("sample", [0, float(fraction)], seed, options)[0]

    def split(
        self, fractions: Sequence[float], seed: int | None = None, **options: Any
    ) -> list[DataFrame]:
        """A frame for each fraction. Each row is in one of them, with that probability."""
        is_list = isinstance(fractions, (list, tuple)) and all(map(is_share, fractions))
        if not is_list or not math.isclose(sum(fractions), 1, abs_tol=1e-6):
            advice = "give numbers that add up to 1, such as [0.9, 0.1]"
            raise BadInput(f"fractions is {fractions!r}\n  help: {advice}")
        sums = list(itertools.accumulate(map(float, fractions), initial=0.0))
        return self._shares("split", [it / sums[-1] for it in sums], seed, options)

    def join(
        self,
        other: DataFrame,
        on: str | Sequence[str] | None = None,
        how: str = "inner",
        *,
        left_on: str | Sequence[str] | None = None,
        right_on: str | Sequence[str] | None = None,
        suffix: str = "_right",
        npartitions: int | None = None,
        **options: Any,
    ) -> DataFrame:
        """SQL's join, `on` columns of both frames, or on keys that each names in its own way.

        `how` is inner, left, right, outer, semi or anti. A column of `other` whose name this
        frame has too gets the `suffix`.
        """
        self.session._check_own("join", [other])
        how = "outer" if how == "full" else how
        if how not in _joins.HOWS:
            raise BadInput(f"how is {how!r}\n  help: give one of {', '.join(_joins.HOWS)}")
        if not (on is None) == (left_on is not None) == (right_on is not None):
            raise BadInput("join needs its keys once\n  help: give on, or left_on and right_on")
        if not isinstance(suffix, str) or not suffix:
            raise BadInput(f"suffix is {suffix!r}\n  help: give text such as '_right'")
        if on is None:
            keys = key_list("left_on", left_on), key_list("right_on", right_on)
        else:
            keys = key_list("on", on), key_list("on", on)
        pairing = _joins.Pairing(how, keys, on is not None, suffix)
        count = max(self.num_partitions, other.num_partitions)
        count = count if npartitions is None else partition_count(npartitions)
        step = _graph.Join(pairing, is_whole=npartitions == 1)
        return self.session._frame("join", step, [self, other], count, options)

    def group_by(self, keys: str | Sequence[str], *more: str) -> Groups:
        """Keys are columns, or expressions such as `year(day) as year`."""
        return Groups(self, group_keys(keys, *more))

    def agg(self, *aggregates: str | Sequence[str], **options: Any) -> DataFrame:
        """One row, with these aggregates of all rows."""
        return Groups(self, []).agg(*aggregates, npartitions=1, **options)

    def distinct(self, *, npartitions: int | None = None, **options: Any) -> DataFrame:
        """Each row once."""
        return self._group("distinct", Grouping([], None), npartitions, options)

    def union(self, *others: DataFrame, **options: Any) -> DataFrame:
        """Its rows and then the others', repeats too. A column that one lacks is null there."""
        self.session._check_own("union", others)
        counts = [frame.num_partitions for frame in (self, *others)]
        count = partition_count(sum(counts)) if max(counts) > 1 else 1
        return self.session._frame("union", _graph.Union(), [self, *others], count, options)

    def partial_sort(self, by: str | Sequence[str], **options: Any) -> DataFrame:
        """Sorts each partition, as by `["a", "b desc"]`."""
        return self._then("partial_sort", _shuffle.Order(key_list("by", by)), options)

    def sort(
        self, by: str | Sequence[str], npartitions: int | None = None, **options: Any
    ) -> DataFrame:
        """Sorts all rows: each partition is in order, and comes wholly before the next."""
        count = self.num_partitions if npartitions is None else partition_count(npartitions)
        step = _graph.Sort(key_list("by", by), is_whole=npartitions == 1)
        return self._then("sort", step, options, count)

    def filter(self, sql_or_func: str | Callable[[Row], object], **options: Any) -> DataFrame:
        """The rows for which a SQL condition, or a function of a row's dict, is true."""
        if isinstance(sql_or_func, str):
            query = f"select * from {{0}} where ({sql_or_func}\n)"
            return self._then("filter", sql_step(query, 1, options, "filter"), options)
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
        function = function_of("map_batches", func, arguments if isinstance(func, type) else None)
        rows = _options.whole_number("batch_size", batch_size, least=1)
        step = Apply("map_batches", function, schema_of(schema), rows)
        return self._then("map_batches", step, options)

    def limit(self, limit: int) -> DataFrame:
        """The first rows, as one partition. Later partitions are computed only if it needs them."""
        rows = _options.whole_number("limit", limit, least=0)
        return self._then("limit", _graph.Head(rows), {}, 1)

    def write_parquet(
        self,
        path: _files.Location,
        *,
        mode: str | None = None,
        partition_by: str | Sequence[str] | None = None,
        file_size: int | str | None = None,
        **options: Any,
    ) -> None:
        """Writes files to a folder. A job's writes add up, and another job's result is refused.

        `mode` may be "append" or "overwrite". `partition_by` makes folders named COLUMN=VALUE,
        and `file_size` is the most bytes of a file.
        """
        layout = layout_of("parquet", partition_by, file_size)
        written = self._write("write_parquet", path, mode, layout, options)
        del self  # A frame that only this call refers to need not be kept.
        written.compute()

    def write_parquet_lazy(
        self,
        path: _files.Location,
        *,
        mode: str | None = None,
        partition_by: str | Sequence[str] | None = None,
        file_size: int | str | None = None,
        **options: Any,
    ) -> DataFrame:
        """A frame that is written when it is computed, as by `session.wait`."""
        layout = layout_of("parquet", partition_by, file_size)
        return self._write("write_parquet", path, mode, layout, options)

    def write_json(
        self,
        path: _files.Location,
        *,
        mode: str | None = None,
        partition_by: str | Sequence[str] | None = None,
        file_size: int | str | None = None,
        compression: str | None = None,
        **options: Any,
    ) -> None:
        """Like `write_parquet`, with an object on each line. `compression` is gzip or zstd."""
        layout = layout_of("json", partition_by, file_size, compression)
        written = self._write("write_json", path, mode, layout, options)
        del self
        written.compute()

    def write_csv(
        self,
        path: _files.Location,
        *,
        mode: str | None = None,
        partition_by: str | Sequence[str] | None = None,
        file_size: int | str | None = None,
        compression: str | None = None,
        delim: str = ",",
        header: bool = True,
        **options: Any,
    ) -> None:
        """Like `write_parquet`. `compression` is gzip or zstd."""
        if not isinstance(delim, str) or (len(delim) != 1 and delim != r"\t") or delim in '"\r\n':
            raise BadInput(f"delim is {delim!r}\n  help: give one character, such as ';'")
        layout = layout_of("csv", partition_by, file_size, compression)
        layout = layout._replace(dialect={"delim": delim, "header": bool(header)})
        written = self._write("write_csv", path, mode, layout, options)
        del self
        written.compute()

    def compute(self) -> None:
        """Keeps its rows on disk, for as long as it or a frame that needs it exists."""
        self.session.wait(self)

    def is_computed(self) -> bool:
        return self._node.is_computed()

    def recompute(self) -> DataFrame:
        """Drops its rows, and reuses none from an earlier run for it or for what follows it."""
        self._node.forget_rows()
        self._step.identity = token()
        if isinstance(self._step, Scan):
            self._step.source = self._step.source.listed_again()
        return self

    def skipped_records(self) -> DataFrame:
        """What `ignore_errors=True` leaves out of its files: `file`, `line`, `record`, `reason`."""
        from ._text import TextFiles

        source = self._step.source if isinstance(self._step, Scan) else None
        if not isinstance(source, TextFiles) or not source.skips:
            advice = "call it on the frame that read_csv or read_json gives with ignore_errors=True"
            raise BadInput(f"{self._step.label} skips no records\n  help: {advice}")
        return self.session._frame("skipped_records", Scan(source.of_skipped()))

    def explain(self) -> str:
        """The stages that computing it would run, with the steps that each task fuses."""
        return _explain.explain(_plan(self.session, [self._node])[self._node])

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
        is_at_hand = self.is_computed() and isinstance(self._node.leaf, Read)
        first = self if is_at_hand else self.limit(rows)
        del self  # A frame that only this call refers to need not be kept.
        batches = _arrow.head(first._read().all_batches(), rows)
        return first._rows(batches)

    def take_all(self) -> list[Row]:
        return self._rows(self._read().all_batches())

    def to_arrow(self) -> pa.Table:
        read = self._read()
        table = pa.Table.from_batches(read.all_batches(), read.result.schema)
        table = table.replace_schema_metadata()
        return _durations.in_python(table) if _graph.gives_durations(self._step) else table

    def to_pandas(self) -> pandas.DataFrame:
        return _arrow.to_pandas(self.to_arrow())

    def _rows(self, batches: Iterable[Any]) -> list[Row]:
        if _graph.gives_durations(self._step):
            batches = map(_durations.in_python, batches)
        return [row for it in batches for row in _arrow.to_rows(it)]

    def _then(
        self, method: str, step: Step, options: Mapping[str, Any], partitions: int | None = None
    ) -> DataFrame:
        return self.session._frame(method, step, [self], partitions or self.num_partitions, options)

    def _seed(self, seed: int | None) -> str:
        if seed is None:
            return self.session._driver.numbered("seed")
        return digest(_options.whole_number("seed", seed, least=0, most=2**64), self._node.draws)

    def _shares(
        self, method: str, bounds: Sequence[float], seed: int | None, options: dict[str, Any]
    ) -> list[DataFrame]:
        step = _chance.Lots(self._seed(seed), bounds[-1], is_in_order=self._node.is_in_order)
        lots = self._then(method, step, options)
        return [lots._then(method, _chance.Share(*it), {}) for it in zip(bounds, bounds[1:])]

    def _group(
        self, method: str, grouping: Grouping, npartitions: int | None, options: dict[str, Any]
    ) -> DataFrame:
        count = self.num_partitions if npartitions is None else partition_count(npartitions)
        return self._then(method, _graph.Group(grouping, is_whole=npartitions == 1), options, count)

    def _write(
        self, method: str, path: Any, mode: str | None, layout: Layout, options: dict[str, Any]
    ) -> DataFrame:
        if mode not in MODES:
            raise BadInput(f'mode is {mode!r}\n  help: give "append" or "overwrite", or none')
        driver = self.session._driver
        delivery = Delivery(_files.absolute(path), layout, mode, driver.store.job, driver.written)
        return self._then(method, _graph.Write(delivery), options, 1)

    def _select(self, method: str, what: Any, schema: Any, options: dict[str, Any]) -> DataFrame:
        if isinstance(what, str):
            query = f"select {what}\nfrom {{0}}"
            return self._then(method, sql_step(query, 1, options, method), options)
        return self._each_row(method, what, schema, options)

    def _each_row(self, method: str, what: Any, schema: Any, options: dict[str, Any]) -> DataFrame:
        rows = options.pop("streaming_batch_size", None) or ROWS_AT_ONCE
        rows = _options.whole_number("streaming_batch_size", rows, least=1)
        step = Apply(method, function_of(method, what), schema_of(schema), rows)
        return self._then(method, step, options)

    def _computed(self) -> Step:
        self.session._check_open()
        self.compute()
        assert self._node.leaf
        return self._node.leaf

    def _read(self) -> Read:
        """Input files are copied for the one who asks, and not kept."""
        leaf = self._computed()
        if not isinstance(leaf, Read):
            leaf = _cuts.keep(leaf)
            self.session._compute([leaf])
        return leaf


class Groups:
    """A frame's rows by their keys, as `group_by` gives them."""

    def __init__(self, frame: DataFrame, keys: list[str]) -> None:
        self._frame, self._keys = frame, keys

    def agg(
        self, *aggregates: str | Sequence[str], npartitions: int | None = None, **options: Any
    ) -> DataFrame:
        """A row for each group: its keys, and a SQL select list such as `sum(x) as x, count(*)`."""
        items = [item for it in aggregates or [None] for item in key_list("agg", it)]
        return self._frame._group(
            "agg", Grouping(self._keys, "\n, ".join(items)), npartitions, options
        )
