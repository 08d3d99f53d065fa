"""An emulated terminal shows the same progress bars with runyard as without."""

import json
import re
import shutil
import subprocess
from pathlib import Path

import pytest

import runyard
from runyard import _binary

pytestmark = pytest.mark.slow
HERE = Path(__file__).parent


def bars_and_news(frame, rank):
    """That rank's rows, without what depends on the time or the terminal's width."""
    rows = (it.removeprefix(rank) for it in frame.splitlines() if it.startswith(rank))
    wanted = (it for it in rows if re.search(r"\d/\d|news|loss'", it) and "MEMBER" not in it)
    # A library's message may leave a copy of a bar behind, or of the empty one.
    wanted = (it for it in wanted if " 0/10 " not in it)
    plain = (re.sub(r"[^ -~]|\[\d\d:.*|\d:\d\d:\d\d.*|[,:] '.*| ", "", it) for it in wanted)
    return list(dict.fromkeys(plain))


@pytest.mark.parametrize(
    "name", ["tqdm", "rich", "lightning-TQDM", "lightning-Rich", "transformers"]
)
def test_a_bar_shows_as_it_does_without_runyard(name, require, monkeypatch):
    monkeypatch.setenv("HF_HUB_OFFLINE", "1")
    python = require("RUNYARD_TEST_STOCK_PYTHON")
    shutil.copy(HERE / "bars.py", ".")

    def frames(*before):
        Path("seen").unlink(missing_ok=True)
        words = [
            python,
            HERE / "screen.py",
            "5/10 .*(it/s|s/it)|steps .* 5/10",
            *before,
            python,
            "bars.py",
            name,
        ]
        return json.loads(subprocess.check_output(words, timeout=600))

    expected = [bars_and_news(it, "") for it in frames()]
    assert all(expected)
    for procs, rank in (("1", ""), ("2", "[0] ")):
        found = frames(_binary.path(), "run", "-j", procs)
        assert [bars_and_news(it, rank) for it in found] == expected, "\n\n".join(found)
    logs = runyard.Run("last").logs()
    assert "5/10" in logs
    assert "\x1b" not in logs
    if name in ("tqdm", "rich"):
        assert bars_and_news(found[1], "[1] ") == ["newsofepoch0", "newsofepoch1"], found[1]
