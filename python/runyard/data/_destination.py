"""An output folder, here or on S3, and its list of the files that runyard has written there."""

from __future__ import annotations

import contextlib
import fcntl
import json
import os
import re
import shutil
import socket
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any, NamedTuple

from .._errors import BadInput
from . import _files
from ._files import INCOMPLETE, S3
from ._store import draft_of, sync, token, write_whole

MANIFEST = ".runyard-files.json"
CLAIM = ".runyard-writer-"
S3_KEY_BYTES = 1024
# No other name is deleted, whatever a manifest says.
NAME = r"part-(\d+)-[0-9a-f]{16}\.(?:parquet|jsonl|csv)(?:\.gz|\.zst)?"
OURS = re.compile(rf"(?:[^/]*=[^/]*/)*{NAME}")
OUR_DRAFT = re.compile(
    rf"(.*/)?\.({NAME}|{re.escape(MANIFEST)}|{re.escape(INCOMPLETE)})\.[0-9a-f]{{16}}\.draft"
)


class Entry(NamedTuple):
    """One finished write."""

    job: str
    kind: str
    # The size of each, by its path in the folder.
    files: dict[str, int]
    # The key of the stage that computed its rows.
    origin: str = ""
    # DuckDB's type of each column of `partition_by`, which a folder's name cannot tell.
    keys: dict[str, str] = {}  # noqa: RUF012
    # Of CSV: `delim` and `header`.
    dialect: dict[str, Any] = {}  # noqa: RUF012


class Manifest(NamedTuple):
    writes: dict[str, Entry]
    # Files that are no part of the result: not yet, or no longer.
    discarded: dict[str, int]


