"""Each method of a session and a frame. Where smallpond has it, the expected values are its own."""

import gzip
import os
import uuid
from decimal import Decimal
from pathlib import Path

import pandas as pd
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from runyard.data import UDFListType, UDFStructType, UDFType, udf

SPANS = [(0, 0), (0, 29), (1, 0), (0, 31), (2, 0), (0, 90)]


def numbers(sp, count, partitions=1):
    frame = sp.from_items(list(range(count)))
    return frame.repartition(partitions, by_rows=True)


def items(frame, column="item"):
    return [row[column] for row in frame.take_all()]


def partitions(frame, column="item"):
    lists = frame.map(f"coalesce(list({column}), []) as all_of")
    return items(lists, "all_of")


def write(path, **columns):
    Path(path).parent.mkdir(parents=True, exist_ok=True)
    with open(path, "wb") as file:  # noqa: PTH123
        pq.write_table(pa.table(columns), file, row_group_size=4)


def test_tables_come_back_as_they_went(sp):
    table = pa.table({"a": [1, None], "b c": ["x", "y"], "v": pa.array([[1.0], [2.0]])})
    assert sp.from_arrow(table).to_arrow() == table
    frame = pd.DataFrame({"a": [1, 2], "kind": pd.Categorical(["x", "y"])})
    assert sp.from_pandas(frame).to_pandas().equals(frame)
    sums = pd.DataFrame({"key": ["x", "x"], "n": [1, 2]}).groupby("key").sum()
    assert sp.from_pandas(sums).take_all() == [{"key": "x", "n": 3}]
    assert sp.from_items([1, 2]).take_all() == [{"item": 1}, {"item": 2}]
    assert sp.from_items([{"a": 1}, {"b": 2}]).take(1) == [{"a": 1, "b": None}]
    assert sp.from_items([]).repartition(2, hash_by="a").filter("a > 1").count() == 0


def test_files_are_one_partition_until_they_are_split(sp):
    for number in range(3):
        write(f"in/{number}.parquet", item=range(number * 10, number * 10 + 10))
    frame = sp.read_parquet("in/*.parquet")
    assert frame.count() == 30
    assert partitions(frame) == [list(range(30))]
    assert list(map(len, partitions(frame.repartition(2)))) == [20, 10]
    assert list(map(len, partitions(frame.repartition(4)))) == [10, 10, 10, 0]
    by_rows = partitions(frame.repartition(4, by_rows=True))
    assert by_rows == [list(range(*span)) for span in [(0, 8), (8, 16), (16, 23), (23, 30)]]


def test_large_files_get_many_tasks_where_nothing_could_tell(sp, monkeypatch):
    monkeypatch.setattr("runyard.data._cuts.TASK_BYTES", 1)
    write("in.parquet", item=[number * 7 % 12 for number in range(12)])
    frame = sp.read_parquet("in.parquet").filter(lambda row: row["item"])

    def files(frame):
        frame.write_parquet("out", mode="overwrite")
        found = sorted(Path("out").glob("*.parquet"))
        return [pq.read_table(file)["item"].to_pylist() for file in found]

    assert files(frame) == [[7, 2, 9], [4, 11, 6, 1], [8, 3, 10, 5]]
    assert files(frame.sort("item")) == [[1, 2, 3, 4], [5, 6, 7, 8], [9, 10, 11]]
    assert files(frame.sort("item", 1)) == partitions(frame.sort("item")) == [list(range(1, 12))]
    assert files(frame.repartition(1)) == partitions(frame) == [[7, 2, 9, 4, 11, 6, 1, 8, 3, 10, 5]]


def test_a_column_named_like_duckdbs_row_number_is_data(sp):
    write("in.parquet", file_row_number=range(100, 110))
    frame = sp.read_parquet("in.parquet").repartition(3, by_rows=True)
    assert items(frame, "file_row_number") == list(range(100, 110))


