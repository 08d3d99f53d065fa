"""Functions are defined inside their tests, so that they travel by value, as a notebook's do."""

import json
import os
import subprocess
import sys
import threading
from pathlib import Path

import pytest

import runyard

IMAGE = "localhost/runyard-base:test"
# The image's Python is Debian's, and it has neither runyard nor cloudpickle.


def test_every_rank_returns_its_value():
    class Point:
        def __init__(self, x):
            self.x = x

    def shift(point, by, *, times):
        return Point(point.x + by * times + int(os.environ["RANK"])), sys.prefix

    run = runyard.submit(shift, Point(100), 10, kwargs={"times": 2}, nodes=3, procs=4)
    assert run.id.startswith("shift-")
    points, prefixes = zip(*runyard.find(run.id).result())
    assert [(type(point), point.x) for point in points] == [(Point, 120 + n) for n in range(12)]
    assert set(prefixes) == {sys.prefix}


def test_large_values_go_both_ways():
    noise = os.urandom(30 << 20)
    assert runyard.submit(lambda data: data[::-1], noise).result() == [noise[::-1]]


def test_the_first_exception_is_raised_with_its_traceback():
    def train():
        if os.environ["RANK"] == "1":
            raise KeyError(f"attempt {os.environ['RUNYARD_ATTEMPT']}")
        threading.Event().wait()

    crash_loop = pytest.warns(UserWarning, match="died the same way")
    with crash_loop, pytest.raises(KeyError, match="attempt 1") as raised:
        runyard.submit(train, procs=2, restarts=1).result()
    remote = raised.value.__cause__
    assert isinstance(remote, runyard.RemoteTraceback)
    assert "rank 1 on node0" in str(remote)
    assert f'File "{__file__}"' in str(remote)
    assert "in train\n    raise KeyError" in str(remote)


def test_a_restart_or_a_resume_gives_the_last_attempts_value():
    def flaky():
        attempt = int(os.environ["RUNYARD_ATTEMPT"])
        assert attempt
        return attempt

    run = runyard.submit(flaky, restarts=1)
    assert run.result() == [1]
    run.resume()
    assert run.result() == [2]


def test_ends_that_are_no_plain_exception_say_what_happened():
    class Unrebuildable(Exception):
        def __init__(self, a, b):
            super().__init__(f"{a} and {b}")

    def throw(error):
        raise error()

    for arguments, words in [
        ((lambda: os.kill(os.getpid(), 9),), "killed by SIGKILL"),
        ((sys.exit, 3), "exited with status 3"),
        ((os._exit, 0), "exited before its function returned"),
        ((throw, lambda: Unrebuildable(1, 2)), "1 and 2"),
        ((throw, lambda: ValueError(threading.Lock())), "ValueError: <unlocked"),
    ]:
        with pytest.raises(runyard.RunFailed, match=words):
            runyard.submit(*arguments).result()
    with pytest.raises(TypeError, match="cannot pickle"):
        runyard.submit(lambda: threading.Lock()).result()
    assert runyard.submit(sys.exit).result() == [None]

    run = runyard.submit(lambda: threading.Event().wait())
    run.cancel()
    with pytest.raises(runyard.RunFailed, match="was cancelled") as raised:
        run.result()
    assert raised.value.status.state == "cancelled"


def test_what_cannot_work_is_refused_before_it_starts():
    with pytest.raises(runyard.BadInput, match="cannot be sent"):
        runyard.submit(print, threading.Lock())
    with pytest.raises(runyard.BadInput, match="go in kwargs"):
        runyard.submit(print, lr=0.1)
    with pytest.raises(runyard.BadInput, match="output_claim"):
        runyard.submit(print, backend="kubernetes", image=IMAGE)
    assert runyard.runs() == []
    with pytest.raises(runyard.BadInput, match="no function's run"):
        runyard.submit(runyard.Job(["true"])).result()


def test_a_function_on_slurm_imports_the_snapshots_modules(require, project, script):
    require("RUNYARD_TEST_SLURM")
    (project / "tools").mkdir()
    (project / "tools/helper.py").write_text(
        "import socket\ndef where(): return socket.gethostname(), __file__"
    )
    source = """
import helper, json, runyard
run = runyard.submit(helper.where, nodes=2, backend="slurm")
print(json.dumps([run.status().dir, *run.result()]))
"""
    record, first, second = json.loads(script(source, name="tools/main.py"))
    assert first[0] != second[0]
    assert first[1] == second[1] == os.path.realpath(f"{record}/code/tools/helper.py")


@pytest.fixture
def submit_in_image(script_for_image, monkeypatch, tmp_path):
    source = f"""
import runyard
def work(data):
    import os
    runyard.heartbeat()
    return len(data), runyard.site().path("/old/" + os.environ["RANK"])
run = runyard.submit(work, bytes(1_500_000), nodes=2, image={IMAGE!r}, cluster="far", **%r)
print(run.result())
"""
    team = tmp_path / "team.yaml"
    team.write_text("default: {}\nfar: {dataset_mappers: {'^/old': /new}}")
    monkeypatch.setenv("RUNYARD_CONFIG", str(team))

    def submit(**keys):
        printed = script_for_image(source % keys)
        assert printed == "[(1500000, '/new/0'), (1500000, '/new/1')]\n"

    return submit


def test_an_image_needs_neither_package_on_docker(require, submit_in_image):
    require("RUNYARD_TEST_DOCKER")
    submit_in_image(backend="docker")


def test_results_come_back_from_a_claim_on_kubernetes(claim, submit_in_image):
    submit_in_image(backend="kubernetes", options={"output_claim": claim})


def test_another_version_of_python_is_passed_over_or_named(require, project):
    other = Path(require("RUNYARD_TEST_TORCH_PYTHON"))
    ours = "{}.{}".format(*sys.version_info)
    theirs = subprocess.check_output([other, "--version"], text=True).split()[1].rpartition(".")[0]
    if ours == theirs:
        pytest.skip("it needs a second version of Python")
    run = runyard.submit(lambda: sys.prefix, setup=f"export PATH={other.parent}:$PATH")
    assert run.result() == [sys.prefix]
    with pytest.raises(runyard.RunFailed, match=f"from Python {ours}, and .* is {theirs}; submit"):
        runyard.submit(print, setup=f"export PATH={other.parent}").result()


def test_a_result_that_names_the_modules_of_format_1_opens():
    run = runyard.submit(int)
    result = Path(run.wait().output_dir, ".results/rank0.value")
    names = {"_job": "Job", "_run": "Run", "_status": "Status", "_future": "BrokenExecutor"}
    pickled = "".join(f"crunyard.{module}\n{name}\n" for module, name in names.items())
    result.write_text(f"({pickled}l.")
    assert run.result() == [[getattr(runyard, name) for name in names.values()]]
