"""What a session must know of its nodes, and of this package, before it reuses a partition."""

from __future__ import annotations

import functools
import hashlib
import os
from pathlib import Path

from .._errors import BadInput
from ._store import LOCK, UNSHARED


@functools.cache
def version() -> str:
    sources = sorted(Path(__file__).parent.glob("*.py"))
    return hashlib.sha256(b"".join(source.read_bytes() for source in sources)).hexdigest()


def inspect_node(folder: Path) -> tuple[str, int]:
    """A worker's first call. Returns DuckDB's version, and the memory of a task."""
    host = os.uname().nodename
    if not os.path.lexists(folder / LOCK):
        raise BadInput(f"the node {host} does not see {folder}\n  help: {UNSHARED}")
    if not os.access(folder, os.W_OK):
        advice = "run the nodes as this script's user; on Kubernetes, options={'user': UID}"
        raise BadInput(f"user {os.getuid()} on {host} may not write to {folder}\n  help: {advice}")
    try:
        import duckdb

        # All that a task needs, while the script is still busy with its own imports.
        from . import _engine, _planner  # noqa: F401

        _engine.connect(threads=1).close()
    except ImportError as error:
        advice = "install runyard[data] in the nodes' Python, or in the image"
        raise BadInput(f"{host} cannot run frames: {error}\n  help: {advice}") from None
    return str(duckdb.__version__), _engine.task_memory()
