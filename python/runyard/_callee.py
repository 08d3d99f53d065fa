"""What each worker of a function's run executes. See `_call`."""

from __future__ import annotations

import json
import os
import pickle
import shutil
import sys
import traceback
import zipfile
from pathlib import Path

from . import _call


def main() -> int:
    path, rank = os.environ["RUNYARD_CALL"], int(os.environ["RUNYARD_RANK"])
    results = Path(os.environ["RUNYARD_OUTPUT_DIR"], _call.RESULTS)
    results.mkdir(parents=True, exist_ok=True)
    # An earlier attempt's value must not pass for this one's.
    (results / _call.value_file(rank)).unlink(missing_ok=True)
    with zipfile.ZipFile(path) as call:
        header = json.loads(call.read(_call.HEADER))
        ensure_python(header["python"])
        folders = [Path(folder) for folder in header["import_paths"]]
        # The project's folders come before what is installed, and the submitter's others after it.
        sys.path[:0] = [path, *(str(Path.cwd() / own) for own in folders if not own.is_absolute())]
        sys.path += [str(other) for other in folders if other.is_absolute()]
        try:
            with call.open(_call.PICKLE) as file:
                function, args, kwargs = pickle.load(file)
            try:
                value = function(*args, **kwargs)
            except SystemExit as leaving:
                if leaving.code not in (0, None):
                    raise
                value = None
            save(results / _call.value_file(rank), value)
        except Exception as error:
            name = _call.exception_file(rank, int(os.environ["RUNYARD_ATTEMPT"]))
            report(error, results / name)
            return 1
    return 0


def ensure_python(wanted: str) -> None:
    """Goes on under the submitter's version of Python, or exits."""
    if wanted == _call.python_version():
        return
    other = shutil.which(f"python{wanted}")
    if other and "--switched" not in sys.argv:
        os.execv(other, [other, "-u", *_call.COMMAND, "--switched"])
    sys.exit(
        f"the function was submitted from Python {wanted}, and {sys.executable} is "
        f"{_call.python_version()}; submit from that version, or give the nodes {wanted}"
    )


def save(path: Path, value: object) -> None:
    import cloudpickle

    draft = path.with_name(f"{path.name}.draft")
    with draft.open("wb") as file:
        cloudpickle.dump(value, file)
    draft.replace(path)


def report(error: Exception, path: Path) -> None:
    """Prints the traceback, from which the agent takes the cause, and keeps it for the caller."""
    import cloudpickle

    below_main = error.__traceback__ and error.__traceback__.tb_next
    text = "".join(
        traceback.format_exception(type(error), error, below_main or error.__traceback__)
    )
    sys.stderr.write(text)
    try:
        pickled = cloudpickle.dumps(error)
    except Exception:
        pickled = b""
    save(path, (text, pickled))


if __name__ == "__main__":
    sys.exit(main())
