"""Tells the checkpoints of steps that are done again from other files of the same name.

Lightning would write `last-v1.ckpt` from then on, and leave a stale `last.ckpt` beside it.
"""

from __future__ import annotations

import hashlib
import os
import re
import uuid
import zipfile
from typing import Any


class Stamps:
    def __init__(self, name: Any) -> None:
        digest = hashlib.sha256(repr(name).encode()).hexdigest()[:16]
        self.training = f"run {os.environ['RUNYARD_RUN_ID']} training {digest}"
        self.attempt = uuid.uuid4().hex

    def add_to(self, checkpoint: dict[str, Any]) -> None:
        checkpoint["runyard"] = f"{self.training} step {checkpoint['global_step']} {self.attempt}"

    def is_redone(self, files: Any, path: str, step: int) -> bool:
        """Whether another attempt of this training wrote it, at this step or a later one."""
        try:
            with files.open(path, "rb") as file, zipfile.ZipFile(file) as archive:
                name = next(it for it in archive.namelist() if it.endswith("/data.pkl"))
                structure = archive.read(name)
        except (OSError, zipfile.BadZipFile, StopIteration):
            return False
        pattern = re.escape(self.training) + r" step (\d+) ([0-9a-f]{32})"
        found = re.search(pattern.encode(), structure)
        return bool(found and int(found[1]) >= step and found[2].decode() != self.attempt)