def test_paths_may_be_folders_patterns_or_look_like_patterns(sp):
    for number, name in enumerate(
        ["a[1].parquet", "a1.parquet", "b/it's *.parquet", "._h.parquet"]
    ):
        write(f"in [x]/{name}", item=[number])
    assert items(sp.read_parquet("in [x]/a[1].parquet")) == [0]
    assert items(sp.read_parquet(Path("in [x]"))) == [1, 0]
    assert items(sp.read_parquet("in [x]", recursive=True)) == [1, 0, 2]
    assert items(sp.read_parquet(["in [x]/**/it*", "in [x]/a?.parquet"], True)) == [1, 2]


def test_every_partition_has_the_columns_of_all_files(sp):
    write("in/day=1/a.parquet", a=pa.array([1], pa.int8()), b=["x"])
    write("in/day=x/b.parquet", c=[0.5], a=[2**40])
    frame = sp.read_parquet("in/*/*.parquet", union_by_name=True).repartition(3)
    assert frame.filter("c is null or b is null").take_all() == [
        {"a": 1, "b": "x", "c": None, "day": "1"},
        {"a": 2**40, "b": None, "c": 0.5, "day": "x"},
    ]
    assert sp.read_parquet("in/*/*", columns=["a"]).take_all() == [{"a": 1}, {"a": 2**40}]


def test_csv_has_a_schema_as_in_smallpond_or_is_left_to_duckdb(sp):
    Path("empty.tsv").touch()
    assert sp.read_csv("empty.tsv", {"a": "int", "b": "int"}).repartition(2).take_all() == []
    Path("plain.tsv").write_text("1\tx y\n2\t\n")
    frame = sp.read_csv("*.tsv", {"it's": "int", "b": "varchar"}, delim=r"\t")
    assert frame.take_all() == [{"it's": 1, "b": "x y"}, {"it's": 2, "b": None}]
    Path("titled.tsv").write_text("It's\tB\n3\tz\n")
    assert items(sp.read_csv("*.tsv", {"it's": "int", "b": "varchar"}, "\t"), "it's") == [1, 2, 3]
    assert sp.read_csv("*.tsv", {"x": "varchar", "y": "varchar"}, "\t").count() == 4
    Path("a.csv").write_bytes(b'\xef\xbb\xbfid;the name\r\n1;"a;b"\r\n')
    Path("b.csv.gz").write_bytes(gzip.compress(b"the name,id\nc,2.5\n"))
    Path("c.csv").touch()
    Path("d.csv").write_text("id,the name\n")
    frame = sp.read_csv("?.csv*").repartition(3)
    assert frame.take_all() == [{"id": 1.0, "the name": "a;b"}, {"id": 2.5, "the name": "c"}]
    assert frame.count() == 2
    assert partitions(sp.read_csv("?.csv*").repartition(2, by_rows=True), "id") == [[1], [2.5]]


def test_json_has_the_keys_of_all_its_lines(sp):
    Path("a.jsonl").write_text('{"a": 1}\n' * 30_000 + '{"a": 2, "late": {"x": [1]}}\n')
    Path("b.jsonl").write_text('{"a": 3}\r\n\r\n')
    frame = sp.read_json("*.jsonl").repartition(2).filter("a > 1")
    assert frame.take_all() == [{"a": 2, "late": {"x": [1]}}, {"a": 3, "late": None}]
    assert sp.read_json("b.jsonl", {"a": "varchar"}).take_all() == [{"a": "3"}]


def test_steps_take_sql_or_functions(sp):
    frame = sp.from_items([{"a": 1, "b": 4}, {"a": 2, "b": 5}])
    for what in ("a + b as c -- a comment", lambda row: {"c": row["a"] + row["b"]}):
        assert frame.map(what).to_arrow() == pa.table({"c": [5, 7]})
    for what in ("unnest([a, b]) as c", lambda row: [{"c": row["a"]}, {"c": row["b"]}]):
        assert items(frame.flat_map(what), "c") == [1, 4, 2, 5]
    for what in ("a > 1", "a > (select min(a) from {0})", lambda row: row["a"] - 1):
        assert frame.filter(what).take_all() == [{"a": 2, "b": 5}]
    typed = frame.map(lambda row: {"c": None}, schema=pa.schema({"c": pa.int8()}))
    assert typed.to_arrow().schema == pa.schema({"c": pa.int8()})


