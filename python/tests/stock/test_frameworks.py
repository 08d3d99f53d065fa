"""Frameworks find the same ranks under runyard as under Slurm's own srun."""

import os
import re
import shutil
import subprocess
import tempfile
from pathlib import Path

import pytest

from runyard import _binary

pytestmark = pytest.mark.slow
HERE = Path(__file__).parent
UNDER_SRUN = ["lightning", "lightning-SLURM", "fabric", "fabric-SLURM", "ignite", "mmengine-slurm"]
UNDER_TORCHRUN = [
    *("lightning-TorchElastic", "lightning-Lightning", "lightning-Kubeflow", "fabric-TorchElastic"),
    *("accelerate", "deepspeed", "mmengine-pytorch"),
]
FIRST_HOST = 'first=$(scontrol show hostnames "$SLURM_JOB_NODELIST" | head -1)\n'
PORT = "$((20000 + SLURM_JOB_ID % 2000))"
LAUNCHERS = {
    "torchrun": "torchrun --nnodes {0} --nproc-per-node {1} --node-rank $SLURM_PROCID "
    f"--master-addr $first --master-port {PORT}",
    "accelerate": "accelerate launch --multi_gpu --num_machines {0} --num_processes $(({0} * {1})) "
    f"--machine_rank $SLURM_PROCID --main_process_ip $first --main_process_port {PORT}",
    "deepspeed": "scontrol show hostnames | sed 's/$/ slots={1}/' >hosts.$SLURM_PROCID\n"
    "deepspeed --no_ssh --hostfile hosts.$SLURM_PROCID --node_rank $SLURM_PROCID "
    f"--master_addr $first --master_port {PORT}",
}


@pytest.fixture
def ranks(require, project, monkeypatch, tmp_path):
    """Runs a command, and returns what its ranks have reported."""
    pythons = [require("RUNYARD_TEST_STOCK_PYTHON"), require("RUNYARD_TEST_TORCH_PYTHON")]
    require("RUNYARD_TEST_SLURM")
    path = [*(str(Path(it).parent) for it in pythons), os.environ["PATH"]]
    monkeypatch.setenv("PATH", os.pathsep.join(path))
    monkeypatch.setenv("OMP_NUM_THREADS", "1")
    shutil.copy(HERE / "ranks.py", project)

    def run(line):
        monkeypatch.setenv("MEETINGS", tempfile.mkdtemp(dir=tmp_path))
        line = re.sub("^runyard", _binary.path(), line)
        done = subprocess.run(line, shell=True, capture_output=True, text=True, timeout=900)
        assert done.returncode == 0, done.stdout + done.stderr
        return sorted(re.findall(r"(?:\S+: )?rank \d+ of \d+\D+\d+.*", done.stdout))

    return run


def launch(launcher, nodes, procs, cases):
    """Writes a script for each node to run. The tools' own Python lacks some frameworks."""
    module = {"torchrun": "torch.distributed.run", "accelerate": "accelerate.commands.launch"}
    line = LAUNCHERS[launcher].format(nodes, procs)
    line = re.sub("^(torchrun|accelerate launch)", f"python -m {module.get(launcher)}", line)
    Path("node.sh").write_text(f"{FIRST_HOST}{line} ranks.py {nodes} {procs} {cases}")
    return "sh node.sh"


def test_frameworks_find_their_ranks(ranks):
    nodes = procs = 2
    program, srun = f"python ranks.py {nodes} {procs}", f"srun -N{nodes} --ntasks-per-node"
    expected = ranks(f"{srun} {procs} {program} {' '.join(UNDER_SRUN)}")
    expected += ranks(f"{srun} 1 {launch('torchrun', nodes, procs, ' '.join(UNDER_TORCHRUN))}")
    cases = UNDER_SRUN + UNDER_TORCHRUN
    assert len(expected) == len(cases) * nodes * procs
    run = f"runyard run -j {nodes}x{procs}"
    assert ranks(f"{run} -b slurm --spares 1 {program} {' '.join(cases)}") == sorted(expected)
    anywhere = [case for case in cases if "slurm" not in case.lower()]
    found = ranks(f"{run} {program} {' '.join(anywhere)}")
    assert found == sorted(line for line in expected if line.split(":")[0] in anywhere)


@pytest.mark.parametrize("launcher", ["accelerate", "deepspeed"])
def test_a_launcher_on_each_node_needs_no_edit(ranks, launcher):
    script = launch(launcher, 2, 2, launcher)
    expected = ranks(f"srun -N2 {script}")
    assert [line[-6:] for line in expected] == ["sum 10"] * 4
    assert ranks(f"runyard run -b slurm -j 2x2 --runtime torchrun {script}") == expected


JAX_SUM = """
import jax
from jax._src import xla_bridge
from jax.experimental import multihost_utils
jax.config.update("jax_cpu_collectives_implementation", "gloo")
jax.distributed.initialize()
total = multihost_utils.process_allgather(jax.process_index()).sum()
gpus = xla_bridge.CUDA_VISIBLE_DEVICES.value
print(f"rank {jax.process_index()} of {jax.process_count()}, sum {total}, GPUs {gpus}")
"""


def test_an_older_jax_needs_no_arguments(ranks, require, monkeypatch):
    monkeypatch.setenv("JAX_PLATFORMS", "cpu")
    Path("sum.py").write_text(JAX_SUM)
    program = f"{require('RUNYARD_TEST_OLD_JAX_PYTHON')} sum.py"
    expected = ranks(f"srun -N2 --ntasks-per-node 2 {program}")
    assert expected == [f"rank {rank} of 4, sum 6, GPUs {rank % 2}" for rank in range(4)]
    for flags in ("-b slurm", "-b slurm --runtime jax", "--runtime jax"):
        assert ranks(f"runyard run -j 2x2 {flags} {program}") == expected
    found = ranks(f"runyard run -j 2x1 -b slurm --runtime jax {program}")
    assert found == [f"rank {rank} of 2, sum 1, GPUs all" for rank in range(2)]


def test_lightning_starts_its_own_processes_under_plain(ranks):
    found = ranks("runyard run -b slurm --runtime plain python ranks.py 1 2 lightning")
    assert found == [f"lightning: rank {n} of 2, local {n}, sum 3" for n in range(2)]
