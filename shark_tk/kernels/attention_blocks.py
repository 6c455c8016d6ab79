"""Attention by blocks, and its backward. Memory does not grow with the square of the length."""

import math
from collections.abc import Sequence
from typing import Any

import shark_tk as tk
import shark_tk.lang as tkl
from shark_tk.kernels import promotion
from shark_tk.kernels.online_softmax import (
    first_end,
    lowest,
    share,
    softmax_step,
    split_scale,
    under_mask,
    weights_of,
)
from shark_tk.kernels.operation import (
    TENSOR_CORES,
    DTypeError,
    Operation,
    Shape,
    named,
    needs_gradient,
    reshaped_out,
    sized,
    upcast,
)

T, U, V, W, X = map(tkl.DTypeVar, "TUVWX")
L, S, D, E = tkl.sym.L, tkl.sym.S, tkl.sym.D, tkl.sym.E
BM, BN, R = tkl.sym.BM, tkl.sym.BN, tkl.sym.R
_Queries, _Keys = tkl.InputBuffer[..., L, D, T], tkl.InputBuffer[..., S, D, U]
_Values, _Results = tkl.InputBuffer[..., S, E, V], tkl.InputBuffer[..., L, E, W]
_Mask = tkl.InputBuffer[..., R, S, X]  # R is L or 1

_CPU_BLOCKS = {BM: 64, BN: 64}
# By the largest head size that they suit, a GPU's (BM, BN) in the forward and in the backward.
# A block of each operand has to fit in 32 KiB of shared memory.
_GPU_BLOCKS = {
    32: ((64, 32), (32, 32)),
    64: ((32, 32), (16, 16)),
    128: ((16, 16), (8, 8)),
    256: ((8, 8), (4, 4)),
}


# With tensor cores: the rows that a program owns, and those that it takes at a time in the forward
# and in the backward. Each of four warps has 16 whole rows, so scores stay in its registers.
_TENSOR_CORE_BLOCKS = {32: (64, 64, 64), 64: (64, 64, 32), 128: (64, 32, 16), 256: (16, 16, 16)}


class _Arithmetic:
    """How a kernel multiplies: in f32 or f64, or on tensor cores if all its arrays are narrow."""

    def __init__(self, scale: Any, result: Any, *arrays: Any) -> None:
        dtype, self._result = result.dtype, result
        is_narrow = dtype in (tkl.f16, tkl.bf16) and all(x.dtype is dtype for x in arrays)
        self.is_narrow = is_narrow and int(TENSOR_CORES) == 1
        # No product of f16 can overflow f32, and making its factors smaller would lose their bits.
        self.is_scaled = not (self.is_narrow and dtype is tkl.f16)
        self.shrink, self.gain = split_scale(upcast(scale, result), may_shrink=self.is_scaled)

    def rows(self, array: Any, first: Any, shape: Any) -> Any:
        return upcast(tkl.load(array, (first, 0), shape), self._result)

    def operand(self, tile: Any) -> Any:
        """The tile, rounded if it is to be multiplied on tensor cores."""
        return upcast(tkl.to_dtype(tile, self._result.dtype)) if self.is_narrow else tile

    def transposed(self, array: Any, first: Any, shape: Any) -> Any:
        """Tensor cores take an operand only if its last step is the widening."""
        if self.is_narrow:
            return upcast(tkl.load(array, (first, 0), shape).T)
        return self.rows(array, first, shape).T

    def softmax_step(self, scores: Any, top: Any, total: Any) -> tuple[Any, ...]:
        return softmax_step(scores, self.gain, top, total, is_shared=self.is_scaled)


def _head_class(q: Any, v: Any) -> int:
    for size in _GPU_BLOCKS:
        if q.shape[-1] <= size and v.shape[-1] <= size:
            break
    return size


def _masked(tile: Any, fill: float, m: Any, n: Any, causal: Any) -> Any:
    """A tile of queries by keys, with `fill` for each key that is hidden or is padding."""
    end = first_end(m, causal)
    if n + BN > end:
        ends = tkl.minimum(end + tkl.arange(BM)[:, None], S) if causal else S
        tile = tkl.where(n + tkl.arange(BN) < ends, tile, fill)
    return tile


def _with_mask(scores: Any, mask: Any, m: Any, n: Any, gain: Any) -> Any:
    if mask is None:
        return scores
    if R == 1:
        return under_mask(scores, tkl.load(mask, (0, n), (BN,)), gain)
    return under_mask(scores, tkl.load(mask, (m, n), (BM, BN)), gain)


