"""Random pipelines, each of which runs on frames and, as SQL, on the whole data in plain DuckDB."""

import random
from decimal import Decimal
from pathlib import Path

import duckdb
import pyarrow as pa
import pyarrow.parquet as pq

KEY, TEXT = "the key", 'it\'s "text"'
K, T = '"the key"', '"it\'s ""text"""'
SCHEMA = pa.schema(
    {
        "id": pa.int64(),
        KEY: pa.int64(),
        TEXT: pa.string(),
        "price": pa.decimal128(12, 2),
        "tags": pa.list_(pa.int64()),
        "point": pa.struct({"name": pa.string(), "x": pa.float64()}),
    }
)
# As a frame takes each, and as SQL does.
KEYS = [(KEY, K), (TEXT, T), ("price", "price"), ("tags", "tags"), ("point", "point")]
KEYS += [("id % 5", "id % 5"), ("point.x", "point.x")]


def random_row(dice, number):
    def maybe(*values):
        return None if dice.random() < 0.15 else dice.choice(values)

    point = {"name": maybe("a", "", "b, c"), "x": maybe(0.5, -1e300, 3.0, float("inf"))}
    tags = [maybe(1, 2, -3) for _ in range(dice.randrange(3))]
    price = Decimal(dice.randrange(-300, 300) * 25).scaleb(-2)
    text = maybe("", "7", "-2", "a'b", "{0}", "é", "Z", "NULL", "x" * 40)
    key = maybe(dice.randrange(-12, 12))
    return dict(zip(SCHEMA.names, (number, key, text, maybe(price), maybe(tags), maybe(point))))


