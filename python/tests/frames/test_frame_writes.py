"""Writes add up within a job, and mix with no other job's unasked."""

import contextlib
import itertools
import json
import sqlite3
import subprocess
import sys
from pathlib import Path

import duckdb
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from runyard import BadInput
from runyard.data import StepFailed, init


def written(pattern="out/*.parquet"):
    return [item for (item,) in duckdb.sql(f"select item from '{pattern}'").fetchall()]


def test_one_jobs_writes_add_up_in_their_order(sp):
    for first in (0, 2):
        sp.from_items([first, first + 1]).repartition(2).write_parquet("out")
    lazy = [sp.from_items([item]).write_parquet_lazy("out") for item in (4, 5)]
    sp.wait(*lazy)
    lazy[1].recompute().compute()
    assert written() == list(range(6))
    with pytest.raises(BadInput, match="two frames are written"):
        sp.wait(*(lazy[0].write_parquet_lazy("out", mode=mode) for mode in (None, "overwrite")))
    with pytest.raises(BadInput, match="holds parquet, and this is csv"):
        lazy[0].write_csv("out")


def test_an_earlier_jobs_result_is_refused_before_any_work(sp, project):
    with init() as earlier:
        earlier.from_items([1]).write_parquet("out")
    frame = sp.from_items([2]).filter(lambda row: (project / "ran").touch() or True)
    with pytest.raises(BadInput, match=r'earlier job.s result\n.*mode="overwrite"'):
        frame.repartition(2).join(frame, "item").write_parquet("out")
    assert not Path("ran").exists()
    frame.write_parquet("out", mode="append")
    assert written() == [1, 2]
    frame.write_parquet("out", mode="overwrite")
    frame.write_parquet("out")
    assert written() == [2, 2]


def test_files_of_another_program_or_of_format_1_are_an_earlier_result(sp):
    Path("out").mkdir()
    old = Path("out/part-00000-0123456789abcdef.parquet")
    pq.write_table(pa.table({"item": [1]}), old)
    with pytest.raises(BadInput, match=f"earlier job's result, such as {old.name}"):
        sp.from_items([2]).write_parquet("out")
    Path("out/.runyard-files.json").write_text(json.dumps({old.name: old.stat().st_size}))
    sp.from_items([2]).write_parquet("out", mode="overwrite")
    assert written() == [2]


LOOP = """
import os, sys, runyard
crash_after, factor, first_mode = int(sys.argv[1]), int(sys.argv[2]), eval(sys.argv[3])
with runyard.data.init(job_name="loop", data_root="root", max_workers=1) as session:
    for batch in range(3):
        frame = session.from_items([batch + 1]).map(lambda row: {"item": row["item"] * factor})
        frame = frame.filter(sys.argv[4]) if sys.argv[4:] else frame
        frame.write_parquet("out", mode=None if batch else first_mode)
        if batch == crash_after:
            os.kill(os.getpid(), 9)
"""


def loop(*arguments):
    Path("main.py").write_text(LOOP)
    words = [sys.executable, "main.py", *map(str, arguments)]
    return subprocess.run(words, capture_output=True, text=True)


@pytest.mark.parametrize(("factor", "mode"), [(1, None), (10, "'overwrite'"), (1, "'overwrite'")])
def test_a_resumed_job_doubles_no_row(factor, mode):
    assert loop(1, 1, mode).returncode == -9
    before = set(Path("out").glob("part-*"))
    assert loop(9, factor, mode).returncode == 0
    assert sorted(written()) == [factor, 2 * factor, 3 * factor]
    assert (before <= set(Path("out").glob("part-*"))) == (factor == 1)


def failing(body):
    """One run of a named job, which fails at its end."""
    with init(job_name="again", data_root="root", max_workers=1) as session:
        body(session)
        raise KeyError


