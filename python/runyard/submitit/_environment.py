"""Where a task stands in its job."""

from __future__ import annotations

import os
import socket
import time
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from ..client._call import RESULTS
from .core.utils import JobPaths

# submitit's own JobEnvironment reads these too, so a library that imports it gets the same answers.
VARIABLES = {
    "job_id": "SUBMITIT_LOCAL_JOB_ID",
    "num_tasks": "SUBMITIT_LOCAL_NTASKS",
    "num_nodes": "SUBMITIT_LOCAL_JOB_NUM_NODES",
    "node": "SUBMITIT_LOCAL_NODEID",
    "global_rank": "SUBMITIT_LOCAL_GLOBALID",
    "local_rank": "SUBMITIT_LOCAL_LOCALID",
}
ARRAY_ID, ARRAY_INDEX = "RUNYARD_ARRAY_ID", "RUNYARD_ARRAY_INDEX"
TORCH_RANKS = ("RANK", "WORLD_SIZE", "LOCAL_RANK", "LOCAL_WORLD_SIZE")


def variables(folder: str, cluster: str, **place: object) -> dict[str, str]:
    named = {VARIABLES[name]: str(value) for name, value in place.items()}
    return {
        **named,
        "SUBMITIT_EXECUTOR": "local",
        "SUBMITIT_FOLDER": folder,
        "RUNYARD_SUBMITIT_CLUSTER": cluster,
    }


def results_folder() -> Path:
    return Path(os.environ["RUNYARD_OUTPUT_DIR"], RESULTS)


def host_file(node: int) -> Path:
    return results_folder() / f"node{node}.attempt{os.environ['RUNYARD_ATTEMPT']}.host"


class JobEnvironment:
    """It can be made only inside a job."""

    def __init__(self) -> None:
        if "RUNYARD_SUBMITIT_CLUSTER" not in os.environ:
            raise RuntimeError("there is no JobEnvironment outside a job that an executor started")
        self.cluster, self.hostname = os.environ["RUNYARD_SUBMITIT_CLUSTER"], socket.gethostname()
        job_id, *numbers = (os.environ[it] for it in VARIABLES.values())
        self.job_id = self.raw_job_id = job_id
        self.num_tasks, self.num_nodes, self.node, self.global_rank, self.local_rank = map(
            int, numbers
        )
        self.array_job_id = os.environ.get(ARRAY_ID) or None
        self.array_task_id = os.environ[ARRAY_INDEX] if self.array_job_id else None
        array = (self.array_job_id, int(self.array_task_id or 0)) if self.array_job_id else None
        self.paths = JobPaths(os.environ["SUBMITIT_FOLDER"], job_id, self.global_rank, array)
        self.hostnames: Sequence[str] = (
            _Hostnames(self.num_nodes) if self.num_nodes > 1 else [self.hostname]
        )

    def activated(self) -> bool:
        return True

    def __repr__(self) -> str:
        return (
            f"JobEnvironment(job_id={self.job_id}, hostname={self.hostname}, "
            f"local_rank={self.local_rank}({self.num_tasks // self.num_nodes}), "
            f"node={self.node}({self.num_nodes}), global_rank={self.global_rank}({self.num_tasks}))"
        )


class _Hostnames(Sequence[str]):
    """Scripts meet at the first, so that is an address. Another is known once its node is up."""

    def __init__(self, count: int) -> None:
        self.nodes = range(count)

    def __len__(self) -> int:
        return len(self.nodes)

    def __getitem__(self, index: Any) -> Any:
        if isinstance(index, slice):
            return [self[node] for node in self.nodes[index]]
        if not self.nodes[index]:
            return os.environ["MASTER_ADDR"]
        file = host_file(self.nodes[index])
        # A listing makes NFS forget that the file was missing.
        while file not in file.parent.iterdir() or not (text := file.read_text()).endswith("\n"):
            time.sleep(0.1)
        return text.strip()

    def __repr__(self) -> str:
        return repr(self[:])
