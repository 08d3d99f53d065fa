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
    from .._script_packing import Rest
    from ._status import Status

COMMAND = ["-m", "runyard._callee"]
# In the call.
HEADER, PICKLE, REST = "header.json", "call.pickle", "script.pickle"
# In the run's output folder.
RESULTS = ".results"
# The function of cloudpickle that gives a class its attributes.
SET_CLASS = "_class_setstate"


class Unpickler(pickle.Unpickler):
    """For what a function has returned or raised."""

    def find_class(self, module: str, name: str) -> Any:
        found = super().find_class(moved(module, name), name)
        if name == SET_CLASS:
            # cloudpickle would give the script's own class the worker's copies of its methods.
            return lambda cls, state: cls if _is_the_scripts(cls) else found(cls, state)
        return found


def _is_the_scripts(cls: type) -> bool:
    return vars(sys.modules["__main__"]).get(cls.__name__) is cls


def moved(module: str, name: str) -> str:
    """A record's pickles name a class by its module, which may have moved since."""
    is_public = name.partition(".")[0] in sys.modules["runyard"].__all__
    return "runyard" if module.startswith("runyard._") and is_public else module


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
    keys: Mapping[str, Any],
    rest: Rest | None = None,
) -> None:
    """`keys` are the job's. `rest` is for a script whose functions are to share one."""
    packing = _packing()
    import cloudpickle

    from .._pickling import UNPICKLABLE, unsendable

    with zipfile.ZipFile(path, "w", strict_timestamps=False) as call:
        header = {"python": python_version(), "import_paths": _import_paths()}
        call.writestr(HEADER, json.dumps({**header, "argv": sys.argv, "script": _script_names()}))
        for name, source in _sources(cloudpickle).items():
            call.writestr(f"cloudpickle/{name}", source)
        with call.open(PICKLE, "w", force_zip64=True) as file:
            try:
                pickler = packing.ScriptPickler(file)
                pickler.dump_function((function, args, dict(kwargs)))
            except UNPICKLABLE as error:
                raise unsendable("the function or an argument", error) from error
        call.writestr(REST, (rest or packing.Rest(pickler, _secret_names(keys))).data)


def shared_rest(keys: Mapping[str, Any], is_whole: bool) -> Rest:
    rest: Rest = _packing().Rest(None, _secret_names(keys), is_whole)
    return rest


def _packing() -> Any:
    try:
        from .. import _script_packing
    except ImportError:
        raise Error("submitting a function needs cloudpickle\n  help: pip install it") from None
    return _script_packing


def _secret_names(keys: Mapping[str, Any]) -> list[str]:
    return list(map(str, keys.get("secrets") or ()))


def _script_names() -> dict[str, str | None]:
    script = vars(sys.modules["__main__"])
    names = {"__package__": script.get("__package__"), "__doc__": script.get("__doc__")}
    if script.get("__file__"):
        file, here = Path(script["__file__"]).absolute(), Path.cwd()
        names["__file__"] = str(file.relative_to(here) if file.is_relative_to(here) else file)
    return names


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
    return hasattr(status, "is_function") or Path(status.dir, "call.zip").exists()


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


def loads(data: bytes) -> Any:
    """Making an unpickler takes longer than loading a small value does."""
    return Unpickler(io.BytesIO(data)).load() if SET_CLASS.encode() in data else pickle.loads(data)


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
