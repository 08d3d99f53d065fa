"""Most tests of frames share one session, since starting one takes longer than they do."""

import importlib.util
import os

import pytest

import runyard

NEEDED = ("duckdb", "pyarrow", "fsspec", "pandas")
if "RUNYARD_TEST_NO_SKIPS" not in os.environ and not all(map(importlib.util.find_spec, NEEDED)):
    pytest.skip("frames need `pip install runyard[data] pandas`", allow_module_level=True)


@pytest.fixture(autouse=True)
def no_smallpond_settings(monkeypatch):
    for name in [name for name in os.environ if name.startswith("SP_")]:
        monkeypatch.delenv(name)


@pytest.fixture(scope="session")
def sp(tmp_path_factory):
    folder = tmp_path_factory.mktemp("shared")
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("RUNYARD_HOME", str(folder / "home"))
        patch.setenv("XDG_CONFIG_HOME", str(folder / "config"))
        patch.chdir(folder)
        root = folder / "the team's [data] root"
        session = runyard.data.init(data_root=root, backend="local", resources={"cpus": 2})
    with session:
        yield session
