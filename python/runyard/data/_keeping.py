"""Which frames are kept on the way to a result, so that each has the same rows whenever it is used.

Any function may give other rows the next time. Its rows are kept if the script can still ask for
them, which it can only through a frame that it still refers to.
"""

from __future__ import annotations

from collections.abc import Callable, Iterable, Sequence

from . import _chance, _graph
from ._apply import Apply
from ._scans import Stored
from ._steps import Step


class Node:
    """A frame as later frames refer to it. Only the script refers to the `DataFrame` itself."""

    def __init__(self, step: Step, inputs: Sequence[Node]) -> None:
        self.step = step
        # A computed frame's files last as long as it does, or a frame that still needs it.
        self.inputs = inputs
        # The step that reads its kept rows, of which a `limit` may have computed only the first.
        self.leaf: Step | None = None
        has_ordered_inputs = all(it.is_in_order for it in inputs)
        # Its rows come in the same order whenever they are computed.
        self.is_in_order: bool = has_ordered_inputs and _graph.keeps_order(step)
        self.may_vary = _graph.may_vary(step, is_in_order=has_ordered_inputs)
        self.follows_chance: bool = any(it.may_vary or it.follows_chance for it in inputs)
        # How many random steps are before it. Each draws other numbers from the same seed.
        self.draws: int = max((it.draws for it in inputs), default=0)
        self.draws += isinstance(step, _chance.Draw)

    def is_computed(self) -> bool:
        return bool(self.leaf.stage.result if isinstance(self.leaf, Stored) else self.leaf)

    def forget_rows(self) -> None:
        if self.leaf:  # It has let go of the frames before it, so it answers for their chance.
            self.may_vary |= self.follows_chance
        self.leaf = self.step.stored = None


def _upstream(starts: Iterable[Node], ends_at: Callable[[Node], bool]) -> dict[Node, None]:
    found: dict[Node, None] = {}
    stack = list(starts)
    while stack:
        if (node := stack.pop()) not in found and not node.leaf:
            found[node] = None
            stack += () if ends_at(node) else node.inputs
    return found


def kept_on_the_way(targets: Sequence[Node], held: Iterable[Node]) -> list[Node]:
    """`held` are the frames that the script refers to."""
    wanted = set(targets)
    needed = [it for it in _upstream(targets, lambda _: False) if it not in wanted]
    varying = [it for it in needed if it.may_vary]
    if not varying:
        return []
    # A shuffle is on disk anyway, so it is kept in place of a function that only it leads to.
    shuffles = [it for it in needed if isinstance(it.step, _graph.Shuffle) and not it.may_vary]
    reachable = _upstream(held, wanted.union(varying, shuffles).__contains__)
    # DuckDB may evaluate an expression again for each later step of the same query.
    kept = [it for it in varying if it in reachable or not isinstance(it.step, Apply)]
    ends = wanted.union(kept)
    for shuffle in (it for it in shuffles if it in reachable):
        if any(it.may_vary and it not in ends for it in _upstream([shuffle], ends.__contains__)):
            kept.append(shuffle)
    return kept
