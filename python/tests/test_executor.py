"""`runyard.Executor` as a `concurrent.futures.Executor`, and the values of its futures."""

import asyncio
import concurrent.futures
import contextlib
import ctypes
import json
import os
import sys
import threading
import time
from pathlib import Path

import cloudpickle
import pytest

import runyard
from runyard import _binary

cloudpickle.register_pickle_by_value(sys.modules[__name__])
LARGE = 1_000_000


@pytest.fixture
def pool():
    with runyard.Executor(2, nodes=2) as pool:
        yield pool


def wait_for(path):
    while not Path(path).exists():
        time.sleep(0.01)
    return path


def hold(name):
    """Says that it has started, and lasts until it is let go."""
    Path(f"{name}.started").touch()
    return wait_for(f"{name}.go")


def test_the_standard_functions_work_with_it(pool):
    futures = [pool.submit(pow, 2, exp=n) for n in range(20)]
    assert isinstance(pool, concurrent.futures.Executor)
    assert {done.result() for done in concurrent.futures.as_completed(futures)} == {
        2**n for n in range(20)
    }
    slow, quick = pool.submit(hold, "slow"), pool.submit(int)
    assert concurrent.futures.wait([slow, quick], return_when="FIRST_COMPLETED") == (
        {quick},
        {slow},
    )
    with pytest.raises(concurrent.futures.TimeoutError):
        slow.result(timeout=0)
    Path("slow.go").touch()
    for chunksize in (1, 7):
        products = pool.map(lambda a, b: a * b, range(50), range(60), chunksize=chunksize)
        assert list(products) == [n * n for n in range(50)]

    async def both():
        run = asyncio.get_running_loop().run_in_executor
        return await asyncio.gather(run(pool, abs, -3), run(pool, bytes, LARGE))

    assert asyncio.run(both()) == [3, bytes(LARGE)]


def test_dask_takes_it_as_its_scheduler(pool):
    import dask.array

    ones = dask.array.ones((600, 600), chunks=200)
    assert (ones @ ones.T).sum().compute(scheduler=pool) == 600**3
    assert pool._max_workers == 8
    pool.shutdown()
    assert pool.run.status().tasks["succeeded"] > 1


def test_a_call_is_cancelled_only_if_it_has_not_started():
    with runyard.Executor(1) as pool:
        running = pool.submit(hold, "first")
        queued = [pool.submit(Path(f"ran{n}").touch) for n in range(5)]
        dependent = pool.submit(str, queued[1])
        wait_for("first.started")
        assert (running.cancel(), queued[1].cancel(), queued[1].cancelled()) == (False, True, True)
        assert concurrent.futures.wait([queued[1]]).done == {queued[1]}
        assert "one of its arguments was cancelled" in str(dependent.exception())
        pool.shutdown(wait=False, cancel_futures=True)
        with pytest.raises(RuntimeError, match="after shutdown"):
            pool.submit(int)
        Path("first.go").touch()
    assert running.result() == "first.go"
    assert all(future.cancelled() for future in queued)
    assert not list(Path().glob("ran*"))


def test_an_exception_has_its_traceback_and_reaches_dependents(pool):
    def parse(text):
        raise KeyError(text)

    failed = pool.submit(parse, "x")
    for future in (failed, pool.submit(str, pool.submit(str, [failed]))):
        with pytest.raises(KeyError, match="x") as raised:
            future.result()
        cause = raised.value.__cause__
        assert isinstance(cause, runyard.RemoteTraceback)
        assert "parse/" in str(cause)
        assert "raise KeyError(text)" in str(cause)
    assert "SystemExit: 3" in str(pool.submit(sys.exit, 3).exception())
    assert "pickle" in str(pool.submit(threading.Lock).exception())


def test_a_crash_or_a_time_out_fails_one_call_and_retries_help():
    def flaky():
        if os.environ["RUNYARD_ATTEMPT"] < "2":
            os._exit(9)
        return os.environ["RUNYARD_TASK"]

    with runyard.Executor(2) as pool:
        beside = pool.submit(hold, "beside")
        wait_for("beside.started")
        with pytest.raises(runyard.TaskFailed, match=r"string_at/\d+ on node0: killed by SIGSEGV"):
            pool.submit(ctypes.string_at, 0).result()
        with pytest.raises(runyard.TaskFailed, match="timed out after 200ms"):
            pool.options(timeout=0.2).submit(hold, "never").result()
        assert pool.options(retries=2).submit(flaky).result().startswith("flaky/")
        assert "status 9" in str(pool.options(retries=1).submit(flaky).exception())
        Path("beside.go").touch()
        assert beside.result() == "beside.go"


