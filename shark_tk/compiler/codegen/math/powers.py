"""Powers with a small constant exponent, whole or half, which need no logarithm."""

from __future__ import annotations

import math
from typing import TypeAlias

from shark_tk.compiler.codegen.common import mlir
from shark_tk.compiler.codegen.common.simd import SimdValue, fma, select
from shark_tk.compiler.codegen.math import exact, floats, intrinsics
from shark_tk.compiler.loop_ir.nodes import Apply, Immediate
from shark_tk.ir.dtypes import f32, f64

_GREATEST_WHOLE, _GREATEST_HALF = 32, 2.5
# (1 - e) ** -1.5 = 1 + e P(e), as far as matters when e is under 2 ** -13.
_CORRECTION = {f32: (3 / 2, 15 / 8), f64: (3 / 2, 15 / 8, 35 / 16, 315 / 128)}

_Pair: TypeAlias = tuple[SimdValue, SimdValue | None]  # a float, and its error unless it is exact


def small_exponent(node: Apply) -> float | None:
    if node.name != "pow" or not node.dtype.is_float or not isinstance(node.args[1], Immediate):
        return None
    exponent = float(node.args[1].value)
    greatest = _GREATEST_WHOLE if exponent.is_integer() else _GREATEST_HALF
    return exponent if 1 < abs(exponent) <= greatest and (2 * exponent).is_integer() else None


def small_power(x: SimdValue, exponent: float) -> SimdValue:
    if exponent.is_integer():
        return _whole_power(x, int(exponent))
    if exponent == -1.5 and mlir.current_target().has_avx512:
        return _inverse_cube_of_root(x)
    x = select(x == -math.inf, math.inf, x)
    whole, root = x if abs(exponent) < 2 else x * x, abs(exact.sqrt(x))
    # The factor of 4 keeps the divisor a normal number for as long as the quotient is finite.
    return abs(whole * root if exponent > 0 else 4.0 / (whole * (4.0 * root)))


def _inverse_cube_of_root(x: SimdValue) -> SimdValue:
    """The inverse-square law's power. It corrects an estimate, and so spares the slow divider."""
    root = intrinsics.avx512_estimate_rsqrt(x)
    inverse = root * root
    error = fma(-x, inverse, 1.0)
    correction = error * floats.polynomial(error, _CORRECTION[x.dtype])
    return intrinsics.avx512_invert_extremes(inverse * fma(root, correction, root), x)


def _whole_power(x: SimdValue, exponent: int) -> SimdValue:
    """By repeated squaring, in twice the precision, since each squaring doubles the error."""
    base: _Pair = x, None
    if exponent < 0:
        inverse = 1.0 / x
        base = inverse, inverse * floats.cancelling_fma(-inverse, x, floats.like(x, 1.0))
    result = base
    for bit in f"{abs(exponent):b}"[1:]:
        result = _product(result, result)
        result = _product(result, base) if bit == "1" else result
    return result[0]


def _product(a: _Pair, b: _Pair) -> _Pair:
    high, low = floats.exact_product(a[0], b[0])
    for error, factor in (a[1], b[0]), (b[1], a[0]):
        low = low if error is None else fma(error, factor, low)
    total, low = floats.exact_sum(high, low)
    # At zero and at infinity the error is NaN, or would lose the sign.
    return select((abs(low) < math.inf) & (high != 0.0), total, high), low
