"""Imports slow modules once, and forks a worker from that for each start.

This runs while Python starts up with the worker's own command line. A worker is a fork that goes
on with that start-up, so Python itself runs the program, exactly as it would have.
"""

from __future__ import annotations

import contextlib
import gc
import importlib
import json
import os
import socket
import sys
import tempfile
import time
from typing import Any

import _runyard_forks as forks

VARIABLE = "RUNYARD_PRELOAD"
# What a module would import on first use. For torch, that is in every optimizer, and takes seconds.
COMPANIONS = {"torch": ["torch.distributed", "torch._dynamo"]}
PR_SET_PDEATHSIG, SIGKILL = 1, 9
PORT_PATIENCE_SECONDS = 2


def begin() -> None:
    """The agent starts here. That this could be imported shows that sitecustomize will be."""
    _start_again(json.loads(sys.argv[1]))


def _start_again(orders: dict[str, Any]) -> None:
    environment = {**orders.setdefault("environment", dict(os.environ))}
    environment[VARIABLE] = json.dumps({**orders, "environment": None})
    os.execve(sys.executable, [sys.executable, *orders["arguments"]], environment)


def serve() -> None:
    """Returns in each worker. Anywhere else, a return would run the program with no rank."""
    try:
        orders = json.loads(os.environ.pop(VARIABLE))
        orders["environment"] = dict(os.environ)
        agent, agent_pid = socket.socket(fileno=orders["socket"]), os.getppid()
        try:
            ready = _load(orders)
        except Exception as reason:
            if orders.pop("companions", False):
                _start_again(orders)
            agent.send((str(reason) or repr(reason)).encode(errors="replace")[:1000])
            os._exit(0)
        agent.send(b"ready")
        variables, streams = _fork_workers(agent, agent_pid)
    except BaseException:
        os._exit(1)
    _become_worker(variables, streams, *ready)


def _load(orders: dict[str, Any]) -> tuple[forks.Seeds, list[bytes]]:
    """Returns the state of the random generators, and what was printed on stdout and stderr."""
    modules: list[str] = orders["modules"]
    companions = [name for module in modules for name in COMPANIONS.get(module, [])]
    orders["companions"] = orders.get("companions") and bool(companions)
    # Python adds the program's folder to the path only after this.
    is_script = sys.argv[0] not in ("-m", "-c")
    folder = os.path.dirname(os.path.realpath(sys.argv[0])) if is_script else os.getcwd()
    sys.path.insert(0, folder)
    for number in (1, 2):
        with tempfile.TemporaryFile(dir=os.path.dirname(__file__)) as file:
            os.dup2(file.fileno(), number)

    with forks.Observer() as observer:
        for module in modules:
            try:
                importlib.import_module(module)
            except BaseException as error:
                orders["companions"] = False
                raise forks.Unsafe(f"its import raised {error!r}") from None
        for module in companions if orders["companions"] else []:
            with contextlib.suppress(Exception):
                importlib.import_module(module)
    with contextlib.suppress(ValueError):
        sys.path.remove(folder)
    observer.check(orders["variables"], modules, sys.argv[0] if is_script else None)
    _wait_for_the_store()
    with contextlib.suppress(ImportError):
        importlib.import_module("ctypes")

    sys.stdout.flush()
    sys.stderr.flush()
    output = [os.pread(number, os.fstat(number).st_size, 0) for number in (1, 2)]
    # A collection in a worker would visit every object, and so copy every page.
    gc.freeze()
    return observer.seeds(), output


def _fork_workers(agent: socket.socket, agent_pid: int) -> tuple[dict[str, str], list[int]]:
    while True:
        request, rights, _, _ = agent.recvmsg(1 << 17, socket.CMSG_SPACE(8))
        if not request:
            os._exit(0)
        streams = list(memoryview(rights[0][2]).cast("i"))
        middle = os.fork()
        if middle == 0:
            # With its parent gone, a worker is the agent's own child, like one that starts cold.
            if os.fork() != 0:
                os._exit(0)
            while os.getppid() != agent_pid:
                time.sleep(0.0002)
            if "ctypes" in sys.modules:
                sys.modules["ctypes"].CDLL(None).prctl(PR_SET_PDEATHSIG, SIGKILL)
            agent.send(str(os.getpid()).encode())
            os.setsid()
            agent.close()
            return json.loads(request), streams
        for stream in streams:
            os.close(stream)
        os.waitpid(middle, 0)


def _become_worker(
    variables: dict[str, str], streams: list[int], seeds: forks.Seeds, output: list[bytes]
) -> None:
    os.environ.update(variables)
    for number, (stream, printed) in enumerate(zip(streams, output), 1):
        os.dup2(stream, number)
        os.close(stream)
        with open(number, "wb", closefd=False) as file:
            file.write(printed)
    seeds.renew()


def _wait_for_the_store() -> None:
    """Warm ranks are there before rank 0 listens, and torch would sleep before it tried again."""
    rendezvous: Any = sys.modules.get("torch.distributed.rendezvous")
    create = getattr(rendezvous, "_create_c10d_store", None)
    if create is None:
        return

    def create_when_listening(host: str, port: int, rank: int, *rest: Any, **named: Any) -> Any:
        deadline = time.monotonic() + PORT_PATIENCE_SECONDS
        while rank != 0 and time.monotonic() < deadline:
            with contextlib.suppress(OSError), socket.create_connection((host, port), timeout=1):
                break
            time.sleep(0.002)
        return create(host, port, rank, *rest, **named)

    rendezvous._create_c10d_store = create_when_listening
