"""Puts names, text and frames into SQL."""

from __future__ import annotations

import math
import re
from collections.abc import Mapping, Sequence

from .._errors import BadInput

PARTITION = "__data_partition__"
# What smallpond fills in, beside the frames.
VARIABLES = (PARTITION, "cpu_limit", "memory_limit", "rand_seed", "batch_index")
VARIABLE = re.compile(r"(?<!\{)\{(" + "|".join(VARIABLES) + r")\}")
# Comments nest, and `re` cannot recurse.
COMMENT = r"/\*(?:(?!/\*|\*/).|" * 8 + "(?!)" + r")*\*/" * 8
# A frame's placeholder, or text in which there is none: a string, a quoted name or a comment.
TOKEN = re.compile(
    r"""(?<!\{)\{(?P<frame>[0-9]{0,9})\}|\b[eE]'(?:\\.|[^'\\])*'|'[^']*'|"[^"]*"|--[^\n]*"""
    rf"|{COMMENT}|\$(?P<tag>\w*)\$.*?\$(?P=tag)\$",
    re.DOTALL,
)
UNQUOTED_VARIABLE = re.compile(f"{VARIABLE.pattern}|{TOKEN.pattern}", re.DOTALL)
# Stands for a frame, until its view has a name.
FRAME = re.compile(r"\0(\d+)\0")


def identifier(name: str) -> str:
    return '"' + name.replace('"', '""') + '"'


def literal(value: object) -> str:
    if isinstance(value, float) and not math.isfinite(value):
        return f"'{value}'::double"
    if value is None or isinstance(value, (bool, int, float)):
        return "NULL" if value is None else str(value)
    if isinstance(value, Mapping):
        return "{" + ", ".join(f"{literal(k)}: {literal(v)}" for k, v in value.items()) + "}"
    if isinstance(value, (list, tuple)):
        return "[" + ", ".join(map(literal, value)) + "]"
    return "'" + str(value).replace("'", "''").replace("\0", "' || chr(0) || '") + "'"


def no_rows(types: Mapping[str, object]) -> str:
    nulls = (f"null::{kind} as {identifier(name)}" for name, kind in types.items())
    return f"select {', '.join(nulls)} limit 0"


def union(selects: Sequence[str]) -> str:
    """In halves, since DuckDB limits a query's depth."""
    if len(selects) == 1:
        return selects[0]
    middle = len(selects) // 2
    return f"({union(selects[:middle])}) union all by name ({union(selects[middle:])})"


def checked_cast(name: str, kind: str, wider: str, said: str) -> str:
    """A column as that type. A value that would change fails, with `said` before it."""
    column = identifier(name)
    is_same = f"try_cast({column}::{wider} as {kind}) is not distinct from {column}"
    failure = f"error({literal(said)} || {column}::varchar)"
    # CASE takes no array, but it takes a list of one.
    return f"(case when {is_same} then [{column}::{wider}] else {failure} end)[1]"


def call(function: str, argument: object, /, **options: object) -> str:
    rest = "".join(f", {name} = {literal(value)}" for name, value in options.items())
    return f"{function}({literal(argument)}{rest})"


def column_or_expression(text: str, columns: Sequence[str]) -> str:
    """A column's name needs no quotes, whatever is in it. An expression may end in a comment."""
    return identifier(text) if text.lower() in map(str.lower, columns) else f"({text}\n)"


class Template:
    """A query with `{0}` and so on for frames.

    smallpond passes it through `str.format`, so its scripts double all other braces. Here that is
    optional: the braces are halved only where all of them are doubled. With `is_as_typed`, what
    is in quotes is left alone, unless braces outside them are doubled, which no SQL has.
    """

    def __init__(self, text: str, *, is_as_typed: bool = False) -> None:
        if "\0" in text:
            raise BadInput("a query cannot hold a NUL character\n  help: write chr(0)")
        self.frames: list[int] = []
        self._has_numbers = any(token["frame"] for token in TOKEN.finditer(text))
        self._text = TOKEN.sub(self._mark, text)
        rest = VARIABLE.sub("", self._text)
        self._is_doubled = not re.search("[{}]", rest.replace("{{", "").replace("}}", ""))
        self._variable = VARIABLE
        if is_as_typed and "{{" not in TOKEN.sub("", self._text):
            self._is_doubled, self._variable = False, UNQUOTED_VARIABLE

    def _mark(self, token: re.Match[str]) -> str:
        if token["frame"] is None or (self._has_numbers and not token["frame"]):
            return token[0]
        frame = int(token["frame"] or len(self.frames))
        # In `{0}.id` it is named, and not read.
        if not token.string.startswith(".", token.end()):
            self.frames.append(frame)
        return f"\0{frame}\0"

    def highest_frame(self) -> int:
        return max(map(int, FRAME.findall(self._text)), default=-1)

    def has_several_statements(self) -> bool:
        return bool(re.search(r";\s*[^\s;]", TOKEN.sub("", self._text)))

    def has_variables(self) -> bool:
        return any(found[1] for found in self._variable.finditer(self._text))

    def fill(self, views: Sequence[str], variables: Mapping[str, object]) -> str:
        text = self._variable.sub(lambda it: str(variables[it[1]]) if it[1] else it[0], self._text)
        if self._is_doubled:
            text = text.replace("{{", "{").replace("}}", "}")
        return FRAME.sub(lambda found: views[int(found[1])], text)
