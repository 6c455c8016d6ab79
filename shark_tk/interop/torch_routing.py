"""Chooses between a direct launch and the operator, which costs as much as several."""

from __future__ import annotations

from typing import Any

import torch
from torch.overrides import has_torch_function_unary

from shark_tk.interop.torch_private import has_storage, is_intercepted

# The types that are no subclass of Tensor join these as they are met.
_PLAIN: set[type] = {torch.Tensor, torch.nn.Parameter}


def is_watched(values: tuple[Any, ...]) -> bool:
    """Whether a tracer, a mode or a tensor subclass has to see a call. Every launch asks."""
    if not _PLAIN.issuperset(map(type, values)):
        _PLAIN.update(type(x) for x in values if not issubclass(type(x), torch.Tensor))
        if not _PLAIN.issuperset(map(type, values)):
            return True
    # Under a function mode, even None has a torch function.
    return has_torch_function_unary(None) or is_intercepted(values)


def only_operator_takes(values: tuple[Any, ...]) -> bool:
    """Asked only once a direct launch has refused them, so that no other launch pays for it."""
    return any(
        x.is_meta
        or not has_storage(x)  # a wrapper, such as a batch of gradients
        or (x.requires_grad and (torch.is_grad_enabled() or not x.ndim))
        for x in values
        if isinstance(x, torch.Tensor)
    )
