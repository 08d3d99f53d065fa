"""CSV files as a source. Each may have its own dialect, and its own order of columns."""

from __future__ import annotations

import functools
import itertools
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any

from .._errors import BadInput
from . import _csv_layout
from ._csv_layout import Layout
from ._files import File
from ._sources import BY_NAME, FILES_AT_ONCE, TextFiles
from ._sql import no_rows


class CsvFiles(TextFiles):
    function, suffixes = "read_csv", (".csv", ".tsv")

    def _look_inside(self) -> None:
        super()._look_inside()
        kinds = self.given.get("columns", {}).values()
        if any(kind.lower().startswith(("date", "timestamp")) for kind in kinds):
            with self.connect() as database:
                for file in self.files:
                    _csv_layout.check_dates(database, file, self.given)

    def _infer(self, files: list[File]) -> None:
        with self.connect() as database, ThreadPoolExecutor(FILES_AT_ONCE) as threads:
            describe = functools.partial(self._describe_in, database, hive_partitioning=False)

            def examine(file: File) -> tuple[Layout, dict[str, str]]:
                layout = _csv_layout.find(database.cursor(), file, self.given)
                return layout, describe([file], **layout)

            self.found = dict(zip(files, threads.map(examine, files)))
            self.types = self.found[files[0]][1]
            for file, (_, columns) in self.found.items():
                if (odd := set(columns) ^ set(self.types)) and not self.given.get("union_by_name"):
                    both = f"{file.path} and {files[0].path}"
                    raise BadInput(f"only one of {both} has the column {min(odd)!r}{BY_NAME}")
            if any(columns != self.types for _, columns in self.found.values()):
                self.types = self._common_types(database)

    def _common_types(self, database: Any) -> dict[str, str]:
        """Of files that DuckDB reads together, one with no values has no say in a column's type."""
        alike: dict[tuple[Any, ...], list[File]] = {}
        for file, (layout, _) in self.found.items():
            alike.setdefault(tuple(layout.items()), []).append(file)
        by_name = {"union_by_name": True, "hive_partitioning": False}
        each = (
            self._describe_in(database, it, **dict(how), **by_name) for how, it in alike.items()
        )
        relation = database.sql(" union all by name ".join(f"({no_rows(it)})" for it in each))
        return dict(zip(relation.columns, map(str, relation.types)))

    def call(self, files: Sequence[File], **more: Any) -> str:
        if "columns" in self.given and not any(file.size for file in files):
            more["auto_detect"] = False  # It would miss the columns in an empty file.
        return super().call(files, **more)

    def _has_header(self, file: File, cursor: Any) -> bool:
        """smallpond expects none, and DuckDB would guess one in any file of text."""
        names = list(self.given["columns"])
        as_text = self.call([file], header=False, columns=dict.fromkeys(names, "varchar"))
        first = cursor.sql(f"from {as_text} limit 1").fetchall()
        words = [str(word).strip().lower() for row in first for word in row[: len(names)]]
        return words == [name.lower() for name in names]

    def selects(self, files: Sequence[File], cursor: Any) -> list[str]:
        if "columns" in self.given:
            files = [file for file in files if file.size] or files
            if "header" in self.given:
                return super().selects(files, cursor)
            runs = itertools.groupby(files, lambda file: self._has_header(file, cursor))
            return [f"from {self.call(list(run), header=header)}" for header, run in runs]
        found = ((file, *self.found[file]) for file in files if file in self.found)
        return [
            f"from {self.call([file], **layout, types={it: self.types[it] for it in columns})}"
            for file, layout, columns in found
        ]

    def template(self) -> str | None:
        if "columns" in self.given:
            return None
        return no_rows({**self.types, **self.settings.get("hive_types", {})})
