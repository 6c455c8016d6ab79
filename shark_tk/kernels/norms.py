"""LayerNorm and RMSNorm of the last dim, with a program for each row.

A typical row needs just its mean and variance. Those show whether it is typical, so only a row that
is huge, tiny or far from zero pays for the extra passes that such a row needs.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

import shark_tk.lang as tkl
from shark_tk.kernels.operation import (
    MISS,
    Operation,
    as_matrix,
    internal_kernel,
    needs_gradient,
    operation,
    require_shape,
    shape_of,
    upcast,
)
from shark_tk.kernels.promotion import (
    FLOATS,
    WIDE_FLOATS,
    dtype_name,
    dtypes_differ,
    is_norm_widened,
    operator_name,
    own_variant,
    promoted,
    variant_dtypes,
    variant_for,
)
from shark_tk.kernels.sum import ROWS, column_sums, sum_column_pairs, sum_column_parts

T, U, V, W = map(tkl.DTypeVar, "TUVW")
M, K, BK = tkl.sym.M, tkl.sym.K, tkl.sym.BK
Bypass = tkl.DTypeVar("Bypass")

# Between these no square has overflowed, and those that have underflowed are too small to matter.
_LEAST_VARIANCE, _MOST_VARIANCE = 1e-30, 1e30
# A mean is off by an ulp or two, which must be small beside the row's standard deviation.
_MOST_DEVIATIONS = 4
_MOST_EXPONENT = {tkl.f32: 120, tkl.f64: 1000}  # so that `unit` is never subnormal


class Statistics(NamedTuple):
    """`unit` is a power of two, and the rest describe the row once it is multiplied by that."""

    unit: Any
    mean: Any
    drift: Any  # the rounding error of `mean`
    scale: Any  # 1 / sqrt(variance + eps)


_STATISTICS = len(Statistics._fields)


def layernorm(
    x: Any, weight: Any = None, bias: Any = None, eps: float = 1e-5, *, out: Any = None
) -> Any:
    """Normalises the last dim to mean 0 and variance 1, then scales and shifts it.

    Args:
        x: An array of shape (..., K). The result has its shape and dtype.
        weight, bias: The scale and the shift, each (K,) or None. They may have other dtypes.
        eps: Added to the variance.
        out: An array to write the result to, in place of a new one.

    Example:
        >>> kernels.layernorm(np.float32([[1, 3]]), bias=np.float32([10, 10]), eps=0)
        array([[ 9., 11.]], dtype=float32)
    """
    if (result := _LAYERNORM[None].repeat((x, weight, bias, eps), out)) is not MISS:
        return result
    shape, variant = shape_of("x", x, 1), own_variant(x)
    if (dtypes_differ(x, weight) or dtypes_differ(x, bias)) and is_norm_widened(
        x, dtype_name(x), out
    ):
        variant = "float32"
    return _LAYERNORM[variant](x, weight, bias, eps, out=out, shape=shape)


def rmsnorm(x: Any, weight: Any = None, eps: float = 1e-6, *, out: Any = None) -> Any:
    """Divides the last dim by its root mean square, then scales it.

    Args:
        x: An array of shape (..., K). The result has its shape and dtype.
        weight: The scale, (K,) or None. It may have another dtype.
        eps: Added to the mean square.
        out: An array to write the result to, in place of a new one.

    Example:
        >>> kernels.rmsnorm(np.float32([[2, -2]]), np.float32([1, 3]), eps=0)
        array([[ 1., -3.]], dtype=float32)
    """
    if (result := _RMSNORM[None].repeat((x, weight, eps), out)) is not MISS:
        return result
    shape, variant = shape_of("x", x, 1), own_variant(x)
    if dtypes_differ(x, weight) and is_norm_widened(x, dtype_name(x), out):
        variant = "float32"
    return _RMSNORM[variant](x, weight, eps, out=out, shape=shape)


def add_rmsnorm(
    x: Any, residual: Any, weight: Any, eps: float = 1e-6, *, out: tuple[Any, Any] | None = None
) -> Any:
    """The RMSNorm of `x + residual` along the last dim, and that sum for the next layer.

    Args:
        x, residual: Arrays of one shape, (..., K).
        weight: The scale, of shape (K,). It may have another dtype.
        eps: Added to the mean square.
        out: A pair of arrays to write the results to, in place of new ones.

    Returns:
        The norm and the sum, both in the dtype of the sum.

    Example:
        >>> x, weight = np.float32([[1, -1]]), np.float32([1, 3])
        >>> kernels.add_rmsnorm(x, x, weight, eps=0)
        (array([[ 1., -3.]], dtype=float32), array([[ 2., -2.]], dtype=float32))
    """
    if (result := _ADD_RMSNORM[None].repeat((x, residual, weight, eps), out)) is not MISS:
        return result
    shape = shape_of("x", x, 1)
    require_shape("residual", residual, shape)
    kernel = _ADD_RMSNORM[own_variant(x)]
    if dtypes_differ(x, residual) or dtypes_differ(x, weight):
        dtype = promoted(x, residual)
        variant = variant_for(x, dtype) if dtype in FLOATS else None  # the kernel refuses integers
        kernel = _ADD_RMSNORM[variant]
        if is_norm_widened(x, dtype, out[0] if isinstance(out, tuple) and out else out):
            kernel = _ADD_RMSNORM_WIDENED if variant is None else _ADD_RMSNORM["float32"]
    return kernel(x, residual, weight, eps, out=out, shape=shape)


def _normalized(row: Any, found: Statistics) -> Any:
    return (tkl.fma(row, found.unit, -found.mean) - found.drift) * found.scale


def _normalize(
    row: Any, unrounded: Any, eps: Any, is_centred: bool, store: Callable[[Any], None]
) -> None:
    """Pass the row's norm to `store`. `unrounded` stands in for a row that has overflowed."""
    mean, variance = _moments(row, is_centred)
    if _is_typical(mean, variance, eps):
        store((row - mean if is_centred else row) * tkl.rsqrt(variance + eps))
    else:
        store(_normalized(unrounded, _rescaled_statistics(unrounded, eps, is_centred)))


