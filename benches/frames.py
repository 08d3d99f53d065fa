#!/usr/bin/env python3
"""Times `runyard.data` beside smallpond and plain DuckDB, from `python` to its exit.

--python needs duckdb, pyarrow and cloudpickle. --smallpond is another Python, with
smallpond==0.15.0, duckdb==1.2.2, numpy<2, pandas<3 and setuptools<81. Each trial runs in a network
namespace of its own, which takes `unshare` and `ip`. The files take 10 GB of TMPDIR.
"""

from __future__ import annotations

import argparse
import resource
import shutil
import sys
import time
from collections.abc import Callable
from functools import partial
from pathlib import Path

import measure
from measure import Bench, BenchError, Row, Target

REPOSITORY = Path(__file__).resolve().parents[1]
GRAYSORT = REPOSITORY / "examples/frames/graysort.py"
ROWS, RECORDS, PARTITIONS = 50_000_000, 20_000_000, 16
ROWS_PER_KEY = 10
KEYS = (1_000, 100_000, 5_000_000)
GENERATE = """
import duckdb, os, sys
rows, files, keys = map(int, sys.argv[1:])
os.mkdir("in")
for n in range(files):
    columns = f"(hash(range) % {keys})::bigint as key, (hash(range, 1) % 1000)::bigint as x"
    numbers = f"range({rows * n // files}, {rows * (n + 1) // files})"
    duckdb.sql(f"copy (select {columns} from {numbers}) to 'in/{n}.parquet'")
duckdb.sql(f"copy (select range as key, range % 97 as y from range({keys})) to 'keys.parquet'")
"""
TRIAL = """
import os, sys, time
kind, job, partitions = sys.argv[1], sys.argv[2], int(sys.argv[3])
TOTALS = "select key, sum(x) as x, count(*) as n from {0} group by key"
if kind == "duckdb":
    import duckdb
    query = "from 'unsorted/*.parquet' order by key"
    query = query if job == "sort" else TOTALS.format("'in/*.parquet'")
    os.mkdir("sorted")
    duckdb.sql(f"copy ({query}) to 'sorted/all.parquet' (compression zstd, compression_level 1)")
    sys.exit()
if kind == "runyard":
    import runyard.data as smallpond
else:
    import smallpond
session = smallpond.init(data_root=os.path.abspath("root"))
frame = session.read_parquet("unsorted/*.parquet" if job == "sort" else "in/*.parquet")
if job == "sort" and kind == "runyard":
    frame = frame.sort("key", partitions)
elif job == "sort":
    # It has no global sort, so it is told that the keys are uniform.
    bucket = f"*, ('0x' || left(hex(key), 2))::int * {partitions} // 256 as bucket"
    frame = frame.repartition(partitions).map(bucket).repartition(partitions, by="bucket")
    frame = frame.partial_sort("key").map("key, payload")
else:
    frame = frame.repartition(partitions).repartition(partitions, hash_by="key")
    frame = session.partial_sql(TOTALS, frame)
if job == "small":
    assert sum(row["n"] for row in frame.take_all()) == 10_000
    print("answered at", time.time())
else:
    frame.write_parquet("sorted")
"""
CHECK = """
import duckdb
totals = "select count(*), sum(x)::bigint, sum(n)::bigint from 'sorted/*.parquet'"
expected = "select count(distinct key), sum(x), count(*) from 'in/*.parquet'"
assert duckdb.sql(totals).fetchall() == duckdb.sql(expected).fetchall()
"""
# DuckDB keeps no order and writes a file for each thread, which is its fastest.
OPERATOR = """
import sys
kind, job = sys.argv[1:]
TOTALS = "sum(x) as x, count(*) as n"
query = {
    "group_by": f"select key, {TOTALS} from 'in/*.parquet' group by key",
    "join": "from 'in/*.parquet' join 'keys.parquet' using (key)",
}[job]
if kind in ("runyard", "named"):
    import runyard.data
    session = runyard.data.init(data_root="root", job_name="job" if kind == "named" else None)
    frame = session.read_parquet("in/*.parquet")
    if job == "join":
        frame.join(session.read_parquet("keys.parquet"), on="key").write_parquet("sorted")
    else:
        frame.group_by("key").agg(TOTALS).write_parquet("sorted")
    sys.exit()
import duckdb
if kind == "duckdb":
    duckdb.sql("set preserve_insertion_order = false")
    how = "format parquet, compression zstd, compression_level 1, per_thread_output"
    duckdb.sql(f"copy ({query}) to 'sorted' ({how})")
else:
    digest = "select count(*), sum(hash(key, x::bigint, #3)) from ({})".format
    ours, theirs = (duckdb.sql(digest(it)).fetchall() for it in ("from 'sorted/*.parquet'", query))
    assert ours == theirs
"""


def prepare(bench: Bench) -> None:
    measure.install_package(bench)
    bench.env["RAY_USAGE_STATS_ENABLED"] = "0"
    bench.script("trial.py", TRIAL)


