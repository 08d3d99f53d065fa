"""Finds a mistake in a late stage's SQL before the early ones have run for an hour.

It binds the steps on no rows, as far as their columns are known without running anything.
"""

from __future__ import annotations

from collections.abc import Sequence

from . import _engine
from ._apply import Apply
from ._engine import Query
from ._errors import StepFailed
from ._files import S3
from ._joins import Concatenate
from ._scans import Scan, Stored
from ._shuffle import ByRange, Route
from ._sql import no_rows
from ._stages import Compute, Stage
from ._steps import Built, Sql, Step

# With less input, the stages themselves find it about as soon.
LEAST_BYTES = 64 << 20


def validate(stages: Sequence[Stage], duckdb_version: str) -> None:
    """That version is the nodes'."""
    computed = [stage for stage in stages if isinstance(stage, Compute)]
    steps = [step for stage in computed for step in stage.step.fused()]
    files = [file for step in steps if isinstance(step, Scan) for file in step.source.files]
    if len(computed) < 2 or sum(file.size for file in files) < LEAST_BYTES:
        return
    if duckdb_version != _engine.version():
        return
    with _engine.connect() as database:
        if any(file.path.startswith(S3) for file in files):
            _engine.reach_s3(database)
        query = Query(database)
        blanks: dict[Stage, str] = {}
        for stage in (it for it in computed if all(map(_can_be_bound, it.step.fused()))):
            if view := _bind(stage.step, query, blanks):
                blanks[stage] = no_rows(query.types(view))


def _bind(step: Step, query: Query, blanks: dict[Stage, str]) -> str | None:
    import duckdb

    views = [view for below in step.inputs if (view := _bind(below, query, blanks))]
    if len(views) < len(step.inputs):
        return None
    try:
        if isinstance(step, Scan):
            return step.union(query, [])
        if isinstance(step, Stored):
            return query.view(blanks[step.stage]) if step.stage in blanks else None
        if isinstance(step, Apply):
            return views[0] if step.method == "filter" else None
        if isinstance(step, Concatenate):
            return query.view(" union all by name ".join(f"(from {view})" for view in views))
        assert isinstance(step, Built)
        view = views[0] if isinstance(step, ByRange) else query.view(step.sql(query, views))
        return views[0] if isinstance(step, Route) else view
    except (duckdb.Error, ValueError) as error:
        mistakes = (duckdb.ParserException, duckdb.BinderException, duckdb.CatalogException)
        if isinstance(error, mistakes) and isinstance(step, Built):
            said = f"{error}\n  in: {step.summary()}"
            raise StepFailed(f"{step.label} would fail on every partition: {said}") from None
        return None


def _can_be_bound(step: Step) -> bool:
    """Binding a query of several statements, or a PIVOT, would run a part of it."""
    if not isinstance(step, Sql):
        return True
    text = step.text.lower().strip()
    is_one_select = text.startswith(("select", "from", "with")) and ";" not in text.rstrip(";")
    needs_task = step.udfs or step.extensions or step.template.has_variables()
    return is_one_select and "pivot" not in text and not needs_task
