"""A function has the variables of the moment of its step, and no memory of other computations."""

import uuid

import numpy as np
import pyarrow as pa
import pytest

from runyard.data import StepFailed, udf
from runyard.data._function import Function


def test_a_step_has_the_variables_of_its_moment(sp):
    settings = {}

    class Mark:
        def __call__(self, table):
            return table.append_column(name * 2, pa.array([name]))

    frame = sp.from_items([{"a": " 1", "b": " 2"}])
    for name in "ab":
        settings["end"] = name.upper()
        frame = frame.map(lambda row: {**row, name: row[name].strip() + settings["end"]})  # noqa: B023
        frame = frame.map_batches(Mark, batch_size=1)
    assert frame.take_all() == [{"a": "1A", "b": "2B", "aa": "a", "bb": "b"}]


def test_a_variable_may_be_defined_after_the_step(sp):
    names = {"__name__": "__main__"}
    exec("def scaled(value): return value * factor + offset", names)
    scaled, frames = names["scaled"], []
    for names["offset"] in (1, 2):
        frames.append(sp.from_items([1]).map(lambda row: {"v": later(scaled(row["item"]))}))

    def later(value):
        return -value

    names["factor"] = 10
    assert [frame.take_all() for frame in frames] == [[{"v": -11}], [{"v": -12}]]


def test_steps_share_the_bytes_of_a_large_object():
    weights = np.arange(1 << 18)
    functions = [Function(lambda row, n=n: weights[n]) for n in range(3)]
    for function in functions:
        function.capture(with_fingerprint=False)
    parts = {id(part): len(part) for it in functions for part in it.pickled()[0]}
    assert weights.nbytes < sum(parts.values()) < 1.1 * weights.nbytes


def unseen():
    seen = set()
    return lambda row: row["item"] not in seen and not seen.add(row["item"])


def test_a_function_remembers_no_rows_of_another_step(sp):
    class Unseen:
        def __init__(self):
            self.test = unseen()

        def __call__(self, table):
            return table.filter([self.test(row) for row in table.to_pylist()])

    frame, test = sp.from_items([1, 1, 2]), unseen()
    in_sql = udf(["bigint"], "boolean", name="unseen")(lambda item: test({"item": item}))
    for _ in range(3):
        assert frame.filter(unseen()).filter(unseen()).count() == 2
        assert frame.map_batches(Unseen).count() == 2
        assert frame.filter("unseen(item)", udfs=[in_sql]).count() == 2


@pytest.mark.parametrize("partitions", [1, 4])
def test_rows_that_are_computed_again_for_a_wider_type_are_not_remembered(sp, partitions):
    def late(row):
        return {**row, "w": "x" if row["item"] > 30 else None}

    frame = sp.from_items(range(40)).repartition(partitions)
    assert frame.filter(unseen()).map(late, streaming_batch_size=4).map("*").count() == 40


@pytest.mark.parametrize("partitions", [1, 2])
def test_columns_that_never_settle_are_refused(sp, partitions):
    frame = sp.from_items([0, 1]).repartition(partitions)
    with pytest.raises(StepFailed, match=r"other columns or types each time.*\n.*schema="):
        frame.map(lambda row: {uuid.uuid4().hex: 1}, streaming_batch_size=1).count()


def test_each_batch_may_add_a_column(sp):
    frame = sp.from_items(range(12)).map(lambda row: {f"k{row['item']}": 1}, streaming_batch_size=1)
    assert frame.to_arrow().shape == (12, 12)
