"""Follows durations through one query, by the tree that DuckDB's parser makes of it."""

from __future__ import annotations

import re
from collections.abc import Collection, Iterator, Mapping, Sequence
from typing import Any, NamedTuple, Optional

from . import _syntax
from ._sources import Duration

# A frame's columns in order and in lower case. OTHERS is there if it may have more.
Columns = dict[str, Optional[Duration]]
OTHERS = "*"
WITH_UNIT = ("sum", "min", "max", "first", "last", "any_value", "mode", "arg_min", "arg_max")
OF_ONE_UNIT = ("+", "-", "greatest", "least")
Tree = dict[str, Any]
Tables = Mapping[str, Columns]


class Unfollowed(Exception):
    """The query may pass a duration on in a way that is not followed here."""


class Column(NamedTuple):
    table: str
    name: str
    duration: Duration | None
    # It is the second of a pair that `using` joins, which a plain star leaves out.
    is_repeat: bool = False


def selected(query: str, tables: Tables, label: str, udfs: Collection[str] = ()) -> Columns:
    """Raises where two units would meet, or one would be lost."""
    try:
        if tree := _syntax.tree(query):
            return Follower(label, udfs).query(tree, tables, [])
        if _syntax.is_malformed(query):  # The task will say how.
            return {OTHERS: None}
        raise Unfollowed
    except Unfollowed:
        text = query.lower().replace("count(*)", "")
        takes_all = re.search(r"\*|pivot|(^|[(;]|\bas)\s*(from|table)\b", text)
        for own in tables.values():
            for name, it in own.items():
                if it and (takes_all or re.search(rf"(?<!\w){re.escape(name)}(?!\w)", text)):
                    raise it.lost(name, f"{label} may give") from None
        return {OTHERS: None}


def united(sides: Sequence[Columns]) -> Columns:
    """By name."""
    found: Columns = {}
    for name, own in (item for side in sides for item in side.items()):
        if own and (first := found.get(name)):
            own.check_like(first)
        found[name] = found.get(name) or own
    return dict(sorted(found.items(), key=lambda item: item[0] == OTHERS))


def _operands(node: Tree) -> list[Tree]:
    listed = node.get("children") or [it["expression"] for it in node.get("arguments", ())]
    sides = (node.get(it) for it in ("left", "right", "input", "lower", "upper"))
    return [*listed, *(it for it in sides if isinstance(it, dict))]


def _check_alike(durations: Sequence[Duration | None]) -> None:
    known = [it for it in durations if it]
    for other in known[1:]:
        other.check_like(known[0])