def _statistics(row: Any, eps: Any, is_centred: bool) -> Statistics:
    mean, variance = _moments(row, is_centred)
    if _is_typical(mean, variance, eps):
        unit, drift, scale = 1.0, 0.0, tkl.rsqrt(variance + eps)
    else:
        unit, mean, drift, scale = _rescaled_statistics(row, eps, is_centred)
    return Statistics(unit, mean, drift, scale)


def row_gradient(row: Any, grad: Any, eps: Any, is_centred: Any) -> tuple[Any, Statistics]:
    """The gradient of a row from that of its norm, and its statistics."""
    if is_centred:
        grad = grad - tkl.mean(grad)
    found = _statistics(row, eps, is_centred)
    y = _normalized(row, found)
    drift = tkl.mean(grad) if is_centred else 0.0
    return tkl.fma(y, -tkl.mean(grad * y), grad - drift) * found.scale * found.unit, found


def _moments(row: Any, is_centred: bool) -> tuple[Any, Any]:
    """One pass gives both, unless taking the squared mean away would cancel over half the sum."""
    mean = tkl.mean(row) if is_centred else 0.0
    variance = tkl.mean(row * row)
    if is_centred:
        variance = variance - mean * mean
        if mean * mean > variance:
            centred = row - mean
            variance = tkl.mean(centred * centred)
    return mean, variance


def _is_typical(mean: Any, variance: Any, eps: Any) -> Any:
    is_in_range = (variance + eps > _LEAST_VARIANCE) & (variance < _MOST_VARIANCE)
    return is_in_range & ((mean == 0) | (mean * mean < _MOST_DEVIATIONS**2 * variance))


def _rescaled_statistics(row: Any, eps: Any, is_centred: bool) -> Statistics:
    """It brings the row near 1, which is exact, and corrects the mean in a second pass."""
    low, high, limit = tkl.min(row), tkl.max(row), _MOST_EXPONENT[row.dtype]
    size = tkl.maximum(tkl.maximum(-low, high), tkl.sqrt(abs(eps)))
    unit = tkl.exp2(-tkl.clip(tkl.floor(tkl.log2(size)), -limit, limit))
    mean: Any = 0.0
    drift: Any = 0.0
    if is_centred:
        # A constant row has only `eps` for its variance, which a small unit would flush to zero.
        unit = tkl.where(low == high, 1, unit)
        mean = tkl.clip(tkl.mean(row * unit), low * unit, high * unit)
        drift = tkl.mean(row * unit - mean)
    centred = row * unit - mean - drift
    return Statistics(unit, mean, drift, tkl.rsqrt(tkl.mean(centred * centred) + eps * unit * unit))