def generate(bench: Bench, rows: int, files: int, keys: int | None = None) -> None:
    shutil.rmtree(bench.folder / "in", ignore_errors=True)
    sizes = map(str, (rows, files, keys or rows // ROWS_PER_KEY))
    bench.time([bench.python, bench.script("generate.py", GENERATE), *sizes])


def command(bench: Bench, pond: Path, kind: str, job: str, partitions: int) -> measure.Command:
    """Also clears what the last trial has left."""
    for folder in ("sorted", "root"):
        shutil.rmtree(bench.folder / folder, ignore_errors=True)
    python = pond if kind == "smallpond" else bench.python
    return [*measure.offline(), python, bench.folder / "trial.py", kind, job, str(partitions)]


def once_in_smallpond(bench: Bench, python: Path, trial: Callable[[str], float]) -> float:
    """It takes up to minutes, so it runs once, when its modules and the inputs are cached."""
    bench.time([*measure.offline(), python, "-c", "import smallpond.dataframe"])
    return trial("smallpond")


def compare(
    bench: Bench, args: argparse.Namespace, name: str, job: str, check: measure.Command
) -> list[Row]:
    checked = set()

    def trial(kind: str) -> float:
        seconds = bench.time(command(bench, args.smallpond, kind, job, PARTITIONS))
        measure.say(f"  {kind}: {seconds:.1f} s")
        if kind == "runyard" and kind not in checked:
            checked.add(kind)
            bench.time(check)
        return seconds

    trials = partial(trial, "runyard"), partial(trial, "duckdb")
    ours, plain = measure.interleave(args.repetitions, *trials)
    pond = once_in_smallpond(bench, args.smallpond, trial)
    return [
        Row(name, "s", ours, "smallpond", pond, Target("speedup", 3)),
        Row(name, "s", ours, "DuckDB", plain, Target("ratio", 2)),
    ]


def aggregate(args: argparse.Namespace, bench: Bench) -> list[Row]:
    prepare(bench)
    generate(bench, ROWS, PARTITIONS)
    check = [bench.python, bench.script("check.py", CHECK)]
    return compare(bench, args, "Frames: shuffle and aggregate 50,000,000 rows", "aggregate", check)


def operators(args: argparse.Namespace, bench: Bench) -> list[Row]:
    prepare(bench)
    source = bench.script("operator_trial.py", OPERATOR)
    script: measure.Command = [*measure.offline(), bench.python, source]

    def trial(kind: str, job: str) -> float:
        shutil.rmtree(bench.folder / "sorted", ignore_errors=True)
        seconds = bench.time([*script, kind, job])
        measure.say(f"  {kind}: {seconds:.1f} s")
        return seconds

    rows = []
    for keys in KEYS:
        generate(bench, ROWS, PARTITIONS, keys)
        for job in ("group_by", "join"):
            for kind in ("runyard", "named"):
                trial(kind, job)
                bench.time([*script, "check", job])
            trials = (partial(trial, kind, job) for kind in ("runyard", "named", "duckdb"))
            ours, named, plain = measure.interleave(args.repetitions, *trials)
            name = f"Frames: `{job}` on {ROWS:,} rows with {keys:,} keys"
            rows.append(Row(name, "s", ours, "DuckDB", plain, Target("ratio", 1.2)))
            rows.append(Row(f"{name}, in partitions", "s", named, "DuckDB", plain, None))
    return rows


def sort(args: argparse.Namespace, bench: Bench) -> list[Row]:
    prepare(bench)
    graysort: measure.Command = [bench.python, GRAYSORT, "--folder=.", f"--records={RECORDS}"]
    bench.time([*graysort, "--only=generate"])
    return compare(bench, args, "Frames: sort 2 GB", "sort", [*graysort, "--only=validate"])


def small(args: argparse.Namespace, bench: Bench) -> list[Row]:
    prepare(bench)
    generate(bench, 10_000, 2)

    def trial(kind: str) -> float:
        script, started = command(bench, args.smallpond, kind, "small", 2), time.time()
        bench.time(script)
        return float(bench.stdout.read_text().partition("answered at ")[2].split()[0]) - started

    (ours,) = measure.interleave(9, partial(trial, "runyard"))
    pond = once_in_smallpond(bench, args.smallpond, trial)
    return [
        Row(
            "Frames: from `python` to a small job's answer",
            "s",
            ours,
            "smallpond",
            pond,
            Target("figure", 1),
        )
    ]


def resident_mib(mark: bytes) -> float:
    """Of all processes that have this variable."""
    pages = 0
    for process in Path("/proc").glob("[0-9]*"):
        try:
            if mark in (process / "environ").read_bytes():
                pages += int((process / "statm").read_text().split()[1])
        except OSError:  # it ended meanwhile
            continue
    return pages * resource.getpagesize() / 2**20


def memory(args: argparse.Namespace, bench: Bench) -> list[Row]:
    prepare(bench)
    mark, peaks = f"RUNYARD_HOME={bench.home}".encode(), []
    for partitions in (4, 40):
        generate(bench, partitions * ROWS // PARTITIONS, partitions)
        trial, peak = bench.start(command(bench, args.smallpond, "runyard", "sum", partitions)), 0.0
        while trial.poll() is None:
            peak = max(peak, resident_mib(mark))
            time.sleep(0.02)
        if trial.returncode:
            raise BenchError(bench.stderr.read_text()[-2000:])
        peaks.append(peak)
    name = "Frames: peak memory of all processes, 125,000,000 rows"
    return [Row(name, "MiB", peaks[1], "a tenth of them", peaks[0], Target("ratio", 1.25))]


if __name__ == "__main__":
    benchmarks = {it.__name__: it for it in (aggregate, operators, sort, small, memory)}
    parser = measure.parser(__doc__)
    parser.add_argument(
        "--smallpond", type=Path, metavar="PYTHON", help="all but operators need it"
    )
    parser.add_argument("--repetitions", type=int, default=3)
    parser.add_argument("--only", choices=benchmarks, action="append")
    args = parser.parse_args()
    if not args.smallpond and args.only != ["operators"]:
        parser.error("give --smallpond, or --only operators")
    chosen = {name: partial(benchmarks[name], args) for name in args.only or benchmarks}
    sys.exit(measure.report(args, chosen))