class Destination:
    def __init__(self, location: str) -> None:
        self.location = location
        self.is_local = not location.startswith(S3)

    def real_location(self) -> str:
        return os.path.realpath(self.location) if self.is_local else self.location

    def check(self) -> None:
        """Before any work is done for it."""
        if self.is_local:
            path = Path(self.location)
            base = next(above for above in (path, *path.parents) if os.path.lexists(above))
            fault = "" if os.access(base, os.W_OK | os.X_OK) else f"you may not write to {base}"
            fault = fault if base.is_dir() else f"{base} is not a folder"
        else:
            from pyarrow.fs import FileType

            key = self.location.removeprefix(S3)
            try:
                fault = "it is a file" if _files.s3(key).get_file_info(key).is_file else ""
            except OSError as error:
                fault = str(error)
            # A policy for one prefix allows no question about the bucket.
            with contextlib.suppress(OSError):
                if _files.s3(key).get_file_info(key.partition("/")[0]).type == FileType.NotFound:
                    fault = "there is no such bucket"
        if fault:
            raise BadInput(f"cannot write to {self.location}: {fault}")

    def sizes(self) -> dict[str, int]:
        """Of its files, and of those in folders named KEY=VALUE."""
        from pyarrow.fs import FileSelector

        system, path = _files.file_system(self.location)
        found = system.get_file_info(FileSelector(path, allow_not_found=True))
        if any("=" in info.base_name and not info.is_file for info in found):
            found = system.get_file_info(FileSelector(path, recursive=True))
        sizes = {it.path[len(path) :].lstrip("/"): it.size for it in found if it.is_file}
        return {it: n for it, n in sizes.items() if all("=" in up for up in it.split("/")[:-1])}

    def manifest(self) -> Manifest:
        def ours(files: dict[str, int]) -> dict[str, int]:
            return {name: size for name, size in files.items() if OURS.fullmatch(name)}

        system, path = _files.file_system(f"{self.location}/{MANIFEST}")
        try:
            with system.open_input_stream(path) as file:
                listed = json.loads(file.read())
            if "writes" not in listed:  # Format 1 has only the files, of one write.
                return Manifest({"": Entry("", "parquet", ours(listed))}, {})
            entries = {
                key: Entry(
                    it["job"],
                    it["kind"],
                    ours(it["files"]),
                    it.get("origin", ""),
                    dict(it.get("keys", {})),
                    {k: it["dialect"][k] for k in ("delim", "header") if it.get("dialect")},
                )
                for key, it in listed["writes"].items()
            }
            return Manifest(entries, ours(listed["discarded"]))
        except (FileNotFoundError, ValueError, TypeError, KeyError, AttributeError):
            return Manifest({}, {})

    def dialects(self) -> dict[tuple[str, int], dict[str, Any]]:
        """Of the CSV files that runyard has written here or above, by their names and sizes."""
        found = {}
        for place in (self.location, *self._above()):
            with contextlib.suppress(OSError):  # A user may have rights to one partition alone.
                for entry in Destination(place).manifest().writes.values():
                    for name, size in entry.files.items():
                        found[name.rpartition("/")[2], size] = entry.dialect
        return found

    def holds(self, other: Destination) -> bool:
        """Whether that is this folder, or one of its folders named KEY=VALUE."""
        return self.real_location() in (other.real_location(), *other._above())

    def _above(self) -> Iterator[str]:
        above, _, name = self.real_location().rpartition("/")
        while "=" in name:
            yield above
            above, _, name = above.rpartition("/")

    def nested_writes(self, sizes: dict[str, int]) -> list[Entry]:
        """Those to a folder above or below, such as out and out/day=1, with their files here."""
        here = f"{self.real_location()}/"
        below = (here + it.rpartition("/")[0] for it in sizes if it.endswith(f"/{MANIFEST}"))
        found = []
        for place in (*self._above(), *below):
            try:
                manifest = Destination(place).manifest()
            except OSError:  # A user may have rights to one partition alone.
                continue
            for entry in (*manifest.writes.values(), Entry("", "", manifest.discarded)):
                paths = {f"{place}/{name}": size for name, size in entry.files.items()}
                own = {it[len(here) :]: n for it, n in paths.items() if it.startswith(here)}
                if files := dict(own.items() & sizes.items()):
                    found.append(entry._replace(files=files))
        return found

    def check_names(self, names: Iterable[str]) -> None:
        """A value of `partition_by` can be of any length."""
        for name in names:
            if self.is_local:
                longest = max(map(os.fsencode, name.split("/")), key=len)
                most = os.pathconf(self.location, "PC_NAME_MAX")
            else:
                longest, most = f"{self.location}/{name}".split("/", 3)[3].encode(), S3_KEY_BYTES
            if 0 < most < len(longest):
                fault = f"the name {name:.60}... has {len(longest)} bytes, and {most} are allowed"
                raise OSError(f"{fault}\n  help: give partition_by a column with shorter values")

    def record(self, manifest: Manifest) -> None:
        writes = {key: entry._asdict() for key, entry in manifest.writes.items()}
        listed = {"writes": writes, "discarded": manifest.discarded}
        self.write(MANIFEST, json.dumps(listed, indent=0).encode())

    @contextlib.contextmanager
    def locked(self) -> Iterator[None]:
        """Other jobs wait, where the file system has locks for folders."""
        with contextlib.ExitStack() as stack:
            if self.is_local:
                Path(self.location).mkdir(parents=True, exist_ok=True)
                folder = os.open(self.location, os.O_RDONLY)
                stack.callback(os.close, folder)
                with contextlib.suppress(OSError):
                    fcntl.flock(folder, fcntl.LOCK_EX)
            yield

    @contextlib.contextmanager
    def claimed(self) -> Iterator[str]:
        """No lock keeps out a job on another host, so the later one takes the earlier's claim.

        It reads the manifest only then, and so sees all that was recorded under that claim.
        """
        claim = CLAIM + token()
        self.write(claim, b"")
        try:
            for name in self.sizes():
                if name.startswith(CLAIM) and name != claim:
                    self.delete(name)
            yield claim
        finally:
            with contextlib.suppress(OSError):
                self.delete(claim)

    def has(self, name: str) -> bool:
        """It opens the file, since NFS may answer other questions from its cache."""
        system, path = _files.file_system(f"{self.location}/{name}")
        try:
            system.open_input_file(path).close()
        except FileNotFoundError:
            return False
        return True

    def write(self, name: str, data: bytes) -> None:
        if self.is_local:
            write_whole(Path(self.location, name), data)
            self.sync()
        else:
            system, path = _files.file_system(f"{self.location}/{name}")
            with system.open_output_stream(path) as file:
                file.write(data)

    def sync(self, names: Iterable[str] = ()) -> None:
        """A power cut then keeps the names that the folder has now, and these below it."""
        if self.is_local:
            for below in {Path(), *(up for name in names for up in Path(name).parents)}:
                sync(self.location / below)

    def delete(self, name: str) -> None:
        system, path = _files.file_system(f"{self.location}/{name}")
        with contextlib.suppress(FileNotFoundError):
            system.delete_file(path)
        for below in list(Path(name).parents)[:-1] if self.is_local else ():
            with contextlib.suppress(OSError):
                (self.location / below).rmdir()

    def link(self, source: str, name: str) -> bool:
        if not self.is_local:
            return False
        sync(Path(source))
        Path(self.location, name).parent.mkdir(parents=True, exist_ok=True)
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
