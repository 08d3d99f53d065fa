"""The step that calls a Python function on rows or on batches.

Without a schema, the function's rows say what their types are, and a later row may need a wider
one. The task then starts again with that. `_stages` does the same between partitions.
"""

from __future__ import annotations

import itertools
from collections.abc import Iterator
from typing import TYPE_CHECKING, Any

import pyarrow as pa

from . import _arrow, _durations, _library_settings, _objects, _opened
from ._arrow import UNKNOWN, Stream
from ._function import Function
from ._steps import Step

if TYPE_CHECKING:
    from ._task import Task

# Rows as dicts take many times their memory in Arrow.
ROWS_AT_ONCE = 8192
# A function whose rows are computed so often, and widen each time, draws its columns by chance.
MOST_ROUNDS = 4
UNSETTLED = (
    "it gives other columns or types each time it is called for the same rows\n  help: give it a "
    "schema=, with a map or JSON text for keys that vary"
)


class Apply(Step):
    # Its function gets intervals as durations.
    has_durations = False

    def __init__(self, method: str, function: Function, schema: Any, batch_size: int) -> None:
        self.method, self.function, self.schema = method, function, schema
        self.batch_size, self.is_by_row = batch_size, method != "map_batches"

    def content(self) -> object:
        schema = None if self.schema is None else self.schema.serialize().to_pybytes()
        return self.method, self.function.fingerprint(), schema, self.batch_size, self.surroundings

    def summary(self) -> str:
        return str(self.function.name)

    def functions(self) -> list[Function]:
        return [self.function]

    def may_widen(self) -> bool:
        return self.method != "filter" and self.schema is None

    def is_arrow(self) -> bool:
        return self.method != "filter" or self.inputs[0].is_arrow()

    def stream(self, task: Task, index: int) -> Stream:
        source = self.inputs[0].stream(task, index)
        tables = task.blamed(self._results(task, source), self.label)
        if self.method == "filter":
            return Stream(source.schema, (it for table in tables for it in table.to_batches()))
        if self.schema is not None:
            schema = _arrow.bare(self.schema)
        else:
            first = list(itertools.islice(tables, 1))
            schema = task.inferred.setdefault(self.identity, UNKNOWN)
            if first:
                with task.blame(self.label):
                    schema = task.inferred[self.identity] = self.widened(schema, first[0].schema)
            tables = itertools.chain(first, tables)
        batches = task.blamed(self._conformed(task, tables, schema), self.label)
        return Stream(schema, task.to_its_end(batches) if self.may_widen() else batches)

    def widened(self, schema: Any, other: Any) -> Any:
        other = _arrow.bare(other)
        if not schema or not other:
            return schema or other
        if not self.is_by_row and set(schema.names) != set(other.names):
            raise TypeError(f"it gave the columns {schema.names}, and then {other.names}")
        try:
            return _arrow.unify([schema, other])
        except pa.ArrowException as error:
            raise TypeError(f"its rows differ in their types: {error}") from None

    def _conformed(self, task: Task, tables: Iterator[Any], schema: Any) -> Iterator[Any]:
        for place, table in enumerate(tables):
            if self.schema is not None:
                table = table.select(schema.names)
            elif table.schema != schema and (wider := self.widened(schema, table.schema)) != schema:
                task.inferred[self.identity] = wider
                task.widenings[self.identity, place] += 1
                if task.widenings[self.identity, place] > MOST_ROUNDS:
                    raise TypeError(UNSETTLED)
                raise task.restart()
            yield from _arrow.conform(table, schema).to_batches()

    def _results(self, task: Task, source: Stream) -> Iterator[Any]:
        """Loads the function only if there are rows for it."""
        plain = Stream(source.schema.remove_metadata(), source.batches)
        function = None
        for table in _arrow.rebatch(plain, self.batch_size):
            _opened.watch_paths_in(table)
            if function is None:
                function = self.function.load(task.plan.token, self.identity, task.index)
            _library_settings.in_this_thread()
            result = self._call(function, table)
            if result.num_columns:
                yield result

    def _call(self, function: Any, table: Any) -> Any:
        rows = _durations.in_python(table) if self.has_durations else table
        if self.method == "map_batches":
            return _arrow.as_table(function(rows.combine_chunks()))
        given: Iterator[Any] = (function(row) for row in _arrow.to_rows(rows))
        if self.method == "filter":
            return table.filter([bool(result) for result in given])
        if self.method == "flat_map":
            given = itertools.chain.from_iterable(given)
        return _arrow.from_rows(list(map(_objects.copied, given)), self.schema, rows.schema)
