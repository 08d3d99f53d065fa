"""Puts a stage's Parquet files in their destination, in place of the last ones written there.

No file system replaces many files at once. So until the last is in place, the folder also has one
that no reader of Parquet gets past.
"""

from __future__ import annotations

import contextlib
import json
import os
import re
import shutil
import socket
import warnings
from pathlib import Path
from typing import TYPE_CHECKING, Any

from .._errors import BadInput
from . import _files
from ._errors import StepFailed
from ._files import INCOMPLETE, S3
from ._leaves import Result
from ._stages import Stage, Work
from ._store import draft_of, sync, write_whole

if TYPE_CHECKING:
    from ._stages import Submit

# The names and sizes of the files that are ours to delete.
MANIFEST = ".runyard-files.json"
OURS = re.compile(r"part-\d+-[0-9a-f]{16}\.parquet")
OUR_DRAFT = re.compile(
    rf"\.({OURS.pattern}|{re.escape(MANIFEST)}|{re.escape(INCOMPLETE)})\.[0-9a-f]{{16}}\.draft"
)
NOTICE = b"runyard has not finished writing this folder. Run its job again.\n"


class Destination:
    def __init__(self, location: str) -> None:
        self.location = location
        self.is_local = not location.startswith(S3)

    def check(self) -> None:
        """Before any work is done for it."""
        if self.is_local:
            path = Path(self.location)
            base = next(above for above in (path, *path.parents) if os.path.lexists(above))
            fault = "" if os.access(base, os.W_OK | os.X_OK) else f"you may not write to {base}"
            fault = fault if base.is_dir() else f"{base} is not a folder"
        else:
            from pyarrow.fs import FileType

            system, key = _files.file_system(self.location)
            try:
                bucket, own = system.get_file_info([key.partition("/")[0], key])
                fault = "it is a file" if own.is_file else ""
                fault = "there is no such bucket" if bucket.type == FileType.NotFound else fault
            except OSError as error:
                fault = str(error)
        if fault:
            raise BadInput(f"cannot write to {self.location}: {fault}")

    def sizes(self) -> dict[str, int]:
        from pyarrow.fs import FileSelector

        system, path = _files.file_system(self.location)
        found = system.get_file_info(FileSelector(path, allow_not_found=True))
        return {info.base_name: info.size for info in found if info.is_file}

    def manifest(self) -> dict[str, int]:
        system, path = _files.file_system(f"{self.location}/{MANIFEST}")
        try:
            with system.open_input_stream(path) as file:
                listed = dict(json.loads(file.read()))
        except (FileNotFoundError, ValueError, TypeError):
            return {}
        return {name: size for name, size in listed.items() if OURS.fullmatch(str(name))}

    def write(self, name: str, data: bytes) -> None:
        if self.is_local:
            Path(self.location).mkdir(parents=True, exist_ok=True)
            write_whole(Path(self.location, name), data)
            self.sync()
        else:
            system, path = _files.file_system(f"{self.location}/{name}")
            with system.open_output_stream(path) as file:
                file.write(data)

    def sync(self) -> None:
        """A power cut then keeps the names that the folder has now."""
        if self.is_local:
            sync(Path(self.location))

    def delete(self, name: str) -> None:
        system, path = _files.file_system(f"{self.location}/{name}")
        with contextlib.suppress(FileNotFoundError):
            system.delete_file(path)

    def link(self, source: str, name: str) -> bool:
        if not self.is_local:
            return False
        sync(Path(source))
        try:
            os.link(source, Path(self.location, name))
        except OSError:
            return False
        return True


def copy(source: str, location: str, name: str) -> None:
    """A task. The file appears whole, or not at all."""
    if location.startswith(S3):
        from pyarrow.fs import copy_files

        system, path = _files.file_system(f"{location}/{name}")
        copy_files(source, path, destination_filesystem=system)
        return
    if not Path(location, INCOMPLETE).exists():
        advice = "every node needs the folder at the same path; a container needs mounts=[...]"
        raise OSError(f"{socket.gethostname()} has no {location}\n  help: {advice}")
    draft = draft_of(Path(location, name))
    shutil.copyfile(source, draft)
    sync(draft)
    draft.replace(Path(location, name))


class Publish(Stage):
    def __init__(self, label: str, parts: Stage, location: str) -> None:
        super().__init__(label)
        self._parts, self.destination = [parts], Destination(location)

    def inputs(self) -> list[Stage]:
        return self._parts

    def content(self) -> object:
        return self._parts[0].key, self.destination.location

    def forget_inputs(self) -> None:
        self._parts = []

    def is_intact(self, result: Result) -> bool:
        ours = {output.path.rpartition("/")[2]: output.size for output in result.outputs}
        sizes = self.destination.sizes()
        is_whole = INCOMPLETE not in sizes and ours.items() <= sizes.items()
        return is_whole and self.destination.manifest() == ours

    def work(self, submit: Submit) -> Work:
        try:
            yield from self._replace(submit)
        except OSError as error:
            place = self.destination.location
            raise StepFailed(f"{self.label} cannot write to {place}: {error}") from error

    def _replace(self, submit: Submit) -> Work:
        made, folder = self._parts[0].result, self.destination
        assert made
        parts = {
            f"part-{index:05}-{output.token}.parquet": output
            for index, output in enumerate(made.outputs)
            if output.schema
        }
        old, new = folder.manifest(), {name: output.size for name, output in parts.items()}
        folder.write(INCOMPLETE, NOTICE)
        folder.write(MANIFEST, _json({**old, **new}))
        present = folder.sizes()
        yield [
            submit(
                copy,
                (output.path, folder.location, name),
                {},
                f"{self.label} failed on partition {index} of {len(parts)}",
            )
            for index, (name, output) in enumerate(parts.items())
            if present.get(name) != output.size and not folder.link(output.path, name)
        ]
        folder.sync()
        others = []
        for name, size in folder.sizes().items():
            if name not in new and (old.get(name) == size or OUR_DRAFT.fullmatch(name)):
                folder.delete(name)
            elif name not in new and name != INCOMPLETE and name.endswith(".parquet"):
                others.append(name)
        folder.write(MANIFEST, _json(new))
        folder.delete(INCOMPLETE)
        outputs = [it._replace(path=f"{folder.location}/{name}") for name, it in parts.items()]
        self.result = Result(outputs, made.schema)
        if others:
            warnings.warn(
                f"{folder.location} also has {len(others)} Parquet file(s) that runyard did not "
                f"write, such as {min(others)}; they are left as they are",
                stacklevel=1,
            )


def _json(value: Any) -> bytes:
    return json.dumps(value, indent=0).encode()
