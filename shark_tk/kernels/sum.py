"""Sums. A long one takes two launches: many programs sum a part each, and then one sums those.

Atomics would spare a launch, but their order changes from run to run, and not all GPUs have them.
"""

import math
from typing import Any

import shark_tk as tk
import shark_tk.lang as tkl
from shark_tk.interop.torch import is_traced
from shark_tk.kernels.operation import (
    MISS,
    internal_kernel,
    is_contiguous,
    is_statically_true,
    named,
    operation,
    repeat,
    shape_of,
    upcast,
)
from shark_tk.kernels.promotion import operator_name, own_variant, variant_dtypes

T, U = map(tkl.DTypeVar, "TU")
M, N, BN = tkl.sym.M, tkl.sym.N, tkl.sym.BN
# These size the outputs, so they are the same on every target.
_ELEMENTS, ROWS = 16384, 64
# Up to these sizes one program sums everything, sooner than a second launch would start.
_SHORT, _FEW_ROWS = 1 << 17, 128
_LONG_ROW = 512  # rows this long are summed as quickly as one joined row


def sum(x: Any, *, out: Any = None) -> Any:
    """The sum of all elements, as an f32 array of rank 0. It is the same on every run.

    Args:
        x: An array of any shape.
        out: An array to write the result to, in place of a new one.

    Example:
        >>> kernels.sum(np.ones((2, 3), np.float16))
        array(6., dtype=float32)
    """
    if (result := _sum_matrix.repeat((x,), out)) is not MISS:
        return result
    if (parts := repeat(_BLOCK_SUMS["f32"], x)) is not MISS:
        return _total_of_blocks(parts, out)
    shape, dtype = shape_of("x", x), "f64" if own_variant(x) == "float64" else "f32"
    size = math.prod(shape)
    if (
        len(shape) == 2
        and is_statically_true(size <= _SHORT)
        and is_statically_true(shape[0] <= _FEW_ROWS)
    ):
        return _sum_matrix(x, out=out, shape=())
    # A reshape would cost a long sum a tenth of its time, since the sum empties the caches.
    if len(shape) == 2 and is_statically_true(shape[1] >= _LONG_ROW):
        return _total_of_blocks(_BLOCK_SUMS[dtype](x), out)
    # In a graph, joining the blocks would put a guard on their number.
    if len(shape) > 1 and type(size) is int and not is_traced() and not is_contiguous(x):
        return _total_of_blocks(_BLOCK_SUMS[dtype](x), out)
    flat = x if len(shape) == 1 else x.reshape(size)
    if is_statically_true(size <= _SHORT):
        return _sum_vector(flat, out=out, shape=())
    return _sum_parts(_PARTIAL_SUMS[dtype](flat), out=out, shape=())


def _total_of_blocks(parts: Any, out: Any) -> Any:
    if (result := _sum_blocks.repeat((parts,), out)) is not MISS:
        return result
    if len(parts.shape) == 2:
        return _sum_blocks(parts, out=out, shape=())
    return _sum_parts(parts.reshape(math.prod(parts.shape)), out=out, shape=())


@operation("sum_matrix", 1)
def _sum_matrix(x: tkl.InputBuffer[M, N, T], out: tkl.OutputBuffer[tkl.f32]) -> None:
    out[...] = tkl.sum(upcast(x[:, :]))


@operation("sum_vector", 1)
def _sum_vector(x: tkl.InputBuffer[N, T], out: tkl.OutputBuffer[tkl.f32]) -> None:
    out[...] = tkl.sum(upcast(x[:]))


def _block_sums(dtype: Any) -> Any:
    grid = tkl.cdiv(M, ROWS), tkl.cdiv(N, _ELEMENTS)

    @tk.gen.kernel(*grid)
    def block_sums(
        x: tkl.InputBuffer[..., M, N, T], out: tkl.OutputBuffer[..., *grid, dtype]
    ) -> None:
        """The parts of a matrix whose rows are not joined."""
        i, j = tkl.program_id(0), tkl.program_id(1)
        rows = tkl.s_[i * ROWS : tkl.minimum(i * ROWS + ROWS, M)]
        columns = tkl.s_[j * _ELEMENTS : tkl.minimum(j * _ELEMENTS + _ELEMENTS, N)]
        out[i, j] = tkl.sum(upcast(x[rows, columns]))

    block_sums.register_backward(_blocks_gradient, keep_outputs=False)
    return named(block_sums, f"block_sums_{dtype}")


