"""The examples run, and the sort's validator can fail."""

import os
import subprocess
import sys
from pathlib import Path

import pyarrow as pa
import pyarrow.parquet as pq

import runyard

EXAMPLES = Path(__file__).resolve().parents[3] / "examples/frames"


def example(name, *arguments, python=sys.executable, status=0):
    done = subprocess.run([python, EXAMPLES / name, *arguments], capture_output=True, text=True)
    assert done.returncode == status, done.stderr
    return done.stdout


def test_join():
    assert example("join.py", "--orders=5000").endswith("\n5000 orders in all\n")


def test_graysort():
    assert example("graysort.py", "--records=5000", "--partitions=3").endswith("\nvalid\n")
    last = max(Path("graysort/sorted").glob("*.parquet"))
    doubled = pq.read_table(min(last.parent.glob("*.parquet"))).slice(0, 1)
    pq.write_table(pa.concat_tables([pq.read_table(last), doubled]), last)
    assert example("graysort.py", "--only=validate", status=1).split("; ") == [
        "the counts differ",
        "the checksums differ",
        "1 record(s) come after a higher key",
        "a file has a lower key than the one before it\n",
    ]


def test_embed(require, tmp_path, monkeypatch):
    """That Python has torch, transformers, DuckDB and Arrow, and borrows this one's runyard."""
    python = require("RUNYARD_TEST_EMBEDDING_PYTHON")
    (tmp_path / "borrowed").mkdir()
    (tmp_path / "borrowed/runyard").symlink_to(Path(runyard.__file__).parent)
    monkeypatch.setenv("PYTHONPATH", str(tmp_path / "borrowed"))
    binary = os.environ.get("RUNYARD_BINARY", Path(sys.executable).with_name("runyard"))
    monkeypatch.setenv("RUNYARD_BINARY", str(binary))
    # Conda's torch needs Conda's libstdc++, and pip's Arrow would load the system's first.
    monkeypatch.setenv("LD_LIBRARY_PATH", str(Path(python).resolve().parents[1] / "lib"))
    lines = example("embed.py", python=python).splitlines()
    assert lines[-3].endswith("The cat naps on the windowsill all afternoon.")
    # Once in each worker for the texts, and once for the query.
    assert 2 <= sum("loaded" in line for line in lines) <= len(os.sched_getaffinity(0)) + 1
    assert pq.read_table("embeddings").schema.field("embedding").type.list_size == 384
