"""Measures restarts, and training under faults, beside torchrun. Prints a Markdown table.

Exits with 1 if a target is missed, and with 2 if something could not be measured.
It takes about ten minutes, and needs an idle machine.
"""

from __future__ import annotations

import os
import queue
import signal
import statistics
import subprocess
import sys
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import local
import measure
from measure import Bench, BenchError, Command, Row, Target

WORKERS = 2
KILLS = 7
# An attempt that dies younger than ten seconds makes runyard back off.
ATTEMPT_SECONDS = 11
FAULT_SECONDS = 20
TRAINING_SECONDS = 125
HANG_TIMEOUT = "500ms"
# torchrun notices a hang only when a collective times out, by default after half an hour.
COLLECTIVE_SECONDS = 5
DDP = Path(__file__).resolve().parents[1] / "examples/ddp.py"

REDUCE = """
import os, time, torch, torch.distributed as dist
dist.init_process_group("gloo")
dist.all_reduce(torch.ones(1))
if dist.get_rank() == 1:
    print(f"reduced pid {os.getpid()}\\n", end="", flush=True)
while True:
    time.sleep(0.05)
    dist.all_reduce(torch.ones(1))
"""

# A line's words, and when it came. No words mean the end.
Lines = queue.Queue[tuple[float, list[str]]]


def runyard(bench: Bench, *arguments: str | Path) -> Command:
    return local.run(bench, "-j", str(WORKERS), "--restarts", "99", *arguments)


def torchrun(bench: Bench, *arguments: str | Path) -> Command:
    """With its shared store off, since a stock init_process_group fails on that after a restart."""
    flags = [f"--nproc-per-node={WORKERS}", "--max-restarts=99", "--standalone"]
    launcher = local.torchrun(bench, *flags, "--local-addr=127.0.0.1", *arguments)
    return ["env", "TORCH_DISABLE_SHARE_RDZV_TCP_STORE=1", "GLOO_SOCKET_IFNAME=lo", *launcher]


@contextmanager
def following(bench: Bench, command: Command) -> Iterator[Lines]:
    lines: Lines = queue.Queue()
    with bench.stderr.open("wb") as stderr:
        process = subprocess.Popen(
            command,
            cwd=bench.folder,
            env=bench.env,
            stdin=subprocess.DEVNULL,
            stdout=subprocess.PIPE,
            stderr=stderr,
            text=True,
        )

    def read() -> None:
        for line in process.stdout or ():
            words = [word for word in line.split() if not word.startswith("[")]
            lines.put((time.perf_counter(), words or ["blank"]))
        lines.put((time.perf_counter(), []))

    threading.Thread(target=read, daemon=True).start()
    try:
        yield lines
    finally:
        process.terminate()
        process.wait()


def next_line(bench: Bench, lines: Lines) -> tuple[float, list[str]]:
    try:
        when, words = lines.get(timeout=measure.TIMEOUT)
    except queue.Empty:
        raise BenchError("the workers have fallen silent") from None
    if not words:
        raise BenchError(f"the run ended early:\n{bench.stderr.read_text()[-2000:]}")
    return when, words


def time_to_recover(bench: Bench, command: Command) -> float:
    """The median time from killing a worker to the first all-reduce of the next attempt."""
    times = []
    with following(bench, command) as lines:
        _, words = next_line(bench, lines)
        for _ in range(KILLS):
            time.sleep(ATTEMPT_SECONDS)
            killed = time.perf_counter()
            os.kill(int(words[-1]), signal.SIGKILL)
            reduced, words = next_line(bench, lines)
            times.append(reduced - killed)
    return statistics.median(times)


def restart(bench: Bench) -> list[Row]:
    script = bench.script("reduce.py", REDUCE)
    warm = time_to_recover(bench, runyard(bench, "--preload", "torch", script))
    peer = time_to_recover(bench, torchrun(bench, script))
    cold = time_to_recover(bench, runyard(bench, "--preload", "off", script))
    name = "From a worker's death to the next all-reduce"
    return [
        Row(f"{name}, with `--preload torch`", "s", warm, "torchrun", peer, Target("speedup", 10)),
        Row(f"{name}, with `--preload off`", "s", cold, "torchrun", peer, Target("ratio", 1)),
    ]


def train(bench: Bench, command: Command, disturb: bool) -> tuple[float, float, str]:
    """Returns the seconds from the first step to the last, how many were lost, and the weights.

    Lost is all the time from the last new step before a fault to the first new step after it.
    """
    pids: dict[str, int] = {}
    began = advanced = lost = 0.0
    furthest = faults = 0
    is_recovering = False
    with following(bench, command) as lines:
        while True:
            when, words = next_line(bench, lines)
            if words[0] == "weights":
                measure.say(f"  {faults} faults cost {lost:.1f} s of {advanced - began:.1f} s")
                return advanced - began, lost, words[1]
            if words[0] == "rank":
                # A restart that no fault called for is lost time too.
                pids[words[1]], is_recovering = int(words[3]), furthest > 0
            if words[0] != "step" or int(words[1]) <= furthest:
                continue
            lost += when - advanced if is_recovering else 0
            began, advanced, furthest, is_recovering = began or when, when, int(words[1]), False
            if disturb and when - began >= FAULT_SECONDS * (faults + 1):
                # Kills and hangs in turn, of each rank in turn.
                fault = signal.SIGSTOP if faults % 2 else signal.SIGKILL
                os.kill(pids[str(faults // 2 % WORKERS)], fault)
                faults += 1
                if faults == TRAINING_SECONDS // FAULT_SECONDS:
                    disturb = False


def chaos(bench: Bench) -> list[Row]:
    sample = 3_000
    seconds, _, _ = train(bench, runyard(bench, DDP, "--steps", str(sample)), disturb=False)
    steps = round(sample * TRAINING_SECONDS / seconds)

    def script(name: str) -> list[str | Path]:
        return [DDP, "--steps", str(steps), "--checkpoint-dir", bench.folder / name]

    _, _, expected = train(bench, runyard(bench, *script("calm")), disturb=False)
    shares = []
    for command in [
        runyard(bench, "--preload", "torch", "--hang-timeout", HANG_TIMEOUT, *script("ours")),
        torchrun(bench, *script("peer"), "--timeout", str(COLLECTIVE_SECONDS)),
    ]:
        seconds, lost, weights = train(bench, command, disturb=True)
        if weights != expected:
            raise BenchError(f"the weights differ from an undisturbed run's under {command[0]}")
        shares.append(100 * lost / seconds)
    name = f"Time not productive, with a fault every {FAULT_SECONDS} s"
    return [Row(name, "%", shares[0], "torchrun", shares[1], Target("figure", 5))]


def main() -> int:
    benchmarks = {"restart": restart, "chaos": chaos}
    parser = measure.parser(__doc__)
    parser.add_argument("--only", choices=benchmarks)
    args = parser.parse_args()
    return measure.report(args, {args.only: benchmarks[args.only]} if args.only else benchmarks)


if __name__ == "__main__":
    sys.exit(main())
