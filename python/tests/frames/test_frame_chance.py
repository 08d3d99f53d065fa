"""A frame has the same rows each time it is computed, and a seed gives the same in each run."""

import random
import uuid

import numpy as np
import pytest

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
    for draw in (lambda seed: frame.random_shuffle(seed), lambda seed: frame.sample(0.5, seed)):
        assert items(draw(1)) == items(draw(1)) != items(draw(2))
        assert items(draw(None)) != items(draw(None))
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
