"""A worker of `runyard ditask`: it joins the bus, waits for its peers, and calls `main`.

`crates/compat/src/ditask` has worked out its ids and attachments.
"""

from __future__ import annotations

import contextlib
import importlib
import json
import os
import sys
import threading
import time

from .. import bus
from .._errors import Error
from ..bus._connection import warn
from ..bus._handlers import fail_worker
from . import _ding
from ._entry import BAD_INPUT, extend_path, no_function, no_module

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Callable
    from typing import Any, NoReturn

# For other commands, in seconds: before saying so, and before giving up.
QUIET_WAIT, LONGEST_WAIT = 5, 600
# How long a crashed worker's threads and children may keep it from exiting.
LINGER = 5


def main() -> None:
    layout = json.loads(os.environ["RUNYARD_DITASK"])
    number, local_id = divmod(int(os.environ["RUNYARD_RANK"]), len(layout["nodes"][0]["workers"]))
    node = layout["nodes"][number]
    worker = node["workers"][local_id]
    del sys.argv[1:]
    try:
        # First, since the module may call connect() as it is imported.
        joined = _connect(layout, node, worker)
    except (Error, OSError) as error:
        _refuse(str(error))
    function = _load(node["package"], node["module"], node["function"])
    try:
        _gather(joined, worker)
    except (Error, TimeoutError) as error:
        _refuse(str(error))
    time.sleep(local_id * (node["startup_interval"] or 0))

    with contextlib.ExitStack() as stack:
        _ding.on_import(lambda: stack.enter_context(_ding.router(node, local_id)))
        try:
            function()
        except BaseException as error:
            if not isinstance(error, SystemExit) or error.code:
                _exit_soon(error)
            raise


def _connect(layout: dict[str, Any], node: dict[str, Any], worker: dict[str, Any]) -> bus.Bus:
    hello = {
        "node_id": worker["id"],
        "labels": node["labels"],
        # ditask has no topology on Redis.
        "topology": "alone" if node["redis"] is None else "mesh",
        "attach_to": worker["attach_to"],
        "listen": worker["listen"],
        "gathers": True,
    }
    if node["redis"] != "":
        hello["redis"] = node["redis"]
    if layout["secret"]:
        hello["secret"] = _read_secret(**layout["secret"]).strip() + layout["salt"]
    joined = bus._connect(hello)
    if joined.address:
        _say(f"node {joined.node_id} listens on {joined.address}")
    return joined


def _read_secret(variable: str | None = None, file: str = "") -> str:
    if variable:
        # Programs print their variables.
        return os.environ.pop(variable)
    with open(file, encoding="utf-8") as text:
        return text.read()


def _load(package: str, module: str, name: str) -> Callable[[], object]:
    extend_path(package, module)
    try:
        loaded = importlib.import_module(module)
    except ModuleNotFoundError as error:
        if not f"{module}.".startswith(f"{error.name}."):
            raise
        _refuse(no_module(package, module), BAD_INPUT)
    function: Callable[[], object] | None = getattr(loaded, name, None)
    if not callable(function):
        _refuse(no_function(module, name, [it for it in dir(loaded) if it != name]), BAD_INPUT)
    return function


def _gather(joined: bus.Bus, worker: dict[str, Any]) -> None:
    # Unless the module has called barrier() as it was imported.
    if joined._connection.passed == 0:
        dials_out = any("address" in attachment for attachment in worker["attach_to"])
        try:
            joined.barrier(QUIET_WAIT if dials_out else None)
        except TimeoutError as error:
            awaited = str(error).partition(" s for ")[2]
            hint = "; a command listens only on loopback unless it has --address"
            _say(f"waiting for {awaited}{hint if 'refused' in awaited else ''}")
            joined.barrier(LONGEST_WAIT)
    for address in joined._nng_addresses:
        from ._nng import check

        check(address)
        warn(
            f"{address} is a node of DI-engine's own ditask: this connection uses nng, is "
            "unauthenticated and may drop messages"
        )


def _exit_soon(error: BaseException) -> None:
    timer = threading.Timer(LINGER, fail_worker, [error])
    timer.daemon = True
    timer.start()


def _say(message: str) -> None:
    print(f"runyard: {message}", file=sys.stderr, flush=True)


def _refuse(message: str, status: int = 1) -> NoReturn:
    # On one line, since the agent takes the last for the cause.
    _say(message.replace("\n  help: ", "; "))
    sys.exit(status)
