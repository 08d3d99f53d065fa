"""Puts a stage's files in their destination, beside those of other writes or in their place.

No file system changes many files at once. So until the last is in place, the folder also has one
that no reader gets past, and its manifest always says which files are the result.
"""

from __future__ import annotations

import contextlib
import glob
import re
import sys
from concurrent.futures import BrokenExecutor, Future
from pathlib import Path
from typing import TYPE_CHECKING, Any, NoReturn

from .._errors import BadInput
from . import _arrow, _engine, _hive
from ._destination import MANIFEST, OUR_DRAFT, OURS, Destination, Entry, Manifest, copy
from ._engine import Query
from ._errors import StepFailed
from ._files import INCOMPLETE, S3
from ._scans import Result, Stored
from ._sources import star_of_written
from ._sql import identifier, literal
from ._stages import Stage, Work
from ._writers import Layout

if TYPE_CHECKING:
    from ._stages import Submit
    from ._task import Task

MODES = (None, "append", "overwrite")
NOTICE = b"runyard has not finished writing this folder. Run its job again.\n"
MARKER = INCOMPLETE.removesuffix(".parquet")
DATA = {"parquet": "parquet|pq|parq", "json": "json|jsonl|ndjson", "csv": "csv|tsv"}
EARLIER_RUN = "holds rows that this job wrote"
REPLACE_OR_ADD = (
    'give its first write mode="overwrite" to replace all of its rows; to add to them, leave out '
    'the writes that are done, and give another job_name and mode="append"'
)


class Overtaken(OSError):
    """Another job has begun to write to the same folder."""


class Delivery:
    """One call of a `write_` method."""

    # The same for this call in each run of a named job. It is set before anything is computed.
    key = ""

    def __init__(
        self, location: str, layout: Layout, mode: str | None, job: str, made: set[str]
    ) -> None:
        """`made` has the keys of the writes that this run has made or found made, and is shared."""
        self.folder, self.layout, self.mode = Destination(location), layout, mode
        self.job, self.made = job, made

    def others(self, manifest: Manifest, sizes: dict[str, int]) -> list[str]:
        """Files that a reader would take for a part of the result, and that no write has listed."""
        nested = (it for it in self.folder.nested_writes(sizes) if it.job == self.job)
        listed = {name for entry in (*manifest.writes.values(), *nested) for name in entry.files}
        pattern = rf"(.*/)?[^._/][^/]*\.({DATA[self.layout.format]})(\.\w+)?"
        found = (name for name in sizes if re.fullmatch(pattern, name, re.IGNORECASE))
        known = {*listed, *manifest.discarded}
        return [name for name in found if name not in known and not name.startswith(MARKER)]

    def replaced(self, sizes: dict[str, int]) -> dict[str, int]:
        """The files that it deletes, of those that the folder's own manifest does not list."""
        nested = self.folder.nested_writes(sizes) if self.mode == "overwrite" else []
        return {name: size for entry in nested for name, size in entry.files.items()}

    def check(self, planned: set[str]) -> None:
        """Raises if it would mix its rows with others unasked. `planned` are computed with it."""
        manifest, sizes = self.folder.manifest(), self.folder.sizes()
        if self.mode == "overwrite":
            if strangers := set(self.others(manifest, sizes)) - self.replaced(sizes).keys():
                fault = f"has files of rows that runyard did not write, such as {min(strangers)}"
                self._refuse(fault, "it deletes only its own; remove them, or give another folder")
            return
        both = 'give mode="overwrite" to replace that, or mode="append" to add to it'
        for key, entry in manifest.writes.items():
            if not sizes.keys() & entry.files.keys() or key == self.key:
                continue
            if entry.job != self.job and self.mode is None:
                self._refuse("holds an earlier job's result", both)
            is_repeated = self.key in manifest.writes or key in self.made or key in planned
            if entry.job == self.job and not is_repeated:
                fault = f"{EARLIER_RUN} by other steps in an earlier run, or from other files"
                self._refuse(f"{fault}, as of a folder that was overwritten since", REPLACE_OR_ADD)
            if entry.kind != self.layout.kind() and (entry.job != self.job or key in self.made):
                advice = 'give another folder, or mode="overwrite"'
                self._refuse(f"holds {entry.kind}, and this is {self.layout.kind()}", advice)
        if self.mode is None and (others := self.others(manifest, sizes)):
            advice = 'give another folder, or mode="append" to add to it'
            advice = both if self.folder.nested_writes(sizes) else advice
            self._refuse(f"holds an earlier job's result, such as {min(others)}", advice)

    def check_origin(self, origin: str) -> None:
        """Other code or input may be a correction of an earlier run's write, or the next batch."""
        if self.mode == "overwrite" or self.key in self.made:
            return
        entry = self.folder.manifest().writes.get(self.key)
        if entry and entry.origin != origin and self.folder.sizes().keys() & entry.files.keys():
            fault = f"{EARLIER_RUN} in an earlier run, with other code, variables or input"
            fault += ", or other options"
            self._refuse(fault, REPLACE_OR_ADD)

    def _refuse(self, fault: str, advice: str) -> NoReturn:
        raise BadInput(f"{self.folder.location} {fault}\n  help: {advice}")


