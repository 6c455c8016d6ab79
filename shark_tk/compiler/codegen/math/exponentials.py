"""Exponentials, logarithms, and what is built on them: hyperbolic functions, erf and powers.

An exponential splits its argument into a whole power of two and a small rest, which a polynomial
covers. A logarithm writes x as 2**k * (1 + f). With s = f / (2 + f), it is k ln 2 + 2 atanh(s).
"""

from __future__ import annotations

import functools
import math
from collections.abc import Callable, Sequence
from fractions import Fraction

from shark_tk.compiler.codegen.common import mlir
from shark_tk.compiler.codegen.common.simd import SimdValue, call, fma, greater, lesser, select
from shark_tk.compiler.codegen.math import coefficients, floats, intrinsics
from shark_tk.compiler.codegen.math.floats import (
    BIAS,
    LN2,
    LN10,
    exact_product,
    exact_sum,
    polynomial,
)
from shark_tk.ir.dtypes import f32, f64, i32

# Beyond these arguments the functions round to 1.
_TANH_LIMIT = {f32: 10.0, f64: 20.0}
_ERF_LIMIT = {f32: 4.0, f64: 6.0}
_ERFC_LIMIT = {f32: 9.3, f64: 26.6}  # and this one to 0
_FLAT = 40.0  # e to minus this is lost beside 1
_EXPONENT_BITS = 11
_ERF = coefficients.ERF_F32 | coefficients.ERF_F64


@floats.implements("exp")
def exp(x: SimdValue, low: SimdValue | None = None) -> SimdValue:
    """e**(x + low), where `low` extends the precision of x and is far less than 1."""
    if intrinsics.has_ptx(x) and low is None:
        return _exp_by_instruction(x)
    if low is None and not mlir.current_target().has_avx512:  # scalars and vectors must agree
        return _exp_with_one_factor(x, may_overflow=True)
    rest = functools.partial(_rest_of_exp, low=low)
    return _exponential(x, float(1 / LN2), rest, coefficients.EXP[x.dtype])


@floats.implements("exp_nonpositive")
def exp_nonpositive(x: SimdValue) -> SimdValue:
    return _exp_with_one_factor(x, may_overflow=False)


def _rest_of_exp(x: SimdValue, whole: SimdValue, low: SimdValue | None = None) -> SimdValue:
    spare_bits = 0 if mlir.current_target().fuses_fma else _EXPONENT_BITS
    ln2, ln2_low = floats.split(LN2, x.dtype, 2, spare_bits)
    difference = fma(whole, -ln2_low, fma(whole, -ln2, x))
    return difference if low is None else difference + low


def _exp_with_one_factor(x: SimdValue, *, may_overflow: bool) -> SimdValue:
    """The greatest float stands in for the power of two above it, and the least results flush.

    That costs the largest results an ulp. It would not do for exp2 or pow, whose exact result can
    be that power.
    """
    bias, ln2 = BIAS[x.dtype], float(LN2)
    x = greater(-bias * ln2, x)
    x = lesser((bias + 1.25) * ln2, x) if may_overflow else x
    whole, biased = floats.nearest_integer(x, 1 / ln2, bias)
    factor = floats.power_of_two(biased, x.dtype)
    factor = lesser(factor, floats.GREATEST[x.dtype]) if may_overflow else factor
    return polynomial(_rest_of_exp(x, whole), (1.0, *coefficients.EXP[x.dtype])) * factor


def _exp_by_instruction(x: SimdValue) -> SimdValue:
    """2**(x log2 e). The rounding error of that product is put back as a factor near 1."""
    log2_e, log2_e_low = floats.split(1 / LN2, f32, 2)
    exponent, lost = exact_product(x, log2_e)
    factor = fma(fma(x, log2_e_low, lost), float(LN2), 1.0)
    # For a huge x the factor is anything but zero, even NaN, and must leave 0 and infinity alone.
    return intrinsics.ptx_exp2(exponent) * call("arith.minnumf", abs(factor), 2.0)


@floats.implements("exp2")
def exp2(x: SimdValue) -> SimdValue:
    if intrinsics.has_ptx(x):
        return intrinsics.ptx_exp2(x)
    return _exponential(x, 1, lambda x, whole: x - whole, coefficients.EXP2[x.dtype])


@floats.implements("exp2_nonpositive")
def exp2_nonpositive(x: SimdValue) -> SimdValue:
    x = greater(-BIAS[x.dtype], x)
    whole, biased = floats.nearest_integer(x, 1, BIAS[x.dtype])
    factor = floats.power_of_two(biased, x.dtype)
    return polynomial(x - whole, (1.0, *coefficients.EXP2[x.dtype])) * factor


