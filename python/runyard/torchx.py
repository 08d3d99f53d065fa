"""A scheduler for programs on TorchX's Runner API.

runner = torchx.runner.Runner("torchx", {"runyard": runyard.torchx.create_scheduler})
handle = runner.run(app, "runyard", cfg={"backend": "slurm", "partition": "debug"})
"""

from __future__ import annotations

import builtins
import dataclasses
import json
import tempfile
from collections.abc import Iterator, Mapping
from datetime import datetime
from typing import Any, Dict, List  # noqa: UP035

from torchx import specs
from torchx.schedulers import api
from torchx.workspace import WorkspaceMixin

from . import _binary
from ._errors import BadInput
from .client._run import Run, runs
from .client._status import Status

__all__ = ["create_scheduler"]

# TorchX compares an option's type with these very objects.
_TYPES = {"str": str, "bool": bool, "list": List[str], "dict": Dict[str, str]}  # noqa: UP006


def create_scheduler(session_name: str, backend: str | None = None, **_: object) -> Any:
    """`backend` is for runs whose cfg has none. Default: the one that `runyard run` would use."""
    return _Scheduler(session_name, backend)


@dataclasses.dataclass(frozen=True)
class _Request:
    flags: list[str]
    application: str

    def send(self, *flags: str) -> Any:
        with tempfile.NamedTemporaryFile("w") as file:
            file.write(self.application)
            file.flush()
            return _binary.call("torchx", "run", *self.flags, *flags, f"--app={file.name}")


class _Scheduler(WorkspaceMixin, api.Scheduler):  # type: ignore[misc]
    def __init__(self, session_name: str, backend: str | None) -> None:
        super().__init__("runyard", session_name)
        self._default = backend
        self._workspace = ""
        self._local_runs: list[Run] = []

    def _run_opts(self) -> Any:
        options = specs.runopts()
        options.add("backend", str, "One of `runyard backends`", default=self._default)
        for theirs in _binary.answer(_binary.call("torchx", "runopts", "--json")).values():
            for option in theirs:
                options.add(option["name"], _TYPES[option["kind"]], option["help"])
        return options

    def build_workspace_and_update_role(self, role: Any, workspace: str, cfg: Any) -> None:
        """No image is built: the folder travels with the run."""
        self._workspace = workspace

    def _validate(self, app: Any, scheduler: str) -> None:
        """A role may ask for no resources. The dry run checks the rest."""

    def _submit_dryrun(self, app: Any, cfg: Mapping[str, Any]) -> Any:
        for role in app.roles:
            if type(role).pre_proc is not specs.Role.pre_proc:
                raise BadInput(f"the pre_proc of {role.name} edits a request that is never made")
        settings = {name: _as_text(value) for name, value in cfg.items() if value is not None}
        workspace, self._workspace = self._workspace, ""
        flags = [f"--scheduler={settings.pop('backend', '')}", f"--workspace={workspace}"]
        whole = {"app": dataclasses.asdict(app), "settings": settings}
        request = _Request(flags, json.dumps(whole, default=str))
        shown = request.send("--dryrun")
        if shown.returncode:
            raise _binary.failure(shown.returncode, shown.stderr)
        return specs.AppDryRunInfo(request, lambda _: _binary.text(shown.stdout))

    def schedule(self, dryrun_info: Any) -> str:
        status = Status.of(_binary.answer(dryrun_info.request.send("--detach", "--json")))
        if status.backend == "local":
            self._local_runs.append(Run(status.id))
        return status.id

    def describe(self, app_id: str) -> Any:
        try:
            status = Run(app_id).status()
        except BadInput:
            return None
        roles = [
            specs.Role(**{**role, "resource": specs.Resource(**role["resource"])})
            for role in _binary.answer(_binary.call("torchx", "describe", "--", app_id))["roles"]
        ]
        state = _state(status)
        statuses = [
            specs.RoleStatus(
                role.name,
                [specs.ReplicaStatus(n, state, role.name, "") for n in range(role.num_replicas)],
            )
            for role in roles
        ]
        message = status.cause.message if status.cause else specs.NONE
        return api.DescribeAppResponse(
            status.id, state, status.restarts, message, roles_statuses=statuses, roles=roles
        )

    def list(self) -> builtins.list[Any]:
        return [api.ListAppResponse(status.id, _state(status)) for status in runs()]

    def _cancel_existing(self, app_id: str) -> None:
        Run(app_id).cancel()

    def log_iter(
        self,
        app_id: str,
        role_name: str,
        k: int = 0,
        regex: str | None = None,
        since: datetime | None = None,
        until: datetime | None = None,
        should_tail: bool = False,
        streams: Any = None,
    ) -> Iterator[str]:
        if since or until:
            raise BadInput("logs cannot be chosen by time\n  help: leave out since and until")
        flags = ["--raw", f"--streams={api.Stream(streams or 'combined').value}"]
        flags += ["--tail"] if should_tail else []
        lines = _lines("torchx", "log", *flags, "--", f"{app_id}/{role_name}/{k}")
        return iter(api.filter_regex(regex, lines)) if regex else lines

    def close(self) -> None:
        """As with TorchX's own local scheduler, runs on this machine end with their Runner."""
        while self._local_runs:
            self._local_runs.pop().cancel()


def _as_text(value: object) -> str:
    if isinstance(value, Mapping):
        return ";".join(f"{name}:{own}" for name, own in value.items())
    return ",".join(value) if isinstance(value, list) else str(value)


def _state(status: Status) -> Any:
    return specs.AppState["FAILED" if status.state == "lost" else status.state.upper()]


def _lines(*arguments: str) -> Iterator[str]:
    with _binary.start(*arguments, env=_binary.without_log()) as process:
        assert process.stdout and process.stderr
        try:
            yield from map(_binary.text, process.stdout)
        except GeneratorExit:
            process.kill()
            raise
        if process.wait():
            raise _binary.failure(process.returncode, process.stderr.read())
