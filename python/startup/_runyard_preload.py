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
import select
import socket
import sys
import tempfile
import time
from typing import Any

from _runyard_forks import environment_copies
from _runyard_imports import Again, Imports, stamps
from _runyard_prompts import renew_empty_stdin

VARIABLE = "RUNYARD_PRELOAD"
OOM_SCORE = "/proc/self/oom_score_adj"
PR_SET_PDEATHSIG, SIGKILL = 1, 9
PORT_PATIENCE_SECONDS = 2
MOST_STANDBYS = 16
LOOK_SECONDS = 1


def begin() -> None:
    """The agent starts here. That this could be imported shows that sitecustomize will be."""
    _start_again(json.loads(sys.argv[1]))


def _given_environment() -> dict[str, str]:
    """Under the C locale Python changes its own, and the next would then not be in UTF-8 mode."""
    with open("/proc/self/environ", "rb") as file:
        entries = os.fsdecode(file.read()).split("\0")
    return dict(entry.partition("=")[::2] for entry in entries if entry)


def _start_again(orders: dict[str, Any]) -> None:
    environment = {**(orders.get("environment") or _given_environment())}
    environment[VARIABLE] = json.dumps({**orders, "environment": None})
    os.execve(sys.executable, [sys.executable, *orders["arguments"]], environment)


def serve() -> None:
    """Returns in each worker. Anywhere else, a return would run the program with no rank."""
    try:
        orders = json.loads(os.environ.pop(VARIABLE))
        orders["environment"] = _given_environment()
        agent, agent_pid = socket.socket(fileno=orders["socket"]), os.getppid()
        try:
            imports = _load(orders)
        except Again:
            _start_again(orders)
        while imports.later and not _do_later(imports) and not imports.is_useful:
            time.sleep(LOOK_SECONDS)
        verdict = {"is_ready": imports.is_useful, "refused": list(imports.refused.items())}
        _settle(imports)
        agent.send(json.dumps(verdict).encode())
        if not imports.is_useful:
            os._exit(0)
        wanted = min(orders["workers"], MOST_STANDBYS)
        parent = _keep_standbys(agent, agent_pid, wanted, imports)
        request, streams = _await_turn(agent, parent)
        parent.close()
    except BaseException:
        os._exit(1)
    _become_worker(request, streams, orders)
    if stamps(imports.stamps) != imports.stamps:
        environment = {**orders["environment"], **request["variables"]}
        del environment[VARIABLE]
        os.execve(sys.executable, [sys.executable, *orders["arguments"]], environment)
    for number, printed in enumerate(imports.output, 1):
        with open(number, "wb", closefd=False) as file:
            file.write(printed)
    imports.seeds.renew()
    for copy in imports.environment_copies:
        copy.update({**request["variables"], **copy})


def _load(orders: dict[str, Any]) -> Imports:
    # Python adds the program's folder to the path only after this.
    is_script = sys.argv[0] not in ("-m", "-c")
    folder = os.path.dirname(os.path.realpath(sys.argv[0])) if is_script else os.getcwd()
    sys.path.insert(0, folder)
    for number in (1, 2):
        with tempfile.TemporaryFile(dir=os.path.dirname(__file__)) as file:
            os.dup2(file.fileno(), number)
    with contextlib.suppress(ImportError):
        importlib.import_module("ctypes")

    imports = Imports(orders, folder)
    if orders["modules"]:
        imports.do_listed(sys.argv[0] if is_script else None)
    else:
        # Should memory run out, the kernel takes this process before any worker.
        with contextlib.suppress(OSError), open(OOM_SCORE, "r+") as score:
            orders.setdefault("oom_score", score.read())
            score.write("1000")
        imports.do_opening()
    with contextlib.suppress(ValueError):
        sys.path.remove(folder)
    return imports


def _do_later(imports: Imports) -> bool:
    sys.path.insert(0, imports.folder)
    has_grown = imports.do_later()
    sys.path.remove(imports.folder)
    return has_grown


