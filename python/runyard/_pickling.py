"""Pickles values for tasks: a small one into bytes, and a large one straight into a file."""

from __future__ import annotations

import importlib
import os
import pickle
import sys
from collections import ChainMap
from types import BuiltinFunctionType, CodeType, FunctionType, ModuleType

import cloudpickle

from . import _decorated

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Callable
    from typing import IO, Any

# A value up to this size travels with messages. A larger one stays where it is until it is needed.
SMALL_BYTES = 32 << 10
UNPICKLABLE = (pickle.PicklingError, TypeError, AttributeError, RuntimeError)
IMPORTED = (type, FunctionType, BuiltinFunctionType)
Base: Any = cloudpickle.CloudPickler


def unsendable(what: str, error: Exception) -> Exception:
    from ._errors import BadInput

    advice = "make files, locks and connections inside the function, or in a class's __init__"
    return BadInput(f"{what} cannot be sent: {error}\n  help: {advice}")


def _reduce_code(code: CodeType) -> object:
    """Keeps the names of source files, which tracebacks need and cloudpickle 3.1 drops."""
    build, parts = Base.dispatch_table[CodeType](code)
    return build, tuple(code.co_filename if part == "<dynamic-code>" else part for part in parts)


class Pickler(Base):  # type: ignore[misc]
    dispatch_table = ChainMap({CodeType: _reduce_code}, Base.dispatch_table)  # noqa: RUF012

    def __init__(self, file: Any) -> None:
        super().__init__(file)
        # Those that loading the pickle imports.
        self.imported: set[str] = set()

    def reducer_override(self, value: object) -> object:
        reduced = self._reduce(value)
        if isinstance(value, ModuleType):
            self.imported.add(value.__name__)
        elif reduced is NotImplemented and isinstance(value, IMPORTED):
            self.imported.add(str(value.__module__))
        return reduced

    def _reduce(self, value: object) -> object:
        """cloudpickle knows no module of a class of its own, as `torch.backends.cudnn` is."""
        if type(value) is not ModuleType and issubclass(type(value), ModuleType):
            name = getattr(value, "__name__", "")
            if sys.modules.get(name) is value:
                return importlib.import_module, (name,)
        return _decorated.reduce(value) or Base.reducer_override(self, value)


class Packer:
    """For one thread. Making a pickler takes longer than pickling a small value does."""

    def __init__(self) -> None:
        self._pickler = Pickler(self)
        # Of the last value.
        self.modules = self._pickler.imported
        self._parts: list[bytes] = []
        self._room = 0
        self._file: IO[bytes] | None = None
        self._path: Callable[[], str] = str

    def pack(self, value: object, path: Callable[[], str]) -> bytes | None:
        """None if it is large, and so has gone to the file that `path` names."""
        self._room, self._path = SMALL_BYTES, path
        self.modules.clear()
        try:
            self._pickler.dump(value)
            if self._file is None:
                return b"".join(self._parts)
            self._file.close()
            return None
        except BaseException:
            if self._file is not None:
                os.unlink(self._file.name)  # noqa: PTH108
                self._file.close()
            raise
        finally:
            self._parts, self._file = [], None
            # The old memo may be large, and clearing one takes as long as its table is.
            self._pickler.memo = {}
            self._pickler.globals_ref.clear()

    def write(self, data: Any) -> None:
        if type(data) is not bytes and hasattr(data, "raw"):
            data = data.raw()  # An array's own memory, in whatever order that is.
        if self._file is None:
            self._room -= len(data)
            if self._room >= 0:
                self._parts.append(bytes(data))
                return
            self._file = open(self._path(), "wb")  # noqa: PTH123, SIM115
            self._file.writelines(self._parts)
        self._file.write(data)


class TrackingPickler(Pickler):
    """Notes the functions that it pickles by value, since their variables go with them."""

    def __init__(self, file: IO[bytes]) -> None:
        super().__init__(file)
        self.by_value: list[FunctionType] = []

    def reducer_override(self, value: object) -> object:
        reduced = super().reducer_override(value)
        if isinstance(value, FunctionType) and reduced is not NotImplemented:
            self.by_value.append(value)
        return reduced
