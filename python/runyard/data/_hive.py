"""Columns that come from folders named KEY=VALUE. Their types are found once, for all files."""

from __future__ import annotations

import contextlib
import datetime
import re
from collections import defaultdict
from collections.abc import Iterator, Sequence
from urllib.parse import quote, unquote

from . import _engine
from ._destination import OURS, Destination, Entry
from ._sql import literal

NULL = "__HIVE_DEFAULT_PARTITION__"
# A column beside a file's own, with its path.
FILE = "__file__"


def folder_name(column: str, value: str | None) -> str:
    text = NULL if value is None else quote(value, safe="")
    if value is not None and text.upper() in ("NULL", NULL):  # Readers would take a null.
        text = f"%{ord(text[0]):02X}{text[1:]}"
    return f"{quote(column, safe=' ')}={text}"


def _pairs(path: str) -> Iterator[list[str]]:
    return (it.split("=") for it in path.split("/")[:-1] if it.count("=") == 1 and it[0] != "=")


def values(path: str) -> dict[str, str | None]:
    return {unquote(key): None if it in (NULL, "NULL") else unquote(it) for key, it in _pairs(path)}


def is_plain(path: str) -> bool:
    """Whether every version of DuckDB reads its values as they are."""
    return all(
        it and "%" not in key + it and it.upper() not in (NULL, "NULL") for key, it in _pairs(path)
    )


def text_in_sql(key: str, example: str) -> str:
    """The key's value in the column FILE, whose paths are like the example."""
    spelling = next(it for it, _ in _pairs(example) if unquote(it) == key)
    pattern = literal(f"(?s).*/{re.escape(spelling)}=([^/=]*)/")
    return f"url_decode(nullif(nullif(regexp_extract({FILE}, {pattern}, 1), '{NULL}'), 'NULL'))"


def agreed(name: str, own: str, text: str) -> str:
    """A column that a file has, as `own`, and its path too, as `text`. Neither is overruled."""
    value = f"try(cast_to_type({text}, {own}))"
    said = literal(f" has another value in the column {name!r} than its folder's name: ")
    advice = "\n  help: hive_partitioning=False takes the file's values, and True the folder's"
    failure = f"error({FILE} || {said} || {own}::varchar || {literal(advice)})"
    cases = f"when {own} is null then cast_to_type({text}, {own}) when {own} = {value} then {own}"
    return f"case {cases} else {failure} end"


def types(paths: Sequence[str]) -> dict[str, str]:
    """As in DuckDB, there are none unless all paths have the same keys."""
    found = [values(path) for path in paths]
    if not found[0] or any(it.keys() != found[0].keys() for it in found):
        return {}
    kinds: dict[str, set[str]] = defaultdict(set)
    written: dict[str, set[str | None]] = defaultdict(set)
    for entry in _writes(paths):
        for key, kind in entry.keys.items():
            kinds[key].add(kind)
            written[key].update(values(name).get(key) for name in entry.files)
    chosen = {}
    for key in found[0]:
        texts = {text for it in found if (text := it[key]) is not None}
        chosen[key] = _as_written(kinds[key], texts, written[key]) or _type(texts)
    return chosen


def _writes(paths: Sequence[str]) -> Iterator[Entry]:
    """Those that have made these folders. One file of each tree leads to its manifests."""
    ours = {it[: it.index("=")]: it for it in paths if OURS.fullmatch(it.rpartition("/")[2])}
    places = {
        path[: folder.start()] for path in ours.values() for folder in re.finditer("/[^/]*=", path)
    }
    for place in places:
        with contextlib.suppress(OSError):  # A user may have rights to one partition alone.
            yield from (it for it in Destination(place).manifest().writes.values() if it.files)


def _as_written(kinds: set[str], texts: set[str], written: set[str | None]) -> str | None:
    """The one of those types that holds all values, also those of folders that came later."""
    if "VARCHAR" in kinds:
        return "VARCHAR"
    if not kinds:
        return None
    with _engine.connect(threads=1) as database:
        try:
            nulls = ", ".join(f"null::{database.type(kind)}" for kind in sorted(kinds))
            kind = str(database.sql(f"select unnest([{nulls}])").types[0])
            others = literal(sorted(texts - written))
            changed = f"try_cast(text as {kind})::varchar is distinct from text"
            misfits = database.sql(f"from unnest({others}::varchar[]) t(text) where {changed}")
            return None if misfits.fetchall() else kind
        except _engine.duckdb.Error:
            return None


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
