"""A CSV file as people save it gives the clean file's rows, or a message whose advice works."""

import datetime
import gzip
from pathlib import Path

import pytest

from runyard import BadInput

ROWS = [{"id": 1, "path": "a.wav", "label": "cat"}, {"id": 2, "path": "b.wav", "label": "dog"}]
TABLE = "id,path,label\n1,a.wav,cat\n2,b.wav,dog\n"


def saved(text, name="table.csv"):
    Path(name).write_bytes(gzip.compress(text.encode()) if name.endswith(".gz") else text.encode())
    return name


@pytest.mark.parametrize(
    "text",
    [
        "Clips of May,,\n,,\n" + TABLE,
        "Clips of May,,\n" + TABLE,
        "Clips of May\n\n" + TABLE,
        "\n,Clips of May,\n\nExported today,,\n\n" + TABLE,
        "# Exported: May 3, 2024\n# By: Ada\n" + TABLE,
        "\ufeff" + ("Clips,,\n,,\n" + TABLE).replace("\n", "\r\n").replace(",", ";"),
        "sep=;\n" + TABLE.replace(",", ";"),
    ],
)
def test_what_stands_above_the_table_is_left_out(sp, text):
    assert sp.read_csv(saved(text)).take_all() == ROWS


def test_each_file_has_its_own_title(sp):
    saved("Clips,,\n,,\n" + TABLE, "a.csv.gz")
    saved("label,path,id\nowl,c.wav,2.5\n", "b.csv")
    rows = sp.read_csv(".").repartition(2).take_all()
    assert rows == [*ROWS, {"id": 2.5, "path": "c.wav", "label": "owl"}]


def test_an_empty_cell_in_the_first_line_is_not_always_a_title(sp):
    def read(text):
        return [list(row.values()) for row in sp.read_csv(saved(text)).take_all()]

    assert read(",path\nx,a.wav\n") == [["x", "a.wav"]]
    assert read("path,label,\na.wav,cat,\n") == [["a.wav", "cat", None]]
    assert read("#,path\nx,a.wav\n") == [["x", "a.wav"]]
    assert read("1,,\n2,3,4\n") == [[1, None, None], [2, 3, 4]]


@pytest.mark.parametrize(
    ("text", "message", "advice"),
    [
        ("Clip,,Sound\n" + TABLE, r"csv:1 leaves a column without a name\n.*skip=1 ", {"skip": 1}),
        ("By,Ada\n" + TABLE, r"csv:1 has 2 cell\(s\), and line 2 has 3\n.*skip=1 ", {"skip": 1}),
        (
            TABLE.replace("\n2", "\n  \n2"),
            r"(?s)table.csv.*Line: 3.*ignore_errors",
            {"ignore_errors": True},
        ),
        ("# By Ada, May 3, 2024\n" + TABLE, "csv:1 may be a header or a", {"comment": "#"}),
        (TABLE + "# The end\n", "Line: 4", {"comment": "#"}),
        (TABLE + ",,\n", "csv:4 has only empty cells", {"skip_empty_rows": True}),
        (TABLE.replace("\n", "\r\n", 1), "two kinds of line end", {"strict_mode": False}),
    ],
)
def test_a_doubtful_layout_is_refused_with_the_fix(sp, text, message, advice):
    with pytest.raises(BadInput, match=message):
        sp.read_csv(saved(text)).count()
    assert sp.read_csv("table.csv", **advice).take_all() == ROWS


def test_sentences_lose_nothing_to_their_commas_and_apostrophes(sp):
    rows = sp.read_csv(saved("id,text\n1,'tis\n2,so'\n")).take_all()
    assert rows == [{"id": 1, "text": "'tis"}, {"id": 2, "text": "so'"}]
    with pytest.raises(BadInput, match="for a single column, give a delim"):
        sp.read_csv(saved("text\nHello, world\nGood, bye\n")).count()
    assert sp.read_csv("table.csv", delim="\t").take(1) == [{"text": "Hello, world"}]


def test_the_order_of_day_and_month_is_not_guessed(sp):
    for time, option in (("", "dateformat"), (" 10:30:00", "timestampformat")):
        with pytest.raises(BadInput, match=f"day or the month first\n.*{option}='%./%./%Y"):
            sp.read_csv(saved(f"day,n\n01/02/2024{time},1\n")).count()
    with pytest.raises(BadInput, match="day or the month first"):
        sp.read_csv(saved("01/02/2024,1\n"), {"day": "date", "n": "int"}).count()
    first = {"day": datetime.date(2024, 1, 2), "n": 1}
    assert sp.read_csv(saved("day,n\n01/02/2024,1\n"), dateformat="%m/%d/%Y").take(1) == [first]
    assert sp.read_csv(saved("day,n\n01/02/2024,1\n01/31/2024,2\n")).take(1) == [first]
