"""The script's own statements that set something in a library, for a worker to repeat.

Native code hides its state, and the common libraries are too slow to import again and compare.
"""

from __future__ import annotations

import ast
import contextlib
import functools
import inspect
import linecache
import pkgutil
import re
import sys
from collections import ChainMap, Counter
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path
from types import CodeType, FrameType, FunctionType
from typing import Any, NamedTuple

from .._errors import BadInput
from .._module_changes import is_users
from . import _duckdb_settings, _library_settings
from ._fingerprint import INSTALLED, PYTHONS, is_installed

SETTER = re.compile(
    r"(?i)\._?(set(?!up$)|use|enable|disable|allow|register|config)\w*$"
    r"|(config|options|params|settings)\.update$"
)
# These set something too, where their result is not used.
ADDER = re.compile(r"\.((add|reset)_\w+|unregister\w*|tzset|install_opener)$|^mimetypes\.init$")
# These change a list, a dict or a set in place.
MUTATOR = re.compile(
    r"\.(append|extend|insert|remove|pop|clear|sort|reverse|add|discard|update|setdefault)$"
)
# Any other call whose result is not used may set something, unless it writes, checks or waits.
HAS_OTHER_USE = re.compile(
    r"(?i)save|write|dump|export|download|print|show|plot|assert|testing|close|clear|sync|distrib"
    r"|shuffle|_$|^duckdb\.(sql|execute|query)$"
)
# These concern one process, and not its results.
OF_A_PROCESS = re.compile(
    r"(?i)^(os|sys|asyncio|atexit|faulthandler|gc|resource|signal|warnings)\b|multiprocessing"
    r"|seed|state|thread|cpu_count|pool|set_?device|logg|log_?level|verbos|progress|cache|trace"
)
# `_library_settings` reads these back.
READ_BACK = re.compile(
    r"^(decimal|locale|pandas\.(set_)?options?|numpy\.set(err|_printoptions)|sklearn\.set_config)\b"
    r"|default_dtype|grad_enabled|deterministic|matmul_precision|jax_enable_x64"
)
# A call that is safe to make once more, to learn an argument or a condition.
GETTER = re.compile(r"(^|\.)((is|get|has)\w*|exists|len|bool|int|float|str|Path|device|dtype)$")

# The names in the code of this process's initializers, which make their own settings.
in_initializers: set[str] = set()
_repeated: set[str] = set()
# Some contexts end when nothing refers to them.
_entered: list[Any] = []


class Unknown(Exception):
    """What an expression was cannot be told now."""


class Statement(NamedTuple):
    owner: str
    # "call", "enter", "attribute", "item" or "contents".
    kind: str
    arguments: tuple[Any, ...]
    keywords: dict[str, Any]
    # The class or function that the call's result decorates.
    decorated: Any = None

    def repeat(self) -> None:
        owner = pkgutil.resolve_name(self.owner)
        if self.kind == "attribute":
            setattr(owner, *self.arguments)
        elif self.kind == "item":
            owner[self.arguments[0]] = self.arguments[1]
        elif self.kind == "contents":
            # The library may refer to it from other places too, and other threads may be reading.
            (new,) = self.arguments
            if type(owner) is list:
                owner[:] = new
            else:
                owner.update(new)
                for key in set(owner).difference(new):
                    (owner.pop if type(owner) is dict else owner.discard)(key)
        else:
            # Each thread repeats it, and a library may refuse to register a name twice.
            with contextlib.suppress(*[Exception] * (self.owner in _repeated)):
                result = owner(*self.arguments, **self.keywords)
                if self.kind == "enter":
                    _entered.append(result)
                    result.__enter__()
                elif self.decorated is not None:
                    result(self.decorated)
            _repeated.add(self.owner)


class Statements(NamedTuple):
    each: list[Statement]

    def assign(self, module: str, name: str) -> None:
        _library_settings.Setting(lambda: [it.repeat() for it in self.each]).assign(module, name)


@functools.lru_cache(256)
def _parse(text: str) -> ast.Module:
    with contextlib.suppress(SyntaxError, ValueError):
        return ast.parse(text)
    return ast.parse("")


@functools.lru_cache(256)
def _imports(tree: ast.AST) -> dict[str, str]:
    found = {}
    for node in ast.walk(tree):
        if isinstance(node, ast.Import):
            for it in node.names:
                top = it.name.partition(".")[0]
                found[it.asname or top] = it.name if it.asname else top
        elif isinstance(node, ast.ImportFrom) and not node.level:
            found.update({it.asname or it.name: f"{node.module}.{it.name}" for it in node.names})
    return found


