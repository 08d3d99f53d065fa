"""Waits to be disturbed, and finishes in the attempt that its argument names."""

import fcntl
import os
import signal
import socket
import sys
import time

env = os.environ
# The testbed's hosts share one kernel, so this lock fails if the rank runs anywhere else.
lock = open(f"{env['RUNYARD_OUTPUT_DIR']}/{env['RANK']}.lock", "w")  # noqa: SIM115
try:
    fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
except BlockingIOError:
    print("this rank runs twice")
    sys.exit(99)


def save(number, _):
    print(f"attempt {env['RUNYARD_ATTEMPT']} saved on {signal.Signals(number).name}")
    sys.exit(0)


signal.signal(signal.SIGTERM, save)
signal.signal(signal.SIGUSR1, save)
print(f"attempt {env['RUNYARD_ATTEMPT']} of {env['WORLD_SIZE']} on {socket.gethostname()}")
while int(env["RUNYARD_ATTEMPT"]) < int(sys.argv[1]):
    time.sleep(0.1)