def test_braces_are_frames_only_outside_text(sp):
    one = sp.from_items([1])
    doubled = sp.partial_sql("select {{'a': {0}.item}} as s, '{{x}}' as t from {0}", one)
    assert doubled.take_all() == [{"s": {"a": 1}, "t": "{x}"}]
    single = sp.partial_sql("select {'a': {'b': item}} as s, '{0}{}' as t from {}", one)
    assert single.take_all() == [{"s": {"a": {"b": 1}}, "t": "{0}{}"}]
    assert items(one.map("cardinality(map {}) as item")) == [0]
    assert items(numbers(sp, 3, 3).map("{__data_partition__} * 2 as item")) == [0, 2, 4]


def test_a_query_may_have_several_statements_or_read_a_function_twice(sp):
    frame = numbers(sp, 4).map(lambda row: {"item": row["item"], "kind": "ab"[row["item"] % 2]})
    several = sp.partial_sql(
        ["create table t as from {0}", "select max(item) as item from t"], frame
    )
    assert items(several) == [3]
    pivot = sp.partial_sql("pivot {0} on kind using sum(item)", frame)
    assert pivot.take_all() == [{"a": 2, "b": 4}]
    hidden = "with t as not materialized (from {0}) select count(*) as item from t, t as u"
    assert items(sp.partial_sql(hidden, frame)) == [16]


def test_sql_calls_python_functions(sp):
    @udf([UDFType.BIGINT], UDFListType(UDFStructType({"a b": UDFType.BIGINT})))
    def wrap(value):
        return [{"a b": value}]

    @udf(["bigint"], "bigint", use_arrow_type=True, name="same")
    def unchanged(values):
        return values

    frame = numbers(sp, 2, 2).map("same(item) as item", udfs=[unchanged])
    frame = frame.map("wrap(same(item)) as item", udfs=[wrap, unchanged])
    assert items(frame) == [[{"a b": 0}], [{"a b": 1}]]


def test_batches_have_their_size_across_files(sp):
    for number in range(4):
        write(f"{number}.parquet", item=range(25))
    sizes = sp.read_parquet("*.parquet").map_batches(lambda it: {"item": [len(it)]}, batch_size=35)
    assert items(sizes) == [35, 35, 30]


def test_a_class_is_made_once_in_each_worker(sp, project):
    class Model:
        def __init__(self, log, *, factor):
            with log.open("a") as file:
                print(os.getpid(), file=file)
            self.factor = factor

        def __call__(self, table):
            return pd.DataFrame({"item": table["item"].to_numpy() * self.factor})

    made = {"fn_constructor_args": [project / "log"], "fn_constructor_kwargs": {"factor": 2}}
    frame = numbers(sp, 40, 8).map_batches(Model, batch_size=2, **made)
    assert items(frame) == list(range(0, 80, 2))
    workers = Path("log").read_text().split()
    assert len(workers) == len(set(workers)) <= 2


def test_types_that_show_late_or_in_other_partitions_hold_for_all(sp):
    def late(row):
        number = row["item"]
        return {"text": "x" if number == 39 else None, "size": 0.5 if number == 5 else number}

    frame = numbers(sp, 40, 4).filter("item not between 10 and 19")
    frame = frame.map(late, streaming_batch_size=3)
    summary = frame.map("count(*) as count, max(upper(text)) as text, sum(size) as size")
    assert summary.take_all() == [
        {"count": 10, "text": None, "size": 40.5},
        {"count": 0, "text": None, "size": None},
        {"count": 10, "text": None, "size": 245},
        {"count": 10, "text": "X", "size": 345},
    ]
    frame.write_parquet("out")
    schemas = [pq.read_schema(file) for file in Path("out").glob("*.parquet")]
    assert schemas == [pa.schema({"text": pa.string(), "size": pa.float64()})] * 4


