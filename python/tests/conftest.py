"""The tests use the installed package, each in a project and a home of its own."""

import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

import runyard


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
