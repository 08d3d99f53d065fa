"""A named job's writes to folders that it has read.

When the job is resumed, the same reads find those writes' rows in place of its input.
"""

from __future__ import annotations

import os
from collections.abc import Iterable, Iterator
from pathlib import Path

from .._errors import BadInput
from ._destination import Destination
from ._files import S3, File
from ._publish import Delivery
from ._store import sync, write_whole

PREFIX = "rewrite-"


class Rewrites:
    def __init__(self, folder: Path) -> None:
        """`folder` is the job's."""
        self._folder = folder
        # Of the files that this run has read. A name that runyard gives is unique.
        self._names: set[str] = set()
        self._places: set[str] = set()

    def note_read(self, files: Iterable[File]) -> None:
        parts = [file.path.rpartition("/") for file in files]
        self._names.update(name for _, _, name in parts)
        for above in {above for above, _, _ in parts}:
            self._places.add(above if above.startswith(S3) else os.path.realpath(above))

    def admit(self, delivery: Delivery) -> None:
        """Raises if it would apply a finished write again, or undo one."""
        place = delivery.folder.real_location()
        for location, names in self._ahead(delivery.made):
            if delivery.mode == "overwrite":
                is_repeated = bool(names & self._names)
            else:
                own = delivery.folder.manifest().writes.get(delivery.key)
                is_repeated = not own.files if own else bool(names & self._names)
                is_repeated = is_repeated and location == place
            if is_repeated:
                raise BadInput(
                    f"an earlier run of this job has read {location} and then written to it, so "
                    f"this write to {place} may apply its steps twice\n  help: leave out the "
                    "writes that are done, or give another job_name to start from the present rows"
                )
        if any(f"{it}/".startswith(f"{place}/") for it in self._places):
            write_whole(self._folder / f"{PREFIX}{delivery.key}", os.fsencode(place))
            sync(self._folder)

    def names_ahead(self, made: set[str]) -> set[str]:
        return {name for _, names in self._ahead(made) for name in names}

    def _ahead(self, made: set[str]) -> Iterator[tuple[str, set[str]]]:
        """The folder and the files' names of each finished one that this run has not come to."""
        for note in self._folder.glob(f"{PREFIX}*"):
            if (key := note.name.removeprefix(PREFIX)) not in made:
                location = os.fsdecode(note.read_bytes())
                entry = Destination(location).manifest().writes.get(key)
                if entry and entry.files:
                    yield location, {name.rpartition("/")[2] for name in entry.files}
