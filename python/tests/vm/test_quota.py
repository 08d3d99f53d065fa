"""A quota on NFS, whose client learns of a refusal only after the write has seemed to succeed."""

import re

import pytest
from guest import Guest

pytestmark = pytest.mark.slow


@pytest.mark.parametrize("resource", ["blocks", "files"])
def test_a_full_quota_refuses_a_run_and_spoils_none(guest: Guest, resource: str) -> None:
    guest.run("runyard run true; runyard run sh -c '[ $RUNYARD_ATTEMPT != 0 ]'", 1)
    before = guest.status()
    with guest.quota_used_up(resource):
        for command in [
            "resume last",
            "run true",
            "map --range 0-1 true",
            "sweep --grid x=1 echo {x}",
        ]:
            assert "quota" in guest.run(f"runyard {command}", 125)
        assert guest.status() == before
        guest.run("runyard rm $(ls $RUNYARD_HOME/runs | grep ^true)")
        assert guest.run("ls -A $RUNYARD_HOME/runs").split() == [before["id"]]
    guest.run("runyard resume last")


def test_output_outlasts_a_quota_that_is_full_for_a_while(guest: Guest) -> None:
    guest.write(
        "train.sh",
        """
        seq 1 3; await full
        seq 4 5000; echo '{"loss": 1}' >>$RUNYARD_METRICS; await freed
        seq 5001 5003""",
    )
    client = guest.start("runyard run -b slurm -j 2x1 sh train.sh")
    client.wait_for("] 3\n", 2)
    with guest.quota_used_up():
        guest.set_flag("full")
        # For longer than a lease lasts, which cannot be renewed meanwhile.
        guest.run("sleep 35")
    guest.set_flag("freed")
    printed = client.ends()
    assert ("quota" in printed, printed.count("] 4999\n")) == (True, 2), printed[-2000:]
    for rank in (0, 1):
        guest.run(f"runyard logs last --raw --rank {rank} >$FLAGS/log; seq 5003 | cmp - $FLAGS/log")
    assert guest.status()["restarts"] == 0


def test_a_run_that_fails_of_its_quota_says_so_and_resumes(guest: Guest) -> None:
    guest.write(
        "train.sh",
        """
        echo ready; await full
        dd if=/dev/zero of="$RUNYARD_OUTPUT_DIR/checkpoint" count=200 status=none""",
    )
    client = guest.start("runyard run -b slurm sh train.sh")
    client.wait_for("ready")
    with guest.quota_used_up():
        guest.set_flag("full")
        assert "Disk quota exceeded" in client.ends(1)
        status = guest.status()
        assert (status["state"], "quota" in status["advice"]) == ("failed", True)
    guest.run("runyard resume last")
    assert guest.run(f"wc -c <{status['output_dir']}/checkpoint") == "102400\n"
    assert guest.run("runyard logs last --raw --attempt 0 2>/dev/null") == "ready\n"


def test_tasks_go_on_after_the_quota_is_raised(guest: Guest) -> None:
    guest.write(
        "task.sh",
        """
        [ $1 -lt 2 ] || { echo waiting; await full; }
        seq 2000 | dd of="$RUNYARD_OUTPUT_DIR/$1" status=none && echo $1 >>$FLAGS/done""",
    )
    client = guest.start("runyard map -b slurm -j 1x1 --range 0-3 sh task.sh {}")
    client.wait_for("] waiting")
    with guest.quota_used_up():
        guest.set_flag("full")
        assert "quota" in client.ends(1, 125)
    assert "4 of 4 succeeded" in guest.run("runyard resume last")
    assert guest.run("sort $FLAGS/done").split() == ["0", "1", "2", "3"]
    assert guest.run("cat $RUNYARD_HOME/output/*/? | wc -l") == "8000\n"


def test_a_sweep_goes_on_after_the_quota_is_raised(guest: Guest) -> None:
    guest.write(
        "point.sh",
        """: >$FLAGS/started; await full; echo "{\\"loss\\": $1}" >>$RUNYARD_METRICS""",
    )
    sweep = "runyard sweep --max-parallel 1 --grid x=2,1 --best loss:min --json sh point.sh {x}"
    client = guest.start(sweep)
    guest.run("until [ -e $FLAGS/started ]; do sleep 1; done")
    with guest.quota_used_up():
        guest.set_flag("full")
        assert "quota" in client.ends(1, 125)
    # The first point has ended with no room for its metrics, so it must not be judged.
    advice = re.search("were lost.*\n.*`(runyard resume .*?)`", guest.run(sweep, 1))
    assert advice
    guest.run(advice[1])
    assert '"x":"1"' in guest.run(sweep).splitlines()[-1]
