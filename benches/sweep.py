#!/usr/bin/env python3
"""Times a sweep of 1,000 points until Slurm has them all, beside one bare job array.

It needs a cluster that shares this machine's temporary folder. The jobs are held, and cancelled.
On the testbed, run it under `testbed/slurm.sh exec login`.
"""

from __future__ import annotations

import itertools
import subprocess
import sys
import time

import measure
from measure import Bench, Command, Row, Target

POINTS = 1_000
# A project of 5 MB, so that a snapshot for each point would show.
FILES, FILE_BYTES = 500, 10_000


def queued(name: str) -> list[str]:
    listing = ["squeue", "--me", "--noheader", "--array", "--format=%j"]
    jobs = subprocess.check_output(listing, text=True).split()
    return [job for job in jobs if job.startswith(name)]


def submission(bench: Bench, repetitions: int) -> list[Row]:
    project, names = bench.hello_project(), (f"bench{number}x" for number in itertools.count())
    for number in range(FILES):
        (project / f"module{number}.py").write_text("#" * FILE_BYTES)

    def timed(name: str, command: Command) -> float:
        started = time.perf_counter()
        subprocess.run(command, cwd=project, env=bench.env, check=True, capture_output=True)
        seconds = time.perf_counter() - started
        jobs = queued(name)
        for job in set(jobs):
            subprocess.run(["scancel", "--me", f"--name={job}"], check=True)
        measure.expect("jobs in the queue", len(jobs), POINTS)
        return seconds

    def sweep() -> float:
        name, values = next(names), ",".join(map(str, range(POINTS)))
        flags = ["-d", "-b", "slurm", "-o", "flags=--hold", "--name", name, "--grid", f"i={values}"]
        return timed(name, [bench.runyard, "sweep", *flags, "hello.py", "{i}"])

    def by_hand() -> float:
        name = next(names)
        flags = ["--hold", f"--job-name={name}", f"--array=0-{POINTS - 1}"]
        return timed(name, ["sbatch", *flags, "--wrap=python3 hello.py $SLURM_ARRAY_TASK_ID"])

    figure, peer = measure.interleave(repetitions, sweep, by_hand)
    name = f"{POINTS:,} points reach Slurm"
    return [Row(name, "s", figure, "bare `sbatch --array`", peer, Target("figure", 5))]


def main() -> int:
    parser = measure.parser(__doc__)
    parser.add_argument("--repetitions", type=int, default=3, metavar="N")
    args = parser.parse_args()
    return measure.report(args, {"sweep": lambda bench: submission(bench, args.repetitions)})


if __name__ == "__main__":
    sys.exit(main())
