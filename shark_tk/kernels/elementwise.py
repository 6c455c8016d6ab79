"""Kernels that treat each element alone."""

import math
from typing import Any

import shark_tk.lang as tkl
from shark_tk.kernels import promotion
from shark_tk.kernels.operation import (
    MISS,
    DTypeError,
    Operation,
    internal_kernel,
    operation,
    require_shape,
    shape_of,
    upcast,
)

T, U, V = map(tkl.DTypeVar, "TUV")


def add(a: Any, b: Any, *, out: Any = None) -> Any:
    """`a + b`, for arrays of one shape.

    Args:
        a, b: Arrays of floats or integers. Their dtypes may differ.
        out: An array to write the result to, in place of a new one.

    Example:
        >>> kernels.add(np.float32([1, 2]), np.float32([10, 20]))
        array([11., 22.], dtype=float32)
    """
    if (result := _ADD[None].repeat((a, b), out)) is not MISS:
        return result
    return _on_pair(_ADD, a, b, out, "a", "b")


def swiglu(gate: Any, up: Any, *, out: Any = None) -> Any:
    """`gate * sigmoid(gate) * up`, for arrays of one shape.

    Args:
        gate: The array that goes through SiLU.
        up: The array that scales it.
        out: An array to write the result to, in place of a new one.

    Example:
        >>> kernels.swiglu(np.float32([0, 20]), np.float32([3, 2]))
        array([ 0., 40.], dtype=float32)
    """
    if (result := _SWIGLU[None].repeat((gate, up), out)) is not MISS:
        return result
    return _on_pair(_SWIGLU, gate, up, out, "gate", "up")


def _on_pair(kernels: dict[str | None, Operation], a: Any, b: Any, out: Any, *names: str) -> Any:
    shape = shape_of(names[0], a)
    require_shape(names[1], b, shape)
    kernel = kernels[None]
    if promotion.dtypes_differ(a, b) or promotion.dtypes_differ(a, out):
        # `swiglu` has no variants for integers, and its kernel goes on to refuse them.
        kernel = kernels.get(_result_dtype(a, b, out), kernel)
    return kernel(a, b, out=out, shape=shape)


def _result_dtype(a: Any, b: Any, out: Any) -> str:
    """As in PyTorch, an elementwise result is converted to the dtype of `out`."""
    dtype = promotion.promoted(a, b) if promotion.dtypes_differ(a, b) else promotion.dtype_name(a)
    wanted = promotion.dtype_name(out) or dtype
    if wanted != dtype and not promotion.can_cast(dtype, wanted):
        raise DTypeError(f"`out` has dtype {wanted}, which cannot hold a result of {dtype}")
    return wanted


def _add(variant: str | None) -> Operation:
    result, _ = promotion.variant_dtypes(variant)

    @operation(promotion.operator_name("add", variant), 1)
    def _add(
        a: tkl.InputBuffer[..., T],
        b: tkl.InputBuffer[..., U],
        out: tkl.OutputBuffer[..., result],
    ) -> None:
        out[()] = a[()] + b[()]

    _add.backward()(lambda inputs, outputs, grads: (grads[0], grads[0]))
    return _add


def _swiglu(variant: str | None) -> Operation:
    result, _ = promotion.variant_dtypes(variant)

    @operation(promotion.operator_name("swiglu", variant), 1)
    def _swiglu(
        gate: tkl.InputBuffer[..., T],
        up: tkl.InputBuffer[..., U],
        out: tkl.OutputBuffer[..., result],
    ) -> None:
        x = upcast(gate[()], up)
        out[()] = x / (1 + tkl.exp(-x)) * up[()]  # `x * up` could overflow

    _swiglu.backward()(lambda inputs, outputs, grads: _swiglu_backward(*inputs, *grads))
    return _swiglu


@internal_kernel("swiglu_backward", 1)
def _swiglu_backward(
    gate: tkl.InputBuffer[..., T],
    up: tkl.InputBuffer[..., U],
    dout: tkl.InputBuffer[..., V],
    dgate: tkl.OutputBuffer[..., T],
    dup: tkl.OutputBuffer[..., U],
) -> None:
    x, grad = upcast(gate[()], up), upcast(dout[()])
    sigmoid = tkl.sigmoid(x)
    slope, both = sigmoid * (1 + x * (1 - sigmoid)), up[()] * grad
    # The slope is at most 1.1, so it goes last, unless the other two overflow without it.
    dgate[()] = tkl.where(abs(both) < math.inf, slope * both, slope * up[()] * grad)
    dup[()] = sigmoid * x * grad


def gelu_of(x: Any) -> Any:
    return 0.5 * x * (1 + tkl.erf(x * math.sqrt(0.5)))


@internal_kernel("gelu_backward", 1)
def gelu_backward(
    x: tkl.InputBuffer[..., T], dy: tkl.InputBuffer[..., U], dx: tkl.OutputBuffer[..., T]
) -> None:
    z = upcast(x[()])
    density = tkl.exp(-0.5 * z * z) * (1 / math.sqrt(2 * math.pi))
    dx[()] = (0.5 * (1 + tkl.erf(z * math.sqrt(0.5))) + z * density) * dy[()]


_ADD = {x: _add(x) for x in (None, *promotion.FLOATS, *promotion.INTEGERS)}
_SWIGLU = {x: _swiglu(x) for x in (None, *promotion.FLOATS)}
