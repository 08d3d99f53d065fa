"""A job file's keys, as Python objects. runyard checks them when the job is submitted."""

from __future__ import annotations

import datetime
import json
import os
import re
from collections.abc import Mapping, Sequence
from typing import Any, TypeVar, Union

from .._errors import BadInput

Command = Union[str, Sequence[Union[str, "os.PathLike[str]", float]]]
Self = TypeVar("Self", bound="Keys")
# JSON may have these as they are, but runyard reads it as YAML.
NOT_IN_YAML = re.compile("[\x7f-\x9f\u2028\u2029\ufeff\ufffe\uffff]")


class Keys:
    """Keys with their values, which are also its attributes. None leaves a key out."""

    def __init__(self, command: Command | None = None, **keys: Any) -> None:
        vars(self).update(command=command, **keys)

    def replace(self: Self, **keys: Any) -> Self:
        """A copy with other values for these keys."""
        return type(self)(**{**vars(self), **keys})

    def to_dict(self) -> dict[str, Any]:
        return {key: value for key, value in vars(self).items() if value is not None}

    def __getattr__(self, key: str) -> Any:
        raise AttributeError(f"this {type(self).__name__} has no key {key!r}")

    def __setattr__(self, key: str, value: object) -> None:
        """Tells type checkers that any key may be set."""
        vars(self)[key] = value

    def __eq__(self, other: object) -> bool:
        return isinstance(other, type(self)) and self.to_dict() == other.to_dict()

    def __repr__(self) -> str:
        keys = ", ".join(f"{key}={value!r}" for key, value in self.to_dict().items())
        return f"{type(self).__name__}({keys})"


class Role(Keys):
    """Workers that run one command. It takes every key of a role in a job file."""


class Job(Keys):
    """What to run. It takes every key of a job file: `nodes`, `procs`, `resources`, `roles`...

    A list as the command is never given to a shell; a string is.
    """

    def to_json(self) -> str:
        """The job as a job file."""
        text = json.dumps(_plain(self), ensure_ascii=False, indent=1)
        return NOT_IN_YAML.sub(lambda found: f"\\u{ord(found[0]):04x}", text)


def with_options(
    job: Job, options: Mapping[str, Any] | None, backend: str | None, cluster: str | None
) -> Job:
    """Options go in the job file, where lists and maps need no spelling for -o."""
    if not options:
        return job
    from .. import _binary
    from ._site import site

    by_backend = job.to_dict().get("options", {})
    if not isinstance(by_backend, Mapping):
        return job  # runyard will say what is wrong with it.
    given = {backend or site(cluster).backend: options}
    if all(isinstance(value, Mapping) for value in options.values()):
        known = {entry["name"] for entry in _binary.answer(_binary.call("backends", "--json"))}
        if known.intersection(options):  # They are by backend already, as in a job file.
            given = dict(options)
    merged = {name: {**by_backend.get(name, {}), **theirs} for name, theirs in given.items()}
    return job.replace(options={**by_backend, **merged})


def _plain(value: object) -> object:
    """What a job file would have for a value."""
    if isinstance(value, (str, int, float)):
        return value
    if isinstance(value, Keys):
        return _plain(vars(value))
    if isinstance(value, Mapping):
        return {str(key): _plain(item) for key, item in value.items() if item is not None}
    if isinstance(value, (list, tuple)):
        return [_plain(item) for item in value]
    if isinstance(value, os.PathLike):
        return os.fsdecode(value)
    if isinstance(value, datetime.timedelta):
        return f"{round(value.total_seconds() * 1000)}ms"
    if hasattr(value, "tolist"):  # NumPy and torch
        return value.tolist()
    raise BadInput(f"a job cannot hold {value!r}\n  help: pass text, a number, a list or a dict")
