"""What the sources of the script and the project say about the variables of its modules."""

from __future__ import annotations

import ast
import contextlib
import functools
import inspect
import linecache
import sys
from collections import ChainMap, Counter
from collections.abc import Iterator, Mapping
from types import ModuleType
from typing import Any, NamedTuple

MUTATORS = ("append", "extend", "insert", "remove", "pop", "clear", "add", "discard", "update")
FUNCTIONS = (ast.FunctionDef, ast.AsyncFunctionDef, ast.Lambda)
# The id of an object, and the attribute that is set. It is "" for a change within the object.
Change = tuple[int, str]


class Source(NamedTuple):
    # What an import gives those variables, such as "LR" or "Config.size", that are plain constants.
    constants: dict[str, Any]
    # The variables that its own functions may set.
    written: set[str]
    # The names and the texts that its code reads.
    words: set[str]
    # By `from other import name`, the other module's name for each.
    borrowed: dict[str, str]
    imports: set[str]


@functools.lru_cache(256)
def _parse(text: str) -> ast.Module:
    with contextlib.suppress(SyntaxError, ValueError):
        return ast.parse(text)
    return ast.parse("")


def _own_nodes(scope: ast.AST) -> Iterator[ast.AST]:
    for node in ast.iter_child_nodes(scope):
        yield node
        if not isinstance(node, (*FUNCTIONS, ast.ClassDef)):
            yield from _own_nodes(node)


def _targets(node: Any) -> Iterator[tuple[ast.expr, str]]:
    """The object that it changes, and which attribute."""
    if isinstance(node, (ast.Attribute, ast.Subscript)) and not isinstance(node.ctx, ast.Load):
        yield node.value, getattr(node, "attr", "")
    elif isinstance(node, ast.Call) and getattr(node.func, "attr", "") in MUTATORS:
        yield getattr(node.func, "value", node), ""
    elif isinstance(node, ast.Call) and getattr(node.func, "id", "") == "setattr":
        for owner, name in zip(node.args[:1], node.args[1:]):
            yield owner, str(name.value) if isinstance(name, ast.Constant) else ""


def _constants(scope: Any) -> Iterator[tuple[str, Any]]:
    nodes = list(_own_nodes(scope))
    stores = Counter(it.id for it in nodes if type(it) is ast.Name and type(it.ctx) is ast.Store)
    stores.update(it.asname or it.name for it in nodes if type(it) is ast.alias)
    stores.update(ast.unparse(owner).split("[")[0] for it in nodes for owner, _ in _targets(it))
    for node in scope.body:
        if isinstance(node, ast.ClassDef):
            yield from ((f"{node.name}.{name}", it) for name, it in _constants(node))
        elif isinstance(node, (ast.Assign, ast.AnnAssign)) and node.value:
            for it in node.targets if isinstance(node, ast.Assign) else [node.target]:
                if isinstance(it, ast.Name) and stores[it.id] == 1:
                    with contextlib.suppress(ValueError, TypeError):
                        yield it.id, ast.literal_eval(node.value)


@functools.cache
def source(module: ModuleType) -> Source:
    tree = _parse("".join(linecache.getlines(str(module.__file__))))
    found = Source(dict(_constants(tree)), set(), set(), {}, set())
    for node in ast.walk(tree):
        for owner, attribute in _targets(node):
            found.written.update([attribute, ast.unparse(owner).split("[")[0].split(".")[-1]])
        if isinstance(node, ast.Global):
            found.written.update(node.names)
        elif isinstance(node, (ast.Name, ast.Attribute)) and isinstance(node.ctx, ast.Load):
            found.words.add(node.id if isinstance(node, ast.Name) else node.attr)
        elif isinstance(node, ast.Constant) and isinstance(node.value, str):
            found.words.add(node.value)
        elif isinstance(node, ast.Import):
            found.imports.update(it.name for it in node.names)
        elif isinstance(node, ast.ImportFrom):
            above = (module.__package__ or "").rsplit(".", node.level - 1)[0] if node.level else ""
            base = ".".join(filter(None, [above, node.module]))
            found.imports.update([base, *(f"{base}.{it.name}" for it in node.names)])
            found.borrowed.update({it.asname or it.name: it.name for it in node.names})
            found.words.update(it.name for it in node.names)
    return found


def _follow(node: ast.expr, variables: Mapping[str, Any]) -> list[object]:
    """The objects on the way of `a.b[0].c`, with None for those that only running code gives."""
    if isinstance(node, ast.Name):
        return [variables.get(node.id)]
    if not isinstance(node, (ast.Attribute, ast.Subscript)):
        return [None]
    way = _follow(node.value, variables)
    return [*way, inspect.getattr_static(way[-1], getattr(node, "attr", ""), None)]


def _running_scopes() -> Iterator[tuple[ast.AST, Mapping[str, Any]]]:
    """Any other function of the script may be meant for the worker, as an initializer is."""
    script = vars(sys.modules["__main__"])
    for cell in script.get("_ih", []):
        yield _parse(cell), script
    yield _parse("".join(linecache.getlines(script.get("__file__") or ""))), script
    frame = inspect.currentframe()
    while frame := frame and frame.f_back:
        if frame.f_globals is script:
            code = frame.f_code
            for it in ast.walk(_parse("".join(linecache.getlines(code.co_filename)))):
                if isinstance(it, FUNCTIONS) and getattr(it, "name", "") == code.co_name:
                    names = (it for it in ast.walk(it) if isinstance(it, ast.alias))
                    own = {it.asname or it.name: sys.modules.get(it.name) for it in names}
                    yield it, ChainMap(own, script)


def scripts_changes() -> set[Change]:
    found: set[Change] = set()
    for scope, variables in _running_scopes():
        for owner, attribute in (it for node in _own_nodes(scope) for it in _targets(node)):
            way = _follow(owner, variables)
            found.update((id(it), "") for it in way if it is not None)
            found.add((id(way[-1]), attribute))
    return found
