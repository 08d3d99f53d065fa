"""Joins, groups, unions and sorts give plain DuckDB's answer, whatever the keys and the plan.

RUNYARD_TEST_QUERIES says how many are drawn.
"""

import os
import random
from collections import Counter

import duckdb
import pytest

from runyard.data import StepFailed

QUERIES = int(os.environ.get("RUNYARD_TEST_QUERIES", "40"))
DAY = "(date '2024-01-01' + i::int)"
# Keys as functions of a number. Any two of one list can be compared.
FAMILIES = [
    ["i::smallint", "i", "i::ubigint", "i::decimal(9, 2)", "i::double", "i::varchar"],
    ["i", "i::double::varchar", "'00' || i"],
    ["(i / 10)::float", "(i / 10)::decimal(9, 1)", "i / 10"],
    ["9007199254740992 + i", "(9007199254740992 + i)::double"],
    ["(18446744073709551615 - i)::ubigint", "(18446744073709551615 - i)::varchar"],
    [DAY, f"{DAY}::varchar", f"{DAY}::timestamp", f"{DAY}::timestamptz"],
    ["md5(i::varchar)", "md5(i::varchar)::uuid"],
    ["[i::int, null]", "[i::double, null]"],
    ["{'a': i::int, 'b': 'x'}", "{'a': i, 'b': 'x'}"],
    ["if(i = 1, 'nan', if(i = 2, '-0.0', (i - 3)::varchar))::double", "(i - 3)::float"],
]
AGGREGATES = [
    "count(*), sum(x), min(text) as least, max(x) - min(x) as span",
    "avg(x) as mean, avg(price), sum(price) filter (where x > 3) as some",
    "count(text) /* sum(x) */ as \"sum(x)\", 'max(x)' as words, bool_or(x > 8), count_if(x = 1)",
    "avg(to_days(x::int * 840)) as days, bit_xor(id), sum(x * 2) / count(x) as ratio",
    "count(distinct x) as kinds, max(text)",
    "count(distinct text), count(*)",
    "median(x), quantile_disc(price, 0.9), round(stddev(x), 6) as spread, arg_max(text, id)",
    "string_agg(text, '' order by id) as joined, list(x order by id)[:3] as first",
    "min(id, 2) as lowest, round(geomean(x + 1), 6) as mean",
    "sum(x) as total, total + 1 as more, x.max() as most",
    "sum(x) / sum(sum(x)) over () as share",
    "max(columns('^(x|id)$'))",
]
JOINS = ["inner", "left", "right", "outer", "semi", "anti"]


class Tables:
    """Each is in files for a frame, and under the same name in one DuckDB."""

    def __init__(self, session, seed, folder):
        self.session, self.dice, self.folder = session, random.Random(seed), folder
        self.database, self.family = duckdb.connect(), self.dice.choice(FAMILIES)

    def frame(self, name, sizes=(0, 1, 30, 200, 200, 600)):
        dice = self.dice
        rows, keys = dice.choice(sizes), dice.choice([3, 40, 300])
        nulls, skew = dice.choice([0, 10, 90]), dice.choice([0, 0, 50, 90])

        def draw(most):
            return f"(hash(range + {dice.randrange(10**9)}) % {most})::bigint"

        key = f"if({draw(100)} < {skew}, {dice.randrange(2)}, {draw(keys)})"
        self.database.execute(
            f"create table {name} as select if({draw(100)} < {nulls}, null, "
            f"{dice.choice(self.family)}) as k, nullif({draw(3)}, 2) as k2, range as id, "
            f"nullif({draw(10)}, 0) as x, ({draw(999)} / 4)::decimal(7, 2) as price, "
            f"nullif(chr(97 + {draw(5)}::int), 'a') as text, {draw(9)} as only_{name} "
            f"from (select range, {key} as i from range({rows}))"
        )
        return self.vary(self.read(name, dice.randint(1, 4)))

    def vary(self, frame):
        dice = self.dice
        if dice.random() < 0.4:
            frame = frame.repartition(dice.choice([1, 2, 3]), by_rows=dice.random() < 0.5)
        # Its size is then unknown until it is computed.
        return frame.map("distinct *") if dice.random() < 0.25 else frame

    def read(self, name, files):
        (self.folder / name).mkdir()
        for number in range(files):
            path = self.folder / name / f"{number}.parquet"
            self.database.sql(f"copy (from {name} where id % {files} = {number}) to '{path}'")
        return self.session.read_parquet(self.folder / name)

    def check(self, frame, query, *, is_ordered=False):
        """Names, types and values, of which text shows a NaN to be equal to itself."""
        expected = self.database.sql(query)
        if not is_ordered and self.dice.random() < 0.4:
            names = self.dice.sample(expected.columns, min(2, len(expected.columns)))
            chosen = ", ".join('"' + name.replace('"', '""') + '"' for name in names)
            frame, expected = frame.map(chosen), expected.select(chosen)
        select = "typeof(columns(*)), replace(columns(*)::varchar, '-0.0', '0.0')"
        actual, theirs = frame.map(select).to_arrow(), expected.select(select)
        ours = list(zip(*(column.to_pylist() for column in actual.columns)))
        order = list if is_ordered else Counter
        assert order(ours) == order(theirs.fetchall()), query
        assert actual.column_names[: len(expected.columns)] == expected.columns


