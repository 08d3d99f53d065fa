#!/usr/bin/env python3
"""Times the bus between two nodes with its cipher and without it.

runyard has no way to turn encryption off. So this copies the source to target/encryption, adds one
to the copy, and builds that. Both sides are that one binary.
"""

from __future__ import annotations

import json
import statistics
import subprocess
import sys
from functools import partial
from pathlib import Path

import measure
from measure import Bench, BenchError, Row, Target

REPOSITORY = Path(__file__).resolve().parents[1]
COPY = REPOSITORY / "target/encryption"
CIPHER = "crates/wire/src/cipher.rs"
# The file that it makes proves that the switch has reached the agents.
SWITCH = """
static IS_PLAIN: std::sync::LazyLock<bool> = std::sync::LazyLock::new(|| {
    std::env::var_os("BENCH_PLAIN").is_some_and(|mark| std::fs::write(mark, "").is_ok())
});
"""
# What each method does at its start instead. Frames keep their sizes.
PLAIN = {
    "pub fn seal(": "buffer.extend([0; TAG_BYTES]); return self.count(buffer.len() - start);",
    "pub fn open(": "self.count(sealed.len()); sealed.truncate(sealed.len() - TAG_BYTES); "
    "return Ok(());",
}
# A rate that is 10% lower.
TARGET = Target("ratio", 1.11)
# Bytes and messages. With no bytes, they are round trips.
CASES = {
    "a message of 100 bytes": (100, 50_000),
    "a message of 10 kB": (10_000, 10_000),
    "a message of 1 MB": (1_000_000, 200),
    "a round trip": (0, 2_000),
}
TRIAL = """
import json, os, sys, threading, time
import runyard

bus, done, figures = runyard.bus.connect(), threading.Event(), {}
cpu = lambda: time.process_time() + time.clock_gettime(~os.getppid() << 3 | 2)  # with the agent's
for name, (size, count) in json.loads(sys.argv[1]).items():
    payload, left = os.urandom(size or 100), count
    def take(received):
        global left
        left -= 1
        if not size and (left or bus.node_id): bus.emit(name, received)
        if not left: done.set()
    done.clear(); bus.on(name, take); bus.barrier()
    began, used = time.monotonic(), cpu()
    if bus.node_id == 0:
        for _ in range(count if size else 1): bus.emit(name, payload)
    if bus.node_id or not size: done.wait()
    ended = time.monotonic()
    bus.barrier()
    figures[name] = {"began": began, "ended": ended, "cpu": cpu() - used}
with open(f"figures{bus.node_id}", "w") as file: json.dump(figures, file)
"""


def with_switch(source: str) -> str:
    for start, plain in PLAIN.items():
        before, found, rest = source.partition(start)
        if not found:
            raise SystemExit(f"{CIPHER} has no `{start}`; bring PLAIN up to date")
        source = before + start + rest.replace("{", f"{{ if *IS_PLAIN {{ {plain} }}", 1)
    return source + SWITCH


def build() -> None:
    """Files that are unchanged keep their times, so cargo builds only what it must."""
    listed = subprocess.check_output(["git", "ls-files", "-z"], cwd=REPOSITORY, text=True)
    for name in filter(lambda name: (REPOSITORY / name).is_file(), listed.split("\0")):
        content, copy = (REPOSITORY / name).read_bytes(), COPY / name
        if name == CIPHER:
            content = with_switch(content.decode()).encode()
        if not copy.exists() or copy.read_bytes() != content:
            copy.parent.mkdir(parents=True, exist_ok=True)
            copy.write_bytes(content)
    subprocess.run(
        ["env", f"CARGO_TARGET_DIR={COPY / 'target'}", "cargo", "build-static"],
        cwd=COPY,
        check=True,
    )


def trial(bench: Bench, is_plain: bool) -> dict[str, float]:
    """Microseconds for each message, on the clock and of both workers' and both agents' CPU."""
    mark = bench.folder / "plain"
    mark.unlink(missing_ok=True)
    switch = [f"BENCH_PLAIN={mark}"] if is_plain else []
    run = ["run", "-j", "2x1", "trial.py", json.dumps(CASES)]
    bench.time(["env", *switch, bench.runyard, *run])
    if mark.exists() != is_plain:
        raise BenchError(f"{bench.runyard} has not left its cipher out")
    ranks = [json.loads((bench.folder / f"figures{rank}").read_text()) for rank in (0, 1)]
    figures = {}
    for name, (_, count) in CASES.items():
        seconds = max(rank[name]["ended"] for rank in ranks) - ranks[0][name]["began"]
        figures[name] = seconds / count * 1e6
        figures[f"CPU time for {name}"] = sum(rank[name]["cpu"] for rank in ranks) / count * 1e6
    return figures


def encryption(rounds: int, bench: Bench) -> list[Row]:
    measure.install_package(bench)
    bench.script("trial.py", TRIAL)
    samples: dict[bool, list[dict[str, float]]] = {False: [], True: []}
    for turn in range(rounds):
        for is_plain in (False, True) if turn % 2 else (True, False):
            samples[is_plain].append(trial(bench, is_plain))
    rows = []
    for name in samples[False][0]:
        ours, plain = ([sample[name] for sample in samples[side]] for side in (False, True))
        ratios = statistics.quantiles([own / other for own, other in zip(ours, plain)])
        measure.say(f"{name}: the rounds' ratios have quartiles {[round(it, 3) for it in ratios]}")
        figure, peer = statistics.median(ours), statistics.median(plain)
        target = TARGET if name in CASES else None
        rows.append(Row(f"Encryption: {name}", "µs", figure, "no cipher", peer, target))
    return rows


if __name__ == "__main__":
    parser = measure.parser(__doc__)
    built = COPY / "target/release/runyard"
    parser.set_defaults(runyard=built)
    parser.add_argument("--rounds", type=int, default=40)
    args = parser.parse_args()
    if args.runyard == built:
        build()
    sys.exit(measure.report(args, {"encryption": partial(encryption, args.rounds)}))
