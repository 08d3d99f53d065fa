#!/usr/bin/env python3
"""Measures what the probe costs a step, and how near `report` comes to the truth under faults."""

from __future__ import annotations

import json
import sys
from pathlib import Path

import local
import measure
from measure import Bench, Row, Target

# The least of many rounds, since the probe's part is small beside the machine's noise.
EMPTY_STEPS = """
import timeit, torch
optimizer = torch.optim.SGD(torch.nn.Linear(2, 1).parameters())
print(min(timeit.repeat(optimizer.step, number=500, repeat=40)) / 500 * 1e6)
"""

# It knows nothing of runyard. It is killed in one attempt, and has a rank stopped in the next.
TRAIN = """
import os, signal, sys, time, torch, torch.distributed as dist
dist.init_process_group("gloo")
attempt, rank = int(os.environ["TORCHELASTIC_RESTART_COUNT"]), dist.get_rank()
layers = [torch.nn.Linear(512, 512) for _ in range(8)]
model = torch.nn.parallel.DistributedDataParallel(torch.nn.Sequential(*layers))
optimizer, start, saved = torch.optim.AdamW(model.parameters()), 0, sys.argv[1] + "/ckpt.pt"
if os.path.exists(saved):
    weights, state, start = torch.load(saved)
    model.load_state_dict(weights), optimizer.load_state_dict(state)
times = open(f"{sys.argv[1]}/times{rank}", "a", buffering=1)
for step in range(start + 1, 601):
    began = time.time()
    if (attempt, step, rank) in [(0, 270, 0), (1, 390, 1)]:
        os.kill(os.getpid(), [signal.SIGKILL, signal.SIGSTOP][attempt])
    optimizer.zero_grad()
    model(torch.randn(256, 512)).square().mean().backward()
    optimizer.step()
    if step % 100 == 0 and rank == 0:
        torch.save([model.state_dict(), optimizer.state_dict(), step], saved)
    print(step, time.time() - began, file=times)
"""


def probe(bench: Bench) -> list[Row]:
    script = bench.script("empty_steps.py", EMPTY_STEPS)
    probed, plain = measure.interleave(
        5,
        lambda: float(bench.call("run", "-b", "local", script)),
        lambda: float(bench.call("run", "-b", "local", "--no-probe", script)),
    )
    name = "What the probe adds to a step"
    return [Row(name, "µs", probed - plain, "an empty step", plain, Target("figure", 20))]


def account(bench: Bench) -> list[Row]:
    script = bench.script("train.py", TRAIN)
    bench.time(local.run(bench, "-j", "2", "--restarts", "2", script, "{output_dir}"))
    report = json.loads(bench.call("report", "last", "--json"))
    measure.expect("restarts", report["restarts"], 2)
    lines = (Path(report["output_dir"]) / "times0").read_text().splitlines()
    # A step that was done again counts with its last time.
    kept = {step: float(seconds) for step, seconds in map(str.split, lines)}
    truth, reported = 100 * sum(kept.values()) / report["seconds"], 100 * report["productive_share"]
    name = "Error of the productive share, with two faults"
    return [
        Row(name, "points", abs(reported - truth), "the true share", truth, Target("figure", 2))
    ]


if __name__ == "__main__":
    benchmarks = {"probe": probe, "account": account}
    sys.exit(measure.report(measure.parser(__doc__).parse_args(), benchmarks))
