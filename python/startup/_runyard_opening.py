"""Reads which installed modules a program imports before it does anything that they could notice.

Doing those imports earlier gives the same result. The project's own modules are only read, since
they may be edited, and may do anything as they are imported.
"""

from __future__ import annotations

import ast
import importlib.util
import os
import re
from collections.abc import Iterator

from _runyard_history import is_installed

# Calls that change nothing for a later import.
HARMLESS = re.compile(
    r"print|int|float|str|bool|len|dict|list|tuple|set|frozenset|(pathlib\.)?Path(\(.*\)\.resolve)?"
    r"|(time\.)?(time|monotonic|perf_counter|sleep)|os\.(environ\.get|getenv|getp?pid|getcwd|path\.\w+)"
    r"|logging\.getLogger|(dataclasses\.)?(dataclass|field)|(typing\.)?TypeVar|property|\w+method"
    r"|(argparse\.)?ArgumentParser|\w+\.(add_argument|parse_args)"
)
# Source that may set variables which it does not name.
SETS_UNNAMED = re.compile(
    r"""dotenv|hydra|putenv|environ\.update|environ(\[|\.setdefault\()\s*[^"'\s]"""
)


class _End(Exception):
    """The program does something here that is not understood."""


class Opening:
    def __init__(self, arguments: list[str]) -> None:
        """`arguments` are Python's own, and the program's folder must be on the path."""
        # Each is the module that it imports, or nothing if it sets a variable, and its code.
        self.statements: list[tuple[str, str]] = []
        # The text of each file of the project that the program may import.
        self.sources: dict[str, str] = {}
        self.entered: set[str] = set()
        first = next(i for i, it in enumerate(arguments) if it in ("-m", "-c") or it[:1] != "-")
        kind, value = [*arguments, ""][first : first + 2]
        if kind == "-c":
            self.sources[""], files = value, [("", "")]
        else:
            files = _files_of(value + ".__main__") if kind == "-m" else [(kind, "")]
        for path, package in files:
            self._collect(path, package)
        try:
            for path, package in files:
                self._enter(path, package)
        except _End:
            pass

    def may_set(self, variables: set[str]) -> bool:
        texts = self.sources.values()
        named = {name for text in texts for name in re.findall(r"""["'](\w+)["']""", text)}
        return bool(named & variables) or any(map(SETS_UNNAMED.search, texts))

    def _collect(self, path: str, package: str) -> None:
        if path:
            with open(path, "rb") as file:
                self.sources[path] = importlib.util.decode_source(file.read())
        for node in ast.walk(ast.parse(self.sources[path])):
            for name, _ in _imports(node, package):
                for other, its_package in _files_of(name):
                    if other not in self.sources:
                        self._collect(other, its_package)

    def _enter(self, path: str, package: str) -> None:
        if path not in self.entered:
            self.entered.add(path)
            self._follow(ast.parse(self.sources[path]).body, package)

    def _follow(self, statements: list[ast.stmt], package: str) -> None:
        for statement in statements:
            if isinstance(statement, (ast.Import, ast.ImportFrom)):
                for name, code in _imports(statement, package):
                    self._import(name, code)
            elif isinstance(statement, ast.Try):
                self._follow(statement.body + statement.orelse + statement.finalbody, package)
            elif isinstance(statement, ast.If) and "TYPE_CHECKING" in ast.unparse(statement.test):
                self._follow(statement.orelse, package)
            elif _sets_a_constant(statement):
                self.statements.append(("", ast.unparse(statement)))
            elif not _is_harmless(statement):
                raise _End

    def _import(self, name: str, code: str) -> None:
        top = name.partition(".")[0]
        if top in ("__future__", "runyard"):
            return
        if is_installed_package(top):
            self.statements.append((top, code))
            return
        files = _files_of(name)
        if not files:
            raise _End
        for path, package in files:
            self._enter(path, package)


def _imports(node: ast.AST, package: str) -> Iterator[tuple[str, str]]:
    """The dotted name of each thing that a statement imports, and code that imports it alone."""
    if isinstance(node, ast.Import):
        yield from ((it.name, f"import {it.name}") for it in node.names)
    elif isinstance(node, ast.ImportFrom):
        module = node.module or ""
        if node.level:
            module = f"{package.rsplit('.', node.level - 1)[0]}.{module}".rstrip(".")
        for it in node.names:
            yield f"{module}.{it.name}", f"from {module} import {it.name}"


def _places(top: str) -> list[str]:
    """The folders of a package, or the file of a module. Nothing is imported to find them."""
    try:
        spec = importlib.util.find_spec(top)
    except (ImportError, ValueError):
        return []
    return list(spec.submodule_search_locations or [spec.origin or ""]) if spec else []


def is_installed_package(top: str) -> bool:
    places = _places(top)
    return bool(places) and all(it in ("built-in", "frozen") or is_installed(it) for it in places)


def _files_of(name: str) -> list[tuple[str, str]]:
    """The project's files that an import of that name runs, each with its package."""
    parts = name.split(".")
    if parts[0] == "runyard" or is_installed_package(parts[0]):
        return []
    files = []
    for place in _places(parts[0]):
        for depth in range(1, len(parts) + 1):
            stem = os.path.join(place.removesuffix(".py"), *parts[1:depth])
            files += [(stem + "/__init__.py", parts[:depth]), (stem + ".py", parts[: depth - 1])]
    return [(path, ".".join(package)) for path, package in files if os.path.isfile(path)]


def _sets_a_constant(statement: ast.stmt) -> bool:
    text = r"'[^'\\]*'"
    pattern = rf"os\.environ(\[{text}\] = {text}|\.setdefault\({text}, {text}\))"
    return re.fullmatch(pattern, ast.unparse(statement)) is not None


def _is_harmless(node: ast.AST) -> bool:
    if isinstance(node, (ast.Import, ast.ImportFrom, ast.Raise, ast.AugAssign)):
        return False
    if isinstance(node, (ast.Attribute, ast.Subscript)) and not isinstance(node.ctx, ast.Load):
        return False
    called = [node] if isinstance(node, ast.Call) else getattr(node, "decorator_list", [])
    if not all(HARMLESS.fullmatch(ast.unparse(getattr(it, "func", it))) for it in called):
        return False
    is_function = isinstance(node, (ast.FunctionDef, ast.AsyncFunctionDef))
    parts = [
        it for it in ast.iter_child_nodes(node) if not is_function or not isinstance(it, ast.stmt)
    ]
    return all(map(_is_harmless, parts))
