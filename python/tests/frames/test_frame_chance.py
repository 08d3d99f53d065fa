"""A frame has the same rows each time it is computed, and a seed gives the same in each run."""

import gc
import random
import sys
import tempfile
import uuid
from pathlib import Path

import numpy as np
import pyarrow as pa
import pytest

from runyard.data import StepFailed, init, udf

GENERATOR = np.random.default_rng()


@pytest.fixture
def frame(sp):
    return sp.from_items(list(range(3000))).repartition(2, by_rows=True)


def items(frame):
    return frame.to_arrow()["item"].to_pylist()


def noisy(frame):
    def helper():
        return random.random()

    return frame.map(lambda row: {**row, "n": int(helper() * 10)})


def noisy_batches(frame, generator=GENERATOR):
    return frame.map_batches(
        lambda it: it.append_column("n", [generator.integers(10, size=len(it))])
    )


def hidden():
    """A function whose chance is within another package."""
    return lambda row: {**row, "n": hash(tempfile.mktemp())}


def hidden_in_sql(frame):
    draw = udf(["bigint"], "bigint", name="draw")(lambda _: hash(tempfile.mktemp()))
    return frame.map("*, draw(item) as n", udfs=[draw])


@pytest.mark.parametrize(
    "number",
    [
        lambda it: it.random_shuffle().map("item, row_number() over () as n"),
        lambda it: it.map("item, (random() * 10)::int as n"),
        lambda it: it.map("item, hash(uuid()) as n"),
        lambda it: it.map(lambda row: {**row, "n": uuid.uuid4().int % 10}),
        lambda it: it.session.partial_sql("select range item, hash(random()) n from range(3000)"),
        noisy,
        noisy_batches,
        lambda it: it.map(hidden()),
        lambda it: it.map(hidden()).map(dict).filter("true"),
        lambda it: it.map(hidden()).repartition(2, hash_by="n"),
        hidden_in_sql,
    ],
)
def test_two_filters_of_a_random_frame_split_its_rows(frame, number):
    numbered = number(frame)
    few, rest = (items(numbered.filter(f"n % 10 {test} 0")) for test in ("=", "<>"))
    assert sorted(few + rest) == list(range(3000))


def test_a_limit_of_unordered_rows_is_kept(frame):
    some = frame.distinct(cpus=2).limit(5)
    first = items(some.map("item"))
    assert some.is_computed()
    assert items(some) == first


def test_a_seed_decides_the_rows(frame):
    for pick in (lambda seed: frame.random_shuffle(seed), lambda seed: frame.sample(0.5, seed)):
        assert items(pick(1)) == items(pick(1)) != items(pick(2))
        assert items(pick(None)) != items(pick(None))
    unordered = (frame.partial_sort(by) for by in ("item", "item desc"))
    assert len({frozenset(items(it.sample(0.5, seed=1))) for it in unordered}) == 1


def test_a_split_has_each_row_once(frame):
    parts = list(map(items, frame.split([0.7, 0, 0.3], seed=0)))
    assert sorted(item for part in parts for item in part) == list(range(3000))
    assert [round(len(part) / 300) for part in parts] == [7, 0, 3]
    assert (frame.sample(0).count(), frame.sample(1).count()) == (0, 3000)


def test_equal_rows_and_equal_seeds_draw_apart(frame):
    same = frame.map("1 as item").partial_sort("item")
    assert 1350 < same.sample(0.5, seed=1).count() < 1650
    assert 650 < frame.distinct().sample(0.5, seed=1).sample(0.5, seed=1).count() < 850


def test_a_function_runs_once_for_all_results(frame, project):
    def noted(table):
        with (project / "calls").open("a") as calls:
            calls.write("x")
        return table

    shared = frame.map_batches(noted)
    shared.write_parquet("a")
    shared.filter("item > 5").write_json("b")
    assert (shared.count(), shared.map("item").count()) == (3000, 3000)
    assert Path("calls").read_text() == "xx"


def test_rows_that_nothing_can_ask_for_again_are_not_kept(sp, frame):
    frame.compute()
    gc.collect()
    folder, before = sp.folder, set(sp.folder.glob("stage-*"))

    def stages(row):
        return {"item": len(set(folder.glob("stage-*")) - before)}

    result = frame.map(dict).filter(bool).map(stages).map("item")
    assert set(items(result)) == {1}
    del result
    if sys.version_info >= (3, 11):  # An older caller holds the frame until the call returns.
        frame.map(stages).write_parquet("out")
        assert set(items(sp.read_parquet("out"))) == {1}


def test_the_first_rows_stay_when_the_rest_are_computed(sp, project):
    scale = [1]

    def drawn(row):
        (project / f"seen {row['item'] // 10}").touch()
        late = {"late": 0.5} if row["item"] > 150 else {}
        return {"item": row["item"] * scale[0], "n": hash(tempfile.mktemp()), **late}

    fields = [("item", pa.int64()), ("n", pa.int64()), ("late", pa.float64()), ("m", pa.int64())]
    first = sp.from_items(range(200)).repartition(20, by_rows=True)
    first = first.map(drawn, schema=pa.schema(fields[:3]))
    second = first.map(lambda row: {**row, "m": hash(tempfile.mktemp())}, schema=pa.schema(fields))
    seen = second.filter("item > 0").take(2)
    assert [file.name for file in project.iterdir()] == ["seen 0"]
    assert not second.is_computed()
    scale[0] = 2
    with pytest.raises(StepFailed, match="KeyError"):
        second.filter(lambda row: row["absent"]).limit(50).count()
    assert second.filter("late > 0").take(1)[0]["item"] == 151
    rows = second.take_all()
    assert [row["item"] for row in rows] == list(range(200))
    assert rows[1:3] == seen
    assert [row["n"] for row in first.take_all()] == [row["n"] for row in rows]


def test_a_frame_that_is_computed_again_is_kept_again(frame):
    numbered = frame.map(hidden()).filter("true")
    numbered.compute()
    numbered.recompute()
    few, rest = (items(numbered.filter(f"n % 10 {test} 0")) for test in ("=", "<>"))
    assert sorted(few + rest) == list(range(3000))


def test_a_resumed_job_has_the_rows_that_its_functions_gave():
    def halves(session, tests):
        numbered = session.from_items(range(300)).repartition(3).map(hidden())
        for place, test in enumerate(tests):
            numbered.filter(f"n % 2 {test} 0").write_parquet(f"out/{place}")

    for tests in (["="], ["=", "<>"]):
        with pytest.raises(KeyError), init(job_name="job", data_root="root") as session:
            halves(session, tests)
            both = items(session.read_parquet("out", recursive=True)) if tests[1:] else None
            raise KeyError
    assert sorted(both) == list(range(300))
