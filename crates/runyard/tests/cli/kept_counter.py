"""Keeps a state that depends on every step's random number, with no framework, so any node runs it.

Its arguments are the steps, and what rank 0 does in each attempt: `STEP:ACTION`. With `hold`,
every rank waits there, with heartbeats, to be stopped.
"""

import os
import random
import signal
import sys
import time

import runyard

rank, attempt = (int(os.environ.get(name, 0)) for name in ("RUNYARD_RANK", "RUNYARD_ATTEMPT"))
at, _, action = [*sys.argv[2:], *[""] * (attempt + 1)][attempt].partition(":")
if at == "start":
    os.kill(os.getpid(), signal.SIGSTOP)
random.seed(rank)
state = {"value": 0}
for step in runyard.steps(int(sys.argv[1]), state=state):
    if str(step) == at and (rank == 0 or action == "hold"):
        print(f"{action} at {step}", flush=True)
        if action == "raise":
            raise ValueError("a bad batch")
        if action == "exit":
            state["value"] = "half of a step"
            sys.exit(0)
        if action == "break":
            break
        if action in ("kill", "stop", "agent"):
            victim = os.getppid() if action == "agent" else os.getpid()
            os.kill(victim, signal.SIGSTOP if action == "stop" else signal.SIGKILL)
        while True:
            time.sleep(0.1)
            if action == "hold":
                runyard.heartbeat()
    state["value"] = hash((state["value"], random.getrandbits(32)))
    print(f"attempt {attempt} did {step + 1}", flush=True)

expected, generator = 0, random.Random(rank)
for _ in range(int(at if action == "break" else sys.argv[1])):
    expected = hash((expected, generator.getrandbits(32)))
assert state["value"] == expected
print("the state is right", flush=True)
