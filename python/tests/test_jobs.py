import datetime
import json
import os
import pickle
import subprocess
import sysconfig
from pathlib import Path

import pytest

import runyard
from runyard import Job, Role


def test_the_wheel_has_the_command_and_is_typed():
    command = Path(sysconfig.get_path("scripts"), "runyard")
    assert subprocess.check_output([command, "--version"], text=True).startswith("runyard ")
    assert Path(runyard.__file__).with_name("py.typed").exists()


def test_importing_loads_nothing_else(script):
    loaded = "import sys; old = set(sys.modules); import runyard; print(*set(sys.modules) - old)"
    assert script(loaded) == "runyard\n"
    assert all(getattr(runyard, name).__name__ == name for name in runyard.__all__)
    assert not hasattr(runyard, "nothing")


def test_a_job_runs_and_is_found_again(project):
    (project / "hello.py").write_text("import os, sys; print(os.environ['RANK'], *sys.argv[1:])")
    job = Job([Path("hello.py"), 0.1, "é😀 $HOME"], nodes=2, time=datetime.timedelta(hours=1))
    run = runyard.submit(job, procs=2)
    status = run.wait()
    assert (status.state, status.exit_code, status.cause) == ("succeeded", 0, None)
    assert sorted(run.logs().splitlines()) == [f"[{n}] {n} 0.1 é😀 $HOME" for n in range(4)]
    assert run.logs(rank=3, tail=1) == "3 0.1 é😀 $HOME\n"
    assert runyard.find("last") == runyard.find("hello") == pickle.loads(pickle.dumps(run))
    assert runyard.runs() == [run.status()]
    assert run.wait(timeout=0) == status


def test_odd_text_arrives_as_typed_and_none_leaves_a_key_out():
    text = "\x7f\x85\u2028\ufeff\t'\"\\ #: {x}"
    job = Job('printf %s "$A${B-}"', env={"A": text, "B": None})
    run = runyard.submit(job, options={"slurm": {"qos": "unused here"}})
    assert (run.wait().state, run.logs(rank=0)) == ("succeeded", text)


@pytest.mark.filterwarnings("ignore:2 attempts in a row")
def test_roles_and_resume():
    roles = {
        "first": Role("echo $RUNYARD_ATTEMPT >> {output_dir}/attempts"),
        "second": Role("echo oops >&2; exit 3", after=["first"]),
    }
    run = runyard.submit(Job(roles=roles))
    status = run.wait()
    assert (status.state, status.exit_code, status.cause.rank) == ("failed", 3, 1)
    assert run.logs(rank=1) == "oops\n"
    with pytest.raises(runyard.BadInput, match="several roles"):
        run.resume("--lr", 0.1)
    run.resume(restarts=1)
    assert run.wait().cause.attempt == 2
    assert run.copy("attempts", "here").read_text() == "0\n"


def test_waiting_gives_up_and_cancelling_ends():
    run = runyard.submit(Job(["sleep", 1000]))
    with pytest.raises(TimeoutError, match=run.id):
        run.wait(timeout=0.01)
    assert run.cancel().state == "cancelled"


def test_a_job_takes_every_key_of_the_schema():
    command = Path(sysconfig.get_path("scripts"), "runyard")
    keys = dict.fromkeys(json.loads(subprocess.check_output([command, "schema"]))["properties"], 1)
    assert json.loads(Job(**keys).to_json()) == keys
    job = Job(["a"], nodes=2)
    job.procs = 3
    assert job.replace(nodes=None) == Job(["a"], procs=3) != job


@pytest.mark.parametrize(
    ("call", "words"),
    [
        (lambda: runyard.submit(Job(["true"], nodez=2)), "did you mean `nodes`?"),
        (lambda: runyard.submit(Job(["true"], nodes=0)), "from 1 to 4096"),
        (lambda: runyard.submit(Job(["true"]), backend="slrum"), "did you mean `slurm`?"),
        (lambda: runyard.submit(Job(["true"]), options={"qos": 1}), "unknown local option `qos`"),
        (lambda: runyard.submit(Job(["true"]), cluster="far"), "there is no team file"),
        (lambda: runyard.submit(Job(["missing.py"])), "there is no program `missing.py`"),
        (lambda: runyard.submit(Job(["true", None])), "cannot hold None"),
        (lambda: runyard.submit(Job(["true"]), "--lr"), "put them in its command"),
        (lambda: runyard.submit("train.py"), "pass a Job or a function"),
        (lambda: runyard.find("nothing"), "there is no run `nothing`"),
        (lambda: runyard.Run("nothing").logs(), "there is no run `nothing`"),
    ],
)
def test_errors_carry_the_command_lines_message(call, words):
    with pytest.raises(runyard.BadInput) as raised:
        call()
    assert words in str(raised.value)
    assert runyard.runs() == []


def test_a_backends_failure_and_its_warnings_arrive(monkeypatch):
    with pytest.warns(UserWarning, match="the image unused is not used"):
        runyard.submit(Job(["true"], image="unused"))
    monkeypatch.setenv("DOCKER_HOST", f"unix://{Path.cwd()}/no.sock")
    with pytest.raises(runyard.Error, match="Docker") as raised:
        runyard.submit(Job(["true"], image="any"), backend="docker")
    assert not isinstance(raised.value, runyard.BadInput)


def test_options_of_every_type_reach_the_backend(require):
    require("RUNYARD_TEST_SLURM")
    options = {
        "flags": ["--comment", "a, b"],
        "new_job": True,
        "time": datetime.timedelta(minutes=5),
    }
    run = runyard.submit(
        Job("squeue -h -j $SLURM_JOB_ID -o '%k %l'"), backend="slurm", options=options
    )
    assert (run.wait().state, run.logs(rank=0)) == ("succeeded", "a, b 5:00\n")
    assert os.environ["RUNYARD_HOME"] in run.status().dir


def test_the_diagnostic_log_goes_to_stderr_and_not_into_logs(project, monkeypatch, capsys):
    plugin = project / "runyard-backend-waiting"
    plugin.write_text(
        """#!/bin/sh
case $(sed 's/.*"operation":"\\([a-z]*\\)".*/\\1/') in
describe) result='{"summary": "Never starts"}';;
submit) result='{"backend_id": "7"}';;
cancel) touch "$0.gone";;
observe) [ -e "$0.gone" ] && result='[{"nodes": "gone"}]' || result='[{"nodes": "pending"}]';;
esac
echo '{"protocol": 1, "result": '"${result:-null}}"
"""
    )
    plugin.chmod(0o755)
    monkeypatch.setenv("PATH", f"{project}:{os.environ['PATH']}")
    monkeypatch.setenv("RUNYARD_LOG", "debug")
    run = runyard.submit(Job(["true"]), backend="waiting")
    assert 'operation="submit"' in capsys.readouterr().err
    assert run.logs() == ""
