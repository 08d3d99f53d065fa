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
        # Before 0.8.1, SLURM_JOB_ID alone makes JAX read variables that describe the agents.
        if "cluster_detection_method" in call.signature.parameters:
            call.arguments.setdefault("cluster_detection_method", "deactivate")
        return original(*call.args, **call.kwargs)

    vars(module)["initialize"] = initialize
