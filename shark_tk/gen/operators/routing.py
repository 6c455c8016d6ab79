"""Chooses between a direct launch and the operator, which costs as much as several."""

from __future__ import annotations

from typing import Any

import numpy as np
import torch
from torch import Tensor, is_grad_enabled
from torch.autograd import forward_ad, profiler
from torch.overrides import has_torch_function

_dispatch_modes = torch._C._len_torch_dispatch_stack
_is_transformed = torch._C._are_functorch_transforms_active
_is_jit_tracing = torch._C._is_tracing  # type: ignore[attr-defined]
_Parameter, _ndarray = torch.nn.Parameter, np.ndarray


def needs_operator(values: tuple[Any, ...]) -> bool:
    """Whether some part of PyTorch has to see a call with these arguments."""
    has_tensors = False
    for value in values:
        kind = type(value)  # isinstance is slow for a class with a metaclass
        if kind is _ndarray:
            continue
        if kind is Tensor or kind is _Parameter:
            # A launch takes no scalar that requires grad, even where none is recorded.
            if (value.requires_grad and (is_grad_enabled() or not value.ndim)) or value.is_meta:
                return True
            has_tensors = True
        elif Tensor in kind.__mro__:
            return True
    return has_tensors and bool(
        has_torch_function(values)
        or _dispatch_modes()
        or _is_transformed()
        or _is_jit_tracing()
        or forward_ad._current_level >= 0
        or profiler._is_profiler_enabled
    )
