"""What each worker of a function's run executes. Records name this module, so it stays here.

`client/_call.py` is the submitter's side.
"""

from __future__ import annotations

import functools
import importlib.util
import json
import os
import shutil
import sys
import zipfile
from pathlib import Path
from types import ModuleType
from typing import Any

from .client import _call


def main() -> int:
    rank = int(os.environ["RUNYARD_RANK"])
    results = Path(os.environ["RUNYARD_OUTPUT_DIR"], _call.RESULTS)
    results.mkdir(parents=True, exist_ok=True)
    # An earlier attempt's value must not pass for this one's.
    (results / _call.value_file(rank)).unlink(missing_ok=True)
    try:
        function, args, kwargs = load_call(_call.COMMAND[1])
        try:
            value = function(*args, **kwargs)
        except SystemExit as leaving:
            if leaving.code not in (0, None):
                raise
            value = None
        save(results / _call.value_file(rank), value)
    except Exception as error:
        packed = pack_exception(error)
        # The agent takes the cause from it.
        sys.stderr.write(packed[0])
        save(results / _call.exception_file(rank, int(os.environ["RUNYARD_ATTEMPT"])), packed)
        return 1
    return 0


def load_call(module: str) -> Any:
    """Takes on the submitter's Python and import path first. `module` is the running one."""
    path = os.environ["RUNYARD_CALL"]
    with zipfile.ZipFile(path) as call:
        header = json.loads(call.read(_call.HEADER))
        ensure_python(header["python"], module)
        folders = [Path(folder) for folder in header["import_paths"]]
        # The project's folders come before what is installed, and the submitter's others after it.
        sys.path[:0] = [path, *(str(Path.cwd() / own) for own in folders if not own.is_absolute())]
        sys.path += [str(other) for other in folders if other.is_absolute()]
    loaded, defined = _unpickle()
    if defined:
        script = sys.modules["__main__"] = ModuleType("__main__")
        # multiprocessing runs that module as a spawned child's `__main__`.
        vars(script).update(defined, __spec__=importlib.util.find_spec("runyard._script"))
    return loaded


@functools.cache
def definitions() -> dict[str, object]:
    return _unpickle()[1]


def _unpickle() -> tuple[Any, dict[str, object]]:
    """The call, and the classes and functions of the submitter's script that it uses."""
    with zipfile.ZipFile(os.environ["RUNYARD_CALL"]) as call, call.open(_call.PICKLE) as file:
        unpickler = _call.Unpickler(file)
        loaded = unpickler.load()
        try:
            return loaded, unpickler.load()
        except EOFError:  # An earlier version has recorded it.
            return loaded, {}


def ensure_python(wanted: str, module: str) -> None:
    """Goes on under the submitter's version of Python, or exits."""
    if wanted == _call.python_version():
        return
    other = shutil.which(f"python{wanted}")
    if other and "--switched" not in sys.argv:
        os.execv(other, [other, "-u", "-m", module, "--switched"])
    sys.exit(
        f"the function was submitted from Python {wanted}, and {sys.executable} is "
        f"{_call.python_version()}; submit from that version, or give the nodes {wanted}"
    )


def save(path: Path, value: object) -> None:
    import cloudpickle

    draft = path.with_name(f"{path.name}.draft")
    with draft.open("wb") as file:
        cloudpickle.dump(value, file)
        # A full quota on NFS, or a power cut, must not leave an empty file under the final name.
        file.flush()
        os.fsync(file.fileno())
    draft.replace(path)


def pack_exception(error: BaseException) -> tuple[str, bytes]:
    """Its traceback below the frame that caught it, and its pickle if it has one."""
    import traceback

    import cloudpickle

    below = error.__traceback__ and error.__traceback__.tb_next
    text = "".join(traceback.format_exception(type(error), error, below or error.__traceback__))
    try:
        return text, cloudpickle.dumps(error)
    except Exception:
        return text, b""


if __name__ == "__main__":
    sys.exit(main())
