#!/usr/bin/env python3
"""Times a two-node job on Docker, from the command to its first line, beside `docker run`.

It needs a daemon that has the image. Exits with 1 if the target is missed, and with 2 if nothing
could be measured.
"""

from __future__ import annotations

import os
import sys

import measure
from measure import Bench, Command, Row, Target

NODES = 2
REPETITIONS = 15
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


def startup(bench: Bench, image: str) -> Row:
    project = bench.hello_project()
    ours: Command = [bench.runyard, "run", "-b", "docker", "--image", image, "-o", "pull=never"]
    theirs = ["sh", "-c", BY_HAND, "sh", f"runyard-bench-{os.getpid()}", image]
    # runyard goes first, so a missing image is refused before `docker run` would pull it.
    figure, peer = measure.interleave(
        REPETITIONS,
        lambda: bench.first_line(project, [*ours, "-j", f"{NODES}x1", "hello.py"], NODES),
        lambda: bench.first_line(project, [*theirs, "python3", "-u", "hello.py"], NODES),
    )
    return Row("First line of two nodes", "s", figure, "`docker run`", peer, Target("ratio", 1.2))


def main() -> int:
    parser = measure.parser(__doc__)
    parser.add_argument("--image", default="localhost/runyard-base:test", help="one with python3")
    args = parser.parse_args()
    return measure.report(args, {"docker": lambda bench: [startup(bench, args.image)]})


if __name__ == "__main__":
    sys.exit(main())
