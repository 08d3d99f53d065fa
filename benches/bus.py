#!/usr/bin/env python3
"""Times `runyard.bus` beside DI-engine's `Parallel` and pyzmq, from one Python to another.

--python needs DI-engine 0.5.3 and pyzmq; .ci/run shows how to install the first. Each trial runs in
a network namespace of its own, which takes `unshare` and `ip`.
"""

from __future__ import annotations

import json
import shutil
import statistics
import sys
import time

import measure
from measure import Bench, BenchError, Row, Target

ROUNDS = 3
SMALL, LARGE, TRIPS, FLOOD = 200_000, 2_000, 5_000, 10_000_000
# Each library gives `on` and `emit`. Files keep the two in step, since a message might be lost.
TRIAL = """
import json, os, threading, time
from pathlib import Path
KIND, COUNTS = os.environ["KIND"], json.loads(os.environ["COUNTS"])
if KIND == "ding": from ding.framework import Parallel
if KIND == "runyard": import runyard

def join():
    if KIND == "ding":
        return Parallel().node_id, Parallel().on, Parallel().emit, lambda: None
    if KIND == "runyard":
        bus = runyard.bus.connect()
        return bus.node_id, bus.on, bus.emit, bus.barrier
    import zmq
    me, context, handlers = int(os.environ["RUNYARD_RANK"]), zmq.Context(), {}
    out, inbox = context.socket(zmq.PUSH), context.socket(zmq.PULL)
    inbox.bind(f"ipc://marks/zmq{me}"); out.connect(f"ipc://marks/zmq{1 - me}")
    def serve():
        while True:
            payload = inbox.recv()
            handlers[0](payload)
    threading.Thread(target=serve, daemon=True).start()
    def on(topic, handler): handlers[0] = handler
    return me, on, lambda topic, payload: out.send(payload), lambda: None

def main():
    reached = time.monotonic()
    me, on, emit, barrier = join()
    figures = {f"main{me}": reached}
    def meet(name):
        barrier()
        Path(f"marks/{name}{me}").touch()
        while not Path(f"marks/{name}{1 - me}").exists(): time.sleep(0.02)

    def flood(name, size):
        count, state = COUNTS[name], [0, 0.0, 0]
        def take(payload):
            state[2] += int.from_bytes(payload[:4], "little") != state[0]
            state[0] += 1; state[1] = time.monotonic()
        if me: on(name, take)
        meet(name)
        if me:
            meet(name + "sent")
            seen = -1
            while seen < state[0] < count: seen = state[0]; time.sleep(1)
            figures[name] = dict(zip(["delivered", "ended", "misplaced"], state))
            return
        rest, whole = bytes(size - 4), os.urandom(size)
        figures[name + " began"] = time.monotonic()
        for n in range(count): emit(name, n.to_bytes(4, "little") + rest if size < 1000 else whole)
        meet(name + "sent")

    def trips():
        times, done = [], threading.Event()
        def back(payload):
            times.append(time.monotonic())
            done.set() if len(times) > COUNTS["trips"] else emit("trip", payload)
        on("trip", (lambda payload: emit("trip", payload)) if me else back)
        meet("trips")
        if me: return
        back(bytes(100)); done.wait()
        figures["trip"] = sorted(b - a for a, b in zip(times, times[1:]))[len(times) // 2]

    for name in COUNTS:
        trips() if name == "trips" else flood(name, 100 if name == "small" else 1_000_000)
        meet(name + "done")
    Path(f"marks/figures{me}").write_text(json.dumps(figures))

if __name__ == "__main__": main()
"""


def trial(bench: Bench, name: str, counts: dict[str, int]) -> dict[str, float]:
    """Milliseconds to `main`, microseconds for a message or a round trip, and messages lost."""
    marks = bench.folder / "marks"
    shutil.rmtree(marks, ignore_errors=True)
    marks.mkdir()
    flags = ["-p", ".", "-m", "trial.main", "--topology", "mesh", "--startup-interval", "0"]
    two = [*flags, "--parallel-workers", "2"]
    ditask = [str(bench.python.with_name("ditask"))]
    commands: dict[str, tuple[str, measure.Command]] = {
        "runyard": ("runyard", [bench.runyard, "ditask", *two]),
        "two nodes": ("runyard", [bench.runyard, "ditask", *flags, "--nodes", "2"]),
        "DI-engine": ("ding", [*ditask, *two]),
        "DI-engine, ipc": ("ding", [*ditask, *two, "--protocol", "ipc"]),
        "pyzmq": ("zmq", [bench.runyard, "run", "-j", "2", "trial.py"]),
    }
    kind, command = commands[name]
    began = time.monotonic()
    bench.time([*measure.offline(), f"KIND={kind}", f"COUNTS={json.dumps(counts)}", *command])
    raw = {
        key: it
        for file in marks.glob("figures*")
        for key, it in json.loads(file.read_text()).items()
    }
    figures = {
        "main": (max(raw["main0"], raw["main1"]) - began) * 1e3,
        "trips": raw.get("trip", 0) * 1e6,
    }
    for flood in counts.keys() & {"small", "large"}:
        delivered = raw[flood]["delivered"]
        figures[flood] = (raw[flood]["ended"] - raw[f"{flood} began"]) / delivered * 1e6
        figures[f"{flood} lost"] = counts[flood] - delivered
    if kind == "runyard" and "small" in counts and raw["small"]["misplaced"]:
        raise BenchError("messages were lost or out of order")
    return figures


def bus(bench: Bench) -> list[Row]:
    bench.script("trial.py", TRIAL)
    bench.env["WANDB_MODE"] = "disabled"
    names = ["runyard", "two nodes", "DI-engine", "DI-engine, ipc", "pyzmq"]
    samples: dict[str, list[dict[str, float]]] = {name: [] for name in names}
    for turn in range(ROUNDS):
        for name in names[turn:] + names[:turn]:
            samples[name].append(
                trial(bench, name, {"small": SMALL, "large": LARGE, "trips": TRIPS})
            )
            measure.say(f"{name}: {samples[name][-1]}")

    def median(name: str, key: str) -> float:
        return statistics.median(sample[key] for sample in samples[name])

    rows = []
    for key, title, speedup in [
        ("small", "Bus: a delivered message of 100 bytes", 5),
        ("large", "Bus: a delivered message of 1 MB", 2),
        ("trips", "Bus: a round trip", 2),
    ]:
        ours, apart = median("runyard", key), median("two nodes", key)
        best = min(names[2:4], key=lambda name: median(name, key))
        rows += [
            Row(title, "µs", ours, best, median(best, key), Target("speedup", speedup)),
            Row(title, "µs", ours, "pyzmq", median("pyzmq", key), None),
            Row(
                f"{title}, between nodes", "µs", apart, "DI-engine", median("DI-engine", key), None
            ),
        ]
    lost, theirs = (
        trial(bench, "runyard", {"small": FLOOD})["small lost"],
        median("DI-engine", "small lost"),
    )
    start = statistics.median(trial(bench, "runyard", {})["main"] for _ in range(9))
    return [
        *rows,
        Row(
            f"Bus: a flood of {FLOOD:,}",
            "lost",
            lost,
            f"DI-engine, of {SMALL:,}",
            theirs,
            Target("figure", 1),
        ),
        Row(
            "Bus: two workers reach `main`",
            "ms",
            start,
            "ditask",
            median("DI-engine", "main"),
            Target("figure", 300),
        ),
    ]


if __name__ == "__main__":
    sys.exit(measure.report(measure.parser(__doc__).parse_args(), {"bus": bus}))
