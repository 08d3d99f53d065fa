"""Shows how far a computation is: as a bar on a terminal, and elsewhere as a line now and then."""

from __future__ import annotations

import shutil
import sys
import time
from collections.abc import Sequence

# Without a terminal, the seconds between two lines.
LINE_PERIOD = 30
WIDTH = 20


class Progress:
    PERIOD = 0.2

    def __init__(self, is_wanted: bool | None, tasks: Sequence[int]) -> None:
        self._is_shown, self._total, self._stages = is_wanted is not False, sum(tasks), len(tasks)
        self._is_bar = bool(is_wanted) or sys.stderr.isatty() or "ipykernel" in sys.modules
        self._done = self._begun = self._drawn_width = 0
        self._label = ""
        self._started = time.monotonic()
        # Unless it was asked for, a short computation shows nothing.
        self._due = self._started + (0 if is_wanted else 1 if self._is_bar else LINE_PERIOD)

    def __enter__(self) -> None:
        pass

    def __exit__(self, *_: object) -> None:
        if self._drawn_width:
            self._due = 0
            self.draw()
            print(file=sys.stderr, flush=True)

    def begin(self, label: str) -> None:
        self._begun, self._label = self._begun + 1, label
        self.draw()

    def count(self, tasks: int) -> None:
        self._done += tasks
        self.draw()

    def draw(self) -> None:
        now = time.monotonic()
        if not self._is_shown or not self._total or now < self._due:
            return
        self._due = now + (self.PERIOD if self._is_bar else LINE_PERIOD)
        minutes, seconds = divmod(int(now - self._started), 60)
        text = (
            f"{self._done} of {self._total} tasks, {minutes}:{seconds:02}, "
            f"stage {self._begun} of {self._stages}: {self._label}"
        )
        if not self._is_bar:
            print(f"runyard: {text}", file=sys.stderr, flush=True)
            return
        bar = ("#" * (WIDTH * self._done // self._total)).ljust(WIDTH, ".")
        line = f"[{bar}] {text}"[: shutil.get_terminal_size().columns - 1]
        print(f"\r{line.ljust(self._drawn_width)}", end="", file=sys.stderr, flush=True)
        self._drawn_width = len(line)
