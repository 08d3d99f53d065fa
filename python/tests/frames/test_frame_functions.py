"""A function has the variables of the moment of its step, and no memory of other computations."""

import calendar
import contextlib
import decimal
import importlib
import os
import random
import subprocess
import sys
import threading
import uuid
from pathlib import Path

import duckdb
import numpy as np
import pandas as pd
import pyarrow as pa
import pytest

from runyard import BadInput
from runyard.data import StepFailed, init, udf
from runyard.data._function import Function


def test_a_step_has_the_variables_of_its_moment(sp):
    settings = {}

    class Mark:
        def __call__(self, table):
            return table.append_column(name * 2, pa.array([name]))

    frame = sp.from_items([{"a": " 1", "b": " 2"}])
    for name in "ab":
        settings["end"] = name.upper()
        frame = frame.map(lambda row: {**row, name: row[name].strip() + settings["end"]})  # noqa: B023
        frame = frame.map_batches(Mark, batch_size=1)
    assert frame.take_all() == [{"a": "1A", "b": "2B", "aa": "a", "bb": "b"}]


def test_a_variable_may_be_defined_after_the_step(sp):
    names = {"__name__": "__main__"}
    exec("def scaled(value): return value * factor + offset", names)
    scaled, frames = names["scaled"], []
    for names["offset"] in (1, 2):
        frames.append(sp.from_items([1]).map(lambda row: {"v": later(scaled(row["item"]))}))

    def later(value):
        return -value

    names["factor"] = 10
    assert [frame.take_all() for frame in frames] == [[{"v": -11}], [{"v": -12}]]


def test_steps_share_the_bytes_of_a_large_object():
    weights = np.arange(1 << 18)
    functions = [Function(lambda row, n=n: weights[n]) for n in range(3)]
    for function in functions:
        function.capture(with_fingerprint=False)
    parts = {id(part): len(part) for it in functions for part in it.pickled()[0]}
    assert weights.nbytes < sum(parts.values()) < 1.1 * weights.nbytes


def unseen():
    seen = set()
    return lambda row: row["item"] not in seen and not seen.add(row["item"])


def test_a_function_remembers_no_rows_of_another_step(sp):
    class Unseen:
        def __init__(self):
            self.test = unseen()

        def __call__(self, table):
            return table.filter([self.test(row) for row in table.to_pylist()])

    frame, test = sp.from_items([1, 1, 2]), unseen()
    in_sql = udf(["bigint"], "boolean", name="unseen")(lambda item: test({"item": item}))
    for _ in range(3):
        assert frame.filter(unseen()).filter(unseen()).count() == 2
        assert frame.map_batches(Unseen).count() == 2
        assert frame.filter("unseen(item)", udfs=[in_sql]).count() == 2


@pytest.mark.parametrize("partitions", [1, 4])
def test_rows_that_are_computed_again_for_a_wider_type_are_not_remembered(sp, partitions):
    def late(row):
        return {**row, "w": "x" if row["item"] > 30 else None}

    frame = sp.from_items(range(40)).repartition(partitions)
    assert frame.filter(unseen()).map(late, streaming_batch_size=4).map("*").count() == 40


@pytest.mark.parametrize("partitions", [1, 2])
def test_columns_that_never_settle_are_refused(sp, partitions):
    frame = sp.from_items([0, 1]).repartition(partitions)
    with pytest.raises(StepFailed, match=r"other columns or types each time.*\n.*schema="):
        frame.map(lambda row: {uuid.uuid4().hex: 1}, streaming_batch_size=1).count()


def test_each_batch_may_add_a_column(sp):
    frame = sp.from_items(range(12)).map(lambda row: {f"k{row['item']}": 1}, streaming_batch_size=1)
    assert frame.to_arrow().shape == (12, 12)


@pytest.mark.parametrize("partitions", [1, 4])
def test_the_first_rows_have_the_types_of_all(sp, partitions):
    def widening():
        def late(row):
            return {"v": 0.5, "w": "x"} if row["item"] == 39 else {"v": row["item"]}

        return sp.from_items(range(40)).repartition(partitions).map(late, streaming_batch_size=4)

    held, first = widening(), {"v": "0.0", "w": None}
    assert held.map("v::varchar as v, w").take(1) == [first]
    assert widening().map("v::varchar as v, w").take(1) == [first]
    assert widening().limit(2).to_arrow() == held.to_arrow().slice(0, 2)
    assert widening().limit(0).to_arrow().schema == held.to_arrow().schema
    cut = sp.partial_sql("select typeof(v) as v from {0} limit 1", widening())
    assert cut.take_all() == [{"v": "DOUBLE"}] * partitions


