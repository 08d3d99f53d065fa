"""Turns submitit's parameters into the keys of a job."""

from __future__ import annotations

import math
import os
import re
import shlex
from collections.abc import Mapping
from datetime import timedelta
from typing import Any

from .._errors import BadInput
from ..client._run import find

COMMON = (
    *("name", "timeout_min", "mem_gb", "nodes", "cpus_per_task", "gpus_per_node"),
    *("tasks_per_node", "stderr_to_stdout"),
)
# Other names that submitit's Slurm executor has for those.
SYNONYMS = {
    "job_name": "name",
    "time": "timeout_min",
    "ntasks_per_node": "tasks_per_node",
    "num_gpus": "gpus_per_node",
}
OPTIONS = ("partition", "account", "qos", "constraint", "exclude")
FLAGS = (
    *("comment", "cpus_per_gpu", "dependency", "exclusive", "gres", "mail_type", "mail_user"),
    *("mem", "mem_per_cpu", "mem_per_gpu", "nodelist", "wckey"),
)
SLURM = (
    *(*SYNONYMS, *OPTIONS, *FLAGS, "additional_parameters", "array_parallelism", "gpus_per_task"),
    *("max_num_timeout", "setup", "signal_delay_s", "srun_args", "use_srun"),
)
BY_PREFIX = {
    "slurm": SLURM,
    "local": ("max_num_timeout", "setup", "signal_delay_s", "visible_gpus"),
}
# They mean the same on any backend, and scripts that were written for Slurm have only these.
PORTABLE = ("array_parallelism", "gpus_per_task", "max_num_timeout", "signal_delay_s")
SIGNAL_DELAY, MAX_NUM_TIMEOUT, ARRAY_PARALLELISM = 90, 3, 256


def for_cluster(given: Mapping[str, Any], cluster: str) -> dict[str, Any]:
    """Checks all, and gives those that apply without their prefix, which only `runyard_` keeps."""
    common, specific = {}, {}
    for name, value in given.items():
        prefix, _, rest = name.partition("_")
        if name in COMMON or prefix == "runyard":
            common[name] = value
            continue
        if name in SLURM:
            prefix, rest = "slurm", name
        if rest not in (*COMMON, *BY_PREFIX.get(prefix, ())) or prefix not in BY_PREFIX:
            raise NameError(
                f"there is no parameter `{name}`. There are {', '.join(COMMON)}; `runyard_` with "
                f"any key of a job; and `slurm_` with {', '.join(sorted(SLURM))}"
            )
        is_portable = rest in PORTABLE and (cluster != "local" or rest != "gpus_per_task")
        if prefix == cluster or (prefix == "slurm" and is_portable):
            specific[SYNONYMS.get(rest, rest)] = value
    return {name: value for name, value in {**common, **specific}.items() if value is not None}


class Parameters:
    def __init__(self, values: Mapping[str, Any], backend: str) -> None:
        self.values, self.backend = values, backend
        self.tasks = values.get("tasks_per_node", 1)
        minutes = values.get("timeout_min")
        if not isinstance(minutes, (int, float, type(None))):
            raise BadInput(f"the time limit is {minutes!r}\n  help: give a number of minutes")
        self.seconds = minutes * 60 if minutes else None
        self.grace = min(values.get("signal_delay_s", SIGNAL_DELAY), (self.seconds or math.inf) / 2)

    def keys(self) -> dict[str, Any]:
        values, tasks = self.values, self.tasks
        cpus, memory = values.get("cpus_per_task"), values.get("mem_gb")
        env = {"OMP_NUM_THREADS": os.environ.get("OMP_NUM_THREADS", cpus) if tasks > 1 else None}
        if "visible_gpus" in values:
            env["CUDA_VISIBLE_DEVICES"] = ",".join(map(str, values["visible_gpus"]))
        resources = {
            "cpus": (cpus or 1) * tasks
            if cpus or (tasks > 1 and self.backend == "slurm")
            else None,
            "gpus": values.get("gpus_per_node") or values.get("gpus_per_task", 0) * tasks or None,
            "memory": f"{round(memory * 1024)}M" if memory else None,
        }
        keys = {
            **{"name": values.get("name"), "nodes": values.get("nodes"), "procs": tasks},
            **{
                "resources": resources,
                "env": env,
                "setup": values.get("setup"),
                "runtime": "torch",
            },
            "allocation_time": self.seconds and timedelta(seconds=self.seconds),
            **{"signal": "USR2", "grace": timedelta(seconds=self.grace)},
            "options": self.slurm_options() if self.backend == "slurm" else {},
        }
        for name, value in values.items():
            key = name.removeprefix("runyard_")
            if key != name:
                mine = keys.get(key)
                is_merged = isinstance(mine, dict) and isinstance(value, Mapping)
                keys[key] = {**mine, **value} if is_merged else value  # type: ignore[dict-item]
        return keys

    def slurm_options(self) -> dict[str, Any]:
        values = self.values
        given = {name: values[name] for name in FLAGS if name in values}
        flags = []
        for name, value in {**given, **values.get("additional_parameters", {})}.items():
            flag = f"--{name.replace('_', '-')}"
            value = with_slurm_ids(value) if name == "dependency" else value
            if value is not False and value is not None:
                flags.append(flag if value is True else f"{flag}={value}")
        return {
            **{name: values.get(name) for name in OPTIONS},
            "flags": shlex.join(flags) or None,
            "srun_flags": shlex.join(values.get("srun_args", ())) or None,
            # Unlike `runyard run`, submitit does not borrow the allocation that it is called in.
            "new_job": True,
        }


def with_slurm_ids(dependency: str) -> str:
    """A script writes `afterok:{job.job_id}`, and that is a run's id."""
    return re.sub(
        r"(?<=:)(?![\d_]+(?:[:,?+]|$))[^:,?+]+",
        lambda found: str(find(found[0]).status().backend_id),
        dependency,
    )
