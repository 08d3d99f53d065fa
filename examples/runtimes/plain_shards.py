"""Workers that need no process group: each takes its share of the numbers.

runyard run -j 2x2 --runtime plain plain_shards.py 4
"""

import os
import sys

rank, workers = int(os.environ["RUNYARD_RANK"]), int(sys.argv[1])
print(f"rank {rank} has the sum {sum(range(rank, 1000, workers))}")
