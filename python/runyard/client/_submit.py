"""Starts a job, or a function."""

from __future__ import annotations

import re
import tempfile
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

from .. import _binary
from .._errors import BadInput
from . import _call
from ._job import Job, with_options
from ._run import Run


def submit(
    job: Job | Callable[..., object],
    /,
    *args: object,
    kwargs: Mapping[str, object] | None = None,
    backend: str | None = None,
    cluster: str | None = None,
    options: Mapping[str, Any] | None = None,
    **keys: Any,
) -> Run:
    """Starts a Job, or calls a function with `args` and `kwargs` on every rank. Returns at once.

    `backend`, `cluster` and `options` are `runyard run`'s -b, --cluster and -o. Other keywords are
    keys of a job file, such as `nodes`, and replace the Job's own.
    """
    flags = [f"--backend={backend}"] if backend else []
    flags += [f"--cluster={cluster}"] if cluster else []
    if isinstance(job, Job):
        if args or kwargs:
            raise BadInput("a Job takes no arguments here\n  help: put them in its command")
        job = with_options(job.replace(**keys), options, backend, cluster)
        return Run(start("run", job, flags, None)["id"])
    if not callable(job):
        raise BadInput(f"cannot submit a {type(job).__name__}\n  help: pass a Job or a function")
    if "command" in keys or "roles" in keys:
        raise BadInput(
            "a function is the command of every rank\n  help: leave out command and roles"
        )

    with tempfile.TemporaryDirectory(prefix="runyard-") as folder:
        call = Path(folder, "call.zip")
        _call.pack(call, job, args, kwargs or {}, keys)
        try:
            calling = with_options(
                Job(_call.COMMAND, **{"name": name_of(job), **keys}), options, backend, cluster
            )
            return Run(start("run", calling, [*flags, f"--call={call}"], _call.environment())["id"])
        except BadInput as error:
            if not str(error).startswith("unknown key"):
                raise
            advice = "the function's own keyword arguments go in kwargs={...}"
            raise BadInput(f"{error}\n  help: {advice}") from None


def name_of(function: Callable[..., object]) -> str:
    return re.sub(r"[<>]", "", getattr(getattr(function, "func", function), "__name__", "function"))


def start(command: str, job: Job, flags: list[str], env: Mapping[str, str] | None) -> Any:
    """Returns the status of the run or the sweep."""
    file = job.to_json().encode(errors="surrogateescape")
    words = [command, "--detach", "--json", "-f", "/dev/stdin", *flags]
    return _binary.answer(_binary.call(*words, stdin=file, env=env))
