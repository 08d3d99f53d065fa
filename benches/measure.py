"""What all benchmarks share: timing beside peers, readings of processes, and the table."""

from __future__ import annotations

import argparse
import json
import os
import random
import shutil
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal, Union

Command = Sequence[Union[str, Path]]
TIMEOUT = 300


class BenchError(Exception):
    """A figure could not be measured, which is not the same as a missed target."""


@dataclass(frozen=True)
class Target:
    """A bound on the ratio to the peer, on its inverse, or on the figure itself."""

    kind: Literal["ratio", "speedup", "figure"]
    bound: float


@dataclass(frozen=True)
class Row:
    """One figure beside its peer's. Less is better for both."""

    name: str
    unit: str
    figure: float
    peer: str
    peer_figure: float
    # None for a peer that is only shown for comparison.
    target: Target | None

    @property
    def met(self) -> bool:
        if self.target is None:
            return True
        if self.target.kind == "ratio":
            return self.figure <= self.peer_figure * self.target.bound
        if self.target.kind == "speedup":
            return self.figure * self.target.bound <= self.peer_figure
        return self.figure < self.target.bound

    def cells(self) -> list[str]:
        kind, bound = (self.target.kind, self.target.bound) if self.target else (None, 0)
        ratio = f"{digits(self.figure / self.peer_figure)}x" if self.peer_figure else ""
        target = f"at most {bound:g}x" if kind else "none"
        if kind == "speedup":
            ratio = f"{digits(self.peer_figure / self.figure)}x faster"
            target = f"at least {bound:g}x faster"
        elif kind == "figure":
            target = f"under {bound:g} {self.unit}"
        return [
            self.name,
            f"{digits(self.figure)} {self.unit}",
            f"{self.peer}: {digits(self.peer_figure)} {self.unit}" if ratio else self.peer,
            ratio,
            target,
            ("met" if self.met else "**missed**") if kind else "",
        ]


def digits(number: float) -> str:
    """Three significant ones, and no exponent."""
    return f"{float(f'{number:.3g}'):,g}"


def table(rows: Iterable[Row]) -> str:
    header = ["Benchmark", "runyard", "Peer", "Ratio", "Target", "Result"]
    lines = [header, ["---"] * len(header), *(row.cells() for row in rows)]
    return "\n".join(f"| {' | '.join(line)} |" for line in lines)


def machine() -> str:
    lines = Path("/proc/cpuinfo").read_text().splitlines()
    models = [line.partition(":")[2].strip() for line in lines if line.startswith("model name")]
    model = models[0] if models else os.uname().machine
    return f"{len(os.sched_getaffinity(0))} CPUs ({model}), Linux {os.uname().release}"


def say(message: str) -> None:
    print(message, file=sys.stderr, flush=True)


def interleave(repetitions: int, *trials: Callable[[], float]) -> list[float]:
    """Returns each trial's median, after one round that only warms caches.

    Trials take turns, and each round starts with the next one, so that neither a change in the
    machine's load nor a place in the order favours any of them.
    """
    samples: list[list[float]] = [[] for _ in trials]
    for turn in range(repetitions + 1):
        for offset in range(len(trials)):
            index = (turn + offset) % len(trials)
            samples[index].append(trials[index]())
    return [statistics.median(values[1:]) for values in samples]


def at_any_phase(trial: Callable[[], float]) -> Callable[[], float]:
    """A cluster works on a beat of a second, which trials in a row would fall in with.

    Every trial gets the same delays, in the same order.
    """
    phases = random.Random(0)

    def delayed() -> float:
        time.sleep(phases.random())
        return trial()

    return delayed


def offline() -> list[str]:
    """Runs a peer with no telemetry and only loopback. Each step execs, so the pid is its."""
    unshare = ["unshare", "--net", *(["--map-root-user"] if os.geteuid() else [])]
    loopback = ["sh", "-ec", 'PATH="$PATH:/usr/sbin:/sbin" ip link set lo up; exec "$@"', "sh"]
    return [*unshare, *loopback, "env", "DO_NOT_TRACK=1", "OTEL_SDK_DISABLED=true"]


def wait_until(what: str, condition: Callable[[], bool]) -> None:
    deadline = time.monotonic() + TIMEOUT
    while not condition():
        if time.monotonic() > deadline:
            raise BenchError(f"timed out waiting for {what}")
        time.sleep(0.05)


def count_lines(paths: Iterable[Path]) -> int:
    return sum(path.read_bytes().count(b"\n") for path in paths)


def expect(what: str, actual: int, wanted: int) -> None:
    if actual != wanted:
        raise BenchError(f"expected {wanted:,} {what}, found {actual:,}")


def peak_mib(pid: int) -> float:
    """The most that the process has ever had resident."""
    return status_mib(pid, "VmHWM")


def status_mib(pid: int, field: str) -> float:
    for line in Path(f"/proc/{pid}/status").read_text().splitlines():
        if line.startswith(f"{field}:"):
            return int(line.split()[1]) / 1024
    raise BenchError(f"process {pid} has ended")


def cpu_seconds(pid: int) -> float:
    """The scheduler's own count. Unlike a sum over /proc/PID/task, it keeps threads that ended."""
    return time.clock_gettime(~pid << 3 | 2)  # the id that clock_getcpuclockid(3) gives on Linux


def agents(record: str) -> list[list[int]]:
    """The agents of a run on this machine, each as its outer and its inner process."""
    wanted = [b"agent", b"--record", os.fsencode(record)]
    parents: dict[int, int] = {}
    for folder in Path("/proc").glob("[0-9]*"):
        try:
            if (folder / "cmdline").read_bytes().split(b"\0")[1:4] == wanted:
                after_name = (folder / "stat").read_text().rpartition(")")[2]
                parents[int(folder.name)] = int(after_name.split()[1])
        except OSError:  # it ended meanwhile
            continue
    return [[parent, pid] for pid, parent in parents.items() if parent in parents]