@pytest.mark.parametrize("through", ["variable", "input", "opened", "listed"])
def test_a_resumed_job_does_not_take_the_next_batch_for_a_correction(project, through):
    def day(session, number):
        frame, note = session.from_items([0]), str(project / "day")
        if through == "variable":
            frame = frame.map(lambda _: {"item": number})
        elif through == "input":
            pq.write_table(pa.table({"item": [number]}), "stage.parquet")
            frame = session.read_parquet("stage.parquet")
        elif through == "listed":
            Path(note, str(number)).mkdir(parents=True)
            frame = frame.map(lambda _: {"item": len(list(Path(note).iterdir()))})
        else:
            Path(note).write_text(str(number))
            frame = frame.map(lambda _: {"item": int(Path(note).read_text())})
        frame.write_parquet("out", mode="append")

    with pytest.raises(KeyError):
        failing(lambda session: day(session, 1))
    with pytest.raises(BadInput, match="other code, variables or input"):
        failing(lambda session: day(session, 2))
    assert written() == [1]


def test_a_resumed_job_knows_its_writes_of_many_stages():
    def batches(session):
        frame = session.from_items([1, 2]).repartition(2)
        for _ in range(2):
            joined = frame.join(frame.distinct(), "item", how="outer")
            joined.sample(1).sort("item").write_parquet("out")

    files = []
    for _ in range(2):
        with pytest.raises(KeyError):
            failing(batches)
        files.append(set(Path("out").glob("part-*")))
    assert files[0] == files[1]
    assert written() == [1, 2, 1, 2]


@pytest.mark.parametrize("folders", [["out"], ["between", "out"]])
def test_a_resumed_job_does_not_rewrite_its_input_twice(sp, folders):
    def scale(session):
        for source, target in zip(["out", *folders], folders):
            frame = session.read_parquet(source).map("item * 10 as item")
            frame.write_parquet(target, mode="overwrite")

    sp.from_items([1]).write_parquet("out")
    with pytest.raises(KeyError):
        failing(scale)
    with pytest.raises(BadInput, match="may apply its steps twice"):
        failing(scale)
    assert written() == [10 ** len(folders)]


def test_a_job_is_the_same_until_it_succeeds():
    loop(0, 1, None)
    assert "by other steps in an earlier run" in loop(9, 1, None, "item > 0").stderr
    assert loop(9, 1, None).returncode == 0
    assert "holds an earlier job's result" in loop(9, 1, None).stderr
    assert written() == [1, 2, 3]


def test_partition_by(sp):
    kinds = ["en", "a/b=c %é", "", "..", "NULL", "007", None]
    rows = [{"item": item, "odd": item % 2, "kind": kinds[item % 7]} for item in range(28)]
    frame = sp.from_items(rows).repartition(2, by_rows=True)
    result = frame.write_parquet_lazy("out", partition_by=["odd", "Kind"])
    assert result.sort("item").take_all() == rows
    assert written("out/odd=0/kind=en/*.parquet") == [0, 14]
    assert pq.read_schema(next(Path("out").glob("*/*/part-*"))).names == ["item"]
    frame.filter("item = 1").write_parquet("out", partition_by="odd", mode="overwrite")
    assert [path.name[:5] for path in sorted(Path("out").glob("**/[!.]*"))] == ["odd=1", "part-"]
    with pytest.raises(StepFailed, match="partition_by has 'knid'"):
        frame.write_csv("other", partition_by="knid")


