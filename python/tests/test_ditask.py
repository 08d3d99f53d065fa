"""`runyard ditask`, with programs that use `runyard.bus` and with real ones of DI-engine's."""

import json
import os
import re
import socket
import subprocess
import sys
import zipfile
from pathlib import Path

import pytest

import runyard
from runyard.ditask import _nng

# It needs no barrier to know its peers. A command that others attach to cannot know them ahead.
GREETER = """
import os, sys, threading, runyard
def main():
    bus, heard = runyard.bus.connect(), []
    joined = threading.Semaphore(0)
    bus.on_join(lambda peer: joined.release())
    for _ in range(int(os.environ.get("PEERS", 0))): joined.acquire()
    peers = [peer.node_id for peer in bus.peers]
    bus.on("hello", heard.append); bus.barrier(); bus.emit("hello", bus.node_id); bus.barrier()
    assert sorted(heard) == peers and "ding" not in sys.modules
    print(bus.node_id, "+".join(sorted(bus.labels)) or "-", *peers)
"""
MAIN = ["-m", "greeter.main"]
SPEC = {
    "tasks": [
        {"labels": "learn", "node_ids": 10},
        {"labels": "collect, fast", "node_ids": 20, "attach_to": "$node.10"},
        {"attach_to": "$node.20"},
    ]
}
SPEC_HEARD = ["10 learn 20", "2 - 20", "20 collect+fast 2 10"]


@pytest.fixture
def ditask(command, free_port):
    Path("greeter.py").write_text(GREETER)

    def start(*flags, **how):
        ports = [] if "--ports" in flags else ["--ports", free_port()]
        return command("ditask", *flags, *ports, **how)

    return start


def addresses(run, count):
    """Where its workers listen, by node id."""
    found = {}
    while len(found) < count:
        line = run.stderr.readline()
        assert line
        found.update(re.findall(r"node (\d+) listens on (\S+)", line))
    return [found[node] for node in sorted(found)]


@pytest.mark.parametrize(
    ("flags", "heard"),
    [
        ([], ["0 -", "1 -", "2 -"]),
        (["--topology", "mesh", "--labels", "b, a"], ["0 a+b 1 2", "1 a+b 0 2", "2 a+b 0 1"]),
        (
            ["--topology", "star", "--node-ids", "7,5,3", "--local_rank=1"],
            ["3 - 7", "5 - 7", "7 - 3 5"],
        ),
    ],
)
def test_topologies_ids_and_labels(ditask, flags, heard):
    assert ditask(*MAIN, "--parallel-workers", 3, *flags).ends() == heard


def test_packages_and_their_default_function(ditask):
    for path in ("flat/flat.py", "nested/nested/nested.py", "whole/__init__.py"):
        Path(path).parent.mkdir(parents=True)
        Path(path).write_text(GREETER)
    with zipfile.ZipFile("zipped.zip", "w") as archive:
        archive.writestr("zipped.py", GREETER)
    for package in ("flat/", "nested", "whole", "zipped.zip"):
        assert ditask("-p", package).ends() == ["0 -"]
    os.chdir("flat")
    assert ditask().ends() == ["0 -"]


def test_the_startup_interval_staggers_a_node_s_workers(ditask):
    Path("clock.py").write_text(
        "import time\nbegan = time.time()\ndef main(): print(time.time() - began)"
    )
    waits = ditask("-m", "clock.main", "--parallel-workers", 2, "--startup-interval", 1).ends()
    assert max(map(float, waits)) >= 1


def test_mistakes_are_found_before_anything_starts(ditask, free_port, tmp_path):
    Path("spec.json").write_text('{"tasks": [\n{"ports": "eighty"}]}')
    port = free_port()
    with socket.create_server(("127.0.0.1", port + 1)):
        for flags, words in [
            ([*MAIN, "--parallel-workers", 2, "--ports", port], f"port {port + 1} is taken"),
            (
                [*MAIN, "--parallel-workers", 3, "--ports", "1,2"],
                "2 ports are too few for 3 workers",
            ),
            (["-m", "greeter.mian"], "has no function `mian`\n  help: did you mean `main`?"),
            (["-m", "greeter.py"], "like --main greeter.main"),
            (["-m", "greeter.sub.main"], "there is no module `greeter.sub`"),
            ([], "there is no module `my project`"),
            (["-p", "nowhere"], "there is no package at ./nowhere"),
            (["greeter.py"], "name it with --package and --main"),
            ([*MAIN, "--platform", "pbs"], "unknown platform `pbs`"),
            ([*MAIN, "--platform", "k8s"], "DI_RANK is not set"),
            ([*MAIN, "--platform-spec", '{"tasks": [{]}'], "--platform-spec:1"),
            ([*MAIN, "--platform-spec", "spec.json"], "spec.json:2"),
            ([*MAIN, "--platform-spec", "none.json"], "cannot read none.json"),
        ]:
            run = ditask(*flags)
            run.ends(2)
            assert words in run.errors
    assert not list((tmp_path / "home").glob("runs/*"))


