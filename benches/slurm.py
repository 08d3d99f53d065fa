#!/usr/bin/env python3
"""Times a two-node job on Slurm, from the command to its first line, beside sbatch and TorchX.

It needs an idle cluster that shares this machine's temporary folder. With --torchx, the Python must
have torch. On the testbed, run it under `testbed/slurm.sh exec login`.
"""

from __future__ import annotations

import subprocess
import sys
import time
from collections.abc import Callable
from pathlib import Path

import measure
from measure import Bench, BenchError, Command, Row, Target

NODES = 2
BY_HAND = """#!/bin/sh
#SBATCH --nodes=2
#SBATCH --ntasks-per-node=1
export MASTER_ADDR=$(hostname) MASTER_PORT=29500 WORLD_SIZE=2
srun sh -c 'RANK=$SLURM_PROCID exec python3 -u hello.py'
"""


def first_line_in_files(bench: Bench, project: Path, command: Command) -> float:
    """Seconds until a worker's line is in one of Slurm's output files."""

    def has_line() -> bool:
        return any(b"rank " in path.read_bytes() for path in project.glob("slurm-*.out"))

    started = time.perf_counter()
    subprocess.run(command, cwd=project, env=bench.env, check=True, capture_output=True)
    while not has_line():
        if time.perf_counter() - started > measure.TIMEOUT:
            raise BenchError(f"no line came from {command[0]}")
        time.sleep(0.002)
    seconds = time.perf_counter() - started
    measure.wait_until("the queue to empty", is_idle)
    for path in project.glob("slurm-*"):
        path.unlink()
    return seconds


def is_idle() -> bool:
    return not subprocess.check_output(["squeue", "--me", "--noheader"]).strip()


def startup(bench: Bench, torchx: Path | None, repetitions: int) -> list[Row]:
    project = bench.hello_project()
    script = bench.script("by-hand.sh", BY_HAND)
    ours: Command = [bench.runyard, "run", "-b", "slurm", "-j", f"{NODES}x1", "hello.py"]

    def at_any_phase(trial: Callable[[], float]) -> Callable[[], float]:
        delayed = measure.at_any_phase(trial)

        def once_idle() -> float:
            measure.wait_until("the queue to empty", is_idle)
            return delayed()

        return once_idle

    runyard = at_any_phase(lambda: bench.first_line(project, ours, NODES))
    by_hand = at_any_phase(lambda: first_line_in_files(bench, project, ["sbatch", script]))
    name = "First line of two nodes"
    figure, peer = measure.interleave(repetitions, runyard, by_hand)
    rows = [Row(name, "s", figure, "sbatch script", peer, Target("ratio", 1.2))]
    if torchx:
        ddp = ["dist.ddp", "-j", f"{NODES}x1", "--script", "hello.py"]
        theirs: Command = [torchx, "run", "-s", "slurm", *ddp]
        with_torchx = at_any_phase(lambda: first_line_in_files(bench, project, theirs))
        figure, peer = measure.interleave(5, runyard, with_torchx)
        rows.append(Row(name, "s", figure, "TorchX", peer, Target("speedup", 1)))
    return rows


def main() -> int:
    parser = measure.parser(__doc__)
    parser.add_argument("--torchx", type=Path, metavar="PATH", help="also measure this torchx")
    parser.add_argument("--repetitions", type=int, default=41, metavar="N")
    args = parser.parse_args()
    benchmarks = {"slurm": lambda bench: startup(bench, args.torchx, args.repetitions)}
    return measure.report(args, benchmarks)


if __name__ == "__main__":
    sys.exit(main())
