"""One run, and what can be done to it."""

from __future__ import annotations

import os
import subprocess
import tempfile
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from .. import _binary
from .._errors import BadInput, Error, RunFailed
from . import _call
from ._job import Job
from ._status import Status


@dataclass(frozen=True)
class Run:
    """A submitted job. It goes on whether or not this object, or this process, does."""

    id: str

    def status(self) -> Status:
        return Status.of(_binary.answer(_binary.call("status", "--json", "--", self.id)))

    def wait(self, timeout: float | None = None) -> Status:
        """Waits for the end, however it ends. After `timeout` seconds it raises TimeoutError."""
        return Status.of(_binary.answer(self._wait(timeout)))

    def logs(
        self, *, rank: int | None = None, attempt: int | None = None, tail: int | None = None
    ) -> str:
        """The workers' stdout and stderr so far. With `rank`, lines have no `[RANK] ` prefix."""
        chosen = {"rank": rank, "attempt": attempt, "tail": tail}
        flags = [f"--{name}={value}" for name, value in chosen.items() if value is not None]
        flags += ["--raw"] if rank is not None else []
        with _binary.start(
            "logs", *flags, "--", self.id, stderr=subprocess.STDOUT, env=_binary.without_log()
        ) as process:
            output, _ = process.communicate()
        if process.returncode:
            raise _binary.failure(process.returncode, output)
        return _binary.text(output)

    def cancel(self, *, force: bool = False) -> Status:
        """Stops the run, and waits until its workers have gone. `force` skips the grace period."""
        flags = ["--force"] if force else []
        return Status.of(_binary.answer(_binary.call("cancel", "--json", *flags, "--", self.id)))

    def resume(self, *arguments: object, new_code: bool = False, **keys: Any) -> Status:
        """Starts an ended run again, with the same output folder, and returns at once.

        The arguments are added to its command, and the keys of a Job take the place of its own.
        """
        changes = Job([str(it) for it in arguments] or None, **keys).to_json()
        flags = ["--detach", "--json", "--no-stdin", "--changes=/dev/stdin"]
        flags += ["--new-code"] if new_code else []
        file = changes.encode(errors="surrogateescape")
        done = _binary.call("resume", self.id, *flags, stdin=file, env=self._environment())
        return Status.of(_binary.answer(done))

    def copy(self, path: str, destination: str | os.PathLike[str]) -> Path:
        """Copies a file or folder out of the output folder, and returns where the copy is."""
        done = _binary.call("cp", "--json", "--", f"{self.id}:{path}", os.fspath(destination))
        return Path(_binary.answer(done)["path"])

    def result(self, timeout: float | None = None) -> list[Any]:
        """Waits for a function's run, and returns each rank's value.

        It raises the exception of the rank that failed first, or else RunFailed.
        """
        if not _call.is_in(self.status()):
            raise BadInput(f"{self.id} is no function's run\n  help: use wait() and logs()")
        done = self._wait(timeout)
        status = Status.of(_binary.answer(done))
        with tempfile.TemporaryDirectory(prefix="runyard-") as folder:
            if status.state == "succeeded":
                return _call.values(self.copy(_call.RESULTS, folder), status)
            if status.cause and status.cause.kind == "exit":
                name = _call.exception_file(status.cause.rank, status.cause.attempt)
                try:
                    file = self.copy(f"{_call.RESULTS}/{name}", folder)
                except Error:
                    pass  # It died with no exception, and the cause tells all that is known.
                else:
                    raise _call.exception(file, status)
        summary = _binary.text(done.stderr).rpartition(f"runyard: {self.id} ")[2]
        raise RunFailed(f"{self.id} {summary.strip()}", status)

    def _wait(self, timeout: float | None) -> subprocess.CompletedProcess[bytes]:
        try:
            return _binary.call("wait", "--json", "--", self.id, timeout=timeout)
        except TimeoutError:
            # The command itself may have taken longer to start than the caller would wait.
            if self.status().exit_code is not None:
                return self._wait(None)
            raise TimeoutError(f"{self.id} has not ended after {timeout} s") from None

    def _environment(self) -> dict[str, str] | None:
        return _call.environment() if _call.is_in(self.status()) else None


def find(run: str) -> Run:
    """The run with this id, or a unique prefix of one, or `last`."""
    return Run(Run(run).status().id)


def runs() -> list[Status]:
    """All runs, the newest first."""
    return [Status.of(fields) for fields in _binary.answer(_binary.call("list", "--json"))]
