"""Counter-based random numbers: Philox4x32-10 (Salmon, Moraes, Dror and Shaw, 2011)."""

from __future__ import annotations

import math

from shark_tk.errors import BadTypeError
from shark_tk.ir import dtypes
from shark_tk.lang.ops import special
from shark_tk.lang.tile import Operand, Tile, as_operand, cast, explicit

__all__ = ["rand", "randn"]

_ROUNDS = 10
_MULTIPLIERS = 0xD2511F53, 0xCD9E8D57
_KEY_STEPS = 0x9E3779B9, 0xBB67AE85
_LOW = 0xFFFFFFFF


def rand(seed: Operand, offsets: Operand) -> Tile:
    """Uniform f32 numbers in [0, 1). The same seed and offset always give the same number.

    Args:
        seed: An integer, which selects the stream.
        offsets: A tile of integers, the positions in the stream. The result has its shape.

    Example:
        >>> @tk.gen.kernel(1)
        ... def f(y: tkl.OutputBuffer[2]):
        ...     y[:] = tkl.rand(0, tkl.arange(2))
        >>> f().tolist()
        [0.399..., 0.972...]
    """
    return _unit(_philox(seed, offsets)[0])


def randn(seed: Operand, offsets: Operand) -> Tile:
    """Standard normal f32 numbers, by the Box-Muller transform of `rand`'s generator.

    Args:
        seed: An integer, which selects the stream.
        offsets: A tile of integers, the positions in the stream. The result has its shape.

    Example:
        >>> @tk.gen.kernel(1)
        ... def f(y: tkl.OutputBuffer[2]):
        ...     y[:] = tkl.randn(0, tkl.arange(2))
        >>> f().tolist()
        [0.737..., -1.733...]
    """
    first, second, *_ = _philox(seed, offsets)
    radius = special.sqrt(-2 * special.log(1 - _unit(first)))
    return cast(radius * special.cos(2 * math.pi * _unit(second)), dtypes.f32)


def _unit(word: Tile) -> Tile:
    return explicit(cast(cast(word, dtypes.u32) >> 8, dtypes.i32) * 2.0**-24)


def _halves(value: Operand, what: str) -> tuple[Tile, Tile]:
    operand = as_operand(value)
    if isinstance(operand, int) and -(1 << 63) <= operand < 0:
        operand += 1 << 64
    if isinstance(operand, float) or (isinstance(operand, Tile) and not operand.dtype.is_integer):
        raise BadTypeError(f"the {what} of a random number must be an integer, but got {value!r}")
    wide = cast(operand, dtypes.u64)
    return wide & _LOW, wide >> 32


def _philox(seed: Operand, offsets: Operand) -> tuple[Tile, ...]:
    """Four random 32-bit words, each in the low half of a u64 so that products need no cast."""
    key0, key1 = _halves(seed, "seed")
    a, b = _halves(offsets, "offset")
    c = d = cast(0, dtypes.u64)
    for _ in range(_ROUNDS):
        left, right = (a & _LOW) * _MULTIPLIERS[0], (c & _LOW) * _MULTIPLIERS[1]
        a, b, c, d = (right >> 32) ^ b ^ key0, right, (left >> 32) ^ d ^ key1, left
        key0, key1 = key0 + _KEY_STEPS[0], key1 + _KEY_STEPS[1]
    return a, b, c, d
