"""A job's files: how many there are, when they go, and what is left after a crash."""

import errno
import gc
import os
import signal
import stat
import subprocess
import sys
import tempfile
import time
from collections import Counter
from pathlib import Path

import duckdb
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

import runyard
from runyard.data import StepFailed, init


def files_of_rows(session):
    return sorted(session.folder.glob("stage-*/*/rows"))


def written(folder="out"):
    return sorted(pq.read_table(folder)["item"].to_pylist())


def test_a_shuffle_has_one_file_a_task_and_goes_when_it_is_read(sp, project):
    gc.collect()
    before, folder = set(files_of_rows(sp)), sp.folder

    def count_files(table):
        files = set(folder.glob("stage-*/*/rows")) - before
        return {"item": sorted(Counter(file.parents[1] for file in files).values())[-1:]}

    gc.disable()
    try:
        frame = sp.partial_sql("select range as item from range(1000)").repartition(6, by_rows=True)
        frame = frame.filter("true").map(lambda row: row).map("*").repartition(9, hash_by="item")
        frame = frame.map("*").map(lambda row: row).repartition(4, hash_by="item")
        frame = frame.map_batches(count_files)
        assert frame.take_all() == [{"item": 9}] * 4
        assert len(set(files_of_rows(sp)) - before) == 4
        later = frame.map("*")
        del frame
        assert len(set(files_of_rows(sp)) - before) == 4
        later.compute()
        assert len(set(files_of_rows(sp)) - before) == 4
        del later
        assert set(files_of_rows(sp)) == before
    finally:
        gc.enable()


def test_duckdb_keeps_to_its_task_and_spills(sp):
    settings = "current_setting('threads') as threads, current_setting('memory_limit') as memory"
    seen = [
        sp.partial_sql(f"select {settings}", **needs).take_all()[0]
        for needs in ({"memory": "1G"}, {"memory": "384M"}, {"cpu_limit": 2, "memory_limit": 2**31})
    ]
    assert [list(row.values()) for row in seen] == [
        [1, "537.5 MiB"],
        [1, "153.5 MiB"],
        [2, "1.1 GiB"],
    ]
    large = sp.partial_sql(
        "select hash(range) as key, repeat('x', 200) || range from range(1500000)"
    )
    order = large.partial_sort("key", memory="384M")

    def look(table, folder=sp.folder):
        has_spilled = any(folder.glob("stage-*/draft-*/spill/*"))
        memory = int(os.environ["RUNYARD_TASK_MEMORY"])
        return {"rows": [len(table)], "has_spilled": [has_spilled], "memory": [memory]}

    seen = order.map_batches(look).map("sum(rows), bool_or(has_spilled), max(memory)").take_all()
    assert list(seen[0].values()) == [1_500_000, True, 384 << 20]


def test_an_overwrite_replaces_its_own_files_and_no_others(sp):
    Path("out").mkdir()
    Path("out/notes.txt").write_text("mine")
    sp.from_items(list(range(8))).repartition(4).write_parquet("out")
    lookalike = Path("out/part-00009-0123456789abcdef.parquet")
    pq.write_table(pa.table({"item": [-1]}), lookalike)
    first = sp.read_parquet("out/part-0000[01]*")
    with pytest.raises(runyard.BadInput, match=f"did not write, such as {lookalike.name}"):
        first.write_parquet("out", mode="overwrite")
    lookalike.unlink()
    first.write_parquet("out", mode="overwrite", parquet_compression="snappy")
    Path("out/notes.txt").unlink()
    assert written() == [0, 1, 2, 3]
    with pytest.raises(StepFailed):
        sp.from_items([1, 0]).repartition(2).map(lambda row: 1 / 0).write_parquet(
            "out", mode="overwrite"
        )
    assert written() == [0, 1, 2, 3]


def test_a_write_to_another_file_system_is_copied(sp):
    with tempfile.TemporaryDirectory(dir="/dev/shm") as other:
        assert Path(other).stat().st_dev != sp.folder.stat().st_dev
        sp.from_items([1, 2, 3]).repartition(2).write_parquet(other)
        assert written(other) == [1, 2, 3]


INTERRUPTED_WRITE = """
import os, sys, runyard
link = os.link
def link_and_die(source, target):
    link(source, target)
    os.kill(os.getpid(), 9)
if sys.argv[1:]:
    os.link = link_and_die
frame = runyard.data.init(data_root="root").from_items([4, 5, 6]).repartition(3)
frame.write_parquet("out", mode="append")
"""


def test_a_half_written_result_cannot_be_read(sp, script):
    sp.from_items([1, 2]).repartition(2).write_parquet("out")
    Path("main.py").write_text(INTERRUPTED_WRITE)
    assert subprocess.run([sys.executable, "main.py", "die"]).returncode == -signal.SIGKILL
    with pytest.raises(runyard.BadInput, match="is half-written"):
        sp.read_parquet("out/*.parquet")
    with pytest.raises(duckdb.Error, match="INCOMPLETE"):
        duckdb.sql("select count(*) from 'out/*.parquet'").fetchall()
    with pytest.raises(pa.ArrowInvalid, match="INCOMPLETE"):
        written()
    assert list(Path("root").iterdir())
    script(INTERRUPTED_WRITE)
    assert written() == [1, 2, 4, 5, 6]
    assert list(Path("root").iterdir()) == []


