"""Small jobs of each kind, whose results are known and whose every piece of work leaves a trace."""

import contextlib
import json
import os
import signal
import subprocess
import sys
import time
from collections import Counter
from pathlib import Path

import pytest

from runyard import _binary

# Only there to turn a hang into a failure.
PATIENCE = 240
STEPS = 4
# Without this right, root obeys the modes of files as other users do.
AS_A_USER = [] if os.geteuid() else ["setpriv", "--bounding-set", "-dac_override"]

# Notes that a piece of work has begun, and waits there if the test says so.
BEGIN = """
echo "$1" >> "$WORKLOAD/trace"
while [ -e "$WORKLOAD/hold-$1" ]; do sleep 0.02; done
sleep 0.03
"""
# It has a child in a session of its own, which only runyard will end.
TRAINER = f"""
setsid sleep 600 > /dev/null 2>&1 &
checkpoint="$RUNYARD_OUTPUT_DIR/$1.checkpoint" step=0 sum=$1
if [ -e "$checkpoint" ]; then read step sum < "$checkpoint"; fi
while [ $step -lt {STEPS} ]; do
    sh begin.sh $1.$step
    step=$((step + 1)) sum=$((sum * 31 + 7))
    /bin/echo $step $sum > "$checkpoint.$$"
    mv "$checkpoint.$$" "$checkpoint"
    echo step $step
    echo "{{\\"sum\\": $sum}}" >> "$RUNYARD_METRICS"
done
sh begin.sh $1.end
"""
TASK = """
setsid sleep 600 > /dev/null 2>&1 &
sh begin.sh $(echo $RUNYARD_TASK | tr / .)
cd "$RUNYARD_OUTPUT_DIR"
case $RUNYARD_TASK in
    square/*) name=$1.square value=$(($1 * $1)) ;;
    double/*) name=$(basename "$1").double value=$((2 * $(cat "$1"))) ;;
    merge) name=result value=$(cat *.double | xargs) ;;
esac
/bin/echo $value > draft.$$
mv draft.$$ $name
echo made $name
"""
STAGES = """
nodes: 2
procs: 2
tasks:
  square: {command: [sh, -e, task.sh, "{}"], lines: items.txt}
  double: {command: [sh, -e, task.sh, "{}"], glob: "{output_dir}/*.square", after: [square]}
  merge: {command: [sh, -e, task.sh], after: [double]}
  last: {command: [sh, begin.sh, last], after: [merge]}
"""
PIPELINE = """
import os, subprocess
import runyard.data

def begin(name):
    subprocess.run(["sh", "begin.sh", name], check=True)

def note(table):
    begin(f"part.{table['x'][0].as_py() // 100}")
    return table

with runyard.data.init(job_name="sums", nodes=2, resources={"cpus": 1}, progress=False) as sp:
    rows = sp.from_items([{"key": x % 7, "x": x} for x in range(600)]).repartition(6, by_rows=True)
    hashed = rows.map_batches(note).repartition(3, hash_by="key")
    sums = sp.partial_sql("select key, sum(x)::bigint as x from {0} group by key", hashed)
    # The script may be killed after its job has ended, and its next run is then another job.
    sums.write_parquet(os.environ["RUNYARD_HOME"] + "/output/sums", mode="overwrite")
    begin("end")
"""


def leave_out(reason):
    (pytest.fail if "RUNYARD_TEST_NO_SKIPS" in os.environ else pytest.skip)(reason)


def eventually(what, probe, pause=0.02):
    deadline = time.monotonic() + PATIENCE
    while not (value := probe()):
        assert time.monotonic() < deadline, f"gave up waiting for {what()}"
        time.sleep(pause)
    return value


def state_of(record):
    """Read without runyard, which would also clear up."""
    with contextlib.suppress(OSError, ValueError):
        versions = Path(record).glob("state/[0-9]*.json")
        return json.loads(max(versions, key=lambda path: int(path.stem)).read_bytes())
    return {}


