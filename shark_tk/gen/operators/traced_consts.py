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
from shark_tk.interop.torch_private import TAKES_OBJECTS, handle_of, object_of

# The trace hands these over as they are, wherever they were made.
_WHOLE = str, bytes, frozenset, enum.Enum, torch.dtype


class OpaqueError(Exception):
    """The trace cannot tell the value."""


def spell(name: str, value: Any) -> Any:
    if type(value) is tuple:
        return arguments.spell_tuple([spell(name, item) for item in value])
    if type(value) in (bool, int, float):
        text = _spell_plain(name, guard_scalar(value))
    elif value is None or type(value) in (str, bytes, frozenset):
        text = _spell_plain(name, value)
    elif isinstance(value, (np.ndarray, np.generic, torch.Tensor, types.MethodType)):
        text = ""
    elif isinstance(value, (types.FunctionType, type, functools.partial)):
        if TAKES_OBJECTS:
            id(value)  # guards the object, where two closures would pass for their one code
        text = _spell_object(name, handle_of(value), None)
    else:
        for item in value if isinstance(value, tuple) else ():
            spell(name, item)  # for its guard
        text = _spell_object(name, handle_of(value), _size(value) if TAKES_OBJECTS else None)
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
def _spell_plain(name: str, value: Any) -> str:
    return arguments.spell_const(name, value)


@torch.compiler.assume_constant_result
def _spell_object(name: str, handle: Any, size: int | None) -> str:
    """An object that the trace itself made arrives empty, and so is not of the size seen there."""
    value = object_of(handle)
    is_whole = value is not None and size in (None, _size(value))
    return arguments.spell_const(name, value, is_kept=True) if is_whole else ""
