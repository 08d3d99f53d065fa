"""What DuckDB's parser says of a query, which the planner needs before any column is known."""

from __future__ import annotations

import functools
import json
import re
from collections.abc import Iterable, Iterator
from typing import Any, Optional

from . import _engine

# Names in lower case, among which are those of some columns. None is every column.
Columns = Optional[frozenset[str]]
# Text in which no word is SQL's: a string, a quoted name or a comment.
QUOTED = (
    r"""\b[eE]'(?:\\.|[^'\\])*'|'[^']*'|"[^"]*"|--[^\n]*|/\*.*?\*/"""
    r"|\$(?P<tag>\w*)\$.*?\$(?P=tag)\$"
)
TABLE = "__frame__"


@functools.cache
def _database() -> Any:
    return _engine.connect(threads=1)


def _ask(query: str) -> list[Any]:
    with _database().cursor() as cursor:
        return [value for (value,) in cursor.execute(query).fetchall()]


def _call(function: str, text: str) -> str:
    # With a parameter, DuckDB would import pandas.
    quoted = text.replace("'", "''")
    return str(_ask(f"select {function}('{quoted}')")[0])


@functools.lru_cache(maxsize=256)
def tree(query: str) -> dict[str, Any] | None:
    """That of one query, or None for anything else."""
    statements = json.loads(_call("json_serialize_sql", query)).get("statements", [])
    return statements[0]["node"] if len(statements) == 1 else None


def is_malformed(query: str) -> bool:
    return bool(json.loads(_call("json_serialize_sql", query)).get("error_type") == "parser")


def parse(query: str) -> dict[str, Any] | None:
    """The tree of one plain SELECT, or None for anything else."""
    node = tree(query)
    return node if node and node["type"] == "SELECT_NODE" else None


def output_names(select: dict[str, Any]) -> list[str]:
    """As DuckDB names the columns of a select list that has no star."""

    def text(item: dict[str, Any]) -> str:
        alone = {**(parse("select 1") or {}), "select_list": [item]}
        tree = json.dumps({"error": False, "statements": [{"node": alone}]})
        return _call("json_deserialize_sql", tree).removeprefix("SELECT ")

    return [
        item["alias"] or (item["column_names"][-1] if "column_names" in item else text(item))
        for item in select["select_list"]
    ]


def expressions(tree: Any, stop_at: Iterable[str] = ()) -> Iterator[dict[str, Any]]:
    """All in a tree, but for those within calls of the functions `stop_at`."""
    stack, stops = [tree], set(stop_at)
    while stack:
        node = stack.pop()
        if isinstance(node, list):
            stack += node
        elif isinstance(node, dict):
            if "class" in node:
                yield node
            if function_of(node) not in stops:
                stack += node.values()


def function_of(expression: dict[str, Any]) -> str:
    return str(expression.get("function_name", "")).lower()


@functools.cache
def row_functions() -> frozenset[str]:
    """The built-in functions that see one row at a time. Some macros hide an aggregate."""
    with _database().cursor() as cursor:
        columns = "lower(function_name), function_type, lower(macro_definition)"
        known = cursor.execute(f"select distinct {columns} from duckdb_functions()").fetchall()
    others = {name for name, kind, _ in known if kind in ("aggregate", "window")}
    calls = {
        name: set(re.findall(r'(\w+)"?\(', body)) for name, kind, body in known if kind == "macro"
    }
    while more := {name for name, called in calls.items() if called & others} - others:
        others |= more
    plain = {name for name, kind, _ in known if kind in ("scalar", "macro")}
    return frozenset((plain | {"unnest"}) - others)


def looks_beyond_group(tree: Any) -> bool:
    return any(it["class"] in ("WINDOW", "SUBQUERY") for it in expressions(tree))


def is_of_one_table(select: dict[str, Any]) -> bool:
    table = select["from_table"]
    is_table = table["type"] == "BASE_TABLE" and table["table_name"] == TABLE
    has_subquery = any(it["class"] == "SUBQUERY" for it in expressions(select))
    is_renamed = is_table and bool(table["alias"] or table["column_name_alias"])
    return is_table and not (is_renamed or has_subquery or select["cte_map"]["map"])


def is_by_row(query: str) -> bool:
    """Whether a query of TABLE makes its rows from each of that's alone."""
    select = parse(query)
    if not select or not is_of_one_table(select) or select["from_table"]["sample"]:
        return False
    clauses = ("modifiers", "group_expressions", "group_sets", "having", "sample", "qualify")
    if any(map(select.get, clauses)) or select["aggregate_handling"] != "STANDARD_HANDLING":
        return False
    called = set(map(function_of, expressions(select))) - {""}
    return not looks_beyond_group(select) and (not called or called <= row_functions())


def columns_of(query: str, wanted: Columns = None) -> Columns:
    """What a query needs of TABLE, for the columns `wanted` of its own."""
    select = parse(query)
    if not select or not is_of_one_table(select):
        return None
    names: set[str] = set()
    for it in expressions(select):
        if it["class"] == "STAR":
            changes = ("columns", "exclude_list", "replace_list", "rename_list", "relation_name")
            is_plain = any(it is item for item in select["select_list"]) and not any(
                map(it.get, (*changes, "qualified_exclude_list"))
            )
            if wanted is None or not is_plain or not is_by_row(query):
                return None
            # An alias that is also a column's name gets a number.
            names.update(wanted, (item["alias"] for item in select["select_list"]))
        elif it["class"] == "POSITIONAL_REFERENCE" or it.get("column_names") == [TABLE]:
            return None
        names.update(it.get("column_names", ()))
    return frozenset(name.lower() for name in names)


def together(*parts: Columns) -> Columns:
    known = [part for part in parts if part is not None]
    return frozenset().union(*known) if len(known) == len(parts) else None
