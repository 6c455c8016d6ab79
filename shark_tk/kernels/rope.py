"""Rotary position embeddings."""

from typing import Any

import shark_tk.lang as tkl
from shark_tk.kernels.operation import (
    MISS,
    ShapeError,
    internal_kernel,
    needs_gradient,
    operation,
    require_broadcast,
    require_shape,
    shape_of,
    upcast,
)

T, U, V, W = map(tkl.DTypeVar, "TUVW")
H = tkl.sym.H


def rope(x: Any, cos: Any, sin: Any, *, interleaved: bool = False, out: Any = None) -> Any:
    """Turns each pair of features by its angle: a rotary position embedding.

    Args:
        x: An array of shape (..., D), with D even. The result has its shape and dtype.
        cos, sin: Those of the angles, each (..., D / 2). Their leading dims broadcast to `x`'s.
        interleaved: Whether the pairs are neighbours. By default feature j turns with j + D / 2, as
            in the `transformers` library's Llama.
        out: An array to write the result to, in place of a new one.

    Example:
        >>> kernels.rope(np.float32([1, 2, 3, 4]), np.float32([1, 0]), np.float32([0, 1]))
        array([ 1., -4.,  3.,  2.], dtype=float32)
    """
    interleaved = bool(interleaved)
    if (result := _rope.repeat((x, cos, sin, interleaved), out)) is not MISS:
        return result
    shape, angles = shape_of("x", x, 1), shape_of("cos", cos, 1)
    if shape[-1] != 2 * angles[-1]:
        raise ShapeError(f"`x` is {shape} and `cos` is {angles}, but each angle turns two features")
    require_shape("sin", sin, angles)
    require_broadcast("cos", angles, (*shape[:-1], angles[-1]))
    return _rope(x, cos, sin, interleaved, out=out, shape=shape)


def _halves(interleaved: Any) -> tuple[Any, Any]:
    """The subscripts of each pair's first feature, and of its second."""
    if interleaved:
        return 2 * tkl.arange(H), 2 * tkl.arange(H) + 1
    return tkl.s_[0:H], tkl.s_[H : 2 * H]


@operation("rope", 1)
def _rope(
    x: tkl.InputBuffer[..., 2 * H, T],
    cos: tkl.InputBuffer[..., H, U],
    sin: tkl.InputBuffer[..., H, V],
    interleaved: tkl.Const,
    out: tkl.OutputBuffer[..., 2 * H, T],
) -> None:
    first, second = _halves(interleaved)
    a, b, c, s = (upcast(y, x, cos, sin) for y in (x[first], x[second], cos[:], sin[:]))
    out[first], out[second] = a * c - b * s, a * s + b * c


@_rope.backward()
def _rope_gradient(inputs: Any, outputs: Any, grads: Any) -> Any:
    x, cos, sin, interleaved = inputs
    dx = _rope.allocating(*grads, cos, -sin, interleaved) if needs_gradient(x) else None
    if not (needs_gradient(cos) or needs_gradient(sin)):
        return dx, None, None
    return dx, *_angles_backward(x, cos, sin, *grads, interleaved)


@internal_kernel("rope_backward_angles", 1)
def _angles_backward(
    x: tkl.InputBuffer[..., 2 * H, T],
    cos: tkl.InputBuffer[..., H, U],
    sin: tkl.InputBuffer[..., H, V],
    dout: tkl.InputBuffer[..., 2 * H, W],
    interleaved: tkl.Const,
    dcos: tkl.OutputBuffer[..., H, U],
    dsin: tkl.OutputBuffer[..., H, V],
) -> None:
    first, second = _halves(interleaved)
    a, b, da, db = (
        upcast(y, x, cos, sin) for y in (x[first], x[second], dout[first], dout[second])
    )
    dcos[:], dsin[:] = da * a + db * b, db * a - da * b
