"""Each way to install runyard gives one that works far from its source."""

import importlib.metadata
import os
import shutil
import subprocess
import sys
from pathlib import Path

import manual
import pytest

HOUR = 3600


def check(folder, docker, project):
    """Runs the README's job with no variable of this test's, and a job where there is no libc."""
    shutil.copytree(manual.REPOSITORY / "examples", project / "examples")
    clean = {"PATH": f"{folder}:/usr/bin:/bin", "HOME": str(project), "DOCKER_HOST": docker}
    printed = manual.shell("runyard run -f examples/train.yaml", env=clean)
    assert "succeeded" in printed and "1 restart" in printed
    assert "runyard/__init__.py" in manual.shell(
        "runyard run /usr/bin/python3 -c 'import runyard; print(runyard.__file__)'", env=clean
    )
    bare = f"-b docker --image {manual.NO_LIBC_IMAGE} -o entrypoint=false -j 2x1"
    printed = manual.shell(f"runyard run {bare} /catatonit --version", env=clean)
    assert printed.count("tini version") == 2, printed


@pytest.fixture
def docker(require):
    require("RUNYARD_TEST_DOCKER")
    return os.environ.get("DOCKER_HOST", "unix:///var/run/docker.sock")


@pytest.fixture
def clone(tmp_path):
    subprocess.run(["git", "clone", "--quiet", manual.REPOSITORY, tmp_path / "clone"], check=True)
    return tmp_path / "clone"


def test_the_wheel_under_test(require, docker, project):
    require("RUNYARD_TEST_WHEEL")
    assert "-none-manylinux_2_17_" in importlib.metadata.distribution("runyard").read_text("WHEEL")
    folder = Path(sys.executable).parent
    linked = subprocess.run(["ldd", folder / "runyard"], capture_output=True, text=True)
    assert "not a dynamic executable" in linked.stderr
    check(folder, docker, project)


@pytest.mark.slow
@pytest.mark.parametrize("lines", manual.blocks("docs/install.md"), ids=["pip", "cargo", "wheel"])
def test_each_way_to_install(lines, clone, docker, project, tmp_path):
    prefix = tmp_path / "environment"
    subprocess.run([sys.executable, "-m", "venv", prefix], check=True)
    own = {"PATH": f"{prefix}/bin:{os.environ['PATH']}", "CARGO_INSTALL_ROOT": str(prefix)}
    manual.shell(lines, HOUR, cwd=clone, env={**os.environ, **own})
    shutil.rmtree(clone)
    assert (prefix / "bin/runyard").exists()
    check(prefix / "bin", docker, project)


@pytest.mark.slow
def test_the_readme_on_a_fresh_clone(clone):
    kept = ("PATH", "HOME", "CARGO_", "RUSTUP_", "RUNYARD_HOME")
    clean = {name: value for name, value in os.environ.items() if name.startswith(kept)}
    printed = manual.shell("".join(manual.blocks("README.md")), HOUR, cwd=clone, env=clean)
    assert "1 restart" in printed and "test result: ok" in printed
