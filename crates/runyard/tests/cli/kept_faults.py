"""Strikes at a seeded call inside a step, an optimizer's update, a copy or a restore.

With `--write-every=1ms`, a write to the output folder is always under way too.
"""

import os
import random
import signal
import sys
import time
from pathlib import Path

FAULTS = 10
# Each with the function that it begins with, and about how many calls it makes.
MOMENTS = {
    "pass": ("backward", 60),
    "update": ("_single_tensor_adam", 12),
    "copy": ("fill", 40),
    "capture": ("keep", 1500),
    "restore": ("restore", 800),
}


def parent(pid):
    return int(Path(f"/proc/{pid}/stat").read_text().rpartition(")")[2].split()[1])


def arm(seed, rank, ranks):
    """Counts faults in the output folder, since a lost node may cost an attempt that has none."""
    folder = Path(os.environ["RUNYARD_OUTPUT_DIR"])
    number = len(list(folder.glob("fault-*")))
    chance = random.Random(seed * 1000 + number)
    moment = chance.choice([it for it in MOMENTS if number > 1 or it != "restore"])
    function, calls = MOMENTS[moment]
    action = chance.choices(["kill", "stop", "agent"], [10, 1, 1])[0]
    if number == random.Random(seed).randrange(2, FAULTS):
        action = "node"
    if number >= FAULTS or chance.randrange(ranks) != rank:
        return
    entries, calls = 1 if moment == "restore" else chance.randint(3, 5), chance.randrange(calls)

    def on_call(frame, event, _):
        nonlocal entries, calls
        if entries > 0:
            is_restoring = frame.f_code.co_filename.endswith("_tensors.py")
            entries -= event == "call" and frame.f_code.co_name == function and not is_restoring
            return
        calls -= event in ("call", "c_call")
        if calls >= 0:
            return
        sys.setprofile(None)
        (folder / f"fault-{number}").touch()
        print(f"fault {action} in {moment}\n", end="", flush=True)
        victims = [os.getpid() if action in ("kill", "stop") else os.getppid()]
        if action == "node":
            victims = [parent(parent(victims[0])), parent(victims[0]), *victims]
        time.sleep(0.05 * (action in ("agent", "node")))  # For the line above to be passed on.
        for victim in victims:
            os.kill(victim, signal.SIGSTOP if action == "stop" else signal.SIGKILL)
        time.sleep(3600)

    sys.setprofile(on_call)
