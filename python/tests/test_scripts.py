"""A submitted function finds its script in the worker, and so do that worker's children."""

import subprocess
import zipfile
from pathlib import Path

import pytest

OPENING = """
from __future__ import annotations
import collections, dataclasses, enum, io, multiprocessing, os, pickle, subprocess, sys, threading
import types, typing
import odd, runyard
if sys.argv[1:] == ["child"]:
    sys.exit(7)
with open("starts", "a") as starts:
    starts.write("x")
DEPTH, LOCK, LARGE = 5, threading.Lock(), list(range(500_000))
API_TOKEN, LOGIN = "never sent anywhere at all", {"key": os.environ["SOME_SECRET"]}
HEADER, DATABASE = "Bearer " + os.environ["PLAIN_NAME"], "db://me:never-sent@host"
OPTIONS = types.SimpleNamespace(wandb_key="never sent to any other place")
WEIGHTS = [1]
OPTIMIZER = {"weights": WEIGHTS}
class Colour(enum.Enum):
    RED = 1
@dataclasses.dataclass
class Settings:
    colour: Colour = None
    depth: int = 2
SORT_KEY = "net.pickle"
class Net:
    file = SORT_KEY
    def size(self):
        return DEPTH
    def data(self):
        return LARGE
def square(x):
    return x * x * DEPTH
def named(name):
    return getattr(__import__("__ma" + "in__"), name)
def size_of(file):
    with open(file, "rb") as saved:
        return pickle.load(saved).size()
"""
CHECKS = """
def loads():
    return size_of("net.pickle"), odd.FLAG, sys.argv
def pickles():
    return pickle.loads(pickle.dumps([Settings(), square]))[0], typing.get_type_hints(Settings)
def looks_up():
    WEIGHTS.append(2)
    return globals()["squ" + "are"](2), eval("Colour(1)"), eval("OPTIMIZER")
def has_children():
    sizes = []
    for method in ("spawn", "forkserver"):
        with multiprocessing.get_context(method).Pool(1) as pool:
            sizes += [pool.apply(square, [3]), pool.apply(size_of, ["net.pickle"])]
    return sizes, subprocess.call([sys.executable, __file__, "child"])
def returns():
    return named("Net")()
def reaches_too_far():
    try:
        named("LOCK")
    except AttributeError as error:
        assert "cannot be pickled" in str(error) or "Executor" in WAY
    named("Net")().data()
def everything():
    return [check() for check in (loads, pickles, looks_up, has_children)]
with open("net.pickle", "wb") as file:
    pickle.dump(Net(), file)
checks = [loads, pickles, looks_up, has_children]
hints = {"colour": Colour, "depth": int}
expected = [(5, 7, sys.argv), (Settings(), hints), (20, Colour.RED, {"weights": [1, 2]})]
expected.append(([45, 5] * 2, 7))
"""
ENDING = """
assert call(returns).data() is LARGE
try:
    call(reaches_too_far)
except Exception as error:
    assert "'LARGE' is not defined; the script has it, but it is too large" in str(error), error
else:
    raise AssertionError
"""
WAYS = {
    "submit": """
def call(function):
    return runyard.submit(function, secrets=["PLAIN_NAME"]).result()[0]
assert (found := call(everything)) == expected, found
""",
    "submitit": """
import runyard.submitit
def call(function):
    executor = runyard.submitit.LocalExecutor("logs")
    executor.update_parameters(runyard_secrets=["PLAIN_NAME"])
    return executor.submit_array([int, function])[1].result()
assert (found := call(everything)) == expected, found
""",
    "Executor": """
pool = runyard.Executor(1, secrets=["PLAIN_NAME"])
def call(function):
    return pool.submit(function).result()
assert (found := [call(check) for check in checks]) == expected, found
DEPTH = 6
assert call(loads)[0] == 6 and call(has_children)[0] == [54, 6] * 2
class Later:
    pass
assert pool.submit(named, "Later").result() is Later
""",
}
ODD = "import sys\nclass Odd(type(sys)):\n    FLAG = 7\nsys.modules[__name__] = Odd(__name__)"