@pytest.mark.parametrize("protocol", ["tcp", "ipc"])
def test_separate_commands_share_the_user_s_secret(ditask, tmp_path, protocol):
    first = ditask(*MAIN, "--parallel-workers", 2, "--protocol", protocol, PEERS="2")
    attach = [
        "--node-ids",
        5,
        "--parallel-workers",
        2,
        "--attach-to",
        ", ".join(addresses(first, 2)),
    ]
    stranger = ditask(*MAIN, *attach, RUNYARD_HOME=str(tmp_path / "another user"))
    stranger.ends(1)
    assert "give both the same RUNYARD_BUS_SECRET" in stranger.errors

    assert ditask(*MAIN, *attach).ends() == ["5 - 0 1", "6 - 0 1"]
    assert first.ends() == ["0 - 5 6", "1 - 5 6"]
    (secret,) = (tmp_path / "home").glob("secret.*")
    records = [file.read_bytes() for file in (tmp_path / "home/runs").rglob("*") if file.is_file()]
    assert not any(secret.read_bytes().strip() in record for record in records)


def test_a_command_waits_for_the_one_that_it_attaches_to(ditask, free_port):
    port, secret = free_port(), {"RUNYARD_SECRET": "known to both commands"}
    early = ditask(*MAIN, "--node-ids", 1, "--attach-to", f"tcp://127.0.0.1:{port}", **secret)
    addresses(early, 1)
    assert ditask(*MAIN, "--ports", port, PEERS="1", **secret).ends() == ["0 - 1"]
    assert early.ends() == ["1 - 0"]


def test_on_redis_commands_hear_each_other_only_with_one_secret(ditask, redis):
    flags = [*MAIN, "--mq-type", "redis", "--redis-host", "127.0.0.1", "--redis-port", redis.port]
    secret = {"RUNYARD_BUS_SECRET": "known to both commands", "PEERS": "1"}
    first = ditask(*flags, **secret)
    assert ditask(*flags, "--nodes", 2, "--node-ids", 8).ends() == ["8 - 9", "9 - 8"]
    assert ditask(*flags, "--node-ids", 1, **secret).ends() == ["1 - 0"]
    assert first.ends() == ["0 - 1"]


def test_a_crash_ends_the_run_or_restarts_it(ditask):
    source = """
import os, threading, runyard
def main():
    bus = runyard.bus.connect(); bus.subscribe("t"); bus.barrier()
    if bus.node_id == 0: return print("attempt", os.environ["RUNYARD_ATTEMPT"], bus.receive("t"))
    if os.environ["RUNYARD_ATTEMPT"] == "0":
        if "STUCK" in os.environ: threading.Thread(target=threading.Event().wait).start()
        raise ValueError("bad batch")
    bus.emit("t", "heard")
"""
    Path("crash.py").write_text(source)
    flags = ["-m", "crash.main", "--parallel-workers", 2, "--topology", "mesh"]
    run = ditask(*flags, STUCK="1")
    assert ditask(*flags, "--restarts", 1).ends() == ["attempt 1 heard"]
    assert ditask(*flags, "--restarts", 1, "--restart-scope", "worker").ends() == [
        "attempt 0 heard"
    ]
    run.ends(1)
    assert "cause: rank 1 on node0 exited with status 1: ValueError: bad batch" in run.errors


