"""Submits jobs to runyard, follows their runs, and reports from inside a worker.

run = runyard.submit(runyard.Job(["train.py"], nodes=2, procs=4), backend="slurm")
run.wait().state
"""

# Every worker may import this, so each name's module is loaded at its first use.
TYPE_CHECKING = False
if TYPE_CHECKING:
    from . import bus as bus
    from . import data as data
    from . import lightning as lightning
    from . import transformers as transformers
    from ._errors import BadInput, Error, RemoteTraceback, RunFailed, TaskFailed
    from ._worker import heartbeat, log
    from .client._job import Job, Role
    from .client._run import Run, find, runs
    from .client._site import Site, site
    from .client._status import Cause, Status
    from .client._submit import submit
    from .executor._executor import Executor
    from .executor._future import BrokenExecutor
    from .state._folder import load_state
    from .state._loops import State, keep, steps, variables
else:
    _MODULES = {
        "_errors": ("BadInput", "Error", "RemoteTraceback", "RunFailed", "TaskFailed"),
        "executor._executor": ("Executor",),
        "executor._future": ("BrokenExecutor",),
        "client._job": ("Job", "Role"),
        "client._run": ("Run", "find", "runs"),
        "client._site": ("Site", "site"),
        "client._status": ("Cause", "Status"),
        "client._submit": ("submit",),
        "state._folder": ("load_state",),
        "state._loops": ("State", "keep", "steps", "variables"),
        "_worker": ("heartbeat", "log"),
    }

    def __getattr__(name: str) -> object:
        if name in ("bus", "data", "lightning", "submitit", "torchx", "transformers"):
            return __import__(f"{__name__}.{name}", fromlist=["*"])
        for module, names in _MODULES.items():
            if name in names:
                loaded = __import__(f"{__name__}.{module}", fromlist=[name])
                return globals().setdefault(name, getattr(loaded, name))
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")

    def __dir__() -> "list[str]":
        return __all__


__all__ = [
    "BadInput",
    "BrokenExecutor",
    "Cause",
    "Error",
    "Executor",
    "Job",
    "RemoteTraceback",
    "Role",
    "Run",
    "RunFailed",
    "Site",
    "State",
    "Status",
    "TaskFailed",
    "find",
    "heartbeat",
    "keep",
    "load_state",
    "log",
    "runs",
    "site",
    "steps",
    "submit",
    "variables",
]
