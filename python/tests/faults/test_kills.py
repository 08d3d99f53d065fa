"""Kills runyard's own processes at random points.

RUNYARD_TEST_KILLS is the number of rounds, and RUNYARD_TEST_SEED chooses other ones.
"""

import itertools
import os
import random
import time

import pytest
from workloads import PATIENCE, WORKLOADS, Frames, eventually, kill, state_of

ROUNDS = int(os.environ.get("RUNYARD_TEST_KILLS", "4"))
SEED = os.environ.get("RUNYARD_TEST_SEED", "1")
# Beside these, each has a client, a leader, and a machine that may go down.
VICTIMS = {
    "gang": ["member"],
    "sweep": ["pace"],
    "tasks": ["member", "runner"],
    "frames": ["member", "runner", "executor"],
}
# Of an agent's processes, from the outermost. Only a run that may lose a node has three.
LAYERS = {"inner": slice(-1, None), "outer": slice(-2, -1), "top": slice(1), "all": slice(None)}


def agents(workload, leading):
    """The processes of each agent that leads, or of each that does not."""
    found = {pid: it for pid, it in workload.processes().items() if it[1][1:2] == ["agent"]}
    for pid, (parent, words) in sorted(found.items()):
        if parent in found:
            continue
        chain, depth = [pid], 2 + any(word.startswith("--replace-after") for word in words)
        while below := [child for child, it in found.items() if it[0] == chain[-1]]:
            chain.append(below[0])
        lease = state_of(words[words.index("--record") + 1]).get("lease") or {}
        is_lead = str(lease.get("node")) == words[words.index("--node") + 1]
        if len(chain) >= depth and is_lead == leading:
            yield chain[:depth]


def find(workload, client, victim):
    who, _, layer = victim.partition(" ")
    if who == "client":
        return [client.pid] if client.poll() is None else []
    if who == "machine":
        return [*workload.processes()]
    if layer:
        return next(agents(workload, who == "lead"), [])[LAYERS[layer]]
    return [pid for pid, (_, words) in workload.processes().items() if words[1:2] == [who]][:1]


def strike(name, workload, command, rng):
    """Returns the work that was finished before the kill, or None if the victim had gone."""
    victim = rng.choice(["client", "lead", "machine", *VICTIMS[name]])
    if victim in ("lead", "member"):
        victim += " " + rng.choice([*LAYERS])
    left = workload.pieces - len(workload.finished())
    pieces = rng.choice([0, left, *(rng.randint(0, left) for _ in range(2))])
    delay = rng.choice([0, 0.005, 0.03, 0.1]) * rng.random()
    print(f"{name}: {victim}, {delay:.3f} s after {pieces} of {left} pieces have begun")

    def progress():
        signs = [*workload.home.glob("runs/*"), *workload.home.glob("runs/*/state/*")]
        return sum(workload.trace().values()), set(signs)

    def is_due():
        begun, signs = progress()
        has_come = begun >= before[0] + pieces and signs != before[1]
        return (has_come and find(workload, client, victim)) or client.poll() is not None

    before, litter = progress(), {*workload.temporary.iterdir()}
    client = workload.start(command)
    eventually(workload.console, is_due, pause=0.002 if pieces == 0 else 0.02)
    time.sleep(delay)
    finished, trace = workload.finished(), workload.trace()
    has_hit = workload.kill_all() if victim == "machine" else kill(find(workload, client, victim))
    status = client.wait(PATIENCE)
    assert "panicked" not in workload.console()
    workload.check_at_rest()
    assert victim == "machine" or {*workload.temporary.iterdir()} <= litter
    if status == 0:
        assert workload.result() == workload.expected
    print(f"  {'hit' if has_hit else 'missed'}; status {status}")
    # A named job that has succeeded removes its files.
    if isinstance(workload, Frames) and "end" in workload.trace():
        finished = set()
    return {piece: trace[piece] for piece in finished} if has_hit else None


@pytest.mark.parametrize(("number", "name"), [*zip(range(ROUNDS), itertools.cycle(WORKLOADS))])
def test_a_kill_loses_nothing_and_leaves_nothing(number, name, tmp_path):
    rng = random.Random(f"{SEED}.{number}")
    for attempt in itertools.count():
        with WORKLOADS[name](tmp_path / str(attempt)) as workload:
            workload.restarts = rng.randint(0, 1)
            finished = strike(name, workload, workload.command(), rng)
            if finished is None:
                continue
            # What the user does next may be killed too.
            if rng.random() < 0.3 and (command := workload.command_again()):
                finished = strike(name, workload, command, rng) or {}
            workload.finish()
            workload.check_at_rest()
            assert {piece: workload.trace()[piece] for piece in finished} == finished
            return