@functools.lru_cache(256)
def _stores(scope: ast.AST) -> Counter[str]:
    """How often each of its own variables is assigned."""
    found: Counter[str] = Counter()
    for node in ast.iter_child_nodes(scope):
        if isinstance(node, ast.Name) and isinstance(node.ctx, ast.Store):
            found[node.id] += 1
        elif not isinstance(node, (ast.FunctionDef, ast.ClassDef, ast.Lambda, ast.comprehension)):
            found += _stores(node)
    return found


@functools.lru_cache(256)
def _assignments(scope: ast.AST) -> dict[str, list[ast.expr]]:
    found: dict[str, list[ast.expr]] = {}
    for node in ast.iter_child_nodes(scope):
        if isinstance(node, (ast.Assign, ast.AnnAssign)) and node.value:
            for it in node.targets if isinstance(node, ast.Assign) else [node.target]:
                found.setdefault(ast.unparse(it), []).append(node.value)
        elif not isinstance(node, (ast.FunctionDef, ast.ClassDef, ast.expr)):
            for name, values in _assignments(node).items():
                found.setdefault(name, []).extend(values)
    return found


def _is_scripts(code: CodeType) -> bool:
    path = Path(code.co_filename)
    is_other = path.is_relative_to(PYTHONS) or path.is_relative_to(Path(__file__).parents[1])
    return not (is_other or INSTALLED.intersection(path.parts))


class Scope(NamedTuple):
    file: str
    node: Any
    imports: dict[str, str]
    variables: Mapping[str, Any]
    # The line that it is running, or 0 if it has returned.
    line: int = 0

    @classmethod
    def of(cls, code: CodeType, variables: Mapping[str, Any], line: int = 0) -> Scope | None:
        tree = _parse("".join(linecache.getlines(code.co_filename)))
        functions = (
            it
            for it in ast.walk(tree)
            if isinstance(it, (ast.FunctionDef, ast.AsyncFunctionDef)) and it.name == code.co_name
            if min(part.lineno for part in [it, *it.decorator_list]) == code.co_firstlineno
        )
        node = tree if code.co_name == "<module>" else next(functions, None)
        imports = {k: it for cell in _cells(variables) for k, it in _imports(cell).items()}
        imports.update(_imports(tree))
        return cls(code.co_filename, node, imports, variables, line) if node else None

    def is_in(self, node: Any) -> bool:
        return bool(node.lineno <= self.line <= node.end_lineno)

    def assignments(self) -> dict[str, list[ast.expr]]:
        return _assignments(self.node)

    def library_name(self, node: ast.expr) -> str:
        """Such as `numpy.random` for `np.random`, and empty for what is not imported."""
        if isinstance(node, ast.Attribute):
            return (above := self.library_name(node.value)) and f"{above}.{node.attr}"
        is_imported = isinstance(node, ast.Name) and node.id not in _stores(self.node)
        return self.imports.get(ast.unparse(node), "") if is_imported else ""

    def value(self, node: ast.expr) -> Any:
        stores = _stores(self.node)
        for it in ast.walk(node):
            if isinstance(it, ast.Call) and not GETTER.search(ast.unparse(it.func)):
                raise Unknown
            if isinstance(it, ast.Name) and (stores[it.id] > 1 or isinstance(it.ctx, ast.Store)):
                raise Unknown
        try:
            return eval(compile(ast.Expression(node), self.file, "eval"), dict(self.variables))
        except Exception as error:
            raise Unknown from error

    def arguments(self, call: ast.Call) -> tuple[tuple[Any, ...], dict[str, Any]]:
        keywords: dict[str, Any] = {}
        for it in call.keywords:
            keywords.update({it.arg: self.value(it.value)} if it.arg else self.value(it.value))
        return tuple(map(self.value, call.args)), keywords


def _locals(frame: FrameType) -> dict[str, Any]:
    """Before Python 3.13 a function keeps the dict, which would keep old DataFrames' files."""
    kept = frame.f_locals
    variables = dict(kept)
    # The script may have it too, from `locals()`.
    if (
        type(kept) is dict
        and frame.f_code.co_flags & inspect.CO_OPTIMIZED
        and sys.getrefcount(kept) <= 3
    ):
        kept.clear()
    return variables


def _cells(variables: Mapping[str, Any]) -> list[ast.Module]:
    """Those that a notebook has run before this one."""
    return [_parse(it) for it in variables.get("_ih", [])[:-1]]


def _may_set_something(scope: Scope, name: str, call: ast.Call) -> bool:
    """Python's own setters are known, and a call that is given an array or a list works on that."""
    if HAS_OTHER_USE.search(name) or not is_installed(name.partition(".")[0]):
        return False
    names = (it.id for given in call.args[:1] for it in ast.walk(given) if isinstance(it, ast.Name))
    kinds = (type(scope.variables.get(it)) for it in names)
    return not any(it is list or hasattr(it, "__array__") for it in kinds)


