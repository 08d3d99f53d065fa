"""The keywords that steps take: what their tasks need, and how their rows are written."""

from __future__ import annotations

import re
from collections.abc import Iterable, Mapping
from typing import Any

from .._errors import BadInput

SMALLPONDS_NAMES = {"cpu_limit": "cpus", "gpu_limit": "gpus", "memory_limit": "memory"}
NEEDS = ("cpus", "gpus", "memory", "retries", "speculate")
PARQUET = ("parquet_compression", "parquet_compression_level", "parquet_row_group_size")
# They tune how smallpond runs a step, and change none of its rows.
IGNORED = frozenset(
    "background_io_thread batched_processing cpu_overcommit_ratio drop_partition_column "  # noqa: SIM905
    "enable_temp_directory engine_type hive_partitioning materialize_in_memory "
    "memory_overcommit_ratio parquet_dictionary_encoding per_thread_output relax_memory_if_oom "
    "secs_checkpoint_interval use_duckdb_reader use_parquet_writer".split()
)
INSTEAD = {
    "dimension": "a frame has one level of partitions; hash by several columns",
    "nested": "a frame has one level of partitions; hash by several columns",
    "output_name": "call write_parquet",
    "output_path": "call write_parquet",
    "materialize_output": "end the step's queries with a select",
    "random_shuffle": "call random_shuffle()",
    "extension_paths": "give them in udfs",
    "udf_module_paths": "declare the functions with runyard.data.udf, and give them in udfs",
}
SIZE = re.compile(r"(\d+\.?\d*|\.\d+)\s*(?:([kmgtp])(i?b|i|)|b)")
CODECS = ("zstd", "snappy", "gzip", "brotli", "lz4", "uncompressed")


def read(method: str, given: Mapping[str, Any]) -> dict[str, Any]:
    options = {}
    for key, value in given.items():
        name = SMALLPONDS_NAMES.get(key, key)
        if name in options:
            raise BadInput(f"{method} is given its {name} twice\n  help: leave out {key}")
        if name in NEEDS or name in PARQUET:
            # To smallpond, no compression is None.
            if value is not None or name == "parquet_compression":
                options[name] = _checked(name, value)
        elif name not in IGNORED:
            advice = INSTEAD.get(key, f"its tasks take {', '.join(NEEDS)}")
            raise BadInput(f"{method} does not take `{key}`\n  help: {advice}")
    return options


def _checked(name: str, value: Any) -> object:
    if name == "memory":
        return size(name, value, least=1 << 20)
    if name == "speculate":
        return bool(value)
    if name == "parquet_compression":
        codec = "uncompressed" if str(value).lower() == "none" else str(value).lower()
        if codec not in CODECS:
            raise BadInput(f"there is no compression {value!r}\n  help: use {', '.join(CODECS)}")
        return codec
    if name not in ("cpus", "gpus"):
        return whole_number(name, value, least=0 if name == "retries" else 1)
    if not isinstance(value, (int, float)) or not value >= 0 or (name, value) == ("cpus", 0):
        raise BadInput(f"{name} is {value!r}\n  help: give a number such as 4 or 0.5")
    return value


def whole_number(name: str, value: Any, *, least: int, most: int = 2**62) -> int:
    if isinstance(value, bool) or not hasattr(value, "__index__") or not least <= value <= most:
        limits = f"from {least} to {most:,}" if most < 2**62 else f"of at least {least}"
        raise BadInput(f"{name} is {value!r}\n  help: give a whole number {limits}")
    return int(value)


def size(name: str, value: object, *, least: int) -> int:
    """A number is bytes, as in smallpond. Text is as in a job file."""
    count = value if isinstance(value, (int, float)) else 0
    if found := SIZE.fullmatch(str(value).strip().lower()):
        base = 1000 if found[3] == "b" else 1024
        count = float(found[1]) * base ** " kmgtp".index(found[2] or " ")
    if not least <= count < 1 << 60:
        advice = f"give bytes, or text such as 512M or 4G; the least is {least} bytes"
        raise BadInput(f"{name} is {value!r}\n  help: {advice}")
    return int(count)


def needs(steps: Iterable[Mapping[str, Any]]) -> dict[str, Any]:
    """Steps that share a task get the most that any of them asks for."""
    most: dict[str, Any] = {}
    for options in steps:
        for name in NEEDS:
            if name in options:
                most[name] = max(options[name], most.get(name, 0))
    return most
