"""Names a training by the calls and the loop turns that lead to it, alike in every attempt.

Counting a script's trainings would not do, since it may skip those that it finds finished.
"""

from __future__ import annotations

import ast
import linecache
import os
import re
import sys
import zlib
from collections.abc import Iterator
from types import FrameType
from typing import Any, NamedTuple

STDLIB = os.__file__.rpartition("/")[0]
FRAMEWORKS = ("runyard", "lightning", "pytorch_lightning", "transformers", "accelerate", "torch")
RESUMES = re.compile("resume|ckpt|checkpoint|weights_only")
ADDRESS = re.compile(" at 0x[0-9a-f]+")
COMPREHENSIONS = (ast.ListComp, ast.SetComp, ast.DictComp, ast.GeneratorExp)


class Call(NamedTuple):
    sites: list[str]
    turns: list[str]
    # A checksum of the files that have the sites.
    source: int


def present_call() -> Call:
    sites, turns, source = [], [], 0
    for frame in _callers():
        file = frame.f_code.co_filename
        text = "".join(linecache.getlines(file, frame.f_globals))
        tree, source = (
            ast.parse("" if file.endswith(".pyx") else text),
            zlib.crc32(text.encode(), source),
        )
        sites.append(_site(tree, frame.f_lineno))
        names = _loop_variables(tree, frame.f_lineno, is_installed="-packages/" in file)
        values = frame.f_locals
        turns += [f"{it}={ADDRESS.sub('', repr(values[it]))}" for it in names if it in values]
        # Optuna's loop has no variable, and draws other parameters in each attempt.
        turns += [repr(it.params) for it in values.values() if _is_trial(it)]
    return Call(sites, turns, source)


def _is_trial(value: Any) -> bool:
    return type(value).__name__ == "Trial" and type(value).__module__.startswith("optuna")


def _callers() -> Iterator[FrameType]:
    frame: FrameType | None = sys._getframe()
    while frame:
        file, module = frame.f_code.co_filename, frame.f_globals.get("__name__", "")
        is_standard = file.startswith(("<", STDLIB)) and "-packages/" not in file
        if not is_standard and module.partition(".")[0] not in FRAMEWORKS:
            yield frame
        frame = frame.f_back


def _text(call: ast.Call) -> str:
    """Without the arguments that a script gives only when it has found a checkpoint."""
    keywords = [it for it in call.keywords if not RESUMES.search(it.arg or "")]
    arguments = [] if getattr(call.func, "attr", "") == "train" else call.args
    return ast.unparse(ast.Call(call.func, arguments, keywords))


def _site(tree: ast.AST, line: int) -> str:
    """The call's text, and how many like it come before. Those in another branch do not count."""
    calls = [it for it in ast.walk(tree) if isinstance(it, ast.Call)]
    call = next((it for it in calls if it.lineno <= line <= (it.func.end_lineno or 0)), None)
    if call is None:
        return ""
    text = _text(call)
    earlier: set[ast.AST] = {it for it in calls if it.lineno < call.lineno and _text(it) == text}
    for node in ast.walk(tree):
        if isinstance(node, (ast.If, ast.Try)) and _spans(node, line):
            first = {it for statement in node.body for it in ast.walk(statement)}
            earlier -= set() if call in first else first
    return f"{text} {len(earlier)}"


def _spans(node: Any, line: int) -> bool:
    return bool(node.lineno <= line <= node.end_lineno)


def _loop_variables(tree: ast.AST, line: int, is_installed: bool) -> list[str]:
    targets: list[ast.AST] = []
    for node in ast.walk(tree):
        if isinstance(node, ast.For) and _spans(node, line):
            targets.append(node.target)
        elif isinstance(node, COMPREHENSIONS) and _spans(node, line):
            targets += [it.target for it in node.generators]
        elif isinstance(node, ast.While) and _spans(node, line) and not is_installed:
            targets.append(node)
    nodes = (it for target in targets for it in ast.walk(target) if isinstance(it, ast.Name))
    return sorted({it.id for it in nodes if isinstance(it.ctx, ast.Store)})
