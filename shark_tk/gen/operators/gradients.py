"""Joins autograd to the function that `register_backward` was given."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import torch
from torch.autograd import forward_ad

from shark_tk.errors import BadTypeError, BadValueError, Error
from shark_tk.gen.backward import Formula
from shark_tk.gen.definition import Definition
from shark_tk.gen.operators import context
from shark_tk.gen.operators.arguments import Decoder


class GradientError(Error, RuntimeError):
    """A gradient was asked for, and there is none to give."""


# An operator, so that a compiled graph raises when its backward runs and not when it is traced.
_LIBRARY = torch.library.Library("shark_tk", "FRAGMENT")
_LIBRARY.define("missing_gradient(Tensor[] grads, Tensor like, str problem) -> Tensor")


def _raise_missing(grads: Sequence[Any], like: Any, problem: str) -> None:
    raise GradientError(problem)


_LIBRARY.impl("missing_gradient", _raise_missing, "CompositeExplicitAutograd")
torch.library.register_fake(
    "shark_tk::missing_gradient", lambda grads, like, problem: torch.empty_like(like), lib=_LIBRARY
)


class Gradient:
    """The two halves of an autograd function, for an operator that mutates nothing."""

    def __init__(self, definition: Definition, formula: Formula | None, decoder: Decoder) -> None:
        self._name, self._passed = definition.function.__name__, definition.passed
        self._formula, self._decoder = formula, decoder

    def setup_context(self, ctx: Any, inputs: Sequence[Any], output: Any) -> None:
        values, ctx.constants = self._decoder.decode(inputs)
        outputs = output if isinstance(output, tuple) else (output,)
        is_kept = self._formula is not None and self._formula.keeps_outputs
        ctx.values = [None if isinstance(x, torch.Tensor) else x for x in values]
        tensors = [x if isinstance(x, torch.Tensor) else None for x in values]
        ctx.save_for_backward(*tensors, *(x if is_kept else None for x in outputs))

    def backward(self, ctx: Any, *grads: Any, skipped: int = 0) -> tuple[Any, ...]:
        """The autograd function has `skipped` inputs of its own, ahead of the operator's."""
        needed = ctx.needs_input_grad[skipped:]
        saved, count = ctx.saved_tensors, self._decoder.count
        inputs = tuple(x if t is None else t for x, t in zip(ctx.values, saved, strict=False))
        gradients: Sequence[Any] = [None] * count
        if self._formula:
            with context.applied(ctx.constants):
                returned = self._formula.function(inputs, tuple(saved[count:]), grads)
            gradients = self._one_per_input(returned)
        results = [None] * len(needed)
        for position, (value, gradient) in enumerate(zip(inputs, gradients, strict=True)):
            slot = self._decoder.stand_ins.get(position, position)
            if slot < len(results) and needed[slot]:
                results[slot] = self._checked(position, value, gradient, grads)
        return tuple(results)

    def _one_per_input(self, returned: Any) -> Sequence[Any]:
        gradients = returned if isinstance(returned, tuple | list) else [returned]
        if len(gradients) == len(self._passed):
            return gradients
        buffers = [x.name for x in self._passed if x.buffer]
        if len(gradients) != len(buffers):
            names = ", ".join(x.name for x in self._passed)
            raise BadValueError(
                f"the backward of `{self._name}` must return a gradient or None for each input "
                f"({names}), but returned {len(gradients)}"
            )
        by_name = dict(zip(buffers, gradients, strict=True))
        return [by_name.get(x.name) for x in self._passed]

    def _checked(self, position: int, value: Any, gradient: Any, grads: Sequence[Any]) -> Any:
        parameter = self._passed[position]
        if self._formula is None:
            problem = (
                f"`{self._name}` has no backward, so `{parameter.name}` cannot get a gradient. "
                "Give the kernel one with `register_backward`, or detach the tensor."
            )
        elif gradient is None and parameter.scalar:
            # A formula's author expects a number there, so None does not mean zero.
            problem = (
                f"the scalar `{parameter.name}` requires grad, but the backward of `{self._name}` "
                "gives it none. Detach it."
            )
        elif gradient is None:
            return None
        else:
            what = f"the gradient that the backward of `{self._name}` gives `{parameter.name}`"
            if not isinstance(gradient, torch.Tensor):
                raise BadTypeError(f"{what} must be a tensor, but is a {type(gradient).__name__}")
            if gradient.shape != value.shape:  # autograd would silently sum over extra dims
                shapes = f"{tuple(value.shape)}, but has {tuple(gradient.shape)}"
                raise BadValueError(f"{what} must have shape {shapes}")
            return gradient
        given = [x.detach() for x in grads if x is not None]
        return torch.ops.shark_tk.missing_gradient(given, value.detach(), problem)


def refuse_gradients(definition: Definition, values: Sequence[Any]) -> None:
    """For a kernel that writes to its arguments."""
    if not torch.is_grad_enabled():
        return
    for parameter, value in zip(definition.passed, values, strict=True):
        if isinstance(value, torch.Tensor) and value.requires_grad:
            raise BadValueError(
                f"`{parameter.name}` requires grad, but `{definition.function.__name__}` writes to "
                "its arguments, so it has no backward and would drop the gradient. Use "
                "@tk.gen.kernel with `register_backward`, detach the tensor, or launch under "
                "`torch.no_grad()`."
            )


def refuse_tangents(definition: Definition, values: Sequence[Any]) -> None:
    """PyTorch takes an operator with no forward-mode rule to give zeros."""
    if forward_ad._current_level < 0:
        return
    for parameter, value in zip(definition.passed, values, strict=True):
        if isinstance(value, torch.Tensor) and forward_ad.unpack_dual(value).tangent is not None:
            raise GradientError(
                f"`{parameter.name}` has a forward-mode tangent, which "
                f"`{definition.function.__name__}` would drop. Kernels have reverse mode only."
            )
