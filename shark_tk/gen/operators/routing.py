"""Chooses between a direct launch and the operator, which costs as much as several."""

from __future__ import annotations

from typing import Any

import torch
from torch.autograd import forward_ad, profiler

_function_mode = torch._C._is_torch_function_mode_enabled
_dispatch_modes = torch._C._len_torch_dispatch_stack
_is_transformed = torch._C._are_functorch_transforms_active
_is_jit_tracing = torch._C._is_tracing
# The types that are no subclass of Tensor join these as they are met.
_PLAIN: set[type] = {torch.Tensor, torch.nn.Parameter}


def is_watched(values: tuple[Any, ...]) -> bool:
    """Whether a tracer, a mode or a tensor subclass has to see a call. Every launch asks."""
    if not _PLAIN.issuperset(map(type, values)):
        _PLAIN.update(type(x) for x in values if not issubclass(type(x), torch.Tensor))
        if not _PLAIN.issuperset(map(type, values)):
            return True
    return bool(
        _function_mode()
        or _dispatch_modes()
        or _is_transformed()
        or _is_jit_tracing()
        or forward_ad._current_level >= 0
        or profiler._is_profiler_enabled
    )


def only_operator_takes(values: tuple[Any, ...]) -> bool:
    """Asked only once a direct launch has refused them, so that no other launch pays for it."""
    return any(
        x.is_meta
        or not torch._C._has_storage(x)  # a wrapper, such as a batch of gradients
        or (x.requires_grad and (torch.is_grad_enabled() or not x.ndim))
        for x in values
        if isinstance(x, torch.Tensor)
    )
