"""Data-parallel training of a small neural network, with nothing but the standard library.

    runyard run -j 2x2 examples/train.py
    runyard run -j 2x2 --restarts 1 examples/train.py --crash-at 120

The network learns which points of a square lie on a ring. Each rank computes gradients on its own
shard, and all ranks apply the average. Both commands end with the same weights.
"""

from __future__ import annotations

import argparse
import hashlib
import json
import math
import os
import random
import socket
import struct
import time
from pathlib import Path

HIDDEN = 16
SIZE = 4 * HIDDEN  # a hidden unit has two input weights, a bias and an output weight
SAMPLES = 4096
BATCH = 32
LEARNING_RATE = 0.3
MOMENTUM = 0.9
CHECKPOINT_EVERY = 50

Sample = tuple[float, float, bool]


class Group:
    """The ranks of the job. Each has a connection to rank 0, which does the adding."""

    def __init__(self) -> None:
        self.rank = int(os.environ.get("RANK", "0"))
        self.size = int(os.environ.get("WORLD_SIZE", "1"))
        self.peers: dict[int, socket.socket] = {}
        if self.size == 1:
            return
        host, port = os.environ["MASTER_ADDR"], int(os.environ["MASTER_PORT"])
        if self.rank > 0:
            self.peers[0] = meet(host, port, listen=False)
            send(self.peers[0], [self.rank])
            return
        with meet(host, port, listen=True) as server:
            while len(self.peers) < self.size - 1:
                peer, _ = server.accept()
                self.peers[int(receive(peer, 1)[0])] = peer

    def sum(self, values: list[float]) -> list[float]:
        """Adds up the lists of all ranks, element by element."""
        if self.rank > 0:
            send(self.peers[0], values)
            return receive(self.peers[0], len(values))
        rows = [values] + [receive(peer, len(values)) for peer in self.peers.values()]
        # fsum is exact, so the order in which ranks connected cannot change the result.
        total = [math.fsum(column) for column in zip(*rows)]
        for peer in self.peers.values():
            send(peer, total)
        return total


def meet(host: str, port: int, listen: bool) -> socket.socket:
    deadline = time.monotonic() + 120
    while True:
        try:
            if not listen:
                return socket.create_connection((host, port))
            family, *_, address = socket.getaddrinfo(host, port, type=socket.SOCK_STREAM)[0]
            return socket.create_server(address, family=family)
        except (ConnectionError, socket.gaierror):  # rank 0, or its name, may not be there yet
            if time.monotonic() > deadline:
                raise
            time.sleep(0.05)


def send(peer: socket.socket, values: list[float]) -> None:
    try:
        peer.sendall(struct.pack(f"!{len(values)}d", *values))
    except BrokenPipeError:
        raise ConnectionResetError("Connection closed by peer") from None


def receive(peer: socket.socket, count: int) -> list[float]:
    data = b""
    while len(data) < 8 * count:
        chunk = peer.recv(8 * count - len(data))
        if not chunk:
            raise ConnectionResetError("Connection closed by peer")
        data += chunk
    return list(struct.unpack(f"!{count}d", data))


def make_samples(seed: str) -> list[Sample]:
    rng = random.Random(seed)
    points = [(rng.uniform(-2, 2), rng.uniform(-2, 2)) for _ in range(SAMPLES)]
    return [(x, y, 0.8 < math.hypot(x, y) < 1.7) for x, y in points]


def forward(weights: list[float], x: float, y: float) -> tuple[list[float], float]:
    """Returns the hidden activations, and the log-odds that the point is on the ring."""
    hidden = [
        math.tanh(weights[i] * x + weights[i + 1] * y + weights[i + 2]) for i in range(0, SIZE, 4)
    ]
    return hidden, math.fsum(h * w for h, w in zip(hidden, weights[3::4]))


def backward(weights: list[float], batch: list[Sample]) -> list[float]:
    """Returns the gradient of the batch's summed cross-entropy, followed by that sum."""
    gradient, loss = [0.0] * SIZE, 0.0
    for x, y, label in batch:
        hidden, logit = forward(weights, x, y)
        loss += math.log1p(math.exp(-logit if label else logit))
        error = 1 / (1 + math.exp(-logit)) - label
        for i, h in zip(range(0, SIZE, 4), hidden):
            inner = error * weights[i + 3] * (1 - h * h)
            gradient[i] += inner * x
            gradient[i + 1] += inner * y
            gradient[i + 2] += inner
            gradient[i + 3] += error * h
    return [*gradient, loss]


def load(checkpoint: Path | None) -> list[float]:
    """Returns the step, the weights and their velocities, as one list."""
    if checkpoint and checkpoint.exists():
        saved = json.loads(checkpoint.read_text())
        print(f"resumed from step {saved['step']}")
        return [saved["step"], *saved["weights"], *saved["velocity"]]
    rng = random.Random("weights")
    return [0] + [rng.uniform(-1, 1) for _ in range(SIZE)] + [0.0] * SIZE


def save(checkpoint: Path, step: int, weights: list[float], velocity: list[float]) -> None:
    # A rename is atomic: a kill at any moment leaves a whole checkpoint, old or new.
    partial = checkpoint.with_suffix(".partial")
    partial.write_text(json.dumps({"step": step, "weights": weights, "velocity": velocity}))
    partial.replace(checkpoint)


def main() -> None:
    parser = argparse.ArgumentParser(description="Train a small network on several ranks.")
    parser.add_argument("--steps", type=int, default=500)
    parser.add_argument(
        "--crash-at", type=int, metavar="STEP", help="fail the last rank, in the first attempt only"
    )
    args = parser.parse_args()
    first_attempt = os.environ.get("RUNYARD_ATTEMPT", "0") == "0"
    output_dir = os.environ.get("RUNYARD_OUTPUT_DIR")
    checkpoint = Path(output_dir, "checkpoint.json") if output_dir else None

    group = Group()
    shard = make_samples("train")[group.rank :: group.size]
    # Adding zeros hands rank 0's state to the others, which need not see its folder.
    state = group.sum(load(checkpoint) if group.rank == 0 else [0.0] * (1 + 2 * SIZE))
    done, weights, velocity = int(state[0]), state[1 : 1 + SIZE], state[1 + SIZE :]

    for step in range(done + 1, args.steps + 1):
        if step == args.crash_at and first_attempt and group.rank == group.size - 1:
            raise ValueError(f"bad batch at step {step}")
        # Seeded by the step, so a resumed run draws the batches that it would have drawn.
        batch = random.Random(f"{step}/{group.rank}").choices(shard, k=BATCH)
        *gradient, loss = (v / (BATCH * group.size) for v in group.sum(backward(weights, batch)))
        velocity = [MOMENTUM * v + g for v, g in zip(velocity, gradient)]
        rate = LEARNING_RATE * min(1, 2 * (1 - step / (args.steps + 1)))  # level, then down to 0
        weights = [w - rate * v for w, v in zip(weights, velocity)]
        if group.rank == 0 and (step % CHECKPOINT_EVERY == 0 or step == args.steps):
            if checkpoint:
                save(checkpoint, step, weights, velocity)
            print(f"step {step} loss {loss:.4f}")

    held_out = make_samples("test")[group.rank :: group.size]
    [correct] = group.sum([sum((forward(weights, x, y)[1] > 0) == on for x, y, on in held_out)])
    if group.rank == 0:
        digest = hashlib.sha256(struct.pack(f"!{SIZE}d", *weights)).hexdigest()[:16]
        print(f"accuracy {correct / SAMPLES:.1%} weights {digest}")


if __name__ == "__main__":
    main()
