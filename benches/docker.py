#!/usr/bin/env python3
"""Times a two-node job on Docker, from the command to its first line, beside `docker run`.

It needs a daemon that has the image. Exits with 1 if the target is missed, and with 2 if nothing
could be measured.
"""

from __future__ import annotations

import argparse
import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import measure
from measure import Bench, BenchError, Command, Row, Target

NODES = 2
# The least that gives the same job: a network, and both containers started at once.
BY_HAND = """
name=$1 image=$2
shift 2
docker network create "$name" >/dev/null || exit
for node in 0 1; do
    docker run --rm --network "$name" --hostname "node$node" --user "$(id -u):$(id -g)" \\
        -v "$PWD:$PWD" -w "$PWD" -e RANK=$node -e WORLD_SIZE=2 -e MASTER_ADDR=node0 "$image" "$@" &
done
wait
docker network rm "$name" >/dev/null
"""


def first_line(bench: Bench, folder: Path, command: Command) -> float:
    """Seconds until the first line. The command's end is waited for, and not counted."""
    with bench.stderr.open("wb") as stderr:
        started = time.perf_counter()
        with subprocess.Popen(
            command,
            cwd=folder,
            env=bench.env,
            stdin=subprocess.DEVNULL,
            stdout=subprocess.PIPE,
            stderr=stderr,
        ) as process:
            times = [time.perf_counter() - started for _ in process.stdout or ()]
    if process.returncode != 0 or len(times) != NODES:
        raise bench.failure(command, process.returncode)
    return times[0]


def startup(bench: Bench, image: str, repetitions: int) -> Row:
    project = bench.folder / "project"
    project.mkdir()
    (project / "hello.py").write_text("import os\nprint('rank', os.environ['RANK'])\n")
    ours: Command = [bench.runyard, "run", "-b", "docker", "--image", image, "-o", "pull=never"]
    theirs = ["sh", "-c", BY_HAND, "sh", f"runyard-bench-{os.getpid()}", image]
    # runyard goes first, so a missing image is refused before `docker run` would pull it.
    figure, peer = measure.interleave(
        repetitions,
        lambda: first_line(bench, project, [*ours, "-j", f"{NODES}x1", "hello.py"]),
        lambda: first_line(bench, project, [*theirs, "python3", "-u", "hello.py"]),
    )
    return Row("First line of two nodes", "s", figure, "`docker run`", peer, Target("ratio", 1.2))


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    release = Path(__file__).resolve().parents[1] / "target/release/runyard"
    parser.add_argument("--runyard", type=Path, default=release, metavar="PATH")
    parser.add_argument("--image", default="localhost/runyard-base:test", help="one with python3")
    parser.add_argument("--repetitions", type=int, default=15, metavar="N")
    args = parser.parse_args()
    if not args.runyard.is_file():
        parser.error(f"there is no {args.runyard}: run `cargo build --release`, or pass --runyard")
    if args.repetitions < 1:
        parser.error("--repetitions must be at least 1")

    with tempfile.TemporaryDirectory(prefix="runyard-bench-") as folder:
        bench = Bench(args.runyard.resolve(), Path(sys.executable), Path(folder))
        try:
            row = startup(bench, args.image, args.repetitions)
        except (BenchError, OSError) as error:
            measure.say(f"could not measure: {error}")
            return 2
    print(f"{measure.table([row])}\n\nMeasured on {measure.machine()}.")
    return 0 if row.met else 1


if __name__ == "__main__":
    sys.exit(main())
