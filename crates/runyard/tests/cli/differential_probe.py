"""Writes down what a worker sees, in the folder that SEEN names."""

import json
import os
import sys

seen = {"args": sys.argv, "folder": os.getcwd(), "env": dict(os.environ)}
name = os.environ.get("RANK") or os.environ.get("WHO", "only")
with open(os.path.join(os.environ["SEEN"], name), "w") as file:
    json.dump(seen, file)
# One write: the real torchrun's workers share a pipe, where the pieces of a print would mix.
sys.stdout.write(f"hello from {name}\n")
sys.exit(3 if "--fail" in sys.argv else 0)
