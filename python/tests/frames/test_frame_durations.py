"""A duration is the same length of time whatever its unit, and wherever it comes from."""

from datetime import timedelta
from pathlib import Path

import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from runyard import BadInput
from runyard.data import StepFailed, udf

SECOND = timedelta(seconds=1)


@pytest.fixture
def timed(sp):
    def read(unit, *counts):
        table = pa.table({"k": [1] * len(counts), "t": pa.array(counts, pa.duration(unit))})
        pq.write_table(table, f"{unit}.parquet")
        return sp.read_parquet(f"{unit}.parquet")

    return read


def times(frame):
    return sorted(row["t"] for row in frame.take_all())


def test_durations_of_any_units_meet(sp, timed):
    short, long, fine = timed("ms", 1000), timed("s", 100), timed("ns", 10**9)
    in_memory = sp.from_items([{"k": 1, "t": SECOND}])
    assert times(sp.read_parquet("*.parquet")) == [SECOND, SECOND, 100 * SECOND]
    assert times(short.union(long).union(short.map(dict))) == [SECOND, SECOND, 100 * SECOND]
    assert times(short.join(fine, "t").join(in_memory, "t", how="semi")) == [SECOND]
    mixed = "t * 2 > t_right as more, case when k = 1 then t_right else t end as t"
    assert short.join(long, "k").map(mixed).take_all() == [{"more": False, "t": 100 * SECOND}]
    means = short.union(long).group_by("k").agg("avg(t) as t, sum(epoch(t)) as s")
    assert means.take_all() == [{"k": 1, "t": 50.5 * SECOND, "s": 101}]


@pytest.mark.parametrize(
    "query",
    [
        "select t from {0} union all select t from 'FILE'",
        "select a.t > b.t from {0} a join 'FILE' b using (k)",
        "select sum(t) from {0}",
    ],
)
def test_a_duration_is_not_taken_for_a_count(sp, timed, query):
    timed("s", 100)
    query = query.replace("FILE", str(Path("s.parquet").absolute()))
    with pytest.raises(StepFailed, match="help: a duration is an INTERVAL"):
        sp.partial_sql(query, timed("ms", 1000)).take_all()


def test_durations_at_any_depth_reach_python_and_files(sp):
    def table(unit):
        kind, odd = pa.duration(unit), -1500 * SECOND / 1000
        columns = {
            "t": pa.array([SECOND, odd, None], kind),
            "l": pa.array([[], [odd, None], None], pa.list_(kind)),
            "s": pa.array(
                [None, {"n": 1, "l": [odd]}, {}], pa.struct({"n": "int8", "l": pa.list_(kind)})
            ),
            "m": pa.array([[("a", SECOND)], [("b", odd)], None], pa.map_(pa.large_string(), kind)),
        }
        return pa.table(columns)

    pq.write_table(table("ms"), "in.parquet")
    frame, rows = sp.read_parquet("in.parquet"), table("us").to_pylist()
    assert frame.to_arrow().to_pylist() == rows
    assert frame.to_arrow().schema.types == table("us").schema.types
    assert frame.map_batches(lambda it: it, batch_size=1).take_all() == rows
    assert frame.write_parquet_lazy("out").take_all() == pq.read_table("out").to_pylist() == rows
    sp.from_arrow(table("ms")).write_parquet("out")
    assert sp.read_parquet("out").take_all() == rows * 2


def test_a_udf_and_text_get_a_duration_with_its_unit(timed):
    seconds = udf(["interval"], "double", name="seconds")(lambda it: it.total_seconds())
    frame = timed("ms", 1500)
    assert frame.map("seconds(t) as s", udfs=[seconds]).take_all() == [{"s": 1.5}]
    frame.write_csv("out")
    assert next(Path("out").glob("part-*")).read_text().split() == ["k,t", "1,00:00:01.5"]


def test_what_a_duration_cannot_hold_is_refused(timed):
    for frame, fault in [(timed("ns", 1001), "nanoseconds"), (timed("s", 10**10), "292 years")]:
        assert frame.map("k").take_all() == [{"k": 1}]
        with pytest.raises(StepFailed, match=f"'t' has (over )?{fault}"):
            frame.take_all()
    months = timed("ms", 1).map("t + interval 1 month as t")
    with pytest.raises(BadInput, match="interval with months"):
        months.take_all()
    with pytest.raises(StepFailed, match="interval with months"):
        months.write_parquet("out")
