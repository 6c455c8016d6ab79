"""Kernels that treat each element alone."""

import math
from typing import Any

import shark_tk.lang as tkl
from shark_tk.kernels.operation import (
    Operation,
    T,
    operation,
    require_shape,
    reshaped,
    shape_of,
    wide,
)

M, N, B = tkl.sym.M, tkl.sym.N, tkl.sym.B
_LONG_ROW = 512


def add(a: Any, b: Any, *, out: Any = None) -> Any:
    """`a + b`, for arrays of one shape."""
    return _on_pair(_add, a, b, out, "a", "b")


def swiglu(gate: Any, up: Any, *, out: Any = None) -> Any:
    """`gate * sigmoid(gate) * up`, for arrays of one shape."""
    return _on_pair(_swiglu, gate, up, out, "gate", "up")


def _on_pair(kernel: Operation, a: Any, b: Any, out: Any, *names: str) -> Any:
    shape = shape_of(names[0], a)
    require_shape(names[1], b, shape)
    # Long rows are taken as they are, which spares the reshapes. Anything else is one row.
    flat = shape if len(shape) == 2 and shape[1] >= _LONG_ROW else (1, math.prod(shape))
    return kernel(reshaped(a, flat), reshaped(b, flat), out=out, shape=shape, flat=flat)


def _block() -> Any:
    n = tkl.program_id(0) * B
    return tkl.s_[tkl.program_id(1), n : n + B]


@operation(tkl.cdiv(N, B), M, constants={B: 4096})
def _add(
    a: tkl.InputBuffer[M, N, T], b: tkl.InputBuffer[M, N, T], out: tkl.OutputBuffer[M, N, T]
) -> None:
    here = _block()
    out[here] = a[here] + b[here]


@operation(tkl.cdiv(N, B), M, constants={B: 4096})
def _swiglu(
    gate: tkl.InputBuffer[M, N, T], up: tkl.InputBuffer[M, N, T], out: tkl.OutputBuffer[M, N, T]
) -> None:
    here = _block()
    x = wide(gate[here])
    out[here] = x * up[here] / (1 + tkl.exp(-x))
