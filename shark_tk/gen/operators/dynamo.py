"""What `torch.compile` traces in place of a launch."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

import torch
from torch.fx.experimental.symbolic_shapes import guard_scalar, has_static_value

from shark_tk.gen.backward import Formula
from shark_tk.gen.launching import Launcher
from shark_tk.gen.operators import arguments
from shark_tk.gen.operators.registry import operator_of

if TYPE_CHECKING:
    from shark_tk.gen.kernels import Kernel

launch_untraced = torch.compiler.disable(
    Launcher.__call__, reason="a kernel is an operator only when its arrays are all tensors"
)


def call(kernel: Kernel, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    definition = kernel._definition
    values = kernel._in_order(args, kwargs) if kwargs or len(args) != kernel._positional else args
    if not arguments.are_tensors(definition, values):
        return launch_untraced(kernel, *args, **kwargs)
    pairs = zip(definition.passed, values, strict=True)
    values = tuple(x if parameter.scalar is None else _scalar(x) for parameter, x in pairs)
    encoded = list(arguments.encode(definition, values, _spell_const))
    if torch.is_grad_enabled():
        for position, value in enumerate(encoded):
            if isinstance(value, torch.Tensor) and value.requires_grad:
                encoded[position] = _uncached(value)
                break
    name = _operator_name(kernel, kernel._backward.formula())
    return getattr(torch.ops.shark_tk, name).default(*encoded)


@torch.compiler.assume_constant_result
def _operator_name(kernel: Kernel, formula: Formula | None) -> str:
    """`formula` is there to be guarded: a graph holds the backward that it was traced with."""
    return operator_of(kernel).name


@torch.compiler.allow_in_graph
def _uncached(tensor: torch.Tensor) -> torch.Tensor:
    """Keeps a graph out of AOTAutograd's disk cache, which takes none with a foreign function.

    That cache knows a backward by its forward alone. It would outlive an edit of the backward,
    and call operators that nothing in the new process has defined.
    """
    return tensor


def _scalar(value: Any) -> Any:
    """A float that varies goes as a tensor. As a number, each value would compile a new graph."""
    if isinstance(value, float):
        return value if has_static_value(value) else torch.ones((), dtype=torch.float64) * value
    return torch.as_tensor(value) if hasattr(value, "ndim") else value


def _spell_const(name: str, value: Any) -> Any:
    if type(value) is tuple:
        return arguments.spell_tuple([_spell_const(name, item) for item in value])
    if type(value) in (bool, int, float):
        return _spell_leaf(name, guard_scalar(value))
    if callable(value):
        id(value)  # guards the object, where two closures would pass for their one code
    return _spell_leaf(name, value)


@torch.compiler.assume_constant_result
def _spell_leaf(name: str, value: Any) -> str:
    return arguments.spell_const(name, value)
