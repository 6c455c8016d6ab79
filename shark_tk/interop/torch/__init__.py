"""All that knows PyTorch. This file never imports it, and the rest is loaded only as it is needed.

A plain launch on tensors needs `tensors`, `routing`, `native`, `offsets` and `private`. The others
make a kernel an operator, for autograd, `torch.compile`, `torch.export` and `torch.func`.
"""

from __future__ import annotations

import functools
from sys import modules
from typing import Any

from shark_tk.jit.arguments import ADAPTER_FINDERS
from shark_tk.runtime.arrays.adapter import ArrayAdapter


def is_traced() -> bool:
    """Whether `torch.compile` is tracing the caller."""
    try:
        return "torch.compiler" in modules and modules["torch.compiler"].is_dynamo_compiling()
    except AttributeError:  # another thread is still importing it, or it is blocked
        return False


@functools.cache
def load_routing() -> Any:
    """The `routing` module. An import statement would cost a launch more than all that it does."""
    from shark_tk.interop.torch import routing

    return routing


def _find_adapter(array: Any) -> ArrayAdapter | None:
    if not ((torch := modules.get("torch")) and isinstance(array, torch.Tensor)):
        return None
    from shark_tk.interop.torch.tensors import TORCH

    return TORCH


ADAPTER_FINDERS.append(_find_adapter)
