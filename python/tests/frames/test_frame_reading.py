"""No row is skipped and no value changed unseen, and ordinary files are read."""

import datetime
import json
import os
import subprocess
import sys
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from runyard import BadInput
from runyard.data import StepFailed

REFUSED = (BadInput, StepFailed)


def saved(name, text):
    Path(name).parent.mkdir(parents=True, exist_ok=True)
    Path(name).write_bytes(text.encode())
    return name


def lines(*rows, name="a.jsonl"):
    return saved(name, "".join(json.dumps(row) + "\n" for row in rows))


def parquet(name, **columns):
    Path(name).parent.mkdir(parents=True, exist_ok=True)
    pq.write_table(pa.table(columns), name)


def column(frame, name="v"):
    return [row[name] for row in frame.take_all()]


@pytest.mark.parametrize("suffix", [".gz", ".zst"])
def test_a_file_that_was_cut_short_is_refused(sp, suffix):
    with pa.output_stream(name := f"a.jsonl{suffix}") as file:
        file.write(b'{"v": 1}\n' * 1000)
    os.truncate(name, Path(name).stat().st_size - 5)
    with pytest.raises(REFUSED, match=name):
        sp.read_json(name, {"v": "int"}).count()


MARKERS = ("_SUCCESS", ".a.jsonl.crc", "._a.jsonl", "README.md", "_temporary/0/a.jsonl")


@pytest.mark.parametrize("other", ["b.jsonl.7z", "b.parquet", "notes.csv", ".old/b.jsonl"])
def test_a_folders_other_files_are_named(sp, other):
    for name in ("a.jsonl", other, *MARKERS):
        lines({"v": 1}, name=f"in/{name}")
    with pytest.warns(UserWarning, match=rf"^1 file\(s\) .* not read, such as .*{other}"):
        assert sp.read_json("in", recursive=True).count() == 1


@pytest.mark.parametrize("hidden", ["_b.jsonl", ".b.jsonl.gz"])
def test_a_hidden_file_of_the_format_is_refused(sp, hidden):
    for name in ("a.jsonl", hidden):
        lines({"v": 1}, name=f"in/{name}")
    with pytest.raises(BadInput, match=rf"in/{hidden} is hidden.*\n.*in/\[!\._\]\*"):
        sp.read_json("in")
    assert sp.read_json("in/[!._]*").count() == 1


@pytest.mark.parametrize("schema", [None, {"id": "bigint", "v": "varchar", "w": "varchar"}])
@pytest.mark.parametrize(
    ("late", "message", "advice", "rows"),
    [
        ('2\t"a\tb\n\n3\tc\td\n4\te"\tf\n', "has a quote that joins", {"quote": ""}, 3),
        ("\t\t\n2\ta\tb\n", "has only empty cells", {"skip_empty_rows": True}, 1),
    ],
)
def test_a_late_line_with_two_readings_is_refused(sp, schema, late, message, advice, rows):
    saved("a.tsv", "id\tv\tw\n" + "1\tsome\ttext\n" * 30_000 + late)
    with pytest.raises(REFUSED, match=rf"a\.tsv {message}"):
        sp.read_csv("a.tsv", schema, "\t").count()
    assert sp.read_csv("a.tsv", schema, "\t", **advice).count() == 30_000 + rows


def test_two_quotes_are_empty_text_and_no_number(sp):
    saved("a.csv", '"id","v","n"\n"1","",""\n"2","x","5"\n')
    for schema in (None, {"id": "int", "v": "varchar", "n": "int"}):
        rows = sp.read_csv("a.csv", schema).take_all()
        assert rows == [{"id": 1, "v": "", "n": None}, {"id": 2, "v": "x", "n": 5}]


@pytest.mark.parametrize("before", ["", "\n\n"])
@pytest.mark.parametrize(
    ("bad", "schema"),
    [('{"v": ', None), ('{"v": x}', {"v": "varchar"}), ("7", {"v": "varchar"})],
)
def test_a_bad_line_of_json_is_named(sp, before, bad, schema):
    saved("a.jsonl", f'{{"v": 1}}\n{before}{{"v": 2}}\n{bad}\n{{"v": 3}}\n')
    with pytest.raises(REFUSED, match=rf'a\.jsonl" in line {3 + len(before)}:'):
        sp.read_json("a.jsonl", schema).take_all()


def test_a_bad_record_of_an_array_is_named(sp):
    with pytest.raises(BadInput, match=r'a\.json" in record 3:'):
        sp.read_json(saved("a.json", '[{"v": 1}, {"v": 2}, {"v": x}, {"v": 4}]')).count()