def test_the_first_rows_of_a_pivot_have_all_its_columns(sp):
    frame = sp.from_items([{"k": 1, "c": c} for c in "ab"]).repartition(2)
    pivot = sp.partial_sql("pivot {0} on c using count(*) group by k", frame)
    assert pivot.take(1) == [{"k": 1, "a": 1, "b": None}]


REMEMBERING = """
import random
seen, factor, generator = set(), 1, random.Random(0)
class Limits:
    least = 0
def is_large(row):
    return row["item"] * factor >= Limits.least
def read(path):
    scale(int(open(path).read()))
def unseen(row):
    return row["item"] not in seen and not seen.add(row["item"])
def scale(by):
    global factor
    factor = by
"""


@pytest.fixture
def remembering(project, monkeypatch):
    Path("remembering.py").write_text(REMEMBERING)
    monkeypatch.syspath_prepend(project)
    yield importlib.import_module("remembering")
    del sys.modules["remembering"]


def test_a_module_remembers_no_rows_that_are_computed_again(remembering, project):
    def imports(row):
        import remembering

        return remembering.unseen(row)

    def late(row):
        return {"item": row["item"] * remembering.factor, "w": "x" if row["item"] > 6 else None}

    def fails_once(row):
        if row["item"] == 6 and not (project / "failed").exists():
            (project / "failed").touch()
            raise KeyError
        return True

    with init(max_workers=1, retries=1, initializer=remembering.scale, initargs=[2]) as sp:
        frame = sp.from_items([*range(8)] * 2).repartition(2)
        assert frame.filter(remembering.unseen).take(1) == [{"item": 0}]
        assert frame.filter(imports).filter(fails_once).count() == 8
        rows = frame.filter(remembering.unseen).map(late, streaming_batch_size=4).take_all()
        assert [row["item"] for row in rows[:8]] == list(range(0, 16, 2))


def test_a_function_sees_what_the_script_has_set_in_a_module(remembering):
    with init(max_workers=1) as sp:
        frame = sp.from_items(range(10)).repartition(2)
        remembering.factor = 2
        frame = frame.map(lambda row: {"item": row["item"] * remembering.factor})
        remembering.factor, remembering.Limits.least = 1, 12
        frame = frame.filter(remembering.is_large)
        remembering.Limits.least = 0
        frame = frame.map(lambda row: {**row, "x": remembering.generator.random()})
        table = frame.to_arrow()
        assert table["item"].to_pylist() == [12, 14, 16, 18]
        assert table["x"][0].as_py() != random.Random(0).random()
        remembering.factor = threading.Lock()
        with pytest.raises(BadInput, match=r"remembering\.factor, which the script has changed"):
            frame.filter(remembering.is_large)


INSTALLED = """
import threading, time, types
began, limit, _options, _lock, _is_open = time.time(), 1, {"case": "lower"}, None, False
config = types.SimpleNamespace(end="")
def use(case): _options["case"] = case
def show(text, options=_options):
    global _lock, _is_open
    if not _is_open: _lock, _is_open = threading.Lock(), True
    with _lock: return getattr(text[:limit], options["case"])() + config.end
"""


def test_a_function_sees_what_the_script_has_set_in_an_installed_package(project, monkeypatch):
    (project / "site-packages").mkdir()
    Path("site-packages/shown.py").write_text(INSTALLED)
    monkeypatch.syspath_prepend(project / "site-packages")
    monkeypatch.setenv("PYTHONPATH", str(project / "site-packages"), prepend=os.pathsep)
    shown = importlib.import_module("shown")
    with init(max_workers=1) as sp:
        assert shown.show("Ab") == "a"
        frame = sp.from_items(["Abc"]).map(lambda row: {**row, "a": shown.show(row["item"])})
        shown.use("upper")
        shown.limit, shown.config.end = 2, "!"
        frame = frame.map(lambda row: {**row, "b": shown.show(row["item"])})
        assert frame.take_all() == [{"item": "Abc", "a": "a", "b": "AB!"}]
        shown.limit = [threading.Lock()]
        with pytest.raises(BadInput, match=r"shown\.limit, which the script has changed"):
            frame.filter(shown.show)
    del sys.modules["shown"]


def test_a_function_has_the_settings_of_common_libraries_and_leaves_none_behind(sp):
    def third(_):
        array = np.array([1 / 3])
        return f"{decimal.Decimal(1) / 3} {array} {pd.get_option('compute.use_numexpr')}"

    items, plain = sp.from_items(range(4)).repartition(2), third(0)
    with decimal.localcontext() as context, np.printoptions(precision=2):
        context.prec = 3
        with pd.option_context("compute.use_numexpr", False):
            mapped = items.map(lambda row: {"text": third(row)})
            in_sql = items.map("third(item) as text", udfs=[udf(["BIGINT"], "VARCHAR")(third)])
    assert mapped.take_all() == in_sql.take_all() == [{"text": "0.333 [0.33] False"}] * 4
    assert items.map(lambda row: {"text": third(row)}).take_all() == [{"text": plain}] * 4