def _exponential(
    x: SimdValue,
    log2_base: float,
    rest: Callable[[SimdValue, SimdValue], SimdValue],
    series: Sequence[float],
) -> SimdValue:
    bias = BIAS[x.dtype]
    if intrinsics.has_avx512(x):
        # For a huge x the rest is noise. Any positive factor will do then, so it is only bounded.
        whole, _ = floats.nearest_integer(x, log2_base)
        bounded = intrinsics.avx512_clamp(rest(x, whole), 1.0)
        return intrinsics.avx512_scale(polynomial(bounded, (1.0, *series)), whole)
    x = floats.clamp(x, 1.5 * bias / log2_base)
    whole, biased = floats.nearest_integer(x, log2_base, 2 * bias)
    # Two factors reach the exponents at which the result overflows and underflows.
    half = biased >> 1
    first, second = (floats.power_of_two(part, x.dtype) for part in (half, biased - half))
    return polynomial(rest(x, whole), (1.0, *series)) * first * second


def _expm1(x: SimdValue) -> SimdValue:
    """e**x - 1, for moderate x. One float serves for ln 2, as both callers are flat for large x."""
    whole, biased = floats.nearest_integer(x, float(1 / LN2), BIAS[x.dtype])
    rest = floats.cancelling_fma(whole, -float(LN2), x)
    small = fma(rest * rest, polynomial(rest, coefficients.EXPM1[x.dtype]), rest)
    scale = floats.power_of_two(biased, x.dtype)
    return fma(small, scale, scale - 1.0)


def _split_exp(
    x: SimdValue, shift: int, low: SimdValue | None = None
) -> tuple[SimdValue, SimdValue]:
    """`small` and a power of two, with 2**shift * e**(x + low) = power * (1 + small).

    This is more accurate than `exp`. A shift of -2 leaves room for a result near overflow.
    """
    whole, biased = floats.nearest_integer(x, float(1 / LN2), BIAS[x.dtype] + shift)
    ln2, ln2_low = floats.split(LN2, x.dtype, 2, _EXPONENT_BITS)
    correction = whole * -ln2_low if low is None else fma(whole, -ln2_low, low)
    near = fma(whole, -ln2, x)
    rest = near + correction
    tail = fma(rest * rest, polynomial(rest, coefficients.EXPM1[x.dtype]), correction)
    return near + tail, floats.power_of_two(biased, x.dtype)


def _limited(x: SimdValue) -> SimdValue:
    """Limits x to where even half of e**x overflows, but `_split_exp`'s quarter does not."""
    return lesser((BIAS[x.dtype] + 2.25) * float(LN2), x)


@floats.implements("expm1")
def expm1(x: SimdValue) -> SimdValue:
    small, power = _split_exp(greater(-_FLAT, _limited(x)), -2)
    return select(abs(x) < math.exp(-_FLAT), x, 4.0 * fma(small, power, power - 0.25))


@floats.implements("sinh")
def sinh(x: SimdValue) -> SimdValue:
    small, power = _split_exp(_limited(abs(x)), -2)
    grown = 4.0 * fma(small, power, power - 0.25)
    moderate = 0.5 * (grown + grown / (grown + 1.0))
    size = select(abs(x) < _FLAT, moderate, 2.0 * fma(small, power, power))
    return select(abs(x) < math.exp(-_FLAT), x, floats.with_sign_of(x, size))


@floats.implements("cosh")
def cosh(x: SimdValue) -> SimdValue:
    small, power = _split_exp(_limited(abs(x)), -2)
    half = 2.0 * fma(small, power, power)
    return half + 0.25 / half


@floats.implements("erfc")
def erfc(x: SimdValue) -> SimdValue:
    """exp(-x**2) times a slowly changing factor. Each division's error is found and put back."""
    size, one = lesser(_ERFC_LIMIT[x.dtype], abs(x)), floats.like(x, 1.0)
    t = (size - 4.0) / (size + 4.0)
    t += floats.cancelling_fma(-t, size, fma(t + 1.0, -4.0, size)) / (size + 4.0)
    excess, divisor = polynomial(t, coefficients.ERFC[x.dtype]), fma(size, 2.0, 1.0)
    factor = (excess + 1.0) / divisor
    lost = (floats.cancelling_fma(size * -2.0, factor, one) - factor + excess) / divisor
    square, square_low = exact_product(size, size)
    small, power = _split_exp(-square, 0, -square_low)
    tail = (factor + fma(factor, small, lost)) * power
    tail = select(abs(x) > _ERFC_LIMIT[x.dtype], 0.0, select(x == 0.0, 1.0, tail))
    return select(x < 0.0, 2.0 - tail, tail)


@floats.implements("tanh")
def tanh(x: SimdValue) -> SimdValue:
    size = lesser(_TANH_LIMIT[x.dtype], abs(x))
    grown = _expm1(size + size)
    return floats.with_sign_of(x, grown / (grown + 2.0))


@floats.implements("erf")
def erf(x: SimdValue) -> SimdValue:
    size = lesser(_ERF_LIMIT[x.dtype], abs(x))
    log_erfc = fma(size, polynomial(size, _ERF[x.dtype]), -size)
    return floats.with_sign_of(x, _expm1(log_erfc))


@floats.implements("log")
def log(x: SimdValue) -> SimdValue:
    k, f = _decompose(x)
    return _with_special_cases(x, fma(k, float(LN2), _log1p_near_zero(f)))