def test_each_pod_of_k8s_runs_the_same_command(ditask, free_port):
    Path("spec.json").write_text(json.dumps(SPEC))
    flags = [*MAIN, "--platform", "k8s", "--platform-spec", "spec.json", "--ports", free_port()]
    pods = [
        ditask(*flags, DI_RANK=rank, DI_NODES="127.0.0.1,127.0.0.2,127.0.0.3") for rank in "012"
    ]
    assert sorted(line for pod in pods for line in pod.ends()) == SPEC_HEARD


def test_under_srun_each_task_runs_the_same_command(ditask, require):
    require("RUNYARD_TEST_SLURM")
    srun = ["srun", "--nodes=2", "--ntasks=3", "--chdir", Path.cwd()]
    run = ditask(*MAIN, "--platform", "slurm", "--platform-spec", json.dumps(SPEC), before=srun)
    assert run.ends() == SPEC_HEARD


@pytest.mark.parametrize("backend", ["local", "slurm", "docker"])
def test_one_command_starts_all_nodes(ditask, require, backend):
    image = ["--image", "localhost/runyard-base:test"] * (backend == "docker")
    if backend != "local":
        require(f"RUNYARD_TEST_{backend.upper()}")
    assert (
        ditask(*MAIN, "-b", backend, *image, "--platform-spec", json.dumps(SPEC)).ends()
        == SPEC_HEARD
    )


@pytest.fixture
def ding(require, monkeypatch):
    monkeypatch.setenv("WANDB_MODE", "disabled")
    return require("RUNYARD_TEST_DING_PYTHON")


THEIR_PARSERS = """
import importlib.util, json, os, sys
folder = importlib.util.find_spec("ding").submodule_search_locations[0]
sys.path.append(folder + "/entry")
from cli_parsers import PLATFORM_PARSERS
for platform, flags, spec, variables in json.load(sys.stdin):
    os.environ.update(variables)
    print(json.dumps(PLATFORM_PARSERS[platform](spec, **flags)))
"""


def test_platforms_derive_what_di_engine_s_parsers_do(command, ding):
    tasks = [
        {"labels": "a", "node_ids": 10},
        {"ports": 7000},
        {"attach_to": "$node.10,tcp://x:1"},
        {},
    ]
    cases = []
    for task in range(4):
        slurm = {"SLURM_NTASKS": "4", "SLURM_NTASKS_PER_NODE": "2", "SLURM_NODELIST": "gpu-[7-8]"}
        slurm.update(SLURM_PROCID=str(task), SLURMD_NODENAME=f"gpu-{7 + task // 2}")
        k8s = {"DI_RANK": str(task), "DI_NODES": "pod-a,pod-b,pod-c,pod-d"}
        for topology, procs, spec in [("mesh", 2, None), ("star", 2, tasks), ("alone", 1, tasks)]:
            flags, spec = (
                {"topology": topology, "parallel_workers": procs},
                spec and {"tasks": spec},
            )
            cases += [("slurm", flags, spec, slurm), ("k8s", flags, spec, k8s)]
    answers = subprocess.check_output(
        [ding, "-c", THEIR_PARSERS], input=json.dumps(cases), text=True
    )
    Path("greeter.py").write_text(GREETER)
    for (platform, flags, spec, variables), answer in zip(cases, answers.splitlines()):
        words = [f"--{key.replace('_', '-')}={value}" for key, value in flags.items()]
        words += [f"--platform={platform}", f"--platform-spec={json.dumps(spec) if spec else ''}"]
        dry_run = command("ditask", *MAIN, *words, "--dry-run", "--json", **variables)
        plan = json.loads(dry_run.communicate()[0])["plan"]
        (node,) = json.loads(plan["roles"][0]["env"]["RUNYARD_DITASK"])["nodes"]
        ours, theirs = node["workers"][0], json.loads(answer)
        assert (ours["id"], ours["listen"]) == (theirs["node_ids"], f"tcp://*:{theirs['ports']}")
        assert ",".join(node["labels"]) == theirs.get("labels", "")
        dialled = [it["address"] for it in ours["attach_to"][: ours["dials"]]]
        assert ",".join(dialled) == theirs["attach_to"]


