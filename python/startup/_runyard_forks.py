"""Decides whether forks of this process can pass for processes that did its imports themselves."""

from __future__ import annotations

import ast
import contextlib
import os
import random
import re
import sys
import traceback
from collections.abc import Iterator
from typing import Any

from _runyard_history import is_installed

# Compiled libraries read these as they load, out of Python's sight.
NATIVE = (
    "OMP_",
    "GOMP_",
    "KMP_",
    "MKL_",
    "OPENBLAS_",
    "ATEN_",
    "PYTORCH_",
    "TORCH_",
    "TF_",
    "XLA_",
)
GPU_DEVICES = ("/dev/nvidia", "/dev/kfd", "/dev/dri/")
STATELESS_FILES = ("/dev/null", "/dev/urandom")
PREPARES_IMPORTS = re.compile(r"environ(\[.*\] *=[^=]|\.setdefault|\.update)|putenv|setaffinity")
# In code as `ast.unparse` writes it.
READS_A_VARIABLE = re.compile(
    r"(?<!del os\.)environ\[[^][]*\](?! \+?= |[,)].* = )"
    r"|(environ\.get|getenv)\(('\w+')?|'\w+' (not )?in [\w.]*environ"
)


class Unsafe(Exception):
    """Why workers must start cold."""


class Failed(Unsafe):
    """The import has raised an exception."""


class Seeds:
    """The global generators. One that an import has seeded stays so, and the rest are renewed."""

    def __init__(self, seeded_random: bool, unseeded: list[random.Random]) -> None:
        self.unseeded = unseeded
        self.random = random.getstate() if seeded_random else None
        self.numpy: Any = sys.modules.get("numpy.random")
        self.torch: Any = getattr(sys.modules.get("torch"), "default_generator", None)
        # Seeding by hand leaves NumPy with no seed sequence, and torch with a small seed.
        if self.numpy and getattr(self.numpy.mtrand._rand._bit_generator, "_seed_seq", 1) is None:
            self.numpy = None
        if self.torch and self.torch.initial_seed() < 1 << 32:
            self.torch = None

    def renew(self) -> None:
        # Python has renewed its own at the fork.
        if self.random:
            random.setstate(self.random)
        for generator in filter(None, [self.numpy, self.torch, *self.unseeded]):
            generator.seed()


def environment_copies() -> list[dict[str, str]]:
    """Those that modules keep. In a cold start, they would have the worker's own variables."""
    modules = [it for it in list(sys.modules.values()) if type(it) is type(sys)]
    values = [it for module in modules for it in list(vars(module).values()) if type(it) is dict]
    path = os.environ.get("PYTHONPATH")
    return [it for it in values if "PATH" in it and "PYTHONPATH" in it and it["PYTHONPATH"] == path]


class Observer:
    """Watches what imports do, one at a time."""

    def __init__(self, per_worker: list[str]) -> None:
        self.per_worker = per_worker
        self.seeded_random = False
        self.unseeded: dict[int, random.Random] = {}
        # What the last import has read, and the files whose code was running when it read a rank.
        self.variables: set[str] = set()
        self.readers: set[str] = set()

    @contextlib.contextmanager
    def watch(self) -> Iterator[None]:
        files, modules = _open_files(), set(sys.modules)
        self.variables, self.readers = set(), set()
        environ: Any = type(os.environ)
        kind: Any = random.Random
        plain_get, plain_seed, plain_own_seed = environ.__getitem__, random.seed, kind.seed

        def get(mapping: Any, name: str) -> Any:
            self.variables.add(name)
            if name in self.per_worker:
                callers = (
                    it.f_code.co_filename for it, _ in traceback.walk_stack(sys._getframe(1))
                )
                self.readers.add(next((it for it in callers if "-packages/" in it), ""))
            return plain_get(mapping, name)

        def seed(*arguments: Any, **named: Any) -> None:
            self.seeded_random = any(value is not None for value in [*arguments, *named.values()])
            plain_seed(*arguments, **named)

        def own_seed(generator: random.Random, a: Any = None, version: int = 2) -> None:
            self.unseeded.pop(id(generator), None)
            if a is None:
                self.unseeded[id(generator)] = generator
            plain_own_seed(generator, a, version)

        environ.__getitem__, random.seed, kind.seed = get, seed, own_seed
        try:
            yield
        except BaseException as error:
            raise Failed(f"its import raised {error!r}") from None
        finally:
            environ.__getitem__, random.seed, kind.seed = plain_get, plain_seed, plain_own_seed
        for reason in self._objections(files, sorted(set(sys.modules) - modules)):
            raise Unsafe(reason)

    def seeds(self) -> Seeds:
        return Seeds(self.seeded_random, list(self.unseeded.values()))

    def may_act_on_rank(self) -> bool:
        """Whether code that found no rank here might have prepared later imports if it had one."""
        for path in filter(os.path.isfile, self.readers):
            with open(path, errors="replace") as file:
                if PREPARES_IMPORTS.search(file.read()):
                    return True
        return False

    def _objections(self, files: set[str], added: list[str]) -> Iterator[str]:
        for name in sorted(self.variables.intersection(self.per_worker)):
            yield f"its import reads {name}, which differs between workers"
        for path in sorted(_open_files() - files):
            if path.startswith(GPU_DEVICES):
                yield "its import uses the GPU, which a fork cannot share"
            elif path not in STATELESS_FILES:
                yield f"its import keeps {path} open, which workers would share"
        if added and _threads_after_a_fork() > 1:
            yield "its import starts a thread, which a fork would not have"
        for name in added:
            for generator in _own_generators(sys.modules[name]):
                yield f"{name}.{generator} would give every worker the same random numbers"

    def check_script(self, script: str | None, module: str) -> None:
        """Checks what the script does before it gets to the module that was last imported."""
        if not script:
            return
        package = module.partition(".")[0]
        prelude = _Prelude(os.path.dirname(os.path.realpath(script)), package)
        prelude.read(script)
        for file, name in prelude.variables:
            if name in self.variables or name.startswith(NATIVE):
                raise Unsafe(f"{file} sets {name} before that is imported; set it with -e instead")
        for file, folder in prelude.path_edits:
            if _could_hide(folder, sys.modules[package]):
                raise Unsafe(f"{file} changes sys.path before that is imported")


