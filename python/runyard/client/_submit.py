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
        return _start(with_options(job.replace(**keys), options, backend, cluster), flags, None)
    if not callable(job):
        raise BadInput(f"cannot submit a {type(job).__name__}\n  help: pass a Job or a function")
    if "command" in keys or "roles" in keys:
        raise BadInput(
            "a function is the command of every rank\n  help: leave out command and roles"
        )

    name = re.sub(r"[<>]", "", getattr(getattr(job, "func", job), "__name__", "function"))
    with tempfile.TemporaryDirectory(prefix="runyard-") as folder:
        call = Path(folder, "call.zip")
        _call.pack(call, job, args, kwargs or {})
        try:
            calling = with_options(
                Job(_call.COMMAND, **{"name": name, **keys}), options, backend, cluster
            )
            return _start(calling, [*flags, f"--call={call}"], _call.environment())
        except BadInput as error:
            if not str(error).startswith("unknown key"):
                raise
            advice = "the function's own keyword arguments go in kwargs={...}"
            raise BadInput(f"{error}\n  help: {advice}") from None


def _start(job: Job, flags: list[str], env: Mapping[str, str] | None) -> Run:
    file = job.to_json().encode(errors="surrogateescape")
    done = _binary.call(
        "run", "--detach", "--json", "-f", "/dev/stdin", *flags, stdin=file, env=env
    )
    return Run(_binary.answer(done)["id"])
