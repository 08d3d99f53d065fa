"""docs/tutorial.md as it is written, at a small size, on each site, with a fault in training."""

import contextlib
import json
import os
import re
import shutil
import signal
import subprocess
import uuid
from pathlib import Path

import manual
import pytest

SMALL = {"STEPS": os.environ.get("RUNYARD_TEST_STEPS", "6"), "BATCH": "1", "SCORED": "2"}
DOWNLOAD = """from huggingface_hub import snapshot_download
snapshot_download('distilbert/distilgpt2', allow_patterns=['config.json', 'model.safetensors',
                  'tokenizer*.json', 'vocab.json', 'merges.txt'])"""


@pytest.fixture
def environment(require, monkeypatch):
    """What a team's image or conda environment would hold. The nodes have no route to the Hub."""
    python = Path(require("RUNYARD_TEST_EMBEDDING_PYTHON"))
    models = python.parents[1] / "models"
    subprocess.run([python, "-c", DOWNLOAD], env={**os.environ, "HF_HOME": models}, check=True)
    monkeypatch.setenv("PATH", manual.search_path(python.parent))
    conda = python.resolve().parents[1]
    # Conda's torch needs Conda's libstdc++, and pip's Arrow would load the system's first.
    variables = {"HF_HOME": str(models), "HF_HUB_OFFLINE": "1", "LD_LIBRARY_PATH": f"{conda}/lib"}
    return {
        "env": {**variables, **SMALL, "TUTORIAL": uuid.uuid4().hex},
        "mounts": [f"{folder}:{folder}:ro" for folder in (python.parents[1], conda)],
        "setup": [f'export PATH="{python.parent}:$PATH"'],
    }


def workers(mark):
    """The processes of this test that have joined a process group. All nodes share this kernel."""
    found = []
    for process in Path("/proc").glob("[0-9]*"):
        with contextlib.suppress(OSError):
            is_ours = mark.encode() in (process / "environ").read_bytes()
            if is_ours and any("gloo" in it.read_text() for it in process.glob("task/*/comm")):
                found.append(int(process.name))
    return sorted(found)


def kill_worker(worker):
    os.kill(worker, signal.SIGKILL)


def kill_agent(process):
    def field(name):
        return re.search(rf"{name}:\s*(.*)", Path(f"/proc/{process}/status").read_text())[1]

    while field("Name").startswith(("python", "pt_")):
        process = int(field("PPid"))
    os.kill(process, signal.SIGKILL)


@pytest.mark.parametrize(
    ("cluster", "needs", "fault"),
    [
        ("default", None, kill_worker),
        pytest.param("slurm", "RUNYARD_TEST_SLURM", kill_agent, marks=pytest.mark.slow),
        pytest.param("kubernetes", "RUNYARD_TEST_KUBECONFIG", kill_worker, marks=pytest.mark.slow),
    ],
)
def test_the_tutorial(cluster, needs, fault, environment, require, project, tmp_path, monkeypatch):
    given = needs and require(needs)
    if cluster == "kubernetes":
        monkeypatch.setenv("KUBECONFIG", given)
        manual.claim("data")
        manual.claim("runs")
    folder = shutil.copytree(manual.REPOSITORY / "examples/finetune", project / "examples/finetune")
    team = folder / "config/teams/default.yaml"
    own = "".join(f"  {key}: {json.dumps(value)}\n" for key, value in environment.items())
    text = team.read_text().replace("example.org/team/train:1", manual.IMAGE)
    team.write_text(text.replace(f"\n{cluster}:\n", f"\n{cluster}:\n{own}"))
    monkeypatch.setenv("RUNYARD_CLUSTER", cluster)
    monkeypatch.setenv("HOME", str(tmp_path))

    tutorial, printed = manual.start("".join(manual.blocks("docs/tutorial.md"))), ""
    monkeypatch.chdir(folder)
    for line in tutorial.stdout:
        if "checkpoint at step" in line and "checkpoint at step" not in printed:
            fault(workers(environment["env"]["TUTORIAL"])[-1])
        printed += line
    print(printed)
    manual.finish(tutorial)

    assert re.search(r"train: \d{3,} texts in 8 shard", printed)
    assert printed.count("resumed from step") == 2
    assert "val_loss" in (folder / "report.html").read_text()
    runs = json.loads(subprocess.check_output(["runyard", "list", "--json"]))
    assert {run["state"] for run in runs} == {"succeeded"}
    sweep = next(run["sweep"] for run in runs if run["sweep"])
    points = json.loads(subprocess.check_output(["runyard", "status", sweep, "--json"]))["points"]
    same, other = (f"val_loss {point['metrics']['val_loss']:.6f}" for point in points)
    assert same in printed, "the fault changed the result"
    assert same != other
    scores = [json.loads(file.read_text()) for file in folder.glob("scores/*.json")]
    assert [1 < score["perplexity"] < 1000 for score in scores] == [True, True]
    assert workers(environment["env"]["TUTORIAL"]) == []
