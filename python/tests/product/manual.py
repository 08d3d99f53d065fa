"""Reads the commands out of the manual, and runs them as a reader would."""

import json
import os
import re
import subprocess
from pathlib import Path

from runyard import _binary

REPOSITORY = Path(__file__).resolve().parents[3]
IMAGE = "localhost/runyard-base:test"
NO_LIBC_IMAGE = "localhost/runyard-pause:test"


def blocks(page, language="sh"):
    text = (REPOSITORY / page).read_text()
    return re.findall(rf"^```{language}\n(.*?)^```$", text, re.MULTILINE | re.DOTALL)


def search_path(*folders):
    """runyard comes last, so that the Python beside it hides none that was asked for."""
    return os.pathsep.join(map(str, [*folders, Path(_binary.path()).parent, os.environ["PATH"]]))


def start(lines, **how):
    # Not `-x`: tests read the output, and a pipeline's commands trace themselves in any order.
    name_the_failure = """trap 'echo "failed: $BASH_COMMAND" >&2' ERR"""
    words = ["bash", "-euo", "pipefail", "-c", f"{name_the_failure}\n{lines}"]
    pipes = {"stdin": subprocess.DEVNULL, "stdout": subprocess.PIPE, "stderr": subprocess.STDOUT}
    return subprocess.Popen(words, text=True, **pipes, **how)


def finish(process, timeout=300):
    with process:
        try:
            printed, _ = process.communicate(timeout=timeout)
        finally:
            process.kill()
    assert process.returncode == 0, printed
    return printed


def shell(lines, timeout=300, **how):
    return finish(start(lines, **how), timeout)


def claim(name):
    """Makes a claim in the default namespace. The testbed's volumes are few, so it is kept."""
    spec = {"accessModes": ["ReadWriteMany"], "resources": {"requests": {"storage": "1Gi"}}}
    kind = {"apiVersion": "v1", "kind": "PersistentVolumeClaim"}
    text = json.dumps({**kind, "metadata": {"name": name}, "spec": spec})
    subprocess.run(["kubectl", "apply", "-f-"], input=text, text=True, check=True)
