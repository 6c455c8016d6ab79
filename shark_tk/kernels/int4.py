"""Weights of four bits, with a scale for each group of a column's elements.

A matrix is cut into panels of columns, so that a product with one row reads memory in order. In a
panel, a 32-bit word holds eight consecutive elements of one column, the first in its low bits.
"""

from typing import Any, NamedTuple

import shark_tk.lang as tkl
from shark_tk.kernels.operation import ShapeError, internal_kernel, shape_of, upcast

T, N, K, GROUP = tkl.DTypeVar("T"), tkl.sym.N, tkl.sym.K, tkl.sym.GROUP
PANEL, NIBBLES = 64, 8
STEP = 32  # the depth that a product with one row takes at a time, under one scale
# A group's extreme is divided by each of these, and the scale that errs least is kept.
_DIVISORS = -8.0, -7.5, -7.0, -8.5, -9.0
PANELS, _GROUPS = tkl.cdiv(N, PANEL), tkl.cdiv(K, GROUP)
WORD_DIMS = PANELS, _GROUPS * (GROUP // NIBBLES), PANEL, tkl.i32
SCALE_DIMS = PANELS, _GROUPS, PANEL, tkl.bf16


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
    if type(group_size) is not int or group_size <= 0 or group_size % STEP:
        raise ShapeError(f"`group_size` must be a multiple of {STEP}, but is {group_size!r}")
    depth, columns = shape[::-1] if transpose_b else shape
    pack = _pack_transposed if transpose_b else _pack
    words, scales = pack(b.detach() if hasattr(b, "detach") else b, group_size)
    return Int4Matrix(words, scales, (depth, columns), group_size)


@internal_kernel("pack_int4", PANELS, _GROUPS)
def _pack(
    b: tkl.InputBuffer[K, N, T],
    group_size: GROUP,
    words: tkl.OutputBuffer[WORD_DIMS],
    scales: tkl.OutputBuffer[SCALE_DIMS],
) -> None:
    _pack_group(lambda k, n: b[k, n : n + PANEL], words, scales)


# `_pack` could take a transposed view, but a `tk.Array` has none.
@internal_kernel("pack_int4_transposed", PANELS, _GROUPS)
def _pack_transposed(
    b: tkl.InputBuffer[N, K, T],
    group_size: GROUP,
    words: tkl.OutputBuffer[WORD_DIMS],
    scales: tkl.OutputBuffer[SCALE_DIMS],
) -> None:
    _pack_group(lambda k, n: b[n : n + PANEL, k], words, scales)


def _pack_group(read: Any, words: Any, scales: Any) -> None:
    panel, group = tkl.program_id(0), tkl.program_id(1)

    def row(k: Any) -> Any:
        return tkl.to_dtype(upcast(read(group * GROUP + k, panel * PANEL)), tkl.f32)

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
    for w in range(GROUP // NIBBLES):
        word = tkl.constant((PANEL,), tkl.i32, 0)
        for j in tkl.range(NIBBLES):
            nibble = tkl.to_dtype(_quantized(row(w * NIBBLES + j), scale), tkl.i32) & 15
            word = word | nibble << tkl.to_dtype(4 * j, tkl.i32)
        words[panel, group * (GROUP // NIBBLES) + w, :] = word


def _quantized(x: Any, scale: Any) -> Any:
    return tkl.where(scale == 0, 0, tkl.clip(tkl.floor(x / scale + 0.5), -8, 7))


def nibble_of(words: Any, position: Any, dtype: Any = tkl.f32) -> Any:
    return tkl.to_dtype(tkl.to_dtype(words >> 4 * position, tkl.i4), dtype)


def rows_of(words: Any, scales: Any, panel: Any, first: Any, depth: Any) -> Any:
    """Some rows of a panel, in f32."""
    k = first + tkl.arange(depth)
    integers = nibble_of(words[panel, k // NIBBLES, :], tkl.to_dtype(k % NIBBLES, tkl.i32)[:, None])
    return integers * upcast(scales[panel, k // GROUP, :])


@internal_kernel("unpack_int4", PANELS, tkl.cdiv(K, STEP))
def _unpack(
    words: tkl.InputBuffer[WORD_DIMS],
    scales: tkl.InputBuffer[SCALE_DIMS],
    depth: K,
    columns: N,
    group_size: GROUP,
    out: tkl.OutputBuffer[K, N, tkl.f32],
) -> None:
    panel, k = tkl.program_id(0), tkl.program_id(1) * STEP
    tkl.store(out, (k, panel * PANEL), rows_of(words, scales, panel, k, STEP))