@pytest.mark.parametrize(
    "way", ["submit", "Executor", pytest.param("submitit", marks=pytest.mark.slow)]
)
def test_a_function_can_do_what_it_can_when_called_directly(way, script, monkeypatch, tmp_path):
    monkeypatch.setenv("SOME_SECRET", "never sent either")
    monkeypatch.setenv("PLAIN_NAME", "never shown")
    Path("odd.py").write_text(ODD)
    script(f"{OPENING}WAY = {way!r}{CHECKS}{WAYS[way]}{ENDING}")
    assert Path("starts").read_text() == "x"
    calls = list(tmp_path.glob("home/runs/*/call.zip"))
    assert calls
    for call in calls:
        with zipfile.ZipFile(call) as sent:
            pickles = sent.read("call.pickle") + sent.read("script.pickle")
        assert b"never" not in pickles
        assert call.stat().st_mode & 0o077 == 0
        assert len(pickles) < 50_000


def test_the_decorators_of_functools_travel(script):
    source = """
import functools, pickle, runyard
@functools.lru_cache(maxsize=50, typed=True)
def fib(n):
    return n if n < 2 else fib(n - 1) + fib(n - 2)
@functools.singledispatch
def show(value):
    return "any"
@show.register
def _(value: list):
    return [show(it) for it in value]
class Shape:
    @functools.cached_property
    def area(self):
        return self.side() ** 2
    @functools.cache
    def side(self):
        return SIDE
SIDE = 3
def use():
    is_found = pickle.loads(pickle.dumps(fib)) is fib
    return fib(40), fib.cache_parameters(), show([1]), Shape().area, is_found
@functools.cache
def load():
    return SIDE
def hits():
    return load(), load.cache_info().hits
assert runyard.submit(use).result() == [use()]
with runyard.Executor(1) as pool:
    assert pool.submit(use).result() == use()
    print(pool.submit(fib, 10).result(), [pool.submit(hits).result() for _ in "ab"])
    SIDE = 4
    print(pool.submit(hits).result())
"""
    assert script(source) == "55 [(3, 0), (3, 1)]\n(4, 0)\n"


SETTINGS = """
import os, types
LR, PID = 0.1, os.getpid()
DEPTH = 1
SIZES = {"batch": 1}
ROOT = os.path.join("a", "b")
ARGS = types.SimpleNamespace(seed=0)
MODEL = None
CONNECTED = False
class Limits:
    rows = 1
def deepen():
    global DEPTH, CONNECTED
    DEPTH, CONNECTED = 2, True
def read():
    return LR, DEPTH, SIZES, ROOT, ARGS.seed, Limits.rows
"""


def test_a_function_sees_what_the_script_has_changed_in_its_modules(script):
    Path("cfg.py").write_text(SETTINGS)
    Path("steps.py").write_text("import cfg\ndef depth():\n    return cfg.DEPTH")
    source = """
import os, threading, cfg, runyard, steps
from cfg import ARGS, Limits
def load():
    cfg.MODEL = "loaded"
def own():
    return cfg.MODEL, cfg.CONNECTED, cfg.PID == os.getpid()
with runyard.Executor(1, initializer=load) as pool:
    assert pool.submit(steps.depth).result() == 1
    cfg.deepen()
    assert pool.submit(steps.depth).result() == 2
    for cfg.LR in (0.1, 0.5, 0.1, 0.5):
        assert pool.submit(cfg.read).result() == cfg.read()
    cfg.SIZES["batch"], cfg.ROOT, ARGS.seed, Limits.rows = 2, "c", 3, 4
    assert pool.submit(cfg.read).result() == cfg.read()
    print(pool.submit(own).result())
print(runyard.submit(lambda: cfg.read()).result())
cfg.LR = threading.Lock()
try:
    runyard.submit(cfg.read)
except runyard.BadInput as error:
    print(str(error).partition(":")[0])
"""
    assert script(source).splitlines() == [
        "('loaded', False, True)",
        "[(0.5, 2, {'batch': 2}, 'c', 3, 4)]",
        "cfg.LR, which the script has changed, cannot be sent",
    ]


