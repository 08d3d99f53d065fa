"""Limits and kills on cgroup v2, in a Slurm job's groups and in one such as systemd gives."""

import pytest
from guest import Guest, eventually

pytestmark = [pytest.mark.slow, pytest.mark.parametrize("guest", ["nfs4"], indirect=True)]

GREEDY = "dd if=/dev/zero of=/dev/null bs=400M count=1"
# In decimal megabytes, since a share is rounded.
SHARES = "sh -c 'echo has $((RUNYARD_TASK_MEMORY / 1000000)) $RUNYARD_TASK_CPUS'"


def test_a_worker_that_outgrows_its_job_is_oom(guest: Guest) -> None:
    assert "out of memory" in guest.run(f"runyard run -b slurm --memory 200M {GREEDY}", 137)
    cause = guest.status()["cause"]
    assert (cause["kind"], cause["rank"]) == ("oom", 0)


def test_another_kill_is_not_oom(guest: Guest) -> None:
    guest.run("runyard run -b slurm --memory 200M sh -c 'kill -KILL $$'", 137)
    assert guest.status()["cause"]["kind"] == "signal"


@pytest.mark.parametrize("nodes", [1, 2])
def test_a_step_that_is_killed_whole_is_oom(guest: Guest, nodes: int) -> None:
    guest.write(
        "train.sh", f"echo ready; await grouped; [ $RANK = {nodes - 1} ] || await never; {GREEDY}"
    )
    client = guest.start(f"runyard run -b slurm -j {nodes}x1 --memory 200M sh train.sh")
    client.wait_for("ready", nodes)
    # The limits are on these, and a kill takes the highest group below one that has the mark.
    groups = "/sys/fs/cgroup/node?/system.slice/*.scope/job_*/step_0/user"
    guest.as_root(f"for group in {groups}; do echo 1 >$group/memory.oom.group; done")
    guest.set_flag("grouped")
    assert "out of memory" in client.ends(137)
    assert guest.status()["cause"]["kind"] == "oom"


def test_a_task_that_the_kernel_kills_is_told_from_one_that_fails(guest: Guest) -> None:
    printed = guest.run(f"runyard map -b slurm --memory 200M --range 0-0 {GREEDY}", 1)
    assert "memory" in guest.status()["tasks"]["failures"][0]["message"], printed


def test_tasks_share_the_memory_that_slurm_gives_by_default(guest: Guest) -> None:
    assert "has 268 1\n" in guest.run(f"runyard map -b slurm --range 0-0 {SHARES}")


def test_a_limit_above_the_own_group_counts(guest: Guest) -> None:
    guest.confine("memory.max", "200M")
    assert "has 209 1\n" in guest.run(f"runyard map --range 0-0 {SHARES}")
    guest.run(f"runyard run {GREEDY}", 137)
    assert guest.status()["cause"]["kind"] == "oom"


@pytest.mark.parametrize("backend", ["local", "slurm"])
def test_children_in_other_sessions_end_with_a_killed_agent(guest: Guest, backend: str) -> None:
    guest.write(
        "train.sh", "(setsid sleep 4321 &); echo ready; await seen; kill -KILL $PPID; await never"
    )
    client = guest.start(f"runyard run -b {backend} sh train.sh")
    client.wait_for("ready")
    eventually("the child", lambda: guest.as_root("pgrep -fx 'sleep 4321' || :"))
    guest.set_flag("seen")
    client.ends(125)
    assert guest.as_root("pgrep -fx 'sleep 4321' || :") == ""
