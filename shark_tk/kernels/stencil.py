"""The five-point stencil."""

from typing import Any

import shark_tk.lang as tkl
from shark_tk.kernels.operation import MISS, Operation, operation, shape_of, upcast
from shark_tk.kernels.promotion import operator_name, own_variant, variant_dtypes

T = tkl.DTypeVar("T")
M, N = tkl.sym.M, tkl.sym.N


def stencil(x: Any, centre: float = -4.0, neighbour: float = 1.0, *, out: Any = None) -> Any:
    """The five-point stencil of a matrix that has zeros beyond its edges.

    Args:
        x: A matrix.
        centre: The weight of each element itself.
        neighbour: The weight of each of its four neighbours.
        out: An array to write the result to, in place of a new one.

    Example:
        >>> kernels.stencil(np.float32([[0, 1, 0]]))
        array([[ 1., -4.,  1.]], dtype=float32)
    """
    if (result := _STENCIL[None].repeat((x, centre, neighbour), out)) is not MISS:
        return result
    shape = shape_of("x", x)
    return _STENCIL[own_variant(x)](x, centre, neighbour, out=out, shape=shape)


def _stencil(variant: str | None) -> Operation:
    _, scalar = variant_dtypes(variant)

    @operation(operator_name("stencil", variant), M)
    def _stencil(
        x: tkl.InputBuffer[M, N, T],
        centre: scalar,
        neighbour: scalar,
        out: tkl.OutputBuffer[M, N, T],
    ) -> None:
        i = tkl.program_id(0)

        def row(down: int, right: int) -> Any:
            return upcast(tkl.load(x, (i + down, right), (N,)))

        around = row(-1, 0) + row(1, 0) + row(0, -1) + row(0, 1)
        out[i, :] = centre * row(0, 0) + neighbour * around

    _stencil.backward()(_stencil_gradient)
    return _stencil


def _stencil_gradient(inputs: Any, outputs: Any, grads: Any) -> Any:
    return stencil(*grads, *inputs[1:])  # it is symmetric


_STENCIL = {x: _stencil(x) for x in (None, "float64")}