class WrittenTables(Tables):
    """From files to files, which one node does in one query."""

    def vary(self, frame):
        return frame.filter("id >= 0") if self.dice.random() < 0.3 else frame

    def check(self, frame, query):
        frame.write_parquet("out")
        actual, expected = self.database.sql("from 'out/*.parquet'"), self.database.sql(query)
        assert actual.columns == expected.columns
        select = "replace(columns(*)::varchar, '-0.0', '0.0')"
        ours, theirs = actual.select(select), expected.select(select)
        assert Counter(ours.fetchall()) == Counter(theirs.fetchall()), query


def join(tables):
    dice, (a, b) = tables.dice, map(tables.frame, "ab")
    how, keys = dice.choice(JOINS), dice.choice([["k"], ["k"], ["k", "k2"]])
    options = {"how": how, "npartitions": dice.choice([None, None, 1, 3])}
    equal = " and ".join(f"a.{key} = b.{key}" for key in keys)
    names = ["k", "k2", "id", "x", "price", "text"]
    left, right = "a.*", [f"b.{name} as {name}_right" for name in names]
    types = [tables.database.sql(f"select k from {name}").types for name in "ab"]
    # Beside a key of another type, DuckDB's outer join has no USING.
    if dice.random() < 0.5 and (how != "outer" or types[0] == types[1]):
        frame, right = a.join(b, keys, **options), right[len(keys) :]
        if how in ("right", "outer"):
            form = "b.{0} as {0}" if how == "right" else "coalesce(a.{0}, b.{0}) as {0}"
            left += f" replace ({', '.join(map(form.format, keys))})"
    else:
        frame = a.join(b, left_on=keys, right_on=[f"({key})" for key in keys], **options)
    columns = ", ".join([left] if how in ("semi", "anti") else [left, *right, "only_b"])
    tables.check(frame, f"select {columns} from a {how.replace('outer', 'full')} join b on {equal}")


def hashed_join(tables):
    a, b = (tables.frame(name).repartition(3, hash_by="k") for name in "ab")
    query = "select a.id, b.id as other from {0} a left join {1} b on a.k = b.k"
    types = [tables.database.sql(f"select k from {name}").types for name in "ab"]
    try:
        tables.check(tables.session.partial_sql(query, a, b), query.format("a", "b"))
    except StepFailed as error:
        if types[0] == types[1] or "equal keys may be in different" not in str(error):
            raise


def group(tables):
    dice, frame = tables.dice, tables.frame("a")
    keys = dice.choice([["k"], ["k"], ["k2", "k"], ["x % 3 as rest", "upper(text)"], []])
    aggregates = dice.choice(AGGREGATES)
    if keys:
        frame = frame.group_by(keys).agg(aggregates, npartitions=dice.choice([None, None, 1, 3]))
    else:
        frame = frame.agg(aggregates)
    places = ", ".join(str(place + 1) for place in range(len(keys))) or "()"
    tables.check(frame, f"select {', '.join([*keys, aggregates])} from a group by {places}")


def union(tables):
    a, b = tables.frame("a"), tables.frame("b")
    frame = a.map("k, k2, only_a % 2 as own").union(b.map("k2 / 2 as k2, k"))
    query = "select k, k2, only_a % 2 as own from a union all by name select k2 / 2 as k2, k from b"
    if tables.dice.random() < 0.6:
        frame, query = frame.distinct(), f"select distinct * from ({query})"
    try:
        tables.check(frame, query)
    except StepFailed as error:
        # DuckDB rounds a key that the other side's type cannot hold.
        (common,) = tables.database.sql(f"select k from ({query})").types
        rounded = (f"from {it} where cast_to_type(k::{common}, k) <> k" for it in "ab")
        if "would change" not in str(error) or not any(
            tables.database.sql(it).fetchall() for it in rounded
        ):
            raise


def sort(tables):
    by = tables.dice.choice(["k", "k desc", "k nulls first, k2 desc"])
    frame = tables.frame("a").sort(by, tables.dice.choice([None, 2, 5]))
    keys = "k, k2" if "k2" in by else "k"
    tables.check(frame.map(keys), f"select {keys} from a order by {by}", is_ordered=True)


@pytest.mark.parametrize("seed", range(QUERIES // 3))
def test_a_written_result_is_duckdbs(sp, project, monkeypatch, seed):
    monkeypatch.setattr("runyard.data._cuts.TASK_BYTES", 600)
    (join, group)[seed % 2](WrittenTables(sp, seed, project))


@pytest.mark.parametrize("seed", range(QUERIES))
def test_a_random_query_gives_duckdbs_answer(sp, project, monkeypatch, seed):
    tables = Tables(sp, seed, project)
    # These make it plan as it would for large inputs.
    for name, value, chance in [
        ("_cuts.TASK_BYTES", 1500, 0.7),
        ("_strategies.MOST_BYTES", 0, 0.6),
        ("_strategies.MOST_VARIETY", 0, 0.25),
        ("_validate.LEAST_BYTES", 0, 0.3),
    ]:
        if tables.dice.random() < chance:
            monkeypatch.setattr(f"runyard.data.{name}", value)
    kinds = [join, group, join, group, union, join, hashed_join, sort]
    kinds[seed % len(kinds)](tables)
