"""Files of any form, with an odd value anywhere, give the rows that were written, or are refused.

Plain DuckDB gives the answer, from the same file without compression, title or guessed types.
RUNYARD_TEST_FILES says how many are drawn.
"""

import bz2
import csv
import gzip
import io
import json
import lzma
import os
import random
from pathlib import Path

import duckdb
import pyarrow as pa
import pytest

from runyard import BadInput
from runyard.data import StepFailed, _text

PACKERS = {
    "": bytes,
    ".gz": gzip.compress,
    ".bz2": bz2.compress,
    ".xz": lzma.compress,
    ".zst": lambda data: pa.compress(data, "zstd", asbytes=True),
    ".zstd": lambda data: pa.compress(data, "zstd", asbytes=True),
}
# A usual value and its type, and odd ones with the type that holds both.
COLUMNS = [
    (
        3,
        "bigint",
        [(0.4, "double"), ("007", "varchar"), (2**64 - 1, "hugeint"), ("n/a", "varchar")],
    ),
    (3, "bigint", [("0x1F", "varchar"), ("1_0", "varchar"), (10**30 + 1, "hugeint")]),
    (1.5, "double", [(2**53 + 1, "varchar"), ("01.5", "varchar"), (-7, "double")]),
    ("2024-01-31", "date", [("2024-01-31 10:11:12", "timestamp"), ("25-02-24", "varchar")]),
    (
        "2024-01-31 10:11:12",
        "timestamp",
        [("2024-01-31 10:11:12+02", "varchar"), ("2024-01-31 10:11:12.123456789", "timestamp_ns")],
    ),
    (True, "boolean", [("no", "varchar"), ("maybe", "varchar")]),
    ("abc", "varchar", [(it, "varchar") for it in ('say "hi"', "a,b;c\td", "'tis", "a\nb", "#1")]),
]


def as_csv(rows, delimiter=",", end="\n"):
    text = io.StringIO()
    writer = csv.DictWriter(text, list(rows[0]), delimiter=delimiter, lineterminator=end)
    writer.writeheader()
    writer.writerows({k: json.dumps(v) if v is True else v for k, v in it.items()} for it in rows)
    return text.getvalue()


def dressed(rows, dice, is_csv, has_schema):
    if dice.random() < 0.5:
        rows = [dict(reversed(row.items())) for row in rows]
    end = dice.choice(["\n", "\r\n"])
    if not is_csv:
        lines = "".join(json.dumps(row) + end for row in rows)
        return json.dumps(rows, indent=1) if dice.random() < 0.2 else lines
    title = dice.choice(["", "", f"Clips of May{end}{end}"])
    table = as_csv(rows, "," if has_schema else dice.choice(",;\t|"), end)
    return dice.choice(["", "\ufeff"]) + title + table


@pytest.mark.parametrize("seed", range(int(os.environ.get("RUNYARD_TEST_FILES", 40))))
def test_a_file_gives_what_was_written(sp, seed, monkeypatch):
    dice = random.Random(seed)
    usual, narrow, odd_ones = dice.choice(COLUMNS)
    odd, wide = dice.choice([*odd_ones, (None, narrow)])
    is_csv, schema = dice.random() < 0.6, dice.choice([None, None, narrow, wide])
    count = 21_000 if dice.random() < 0.15 else 40
    rows = [{"id": number, "v": usual, "note": "x y"} for number in range(count)]
    rows[-dice.randint(1, 3)]["v"] = odd
    is_sampled = dice.random() < 0.3
    if is_sampled:  # As in a large input.
        monkeypatch.setattr(_text, "WHOLE_BYTES", 0)
        monkeypatch.setattr(_text, "SAMPLE_ROWS", 5)
    Path("in").mkdir()
    for name, part in (("a", rows[:10]), ("b", rows[10:])):
        suffix = dice.choice(["", "", *PACKERS])
        data = PACKERS[suffix](dressed(part, dice, is_csv, schema).encode())
        Path("in", f"{name}.{'csv' if is_csv else 'jsonl'}{suffix}").write_bytes(data)
    is_cut = bool(suffix) and dice.random() < 0.2
    if is_cut:
        os.truncate(max(Path("in").iterdir()), len(data) - dice.randint(1, 20))

    read = sp.read_csv if is_csv else sp.read_json
    frame = read("in", schema and {"id": "bigint", "v": schema, "note": "varchar"})
    frame = frame.repartition(dice.randint(1, 2))
    select = "id, v::varchar as v, typeof(v) as kind, note"
    try:
        actual = frame.map(select).take_all()
    except (BadInput, StepFailed) as error:
        if not (is_cut or (wide != narrow and (schema == narrow or (is_sampled and not schema)))):
            raise
        assert "in/b." in str(error) or is_cut
        return
    assert not is_cut
    # The type that the caller gives decides what such a value means.
    if schema == narrow and odd in ("007", "01.5", "no", 2**53 + 1):
        wide = narrow
    # Where DuckDB sees no times, as in nine digits or among JSON's dates, the text stays.
    is_unusual = wide != narrow and wide.startswith("timestamp")
    if is_unusual and not schema and actual[0]["kind"] == "VARCHAR":
        wide = "varchar"
    Path("plain.csv").write_text(as_csv(rows))
    columns = {"id": "bigint", "v": wide, "note": "varchar"}
    how = f"header = true, auto_detect = false, quote = '\"', escape = '\"', columns = {columns}"
    with duckdb.connect() as database:
        expected = database.sql(f"select {select} from read_csv('plain.csv', {how})").fetchall()
    assert [tuple(row.values()) for row in actual] == expected