def _forward(q: Any, k: Any, v: Any, scale: Any, causal: Any, mask: Any, out: Any) -> None:
    m = tkl.program_id(0) * BM
    by = _Arithmetic(scale, out, q, k, v)
    queries = by.rows(q, m, (BM, D)) * by.shrink
    # This is exact, and lets the product use narrow instructions.
    if by.is_narrow or q.dtype is k.dtype is tkl.bf16:
        queries = upcast(tkl.to_dtype(queries, q.dtype), out)
    top = lowest(queries.dtype, (BM, 1))
    total: Any = 0.0
    weighted: Any = tkl.constant((BM, E), queries.dtype, 0.0)
    for n in range(0, min(first_end(m, causal) + BM - 1, S), BN):
        scores = queries @ by.transposed(k, n, (BN, D))
        scores = _masked(_with_mask(scores, mask, m, n, by.gain), -math.inf, m, n, causal)
        weights, decay, top, total = by.softmax_step(scores, top, total)
        weighted = tkl.dot(by.operand(weights), by.rows(v, n, (BN, E)), weighted * decay)
    tkl.store(out, (m, 0), tkl.where(total == 0, 0, weighted * (1 / total)))


def _backward_queries(inputs: Sequence[Any], out: Any, dout: Any, dq: Any, statistics: Any) -> None:
    """Recomputes the softmax, and stores each query's statistics for the keys' kernel.

    A score's gradient is its weight, times how far that weight's gradient is from their mean.
    `out` gives the mean, but rounded, and large keys magnify the error. So the loop also finds
    that error, `drift`, and the mean key that it multiplies.
    """
    q, k, v, scale, causal, mask = inputs
    m = tkl.program_id(0) * BM
    by = _Arithmetic(scale, dout, q, k, v)
    queries, grads = by.operand(by.rows(q, m, (BM, D)) * by.shrink), by.rows(dout, m, (BM, E))
    mean = tkl.sum(grads * tkl.load(out, (m, 0), (BM, E)), axis=1, keepdims=True)
    top = upcast(lowest(statistics.dtype, (BM, 1)), dout)
    total: Any = 0.0
    drift: Any = 0.0
    result: Any = tkl.constant((BM, D), queries.dtype, 0.0)
    mean_key: Any = tkl.constant((BM, D), queries.dtype, 0.0)
    for n in range(0, min(first_end(m, causal) + BM - 1, S), BN):
        dweights, keys = grads @ by.transposed(v, n, (BN, E)), by.rows(k, n, (BN, D))
        scores = _with_mask(queries @ by.transposed(k, n, (BN, D)), mask, m, n, by.gain)
        scores = _masked(scores, -math.inf, m, n, causal)
        weights, decay, top, total = by.softmax_step(scores, top, total)
        dscores = by.operand(_masked(weights * (dweights - mean), 0.0, m, n, causal))
        drift = drift * decay + tkl.sum(dscores, axis=1, keepdims=True)
        result = tkl.dot(dscores, keys, result * decay)
        mean_key = tkl.dot(by.operand(weights), keys, mean_key * decay)
    inverse = tkl.where(total == 0, 0, 1 / total)
    drift = drift * inverse
    result = (result - drift * mean_key) * inverse * scale
    tkl.store(dq, (m, 0), result)
    inverse = inverse * share(top.dtype) if by.is_scaled else inverse
    for row, values in enumerate([top, inverse, mean + drift]):
        statistics[row, m : m + BM] = values[:, 0]


