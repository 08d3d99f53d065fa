"""Totals each customer's orders, and joins the totals with the customers.

python examples/frames/join.py --orders 10000000
"""

import argparse
from pathlib import Path

import runyard.data

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("--orders", type=int, default=1_000_000)
parser.add_argument("--nodes", type=int, default=1)
parser.add_argument("--folder", type=Path, default=Path("shop"))
args = parser.parse_args()
customer_count = args.orders // 10 + 1

with runyard.data.init(nodes=args.nodes) as session:
    # Made-up inputs. The customers' ids have 32 bits, and those in the orders have 64.
    made_orders = session.partial_sql(
        f"select (hash(range) % {customer_count})::bigint as customer, "
        f"(range % 500 / 4)::decimal(9, 2) as price from range({args.orders})"
    )
    made_customers = session.partial_sql(
        f"select range::integer as id, 'region ' || range % 5 as region "
        f"from range({customer_count})"
    )
    session.wait(
        made_orders.repartition(4).write_parquet_lazy(args.folder / "orders", mode="overwrite"),
        made_customers.write_parquet_lazy(args.folder / "customers", mode="overwrite"),
    )

    orders = session.read_parquet(args.folder / "orders")
    customers = session.read_parquet(args.folder / "customers")
    totals = orders.group_by("customer").agg("count(*) as orders, sum(price) as spent")
    joined = totals.join(customers, left_on="customer", right_on="id")
    joined = joined.map("id, region, orders, spent")
    result = joined.write_parquet_lazy(args.folder / "totals", mode="overwrite")
    print(result.explain())
    result.compute()

    by_region = result.group_by("region").agg("sum(orders) as orders, sum(spent) as spent")
    regions = by_region.sort("region").take_all()

for region in regions:
    print("{region}: {orders} orders for {spent}".format(**region))
print(sum(region["orders"] for region in regions), "orders in all")