PIPELINE = """
import threading, torch
from ding.framework import OnlineRLContext, task
from ding.framework.middleware import ContextExchanger, ModelExchanger
from ding.framework.middleware.barrier import Barrier

def main():
    model = torch.nn.Linear(1, 1, bias=False)
    model.weight.data.zero_()
    with task.start(ctx=OnlineRLContext()):
        is_learner = task.router.node_id == 0
        task.add_role(task.role.LEARNER if is_learner else task.role.COLLECTOR)
        def collect(ctx):
            ctx.trajectories = [model.weight.item()]
            ctx.env_step += 1
        def learn(ctx):
            model.weight.data += 1 + sum(ctx.trajectories)
            ctx.train_iter += 1
        middleware = [ContextExchanger(), ModelExchanger(model), learn if is_learner else collect]
        finished = threading.Event()
        task.on("finish", lambda _: finished.set())
        # DI-engine's own, which counts on the number of attachments.
        next(Barrier(attch_from_nums=int(is_learner))(task.ctx))
        for it in middleware: task.use(it)
        task.run(max_step=5)
        # The first to leave its task ends the other's.
        if not is_learner: finished.wait()
        print("result", task.router.node_id, sorted(task.labels), model.weight.item())
"""


def results(run):
    return [line for line in run.ends() if line.startswith("result")]


def test_a_di_engine_program_runs_unchanged(ditask, ding):
    Path("pipeline.py").write_text(PIPELINE)
    flags = ["-m", "pipeline.main", "--parallel-workers", 2, "--topology", "mesh", "--labels", "x"]
    assert results(ditask(*flags, python=ding)) == [
        "result 0 ['distributed', 'node.0', 'x'] 31.0",
        "result 1 ['distributed', 'node.1', 'x'] 15.0",
    ]


ECHO = """
import queue, time
import ding
def main():
    from ding.framework import Parallel
    router, answers = Parallel(), queue.Queue()
    if router.node_id == 0:
        router.on("ask", lambda n: router.emit("answer", n, twice=2 * n))
        print("ready", flush=True)
        time.sleep(600)
    router.on("answer", lambda n, twice: answers.put(twice))
    router.emit("ask", 21)
    print("result", answers.get())
"""


def test_a_di_engine_program_attaches_to_the_real_ditask_and_is_warned(ditask, ding, free_port):
    Path("echo.py").write_text(ECHO)
    port = free_port()
    real = [ding, "-c", "from ding.entry.cli_ditask import cli_ditask; cli_ditask()"]
    real += ["-m", "echo.main", "--address", "127.0.0.1", "--ports", str(port)]
    attach = ["--node-ids", 1, "--attach-to", f"tcp://127.0.0.1:{port}"]
    with subprocess.Popen(real, stdout=subprocess.PIPE, text=True) as theirs:
        try:
            assert "ready\n" in theirs.stdout
            run = ditask("-m", "echo.main", *attach, python=ding)
            assert results(run) == ["result 42"]
            assert "this connection uses nng, is unauthenticated" in run.errors

            run = ditask(*MAIN, *attach, python=sys.executable)
            run.ends(1)
            assert "only a program that imports DI-engine can attach" in run.errors
            run = ditask("-m", "echo.main", *attach, python=ding, RUNYARD_BUS_SECRET="x" * 16)
            run.ends(1)
            assert "unset RUNYARD_BUS_SECRET" in run.errors
        finally:
            theirs.kill()


def test_only_ones_own_process_on_this_machine_is_trusted_with_nng(monkeypatch, tmp_path):
    monkeypatch.setitem(sys.modules, "ding", sys)
    with socket.create_server(("127.0.0.1", 0)) as tcp, socket.socket(socket.AF_UNIX) as ipc:
        ipc.bind(str(tmp_path / "ipc"))
        ipc.listen()
        for address in (f"tcp://127.0.0.1:{tcp.getsockname()[1]}", f"ipc://{tmp_path}/ipc"):
            _nng.check(address)
            with monkeypatch.context() as other_user:
                other_user.setattr("os.geteuid", lambda: 54321)
                with pytest.raises(runyard.Error, match="not your own process"):
                    _nng.check(address)
                other_user.setenv("RUNYARD_DITASK_TRUST_NNG", "1")
                _nng.check(address)


def test_di_engine_may_be_imported_inside_main(ditask, ding):
    source = "def main():\n from ding.framework import task\n print('result', task.router.node_id)"
    Path("lazy.py").write_text(source)
    assert results(ditask("-m", "lazy.main", "--node-ids", 4, python=ding)) == ["result 4"]
