"""Spells a Const argument while `torch.compile` traces, with a guard on its value."""

from __future__ import annotations

import enum
import functools
import types
from typing import Any

import numpy as np
import torch
from torch.fx.experimental.symbolic_shapes import guard_scalar

from shark_tk.gen.operators import arguments

# The trace hands these over as they are, wherever they were made.
_WHOLE = type(None), str, bytes, frozenset, enum.Enum, torch.dtype, functools.partial


class OpaqueError(Exception):
    """The trace cannot tell the value."""


def spell(name: str, value: Any) -> Any:
    if type(value) is tuple:
        return arguments.spell_tuple([spell(name, item) for item in value])
    if type(value) in (bool, int, float):
        text = _spell_leaf(name, guard_scalar(value), None)
    elif isinstance(value, (types.FunctionType, type)):
        id(value)  # guards the object, where two closures would pass for their one code
        text = _spell_leaf(name, value, None)
    elif isinstance(value, (np.ndarray, np.generic, torch.Tensor)):
        text = ""
    else:
        text = _spell_leaf(name, value, _size(value))
    if not text:
        raise OpaqueError
    return text


def _size(value: Any) -> int | None:
    if isinstance(value, tuple):
        return len(value)
    if isinstance(value, _WHOLE):
        return None
    slots = getattr(type(value), "__slots__", ())
    return len(getattr(value, "__dict__", ())) + len([x for x in slots if hasattr(value, x)])


@torch.compiler.assume_constant_result
def _spell_leaf(name: str, value: Any, size: int | None) -> str:
    """An object that the trace itself made arrives empty, and so is not of the size seen there."""
    return arguments.spell_const(name, value) if size in (None, _size(value)) else ""
