"""Writes down what a worker imports, and what each import could have noticed, for `--preload auto`.

It imports nothing that Python has not, so the program's imports are as they would have been.
"""

import marshal
import os
import sys

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import Any

# They take seconds, and packages that cannot be preloaded import them.
ALWAYS_NOTED = ("torch", "torch._dynamo")
MOST_NOTED = 400
STDLIB = os.path.dirname(os.__file__)
RUNYARDS = os.path.dirname(os.path.dirname(__file__)) + "/"


def is_installed(path: str) -> bool:
    return "-packages/" in path or path.startswith(STDLIB)


def surroundings() -> "dict[str, Any]":
    """A variable's value may be a secret, so only its digest is kept."""
    variables = os.environb.items()
    torch: Any = sys.modules.get("torch")
    is_changed = hasattr(torch, "compile") and (
        torch.get_default_dtype() != torch.float32
        or torch._C._len_torch_function_stack() > 0
        or not torch.is_grad_enabled()
    )
    return {
        "variables": {os.fsdecode(k): hash(int.from_bytes(v, "big")) for k, v in variables},
        "path": [os.path.abspath(folder) for folder in sys.path],
        "settings": (os.getcwd(), os.sched_getaffinity(0), is_changed),
    }


class History:
    def __init__(self, folder: str) -> None:
        self.pid, self.path = os.getpid(), f"{folder}/{os.getpid()}"
        self.count = 0
        # All that has been imported since the last note.
        self.names: list[str] = []

    def on_find(self, name: str) -> None:
        try:
            frame: Any = sys._getframe(3)
            # Packages also look for modules that they do not import.
            if frame.f_code.co_name != "_find_and_load_unlocked" or self.count > MOST_NOTED:
                return
            if name in ALWAYS_NOTED or _is_asked_for(name, frame):
                self.note(name)
            self.names.append(name)
        except Exception:  # No program fails of this.
            self.count = MOST_NOTED + 1

    def note(self, name: str) -> None:
        if os.getpid() != self.pid:
            return
        modules = [getattr(sys.modules.get(it), "__dict__", {}) for it in self.names]
        files = [it["__file__"] for it in modules if isinstance(it.get("__file__"), str)]
        own_files = [it for it in files if not is_installed(it) and not it.startswith(RUNYARDS)]
        entry = {"name": name, "own_files": own_files, **surroundings()}
        self.count, self.names = self.count + 1, []
        with open(self.path, "ab") as file:
            file.write(marshal.dumps(entry))


def _is_asked_for(name: str, frame: "Any") -> bool:
    """As against by the standard library, or as a part of an installed module's import."""
    if name.partition(".")[0] in getattr(sys, "stdlib_module_names", ()):
        return False
    while frame:
        code = frame.f_code
        if code.co_name == "<module>" and frame.f_globals.get("__name__") != "__main__":
            return not is_installed(code.co_filename)
        frame = frame.f_back
    return True
