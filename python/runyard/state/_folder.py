"""Reads the copies of kept state in an output folder, in any process."""

from __future__ import annotations

import json
import mmap
import os
import warnings
import zlib
from pathlib import Path
from typing import Any

from .._errors import BadInput
from ._format import Part, transform
from ._session import read_ranks
from ._tensors import Stored

FORMAT = 1


def load_state(output_dir: str | os.PathLike[str], role: str | None = None) -> dict[str, Any]:
    """The state dict of each object that a run has kept, by name, with whole tensors on the CPU.

    It reads pickles, so use it only on runs that you trust.
    """
    root = Path(output_dir, "kept-state")
    roles = sorted(path.name for path in root.glob("*") if path.is_dir())
    if role is None and len(roles) > 1:
        raise BadInput(f"several roles have kept state in {root}; give one of {roles} as `role`")
    copies, errors = [], []
    for folder in root.joinpath(role or "".join(roles)).glob("step-*"):
        try:
            copies.append((_manifest(folder), folder))
        except (OSError, ValueError) as error:
            errors.append(f"{folder}: {error}")
    copies.sort(key=lambda copy: (_is_finite(copy[0]), _age(copy[0])), reverse=True)
    for manifest, folder in copies:
        try:
            parts = [_part(folder, file) for file in manifest["files"]]
        except (OSError, ValueError) as error:
            errors.append(str(error))
            continue
        newer = (it for it, _ in copies if _age(it) > _age(manifest) and not _is_finite(it))
        errors += [f"step {it['step']} has NaN in its weights" for it in newer]
        if errors:
            warnings.warn(f"loading step {manifest['step']}: {'; '.join(errors)}", stacklevel=2)
        states: dict[str, Any] = transform(read_ranks(parts, 0)["objects"], _whole)
        return states
    reason = "; ".join(errors) or "give the output folder of a run that uses runyard.steps or keep"
    raise BadInput(f"there is no whole kept state in {root}: {reason}")


def _manifest(folder: Path) -> dict[str, Any]:
    manifest: dict[str, Any] = json.loads(folder.joinpath("manifest.json").read_bytes())
    if manifest.get("format") != FORMAT:
        raise ValueError(f"it has format {manifest.get('format')}, which takes a newer runyard")
    return manifest


def _is_finite(manifest: dict[str, Any]) -> bool:
    return not any(file["has_nan"] for file in manifest["files"])


def _age(manifest: dict[str, Any]) -> tuple[list[int], list[int]]:
    return manifest["version"]["position"], manifest["version"]["lineage"]


def _part(folder: Path, entry: dict[str, Any]) -> Part:
    with folder.joinpath(entry["name"]).open("rb") as file:
        buffer = mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_COPY)
    if (len(buffer), zlib.crc32(buffer)) != (entry["bytes"], entry["crc32"]):
        raise ValueError(f"{file.name} is damaged")
    return Part(buffer)


def _whole(_: object, value: Any) -> Any:
    if not isinstance(value, Stored):
        return value
    value.device = "cpu"
    return value.make(None)
