"""Measures a transformer's training under a fault a minute, beside torchrun and torchft.

Prints a Markdown table. Exits with 1 if a target is missed, and with 2 if something could not be
measured. It takes about 15 minutes, and needs an idle machine and a Python that has torchft.
"""

from __future__ import annotations

import functools
import math
import os
import signal
import statistics
import sys
import threading
from collections.abc import Callable, Sequence
from contextlib import suppress
from pathlib import Path

import local
import measure
import recovery
from measure import Bench, Command, Row, Target

SCRIPT = Path(__file__).with_name("transformer.py")
RANKS = 2
FAULT_SECONDS = 60
# A step that takes longer than this many usual ones has been held up, and the excess is lost.
SLOWEST_STEP = 1.25
# For each of these there is a fault, in the middle of its minute.
KILLS_AND_STOPS = [signal.SIGKILL, signal.SIGSTOP]
DEADLOCKS = [signal.SIGUSR1] * 2
PEER_TIMEOUT = 5

TORCHFT = """
trap 'kill $started' TERM
"${0%/*}/torchft_lighthouse" --min_replicas 1 --quorum_tick_ms 20 --join_timeout_ms 1000 \
  --heartbeat_timeout_ms 1000 --bind 127.0.0.1:29510 &
started=$!
for replica in 0 1; do
  REPLICA_GROUP_ID=$replica TORCHFT_LIGHTHOUSE=http://127.0.0.1:29510 GLOO_SOCKET_IFNAME=lo \
    "$0" -m torch.distributed.run --max-restarts=99 --master-port=2960$replica "$1" torchft &
  started="$started $!"
done
wait
wait
"""


def runyard(bench: Bench, *arguments: str) -> Command:
    return local.run(bench, "-j", str(RANKS), SCRIPT, "runyard", *arguments)


def lost_percent(
    bench: Bench, command: Command, faults: Sequence[signal.Signals], ends_stopped: bool = False
) -> float:
    """Of the ranks' time since the first step, that which went into no step that was kept.

    With `ends_stopped`, a stopped rank is killed after a time-out, as a peer may never do.
    """
    pids: dict[int, int] = {}
    seconds: list[dict[int, float]] = [{} for _ in range(RANKS)]
    began, struck, latest = 0.0, 0, [0.0] * RANKS
    with recovery.following(bench, command) as lines:
        while True:
            when, (kind, *numbers) = recovery.next_line(bench, lines)
            if kind == "rank":
                pids[int(numbers[0])] = int(numbers[1])
            if kind != "step":
                continue
            if not began:
                began = when
                continue
            if int(numbers[1]) == 1 and struck:
                raise measure.BenchError("the training has begun again from nothing")
            latest[int(numbers[0])] = when
            # A step that is done again counts once.
            seconds[int(numbers[0])][int(numbers[1])] = float(numbers[2])
            if when - began >= FAULT_SECONDS * len(faults):
                break
            if struck < len(faults) and when - began >= FAULT_SECONDS * (struck + 0.5):
                # At another moment of the step each time.
                delay, victim = (
                    float(numbers[2]) * (struck + 0.5) / len(faults),
                    pids[struck % RANKS],
                )
                threading.Timer(delay, os.kill, (victim, faults[struck])).start()
                if ends_stopped and faults[struck] == signal.SIGSTOP:
                    threading.Timer(delay + PEER_TIMEOUT, os.kill, (victim, signal.SIGKILL)).start()
                struck += 1
    if when - min(latest) > PEER_TIMEOUT:
        raise measure.BenchError("a rank has not come back after a fault")
    steps = [value for rank in seconds for step, value in rank.items() if step > 0]
    usual = statistics.median(steps)
    kept = sum(min(value, SLOWEST_STEP * usual) for value in steps) / RANKS
    measure.say(
        f"  {len(steps) / RANKS:.0f} steps of {usual:.3f} s: {kept:.1f} s of {when - began:.1f} s"
    )
    return 100 * (1 - kept / (when - began))


