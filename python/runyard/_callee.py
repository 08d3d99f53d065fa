"""What each worker of a function's run executes. Records name this module, so it stays here.

`client/_call.py` is the submitter's side.
"""

from __future__ import annotations

import io
import json
import os
import pickle
import shutil
import sys
import zipfile
from pathlib import Path
from types import ModuleType
from typing import Any

from . import _namespace
from ._namespace import Script
from .client import _call

# In an Executor's worker, the file that has the function which is being called.
FUNCTION_VARIABLE = "RUNYARD_FUNCTION"


def main() -> int:
    rank = int(os.environ["RUNYARD_RANK"])
    results = Path(os.environ["RUNYARD_OUTPUT_DIR"], _call.RESULTS)
    results.mkdir(parents=True, exist_ok=True)
    # An earlier attempt's value must not pass for this one's.
    (results / _call.value_file(rank)).unlink(missing_ok=True)
    try:
        function, args, kwargs = load_call(_call.COMMAND[1], is_eager=True)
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


def load_call(module: str, is_eager: bool = False) -> Any:
    """Takes on the submitter's Python and import path first. `module` is the running one."""
    path = os.environ["RUNYARD_CALL"]
    with zipfile.ZipFile(path) as call:
        header = json.loads(call.read(_call.HEADER))
        ensure_python(header["python"], module)
        folders = [Path(folder) for folder in header["import_paths"]]
        # The project's folders come before what is installed, and the submitter's others after it.
        sys.path[:0] = [path, *(str(Path.cwd() / own) for own in folders if not own.is_absolute())]
        sys.path += [str(other) for other in folders if other.is_absolute()]
        sys.argv[:] = header.get("argv", sys.argv)
        os.environ.pop(FUNCTION_VARIABLE, None)
        script = _script_of(call, None)
        sys.modules["__main__"] = script.module
        with call.open(_call.PICKLE) as file:
            loaded = script.load_function(file)
    if is_eager:
        script.load_quiet()
    return loaded


def _script_of(call: zipfile.ZipFile, module: ModuleType | None) -> Script:
    rest = call.read(_call.REST) if _call.REST in call.namelist() else b""
    return Script(rest, _namespace.own_variables(json.loads(call.read(_call.HEADER))), module)


def script_in_child() -> Script:
    """Fills the `__main__` that multiprocessing has made, which then has its own `__getattr__`."""
    function = Path(os.environ.get(FUNCTION_VARIABLE, ""))
    with zipfile.ZipFile(os.environ["RUNYARD_CALL"]) as call:
        script = _script_of(call, sys.modules["__main__"])
        if function.is_file():
            pickled, rest = pickle.loads(function.read_bytes())
            script.rest = rest or script.rest
            script.load_function(io.BytesIO(pickled))
        else:
            with call.open(_call.PICKLE) as file:
                script.load_function(file)
    return script


def call_again() -> None:
    if FUNCTION_VARIABLE in os.environ:
        sys.exit("an Executor's function cannot start its script again; use runyard.submit")
    function, args, kwargs = load_call("runyard._script", is_eager=True)
    function(*args, **kwargs)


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
    from ._pickling import Pickler

    draft = path.with_name(f"{path.name}.draft")
    with draft.open("wb") as file:
        Pickler(file).dump(value)
        # A full quota on NFS, or a power cut, must not leave an empty file under the final name.
        file.flush()
        os.fsync(file.fileno())
    draft.replace(path)


def pack_exception(error: BaseException) -> tuple[str, bytes]:
    """Its traceback below the frame that caught it, and its pickle if it has one."""
    import traceback

    import cloudpickle

    _namespace.explain(error)
    below = error.__traceback__ and error.__traceback__.tb_next
    text = "".join(traceback.format_exception(type(error), error, below or error.__traceback__))
    try:
        return text, cloudpickle.dumps(error)
    except Exception:
        return text, b""


if __name__ == "__main__":
    sys.exit(main())
