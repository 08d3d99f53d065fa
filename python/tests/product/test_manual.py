"""Runs each command of the manual and of `--help`, in the project `reader`, on real clusters."""

import re
import shlex
import shutil
import subprocess
import sys
from pathlib import Path
from xml.etree import ElementTree

import manual
import pytest

import runyard
from runyard import _binary

# test_installing.py and test_tutorial.py run these.
WHOLE_PAGES = ("README.md", "docs/install.md", "docs/tutorial.md")
PAGES = [
    str(page.relative_to(manual.REPOSITORY))
    for pattern in ("*.md", "docs/*.md", "fuzz/*.md", "testbed/*.md")
    for page in sorted(manual.REPOSITORY.glob(pattern))
]
# What a reader would replace with a name of their own.
OWN_NAMES = {
    "example.org/team/train:1": manual.IMAGE,
    "hosts=gpu1,gpu2": 'hosts=node1,node2 -o config="$RUNYARD_TEST_SSH_CONFIG"',
    "10.0.0.4": "127.0.0.1",
    "# elsewhere": "--ports 50520",
    "train-7k2m9q": "$(runyard status last --json | jq -r .id)",
    "/data:/data": '"$PWD":/data',
}
CLUSTERS = {
    "slurm|srun|ssh|--resources": "RUNYARD_TEST_SLURM",
    "kube(?!flow)": "RUNYARD_TEST_KUBECONFIG",
    "docker": "RUNYARD_TEST_DOCKER",
}
PYTHONS = {
    "mpi|jax": "RUNYARD_TEST_FRAMEWORKS_PYTHON",
    "components.py": "RUNYARD_TEST_TORCHX_PYTHON",
    "--preload|kubeflow/trainjob": "RUNYARD_TEST_TORCH_PYTHON",
}
ENDED = "runyard run train.py"
LIVE = "runyard run -d -e STAY_FOR=9 train.py; until runyard logs last | grep loss; do :; done"
CRDS = f"{manual.REPOSITORY}/testbed/kubernetes.sh crds"
# What the reader is taken to have done before a command, by the first pattern that it matches.
BEFORE = {
    "forward last": "runyard run -d sleep 3",
    r"(cancel|stacks|exec|attach) last": LIVE,
    r"^(?!.*sweep).*--best": "runyard sweep --grid seed=1,2 train.py {seed}",
    r"(last|7k2m9q)\b": ENDED,
    "--resources": "export RUNYARD_CLUSTER=campus",
    "trainjob.yaml -b kubernetes": f"{CRDS}; kubectl apply -f runtime.yaml",
    "namespace=ml": "kubectl get namespace ml || kubectl create namespace ml",
}


def helps(*command):
    """Each command's words, with its `--help` as a small terminal wraps it."""
    words = [_binary.path(), *command, "--help"]
    text = subprocess.check_output(words, text=True, env={"COLUMNS": "80"})
    yield command, text
    listed = re.search(r"^Commands:\n((?:  .*\n)+)", text, re.MULTILINE)
    for name in re.findall(r"^  (?!help )(\S+)", listed[1] if listed else "", re.MULTILINE):
        yield from helps(*command, name)


def examples(text):
    found = re.search(r"^Examples?:\n((?:  .*\n)+)", text, re.MULTILINE)
    return re.sub(r"(?m)^  |\\\n", "", found[1]) if found else ""


HELPS = dict(helps())
COMMANDS = {
    **{" ".join([*command, "--help"]): examples(text) for command, text in HELPS.items()},
    **{
        f"{page} {number}": lines
        for page in PAGES
        for number, lines in enumerate(manual.blocks(page), 1)
        if page not in WHOLE_PAGES
    },
}


def take(pattern):
    """The commands that a test of their own runs, and the general one does not."""
    names = [name for name, lines in COMMANDS.items() if re.search(pattern, lines)]
    assert names, pattern
    return pytest.mark.parametrize("lines", [COMMANDS.pop(name) for name in names], ids=names)


