"""On one node, joins and groups from Parquet to Parquet can be one query with all of its CPUs.

That needs no shuffle, no samples, and one hash table in place of one for each task.
"""

from __future__ import annotations

from collections import Counter
from collections.abc import Callable, Sequence
from typing import NamedTuple, Optional

from . import _chance, _cuts, _graph, _options
from ._files import S3
from ._graph import Group, Join, Write
from ._groups import Aggregate
from ._joins import Match
from ._scans import Scan
from ._sources import ParquetFiles
from ._steps import Sql, Step


class Capacity(NamedTuple):
    """What tasks can have of a node."""

    cpus: int
    memory: int


# Gives the session's node, if it has one alone and the plan may depend on that.
OnlyNode = Callable[[], Optional[Capacity]]
# The node's memory is at least so many times the input files. Beyond that, partitions are safer.
ROOM = 12


def chosen(
    steps: Sequence[Step], targets: Sequence[Step], only_node: OnlyNode
) -> dict[Step, Capacity]:
    """The node of each write that is made so, and of the steps between it and its files."""
    uses = Counter([*targets, *(below for step in steps for below in step.inputs)])
    found: dict[Step, Capacity] = {}
    for write in (it for it in steps if isinstance(it, Write) and not _graph.stored(it)):
        before, layout = _graph.in_order(write.inputs), write.delivery.layout
        parts = [it for it in before if not isinstance(it, Scan)]
        is_one_file = layout.format == "parquet" and not (layout.partition_by or layout.file_size)
        size = sum(file.size for it in before if isinstance(it, Scan) for file in it.source.files)
        if (
            is_one_file
            and size > _cuts.TASK_BYTES
            and any(isinstance(it, (Join, Group)) for it in before)
            and not _options.needs(it.options for it in (*before, write)).keys() - {"retries"}
            and all(map(_can_be_a_part, before))
            and all(uses[it] == 1 for it in parts)
            and (node := only_node())
            and size * ROOM <= node.memory
        ):
            found |= dict.fromkeys([*parts, write], node)
    return found


def _can_be_a_part(step: Step) -> bool:
    """DuckDB's threads keep no order, and Python's code would have only one of them."""
    if isinstance(step, Scan):
        is_on_s3 = any(it.startswith(S3) for it in step.source.patterns)
        return isinstance(step.source, ParquetFiles) and not is_on_s3
    if step.partitions > 1 or step.is_whole or _graph.stored(step):
        return False
    if isinstance(step, Sql) and (step.udfs or not step.is_by_row):
        return False
    is_sql = isinstance(step, (Sql, Join, Group))
    return is_sql and not _chance.ORDER_DEPENDENT_SQL.search(step.summary())


def translate(step: Step, inputs: list[Step]) -> Step:
    if isinstance(step, Join):
        step = _cuts.part_of(step, Match(step.pairing, None), *inputs)
    elif isinstance(step, Group):
        step = _cuts.part_of(step, Aggregate(step.grouping), *inputs)
    return step.changed(inputs=tuple(inputs), is_whole=True)


def with_all_of(node: Capacity, rows: Step) -> Step:
    """Taking the memory keeps other tasks away. Asking for the CPUs would start another Python."""
    return rows.changed(options={**rows.options, "memory": node.memory}, threads=node.cpus)
