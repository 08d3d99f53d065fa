"""The training that `kept_state.py` measures: a transformer with AdamW, under each way to recover.

Each rank prints its process id, and after each step the step and the seconds of its work.
"""

from __future__ import annotations

import argparse
import hashlib
import os
import signal
import time
from collections.abc import Iterable, Iterator
from datetime import timedelta
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist
from torch import nn

VOCABULARY, WIDTH, LENGTH, BATCH = 4096, 384, 128, 2
TIMEOUT = timedelta(seconds=5)


def build(layers: int) -> nn.Module:
    torch.manual_seed(0)
    blocks = (
        nn.TransformerEncoderLayer(WIDTH, 6, 4 * WIDTH, batch_first=True) for _ in range(layers)
    )
    return nn.Sequential(nn.Embedding(VOCABULARY, WIDTH), *blocks, nn.Linear(WIDTH, VOCABULARY))


def say(*words: object) -> None:
    print(" ".join(map(str, words)) + "\n", end="", flush=True)


def with_checkpoints(
    model: nn.Module, optimizer: torch.optim.Optimizer, args: argparse.Namespace
) -> Iterator[int]:
    path, done = args.folder / "checkpoint.pt", 0
    if path.exists():
        state = torch.load(path, mmap=True)
        model.load_state_dict(state["model"])
        optimizer.load_state_dict(state["optimizer"])
        done = state["step"]
    for step in range(done, args.steps):
        yield step
        if (step + 1) % args.every == 0 and dist.get_rank() == 0:
            began = time.perf_counter()
            state = {
                "model": model.state_dict(),
                "optimizer": optimizer.state_dict(),
                "step": step + 1,
            }
            torch.save(state, path.with_suffix(".partial"))
            path.with_suffix(".partial").replace(path)
            say("saved", time.perf_counter() - began)


def with_async_save(
    model: nn.Module, optimizer: torch.optim.Optimizer, args: argparse.Namespace
) -> Iterator[int]:
    import shutil

    import torch.distributed.checkpoint as dcp
    from torch.distributed.checkpoint.state_dict import get_state_dict, set_state_dict

    def state() -> dict[str, Any]:
        return dict(zip(("model", "optimizer"), get_state_dict(model, optimizer)))

    # Its thread's collectives must not meet DDP's.
    group, saving = dist.new_group(backend="gloo", timeout=TIMEOUT), None
    done = max((int(it.parent.name) for it in args.folder.glob("*/.metadata")), default=0)
    if done:
        loaded = state()
        dcp.load(loaded, checkpoint_id=args.folder / str(done), process_group=group)
        set_state_dict(
            model, optimizer, model_state_dict=loaded["model"], optim_state_dict=loaded["optimizer"]
        )
    for step in range(done, args.steps):
        yield step
        if (step + 1) % args.every == 0:
            began = time.perf_counter()
            if saving:
                saving.result()
            if dist.get_rank() == 0:
                shutil.rmtree(args.folder / str(step + 1 - 2 * args.every), ignore_errors=True)
            saving = dcp.async_save(
                state(), checkpoint_id=args.folder / str(step + 1), process_group=group
            )
            if dist.get_rank() == 0:
                say("saved", time.perf_counter() - began)


def with_torchft(
    model: nn.Module, optimizer: torch.optim.Optimizer, rank: int
) -> tuple[Any, Any, Iterable[int]]:
    import torchft

    def load(state: dict[str, Any]) -> None:
        model.load_state_dict(state["model"])
        optimizer.load_state_dict(state["optimizer"])

    def reduce(manager: torchft.Manager, bucket: dist.GradBucket) -> object:
        manager.allreduce(bucket.buffer()).wait()
        reduced: Any = torch.futures.Future()
        reduced.set_result(bucket.buffer())
        return reduced

    # The hook of torchft 0.2.0 waits too, but fails an assertion if a peer dies meanwhile.
    reduce.__annotations__.clear()
    torchft.DistributedDataParallel._comm_hook = staticmethod(reduce)
    manager = torchft.Manager(
        torchft.ProcessGroupGloo(TIMEOUT),
        load,
        lambda: {"model": model.state_dict(), "optimizer": optimizer.state_dict()},
        min_replica_size=1,
        timeout=TIMEOUT,
        replica_id=f"replica{rank}",
        hostname="127.0.0.1",
    )
    steps = iter(manager.current_step, None)
    return (
        torchft.DistributedDataParallel(manager, model),
        torchft.Optimizer(manager, optimizer),
        steps,
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("recovery", choices=["runyard", "checkpoints", "async_save", "torchft"])
    parser.add_argument("--steps", type=int, default=10**9)
    parser.add_argument("--layers", type=int, default=6)
    parser.add_argument("--every", type=int, default=15, help="steps between checkpoints")
    parser.add_argument("--folder", type=Path, default=Path())
    args = parser.parse_args()
    rank = int(os.environ.get("REPLICA_GROUP_ID", os.environ["RANK"]))
    say("rank", rank, os.getpid())
    # The benchmark's deadlock: this rank waits for ever, and its peer for it.
    signal.signal(signal.SIGUSR1, lambda *_: time.sleep(10**6))
    torch.set_num_threads(1)

    model = build(args.layers)
    optimizer = torch.optim.AdamW(model.parameters(), lr=1e-4)
    torch.manual_seed(1 + rank)
    steps: Iterable[int]
    if args.recovery == "torchft":
        model, optimizer, steps = with_torchft(model, optimizer, rank)
    elif args.recovery == "runyard":
        import runyard

        dist.init_process_group("gloo")
        model, began = nn.parallel.DistributedDataParallel(model), time.perf_counter()
        steps = runyard.steps(args.steps, model=model, optimizer=optimizer)
    else:
        dist.init_process_group("gloo", timeout=TIMEOUT)
        model = nn.parallel.DistributedDataParallel(model)
        saving = with_checkpoints if args.recovery == "checkpoints" else with_async_save
        steps = saving(model, optimizer, args)

    is_restoring = args.recovery == "runyard"
    for step in steps:
        if is_restoring and rank == 0:
            say("restored", time.perf_counter() - began)
        began, is_restoring = time.perf_counter(), False
        optimizer.zero_grad()
        tokens = torch.randint(VOCABULARY, (BATCH, LENGTH + 1))
        logits = model(tokens[:, :-1])
        nn.functional.cross_entropy(logits.flatten(0, 1), tokens[:, 1:].flatten()).backward()
        optimizer.step()
        say("step", rank, step, time.perf_counter() - began)
    weights = b"".join(it.detach().numpy().tobytes() for it in model.parameters())
    say("weights", hashlib.sha256(weights).hexdigest())


if __name__ == "__main__":
    main()