class Workload:
    """A project and a home in `folder`. `middle` and `last` name two of its pieces of work.

    The trace is outside the project, since each point of a sweep has a working folder of its own.
    """

    def __init__(self, folder):
        self.folder, self.home = folder, folder / "home"
        self.home.mkdir(parents=True)
        self.project = folder / "project"
        self.project.mkdir()
        self.before = AS_A_USER
        self.temporary = folder / "tmp"
        self.temporary.mkdir()
        self.env = {**os.environ, "RUNYARD_HOME": str(self.home), "RUNYARD_BACKEND": "local"}
        self.env.update(TMPDIR=str(self.temporary), WORKLOAD=str(folder))
        (folder / "trace").touch()
        for name, text in {"begin.sh": BEGIN, **dict(self.files)}.items():
            (self.project / name).write_text(text)

    def __enter__(self):
        self.clients = []
        return self

    def __exit__(self, *_):
        self.kill_all()
        for client in self.clients:
            client.wait()
        # It clears up after agents that were killed.
        for record in self.home.glob("runs/*"):
            self.call("status", record.name)

    def kill_all(self):
        """As when the machine goes down: all are stopped first, so that none can react."""
        killed = False
        while processes := self.processes():
            kill(processes, signal.SIGSTOP)
            killed |= kill(processes)
        return killed

    def wait_for_processes(self):
        eventually(self.processes, lambda: not self.processes(), pause=0.1)

    def wait_for_result(self):
        eventually(self.result, lambda: self.result() == self.expected)

    def start(self, command=None):
        with (self.folder / "console").open("wb") as console:
            streams = {"stdin": subprocess.DEVNULL, "stdout": console, "stderr": console}
            command = [*self.before, *(command or self.command())]
            client = subprocess.Popen(command, cwd=self.project, env=self.env, **streams)
        self.clients.append(client)
        return self.clients[-1]

    def command_again(self):
        """What its user would type next, if anything is left to do."""
        runs = self.runs()
        if runs and runs[0]["state"] == "succeeded":
            return None
        return [_binary.path(), "resume", runs[0]["id"]] if runs else self.command()

    def console(self):
        return (self.folder / "console").read_text(errors="replace")

    def call(self, *arguments):
        how = {"cwd": self.project, "env": self.env, "timeout": PATIENCE, "errors": "replace"}
        return subprocess.run([*AS_A_USER, _binary.path(), *arguments], capture_output=True, **how)

    def ask(self, *arguments):
        done = self.call(*arguments)
        assert done.returncode == 0, f"{arguments}: {done.stderr}"
        return done.stdout

    def runs(self):
        return json.loads(self.ask("list", "--json"))

    def trace(self):
        return Counter((self.folder / "trace").read_text().split())

    @contextlib.contextmanager
    def held_at(self, piece):
        """Starts it, and keeps that piece of work waiting."""
        hold = self.folder / f"hold-{piece}"
        hold.touch()
        client = self.start()
        eventually(self.console, lambda: piece in self.trace() or client.poll() is not None)
        assert piece in self.trace(), self.console()
        yield client
        hold.unlink()

    def processes(self):
        """The parent and the words of each that has this home in its variables, by its id."""
        found, mark = {}, os.fsencode(f"RUNYARD_HOME={self.home}\0")
        for folder in Path("/proc").glob("[0-9]*"):
            with contextlib.suppress(OSError):
                if mark in (folder / "environ").read_bytes():
                    parent = (folder / "stat").read_text().rpartition(")")[2].split()[1]
                    words = os.fsdecode((folder / "cmdline").read_bytes()).split("\0")
                    found[int(folder.name)] = int(parent), words
        return found

    def check_at_rest(self):
        """Every run ends, leaves nothing behind, and can be asked about."""
        eventually(self.runs, lambda: all(run["ended"] for run in self.runs()), pause=0.5)
        for run in self.runs():
            for question in (["status"], ["logs"], ["why"], ["report", "--output=-"]):
                self.ask(*question, run["id"])
        self.wait_for_processes()
        for header in self.home.glob("runs/*/run.json"):
            tag = json.loads(header.read_bytes())["launch"]["tag"]
            assert not [it for top in ("/tmp", "/dev/shm") for it in Path(top).glob(f"*-{tag}-*")]

    def finish(self):
        """Does what its user would, and checks the result."""
        if command := self.command_again():
            assert self.start(command).wait(PATIENCE) == 0, self.console()
        assert self.result() == self.expected