def _unrepeatable(scope: Scope, call: ast.Call) -> BadInput:
    return BadInput(
        f"{scope.file}:{call.lineno}: the workers cannot repeat `{ast.unparse(call)}`, since it "
        "is not known whether it has run, or with what\n  help: make this setting "
        "in the function or the initializer too"
    )


def _texts(scope: Scope, node: ast.AST) -> Iterator[str]:
    """Those that an expression whose value is unknown may be made of."""
    names = [it.id for it in ast.walk(node) if isinstance(it, ast.Name)]
    sources = [node, *(it for name in names for it in scope.assignments().get(name, []))]
    constants = (it.value for top in sources for it in ast.walk(top) if type(it) is ast.Constant)
    yield from (it for it in (*constants, *map(scope.variables.get, names)) if type(it) is str)


class Search:
    def __init__(self, matters: Callable[[str], bool], names: set[str], modules: set[str]) -> None:
        self._matters, self._names = matters, names | in_initializers
        # A worker imports the function's modules itself.
        self._seen: set[object] = set(modules)
        # The libraries' functions that the script may have called.
        self.called: set[str] = set()

    def in_frame(self, frame: FrameType | None) -> Iterator[Statement]:
        """All that led up to it."""
        frames = []
        while frame:
            frames.append(frame)
            frame = frame.f_back
        for it in reversed(frames):
            variables = ChainMap(_locals(it), it.f_globals) if _is_scripts(it.f_code) else {}
            if variables and (scope := Scope.of(it.f_code, variables, it.f_lineno)):
                for cell in _cells(variables) if isinstance(scope.node, ast.Module) else []:
                    yield from self._in_body(scope._replace(node=cell, line=0), cell.body, True)
                yield from self._in_body(scope, scope.node.body, True)

    def _in_body(self, scope: Scope, body: list[Any], has_run: bool) -> Iterator[Statement]:
        """`has_run` is false where that is not certain."""
        for node in body:
            if 0 < scope.line < node.lineno:
                continue
            if isinstance(node, (ast.FunctionDef, ast.ClassDef)):
                yield from self._registration(scope, node)
                continue
            if isinstance(node, (ast.Import, ast.ImportFrom)):
                yield from self._in_imported(node, has_run)
            elif hasattr(node, "body"):
                yield from self._in_block(scope, node, has_run)
            elif not scope.is_in(node):
                for target in getattr(node, "targets", [getattr(node, "target", None)]):
                    yield from self._assignment(scope, target)
                if "duckdb" in sys.modules and self._matters("duckdb"):
                    for call in _duckdb_settings.queries(scope, node):
                        yield from self._sql(scope, call, has_run)
                if isinstance(getattr(node, "value", None), ast.Call):
                    yield from self._call(scope, node, has_run)
            if not scope.line and any(isinstance(it, ast.Return) for it in ast.walk(node)):
                has_run = False

    def _in_block(self, scope: Scope, node: Any, has_run: bool) -> Iterator[Statement]:
        handlers = [it.body for it in getattr(node, "handlers", [])]
        branches = [node.body, getattr(node, "orelse", []), *handlers]
        taken = [it for it in branches if any(map(scope.is_in, it))]
        if isinstance(node, ast.If):
            with contextlib.suppress(Unknown):
                branches = taken = taken or [node.body if scope.value(node.test) else node.orelse]
        elif not isinstance(node, (ast.For, ast.While)):
            taken = branches[:2]
        for it in branches:
            yield from self._in_body(scope, it, has_run and it in taken)
        yield from self._in_body(scope, getattr(node, "finalbody", []), has_run)

    def _in_imported(self, node: ast.AST, has_run: bool) -> Iterator[Statement]:
        base = getattr(node, "module", None)
        own = [f"{base}.{it.name}" if base else it.name for it in getattr(node, "names", [])]
        for name in [base, *own]:
            if name and name not in self._seen and is_users(name):
                self._seen.add(name)
                variables = vars(sys.modules[name])
                if scope := Scope.of(compile("", variables["__file__"], "exec"), variables):
                    yield from self._in_body(scope, scope.node.body, has_run)

    def _is_setting(self, name: str, text: str) -> bool:
        is_apart = OF_A_PROCESS.search(name) or READ_BACK.search(f"{name} {text}")
        return bool(name) and not is_apart and self._matters(name.partition(".")[0])

    def _assignment(self, scope: Scope, target: ast.AST | None) -> Iterator[Statement]:
        """It takes the value that is there now, so whether it has run does not matter."""
        if isinstance(target, (ast.Attribute, ast.Subscript)):
            owner, last = scope.library_name(target.value), getattr(target, "attr", "")
            if owner and self._is_setting(f"{owner}.{last}", ""):
                with contextlib.suppress(Unknown):
                    kind = "attribute" if last else "item"
                    key = last or scope.value(getattr(target, "slice", target))
                    now = scope.value(ast.parse(ast.unparse(target), mode="eval").body)
                    yield Statement(owner, kind, (key, now), {})

    def _sql(self, scope: Scope, call: ast.Call, has_run: bool) -> Iterator[Statement]:
        try:
            arguments, keywords = scope.arguments(call)
        except Unknown:
            if any(map(_duckdb_settings.settings_in, _texts(scope, call))):
                raise _unrepeatable(scope, call) from None
            return
        sql = arguments[0] if arguments else keywords.get("query")
        if not isinstance(sql, str) or keywords.get("connection") is not None:
            return
        for it in _duckdb_settings.settings_in(sql):
            if not has_run or _duckdb_settings.is_on_cursor(scope, call):
                raise _unrepeatable(scope, call)
            parameters = [*arguments[1:2], keywords.get("parameters", keywords.get("params"))][0]
            has_own = parameters and re.search(r"[?$]", it)
            yield Statement("duckdb.execute", "call", (it, parameters if has_own else None), {})

    def _registration(self, scope: Scope, node: Any) -> Iterator[Statement]:
        """By a decorator, which has run if the script has what it made."""
        made = scope.variables.get(node.name)
        for it in node.decorator_list[:1] if callable(made) else []:
            name = scope.library_name(getattr(it, "func", it))
            if "register" not in name.rpartition(".")[2] or OF_A_PROCESS.search(name):
                continue
            with contextlib.suppress(Unknown):
                given = scope.arguments(it) if isinstance(it, ast.Call) else ((made,), {})
                # A function gets pandas' accessors from its rows, with no import.
                is_used = any(isinstance(word, str) and word in self._names for word in given[0])
                if is_used or self._matters(name.partition(".")[0]):
                    yield Statement(
                        name, "call", *given, made if isinstance(it, ast.Call) else None
                    )

    def _call(self, scope: Scope, node: Any, has_run: bool) -> Iterator[Statement]:
        call, kind = node.value, "call"
        if getattr(call.func, "attr", "") == "__enter__" and isinstance(call.func.value, ast.Call):
            call, kind = call.func.value, "enter"
        self.called.add(name := scope.library_name(call.func))
        text, last = ast.unparse(call), name.rpartition(".")[2]
        is_for_effect = isinstance(node, ast.Expr)
        if is_for_effect and MUTATOR.search(name) and self._is_setting(name, text):
            with contextlib.suppress(Unknown):
                now = scope.value(getattr(call.func, "value", call.func))
                if type(now) in (list, dict, set):
                    yield Statement(name.rpartition(".")[0], "contents", (now,), {})
                    return
        is_known = is_for_effect and (kind == "enter" or ADDER.search(name))
        if (is_known or SETTER.search(name)) and self._is_setting(name, text):
            try:
                if not has_run or (last in self._names and last.startswith("register")):
                    raise Unknown
                yield Statement(name, kind, *scope.arguments(call))
            except Unknown:
                if last not in self._names:
                    raise _unrepeatable(scope, call) from None
        elif is_for_effect and self._is_setting(name, text):
            if last not in self._names and _may_set_something(scope, name, call):
                raise BadInput(
                    f"{scope.file}:{node.lineno}: `{text}` may change a setting that the workers "
                    "would lack\n  help: make this call in the function or the initializer too; "
                    f"if they do not need it, write `_ = {text}`"
                )
        elif all(isinstance(it, (ast.Name, ast.Attribute, ast.Load)) for it in ast.walk(call.func)):
            yield from self._in_helper(scope, call, has_run)

    def _in_helper(self, scope: Scope, call: ast.Call, has_run: bool) -> Iterator[Statement]:
        first, *rest = ast.unparse(call.func).split(".")
        helper = scope.variables.get(first)
        for name in rest:
            helper = inspect.getattr_static(helper, name, None)
        if type(helper) is not FunctionType or helper in self._seen:
            return
        if _is_scripts(helper.__code__):
            variables = dict(helper.__globals__)
            for name in helper.__code__.co_varnames:
                if name not in scope.imports:
                    variables.pop(name, None)
            with contextlib.suppress(Unknown, TypeError):
                arguments, keywords = scope.arguments(call)
                bound = inspect.signature(helper).bind(*arguments, **keywords)
                bound.apply_defaults()
                variables.update(bound.arguments)
            self._seen.add(helper)
            if inner := Scope.of(helper.__code__, variables):
                yield from self._in_body(inner, inner.node.body, has_run)
            self._seen.remove(helper)