def test_a_schemas_file_with_semicolons_is_told_so(sp):
    schema = {"id": "int", "v": "varchar"}
    with pytest.raises(REFUSED, match=r"a\.csv has ';' between its cells.*\n.*delim=';'"):
        sp.read_csv(saved("a.csv", "id;v\n1;a\n"), schema).count()
    assert column(sp.read_csv("a.csv", schema, ";")) == ["a"]


def test_rows_are_counted_in_row_groups(sp):
    parquet("a.parquet", v=range(6))
    # In the footer, the total comes right before the list of row groups.
    before, total, after = Path("a.parquet").read_bytes().partition(b"\x16\x0c\x19\x1c\x19\x1c")
    assert total
    Path("a.parquet").write_bytes(before + b"\x16\x00" + total[2:] + after)
    assert pq.read_metadata("a.parquet").num_rows == 0
    assert sp.read_parquet("a.parquet").count() == 6
    assert column(sp.read_parquet("a.parquet").repartition(2, by_rows=True)) == list(range(6))


def test_quotes_and_comments_swallow_no_lines(sp):
    schema = {"id": "varchar", "v": "varchar"}
    for texts in (["'tis", "plain", "dogs'"], ['"Go," she said', "5 # of 6", "x"]):
        saved("a.tsv", "".join(f"#{n}\t{text}\n" for n, text in enumerate(texts)))
        assert column(sp.read_csv("a.tsv", schema, "\t")) == texts


def test_skipped_records_are_kept(sp):
    saved("a.csv", "v,w\n1,a\n2\n0.4,b\n4,c,d\n5,e\n")
    saved("a.jsonl", '{"v": 1}\n{"v": \n{"v": 0.4}\n7\n{"v": 5}\n')
    for read, name, schema, unparsed in (
        (sp.read_csv, "a.csv", {"v": "int", "w": "varchar"}, [(3, "2"), (5, "4,c,d")]),
        (sp.read_json, "a.jsonl", {"v": "int"}, [(2, '{"v": '), (4, "7")]),
    ):
        with pytest.raises(StepFailed, match=name):
            read(name, schema).take_all()
        frame = read(name, schema, ignore_errors=True)
        assert column(frame) == [1, 5]
        assert frame.count() == 2
        *broken, misfit = frame.skipped_records().take_all()
        assert [(row["line"], row["record"]) for row in broken] == unparsed
        assert misfit["file"].endswith(name)
        assert misfit["reason"] == "the column 'v' has '0.4', which is no INTEGER"
    assert column(sp.read_json("a.jsonl", ignore_errors=True)) == [1, 0.4, 5]
    with pytest.raises(BadInput, match="skips no records"):
        sp.read_csv("a.csv").skipped_records()


def test_a_schema_finds_its_columns_by_name(sp):
    schema = {"a": "int", "b": "int", "c": "int"}
    saved("a.csv", "C,other,a,b\n3,x,1,2\n")
    assert sp.read_csv("a.csv", schema).take_all() == [{"a": 1, "b": 2, "c": 3}]
    with pytest.raises(REFUSED, match="does not have the column 'c'"):
        sp.read_csv(saved("a.csv", "b,a,d\n2,1,3\n"), schema, header=True).take_all()


def test_the_items_of_a_cell_are_checked(sp):
    assert column(sp.read_csv(saved("a.csv", '"[1, 2]"\n'), {"v": "int[]"})) == [[1, 2]]
    for cell in ("[1, 0.4]", "[1"):
        with pytest.raises(StepFailed, match="the column 'v' has"):
            sp.read_csv(saved("a.csv", f'"{cell}"\n'), {"v": "int[]"}).take_all()


def test_what_duckdb_would_misjudge_is_a_number(sp):
    assert column(sp.read_csv(saved("a.csv", "id,v\n1,inf\n2,0.5\n"))) == [float("inf"), 0.5]
    assert column(sp.read_json(lines({"v": 3}, {"v": 2**64 - 1}))) == [3, 2**64 - 1]
    nested = [{"v": {"x": [3]}, "w": [1]}, {"v": {"x": [2**64 - 1]}, "w": [2]}]
    assert sp.read_json(lines(*nested)).take_all() == nested


