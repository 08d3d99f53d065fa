"""The files of kept state: safetensors, with the structure around the tensors as a pickle."""

from __future__ import annotations

import copy
import json
import math
import mmap
from collections import OrderedDict, defaultdict
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

STRUCTURE = "structure.pickle"
# A tensor stands in the structure as a dict with this key and its name.
TENSOR = "__tensor__"
# By torch's name, each with that of safetensors and its width.
DTYPES = {
    "float64": ("F64", 8),
    "int64": ("I64", 8),
    "complex64": ("C64", 8),
    "float32": ("F32", 4),
    "int32": ("I32", 4),
    "float16": ("F16", 2),
    "bfloat16": ("BF16", 2),
    "int16": ("I16", 2),
    "float8_e4m3fn": ("F8_E4M3", 1),
    "float8_e5m2": ("F8_E5M2", 1),
    "int8": ("I8", 1),
    "uint8": ("U8", 1),
    "bool": ("BOOL", 1),
}
TORCH_NAMES = {ours: name for name, (ours, _) in DTYPES.items()}
PLAIN = frozenset((int, float, bool, str, bytes, type(None)))
MAPPINGS = (dict, OrderedDict, defaultdict)

Path = tuple[Any, ...]


def transform(value: Any, change: Callable[[Path, Any], Any], path: Path = ()) -> Any:
    """A copy of nested dicts, lists and tuples, with `change` applied to the objects in them."""
    kind = type(value)
    if kind in MAPPINGS and TENSOR not in value:
        changed = copy.copy(value)  # A module's state has its versions as an attribute.
        for key, item in value.items():
            if type(item) not in PLAIN:
                changed[key] = transform(item, change, (*path, key))
        return changed
    if kind is list or kind is tuple:
        return kind(
            item if type(item) in PLAIN else transform(item, change, (*path, index))
            for index, item in enumerate(value)
        )
    return value if kind in PLAIN else change(path, value)


class Entry(NamedTuple):
    name: str
    dtype: str
    shape: tuple[int, ...]
    # It is a parameter or an optimizer's state, where NaN means that the training has diverged.
    is_weight: bool = False
    # For a shard: the shape of the whole, and where in it this lies.
    shard: tuple[tuple[int, ...], tuple[int, ...]] | None = None

    def size(self) -> int:
        return math.prod(self.shape) * DTYPES[self.dtype][1]


class Layout:
    """Where each tensor of a part goes. The widest come first, so that all are aligned."""

    def __init__(self, entries: Sequence[Entry]) -> None:
        metadata = {
            "weights": json.dumps([entry.name for entry in entries if entry.is_weight]),
            "shards": json.dumps({entry.name: entry.shard for entry in entries if entry.shard}),
        }
        header: dict[str, Any] = {"__metadata__": metadata}
        end = 0
        for entry in sorted(entries, key=lambda entry: -DTYPES[entry.dtype][1]):
            start, end = end, end + entry.size()
            dtype = DTYPES[entry.dtype][0]
            header[entry.name] = {
                "dtype": dtype,
                "shape": entry.shape,
                "data_offsets": [start, end],
            }
        text = json.dumps(header).encode()
        text += b" " * (-(8 + len(text)) % 64)
        self.entries, self.header = entries, len(text).to_bytes(8, "little") + text
        self.offsets = [len(self.header) + header[it.name]["data_offsets"][0] for it in entries]
        self.size = len(self.header) + end


def view(buffer: mmap.mmap, offset: int, entry: Entry) -> Any:
    import torch

    dtype, count = getattr(torch, entry.dtype), math.prod(entry.shape)
    if not count:
        return torch.empty(entry.shape, dtype=dtype, device="cpu")
    return torch.frombuffer(buffer, dtype=dtype, count=count, offset=offset).view(entry.shape)


class Part:
    """One file, as it is read."""

    def __init__(self, buffer: mmap.mmap) -> None:
        self.buffer, self.start = buffer, 8 + int.from_bytes(buffer[:8], "little")
        self.header = json.loads(buffer[8 : self.start])
        self.shards = json.loads(self.header.pop("__metadata__")["shards"])

    def structure(self) -> bytes:
        start, end = self.header[STRUCTURE]["data_offsets"]
        return self.buffer[self.start + start : self.start + end]

    def tensor(self, name: str) -> Any:
        """It is the file's own memory."""
        found = self.header[name]
        entry = Entry(name, TORCH_NAMES[found["dtype"]], tuple(found["shape"]))
        return view(self.buffer, self.start + found["data_offsets"][0], entry)
