"""Joins a gang through each named framework in turn, and prints what that has made of it.

Imports are slow, so each turn is a fork. Usage: ranks.py NODES PROCS CASE...
"""

import os
import sys
import time
import traceback
from functools import partial
from pathlib import Path

import torch
from torch import distributed

arguments = [it for it in sys.argv[1:] if not it.startswith("--local_rank")]
nodes, procs, cases = int(arguments[0]), int(arguments[1]), arguments[2:]
if any(case.startswith(("lightning", "fabric")) for case in cases):
    import lightning
    from lightning.pytorch.plugins import environments


def report(rank, size, local_rank):
    total = torch.tensor([rank + 1])
    if distributed.is_initialized():
        distributed.all_reduce(total)
        distributed.barrier()
    os.write(1, f"{case}: rank {rank} of {size}, local {local_rank}, sum {total.item()}\n".encode())


def shape(environment):
    plugins = [getattr(environments, f"{environment}Environment")()] if environment else []
    # Kubeflow's operator starts one process in each pod.
    count = (nodes * procs, 1) if environment == "Kubeflow" else (nodes, procs)
    return {"num_nodes": count[0], "devices": count[1], "plugins": plugins, "accelerator": "cpu"}


def in_lightning(environment=None):
    class Line(lightning.LightningModule):
        def __init__(self):
            super().__init__()
            self.layer = torch.nn.Linear(1, 1)

        def training_step(self, batch):
            return self.layer(batch).mean()

        def configure_optimizers(self):
            return torch.optim.SGD(self.parameters(), lr=0.1)

        def on_train_end(self):
            report(self.global_rank, self.trainer.world_size, self.local_rank)

    trainer = lightning.Trainer(**shape(environment), max_epochs=1, barebones=True)
    trainer.fit(Line(), torch.utils.data.DataLoader(torch.ones(8, 1)))


def in_fabric(environment=None):
    fabric = lightning.Fabric(**shape(environment))
    fabric.launch()
    report(fabric.global_rank, fabric.world_size, fabric.local_rank)


def in_ignite():
    from ignite import distributed as idist

    with idist.Parallel(backend="gloo") as parallel:
        parallel.run(lambda local: report(idist.get_rank(), idist.get_world_size(), local))


def in_accelerate():
    from accelerate import Accelerator

    state = Accelerator(cpu=True)
    report(state.process_index, state.num_processes, state.local_process_index)


def in_deepspeed():
    import deepspeed
    from deepspeed import comm

    deepspeed.init_distributed("gloo")
    report(comm.get_rank(), comm.get_world_size(), comm.get_local_rank())


def in_mmengine(launcher):
    from mmengine import dist

    torch.cuda.set_device = lambda _: None  # It knows no CPU.
    dist.init_dist(launcher, backend="gloo")
    report(dist.get_rank(), dist.get_world_size(), os.environ["LOCAL_RANK"])


def meet(folder):
    """The next turn has the same port, which the last one's store must have left."""
    folder.mkdir(exist_ok=True)
    (folder / f"{os.uname().nodename}.{os.getpid()}").touch()
    while len(list(folder.iterdir())) < nodes * procs:
        time.sleep(0.05)


if len(cases) > 1 and os.environ.get("TORCHELASTIC_USE_AGENT_STORE") == "True":
    # torchrun's own store would give one turn the addresses of the last.
    port = str(int(os.environ["MASTER_PORT"]) + 10_000)
    os.environ.update(TORCHELASTIC_USE_AGENT_STORE="False", MASTER_PORT=port)
for case in cases:
    name, *arguments = case.split("-")
    turn = partial(globals()[f"in_{name}"], *arguments)
    if len(cases) == 1:
        turn()
    elif os.fork() == 0:
        try:
            turn()
        except BaseException:
            traceback.print_exc()
            os._exit(1)
        os._exit(0)
    elif os.wait()[1]:
        sys.exit(f"{case} has failed")
    else:
        meet(Path(os.environ["MEETINGS"], case))