@pytest.mark.parametrize(
    ("method", "options", "suffix"),
    [
        ("write_parquet", {}, "parquet"),
        ("write_json", {}, "jsonl"),
        ("write_json", {"compression": "gzip"}, "jsonl.gz"),
        ("write_json", {"compression": "zstd"}, "jsonl.zst"),
        ("write_csv", {"delim": ";", "compression": "gzip"}, "csv.gz"),
    ],
)
def test_formats_and_sizes_of_files(sp, method, options, suffix):
    query = """select range as item, md5(range::varchar) || ';"\né' as text from range(12000)"""
    frame = sp.partial_sql(query)
    getattr(frame, method)("whole", **options)
    getattr(frame, method)("out", file_size="64K", **options)
    sizes = [file.stat().st_size for file in sorted(Path("out").glob(f"*.{suffix}"))]
    assert max(sizes) <= 64 << 10
    assert min(sizes[:-1]) > 40 << 10
    for folder in ("whole", "out"):
        assert duckdb.sql(f"from '{folder}/*.{suffix}'").fetchall() == duckdb.sql(query).fetchall()


@pytest.mark.parametrize(
    "columns",
    [
        {"a": ["", None, "x"], "b": [1, None, 2]},
        {"a": [None, "", "1"], "b": [None, None, 0.5]},
        {"a": ["", ""], "b": ["", None]},
        {"a": [None, "", "x, y", None, "#z", None]},
        {"a": [None, 1, None]},
        {"a": ["x\ty\nz", '"', "'tis"], "b": [None, None, "so'"]},
    ],
)
def test_csv_is_read_back_with_its_empty_text_and_nulls(sp, columns):
    for folder, delim in list({"commas": ",", "tabs": "\t"}.items())[: len(columns)]:
        sp.from_arrow(pa.table(columns)).write_csv(folder, delim=delim)
        assert sp.read_csv(folder).to_arrow().to_pydict() == columns


def test_an_empty_result_in_folders_has_its_columns(sp):
    frame = sp.from_items([{"item": 1, "k": 5}, {"item": 2, "k": 6}]).repartition(2)
    frame.filter("false").write_parquet("out", partition_by="k")
    assert sp.read_parquet("out", recursive=True).to_arrow().to_pydict() == {"item": [], "k": []}
    frame.filter("k = 5").write_parquet("out", partition_by="k")
    assert sp.read_parquet("out", recursive=True).take_all() == [{"item": 1, "k": 5}]
    assert len(list(Path("out").glob("*/part-*"))) == 2


def test_a_resumed_job_sees_a_change_to_a_file_that_its_query_reads():
    def look_up(session):
        frame = session.partial_sql(f"from '{Path.cwd()}/items.csv'")
        frame.write_parquet("out", mode="overwrite")

    for item in (1, 22):
        Path("items.csv").write_text(f"item\n{item}\n")
        with pytest.raises(KeyError):
            failing(look_up)
        assert written() == [item]


@pytest.mark.parametrize("form", ["?", "[{'a': 1, 'b': [?]}]", "map {1: ?}", "array_value(?)"])
def test_parquet_changes_no_interval(sp, form):
    def write(value, **options):
        query = f"select {form.replace('?', value)} as took, 1 as k union all select null, 1"
        sp.partial_sql(query).write_parquet("out", mode="overwrite", **options)
        return duckdb.sql(f"select to_json(took) from ({query})").fetchall()

    for value, options in [("to_microseconds(999)", {}), ("to_days(-1)", {"partition_by": "k"})]:
        with pytest.raises(StepFailed, match="'took' has an interval that Parquet cannot hold"):
            write(value, **options)
    expected = write("interval '14 months 58 days 1.093 seconds'")
    assert duckdb.sql("select to_json(took) from 'out/*.parquet'").fetchall() == expected


def test_parquet_changes_no_long_interval_zone_or_integer_in_a_union(sp):
    query = "select timetz '12:00:00+05' as time, union_value(a := (1::hugeint << 100) + 1) as u"
    sp.partial_sql(query).write_parquet("out")
    read = duckdb.sql("select time::varchar, struct_extract_at(u, 2) from 'out/*.parquet'")
    assert read.fetchall() == [("12:00:00+05", 2**100 + 1)]
    long = sp.partial_sql("select to_hours(1440) as item")
    if duckdb.__version__.startswith("1."):
        with pytest.raises(StepFailed, match="Parquet cannot hold"):
            long.write_parquet("long")
    else:
        long.write_parquet("long")
        assert [it.days for it in written("long/*.parquet")] == [60]


