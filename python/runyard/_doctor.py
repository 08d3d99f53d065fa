"""The job of `runyard doctor --run`: it tries what a first real job would need of its nodes."""

from __future__ import annotations

import contextlib
import importlib.util
import os
import platform
import shutil
import signal
import socket
import subprocess
import sys
import time
from collections.abc import Callable
from datetime import timedelta
from pathlib import Path

# NFS may hide another host's new file for a minute.
PATIENCE = 75
PAYLOAD = 32 << 20
SMALLEST_SHM = 1 << 30
RANK, NODES = int(os.environ["RANK"]), int(os.environ["WORLD_SIZE"])
GPUS, SHARES_FOLDER = int(sys.argv[1]), sys.argv[2] == "true"
OUTPUT = Path(os.environ["RUNYARD_OUTPUT_DIR"])
MASTER = (os.environ["MASTER_ADDR"], int(os.environ["MASTER_PORT"]))
PEERS: list[socket.socket] = []


class Skipped(Exception):
    """There is nothing to try."""


def wait_until(condition: Callable[[], object], failure: str) -> float:
    began = time.monotonic()
    while not condition():
        if time.monotonic() - began > PATIENCE:
            raise TimeoutError(failure)
        time.sleep(0.05)
    return time.monotonic() - began


def node() -> str:
    shm, cpus = shutil.disk_usage("/dev/shm").total, len(os.sched_getaffinity(0))
    small = ", which is little for a DataLoader's processes" * (shm < SMALLEST_SHM)
    return (
        f"{socket.gethostname()}, Linux {platform.release()} on {platform.machine()}, "
        f"Python {platform.python_version()}, {cpus} CPUs, {shm >> 20} MiB in /dev/shm{small}"
    )


def connect() -> None:
    """Rank 0 gets a connection to each other node, which stays."""
    if RANK == 0:
        family = socket.getaddrinfo(*MASTER)[0][0]
        with socket.create_server(("", MASTER[1]), family=family, backlog=NODES) as server:
            server.settimeout(PATIENCE)
            PEERS.extend(server.accept()[0] for _ in range(1, NODES))
        return

    def is_connected() -> bool:
        with contextlib.suppress(ConnectionRefusedError):
            PEERS.append(socket.create_connection(MASTER, timeout=PATIENCE))
            PEERS[0].settimeout(None)
        return bool(PEERS)

    wait_until(is_connected, f"{MASTER[0]} refuses port {MASTER[1]}; try `-o interface=NAME`")


def network() -> str:
    if NODES == 1:
        raise Skipped("there is one node")
    connect()
    if RANK == 0:
        for peer in PEERS:
            peer.sendall(b".")
            peer.recv(PAYLOAD, socket.MSG_WAITALL)
            peer.sendall(b".")
        return f"{len(PEERS)} other node(s) have reached {MASTER[0]}"
    PEERS[0].recv(1)
    began = time.monotonic()
    PEERS[0].sendall(bytes(PAYLOAD))
    PEERS[0].recv(1)
    return f"{PAYLOAD / (time.monotonic() - began) / 1e6:.0f} MB/s to {MASTER[0]}"


def folders() -> str:
    if not SHARES_FOLDER:
        raise Skipped("each pod has its own output folder; `-o output_claim=NAME` gives them one")
    (OUTPUT / f"node{RANK}").touch()
    seconds = wait_until(
        lambda: len(list(OUTPUT.glob("node*"))) == NODES,
        f"the nodes do not see each other's files in {OUTPUT}; set RUNYARD_HOME to a shared folder",
    )
    free = shutil.disk_usage(OUTPUT).free >> 30
    return f"all nodes' files were in {OUTPUT} after {seconds:.1f} s, and {free} GiB are free"


def gpus() -> str:
    if not GPUS:
        raise Skipped("none was asked for; add --gpus N")
    if importlib.util.find_spec("torch"):
        import torch

        if not torch.cuda.is_available() or torch.cuda.device_count() < GPUS:
            raise RuntimeError(
                f"PyTorch {torch.__version__} can use {torch.cuda.device_count()} of {GPUS}; "
                "check its build and the driver"
            )
        for device in range(GPUS):
            torch.ones(1, device=device).item()
        return ", ".join(map(torch.cuda.get_device_name, range(GPUS)))
    if not shutil.which("nvidia-smi"):
        raise RuntimeError("there is neither PyTorch nor nvidia-smi here; load the driver's module")
    listed = subprocess.check_output(["nvidia-smi", "-L"], text=True, timeout=PATIENCE).splitlines()
    if len(listed) < GPUS:
        raise RuntimeError(f"nvidia-smi lists {len(listed)} of {GPUS}")
    return "; ".join(listed)


def all_reduce() -> str:
    if not importlib.util.find_spec("torch"):
        raise Skipped(f"{sys.executable} has no PyTorch")
    import torch
    import torch.distributed as dist

    has_gpus = GPUS > 0 and torch.cuda.is_available()
    backend, device = ("nccl", "cuda") if has_gpus else ("gloo", "cpu")
    dist.init_process_group(backend, timeout=timedelta(seconds=PATIENCE))
    for _ in ("to connect", "to be timed"):
        values, began = torch.ones(PAYLOAD // 4, device=device), time.monotonic()
        dist.all_reduce(values)
        if not bool(values.eq(NODES).all()):
            raise RuntimeError(f"{backend} has given a wrong sum")
    seconds = time.monotonic() - began
    dist.destroy_process_group()
    return f"{PAYLOAD >> 20} MiB in {seconds:.2f} s with {backend} of PyTorch {torch.__version__}"


def signals() -> str:
    """The agent takes this signal for the end of its allocation, and passes it on."""
    received = []
    signal.signal(signal.SIGUSR1, lambda *_: received.append(True))
    if RANK:
        PEERS[0].sendall(b".")
    elif all(peer.recv(1) for peer in PEERS):
        os.kill(os.getppid(), signal.SIGUSR1)
    wait_until(lambda: received, "the signal that asks for a checkpoint has not come")
    (OUTPUT / "checkpoint").touch()
    return "the worker was asked for a checkpoint; the job now goes back to its queue"


def requeue() -> str:
    if not SHARES_FOLDER:
        return "the job has begun again"
    wait_until((OUTPUT / "checkpoint").exists, "the job has begun again without its checkpoint")
    return "the job has begun again, and has found its checkpoint"


def failures_of(check: Callable[[], str]) -> list[str]:
    try:
        verdict, detail = "ok", check()
    except Skipped as reason:
        verdict, detail = "skipped", str(reason)
    except Exception as error:
        verdict, detail = "FAILED", f"{type(error).__name__}: {error}"
    name = check.__name__.replace("_", "-")
    print(f"{name:<11}{verdict:<9}{detail}", flush=True)
    return [f"the check of {name} has failed with {detail}"] * (verdict == "FAILED")


def main() -> str | None:
    if int(os.environ["RUNYARD_ATTEMPT"]):
        failures = failures_of(requeue)
    else:
        checks = (node, network, folders, gpus, all_reduce)
        failures = [it for check in checks for it in failures_of(check)] or failures_of(signals)
    return "; ".join(failures) or None


if __name__ == "__main__":
    sys.exit(main())
