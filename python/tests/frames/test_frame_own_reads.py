"""A resumed job notices a change to any file that its steps have read by themselves."""

import os
import subprocess
from pathlib import Path

import duckdb
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from runyard.data import _inotify, _opened, init, udf
from runyard.data._files import named_in
from runyard.data._fingerprint import fingerprint


def save(path, item=1):
    Path(path).parent.mkdir(parents=True, exist_ok=True)
    pq.write_table(pa.table({"item": [item]}), path)


def after_a_task(read):
    """Gives the job's folder."""
    job, paths = Path("job").absolute(), set()
    job.mkdir()
    began = max(it.lstat().st_ctime_ns for it in Path("..").rglob("*"))
    while job.stat().st_ctime_ns <= began:  # The file system's clock moves in steps.
        job.touch()
    fingerprint(read, paths)
    with _opened.noted_in(job, began, paths, ()):
        read()
    Path("unread.log").touch()
    return job


@pytest.mark.parametrize(
    ("read", "changed"),
    [
        (lambda: duckdb.sql("from 'lk/*/*.parquet'").fetchall(), "lk/a/en.parquet"),
        (lambda: duckdb.sql("from 'lk/*/*.parquet'").fetchall(), "lk/a/new.parquet"),
        (lambda name="en": pq.read_table(f"lk_{name}.parquet"), "lk_en.parquet"),
        (lambda name="en": pq.read_table(f"../far/lk_{name}.parquet"), "../far/lk_en.parquet"),
        (lambda: subprocess.check_output("cat ../far/lk*", shell=True), "../far/lk_en.parquet"),
        (lambda: Path("lk_en.parquet").open("r+b").close(), "lk_en.parquet"),
        (lambda: os.path.exists("override"), "override"),  # noqa: PTH110
        (lambda: Path("lk_en.parquet").stat(), "lk_en.parquet"),
    ],
)
def test_a_change_is_noticed(read, changed):
    for path in ("lk/a/en.parquet", "lk_en.parquet", "../far/lk_en.parquet"):
        save(path)
    job = after_a_task(read)
    assert _opened.changed(job) is None
    save(changed, 2)
    assert Path(_opened.changed(job)).samefile(changed)


def test_a_file_that_is_gone_is_noticed():
    save("override")
    job = after_a_task(lambda: Path("override").exists())
    Path("override").unlink()
    assert _opened.changed(job) == "override"


def test_any_file_counts_where_reads_cannot_be_watched(monkeypatch):
    monkeypatch.setattr(_inotify, "MOST_WATCHES", 1)
    save("lk/a/en.parquet")
    job = after_a_task(lambda: None)
    assert _opened.changed(job) is None
    save("lk/a/en.parquet", 2)
    assert _opened.changed(job) == "lk/a/en.parquet"


@pytest.mark.parametrize("table", ["'m.parquet'", '"m.parquet"', "m.parquet"])
def test_a_query_names_a_file_in_any_way(table):
    save("m.parquet")
    assert [Path(it.path).name for it in named_in(f"from {{0}}, {table}")] == ["m.parquet"]


@pytest.mark.parametrize("through", ["map", "udf", "arrow udf"])
def test_a_resumed_job_sees_a_change_to_a_file_that_a_row_names(tmp_path, capsys, through):
    @udf(["varchar"], "bigint", use_arrow_type=through == "arrow udf")
    def load(paths):
        if isinstance(paths, str):
            return pq.read_table(paths)["item"][0].as_py()
        return pq.read_table(paths[0].as_py())["item"]

    path = str(tmp_path / "far/en.parquet")
    for item, is_reused in [(1, False), (1, True), (2, False)]:
        if not is_reused:
            save(path, item)
        with pytest.raises(KeyError), init(job_name="j", data_root="root", max_workers=1) as sp:
            frame = sp.from_items([path])
            if through == "map":
                frame = frame.map(lambda row: {"item": load(row["item"])})
            else:
                frame = frame.map("load(item) as item", udfs=[load])
            rows = frame.take_all()
            raise KeyError
        assert rows == [{"item": item}]
        assert ("from an earlier run" in capsys.readouterr().err) == is_reused


def test_neither_text_nor_a_link_leads_to_the_whole_file_system():
    Path("everything").symlink_to("/")
    job = after_a_task(lambda: "/. /proc/self /etc/..")
    assert not list(job.iterdir())


@pytest.mark.parametrize(
    ("use", "does_order_count"),
    [
        ("table[row['k'].lower()]", False),
        ("row in table and table.get(row)", False),
        ("[table[it] for it in row]", False),
        ("list(table)[0]", True),
        ("table[row] + next(iter(table.values()))", True),
        ("[it for it in table][0]", True),
        ("row[table]", True),
        ("(table | row)[0]", True),
        ("table", True),
    ],
)
def test_the_order_of_a_dict_counts_where_a_function_can_see_it(use, does_order_count):
    for source in (f"lambda row: {use}", f"(lambda table: lambda row: {use})(table)"):
        first, reordered, other = (
            fingerprint(eval(source, {"table": table}))
            for table in ({"a": 1, "b": 2}, {"b": 2, "a": 1}, {"a": 2, "b": 1})
        )
        assert (first != reordered) == does_order_count
        assert first != other
