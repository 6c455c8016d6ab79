"""`torch.func`: its `grad`, `vjp` and `vmap` do not reach an operator's own backward."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import torch
from torch.utils._pytree import tree_map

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
        return None, None, *ctx.gradient.backward(ctx, *grads, skipped=2)


def apply(overload: Any, gradient: Gradient, encoded: Sequence[Any]) -> Any:
    return _Call.apply(overload, gradient, *encoded)


def launch_each(overload: Any, info: Any, dims: Sequence[int | None], *encoded: Any) -> Any:
    """The rule for `vmap`: a launch for each item of the batch."""
    pairs = list(zip(encoded, dims, strict=False))
    if not info.batch_size:  # an item of zeros shows the outputs' shapes
        result = overload(*(x if dim is None else x.sum(dim, dtype=x.dtype) for x, dim in pairs))
        return tree_map(lambda x: x[None][:0], result), 0
    results = [
        overload(*(x if dim is None else x.select(dim, n) for x, dim in pairs))
        for n in range(info.batch_size)
    ]
    return tree_map(lambda *items: torch.stack(items), *results), 0