def test_retries_and_second_copies_keep_each_row_once(project):
    def unreliable(table):
        first = table["item"][0].as_py()
        if first in (0, 30) and not (project / str(first)).exists():
            (project / str(first)).touch()
            os._exit(1) if first == 0 else time.sleep(1000)
        return table

    with init(num_executors=2, max_workers=1, retries=1, speculate=True) as session:
        frame = session.from_items(list(range(40))).repartition(4, by_rows=True)
        frame.map_batches(unreliable, batch_size=5).random_shuffle().write_parquet("out")
    assert written() == list(range(40))
    assert not session.folder.exists()


def test_the_first_attempt_to_finish_is_the_only_one(project):
    from runyard.data._task import ROWS, commit

    outcomes = []
    for attempt in ("first", "second"):
        (project / attempt).mkdir()
        (project / attempt / ROWS).write_text(f"{attempt} PAR1")
        outcomes.append(commit(project / attempt, project / "done", (None, 1, []), {}))
    assert outcomes[0] == outcomes[1]
    assert Path(outcomes[1].output.path).read_text() == "first PAR1"


# The switch for a crash is named like code, so it is no input of the function that looks for it.
NAMED = """
import os, signal, sys
from pathlib import Path
import runyard.data as smallpond
import helper

WORDS = {"a", "b", "c", "d"}

def note(name):
    with open("calls", "a") as calls:
        print(name, file=calls)

class First:
    def __call__(self, table):
        note("first")
        return table if WORDS else None

def second(table):
    if Path("crash.py").exists() and Path("calls").read_text().count("second") == 2:
        caller = int(Path("caller").read_text())
        os.kill(caller, signal.SIGKILL) if Path("crash.py").read_text() == "kill" else 1 / 0
        signal.pause()
    note("second")
    return helper.same(table)

Path("caller").write_text(str(os.getpid()))
session = smallpond.init(job_name="a job", data_root="root", max_workers=1)
frame = session.read_parquet("in.parquet").repartition(4, by_rows=True).map_batches(First)
frame = frame.random_shuffle()
frame.map_batches(second).write_parquet("out")
"""


class Job:
    """It has crashed with its shuffle finished, and two of the four partitions after that."""

    def __init__(self, how):
        pq.write_table(pa.table({"item": range(200)}), "in.parquet")
        Path("helper.py").write_text("import deeper\ndef same(table): return table")
        Path("deeper.py").write_text("")
        Path("crash.py").write_text(how)
        assert self.run(NAMED, has_failed=True) == {"first": 4, "second": 2}
        Path("crash.py").unlink()

    def run(self, source, *, has_failed=False):
        Path("main.py").write_text(source)
        Path("calls").write_text("")
        done = subprocess.run([sys.executable, "main.py"], capture_output=True, text=True)
        assert bool(done.returncode) == has_failed, done.stderr
        return Counter(Path("calls").read_text().split())


def test_a_named_job_goes_on_after_a_crash():
    job = Job("kill")
    assert not Path("out").exists()
    edited = "# Lines move, and resources change." + NAMED.replace("(First)", "(First, cpus=0.5)")
    assert job.run(f"\n{edited}") == {"second": 2}
    assert written() == list(range(200))
    assert list(Path("root").iterdir()) == []


@pytest.mark.parametrize(
    ("change", "expected"),
    [
        ("input", {"first": 4, "second": 4}),
        ("variable", {"first": 4, "second": 4}),
        ("module", {"second": 4}),
        ("recompute", {"first": 4, "second": 4}),
        ("truncated", {"first": 1, "second": 4}),
    ],
)
def test_what_has_changed_is_not_reused(change, expected):
    job, source, rows = Job("raise"), NAMED, list(range(200))
    if change == "input":
        rows = list(range(1, 201))
        pq.write_table(pa.table({"item": rows}), "in.parquet")
    elif change == "variable":
        source = NAMED.replace('"d"}', '"e"}')
    elif change == "module":
        Path("deeper.py").write_text("CHANGED = True")
    elif change == "recompute":
        source = NAMED.replace("(First)", "(First).recompute()")
    else:
        # Made again, it may have other rows for the two partitions that have finished.
        (shuffle,) = Path("root").glob("*/stage-*/done")
        next(shuffle.parent.glob("*-0/rows")).write_bytes(b"")
    assert job.run(source) == expected
    assert written() == rows


SCALED = """
import os, sys
from pathlib import Path
import runyard.data as smallpond

def scale(row):
    assert row["item"] < 3 or not Path("crash.py").exists()
    weight = int(Path("weight").read_text())
    return {"item": weight * int(os.environ["INHERITED"]) * int(os.environ["DECL" + name])}

name = "ARED"
env = {"DECLARED": sys.argv[1]}
with smallpond.init(job_name="job", data_root="root", max_workers=1, env=env) as session:
    session.from_items(range(4)).repartition(4, by_rows=True).map(scale).write_parquet("out")
"""


