"""Disks that are full or read-only.

RUNYARD_TEST_FREE_PAGES is how many amounts of free space are tried at submission.
"""

import contextlib
import os
import re
import subprocess
import sys
from pathlib import Path

import pytest
from workloads import AS_A_USER, PATIENCE, WORKLOADS, leave_out

from runyard import _binary

FREE_PAGES = range(int(os.environ.get("RUNYARD_TEST_FREE_PAGES", "1")))
PAGE = os.sysconf("SC_PAGE_SIZE")
FULL = re.compile("No space left on device|disk .* is full")
# Runs a command for which $FOLDERS are full. It still sees what $KEPT names in /tmp.
HIDE = """
full=$(dirname "$0")/full
mount -t tmpfs -o size=4k tmpfs "$full"
echo > "$full/filler"
for name in $KEPT; do
    mkdir "$full/$name"
    mount --rbind "/tmp/$name" "$full/$name"
done
for folder in $FOLDERS; do
    mount --rbind "$full" "$folder"
    full=$folder
done
exec "$@"
"""


@contextlib.contextmanager
def mounted(folder, *how):
    done = subprocess.run(["mount", *how, folder], capture_output=True, text=True)
    if done.returncode != 0:
        leave_out(f"cannot mount: {done.stderr}")
    try:
        yield
    finally:
        subprocess.run(["umount", "--lazy", folder], check=True)


def read_only(folder):
    return mounted(folder, "-o", "bind,ro", folder)


@pytest.fixture(params=WORKLOADS)
def workload(request, tmp_path):
    with WORKLOADS[request.param](tmp_path / "work") as workload:
        yield workload


@pytest.fixture
def disk():
    """The folder of the home that is on a small disk."""
    return "."


@pytest.fixture
def fill(workload, disk):
    """Gives what fills the disk, which returns the file to remove."""
    folder = workload.home / disk
    folder.mkdir(exist_ok=True)

    def fill(free_pages=0):
        filler = folder / "filler"
        with filler.open("wb", buffering=0) as file:
            with contextlib.suppress(OSError):
                while True:
                    file.write(bytes(1 << 20))
            file.truncate(file.tell() - free_pages * PAGE)
        return filler

    with mounted(folder, "-t", "tmpfs", "-o", f"size={1024 * PAGE}", "tmpfs"):
        yield fill


def check_full_disk(workload, client, filler):
    """It succeeds or says why not, and goes on to the right result once there is room."""
    status = client.wait(PATIENCE)
    workload.check_at_rest()
    if status == 0:
        assert workload.result() == workload.expected
    else:
        assert FULL.search(workload.console()), workload.console()
        assert not re.search("panicked|^OSError[^\n]*\n\\Z", workload.console(), re.MULTILINE)
    finished, trace = workload.finished(), workload.trace()
    filler.unlink()
    workload.finish()
    assert all(workload.trace()[piece] == trace[piece] for piece in finished)
    return status


@pytest.mark.parametrize("free_pages", FREE_PAGES)
def test_a_disk_that_is_full_at_submission(workload, fill, free_pages):
    filler = fill(free_pages)
    check_full_disk(workload, workload.start(), filler)


@pytest.mark.parametrize("disk", [".", "output"])
def test_a_disk_that_fills_in_mid_run(workload, fill):
    with workload.held_at(workload.middle) as client:
        filler = fill()
    check_full_disk(workload, client, filler)


def test_a_disk_that_fills_at_the_end_costs_no_success(workload, fill):
    with workload.held_at(workload.last) as client:
        workload.wait_for_result()
        filler = fill()
    assert check_full_disk(workload, client, filler) == 0
    assert {run["state"] for run in workload.runs()} == {"succeeded"}


@pytest.mark.parametrize("folders", [["/tmp"], ["/tmp", "/dev/shm"]], ids=["one", "all"])
def test_temporary_folders_that_are_full(workload, folders, tmp_path):
    (tmp_path / "hide.sh").write_text(HIDE)
    (tmp_path / "full").mkdir()
    needed = [tmp_path, sys.prefix, _binary.path(), _binary.__file__]
    below = [Path(it).resolve().parts for it in needed]
    kept = {parts[2] for parts in below if parts[1] == "tmp"}
    if subprocess.run(["unshare", "--mount", "true"]).returncode != 0:
        leave_out("cannot mount")
    workload.env.update(TMPDIR="/tmp", KEPT=" ".join(kept), FOLDERS=" ".join(folders))
    workload.before = ["unshare", "--mount", "sh", "-e", tmp_path / "hide.sh", *AS_A_USER]
    status = workload.start().wait(PATIENCE)
    workload.check_at_rest()
    if status != 0:
        assert len(folders) > 1, workload.console()
        assert FULL.search(workload.console()), workload.console()
    workload.before = AS_A_USER
    workload.finish()


def test_a_read_only_home_can_be_read_and_refuses_the_rest(workload):
    with workload.held_at(workload.middle) as client:
        workload.kill_all()
    client.wait()
    with read_only(workload.home):
        workload.check_at_rest()
        assert workload.runs()[0]["state"] == "lost"
        assert workload.start(workload.command_again()).wait(PATIENCE) != 0
        assert re.search("Read-only file system.*\n +help: ", workload.console())
        refusal = workload.call("rm", workload.runs()[0]["id"])
        assert refusal.returncode != 0
        assert "Read-only file system" in refusal.stderr
    workload.finish()


def test_a_record_that_turns_read_only_stops_no_worker(tmp_path):
    with WORKLOADS["gang"](tmp_path / "work") as workload, contextlib.ExitStack() as stack:
        with workload.held_at(workload.middle) as client:
            stack.enter_context(read_only(workload.home / "runs"))
        client.wait(PATIENCE)
        assert workload.result() == workload.expected
        assert "the run has succeeded, but its record cannot say so" in workload.console()
        workload.check_at_rest()
