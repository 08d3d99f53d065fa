"""A worker of an Executor: it makes one call after another, for its node's runner."""

from __future__ import annotations

import contextlib
import os
import pickle
import struct

from .. import _callee
from ._scripts import Function, Scripts

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import Any

    from .._pickling import Packer

# Its length, the function's key, the attempt and the task's memory. Then come the task's name, the
# path for a large value, the arguments and each input, as parts.
REQUEST = struct.Struct("<IIIQ")
# Whether it is a file's path, and its length.
PART = struct.Struct("<?I")
# Its length, and one of the three kinds.
RESPONSE = struct.Struct("<IB")
SMALL, LARGE, RAISED = range(3)
FUNCTIONS_KEPT = 64
EXCEPTION_BYTES = 4 << 20
# How a message starts that breaks the Executor. The runner writes it too.
INITIALIZER_FAILED = "the initializer failed: "
PLAIN = frozenset({type(None), bool, float})

# The inputs of the call that is being unpickled, and the values of those that have been.
_inputs: list[tuple[bool, bytes]] = []
_values: dict[int, object] = {}


def input_value(place: int) -> Any:
    """What a future among a call's arguments is unpickled as."""
    if place not in _values:
        is_file, data = _inputs[place]
        if is_file:
            with open(data, "rb") as file:  # noqa: PTH123
                _values[place] = pickle.load(file)
        else:
            _values[place] = pickle.loads(data)
    return _values[place]


def call_each(function: Any, chunk: list[tuple[Any, ...]]) -> list[Any]:
    return [function(*args) for args in chunk]


class Worker:
    def __init__(self, scripts: Scripts) -> None:
        self.scripts = scripts
        self.functions: dict[int, Function] = {}
        self.packer: Packer | None = None
        self.attempt = self.memory = -1

    def call(self, key: int, attempt: int, memory: int, body: bytes) -> tuple[int, bytes]:
        parts, at = [], 0
        while at < len(body):
            is_file, length = PART.unpack_from(body, at)
            at += PART.size + length
            parts.append((is_file, body[at - length : at]))
        (_, name), (_, path), (_, arguments), *_inputs[:] = parts
        os.environb[b"RUNYARD_TASK"] = name
        if attempt != self.attempt:
            os.environ["RUNYARD_ATTEMPT"], self.attempt = str(attempt), attempt
        if memory != self.memory:
            os.environ["RUNYARD_TASK_MEMORY"], self.memory = str(memory), memory
        try:
            function = self.function(key)
            # Large arguments are the last input.
            args, kwargs = pickle.loads(arguments) if arguments else input_value(len(_inputs) - 1)
            _values.clear()
            return self.pack(function(*args, **kwargs), os.fsdecode(path))
        except BaseException as error:
            _values.clear()
            return RAISED, self.describe(error)

    def function(self, key: int) -> Any:
        function = self.functions.pop(key, None)
        self.functions[key] = function = function or self.scripts.load(key, input_value(0))
        if len(self.functions) > FUNCTIONS_KEPT:
            del self.functions[next(iter(self.functions))]
        self.scripts.activate(function)
        return function.call

    def pack(self, value: object, path: str) -> tuple[int, bytes]:
        if type(value) in PLAIN or (type(value) is int and value.bit_length() < 1024):
            return SMALL, pickle.dumps(value)
        if self.packer is None:
            from .._pickling import Packer

            self.packer = Packer()
        packed = self.packer.pack(value, lambda: f"{path}.draft")
        if packed is not None:
            return SMALL, packed
        os.replace(f"{path}.draft", path)  # noqa: PTH105
        return LARGE, b""

    @staticmethod
    def describe(error: BaseException) -> bytes:
        """One line, a NUL, and what `_callee.pack_exception` gives."""
        traceback, pickled = _callee.pack_exception(error)
        summary = f"{type(error).__name__}: {error}".strip(": ").splitlines()[0][:400]
        packed = traceback[-EXCEPTION_BYTES:], pickled if len(pickled) < EXCEPTION_BYTES else b""
        return summary.replace("\0", " ").encode(errors="replace") + b"\0" + pickle.dumps(packed)


def initialize(scripts: Scripts, initializer: Any, args: Any) -> bytes:
    """Returns the answer to every call, if it has raised."""
    # If this process dies meanwhile, the runner finds the file.
    mark = f"{os.environ['RUNYARD_HEARTBEAT']}.initializing.{os.getpid()}"
    with contextlib.suppress(OSError):
        os.close(os.open(mark, os.O_CREAT, 0o600))
    try:
        scripts.initialize(lambda: initializer(*args))
    except BaseException as error:
        return INITIALIZER_FAILED.encode() + Worker.describe(error)
    finally:
        with contextlib.suppress(OSError):
            os.remove(mark)  # noqa: PTH107
    return b""


def main() -> None:
    initializer, args, _ = _callee.load_call("runyard._serve")
    # The runner's socket is stdin, which a function must not read from, nor its children hold.
    requests, answers = os.fdopen(os.dup(0), "rb"), os.fdopen(os.dup(0), "wb")
    os.dup2(os.open(os.devnull, os.O_RDONLY), 0)
    scripts = Scripts()
    refusal = b"" if initializer is None else initialize(scripts, initializer, args)
    worker, pid = Worker(scripts), os.getpid()
    while header := requests.read(REQUEST.size):
        length, key, attempt, memory = REQUEST.unpack(header)
        body = requests.read(length)
        kind, answer = (RAISED, refusal) if refusal else worker.call(key, attempt, memory, body)
        if os.getpid() != pid:  # The function has forked, and its child has returned too.
            os._exit(0)
        answers.write(RESPONSE.pack(len(answer), kind) + answer)
        answers.flush()
