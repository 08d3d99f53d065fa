"""Adds up the ranks with JAX.

runyard run -j 2x2 --runtime jax jax_sum.py
"""

import jax
from jax.experimental import multihost_utils

jax.distributed.initialize()
total = multihost_utils.process_allgather(jax.process_index()).sum()
print(f"rank {jax.process_index()} of {jax.process_count()} has the sum {total}")