def _open_files() -> set[str]:
    links = [f"/proc/self/fd/{number}" for number in os.listdir("/proc/self/fd")]
    return {os.readlink(link) for link in links if os.path.lexists(link)}


def _threads_after_a_fork() -> int:
    """OpenBLAS ends its threads at a fork, and starts them again when it needs them."""
    child = os.fork()
    if child == 0:
        os._exit(0)
    os.waitpid(child, 0)
    return len(os.listdir("/proc/self/task"))


def file_of(module: object) -> str | None:
    file = getattr(module, "__dict__", {}).get("__file__")
    # Some of torch's modules make up a bare name.
    return file if isinstance(file, str) and "/" in file else None


def _is_the_projects(module: object) -> bool:
    file = file_of(module)
    return file is not None and not is_installed(file)


def _own_generators(module: object) -> list[str]:
    """Those at the top of a module. In an installed one, only NumPy's that nothing has seeded."""
    kinds = ("Random", "RandomState", "Generator")
    values = getattr(module, "__dict__", {})
    found = {name: value for name, value in values.items() if type(value).__name__ in kinds}
    return [name for name, it in found.items() if _is_the_projects(module) or _is_unseeded(it)]


def _is_unseeded(generator: Any) -> bool:
    shared = getattr(sys.modules.get("numpy.random.mtrand"), "_rand", None)
    sequence = getattr(getattr(generator, "_bit_generator", None), "_seed_seq", None)
    entropy = getattr(sequence, "entropy", None)
    return generator is not shared and isinstance(entropy, int) and entropy >= 1 << 64


def _could_hide(folder: str, module: Any) -> bool:
    paths = [os.path.join(folder, module.__name__ + suffix) for suffix in ("", ".py")]
    return _is_the_projects(module) or any(map(os.path.exists, paths))


class _Prelude:
    """What a script, and the modules beside it that it imports, do before they import `package`."""

    def __init__(self, folder: str, package: str) -> None:
        self.folder, self.package = folder, package
        self.seen: set[str] = set()
        # Each is a file's name, and a text in one of its statements on variables or on sys.path.
        self.variables: list[tuple[str, str]] = []
        self.path_edits: list[tuple[str, str]] = []

    def read(self, path: str) -> bool:
        """Returns whether that import has been reached."""
        self.seen.add(path)
        try:
            with open(path, "rb") as file:
                statements = ast.parse(file.read()).body
        except (OSError, SyntaxError, ValueError):  # If that matters, the workers will say so.
            return False
        return any(self._note(os.path.basename(path), statement) for statement in statements)

    def _note(self, file: str, statement: ast.stmt) -> bool:
        nodes, code = list(ast.walk(statement)), ast.unparse(statement)
        texts = [str(node.value) for node in nodes if isinstance(node, ast.Constant)]
        texts += [node.arg or "" for node in nodes if isinstance(node, ast.keyword)]
        imported = [node.name for node in nodes if isinstance(node, ast.alias)]
        for node in nodes:
            if isinstance(node, ast.ImportFrom) and node.module:
                imported += [node.module, *(f"{node.module}.{it.name}" for it in node.names)]
        if any(name.partition(".")[0] == self.package for name in imported):
            return True
        changes = READS_A_VARIABLE.sub("", code)
        if "environ" in changes or "putenv" in changes:
            self.variables += [(file, text) for text in texts if text in changes]
        if "sys.path.insert" in code:
            self.path_edits += [(file, text) for text in texts]
        stems = [os.path.join(self.folder, *name.split(".")) for name in imported]
        paths = [stem + suffix for stem in stems for suffix in ("/__init__.py", ".py")]
        return any(self.read(path) for path in paths if path not in self.seen)