def _blocks_gradient(inputs: Any, outputs: Any, grads: Any) -> Any:
    """The blocks of one matrix all have the same gradient."""
    return grads[0][..., :1, :1].to(inputs[0].dtype).expand_as(inputs[0])


def _parts_kernel(dtype: Any) -> Any:
    @tk.gen.kernel(tkl.cdiv(N, _ELEMENTS))
    def partial_sums(
        x: tkl.InputBuffer[N, T], out: tkl.OutputBuffer[tkl.cdiv(N, _ELEMENTS), dtype]
    ) -> None:
        i = tkl.program_id(0)
        out[i] = tkl.sum(upcast(tkl.load(x, (i * _ELEMENTS,), (_ELEMENTS,))))

    partial_sums.register_backward(_parts_gradient, keep_outputs=False)
    return named(partial_sums, f"partial_sums_{dtype}")


def _parts_gradient(inputs: Any, outputs: Any, grads: Any) -> Any:
    """Every part has the same gradient, since `_sum_parts` is all that reads them."""
    return grads[0][:1].sum().to(inputs[0].dtype).expand_as(inputs[0])


_PARTIAL_SUMS = {x.name: _parts_kernel(x) for x in (tkl.f32, tkl.f64)}
_BLOCK_SUMS = {x.name: _block_sums(x) for x in (tkl.f32, tkl.f64)}


@operation("sum_parts", 1)
def _sum_parts(parts: tkl.InputBuffer[N, T], out: tkl.OutputBuffer[tkl.f32]) -> None:
    out[...] = tkl.sum(parts[:])


# `_sum_matrix` would do, but would then repeat for a caller's matrix that it should not take.
@operation("sum_blocks", 1)
def _sum_blocks(parts: tkl.InputBuffer[M, N, T], out: tkl.OutputBuffer[tkl.f32]) -> None:
    out[...] = tkl.sum(parts[:, :])


@_sum_blocks.backward()
@_sum_matrix.backward()
@_sum_vector.backward()
@_sum_parts.backward()
def _total_gradient(inputs: Any, outputs: Any, grads: Any) -> Any:
    return grads[0].expand_as(inputs[0])


def column_sums(x: Any, factors: Any = None) -> Any:
    """The sums down the columns of `x * factors`, in f32 or f64: the gradient of a vector."""
    return sum_column_parts(_COLUMN_PARTS[own_variant(x)](x, factors))


def _column_parts(variant: str | None) -> Any:
    (_, dtype), grid = variant_dtypes(variant), (tkl.cdiv(N, BN), tkl.cdiv(M, ROWS))

    @internal_kernel(operator_name("column_parts", variant), *grid, cpu={BN: 128}, gpu={BN: 256})
    def _column_parts(
        x: tkl.InputBuffer[M, N, T],
        factors: tkl.InputBuffer[M, N, U] | None,
        parts: tkl.OutputBuffer[tkl.cdiv(M, ROWS), N, dtype],
    ) -> None:
        n, part = tkl.program_id(0) * BN, tkl.program_id(1)
        terms = upcast(tkl.load(x, (part * ROWS, n), (ROWS, BN)))
        if factors is not None:
            terms = terms * tkl.load(factors, (part * ROWS, n), (ROWS, BN))
        parts[part, n : n + BN] = tkl.sum(terms, axis=0)

    return _column_parts


_COLUMN_PARTS = {x: _column_parts(x) for x in (None, "float64")}


@internal_kernel("sum_column_parts", tkl.cdiv(N, BN), cpu={BN: 128}, gpu={BN: 64})
def sum_column_parts(parts: tkl.InputBuffer[M, N, T], out: tkl.OutputBuffer[N, T]) -> None:
    n = tkl.program_id(0) * BN
    out[n : n + BN] = tkl.sum(parts[:, n : n + BN], axis=0)


@internal_kernel("sum_column_pairs", tkl.cdiv(N, BN), cpu={BN: 128}, gpu={BN: 64})
def sum_column_pairs(
    a: tkl.InputBuffer[M, N, T],
    b: tkl.InputBuffer[M, N, T],
    a_sums: tkl.OutputBuffer[N, T],
    b_sums: tkl.OutputBuffer[N, T],
) -> None:
    n = tkl.program_id(0) * BN
    for parts, out in (a, a_sums), (b, b_sums):
        out[n : n + BN] = tkl.sum(parts[:, n : n + BN], axis=0)
