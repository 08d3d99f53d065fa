"""`init`: reads smallpond's settings and runyard's, and takes the nodes."""

from __future__ import annotations

import contextlib
import importlib.util
import os
import re
import sys
from collections.abc import Mapping
from pathlib import Path
from typing import TYPE_CHECKING, Any

from .._errors import BadInput, Error
from ..executor._executor import Executor, stays_in_worker
from . import _inspection, _options
from ._store import UNSHARED, Store, digest, make_shared

if TYPE_CHECKING:
    from ._session import Session

VARIABLES = {"job_id": "SP_JOBID"}
REFUSED = {
    "ray_address": "there is no Ray here; choose the nodes with backend= and nodes=",
    "platform": 'choose where the nodes come from with backend=, such as "slurm"',
    "bind_numa_node": "workers are not pinned; on Slurm, use options={'srun_flags': ...}",
    "_remove_output_root": "intermediate files are always removed; keep rows with write_parquet",
    "spawn": "to run the script itself as a job, use `runyard run SCRIPT`",
}
ALLOCATORS = ("system", "jemalloc", "mimalloc")
SOFTWARE_AND_FILES = ("image", "setup", "runtime", "mounts", "include", "secrets")


def init(
    job_id: str | None = None,
    job_time: object = None,
    job_name: str | None = None,
    data_root: str | os.PathLike[str] | None = None,
    num_executors: int | None = None,
    ray_address: str | None = None,
    bind_numa_node: bool | None = None,
    platform: str | None = None,
    _remove_output_root: bool = True,
    *,
    memory_allocator: str | None = None,
    backend: str | None = None,
    cluster: str | None = None,
    retries: int = 0,
    speculate: bool = False,
    progress: bool | None = None,
    **keys: Any,
) -> Session:
    """Takes nodes, and returns the session whose frames are computed on them.

    A job with a `job_name` or `job_id` goes on from its finished partitions after a crash.
    `data_root` is a folder that all nodes share. `retries` and `speculate` are those of steps that
    do not say. Other keywords are `runyard.Executor`'s, such as `nodes`, `resources` and `image`.
    As in smallpond, a variable such as SP_DATA_ROOT wins over its argument.
    """
    _refuse(ray_address=ray_address, platform=platform, bind_numa_node=bind_numa_node, spawn=None)
    _refuse(_remove_output_root=not _remove_output_root)
    for package in ("duckdb", "pyarrow"):
        if not importlib.util.find_spec(package):
            raise Error(f"runyard.data needs {package}\n  help: pip install 'runyard[data]'")
    defaults = _options.read("init", {"retries": retries, "speculate": speculate})
    job_name = _setting("job_name", job_name) or keys.pop("name", None)
    job_id, job_time = _setting("job_id", job_id), _setting("job_time", job_time)
    keys = {**_nodes(num_executors, keys), **keys}
    environment = _environment(keys)
    if allocator := _setting("memory_allocator", memory_allocator):
        if allocator not in ALLOCATORS:
            raise BadInput(f"memory_allocator is {allocator!r}\n  help: use one of {ALLOCATORS}")
        keys["env"] = {"ARROW_DEFAULT_MEMORY_POOL": allocator, **(keys.get("env") or {})}
    keys["name"] = str(job_name or job_id or Path(sys.argv[0]).stem.lstrip("-") or "data")
    data_root = _setting("data_root", data_root)
    if stays_in_worker(backend=backend, cluster=cluster, **keys):
        # The output folder is writable on every backend, and the same in the next attempt.
        backend, data_root = "local", data_root or Path(os.environ["RUNYARD_OUTPUT_DIR"], ".data")
    root, backend = _place(data_root, backend, cluster)
    if backend in ("docker", "local_docker") or (backend == "slurm" and keys.get("image")):
        keys["mounts"] = _with_mount(keys.get("mounts") or [], root)

    name = "-".join(str(part) for part in (job_name, job_id, job_time) if part)
    store = Store(root, name if job_name or job_id else None)
    try:
        if keys.get("initializer"):
            from ._initializer import Initializer

            keys["initializer"] = Initializer(keys["initializer"], keys.pop("initargs", ()), store)
            environment = digest(environment, keys["initializer"].fingerprint)
        pool = Executor(backend=backend, cluster=cluster, **keys)
    except BaseException:
        store.close(has_failed=True)
        raise
    inspection = pool.submit(_inspection.inspect_node, store.folder)
    from ._session import Session

    session = Session(pool, store, inspection, defaults, progress, environment, keys["nodes"] == 1)
    if backend not in ("local", "local_cwd"):
        try:
            session._check_nodes()
        except KeyboardInterrupt:
            session.shutdown()
            raise
    return session


def _environment(keys: Mapping[str, Any]) -> str:
    """What the job's settings may change in any step's rows."""
    env = keys.get("env")
    variables = sorted(map(repr, env.items())) if isinstance(env, Mapping) else None
    return digest(variables, [repr(keys.get(it)) for it in SOFTWARE_AND_FILES])


def _variable(name: str) -> str:
    return VARIABLES.get(name, f"SP_{name.upper()}")


def _setting(name: str, argument: Any) -> Any:
    return os.environ.get(_variable(name)) or argument


def _refuse(**arguments: object) -> None:
    for name, argument in arguments.items():
        if os.environ.get(_variable(name), "") not in ("", "0") or argument:
            culprit = name if argument else _variable(name)
            raise BadInput(f"{culprit} has no meaning in runyard\n  help: {REFUSED[name]}")


def _nodes(num_executors: int | None, keys: Mapping[str, Any]) -> dict[str, int]:
    if num_executors and "nodes" in keys:
        raise BadInput("num_executors and nodes are the same\n  help: leave out one of them")
    count = _setting("num_executors", num_executors) or 0
    name = "SP_NUM_EXECUTORS" if os.environ.get("SP_NUM_EXECUTORS") else "num_executors"
    if isinstance(count, str) and re.fullmatch(r"\s*\d+\s*", count):
        count = int(count)
    return {"nodes": max(1, _options.whole_number(name, count, least=0))}


def _place(data_root: Any, backend: str | None, cluster: str | None) -> tuple[Path, str]:
    from ..client._site import site

    here: Any = None if backend and data_root else site(cluster)
    backend = backend or here.backend
    if not data_root:
        if backend == "kubernetes":
            raise BadInput(f"the pods of a Kubernetes run share no folder\n  help: {UNSHARED}")
        data_root = Path(here.runs_dir, "data")
        with contextlib.suppress(OSError):  # The store says what is wrong.
            make_shared(data_root)
    if "://" in str(data_root):
        advice = "give a folder that the nodes share; inputs and outputs may be on S3"
        raise BadInput(f"data_root is the URL {data_root}\n  help: {advice}")
    return Path(data_root).expanduser().absolute(), backend


def _with_mount(mounts: Any, root: Path) -> Any:
    if not isinstance(mounts, (list, tuple)):
        return mounts  # runyard will say what is wrong with it.
    own = f"{root}:{root}"
    return mounts if own in mounts else [*mounts, own]