SETTING = """
import calendar, csv, mimetypes as types
import runyard.data
import own_settings

def prepare(day, unused=False):
    if unused:
        calendar.setfirstweekday(1)
    else:
        calendar.setfirstweekday(day)

def main():
    csv.register_dialect("bars", delimiter="|")
    prepare(calendar.SUNDAY)
    if __name__ != "__main__":
        calendar.setfirstweekday(2)
    with runyard.data.init(max_workers=1) as sp:
        items = sp.from_items([1, 2]).repartition(2)
        print(items.map(lambda row: {"seen": [
            str(calendar.firstweekday()), csv.get_dialect("bars").delimiter, *types.knownfiles
        ]}).take_all())
        calendar.setfirstweekday(3)

main()
"""


def test_a_function_has_any_setting_that_the_script_has_made_on_a_library(project):
    Path("own_settings.py").write_text("import mimetypes\nmimetypes.knownfiles = ['mine']")
    Path("script.py").write_text(SETTING)
    printed = subprocess.check_output([sys.executable, "script.py"], text=True)
    assert printed == f"{[{'seen': ['6', '|', 'mine']}] * 2}\n"


OTHER_SETTINGS = """
import first, mimetypes, sys, warnings
import pandas as pd
import runyard.data

warnings.simplefilter("error", UserWarning)
sys.setrecursionlimit(5000)
mimetypes.add_type("text/x-own", ".own")
pd.set_option("display.max_colwidth", None)

@pd.api.extensions.register_series_accessor("own")
class Own:
    def __init__(self, series):
        self.total = series.sum()

def look(row):
    try:
        warnings.warn("no")
    except UserWarning:
        kind, width = mimetypes.guess_type("a.own")[0], pd.get_option("display.max_colwidth")
        seen = first.IS_FIRST, sys.getrecursionlimit(), kind, width, pd.Series([1, 2]).own.total
        return {"seen": " ".join(map(str, seen))}

with runyard.data.init(max_workers=1) as sp:
    print(sp.from_items([1]).map(look).take_all())
"""


def test_a_function_has_the_scripts_filters_registrations_and_order_of_imports(
    project, monkeypatch
):
    (installed := project.parent / "site-packages").mkdir()
    (installed / "first.py").write_text("import sys\nIS_FIRST = 'pyarrow' not in sys.modules")
    monkeypatch.setenv("PYTHONPATH", f"{installed}:{os.environ.get('PYTHONPATH', '')}".rstrip(":"))
    Path("script.py").write_text(OTHER_SETTINGS)
    printed = subprocess.check_output([sys.executable, "script.py"], text=True)
    assert printed == "[{'seen': 'True 5000 text/x-own None 3'}]\n"


CONNECTION_SETTINGS = """
import duckdb, functools, sys, urllib.parse as urls
import runyard.data

connection = duckdb.default_connection()
connection.execute("SET integer_division = true")
duckdb.default_connection().execute("select 1").execute("SET VARIABLE mark = 'a;b'")
ORDER = "select 1; -- Largest first.\\n SET default_order = 'desc'"
duckdb.execute(ORDER).fetchall()
duckdb.sql("create macro round(x) as floor(x)")
duckdb.connect().execute("SET integer_division = false")
urls.uses_relative.append("s3")
urls.uses_netloc.append("s3")
sys.set_int_max_str_digits(700)

@functools.cache
def query():
    return "select 7 / 2, round(2.7)::int, getvariable('mark'), range from range(2) order by 4"

@functools.singledispatch
def look(row):
    rows = duckdb.sql(query()).fetchall()
    return {"seen": str([rows[0], urls.urljoin("s3://b/a", "c"), sys.get_int_max_str_digits()])}

with runyard.data.init(max_workers=1) as sp:
    print(sp.from_items([1]).map(look).take_all()[0]["seen"])
    duckdb.cursor().execute("SET default_order = 'asc'")
    try:
        sp.from_items([1]).map(look)
    except runyard.BadInput as error:
        print("cannot repeat `duckdb.cursor()" in str(error))
"""


def test_a_function_has_the_default_connections_settings_and_pythons_lists(project):
    Path("script.py").write_text(CONNECTION_SETTINGS)
    printed = subprocess.check_output([sys.executable, "script.py"], text=True)
    assert printed == "[(3, 2, 'a;b', 1), 's3://b/c', 700]\nTrue\n"


