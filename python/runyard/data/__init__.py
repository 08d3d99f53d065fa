"""DataFrames with smallpond's API: DuckDB and Arrow on partitions, as the tasks of one run.

session = runyard.data.init(nodes=4, backend="slurm")
frame = session.read_parquet("in/*.parquet")
frame.group_by("key").agg("sum(x) as x").write_parquet("out")
"""

from typing import TYPE_CHECKING

from ._errors import StepFailed
from ._start import init
from ._udf import UDFAnyParameters, UDFListType, UDFMapType, UDFStructType, UDFType, udf

if TYPE_CHECKING:
    from ._frame import DataFrame
    from ._session import Session
else:
    # They need DuckDB and Arrow, which `init` imports while the workers start.
    def __getattr__(name: str) -> object:
        if name in ("DataFrame", "Session"):
            from . import _session

            return getattr(_session, name)
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")


__all__ = [
    "DataFrame",
    "Session",
    "StepFailed",
    "UDFAnyParameters",
    "UDFListType",
    "UDFMapType",
    "UDFStructType",
    "UDFType",
    "init",
    "udf",
]
