"""Cleans a corpus, drops its duplicates, and writes shards for training, validation and testing."""

from __future__ import annotations

import argparse
from pathlib import Path

import runyard.data

# Each split's percentiles of the texts' hashes, and its number of shards.
SPLITS = {"train": (0, 89, 8), "validation": (90, 94, 1), "test": (95, 99, 2)}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("raw", type=Path, help="a folder of JSON lines, each with a `text`")
    parser.add_argument("clean", type=Path)
    args = parser.parse_args()

    with runyard.data.init() as session:
        raw = session.read_json(args.raw / "*.jsonl", schema={"text": "varchar"}).repartition(4)
        tidy = raw.map(r"trim(regexp_replace(text, '\s+', ' ', 'g')) as text")
        # Equal texts meet in one partition, so no text is in two splits.
        together = tidy.filter("length(text) >= 100").repartition(4, hash_by="text")
        unique = session.partial_sql(
            "select distinct text, md5_number(text) as key from {0}", together
        )
        unique.compute()
        for name, (first, last, shards) in SPLITS.items():
            split = unique.filter(f"key % 100 between {first} and {last}")
            shuffled = split.repartition(shards, hash_by="text").partial_sort("key").map("text")
            shuffled.write_parquet(args.clean / name, mode="overwrite")
            print(f"{name}: {split.count()} texts in {shards} shard(s)")


if __name__ == "__main__":
    main()