def test_a_call_that_outgrows_its_memory_gets_more(pool):
    def greedy():
        ballast = b"x" * (150 << 20)
        while int(os.environ["RUNYARD_TASK_MEMORY"]) < len(ballast):
            time.sleep(0.01)
        return int(os.environ["RUNYARD_TASK_MEMORY"]) >> 20

    assert pool.options(memory="100M").submit(greedy).result() == 200


def test_each_call_sees_its_own_resources(monkeypatch):
    def seen(name):
        hold(name)
        return os.environ["CUDA_VISIBLE_DEVICES"], os.environ["OMP_NUM_THREADS"]

    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "4,5")
    with runyard.Executor(resources={"cpus": 8, "gpus": 2}) as pool:
        half = pool.options(gpus=0.5)
        views = {"a": half, "b": half, "c": half.options(gpus=1, cpus=3), "d": pool}
        futures = [view.submit(seen, name) for name, view in views.items()]
        for name in views:
            wait_for(f"{name}.started")
        for name in views:
            Path(f"{name}.go").touch()
        assert [it.result() for it in futures] == [("4", "1"), ("4", "1"), ("5", "3"), ("", "1")]
        assert "can never fit" in str(pool.options(gpus=3).submit(int).exception())


def test_workers_live_long_and_load_a_function_once(project):
    class Model:
        def __init__(self):
            self.weights = bytes(LARGE)

        def __setstate__(self, state):
            with Path("loads").open("a") as loads:
                print(os.getpid(), file=loads)

        def __call__(self, _):
            return os.getpid(), os.environ["READY"]

    model = Model()
    ready = {"initializer": lambda text: os.environ.update(READY=text), "initargs": ["yes"]}
    with runyard.Executor(2, **ready) as pool:
        answers = {future.result() for future in [pool.submit(model, n) for n in range(200)]}
    assert 1 <= len(answers) <= 2
    assert sorted(Path("loads").read_text().split()) == sorted(str(pid) for pid, _ in answers)


def test_a_function_is_sent_as_it_is_at_each_submission(script):
    source = """
import runyard
scale, table = 1, {"offset": 0}
def inner(): return scale
def outer(): return inner()
def looks_up(): return table["offset"]
with runyard.Executor(1) as pool:
    futures = []
    for scale in 1, 2:
        table["offset"] = 10 * scale
        futures += [pool.submit(outer), pool.submit(looks_up)]
    def inner(): return "redefined"
    futures.append(pool.submit(outer))
    pool.submit(print, "from a call").result()
print([future.result() for future in futures])
"""
    assert script(source) == "[print/5] from a call\n[1, 10, 2, 20, 'redefined']\n"


def test_futures_are_arguments_at_any_depth_and_in_long_chains(pool):
    parts = [pool.submit(bytes, size) for size in (1, LARGE, 2 * LARGE)]
    nested = pool.submit(
        lambda of, also: sum(map(len, of["all"])) + len(also), {"all": parts}, also=parts[1]
    )
    assert nested.result() == 4 * LARGE + 1
    link = 0
    for _ in range(3000):
        link = pool.submit(lambda before: before + 1, link)
    assert link.result() == 3000
    many = [pool.submit(bytes, 30_000) for _ in range(700)]
    assert pool.submit(lambda *all: sum(map(len, all)), *many).result() == 21_000_000


def test_a_callback_may_ask_for_a_large_value(pool):
    sizes, done = [], threading.Semaphore(0)
    gate = pool.submit(hold, "gate")
    for _ in range(20):
        future = pool.submit(lambda _: bytes(LARGE), gate)
        future.add_done_callback(lambda it: (sizes.append(len(it.result())), done.release()))
    Path("gate.go").touch()
    assert all(done.acquire(timeout=120) for _ in range(20))
    assert sizes == [LARGE] * 20


def test_a_gigabyte_goes_between_calls_without_the_caller_and_also_through_it(script):
    source = """
import os, resource, time, zlib, runyard
def peak(): return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss >> 10
with runyard.Executor(1, nodes=2) as pool:
    made = pool.submit(lambda: b"0123456789abcdef" * (1 << 26))
    sums = [pool.submit(zlib.crc32, made) for _ in range(2)]
    assert sums[0].result() == sums[1].result()
    print(peak() < 200)
    print(pool.submit(zlib.crc32, made.result()).result() == sums[0].result())
"""
    assert script(source) == "True\nTrue\n"


