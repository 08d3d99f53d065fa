"""What the start-up modules conclude about a program."""

import importlib
import subprocess
import sys
import threading
from pathlib import Path

import pytest


@pytest.fixture(autouse=True)
def startup(monkeypatch):
    monkeypatch.syspath_prepend(Path(__file__).parents[1] / "startup")


@pytest.mark.parametrize(
    ("code", "is_set"),
    [
        ("out = os.environ['MODE']", False),
        ("out = os.environ.get('MODE', 'a') + os.getenv('MODE')", False),
        ("if 'MODE' in os.environ: pass", False),
        ("os.environ['OTHER'] = os.environ['MODE']", False),
        ("os.environ['MODE'] = os.environ.get('MODE', 'a')", True),
        ("os.environ['MODE'] += 'a'", True),
        ("os.environ['MODE'], n = 'a', 1", True),
        ("n, os.environ['MODE'] = 1, 'a'", True),
        ("os.environ.update(MODE='a')", True),
        ("del os.environ['MODE']", True),
    ],
)
def test_to_read_a_variable_is_not_to_set_it(tmp_path, code, is_set):
    (tmp_path / "a.py").write_text(code)
    prelude = importlib.import_module("_runyard_forks")._Prelude(str(tmp_path), "torch")
    prelude.read(str(tmp_path / "a.py"))
    assert (("a.py", "MODE") in prelude.variables) == is_set


def test_the_work_of_a_shells_child_is_seen():
    pauses = importlib.import_module("_runyard_pauses")
    busy = "import time\nwhile time.process_time() < 0.2: pass\nprint(flush=True)\ninput()"
    task = f"/proc/self/task/{threading.get_native_id()}"
    before = pauses._ticks_below(task)
    command = ["sh", "-c", '"$0" -c "$1"; true', sys.executable, busy]
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE) as child:
        child.stdout.readline()
        ticks = pauses._ticks_below(task) - before
        child.communicate(b"\n")
    assert ticks >= pauses.BUSY_TICKS
