"""Fits a line by gradient descent. Rank 1 is killed halfway, and the run loses no step.

    runyard run -j 2x1 examples/kept.py

With PyTorch, give `runyard.steps` the model and the optimizer in place of the dict.
"""

import os
import random
import signal
import time

import runyard

STEPS = 40
RANK, ATTEMPT = (os.environ.get(name) for name in ("RUNYARD_RANK", "RUNYARD_ATTEMPT"))

random.seed(0)
line = {"slope": 0.0}
for step in runyard.steps(STEPS, line=line):
    time.sleep(0.1)  # A real step takes a while.
    if (RANK, ATTEMPT, step) == ("1", "0", STEPS // 2):
        os.kill(os.getpid(), signal.SIGKILL)
    x = random.gauss(0, 1)
    line["slope"] -= 0.1 * (line["slope"] * x - 3 * x) * x
    if RANK != "1" and (step + 1) % 5 == 0:
        print(f"step {step + 1}: slope {line['slope']:.6f}")
