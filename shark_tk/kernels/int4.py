"""Weights of four bits, with a scale for each group of a column's elements.

A matrix is cut into panels of columns, so that a product with one row reads memory in order. In a
panel, a 32-bit word holds eight consecutive elements of one column, the first in its low bits.
"""

from typing import Any, NamedTuple

import shark_tk.lang as tkl
from shark_tk.kernels.elementwise import gelu_of
from shark_tk.kernels.operation import (
    ShapeError,
    internal_kernel,
    operation,
    shape_of,
    upcast,
)

T, U = map(tkl.DTypeVar, "TU")
M, N, K, BM, BK = tkl.sym.M, tkl.sym.N, tkl.sym.K, tkl.sym.BM, tkl.sym.BK
GROUP = tkl.sym.GROUP
_PANEL, _NIBBLES = 64, 8
_STEP = 32  # the depth that a product with one row takes at a time, under one scale
# A group's extreme is divided by each of these, and the scale that errs least is kept.
_DIVISORS = -8.0, -7.5, -7.0, -8.5, -9.0
_PANELS, _GROUPS = tkl.cdiv(N, _PANEL), tkl.cdiv(K, GROUP)
_WORD_DIMS = _PANELS, _GROUPS * (GROUP // _NIBBLES), _PANEL, tkl.i32
_SCALE_DIMS = _PANELS, _GROUPS, _PANEL, tkl.bf16


class Int4Matrix(NamedTuple):
    """A matrix from `pack_int4`, which `matmul` takes as its `b`.

    Attributes:
        words: The integers from -8 to 7, eight to an int32.
        scales: One bf16 for each group.
        shape: (K, N), the shape of the matrix that it stands for.
        group_size: How many consecutive elements of a column share a scale.

    Example:
        >>> kernels.pack_int4(np.ones((64, 3), np.float32)).shape
        (64, 3)
    """

    words: Any
    scales: Any
    shape: tuple[int, int]
    group_size: int

    def unpack(self) -> Any:
        """The f32 matrix that it stands for, exactly.

        Example:
            >>> kernels.pack_int4(np.float32([[8], [-3.2]])).unpack().tolist()
            [[8.0], [-3.0]]
        """
        return _unpack(self.words, self.scales, *self.shape, self.group_size)


def pack_int4(b: Any, *, group_size: int = 32, transpose_b: bool = False) -> Int4Matrix:
    """Rounds a matrix to four bits an element, for `matmul`. No gradient passes through it.

    Args:
        b: A matrix (K, N) of floats. An infinity or NaN makes its whole group NaN.
        group_size: How many consecutive elements of a column share a scale: a multiple of 32.
        transpose_b: Whether `b` is (N, K), as a `torch.nn.Linear`'s weight is.

    Example:
        >>> b = kernels.pack_int4(np.float32([[8], [-3.2]]))
        >>> kernels.matmul(np.float32([[1, 2]]), b)
        array([[2.]], dtype=float32)
    """
    if len(shape := shape_of("b", b)) != 2:
        raise ShapeError(f"`b` must be a matrix, but has shape {shape}")
    if type(group_size) is not int or group_size <= 0 or group_size % _STEP:
        raise ShapeError(f"`group_size` must be a multiple of {_STEP}, but is {group_size!r}")
    depth, columns = shape[::-1] if transpose_b else shape
    pack = _pack_transposed if transpose_b else _pack
    words, scales = pack(b.detach() if hasattr(b, "detach") else b, group_size)
    return Int4Matrix(words, scales, (depth, columns), group_size)


@internal_kernel("pack_int4", _PANELS, _GROUPS)
def _pack(
    b: tkl.InputBuffer[K, N, T],
    group_size: GROUP,
    words: tkl.OutputBuffer[_WORD_DIMS],
    scales: tkl.OutputBuffer[_SCALE_DIMS],
) -> None:
    _pack_group(lambda k, n: b[k, n : n + _PANEL], words, scales)


# `_pack` could take a transposed view, but a `tk.Array` has none.
@internal_kernel("pack_int4_transposed", _PANELS, _GROUPS)
def _pack_transposed(
    b: tkl.InputBuffer[N, K, T],
    group_size: GROUP,
    words: tkl.OutputBuffer[_WORD_DIMS],
    scales: tkl.OutputBuffer[_SCALE_DIMS],
) -> None:
    _pack_group(lambda k, n: b[n : n + _PANEL, k], words, scales)


def _pack_group(read: Any, words: Any, scales: Any) -> None:
    panel, group = tkl.program_id(0), tkl.program_id(1)

    def row(k: Any) -> Any:
        return tkl.to_dtype(upcast(read(group * GROUP + k, panel * _PANEL)), tkl.f32)

    extreme: Any = 0.0
    for k in range(GROUP):
        is_further = (abs(row(k)) > abs(extreme)) | tkl.isnan(row(k))
        extreme = tkl.where(is_further, row(k), extreme)
    tried = [upcast(tkl.to_dtype(extreme / x, tkl.bf16)) for x in _DIVISORS]
    errors: list[Any] = [0.0] * len(tried)
    for k in range(GROUP):
        # They are relative, so that no square overflows.
        misses = [(_quantized(row(k), x) * x - row(k)) / extreme for x in tried]
        errors = [total + x * x for total, x in zip(errors, misses, strict=True)]
    scale, least = tried[0], errors[0]
    for other, error in zip(tried, errors, strict=True):
        scale, least = tkl.where(error < least, other, scale), tkl.minimum(error, least)
    scales[panel, group, :] = tkl.where(abs(scale) < float("inf"), scale, float("nan"))
    for w in range(GROUP // _NIBBLES):
        word = tkl.constant((_PANEL,), tkl.i32, 0)
        for j in tkl.range(_NIBBLES):
            nibble = tkl.to_dtype(_quantized(row(w * _NIBBLES + j), scale), tkl.i32) & 15
            word = word | nibble << tkl.to_dtype(4 * j, tkl.i32)
        words[panel, group * (GROUP // _NIBBLES) + w, :] = word


def _quantized(x: Any, scale: Any) -> Any:
    return tkl.where(scale == 0, 0, tkl.clip(tkl.floor(x / scale + 0.5), -8, 7))


def _nibble(words: Any, position: Any) -> Any:
    return tkl.to_dtype(tkl.to_dtype(words >> 4 * position, tkl.i4), tkl.f32)


def _block(words: Any, scales: Any, panel: Any, first: Any, depth: Any) -> Any:
    """Some rows of a panel, in f32."""
    k = first + tkl.arange(depth)
    integers = _nibble(words[panel, k // _NIBBLES, :], tkl.to_dtype(k % _NIBBLES, tkl.i32)[:, None])
    return integers * upcast(scales[panel, k // GROUP, :])


@internal_kernel("unpack_int4", _PANELS, tkl.cdiv(K, _STEP))
def _unpack(
    words: tkl.InputBuffer[_WORD_DIMS],
    scales: tkl.InputBuffer[_SCALE_DIMS],
    depth: K,
    columns: N,
    group_size: GROUP,
    out: tkl.OutputBuffer[K, N, tkl.f32],
) -> None:
    panel, k = tkl.program_id(0), tkl.program_id(1) * _STEP
    tkl.store(out, (k, panel * _PANEL), _block(words, scales, panel, k, _STEP))


def _store(total: Any, bias: Any, gelu: Any, out: Any, m: Any, n: Any) -> None:
    total = total if bias is None else total + bias[n : n + _PANEL]
    tkl.store(out, (m, n), gelu_of(total) if gelu else total)


@operation("matmul_int4_rows", _PANELS, M)
def by_rows(
    a: tkl.InputBuffer[..., M, K, T],
    words: tkl.InputBuffer[_WORD_DIMS],
    scales: tkl.InputBuffer[_SCALE_DIMS],
    bias: tkl.InputBuffer[N, U] | None,
    depth: K,
    columns: N,
    group_size: GROUP,
    gelu: tkl.Const,
    out: tkl.OutputBuffer[..., M, N, T],
) -> None:
    """It scales a step's sum and not each weight. Each word has a chain of its own, for speed."""
    panel, m = tkl.program_id(0), tkl.program_id(1)
    total: Any = 0.0
    for step in range(tkl.cdiv(K, _STEP)):
        x, sums = upcast(tkl.load(a, (m, step * _STEP), (_STEP,))), []
        for w in range(_STEP // _NIBBLES):
            word = words[panel, step * (_STEP // _NIBBLES) + w, :]
            sums.append(x[w * _NIBBLES] * _nibble(word, 0))
            for j in range(1, _NIBBLES):
                sums[w] = tkl.fma(x[w * _NIBBLES + j], _nibble(word, j), sums[w])
        scale = upcast(scales[panel, step * _STEP // GROUP, :])
        total = tkl.fma((sums[0] + sums[1]) + (sums[2] + sums[3]), scale, total)
    _store(total, bias, gelu, out, m, panel * _PANEL)


@operation("matmul_int4", tkl.cdiv(M, BM), _PANELS, cpu={BM: 256, BK: 128}, gpu={BM: 64, BK: 32})
def by_blocks(
    a: tkl.InputBuffer[..., M, K, T],
    words: tkl.InputBuffer[_WORD_DIMS],
    scales: tkl.InputBuffer[_SCALE_DIMS],
    bias: tkl.InputBuffer[N, U] | None,
    depth: K,
    columns: N,
    group_size: GROUP,
    gelu: tkl.Const,
    out: tkl.OutputBuffer[..., M, N, T],
) -> None:
    m, panel = tkl.program_id(0) * BM, tkl.program_id(1)
    total: Any = 0.0
    for k in range(0, K, BK):
        left = upcast(a[m : m + BM, k : k + BK])
        total = tkl.dot(left, tkl.to_dtype(_block(words, scales, panel, k, BK), left.dtype), total)
    _store(total, bias, gelu, out, m, panel * _PANEL)
