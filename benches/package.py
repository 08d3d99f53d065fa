#!/usr/bin/env python3
"""Times `import runyard`, and the calls that a worker makes at each step, in a real worker."""

from __future__ import annotations

import statistics
import sys

import measure
from measure import Bench, Row, Target

# The agent's copy has no bytecode yet, which is the slowest case.
WORKER = """
import time, timeit
started = time.perf_counter()
from runyard import heartbeat, log
imported = time.perf_counter()
import subprocess
peer = time.perf_counter() - imported
def each(call):
    return timeit.timeit(call, number=2000) / 2000 * 1e6
def by_hand():
    with open("metrics", "a") as file:
        print(json.dumps({"step": 1, "loss": 0.3}), file=file)
import json, pathlib
steps = heartbeat, pathlib.Path("beat").touch, lambda: log(step=1, loss=0.3), by_hand
print((imported - started) * 1e3, peer * 1e3, *map(each, steps))
"""


def in_a_worker(bench: Bench) -> list[Row]:
    script = bench.script("worker.py", WORKER)
    samples = [map(float, bench.call("run", "-b", "local", script).split()) for _ in range(15)]
    imported, peer, beat, touch, log, by_hand = map(statistics.median, zip(*samples))
    return [
        Row("`import runyard`", "ms", imported, "import subprocess", peer, Target("figure", 30)),
        Row("`heartbeat()`", "µs", beat, "Path.touch", touch, Target("figure", 20)),
        Row("`log()`", "µs", log, "append to a file", by_hand, Target("figure", 100)),
    ]


if __name__ == "__main__":
    sys.exit(measure.report(measure.parser(__doc__).parse_args(), {"package": in_a_worker}))
