"""Measures restarts beside torchrun. Prints a Markdown table.

Exits with 1 if a target is missed, and with 2 if something could not be measured.
It takes about five minutes, and needs an idle machine.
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


def main() -> int:
    return measure.report(measure.parser(__doc__).parse_args(), {"restart": restart})


if __name__ == "__main__":
    sys.exit(main())