class Pipeline:
    """`frame` and the table `whole` have the same rows, in which `id` stays unique."""

    def __init__(self, session, seed, folder):
        self.session, self.dice, self.folder = session, random.Random(seed), Path(folder)
        self.database, self.history = duckdb.connect(), []
        inputs, count = self.folder / "it's [in]", 0
        inputs.mkdir(parents=True)
        tables = []
        for number in range(self.dice.randint(1, 5)):
            size = self.dice.choice([0, 1, 40, 300]) if number else 60
            rows = [random_row(self.dice, count + row) for row in range(size)]
            tables.append(pa.Table.from_pylist(rows, SCHEMA))
            pq.write_table(tables[-1], inputs / f"{number} *.parquet", row_group_size=50)
            count += size
        self.database.from_arrow(pa.concat_tables(tables)).create("whole")
        self.frame = session.read_parquet(inputs / "*.parquet")

    def sql(self, query):
        self.database.execute(f"create or replace table whole as {query}")

    def count(self):
        return self.dice.choice([1, 2, 3, 7])

    def schema(self):
        """With few rows, a column may have only nulls, which do not say what it is."""
        ((rows,),) = self.database.sql("select count(*) from whole").fetchall()
        return SCHEMA if rows < 30 or self.dice.random() < 0.3 else None

    def keys(self):
        return zip(*self.dice.sample(KEYS, self.dice.randint(1, 2)))

    def order(self):
        ours, theirs = self.keys()
        ways = [self.dice.choice(["", " desc", " nulls first", " DESC NULLS FIRST"]) for _ in ours]
        by = [key + way for key, way in zip(ours, ways)]
        return [*by, "id"], ", ".join([*(key + way for key, way in zip(theirs, ways)), "id"])

    def do_split(self):
        self.frame = self.frame.repartition(self.count(), by_rows=self.dice.random() < 0.5)

    def do_split_by_value(self):
        count = self.count()
        self.frame = self.frame.repartition(count, by=f"id % {count}")

    def do_shuffle(self):
        self.frame = self.frame.random_shuffle().partial_sort(self.order()[0])

    def do_compute(self):
        self.frame.compute()

    def do_write_and_read(self):
        self.frame.write_parquet(self.folder / f"out {len(self.history)}")
        self.frame = self.session.read_parquet(self.folder / f"out {len(self.history)}")

    def do_filter(self):
        condition = self.dice.choice([f"{K} > -8", "id % 3 > 0", "price < 50", "id > 250"])
        self.frame = self.frame.filter(condition)
        self.sql(f"from whole where {condition}")

    def do_filter_rows(self):
        self.frame = self.frame.filter(lambda row: row["id"] % 4)
        self.sql("from whole where id % 4 > 0")

    def do_map(self):
        select = f"* replace (-{K} as {K}, {{'name': {T}, 'x': point.x}} as point)"
        self.frame = self.frame.map(select)
        self.sql(f"select {select} from whole")

    def do_map_rows(self):
        self.frame = self.frame.map(lambda row: {**row, "id": row["id"] + 1}, schema=self.schema())
        self.sql("select * replace (id + 1 as id) from whole")

    def do_flat_map(self):
        def copies(row):
            return [{**row, "id": row["id"] * 2 + copy} for copy in range(row["id"] % 3)]

        select = "* replace (id * 2 + unnest(range(id % 3)) as id)"
        is_sql = self.dice.random() < 0.5
        self.frame = self.frame.flat_map(select if is_sql else copies, schema=self.schema())
        self.sql(f"select {select} from whole")

    def do_map_batches(self):
        def reverse(table):
            return table.take(list(range(len(table)))[::-1])

        size = self.dice.choice([7, 1000])
        self.frame = self.frame.map_batches(reverse, batch_size=size, schema=self.schema())

    def do_rank_in_groups(self):
        ours, theirs = self.keys()
        rank = f"qualify row_number() over (partition by {', '.join(theirs)} order by id) < 6"
        groups = self.frame.repartition(self.count(), hash_by=list(ours))
        self.frame = self.session.partial_sql(f"from {{0}} {rank}", groups)
        self.sql(f"from whole {rank}")

    def do_join(self):
        kind = self.dice.choice(["tinyint", "integer", "hugeint", "decimal(9, 3)", "double"])
        names = f"select range::{kind} as k, 'n' || range as name from range(-9, 9)"
        left, right = self.frame, self.session.partial_sql(names)
        if self.dice.random() < 0.7:
            count = self.count()
            left, right = left.repartition(count, KEY), right.repartition(count, hash_by="k")
        how = self.dice.choice(["left", "inner"])
        query = f"select l.* replace (r.name as {T}) from {{0}} l {how} join {{1}} r on {K} = k"
        self.frame = self.session.partial_sql(query, left, right)
        self.sql(query.format("whole", f"({names})"))

    def do_union_with_itself(self):
        query = "select * replace (id * 2 as id) from {0} where id % 2 = 0 union all "
        query += "select * replace (id * 2 + 1 as id) from {1} where id % 3 = 0"
        other = self.dice.choice(["{0}", "{1}"])
        self.frame = self.session.partial_sql(query.replace("{1}", other), self.frame, self.frame)
        self.sql(query.format("whole", "whole"))

    def do_top(self):
        (ours, theirs), rows = self.order(), self.dice.choice([0, 35, 100, 1000])
        self.frame = self.frame.sort(ours, self.dice.choice([None, 1, 4])).limit(rows)
        self.sql(f"from whole order by {theirs} limit {rows}")

    def extend(self, steps):
        for name in self.dice.choices([name for name in dir(self) if name[:3] == "do_"], k=steps):
            self.history.append(name)
            getattr(self, name)()

    def check(self):
        if self.dice.random() < 0.5:
            ours, theirs = self.order()
            actual = self.frame.sort(ours, self.dice.choice([None, None, 1, 2, 7]))
            expected = f"from whole order by {theirs}"
        else:
            ours, theirs = self.dice.choice(KEYS)
            totals = (
                f"select {theirs} as k, sum(price), sum(id), min(id) as id from {{0}} group by k"
            )
            groups = self.frame.repartition(self.count(), hash_by=ours)
            actual = self.session.partial_sql(totals, groups).sort("id", 1)
            expected = totals.format("whole") + " order by id"
        rows = self.database.sql(expected).arrow().read_all().to_pylist()
        assert actual.take_all() == rows, self.history
        assert actual.count() == len(rows)
