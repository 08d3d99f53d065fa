#!/usr/bin/env python3
"""Times `runyard controller` from its start until 500 waiting TrainJobs have their objects.

The peer is kubectl making the same objects, with no TrainJob and no controller. It uses the
kubeconfig's cluster, which needs Kubeflow's CRDs, and namespaces of its own. The pods ask for a
machine that does not exist, so none starts.
"""

from __future__ import annotations

import contextlib
import json
import subprocess
import sys
import time
import uuid
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import measure
from measure import Bench, BenchError, Row, Target

API = "trainer.kubeflow.org/v1alpha1"
KINDS = "configmaps,secrets,services,serviceaccounts,roles,rolebindings,jobs"
OWNED = "runyard/train-job"
CLIENTS = 8
Object = dict[str, Any]


def kubectl(namespace: str, *arguments: str, objects: list[Object] | None = None) -> str:
    items = json.dumps({"apiVersion": "v1", "kind": "List", "items": objects}) if objects else None
    return subprocess.check_output(["kubectl", "-n", namespace, *arguments], input=items, text=True)


def create(namespace: str, objects: list[Object]) -> None:
    def share(number: int) -> None:
        kubectl(namespace, "create", "--validate=false", "-f-", objects=objects[number::CLIENTS])

    with ThreadPoolExecutor(CLIENTS) as pool:
        list(pool.map(share, range(min(CLIENTS, len(objects)))))


@contextlib.contextmanager
def own_namespace() -> Iterator[str]:
    name = f"runyard-bench-{uuid.uuid4().hex[:6]}"
    kubectl(name, "create", "namespace", name)
    try:
        kubectl(name, "wait", "--for=create", "serviceaccount/default")
        yield name
    finally:
        # A namespace's pods go before its Jobs, which hold each until they have replaced it.
        jobs = f"/apis/batch/v1/namespaces/{name}/jobs?propagationPolicy=Background"
        kubectl(name, "delete", "--raw", jobs)
        kubectl(name, "delete", "namespace", name, "--timeout=10m")


def manifests(count: int, nodes: int) -> list[Object]:
    pod = {"nodeSelector": {"bench": "none"}, "containers": [{"name": "node", "image": "none"}]}
    labels = {"trainer.kubeflow.org/trainjob-ancestor-step": "trainer"}
    step = {"metadata": {"labels": labels}, "spec": {"template": {"spec": pod}}}
    template = {"spec": {"replicatedJobs": [{"name": "node", "template": step}]}}
    runtime = {"mlPolicy": {"numNodes": nodes, "torch": {}}, "template": template}
    job = {
        "runtimeRef": {"name": "bench", "kind": "TrainingRuntime"},
        "trainer": {"command": ["torchrun", "train.py"]},
    }
    named = [("TrainingRuntime", "bench", runtime)]
    named += [("TrainJob", f"job-{number}", job) for number in range(count)]
    return [
        {"apiVersion": API, "kind": kind, "metadata": {"name": name}, "spec": spec}
        for kind, name, spec in named
    ]


def through_controller(bench: Bench, count: int, nodes: int) -> tuple[float, float, list[Object]]:
    """Returns the seconds, the peak MiB once every pod is made too, and the objects."""
    with own_namespace() as namespace:
        create(namespace, manifests(count, nodes))
        command = [str(bench.runyard), "controller", "-n", namespace, "--listen=127.0.0.1:0"]
        started = time.perf_counter()
        controller = bench.start(command)

        def has_made_all() -> bool:
            if controller.poll() is not None:
                raise bench.failure(command, controller.returncode)
            return bench.stderr.read_text().count("JobsCreated") >= count

        def has_pods() -> bool:
            time.sleep(2)
            return kubectl(namespace, "get", "pods", "--no-headers").count("\n") >= count * nodes

        try:
            measure.wait_until("the Jobs", has_made_all)
            seconds = time.perf_counter() - started
            measure.wait_until("the pods", has_pods)
            peak = measure.peak_mib(controller.pid)
        finally:
            controller.terminate()
            controller.wait()
        objects = json.loads(kubectl(namespace, "get", KINDS, "-l", OWNED, "-ojson"))["items"]
        measure.expect("Jobs", sum(each["kind"] == "Job" for each in objects), count)
        if len(objects) % count:
            raise BenchError(f"{len(objects)} objects are not the same for {count} TrainJobs")
        return seconds, peak, objects


def as_written(made: Object) -> Object:
    """Without what the API server has added."""
    fresh = {key: value for key, value in made.items() if key != "status"}
    fresh["metadata"] = {key: made["metadata"][key] for key in ("name", "labels")}
    if made["kind"] == "Job":
        del fresh["spec"]["selector"]
        for key in ("controller-uid", "batch.kubernetes.io/controller-uid"):
            fresh["spec"]["template"]["metadata"]["labels"].pop(key, None)
    return fresh


def launches(bench: Bench, count: int, nodes: int) -> list[Row]:
    seconds, peak, objects = through_controller(bench, count, nodes)
    with own_namespace() as namespace:
        started = time.perf_counter()
        create(namespace, [as_written(each) for each in objects])
        by_hand = time.perf_counter() - started
    name = f"{count} TrainJobs have their objects"
    return [
        Row(name, "s", seconds, "kubectl create", by_hand, Target("figure", 30)),
        Row("The controller's peak memory", "MiB", peak, "none", 0, Target("figure", 100)),
    ]


def main() -> int:
    parser = measure.parser(__doc__)
    parser.add_argument("--train-jobs", type=int, default=500, metavar="N")
    parser.add_argument("--nodes", type=int, default=1, metavar="N", help="of each TrainJob")
    args = parser.parse_args()
    return measure.report(args, {"launches": lambda b: launches(b, args.train_jobs, args.nodes)})


if __name__ == "__main__":
    sys.exit(main())
