"""Fine-tunes distilgpt2 with DDP. Killed at any moment, it goes on from its last checkpoint."""

from __future__ import annotations

import argparse
import os
from pathlib import Path

import texts
import torch
import torch.distributed as dist
from torch.nn.parallel import DistributedDataParallel
from transformers import AutoModelForCausalLM, AutoTokenizer

import runyard

MODEL = "distilbert/distilgpt2"
STEPS = int(os.environ.get("STEPS", "60"))
CHECKPOINT_EVERY = max(1, STEPS // 6)
# With the lower blocks frozen, a laptop's CPU is enough.
TRAINED_BLOCKS = 2


def save(state: dict[str, object], checkpoint: Path) -> None:
    # A rename is atomic: a kill at any moment leaves a whole checkpoint, old or new.
    partial = checkpoint.with_suffix(".partial")
    with partial.open("wb") as file:
        torch.save(state, file)
        file.flush()
        os.fsync(file.fileno())
    partial.replace(checkpoint)


def train(data: Path, lr: float, output: Path, device: torch.device) -> None:
    rank, ranks = dist.get_rank(), dist.get_world_size()
    tokenizer = AutoTokenizer.from_pretrained(MODEL)
    model = AutoModelForCausalLM.from_pretrained(MODEL).requires_grad_(False).to(device)
    trained = model.transformer.h[-TRAINED_BLOCKS:].requires_grad_(True)
    optimizer = torch.optim.AdamW(trained.parameters(), lr=lr)

    checkpoint, done = output / "checkpoint.pt", 0
    if checkpoint.exists():
        state = torch.load(checkpoint, map_location=device, weights_only=True)
        trained.load_state_dict(state["blocks"])
        optimizer.load_state_dict(state["optimizer"])
        done = state["step"]
        print(f"resumed from step {done}")

    batches = texts.batches(sorted(data.glob("train/*.parquet")), tokenizer)
    parallel = DistributedDataParallel(model, init_sync=False).train()
    for step in range(done + 1, STEPS + 1):
        # The batch and the dropout depend on the step alone, so a checkpoint needs neither.
        number = step * ranks + rank
        torch.manual_seed(number)
        optimizer.zero_grad()
        loss = texts.loss(parallel, batches[number % len(batches)])
        loss.backward()
        optimizer.step()
        runyard.heartbeat()
        runyard.log(step=step, loss=loss)
        if rank == 0 and step % CHECKPOINT_EVERY == 0:
            state = {"blocks": trained.state_dict(), "optimizer": optimizer.state_dict()}
            save({**state, "step": step}, checkpoint)
            print(f"checkpoint at step {step}, with loss {loss.item():.3f}")

    if rank == 0:
        held_out = texts.batches(sorted(data.glob("validation/*.parquet")), tokenizer)
        val_loss = texts.score(model, held_out)
        runyard.log(step=STEPS, val_loss=val_loss)
        print(f"val_loss {val_loss:.6f}")
        model.save_pretrained(output / "model")
        tokenizer.save_pretrained(output / "model")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path, help="the folder that prepare.py wrote")
    parser.add_argument("--lr", type=float, default=1e-4)
    parser.add_argument("--out", type=Path, required=True, help="a folder that every rank sees")
    args = parser.parse_args()

    device = torch.device("cpu")
    if torch.cuda.is_available():
        device = torch.device("cuda", int(os.environ["LOCAL_RANK"]))
        torch.cuda.set_device(device)
    dist.init_process_group("nccl" if device.type == "cuda" else "gloo")
    train(args.data, args.lr, args.out, device)
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