@floats.implements("log2")
def log2(x: SimdValue) -> SimdValue:
    k, f = _decompose(x)
    return _with_special_cases(x, fma(_log1p_near_zero(f), float(1 / LN2), k))


@floats.implements("log10")
def log10(x: SimdValue) -> SimdValue:
    """From the extended logarithm, so that a power of ten gives a whole number."""
    (high, low), (factor, factor_low) = _extended_log(x), floats.split(1 / LN10, x.dtype, 2)
    product, error = exact_product(high, factor)
    return _with_special_cases(x, product + fma(low, factor, fma(high, factor_low, error)))


@floats.implements("cbrt")
def cbrt(x: SimdValue) -> SimdValue:
    """One step of Newton's method mends the error that the logarithm's size brings."""
    size = abs(x)
    guess = exp2(log2(size) * (1 / 3))
    root = fma(size / (guess * guess) - guess, 1 / 3, guess)
    is_ordinary = (size >= floats.LEAST_NORMAL[x.dtype]) & (size < math.inf)
    return select(is_ordinary, floats.with_sign_of(x, root), x)


@floats.implements("log1p")
def log1p(x: SimdValue) -> SimdValue:
    total = x + 1.0
    k, f = _decompose(total)
    lost = (x - (total - 1.0)) / total
    result = _with_special_cases(total, fma(k, float(LN2), _log1p_near_zero(f) + lost))
    return select(x == 0.0, x, result)


@floats.implements("pow")
def power(base: SimdValue, exponent: SimdValue) -> SimdValue:
    size = abs(base)
    if base.dtype is f32 and mlir.current_target().has_f64:
        # The logarithm needs 8 more bits than the result has.
        result = exp2(log2(size.to(f64)) * exponent.to(f64)).to(f32)
    else:
        result = _positive_power(size, exponent)
    is_whole = call("math.floor", exponent) == exponent
    is_odd = is_whole & (call("math.floor", exponent * 0.5) != exponent * 0.5)
    result = select(size == 1.0, 1.0, result)
    # Not `with_sign_of`: LLVM 15, as in lavapipe, miscompiles that under a mask on AVX-512.
    result = select(is_odd & (floats.bits(base) < 0), -result, result)
    result = select((base < 0.0) & (size < math.inf) & ~is_whole, math.nan, result)
    return select(exponent == 0.0, 1.0, result)


def _decompose(x: SimdValue) -> tuple[SimdValue, SimdValue]:
    """k and f, with 1 + f between the roots of 1/2 and 2, for a positive normal x."""
    places = floats.MANTISSA_BITS[x.dtype]
    k = (floats.bits(x) - floats.bits_of(math.sqrt(0.5), x.dtype)) >> places
    mantissa = (floats.bits(x) - (k << places)).bitcast(x.dtype)
    return k.to(i32).to(x.dtype), mantissa - 1.0


def _log1p_near_zero(f: SimdValue) -> SimdValue:
    """log(1 + f). Writing 2 s as f - s f leaves the rounding of s only in the smaller term."""
    s = f / (f + 2.0)
    square = s * s
    return fma(s, fma(square, polynomial(square, coefficients.ATANH[f.dtype]), -f), f)


def _with_special_cases(x: SimdValue, logarithm: SimdValue) -> SimdValue:
    below = select(x < 0.0, math.nan, floats.like(x, -math.inf))
    return select(x < floats.LEAST_NORMAL[x.dtype], below, select(x < math.inf, logarithm, x))


def _positive_power(base: SimdValue, exponent: SimdValue) -> SimdValue:
    high, low = _extended_log(base)
    product, error = exact_product(_with_special_cases(base, high), exponent)
    is_in_range = abs(product) < 1000.0  # beyond, the error is neither needed nor small
    return exp(product, select(is_in_range, fma(low, exponent, error), 0.0))


def _extended_log(x: SimdValue) -> tuple[SimdValue, SimdValue]:
    """The logarithm to about 11 more bits than x has, as a sum of two."""
    k, f = _decompose(x)
    divisor, divisor_low = exact_sum(floats.like(f, 2.0), f)
    s = f / divisor
    s_low = fma(-s, divisor_low, floats.cancelling_fma(-s, divisor, f)) / divisor

    square, square_low = exact_product(s, s)
    cube, cube_low = exact_product(square, s)
    two_thirds, two_thirds_low = floats.split(Fraction(2, 3), x.dtype, 2)
    cubic, low = exact_product(cube, two_thirds)
    low = fma(fma(square_low, s, cube_low), two_thirds, fma(cube, two_thirds_low, low))
    low = fma(s_low, polynomial(square, (2.0, 2.0, 2.0)), low)  # the slope is 2 / (1 - s**2)
    low = fma(cube * square, polynomial(square, coefficients.ATANH_TAIL[f64]), low)

    ln2, ln2_low = floats.split(LN2, x.dtype, 2)
    whole, whole_low = exact_product(k, ln2)
    series, series_low = exact_sum(s + s, cubic)
    high, high_low = exact_sum(whole, series)
    return exact_sum(high, low + (series_low + high_low + fma(k, ln2_low, whole_low)))
