"""Decides whether forks of this process can pass for processes that did its imports themselves."""

from __future__ import annotations

import ast
import os
import random
import sys
import sysconfig
from collections.abc import Iterator
from typing import Any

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
STDLIB = sysconfig.get_path("stdlib")
STATELESS_FILES = ("/dev/null", "/dev/urandom")


class Unsafe(Exception):
    """Why workers must start cold."""


class Seeds:
    """The global generators. One that an import has seeded stays so, and the rest are renewed."""

    def __init__(self, seeded_random: bool) -> None:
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
        for generator in filter(None, [self.numpy, self.torch]):
            generator.seed()


class Observer:
    """Watches what imports do."""

    def __enter__(self) -> Observer:
        self.files, self.modules = _open_files(), set(sys.modules)
        self.variables: set[str] = set()
        self.seeded_random = False
        environ: Any = type(os.environ)
        self.get, self.seed = environ.__getitem__, random.seed

        def get(mapping: Any, name: str) -> Any:
            self.variables.add(name)
            return self.get(mapping, name)

        def seed(*arguments: Any, **named: Any) -> None:
            self.seeded_random = any(value is not None for value in [*arguments, *named.values()])
            self.seed(*arguments, **named)

        environ.__getitem__, random.seed = get, seed
        return self

    def __exit__(self, *_: object) -> None:
        environ: Any = type(os.environ)
        environ.__getitem__, random.seed = self.get, self.seed

    def seeds(self) -> Seeds:
        return Seeds(self.seeded_random)

    def check(self, per_worker: list[str], modules: list[str], script: str | None) -> None:
        for reason in self._objections(per_worker, modules, script):
            raise Unsafe(reason)

    def _objections(
        self, per_worker: list[str], modules: list[str], script: str | None
    ) -> Iterator[str]:
        for name in sorted(self.variables.intersection(per_worker)):
            yield f"its import reads {name}, which differs between workers"
        for path in sorted(_open_files() - self.files):
            if path.startswith(GPU_DEVICES):
                yield "its import uses the GPU, which a fork cannot share"
            elif path not in STATELESS_FILES:
                yield f"its import keeps {path} open, which workers would share"
        if _threads_after_a_fork() > 1:
            yield "its import starts a thread, which a fork would not have"
        for name in sorted(set(sys.modules) - self.modules):
            for generator in _own_generators(sys.modules[name]):
                yield f"{name}.{generator} would give every worker the same random numbers"
        if script:
            prelude = _Prelude(os.path.dirname(os.path.realpath(script)), modules)
            prelude.read(script)
            for file, name in prelude.variables:
                if name in self.variables or name.startswith(NATIVE):
                    yield f"{file} sets {name} before that is imported; set it with -e instead"
            for file, folder in prelude.path_edits:
                if any(_could_hide(folder, sys.modules[name]) for name in prelude.packages):
                    yield f"{file} changes sys.path before that is imported"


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


def _is_the_projects(module: object) -> bool:
    file = getattr(module, "__dict__", {}).get("__file__")
    return isinstance(file, str) and "-packages/" not in file and not file.startswith(STDLIB)


def _own_generators(module: object) -> list[str]:
    """Those at the top of one of the project's modules."""
    kinds = ("Random", "RandomState", "Generator")
    values = vars(module) if _is_the_projects(module) else {}
    return [name for name, value in values.items() if type(value).__name__ in kinds]


def _could_hide(folder: str, module: Any) -> bool:
    paths = [os.path.join(folder, module.__name__ + suffix) for suffix in ("", ".py")]
    return _is_the_projects(module) or any(map(os.path.exists, paths))


class _Prelude:
    """What a script, and the modules beside it that it imports, do before they import `modules`."""

    def __init__(self, folder: str, modules: list[str]) -> None:
        self.folder, self.packages = folder, {module.partition(".")[0] for module in modules}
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
        if any(name.partition(".")[0] in self.packages for name in imported):
            return True
        if "environ" in code or "putenv" in code:
            self.variables += [(file, text) for text in texts]
        if "sys.path.insert" in code:
            self.path_edits += [(file, text) for text in texts]
        stems = [os.path.join(self.folder, *name.split(".")) for name in imported]
        paths = [stem + suffix for stem in stems for suffix in ("/__init__.py", ".py")]
        return any(self.read(path) for path in paths if path not in self.seen)
