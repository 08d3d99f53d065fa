"""Damages the files of work that was cut short, one at a time, as a crash of the machine can.

RUNYARD_TEST_DAMAGES is how many are drawn for each workload, beside those that are always tried.
With 200, every kind of file meets every damage.
"""

import os
import random
import re
import shutil
import subprocess
from pathlib import Path

import pytest
from workloads import PATIENCE, WORKLOADS

import runyard
from runyard import _binary

DRAWN = int(os.environ.get("RUNYARD_TEST_DAMAGES", "1"))
SEED = os.environ.get("RUNYARD_TEST_SEED", "0")
DAMAGES = {
    "emptied": lambda file, _: os.truncate(file, 0),
    "cut": lambda file, rng: os.truncate(file, rng.randint(0, max(0, file.stat().st_size - 1))),
    "zeroed": lambda file, _: file.write_bytes(bytes(file.stat().st_size)),
    "removed": lambda file, _: file.unlink(),
    "read-only": lambda file, _: file.chmod(0o500),
}
ALWAYS = {
    "gang": [("runs/*/secret", "emptied"), ("runs/*/run.json", "removed")],
    "sweep": [("runs/*/run.json", "cut"), ("sweeps/*/sweep.json", "zeroed")],
    "tasks": [("runs/*/tasks/square.items", "emptied"), ("runs/*/tasks/double.items", "cut")],
    "frames": [("data/*/stage-*/*-0/rows", "zeroed"), ("data/*", "read-only")],
}
QUESTIONS = (["status"], ["logs"], ["why"], ["report", "--output=-"], ["top", "--json"], ["cancel"])
# Nothing else says what such a run was.
VITAL = ("run.json", "plan.json")


def kind_of(path):
    """The path without its ids and numbers."""
    top, _, *rest = path.parts
    return top, re.sub(r"[0-9a-f]{8,}|\d+", "N", "/".join(rest))


def check_refusal(message, file):
    assert file.name in message, message
    assert "help: " in message, message


def cut_short(workload):
    """Returns the id of another run, which stays whole."""
    bystander = workload.ask("run", "--detach", "--name=bystander", "true").strip()
    workload.ask("wait", bystander)
    with workload.held_at(workload.middle) as client:
        workload.kill_all()
    client.wait()
    workload.check_at_rest()
    return bystander


def check_damaged(name, workload, file, damage, subjects, bystander):
    assert bystander in [run["id"] for run in workload.runs()]
    for subject in subjects:
        for question in QUESTIONS if subject in str(file) else QUESTIONS[:1]:
            if question != ["status"] and (workload.home / "sweeps" / subject).exists():
                continue
            done = workload.call(*question, subject)
            if (file.name, damage) == ("sweep.json", "removed") and subject in file.parts:
                assert "there is no run" in done.stderr
            elif done.returncode != 0:
                assert done.returncode in (2, 125), done.stderr
                check_refusal(done.stderr, file)
    if name in ("gang", "tasks") and file.name in VITAL and damage != "read-only":
        check_refusal(workload.call("resume", subjects[0]).stderr, file)
        workload.ask("rm", subjects[0])
        return
    status = workload.start(workload.command_again()).wait(PATIENCE)
    if damage == "read-only" and status != 0:
        assert re.search("Permission denied.*\n +help: ", workload.console()), workload.console()
        file.chmod(0o700)
        status = workload.start(workload.command_again()).wait(PATIENCE)
    assert status == 0, workload.console()
    # A point whose record cannot be read gets a new run, beside the old one's output.
    assert all(part in workload.result() for part in workload.expected)
    assert workload.result() == workload.expected or file.name == "run.json"


@pytest.mark.parametrize("name", WORKLOADS)
def test_a_damaged_file_costs_no_result_and_spoils_no_command(name, tmp_path):
    rng, whole = random.Random(SEED), tmp_path / "whole"
    with WORKLOADS[name](tmp_path / "work") as workload:
        bystander, home = cut_short(workload), workload.home
        shutil.copytree(home, whole, symlinks=True)
        subjects = [it.name for it in [*home.glob("runs/*"), *home.glob("sweeps/*")]]
        subjects.remove(bystander)
        tops = ["data"] if name == "frames" else ["runs", "sweeps"]
        paths = [it for top in tops for it in sorted((home / top).rglob("*"))]
        kinds = {kind_of(it.relative_to(home)): it for it in paths if bystander not in it.parts}
        cases = [
            (it, damage)
            for it in kinds.values()
            for damage in (DAMAGES if it.is_file() else ["read-only"])
        ]
        always = [
            (next(it for it in sorted(home.glob(pattern)) if bystander not in it.parts), damage)
            for pattern, damage in ALWAYS[name]
        ]
        for file, damage in always + rng.sample(cases, min(DRAWN, len(cases))):
            print(file.relative_to(home), "is", damage)
            DAMAGES[damage](file, rng)
            check_damaged(name, workload, file, damage, subjects, bystander)
            workload.wait_for_processes()
            workload.clients.clear()
            subprocess.run(["chmod", "-R", "u+w", home], check=True)
            shutil.rmtree(home)
            shutil.copytree(whole, home, symlinks=True)


def test_a_damaged_list_that_cannot_be_made_again_fails_its_stage(tmp_path):
    with WORKLOADS["tasks"](tmp_path / "work") as workload:
        cut_short(workload)
        [kept] = workload.home.glob("runs/*/tasks/square.items")
        os.truncate(kept, 4)
        (workload.project / "items.txt").write_text("7\n8\n")
        assert workload.start(workload.command_again()).wait(PATIENCE) == 1
        assert "square.items is damaged" in workload.console()


@pytest.mark.parametrize("is_upgraded", [False, True])
def test_only_the_version_that_made_a_store_of_frames_reads_it(is_upgraded, tmp_path):
    """That is why a store needs no format."""
    with WORKLOADS["frames"](tmp_path / "work") as workload:
        with workload.held_at(workload.last) as client:
            workload.kill_all()
        client.wait()
        if is_upgraded:
            copy = shutil.copytree(Path(runyard.__file__).parent, tmp_path / "newer/runyard")
            with (copy / "data/_task.py").open("a") as source:
                source.write("# changed\n")
            workload.env.update(PYTHONPATH=str(copy.parent), RUNYARD_BINARY=_binary.path())
        workload.finish()
        assert workload.trace()[workload.middle] == 1 + is_upgraded
        assert not any((workload.home / "data").iterdir())
