"""The circular functions and their inverses."""

from __future__ import annotations

import math

from shark_tk.compiler.codegen.common.simd import SimdValue, fma, greater, lesser, select
from shark_tk.compiler.codegen.math import coefficients, exact, floats
from shark_tk.compiler.codegen.math.floats import PI, polynomial


@floats.implements("sin")
def sin(x: SimdValue) -> SimdValue:
    return (floats.bits(_sine(abs(x), 0)) ^ floats.sign_bit(x)).bitcast(x.dtype)


@floats.implements("cos")
def cos(x: SimdValue) -> SimdValue:
    return _sine(x, 1)


@floats.implements("tan")
def tan(x: SimdValue) -> SimdValue:
    """The quotient is corrected by what the sine and the cosine lose as they are rounded."""
    quadrant, rest = _reduced(abs(x), 0)
    square, is_even = rest * rest, (quadrant & 1) == 0
    sine = rest, rest * square * polynomial(square, coefficients.SIN[x.dtype])
    cosine = floats.like(x, 1.0), square * polynomial(square, coefficients.COS[x.dtype])
    top, top_low = (select(is_even, a, -b) for a, b in zip(sine, cosine, strict=True))
    bottom, bottom_low = (select(is_even, b, a) for a, b in zip(sine, cosine, strict=True))
    value = (top + top_low) / (bottom + bottom_low)
    lost = fma(-value, bottom_low, floats.cancelling_fma(-value, bottom, top) + top_low)
    value += lost / (bottom + bottom_low)
    return (floats.bits(value) ^ floats.sign_bit(x)).bitcast(x.dtype)


@floats.implements("atan2")
def atan2(y: SimdValue, x: SimdValue) -> SimdValue:
    """It finds the angle from the nearer axis, and then reflects that into its octant."""
    near, far = lesser(abs(y), abs(x)), greater(abs(y), abs(x))
    slope = select(near == math.inf, 1.0, select(far == 0.0, 0.0, near / far))
    square = slope * slope
    angle = fma(slope * square, polynomial(square, coefficients.ATAN[x.dtype]), slope)
    for is_reflected, turn in (abs(y) > abs(x), PI / 2), (floats.bits(x) < 0, PI):
        high, low = floats.split(turn, x.dtype, 2)
        angle = select(is_reflected, high - (angle - low), angle)
    return select((x != x) | (y != y), math.nan, floats.with_sign_of(y, angle))


@floats.implements("atan")
def atan(x: SimdValue) -> SimdValue:
    return atan2(x, floats.like(x, 1.0))


@floats.implements("asin")
def asin(x: SimdValue) -> SimdValue:
    return atan2(x, _other_side(x))


@floats.implements("acos")
def acos(x: SimdValue) -> SimdValue:
    return atan2(_other_side(x), x)


def _other_side(x: SimdValue) -> SimdValue:
    """Of a right triangle whose hypotenuse is 1."""
    return exact.sqrt(floats.cancelling_fma(-x, x, floats.like(x, 1.0)))


def _sine(x: SimdValue, quarter_turns: int) -> SimdValue:
    """The sine of x plus some quarter turns."""
    quadrant, rest = _reduced(x, quarter_turns)
    square = rest * rest
    sine = fma(rest * square, polynomial(square, coefficients.SIN[x.dtype]), rest)
    cosine = polynomial(square, (1.0, *coefficients.COS[x.dtype]))
    value = select((quadrant & 1) == 0, sine, cosine)
    signed = floats.bits(value) ^ (quadrant >> 1 << x.dtype.bits - 1)
    return signed.bitcast(x.dtype)


def _reduced(x: SimdValue, quarter_turns: int) -> tuple[SimdValue, SimdValue]:
    """The nearest whole number of quarter turns, and the rest."""
    whole, quadrant = floats.nearest_integer(x, float(2 / PI), quarter_turns)
    rest = x
    for part in floats.split(PI / 2, x.dtype, 3):
        rest = floats.cancelling_fma(whole, -part, rest)
    # For a huge x the rest is noise, but a sine then still lies in [-1, 1].
    return quadrant, floats.clamp(rest, 1.0)
