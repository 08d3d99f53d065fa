#!/usr/bin/env python3
"""Times `--on` over a slow link beside rsync and ssh, and cuts that link at random moments.

It needs the Slurm testbed's variables, and rsync. The login node is the testbed's node1.
"""

from __future__ import annotations

import contextlib
import itertools
import json
import os
import queue
import random
import shlex
import subprocess
import sys
import threading
import time
from collections.abc import Iterator
from pathlib import Path

import measure
from measure import Bench, BenchError, Command, Row, Target

HOST = "node1"
FILES = 5000
ROUND_TRIP = 0.1
# It gives runyard's commands a home folder of their own there.
SSH = """#!/bin/bash
words=("$@")
[[ ${{words[-1]}} != exec* ]] || words[-1]="export HOME={home}; ${{words[-1]}}"
exec /usr/bin/ssh -o ProxyCommand={proxy} -F {config} "${{words[@]}}"
"""
COUNT = "n=0; until [ -e {stop} ]; do echo $n; n=$((n + 1)); sleep 0.01; done"


def delay(command: Command, seconds: float) -> None:
    """Joins stdin and stdout to a command's, with that delay each way."""
    child = subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE)
    assert child.stdin and child.stdout

    def read(source: int, blocks: queue.SimpleQueue[tuple[float, bytes]]) -> None:
        while block := os.read(source, 1 << 18):
            blocks.put((time.monotonic() + seconds, block))
        blocks.put((0, b""))

    def carry(source: int, target: int) -> None:
        blocks: queue.SimpleQueue[tuple[float, bytes]] = queue.SimpleQueue()
        threading.Thread(target=read, args=(source, blocks), daemon=True).start()
        with open(target, "wb", closefd=False) as file:
            for due, block in itertools.takewhile(lambda it: it[1], iter(blocks.get, None)):
                time.sleep(max(due - time.monotonic(), 0))
                file.write(block)
                file.flush()
        child.kill()

    threading.Thread(target=carry, args=(0, child.stdin.fileno()), daemon=True).start()
    carry(child.stdout.fileno(), 1)


def cut(bench: Bench) -> None:
    for socket in Path(bench.env["XDG_RUNTIME_DIR"]).glob("*/*"):
        if socket.is_socket():
            subprocess.run(["ssh", "-S", socket, "-O", "exit", HOST], capture_output=True)


@contextlib.contextmanager
def login_node(bench: Bench, round_trip: float) -> Iterator[Path]:
    """Gives the home folder there."""
    home, tools, config = (
        bench.folder / "there",
        bench.folder / "bin",
        os.environ["RUNYARD_TEST_SSH_CONFIG"],
    )
    for folder in (home, tools):
        folder.mkdir()
    variables = f"export PATH={os.environ['PATH']} SLURM_CONF={os.environ['SLURM_CONF']}"
    (home / ".bash_profile").write_text(variables)
    link = [
        sys.executable,
        __file__,
        "delay",
        str(round_trip / 2),
        f"{Path(config).parent}/proxy",
        "-",
        "TCP4:%h:%p,nodelay",
    ]
    script = SSH.format(home=home, proxy=shlex.quote(shlex.join(link)), config=config)
    bench.script("bin/ssh", script).chmod(0o755)
    bench.env |= {"PATH": f"{tools}:{bench.env['PATH']}", "XDG_RUNTIME_DIR": str(bench.folder)}
    try:
        yield home
    finally:
        cut(bench)