def test_decimal_commas_are_asked_about(sp):
    with pytest.raises(BadInput, match=r"such as 1,5\n.*decimal_separator=','"):
        sp.read_csv(saved("a.csv", "id;v\n1;1,5\n2;-3\n")).count()
    assert column(sp.read_csv("a.csv", decimal_separator=",")) == [1.5, -3]
    assert column(sp.read_csv("a.csv", decimal_separator=".")) == ["1,5", "-3"]
    with pytest.raises(BadInput, match="such as 1 234,5"):
        sp.read_csv(saved("a.csv", "id;v\n1;1 234,5\n2;0,5\n")).count()
    assert column(sp.read_csv("a.csv", decimal_separator=",", thousands=" ")) == [1234.5, 0.5]


def test_json_keeps_its_values_at_any_depth(sp):
    uuid = "550E8400-E29B-41D4-A716-446655440000"
    rows = [{"v": uuid, "s": {"d": "25-02-24", "x": [0.5, None, 1e20]}}, {"v": uuid, "s": None}]
    assert sp.read_json(lines(*rows)).take_all() == rows
    assert column(sp.read_json(lines({"v": "a"}, {"v": 1}))) == ["a", "1"]
    assert column(sp.read_json(lines(1.5, 2)), "json") == [1.5, 2]
    for value, kind in (
        ([0.5, 2**53 + 1], None),
        ({"x": [1, 0.4]}, "struct(x int[])"),
        ({"k": 0.4}, "map(varchar, int)"),
        ([1e50], "float[]"),
        (1.255, "decimal(5, 2)"),
    ):
        with pytest.raises(StepFailed, match=r"a\.jsonl"):
            sp.read_json(lines({"v": value}), kind and {"v": kind}).take_all()
    with pytest.raises(BadInput, match="differs from another only in case"):
        sp.read_json(lines({"url": "a"}, {"URL": "b"})).count()


def test_long_records_and_half_an_emoji_are_read(sp):
    texts = ["cut \ud83d", "\\ud83d \U0001f600"]
    for schema in (None, {"v": "varchar"}):
        frame = sp.read_json(lines(*({"v": it} for it in texts)), schema)
        assert column(frame) == ["cut \ufffd", texts[1]]
        saved("a.csv", f'v\n"{"x," * 1_500_000}"\n')
        assert column(sp.read_csv("a.csv", schema).map("len(v) as v")) == [3_000_000]
    frame = sp.read_json(lines({"v": "x" * 40_000_000}), {"v": "varchar"})
    assert column(frame.map("len(v) as v")) == [40_000_000]


def test_parquet_numbers_are_not_rounded_to_a_common_type(sp):
    parquet("in/a.parquet", v=pa.array([1.5], pa.float32()))
    parquet("in/b.parquet", v=[123456789])
    assert column(sp.read_parquet("in")) == [1.5, 123456789]
    parquet("in/b.parquet", v=[2**53 + 1])
    with pytest.raises(StepFailed, match=r"b\.parquet has a value in 'v' that would change"):
        sp.read_parquet("in").take_all()
    parquet("wide.parquet", v=pa.array([10**45 + 1], pa.decimal256(50, 0)))
    with pytest.raises(BadInput, match="38 digits"):
        sp.read_parquet("wide.parquet").count()


def test_a_folders_value_fills_the_column_that_a_file_lacks(sp):
    parquet("in/v=1/a.parquet", id=[0], v=[1])
    lines({"id": 0, "v": 1}, name="json/v=1/a.jsonl")
    saved("csv/v=1/a.csv", "id,v\n0,1\n")
    for value in ("2", "__HIVE_DEFAULT_PARTITION__"):
        parquet(f"in/v={value}/a.parquet", id=[1])
        lines({"id": 1}, name=f"json/v={value}/a.jsonl")
        saved(f"csv/v={value}/a.csv", "id\n1\n")
    for read, folder in ((sp.read_parquet, "in"), (sp.read_json, "json"), (sp.read_csv, "csv")):
        assert column(read(folder, recursive=True).repartition(2)) == [1, 2, None]


@pytest.mark.parametrize(
    ("row", "kind"),
    [
        ({"v": 0.7}, pa.int64()),
        ({"w": 1}, pa.int64()),
        ({"v": [{"x": 0.7}]}, pa.list_(pa.struct({"x": pa.int8()}))),
        ({"v": datetime.datetime(2024, 1, 1, 10)}, pa.date32()),
    ],
)
def test_a_functions_schema_cuts_nothing_off(sp, row, kind):
    with pytest.raises(StepFailed, match="the schema"):
        sp.from_items([1]).map(lambda _: row, schema=pa.schema({"v": kind})).count()