def _unrounded_sum(x: Any, residual: Any, here: Any) -> Any:
    """`x + residual` before it is rounded to a narrow float, in which it could overflow."""
    if residual is None:
        return upcast(x[here])
    dtype = upcast(x[here] + residual[here]).dtype
    return tkl.to_dtype(x[here], dtype) + tkl.to_dtype(residual[here], dtype)


def _layernorm(variant: str | None) -> Operation:
    result, scalar = variant_dtypes(variant)

    @operation(operator_name("layernorm", variant), 1)
    def _layernorm(
        x: tkl.InputBuffer[..., K, T],
        weight: tkl.InputBuffer[K, W] | None,
        bias: tkl.InputBuffer[K, V] | None,
        eps: scalar,
        out: tkl.OutputBuffer[..., K, result],
    ) -> None:

        def store(y: Any) -> None:
            if weight is None:
                out[:] = y if bias is None else y + upcast(bias[:])
            elif bias is None:
                out[:] = y * upcast(weight[:])
            else:
                out[:] = tkl.fma(y, upcast(weight[:]), upcast(bias[:]))

        row = upcast(x[:])
        _normalize(row, row, eps, True, store)

    _layernorm.backward()(_layernorm_gradient)
    return _layernorm


def _rmsnorm(variant: str | None) -> Operation:
    result, scalar = variant_dtypes(variant)

    @operation(operator_name("rmsnorm", variant), 1)
    def _rmsnorm(
        x: tkl.InputBuffer[..., K, T],
        weight: tkl.InputBuffer[K, W] | None,
        eps: scalar,
        out: tkl.OutputBuffer[..., K, result],
    ) -> None:

        def store(y: Any) -> None:
            out[:] = y if weight is None else y * upcast(weight[:])

        row = upcast(x[:])
        _normalize(row, row, eps, False, store)

    _rmsnorm.backward()(_rmsnorm_gradient)
    return _rmsnorm


def _add_rmsnorm(name: str, variant: str | None, sum_variant: str | None) -> Operation:
    (result, scalar), (sum_result, _) = variant_dtypes(variant), variant_dtypes(sum_variant)

    @operation(name, 1)
    def _add_rmsnorm(
        x: tkl.InputBuffer[..., K, T],
        residual: tkl.InputBuffer[..., K, U],
        weight: tkl.InputBuffer[K, W],
        eps: scalar,
        out: tkl.OutputBuffer[..., K, result],
        total: tkl.OutputBuffer[..., K, sum_result],
    ) -> None:

        def store(y: Any) -> None:
            out[:] = y * weight[:]

        row = upcast(x[:] + residual[:])
        total[:] = row
        _normalize(row, _unrounded_sum(x, residual, tkl.s_[:]), eps, False, store)

    _add_rmsnorm.backward(keep_outputs=True)(_add_rmsnorm_gradient)
    return _add_rmsnorm


class _BackwardKernels(NamedTuple):
    rows: Any
    weight: Any
    affine: Any  # for the weight and the bias together


def _backward_kernels(variant: str | None) -> _BackwardKernels:
    _, scalar = variant_dtypes(variant)

    @internal_kernel(operator_name("norm_backward_rows", variant), M)
    def _norm_backward(
        x: tkl.InputBuffer[M, K, T],
        residual: tkl.InputBuffer[M, K, U] | None,
        weight: tkl.InputBuffer[K, W] | None,
        dy: tkl.InputBuffer[M, K, V],
        bypass: tkl.InputBuffer[M, K, Bypass] | None,  # a gradient that reaches `x` by another way
        eps: scalar,
        is_centred: tkl.Const,
        dx: tkl.OutputBuffer[M, K, V],
        statistics: tkl.OutputBuffer[_STATISTICS, M, scalar],
    ) -> None:
        """Recomputes each row's statistics, so that the forward need not store them."""
        i = tkl.program_id(0)
        row, grad = _unrounded_sum(x, residual, tkl.s_[i, :]), upcast(dy[i, :])
        if weight is not None:
            grad = grad * weight[:]
        result, found = row_gradient(row, grad, eps, is_centred)
        dx[i, :] = result if bypass is None else result + bypass[i, :]
        for n, value in enumerate(found):
            statistics[n, i] = value

    def for_columns(name: str) -> Callable[[Callable[..., None]], Any]:
        grid = tkl.cdiv(K, BK), tkl.cdiv(M, ROWS)
        return internal_kernel(operator_name(name, variant), *grid, cpu={BK: 128}, gpu={BK: 256})

    @for_columns("norm_backward_weight")
    def _weight_parts(
        x: tkl.InputBuffer[M, K, T],
        residual: tkl.InputBuffer[M, K, U] | None,
        dy: tkl.InputBuffer[M, K, V],
        statistics: tkl.InputBuffer[_STATISTICS, M, scalar],
        parts: tkl.OutputBuffer[tkl.cdiv(M, ROWS), K, scalar],
    ) -> None:
        _store_parts(x, residual, dy, statistics, parts, None)

    @for_columns("norm_backward_affine")
    def _affine_parts(
        x: tkl.InputBuffer[M, K, T],
        dy: tkl.InputBuffer[M, K, V],
        statistics: tkl.InputBuffer[_STATISTICS, M, scalar],
        weight_parts: tkl.OutputBuffer[tkl.cdiv(M, ROWS), K, scalar],
        bias_parts: tkl.OutputBuffer[tkl.cdiv(M, ROWS), K, scalar],
    ) -> None:
        _store_parts(x, None, dy, statistics, weight_parts, bias_parts)

    return _BackwardKernels(_norm_backward, _weight_parts, _affine_parts)


