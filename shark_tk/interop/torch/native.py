"""Tells the native launcher how to read tensors, and gives it PyTorch's threads."""

from __future__ import annotations

import functools
import inspect

import torch
from torch.overrides import has_torch_function_unary

from shark_tk.interop.torch import private
from shark_tk.interop.torch.offsets import tensor_offsets
from shark_tk.native import launches, linking, loader, repeat


@functools.cache
def connect() -> None:
    """It makes some tensors, so nothing may be intercepting operators."""
    if not loader.is_supported():
        return
    linking.use_openmp(private.EXTENSION_PATH)
    offsets, variables = tensor_offsets(), private.UNINTERCEPTED_VARIABLES
    if not offsets or not all(inspect.ismodule(owner) for owner, _, _ in variables):
        return  # tensors then take the Python path
    calls = [(function, (), value) for function, value in private.UNINTERCEPTED_CALLS]
    library = repeat.torch
    library.direct = launches.guard_list(
        [(vars(module), name, value) for module, name, value in variables],
        # Under a function mode, even None has a torch function.
        [(has_torch_function_unary, (None,), False), *calls],
    )
    library.offsets = offsets
    library.requires_grad, library.is_grad_enabled = "requires_grad", torch.is_grad_enabled
    library.tensor, library.parameter = torch.Tensor, torch.nn.Parameter  # these switch it on
