#!/usr/bin/env python3
"""Times `runyard map` beside xargs and HyperQueue, and the scheduler with simulated nodes.

--python needs hyperqueue, which runs in a network namespace of its own. The simulation needs cargo.
"""

from __future__ import annotations

import json
import os
import shutil
import subprocess
import sys
from pathlib import Path

import measure
from measure import Bench, Row, Target

TASKS = 5_000
# Its server and worker are up, and its job is built, before the clock starts. It keeps no output.
HYPERQUEUE = """
import sys, time
from hyperqueue import Job, LocalCluster
from hyperqueue.cluster import WorkerConfig
program, count, cpus = sys.argv[1], int(sys.argv[2]), int(sys.argv[3])
def job(count):
    job = Job()
    for item in range(count): job.program([program, str(item)], stdout=None, stderr=None)
    return job
with LocalCluster(worker_config=WorkerConfig(cores=cpus)) as cluster:
    client = cluster.client()
    assert client.wait_for_jobs([client.submit(job(1))])
    submitted, began = client.submit(job(count)), time.perf_counter()
    assert client.wait_for_jobs([submitted])
    print("seconds", time.perf_counter() - began)
"""


def commands(bench: Bench) -> list[Row]:
    true, cpus = str(shutil.which("true")), str(len(os.sched_getaffinity(0)))
    items = bench.script("items", "".join(f"{item}\n" for item in range(TASKS)))
    script = bench.script("hq.py", HYPERQUEUE)

    def runyard() -> float:
        seconds = bench.time([bench.runyard, "map", "--lines", items, true, "{}"])
        measure.expect("tasks", bench.status("last")["tasks"]["succeeded"], TASKS)
        return seconds

    def xargs() -> float:
        return bench.time(["xargs", "-a", items, "-P", cpus, "-n", "1", true])

    def hyperqueue() -> float:
        bench.time([*measure.offline(), bench.python, script, true, str(TASKS), cpus])
        return float(bench.stdout.read_text().rpartition("seconds ")[2].split()[0])

    ours, by_xargs, by_hyperqueue = measure.interleave(5, runyard, xargs, hyperqueue)
    name = f"{TASKS:,} empty commands"
    return [
        Row(name, "s", ours, "`xargs -P`", by_xargs, Target("speedup", 1)),
        Row(name, "s", ours, "HyperQueue", by_hyperqueue, Target("speedup", 1.5)),
    ]


def simulated(_: Bench) -> list[Row]:
    command = ["cargo", "bench", "--quiet", "-p", "runyard-tasks", "--bench", "simulated"]
    printed = subprocess.check_output(command, cwd=Path(__file__).parent, text=True)
    figures = json.loads(printed.splitlines()[-1])
    million, tenth, size = figures["million"], figures["tenth"], figures["bytes_per_task"]
    name = "1,000,000 dispatches to 1,000 simulated nodes"
    return [
        Row(name, "s", million, "none", 0, Target("figure", 2)),
        Row(name, "s", million, "100,000", tenth, Target("ratio", 12)),
        Row("Memory for a waiting task", "B", size, "none", 0, Target("figure", 200)),
    ]


if __name__ == "__main__":
    args = measure.parser(__doc__).parse_args()
    sys.exit(measure.report(args, {"commands": commands, "simulated": simulated}))
