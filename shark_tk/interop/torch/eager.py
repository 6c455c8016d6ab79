"""Autograd and `vmap` in eager mode, with no operator, whose dispatch costs many launches.

Each function gives MISS for a call that it leaves to the operator.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import torch

from shark_tk.interop.torch import autograd, private, vmap
from shark_tk.jit.launcher import Launcher
from shark_tk.lang.signature import BufferParameter
from shark_tk.native.launches import MISS
from shark_tk.runtime.devices.device import placement


def record(launcher: Launcher, values: Sequence[Any], call: autograd.Caller) -> Any:
    """Launches, and records that for autograd. Nothing may be intercepting operators."""
    signature = launcher.signature
    if signature.mutated or not signature.returned or placement.get().stream:
        return MISS
    for parameter, value in zip(signature.passed, values, strict=True):
        if not isinstance(parameter, BufferParameter):
            if isinstance(value, torch.Tensor):
                return MISS
        elif not (value is None or (isinstance(value, torch.Tensor) and _has_memory(value))):
            return MISS
    formula, known = launcher.backward.formula(), launcher.backward.eager
    if known is None or known[0] is not formula:
        gradient = autograd.Gradient(launcher, formula, call)
        known = launcher.backward.eager = formula, gradient.eager_function()
    return known[1].apply(*values)


def _has_memory(tensor: torch.Tensor) -> bool:
    return not tensor.is_meta and private.has_storage(tensor)


def map_launch(launcher: Launcher, values: Sequence[Any], call: autograd.Caller) -> Any:
    """Unwraps the innermost `vmap`, if that is all that intercepts operators just now."""
    level = private.innermost_vmap()
    if level is None or placement.get().stream:
        return MISS
    inner, dims, size = [], [], 0
    for parameter, value in zip(launcher.signature.passed, values, strict=True):
        dim = None
        if isinstance(value, torch.Tensor):
            value, dim = private.unwrap_batch(value, level)
            size = size if dim is None else value.size(dim)
        elif value is not None and isinstance(parameter, BufferParameter):
            return MISS
        if dim is not None and not isinstance(parameter, BufferParameter):
            return MISS
        inner.append(value)
        dims.append(dim)
    if not size:
        return MISS
    with private.OutsideInnermostTransform():
        outputs = vmap.map_launch(launcher, inner, dims, call)
    if outputs is None:
        return MISS
    results = [private.wrap_batch(output, dim, level) for output, dim in outputs]
    return results[0] if len(results) == 1 else tuple(results) or None
