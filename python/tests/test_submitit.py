"""Functions are defined inside their tests, so that they travel by value."""

import asyncio
import json
import operator
import os
import pickle
import subprocess
import time
from pathlib import Path

import cloudpickle
import pytest

import runyard
import runyard.submitit as submitit
from runyard.submitit.core.utils import FailedJobError, FailedSubmissionError, UncompletedJobError

IMAGE = "localhost/runyard-base:test"


@pytest.fixture
def executor():
    return submitit.AutoExecutor(folder="logs/%j", cluster="local")


def wait_for(path):
    while not Path(path).exists():
        time.sleep(0.05)


def test_tasks_know_their_places_and_have_their_own_logs(executor):
    def work(factor):
        place = submitit.JobEnvironment()
        torch = submitit.helpers.TorchDistributedEnvironment().export()
        print("out", place.global_rank)
        os.write(2, b"err\n")
        Path(f"rank{torch.rank}").touch()
        return place.job_id, place.node, place.local_rank * factor, len(list(place.hostnames))

    executor.update_parameters(nodes=2, tasks_per_node=2, timeout_min=5, slurm_partition="none")
    job = pickle.loads(pickle.dumps(executor.submit(work, factor=10)))
    assert job.results() == [(job.job_id, node, it, 2) for node in (0, 1) for it in (0, 10)]
    assert (job.state, job.exception(), job.submission().kwargs) == (
        "COMPLETED",
        None,
        {"factor": 10},
    )
    task = job.task(3)
    assert (task.result()[1:3], task.stdout(), task.stderr()) == ((1, 10), "out 3\n", "err\n")
    assert task.paths.stdout == Path(f"logs/{job.job_id}/{job.job_id}_3_log.out").absolute()
    assert (task.paths.stdout.read_text(), task.paths.stderr.read_text()) == ("out 3\n", "err\n")
    assert Path("rank3").exists()


def test_a_batch_is_one_sweep_and_each_job_has_its_own_end(executor):
    def divide(by):
        assert "RANK" not in os.environ
        return 6 / by, submitit.JobEnvironment().array_task_id

    with executor.batch():
        jobs = [executor.submit(divide, by) for by in (1, 0, 2)]
        dying = executor.submit(os._exit, 0)
        with pytest.raises(AttributeError, match="once that batch has been submitted"):
            jobs[0].done()
    assert len(list(submitit.helpers.as_completed(jobs, poll_frequency=0.1))) == 3
    assert (jobs[0].result(), asyncio.run(jobs[2].awaitable().result())) == ((6, "0"), (3, "2"))
    with pytest.raises(FailedJobError, match="ZeroDivisionError"):
        jobs[1].result()
    assert "ZeroDivisionError" in runyard.find(jobs[1].job_id).status().cause.message
    assert type(dying.exception()) is UncompletedJobError
    assert len({it.sweep for it in runyard.runs()}) == 1
    # The same calls again are new jobs.
    assert [job.result()[0] for job in executor.map_array(divide, [3, 6])] == [2, 1]
    assert list(executor.map(divide, [6, 3])) == [(1, "0"), (2, "1")]


def test_a_preempted_callable_goes_on_from_its_checkpoint(executor):
    def step(name):
        with Path("steps").open("a") as file:
            file.write(name)
        if name == "b" and os.environ["RUNYARD_ATTEMPT"] == "0":
            Path("waiting").touch()
            time.sleep(1000)
        return name

    sequence = submitit.helpers.FunctionSequence()
    for name in "abc":
        sequence.add(step, name)
    job = executor.submit(sequence)
    wait_for("waiting")
    job._interrupt()
    assert (job.result(), Path("steps").read_text()) == (["a", "b", "c"], "abbc")


def test_time_outs_are_requeued_only_with_a_checkpoint_and_only_so_often():
    class Counter(submitit.helpers.Checkpointable):
        count = 0

        def __call__(self):
            self.count += 1
            Path("count").write_text(str(self.count))
            time.sleep(1000)

    executor = submitit.AutoExecutor("logs", cluster="local", slurm_max_num_timeout=1)
    executor.update_parameters(timeout_min=0.2, local_signal_delay_s=4)
    counter, sleeper = executor.submit(Counter()), executor.submit(time.sleep, 1000)
    with pytest.raises(UncompletedJobError, match="timed out 2 times"):
        counter.result()
    with pytest.raises(UncompletedJobError, match="no `checkpoint` method"):
        sleeper.result()
    assert (Path("count").read_text(), counter.state, sleeper.state) == ("2", "TIMEOUT", "TIMEOUT")


