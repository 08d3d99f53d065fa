"""What `runyard status --json` prints. Fields that are not declared here are attributes too."""

from __future__ import annotations

from types import SimpleNamespace
from typing import Any, Literal

State = Literal["pending", "running", "succeeded", "failed", "cancelled", "lost"]


class Cause(SimpleNamespace):
    """Why a run failed."""

    kind: str
    message: str
    rank: int | None
    attempt: int | None
    node: str | None
    stderr: list[str]


class Status(SimpleNamespace):
    """How a run stood at one moment."""

    id: str
    name: str
    backend: str
    backend_id: str | None
    state: State
    exit_code: int | None
    restarts: int
    dir: str
    output_dir: str
    work_dir: str | None
    command: str | None
    commit: str | None
    cause: Cause | None
    step: int | None
    step_seconds: float | None
    stalled: bool
    stragglers: list[dict[str, Any]]
    kept_step: int | None
    written_step: int | None
    keep_every: int | None
    keep_cost: float | None
    tasks: dict[str, Any] | None

    @classmethod
    def of(cls, fields: dict[str, Any]) -> Status:
        return cls(**{**fields, "cause": fields["cause"] and Cause(**fields["cause"])})
