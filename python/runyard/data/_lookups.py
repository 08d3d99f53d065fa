"""Whether a function only looks keys up in a variable, so that a dict's order cannot matter."""

from __future__ import annotations

import dis
from collections.abc import Sequence
from types import CodeType


def is_only_looked_up(name: str, code: CodeType) -> bool:
    """As in `name[key]`, `name.get(key)` and `key in name`."""
    run = list(dis.get_instructions(code))
    loads = ("LOAD_GLOBAL", "LOAD_NAME", "LOAD_DEREF", "LOAD_CLASSDEREF", "LOAD_FROM_DICT_OR_")
    uses = (n for n, it in enumerate(run) if it.opname.startswith(loads) and it.argval == name)
    inner = (it for it in code.co_consts if isinstance(it, CodeType))
    return all(_looks_up(run[n + 1 :]) for n in uses) and all(
        is_only_looked_up(name, it) for it in inner
    )


def _looks_up(after: Sequence[dis.Instruction]) -> bool:
    """These instructions follow the one that has put a value on the stack."""
    first = after[0]
    is_get = first.opname in ("LOAD_ATTR", "LOAD_METHOD") and first.argval == "get"
    if is_get or first.opname == "CONTAINS_OP":
        return True
    if first.opname in ("LOAD_ATTR", "LOAD_METHOD") or not first.opname.startswith("LOAD_"):
        return False
    above = 0
    for it in after:
        is_subscript = it.opname == "BINARY_SUBSCR" or (it.opname, it.argrepr) == (
            "BINARY_OP",
            "[]",
        )
        if is_subscript and above == 1:
            return True
        above += dis.stack_effect(it.opcode, it.arg)
        if above < 1 or it.opcode in dis.hasjrel or it.opname.startswith(("JUMP", "SWAP", "ROT")):
            return False
    return False
