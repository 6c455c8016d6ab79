"""Random kernels, compiled and compared with the debugger. `python -m tests.fuzz` runs many."""