def test_duckdbs_own_types_survive_a_shuffle(sp):
    values = {
        "huge": "170141183460469231731687303715884105727::hugeint",
        "unsigned": "340282366920938463463374607431768211455::uhugeint",
        "level": "['high'::enum('low', 'high')]",
        "zoned": "'12:00:00+05'::timetz",
        "bits": "'101'::bit",
        "id": f"'{uuid.UUID(int=7)}'::uuid",
        "pairs": "map {'a': 1.50}",
        "span": "interval 1 month",
        "document": "'[1]'::json",
        "fixed": "[1, 2]::float[2]",
    }
    frame = sp.partial_sql("select " + ", ".join(f"{v} as {k}" for k, v in values.items()))
    checks = ", ".join(f"{k} = {v} and typeof({k}) = typeof({v}) as {k}" for k, v in values.items())
    moved = frame.repartition(2, hash_by=list(values)).sort(list(values))
    assert moved.map(checks).take_all() == [dict.fromkeys(values, True)]


def test_a_sum_of_integers_stays_exact(sp):
    total = sp.from_items([2**62, 1]).map("sum(item) as item")
    total.write_parquet("out")
    assert [type(item) for item in items(total)] == [int]
    assert items(total) == items(sp.read_parquet("out")) == [2**62 + 1]
    assert total.to_pandas()["item"].dtype == "int64"


@pytest.mark.parametrize(
    ("left", "right"),
    [
        ("(range - 20)::tinyint", "(range - 20)::hugeint"),
        ("range::ubigint", "range::varchar"),
        ("(range / 4)::decimal(30, 12)", "range / 4"),
        ("date '2020-01-01' + range::int", "timestamp '2020-01-01' + to_days(range::int)"),
        ("{'a': [-range::int]}", "{'a': [-range]}"),
    ],
)
def test_equal_keys_of_different_types_meet(sp, left, right):
    sides = [sp.partial_sql(f"select {key} as key from range(40)") for key in (left, right)]
    sides = [side.repartition(3, hash_by="key") for side in sides]
    sizes = items(sp.partial_sql("select count(*) as item from {0} join {1} using (key)", *sides))
    assert sum(sizes) == 40
    assert min(sizes) > 0


def test_partitions_by_value_and_at_random(sp):
    frame = numbers(sp, 300, 3)
    assert partitions(frame.repartition(3, by="item % 3")) == [
        list(range(rest, 300, 3)) for rest in range(3)
    ]
    named = frame.repartition(3, by="item % 3", data_partition_column="part")
    assert named.filter("part = item % 3").count() == 300
    first, second = (partitions(frame.random_shuffle()) for _ in range(2))
    assert first != second
    assert sorted(item for part in first for item in part) == list(range(300))
    assert all(min(part) < 100 and max(part) >= 200 and part != sorted(part) for part in first)


def test_fewer_partitions_keep_groups_together(sp):
    groups = numbers(sp, 60).repartition(6, by="item % 6").repartition(2).map("item % 6 as item")
    assert list(map(set, partitions(groups))) == [{0, 1, 2}, {3, 4, 5}]


def test_a_sort_makes_even_partitions_of_uneven_ones(sp):
    frame = sp.partial_sql("select range * 7919 % 60000 as item from range(60000)")
    frame = frame.repartition(3, by="(item > 500)::int + (item > 55000)::int")
    parts = partitions(frame.sort("item desc", 4))
    assert [item for part in parts for item in part] == list(range(60000))[::-1]
    assert all(10_000 < len(part) < 20_000 for part in parts)


@pytest.mark.parametrize(
    ("values", "by"),
    [
        (["a", "B", "c", "D", "e", "F"], "item collate nocase"),
        ([b"", b"\0", b"\0'", b"\\x00", b"\xff", None], "1"),
        ([float("-inf"), -1e-300, 0.1, 0.30000000000000004, float("inf"), None], "item"),
        ([pa.MonthDayNano([months, days, 0]) for months, days in SPANS], "item"),
        ([Decimal(text) for text in ("-1.5", "-1.49", "0", "0.01", "7", "1e9")], "item, -item"),
    ],
)
def test_a_sort_has_duckdbs_order(sp, values, by):
    assert items(sp.from_items(values[::-1]).sort(by, 4)) == values


