"""How a resumed script's calls of Lightning's `fit` are told apart."""

import subprocess
import sys
from pathlib import Path

import pytest

STARTUP = Path(__file__).parents[1] / "startup"
SCRIPT = """
import sys, time, types
sys.path.append(sys.argv[1])
import _runyard_lightning as hooks

cut, *skipped = sys.argv[2:]
before = []

def fit(**attributes):
    fold = str(FOLD[0])
    if fold in skipped:
        return
    model = types.SimpleNamespace(began=time.time(), **attributes)
    identity = hooks.identify("root", model, None)
    notes = hooks.Notes("notes/fits.json", identity, before, attributes.get("is_sequel", False))
    before.append(identity)
    print(notes.own.path or "-")
    if fold == cut:
        notes.save(fold)
        sys.exit()
    notes.finish(any(map(hooks._is_in_loop, hooks._users_frames())))
    if cut == fold + "+":
        sys.exit()

FOLD = [0]
def folds():
    for FOLD[0] in range(3):
        yield FOLD[0]
"""
DISTINCT = [
    "for fold in folds(): fit()",
    "for config in (types.SimpleNamespace(fold=it) for it in folds()): fit()",
    "list(map(lambda fold: fit(), folds()))",
    "left = folds()\nwhile next(left, None) is not None: fit(fold=FOLD[0])",
]
ALIKE = "left = folds()\nwhile next(left, None) is not None: fit()"


@pytest.fixture
def attempt(tmp_path):
    def run(loop, cut, *skipped):
        """Returns whose checkpoint each fit has loaded, and keeps stderr."""
        (tmp_path / "folds.py").write_text(SCRIPT + loop)
        command = [sys.executable, "-B", tmp_path / "folds.py", STARTUP, cut, *skipped]
        done = subprocess.run(command, text=True, capture_output=True, cwd=tmp_path, check=True)
        run.errors = done.stderr
        return "".join(done.stdout.split())

    return run


@pytest.mark.parametrize("loop", DISTINCT)
def test_a_script_that_skips_finished_folds_resumes_the_right_one(attempt, loop):
    assert attempt(loop, "1") == "--"
    assert attempt(loop, "none", "0") == "1-"


@pytest.mark.parametrize("loop", DISTINCT)
def test_a_script_that_skips_nothing_keeps_each_folds_checkpoint(attempt, loop):
    assert [attempt(loop, cut) for cut in "01022"] == ["-", "0-", "0", "01-", "012"]


def test_order_alone_loads_no_checkpoint(attempt):
    assert attempt(ALIKE, "0") == "-"
    assert attempt(ALIKE, "1") == "0-"
    assert "may never end" in attempt.errors
    assert attempt(ALIKE, "1", "0") == "-"
    assert attempt(ALIKE, "none", "0") == "1-"


def test_a_finished_folds_checkpoint_is_not_left_to_the_next(attempt):
    assert attempt(ALIKE, "0") == "-"
    assert attempt(ALIKE, "0+") == "0"
    assert attempt(ALIKE, "none", "0") == "--"


def test_a_lone_fit_keeps_its_checkpoint_for_a_failure_after_it(attempt):
    script = "try: import absent\nexcept ImportError: pass\n" + "fit()\n" + "FOLD[0] += 1\n" * 9
    assert [attempt(script, cut) for cut in ("0", "0+", "none")] == ["-", "0", "0"]


def test_a_later_fit_of_the_same_model_loses_its_checkpoint_to_an_earlier_one(attempt):
    loop = "for fold in folds(): fit(is_sequel=fold > 0)"
    assert [attempt(loop, cut) for cut in "10"] == ["--", "-"]
    assert "will start afresh" in attempt.errors
    assert attempt(loop, "none") == "0--"
