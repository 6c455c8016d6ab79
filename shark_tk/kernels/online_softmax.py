"""The softmax that attention computes a block of keys at a time, and its masks."""

import math
import sys
from typing import Any

import shark_tk.lang as tkl
from shark_tk.kernels.operation import upcast

L, S = tkl.sym.L, tkl.sym.S  # the numbers of queries and of keys
_LOG2_E = math.log2(math.e)  # so that a weight costs just an exp2
_LARGEST = {tkl.f32: 3.4028234663852886e38, tkl.f64: sys.float_info.max}


def first_end(m: Any, causal: Any) -> Any:
    """The first key that query `m` does not see."""
    return m + S - L + 1 if causal else S


def split_scale(scale: Any, *, may_shrink: bool = True) -> tuple[Any, Any]:
    """Two factors of the scale: a power of two that can only shrink the queries, and the rest.

    The rest waits until the top score is subtracted, when no overflow can change a weight.
    """
    power = tkl.exp2(tkl.floor(tkl.log2(tkl.minimum(abs(scale), 1))))
    if not may_shrink:
        power = tkl.to_dtype(scale != 0, scale.dtype)
    return tkl.where(scale < 0, -power, power), tkl.where(power == 0, 1, abs(scale) / power)


def weights_of(scores: Any, top: Any, gain: Any) -> Any:
    """`gain` is never negative. With `abs` the compiler sees that, and that nothing overflows."""
    return tkl.exp2((scores - top) * abs(tkl.minimum(gain * _LOG2_E, _LARGEST[gain.dtype])))


def lowest(dtype: Any, shape: tuple[Any, ...]) -> Any:
    """The first `top`. With -inf, a query that has seen no key yet would compute inf - inf."""
    return tkl.constant(shape, dtype, -_LARGEST[dtype])


def share(dtype: Any) -> Any:
    """A power of two below 1 / S. Weights are that small, so that no weighted sum overflows."""
    return tkl.exp2(-tkl.ceil(tkl.log2(tkl.to_dtype(S, dtype))))


def softmax_step(
    scores: Any, gain: Any, top: Any, total: Any, *, is_shared: bool = True
) -> tuple[Any, ...]:
    """A block's weights, the factor for what earlier blocks gave, and the new `top` and `total`."""
    new_top = tkl.maximum(top, tkl.max(scores, axis=-1, keepdims=True))
    weights = weights_of(scores, new_top, gain)
    weights = weights * share(scores.dtype) if is_shared else weights
    decay = weights_of(top, new_top, gain)
    return weights, decay, new_top, total * decay + tkl.sum(weights, axis=-1, keepdims=True)


def under_mask(scores: Any, mask: Any, gain: Any) -> Any:
    """`mask` is a tile of the mask."""
    if mask.dtype is tkl.bool:
        return tkl.where(mask, scores, -math.inf)
    return scores + tkl.to_dtype(upcast(mask), scores.dtype) / gain
