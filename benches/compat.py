#!/usr/bin/env python3
"""Times one TorchX command line under runyard and under TorchX, on an empty script.

--python needs torch and torchx, with `torchrun` on PATH or beside it. Both sides run in a network
namespace of their own.
"""

from __future__ import annotations

import sys
from functools import partial

import measure
from measure import Bench, Row, Target


def ddp(bench: Bench) -> list[Row]:
    bench.script("empty.py", "")
    line = ["run", "-s", "local_cwd", "dist.ddp", "-j", "1x4", "--script", "empty.py"]
    ours, theirs = measure.interleave(
        5,
        partial(bench.time, [*measure.offline(), bench.runyard, "torchx", *line]),
        partial(bench.time, [*measure.offline(), bench.python.with_name("torchx"), *line]),
    )
    return [Row("`torchx run dist.ddp -j 1x4`", "s", ours, "TorchX", theirs, Target("speedup", 30))]


if __name__ == "__main__":
    sys.exit(measure.report(measure.parser(__doc__).parse_args(), {"ddp": ddp}))