def test_a_limit_computes_only_the_partitions_that_it_needs(sp, project):
    def note(row):
        (project / f"seen {row['item'] // 10}").touch()
        return row

    frame = numbers(sp, 200, 20).map(note, schema=pa.schema([("item", pa.int64())]))
    assert frame.take(3) == [{"item": 0}, {"item": 1}, {"item": 2}]
    assert [file.name for file in project.iterdir()] == ["seen 0"]
    assert items(frame.limit(15)) == list(range(15))
    assert len(list(project.iterdir())) < 20
    assert (frame.limit(0).count(), frame.limit(500).count()) == (0, 200)


def test_frames_are_lazy_and_computed_once(sp, project):
    def note(table):
        with (project / "calls").open("a") as calls:
            calls.write("x")
        return table

    shared = numbers(sp, 6, 2).map_batches(note)
    even = shared.filter("item % 2 = 0").write_parquet_lazy("even")
    odd = shared.filter("item % 2 = 1")
    assert list(project.iterdir()) == []
    assert not odd.is_computed()
    sp.wait(even, odd)
    assert odd.is_computed()
    assert (items(even), even.count(), items(odd.map("-item as item"))) == (
        [0, 2, 4],
        3,
        [-1, -3, -5],
    )
    assert Path("calls").read_text() == "xx"
    assert odd.recompute() is odd
    assert not odd.is_computed()
    assert odd.count() == 3
    assert Path("calls").read_text() == "xx"
    assert shared.recompute().count() == 6
    assert Path("calls").read_text() == "xxxx"


def test_a_long_chain_of_steps(sp):
    frame = numbers(sp, 1)
    for _ in range(60):
        frame = frame.map("item + 1 as item").filter(lambda row: True)
    assert items(frame) == [60]


def test_explain_shows_the_stages_and_runs_nothing(sp):
    write("in.parquet", key=[1])
    frame = sp.read_parquet("in.parquet").repartition(2).filter(bool).repartition(5, hash_by="key")
    frame = sp.partial_sql("select key from {0}", frame, memory_limit=2**30).map(dict, cpus=2)
    lines = frame.write_parquet_lazy("out").explain().splitlines()
    assert [line.split(" at ")[0] for line in lines] == [
        "stage 1: 2 task(s)",
        *["  read_parquet", "  filter", "  repartition", "  shuffle into 5 partitions"],
        f"stage 2: 5 task(s), memory={2**30}, cpus=2",
        *["  read stage 1 by bucket", "  partial_sql", "  map", "  keep"],
        *["stage 3: 5 task(s)", "  read stage 2 by files", "  write Parquet"],
        f"stage 4: put the files of stage 3 in {Path('out').absolute()}",
        "result: 1 partition(s), read stage 4",
    ]
    assert not Path("out").exists()


@pytest.mark.parametrize(
    ("query", "first", "second", "expected"),
    [
        ("create temp table t as select ? y; select item * y as item from {0}, t", 2, 3, 6),
        ("create macro m(x) as x * ?; select m(item) as item from {0}", 2, 3, 6),
        ("set variable v = ?; select item * getvariable('v') as item from {0}", 2, 3, 6),
        (
            "set timezone = '?'; select item + hour(to_timestamp(0)) as item from {0}",
            "UTC",
            "Asia/Tokyo",
            10,
        ),
    ],
)
def test_what_a_query_defines_holds_for_no_other_step(sp, query, first, second, expected):
    frame = sp.from_items([1])
    for value in (first, second):
        frame = sp.partial_sql(query.replace("?", str(value)), frame)
    assert frame.take_all() == [{"item": expected}]


def test_a_macro_does_not_reach_the_steps_around_it(sp):
    before = sp.from_items([-1]).map("abs(item) as a")
    frame = sp.partial_sql("create macro abs(x) as 7; select a, abs(a) as b from {0}", before)
    assert frame.map("*, abs(a) as c").take_all() == [{"a": 1, "b": 7, "c": 1}]
    assert "stage 2" not in sp.partial_sql("select ';' a; -- x").map("a").explain()


def test_a_type_that_a_query_defines_reaches_later_steps(sp):
    types = "create type mood as enum ('sad', 'ok'); create type pair as struct(a int, b mood)"
    frame = sp.partial_sql([types, "select 'ok'::mood m, ['sad'::mood] l, (1, 'ok')::pair p"])
    assert frame.map("m > l[1] as later, p.a").take_all() == [{"later": True, "a": 1}]
