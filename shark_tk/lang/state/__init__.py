"""The Python state that a kernel reads and changes while it is traced."""
