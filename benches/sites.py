#!/usr/bin/env python3
"""Times `runyard site path -` beside Python's re.sub, and a run with and without a team file."""

from __future__ import annotations

import filecmp
import sys
from pathlib import Path

import measure
from measure import Bench, BenchError, Row, Target

LINES = 1_000_000
TEAM = r"""
default:
  reference_dir: /usr
  dataset_mappers: {'^/old/(\w+)': '/datasets/\1', '^/checkpoint/[a-z]+': /scratch}
"""
IN_PYTHON = r"""
import re, sys
old, checkpoint = re.compile(r"^/old/(\w+)"), re.compile("^/checkpoint/[a-z]+")
for line in sys.stdin:
    if line.startswith("//reference/"):
        line = "/usr" + line[11:]
    sys.stdout.write(checkpoint.sub("/scratch", old.sub(r"/datasets/\1", line)))
"""
ROOTS = ["/old/speech", "/checkpoint/ada", "//reference/music", "/elsewhere"]


def manifest(bench: Bench, name: str, lines: int) -> Path:
    path = bench.folder / name
    with path.open("w") as file:
        file.writelines(f"{ROOTS[n % 4]}/shard{n % 997}/clip{n:08}.wav\n" for n in range(lines))
    return path


def paths(bench: Bench) -> list[Row]:
    bench.env["RUNYARD_CONFIG"] = str(bench.script("team.yaml", TEAM))
    lines = manifest(bench, "manifest", LINES)

    def piped(output: str, *command: str | Path) -> float:
        return bench.time(["sh", "-c", f'exec "$@" <"$0" >{output}', lines, *command])

    figure, peer = measure.interleave(
        5,
        lambda: piped("ours", bench.runyard, "site", "path", "-"),
        lambda: piped("theirs", bench.python, "-c", IN_PYTHON),
    )
    if not filecmp.cmp(bench.folder / "ours", bench.folder / "theirs", shallow=False):
        raise BenchError("runyard and Python map the paths differently")
    name = f"`site path -`, {LINES:,} lines"
    return [Row(name, "s", figure, "re.sub", peer, Target("figure", 1))]


def startup(bench: Bench) -> list[Row]:
    team = bench.script("team.yaml", TEAM)
    run = [str(bench.runyard), "run", "-j", "4", str(bench.script("empty.py", ""))]
    figure, peer = measure.interleave(
        41,
        lambda: bench.time(["env", f"RUNYARD_CONFIG={team}", *run]),
        lambda: bench.time(["env", *run]),
    )
    name = "Run 4 empty workers at a site"
    return [Row(name, "s", figure, "no team file", peer, Target("ratio", 1.2))]


def main() -> int:
    args = measure.parser(__doc__).parse_args()
    return measure.report(args, {"paths": paths, "startup": startup})


if __name__ == "__main__":
    sys.exit(main())
