"""The team's settings for this cluster, and its paths."""

from __future__ import annotations

import json
import os
import threading
import weakref
from types import SimpleNamespace
from typing import Any

from .. import _binary


class Site(SimpleNamespace):
    """What `runyard site --json` prints. Fields that are not declared here are attributes too."""

    team: str
    cluster: str
    backend: str
    runs_dir: str
    reference_dir: str | None
    partitions: dict[str, str]
    resources: dict[str, dict[str, Any]]

    # Not in `vars`, so that a site can be compared, and pickled for a data loader's processes.
    __slots__ = ("_mapper",)

    def path(self, path: str | os.PathLike[str]) -> str:
        """The path with `//reference` and the dataset mappers applied."""
        path = os.fspath(path)
        if not self.dataset_mappers and not path.startswith("//reference"):
            return path
        mapper: Mapper | None = getattr(self, "_mapper", None)
        if mapper is None or not mapper.is_usable():
            mapper = self._mapper = Mapper(self)
        return mapper.path(path)


class Mapper:
    """A `runyard site path -` that stays, since a manifest has many paths."""

    def __init__(self, site: Site) -> None:
        self._env = {**os.environ, "RUNYARD_SITE": json.dumps(vars(site))}
        # In its own session, a notebook's interrupt passes it by.
        self._process = _binary.start("site", "path", "-", env=self._env, start_new_session=True)
        self._lock, self._owner = threading.Lock(), os.getpid()
        self._close = weakref.finalize(self, _close, self._process, self._owner)

    def is_usable(self) -> bool:
        """A forked process must not share its parent's pipes."""
        return self._close.alive and self._owner == os.getpid()

    def path(self, path: str) -> str:
        stdin, stdout = self._process.stdin, self._process.stdout
        with self._lock:
            if stdin and stdout and self._close.alive and path.isprintable():
                answer = b""
                try:
                    stdin.write(os.fsencode(path) + b"\n")
                    stdin.flush()
                    answer = stdout.readline()
                except BrokenPipeError:
                    pass
                finally:
                    if not answer:  # A late answer would pass for the next path's.
                        self._close()
                if answer:
                    return os.fsdecode(answer[:-1])
        # The path is no line of text, or it was refused and this says why.
        done = _binary.call("site", "path", "--", path, env=self._env)
        if done.returncode:
            raise _binary.failure(done.returncode, done.stderr)
        return os.fsdecode(done.stdout[:-1])


def _close(process: Any, owner: int) -> None:
    if owner == os.getpid():
        process.kill()
        process.communicate()


_of_runs: dict[str, Site] = {}


def site(cluster: str | None = None) -> Site:
    """The site of that cluster. Without one: in a worker its run's, else this machine's."""
    of_run = None if cluster else os.environ.get("RUNYARD_SITE")
    if of_run in _of_runs:
        return _of_runs[of_run]
    flags = [f"--cluster={cluster}"] if cluster else []
    found = Site(**_binary.answer(_binary.call("site", "--json", *flags)))
    return _of_runs.setdefault(of_run, found) if of_run else found
