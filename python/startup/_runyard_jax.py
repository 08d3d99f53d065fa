"""Lets `jax.distributed.initialize()` go without arguments, as it does under srun or mpirun.

JAX reads the coordinator's address from a variable, but the process's id and the number of
processes only from launchers that it knows.
"""

from __future__ import annotations

import functools
import importlib.machinery
import os
import sys
from collections.abc import Sequence
from types import ModuleType
from typing import Any

VARIABLES = {"num_processes": "JAX_NUM_PROCESSES", "process_id": "JAX_PROCESS_ID"}


def _adapt(module: ModuleType) -> None:
    import inspect

    original = module.initialize

    @functools.wraps(original)
    def initialize(*args: Any, **kwargs: Any) -> Any:
        call = inspect.signature(original).bind(*args, **kwargs)
        for name, variable in VARIABLES.items():
            if call.arguments.get(name) is None and variable in os.environ:
                call.arguments[name] = int(os.environ[variable])
        return original(*call.args, **call.kwargs)

    vars(module)["initialize"] = initialize


class _Loader(importlib.machinery.SourceFileLoader):
    def exec_module(self, module: ModuleType) -> None:
        super().exec_module(module)
        _adapt(module)


class _Finder:
    def find_spec(
        self, name: str, path: Sequence[str] | None, target: ModuleType | None = None
    ) -> importlib.machinery.ModuleSpec | None:
        if name != "jax.distributed":
            return None
        spec = importlib.machinery.PathFinder.find_spec(name, path, target)
        if spec and spec.origin and isinstance(spec.loader, importlib.machinery.SourceFileLoader):
            spec.loader = _Loader(name, spec.origin)
        return spec


def adapt_on_import() -> None:
    """Importing JAX here would fix its settings before the program has made them."""
    sys.meta_path.insert(0, _Finder())
