"""How joins, groups and sorts move rows. test_random_queries.py checks their answers."""

from decimal import Decimal

import duckdb
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from runyard import BadInput
from runyard.data import StepFailed, init

DAY = "(date '2024-01-01' + range::int)"


@pytest.fixture
def shuffled(sp, monkeypatch):
    """The schema and the number of rows of each shuffle so far."""
    from runyard.data._sinks import Scatter
    from runyard.data._stages import Compute

    seen, forget = [], Compute.forget_inputs

    def note(stage):
        if isinstance(stage.sink, Scatter):
            seen.append((stage.result.schema.names, sum(it.rows for it in stage.result.outputs)))
        forget(stage)

    monkeypatch.setattr(Compute, "forget_inputs", note)
    return seen


@pytest.fixture
def skewed(sp):
    keys = [number if number % 10 == 0 else 7 for number in range(4000)]
    pq.write_table(pa.table({"key": keys, "x": range(4000), "wide": ["w"] * 4000}), "in.parquet")
    return sp.read_parquet("in.parquet").repartition(4, by_rows=True)


def sizes(frame):
    return [row["n"] for row in frame.map("count(*) as n").take_all()]


@pytest.mark.parametrize(
    ("left", "right"),
    [
        (f"{DAY}::varchar", DAY),
        ("range::double::varchar", "range"),
        ("md5(range::varchar)", "md5(range::varchar)::uuid"),
        ("(range / 10)::float", "(range / 10)::decimal(9, 1)"),
    ],
)
def test_keys_that_hash_apart_are_refused_by_partial_sql_and_matched_by_join(sp, left, right):
    a, b = (sp.partial_sql(f"select {key} as k from range(100)") for key in (left, right))
    a, b = (it.repartition(2, hash_by="k").filter("true") for it in (a, b))
    for _ in ("in the task that reads the shuffle", "later"):
        with pytest.raises(StepFailed, match=r"hashed by keys of the types .*\n.*frame\.join"):
            sp.partial_sql("from {0} a join {1} b on a.k = b.k", a, b).count()
        sp.wait(a, b)
    assert a.join(b, "k").count() == 100


def test_a_small_side_goes_to_every_task(sp, skewed, shuffled):
    names = sp.from_items([{"key": 7, "name": "seven"}]).map(lambda row: row)
    assert sizes(skewed.join(names, "key")) == sizes(names.join(skewed, "key")) == [900] * 4
    assert shuffled == []


@pytest.mark.parametrize(("how", "rows"), [("inner", 3602), ("outer", 4008), ("anti", 398)])
def test_a_frequent_key_is_shared_out(sp, skewed, shuffled, monkeypatch, how, rows):
    monkeypatch.setattr("runyard.data._strategies.MOST_BYTES", 0)
    other = sp.partial_sql("select range as key, 1 as y, 2 as unused from range(11)")
    found = sizes(skewed.join(other, "key", how))
    assert sum(found) == rows
    assert max(found) < rows / 3
    assert [names for names, _ in shuffled] == [["key"], ["key"]]


def test_groups_are_aggregated_before_they_move(skewed, shuffled):
    assert skewed.group_by("key").agg("sum(x), avg(x)").count() == 401
    assert skewed.map("key").distinct().count() == 401
    assert skewed.group_by("key").agg("median(x)").count() == 401
    assert [rows for _, rows in shuffled] == [404, 404, 4000]
    assert shuffled[-1][0] == ["key", "x"]


def test_a_group_that_outgrows_its_task_gets_more_memory():
    with init(resources={"cpus": 2, "memory": "1G"}) as session:
        rows = session.partial_sql("select range % 10 > 0 as key, range as x from range(12000000)")
        sizes = rows.group_by("key").agg("len(list(x)) as n", cpus=0.5)
        assert sizes.sort("n").map("n").take_all() == [{"n": 1_200_000}, {"n": 10_800_000}]
        with pytest.raises(StepFailed, match="Out of Memory"):
            rows.group_by("key").agg("len(list(x))", memory="256M").count()


