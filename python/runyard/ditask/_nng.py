"""Decides whether to talk to a node of DI-engine's own ditask, which proves no secret."""

from __future__ import annotations

import contextlib
import os
import socket
import struct
import sys
from pathlib import Path

from .._errors import Error

TRUST_VARIABLE = "RUNYARD_DITASK_TRUST_NNG"
LISTENING = "0A"


def check(address: str) -> None:
    """Whoever listens there gets every message in the clear, and can run code here by a pickle."""
    stranger = f"{address} is a node of DI-engine's own ditask, which proves no secret"
    if "ding" not in sys.modules:
        raise Error(f"{stranger}; only a program that imports DI-engine can attach to it")
    if os.environ.get("RUNYARD_BUS_SECRET"):
        raise Error(f"{stranger}; to attach to it all the same, unset RUNYARD_BUS_SECRET")
    if os.environ.get(TRUST_VARIABLE) != "1" and _owners(address) != {os.geteuid()}:
        raise Error(
            f"{stranger}, and it is not your own process on this machine; start it with `runyard "
            f"ditask`, or give -e {TRUST_VARIABLE}=1 to send it plain text and unpickle its answers"
        )


def _owners(address: str) -> set[int]:
    """The users whose sockets listen there. It is empty for another machine."""
    scheme, _, place = address.partition("://")
    with contextlib.suppress(OSError, ValueError):
        if scheme == "ipc":
            with socket.socket(socket.AF_UNIX) as probe:
                probe.connect(place)
                peer = probe.getsockopt(socket.SOL_SOCKET, socket.SO_PEERCRED, 12)
            return {struct.unpack("iII", peer)[1]}
        host, _, port = place.rpartition(":")
        for family, *_, found in socket.getaddrinfo(host.strip("[]"), 0):
            # The kernel sends to one of this machine's addresses from that same address.
            with socket.socket(family, socket.SOCK_DGRAM) as probe:
                probe.connect((found[0], int(port)))
                if probe.getsockname()[0] != found[0] and not str(found[0]).startswith("127."):
                    return set()
        tables = (table.read_text() for table in Path("/proc/self/net").glob("tcp*"))
        rows = (line.split() for table in tables for line in table.splitlines()[1:])
        suffix = f":{int(port):04X}"
        return {int(row[7]) for row in rows if row[1].endswith(suffix) and row[3] == LISTENING}
    return set()
