"""Adds up the ranks with Open MPI.

runyard run -j 2x2 --runtime mpi mpi_sum.py
runyard run -j 2x2 --runtime mpirun mpirun python3 mpi_sum.py
"""

from mpi4py import MPI

world = MPI.COMM_WORLD
print(f"rank {world.rank} of {world.size} has the sum {world.allreduce(world.rank)}")
