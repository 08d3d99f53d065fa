"""Finds the SQL by which a script changes DuckDB's default connection.

Asking that connection for its settings would end a result that the script is still reading.
"""

from __future__ import annotations

import ast
import re
from collections.abc import Iterator
from typing import TYPE_CHECKING

import duckdb

if TYPE_CHECKING:
    from ._statements import Scope

RUNS_SQL = ("execute", "executemany", "sql", "query", "from_query")
COMMENT = r"--[^\n]*|/\*.*?\*/"
STATEMENT = re.compile(
    rf"""(?s)(?:\s|{COMMENT})*((?:'[^']*'|"[^"]*"|\$(\w*)\$.*?\$\2\$|{COMMENT}|[^;])*)"""
)
SETTING = re.compile(
    r"(?i)(set|reset|pragma|load)\b"
    r"|(create|drop)\s+(or\s+replace\s+)?(temp(orary)?\s+)?(macro|function)\b"
)


def settings_in(sql: str) -> list[str]:
    """Each can be run again, as after an initializer that has made the same macro."""
    found = (it[1] for it in STATEMENT.finditer(sql) if SETTING.match(it[1]))
    plain = r"(?is)^create\s+(?!or\s|(\w+\s+){1,2}if\s+not\s)"
    return [re.sub(plain, "create or replace ", it) for it in found]


def queries(scope: Scope, node: ast.AST) -> Iterator[ast.Call]:
    """The calls in it that run SQL on that connection or on a cursor of it, in their order."""
    if not isinstance(node, ast.Lambda):
        for it in ast.iter_child_nodes(node):
            yield from queries(scope, it)
    if isinstance(node, ast.Call) and _method(scope, node, frozenset()) in RUNS_SQL:
        yield node


def is_on_cursor(scope: Scope, call: ast.Call) -> bool:
    """Only some of a cursor's settings reach its connection."""
    names = (it.id for it in ast.walk(call.func) if isinstance(it, ast.Name))
    sources = [call.func, *(value for it in names for value in _assigned(scope, it))]
    return any("cursor()" in ast.unparse(it) for it in sources)


def _method(scope: Scope, call: ast.Call, seen: frozenset[str]) -> str:
    """Its name, if it is one of the default connection. The module's functions stand for those."""
    if name := scope.library_name(call.func):
        return name.removeprefix("duckdb.") if name.startswith("duckdb.") else ""
    if isinstance(call.func, ast.Attribute) and _is_connection(scope, call.func.value, seen):
        return call.func.attr
    return ""


def _is_connection(scope: Scope, node: ast.expr, seen: frozenset[str]) -> bool:
    if isinstance(node, ast.Call):
        method = _method(scope, node, seen)
        is_default = method == "connect" and ":default:" in ast.unparse(node)
        return is_default or method in ("default_connection", "execute", "cursor")
    if not isinstance(node, ast.Name) or node.id in seen:
        return False
    value = scope.variables.get(node.id)
    if type(value) is duckdb.DuckDBPyConnection and value is _default():
        return True
    return any(_is_connection(scope, it, seen | {node.id}) for it in _assigned(scope, node.id))


def _default() -> object:
    """Before DuckDB 1.2 it is a variable."""
    found: object = duckdb.default_connection
    return found() if callable(found) else found


def _assigned(scope: Scope, name: str) -> list[ast.expr]:
    return scope.assignments().get(name, [])
