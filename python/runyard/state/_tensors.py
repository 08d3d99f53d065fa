"""Takes the tensors out of a state, and makes them again from its parts, with no gathering."""

from __future__ import annotations

import contextlib
import functools
import pickle
import sys
import zlib
from collections.abc import Iterable, Sequence
from typing import Any

from .._errors import Error
from ._format import DTYPES, STRUCTURE, TENSOR, Entry, Part, Path, transform

# What tells a tensor from another, its entry, whether ranks share it, and what stands in its place.
Known = tuple[Any, Entry, bool, dict[str, Any]]


def is_sharded(tensor: Any) -> bool:
    return type(tensor).__name__ == "DTensor"


def address(tensor: Any) -> int:
    """The same for a parameter and for its entry in a state dict."""
    try:
        return int(getattr(tensor, "_local_tensor", tensor).data_ptr())
    except RuntimeError:  # It is sparse.
        return 0


def digest_of(tensors: Iterable[Any]) -> int:
    """Of a few values of each. Those that have none yet, or no plain ones, are left out."""
    samples = []
    for tensor in tensors:
        with contextlib.suppress(RuntimeError, ValueError, NotImplementedError):
            samples.append(getattr(tensor, "_local_tensor", tensor).detach().flatten()[:4].tolist())
    return zlib.crc32(repr(samples).encode())


@functools.cache
def _offset(shape: Any, mesh: Any, placements: Any) -> tuple[int, ...] | None:
    """None for a shard that is not one block of the whole."""
    from torch.distributed.tensor._utils import compute_local_shape_and_global_offset

    if any(type(it).__name__ not in ("Shard", "Replicate") for it in placements):
        return None
    return tuple(compute_local_shape_and_global_offset(shape, mesh, placements)[1])


def offset_of(tensor: Any) -> tuple[int, ...] | None:
    return _offset(tensor.shape, tensor.device_mesh, tuple(tensor.placements))


class Flattened:
    """A state as a structure with no tensors, and those tensors. Tied ones count once."""

    def __init__(
        self, state: Any, weights: set[int], replicated: set[int], earlier: dict[Path, Known]
    ) -> None:
        self.torch: Any = sys.modules.get("torch")
        self.weights, self.replicated = weights, replicated
        self.own: list[tuple[Entry, Any]] = []
        self.shared: list[tuple[Entry, Any]] = []
        self.markers: dict[Any, dict[str, Any]] = {}
        self.taken = {STRUCTURE, "__metadata__"}
        # What each path's tensor has become. Most are the same at the next step.
        self.known: dict[Path, Known] = {}
        self.earlier = earlier
        self.structure = transform(state, self.take) if self.torch else state

    def take(self, path: Path, value: Any) -> Any:
        torch = self.torch
        if not isinstance(value, torch.Tensor):
            return value
        local: Any = getattr(value, "_local_tensor", value)
        is_plain = (
            type(local) in (torch.Tensor, torch.nn.Parameter) and local.layout == torch.strided
        )
        if not is_plain:
            return value
        place = local.data_ptr()
        # Whether a shard is empty differs between ranks, and their names must not.
        key = (
            place or path,
            local.dtype,
            local.shape,
            local.stride(),
            place in self.weights,
            place in self.replicated,
        )
        if key in self.markers:
            return self.markers[key]
        known = self.earlier.get(path)
        if known is None or known[0] != key or known[1].name in self.taken:
            known = self.describe(path, key, value, local)
        if known is None:
            return value
        _, entry, is_shared, self.markers[key] = self.known[path] = known
        self.taken.add(entry.name)
        (self.shared if is_shared else self.own).append((entry, local))
        return self.markers[key]

    def describe(self, path: Path, key: Any, value: Any, local: Any) -> Known | None:
        dtype, place = str(local.dtype)[len("torch.") :], local.data_ptr()
        if dtype not in DTYPES or local.is_meta:
            return None
        name = "/".join(map(str, path[1:] if path[0] == "objects" else path))
        while name in self.taken:
            name += "'"
        offset = None if local is value else offset_of(value)
        shard = None if offset is None else (tuple(value.shape), offset)
        entry = Entry(name, dtype, tuple(local.shape), place in self.weights, shard)
        marker = {TENSOR: name, "device": local.device.type}
        if local is not value:
            marker |= {"shape": tuple(value.shape), "placements": list(map(repr, value.placements))}
        return key, entry, place in self.replicated and local.numel() > 1, marker