def _settle(imports: Imports) -> None:
    _wait_for_the_store()
    sys.stdout.flush()
    sys.stderr.flush()
    imports.output = [os.pread(number, os.fstat(number).st_size, 0) for number in (1, 2)]
    imports.seeds, imports.environment_copies = imports.observer.seeds(), environment_copies()
    # A collection in a worker would visit every object, and so copy every page.
    gc.freeze()


def _keep_standbys(
    agent: socket.socket, agent_pid: int, wanted: int, imports: Imports
) -> socket.socket:
    """Forks ahead of need. Returns in each standby, with a socket to close once it is taken."""
    standbys: list[socket.socket] = []
    is_due = True
    while True:
        while len(standbys) < (wanted if is_due else 0) or (not standbys and _is_asking(agent)):
            ours, theirs = socket.socketpair()
            if _fork_for(agent_pid):
                for other in [ours, *standbys]:
                    other.close()
                return theirs
            theirs.close()
            standbys.append(ours)
        # Replacing one at once would take the CPU from the workers that are starting.
        pause = LOOK_SECONDS if len(standbys) < wanted or imports.later else None
        ended, _, _ = select.select(standbys or [agent], [], [], pause)
        is_due = not ended
        if is_due and len(standbys) == wanted and _do_later(imports):
            _settle(imports)
            ended = standbys
        for standby in set(ended).intersection(standbys):
            standbys.remove(standby)
            standby.close()


def _is_asking(agent: socket.socket) -> bool:
    if not select.select([agent], [], [], 0)[0]:
        return False
    if not agent.recv(1, socket.MSG_PEEK):
        os._exit(0)
    return True


def _fork_for(agent_pid: int) -> bool:
    """True in a fork that is the agent's own child, like a worker that starts cold."""
    middle = os.fork()
    if middle != 0:
        os.waitpid(middle, 0)
        return False
    if os.fork() != 0:
        os._exit(0)
    while os.getppid() != agent_pid:
        time.sleep(0.001)
    if "ctypes" in sys.modules:
        sys.modules["ctypes"].CDLL(None).prctl(PR_SET_PDEATHSIG, SIGKILL)
    return True


def _await_turn(agent: socket.socket, parent: socket.socket) -> tuple[dict[str, Any], list[int]]:
    """Returns a request for a worker, and its stdout and stderr. Each goes to one standby."""
    request = b""
    # The parent hangs up when it has imported more.
    while parent not in select.select([agent, parent], [], [])[0]:
        with contextlib.suppress(BlockingIOError):
            request, rights, _, _ = agent.recvmsg(
                1 << 17, socket.CMSG_SPACE(8), socket.MSG_DONTWAIT
            )
            break
    if not request:
        os._exit(0)
    agent.send(str(os.getpid()).encode())
    os.setsid()
    agent.close()
    return json.loads(request), list(memoryview(rights[0][2]).cast("i"))


def _become_worker(request: dict[str, Any], streams: list[int], orders: dict[str, Any]) -> None:
    os.environ.update(request["variables"])
    if request["cpus"]:
        os.sched_setaffinity(0, request["cpus"])
    if "oom_score" in orders:
        with contextlib.suppress(OSError), open(OOM_SCORE, "w") as score:
            score.write(orders["oom_score"])
    renew_empty_stdin()
    for number, stream in enumerate(streams, 1):
        os.dup2(stream, number)
        os.close(stream)


def _wait_for_the_store() -> None:
    """Warm ranks are there before rank 0 listens, and torch would sleep before it tried again."""
    rendezvous: Any = sys.modules.get("torch.distributed.rendezvous")
    create = getattr(rendezvous, "_create_c10d_store", None)
    if create is None or create.__module__ == __name__:
        return

    def create_when_listening(host: str, port: int, rank: int, *rest: Any, **named: Any) -> Any:
        deadline = time.monotonic() + PORT_PATIENCE_SECONDS
        while rank != 0 and time.monotonic() < deadline:
            with contextlib.suppress(OSError), socket.create_connection((host, port), timeout=1):
                break
            time.sleep(0.002)
        return create(host, port, rank, *rest, **named)

    rendezvous._create_c10d_store = create_when_listening
