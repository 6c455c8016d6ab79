"""Calls a kernel's operator from plain Python."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

import torch
from torch.autograd import forward_ad

from shark_tk.errors import BadTypeError
from shark_tk.gen.launching import Launcher
from shark_tk.gen.operators import arguments, transforms
from shark_tk.gen.operators.gradients import GradientError
from shark_tk.gen.operators.registry import operator_of

if TYPE_CHECKING:
    from shark_tk.gen.kernels import Kernel


def call(kernel: Kernel, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    values = kernel._in_order(args, kwargs) if kwargs or len(args) != kernel._positional else args
    if forward_ad._current_level >= 0:
        _refuse_tangents(kernel, values)
    if not arguments.are_tensors(kernel._definition, values):
        return Launcher.__call__(kernel, *args, **kwargs)  # it refuses what it would get wrong
    operator = operator_of(kernel)
    encoded = arguments.encode(kernel._definition, values, arguments.spell_const)
    if operator.gradient and torch._C._are_functorch_transforms_active():
        return transforms.apply(operator.overload, operator.gradient, encoded)
    return operator.overload(*encoded)


def operator_call(
    kernel: Kernel, args: tuple[Any, ...], kwargs: dict[str, Any]
) -> tuple[Any, tuple[Any, ...]]:
    values = kernel._in_order(args, kwargs)
    if not arguments.are_tensors(kernel._definition, values):
        raise BadTypeError(
            f"`{kernel.__name__}` is an operator only when its arrays are all PyTorch tensors"
        )
    encoded = arguments.encode(kernel._definition, values, arguments.spell_const)
    return operator_of(kernel).overload, encoded


def _refuse_tangents(kernel: Kernel, values: tuple[Any, ...]) -> None:
    for parameter, value in zip(kernel._definition.passed, values, strict=True):
        if isinstance(value, torch.Tensor) and forward_ad.unpack_dual(value).tangent is not None:
            raise GradientError(
                f"`{parameter.name}` has a forward-mode tangent, which `{kernel.__name__}` would "
                "drop. Kernels have reverse-mode gradients only."
            )