class Stored:
    """A tensor that is still in the parts. `is_alone` says that no other rank's are among them."""

    def __init__(
        self, marker: dict[str, Any], own: Part, parts: Sequence[Part], is_alone: bool
    ) -> None:
        self.name, self.device = marker[TENSOR], marker["device"]
        self.placements: list[str] | None = marker.get("placements")
        self.own = next(part for part in (own, *parts) if self.name in part.header)
        self.parts = [part for part in parts if self.name in part.shards]
        self.is_alone = is_alone
        self.local = self.own.tensor(self.name)
        self.shape, self.dtype = tuple(marker.get("shape", self.local.shape)), self.local.dtype

    def view(self) -> Any:
        """The whole tensor, which may be a part's own memory."""
        return self.local if self.placements is None else self.make(None)

    def make(self, like: Any) -> Any:
        """A tensor of its own, which is laid out as `like` is if that has its shape."""
        import torch

        fits = isinstance(like, torch.Tensor) and tuple(like.shape) == self.shape
        if is_sharded(like) and not (fits and self.shape) and self.placements is not None:
            return self.make_beside(like)
        if fits and self.shape:
            made = torch.empty_like(like, dtype=self.dtype, requires_grad=False)
        else:
            device = self.device if self.placements is None else "cpu"
            device = device if device != "cuda" or torch.cuda.is_available() else "cpu"
            made = torch.empty(self.shape, dtype=self.dtype, device=device)
        self.fill(made)
        return made

    def make_beside(self, like: Any) -> Any:
        """For an optimizer's state that has another shape than its parameter."""
        from torch.distributed import tensor as distributed

        known = [distributed.Replicate(), *map(distributed.Shard, range(len(self.shape)))]
        by_name = {repr(it): it for it in (*known, *like.placements)}
        if not by_name.keys() >= set(self.placements or ()):
            raise Error(f"{self.name} cannot be restored with the placements {self.placements}")
        placements = [by_name[name] for name in self.placements or ()]
        made = distributed.empty(
            self.shape, dtype=self.dtype, device_mesh=like.device_mesh, placements=placements
        )
        self.fill(made)
        return made

    def fill(self, tensor: Any) -> None:
        target = tensor._local_tensor if is_sharded(tensor) else tensor
        offset = offset_of(tensor) if is_sharded(tensor) else (0,) * len(self.shape)
        sources = [(part.tensor(self.name), part.shards[self.name][1]) for part in self.parts]
        if self.placements is None:
            sources = [(self.local, (0,) * len(self.shape))]
        if offset is None or not sources:
            is_same = is_sharded(tensor) and self.placements == list(map(repr, tensor.placements))
            if not (self.is_alone and is_same and target.shape == self.local.shape):
                raise Error(f"{self.name} is sharded in a way that needs the same number of ranks")
            target.detach().copy_(self.local)
            return
        blocks = {}
        for source, start in sources:
            ends = zip(start, source.shape, offset, target.shape)
            block = tuple((max(a, b), min(a + m, b + n)) for a, m, b, n in ends)
            if all(low < high for low, high in block) and block not in blocks:
                here, there = (
                    tuple(slice(low - at, high - at) for (low, high), at in zip(block, corner))
                    for corner in (offset, start)
                )
                blocks[block] = target.detach()[here].copy_(source[there]).numel()
        if sum(blocks.values()) != target.numel():
            raise Error(f"{self.name} is now sharded in another way than in the kept state")


def read(parts: Sequence[Part], rank: int) -> dict[str, Any]:
    """The state of one of the ranks whose own parts these are, with its tensors still stored."""
    of_ranks = [part for part in parts if STRUCTURE in part.header]
    own = of_ranks[rank]

    def stored(_: Path, value: Any) -> Any:
        return Stored(value, own, parts, len(of_ranks) == 1) if type(value) is dict else value

    state: dict[str, Any] = transform(pickle.loads(own.structure()), stored)
    return state


def make_all(state: Any, like: Any = None) -> Any:
    """With tensors of its own, laid out as in `like`, which is a state of the same kind."""

    def make(path: Path, value: Any) -> Any:
        if not isinstance(value, Stored):
            return value
        try:
            return value.make(functools.reduce(lambda inner, key: inner[key], path, like))
        except (LookupError, TypeError):
            return value.make(None)

    return transform(state, make)
