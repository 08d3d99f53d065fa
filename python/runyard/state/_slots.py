"""Copies a state into the slots that the agent hands out."""

from __future__ import annotations

import ctypes
import heapq
import mmap
import os
import pickle
import time
import zlib
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

from .._errors import Error
from ._cuda import CudaCopies
from ._format import STRUCTURE, Entry, Layout, view
from ._tensors import Flattened

SAMPLES = 16


class Mapping:
    """A slot in this process, with a view of it for each tensor of the last layout."""

    def __init__(self, file: int, offset: int, size: int) -> None:
        flags = mmap.MAP_SHARED | getattr(mmap, "MAP_POPULATE", 0)
        self.buffer = mmap.mmap(file, size, flags, offset=offset)
        self.is_in_memory = Path(f"/proc/self/fd/{file}").readlink().name.startswith("memfd:")
        self.layout: Layout | None = None
        self.views: list[Any] = []

    def lay_out(self, layout: Layout) -> None:
        self.buffer[: len(layout.header)] = layout.header
        if layout is not self.layout:
            places = zip(layout.offsets, layout.entries)
            self.views = [view(self.buffer, at, it) for at, it in places if it.name != STRUCTURE]
            self.layout = layout


def split(entries: Sequence[Entry], pieces: int) -> list[list[int]]:
    """Gives each tensor, the largest first, to the piece that has least."""
    loads = [(0, piece) for piece in range(pieces)]
    chosen: list[list[int]] = [[] for _ in loads]
    for index in sorted(range(len(entries)), key=lambda index: -entries[index].size()):
        load, piece = loads[0]
        chosen[piece].append(index)
        heapq.heapreplace(loads, (load + entries[index].size(), piece))
    return chosen


class Slots:
    def __init__(self, piece: int, pieces: int) -> None:
        self.piece, self.pieces = piece, pieces
        self.mappings: dict[int, Mapping] = {}
        self.cuda = CudaCopies()
        self.room = 0
        self.known: tuple[list[Entry], list[Entry]] | None = None
        self.layouts: list[Layout] = []
        self.chosen: list[int] = []

    def plan(self, state: Flattened) -> tuple[bytes, list[int]]:
        """The pickled structure, and the size of each part."""
        try:
            structure = pickle.dumps(state.structure, 4)
        except Exception as error:
            objects = state.structure["objects"]
            name = next((name for name in objects if not _pickles(objects[name])), "the loader")
            raise Error(
                f"the state of {name} cannot be kept, as it does not pickle: {error}"
            ) from None
        if len(structure) > self.room:
            self.room = len(structure) * 9 // 8
        own = [entry for entry, _ in state.own] + [Entry(STRUCTURE, "uint8", (self.room,))]
        shared = [entry for entry, _ in state.shared]
        if (own, shared) != self.known:
            self.known, self.chosen = (own, shared), split(shared, self.pieces)[self.piece]
            pieces = [own, [shared[index] for index in self.chosen]] if shared else [own]
            self.layouts = list(map(Layout, pieces))
        return structure, [layout.size for layout in self.layouts]

    def map(
        self, state: Flattened, slots: list[list[int]], files: list[int]
    ) -> tuple[list[Mapping], float]:
        """Also returns the seconds that this took, which a slot costs only at its first use."""
        began, mappings = time.perf_counter(), []
        for (number, offset, size), file, layout in zip(slots, files, self.layouts):
            known = self.mappings.get(number)
            if known is None or len(known.buffer) < size:
                if known:
                    self.cuda.unpin(known.buffer)
                known = self.mappings[number] = Mapping(file, offset, size)
                if known.is_in_memory and any(it.is_cuda for _, it in state.own + state.shared):
                    self.cuda.pin(known.buffer)
            os.close(file)
            known.lay_out(layout)
            mappings.append(known)
        return mappings, time.perf_counter() - began

    def fill(
        self,
        state: Flattened,
        structure: bytes,
        mappings: list[Mapping],
        commit: Callable[[int | None], None],
    ) -> None:
        """Calls `commit` with the digest once all is in the slots. For a GPU, a thread does."""
        start = self.layouts[0].offsets[-1]
        mappings[0].buffer[start : start + self.room] = structure.ljust(self.room, b"\0")
        sources = state.own + [state.shared[index] for index in self.chosen]
        targets = [target for mapping in mappings for target in mapping.views]
        if not state.torch:
            commit(None)
            return
        on_gpus = []
        with state.torch.no_grad():
            for target, (entry, source) in zip(targets, sources):
                if source.is_cuda:
                    on_gpus.append((target, source, entry.is_weight))
                else:
                    target.copy_(source)
            samples = _sample(state.torch, [tensor for _, tensor in state.shared])
            for index, sample in enumerate(samples):
                if sample.is_cuda:
                    samples[index] = state.torch.empty_like(sample, device="cpu", pin_memory=True)
                    on_gpus.append((samples[index], sample, False))
                else:
                    samples[index] = sample.cpu()
            if on_gpus:
                self.cuda.start(on_gpus, lambda: commit(_digest(samples)))
                return
        commit(_digest(samples))


def _pickles(value: Any) -> bool:
    try:
        return bool(pickle.dumps(value))
    except Exception:
        return False


def _sample(torch: Any, tensors: list[Any]) -> list[Any]:
    """A few values of each, joined by device and type."""
    kinds: dict[Any, list[Any]] = {}
    for tensor in tensors:
        count = min(SAMPLES, tensor.numel())
        sample = tensor.as_strided((count,), (tensor.numel() // count,))
        kinds.setdefault((tensor.device, tensor.dtype), []).append(sample)
    return [torch.cat(samples) for samples in kinds.values()]


def _digest(samples: list[Any]) -> int | None:
    data = b"".join(ctypes.string_at(it.data_ptr(), it.nbytes) for it in samples)
    return zlib.crc32(data) if samples else None
