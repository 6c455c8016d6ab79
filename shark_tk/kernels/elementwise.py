"""Kernels that treat each element alone."""

import math
from typing import Any

import shark_tk.lang as tkl
from shark_tk.kernels.operation import (
    Operation,
    T,
    helper,
    operation,
    require_shape,
    reshaped,
    shape_of,
    surely,
    wide,
)

M, N, B = tkl.sym.M, tkl.sym.N, tkl.sym.B
_LONG_ROW = 512
_BLOCKS = {"cpu": {B: 4096}, "gpu": {B: 1024}}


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
    has_long_rows = len(shape) == 2 and surely(shape[1] >= _LONG_ROW)
    flat = shape if has_long_rows else (1, math.prod(shape))
    return kernel(reshaped(a, flat), reshaped(b, flat), out=out, shape=shape, flat=flat)


def _block() -> Any:
    n = tkl.program_id(0) * B
    return tkl.s_[tkl.program_id(1), n : n + B]


@operation("add", tkl.cdiv(N, B), M, **_BLOCKS)
def _add(
    a: tkl.InputBuffer[M, N, T], b: tkl.InputBuffer[M, N, T], out: tkl.OutputBuffer[M, N, T]
) -> None:
    here = _block()
    out[here] = a[here] + b[here]


@_add.backward()
def _add_gradient(inputs: Any, outputs: Any, grads: Any) -> Any:
    return grads[0], grads[0]


@operation("swiglu", tkl.cdiv(N, B), M, **_BLOCKS)
def _swiglu(
    gate: tkl.InputBuffer[M, N, T], up: tkl.InputBuffer[M, N, T], out: tkl.OutputBuffer[M, N, T]
) -> None:
    here = _block()
    x = wide(gate[here])
    out[here] = x * up[here] / (1 + tkl.exp(-x))


@helper("swiglu_backward", tkl.cdiv(N, B), M, **_BLOCKS)
def _swiglu_backward(
    gate: tkl.InputBuffer[M, N, T],
    up: tkl.InputBuffer[M, N, T],
    dout: tkl.InputBuffer[M, N, T],
    dgate: tkl.OutputBuffer[M, N, T],
    dup: tkl.OutputBuffer[M, N, T],
) -> None:
    here = _block()
    x = wide(gate[here])
    sigmoid = tkl.sigmoid(x)
    dgate[here] = sigmoid * (1 + x * (1 - sigmoid)) * up[here] * dout[here]
    dup[here] = sigmoid * x * dout[here]


@_swiglu.backward()
def _swiglu_gradient(inputs: Any, outputs: Any, grads: Any) -> Any:
    return _swiglu_backward(*inputs, *grads)


@helper("gelu_backward", tkl.cdiv(N, B), M, **_BLOCKS)
def gelu_backward(
    x: tkl.InputBuffer[M, N, T], dy: tkl.InputBuffer[M, N, T], dx: tkl.OutputBuffer[M, N, T]
) -> None:
    here = _block()
    z = wide(x[here])
    density = tkl.exp(-0.5 * z * z) * (1 / math.sqrt(2 * math.pi))
    dx[here] = (0.5 * (1 + tkl.erf(z * math.sqrt(0.5))) + z * density) * dy[here]
