"""`torch.vmap` of a kernel as one launch."""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch

from shark_tk.errors import BadTypeError, BadValueError
from shark_tk.interop.torch import autograd, private
from shark_tk.interop.torch.tensors import TO_TORCH
from shark_tk.jit.contexts import DebugLaunchContext, entered
from shark_tk.jit.derivatives import one_per_input
from shark_tk.jit.launcher import Formula, Launcher
from shark_tk.jit.mapping import mapped_definition
from shark_tk.lang.buffer_types import DTypeVar
from shark_tk.lang.signature import BufferParameter, ScalarParameter, Signature

Dims = Sequence[int | None]  # where each value has the mapped dim, if it does
Outputs = list[tuple[torch.Tensor, int]]  # each with its mapped dim


class _Plan(NamedTuple):
    launcher: Launcher
    # For each mapped value: its position, its mapped dim, where that must go, and how many dims of
    # size one must follow it.
    moves: list[tuple[int, int, int, int]]
    output_dims: list[int]


def map_launch(
    launcher: Launcher, values: Sequence[Any], dims: Dims, call: autograd.Caller
) -> Outputs | None:
    """None if the items must be launched in turn, which also gives any error in an item's terms."""
    ranks = tuple([x.ndim if isinstance(x, torch.Tensor) else None for x in values])
    plan = _plan(launcher, launcher.backward.formula(), ranks, tuple(dims))
    if plan is None or (plan.launcher is not launcher.unchecked and not _may_derive()):
        return None
    passed, moved = launcher.signature.passed, list(values)
    for position, dim, place, padding in plan.moves:
        value = values[position] if dim == place else values[position].movedim(dim, place)
        if padding:
            value = value[(slice(None), *[None] * padding)]
        elif isinstance(scalar := passed[position], ScalarParameter):
            value = _as_vector(scalar, value, passed, values)
            if value is None:
                return None
        moved[position] = value
    try:
        return list(zip(as_tuple(call(plan.launcher, moved)), plan.output_dims, strict=True))
    except (BadTypeError, BadValueError):
        return None


def as_tuple(result: Any) -> tuple[torch.Tensor, ...]:
    return (result,) if isinstance(result, torch.Tensor) else result or ()


def _may_derive() -> bool:
    """A derived kernel has no Python to debug, and no name that a saved program could keep.

    Its backward takes items of its inputs, which lose `requires_grad` once `torch.func.vjp` ends.
    """
    is_debugged = isinstance(entered.get().context, DebugLaunchContext)
    return not (is_debugged or private.is_exporting() or private.is_under_grad_transform())


@functools.lru_cache(maxsize=256)
def _plan(
    launcher: Launcher,
    formula: Formula | None,
    ranks: tuple[int | None, ...],
    dims: tuple[int | None, ...],
) -> _Plan | None:
    """The mapped dim becomes the first of the kernel's own batch dims, or else a derived one's."""
    signature, mapped = launcher.signature, {}
    batch_ranks: dict[str | None, int] = {}
    for position, (x, rank, dim) in enumerate(zip(signature.passed, ranks, dims, strict=True)):
        if rank is None:
            continue
        if dim is not None:
            mapped[x.name] = position, dim
        elif x in signature.mutated:
            raise BadValueError(
                f"`{signature.name}` writes to `{x.name}`, which is not "
                "batched, so every item of the `vmap` would write to the same array"
            )
        batch_ranks[x.name] = rank - (dim is not None) - len(getattr(x, "dims", ()))
    if any(rank < 0 or (rank and x not in signature.batched) for x, rank in batch_ranks.items()):
        return None
    batch_rank = max(batch_ranks.values())
    is_backward = any(x.like for x in signature.returned)  # it would sum over a batch dim
    names = [*mapped, *(x.name for x in signature.allocated)]
    if not is_backward and set(signature.batched).issuperset(names):
        moves = [(*where, 0, batch_rank - batch_ranks[name]) for name, where in mapped.items()]
        return _Plan(launcher.unchecked, moves, [0] * len(signature.returned))
    if not launcher.definition.can_compile:
        return None
    moves = [(*where, batch_ranks[name], 0) for name, where in mapped.items()]
    output_dims = [batch_ranks.get(x.like, batch_rank) * x.is_batched for x in signature.returned]
    return _Plan(_mapped(launcher, tuple(mapped), formula), moves, output_dims)


def _place(parameter: Any, tensor: torch.Tensor) -> int:
    """Where the derived kernel has the mapped dim of one of the original's parameters."""
    return tensor.ndim - 1 - len(getattr(parameter, "dims", ()))


def _as_vector(
    scalar: ScalarParameter, items: torch.Tensor, passed: Sequence[Any], values: Sequence[Any]
) -> Any:
    """A scalar's values in its dtype, beside the arrays. None if each one needs checking."""
    arrays = [
        (x, y)
        for x, y in zip(passed, values, strict=True)
        if isinstance(x, BufferParameter) and y is not None
    ]
    if isinstance(scalar.dtype, DTypeVar):
        dtype = next((y.dtype for x, y in arrays if x.dtype == scalar.dtype), None)
    else:
        dtype = TO_TORCH.get(scalar.dtype.numpy)
    is_exact = items.dtype is dtype or (
        dtype in (torch.float32, torch.float64) and items.is_floating_point()
    )
    if not is_exact or items.requires_grad:
        return None
    return items.to(arrays[0][1].device, dtype)


@functools.lru_cache(maxsize=256)
def _mapped(launcher: Launcher, names: tuple[str, ...], formula: Formula | None) -> Launcher:
    derived = launcher.derived(mapped_definition(launcher.definition, names), launcher.bound)
    derived.name = launcher.name
    if formula:
        function = functools.partial(_mapped_gradients, launcher.signature, names, formula)
        derived.backward.own = Formula(function, formula.keeps_outputs)
    return derived


def _mapped_gradients(
    signature: Signature,
    names: tuple[str, ...],
    formula: Formula,
    inputs: Any,
    outputs: Any,
    grads: Any,
) -> list[Any]:
    """Calls the formula for each item. Under `vmap` it could not tell which inputs need one."""
    size = grads[0].shape[_place(signature.returned[0], grads[0])]

    def items(parameters: Any, values: Any, is_mapped: Callable[[Any], bool]) -> Any:
        with torch.enable_grad():
            columns = [
                [y.select(_place(x, y), n) for n in range(size)]
                if is_mapped(x) and y is not None
                else [y] * size
                for x, y in zip(parameters, values, strict=True)
            ]
        return zip(*columns, strict=True)

    calls = (
        items(signature.passed, inputs, lambda x: x.name in names),
        *(items(signature.returned, values, lambda _: True) for values in (outputs, grads)),
    )
    found = [one_per_input(signature, formula.function(*x)) for x in zip(*calls, strict=True)]
    gradients = []
    for parameter, parts in zip(signature.passed, zip(*found, strict=True), strict=True):
        known = [x for x in parts if x is not None]
        if not known or not all(map(torch.is_tensor, known)):
            gradients.append(next(iter(known), None))
        elif parameter.name in names:
            filled = [torch.zeros_like(known[0]) if x is None else x for x in parts]
            gradients.append(torch.stack(filled, -1 - len(getattr(parameter, "dims", ()))))
        else:
            gradients.append(sum(known[1:], known[0]))
    return gradients