@pytest.fixture
def as_reader(project, tmp_path, require, monkeypatch):
    """Sets up what some lines need, and returns them with the reader's own names."""
    shutil.copytree(Path(__file__).with_name("reader"), project, dirs_exist_ok=True)
    for folder in ("deploy", "examples", "plugins"):
        shutil.copytree(manual.REPOSITORY / folder, project / folder)
    for name in ("encode.py", "score.py", "package/train.py", "audio/a.wav"):
        (project / name).parent.mkdir(exist_ok=True)
        shutil.copy("train.py", name)
    for folder in (".local/bin", "datasets"):
        (tmp_path / folder).mkdir(parents=True)
    monkeypatch.setenv("HOME", str(tmp_path))

    def prepare(lines):
        for pattern, variable in CLUSTERS.items():
            if re.search(pattern, lines):
                given = require(variable)
                if variable == "RUNYARD_TEST_KUBECONFIG":
                    monkeypatch.setenv("KUBECONFIG", given)
                    manual.claim("runs")
        pythons = [require(name) for pattern, name in PYTHONS.items() if re.search(pattern, lines)]
        folders = [Path(python).parent for python in [*pythons, sys.executable]]
        monkeypatch.setenv("PATH", manual.search_path(*folders, tmp_path / ".local/bin"))
        before = (it for pattern, it in BEFORE.items() if re.search(pattern, lines, re.DOTALL))
        before = next(before, ":")
        for name, own in OWN_NAMES.items():
            lines = lines.replace(name, own)
        return before, lines

    return prepare


@pytest.mark.parametrize("command", HELPS, ids=" ".join)
def test_each_help_has_an_example_of_its_own_command(command):
    assert " ".join(["runyard", *command]) in examples(HELPS[command])


@pytest.mark.parametrize("page", PAGES)
def test_commands_in_prose_exist_and_links_lead_somewhere(page):
    text = re.sub(r"(?ms)^```.*?^```$", "", (manual.REPOSITORY / page).read_text())
    for line in re.findall(r"`runyard ([a-z][^`]*)`", text):
        name, *words = line.split()
        shown = subprocess.check_output([_binary.path(), name, "--help"], text=True)
        shown += "".join(it for command, it in HELPS.items() if command[:1] == (name,))
        assert [it for it in words if it.startswith("-") and it not in shown] == [], line
    for path, anchor in re.findall(r"\]\((?!https:)([^)#]*)#?([^)]*)\)", text):
        target = (manual.REPOSITORY / page).parent / (path or Path(page).name)
        assert target.exists()
        if anchor:
            headings = re.findall(r"(?m)^#+ (.*)", target.read_text().lower())
            assert anchor in [re.sub(r"[^\w -]", "", it).replace(" ", "-") for it in headings]


def test_the_readmes_picture_is_true(as_reader):
    def general(text):
        return re.sub(r"train-\w+|\d+|/[^\"]*/(?=examples)", "", text)

    as_reader("")
    picture = ElementTree.parse(manual.REPOSITORY / "docs/failure.svg")
    command, *lines, _ = filter(str.strip, picture.getroot().itertext())  # The last is a race.
    printed = manual.shell(f"runyard run -j 2x2 examples/train.py --crash-at 120 || {command[2:]}")
    assert [line for line in lines if general(line) not in general(printed)] == []


KEEPING = ["README.md", "docs/kept-state.md"]
TRAINING = """
import runyard, sys, unittest.mock
model, optimizer, loader = {"weight": 1}, {}, range(3)
sampler, validate, output_dir = unittest.mock.Mock(), len, sys.argv[1]
schedule = type("Schedule", (dict,), {"step": lambda _: None})()
"""


@pytest.mark.parametrize("page", KEEPING)
def test_each_training_of_a_page_keeps_its_state(page, as_reader):
    as_reader("")
    output_dir = "none"
    for block in manual.blocks(page, "python"):
        Path("page.py").write_text(TRAINING + block)
        manual.shell(f"runyard run -b local page.py {shlex.quote(output_dir)}")
        if "load_state" not in block:
            output_dir = runyard.find("last").status().output_dir
            assert runyard.load_state(output_dir)["model"] == {"weight": 1}


