"""A row's statistics and its norm, as the kernels of both norms compute them.

An ordinary row needs just its mean and variance. Those show whether it is ordinary, so only a row
that is huge, tiny or far from zero pays for the passes that it takes to get such a row right.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

import shark_tk.lang as tkl

# Between these no square has overflowed, and those that have underflowed are too small to matter.
_LEAST_VARIANCE, _MOST_VARIANCE = 1e-30, 1e30
# A mean is off by an ulp or two, which must be small beside the row's standard deviation.
_MOST_DEVIATIONS = 4
_MOST_EXPONENT = {tkl.f32: 120, tkl.f64: 1000}  # so that `unit` is never subnormal


class Statistics(NamedTuple):
    """`unit` is a power of two, and the rest describe the row once it is multiplied by that."""

    unit: Any
    mean: Any
    drift: Any  # what `mean` lacks
    scale: Any  # 1 / sqrt(variance + eps)


def normed(row: Any, found: Statistics) -> Any:
    return (tkl.fma(row, found.unit, -found.mean) - found.drift) * found.scale


def normalise(
    row: Any, unrounded: Any, eps: Any, is_centred: bool, store: Callable[[Any], None]
) -> None:
    """Pass the row's norm to `store`. `unrounded` stands in for a row that has overflowed."""
    mean, variance = _moments(row, is_centred)
    if _is_ordinary(mean, variance, eps):
        store((row - mean if is_centred else row) * tkl.rsqrt(variance + eps))
    else:
        store(normed(unrounded, _careful_statistics(unrounded, eps, is_centred)))


def statistics_of(row: Any, eps: Any, is_centred: bool) -> Statistics:
    mean, variance = _moments(row, is_centred)
    if _is_ordinary(mean, variance, eps):
        unit, drift, scale = 1.0, 0.0, tkl.rsqrt(variance + eps)
    else:
        unit, mean, drift, scale = _careful_statistics(row, eps, is_centred)
    return Statistics(unit, mean, drift, scale)


def row_gradient(row: Any, grad: Any, eps: Any, is_centred: Any) -> tuple[Any, Statistics]:
    """The gradient of a row from that of its norm, and its statistics."""
    if is_centred:
        grad = grad - tkl.mean(grad)
    found = statistics_of(row, eps, is_centred)
    y = normed(row, found)
    drift = tkl.mean(grad) if is_centred else 0.0
    return tkl.fma(y, -tkl.mean(grad * y), grad - drift) * found.scale * found.unit, found


def _moments(row: Any, is_centred: bool) -> tuple[Any, Any]:
    mean = tkl.mean(row) if is_centred else 0.0
    centred = row - mean if is_centred else row
    return mean, tkl.mean(centred * centred)


def _is_ordinary(mean: Any, variance: Any, eps: Any) -> Any:
    is_in_range = (variance + eps > _LEAST_VARIANCE) & (variance < _MOST_VARIANCE)
    return is_in_range & ((mean == 0) | (mean * mean < _MOST_DEVIATIONS**2 * variance))


def _careful_statistics(row: Any, eps: Any, is_centred: bool) -> Statistics:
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