def test_a_dropped_future_frees_its_value_and_a_kept_one_outlasts_the_block():
    def files():
        folder = Path(os.environ["RUNYARD_HEARTBEAT"]).with_name("values")
        with contextlib.suppress(FileNotFoundError):
            return sum(file.stat().st_size > LARGE for file in folder.iterdir())

    with runyard.Executor(1) as pool:
        kept, dropped = pool.submit(bytes, LARGE), pool.submit(bytes, LARGE)
        assert pool.submit(lambda *_: files(), kept, dropped).result() == 2
        del dropped
        assert any(pool.submit(files).result() == 1 for _ in range(100_000))
    assert kept.result() == bytes(LARGE)
    assert pool.run.status().state == "succeeded"
    with pytest.raises(runyard.BadInput, match="an Executor's"):
        pool.run.resume()


def test_what_cannot_work_is_refused_at_once(pool):
    for attempt, words in [
        (lambda: runyard.Executor(nodse=2), "did you mean `nodes`"),
        (lambda: runyard.Executor(backend="slrum"), "did you mean `slurm`"),
        (lambda: runyard.Executor(command=["x"]), "leave out command"),
        (lambda: pool.options(memory="lots"), "lots"),
        (lambda: pool.options(gpus=1.5), "ask for 2"),
        (lambda: pool.submit(int, threading.Lock()), "an argument cannot be sent"),
        (lambda: pool.submit(3), "pass a function"),
    ]:
        with pytest.raises(runyard.BadInput, match=words):
            attempt()
    with runyard.Executor(1) as other, pytest.raises(runyard.BadInput, match="that made it"):
        other.submit(str, pool.submit(int))
    assert pool.submit(int, "7").result() == 7


def test_a_worker_is_told_the_memory_of_each_call():
    def given():
        return os.getpid(), int(os.environ["RUNYARD_TASK_MEMORY"])

    with runyard.Executor(1, resources={"cpus": 2, "memory": "2G"}) as pool:
        seen = [pool.options(memory=size).submit(given).result() for size in (None, "512M", None)]
    assert [round(size / 2**20) for _, size in seen] == [1024, 512, 1024]
    assert len({pid for pid, _ in seen}) == 1


@pytest.mark.parametrize("given_by", ["the caller", "the job"])
def test_large_values_go_to_tmpdir_and_leave_with_the_run(given_by, tmp_path, monkeypatch):
    room = tmp_path / "room"
    room.mkdir()
    if given_by == "the caller":
        monkeypatch.setenv("TMPDIR", str(room))
    with runyard.Executor(1, env={"TMPDIR": room} if given_by == "the job" else {}) as pool:
        value = pool.submit(lambda data: data * 2, bytes(LARGE))
        assert pool.submit(len, value).result() == 2 * LARGE
        assert any(file.stat().st_size > 2 * LARGE for file in room.glob("*/large/*"))
    assert not list(room.glob("*/large"))


def test_a_chain_does_not_keep_its_past_arguments_and_can_still_be_made_again(tmp_path):
    def step(state, batch):
        return state[0] + batch[0], bytes(100_000)

    with runyard.Executor(1, env={"TMPDIR": tmp_path}) as pool:
        state, most = (0, b""), 0
        for number in range(200):
            if number == 150:
                assert [file.unlink(missing_ok=True) for file in tmp_path.glob("*/large/*")]
            state = pool.submit(step, state, b"\1" * LARGE)
            assert state.exception() is None
            most = max(most, len(list(pool._client.values.folder.iterdir())))
        assert state.result()[0] == 200
    assert most < 70


def test_a_worker_that_exits_with_status_0_fails_its_call():
    with runyard.Executor(1) as pool:
        with pytest.raises(runyard.TaskFailed, match="exited with status 0 and gave no value"):
            pool.submit(os._exit, 0).result()
        assert pool.submit(abs, -1).result() == 1
    tasks = json.loads(_binary.call("status", pool.run.id, "--json").stdout)["tasks"]
    assert (tasks["succeeded"], tasks["failed"]) == (1, 1)


@pytest.mark.parametrize("how", ["ZeroDivisionError", "status 3"])
def test_an_initializer_that_fails_breaks_the_executor(how):
    def initializer():
        with Path("tries").open("a") as tries:
            tries.write("x")
        return os._exit(3) if how == "status 3" else 1 / 0

    broken = pytest.raises(concurrent.futures.BrokenExecutor, match=f"initializer failed.*{how}")
    with runyard.Executor(1, initializer=initializer) as pool:
        with broken:
            pool.submit(abs, 1).result()
        with pytest.raises(concurrent.futures.BrokenExecutor):
            pool.submit(abs, 2)
    assert len(Path("tries").read_text()) <= (2 if how == "status 3" else 1)
