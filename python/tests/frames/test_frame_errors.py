"""What goes wrong is named: the file or the step, the partition, and the fix."""

import os
import re
import threading
from pathlib import Path

import pyarrow as pa
import pyarrow.parquet as pq
import pytest

import runyard
from runyard import BadInput
from runyard.data import StepFailed, init

HERE = r"at test_frame_errors.py:\d+"


@pytest.fixture
def frame(sp):
    return sp.from_items(list(range(9))).repartition(3, by_rows=True)


def test_no_matching_file(sp):
    Path("in/below").mkdir(parents=True)
    pq.write_table(pa.table({"a": [1]}), "in/below/a.parquet")
    with pytest.raises(BadInput, match=r"no file matches .*/my project/typo/\*\.parquet"):
        sp.read_parquet(["in/below/a.parquet", "typo/*.parquet"])
    with pytest.raises(BadInput, match="recursive=True"):
        sp.read_parquet("in")
    Path(os.fsdecode(b"caf\xe9.csv")).touch()
    with pytest.raises(BadInput, match=r"caf.xe9\.csv' is not UTF-8"):
        sp.read_csv("*.csv")
    with pytest.raises(StepFailed, match='"b" not found'):
        sp.read_parquet("in/below", columns=["b"]).count()
    with pytest.raises(BadInput, match="cannot reach gs://bucket/a"):
        sp.read_csv("gs://bucket/a")


def test_a_corrupt_file_is_named(sp):
    for name in "abcd":
        pq.write_table(pa.table({"a": range(1000)}), f"{name}.parquet")
    whole = Path("d.parquet").read_bytes()
    Path("d.parquet").write_bytes(whole[:100])
    with pytest.raises(BadInput, match=r"cannot read .*/d\.parquet as Parquet"):
        sp.read_parquet("*.parquet").count()
    Path("d.parquet").write_bytes(whole[:4] + b"\xff" * 200 + whole[204:])
    with pytest.raises(StepFailed, match=r"partition 1 of 2: .*/d\.parquet"):
        sp.read_parquet("*.parquet").repartition(2).map("sum(a)").count()


def test_a_file_that_changes_after_it_is_listed(sp):
    pq.write_table(pa.table({"a": [1]}), "a.parquet")
    frame = sp.read_parquet("a.parquet")
    assert frame.count() == 1
    pq.write_table(pa.table({"a": [1, 2, 3]}), "a.parquet")
    with pytest.raises(StepFailed, match=r"a\.parquet has changed"):
        frame.take_all()
    assert frame.recompute().count() == 3


def test_a_bad_line_of_text_is_named(sp):
    Path("a.csv").write_text("1\n")
    Path("b.csv").write_text("2\nthree\n")
    with pytest.raises(StepFailed, match=rf"(?s)read_csv {HERE} .*partition 1 of 2.*b\.csv.*three"):
        sp.read_csv("*.csv", {"a": "int"}).repartition(2).take_all()
    Path("a.json").write_text('{"a": 1}\n{"a": \n')
    with pytest.raises(StepFailed, match=r"partition 0 of 1.*a\.json"):
        sp.read_json("a.json", {"a": "int"}).take_all()


def test_mismatched_schemas_name_both_files(sp):
    for name, columns in {"a": {"x": [1]}, "b": {"x": ["1"]}, "c": {"x": [1], "y": [2]}}.items():
        pq.write_table(pa.table(columns), f"{name}.parquet")
        Path(f"{name}.csv").write_text(f"{','.join(columns)}\n{','.join('1' * len(columns))}\n")
    with pytest.raises(BadInput, match=r"'x' is string in .*b\.parquet, and int64 in .*a\.parquet"):
        sp.read_parquet("[ab].parquet").repartition(2).count()
    for read, pattern in ((sp.read_parquet, "[ac].parquet"), (sp.read_csv, "[ac].csv")):
        with pytest.raises(BadInput, match=r"(?s)/c\.\w+ and .*/a\.\w+ has the column 'y'.*union"):
            read(pattern).count()


