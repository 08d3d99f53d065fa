"""The bytes of text files: checks of those that DuckDB reads, and copies of those it cannot."""

from __future__ import annotations

import bz2
import contextlib
import io
import json
import lzma
import re
import shutil
from collections.abc import Iterator
from pathlib import Path
from typing import IO

import pyarrow as pa

from .._errors import BadInput
from . import _files

BLOCK_BYTES = 1 << 20
CODECS = {".gz": "gzip", ".zst": "zstd", ".zstd": "zstd", ".bz2": "bz2", ".xz": "xz", ".lz4": "lz4"}
IN_DUCKDB = ("gzip", "zstd")
# An escaped backslash or a pair of surrogates, which stay, or else half of a pair.
SURROGATE = re.compile(
    rb"(\\\\|\\ud[89ab][0-9a-f]{2}\\ud[c-f][0-9a-f]{2})|\\ud[89a-f][0-9a-f]{2}", re.IGNORECASE
)
# A line's number, its text, and what is wrong with it.
BadLine = tuple[int, str, str]


def codec_of(path: str, given: str | None) -> str | None:
    if given in (None, "auto", "auto_detect", "infer"):
        return CODECS.get(Path(path).suffix.lower())
    return None if given in ("none", "uncompressed") else given


@contextlib.contextmanager
def opened(path: str, codec: str | None) -> Iterator[IO[bytes]]:
    system, inner = _files.file_system(path)
    try:
        in_arrow = None if codec in ("xz", "bz2") else codec
        with system.open_input_stream(inner, compression=in_arrow) as stream:
            if codec == "xz":
                with lzma.LZMAFile(stream) as unpacked:
                    yield unpacked
            elif codec == "bz2":
                yield bz2.BZ2File(stream)
            else:
                yield io.BufferedReader(stream, 1 << 16)
    except (OSError, EOFError, lzma.LZMAError, pa.ArrowException) as error:
        raise BadInput(f"cannot read {path}: {error}") from None


def check_whole(path: str, codec: str) -> None:
    """DuckDB takes the end of a compressed file for the end of its rows, wherever it was cut."""
    with opened(path, codec) as stream:
        while stream.read(BLOCK_BYTES):
            pass


def place_of_copy(path: str, scratch: Path) -> Path:
    """It has the original's path in its own, so that DuckDB's messages name that."""
    place = scratch / path.removeprefix(_files.S3).replace("/../", "/__/").lstrip("/")
    place.parent.mkdir(parents=True, exist_ok=True)
    return place.with_name(f"{place.name}.copy")


def unpack(path: str, codec: str | None, copy: Path) -> None:
    with opened(path, codec) as stream, copy.open("wb") as file:
        shutil.copyfileobj(stream, file, BLOCK_BYTES)


def repair_json(
    path: str, codec: str | None, copy: Path, *, skips: bool
) -> tuple[int, list[BadLine]]:
    """Returns how many lines had half of a surrogate pair, and the lines that it has left out."""
    repaired, bad = 0, []
    with opened(path, codec) as stream, copy.open("wb") as file:
        for number, original in enumerate(stream, 1):
            line = original.removeprefix(b"\xef\xbb\xbf")
            if number == 1 and (line.lstrip().startswith(b"[") or line.strip() == b"{"):
                skips = False  # Its records are not lines.
            if skips and line.strip():
                try:
                    if not isinstance(json.loads(line.decode()), dict):
                        raise ValueError("it is no JSON object")
                except ValueError as error:
                    reason = getattr(error, "msg", str(error))
                    bad.append((number, line.decode(errors="replace").rstrip("\r\n"), reason))
                    line = b"\n"
            whole = SURROGATE.sub(lambda found: found[1] or rb"\ufffd", line)
            repaired += whole != line
            file.write(whole)
    return repaired, bad