def by_k(session, items):
    return session.from_items([{"item": item, "k": item % 2} for item in items])


@pytest.mark.filterwarnings("error")
def test_one_partition_is_replaced_through_its_folder(sp):
    by_k(sp, range(4)).write_parquet("out", partition_by="k")
    sp.from_items([10]).write_parquet("out/k=0", mode="overwrite")
    sp.from_items([11]).write_parquet("out/k=1")
    assert sorted(written("out/*/*.parquet")) == [1, 3, 10, 11]
    with pytest.raises(BadInput, match="two frames are written"):
        sp.wait(
            by_k(sp, [0]).write_parquet_lazy("out", partition_by="k"),
            sp.from_items([0]).write_parquet_lazy("out/k=0", mode="overwrite"),
        )
    by_k(sp, [21]).write_parquet("out", partition_by="k", mode="overwrite")
    assert written("out/*/*.parquet") == [21]
    assert not Path("out/k=0").exists()


def test_a_resumed_job_replaces_a_partition_again():
    def backfill(session):
        by_k(session, range(4)).write_parquet("out", partition_by="k")
        session.from_items([10]).write_parquet("out/k=0", mode="overwrite")

    for _ in range(2):
        with pytest.raises(KeyError):
            failing(backfill)
        assert sorted(written("out/*/*.parquet")) == [1, 3, 10]


@pytest.mark.parametrize(("value", "said"), [("é" * 100, "has 602 bytes"), ("taken", "exists")])
def test_a_folder_that_cannot_be_made_leaves_the_old_result_readable(sp, value, said):
    by_k(sp, [1]).write_parquet("out", partition_by="k")
    Path("out/k=taken").touch()
    before = set(Path("out").rglob("*"))
    frame = sp.from_items([{"item": 2, "k": "!"}, {"item": 3, "k": value}])
    with pytest.raises(StepFailed, match=said):
        frame.write_parquet("out", partition_by="k", mode="overwrite")
    assert set(Path("out").rglob("*")) == before
    assert written("out/**/*.parquet") == [1]


def test_a_resumed_loop_with_staging_folders():
    def batches(session, stagings, out, mode=None):
        for item, staging in enumerate(stagings):
            session.from_items([item]).write_parquet(staging, mode="overwrite")
            session.read_parquet(staging).write_parquet(out, mode=None if item else mode)

    def both(session):
        batches(session, "ab", "apart")
        batches(session, "cc", "out")

    with pytest.raises(KeyError):
        failing(both)
    with pytest.raises(BadInput, match=r"/out holds .* overwritten since\n.*leave out the writes"):
        failing(both)
    assert written("apart/*.parquet") == written() == [0, 1]
    with pytest.raises(KeyError):
        failing(lambda session: batches(session, "ccc", "out", "overwrite"))
    assert written() == [0, 1, 2]


def test_an_interval_that_is_not_written_is_not_refused(sp):
    frame = sp.partial_sql(
        "select range as item, to_seconds(range - 5000) as took from range(9000)"
    )
    frame.compute()
    late = sp.from_items([5000, 8999])
    for kept in (
        frame.filter("md5(item::text) in (md5('5000'), md5('8999'))"),
        frame.join(late, "item"),
    ):
        kept.write_parquet("out", mode="overwrite")
        assert sorted(written()) == [5000, 8999]


def test_a_resumed_job_knows_its_finished_writes_in_any_order(capsys):
    def batches(session, items):
        for item in items:
            session.from_items([item]).write_parquet("out")

    with pytest.raises(KeyError):
        failing(lambda session: batches(session, [1, 2]))
    with pytest.raises(KeyError):
        failing(lambda session: batches(session, [2, 1]))
    assert capsys.readouterr().err.count("keeping the files of write_parquet") == 2
    assert written() == [1, 2]


