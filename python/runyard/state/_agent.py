"""A worker's connection to its agent, whose side is in `kept_state/worker.rs`."""

from __future__ import annotations

import json
import mmap
import os
import socket
import struct
import threading
from pathlib import Path
from typing import Any

from .._errors import Error

ANSWER_BYTES = 1 << 16
TURNS = struct.Struct("QQQ")


class Agent:
    def __init__(self, path: str) -> None:
        self.socket = socket.socket(socket.AF_UNIX)
        self.socket.settimeout(None)  # The program may have set a default.
        self.socket.connect(path)
        self.pid, self.lock = os.getpid(), threading.Lock()
        # A loader's process must not hold the slots of a worker that has died.
        os.register_at_fork(after_in_child=self.socket.close)
        rank, attempt = (int(os.environ[name]) for name in ("RUNYARD_RANK", "RUNYARD_ATTEMPT"))
        self.greeting = self.ask("attach", rank=rank, attempt=attempt)[0]
        with Path(path).with_name(f"{rank}.{attempt}.turns").open("w+b") as file:
            file.write(bytes(TURNS.size))
            file.flush()
            self.turns, self.count = mmap.mmap(file.fileno(), 0), 0

    def tell(self, what: str, **details: Any) -> None:
        with self.lock:
            self.socket.sendall(json.dumps({"ask": what, **details}).encode() + b"\n")

    def ask(self, what: str, **details: Any) -> tuple[dict[str, Any], list[int]]:
        """Also returns the files that came with the answer, which the caller must close."""
        self.tell(what, **details)
        text, files, *_ = socket.recv_fds(self.socket, ANSWER_BYTES, 2)
        answer = json.loads(text) if text else {"error": "the agent has gone"}
        if "error" in answer:
            raise Error(f"cannot keep the training's state: {answer['error']}")
        return answer, files

    def note_turn(self, step: int, depth: int) -> None:
        """Shows the agent that the loop has not stalled, with no system call."""
        self.count += 1
        TURNS.pack_into(self.turns, 0, self.count, step, depth)

    def map_parts(self) -> list[mmap.mmap]:
        """Those to restore from. They are the worker's until it first asks for slots."""
        parts = []
        for index in range(self.greeting["parts"]):
            part, (file,) = self.ask("part", index=index)
            parts.append(
                mmap.mmap(file, part["bytes"], access=mmap.ACCESS_COPY, offset=part["offset"])
            )
            os.close(file)
        return parts
