#!/usr/bin/env python3
"""Times empty commands beside `xargs -P` and HyperQueue, and the scheduler with simulated nodes.

HyperQueue is the `hyperqueue` package of --hyperqueue-python. It runs in a network namespace of its
own, which takes `unshare` and `ip`. The simulation takes cargo.
"""

from __future__ import annotations

import json
import os
import subprocess
import sys
from pathlib import Path

import measure
from measure import Bench, BenchError, Row, Target

CORES = len(os.sched_getaffinity(0))

# Its server and worker are up, and its job is built, before the clock starts. It keeps no output.
HYPERQUEUE = """
import sys, time
from hyperqueue import Job
from hyperqueue.cluster import LocalCluster, WorkerConfig

def job(tasks):
    job = Job()
    for item in range(tasks):
        job.program(["true", str(item)], stdout=None, stderr=None)
    return job

with LocalCluster(worker_config=WorkerConfig(cores=int(sys.argv[2]))) as cluster:
    client, timed = cluster.client(), job(int(sys.argv[1]))
    client.wait_for_jobs([client.submit(job(1))])
    started = time.perf_counter()
    client.wait_for_jobs([client.submit(timed)])
    print(time.perf_counter() - started)
"""


def empty_commands(bench: Bench, tasks: int, repetitions: int, peer_python: str) -> list[Row]:
    items = bench.script("items", "".join(f"{item}\n" for item in range(tasks)))
    script = bench.script("peer.py", HYPERQUEUE)

    def runyard() -> float:
        seconds = bench.time([bench.runyard, "map", "--lines", items, "true", "{}"])
        measure.expect("tasks that succeeded", bench.status("last")["tasks"]["succeeded"], tasks)
        return seconds

    def xargs() -> float:
        return bench.time(["xargs", "-a", items, "-P", str(CORES), "-n", "1", "true"])

    def hyperqueue() -> float:
        bench.time([*measure.offline(), peer_python, script, str(tasks), str(CORES)])
        return float(bench.stdout.read_text())

    figure, by_xargs, by_hyperqueue = measure.interleave(repetitions, runyard, xargs, hyperqueue)
    name = f"{tasks:,} empty commands, {CORES} at a time"
    return [
        Row(name, "s", figure, "`xargs -P`", by_xargs, Target("ratio", 1)),
        Row(name, "s", figure, "HyperQueue", by_hyperqueue, Target("speedup", 1.5)),
    ]


def simulation(_: Bench) -> list[Row]:
    command = ["cargo", "bench", "--quiet", "--package", "runyard-tasks", "--bench", "simulated"]
    printed = subprocess.check_output(command, cwd=Path(__file__).parent, text=True)
    try:
        figures = json.loads(printed.splitlines()[-1])
    except (IndexError, ValueError) as error:
        raise BenchError(f"the simulation printed no figures:\n{printed}") from error
    large, small, size = figures["million"], figures["tenth"], figures["bytes_per_task"]
    name = "Scheduling a million tasks on 1,000 simulated nodes"
    return [
        Row(name, "s", large, "500,000 a second", 2, Target("ratio", 1)),
        Row(name, "s", large, "a tenth of the tasks", small, Target("ratio", 12)),
        Row(
            "The scheduler's memory for a waiting task",
            "B",
            size,
            "the limit",
            200,
            Target("figure", 200),
        ),
    ]


def main() -> int:
    parser = measure.parser(__doc__)
    parser.add_argument("--hyperqueue-python", default=sys.executable, metavar="PATH")
    parser.add_argument("--tasks", type=int, default=10_000, metavar="N")
    parser.add_argument("--repetitions", type=int, default=5, metavar="N")
    args = parser.parse_args()
    benchmarks = {
        "empty commands": lambda bench: empty_commands(
            bench, args.tasks, args.repetitions, args.hyperqueue_python
        ),
        "the scheduler": simulation,
    }
    return measure.report(args, benchmarks)


if __name__ == "__main__":
    sys.exit(main())
