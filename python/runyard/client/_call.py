"""A function's way to its workers, and the way back of what it returns or raises.

The call is a zip file that Python can import from. It holds the submitter's cloudpickle, which the
nodes then need not have. `_callee` is the worker's side.
"""

from __future__ import annotations

import io
import json
import os
import pickle
import shutil
import sys
import zipfile
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

from .._errors import Error, RemoteTraceback, RunFailed

if TYPE_CHECKING:
    from ._status import Status

COMMAND = ["-m", "runyard._callee"]
# In the call.
HEADER, PICKLE = "header.json", "call.pickle"
# In the run's output folder.
RESULTS = ".results"


class Unpickler(pickle.Unpickler):
    """A record's pickles name a class by its module, which may have moved since."""

    def find_class(self, module: str, name: str) -> Any:
        is_public = name.partition(".")[0] in sys.modules["runyard"].__all__
        is_ours = module.startswith("runyard._")
        return super().find_class("runyard" if is_ours and is_public else module, name)


def value_file(rank: int) -> str:
    return f"rank{rank}.value"


def exception_file(rank: int | None, attempt: int | None) -> str:
    return f"rank{rank}.attempt{attempt}.exception"


def python_version() -> str:
    """Pickled code runs only under the same minor version."""
    return "{}.{}".format(*sys.version_info)


def pack(
    path: Path,
    function: Callable[..., object] | None,
    args: Sequence[object],
    kwargs: Mapping[str, object],
) -> None:
    try:
        import cloudpickle

        from .._pickling import UNPICKLABLE, ScriptPickler, unsendable
    except ImportError:
        raise Error("submitting a function needs cloudpickle\n  help: pip install it") from None
    with zipfile.ZipFile(path, "w", strict_timestamps=False) as call:
        header = {"python": python_version(), "import_paths": _import_paths()}
        call.writestr(HEADER, json.dumps(header))
        for name, source in _sources(cloudpickle).items():
            call.writestr(f"cloudpickle/{name}", source)
        with call.open(PICKLE, "w", force_zip64=True) as file:
            try:
                pickler = ScriptPickler(file)
                pickler.dump((function, args, dict(kwargs)))
                pickler.dump(dict(pickler.definitions))
            except UNPICKLABLE as error:
                raise unsendable("the function or an argument", error) from error


def _sources(package: Any) -> dict[str, bytes]:
    """In a function that submits another, the package is itself in a zip file."""
    from importlib.resources import files

    found = files(package).iterdir()
    return {file.name: file.read_bytes() for file in found if file.name.endswith(".py")}


def _import_paths() -> list[str]:
    """The user's own folders. Those in the project are relative, so they lead into its snapshot."""
    here, paths = Path.cwd(), []
    for path in (Path(entry).resolve() for entry in sys.path):
        is_pythons = path.is_relative_to(Path(os.__file__).resolve().parent)
        if path.is_dir() and not is_pythons and path.name not in ("site-packages", "dist-packages"):
            paths.append(str(path.relative_to(here) if path.is_relative_to(here) else path))
    return paths


def environment() -> dict[str, str]:
    """Makes this Python the workers', as in a notebook whose environment was never activated."""
    folder, first = Path(sys.executable).parent, shutil.which("python3")
    if first and Path(first).parent == folder:
        return dict(os.environ)
    return {**os.environ, "PATH": os.pathsep.join([str(folder), *os.get_exec_path()])}


def is_in(status: Status) -> bool:
    """Whether that run is of a function."""
    return Path(status.dir, "call.zip").exists()


def values(folder: Path, status: Status) -> list[Any]:
    files = [folder / value_file(rank) for rank in range(len(list(folder.glob("*.value"))) or 1)]
    for rank, file in enumerate(files):
        if not file.exists():
            raise RunFailed(
                f"rank {rank} of {status.id} exited before its function returned", status
            )
    return [load(file) for file in files]


def load(file: Path) -> Any:
    with file.open("rb") as pickled:
        return Unpickler(pickled).load()


def exception(file: Path, status: Status) -> BaseException:
    assert status.cause
    place = f"rank {status.cause.rank} on {status.cause.node}"
    traceback, pickled = load(file)
    stand_in = RunFailed(f"{status.id} failed: {status.cause.message}", status)
    return unpack_exception(traceback, pickled, place, stand_in)


def unpack_exception(traceback: str, pickled: bytes, place: str, stand_in: Error) -> BaseException:
    """What the worker raised, or `stand_in` where that cannot be made again here."""
    try:
        raised = Unpickler(io.BytesIO(pickled)).load()
    except Exception:
        raised = None
    # A worker's SystemExit or KeyboardInterrupt is not meant for the caller.
    if not isinstance(raised, Exception):
        raised = stand_in
    raised.__cause__ = RemoteTraceback(f"{place}\n{traceback.rstrip()}")
    return raised  # type: ignore[no-any-return]