class Follower:
    def __init__(self, label: str, udfs: Collection[str]) -> None:
        self._label, self._udfs = label, {it.lower() for it in udfs}

    def query(self, node: Tree, tables: Tables, outer: list[Column]) -> Columns:
        if node["type"] == "CTE_NODE":  # DuckDB 1.4 repeats the clause around its query.
            return self.query(node["child"], tables, outer)
        for entry in node["cte_map"]["map"]:
            defined = entry["value"]
            own = self.query(defined.get("query_node") or defined["query"]["node"], tables, outer)
            tables = {**tables, entry["key"].lower(): _renamed(own, defined["aliases"])}
        if node["type"] == "SET_OPERATION_NODE":
            nodes = node.get("children") or [node["left"], node["right"]]
            sides = [self.query(it, tables, outer) for it in nodes]
            if node["setop_type"] != "UNION_BY_NAME":
                sides = [_renamed(it, list(sides[0])) for it in sides]
            return united(sides)
        if node["type"] != "SELECT_NODE":
            raise Unfollowed
        own_columns = self._from(node["from_table"], tables, outer)
        scope = [*own_columns, *outer]
        found: Columns = {}
        for item in node["select_list"]:
            for name, duration in self._item(item, node, tables, own_columns, scope):
                if duration and OTHERS in found and item["class"] == "STAR":
                    duration = duration._replace(doubted_by=self._label)
                numbered = (f"{name}_{n}" if n else name for n in range(len(found) + 1))
                name = OTHERS if name == OTHERS else next(it for it in numbered if it not in found)
                found[name] = duration
                scope.append(Column("", name, duration))
        clauses = [it for key, it in node.items() if key not in ("from_table", "cte_map")]
        self._check(clauses, tables, scope)
        return found

    def _from(self, table: Tree, tables: Tables, outer: list[Column]) -> list[Column]:
        kind = table["type"]
        own: Columns = {OTHERS: None}
        if kind == "JOIN":
            return self._join(table, tables, outer)
        if kind == "BASE_TABLE":
            own = tables.get(table["table_name"].lower(), own)
        elif kind == "SUBQUERY":
            own = self.query(table["subquery"]["node"], tables, outer)
        elif kind not in ("EMPTY", "EXPRESSION_LIST", "TABLE_FUNCTION"):
            raise Unfollowed
        alias = (table.get("alias") or table.get("table_name", "")).lower()
        own = _renamed(own, table.get("column_name_alias", []))
        return [Column(alias, *it) for it in own.items()]

    def _join(self, join: Tree, tables: Tables, outer: list[Column]) -> list[Column]:
        left = self._from(join["left"], tables, outer)
        right = self._from(join["right"], tables, [*left, *outer])
        self._check(join["condition"], tables, [*left, *right, *outer])
        shared = {it.lower() for it in join["using_columns"]}
        if join["ref_type"] == "NATURAL":
            shared = ({it.name for it in left} & {it.name for it in right}) - {OTHERS}
        for name in shared:
            _check_alike([it.duration for it in (*left, *right) if it.name == name])
        if join["join_type"] in ("SEMI", "ANTI"):
            return left
        return [*left, *(it._replace(is_repeat=it.name in shared) for it in right)]

    def _item(
        self, item: Tree, select: Tree, tables: Tables, own: list[Column], scope: list[Column]
    ) -> Iterator[tuple[str, Duration | None]]:
        stars = [it for it in _syntax.expressions(item) if it["class"] == "STAR"]
        if item["class"] == "STAR" and not (item["columns"] or item.get("expr")):
            yield from self._star(item, tables, own, scope)
        elif any(it["columns"] or it is item for it in stars):
            if any(it.duration for it in own) and _syntax.function_of(item) in ("", *WITH_UNIT):
                raise Unfollowed
            yield OTHERS, None
        else:
            name = _syntax.output_names({**select, "select_list": [item]})[0]
            yield name.lower(), self._duration(item, tables, scope)

    def _star(
        self, star: Tree, tables: Tables, own: list[Column], scope: list[Column]
    ) -> Iterator[tuple[str, Duration | None]]:
        table = star["relation_name"].lower()
        left_out = {("", it.lower()) for it in star["exclude_list"]}
        for it in star.get("qualified_exclude_list", ()):
            left_out.add((it["table"].lower(), it["column"].lower()))
        replaced = {it["key"].lower(): it["value"] for it in star["replace_list"]}
        names = {it["key"]["column"].lower(): it["value"].lower() for it in star["rename_list"]}
        chosen = [it for it in own if (it.table == table if table else not it.is_repeat)]
        for alias, name, duration, _ in chosen or [Column("", OTHERS, None)]:
            if name in replaced:
                duration = self._duration(replaced[name], tables, scope)
            if not left_out & {("", name), (alias, name)}:
                yield names.get(name, name), duration

    def _duration(self, node: Tree, tables: Tables, scope: list[Column]) -> Duration | None:
        if node["class"] == "COLUMN_REF":
            *table, name = map(str.lower, node["column_names"])
            found = (it for it in scope if it.name == name and table in ([], [it.table]))
            return next((it.duration for it in found), None)
        if node["class"] == "SUBQUERY" and node["subquery_type"] == "SCALAR":
            return next(iter(self.query(node["subquery"]["node"], tables, scope).values()), None)
        if _syntax.function_of(node) in WITH_UNIT and (operands := _operands(node)):
            return self._duration(operands[0], tables, scope)
        return None

    def _check(self, tree: Any, tables: Tables, scope: list[Column]) -> None:
        if not isinstance(tree, (list, dict)):
            return
        if isinstance(tree, dict) and tree.get("class") == "SUBQUERY":
            inner = self.query(tree["subquery"]["node"], tables, scope)
            if tree := tree.get("child"):
                _check_alike([self._duration(tree, tables, scope), *list(inner.values())[:1]])
            self._check(tree, tables, scope)
            return
        if isinstance(tree, dict) and "class" in tree:
            function = _syntax.function_of(tree)
            given = [self._duration(it, tables, scope) for it in _operands(tree)]
            if tree["class"] in ("COMPARISON", "BETWEEN", "OPERATOR") or function in OF_ONE_UNIT:
                _check_alike(given)
            for it in filter(None, given if function in self._udfs else ()):
                raise it.lost(it.name, f"{self._label} would give {function}")
        for below in tree.values() if isinstance(tree, dict) else tree:
            self._check(below, tables, scope)


def _renamed(columns: Columns, names: Sequence[str]) -> Columns:
    """Its first ones, by their places."""
    if not names:
        return columns
    if OTHERS in (*columns, *names):
        if any(columns.values()):
            raise Unfollowed
        return dict.fromkeys([*map(str.lower, names), OTHERS])
    return dict(zip([*map(str.lower, names), *list(columns)[len(names) :]], columns.values()))
