"""`hydra/launcher=runyard` against the real `submitit_slurm`, with the same settings."""

import json
import re
import subprocess
from pathlib import Path

import pytest

pytestmark = pytest.mark.slow
APP = """
import json, os, pathlib, subprocess, hydra
from hydra.plugins.sweeper import Sweeper
@hydra.main(version_base=None)
def main(config):
    own = hydra.core.hydra_config.HydraConfig.get()
    shown = subprocess.check_output(["scontrol", "show", "job", "-o", os.environ["SLURM_JOB_ID"]])
    mine = next(it for it in shown.decode().splitlines() if f"ArrayTaskId={own.job.num} " in it)
    names = "SLURM_PROCID SLURM_NTASKS SLURM_CPUS_PER_TASK SLURM_JOB_NAME GREETING".split()
    seen = {"job": mine, "cwd": os.getcwd(), **{name: os.environ.get(name) for name in names}}
    seen["gpus"] = len(os.environ.get("CUDA_VISIBLE_DEVICES", "").split(","))
    pathlib.Path(own.runtime.output_dir, f"seen{seen['SLURM_PROCID']}").write_text(json.dumps(seen))
    return 6 // config.by
def watch(self, batch):
    launch = self.launcher.launch
    def watched(*args, **kwargs):
        returns = launch(*args, **kwargs)
        for it in returns:
            print("returned", it.status, repr(it._return_value), it.overrides, it.cfg, it.task_name)
        return returns
    self.launcher.launch = watched
Sweeper.validate_batch_is_legal = watch
if __name__ == "__main__":
    main()
"""
REQUEST = (
    "JobName|Partition|TimeLimit|NumNodes|NumCPUs|TresPerNode|MinMemory\\w+|Comment|Nice|Account|QOS"
    "|ExcNodeList|ArrayTaskThrottle|Requeue"
)


def observe(python, launcher, settings):
    words = [f"hydra.launcher.{it}" for it in settings.split(";")]
    words += [f"hydra/launcher={launcher}", f"hydra.sweep.dir={launcher}", "+by=2,0"]
    words += ["+hydra.launcher.additional_parameters.nice=5"]
    done = subprocess.run([python, "app.py", "-m", *words], capture_output=True, text=True)
    assert done.returncode == 1, done.stderr
    found = {
        "returned": re.findall("returned .*", done.stdout),
        "error": re.findall(r"^\w+Error.*", done.stderr, re.M)[-1],
    }
    for file in Path(launcher).rglob("*"):
        name = str(file.relative_to(launcher))
        if file.name.startswith("seen"):
            seen = found[name] = json.loads(file.read_text())
            seen.update(re.findall(rf"\b({REQUEST})=(\S*)", seen.pop("job")))
            # runyard's name has the sweep's id, and its limit may be more than there are jobs.
            assert seen.pop("SLURM_JOB_NAME") == seen["JobName"]
            seen["JobName"] = seen["JobName"].partition("-sweep-")[0]
            seen["ArrayTaskThrottle"] = min(int(seen["ArrayTaskThrottle"]), 2)
        elif ".submitit" not in name:
            found[name] = None
    found["logs"] = sorted(it.name[-9:] for it in Path(launcher).glob(".submitit/*/*_log.*"))
    return found


@pytest.mark.parametrize(
    "settings",
    [
        "timeout_min=20;partition=debug;cpus_per_task=2;mem_gb=1;gpus_per_node=1;comment=hello;"
        "array_parallelism=1;name=own;exclude=node2;setup=['export GREETING=hi']",
        "nodes=2;tasks_per_node=2;cpus_per_task=2;mem_per_cpu=100M;stderr_to_stdout=true",
    ],
    ids=["one task", "four tasks"],
)
def test_the_launcher_does_what_submitits_does(require, settings):
    python = require("RUNYARD_TEST_STOCK_PYTHON")
    require("RUNYARD_TEST_SLURM")
    Path("app.py").write_text(APP)
    expected = observe(python, "submitit_slurm", settings)
    assert len(expected["returned"]) == 2
    found = observe(python, "runyard", settings)
    assert found.keys() == expected.keys()
    for name in expected:
        assert found[name] == expected[name], name
