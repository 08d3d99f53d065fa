"""A fit that is cut short ends with the result of one that is not."""

import shutil
from pathlib import Path

import pytest

# Five steps at each of the rates 16, 8, 4 and 2.
RESULTS = [
    "fold 0 has seen [20, 0, 0] and weighs -150.0",
    "fold 1 has seen [0, 20, 0] and weighs -150.0",
    "fold 2 has seen [0, 0, 20] and weighs -150.0",
]


@pytest.mark.slow
@pytest.mark.parametrize(
    ("line", "starts"),
    [
        ("folds.py epochs 0:9 0:19", [[0, 10]]),
        ("folds.py steps 0:9 0:19", [[0, 10]]),
        ("folds.py skips 1:7", [[0], [0, 8], [0]]),
        ("folds.py repeats 0:12 1:7 0:16", [[0, 13, 13, 17], [0, 8], [0]]),
        ("-j 2 folds.py ranks 0:2,1:6", [[0, 3], [0, 7]]),
    ],
)
def test_each_fit_goes_on_from_its_own_checkpoint(require, project, command, line, starts):
    shutil.copy(Path(__file__).with_name("folds.py"), project)
    python = require("RUNYARD_TEST_TORCH_PYTHON")
    lines = command("run", "--signal", "USR1", *line.split(), python=python).ends()
    assert sorted({it for it in lines if "has seen" in it}) == RESULTS[: len(starts)]
    expected = [f"fold {n} starts at {step}" for n, steps in enumerate(starts) for step in steps]
    assert [it for it in lines if "starts" in it] == sorted(expected)
