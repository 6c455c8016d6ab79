"""Finds the library that an array belongs to."""

from __future__ import annotations

import sys
from typing import Any

import numpy as np

from shark_tk.errors import BadTypeError
from shark_tk.runtime.arrays import DLPACK, NUMPY, Library

# Filled as types are met. Launches look here first.
KNOWN: dict[type, Library] = {np.ndarray: NUMPY}


def library_of(name: str, array: Any) -> Library:
    torch, masked = sys.modules.get("torch"), sys.modules.get("numpy.ma")
    library: Library
    if masked and isinstance(array, masked.MaskedArray):
        raise BadTypeError(f"`{name}` is a masked array. Pass `.filled(...)`, or the mask as well.")
    if issubclass(type(array), np.ndarray):  # a proxy can fool isinstance
        library = NUMPY
    elif torch and isinstance(array, torch.Tensor):
        from shark_tk.interop.pytorch import TORCH

        library = TORCH
    elif hasattr(type(array), "__dlpack__") and hasattr(type(array), "__dlpack_device__"):
        library = DLPACK
    else:
        raise BadTypeError(
            f"`{name}` is a buffer, so it takes a NumPy array, a PyTorch tensor or another array "
            f"with DLPack, but got {'None' if array is None else type(array).__name__}"
        )
    return KNOWN.setdefault(type(array), library)
