"""Sorts records of 100 bytes by their 10-byte keys, as GraySort does, and validates that.

python examples/frames/graysort.py --records 20000000    # 2 GB
"""

from __future__ import annotations

import argparse
import random
import sys
import time
from pathlib import Path

import pyarrow as pa

import runyard.data
from runyard.data import Session

KEY_BYTES, PAYLOAD_BYTES = 10, 90
BATCH_RECORDS = 100_000
# Of one partition. The checksum ignores the order, and shows a lost or doubled record.
SUMMARY = """
    select count(*) as records, coalesce(sum(hash(key, payload)), 0) as checksum,
        min(key) as low, max(key) as high, count(*) filter (key < previous) as misplaced
    from (select *, lag(key) over () as previous from {0})
"""


def random_records(batches: pa.Table) -> pa.Table:
    (batch,) = batches.to_pylist()
    dice, count = random.Random(batch["first"]), batch["count"]

    def column(width: int) -> pa.Array:
        data = pa.py_buffer(dice.randbytes(count * width))
        return pa.Array.from_buffers(pa.binary(width), count, [None, data]).cast(pa.binary())

    return pa.table({"key": column(KEY_BYTES), "payload": column(PAYLOAD_BYTES)})


def generate(session: Session, records: int, partitions: int, folder: Path) -> None:
    firsts = range(0, records, BATCH_RECORDS)
    batches = [{"first": first, "count": min(BATCH_RECORDS, records - first)} for first in firsts]
    frame = session.from_items(batches).repartition(partitions)
    frame.map_batches(random_records, batch_size=1).write_parquet(folder, mode="overwrite")


def validate(session: Session, unsorted: Path, output: Path) -> list[str]:
    """Returns what is wrong. Each file is read as a partition, in the order of their names."""

    def summaries(folder: Path) -> list[dict[str, int]]:
        files = session.read_parquet(folder).repartition(len(list(folder.glob("*.parquet"))))
        return [row for row in session.partial_sql(SUMMARY, files).take_all() if row["records"]]

    before, after = summaries(unsorted), summaries(output)
    faults = [
        f"the {total} differ"
        for key, total in (("records", "counts"), ("checksum", "checksums"))
        if sum(row[key] for row in before) != sum(row[key] for row in after)
    ]
    if misplaced := sum(row["misplaced"] for row in after):
        faults.append(f"{misplaced} record(s) come after a higher key")
    if any(earlier["high"] > later["low"] for earlier, later in zip(after, after[1:])):
        faults.append("a file has a lower key than the one before it")
    return faults


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--records", type=int, default=1_000_000)
    parser.add_argument("--partitions", type=int, default=16)
    parser.add_argument("--nodes", type=int, default=1)
    parser.add_argument("--folder", type=Path, default=Path("graysort"))
    parser.add_argument("--only", choices=["generate", "sort", "validate"])
    args = parser.parse_args()
    unsorted, output = args.folder / "unsorted", args.folder / "sorted"

    with runyard.data.init(nodes=args.nodes) as session:
        if args.only in (None, "generate"):
            generate(session, args.records, args.partitions, unsorted)
        if args.only in (None, "sort"):
            started = time.monotonic()
            records = session.read_parquet(unsorted).sort("key", args.partitions)
            records.write_parquet(output, mode="overwrite")
            print(f"sorted in {time.monotonic() - started:.1f} s")
        if args.only in (None, "validate"):
            faults = validate(session, unsorted, output)
            print("; ".join(faults) or "valid")
            return bool(faults)
    return 0


if __name__ == "__main__":
    sys.exit(main())
