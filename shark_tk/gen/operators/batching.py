"""The rule for `torch.vmap`: a launch for each item of the batch.

Autograd records each launch on the tensors inside the batch, whose `requires_grad` is true to
them. That of a batched tensor is always False.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import torch

from shark_tk.errors import BadValueError
from shark_tk.gen.definition import Definition
from shark_tk.interop import torch_private
from shark_tk.ir.core import Role

Dims = Sequence[int | None]


def launch_each(
    definition: Definition, overload: Any, info: Any, dims: Dims, *encoded: Any
) -> tuple[Any, int | None]:
    pairs = list(zip(encoded, dims, strict=False))
    for parameter, (value, dim) in zip(definition.passed, pairs, strict=False):
        if parameter.role not in (None, Role.INPUT) and value is not None and dim is None:
            raise BadValueError(
                f"`{definition.function.__name__}` writes to `{parameter.name}`, which is not "
                "batched, so every item of the `vmap` would write to the same array"
            )
    count = int(info.batch_size)
    if count:
        columns = [[x] * count if dim is None else _items(x, dim) for x, dim in pairs]
        results = [_outputs(overload(*item)) for item in zip(*columns, strict=True)]
        stacked = [torch.stack(items) for items in zip(*results, strict=True)]
    else:
        stacked = _of_empty_batch(overload, pairs)
    return (stacked[0] if len(stacked) == 1 else tuple(stacked), 0) if stacked else (None, None)


def _items(batch: torch.Tensor, dim: int) -> Sequence[torch.Tensor]:
    """`unbind` has the cheaper backward, but a graph must not use it.

    A graph saves those items beside their batch, and Inductor's backward then overwrites the batch
    while it still needs them. What `select` gives is taken from the batch again.
    """
    if torch_private.dispatch_modes():
        return [batch.select(dim, n) for n in range(batch.shape[dim])]
    return batch.unbind(dim)


def _outputs(result: Any) -> tuple[torch.Tensor, ...]:
    return (result,) if isinstance(result, torch.Tensor) else result or ()


def _of_empty_batch(overload: Any, pairs: list[tuple[Any, int | None]]) -> list[torch.Tensor]:
    """An item of zeros shows the outputs' shapes. Its gradient could be NaN, so it has none."""
    item = [x if dim is None else x.sum(dim, dtype=x.dtype) for x, dim in pairs]
    shown = _outputs(overload(*(x.detach() if torch.is_tensor(x) else x for x in item)))
    # A sum of no elements joins each input to the outputs, and gives it a gradient of zeros.
    floats = [x for x, _ in pairs if torch.is_tensor(x) and x.is_floating_point()]
    zero = sum(x[None][:0].float().sum() for x in floats)
    outputs = [y[None][:0] for y in shown]
    return [(y.float() + zero).to(y.dtype) if y.is_floating_point() else y for y in outputs]
