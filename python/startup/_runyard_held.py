"""Holds a write to an earlier attempt's checkpoint until the agent has copied it.

This is for files whose writers the kernel cannot hold, as on NFS. `requests.rs` has the other side.
"""

from __future__ import annotations

import contextlib
import os
import sys
import time
from typing import Any

# The events that change files, with how many of their first arguments are paths.
CHANGES = {"os.remove": 1, "os.rename": 2, "os.truncate": 1, "shutil.rmtree": 1, "runyard.write": 1}


class Held:
    def __init__(self, listing: str) -> None:
        with open(listing, "rb") as file:
            self.folder, *paths = file.read().split(b"\0")
        self.numbers = {path: number for number, path in enumerate(paths) if path}
        sys.addaudithook(self.on_event)

    def on_event(self, event: str, arguments: tuple[Any, ...]) -> None:
        if event == "open":
            if arguments[2] & os.O_ACCMODE != os.O_RDONLY:
                self.wait(arguments[0])
        elif event in CHANGES:
            for path in arguments[: CHANGES[event]]:
                self.wait(path)

    def find(self, path: Any) -> list[bytes]:
        with contextlib.suppress(TypeError, ValueError, OSError):
            path = os.fsencode(path)
            if self.numbers:
                path = os.path.realpath(path)
                if os.path.isdir(path):
                    return [it for it in list(self.numbers) if it.startswith(path + b"/")]
                return [path] if path in self.numbers else []
        return []

    def ask(self, name: bytes) -> bytes:
        """The folder is gone once the agent guards nothing any more."""
        request = os.path.join(self.folder, name)
        try:
            os.mkdir(request)
        except FileExistsError:
            pass
        except OSError:
            self.numbers.clear()
        return request

    def wait(self, path: Any) -> None:
        found = {it: self.numbers.get(it, -1) for it in self.find(path)}
        for request in [self.ask(b"%d" % number) for number in found.values()]:
            while os.path.exists(request):
                time.sleep(0.01)
        for copied in found:
            self.numbers.pop(copied, None)


def hold_safetensors(module: Any) -> None:
    """Native code opens those files."""
    serialize = getattr(module, "serialize_file", None)

    def serialize_file(data: Any, filename: Any, *arguments: Any, **named: Any) -> Any:
        sys.audit("runyard.write", filename)
        return serialize and serialize(data, filename, *arguments, **named)

    if serialize:
        module.serialize_file = serialize_file