def test_a_setting_that_cannot_be_repeated_is_refused_where_it_matters(sp):
    def with_its_own(_):
        calendar.setfirstweekday(0)
        return calendar.firstweekday() == 0

    items = sp.from_items([1])
    calendar.setfirstweekday(random.choice([0]))
    assert items.filter(lambda row: True).filter(with_its_own).count() == 1
    with pytest.raises(BadInput, match=r"cannot repeat `calendar.setfirstweekday\(random"):
        items.filter(lambda row: calendar.firstweekday())


def test_a_call_that_may_be_a_setting_is_refused_until_it_is_settled(sp):
    def order(_):
        return {"order": duckdb.sql("select current_setting('default_order')").fetchall()[0][0]}

    items = sp.from_items([1])
    try:
        duckdb.sql("SET default_order = 'DESC'")
        assert items.map(order).take_all() == [{"order": "DESC"}]
    finally:
        duckdb.sql("RESET default_order")
    _ = duckdb.interrupt()
    assert items.filter(lambda row: duckdb.__version__ > "").count() == 1
    duckdb.interrupt()
    with pytest.raises(BadInput, match=r"`duckdb.interrupt\(\)` may change a setting"):
        items.filter(lambda row: duckdb.__version__ > "")


def test_a_function_sees_the_environment_and_the_folder_of_its_moment(sp, monkeypatch, project):
    def add(row):
        return {"item": row["item"] + os.environ.get("MARK", "-") + Path("mark").read_text()}

    frame = sp.from_items([""])
    for name in "ab":
        (project / name).mkdir()
        monkeypatch.chdir(project / name)
        Path("mark").write_text(name)
        monkeypatch.setenv("MARK", name.upper())
        frame = frame.map(add)
    monkeypatch.delenv("MARK")
    assert frame.map(add).take_all() == [{"item": "AaBb-b"}]
    Path("marks.csv").write_text("mark\nb\n")
    assert sp.partial_sql("from 'marks.csv'").take_all() == [{"mark": "b"}]


def test_a_resumed_job_reuses_nothing_that_its_initializer_would_change(remembering, project):
    def factor(name, text):
        (project / name).write_text(text)
        given = [str(project / name)]
        sp = init(job_name="job", max_workers=1, initializer=remembering.read, initargs=given)
        with contextlib.suppress(KeyError), sp:
            frame = sp.from_items([1]).map(lambda row: {"v": remembering.factor})
            (row,) = frame.take_all()
            raise KeyError
        return row["v"]

    assert [factor("a", "2"), factor("b", "3"), factor("b", "4")] == [2, 3, 4]


@pytest.mark.parametrize("make", [np.random.default_rng, np.random.RandomState, random.Random])
def test_no_partition_or_step_repeats_the_draws_of_another(sp, make):
    generator = make()

    def draw(row):
        return {"item": [*row["item"], generator.random()]}

    rows = sp.from_items([[0.5]] * 8).repartition(4).map(draw).map(draw).take_all()
    assert len({it for row in rows for it in row["item"][1:]}) == 16


def test_a_partitions_draws_do_not_depend_on_its_worker():
    generator = random.Random(0)
    function = Function(lambda: generator.random())
    function.capture(with_fingerprint=False)
    first = {it: function.load("one", "step", it)() for it in (0, 1)}
    assert {it: function.load("two", "step", it)() for it in (1, 0)} == first


def test_a_function_that_uses_a_module_fails_as_any_other(remembering):
    with init(max_workers=1) as sp:
        frame = sp.from_items([{"other": 1}])
        with pytest.raises(StepFailed, match=r"filter at .* KeyError: 'item'") as failure:
            frame.filter(remembering.unseen).count()
        assert "remembering.py" in str(failure.value.__cause__)
        with pytest.raises(StepFailed, match="SIGTERM"):
            frame.filter(lambda _: os.kill(os.getpid(), 15 * remembering.factor)).count()


def test_rows_of_a_failed_attempt_are_not_remembered(project):
    test = unseen()

    def fails_once(row):
        is_new = test(row)
        if not (project / str(row["part"])).exists():
            (project / str(row["part"])).touch()
            raise KeyError
        return is_new

    with init(max_workers=1, retries=1) as sp:
        frame = sp.from_items([{"item": 0, "part": part} for part in range(3)]).repartition(3)
        assert frame.filter(fails_once).count() >= 1


@pytest.mark.parametrize(
    ("function", "is_apart"),
    [(lambda row: np.sqrt(uuid.uuid4().int), False), (pa.table, False), (pytest.approx, True)],
)
def test_only_modules_that_may_remember_cost_a_process(function, is_apart):
    function = Function(function)
    function.capture(with_fingerprint=False)
    assert function.uses_modules == is_apart