@pytest.mark.parametrize("change", ["inherited", "declared", "file"])
def test_a_changed_variable_or_model_mixes_no_partitions(change):
    def run(inherited, declared):
        env = {**os.environ, "INHERITED": str(inherited)}
        return subprocess.run([sys.executable, "main.py", str(declared)], env=env).returncode

    Path("main.py").write_text(SCALED)
    Path("weight").write_text("1")
    Path("crash.py").touch()
    assert run(1, 1) == 1
    Path("crash.py").unlink()
    if change == "file":
        Path("weight").write_text("2")
    assert run(1 + (change == "inherited"), 1 + (change == "declared")) == 0
    assert written() == [2] * 4


def test_a_write_that_the_disk_refuses_late_keeps_the_old_files(monkeypatch):
    def over_quota(file):
        if stat.S_ISREG(os.fstat(file).st_mode) and os.pread(file, 4, 0) == b"PAR1":
            raise OSError(errno.EDQUOT, os.strerror(errno.EDQUOT))

    with init(data_root="root") as session:
        session.from_items([1]).write_parquet("out")
        (old,) = Path("out").glob("part-*")
        monkeypatch.setattr(os, "fsync", over_quota)
        with pytest.raises(StepFailed, match="quota"):
            session.from_items([2]).write_parquet("out", mode="overwrite")
    assert pq.read_table(old)["item"].to_pylist() == [1]


def test_smallponds_variables_name_and_place_a_job(monkeypatch, project):
    monkeypatch.setenv("SP_JOB_NAME", "nightly")
    monkeypatch.setenv("SP_DATA_ROOT", "root")
    monkeypatch.setenv("SP_NUM_EXECUTORS", "2")
    monkeypatch.setenv("SP_MEMORY_ALLOCATOR", "system")

    def meet(row):
        (project / f"node {os.environ['RUNYARD_RANK']}").touch()
        while len(list(project.glob("node *"))) < 2:
            time.sleep(0.01)
        return {"pool": pa.default_memory_pool().backend_name}

    with init(data_root="unused", max_workers=1) as session:
        assert session.folder.parent == project / "root"
        assert session.run.id.startswith("nightly-")
        with pytest.raises(runyard.BadInput, match="nightly is already running"):
            init()
        frame = session.from_items([1, 2]).repartition(2).map(meet)
        assert frame.take_all() == [{"pool": "system"}] * 2
    assert session.run.status().state == "succeeded"
    with pytest.raises(runyard.Error, match="has been shut down"):
        frame.count()


def test_a_step_gets_its_gpus(monkeypatch):
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "3,5")

    def devices(row):
        return {"count": len(os.environ["CUDA_VISIBLE_DEVICES"].replace(",", ""))}

    with init() as session:
        frames = [session.from_items([1]).map(devices, gpu_limit=gpus) for gpus in (0, 0.5, 2)]
        assert [frame.take(1)[0]["count"] for frame in frames] == [0, 1, 2]


def test_the_bar_counts_tasks(capfd):
    with init(progress=True) as session:
        session.from_items([1, 2, 3]).repartition(3).repartition(2, hash_by="item").map("*").count()
    last = capfd.readouterr().err.split("\r")[-1]
    assert last.startswith("[####################] 5 of 5 tasks, ")
    assert "stage 3 of 3: map at test_frame" in last


def test_only_those_who_use_frames_pay_for_them(script):
    source = """
import sys, runyard
assert not {"duckdb", "pyarrow", "runyard.data"} & set(sys.modules)
def in_a_job():
    import runyard
    return runyard.data.init().from_items([1, 2]).map("sum(item) as sum").take_all()
print(runyard.submit(in_a_job).result())
"""
    assert script(source) == "[[{'sum': 3}]]\n"


FINGERPRINT = """
import abc, dataclasses, enum, functools, logging, re, typing
import numpy
from runyard.data._fingerprint import fingerprint

class Kind(enum.Enum):
    SMALL = 1

@dataclasses.dataclass
class Settings:
    words: typing.Set[str]
    kind: Kind = Kind.SMALL

class Base(abc.ABC):
    @property
    def scale(self):
        return 2

def depth(number):
    return number and depth(number - 1) + 3

SETTINGS, PATTERN, WEIGHTS = Settings({"a", "b", "c", "d"}), re.compile("x+"), numpy.arange(4)

class Model(Base):
    def __call__(self, row, limit=5):
        logging.getLogger("model").info(row in {"p", "q", "r"})
        return SETTINGS, PATTERN, WEIGHTS, functools.partial(depth, 6)
"""


def test_a_fingerprint_changes_with_the_code_alone(script, monkeypatch):
    source = f"""
for digit in "0123456":
    names = {{"__name__": "__main__"}}
    exec({FINGERPRINT!r}.replace(digit, "9") if digit != "0" else {FINGERPRINT!r}, names)
    print(names["fingerprint"](names["Model"]))
"""
    runs = []
    for seed in "12":
        monkeypatch.setenv("PYTHONHASHSEED", seed)
        runs.append(script(source).split())
    assert runs[0] == runs[1]
    assert len(set(runs[0])) == 7
