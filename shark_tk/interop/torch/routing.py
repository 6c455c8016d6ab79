"""Chooses between a direct launch and the operator, which costs as much as several launches."""

from __future__ import annotations

import functools
from collections.abc import Sequence
from typing import Any

import torch
from torch.overrides import has_torch_function_unary

from shark_tk.errors import Error
from shark_tk.interop.torch import native, private
from shark_tk.interop.torch.private import has_storage, is_intercepted
from shark_tk.jit.launcher import Launcher
from shark_tk.native.launches import MISS

_TENSORS = torch.Tensor, torch.nn.Parameter
# The types of argument that need no operator. Any type but a subclass of Tensor joins them.
_PLAIN: set[type] = {*_TENSORS}


def launch(launcher: Launcher, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    """Once PyTorch is imported, a call comes here unless it is traced or is a native repeat."""
    if private.frame_hook():  # it has given up on the caller, and would trace our own functions
        return torch.compiler.disable(launch)(launcher, args, kwargs)
    values = (*args, *kwargs.values()) if kwargs else args
    is_plain = _PLAIN.issuperset(map(type, values)) or _has_no_subclass(values)
    # Under a function mode, even None has a torch function.
    if is_plain and not has_torch_function_unary(None):
        result = MISS
        if not is_intercepted(values):
            native.connect()
            if _is_recorded(values):
                result = _eager().record(
                    launcher, launcher.in_order(args, kwargs), _launch_or_repeat
                )
            else:
                try:
                    return launcher.launch(args, kwargs)
                except Error:
                    if not _only_operator_takes(values):
                        raise
        elif private.is_transformed():
            ordered = launcher.in_order(args, kwargs)
            result = _eager().map_launch(launcher, ordered, _launch_or_repeat)
        if result is not MISS:
            return result
    from shark_tk.interop.torch import operators

    return operators.call(launcher, args, kwargs)


@functools.cache
def _eager() -> Any:
    """The `eager` module, which needs a recent PyTorch. An import statement would be slow."""
    from shark_tk.interop.torch import eager

    return eager


def _is_recorded(values: tuple[Any, ...]) -> bool:
    if torch.is_grad_enabled():
        for value in values:
            if type(value) in _TENSORS and value.requires_grad:
                return True
    return False


def _launch_or_repeat(launcher: Launcher, values: Sequence[Any]) -> Any:
    args, kwargs = launcher.as_call(values)
    result = launcher.repeat(args, kwargs)
    return launch(launcher, args, kwargs) if result is MISS else result


def _has_no_subclass(values: tuple[Any, ...]) -> bool:
    _PLAIN.update(type(x) for x in values if not issubclass(type(x), torch.Tensor))
    return _PLAIN.issuperset(map(type, values))


def _only_operator_takes(values: tuple[Any, ...]) -> bool:
    """Whether a tensor is one that a direct launch refuses, but that the operator may take.

    This is asked only after a direct launch has failed, so that no other launch pays for it.
    """
    return any(
        x.is_meta
        or not has_storage(x)  # a wrapper, such as a batch of gradients
        or (x.requires_grad and (torch.is_grad_enabled() or not x.ndim))
        for x in values
        if isinstance(x, torch.Tensor)
    )