def test_a_module_that_only_arguments_lead_to_is_as_the_script_has_left_it(script):
    Path("cfg.py").write_text(SETTINGS)
    source = """
import cfg, runyard
cfg.LR = 0.5
def call(function):
    return function()[0]
with runyard.Executor(1) as pool:
    print(pool.submit(call, cfg.read).result())
for size in (1, 2):
    with runyard.Executor(1) as pool:
        print(list(pool.map(call, [cfg.read] * 2, chunksize=size)))
"""
    assert script(source) == "0.5\n[0.5, 0.5]\n[0.5, 0.5]\n"


def test_functions_find_what_the_initializer_has_set(script):
    source = """
import runyard
model, STATE, SCALE = None, {}, [1]
def load():
    global model
    model, STATE["size"] = "loaded", SCALE[0]
def use():
    return model, STATE, SCALE
with runyard.Executor(1, initializer=load) as pool:
    SCALE[0] = 2
    print(pool.submit(use).result())
"""
    assert script(source) == "('loaded', {'size': 1}, [2])\n"


def test_a_variable_that_keeps_changing_does_not_keep_reloading_other_functions(script):
    source = """
import runyard
class Counter:
    calls = 0
    def __call__(self):
        self.calls += 1
        return self.calls
def unrelated():
    return step
counter = Counter()
with runyard.Executor(1) as pool:
    for step in range(20):
        calls = pool.submit(counter).result()
    print(calls > 15, pool.submit(unrelated).result())
"""
    assert script(source) == "True 19\n"


NOTEBOOK = """
import io, hydra, runyard, torch
from torch.backends import cudnn
big = torch.zeros(50_000_000)
class Net(torch.nn.Linear):
    def tuned(self):
        return cudnn.benchmark
class Rows(torch.utils.data.Dataset):
    def __len__(self):
        return 4
    def __getitem__(self, index):
        return index * SCALE
SCALE = 3
torch.save(Net(2, 1), "net.pt")
def train():
    cudnn.benchmark = True
    net = torch.load("net.pt", weights_only=False)
    torch.save(net, io.BytesIO())
    rows = hydra.utils.instantiate({"_target_": "__main__.Rows"})
    loader = torch.utils.data.DataLoader(rows, 4, num_workers=1, multiprocessing_context="spawn")
    return net, net.tuned(), next(iter(loader)).tolist()
with runyard.Executor(1) as pool:
    for net, *rest in (runyard.submit(train).result()[0], pool.submit(train).result()):
        print(type(net) is Net, *rest)
"""


@pytest.mark.slow
def test_torch_and_hydra_find_a_notebooks_classes(require):
    words = [require("RUNYARD_TEST_STOCK_PYTHON"), "-m", "IPython", "-c", NOTEBOOK]
    assert subprocess.check_output(words, text=True) == "True True [0, 3, 6, 9]\n" * 2


LIGHTNING = """
import lightning, runyard, torch
class Line(lightning.LightningModule):
    def __init__(self):
        super().__init__()
        self.layer = torch.nn.Linear(1, 1)
    def training_step(self, batch):
        return self.layer(batch).mean()
    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), lr=0.1)
def train():
    trainer = lightning.Trainer(devices=2, max_epochs=1, barebones=True)
    trainer.fit(Line(), torch.utils.data.DataLoader(torch.ones(8, 1)))
    return trainer.world_size, trainer.global_step
print(runyard.submit(train, runtime="plain").result())
"""


@pytest.mark.slow
def test_lightning_starts_its_own_processes_from_a_function(require, script):
    assert script(LIGHTNING, require("RUNYARD_TEST_STOCK_PYTHON")) == "[(2, 4)]\n"