@pytest.mark.parametrize(
    "page", [page for page in PAGES if manual.blocks(page, "python") and page not in KEEPING]
)
def test_the_python_of_a_page(page, as_reader):
    code = "from names import *\n" + "".join(manual.blocks(page, "python"))
    as_reader(f"{code} --resources")
    Path("page.py").write_text(code)
    launcher = "runyard run -b local -f roles.yaml" if "bus.connect" in code else "python3 page.py"
    # Only the login host reaches the nodes.
    manual.shell(
        f"RUNYARD_CLUSTER=campus {manual.REPOSITORY}/testbed/slurm.sh exec login {launcher}"
    )
    assert {run.state for run in runyard.runs()} == {"succeeded"}


@take("--attach-to")
def test_commands_that_wait_for_each_other(lines, as_reader):
    _, lines = as_reader(lines)
    first, second, *others = lines.splitlines()
    workers = 1 + int(re.search(r"--parallel-workers (\d+)", first)[1])
    # Their ports are fixed, so they get a network of their own.
    both = f"ip link set lo up; export STAY_FOR={workers}; {first} &\n{second}\nwait $!"
    printed = manual.shell(f"exec unshare --map-root-user --net bash -ec {shlex.quote(both)}")
    assert printed.count("loss 0.5") == workers
    manual.shell("\n".join(others))


@take("RUNYARD_METRICS")
def test_a_line_for_a_worker(lines, as_reader):
    as_reader(lines)
    printed = manual.shell(f"runyard sweep --grid a=1 -e A={{a}} sh -c {shlex.quote(lines)}")
    assert re.search(r"succeeded .* 0\.3 +10", printed)


@take("^runyard controller")
def test_a_command_that_stays(lines, as_reader):
    as_reader("kubectl")
    manual.shell(f"{CRDS}; {BEFORE['namespace=ml']}")
    with manual.start(f"exec {lines}") as controller:
        is_up = any("watching TrainJobs" in line for line in controller.stdout)
        controller.terminate()
    assert is_up


@take("docker push")
def test_the_controllers_image(lines, as_reader, require):
    """The nodes have no route to a registry, so the image is pushed to them."""
    require("RUNYARD_TEST_WHEEL")
    as_reader(lines)
    pipeline = Path("examples/kubeflow/pipeline.yaml")
    pipeline.write_text(pipeline.read_text().replace("python:3.12-slim", manual.IMAGE))
    push = f"docker save -o image.tar \\1; {manual.REPOSITORY}/testbed/kubernetes.sh load image.tar"
    try:
        manual.shell(f"{CRDS}\n" + re.sub(r"docker push (\S+)", push, lines))
        manual.shell("kubectl wait --for=condition=Complete trainjob/add-up --timeout=280s")
    finally:
        manual.shell(f"kubectl delete -f {pipeline}; kubectl delete -k deploy/controller")


@take(r"^\./slurm.sh")
def test_the_testbeds_commands_leave_running_clusters_alone(lines, as_reader):
    as_reader(lines)
    started = "scontrol show config | grep ^BOOT_TIME"
    before = manual.shell(started)
    manual.shell(lines, cwd=manual.REPOSITORY / "testbed")
    assert manual.shell(started) == before


@pytest.mark.slow
@take("benches/run|fuzz/run|^cargo test")
def test_a_command_of_the_repository(lines):
    """A benchmark that misses its target exits with 1, and is no fault of the manual's."""
    lines = re.sub(r"(?m)^(benches/run[^#\n]*)", r"\1 || [[ $? = 1 ]] ", lines)
    manual.shell(lines, 3 * 3600, cwd=manual.REPOSITORY)


@take("")
def test_a_command(lines, as_reader):
    before, lines = as_reader(lines)
    assert "error:" not in manual.shell(f"{before}\n{lines}")
    if before != LIVE:
        assert {runyard.Run(run.id).wait().state for run in runyard.runs()} <= {"succeeded"}
