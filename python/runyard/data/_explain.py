"""A plan's stages, in order and as text."""

from __future__ import annotations

import textwrap
from collections.abc import Callable, Sequence

from ._publish import Publish
from ._scans import Stored
from ._stages import Compute, Stage
from ._steps import Step


def stages(leaves: Sequence[Step], is_needed: Callable[[Stage], bool]) -> list[Stage]:
    """Each after its inputs. One that is not needed is left out, with all that only it needs."""
    ordered: dict[Stage, None] = {}
    needed: dict[Stage, bool] = {}
    stack = [leaf.stage for leaf in reversed(leaves) if isinstance(leaf, Stored)]
    while stack:
        stage = stack[-1]
        if stage not in needed:
            needed[stage] = is_needed(stage)
        waiting = [it for it in stage.inputs() if it not in ordered] if needed[stage] else []
        if waiting:
            stack += reversed(waiting)
        else:
            ordered.setdefault(stack.pop())
    return [stage for stage in ordered if needed[stage]]


def explain(leaf: Step) -> str:
    numbers = {it: n for n, it in enumerate(stages([leaf], lambda it: it.result is None), 1)}

    def name(stage: Stage) -> str:
        return f"stage {numbers[stage]}" if stage in numbers else "computed rows"

    def line(step: Step) -> str:
        if isinstance(step, Stored):
            return f"read {name(step.stage)} {step.summary()}".strip()
        return f"{step.label}: {textwrap.shorten(step.summary(), 200, placeholder=' ...')}"

    lines = []
    for stage in numbers:
        if isinstance(stage, Compute):
            needs = "".join(f", {key}={value}" for key, value in stage.needs().items())
            lines.append(f"{name(stage)}: {stage.tasks} task(s){needs}")
            lines += [f"  {line(step)}" for step in stage.step.fused()]
            lines.append(f"  {stage.sink.summary()}")
        elif isinstance(stage, Publish):
            files = f"the files of {name(stage.inputs()[0])}"
            lines.append(f"{name(stage)}: put {files} in {stage.destination.location}")
        else:
            lines.append(f"{name(stage)}: store the table of {stage.label}")
    return "\n".join([*lines, f"result: {leaf.partitions} partition(s), {line(leaf)}"])
