"""Lightning saves when a run is asked to, and goes on from there."""

import os
import re
import shutil
import signal
import subprocess
import time
from pathlib import Path

import pytest

import runyard

ENDING = ["has validated 200 at 200", "has validated 200 at 400", "tests after 400 steps"]


@pytest.fixture
def fit(require, project, command):
    shutil.copy(Path(__file__).with_name("fit.py"), project)
    python = require("RUNYARD_TEST_TORCH_PYTHON")
    return lambda line, crawls: command(*line.split(), python=python, CRAWLS=crawls)


def follow(running, interrupt):
    """Interrupts each attempt that crawls. No step may be lost or made twice."""
    lines = []
    for line in running.stdout:
        lines.append(re.sub(r"^\[\d+\] ", "", line.strip()))
        if lines[-1] == "crawls":
            interrupt(runyard.runs()[0])
    running.ends()
    saved = re.findall(r"saved step (\d+) in .*/hpc_ckpt_\d+\.ckpt", running.errors)
    starts = [line.split()[-1] for line in lines if line.startswith("starts")]
    assert starts == ["0", *saved], running.errors
    assert len(saved) == lines.count("crawls") > 0
    assert [line for line in lines if line.startswith(("has", "tests"))] == ENDING
    assert not runyard.runs()[0].warnings


def slurm(*words):
    return subprocess.check_output(words, text=True).strip()


def hurry(job):
    """Slurm holds a requeued job back for two minutes."""
    wait = "until squeue -hj $0 -t PD | grep -q .; do sleep 1; done"
    slurm("sh", "-c", f"{wait}; scontrol update JobId=$0 StartTime=now", job)


def test_it_saves_on_the_runs_signal(fit):
    running = fit("run --signal USR1 fit.py 1 1", "training")
    follow(running, lambda run: os.kill(int(run.backend_id), signal.SIGUSR1))
    assert not list(Path().glob("*.ckpt"))


@pytest.mark.slow
@pytest.mark.parametrize("flags", ["-j 2", "--runtime plain"])
def test_several_ranks_save_in_training_and_in_validation(fit, flags):
    running = fit(f"run --signal USR1 {flags} fit.py 1 2", "training validation")
    follow(running, lambda run: os.kill(int(run.backend_id), signal.SIGUSR1))


@pytest.mark.slow
def test_a_stray_sigterm_is_no_success(fit):
    Path("start.sh").write_text("echo $$; exec python fit.py 1 1")
    running = fit("run sh start.sh", "training")
    pid = int(running.stdout.readline())
    next(line for line in running.stdout if "crawls" in line)
    os.kill(pid, signal.SIGTERM)
    running.ends(143)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("flags", "how"),
    [
        ("--signal USR1 fit.py 1 1", "signal"),
        ("--signal USR1 -j 2x1 fit.py 2 1 SLURMEnvironment", "signal"),
        ("--signal USR1 -j 2x1 fit.py 2 1", "requeue"),
        (
            "--signal USR1 -j 1x2 --memory 4G -o partition=scavenge -e LOADERS=1 fit.py 1 2",
            "preempt",
        ),
        ("--allocation-time 2m --grace 50s --signal USR1 -j 1x2 fit.py 1 2", "time"),
    ],
)
def test_on_slurm_it_is_requeued_once(fit, require, flags, how):
    require("RUNYARD_TEST_SLURM")

    def interrupt(run):
        if how == "signal":
            slurm("scancel", "--signal=USR1", run.backend_id)
        elif how == "requeue":
            slurm("scontrol", "requeue", run.backend_id)
        elif how == "preempt":
            node = slurm("squeue", "-hj", run.backend_id, "-o", "%N")
            slurm("srun", "-p", "urgent", "-w", node, "--exclusive", "true")
        hurry(run.backend_id)

    follow(fit(f"run -b slurm {flags}", "training"), interrupt)
    assert " Restarts=1 " in slurm("scontrol", "show", "job", runyard.runs()[0].backend_id)


@pytest.mark.slow
def test_the_last_point_of_an_array_is_requeued_alone(fit, require):
    require("RUNYARD_TEST_SLURM")
    sweep = "sweep -b slurm -d --signal USR1 --grid n=1,2 -e N={n} fit.py 1 1 SLURMEnvironment"
    fit(sweep, "training").ends()
    first, last = sorted(runyard.runs(), key=lambda run: run.backend_id)
    while "crawls" not in runyard.Run(last.id).logs():
        time.sleep(1)
    slurm("scancel", "--signal=USR1", last.backend_id)
    hurry(last.backend_id)
    assert runyard.Run(last.id).wait().state == "succeeded"
    assert ENDING[-1] in runyard.Run(last.id).logs()
    assert runyard.Run(first.id).logs().count("starts at") == 1
