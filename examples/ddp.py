"""An ordinary PyTorch DistributedDataParallel script, which knows nothing of its launcher.

    runyard run -j 2x2 --restarts 3 examples/ddp.py --checkpoint-dir {output_dir}

Kill any rank at any moment: the run resumes from its checkpoint and ends with the same weights.
"""

from __future__ import annotations

import argparse
import hashlib
import os
from datetime import timedelta
from pathlib import Path

import torch
import torch.distributed as dist
from torch import nn
from torch.nn.parallel import DistributedDataParallel

FEATURES = 32
HIDDEN = 256
CLASSES = 10
BATCH = 256
LOG_EVERY = 25
CHECKPOINT_EVERY = 50


def make_batch(step: int, device: torch.device) -> tuple[torch.Tensor, torch.Tensor]:
    """This rank's data. It depends on the step alone, so a checkpoint needs no random state."""
    rule = torch.randn(FEATURES, CLASSES, generator=torch.Generator().manual_seed(0))
    seed = 1 + step * dist.get_world_size() + dist.get_rank()
    inputs = torch.randn(BATCH, FEATURES, generator=torch.Generator().manual_seed(seed))
    return inputs.to(device), (inputs @ rule).argmax(dim=1).to(device)


def save(state: dict[str, object], checkpoint: Path) -> None:
    # A rename is atomic: a kill at any moment leaves a whole checkpoint, old or new.
    checkpoint.parent.mkdir(parents=True, exist_ok=True)
    partial = checkpoint.with_suffix(".partial")
    with partial.open("wb") as file:
        torch.save(state, file)
        file.flush()
        os.fsync(file.fileno())
    partial.replace(checkpoint)


def report(line: str) -> None:
    if dist.get_rank() == 0:
        print(line, flush=True)


def train(steps: int, checkpoint: Path | None, device: torch.device) -> None:
    torch.manual_seed(0)
    model = nn.Sequential(
        nn.Linear(FEATURES, HIDDEN),
        nn.ReLU(),
        nn.Linear(HIDDEN, HIDDEN),
        nn.ReLU(),
        nn.Linear(HIDDEN, CLASSES),
    ).to(device)
    optimizer = torch.optim.SGD(model.parameters(), lr=0.05, momentum=0.9)

    done = 0
    if checkpoint and checkpoint.exists():
        state = torch.load(checkpoint, map_location=device, weights_only=True)
        model.load_state_dict(state["model"])
        optimizer.load_state_dict(state["optimizer"])
        done = state["step"]
        report(f"resumed from step {done}")

    parallel = DistributedDataParallel(model)
    # DDP regroups gradients after its first backward pass, which changes the order of its sums.
    # With that pass thrown away, a step rounds the same whether or not it follows a resume.
    parallel(make_batch(0, device)[0]).sum().backward()

    for step in range(done + 1, steps + 1):
        inputs, labels = make_batch(step, device)
        optimizer.zero_grad()
        loss = nn.functional.cross_entropy(parallel(inputs), labels)
        loss.backward()
        optimizer.step()
        if step % LOG_EVERY == 0:
            report(f"step {step} loss {loss.item():.4f}")
        if checkpoint and dist.get_rank() == 0 and (step % CHECKPOINT_EVERY == 0 or step == steps):
            state = {"model": model.state_dict(), "optimizer": optimizer.state_dict(), "step": step}
            save(state, checkpoint)
            report(f"checkpoint at step {step}")

    weights = nn.utils.parameters_to_vector(model.parameters()).detach().cpu()
    report(f"weights {hashlib.sha256(bytes(weights.view(torch.uint8).tolist())).hexdigest()}")


def main() -> None:
    parser = argparse.ArgumentParser(description="Train a small classifier with DDP.")
    parser.add_argument("--steps", type=int, default=500)
    parser.add_argument("--checkpoint-dir", type=Path, help="a folder that every rank can read")
    parser.add_argument("--timeout", type=float, default=1800, help="seconds for a collective")
    args = parser.parse_args()
    # One write, so that ranks which share a terminal do not mix their lines.
    print(f"rank {os.environ['RANK']} pid {os.getpid()}\n", end="", flush=True)

    device = torch.device("cpu")
    if torch.cuda.is_available():
        device = torch.device("cuda", int(os.environ["LOCAL_RANK"]))
        torch.cuda.set_device(device)
    torch.set_num_threads(1)  # the number of threads changes rounding too

    backend = "nccl" if device.type == "cuda" else "gloo"
    dist.init_process_group(backend, timeout=timedelta(seconds=args.timeout))
    train(args.steps, args.checkpoint_dir and args.checkpoint_dir / "checkpoint.pt", device)
    dist.barrier()
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
