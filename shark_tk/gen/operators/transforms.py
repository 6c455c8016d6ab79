"""`torch.func`: its `grad`, `vjp` and `vmap` do not reach an operator's own backward."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import torch
from torch.overrides import BaseTorchFunctionMode

from shark_tk.gen.operators.gradients import Gradient


class _Call(torch.autograd.Function):
    generate_vmap_rule = True

    @staticmethod
    def forward(overload: Any, gradient: Gradient, *encoded: Any) -> Any:
        return overload(*encoded)

    @staticmethod
    def setup_context(ctx: Any, inputs: tuple[Any, ...], output: Any) -> None:
        ctx.gradient = inputs[1]
        ctx.gradient.setup_context(ctx, inputs[2:], output)

    @staticmethod
    def backward(ctx: Any, *grads: Any) -> tuple[Any, ...]:
        # After `vjp` has returned, saved tensors are wrappers that only an operator can open. Any
        # mode sends launches through their operators.
        with BaseTorchFunctionMode():
            return None, None, *ctx.gradient.backward(ctx, *grads, skipped=2)


def apply(overload: Any, gradient: Gradient, encoded: Sequence[Any]) -> Any:
    return _Call.apply(overload, gradient, *encoded)


def launch_each(overload: Any, info: Any, dims: Sequence[int | None], *encoded: Any) -> Any:
    """The rule for `vmap`: a launch for each item of the batch."""
    pairs = list(zip(encoded, dims, strict=False))
    results = [
        overload(*(x if dim is None else x.select(dim, n) for x, dim in pairs))
        for n in range(info.batch_size)
    ]
    if isinstance(results[0], tuple):
        return tuple(map(torch.stack, zip(*results, strict=True))), (0,) * len(results[0])
    return torch.stack(results), 0