@pytest.mark.parametrize("through", ["constant", "folder", "sqlite"])
def test_a_resumed_job_sees_a_change_to_a_file_that_native_code_reads(project, capsys, through):
    folder = project / "model"
    folder.mkdir()

    def save(item):
        pq.write_table(pa.table({"item": [item]}), folder / "weights")
        with contextlib.closing(sqlite3.connect(folder / "db")) as database:
            database.execute(f"pragma user_version = {item}")

    def from_sqlite(_):
        with contextlib.closing(sqlite3.connect("LEDOM"[::-1].lower() + "/db")) as database:
            return {"item": database.execute("pragma user_version").fetchone()[0]}

    function = {
        "constant": lambda _: pq.read_table("model/weights").to_pylist()[0],
        "folder": lambda _: pq.read_table(f"{folder}/weights").to_pylist()[0],
        "sqlite": from_sqlite,
    }[through]
    for item, is_reused in [(1, False), (1, True), (2, False)]:
        if not is_reused:
            save(item)
        (folder / "unread").write_text("changes each time")
        with pytest.raises(KeyError):
            failing(lambda it: it.from_items([0]).map(function).write_csv("out", mode="overwrite"))
        assert written("out/*.csv") == [item]
        assert ("from an earlier run" in capsys.readouterr().err) == is_reused


@pytest.mark.parametrize("format_", ["parquet", "json", "csv"])
def test_partition_by_keeps_values_and_types(sp, format_):
    keys = {
        "digits": "(range + 7)::varchar",
        "odd": "['007', '', 'NULL', 'null', 'a/b=c %é+', null][range + 1]",
        '"a/b c"': "range::tinyint",
        "flag": "range > 2",
        "share": "range / 3",
        "price": "(range / 4)::decimal(7, 2)",
        "day": "(date '2024-01-01' + range::int)::varchar",
        "moment": "timestamptz '2024-01-01 10:00:00.5+02' + to_days(range::int)",
        "pair": "[range, null]",
    }
    for folder, names in {"all": list(keys), "plain": ["digits", "flag", "price"]}.items():
        columns = ", ".join(f"{keys[it]} as {it}" for it in names)
        query = f"select range as item, {columns} from range(6)"
        write = getattr(sp.partial_sql(query), f"write_{format_}")
        write(folder, partition_by=[it.strip('"') for it in names])
        select = "typeof(columns(*)), columns(*)::varchar"
        read = getattr(sp, f"read_{format_}")(folder, recursive=True).sort("item").map(select)
        rows = list(zip(*(column.to_pylist() for column in read.to_arrow().columns)))
        assert rows == duckdb.sql(query).select(select).fetchall()


def test_a_later_folder_may_need_another_type(sp):
    sp.partial_sql("select 1 as item, 5::tinyint as k").write_parquet("out", partition_by="k")
    for value, kind in [(6, pa.int8()), (600, pa.int64())]:
        sp.from_items([2]).write_parquet(f"out/k={value}")
        assert sp.read_parquet("out", recursive=True).to_arrow()["k"].type == kind


@pytest.mark.parametrize(
    "value", ["'nan'::float", "[{'a': '-inf'::double}]", "map {1: 'inf'::double}", "'[NaN]'::json"]
)
def test_json_has_no_word_for_a_float_that_is_not_finite(sp, value):
    with pytest.raises(StepFailed, match=r"'v' has a NaN or an infinity.*\n.*isfinite"):
        sp.partial_sql(f"select {value} as v").write_json("out")
    sp.partial_sql("""select '["NaN"]'::json as j, 0.5::double as v""").write_json("out")
    assert json.loads(next(Path("out").glob("part-*")).read_text()) == {"j": ["NaN"], "v": 0.5}