def test_halves_hashes_and_views_pass_through_steps(sp):
    frame = sp.from_items([-1, 1]).repartition(2, by_rows=True)
    halves = frame.map(lambda row: {"v": np.full(2, 0.5, np.float16)})
    assert column(halves.filter("v[1] > 0")) == [[0.5, 0.5]] * 2
    hashes = frame.map(lambda row: {"v": row["item"] % 2**64})
    assert column(hashes.filter("v > 0")) == [2**64 - 1, 1]
    views = sp.from_arrow(pa.table({"v": pa.array(["x", "y"], pa.string_view())}))
    assert column(views.filter(lambda row: row["v"] == "x")) == ["x"]


def test_a_condition_is_run_as_typed(sp):
    frame = sp.from_items([{"v": "see {{cite}}"}, {"v": "f() { }"}, {"v": "{cpu_limit}"}])
    assert column(frame.filter("v like '%{{%' or v = '{cpu_limit}'")) == column(frame)[::2]
    assert column(frame.limit(1).map("'{{x}}' as v")) == ["{{x}}"]
    assert column(frame.limit(1).map("{{'a': 1}} as v")) == [{"a": 1}]


JOB = """
import sys, runyard.data
sp = runyard.data.init(job_name="job", data_root="root", max_workers=1)
frame = sp.from_items([1, 2]).repartition(2).map(lambda row: row)
frame.compute()
sp.read_csv("a.csv", ignore_errors=True).count()
exec(sys.argv[1])
"""


def test_a_named_job_keeps_its_partitions_until_it_exits_well():
    saved("main.py", JOB)
    saved("a.csv", "a,b\n1,2\n3\n4,5\n")
    for place, ending in enumerate(["sys.exit('no')", "raise SystemExit(3)", "sys.exit(0)"]):
        done = subprocess.run([sys.executable, "main.py", ending], capture_output=True, text=True)
        assert ("reusing 2 of 2 partition(s) of map" in done.stderr) == bool(place), done.stderr
        assert place or "skipped 1 bad record(s) of " in done.stdout + done.stderr
        assert any(Path("root").iterdir()) == bool(done.returncode)


MAIN = """
import sys, runyard
def main():
    runyard.data.init(job_name="job", data_root="root", max_workers=1).from_items([1]).compute()
    return int(sys.argv[1])
"""


@pytest.mark.parametrize("ending", ["sys.exit(main())", "raise SystemExit(main())"])
def test_the_status_that_main_returns_decides_whether_a_job_is_over(ending):
    saved("main.py", MAIN + ending)
    for status in (3, 0):
        assert subprocess.run([sys.executable, "main.py", str(status)]).returncode == status
        assert any(Path("root").iterdir()) == bool(status)


@pytest.mark.parametrize(
    "ending",
    [
        "raise SystemExit(0)",
        "raise SystemExit",
        "status = 0\nraise SystemExit(status)",
        "status = 2\nraise SystemExit(status)",
        "raise SystemExit(1 if sys.argv else 0)",
    ],
)
def test_the_status_that_a_script_raises_decides_whether_a_job_is_over(ending):
    saved("main.py", f"{MAIN}main()\n{ending}")
    done = subprocess.run([sys.executable, "main.py", "0"], capture_output=True, text=True)
    assert not done.stderr
    assert any(Path("root").iterdir()) == bool(done.returncode)


def test_a_file_and_its_folder_must_agree_on_a_column(sp):
    for folder, value in (("01", 1), ("02", 7)):
        parquet(f"in/v={folder}/a.parquet", v=[value, None], id=[0, 1])
        lines({"v": value, "id": 0}, {"id": 1}, name=f"json/v={folder}/a.jsonl")
        saved(f"csv/v={folder}/a.csv", f"v,id\n{value},0\n,1\n")
    for read, folder in ((sp.read_parquet, "in"), (sp.read_json, "json"), (sp.read_csv, "csv")):
        assert column(read(f"{folder}/v=01")) == [1, 1]
        with pytest.raises(StepFailed, match=r"v=02/a\.\w+ has another value in the column 'v'"):
            read(folder, recursive=True).take_all()
        own, by_path = (read(folder, recursive=True, hive_partitioning=it) for it in (False, True))
        assert column(own) == [1, None, 7, None]
        assert list(map(int, column(by_path))) == [1, 1, 2, 2]
    saved("typed/v=0.4/a.jsonl", '{"id": 1}')
    with pytest.raises(StepFailed, match="folder whose 'v' is no INTEGER"):
        sp.read_json("typed/*/*", {"id": "int", "v": "int"}).take_all()
