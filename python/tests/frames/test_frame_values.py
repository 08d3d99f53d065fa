"""Values keep their meaning through functions, files and shuffles, or are refused."""

import datetime as dt
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import duckdb
import pandas as pd
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from runyard import BadInput
from runyard.data import StepFailed

DAY, NOON = dt.date(2024, 1, 1), dt.datetime(2024, 1, 1, 12)


@pytest.mark.parametrize(
    "values",
    [
        [DAY, NOON],
        [NOON, NOON.replace(tzinfo=dt.timezone.utc)],
        [DAY, 5],
        [dt.timedelta(1), 5],
        [0.5, True],
        [[{"a": DAY}], [{"a": NOON}]],
    ],
)
def test_values_that_one_type_would_change_are_refused(sp, values):
    with pytest.raises(BadInput):
        sp.from_items(values)
    with pytest.raises(BadInput):
        sp.from_pandas(pd.DataFrame({"v": pd.Series(values, dtype=object)}))
    for partitions in (1, 2):
        frame = sp.from_items([0, 1]).repartition(partitions)
        with pytest.raises(StepFailed, match="type"):
            frame.map(lambda row: {"v": values[row["item"]]}).count()


def test_a_function_keeps_nanoseconds(sp):
    kinds = [pa.timestamp("ns"), pa.timestamp("ns", "UTC"), pa.duration("ns")]
    table = pa.table({str(n): pa.array([0, 1001], kind) for n, kind in enumerate(kinds)})
    assert sp.from_arrow(table).repartition(2).map(lambda row: row).to_arrow() == table
    times = sp.from_arrow(pa.table({"v": pa.array([1001], pa.time64("ns"))}))
    with pytest.raises(StepFailed, match="'v' has nanoseconds"):
        times.map(lambda row: row).count()


def test_sql_keeps_nanoseconds_or_refuses_them(sp):
    for name, count in (("whole", 1000), ("fine", 1001)):
        table = pa.table({"v": pa.array([count], pa.timestamp("ns", "UTC"))})
        pq.write_table(table, f"{name}.parquet")
        for frame in (sp.read_parquet(f"{name}.parquet"), sp.from_arrow(table).map("v")):
            if name == "fine" and duckdb.__version__.startswith("1."):
                with pytest.raises(StepFailed, match="'v' has nanoseconds"):
                    frame.to_arrow()
            else:
                assert frame.to_arrow()["v"].cast(table["v"].type) == table["v"]


def test_a_generator_may_yield_one_dict_again(sp):
    def explode(row):
        row["seen"] = []
        for row["item"] in range(2):
            row["seen"].append(row["item"])
            yield row

    rows = sp.from_items([7]).flat_map(explode).take_all()
    assert rows == [{"item": 0, "seen": [0]}, {"item": 1, "seen": [0, 1]}]


def test_pandas_gets_large_integers_beside_nulls(sp):
    table = sp.from_items([{"a": 2**53 + 1, "b": 1}, {"a": None, "b": None}]).to_pandas()
    assert int(table["a"][0]) == 2**53 + 1
    assert table["b"].dtype == "float64"


def test_sql_refuses_names_that_differ_only_in_case(sp):
    with pytest.raises(StepFailed, match="differ only in case"):
        sp.from_items([{"a": 1, "A": 2}]).map("A").count()


@pytest.fixture
def letters(sp):
    rows = [{"s": "aAb"[i % 3], "i": i, "k": i % 5} for i in range(30)]
    return sp.from_items(rows).repartition(2)


def test_a_collation_lasts(letters):
    frame = letters.map("s collate nocase as s, i")
    order = [row["i"] for row in frame.sort(["s", "i"]).take_all()]
    assert order == sorted(range(30), key=lambda i: i % 3 == 2)
    assert frame.join(frame.limit(3), "s", how="outer").count() == 50
    assert frame.group_by("s").agg("count(*)").count() == 2
    with pytest.raises(StepFailed, match="has a collation"):
        frame.repartition(2, hash_by="s").count()


