"""What DistributedDataParallel means for kept state: alike weights, and the order of its sums."""

from __future__ import annotations

import gc
import sys
from collections.abc import Iterable
from typing import Any


def wrappers_of(modules: Iterable[Any]) -> list[Any]:
    """Those around these modules or in them. A script often has only the model itself at hand."""
    torch = sys.modules["torch"]
    if not (torch.distributed.is_available() and torch.distributed.is_initialized()):
        return []
    kind, modules = torch.nn.parallel.DistributedDataParallel, list(modules)
    found = [it for module in modules for it in module.modules() if isinstance(it, kind)]
    own = [id(it) for module in modules for it in module.parameters()]
    if set(own) - {id(it) for wrapper in found for it in wrapper.parameters()}:
        others = (
            it for it in gc.get_referrers(kind, *kind.__subclasses__()) if isinstance(it, kind)
        )
        found += [it for it in others if not set(own).isdisjoint(map(id, it.parameters()))]
    # In an order that is the same in every attempt.
    place = {key: index for index, key in enumerate(own)}
    return sorted(
        set(found), key=lambda it: min(place.get(id(p), len(own)) for p in it.parameters())
    )


class Wrapper:
    """DDP regroups its gradients after the first backward pass, which changes how its sums round.

    So the order of a pass is kept, and a restart plays a pass in that order before its first step.
    """

    def __init__(self, ddp: Any) -> None:
        self.ddp, ignored = ddp, ddp.parameters_to_ignore
        named = [(name, it) for name, it in ddp.module.named_parameters() if name not in ignored]
        self.size = ddp.process_group.size()
        is_alike = self.size == sys.modules["torch"].distributed.get_world_size() > 1
        self.replicated = [it for _, it in named] if is_alike else []
        self.trained = [it for _, it in named if it.requires_grad]
        self.order: dict[int, None] = {}
        # Two values add up alike in any order.
        self.regroups = self.size > 2 and not ddp.find_unused_parameters and not ddp.static_graph
        self.hooks = [
            parameter.register_post_accumulate_grad_hook(lambda _, at=at: self.order.setdefault(at))
            for at, parameter in enumerate(self.trained if self.regroups else ())
        ]

    def stop_watching(self) -> None:
        while self.hooks:
            self.hooks.pop().remove()

    def capture(self) -> dict[str, Any]:
        if len(self.order) == len(self.trained):
            self.stop_watching()
        return {"order": list(self.order), "syncs": self.ddp.require_forward_param_sync}

    def restore(self, saved: dict[str, Any]) -> None:
        self.ddp.require_forward_param_sync = saved["syncs"]
        if not self.hooks or sorted(saved["order"]) != list(range(len(self.trained))):
            return
        self.stop_watching()
        self.order = dict.fromkeys(saved["order"])
        torch, reducer = sys.modules["torch"], self.ddp.reducer
        reducer._rebuild_buckets()  # The script may have made a pass of its own.
        reducer.prepare_for_forward()
        with torch.enable_grad():
            # Autograd begins with what was computed last.
            sums = [self.trained[at].sum() for at in reversed(saved["order"])]
        reducer.prepare_for_backward([])
        torch.autograd.backward(sums, [torch.zeros_like(it) for it in sums])
        for parameter in self.trained:
            parameter.grad = None
