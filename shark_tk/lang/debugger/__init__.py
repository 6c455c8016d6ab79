"""The debugger: runs a kernel's own Python on NumPy, one program at a time."""
