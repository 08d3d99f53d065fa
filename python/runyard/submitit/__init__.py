"""submitit's interface on any backend: `import runyard.submitit as submitit`."""

from . import core, helpers
from ._environment import JobEnvironment
from ._executors import AutoExecutor, DebugExecutor, Executor, LocalExecutor, SlurmExecutor
from ._jobs import DebugJob, Job, LocalJob, SlurmJob

__all__ = [
    "AutoExecutor",
    "DebugExecutor",
    "DebugJob",
    "Executor",
    "Job",
    "JobEnvironment",
    "LocalExecutor",
    "LocalJob",
    "SlurmExecutor",
    "SlurmJob",
    "core",
    "helpers",
]