def kill(pids, how=signal.SIGKILL):
    """Returns whether any was there."""
    killed = False
    for pid in pids:
        with contextlib.suppress(ProcessLookupError):
            os.kill(pid, how)
            killed = True
    return killed


def trained(seed):
    for _ in range(STEPS):
        seed = seed * 31 + 7
    return seed


class Gang(Workload):
    files = (("train.sh", TRAINER),)
    pieces, middle, last = 4 * (STEPS + 1), "1.2", "3.end"
    restarts = 0

    @property
    def expected(self):
        return [(str(seed), [STEPS, trained(seed)]) for seed in range(4)]

    def command(self):
        shape = ["-j", "2x2", f"--restarts={self.restarts}"]
        return [_binary.path(), "run", *shape, "sh", "-c", "exec sh -e train.sh $RANK"]

    def result(self):
        files = self.home.glob("output/*/*.checkpoint")
        return sorted((file.stem, [*map(int, file.read_text().split())]) for file in files)

    def finished(self):
        return {f"{seed}.{step}" for seed, (steps, _) in self.result() for step in range(steps)}


class Sweep(Gang):
    def command(self):
        flags = ["--grid", "seed=0,1,2,3", "--max-parallel=2", f"--restarts={self.restarts}"]
        return [_binary.path(), "sweep", *flags, "sh", "-e", "train.sh", "{seed}"]

    command_again = command

    def finished(self):
        """A point that has succeeded does not even start again."""
        done = super().finished()
        for file in self.home.glob("output/*/*.checkpoint"):
            state = state_of(self.home / "runs" / file.parent.name)
            if state and state["progress"]["outcome"] == {"state": "succeeded"}:
                done.add(f"{file.stem}.end")
        return done

    def finish(self):
        super().finish()
        points = json.loads(self.ask("status", "last", "--json"))["points"]
        assert [point["state"] for point in points] == ["succeeded"] * 4


class Tasks(Workload):
    files = (("task.sh", TASK), ("job.yaml", STAGES), ("items.txt", "1\n2\n3\n4\n5\n6\n"))
    pieces, middle, last = 14, "double.2", "last"
    expected = ("2 8 18 32 50 72\n",)

    def command(self):
        return [_binary.path(), "run", "-f", "job.yaml"]

    def result(self):
        return tuple(file.read_text() for file in self.home.glob("output/*/result"))

    def finished(self):
        files = self.home.glob("runs/*/tasks/journal.*")
        entries = [json.loads(line) for file in files for line in file.read_text().split("\n")[:-1]]
        return {it["task"].replace("/", ".") for it in entries if it["state"] == "succeeded"}


class Frames(Workload):
    files = (("sums.py", PIPELINE),)
    pieces, middle, last = 7, "part.3", "end"
    expected = tuple((key, sum(range(key, 600, 7))) for key in range(7))

    def __init__(self, folder):
        try:
            import duckdb  # noqa: F401
        except ImportError:
            leave_out("frames need `pip install runyard[data]`")
        super().__init__(folder)

    def command(self):
        return [sys.executable, "sums.py"]

    def command_again(self):
        return None if self.clients and self.clients[-1].returncode == 0 else self.command()

    def result(self):
        import duckdb

        files = [str(file) for file in (self.home / "output/sums").iterdir()]
        files.remove(str(self.home / "output/sums/.runyard-files.json"))
        with duckdb.connect() as database:
            return tuple(sorted(database.read_parquet(files).fetchall()))

    def finished(self):
        """The partitions of the stage whose plan holds `note`."""
        done = set()
        with contextlib.suppress(OSError):
            for plan in self.home.glob("data/*/stage-*/plan-*"):
                if b"part." in plan.read_bytes():
                    folders = [it.parent.name for it in plan.parent.glob("????????????-*/record")]
                    done.update(f"part.{name.rpartition('-')[2]}" for name in folders)
        return done


WORKLOADS = {"gang": Gang, "sweep": Sweep, "tasks": Tasks, "frames": Frames}
