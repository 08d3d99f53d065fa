"""Columns that come from folders named KEY=VALUE. Their types are found once, for all files."""

from __future__ import annotations

import datetime
import re
from collections.abc import Sequence
from urllib.parse import unquote

NULL = "__HIVE_DEFAULT_PARTITION__"


def values(path: str) -> dict[str, str | None]:
    pairs = (folder.split("=") for folder in path.split("/")[:-1] if folder.count("=") == 1)
    return {key: None if it in (NULL, "NULL") else unquote(it) for key, it in pairs if key}


def types(paths: Sequence[str]) -> dict[str, str]:
    """As in DuckDB, there are none unless all paths have the same keys."""
    found = [values(path) for path in paths]
    if any(it.keys() != found[0].keys() for it in found):
        return {}
    return {key: _type({text for it in found if (text := it[key]) is not None}) for key in found[0]}


def _type(texts: set[str]) -> str:
    if not texts:
        return "VARCHAR"
    if all(re.fullmatch(r"0|-?[1-9][0-9]{0,18}", it) and abs(int(it)) < 2**63 for it in texts):
        return "BIGINT"
    try:
        times = {it: datetime.datetime.fromisoformat(it) for it in texts}
    except ValueError:
        return "VARCHAR"
    if all(str(time.date()) == it for it, time in times.items()):
        return "DATE"
    is_plain = all(str(time) == it and not time.tzinfo for it, time in times.items())
    return "TIMESTAMP" if is_plain else "VARCHAR"
