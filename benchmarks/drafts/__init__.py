"""Scientific kernels as a Numba user would first write them, each beside its Numba loops.

As a script it prints a table. PyTorch is not imported, since such a user would not have it.
"""

from benchmarks.drafts import graphs, grids, particles, signals

# Each is a name, a function from a random generator to the inputs, our function and Numba's.
DRAFTS = [*grids.DRAFTS, *particles.DRAFTS, *graphs.DRAFTS, *signals.DRAFTS]
