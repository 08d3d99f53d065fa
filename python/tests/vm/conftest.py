import os
import subprocess
from collections.abc import Callable, Iterator

import pytest
from guest import Guest

from runyard import _binary

EXPORTS = {"nfs4": "/home/ada", "nfs3": "/scratch/ada"}


@pytest.fixture(scope="session")
def installed() -> None:
    if "RUNYARD_TEST_VM" in os.environ:
        subprocess.run([os.environ["RUNYARD_TEST_VM"], "install", _binary.path()], check=True)


@pytest.fixture(params=EXPORTS)
def guest(
    request: pytest.FixtureRequest, require: Callable[[str], str], installed: None
) -> Iterator[Guest]:
    require("RUNYARD_TEST_VM")
    guest = Guest(EXPORTS[request.param])
    yield guest
    guest.close()
