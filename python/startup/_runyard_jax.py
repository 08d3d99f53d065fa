"""Lets `jax.distributed.initialize()` go without arguments, as it does under srun or mpirun.

JAX reads the coordinator's address from a variable, but the process's id and the number of
processes only from launchers that it knows.
"""

from __future__ import annotations

import functools
import os
from types import ModuleType
from typing import Any

VARIABLES = {"num_processes": "JAX_NUM_PROCESSES", "process_id": "JAX_PROCESS_ID"}


def adapt(module: ModuleType) -> None:
    import inspect

    original = module.initialize

    @functools.wraps(original)
    def initialize(*args: Any, **kwargs: Any) -> Any:
        call = inspect.signature(original).bind(*args, **kwargs)
        for name, variable in VARIABLES.items():
            if call.arguments.get(name) is None and variable in os.environ:
                call.arguments[name] = int(os.environ[variable])
        gpus = os.environ.get("JAX_LOCAL_DEVICE_IDS")  # Older versions do not read it.
        if gpus and call.arguments.get("local_device_ids") is None:
            call.arguments["local_device_ids"] = list(map(int, gpus.split(",")))
        # On Slurm, JAX would give one GPU to a worker that has a whole node.
        if "cluster_detection_method" in call.signature.parameters:
            call.arguments.setdefault("cluster_detection_method", "deactivate")
        job = os.environ.pop("SLURM_JOB_ID", None)  # Older versions lack that switch.
        try:
            return original(*call.args, **call.kwargs)
        finally:
            if job is not None:
                os.environ["SLURM_JOB_ID"] = job

    vars(module)["initialize"] = initialize
