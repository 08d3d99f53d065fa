"""Measures the local backend beside its peers, and prints a Markdown table.

Exits with 1 if a target is missed, and with 2 if something could not be measured.
torchrun runs in a network namespace of its own, which takes `unshare` and `ip`.
"""

from __future__ import annotations

import json
import os
import shutil
import sys
import tempfile
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path

import measure
from measure import Bench, BenchError, Command, Row, Target

WORKERS = 4
NODES = 2
LINES = 2_000_000
RECORDS = 10_000
QUIET_SECONDS = 20

CHATTY = f"""
for step in range({LINES // WORKERS}):
    print("step %d loss 0.123456 lr 0.0003 tokens/s 51234" % step)
"""
ENDLESS_LINE = """
import sys
for _ in range(1024):
    sys.stdout.write("x" * 65536)
"""
# Workers stay once they have printed, so that their launcher is still there to be read.
LINGER = """
import os, sys, time
open(os.path.join(sys.argv[1], os.environ["RANK"]), "w").close()
time.sleep(600)
"""

# For each launcher on a node, its processes.
Launchers = list[list[int]]


def run(bench: Bench, *arguments: str | Path) -> Command:
    return [bench.runyard, "run", "-b", "local", *arguments]


def shell_loop(bench: Bench, script: Path) -> Command:
    ranks = " ".join(map(str, range(WORKERS)))
    loop = f'for rank in {ranks}; do "$0" -u "$1" >"rank-$rank.out" & done; wait'
    return ["sh", "-c", loop, bench.python, script]


def torchrun(bench: Bench, *arguments: str | Path) -> Command:
    module = ["-m", "torch.distributed.run", f"--log-dir={bench.folder / 'torchrun'}"]
    return [*measure.offline(), bench.python, *module, *arguments]


def startup(bench: Bench) -> list[Row]:
    script = bench.script("empty.py", "")

    def ours() -> float:
        return bench.time(run(bench, "-j", str(WORKERS), script))

    # Two separate series: the short one needs more repetitions than torchrun has time for.
    near_shell, shell = measure.interleave(41, ours, lambda: bench.time(shell_loop(bench, script)))
    near_torch, torch = measure.interleave(
        5, ours, lambda: bench.time(torchrun(bench, f"--nproc-per-node={WORKERS}", script))
    )
    name = f"Run {WORKERS} empty workers"
    return [
        Row(name, "s", near_shell, "shell loop", shell, Target("ratio", 1.5)),
        Row(name, "s", near_torch, "torchrun", torch, Target("speedup", 30)),
    ]


def throughput(bench: Bench) -> list[Row]:
    script = bench.script("chatty.py", CHATTY)

    def ours() -> float:
        seconds = bench.time(run(bench, "-j", str(WORKERS), script))
        measure.expect("lines on the console", measure.count_lines([bench.stdout]), LINES)
        shutil.rmtree(bench.home)
        return seconds

    def direct() -> float:
        seconds = bench.time(shell_loop(bench, script))
        files = list(bench.folder.glob("rank-*.out"))
        measure.expect("lines in the files", measure.count_lines(files), LINES)
        for file in files:
            file.unlink()
        return seconds

    figure, peer = measure.interleave(5, ours, direct)
    name = f"{WORKERS} workers print {LINES:,} lines"
    return [Row(name, "s", figure, "straight to files", peer, Target("ratio", 1.25))]


@contextmanager
def under_runyard(bench: Bench, source: str) -> Iterator[Launchers]:
    """Yields the agents of a run whose workers have run `source` and now sleep."""
    script = bench.script("linger.py", source + LINGER)
    marks = Path(tempfile.mkdtemp(dir=bench.folder))
    run_id = bench.call(
        "run", "-b", "local", "-d", "-j", f"{NODES}x{WORKERS // NODES}", script, marks
    )

    def printed() -> bool:
        state = bench.status(run_id)["state"]
        if state not in ("pending", "running"):
            raise BenchError(f"the run ended early, as {state}")
        return len(list(marks.iterdir())) == WORKERS

    try:
        measure.wait_until("the workers", printed)
        time.sleep(1)  # for what is still in the pipes
        agents = measure.agents(bench.status(run_id)["dir"])
        measure.expect("agents", len(agents), NODES)
        yield agents
    finally:
        for command in ("cancel", "wait"):
            bench.start([bench.runyard, command, run_id]).wait()


