"""The functions that a kernel calls, one file for each family.

Each file lists its public functions in `__all__`, and `shark_tk.lang` exports those. arguments.py
has the checks that they share. What a tile's own operators need is in tile.py, except `@`.
"""
