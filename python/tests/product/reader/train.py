"""Stands for each program of the reader's that the manual names."""

import os
import sys
import time
from pathlib import Path

import runyard


def main():
    Path(os.environ["RUNYARD_OUTPUT_DIR"], "checkpoint.pt").touch()
    runyard.log(step=1, val_loss=len(str(sys.argv)))
    print("loss 0.5")
    # Workers of separate commands stay until all have met.
    Path(f"here.{os.getpid()}").touch()
    while len(list(Path().glob("here.*"))) < int(os.environ.get("STAY_FOR", "0")):
        time.sleep(0.05)


if __name__ == "__main__":
    main()
