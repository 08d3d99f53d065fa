"""runyard as a scheduler of TorchX's Runner."""

import os
import subprocess
import sys
from pathlib import Path

import pytest

import runyard

# TorchX's own imports warn of what Python has deprecated.
pytestmark = pytest.mark.filterwarnings("ignore::DeprecationWarning")


@pytest.fixture
def runner(monkeypatch):
    if "RUNYARD_TEST_NO_SKIPS" not in os.environ:
        pytest.importorskip("torchx")
    from torchx.runner import Runner

    monkeypatch.setenv("PATH", f"{Path(sys.executable).parent}:{os.environ['PATH']}")
    with Runner("torchx", {"runyard": runyard.torchx.create_scheduler}) as runner:
        yield runner


def shell(line, **keys):
    from torchx.specs import AppDef, Role

    return AppDef("demo", [Role("main", "", entrypoint="sh", args=["-c", line], **keys)])


def test_a_component_runs_and_its_status_logs_and_roles_come_back(runner):
    Path("train.py").write_text("import os\nprint('rank', os.environ['RANK'])\n")
    handle = runner.run_component("dist.ddp", ["-j", "2x2", "--script", "train.py"], "runyard")
    status = runner.wait(handle, wait_interval=0.05)
    assert (str(status.state), len(status.roles[0].replicas)) == ("SUCCEEDED", 2)
    assert sorted(runner.log_lines(handle, "train", 1)) == ["[0]:rank 2\n", "[1]:rank 3\n"]
    assert list(runner.log_lines(handle, "train", 0, regex="k 1")) == ["[1]:rank 1\n"]
    assert [app.app_handle for app in runner.list("runyard")] == [handle]
    assert runner.status("runyard://torchx/nothing") is None


def test_a_failure_has_its_cause_and_uses_the_retries(runner):
    app = shell("echo $TORCHX_JOB_ID; echo no data >&2; exit 3", max_retries=1)
    handle = runner.run(app, "runyard", cfg={"backend": "local_cwd", "prepend_cwd": True})
    assert (
        list(runner.log_lines(handle, "main", should_tail=True, streams="stdout"))
        == [f"{handle}\n"] * 2
    )
    status = runner.status(handle)
    assert (str(status.state), status.num_restarts) == ("FAILED", 1)
    assert status.msg == "exited with status 3: no data"


def test_a_cancel_or_the_runners_end_stops_a_local_run(runner):
    first, second = (runner.run(shell("sleep 1000"), "runyard") for _ in range(2))
    runner.cancel(first)
    assert str(runner.status(first).state) == "CANCELLED"
    assert not runner.status(second).is_terminal()
    runner.close()
    assert str(runner.status(second).state) == "CANCELLED"


def test_a_dry_run_shows_the_request_and_refuses_an_unknown_option(runner):
    shown = runner.dryrun(shell("true"), "runyard", cfg={"backend": "slurm", "time": "30"})
    assert "#SBATCH --time=30" in repr(shown)
    with pytest.raises(runyard.BadInput, match="did you mean `partition`"):
        runner.dryrun(shell("true"), "runyard", cfg={"backend": "slurm", "partiton": "a"})
    assert runyard.runs() == []


def test_installing_runyard_leaves_torchxs_schedulers_and_default_alone(runner):
    ask = "from torchx.schedulers import *; "
    ask += "print([*get_scheduler_factories()] == [*DEFAULT_SCHEDULER_MODULES])"
    assert subprocess.check_output([sys.executable, "-c", ask], text=True) == "True\n"