class Publish(Stage):
    def __init__(self, label: str, parts: Stage, delivery: Delivery) -> None:
        super().__init__(label)
        self._inputs, self.delivery, self.destination = [parts], delivery, delivery.folder

    def inputs(self) -> list[Stage]:
        return self._inputs

    def follow(self, other: Stage) -> None:
        self._inputs.append(other)

    def origin(self) -> str:
        return self._inputs[0].key

    def content(self) -> object:
        replaces = self.delivery.mode == "overwrite"
        return self.origin(), self.destination.location, self.delivery.key, replaces

    def forget_inputs(self) -> None:
        self._inputs = []
        self.delivery.made.add(self.delivery.key)

    def say_reused(self, count: int) -> None:
        files = f"the files of {self.label} in {self.destination.location}"
        sys.stderr.write(f"runyard: keeping {files} from an earlier run\n")

    def is_intact(self, result: Result) -> bool:
        folder, delivery = self.destination, self.delivery
        ours = {output.path[len(folder.location) + 1 :]: output.size for output in result.outputs}
        sizes, writes = folder.sizes(), folder.manifest().writes
        earlier = (it.files for key, it in writes.items() if key in delivery.made - {delivery.key})
        if delivery.key not in writes or (delivery.mode == "overwrite" and any(earlier)):
            return False
        is_whole = INCOMPLETE not in sizes and ours.items() <= sizes.items()
        return is_whole and writes[delivery.key].files == ours and not delivery.replaced(sizes)

    def work(self, submit: Submit) -> Work:
        try:
            with self.destination.locked(), self.destination.claimed() as claim:
                # Another job may have written there meanwhile.
                self.delivery.check(set(self.destination.manifest().writes))
                yield from self._publish(submit, claim)
        except OSError as error:
            place = self.destination.location
            raise StepFailed(f"{self.label} cannot write to {place}: {error}") from error

    def _check_alone(self, claim: str) -> None:
        """A job that has taken it takes unfinished files for remains."""
        if not self.destination.has(claim):
            raise Overtaken("another job is writing there\n  help: write again when it has ended")

    def _publish(self, submit: Submit, claim: str) -> Work:
        made, folder, delivery = self._inputs[0].result, self.destination, self.delivery
        assert made
        old, present = folder.manifest(), folder.sizes()
        kept = {key: entry for key, entry in old.writes.items() if key != delivery.key}
        if delivery.mode == "overwrite":
            # When this job is resumed, it must know the writes that it has made before.
            kept = {
                key: it._replace(files={}) for key, it in kept.items() if it.job == delivery.job
            }
        staying = {name for entry in kept.values() for name in entry.files}
        numbers = [int(found[1]) for found in map(OURS.fullmatch, staying) if found]
        pieces = [(output, piece) for output in made.outputs for piece in output.pieces]
        if delivery.layout.partition_by:
            pieces = [it for it in pieces if it[1].rows] or pieces[: not staying]
        parts = {
            f"{piece.folder}part-{number:05}-{output.token}{delivery.layout.suffix()}": (
                output._replace(
                    path=str(Path(output.path).with_name(piece.name)),
                    size=piece.size,
                    rows=piece.rows,
                    pieces=(piece,),
                )
            )
            for number, (output, piece) in enumerate(pieces, max(numbers, default=-1) + 1)
        }
        new = {name: output.size for name, output in parts.items()}
        # The second matches the patterns by which JSON or CSV is read.
        markers = {INCOMPLETE, MARKER + delivery.layout.suffix()}
        folder.check_names(new)
        listed = {name: size for entry in old.writes.values() for name, size in entry.files.items()}
        arriving = {name: size for name, size in new.items() if name not in listed}
        keys = dict(key for _, piece in pieces for key in piece.keys)
        layout = delivery.layout
        entry = Entry(delivery.job, layout.kind(), new, self.origin(), keys, layout.dialect)
        writes = {**kept, delivery.key: entry}
        leaving = {**old.discarded, **listed, **delivery.replaced(present)}
        leaving = {it: size for it, size in leaving.items() if it not in new and it not in staying}
        calls: list[Future[Any]] = []
        has_replaced = False
        try:
            self._check_alone(claim)
            for marker in markers:
                folder.write(marker, NOTICE)
            folder.record(Manifest(old.writes, {**old.discarded, **arriving}))
            to_copy = {
                name
                for name, output in parts.items()
                if present.get(name) != output.size and not folder.link(output.path, name)
            }
            for index, (name, output) in enumerate(parts.items()):
                if name in to_copy:
                    failure = f"{self.label} failed on file {index} of {len(parts)}"
                    calls.append(submit(copy, (output.path, folder.location, name), {}, failure))
            yield calls
            folder.sync(new)
            self._check_alone(claim)
            has_replaced = delivery.mode == "overwrite"
            folder.record(Manifest(writes, leaving))
            self._check_alone(claim)
        except (OSError, GeneratorExit) as error:
            if isinstance(error, Overtaken):
                markers = set()  # They are the other job's now.
            if not has_replaced and all(map(_has_stopped, calls)):
                with contextlib.suppress(OSError):  # The markers then stay, as they should.
                    added = folder.sizes().keys() - present.keys()
                    for name in (it for it in (*new, *markers) if it in added):
                        folder.delete(name)
            raise
        for name, size in present.items():
            if leaving.get(name) == size or OUR_DRAFT.fullmatch(name):
                folder.delete(name)
        outputs = [it._replace(path=f"{folder.location}/{name}") for name, it in parts.items()]
        self.result = Result(outputs, made.schema)
        if not folder.has(claim):  # The job that has it does the rest.
            return
        if leaving:
            folder.record(Manifest(writes, {}))
        markers.update(name for name in present if name.startswith(MARKER))
        if delivery.mode == "overwrite":
            markers.update(
                it for it in present if f"/{MARKER}" in it or it.endswith(f"/{MANIFEST}")
            )
        for marker in sorted(markers, key=lambda name: name == INCOMPLETE):
            folder.delete(marker)


def _has_stopped(call: Future[Any]) -> bool:
    """A node that was cut off may still be copying."""
    return call.cancelled() or (call.done() and not isinstance(call.exception(), BrokenExecutor))


class Written(Stored):
    """The files that a write has made. Only those of Parquet can be read as a frame."""

    def __init__(self, stage: Stage) -> None:
        self.stage = stage

    def view(self, task: Task, query: Query, index: int) -> str:
        outputs = self.result.outputs
        if not outputs:
            return query.scan(_arrow.UNKNOWN, lambda: iter(()))
        with task.blame(self.label):
            if outputs[0].path.startswith(S3):
                _engine.reach_s3(task.database())
            paths = literal([glob.escape(output.path) for output in outputs])
            how = f"union_by_name = true, hive_partitioning = false, filename = '{_hive.FILE}'"
            columns = [star_of_written([it.path for it in outputs], f"* exclude ({_hive.FILE})")]
            for name, kind in outputs[0].pieces[0].keys:
                text = _hive.text_in_sql(name, outputs[0].path)
                columns.append(f"{text}::{kind} as {identifier(name)}")
            return query.view(f"select {', '.join(columns)} from read_parquet({paths}, {how})")
