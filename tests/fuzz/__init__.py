"""Random kernels, compared with the debugger and with NumPy. `python -m tests.fuzz` runs many."""
