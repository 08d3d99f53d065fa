"""Checks what users pass to the bus. Each function returns it as the hub wants it."""

from __future__ import annotations

from .._errors import BadInput

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Callable
    from typing import Any

NAME_BYTES = 1024


def _many(given: Any) -> list[Any]:
    return [given] if isinstance(given, str) or not hasattr(given, "__iter__") else list(given)


def name(what: str, given: object) -> str:
    if not isinstance(given, str) or not 0 < len(given.encode()) <= NAME_BYTES:
        raise BadInput(f"a {what} is text of 1 to {NAME_BYTES} bytes, not {given!r:.80}")
    return given


def names(what: str, given: object) -> list[str]:
    return [name(what, it) for it in _many(given)]


def node(given: Any) -> int:
    if not hasattr(given, "__index__") or abs(int(given)) >= 1 << 63:
        raise BadInput(f"a node id is an integer of 64 bits, not {given!r:.80}")
    return int(given)


def attachments(given: object) -> list[dict[str, object]]:
    return [_attachment(it) for it in _many(given)]


def _attachment(target: object) -> dict[str, object]:
    if not isinstance(target, str):
        return {"node": node(target)}
    return {"address" if ":" in target else "role": name("role or address", target)}


def handler(given: Callable[..., object]) -> Callable[..., object]:
    if not callable(given):
        raise BadInput(f"a handler is a function, not {given!r:.80}")
    return given
