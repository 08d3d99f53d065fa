"""Totals each customer's orders, and joins the totals with the customers.

python examples/frames/join.py --orders 10000000
"""

import argparse
from pathlib import Path

import runyard.data

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("--orders", type=int, default=1_000_000)
parser.add_argument("--partitions", type=int, default=8)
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
        made_orders.repartition(4).write_parquet_lazy(args.folder / "orders"),
        made_customers.write_parquet_lazy(args.folder / "customers"),
    )

    # After this, all rows of one customer are in the same partition of both frames.
    orders = session.read_parquet(args.folder / "orders")
    orders = orders.repartition(args.partitions, hash_by="customer")
    customers = session.read_parquet(args.folder / "customers")
    customers = customers.repartition(args.partitions, hash_by="id")

    totals = session.partial_sql(
        "select customer, count(*) as orders, sum(price) as spent from {0} group by customer",
        orders,
    )
    joined = session.partial_sql(
        "select id, region, orders, spent from {0} join {1} on customer = id", totals, customers
    )
    result = joined.write_parquet_lazy(args.folder / "totals")
    print(result.explain())
    result.compute()

    regions = session.partial_sql(
        "select region, sum(orders) as orders, sum(spent) as spent from {0} "
        "group by region order by region",
        result,
    ).take_all()

for region in regions:
    print("{region}: {orders} orders for {spent}".format(**region))
print(sum(region["orders"] for region in regions), "orders in all")