def test_bad_sql_names_its_step(sp, frame):
    with pytest.raises(StepFailed, match=rf"(?s)^partial_sql {HERE} .*partition \d of 3.*a,, from"):
        sp.partial_sql("select a,, from {0}", frame).count()
    with pytest.raises(StepFailed, match=rf"(?s)^filter {HERE} failed .*\"itme\" not found"):
        frame.map("item").filter("itme > 1").map("item").count()
    with pytest.raises(StepFailed, match=rf"^map {HERE} failed on partition 2 of 3: Conversion"):
        frame.map("(item * 20)::tinyint as item").map_batches(lambda it: it).count()
    with pytest.raises(StepFailed, match=r"partition 2 of 3: .*key 8 is out of range 0-7"):
        frame.repartition(8, by="item").count()
    with pytest.raises(StepFailed, match="give that step a schema="):
        frame.flat_map(lambda row: []).map("sum(item)").count()


def test_an_exception_names_its_step_and_keeps_its_traceback(frame):
    def fragile(row):
        return {"item": 1 // (row["item"] - 5)}

    failing = frame.filter("true").map(fragile, streaming_batch_size=1).filter("true", cpus=2)
    expected = rf"^map {HERE} failed on partition 1 of 3: ZeroDivisionError"
    with pytest.raises(StepFailed, match=expected) as raised:
        failing.write_parquet("out")
    assert "in fragile" in str(raised.value.__cause__)
    assert not Path("out").exists()
    assert frame.count() == 9


@pytest.mark.parametrize(
    ("function", "expected"),
    [
        (lambda row: row["item"], "a row is a dict"),
        (lambda row: {"a": "x" if row["item"] > 5 else 1}, "partition 2 of 3, which differs"),
        (lambda row: {"a": "x" if row["item"] == 4 else 1}, "1 of 3.*'a' have no one type"),
        (lambda row: os._exit(7) if row["item"] == 4 else row, "partition 1 of 3.*status 7"),
    ],
)
def test_a_function_that_gives_no_proper_rows(frame, function, expected):
    with pytest.raises(StepFailed, match=f"^map {HERE} failed .*{expected}"):
        frame.map(function).count()


@pytest.mark.parametrize(
    ("call", "expected"),
    [
        (lambda it: it.repartition(0), "npartitions is 0"),
        (lambda it: it.repartition(10**9), "from 1 to 100,000"),
        (lambda it: it.repartition(2, hash_by="a", by="a"), "both by and hash_by"),
        (lambda it: it.repartition(2, hash_by=[]), "hash_by is"),
        (lambda it: it.repartition(2, nested=True), "does not take `nested`"),
        (lambda it: it.map("a", cpu_limt=2), "does not take `cpu_limt`"),
        (lambda it: it.map("a", memory=4), "give bytes, or text"),
        (lambda it: it.map(3), "takes SQL or a function"),
        (lambda it: it.map_batches(threading.Thread), "give it a __call__"),
        (lambda it: it.map(lambda row, lock=threading.Lock(): row).count(), "cannot be sent"),  # noqa: B008
        (lambda it: it.limit(-1), "limit is -1"),
        (lambda it: it.session.partial_sql("from {1}", it), r"has \{1\}, and 1 frame"),
        (lambda it: it.session.partial_sql("", it, it.repartition(2)), r"\[2, 3\] partitions"),
        (lambda it: it.write_parquet(f"{__file__}/out"), "is not a folder"),
        (lambda it: it.write_parquet("out", mode="replace"), "mode is 'replace'"),
        (lambda it: it.write_parquet("out", file_size=3), "file_size is 3"),
        (lambda it: it.write_json("out", compression="xz"), "compression is 'xz'"),
        (lambda it: it.write_csv("out", delim=""), "delim is ''"),
        (lambda it: it.join(it), "give on, or left_on and right_on"),
        (lambda it: it.join(it, "item", left_on="item"), "give on, or left_on and right_on"),
        (lambda it: it.join(it, "item", "cross"), "how is 'cross'"),
        (lambda it: it.union([it]), "union takes frames"),
        (lambda it: it.group_by("item").agg(), "agg is None"),
        (lambda it: it.sample(10), "fraction is 10"),
        (lambda it: it.split([0.5, 0.4]), "add up to 1"),
        (lambda it: it.random_shuffle(seed="a"), "seed is 'a'"),
    ],
)
def test_bad_arguments(frame, call, expected):
    with pytest.raises(BadInput, match=expected):
        call(frame)


def test_a_step_that_fits_no_node(frame):
    with pytest.raises(
        StepFailed, match=f"^map {HERE} failed .*never fit.*\n  it asks for gpus=64"
    ):
        frame.map("item", gpu_limit=64).count()


@pytest.mark.parametrize(
    ("arguments", "variables", "expected"),
    [
        ({"ray_address": "head:6379"}, {}, "ray_address has no meaning"),
        ({"platform": "mpi"}, {}, "platform has no meaning"),
        ({"bind_numa_node": True}, {}, "bind_numa_node has no meaning"),
        ({"_remove_output_root": False}, {}, "_remove_output_root has no meaning"),
        ({}, {"SP_RAY_ADDRESS": "auto"}, "SP_RAY_ADDRESS has no meaning"),
        ({}, {"SP_SPAWN": "1"}, "SP_SPAWN has no meaning"),
        ({}, {"SP_NUM_EXECUTORS": "two"}, "SP_NUM_EXECUTORS is 'two'"),
        ({"num_executors": 2, "nodes": 3}, {}, "are the same"),
        ({"nodez": 3}, {}, "unknown key"),
        ({"data_root": "s3://bucket/root"}, {}, "give a folder"),
        ({"data_root": f"{__file__}/root"}, {}, "Not a directory"),
        ({"backend": "kubernetes", "image": "any"}, {}, "share no folder\n.*data_root"),
    ],
)
def test_init_refuses_by_name(monkeypatch, arguments, variables, expected):
    for name, value in variables.items():
        monkeypatch.setenv(name, value)
    with pytest.raises(BadInput, match=expected):
        init(**arguments)
    assert runyard.runs() == []


def test_what_smallpond_has_for_ray_says_what_to_use(sp):
    with pytest.raises(AttributeError, match=re.escape("explain()")):
        sp.dump_graph()


def test_a_late_mistake_in_sql_is_found_before_a_long_stage(sp, project, monkeypatch):
    monkeypatch.setattr("runyard.data._validate.LEAST_BYTES", 0)
    pq.write_table(pa.table({"key": [1, 2]}), "in.parquet")
    frame = sp.read_parquet("in.parquet").filter(lambda row: (project / "ran").touch())
    frame = frame.repartition(2, hash_by="key").sort("key")
    with pytest.raises(StepFailed, match=rf'^map {HERE} would fail on every partition: .*"kye"'):
        frame.map("kye").count()
    assert not Path("ran").exists()


def test_a_file_that_changes_and_keeps_its_size(sp):
    file = Path("a.csv")
    file.write_text("a\n1\n")
    os.utime(file, (0, 0))
    frame = sp.read_csv(file)
    os.utime(file, (60, 60))  # As a node's own copy would be.
    assert frame.take_all() == [{"a": 1}]
    file.write_text("b\n2\n")
    with pytest.raises(StepFailed, match=r"a\.csv has changed"):
        frame.take_all()


def test_a_file_that_changes_while_it_is_read(sp, project):
    def rewrite(row):
        (project / "a.csv").write_text("a\n2\n")
        os.utime(project / "a.csv", (0, 0))
        return row

    Path("a.csv").write_text("a\n1\n")
    with pytest.raises(StepFailed, match=r"a\.csv has changed while it was read"):
        sp.read_csv("a.csv").map(rewrite).count()
