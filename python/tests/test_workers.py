import json
import os
from pathlib import Path

import pytest

import runyard


def test_outside_a_worker_nothing_happens(project):
    runyard.heartbeat()
    runyard.log(step=1, anything=object())
    assert list(project.iterdir()) == []


def test_a_heartbeat_touches_its_file_and_a_log_does_not(project, monkeypatch):
    beat = project / "beat"
    monkeypatch.setenv("RUNYARD_HEARTBEAT", str(beat))
    monkeypatch.setenv("RUNYARD_METRICS", str(project / "metrics"))
    runyard.heartbeat()
    os.utime(beat, (0, 0))
    runyard.log(step=1)
    assert beat.stat().st_mtime == 0
    runyard.heartbeat()
    assert beat.stat().st_mtime > 0
    with pytest.raises(TypeError, match="cannot log a set"):
        runyard.log(seen={1})


def test_a_worker_whose_agent_has_gone_goes_on(project, monkeypatch):
    os.mkfifo(project / "metrics")
    monkeypatch.setenv("RUNYARD_METRICS", str(project / "metrics"))
    monkeypatch.setenv("RUNYARD_HEARTBEAT", str(project / "removed/beat"))
    runyard.log(step=1)
    runyard.heartbeat()
    assert [path.name for path in project.iterdir()] == ["metrics"]


def test_a_python_without_the_package_logs_torchs_and_numpys_scalars(require, project):
    python = Path(require("RUNYARD_TEST_TORCH_PYTHON"))
    (project / "train.py").write_text("""
import numpy, runyard, torch
loss = torch.tensor(0.5, requires_grad=True) * 1
runyard.log(step=numpy.int64(10), loss=loss, lr=numpy.float32(0.25), best=numpy.bool_(1), tag="é")
runyard.log(loss=torch.tensor([float("inf")]))
runyard.log(loss=torch.ones(2))
""")
    with pytest.warns(UserWarning, match="loss became Infinity"):
        status = runyard.submit(runyard.Job([python, "train.py"])).wait()
    assert status.cause.message.startswith("TypeError: cannot log a Tensor that is not one number")
    logged = Path(status.dir, "logs/rank0.attempt0.metrics").read_text().splitlines()
    first, second = map(json.loads, logged)
    assert first.pop("time") <= second.pop("time")
    assert first == {"step": 10, "loss": 0.5, "lr": 0.25, "best": True, "tag": "é"}
    assert second == {"loss": float("inf")}


def test_long_lines_of_several_processes_do_not_mix(project):
    (project / "many.py").write_text("""
import os, runyard
os.fork(), os.fork()
for _ in range(20):
    runyard.log(text="x" * 200_000)
try:
    while True: os.wait()
except ChildProcessError: pass
""")
    status = runyard.submit(runyard.Job(["many.py"])).wait()
    logged = Path(status.dir, "logs/rank0.attempt0.metrics").read_text().splitlines()
    assert [len(json.loads(line)["text"]) for line in logged] == [200_000] * 80