def submission(bench: Bench, repetitions: int) -> list[Row]:
    project, content = bench.hello_project(), random.Random(0)
    for number in range(FILES):
        file = project / f"package{number // 50}/module{number}.py"
        file.parent.mkdir(exist_ok=True)
        file.write_text("".join(f"x{line} = {content.random()}\n" for line in range(150)))
    subprocess.run("git init -q && git add .", shell=True, cwd=project, check=True)
    edits = itertools.count()

    def timed(line: str, has_edit: bool = True) -> float:
        measure.wait_until("an empty queue", lambda: not subprocess.check_output(["squeue", "-h"]))
        if has_edit:
            (project / "hello.py").write_text(f"print({next(edits)})\n")
        return bench.time(["bash", "-ec", f"cd {project}; {line}"])

    with login_node(bench, ROUND_TRIP) as home:
        # The peer shares one connection too.
        ssh = f"ssh -o ControlMaster=auto -o ControlPersist=600 -S {bench.folder}/peer/socket"
        (bench.folder / "peer").mkdir()
        there = f"{ssh} {HOST} 'source {home}/.bash_profile; cd {home}/copy; %s'"
        sync = f"rsync -az --delete --exclude=.git -e '{ssh}' ./ {HOST}:{home}/copy"
        bench.time(["bash", "-c", f"{ssh} {HOST} mkdir {home}/copy"])
        submit = measure.interleave(
            repetitions,
            lambda: timed(f"{bench.runyard} run --on {HOST} -b slurm -d hello.py"),
            lambda: timed(f"{sync}; " + there % 'sbatch -o /dev/null --wrap "python3 hello.py"'),
        )
        status = measure.interleave(
            repetitions,
            lambda: timed(f"{bench.runyard} status last", has_edit=False),
            lambda: timed(there % "squeue --me", has_edit=False),
        )
    name = f"Submitting again over ssh, with {FILES:,} files"
    return [
        Row(name, "s", submit[0], "rsync and ssh sbatch", submit[1], Target("figure", 2)),
        Row(name, "s", submit[0], "rsync and ssh sbatch", submit[1], Target("ratio", 1)),
        Row("Status over ssh", "s", status[0], "ssh squeue", status[1], Target("figure", 0.5)),
    ]


def cuts(bench: Bench, count: int) -> list[Row]:
    """Half of the cuts fall in submissions, and half while a run is followed."""
    moments, project = random.Random(0), bench.hello_project()
    run: Command = [bench.runyard, "run", "--on", HOST, "-b", "slurm"]

    def start(*words: str) -> subprocess.Popen[bytes]:
        with bench.stdout.open("wb") as stdout, bench.stderr.open("wb") as stderr:
            return subprocess.Popen(
                [*run, *words],
                cwd=project,
                env=bench.env,
                stdin=subprocess.DEVNULL,
                stdout=stdout,
                stderr=stderr,
            )

    def log_in() -> None:
        subprocess.run(
            [bench.runyard, "site", "--on", HOST], env=bench.env, check=True, capture_output=True
        )

    with login_node(bench, ROUND_TRIP / 5) as home:
        for _ in range(count // 2):
            log_in()
            client = start("-d", "true")
            time.sleep(moments.uniform(0.02, 0.3))
            cut(bench)
            if client.wait():
                raise bench.failure(run, client.returncode)
        client = start("sh", "-c", COUNT.format(stop=home / "stop"))
        measure.wait_until("the first line", lambda: bench.stdout.stat().st_size > 0)
        for _ in range(count - count // 2):
            log_in()
            time.sleep(moments.uniform(0, 0.3))
            cut(bench)
        (home / "stop").touch()
        if client.wait():
            raise bench.failure(run, client.returncode)
        shown = bench.stdout.read_text().splitlines()
        written = bench.call("logs", "last").splitlines()
        runs = json.loads(bench.call("list", "--on", HOST, "--json"))
    if len(written) < count:
        raise BenchError("the run has printed too little")
    wrong = sum(one != other for one, other in itertools.zip_longest(shown, written))
    surplus = abs(len(runs) - count // 2 - 1)
    return [
        Row(
            f"Lines lost or doubled in {count} cuts", "lines", wrong, "none", 0, Target("figure", 1)
        ),
        Row(
            f"Jobs lost or doubled in {count} cuts", "jobs", surplus, "none", 0, Target("figure", 1)
        ),
    ]


def main() -> int:
    parser = measure.parser(__doc__)
    parser.add_argument("--repetitions", type=int, default=11, metavar="N")
    parser.add_argument("--cuts", type=int, default=100, metavar="N")
    args = parser.parse_args()
    benchmarks = {
        "submission": lambda bench: submission(bench, args.repetitions),
        "cuts": lambda bench: cuts(bench, args.cuts),
    }
    return measure.report(args, benchmarks)


if __name__ == "__main__":
    if sys.argv[1:2] == ["delay"]:
        delay(sys.argv[3:], float(sys.argv[2]))
    else:
        sys.exit(main())
