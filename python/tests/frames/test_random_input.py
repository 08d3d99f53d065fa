"""Fuzzes the package's own parsers, each against something else that knows the answer."""

import collections
import contextlib
import csv
import glob
import itertools
import os
import random
import socket
from pathlib import Path

import duckdb
import numpy as np
import pytest

from runyard import BadInput
from runyard.bus import _payloads, _socket
from runyard.data import _csv, _files, _options, _shuffle, _sql

ROUNDS = int(os.environ.get("RUNYARD_TEST_FUZZ_ROUNDS", 300))
SQL = [*"'\"{}()[],;$\\\n\0 .0aé", "--", "/*", "*/", "{0}", "{1}", "{}", "{{", "}}", "$$", "e'"]


def randoms(share=1.0):
    return map(random.Random, range(int(ROUNDS * share)))


def text_of(pieces, chance, most=8):
    return "".join(chance.choices(pieces, k=chance.randint(0, most)))


@pytest.fixture
def value_of():
    with duckdb.connect() as database:
        yield lambda query: database.sql(query).fetchall()[0]


def test_text_and_names_stay_what_they_are_in_sql(value_of):
    for chance in randoms():
        text, number = text_of(SQL, chance), chance.choice([-1, 0.5, 1e300, float("-inf")])
        name = _sql.identifier(f"x{text}".replace("\0", ""))
        query = f"select {name}, n from (select {_sql.literal(text)} as {name}"
        assert value_of(f"{query}, {_sql.literal(number)} as n)") == (text, number)


def test_a_placeholder_in_a_string_or_a_comment_is_no_frame(value_of):
    for chance in randoms():
        text = text_of(SQL, chance).replace("\0", "")
        escaped = text.replace("\\", "\\\\").replace("'", "\\'")
        string = chance.choice([_sql.literal(text), f"$q${text}$q$", f"e'{escaped}'"])
        inert = text.replace("*", "").replace("\n", "")
        comment = chance.choice([f"--{inert}\n", f"/* {inert} */", f"/* /* {inert} */ {inert} */"])
        template = _sql.Template(f"select {string} {comment}, {{'a': range}} from {{0}}")
        assert template.frames == [0], (string, comment)
        assert value_of(template.fill(["range(1)"], {})) == (text, {"a": 0})


def test_any_query_is_filled_or_refused():
    for chance in randoms(10):
        text = text_of([*SQL, "{cpu_limit}", "9" * 5000], chance, 12)
        with contextlib.suppress(BadInput):
            template = _sql.Template(text)
            filled = template.fill(collections.defaultdict(lambda: "view"), {"cpu_limit": 1})
            assert filled.count("view") >= len(template.frames)
            assert template.highest_frame() >= max(template.frames, default=-1)


def test_keys_are_split_between_expressions():
    for chance in randoms(10):
        text = text_of(SQL, chance).replace("\0", "")
        forms = [_sql.literal(text), _sql.identifier(text), f"f({_sql.literal(text)}, [1, 2]) desc"]
        keys = chance.choices(forms, k=3)
        assert _shuffle.terms([", ".join(keys)], []) == keys


def test_a_size_is_read_or_refused():
    for chance in randoms(10):
        text = text_of([*"0159.,-e kKmMgGiIbB²٣", "inf", "9" * 400], chance, 5)
        with contextlib.suppress(BadInput):
            assert 1 << 20 <= _options.read("map", {"memory": text})["memory"] < 1 << 60
        count, power = chance.randint(2, 999), chance.randint(2, 4)
        for suffix, base in (("", 1024), ("iB", 1024), ("b", 1000)):
            typed = f"{count}{chance.choice(['', ' '])}{' kMgT'[power]}{suffix}"
            assert _options.read("map", {"memory": typed}) == {"memory": count * base**power}


def test_a_pattern_matches_on_s3_as_in_a_folder():
    paths = [
        "/".join([*folders, name])
        for depth in range(3)
        for folders in itertools.product(["a", "b", ".c"], repeat=depth)
        for name in ("a.x", ".b.x")
    ]
    for path in map(Path, paths):
        path.parent.mkdir(parents=True, exist_ok=True)
        path.touch()
    for chance in randoms():
        parts = chance.choices(["*", "**", "a", "?", ".*", "[ab]*", "*.x"], k=chance.randint(1, 4))
        for recursive in (False, True):
            globbed = glob.glob("/".join(parts), recursive=recursive)  # noqa: PTH207
            found = {path for path in paths if _files._matches(path.split("/"), parts, recursive)}
            assert found == set(paths) & set(globbed), parts


def test_a_table_is_read_whole_whatever_is_in_its_cells(value_of):
    for chance in randoms(0.1):
        names = [f"c{place}" for place in range(chance.randint(2, 4))]
        rows = [
            [str(number), *(text_of("ab ,;\"'#\né", chance, 4) for _ in names[1:])]
            for number in range(chance.randint(1, 40))
        ]
        title = [["Title"] + [""] * (len(names) - 1), [""] * len(names)] * chance.randint(0, 1)
        with Path("table.csv").open("w", newline="", encoding="utf-8") as file:
            csv.writer(file, delimiter=chance.choice(",;\t")).writerows([*title, names, *rows])
        source = _csv.CsvFiles("table.csv", None, {})
        source.survey()
        (select,) = source.selects(source.files, duckdb, Path("scratch"))
        assert list(source.types) == names, Path("table.csv").read_bytes()
        assert value_of(f"select count(*), max(c0) from ({select})") == (len(rows), len(rows) - 1)


def test_frames_of_the_bus_arrive_whole_however_they_are_cut():
    with socket.socket(socket.AF_UNIX) as listener:
        listener.bind("hub")
        listener.listen()
        with contextlib.closing(_socket.Socket("hub")) as worker, listener.accept()[0] as hub:
            for chance in randoms():
                sent = [payload_of(chance) for _ in range(chance.randint(1, 4))]
                stream, frames = b"".join(map(frame_of, enumerate(sent))), []
                while stream:
                    cut = chance.choice([1, 7, 20, 100, 5000])
                    hub.sendall(stream[:cut])
                    stream = stream[cut:]
                    worker.read(60, frames)
                assert [sender for _, sender, _, _ in frames] == list(range(len(sent)))
                received = [_payloads.decode(form, body) for _, _, form, body in frames]
                assert list(map(repr, received)) == list(map(repr, sent))


def payload_of(chance):
    arrays = [np.arange(chance.randint(0, 70), dtype=chance.choice("bif")) for _ in range(3)]
    return chance.choice([chance.randbytes(chance.randint(0, 50)), None, {"a": [1]}, arrays])


def frame_of(message):
    form, parts = _payloads.encode(message[1])
    body = b"".join(parts)
    return _socket.MESSAGE_HEADER.pack(form, 12, len(body), 1, message[0]) + body
