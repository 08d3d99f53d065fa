"""The three roles of roles.yaml. They talk through files, so they must share the output folder."""

from __future__ import annotations

import argparse
import json
import os
import random
import time
from pathlib import Path

ROUNDS = 20
PULLS = 50


def publish(path: Path, value: object) -> None:
    # Renamed into place, so that no reader sees half a file.
    partial = path.with_suffix(".partial")
    partial.write_text(json.dumps(value))
    partial.replace(path)


def prepare(folder: Path) -> None:
    odds = [0.2, 0.5, 0.7, 0.4]
    publish(folder / "odds.json", odds)
    print(f"set up {len(odds)} machines")


def act(folder: Path, crash: bool) -> None:
    odds = json.loads((folder / "odds.json").read_text())
    rank, attempt = os.environ["RANK"], os.environ["RUNYARD_ATTEMPT"]
    print(f"actor {rank} is playing, attempt {attempt}")
    if crash and rank == "1" and attempt == "0":
        raise RuntimeError("the machine jammed")
    while True:
        wins = [sum(random.random() < chance for _ in range(PULLS)) for chance in odds]
        publish(folder / f"round-{rank}-{time.time_ns()}.json", wins)
        time.sleep(0.2)


def learn(folder: Path) -> None:
    while len(paths := list(folder.glob("round-*.json"))) < ROUNDS:
        time.sleep(0.1)
    rounds = [json.loads(path.read_text()) for path in paths]
    rates = [sum(wins) / (PULLS * len(rounds)) for wins in zip(*rounds)]
    print(f"machine {rates.index(max(rates))} pays best: {max(rates):.0%} of pulls")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("role", choices=["prepare", "act", "learn"])
    parser.add_argument("--crash", action="store_true", help="fail actor 1 in its first attempt")
    args = parser.parse_args()
    folder = Path(os.environ["RUNYARD_OUTPUT_DIR"])
    if args.role == "prepare":
        prepare(folder)
    elif args.role == "act":
        act(folder, args.crash)
    else:
        learn(folder)


if __name__ == "__main__":
    main()
