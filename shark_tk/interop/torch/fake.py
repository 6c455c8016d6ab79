"""The fake implementation: a launch's checks and its outputs' shapes, on symbolic sizes.

It adds no guard, so one graph serves every size. The real launch checks each size as it comes.
"""

from __future__ import annotations

import itertools
import math
from collections.abc import Mapping, Sequence
from typing import Any

import sympy
import torch
from torch.fx.experimental.symbolic_shapes import statically_known_true

from shark_tk.errors import BadValueError
from shark_tk.interop.torch.private import example_of
from shark_tk.interop.torch.tensors import TO_NUMPY, TO_TORCH
from shark_tk.ir import symbolic
from shark_tk.ir.symbolic import Dim, Symbol
from shark_tk.jit.arguments import ArgumentSpec, describe_value
from shark_tk.jit.checks import check_launch
from shark_tk.jit.contexts import target_of
from shark_tk.jit.launcher import Constants, Launcher
from shark_tk.lang.buffer_types import DTypeVar
from shark_tk.lang.indexing import SIZE, IndexingContext, Solution, solve
from shark_tk.lang.signature import BufferParameter, Parameter, SymbolParameter
from shark_tk.runtime.arrays.device_arrays import ArraySpec
from shark_tk.runtime.devices.device import CPU

Size = Any  # an int or a SymInt
Arguments = Sequence[tuple[Parameter, Any]]


def fake_outputs(launcher: Launcher, values: Sequence[Any], context: Constants) -> list[Any]:
    signature = launcher.signature
    given = list(zip(signature.passed, values, strict=True))
    tensors = [(x, v) for x, v in given if isinstance(x, BufferParameter) and v is not None]
    _refuse_stray_meta({x.name: tensor for x, tensor in tensors})
    choices = _possible_constants(launcher, context)
    try:
        _check(launcher, [_describe(parameter, value) for parameter, value in given], choices)
    except _NoExampleError:  # only the ranks can be checked
        for x, tensor in tensors:
            IndexingContext().bind_shaped(x.name, x.type, [None] * tensor.ndim)
    settled = {s: n for s, n in choices[0].items() if all(x.get(s) == n for x in choices)}
    undecided = {sym for choice in choices for sym in choice} - settled.keys()
    sizes = _solved(given, settled)
    variables = {x.dtype: tensor.dtype for x, tensor in tensors}
    batches = {x.name: y.shape[: y.ndim - len(x.dims)] for x, y in tensors if x.is_batched}
    batch = _broadcast(list(batches.values()))
    outputs = []
    for x in signature.returned:
        own = list(batches[x.like]) if x.like in batches else batch
        shape = own * x.is_batched + [_extent(dim, sizes, undecided) for dim in x.dims]
        dtype = variables[x.dtype] if isinstance(x.dtype, DTypeVar) else TO_TORCH[x.dtype.numpy]
        outputs.append(tensors[0][1].new_empty(shape, dtype=dtype))
    return outputs


def _broadcast(shapes: Sequence[Sequence[Size]]) -> list[Size]:
    """The batch shape. PyTorch takes a symbolic size not to be 1, and guards on that itself."""
    columns = itertools.zip_longest(*map(reversed, shapes), fillvalue=1)
    kept = ([x for x in sizes if not statically_known_true(x == 1)] for sizes in columns)
    return [min(sizes, key=lambda x: not isinstance(x, int), default=1) for sizes in kept][::-1]


def _refuse_stray_meta(tensors: Mapping[str, torch.Tensor]) -> None:
    """Refuses a mix of meta and real tensors, for which PyTorch would compute nothing."""
    on_meta = [name for name, tensor in tensors.items() if tensor.is_meta]
    if 0 < len(on_meta) < len(tensors):
        raise BadValueError(f"`{on_meta[0]}` is on the device meta, but other tensors are not")


def _possible_constants(launcher: Launcher, context: Constants) -> list[Constants]:
    """Each set of constants that the launch might use, given its target and autotuning."""
    groups = dict.fromkeys([None, *(on for on, _ in launcher.bound)])
    return [launcher.constants(context, [x], config) for x in groups for config in launcher.configs]


