"""Attention: its arguments, and the choice of its kernels."""

from typing import Any

from shark_tk.kernels import promotion
from shark_tk.kernels.attention_blocks import attend_by_blocks
from shark_tk.kernels.attention_decoding import attend_by_chunks, repeat_by_chunks
from shark_tk.kernels.operation import (
    MISS,
    DTypeError,
    Shape,
    ShapeError,
    is_statically_true,
    require_broadcast,
    shape_of,
)

_FEW_QUERIES = 8


def attention(
    q: Any,
    k: Any,
    v: Any,
    *,
    causal: bool = False,
    scale: float | None = None,
    mask: Any = None,
    out: Any = None,
) -> Any:
    """`softmax(scale * q @ k.T + mask) @ v`. It compiles once for each D and E.

    Args:
        q, k, v: Queries (..., L, D), keys (..., S, D) and values (..., S, E). `q` may have a
            multiple of their heads, in dim -3. Consecutive heads of it then share one of theirs.
        causal: Whether query i sees only the keys up to i + S - L. The queries are then the last L
            positions, as with a cache of earlier keys. A query that sees no key gives 0.
        scale: By default, 1 / sqrt(D).
        mask: An array (..., S) that broadcasts to (..., L, S). Floats are added to the scores, and
            bools hide a key where they are false.
        out: An array to write the result to, in place of a new one.

    Example:
        >>> q, v = np.zeros((2, 4), np.float32), np.float32([[2], [4]])
        >>> kernels.attention(q, q, v, causal=True).tolist()
        [[2.0], [3.0]]
    """
    queries, keys, causal = shape_of("q", q, 2), shape_of("k", k, 2), bool(causal)
    scale = max(queries[-1], 1) ** -0.5 if scale is None else scale
    is_mixed = promotion.dtypes_differ(q, k) or promotion.dtypes_differ(q, v)
    if not is_mixed and len(queries) == len(keys) > 2:
        result = repeat_by_chunks((q, k, v, scale, causal, mask), queries, keys, out)
        if result is not MISS:
            return result
    values = shape_of("v", v, 2)
    if not queries[:-2] == keys[:-2] == values[:-2]:
        _require_groups(queries, keys, values)
    if mask is not None:
        mask = _checked_mask(mask, (*queries[:-1], keys[-2]))
    variant = promotion.own_variant(q)
    if is_mixed:
        dtype = promotion.promoted(q, k, v)
        if dtype != "float64" and (cast := promotion.autocast(q, k, v, out=out)):
            q, k, v = cast
        elif dtype in promotion.WIDE_FLOATS:
            variant = promotion.variant_for(q, dtype)
    is_few = is_statically_true(queries[-2] <= _FEW_QUERIES) and 0 not in keys[-3:-2]
    attend = attend_by_chunks if is_few else attend_by_blocks
    inputs, shape = (q, k, v, scale, causal, mask), (*queries[:-1], values[-1])
    return attend(variant, inputs, out, shape)


def _require_groups(queries: Shape, keys: Shape, values: Shape) -> None:
    is_alike = len(queries) == len(keys) and queries[:-3] == keys[:-3] and keys[:-2] == values[:-2]
    if is_alike and keys[-3] and queries[-3] % keys[-3] == 0:
        return
    raise ShapeError(
        f"`q`, `k` and `v` must have the same leading dims, but are {queries, keys, values}. Only "
        "the heads of `q`, in dim -3, may be a multiple of the others'."
    )


def _checked_mask(mask: Any, scores: Shape) -> Any:
    """It has a dim for the queries, and one for the heads if the scores do."""
    shape = shape_of("mask", mask, 1)
    require_broadcast("mask", shape, scores)
    if shape[-1] != scores[-1]:
        raise ShapeError(f"`mask` has shape {shape}, but must have all {scores[-1]} keys")
    if (dtype := promotion.dtype_name(mask)) not in ("bool", *promotion.FLOATS):
        raise DTypeError(f"`mask` must have bools or floats, but has {dtype}")
    missing = min(len(scores), 3) - len(shape)
    return mask.reshape(*[1] * missing, *shape) if missing > 0 else mask
