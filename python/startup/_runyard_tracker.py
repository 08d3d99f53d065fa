"""Runs XGBoost's tracker for one attempt. Its port, or why it has none, goes to stdin's socket."""

import contextlib
import importlib
import os
import signal
import sys
import threading
from typing import Any

# Workers print through the tracker, and may have ended before it has written their last lines.
LAST_WORDS_SECONDS = 1


def serve(tracker: Any) -> None:
    with contextlib.suppress(ValueError):  # A worker has failed, and its own error says more.
        tracker.wait_for()
    os.kill(os.getpid(), signal.SIGTERM)


def main(address: str, workers: str) -> None:
    signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGTERM])
    with open(0, "w") as hub:
        try:
            tracker = importlib.import_module("xgboost.tracker").RabitTracker(
                n_workers=int(workers), host_ip=address, sortby="task"
            )
            tracker.start()
            hub.write(str(tracker.worker_args()["dmlc_tracker_port"]))
        except Exception as error:
            hub.write(f"{type(error).__name__}: {error}".splitlines()[0])
            return
    server = threading.Thread(target=serve, args=[tracker])
    server.start()
    signal.sigwait([signal.SIGTERM])
    server.join(LAST_WORDS_SECONDS)
    sys.stdout.flush()
    os._exit(0)


if __name__ == "__main__":
    main(*sys.argv[1:])
