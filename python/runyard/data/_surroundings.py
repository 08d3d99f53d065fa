"""The environment variables and the working folder that a script has changed since `init`."""

from __future__ import annotations

import contextlib
import os
import re
import socket
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import NamedTuple

# These say where a process runs, and differ from run to run.
PLACEMENT = re.compile(
    r"(RUNYARD|SLURM|MASTER|TORCHELASTIC|SSH)_\w+|\w+_VISIBLE_DEVICES|(LOCAL_)?(RANK|WORLD_SIZE)"
    r"|HOSTNAME|TMPDIR|PATH|PYTHONPATH|PWD|_"
)


class Surroundings(NamedTuple):
    # None is one that was removed.
    variables: tuple[tuple[str, str | None], ...] = ()
    folder: str = ""

    @contextlib.contextmanager
    def entered(self) -> Iterator[None]:
        """In a worker, which has one task at a time."""
        with contextlib.ExitStack() as stack:
            stack.callback(_set, {name: os.environ.get(name) for name, _ in self.variables})
            _set(dict(self.variables))
            if self.folder:
                if not Path(self.folder).is_dir():
                    raise OSError(
                        f"{socket.gethostname()} has no {self.folder}, which the script has made "
                        "its working folder\n  help: call os.chdir before init"
                    )
                stack.callback(os.chdir, Path.cwd())
                os.chdir(self.folder)
            yield


class Start:
    """As they were at `init`."""

    def __init__(self) -> None:
        self._variables, self._folder = dict(os.environ), Path.cwd()

    def changes(self) -> Surroundings:
        now, folder = dict(os.environ), Path.cwd()
        names = sorted({name for name, _ in now.items() ^ self._variables.items()})
        variables = tuple((it, now.get(it)) for it in names if not PLACEMENT.fullmatch(it))
        return Surroundings(variables, "" if folder == self._folder else str(folder))


def _set(variables: Mapping[str, str | None]) -> None:
    for name, value in variables.items():
        if value is None:
            os.environ.pop(name, None)
        else:
            os.environ[name] = value
