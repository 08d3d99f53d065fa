"""Follows one chatty run for a long time, and prints how its memory and descriptors have moved.

Exits with 1 if either has grown or a line is lost, and with 2 if something could not be measured.
"""

from __future__ import annotations

import sys
import time
from collections import Counter
from collections.abc import Callable, Iterable
from pathlib import Path

import measure
from measure import Bench, BenchError, Row, Target

NODES = 2
WORKERS = 4
TICKS_A_SECOND = 20
LINES_A_TICK = 40
READINGS = 200
# Allocators keep some of what they are given back.
MEMORY_SLACK = 1.05

CHATTY = f"""
import itertools, json, os, sys, time
started = time.monotonic()
with open(os.environ["RUNYARD_METRICS"], "a", buffering=1) as metrics:
    for tick in itertools.takewhile(lambda _: not os.path.exists("stop"), itertools.count()):
        steps = range(tick * {LINES_A_TICK}, (tick + 1) * {LINES_A_TICK})
        sys.stdout.write("".join(f"step {{step}} loss 0.123456 lr 0.0003\\n" for step in steps))
        print("tick", tick, file=sys.stderr)
        metrics.write(json.dumps(dict(step=tick, loss=1 / (tick + 1))) + "\\n")
        time.sleep(max(0, started + (tick + 1) / {TICKS_A_SECOND} - time.monotonic()))
with open("ticks." + os.environ["RANK"], "w") as file:
    file.write(str(tick + 1))
"""


def resident_mib(pid: int) -> float:
    """Without the binary's own pages, which come and go with the machine's cache."""
    for line in Path(f"/proc/{pid}/status").read_text().splitlines():
        if line.startswith("RssAnon:"):
            return int(line.split()[1]) / 1024
    raise BenchError(f"process {pid} has ended")


def descriptors(pid: int) -> float:
    return len(list(Path(f"/proc/{pid}/fd").iterdir()))


# Each with its unit, and by what factor it may grow.
GAUGES: dict[str, tuple[Callable[[int], float], str, float]] = {
    "memory": (resident_mib, "MiB", MEMORY_SLACK),
    "descriptors": (descriptors, "open", 1),
}


def watch(processes: dict[str, int], seconds: float) -> list[Row]:
    """Compares the last tenth of the time with the second. The first is for warming up.

    Each counts with its lowest reading: a leak raises that, and a file that is being read does not.
    """
    series: dict[tuple[str, str], list[float]] = {
        (process, gauge): [] for process in processes for gauge in GAUGES
    }
    for _ in range(READINGS):
        time.sleep(seconds / READINGS)
        for (process, gauge), values in series.items():
            values.append(GAUGES[gauge][0](processes[process]))

    rows, tenth = [], READINGS // 10
    for (process, gauge), values in series.items():
        _, unit, slack = GAUGES[gauge]
        early, late = (min(it) for it in (values[tenth : 2 * tenth], values[-tenth:]))
        name = f"{process}, {gauge} after {seconds / 60:g} min"
        peer = f"after {seconds / 300:g} min"
        rows.append(Row(name, unit, late, peer, early, Target("ratio", slack)))
    return rows


def steps_in_order(lines: Iterable[bytes]) -> int:
    """Counts each worker's lines up to the first that is missing or out of place."""
    counts: Counter[bytes] = Counter()
    for line in lines:
        rank, _, step, *_ = line.split()
        counts[rank] += int(step) == counts[rank]
    return sum(counts.values())


def losses(bench: Bench, record: Path) -> list[Row]:
    ticks = sum(int((bench.folder / f"ticks.{rank}").read_text()) for rank in range(WORKERS))
    lines = ticks * LINES_A_TICK
    with bench.stdout.open("rb") as console:
        shown = steps_in_order(console)
    kept = {
        stream: measure.count_lines(record.glob(f"logs/*.{stream}"))
        for stream in ("stdout", "stderr", "metrics")
    }
    cases = [
        (f"{lines:,} lines on the console", lines, shown),
        (f"{lines + ticks:,} lines in the record", lines + ticks, kept["stdout"] + kept["stderr"]),
        (f"{ticks:,} metrics in the record", ticks, kept["metrics"]),
    ]
    return [
        Row(f"Lost or doubled, of {name}", "lines", abs(sent - got), "none", 0, Target("figure", 1))
        for name, sent, got in cases
    ]


def soak(bench: Bench, seconds: float) -> list[Row]:
    shape = f"{NODES}x{WORKERS // NODES}"
    command: measure.Command
    command = [bench.runyard, "run", "-b", "local", "-j", shape, bench.script("chatty.py", CHATTY)]
    client = bench.start(command)

    def all_print() -> bool:
        if client.poll() is not None:
            raise bench.failure(command, client.returncode)
        return len(list(bench.home.glob("runs/*/logs/*.metrics"))) == WORKERS

    try:
        measure.wait_until("the workers", all_print)
        [record] = bench.home.glob("runs/*")
        agents = measure.agents(str(record))
        measure.expect("agents", len(agents), NODES)
        processes = {"Client": client.pid}
        for number, (outer, inner) in enumerate(agents):
            processes |= {f"Agent {number}, outer": outer, f"Agent {number}, inner": inner}
        rows = watch(processes, seconds)
    finally:
        (bench.folder / "stop").touch()
        client.wait()
    if client.returncode != 0:
        raise bench.failure(command, client.returncode)
    return rows + losses(bench, record)


def main() -> int:
    parser = measure.parser(__doc__)
    parser.add_argument("--minutes", type=float, default=20, help="default: %(default)s")
    args = parser.parse_args()
    return measure.report(args, {"soak": lambda bench: soak(bench, args.minutes * 60)})


if __name__ == "__main__":
    sys.exit(main())