def test_the_order_of_hash_keys_does_not_count(sp, letters):
    sides = [letters.repartition(3, hash_by=keys) for keys in (["i", "k"], ["k", "i"])]
    assert sp.partial_sql("from {0} a join {1} b using (i, k)", *sides).count() == 30


def test_a_number_is_a_columns_place(letters):
    rows = letters.group_by("1").agg("count(*) as n").take_all()
    assert {row["s"]: row["n"] for row in rows} == dict.fromkeys("aAb", 10)


def test_a_key_of_a_later_partition_can_be_used(letters):
    frame = letters.map(lambda row: {"a": 1} if row["i"] < 25 else {"a": 1, "b": 2})
    assert frame.agg("count(b) as n").take_all() == [{"n": 5}]


def test_a_partition_column_may_start_with_an_underscore(sp):
    sp.from_items([{"_k": "a", "x": 1}]).write_parquet("out", partition_by="_k")
    assert sp.read_parquet("out", recursive=True).take_all() == [{"_k": "a", "x": 1}]


@pytest.mark.parametrize(
    ("text", "schema", "message", "advice", "rows"),
    [
        ("name,town\nC,D\n", {"name": "text", "city": "text"}, "'city'", {"header": False}, 2),
        ("land,2020,2021\nFR,1.5,2.5\nDE,3.5,4.5\n", None, "header=True", {"header": True}, 2),
        ("v\n1,5\n2,5\n", None, "csv:1 has 1 cell", {"delim": "|", "decimal_separator": ","}, 2),
        ("1\n2,b\n3,c\n4,d\n", None, "csv:1 has 1 cell", {"skip": 1}, 3),
        ('id\tt\n1\t"a\n2\tb\n3\tc"\n4\tz\n', None, "csv has a quote", {"quote": ""}, 4),
    ],
)
def test_a_line_with_two_readings_is_refused(sp, text, schema, message, advice, rows):
    Path("a.csv").write_text(text)
    with pytest.raises((BadInput, StepFailed), match=message):
        sp.read_csv("a.csv", schema).count()
    assert sp.read_csv("a.csv", schema, **advice).count() == rows


def test_a_variant_is_the_same_after_a_shuffle_or_is_refused(sp):
    def moved(value):
        return sp.partial_sql(f"select {value} as v, 1 as k").repartition(2, hash_by="k")

    document = """'{"a": [1, 0.5], "b": "x"}'::json::variant"""
    for value in ("'1'::variant", document, f"[{document}]", "null::variant"):
        texts = "v::varchar as text, typeof(v) as kind"
        (expected,) = duckdb.sql(f"select {texts} from (select {value} as v)").fetchall()
        assert [tuple(row.values()) for row in moved(value).map(texts).take_all()] == [expected]
    with pytest.raises(StepFailed, match="'v' has a value that would change as JSON"):
        moved("(date '2024-01-01')::variant").count()


def test_threads_may_share_input_files(sp):
    pq.write_table(pa.table({"id": range(10)}), "in.parquet")
    frame = sp.read_parquet("in.parquet").repartition(2, by_rows=True).filter("id % 2 = 0")
    with ThreadPoolExecutor() as threads:
        results = [threads.submit(frame.take_all) for _ in range(2)]
    assert [len(it.result()) for it in results] == [5, 5]


@pytest.mark.parametrize(
    "text", ["store,1,2,3\nA,7,8,9\n", ",0,1\n0,5,6\n", "1,Al,n/a\n2,Bo,5\n3,Cy,6\n"]
)
def test_a_first_line_that_duckdb_would_misjudge_is_refused(sp, text):
    Path("in.csv").write_text(text)
    with pytest.raises(BadInput, match="may be a header or a row"):
        sp.read_csv("in.csv").count()
