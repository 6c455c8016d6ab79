"""The tile IR: types, operations and their NumPy meaning. Internal."""
