"""Finds files, in folders and on S3."""

from __future__ import annotations

import contextlib
import fnmatch
import functools
import glob
import os
import re
import warnings
from collections.abc import Iterable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any, NamedTuple, Union

from .._errors import BadInput

Location = Union[str, "os.PathLike[str]"]
S3 = "s3://"
FILES_AT_ONCE = 16
# It is in an output folder while that is half-written. It is no Parquet, so every reader fails.
INCOMPLETE = "part-00000-INCOMPLETE.parquet"
COMPRESSED = r"\.(gz|zstd?|bz2|xz|lz4)$"
FORMATS = (".parquet", ".pq", ".parq", ".csv", ".tsv", ".json", ".jsonl", ".ndjson")
# Nobody takes these for a part of the data.
NOTES = re.compile(r"(/(readme|license|notes)[^/]*|\.(md|crc|md5|sha\d*|ya?ml))$", re.IGNORECASE)
# What other programs keep beside the data, though its names may end as the data's do.
OF_TOOLS = re.compile(
    r"/(\.[_#]|\.runyard-files\.json$|(_temporary|_delta_log|_spark_metadata|__MACOSX|lost\+found"
    r"|\.(git|cache|venv|snapshots?|ipynb_checkpoints|(spark|hive)-staging[^/]*))/)"
)
# A folder named _KEY=VALUE has rows.
HIDDEN = re.compile(r"/(\.|_(?![^/]*=[^/]*/))")
WILDCARD = re.compile(r"[*?[]")
# SQL that reads files, whose names it may compute.
READER = re.compile(
    r"\b(read_\w+|\w+_scan|query|query_table)\s*\(|\b(attach|copy)\s", re.IGNORECASE
)
# SQL that may name a file in place of a table.
NAMED = re.compile(r"""(\b(from|join)|,)\s*['"][^'"]*\.[a-z]\w+['"]""", re.IGNORECASE)


class File(NamedTuple):
    path: str
    size: int
    modified: int


def absolute(location: Location) -> str:
    if not isinstance(location, (str, os.PathLike)) or not (path := os.fsdecode(location)):
        raise BadInput(f"{location!r} is no path\n  help: give a path or an s3:// URL")
    if path.lower().startswith(S3):
        return S3 + path[len(S3) :].rstrip("/")
    if re.match(r"\w+://", path) and not path.startswith("file:///"):
        raise BadInput(f"cannot reach {path}\n  help: give a path or an s3:// URL")
    return str(Path(path.removeprefix("file://")).expanduser().absolute())


@functools.cache
def _in_region(endpoint: str | None, region: str | None, *_credentials: str | None) -> Any:
    from pyarrow.fs import S3FileSystem

    return S3FileSystem(endpoint_override=endpoint, region=region)


@functools.cache
def _of_bucket(
    bucket: str, endpoint: str | None, region: str | None, *credentials: str | None
) -> Any:
    """S3 names a bucket's region when it is asked in another, even if it allows the caller nothing.

    `resolve_s3_region` would ask Amazon's public address, whatever the endpoint is.
    """
    try:
        _in_region(endpoint, region, *credentials).get_file_info(bucket)
    except OSError as error:
        if elsewhere := re.search(r"the bucket is located in '([^']+)'", str(error)):
            region = elsewhere[1]
        elif "NETWORK_CONNECTION" in str(error):
            raise
    return _in_region(endpoint, region, *credentials)


def s3(path: str) -> Any:
    """Arrow's file system for BUCKET/KEY."""
    variable = os.environ.get
    return _of_bucket(
        path.partition("/")[0],
        variable("AWS_ENDPOINT_URL_S3") or variable("AWS_ENDPOINT_URL"),
        variable("AWS_REGION") or variable("AWS_DEFAULT_REGION"),
        variable("AWS_ACCESS_KEY_ID"),
        variable("AWS_SECRET_ACCESS_KEY"),
    )


def file_system(path: str) -> tuple[Any, str]:
    """Arrow's, and the path within it."""
    from pyarrow.fs import LocalFileSystem

    inner = path.removeprefix(S3)
    return s3(inner) if path.startswith(S3) else LocalFileSystem(), inner


def find(patterns: Sequence[str], suffixes: Sequence[str], *, recursive: bool) -> list[File]:
    """A folder stands for its files with those suffixes. Each pattern must match something."""
    files: list[File] = []
    for pattern in patterns:
        try:
            lister = _on_s3 if pattern.startswith(S3) else _in_folders
            found, is_folder = lister(pattern, recursive)
        except OSError as error:
            raise BadInput(f"cannot list {pattern}: {error}") from None
        if is_folder:
            found = _data_among(found, pattern, suffixes)
        if not found:
            advice = f"it has no {suffixes[0]} file" if is_folder else "check the path"
            if not recursive and (is_folder or "**" in pattern):
                advice += "; recursive=True also looks in the folders below"
            raise BadInput(f"no file matches {pattern}\n  help: {advice}")
        files += found
    for file in files:
        if re.search("[\ud800-\udfff]", file.path):
            raise BadInput(f"the name {os.fsencode(file.path)!r} is not UTF-8\n  help: rename it")
        if file.path.rpartition("/")[2].startswith(INCOMPLETE.removesuffix("parquet")):
            folder = file.path.rpartition("/")[0]
            raise BadInput(f"{folder} is half-written\n  help: run the job that writes it again")
    return sorted(files)


