"""An Executor whose nodes, lead or caller die, and one on each backend."""

import os
import signal
import subprocess
import sys
import time
from pathlib import Path

import cloudpickle
import pytest

import runyard

cloudpickle.register_pickle_by_value(sys.modules[__name__])
REPOSITORY = Path(__file__).resolve().parents[2]


def eventually(probe):
    deadline = time.monotonic() + 240
    while not (found := probe()):
        assert time.monotonic() < deadline
        time.sleep(0.02)
    return found


def agent():
    """The inner process of this worker's agent, which is its runner's parent."""
    return int(Path(f"/proc/{os.getppid()}/stat").read_text().rpartition(")")[2].split()[1])


def on_each_node(count):
    """Returns only once so many of these calls run at once."""
    Path(f"here.{os.environ['RUNYARD_RANK']}").touch()
    eventually(lambda: len(list(Path().glob("here.*"))) == count)
    return agent()


@pytest.mark.parametrize("victim", ["the leader", "another node"])
def test_values_that_are_lost_with_a_node_are_made_again(victim):
    def grow(data, _):
        with Path("made").open("a") as made:
            print(agent(), file=made)
        return data + b"x" * 100_000

    with runyard.Executor(1, nodes=3) as pool:
        agents = [pool.submit(on_each_node, 3) for _ in range(3)]
        chains = [b""] * 6
        for _ in range(4):
            chains = [pool.submit(grow, chain, agents) for chain in chains]
        assert pool.submit(lambda *all: len(all), *[pool.submit(len, it) for it in chains]).result()
        is_lead = {it.result(): has_dispatcher(it.result()) for it in agents}
        makers = set(map(int, Path("made").read_text().split()))
        chosen = [pid for pid, leads in is_lead.items() if leads == (victim == "the leader")]
        os.kill(max(chosen, key=makers.__contains__), signal.SIGKILL)

        lengths = [pool.submit(len, pool.submit(grow, chain, None)) for chain in chains[:3]]
        assert [length.result() for length in lengths] == [500_000] * 3
        assert [len(chain.result()) for chain in chains[3:]] == [400_000] * 3
    assert pool.run.status().state == "succeeded"


def has_dispatcher(pid):
    return any(
        name.read_text() == "dispatcher\n" for name in Path(f"/proc/{pid}/task").glob("*/comm")
    )


def test_a_straggler_loses_to_its_second_copy():
    def stall_once(item):
        if item == "slow" and not Path("stalled").exists():
            Path("stalled").touch()
            time.sleep(1000)
        return item * 50_000

    with runyard.Executor(1, nodes=2) as pool:
        values = pool.options(speculate=True).map(stall_once, ["a", "b", "c", "slow"])
        assert list(map(len, values)) == [50_000] * 3 + [200_000]


def test_a_broken_executor_does_not_suggest_a_resume():
    with runyard.Executor(1, time="1s") as pool:
        error = pool.submit(time.sleep, 1000).exception()
    assert isinstance(error, runyard.BrokenExecutor)
    assert "time limit" in str(error)
    assert "runyard resume" not in str(error)


def test_a_run_that_is_cancelled_breaks_its_futures():
    with runyard.Executor(1) as pool:
        futures = [pool.submit(time.sleep, 1000) for _ in range(3)]
        eventually(lambda: pool.run.status().state == "running")
        pool.run.cancel()
        for future in futures:
            with pytest.raises(runyard.BrokenExecutor, match="was cancelled"):
                future.result()
        with pytest.raises(runyard.BrokenExecutor):
            pool.submit(int)


CALLER = """
import multiprocessing, os, time, runyard
with runyard.Executor(1) as pool:
    worker = pool.submit(os.getpid).result()
    child = multiprocessing.get_context("fork").Process(target=time.sleep, args=[1000], daemon=True)
    child.start()
    endless = pool.submit(time.sleep, 1000)
    print(pool.run.id, worker, child.pid, pool._client.values.folder, flush=True)
    endless.result()
"""


@pytest.mark.parametrize("ending", [signal.SIGKILL, signal.SIGINT])
def test_the_callers_death_frees_the_nodes(ending):
    with subprocess.Popen(
        [sys.executable, "-c", CALLER], stdout=subprocess.PIPE, text=True
    ) as caller:
        run, worker, child, folder = caller.stdout.readline().split()
        caller.send_signal(ending)
    try:
        assert runyard.Run(run).wait(240).state == "cancelled"
        assert not Path(f"/proc/{worker}").exists()
        assert not Path(folder).exists()
    finally:
        if ending == signal.SIGKILL:
            os.kill(int(child), signal.SIGKILL)


def test_a_script_that_never_shuts_down_waits_for_its_calls(script):
    source = """
import pathlib, time, runyard
kept = runyard.Executor(1)
kept.submit(lambda: (time.sleep(0.3), pathlib.Path("kept").touch()))
runyard.Executor(1).submit(lambda: (time.sleep(0.3), pathlib.Path("dropped").touch()))
"""
    script(source)
    assert Path("kept").exists()
    assert Path("dropped").exists()
    assert [run.state for run in runyard.runs()] == ["succeeded"] * 2


ACROSS_HOSTS = """
import socket, time, runyard
def make(_):
    time.sleep(0.05)
    return socket.gethostname(), bytes(3_000_000)
def take(parts, more):
    return {host for host, _ in parts}, sum(len(data) for _, data in parts) + len(more)
with runyard.Executor(1, nodes=2, **%r) as pool:
    hosts = set()
    while len(hosts) < 2:
        parts = [pool.submit(make, n) for n in range(6)]
        hosts, size = pool.submit(take, parts, bytes(2_000_000)).result()
print(size, [len(part.result()[1]) for part in parts] == [3_000_000] * 6, pool.run.status().state)
"""
EXPECTED = "20000000 True succeeded\n"
IMAGE = "localhost/runyard-base:test"


def test_on_slurm_from_a_login_node(require):
    require("RUNYARD_TEST_SLURM")
    Path("main.py").write_text(ACROSS_HOSTS % {"backend": "slurm"})
    login = [REPOSITORY / "testbed/slurm.sh", "exec", "login", "env", "-C", Path.cwd()]
    printed = subprocess.check_output([*login, sys.executable, "main.py"], text=True, timeout=240)
    assert printed == EXPECTED


def test_on_docker_through_the_daemon(require, script_for_image):
    require("RUNYARD_TEST_DOCKER")
    assert script_for_image(ACROSS_HOSTS % {"backend": "docker", "image": IMAGE}) == EXPECTED


def test_on_kubernetes_through_the_api_server(require, script_for_image, monkeypatch):
    monkeypatch.setenv("KUBECONFIG", require("RUNYARD_TEST_KUBECONFIG"))
    assert script_for_image(ACROSS_HOSTS % {"backend": "kubernetes", "image": IMAGE}) == EXPECTED
