"""How a resumed script's calls of Lightning's `fit` are told apart."""

import subprocess
import sys
from pathlib import Path

STARTUP = Path(__file__).parents[1] / "startup"
SCRIPT = """
import sys
sys.path.append(sys.argv[1])
from _runyard_lightning import place_in_script

def fit():
    print(place_in_script())

def main():
    for fold, (rate, rows) in enumerate([(0.1, object()), (0.1, object()), (0.1, object())]):
        if str(fold) not in sys.argv[2:]:
            fit()

main()
fit()  # all folds
"""


def test_a_script_that_skips_finished_folds_gives_each_its_own_place(tmp_path):
    (tmp_path / "folds.py").write_text(SCRIPT)

    def places(*skipped):
        command = [sys.executable, "-B", tmp_path / "folds.py", STARTUP, *skipped]
        return subprocess.check_output(command, text=True).splitlines()

    every = places()
    assert len(set(every)) == 4
    assert places("0") == every[1:]
