"""Random pipelines give what plain DuckDB gives. RUNYARD_TEST_PIPELINES runs more of them."""

import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
from pipelines import Pipeline

import runyard

HERE = Path(__file__).resolve().parent


@pytest.mark.parametrize("seed", range(int(os.environ.get("RUNYARD_TEST_PIPELINES", "20"))))
def test_a_random_pipeline_gives_duckdbs_rows(sp, project, monkeypatch, seed):
    if seed % 2:  # It plans as it would for large files.
        monkeypatch.setattr("runyard.data._cuts.TASK_BYTES", 1500)
        monkeypatch.setattr("runyard.data._validate.LEAST_BYTES", 0)
    pipeline = Pipeline(sp, seed, project)
    pipeline.extend(4)
    pipeline.check()


ON_SLURM = """
import os, socket, subprocess, sys, time
from pathlib import Path
import runyard
from pipelines import Pipeline

marks = Path(sys.argv[1])

def kill_a_node_once(table):
    # Once every host has written rows, one of them loses its agent, its workers and this task.
    host = socket.gethostname()
    with (marks / host).open("a") as mark:
        mark.write("x")
    while len(list(marks.glob("node*"))) < 3:
        time.sleep(0.02)
    if len((marks / host).read_text()) > 2:
        try:
            (marks / "killed").touch(exist_ok=False)
        except FileExistsError:
            return table
        (marks / "killed").write_text(host)
        family = [os.getpid()]
        while not is_slurms(parent := parent_of(family[-1])):
            family.append(parent)
        # They are stopped first, so that none reports another's death.
        kill = 'kill -STOP "$@"; kill -KILL "$@"'
        subprocess.run(["sh", "-c", kill, "sh", *map(str, family[::-1])], start_new_session=True)
    return table

def parent_of(pid):
    return int(Path(f"/proc/{pid}/stat").read_text().rpartition(")")[2].split()[1])

def is_slurms(pid):
    assert pid > 1
    return Path(f"/proc/{pid}/comm").read_text() == "slurmstepd\\n"

with runyard.data.init(backend="slurm", nodes="2:3", max_workers=1) as session:
    pipeline = Pipeline(session, 5, marks / "files")
    pipeline.frame = pipeline.frame.repartition(12, by_rows=True).random_shuffle()
    pipeline.frame = pipeline.frame.map_batches(kill_a_node_once)
    pipeline.do_join()
    pipeline.extend(3)
    pipeline.check()
"""


def test_no_row_is_lost_with_a_slurm_node(require, tmp_path):
    require("RUNYARD_TEST_SLURM")
    Path("main.py").write_text(ON_SLURM)
    shutil.copy(HERE / "pipelines.py", ".")
    (marks := tmp_path / "marks").mkdir()
    login = [HERE.parents[2] / "testbed/slurm.sh", "exec", "login", "env", "-C", Path.cwd()]
    subprocess.run([*login, sys.executable, "main.py", marks], check=True, timeout=240)
    why = subprocess.check_output([runyard._binary.path(), "why", "last"], text=True)
    assert f"{(marks / 'killed').read_text()} was lost" in why