def with_best_interval(bench: Bench, way: str) -> Command:
    """By Young's formula, from a short run that times a step and a save."""

    def command(every: int, *more: str) -> Command:
        folder = bench.folder / f"{way}-{every}-{len(more)}"
        folder.mkdir()
        return recovery.torchrun(
            bench, SCRIPT, way, f"--every={every}", f"--folder={folder}", *more
        )

    bench.time(command(4, "--steps=17"))
    lines = [line.split() for line in bench.stdout.read_text().splitlines()]
    step, save = (
        statistics.median(float(it[-1]) for it in lines if it[0] == kind)
        for kind in ("step", "saved")
    )
    every = max(1, round(math.sqrt(2 * save * FAULT_SECONDS) / step))
    measure.say(
        f"  {way}: a save holds the training up for {save:.2f} s, so it comes every {every} steps"
    )
    return command(every)


def faults(bench: Bench, peers: Sequence[str]) -> list[Row]:
    ours = lost_percent(bench, runyard(bench), KILLS_AND_STOPS)
    name, rows = "Time lost with a kill or a stop each minute", []
    for peer in peers:
        command: Command
        if peer == "torchft":
            command = [*measure.offline(), "sh", "-c", TORCHFT, bench.python, SCRIPT]
        else:
            command, peer = with_best_interval(bench, peer), f"torchrun with {peer}"
        theirs = lost_percent(bench, command, KILLS_AND_STOPS, ends_stopped=True)
        rows.append(Row(name, "%", ours, peer, theirs, Target("figure", 5)))
    return rows or [Row(name, "%", ours, "none", 0, Target("figure", 5))]


def deadlocks(bench: Bench) -> list[Row]:
    lost = lost_percent(bench, runyard(bench), DEADLOCKS)
    return [Row("Time lost with a deadlock each minute", "%", lost, "none", 0, None)]


def slots_mib(pid: int) -> float:
    """The memory of the slots that a worker's agent holds."""
    agent = Path(f"/proc/{pid}/stat").read_text().rpartition(")")[2].split()[1]
    blocks = 0
    for file in Path(f"/proc/{agent}/fd").iterdir():
        with suppress(OSError):  # It was closed meanwhile.
            blocks += file.stat().st_blocks * ("kept-state" in file.readlink().name)
    return blocks / 2048


def restore(bench: Bench, layers: int) -> tuple[float, float]:
    """The median seconds of a restore after a kill, and the slots' memory."""
    times: list[float] = []
    steps = pid = 0
    command = local.run(
        bench, "-j", str(RANKS), "--keep-every=1", SCRIPT, "runyard", f"--layers={layers}"
    )
    with recovery.following(bench, command) as lines:
        while len(times) < 4:
            _, (kind, *numbers) = recovery.next_line(bench, lines)
            if kind == "rank":
                steps, pid = 0, int(numbers[1])
            times += [float(numbers[0])] if kind == "restored" else []
            steps += kind == "step"
            if steps == 3 * RANKS and kind == "step":
                memory = slots_mib(pid)
                os.kill(pid, signal.SIGKILL)
    return statistics.median(times[1:]), memory


def scaling(bench: Bench) -> list[Row]:
    # These have 13.8 and 138 million parameters.
    small, large = restore(bench, 6), restore(bench, 76)
    peer, target = "a tenth of the state", Target("ratio", 10)
    return [
        Row("Restoring 1.7 GB of kept state", "s", large[0], peer, small[0], target),
        Row("Memory for keeping that", "MiB", large[1], peer, small[1], target),
    ]


def main() -> int:
    parser = measure.parser(__doc__)
    peers = ["checkpoints", "async_save", "torchft"]
    parser.add_argument("--peers", nargs="*", choices=peers, default=peers)
    parser.add_argument("--only", choices=["faults", "deadlocks", "scaling"])
    args = parser.parse_args()
    benchmarks: dict[str, Callable[[Bench], list[Row]]] = {
        "faults": functools.partial(faults, peers=args.peers),
        "deadlocks": deadlocks,
        "scaling": scaling,
    }
    return measure.report(
        args, {name: it for name, it in benchmarks.items() if args.only in (None, name)}
    )


if __name__ == "__main__":
    sys.exit(main())