def _store_parts(
    x: Any, residual: Any, dy: Any, statistics: Any, weight_parts: Any, bias_parts: Any
) -> None:
    """One block's terms of the weight's gradient, and of the bias's unless that is None."""
    k, part = tkl.program_id(0) * BK, tkl.program_id(1)
    rows, columns = tkl.s_[part * ROWS : part * ROWS + ROWS], tkl.s_[k : k + BK]
    found = Statistics(*(statistics[n, rows][:, None] for n in range(_STATISTICS)))
    y = _normalized(_unrounded_sum(x, residual, (rows, columns)), found)
    weight_parts[part, columns] = tkl.sum(y * dy[rows, columns], axis=0)
    if bias_parts is not None:
        bias_parts[part, columns] = tkl.sum(upcast(dy[rows, columns]), axis=0)


def _norm_gradients(
    x: Any, residual: Any, weight: Any, bias: Any, dy: Any, bypass: Any, *rest: Any
) -> tuple[Any, Any, Any]:
    """`dy` is as wide as `x` and `residual`. Autograd rounds each gradient to its input's dtype."""
    shape, backward = dy.shape, _BACKWARD[own_variant(dy)]
    if residual is not None:  # `vmap` may have left one of them without its dim
        x, residual = x.expand(shape), residual.expand(shape)
    x, residual, dy, bypass = map(as_matrix, (x, residual, dy, bypass))
    dx, statistics = backward.rows(x, residual, weight, dy, bypass, *rest)
    dx = dx if len(shape) == 2 else dx.reshape(shape)
    if not needs_gradient(weight):
        return dx, None, column_sums(dy) if needs_gradient(bias) else None
    if needs_gradient(bias):
        return dx, *sum_column_pairs(*backward.affine(x, dy, statistics))
    return dx, sum_column_parts(backward.weight(x, residual, dy, statistics)), None


def _layernorm_gradient(inputs: Any, outputs: Any, grads: Any) -> Any:
    x, weight, bias, eps = inputs
    return *_norm_gradients(x, None, weight, bias, grads[0].contiguous(), None, eps, True), None


def _rmsnorm_gradient(inputs: Any, outputs: Any, grads: Any) -> Any:
    x, weight, eps = inputs
    return _norm_gradients(x, None, weight, None, grads[0].contiguous(), None, eps, False)[:2]


def _add_rmsnorm_gradient(inputs: Any, outputs: Any, grads: Any) -> Any:
    x, residual, weight, eps = inputs
    if outputs[1].dtype.itemsize >= 4:  # the stored sum was not narrowed, and is less to read
        x, residual = outputs[1], None
    dy = grads[0].contiguous()
    dx, dweight, _ = _norm_gradients(x, residual, weight, None, dy, grads[1], eps, False)
    return dx, dx, dweight, None


_LAYERNORM = {x: _layernorm(x) for x in (None, *WIDE_FLOATS)}
_RMSNORM = {x: _rmsnorm(x) for x in (None, *WIDE_FLOATS)}
_ADD_RMSNORM = {x: _add_rmsnorm(operator_name("add_rmsnorm", x), x, x) for x in (None, *FLOATS)}
_ADD_RMSNORM_WIDENED = _add_rmsnorm("add_rmsnorm_widened", "float32", None)  # for CUDA's autocast
_BACKWARD = {x: _backward_kernels(x) for x in (None, "float64")}