def test_the_step_before_a_write_says_how_though_it_is_kept(sp):
    frame = sp.from_items([1]).map(dict, parquet_compression="gzip")
    frame.write_parquet("out")
    footer = pq.read_metadata(next(Path("out").glob("part-*")))
    assert footer.row_group(0).column(0).compression == "GZIP"


@pytest.mark.parametrize(("call", "number"), [("record", 1), ("link", 2), ("record", 2)])
def test_a_write_that_another_host_overtakes_fails_and_leaves_no_rows(
    sp, monkeypatch, call, number
):
    from runyard.data._destination import Destination

    original, calls = getattr(Destination, call), itertools.count(1)

    def overtaken(*arguments):
        if next(calls) == number:
            with init(max_workers=1) as other:
                other.from_items([9]).write_parquet("out", mode="append")
        return original(*arguments)

    sp.from_items([0]).write_parquet("out")
    monkeypatch.setattr(Destination, "locked", lambda _: contextlib.nullcontext())
    monkeypatch.setattr(Destination, call, overtaken)
    with pytest.raises(StepFailed, match="another job is writing there"):
        sp.from_items([1, 2]).repartition(2).write_parquet("out")
    assert written() == [0, 9]
    sp.from_items([1, 2]).repartition(2).write_parquet("out", mode="append")
    assert sorted(written()) == [0, 1, 2, 9]


@pytest.mark.parametrize(
    "row",
    [
        {"0": 1, "1": 2},
        {"store": "A", "0.5": 1.5},
        {"x;y": "a;b"},
        {"t": "a|b"},
        {" a": 1, "b ": 2},
    ],
)
def test_csv_is_read_back_with_the_dialect_that_wrote_it(sp, row):
    sp.from_items([row, row]).write_csv("out")
    assert sp.read_csv("out").take_all() == [row, row]


@pytest.mark.parametrize("header", [True, False])
def test_a_schema_may_name_the_column_of_the_folders(sp, header):
    rows = [{"k": 1, "v": "v"}, {"k": 2, "v": "007"}]
    sp.from_items(rows).write_csv("out", partition_by="k", delim=";", header=header)
    assert sp.read_csv("out", {"k": "int", "v": "varchar"}, recursive=True).take_all() == rows


@pytest.mark.skipif(duckdb.__version__.startswith("1.4"), reason="it cannot write a VARIANT")
def test_json_has_no_word_for_a_nan_in_a_variant(sp):
    with pytest.raises(StepFailed, match="'v' has a NaN"):
        sp.partial_sql("select 'nan'::double::variant as v").write_json("out")


def test_a_resumed_job_does_not_append_to_its_input_twice():
    def grow(session, rounds, step=1):
        session.from_items([1]).write_parquet("out")
        for _ in range(rounds):
            frame = session.read_parquet("out").map(f"item + {step} as item")
            frame.write_parquet("out", mode="append")

    for rounds, expected in [(2, [1, 2, 2, 3]), (3, [1, 2, 2, 3, 2, 3, 3, 4])]:
        with pytest.raises(KeyError):
            failing(lambda session: grow(session, rounds))  # noqa: B023
        assert written() == expected
    with pytest.raises(BadInput, match="may apply its steps twice"):
        failing(lambda session: grow(session, 1, step=5))
    with pytest.raises(KeyError):
        failing(lambda session: session.read_parquet("out").write_parquet("copy"))
    assert written("copy/*.parquet") == written() == expected


def test_a_resumed_job_does_not_rewrite_what_its_query_reads_twice(sp):
    def scale(session):
        query = f"select item * 10 as item from '{Path.cwd()}/out/*.parquet'"
        session.partial_sql(query).write_parquet("out", mode="overwrite")

    sp.from_items([1]).write_parquet("out")
    with pytest.raises(KeyError):
        failing(scale)
    with pytest.raises(BadInput, match="may apply its steps twice"):
        failing(scale)
    assert written() == [10]
