#!/usr/bin/env python3
"""Times `runyard.Executor` beside ProcessPoolExecutor, Dask and Ray, each with a worker per CPU.

--python needs cloudpickle, dask[distributed] and ray. Each trial runs in a network namespace of its
own, which takes `unshare` and `ip`.
"""

from __future__ import annotations

import shutil
import sys
from functools import partial
from pathlib import Path

import measure
from measure import Bench, Row, Target

CALLS, LINKS = 20_000, 1_000
# Ray and Dask get fewer, so that a trial takes seconds. The figure is per call.
SLOW_CALLS = 4_000
TRIAL = """
import os, sys, time
kind, trial, count = sys.argv[1], sys.argv[2], int(sys.argv[3])
def same(value): return value
def successor(value): return value + 1

def start():
    cpus = len(os.sched_getaffinity(0))
    if kind == "ray":
        ray.init(num_cpus=cpus, include_dashboard=False, _node_ip_address="127.0.0.1")
        remote = {function: ray.remote(function) for function in (same, successor)}
        return lambda function, value: remote[function].remote(value), ray.get, ray.shutdown
    if kind == "dask":
        client = Client(n_workers=cpus, threads_per_worker=1, dashboard_address=None)
        return partial(client.submit, pure=False), client.gather, client.shutdown
    pool = Executor(cpus)
    return pool.submit, lambda futures: [it.result() for it in futures], pool.shutdown

if __name__ == "__main__":
    from functools import partial
    if kind == "ray": import ray
    if kind == "dask": from distributed import Client
    if kind == "pool": from concurrent.futures import ProcessPoolExecutor as Executor
    if kind == "runyard": from runyard import Executor
    began = time.perf_counter()
    submit, gather, stop = start()
    assert gather([submit(successor, 0)]) == [1]
    if trial != "first":
        gather([submit(same, n) for n in range(500)])
        time.sleep(0.5)
        began = time.perf_counter()
    if trial == "calls":
        assert gather([submit(same, n) for n in range(count)]) == list(range(count))
    if trial == "chain":
        link = 0
        for _ in range(count): link = submit(successor, link)
        assert gather([link]) == [count]
    print("seconds", time.perf_counter() - began)
    stop()
"""


def trial(bench: Bench, kind: str, name: str, count: int) -> float:
    script = bench.script("trial.py", TRIAL)
    bench.time([*measure.offline(), bench.python, script, kind, name, str(count)])
    return float(bench.stdout.read_text().rpartition("seconds ")[2].split()[0]) / count


def executor(bench: Bench) -> list[Row]:
    # As pip would install it, with its bytecode.
    package = bench.folder / "site-packages/runyard"
    shutil.copytree(Path(__file__).resolve().parents[1] / "python/runyard", package)
    bench.time([bench.python, "-m", "compileall", "-q", package])
    bench.env.pop("PYTHONDONTWRITEBYTECODE", None)
    bench.env.update(
        PYTHONPATH=str(package.parent),
        RUNYARD_BINARY=str(bench.runyard),
        RAY_USAGE_STATS_ENABLED="0",
    )
    counts = {"runyard": CALLS, "pool": CALLS, "ray": SLOW_CALLS, "dask": SLOW_CALLS}
    calls = measure.interleave(
        3, *(partial(trial, bench, it, "calls", n) for it, n in counts.items())
    )
    ours, pool, ray, dask = (seconds * 1e6 for seconds in calls)
    both = ("runyard", "ray")
    chains = measure.interleave(3, *(partial(trial, bench, it, "chain", LINKS) for it in both))
    chain, rays_chain = (seconds * LINKS for seconds in chains)
    firsts = measure.interleave(
        9, *(partial(trial, bench, it, "first", 1) for it in ("runyard", "pool"))
    )
    first, pools_first = (seconds * 1e3 for seconds in firsts)
    empty, pool_name = "An empty Python call", "ProcessPoolExecutor"
    return [
        Row(empty, "µs", ours, "Ray", ray, Target("speedup", 10)),
        Row(empty, "µs", ours, "Dask", dask, Target("speedup", 10)),
        Row(empty, "µs", ours, pool_name, pool, Target("speedup", 2)),
        Row("A chain of 1,000 calls", "s", chain, "Ray", rays_chain, Target("speedup", 5)),
        Row("`Executor()` to a result", "ms", first, pool_name, pools_first, Target("figure", 200)),
    ]


if __name__ == "__main__":
    sys.exit(measure.report(measure.parser(__doc__).parse_args(), {"executor": executor}))