@contextmanager
def under_torchrun(bench: Bench, source: str) -> Iterator[Launchers]:
    """The same for one torchrun, with as many workers as one agent has, and logs kept as well."""
    script = bench.script("linger.py", source + LINGER)
    marks = Path(tempfile.mkdtemp(dir=bench.folder))
    procs = WORKERS // NODES
    command = torchrun(bench, f"--nproc-per-node={procs}", "--redirects=3", script, marks)
    process = bench.start(command)

    def printed() -> bool:
        if process.poll() is not None:
            raise bench.failure(command, process.returncode)
        return len(list(marks.iterdir())) == procs

    try:
        measure.wait_until("torchrun's workers", printed)
        yield [[process.pid]]
    finally:
        process.terminate()
        process.wait()


def memory(bench: Bench) -> list[Row]:
    def peak(pids: list[int]) -> float:
        """An agent's outer process peaks before the inner exists, shrinks, and then only grows."""
        *outer, inner = pids
        together = measure.peak_mib(inner) + sum(measure.status_mib(it, "VmRSS") for it in outer)
        return max(together, *map(measure.peak_mib, pids))

    def largest(launchers: Launchers) -> float:
        return max(map(peak, launchers))

    rows = []
    cases = {"quiet workers": "", "chatty workers": CHATTY, "64 MiB lines, unended": ENDLESS_LINE}
    for case, source in cases.items():
        with under_runyard(bench, source) as agents:
            figure = largest(agents)
        with under_torchrun(bench, source) as launchers:
            peer = largest(launchers)
        name = f"Agent's peak memory, {case}"
        rows.append(Row(name, "MiB", figure, "torchrun", peer, Target("figure", 15)))
    return rows


def idle(bench: Bench) -> list[Row]:
    with under_runyard(bench, "") as agents, under_torchrun(bench, "") as peers:

        def used() -> list[float]:
            return [sum(map(measure.cpu_seconds, pids)) for pids in agents + peers]

        # One long window for both: a median of short ones would hide work that is done rarely.
        before = used()
        time.sleep(QUIET_SECONDS)
        *ours, peer = (100 * (b - a) / QUIET_SECONDS for a, b in zip(before, used()))
    name = f"Busiest agent of {NODES}, quiet workers"
    return [Row(name, "% CPU", max(ours), "torchrun", peer, Target("figure", 0.1))]


def listing(bench: Bench) -> list[Row]:
    bench.time(run(bench, bench.script("empty.py", "")))
    record = Path(bench.status("last")["dir"])
    for number in range(1, RECORDS):
        copy = record.with_name(f"copy-{number:06}")
        shutil.copytree(record, copy, symlinks=True, copy_function=os.link)
    measure.expect("runs listed", len(json.loads(bench.call("list", "--json"))), RECORDS)

    find = ["-maxdepth", "2", "-name", "*.json", "-exec", "cat", "{}", "+"]
    plain, as_json, peer = measure.interleave(
        5,
        lambda: bench.time([bench.runyard, "list"]),
        lambda: bench.time([bench.runyard, "list", "--json"]),
        lambda: bench.time(["find", record.parent, *find]),
    )
    return [
        Row(f"`{name}`, {RECORDS:,} records", "s", figure, "cat of them", peer, Target("figure", 1))
        for name, figure in (("list", plain), ("list --json", as_json))
    ]


BENCHMARKS: dict[str, Callable[[Bench], list[Row]]] = {
    "startup": startup,
    "throughput": throughput,
    "memory": memory,
    "idle": idle,
    "list": listing,
}


def main() -> int:
    parser = measure.parser(__doc__)
    parser.add_argument("--only", action="append", choices=BENCHMARKS, help="may be repeated")
    args = parser.parse_args()
    return measure.report(args, {name: BENCHMARKS[name] for name in args.only or BENCHMARKS})


if __name__ == "__main__":
    sys.exit(main())