def _backward_keys(inputs: Sequence[Any], dout: Any, statistics: Any, dk: Any, dv: Any) -> None:
    """A program owns a block of keys, so no sum needs an atomic."""
    q, k, v, scale, causal, mask = inputs
    n = tkl.program_id(0) * BN
    by = _Arithmetic(scale, dout, q, k, v)
    keys, values = by.rows(k, n, (BN, D)), by.rows(v, n, (BN, E))
    dkeys: Any = tkl.constant((BN, D), keys.dtype, 0.0)
    dvalues: Any = tkl.constant((BN, E), keys.dtype, 0.0)
    for m in range(max(n + L - S, 0) // BM * BM if causal else 0, L, BM):
        top, inverse, mean = (statistics[row, m : m + BM][:, None] for row in range(3))
        # A padded query is masked too, since its zeros would meet any infinite key or value.
        rows = m + tkl.arange(BM)[:, None]
        is_seen = rows < L
        if causal:
            is_seen = is_seen & (n + tkl.arange(BN) < first_end(rows, causal))
        # These products sum as the queries' kernel's do, so that both round alike.
        queries, grads = by.rows(q, m, (BM, D)) * by.shrink, by.rows(dout, m, (BM, E))
        if by.is_narrow:  # with keys for their rows, the results can be left operands in registers
            queries = by.rows(q, m, (BM, D))
            scores = (by.operand(keys * by.shrink) @ by.transposed(q, m, (BM, D))).T
            dweights = (values @ by.transposed(dout, m, (BM, E))).T
        else:
            scores, dweights = queries @ keys.T, grads @ values.T
        scores = _with_mask(scores, mask, m, n, by.gain)
        weights = tkl.where(is_seen, weights_of(scores, top, by.gain) * inverse, 0)
        dvalues = tkl.dot(by.operand(weights.T), grads, dvalues)
        dscores = tkl.where(is_seen, weights * (dweights - mean), 0)
        dkeys = tkl.dot(by.operand(dscores.T), queries, dkeys)
    tkl.store(dk, (n, 0), dkeys * (scale if by.is_narrow else by.gain))
    tkl.store(dv, (n, 0), dvalues)


# A released operator keeps its parameters, so each kernel has a twin that takes a mask.


def _forward_kernels(variant: str | None, has_mask: bool) -> dict[int, Operation]:
    result, scalar = promotion.variant_dtypes(variant)

    def _attention(
        q: _Queries,
        k: _Keys,
        v: _Values,
        scale: scalar,
        causal: tkl.Const,
        out: tkl.OutputBuffer[..., L, E, result],
    ) -> None:
        _forward(q, k, v, scale, causal, None, out)

    def _attention_masked(
        q: _Queries,
        k: _Keys,
        v: _Values,
        scale: scalar,
        causal: tkl.Const,
        mask: _Mask,
        out: tkl.OutputBuffer[..., L, E, result],
    ) -> None:
        _forward(q, k, v, scale, causal, mask, out)

    kernel = Operation(_attention_masked if has_mask else _attention, (tkl.cdiv(L, BM),))
    kernel.backward(keep_outputs=True)(_gradient)
    return {
        size: kernel.sized(
            _CPU_BLOCKS, {BM: rows, BN: columns}, _on_tensor_cores(size, "forward")
        ).named(promotion.operator_name(f"{_stem(has_mask)}_{size}", variant))
        for size, ((rows, columns), _) in _GPU_BLOCKS.items()
    }


def _for_queries(scalar: Any, has_mask: bool) -> Any:
    def _attention_backward_queries(
        q: _Queries,
        k: _Keys,
        v: _Values,
        scale: scalar,
        causal: tkl.Const,
        out: _Results,
        dout: _Results,
        dq: tkl.OutputBuffer[..., L, D, T],
        statistics: tkl.OutputBuffer[..., 3, L, scalar],
    ) -> None:
        _backward_queries((q, k, v, scale, causal, None), out, dout, dq, statistics)

    def _attention_backward_queries_masked(
        q: _Queries,
        k: _Keys,
        v: _Values,
        scale: scalar,
        causal: tkl.Const,
        mask: _Mask,
        out: _Results,
        dout: _Results,
        dq: tkl.OutputBuffer[..., L, D, T],
        statistics: tkl.OutputBuffer[..., 3, L, scalar],
    ) -> None:
        _backward_queries((q, k, v, scale, causal, mask), out, dout, dq, statistics)

    body = _attention_backward_queries_masked if has_mask else _attention_backward_queries
    return tk.gen.kernel(tkl.cdiv(L, BM))(body)


def _for_keys(scalar: Any, has_mask: bool) -> Any:
    def _attention_backward_keys(
        q: _Queries,
        k: _Keys,
        v: _Values,
        scale: scalar,
        causal: tkl.Const,
        dout: _Results,
        statistics: tkl.InputBuffer[..., 3, L, scalar],
        dk: tkl.OutputBuffer[..., S, D, U],
        dv: tkl.OutputBuffer[..., S, E, V],
    ) -> None:
        _backward_keys((q, k, v, scale, causal, None), dout, statistics, dk, dv)

    def _attention_backward_keys_masked(
        q: _Queries,
        k: _Keys,
        v: _Values,
        scale: scalar,
        causal: tkl.Const,
        mask: _Mask,
        dout: _Results,
        statistics: tkl.InputBuffer[..., 3, L, scalar],
        dk: tkl.OutputBuffer[..., S, D, U],
        dv: tkl.OutputBuffer[..., S, E, V],
    ) -> None:
        _backward_keys((q, k, v, scale, causal, mask), dout, statistics, dk, dv)

    body = _attention_backward_keys_masked if has_mask else _attention_backward_keys
    return tk.gen.kernel(tkl.cdiv(S, BN))(body)


def _backward_kernels(variant: str | None, has_mask: bool) -> dict[int, list[Any]]:
    _, scalar = promotion.variant_dtypes(variant)
    kernels = {"queries": _for_queries(scalar, has_mask), "keys": _for_keys(scalar, has_mask)}
    return {
        size: [
            named(
                # With a mask, whole blocks would spill from a GPU's registers.
                sized(
                    kernel,
                    _CPU_BLOCKS,
                    {BM: rows, BN: columns // (1 + has_mask)},
                    _on_tensor_cores(size, part),
                ),
                promotion.operator_name(f"{_stem(has_mask)}_backward_{part}_{size}", variant),
            )
            for part, kernel in kernels.items()
        ]
        for size, (_, (rows, columns)) in _GPU_BLOCKS.items()
    }


def _on_tensor_cores(size: int, part: str) -> dict[Any, int]:
    own, forward, backward = _TENSOR_CORE_BLOCKS[size]
    if part == "keys":
        return {BM: backward, BN: own}
    return {BM: own, BN: forward if part == "forward" else backward}


def _stem(has_mask: bool) -> str:
    return "attention_masked" if has_mask else "attention"


def _gradient(inputs: Any, outputs: Any, grads: Any) -> Any:
    return _gradients(inputs, *outputs, *grads, needed=inputs)


def _gradients(inputs: Sequence[Any], out: Any, dout: Any, needed: Sequence[Any]) -> Any:
    """`inputs` may be views of `needed`, which show the gradients that are wanted."""
    (q, _, v, _, _, *masks), dout = inputs, dout.contiguous()
    if any(map(needs_gradient, needed[5:])):
        raise DTypeError("`mask` requires grad, but attention gives it none. Detach it.")
    kernels = _BACKWARD[promotion.own_variant(dout), bool(masks)]
    for_queries, for_keys = kernels[_head_class(q, v)]
    dq, statistics = for_queries(*inputs, out, dout)
    dk = dv = None
    if any(map(needs_gradient, needed[1:3])):
        dk, dv = for_keys(*inputs, dout, statistics)
    return dq, dk, dv, *[None] * len(masks)


def gradients_of_heads(inputs: Sequence[Any], out: Any, dout: Any) -> list[Any]:
    """Those of `q`, `k` and `v`, for inputs that have heads, as `attend_by_blocks` takes them."""
    results = (x.reshape(_in_groups(x.shape, inputs[1].shape[-3])) for x in (out, dout))
    dq, dk, dv, *_ = _gradients(_grouped_inputs(inputs), *results, needed=inputs)
    return [
        dq.reshape(*out.shape[:-1], dq.shape[-1]),
        *(x if x is None else x.sum(-3) for x in (dk, dv)),
    ]


def attend_by_blocks(variant: str | None, inputs: Sequence[Any], out: Any, shape: Shape) -> Any:
    """`inputs` are `q`, `k`, `v`, `scale`, `causal` and `mask`."""
    q, k, v, _, _, mask = inputs
    kernel = _FORWARD[variant, mask is not None][_head_class(q, v)]
    if q.shape[:-2] == k.shape[:-2]:
        return kernel(*(inputs[:-1] if mask is None else inputs), out=out, shape=shape)
    view = _in_groups(shape, k.shape[-3])
    result = kernel(*_grouped_inputs(inputs), out=reshaped_out(out, shape, view), shape=view)
    return result.reshape(shape) if out is None else out


def _grouped_inputs(inputs: Sequence[Any]) -> list[Any]:
    """The heads become two batch dims, and the keys and values are broadcast along the second."""
    q, k, v, scale, causal, mask = inputs
    arrays = [x.reshape(_in_groups(x.shape, k.shape[-3])) for x in (q, k, v, mask) if x is not None]
    return [*arrays[:3], scale, causal, *arrays[3:]]


def _in_groups(shape: Shape, groups: int) -> Shape:
    *batch, heads, rows, columns = shape
    return *batch, *((1, 1) if heads == 1 else (groups, heads // groups)), rows, columns


_FORWARD = {
    (x, y): _forward_kernels(x, y) for x in (None, *promotion.WIDE_FLOATS) for y in (False, True)
}
_BACKWARD = {(x, y): _backward_kernels(x, y) for x in (None, "float64") for y in (False, True)}
