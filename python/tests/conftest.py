"""The tests use the installed package, each in a project and a home of its own."""

import contextlib
import json
import os
import random
import re
import shutil
import signal
import socket
import subprocess
import sys
import uuid
from pathlib import Path

import pytest

import runyard
from runyard import _binary

# In the background it is ignored, and the processes that tests interrupt would inherit that.
signal.signal(signal.SIGINT, signal.default_int_handler)
# Many images set it. Each of a thousand workers would then compile the agent's copy of the package.
os.environ.pop("PYTHONDONTWRITEBYTECODE", None)


@pytest.fixture(autouse=True)
def project(tmp_path, monkeypatch):
    for name in list(os.environ):
        is_ours = name.startswith(("RUNYARD_", "AUDIOCRAFT_"))
        if is_ours and not name.startswith(("RUNYARD_TEST", "RUNYARD_BINARY")):
            monkeypatch.delenv(name)
    monkeypatch.setenv("RUNYARD_HOME", str(tmp_path / "home"))
    monkeypatch.setenv("XDG_CONFIG_HOME", str(tmp_path / "config"))
    folder = tmp_path / "my project"
    folder.mkdir()
    monkeypatch.chdir(folder)
    yield folder
    for run in (tmp_path / "home/runs").glob("[a-z]*"):
        runyard.Run(run.name).cancel(force=True)


@pytest.fixture
def require():
    """Gives the variable that says where something outside is. Without it, the test is skipped."""

    def variable(name):
        if name not in os.environ:
            leave = pytest.fail if "RUNYARD_TEST_NO_SKIPS" in os.environ else pytest.skip
            leave(f"{name} is not set; see testbed/README.md")
        return os.environ[name]

    return variable


@pytest.fixture
def script(project):
    """Runs source as a user's script, and returns what it printed."""

    def run(source, python=sys.executable, name="main.py"):
        (project / name).write_text(source)
        done = subprocess.run([python, name], capture_output=True, text=True, timeout=240)
        assert done.returncode == 0, done.stderr
        return done.stdout

    return run


@pytest.fixture
def script_for_image(script, monkeypatch, tmp_path):
    """Like `script`, under the test image's Python, which borrows this one's packages."""
    import cloudpickle

    for package in (runyard, cloudpickle):
        shutil.copytree(Path(package.__file__).parent, tmp_path / "borrowed" / package.__name__)
    binary = os.environ.get("RUNYARD_BINARY", Path(sys.executable).with_name("runyard"))
    monkeypatch.setenv("RUNYARD_BINARY", str(binary))
    borrow = f"import sys\nsys.path.append({str(tmp_path / 'borrowed')!r})\n"
    return lambda source: script(borrow + source, "/usr/bin/python3")


@pytest.fixture
def claim(require, monkeypatch):
    """The name of a new one, on the cluster that commands then use."""
    monkeypatch.setenv("KUBECONFIG", require("RUNYARD_TEST_KUBECONFIG"))
    name = f"python-{uuid.uuid4().hex[:8]}"
    claim = {
        "apiVersion": "v1",
        "kind": "PersistentVolumeClaim",
        "metadata": {"name": name},
        "spec": {"accessModes": ["ReadWriteMany"], "resources": {"requests": {"storage": "1Gi"}}},
    }
    subprocess.run(["kubectl", "create", "-f", "-"], input=json.dumps(claim).encode(), check=True)
    yield name
    subprocess.run(["kubectl", "delete", "pvc", name, "--wait=false"], check=True)


@pytest.fixture
def command():
    """Starts the runyard command, whose workers get this Python unless told another."""
    started = []

    def start(*arguments, python=sys.executable, before=(), **variables):
        path = f"{Path(python).parent}{os.pathsep}{os.environ['PATH']}"
        words = [*before, _binary.path(), *map(str, arguments)]
        pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "stdin": subprocess.DEVNULL}
        started.append(
            Command(words, env={**os.environ, "PATH": path, **variables}, text=True, **pipes)
        )
        return started[-1]

    yield start
    for process in started:
        with process:
            process.kill()


class Command(subprocess.Popen):
    def ends(self, status=0):
        """Returns its lines of stdout, sorted and without ranks, and keeps stderr as `errors`."""
        printed, self.errors = self.communicate(timeout=240)
        assert self.returncode == status, printed + self.errors
        return sorted(re.sub(r"^\[\d+\] ", "", line) for line in printed.splitlines())


@pytest.fixture
def free_port():
    """Gives the first of ten free ports, below those that the kernel and runyard hand out."""

    def is_free(port):
        with socket.socket() as probe, contextlib.suppress(OSError):
            probe.bind(("127.0.0.1", port))
            return True

    firsts = iter(random.sample(range(10_000, 15_000, 10), 500))
    return lambda: next(it for it in firsts if all(map(is_free, range(it, it + 10))))


@pytest.fixture
def redis(free_port, tmp_path):
    """A real server of the test's own, on loopback."""
    if not shutil.which("redis-server"):
        leave = pytest.fail if "RUNYARD_TEST_NO_SKIPS" in os.environ else pytest.skip
        leave("there is no redis-server")
    server = Redis(free_port(), tmp_path)
    server.start()
    yield server
    server.stop()


class Redis:
    def __init__(self, port, folder):
        self.port, self.folder, self.url = port, folder, f"redis://127.0.0.1:{port}"
        self.flags = []

    def start(self):
        words = ["redis-server", "--bind", "127.0.0.1", "--port", str(self.port), "--save", ""]
        self.process = subprocess.Popen(words + self.flags, cwd=self.folder, stdout=subprocess.PIPE)
        assert any(b"Ready to accept" in line for line in self.process.stdout)

    def stop(self):
        with self.process:
            self.process.kill()

    def call(self, *words, stdin=b""):
        words = ["redis-cli", "-h", "127.0.0.1", "-p", str(self.port), *words]
        return subprocess.check_output(words, input=stdin).decode().split()