def test_bad_parameters_are_refused_and_a_failed_batch_submits_nothing(executor):
    with pytest.raises(NameError, match="no parameter `slurm_partiton`"):
        executor.update_parameters(slurm_partiton="dev")
    with pytest.raises(ZeroDivisionError), executor.batch():
        executor.submit(print, 1), 1 / 0
    executor.update_parameters(runyard_restart=3)
    with pytest.raises(FailedSubmissionError, match="restart"):
        executor.submit(print)
    assert runyard.runs() == []


def test_the_debug_executor_and_the_helpers_work_in_this_process(project):
    executor = submitit.AutoExecutor("logs", cluster="debug")
    assert executor.submit(lambda: submitit.JobEnvironment().num_tasks).result() == 1
    assert isinstance(executor.submit(operator.truediv, 1, 0).exception(), ZeroDivisionError)
    assert submitit.helpers.CommandFunction(["echo"])("$HOME", n=1) == "$HOME --n=1"
    with pytest.raises(FailedJobError, match="bad"):
        submitit.helpers.CommandFunction(["sh", "-c", "echo bad >&2; exit 3"])()
    line = "git init -q; touch a b c; git add a b; git -c user.name=t -c user.email=t commit -qm t"
    subprocess.run(f"{line}; echo edited >a", shell=True, check=True)
    with submitit.helpers.RsyncSnapshot(project.with_name("copy"), exclude=["b"]):
        assert {it.name: it.read_text() for it in Path().glob("[a-z]")} == {"a": "edited\n"}


def test_an_array_on_slurm_is_a_job_array_that_another_job_can_wait_for(require):
    require("RUNYARD_TEST_SLURM")

    def describe(name):
        Path(name).touch()
        fields = ["squeue", "-h", "-o", "%k|%K", "-j", os.environ["SLURM_JOB_ID"]]
        return os.environ["GREETING"], subprocess.check_output(fields, text=True)

    executor = submitit.AutoExecutor("logs")
    executor.update_parameters(
        timeout_min=5, slurm_comment="it's $(text)", slurm_setup=["export GREETING=hello"]
    )
    jobs = executor.map_array(describe, "ab")
    executor.update_parameters(slurm_dependency=f"afterok:{jobs[0].job_id}:{jobs[1].job_id}")
    assert executor.submit(lambda: [Path(it).exists() for it in "ab"]).result() == [True, True]
    greeting, described = jobs[0].result()
    assert greeting == "hello" and "it's $(text)|0" in described


@pytest.mark.parametrize("backend", ["docker", "kubernetes"])
def test_each_job_of_an_array_in_an_image_makes_its_own_call(
    backend, require, request, script_for_image
):
    require("RUNYARD_TEST_DOCKER")
    options = {"output_claim": request.getfixturevalue("claim")} if backend == "kubernetes" else {}
    source = f"""
import operator, runyard.submitit as submitit
executor = submitit.AutoExecutor("logs", cluster={backend!r})
executor.update_parameters(runyard_image={IMAGE!r}, runyard_options={options!r})
print([job.result() for job in executor.map_array(operator.add, [1, 2], [10, 20])])
"""
    assert script_for_image(source) == "[11, 22]\n"


def test_a_multirun_of_hydra_is_a_sweep(require, project):
    python = require("RUNYARD_TEST_TORCH_PYTHON")
    (project / "app.py").write_text("""
import hydra, pathlib
@hydra.main(version_base=None)
def main(config):
    own = hydra.core.hydra_config.HydraConfig.get()
    pathlib.Path(own.runtime.output_dir, "result").write_text(f"{own.job.num} {6 // config.by}")
main()
""")
    for package in ("runyard", "hydra_plugins"):
        (project.parent / package).symlink_to(Path(runyard.__file__).parent.with_name(package))
    (project.parent / "cloudpickle").symlink_to(Path(cloudpickle.__file__).parent)
    env = {
        **os.environ,
        "PYTHONPATH": str(project.parent),
        "RUNYARD_BINARY": runyard._binary.path(),
    }
    words = ["-m", "hydra/launcher=runyard", "hydra.launcher.backend=local", "hydra.sweep.dir=out"]
    done = subprocess.run([python, "app.py", *words, "+by=2,3,0"], env=env, capture_output=True)
    assert done.returncode == 1 and b"ZeroDivisionError" in done.stderr, done.stderr
    assert [Path(f"out/{number}/result").read_text() for number in (0, 1)] == ["0 3", "1 2"]
    sweep = json.loads(runyard._binary.call("status", "--json", "last").stdout)
    assert [it["state"] for it in sweep["points"]] == ["succeeded", "succeeded", "failed"]
