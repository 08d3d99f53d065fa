"""Calls a function in a new Python, whose modules are as a worker would import them."""

from __future__ import annotations

import importlib
import json
import os
import subprocess
import sys
import tempfile
from collections.abc import Callable
from pathlib import Path
from typing import Any

START = (
    "import json, sys; sys.path[:], *given = json.load(sys.stdin); "
    f"from {__name__} import _answer; _answer(*given)"
)


def ask(function: Callable[..., dict[str, Any]], *arguments: str) -> dict[str, Any]:
    """Empty if it fails there."""
    path = [*map(str, sys.path), str(Path(__file__).parents[2])]
    with tempfile.TemporaryDirectory() as folder:
        answer = Path(folder, "answer")
        given = json.dumps([path, str(answer), function.__module__, function.__name__, *arguments])
        quiet: dict[str, Any] = dict.fromkeys(["stdout", "stderr"], subprocess.DEVNULL)
        subprocess.run([sys.executable, "-c", START], input=given.encode(), check=False, **quiet)
        return dict(json.loads(answer.read_text())) if answer.exists() else {}


def _answer(path: str, module: str, name: str, *arguments: str) -> None:
    function = getattr(importlib.import_module(module), name)
    Path(path).write_text(json.dumps(function(*arguments)))
    os._exit(0)  # A module may have started threads.