class Bench:
    """A scratch folder with its own RUNYARD_HOME, and one environment for runyard and its peers."""

    def __init__(self, runyard: Path, python: Path, folder: Path) -> None:
        self.runyard = runyard
        self.python = python
        self.folder = folder
        self.home = folder / "home"
        self.stdout = folder / "stdout"
        self.stderr = folder / "stderr"
        # The user's own site and backend, or a ban on bytecode, must not change what is measured.
        own = ("RUNYARD", "AUDIOCRAFT", "PYTHONDONTWRITEBYTECODE")
        self.env = {
            **{k: v for k, v in os.environ.items() if not k.startswith(own)},
            "PATH": f"{python.parent}{os.pathsep}{os.environ['PATH']}",
            "RUNYARD_HOME": str(self.home),
            "XDG_CONFIG_HOME": str(folder / "config"),
            "XDG_CACHE_HOME": str(folder / "cache"),
        }

    def script(self, name: str, source: str) -> Path:
        path = self.folder / name
        path.write_text(source)
        return path

    def start(self, command: Command) -> subprocess.Popen[bytes]:
        """Starts a command, with its output in the files `stdout` and `stderr`."""
        with self.stdout.open("wb") as stdout, self.stderr.open("wb") as stderr:
            return subprocess.Popen(
                command,
                cwd=self.folder,
                env=self.env,
                stdin=subprocess.DEVNULL,
                stdout=stdout,
                stderr=stderr,
            )

    def time(self, command: Command) -> float:
        """Runs a command to its end, and returns the seconds that it took."""
        self.stdout.unlink(missing_ok=True)  # freeing a large file is no part of the next trial
        started = time.perf_counter()
        # No timeout: with one, wait() polls, and would add tens of milliseconds.
        status = self.start(command).wait()
        seconds = time.perf_counter() - started
        if status != 0:
            raise self.failure(command, status)
        return seconds

    def first_line(self, folder: Path, command: Command, lines: int) -> float:
        """Seconds until the first of its lines. The end is waited for, and not counted."""
        with self.stderr.open("wb") as stderr:
            started = time.perf_counter()
            with subprocess.Popen(
                command,
                cwd=folder,
                env=self.env,
                stdin=subprocess.DEVNULL,
                stdout=subprocess.PIPE,
                stderr=stderr,
            ) as process:
                times = [time.perf_counter() - started for _ in process.stdout or ()]
        if process.returncode != 0 or len(times) != lines:
            raise self.failure(command, process.returncode)
        return times[0]

    def hello_project(self) -> Path:
        """A folder to submit from, whose hello.py prints one line."""
        project = self.folder / "project"
        project.mkdir()
        (project / "hello.py").write_text("import os\nprint('rank', os.environ['RANK'])\n")
        return project

    def failure(self, command: Command, status: int) -> BenchError:
        words = self.stderr.read_text(errors="replace")[-2000:]
        return BenchError(f"{' '.join(map(str, command))} exited with {status}\n{words}")

    def call(self, *arguments: str | Path) -> str:
        """Runs runyard, and returns what it printed."""
        self.time([self.runyard, *arguments])
        return self.stdout.read_text().strip()

    def status(self, run: str) -> dict[str, Any]:
        status: dict[str, Any] = json.loads(self.call("status", run, "--json"))
        return status


def install_package(bench: Bench) -> None:
    """Gives the benchmark's Pythons this clone's package, with bytecode as pip would."""
    package = bench.folder / "site-packages/runyard"
    shutil.copytree(Path(__file__).resolve().parents[1] / "python/runyard", package)
    bench.time([bench.python, "-m", "compileall", "-q", package])
    bench.env.update(PYTHONPATH=str(package.parent), RUNYARD_BINARY=str(bench.runyard))


def parser(description: str | None) -> argparse.ArgumentParser:
    """The arguments that every benchmark takes."""
    parser = argparse.ArgumentParser(description=description)
    release = Path(__file__).resolve().parents[1] / "target/release/runyard"
    parser.add_argument("--runyard", type=Path, default=release, metavar="PATH")
    parser.add_argument("--python", default=sys.executable, metavar="PATH", help="for the workers")
    return parser


def real_python(python: str) -> Path:
    """Looks through a version manager's shim, whose own start would hide the launcher's."""
    ask = [python, "-c", "import sys; print(sys.executable)"]
    path = Path(subprocess.check_output(ask, text=True).strip())
    if not path.with_name("python3").samefile(path):
        raise BenchError(f"runyard would run {path.with_name('python3')}, which is not {path}")
    return path


def report(args: argparse.Namespace, benchmarks: Mapping[str, Callable[[Bench], list[Row]]]) -> int:
    """Prints the table. Returns 1 if a target is missed, and 2 if a figure is not measured."""
    if not args.runyard.is_file():
        say(f"there is no {args.runyard}: run `cargo build-static`, or pass --runyard")
        return 2
    rows: list[Row] = []
    unmeasured = False
    for name, benchmark in benchmarks.items():
        say(f"measuring {name}")
        with tempfile.TemporaryDirectory(prefix="runyard-bench-") as folder:
            try:
                python = real_python(args.python)
                rows += benchmark(Bench(args.runyard.resolve(), python, Path(folder)))
            except (BenchError, OSError, subprocess.CalledProcessError) as error:
                say(f"could not measure {name}: {error}")
                unmeasured = True

    print(f"{table(rows)}\n\nMeasured on {machine()}.")
    if unmeasured:
        return 2
    return 0 if all(row.met for row in rows) else 1
