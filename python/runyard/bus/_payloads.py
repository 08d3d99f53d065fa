"""Turns a payload into the body of a message, and back. Arrays stay outside the pickle.

A body with arrays is their number, each part's length, the pickle and the arrays, all aligned.
"""

from __future__ import annotations

import copyreg
import io
import pickle
import struct
import sys

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import Any, Union

    Part = Union[bytes, bytearray, memoryview]

BYTES, PICKLE, WITH_ARRAYS = 0, 1, 2
ALIGNMENT = 64
PLAIN = {type(None), bool, int, float, str}


def encode(payload: object) -> tuple[int, list[Part]]:
    """Returns the form, and the parts of the body. An array's part is its own memory."""
    if type(payload) is bytes:
        return BYTES, [payload]
    if type(payload) in PLAIN:
        return PICKLE, [pickle.dumps(payload, 5)]
    file = io.BytesIO()
    arrays: list[pickle.PickleBuffer] = []
    pickler = pickle.Pickler(file, 5, buffer_callback=arrays.append)
    reducers = dict(copyreg.dispatch_table)
    for module, name, reducer in (
        ("numpy", "ndarray", _reduce_array),
        ("torch", "Tensor", _reduce_tensor),
    ):
        if kind := getattr(sys.modules.get(module), name, None):
            reducers[kind] = reducer
    pickler.dispatch_table = reducers
    pickler.dump(payload)
    if not arrays:
        return PICKLE, [file.getvalue()]
    contents: list[Part] = [file.getvalue(), *(array.raw() for array in arrays)]
    table = struct.pack(f"<{len(contents) + 1}Q", len(contents), *map(len, contents))
    parts: list[Part] = []
    for part in (table, *contents):
        parts += (part, bytes(-len(part) % ALIGNMENT))
    return WITH_ARRAYS, parts


def decode(form: int, body: bytes | bytearray) -> Any:
    """Arrays use the memory of `body`, which is a bytearray so that they can be written to."""
    if form == BYTES:
        return body
    if form == PICKLE:
        return pickle.loads(body)
    (count,) = struct.unpack_from("<Q", body)
    view, end, contents = memoryview(body), 8 * (count + 1), []
    for length in struct.unpack_from(f"<{count}Q", body, 8):
        start = end + -end % ALIGNMENT
        end = start + length
        contents.append(view[start:end])
    return pickle.loads(contents[0], buffers=contents[1:])


def _reduce_array(array: Any) -> Any:
    # NumPy would put one with gaps, such as a column, into the pickle.
    return (array if array.flags.forc else array.copy()).__reduce_ex__(5)


def _reduce_tensor(tensor: Any) -> Any:
    import ctypes

    is_dense = tensor.layout is sys.modules["torch"].strided and not tensor.is_nested
    is_plain = is_dense and not tensor.is_quantized and not vars(tensor)
    if not (is_plain and tensor.device.type == "cpu" and tensor.numel()):
        return tensor.__reduce_ex__(5)
    data = tensor.detach().resolve_conj().resolve_neg().contiguous()
    memory = (ctypes.c_char * (data.numel() * data.element_size())).from_address(data.data_ptr())
    vars(memory)["owner"] = data
    return _tensor, (
        pickle.PickleBuffer(memory),
        data.dtype,
        tuple(data.shape),
        tensor.requires_grad,
    )


def _tensor(memory: memoryview, dtype: Any, shape: tuple[int, ...], requires_grad: bool) -> Any:
    import torch

    return torch.frombuffer(memory, dtype=dtype).view(shape).detach().requires_grad_(requires_grad)
