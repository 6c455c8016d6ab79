"""Calls a kernel's operator from plain Python."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

from shark_tk.errors import BadTypeError
from shark_tk.gen.launching import Launcher
from shark_tk.gen.operators import arguments
from shark_tk.gen.operators.gradients import refuse_tangents, refuse_wrapped_scalars
from shark_tk.gen.operators.registry import operator_of

if TYPE_CHECKING:
    from shark_tk.gen.kernels import Kernel


def call(kernel: Kernel, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    values = kernel._in_order(args, kwargs) if kwargs or len(args) != kernel._positional else args
    if not arguments.are_tensors(kernel._definition, values):
        refuse_tangents(kernel._definition, values)
        refuse_wrapped_scalars(kernel._definition, values)
        return Launcher.__call__(kernel, *args, **kwargs)  # it refuses what it would get wrong
    encoded = arguments.encode(kernel._definition, values, arguments.spell_const)
    return operator_of(kernel).overload(*encoded)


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
