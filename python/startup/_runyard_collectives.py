"""Answers the agent with the collective that this rank is at, from PyTorch's flight recorder."""

from __future__ import annotations

import _thread
import contextlib
import json
import os
import socket
from typing import Any

DUMPS = ("_dump_nccl_trace_json", "_dump_fr_trace_json")


def serve(c10d: Any) -> None:
    # The first process of a worker takes the address.
    with contextlib.suppress(OSError, KeyError):
        listener = socket.socket(socket.AF_UNIX)
        listener.settimeout(None)
        try:
            listener.bind(os.environ["RUNYARD_STACKS"] + ".collective")
            listener.listen()
        except BaseException:
            listener.close()
            raise
        _thread.start_new_thread(_answer, (listener, c10d))


def _current(c10d: Any) -> dict[str, Any]:
    """The oldest that has not finished, or else the last."""
    dumps = [json.loads(getattr(c10d, name)()) for name in DUMPS if hasattr(c10d, name)]
    entries = [entry for dump in dumps for entry in dump.get("entries", []) if not entry["is_p2p"]]
    entries.sort(key=lambda entry: entry["time_created_ns"])
    entry = next((entry for entry in entries if not entry["retired"]), entries[-1])
    return {
        "group": entry["process_group"][0],
        "number": entry["collective_seq_id"],
        "name": entry["profiling_name"],
        "is_finished": entry["retired"],
    }


def _answer(listener: socket.socket, c10d: Any) -> None:
    with contextlib.suppress(OSError):
        while True:
            # The recorder may be off, or of a version with other fields.
            with listener.accept()[0] as agent, contextlib.suppress(Exception):
                agent.sendall(json.dumps(_current(c10d)).encode(), socket.MSG_NOSIGNAL)
