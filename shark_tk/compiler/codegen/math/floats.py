"""What the math functions share: their table, the formats of f32 and f64, and exact steps."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from fractions import Fraction
from typing import TypeVar

import numpy as np

from shark_tk.compiler.codegen.common import mlir, simd
from shark_tk.compiler.codegen.common.simd import SimdValue, ValueOrLiteral, fma
from shark_tk.compiler.codegen.math.intrinsics import in_lockstep
from shark_tk.ir import dtypes
from shark_tk.ir.dtypes import FLOAT_FORMATS, DType, f32, f64

MANTISSA_BITS = {x: FLOAT_FORMATS[x].mantissa_bits for x in (f32, f64)}
BIAS = {x: FLOAT_FORMATS[x].bias for x in (f32, f64)}
LEAST_NORMAL = {dtype: 2.0 ** (1 - bias) for dtype, bias in BIAS.items()}
GREATEST = {x: float(np.finfo(x.numpy).max) for x in (f32, f64)}

LN2 = Fraction("0.693147180559945309417232121458176568075500134360255254120680009")
LN10 = Fraction("2.302585092994045684017991454684364207601101488628772976033327901")
PI = Fraction("3.141592653589793238462643383279502884197169399375105820974944592")

_Lowering = TypeVar("_Lowering", bound=Callable[..., SimdValue])

# The lowering of each elementwise operation on floats that common/arithmetic.py leaves to this
# package. Each takes f32 or f64 operands of one type, scalar or vector.
FUNCTIONS: dict[str, Callable[..., SimdValue]] = {}


def implements(name: str) -> Callable[[_Lowering], _Lowering]:
    """Enters a function in `FUNCTIONS`, under the operation's name in the tile IR."""

    def register(lowering: _Lowering) -> _Lowering:
        FUNCTIONS[name] = lowering
        return lowering

    return register


def split(exact: Fraction, dtype: DType, count: int, spare_bits: int = 0) -> list[float]:
    """Floats of falling size whose sum is nearest to `exact`.

    The first ends in `spare_bits` zeros, so that its product with a small integer is exact.
    """
    parts: list[float] = []
    for _ in range(count):
        pattern = bits_of(float(exact), dtype) & (-1 if parts else -1 << spare_bits)
        parts.append(float(np.array(pattern, dtypes.SIGNED[dtype.bits].numpy).view(dtype.numpy)))
        exact -= Fraction(parts[-1])
    return parts


def bits(x: SimdValue) -> SimdValue:
    return x.bitcast(dtypes.SIGNED[x.dtype.bits])


def bits_of(literal: float, dtype: DType) -> int:
    return int(np.array(literal, dtype.numpy).view(dtypes.SIGNED[dtype.bits].numpy))


def sign_bit(x: SimdValue) -> SimdValue:
    return bits(x) & bits_of(-0.0, x.dtype)


def with_sign_of(x: SimdValue, size: SimdValue) -> SimdValue:
    return (bits(abs(size)) | sign_bit(x)).bitcast(x.dtype)


def clamp(x: SimdValue, limit: float) -> SimdValue:
    """Clamps x to [-limit, limit]. NaN stays NaN."""
    return simd.lesser(limit, simd.greater(-limit, x))


def polynomial(x: SimdValue, coefficients: Sequence[float]) -> SimdValue:
    """Evaluates a polynomial whose coefficients are given lowest power first."""
    *lower, top = coefficients
    total = like(x, top)
    for coefficient in reversed(lower):
        total = in_lockstep(fma(total, x, coefficient))
    return total


def nearest_integer(x: SimdValue, factor: float, offset: int = 0) -> tuple[SimdValue, SimdValue]:
    """x * factor, rounded: as a float, and plus `offset` in the low bits of an integer.

    Adding a number whose last place is 1 does the rounding, if the product is far smaller than it.
    """
    shifter = 1.5 * 2.0 ** MANTISSA_BITS[x.dtype] + offset
    shifted = x + shifter if factor == 1 else fma(x, factor, shifter)
    return shifted - shifter, bits(shifted)


def power_of_two(biased: SimdValue, dtype: DType) -> SimdValue:
    """The float whose exponent field is the low bits of `biased`."""
    return (biased << MANTISSA_BITS[dtype]).bitcast(dtype)


def exact_product(a: SimdValue, b: ValueOrLiteral) -> tuple[SimdValue, SimdValue]:
    """The rounded product and its error."""
    product = a * b
    if mlir.current_target().fuses_fma:
        return product, fma(a, b, -product)
    (a_high, a_low), (b_high, b_low) = map(_halves, simd.unify(a, b))
    error = a_high * b_high - product + a_high * b_low + a_low * b_high
    return product, error + a_low * b_low


def cancelling_fma(a: SimdValue, b: ValueOrLiteral, c: SimdValue) -> SimdValue:
    """a * b + c, where the sum is far smaller than the product and so depends on all its bits."""
    if mlir.current_target().fuses_fma:
        return fma(a, b, c)
    product, error = exact_product(a, b)
    return c + product + error


def _halves(x: SimdValue) -> tuple[SimdValue, SimdValue]:
    """Splits x into two parts, so short that the product of any two such parts is exact."""
    dropped = MANTISSA_BITS[x.dtype] // 2 + 1
    high = (bits(x) + (1 << dropped - 1) & -1 << dropped).bitcast(x.dtype)
    return high, x - high


def exact_sum(larger: SimdValue, smaller: SimdValue) -> tuple[SimdValue, SimdValue]:
    """The rounded sum and its error. `larger` may also be zero."""
    total = larger + smaller
    return total, smaller - (total - larger)


def like(x: SimdValue, literal: float) -> SimdValue:
    """A constant with the type of x."""
    return simd.constant(literal, x.dtype, x.lanes)