@pytest.mark.usefixtures("skewed")
def test_one_node_writes_a_join_and_groups_with_one_query(sp, shuffled, monkeypatch):
    def totals(session, aggregate="sum(x) as x"):
        rows = session.read_parquet("in.parquet")
        keys = rows.filter("x < 20").distinct().map("x as key")
        return rows.join(keys, "key").group_by("key").agg(aggregate)

    def is_shuffled(frame):
        return "shuffle" in frame.write_parquet_lazy("other").explain()

    pq.write_table(pq.read_table("in.parquet"), "in.parquet", row_group_size=1000)
    monkeypatch.setattr("runyard.data._cuts.TASK_BYTES", 5000)
    totals(sp).write_parquet("out")
    assert shuffled == []
    rows = pq.read_table("out").sort_by("key").to_pydict()
    assert rows == {"key": [0, 7, 10], "x": [0, 7_200_000, 10]}
    assert is_shuffled(totals(sp, "first(x)"))
    assert is_shuffled(totals(sp).map(dict))
    for how in ({"nodes": 2}, {"job_name": "named"}):
        with init(**how) as other:
            assert is_shuffled(totals(other))
    monkeypatch.setattr("runyard.data._one_query.ROOM", 1 << 40)
    assert is_shuffled(totals(sp))


def test_a_sort_shares_out_a_frequent_key(skewed, shuffled):
    assert max(sizes(skewed.sort("key", 8))) < 1100
    assert shuffled == [(["key"], 4000)]


@pytest.mark.parametrize("keys", ["rollup(a, b)", "a, CUBE (b)", "grouping sets ((a), (b))"])
def test_several_groupings_at_once_are_refused(sp, keys):
    with pytest.raises(BadInput, match=r"takes one set of keys.*\n.*union"):
        sp.from_items([{"a": 1, "b": 2}]).group_by(keys)


def test_names_that_clash(sp):
    frame = sp.from_items([{"k": 1, "x": 2}])
    once = frame.join(frame, "k")
    assert once.map("x_right").take_all() == [{"x_right": 2}]
    with pytest.raises(StepFailed, match=r"two columns would be named x_right\n.*suffix="):
        once.join(frame, "k").count()
    assert once.join(frame, "K", suffix="2").take_all() == [{"k": 1, "x": 2, "x_right": 2, "x2": 2}]
    with pytest.raises(StepFailed, match=r'(?s)^join at .*"y" not found'):
        frame.join(frame, "y").count()


def test_a_union_keeps_order_and_repeats(sp):
    first, second = sp.from_items([1, 2]), sp.from_items([{"other": "a", "item": 1}]).map(dict)
    for frame in (first, first.repartition(2)):
        assert frame.union(second, sp.from_items([]), frame).to_arrow().to_pydict() == {
            "item": [1, 2, 1, 1, 2],
            "other": [None, None, "a", None, None],
        }


@pytest.mark.parametrize("partitions", [1, 2])
def test_a_union_rounds_no_value(sp, partitions):
    def united(*values):
        first, second = (sp.partial_sql(f"select {it} as v") for it in values)
        return [row["v"] for row in first.repartition(partitions).union(second).take_all()]

    assert united(2**24, "0.5::float") == [2**24, 0.5]
    assert united("[0.5]::float[1]", "[0.1]::double[1]") == [[0.5], [0.1]]
    assert united("{'a': 1}", "{'a': 0.5::float, 'b': 2}") == [
        {"a": 1, "b": None},
        {"a": 0.5, "b": 2},
    ]
    for values in [
        (2**24 + 1, "0.5::float"),
        (2**53 + 1, "0.5::double"),
        (f"[{2**53 + 1}]", "[0.5::double]"),
        (f"{'1' * 30}::decimal(38, 0)", "0.123456789012::decimal(38, 12)"),
    ]:
        with pytest.raises(StepFailed, match="a value in 'v' would change"):
            united(*values)


def test_a_mean_has_duckdbs_digits(sp):
    values = {
        f"(number % {10**digits} * {Decimal(10) ** -scale:f})::decimal({digits}, {scale})"
        for digits, scale in [(4, 2), (9, 3), (18, 4), (18, 0), (30, 7)]
    }
    values |= {"number", "number::hugeint * 987654321987", "(number % 30000)::smallint"}
    values |= {
        "abs(number % 60000)::usmallint",
        "(number % 2000000000)::int",
        "null::decimal(9, 2)",
    }
    columns = ", ".join(f"{it} as v{n}" for n, it in enumerate(sorted(values)))
    numbers = "select range % 9001 as k, (hash(range) >> 1)::bigint - (1::bigint << 62) as number"
    rows = f"select k, {columns} from ({numbers} from range(50000))"
    means = ", ".join(f"avg(v{n}) as v{n}" for n in range(len(values)))
    frame = sp.partial_sql(rows).repartition(2, by_rows=True).group_by("k").agg(means).sort("k", 1)
    assert "partial avg" in frame.explain()
    expected = duckdb.sql(f"select k, {means} from ({rows}) group by k order by k").fetchall()
    assert [tuple(row.values()) for row in frame.take_all()] == expected
