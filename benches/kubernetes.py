#!/usr/bin/env python3
"""Times a two-node job on Kubernetes, from the command to its first line, beside an Indexed Job.

It uses kubectl and the kubeconfig's current namespace. The image must be on the nodes already. The
round that warms caches puts the binary in the cluster.
"""

from __future__ import annotations

import json
import subprocess
import sys
import time
import uuid
from pathlib import Path

import measure
from measure import Bench, BenchError, Command, Row, Target

NODES = 2
# The program is in the manifest, so the peer has no code to send.
BY_HAND = """
apiVersion: v1
kind: Service
metadata: {name: NAME}
spec: {clusterIP: None, selector: {job-name: NAME}}
---
apiVersion: batch/v1
kind: Job
metadata: {name: NAME}
spec:
  completionMode: Indexed
  completions: 2
  parallelism: 2
  template:
    spec:
      restartPolicy: Never
      subdomain: NAME
      containers:
        - name: main
          image: IMAGE
          command: [python3, -uc, "import os; print('rank', os.environ['JOB_COMPLETION_INDEX'])"]
"""


def kubectl(*arguments: str, manifest: str | None = None) -> str:
    return subprocess.check_output(["kubectl", *arguments], input=manifest, text=True)


def first_started_pod(selector: str) -> str:
    template = 'jsonpath={.metadata.name} {.status.phase}{"\\n"}'
    limit = f"--request-timeout={measure.TIMEOUT}s"
    watch = ["kubectl", "get", "pods", "--watch", limit, "-l", selector, "-o", template]
    with subprocess.Popen(watch, stdout=subprocess.PIPE, text=True) as process:
        try:
            for line in process.stdout or ():
                name, _, phase = line.strip().partition(" ")
                if phase not in ("", "Pending"):
                    return name
        finally:
            process.kill()
    raise BenchError(f"no pod of {selector} started")


def wait_for_no_pods(selector: str) -> None:
    measure.wait_until(
        "the pods to go", lambda: not kubectl("get", "pods", "-oname", "-l", selector)
    )


def by_hand(image: str) -> float:
    """kubectl makes the objects, watches for the first pod to start, and follows its log."""
    name = f"by-hand-{uuid.uuid4().hex[:6]}"
    manifest = BY_HAND.replace("NAME", name).replace("IMAGE", json.dumps(image))
    started = time.perf_counter()
    kubectl("create", "--validate=false", "-f", "-", manifest=manifest)
    try:
        follow = ["kubectl", "logs", "-f", first_started_pod(f"job-name={name}")]
        with subprocess.Popen(follow, stdout=subprocess.PIPE) as process:
            times = [time.perf_counter() - started for _ in process.stdout or ()]
        measure.expect("lines", len(times), 1)
        return times[0]
    finally:
        kubectl("delete", "-f", "-", manifest=manifest)
        wait_for_no_pods(f"job-name={name}")


def through_runyard(bench: Bench, project: Path, image: str) -> float:
    run: Command = [bench.runyard, "run", "-b", "kubernetes", "--image", image]
    seconds = bench.first_line(project, [*run, "-j", f"{NODES}x1", "hello.py"], NODES)
    wait_for_no_pods(f"runyard/run={bench.status('last')['id']}")
    return seconds


def startup(bench: Bench, image: str, repetitions: int) -> list[Row]:
    project = bench.hello_project()
    figure, peer = measure.interleave(
        repetitions,
        measure.at_any_phase(lambda: through_runyard(bench, project, image)),
        measure.at_any_phase(lambda: by_hand(image)),
    )
    return [Row("First line of two nodes", "s", figure, "Indexed Job", peer, Target("ratio", 1.2))]


def main() -> int:
    parser = measure.parser(__doc__)
    parser.add_argument("--image", default="localhost/runyard-base:test", help="with python3")
    parser.add_argument("--repetitions", type=int, default=15, metavar="N")
    args = parser.parse_args()
    return measure.report(args, {"startup": lambda b: startup(b, args.image, args.repetitions)})


if __name__ == "__main__":
    sys.exit(main())
