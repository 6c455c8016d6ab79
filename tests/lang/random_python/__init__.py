"""Seeded generators of Python programs, whose kernels must do what plain Python does."""
