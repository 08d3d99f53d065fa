"""Records and output on NFS, where each host has a cache of its own."""

import json

import pytest
from guest import Guest, eventually

pytestmark = pytest.mark.slow


def test_a_gang_is_followed_resumed_and_removed(guest: Guest) -> None:
    guest.write(
        "train.sh",
        """
        echo "first $RANK"
        await seen
        echo "second $RANK" >&2
        await seen-again
        echo $RUNYARD_ATTEMPT >>"$RUNYARD_OUTPUT_DIR/attempts.$RANK"; : >$FLAGS/wrote.$RANK
        [ $RUNYARD_ATTEMPT = 0 ] || exit 0
        [ $RANK = 1 ] || await never
        await wrote.0
        echo 'bad batch' >&2; exit 3""",
    )
    client = guest.start("runyard run -b slurm -j 2x1 sh train.sh")
    client.wait_for("] first", 2)
    guest.set_flag("seen")
    client.wait_for("] second", 2)
    guest.set_flag("seen-again")
    assert "exited with status 3: bad batch" in client.ends(3)

    printed = guest.run("runyard resume last")
    assert (printed.count("] first"), printed.count("] second")) == (2, 2), printed
    status = guest.status()
    assert guest.run(f"cat {status['output_dir']}/attempts.*").split() == ["0", "1", "0", "1"]
    assert "Permission denied" in guest.as_root(f"cat {status['dir']}/secret || :", "login")
    guest.run("runyard rm --output last")
    assert guest.run("find $RUNYARD_HOME/runs $RUNYARD_HOME/output -mindepth 1") == ""


def test_a_short_run_shows_all_its_output(guest: Guest) -> None:
    client = "seq 50000 | runyard run -b slurm sh -c 'cat; echo end >&2' >$FLAGS/out"
    assert "\nend\n" in guest.run(client)
    guest.run("seq 50000 | cmp - $FLAGS/out")


def test_another_host_sees_and_cancels_a_local_run(guest: Guest) -> None:
    guest.write("train.sh", "echo ready; await never")
    client = guest.start("runyard run sh train.sh")
    client.wait_for("ready")
    assert guest.status(host="node1")["state"] == "running"
    guest.run("runyard cancel last", host="node1")
    client.ends(130)
    assert guest.status(host="node1")["state"] == "cancelled"


def test_a_record_that_another_host_deletes_ends_its_run(guest: Guest) -> None:
    guest.write("train.sh", "echo ready; await never")
    run = guest.submit("-b slurm --in-place sh train.sh")
    eventually("its worker", lambda: "ready" in guest.run(f"runyard logs {run}"))
    guest.run(f"for try in 1 2 3; do rm -rf $RUNYARD_HOME/runs/{run} || :; done")
    eventually("the job to end", lambda: not guest.run("squeue -h"))


def test_a_sweep_that_two_hosts_start_runs_each_point_once(guest: Guest) -> None:
    guest.write("point.sh", """echo $1 >>$FLAGS/ran; echo "{\\"loss\\": $1}" >>$RUNYARD_METRICS""")
    sweep = "runyard sweep -b slurm --grid x=3,1,2 --best loss:min --json sh point.sh {x}"
    # Each host then remembers that there are no runs.
    for client in [guest.start(f"runyard list; {sweep}", host) for host in ("login", "node2")]:
        assert '"x":"1"' in client.ends().splitlines()[-1]
    assert guest.run("sort $FLAGS/ran").split() == ["1", "2", "3"]


def test_a_stage_reads_what_other_nodes_have_just_written(guest: Guest) -> None:
    # Each host has looked for the files before they exist, and may remember their absence.
    guest.write(
        "make.sh",
        """
        cd "$RUNYARD_OUTPUT_DIR"; ls . 0.part 1.part 2.part 3.part >/dev/null 2>&1
        [ $1 != 3 ] || [ -e $FLAGS/mended ] || exit 1
        echo $1 >$1.part; echo $1 >>$FLAGS/ran""",
    )
    stages = {
        "make": {"command": ["sh", "make.sh", "{}"], "range": "0-3"},
        "read": {"command": ["cat", "{}"], "glob": "{output_dir}/*.part", "after": ["make"]},
    }
    guest.put("job.yaml", json.dumps({"nodes": 2, "tasks": stages}))
    assert "make/3" in guest.run("runyard run -b slurm -f job.yaml", 1)
    guest.set_flag("mended")
    assert "8 of 8 succeeded" in guest.run("runyard resume last")
    assert guest.run("sort $FLAGS/ran").split() == ["0", "1", "2", "3"]


def test_a_task_finds_a_file_that_its_node_has_missed_before(guest: Guest) -> None:
    guest.write(
        "make.sh",
        """
        cd "$RUNYARD_OUTPUT_DIR"
        : >$FLAGS/started.$1; await started.$((1 - $1))
        if [ $1 = 0 ]; then [ ! -e late ]; : >$FLAGS/looked
        else await looked; echo made >late; fi""",
    )
    guest.write(
        "read.sh",
        ': >$FLAGS/reading.$1; cat "$RUNYARD_OUTPUT_DIR/late" && await reading.$((1 - $1))',
    )
    stages = {
        "make": {"command": ["sh", "make.sh", "{}"], "range": "0-1"},
        "read": {
            "command": ["sh", "read.sh", "{}"],
            "range": "0-1",
            "after": ["make"],
            "timeout": "60s",
        },
    }
    guest.put("job.yaml", json.dumps({"nodes": 2, "procs": 1, "tasks": stages}))
    assert guest.run("runyard run -b slurm -f job.yaml").count("] made") == 2


def test_every_rank_finds_the_checkpoint_after_a_quick_restart(guest: Guest) -> None:
    guest.write(
        "train.sh",
        """
        checkpoint=$RUNYARD_OUTPUT_DIR/checkpoints/last
        [ ! -e $checkpoint ] || exec echo resumed
        [ $RUNYARD_ATTEMPT = 0 ] || exec echo started anew
        if [ $RANK = 0 ]; then
            mkdir ${checkpoint%/*}; : >$FLAGS/made; await looked; : >$checkpoint; exit 1
        fi
        await made; ls $RUNYARD_OUTPUT_DIR; [ ! -e $checkpoint ]; : >$FLAGS/looked; await never""",
    )
    printed = guest.run("runyard run -b slurm -j 2x1 --restarts 1 sh train.sh")
    assert printed.count("] resumed") == 2, printed
