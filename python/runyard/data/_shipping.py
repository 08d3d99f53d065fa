"""Gives each worker the caller's own copy of this package.

The agent writes the rest of runyard to every node of every job, and most jobs have no use for this
part. So it travels as the Executor's initializer, which runs this file with `MODULES` set.
"""

from __future__ import annotations

import functools
import marshal
import sys
from importlib.machinery import ModuleSpec
from types import CodeType, ModuleType

TYPE_CHECKING = False
if TYPE_CHECKING:
    from pathlib import Path
    from typing import Any

    from .._executor import Executor

PACKAGE = "runyard.data"
MODULES: dict[str, bytes]


def code_by_module() -> dict[str, CodeType]:
    import importlib.util
    import pkgutil

    names = [found.name for found in pkgutil.iter_modules(sys.modules[PACKAGE].__path__)]
    specs: list[Any] = [importlib.util.find_spec(f"{PACKAGE}.{name}") for name in names]
    specs.append(sys.modules[PACKAGE].__spec__)
    return {spec.name: spec.loader.get_code(spec.name) for spec in specs}


@functools.cache
def version() -> str:
    import hashlib
    from importlib.resources import files

    sources = sorted(files(PACKAGE).iterdir(), key=lambda file: file.name)
    texts = (file.read_bytes() for file in sources if file.name.endswith(".py"))
    return hashlib.sha256(b"".join(texts)).hexdigest()


def executor(**keys: Any) -> Executor:
    from .._executor import Executor

    code = code_by_module()
    modules = {name: marshal.dumps(it) for name, it in code.items()}
    own = (keys.pop("initializer", None), keys.pop("initargs", ()))
    names = {"__name__": "shipped", "MODULES": modules, "INITIALIZER": own}
    return Executor(initializer=exec, initargs=(code[__name__], names), **keys)


class Importer:
    def find_spec(self, name: str, *_: object) -> ModuleSpec | None:
        loader: Any = self
        return ModuleSpec(name, loader, is_package=name == PACKAGE) if name in MODULES else None  # noqa: F821

    def create_module(self, _: ModuleSpec) -> None:
        return None

    def exec_module(self, module: ModuleType) -> None:
        exec(marshal.loads(MODULES[module.__name__]), vars(module))  # noqa: F821


def inspect_node(folder: Path) -> str:
    """A worker's first call. Returns DuckDB's version."""
    import os

    from .._errors import BadInput
    from ._store import LOCK, UNSHARED

    host = os.uname().nodename
    if not os.path.lexists(folder / LOCK):
        raise BadInput(f"the node {host} does not see {folder}\n  help: {UNSHARED}")
    if not os.access(folder, os.W_OK):
        advice = "run the nodes as this script's user; on Kubernetes, options={'user': UID}"
        raise BadInput(f"user {os.getuid()} on {host} may not write to {folder}\n  help: {advice}")
    try:
        import duckdb

        from . import _task  # noqa: F401
    except ImportError as error:
        advice = "install runyard[data] in the nodes' Python, or in the image"
        raise BadInput(f"{host} cannot run frames: {error}\n  help: {advice}") from None
    return str(duckdb.__version__)


if __name__ == "shipped":
    sys.meta_path.insert(0, Importer())
    initializer, initargs = globals()["INITIALIZER"]
    if initializer:
        initializer(*initargs)