def _check(launcher: Launcher, arguments: list[ArgumentSpec], choices: list[Constants]) -> None:
    """Runs a launch's checks on the example that is being traced. One choice must pass them."""
    errors = []
    for constants in choices:
        try:
            check_launch(launcher.definition, arguments, target_of(CPU), None, constants)
        except BadValueError as error:
            errors.append(error)
        else:
            return
    raise errors[0]


class _NoExampleError(Exception):
    """A size depends on data."""


def _example(size: Size) -> int:
    example = example_of(size) if isinstance(size, torch.SymInt) else size
    if example is None:
        raise _NoExampleError
    return int(example)


def _describe(parameter: Parameter, value: Any) -> ArgumentSpec:
    if isinstance(parameter, SymbolParameter):
        value = _example(value)
    if not isinstance(parameter, BufferParameter) or value is None:
        return describe_value(parameter, value)
    dtype = TO_NUMPY.get(value.dtype, value.dtype)
    return ArraySpec(dtype, tuple(map(_example, value.shape)), is_direct=True, is_writable=True)


def _solved(given: Arguments, constants: Constants) -> dict[Symbol, Size]:
    """The value of each symbol that the constants or the arguments' sizes determine."""
    sizes: dict[Symbol, Size] = dict(constants)
    dims: list[tuple[Dim, Size]] = []
    for parameter, value in given:
        if isinstance(parameter, SymbolParameter):
            dims.append((parameter.symbol, value))
        elif isinstance(parameter, BufferParameter) and value is not None:
            dims += zip(
                parameter.dims, value.shape[value.ndim - len(parameter.dims) :], strict=True
            )
    # Plain symbols first, and among them plain numbers, which give the simplest shapes.
    dims.sort(key=lambda pair: (not symbolic.is_symbol(pair[0]), not isinstance(pair[1], int)))

    def has_slope(solution: Solution) -> bool:
        slope = _evaluate(sympy.S(solution.slope).as_numer_denom()[0], sizes)
        return not (isinstance(slope, int) and slope == 0)

    declared = [dim for dim, _ in dims]
    while best := next(filter(has_slope, solve(declared, sizes)), None):
        sizes[best.symbol] = _evaluate(best.formula(), sizes | {SIZE: dims[best.position][1]})
    return sizes


def _extent(dim: Dim, sizes: Mapping[Symbol, Size], undecided: set[Symbol]) -> Size:
    missing = symbolic.symbols_in([dim]) - sizes.keys()
    if not missing:
        return _evaluate(dim, sizes)
    try:
        tracing = torch.library.get_ctx()
    except RuntimeError as error:
        names = " and ".join(map(str, symbolic.by_name(missing & undecided or missing)))
        raise BadValueError(
            f"an output has the dim `{symbolic.show(dim)}`, but {names} is not known until the "
            "launch. Give it one value with `kernel.bind`."
        ) from error
    return tracing.new_dynamic_size()  # where PyTorch allows none, this breaks the graph


def _evaluate(dim: Any, sizes: Mapping[Symbol, Size]) -> Size:
    if isinstance(dim, int) or dim.is_Integer:
        return int(dim)
    if dim.is_Symbol:
        return sizes[dim]
    numerator, denominator = dim.as_numer_denom()
    if denominator != 1:  # an exact division
        return _evaluate(numerator, sizes) // _evaluate(denominator, sizes)
    args = [_evaluate(arg, sizes) for arg in dim.args]
    if dim.is_Add:
        return sum(args[1:], args[0])
    if dim.is_Mul:
        return math.prod(args)
    if dim.is_Pow:
        return math.prod([args[0]] * args[1])
    if isinstance(dim, symbolic.Least | symbolic.Greatest):  # Python's would add a guard
        return (torch.sym_min if isinstance(dim, symbolic.Least) else torch.sym_max)(*args)
    if isinstance(dim, symbolic.CeilDiv) and dim.args[1].is_nonnegative:
        return (args[0] + args[1] - 1) // args[1]  # PyTorch can see that this is not negative
    return dim.compute(*args)
