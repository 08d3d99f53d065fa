"""Finds and calls the `runyard` command, which holds all the logic."""

from __future__ import annotations

import functools
import json
import os
import re
import shutil
import subprocess
import sys
import sysconfig
import warnings
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from ._errors import BadInput, Error

BAD_INPUT = 2
WARNING = "runyard: warning: "
LOG_LINE = re.compile(rb"(?m)^\S+Z \S*\[\d+\] (?:DEBUG|TRACE) .*\n")


def path() -> str:
    return os.environ.get("RUNYARD_BINARY") or _installed()


@functools.cache
def _installed() -> str:
    """The one that came with this package, even if its environment is not active."""
    above = Path(__file__).absolute().parents
    user = "nt_user" if os.name == "nt" else "posix_user"
    folders = [
        above[1] / "bin",  # pip's --target
        above[1].parent / "bin",  # where an agent has put both
        sysconfig.get_path("scripts"),
        sysconfig.get_path("scripts", user),
        *os.get_exec_path(),
    ]
    found = shutil.which("runyard", path=os.pathsep.join(map(str, folders)))
    if not found:
        raise Error("there is no runyard command\n  help: install the wheel, or set RUNYARD_BINARY")
    return os.path.abspath(found)  # noqa: PTH100


def start(*arguments: str, **how: Any) -> subprocess.Popen[bytes]:
    pipes = dict.fromkeys(["stdin", "stdout", "stderr"], subprocess.PIPE)
    try:
        return subprocess.Popen([path(), *arguments], **{**pipes, **how})
    except OSError as error:
        raise Error(f"cannot run {path()}: {error.strerror}") from None
    except ValueError as error:
        raise BadInput(f"cannot pass an argument to runyard: {error}") from None


def call(
    *arguments: str,
    stdin: bytes = b"",
    env: Mapping[str, str] | None = None,
    timeout: float | None = None,
) -> subprocess.CompletedProcess[bytes]:
    with start(*arguments, env=env) as process:
        try:
            stdout, stderr = process.communicate(stdin, timeout)
        except subprocess.TimeoutExpired:
            # A command on another machine ends only if it is told to.
            process.terminate()
            raise TimeoutError(f"`runyard {' '.join(arguments)}` took over {timeout} s") from None
        except BaseException:
            # Unlike SIGKILL, this lets a submission withdraw.
            process.terminate()
            raise
    for line in LOG_LINE.findall(stderr):
        sys.stderr.write(text(line))
    stderr = LOG_LINE.sub(b"", stderr)
    return subprocess.CompletedProcess(arguments, process.returncode, stdout, stderr)


def without_log() -> dict[str, str]:
    """The variables for a command whose stderr is taken for workers' output, or is read last."""
    return {**os.environ, "RUNYARD_LOG": ""}


def answer(done: subprocess.CompletedProcess[bytes]) -> Any:
    """The JSON that a command printed. `wait` prints it whatever its exit status."""
    for line in text(done.stderr).splitlines():
        if line.startswith(WARNING):
            warnings.warn(line.removeprefix(WARNING), stacklevel=3)
    if not done.stdout.endswith(b"\n"):
        raise failure(done.returncode, done.stderr)
    return json.loads(done.stdout)


def failure(status: int, stderr: bytes) -> Error:
    _, found, message = f"\n{text(stderr)}".partition("\nerror: ")
    if not found:
        return Error(f"runyard ended with status {status}\n{text(stderr)}".strip())
    return (BadInput if status == BAD_INPUT else Error)(message.strip())


def text(output: bytes) -> str:
    return output.decode(errors="replace")