def as_they_are_now(files: Sequence[File]) -> list[File | None]:
    def now(file: File) -> File | None:
        system, path = file_system(file.path)
        info = system.get_file_info(path)
        return File(file.path, info.size, info.mtime_ns) if info.is_file else None

    with ThreadPoolExecutor(FILES_AT_ONCE) as threads:
        each = threads.map if any(file.path.startswith(S3) for file in files) else map
        return list(each(now, files))


def named_in(query: str) -> list[File]:
    """Those that it may read by itself, as in `join 'labels.parquet'`."""
    files = []
    strings = [it.replace("''", "'") for it in re.findall(r"'((?:[^']|'')*)'", query)]
    # DuckDB also takes a table's name for a file's, with quotes or without.
    names = [*re.findall(r'"([^"]*)"', query), *re.findall(r"\w+(?:\.\w+)+", query)]
    for text in dict.fromkeys([*strings, *names]):
        if _is_data(text, (*FORMATS, ".txt", ".db", ".duckdb")):
            with contextlib.suppress(BadInput):
                files += find([absolute(text)], FORMATS, recursive=True)
    return files


def _data_among(files: list[File], folder: str, suffixes: Sequence[str]) -> list[File]:
    data, others = [], []
    for file in sorted(files):
        below = file.path[len(folder) :]
        hidden = HIDDEN.search(below)
        if _is_data(below, suffixes) and not hidden:
            data.append(file)
        elif file.size and _may_have_rows(below):
            # Spark and Arrow leave out such a file, and DuckDB reads it.
            if hidden and _is_data(below, suffixes) and "/" not in below[hidden.end() :]:
                raise BadInput(
                    f"{file.path} is hidden by its name, and may have rows\n  help: rename it, or "
                    f"choose the files with a list or a pattern such as {folder}/[!._]*"
                )
            others.append(file)
    if data and others:
        warnings.warn(
            f"{len(others)} file(s) of {folder} are not read, such as {others[0].path}, since "
            f"their names do not end in {' or '.join(suffixes)}, or their folders' start with "
            "'.' or '_'; a pattern takes any name",
            stacklevel=2,
        )
    return data


def _is_data(below: str, suffixes: Sequence[str]) -> bool:
    name = re.sub(COMPRESSED, "", below.lower())
    return name.endswith(tuple(suffixes))


def _may_have_rows(below: str) -> bool:
    is_note = HIDDEN.search(below) or NOTES.search(below)
    return not OF_TOOLS.search(below) and (_is_data(below, FORMATS) or not is_note)


def _walk(folder: Path, recursive: bool, below: str = "") -> Iterator[Path]:
    """Unlike `glob`, it sees hidden names, and raises for a folder that it may not list."""
    with os.scandir(folder) as entries:
        for entry in entries:
            name = f"{below}/{entry.name}"
            if not entry.is_dir():
                if _may_have_rows(name):
                    yield Path(entry)
            elif recursive and not OF_TOOLS.search(f"{name}/"):
                with contextlib.suppress(*[PermissionError] * bool(HIDDEN.search(f"{name}/"))):
                    yield from _walk(Path(entry), recursive, name)


def _in_folders(pattern: str, recursive: bool) -> tuple[list[File], bool]:
    # What exists is meant as it is, even with a bracket in its name.
    path = Path(pattern)
    base = next(above for above in (path, *path.parents) if os.path.lexists(above))
    if is_folder := base == path and path.is_dir():
        matches = list(_walk(path, recursive))
    else:
        escaped = str(Path(glob.escape(str(base)), *path.relative_to(base).parts))
        matches = list(map(Path, glob.glob(escaped, recursive=recursive)))  # noqa: PTH207
    stats = ((match, match.stat()) for match in matches if not match.is_dir())
    return [File(str(match), stat.st_size, stat.st_mtime_ns) for match, stat in stats], is_folder


def _on_s3(pattern: str, recursive: bool) -> tuple[list[File], bool]:
    from pyarrow.fs import FileSelector, FileType

    def files(infos: Iterable[Any]) -> list[File]:
        return [File(S3 + it.path, it.size, it.mtime_ns) for it in infos if it.is_file]

    system, path = file_system(pattern)
    info = system.get_file_info(path)
    if info.is_file:
        return files([info]), False
    if info.type == FileType.Directory:
        return files(system.get_file_info(FileSelector(path, recursive=recursive))), True
    parts = path.split("/")
    fixed = next((n for n, part in enumerate(parts) if n and WILDCARD.search(part)), None)
    if fixed is None:
        return [], False
    is_deep = len(parts) - fixed > 1 or (recursive and "**" in parts)
    below = FileSelector("/".join(parts[:fixed]), allow_not_found=True, recursive=is_deep)
    matches = [
        it
        for it in system.get_file_info(below)
        if _matches(it.path.split("/")[fixed:], parts[fixed:], recursive)
    ]
    return files(matches), False


def _matches(names: list[str], parts: list[str], recursive: bool) -> bool:
    """As `glob` would."""
    if not names or not parts:
        return not names and not parts
    if recursive and parts == ["**"]:
        parts = ["**", "*"]
    is_hidden = names[0].startswith(".") and not parts[0].startswith(".")
    if recursive and parts[0] == "**":
        return _matches(names, parts[1:], True) or (
            not is_hidden and _matches(names[1:], parts, True)
        )
    is_match = names[0] == parts[0] or fnmatch.fnmatchcase(names[0], parts[0])
    return is_match and not is_hidden and _matches(names[1:], parts[1:], recursive)
