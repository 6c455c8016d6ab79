"""Float operations with no polynomial: rounding, roots, `fma`, `//`, `%`, and literal zeros."""

from __future__ import annotations

import math
from collections.abc import Sequence

from shark_tk.compiler.codegen.common import control, mlir, simd
from shark_tk.compiler.codegen.common.simd import SimdValue, call, fma, select
from shark_tk.compiler.codegen.math import floats, intrinsics
from shark_tk.compiler.loop_ir.nodes import Apply, is_zero


@floats.implements("round")
def nearest(x: SimdValue) -> SimdValue:
    """Adding a number whose last place is 1 rounds, with ties to even."""
    shifter = 2.0 ** floats.MANTISSA_BITS[x.dtype]
    return select(abs(x) < shifter, floats.with_sign_of(x, abs(x) + shifter - shifter), x)


@floats.implements("trunc")
def trunc(x: SimdValue) -> SimdValue:
    return floats.with_sign_of(x, call("math.floor", abs(x)))


@floats.implements("copysign")
def copysign(size: SimdValue, sign: SimdValue) -> SimdValue:
    return floats.with_sign_of(sign, size)


@floats.implements("hypot")
def hypot(a: SimdValue, b: SimdValue) -> SimdValue:
    """Very large or small sides are scaled by a power of two, so that their squares fit."""
    limit, longer = 2.0 ** (floats.BIAS[a.dtype] // 3), simd.greater(abs(a), abs(b))
    up, down = floats.like(a, limit**2), floats.like(a, limit**-2)
    scale = select(longer > limit, down, select(longer < 1 / limit, up, 1.0))
    inverse = select(longer > limit, up, select(longer < 1 / limit, down, 1.0))
    x, y = a * scale, b * scale
    is_infinite = (abs(a) == math.inf) | (abs(b) == math.inf)
    return select(is_infinite, math.inf, sqrt(fma(x, x, y * y)) * inverse)


@floats.implements("sqrt")
def sqrt(x: SimdValue) -> SimdValue:
    return intrinsics.ptx_sqrt(x) if intrinsics.has_ptx(x) else call("math.sqrt", x)


@floats.implements("rsqrt")
def rsqrt(x: SimdValue) -> SimdValue:
    """1 / sqrt(x). On CUDA the two become one instruction, which is only within 2 ulp."""
    return 1.0 / call("math.sqrt", x)


@floats.implements("fma")
def fma_rounded_once(a: SimdValue, b: SimdValue, c: SimdValue) -> SimdValue:
    """a * b + c with one rounding, which is emulated where the target's `fma` has two.

    The emulation rounds the sum of the two errors to odd, so that it cannot make a false tie.
    """
    if mlir.current_target().fuses_fma:
        return simd.fence(fma(a, b, c))  # LLVM makes it a plain multiply if c is -0.0
    product, product_error = floats.exact_product(a, b)
    total, total_error = _unordered_sum(c, product)
    low, lost = _unordered_sum(total_error, product_error)
    is_too_large = (floats.bits(low) ^ floats.bits(lost)) < 0
    odd = (floats.bits(low) - is_too_large.to(floats.bits(low).dtype) | 1).bitcast(a.dtype)
    is_ordinary = (low != 0.0) & (abs(low) < math.inf)
    return select(is_ordinary, total + select(lost == 0.0, low, odd), a * b + c)


def _unordered_sum(a: SimdValue, b: SimdValue) -> tuple[SimdValue, SimdValue]:
    """The rounded sum and its error. Unlike in `exact_sum`, either term may be the larger."""
    total = a + b
    from_b = total - a
    return total, (a - (total - from_b)) + (b - from_b)


@floats.implements("mod")
def mod(a: SimdValue, b: SimdValue) -> SimdValue:
    """Python's `%`, with the same bits as NumPy's."""
    remainder = _truncated_remainder(a, b)
    return floats.with_sign_of(b, select(_differs_in_sign(remainder, b), remainder + b, remainder))


@floats.implements("floordiv")
def floordiv(a: SimdValue, b: SimdValue) -> SimdValue:
    """Python's `//`, with the same bits as NumPy's."""
    remainder = _truncated_remainder(a, b)
    nearly_whole = (a - remainder) / b
    nearly_whole = select(_differs_in_sign(remainder, b), nearly_whole - 1.0, nearly_whole)
    whole = call("math.floor", nearly_whole)
    whole = select(nearly_whole - whole > 0.5, whole + 1.0, whole)
    quotient = a / b
    return select(b == 0.0, quotient, floats.with_sign_of(quotient, whole))


def _differs_in_sign(remainder: SimdValue, b: SimdValue) -> SimdValue:
    return (remainder != 0.0) & ((remainder < 0.0) ^ (b < 0.0))


def _truncated_remainder(a: SimdValue, b: SimdValue) -> SimdValue:
    """C's fmod, by long division. Each step is exact, and removes nearly a mantissa of bits."""
    places = floats.MANTISSA_BITS[a.dtype]
    divisor = abs(b)

    def step(carried: list[SimdValue]) -> list[SimdValue]:
        _, rest = carried
        gap = (floats.bits(rest) - floats.bits(divisor)) >> places
        scaled_bits = floats.bits(divisor) + (simd.greater(gap - (places - 2), 0) << places)
        scaled = scaled_bits.bitcast(a.dtype)
        digit = call("math.floor", rest / scaled)
        is_rounded_up = floats.bits(_subtract_multiple(rest, digit, scaled)) < 0
        reduced = _subtract_multiple(rest, select(is_rounded_up, digit - 1.0, digit), scaled)
        rest = select(rest >= divisor, reduced, rest)
        return [simd.any_lane(rest >= divisor), rest]

    is_defined = (abs(a) < math.inf) & (divisor >= floats.LEAST_NORMAL[a.dtype])
    start = select(is_defined, abs(a), math.nan)
    _, remainder = control.loop_while([simd.any_lane(start >= divisor), start], step)
    return floats.with_sign_of(a, remainder)


def _subtract_multiple(rest: SimdValue, digit: SimdValue, scaled: SimdValue) -> SimdValue:
    if mlir.current_target().fuses_fma:
        return fma(-digit, scaled, rest)
    scale = select(rest > 1.0, floats.like(rest, 0.5), 1.0)  # or the product alone could overflow
    return floats.cancelling_fma(-digit, scaled * scale, rest * scale) / scale


def has_literal_zero(node: Apply) -> bool:
    is_arithmetic = node.name in ("add", "sub", "mul")
    return is_arithmetic and node.dtype.is_float and any(map(is_zero, node.args))


def with_literal_zero(node: Apply, operands: Sequence[SimdValue]) -> SimdValue:
    """Adds, subtracts or multiplies on the bits, for a target that `folds_literal_zeros`."""
    a, b = map(floats.bits, simd.unify(*operands))
    sign = floats.bits_of(-0.0, node.dtype)
    if node.name == "sub":
        b ^= sign
    zero, other = (a, b) if is_zero(node.args[0]) else (b, a)
    size = other & ~sign
    if node.name == "mul":
        is_finite = size < floats.bits_of(math.inf, node.dtype)
        result = select(is_finite, (zero ^ other) & sign, floats.bits_of(math.nan, node.dtype))
    else:
        result = select(size == 0, zero & other, other)
    return result.bitcast(node.dtype)
