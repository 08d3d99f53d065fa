"""A training in which every kind of state matters to the final weights, and which can hurt itself.

Each fault is `RANK:STEP:MOMENT:ACTION`, and the Nth is for attempt N. It prints each step.
"""

import argparse
import hashlib
import os
import random
import signal
import time

import numpy as np
import torch
import torch.distributed as dist
from torch import nn
from torch.utils.data import DataLoader, DistributedSampler, TensorDataset

import runyard

parser = argparse.ArgumentParser()
parser.add_argument("faults", nargs="*")
parser.add_argument("--wrap", choices=["none", "ddp", "fsdp", "zero"], default="ddp")
parser.add_argument("--steps", type=int, default=24)
parser.add_argument("--epochs", action="store_true", help="8 steps of two batches each")
parser.add_argument("--workers", type=int, default=0)
parser.add_argument("--width", type=int, default=33)
parser.add_argument("--lr", type=float, default=0.01)
parser.add_argument("--decay", type=float, default=0.01)
parser.add_argument("--random-faults", type=int, metavar="SEED")
args = parser.parse_args()

torch.set_num_threads(1)
rank, attempt = (int(os.environ.get(name, 0)) for name in ("RANK", "RUNYARD_ATTEMPT"))
if args.wrap != "none":
    dist.init_process_group("gloo")
torch.manual_seed(0)
inputs = torch.randn(64 * int(os.environ.get("WORLD_SIZE", 1)), 8)
width = args.width
layers = [nn.Linear(8, width), nn.BatchNorm1d(width), nn.Dropout(0.2), nn.Linear(width, width)]
net = nn.Sequential(*layers, nn.Tanh(), nn.Linear(width, width), nn.Linear(width, 1))
net[5].weight = net[3].weight
model = net
if args.wrap == "fsdp":
    from torch.distributed.fsdp import fully_shard

    fully_shard(net, mesh=dist.init_device_mesh("cpu", (dist.get_world_size(),)))
elif args.wrap != "none":
    model = nn.parallel.DistributedDataParallel(net, bucket_cap_mb=0.001)
settings = {"lr": args.lr, "weight_decay": args.decay}
if args.wrap == "zero":
    from torch.distributed.optim import ZeroRedundancyOptimizer

    optimizer = ZeroRedundancyOptimizer(net.parameters(), torch.optim.AdamW, **settings)
else:
    optimizer = torch.optim.AdamW(net.parameters(), **settings)
schedule = torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.99)
# It has an optimizer of its own, which gathers the gradients of three steps.
scale = torch.ones(1, requires_grad=True)
slow = torch.optim.SGD([scale], 0.01, 0.9)
totals = {"steps": 0, "epoch_loss": 0.0, "losses": [], "order": [1, 2, 3, 4, 5]}
for seed in (torch.manual_seed, random.seed, np.random.seed):
    seed(1 + rank)


def say(line):
    print(f"{line}\n", end="", flush=True)


def reach(moment):
    fault = args.faults[attempt] if attempt < len(args.faults) else ""
    if not fault.startswith(f"{rank}:{totals['steps']}:{moment}:"):
        return
    action = fault.split(":")[-1]
    say(f"fault {action}")
    if action == "raise":
        raise ValueError("a bad batch")
    if action == "nan":
        net[0].bias.data.fill_(float("nan"))
        return
    if action == "wait":
        time.sleep(3600)
    victim = os.getppid() if action == "agent" else os.getpid()
    os.kill(victim, signal.SIGSTOP if action == "stop" else signal.SIGKILL)
    time.sleep(3600)


def backward(batch):
    loss = (model(batch * random.random()) * scale - np.random.rand()).pow(2).mean()
    loss.backward()
    totals["epoch_loss"] += loss.item()


def update():
    reach("backward")
    optimizer.step()
    reach("update")
    optimizer.zero_grad()
    schedule.step()
    totals["steps"] += 1
    if totals["steps"] % 3 == 0:
        net[2].p *= 0.9
        slow.step()
        slow.zero_grad()
        slow.param_groups[0]["lr"] *= 0.9
    if rank == 0:
        say(f"did {totals['steps']}")


if args.random_faults is not None:
    __import__("kept_faults").arm(args.random_faults, rank, dist.get_world_size())
# The batch that was fetched ahead begins as a view of the data, which a restore must not change.
ahead = {"batch": inputs[:4]}
kept = {
    "model": net,
    "optimizer": optimizer,
    "schedules": [schedule],
    "totals": totals,
    "ahead": ahead,
    "slow": slow,
}
if args.epochs:
    data = TensorDataset(inputs)
    sampler = None if args.wrap == "none" else DistributedSampler(data)
    options = {"num_workers": args.workers, "persistent_workers": args.workers > 1}
    loader = DataLoader(data, 4, shuffle=sampler is None, sampler=sampler, **options)
    state = runyard.keep(**kept)
    # These run in every attempt, and are no edit.
    optimizer.param_groups[0]["lr"] *= 2
    slow.param_groups[0]["lr"] = 0.01
    for epoch in state.epochs(args.steps // 8):
        if sampler:
            sampler.set_epoch(epoch)
        random.shuffle(totals["order"])
        totals["epoch_loss"], offset = 0.0, torch.rand(1) * totals["order"][0]
        for index, (batch,) in state.enumerate(loader):
            backward(batch + offset)
            if index % 2:
                update()
        reach("validation")
        totals["losses"].append(totals["epoch_loss"] + index)
else:
    for step in runyard.steps(args.steps, **kept):
        assert step == totals["steps"]
        backward(ahead["batch"] + inputs[:4])
        ahead["batch"] = inputs[torch.randint(len(inputs), (4,))]
        update()
reach("end")

tensors = [getattr(it, "full_tensor", it.detach)().detach() for it in net.state_dict().values()]
digest = hashlib.sha256(b"".join(it.numpy().tobytes() for it in tensors) + repr(totals).encode())
say(f"result of rank {rank}: {digest.hexdigest()[:16]}")
if rank == 0 and "RUNYARD_OUTPUT_DIR" in os.environ:
    torch.save(tensors, os.path.join(os.environ["RUNYARD_OUTPUT_DIR"], "final.pt"))
    say(f"decay {optimizer.param_groups[0]['weight_decay']}")
if args.wrap != "none":
    dist.barrier()
    dist.destroy_process_group()
