"""Casts between all dtypes, with the language's rounding and saturation.

Narrow floats are converted with integer arithmetic, from their rows in ir/dtypes.py. Only f16 uses
the hardware: IREE's conversions of the others mishandle NaN, and not every target has them.
"""

from __future__ import annotations

import math
from typing import assert_never

from iree.compiler import ir

from shark_tk.compiler.codegen.common import mlir
from shark_tk.compiler.codegen.common.simd import SimdValue, greater, make, select
from shark_tk.errors import CompileError
from shark_tk.ir import dtypes
from shark_tk.ir.dtypes import FLOAT_FORMATS, DType, Encoding, FloatFormat, f32, f64, u8, u16, u32

_HALF = FLOAT_FORMATS[dtypes.f16]


def cast(x: SimdValue, dtype: DType) -> SimdValue:
    if x.dtype is dtype:
        return x
    if dtypes.is_narrow_float(x.dtype):
        return cast(_widen(x), dtype)
    if dtype is dtypes.bool:
        return x != 0
    if dtypes.is_narrow_float(dtype):
        return _narrow(_to_f32_for_rounding(x, dtype), dtype)
    if x.dtype.is_float and not dtype.is_float:
        return _saturate(x, dtype)
    return _wrap_nibble(x, dtype) if dtype.bits == 4 else x.to(dtype)


def to_storage(x: SimdValue) -> SimdValue:
    return cast(x, mlir.storage_dtype(x.dtype))


def _wrap_nibble(x: SimdValue, dtype: DType) -> SimdValue:
    return (x.to(dtypes.arithmetic_dtype(dtype)) << 4 >> 4).bitcast(dtype)


def _saturate(x: SimdValue, dtype: DType) -> SimdValue:
    least, greatest = dtypes.integer_range(dtype)
    too_high = x >= float(greatest + 1)
    inside = select(too_high | (x != x), 0.0, greater(x, float(least)))
    wide = dtype if dtype.bits >= 32 else dtypes.i32
    return select(too_high, greatest, inside.to(wide)).to(dtype)


def _to_f32_for_rounding(x: SimdValue, dtype: DType) -> SimdValue:
    """An f32 that rounds to `dtype` as `x` itself would: where inexact, its last bit is set."""
    # f32 is exact up to 2**24, and a larger integer overflows most narrow floats anyway.
    is_safe = x.dtype.bits <= 16 or FLOAT_FORMATS[dtype].largest < 2**24
    if x.dtype is f32 or (is_safe and not x.dtype.is_float):
        return x.to(f32)
    if x.dtype.is_integer:
        # Replace the low bits with a sticky bit. How many go depends on the value's size, so that
        # what is left fits in an f32 and still has ten or more significant bits.
        size, short = abs(x.to(f32)), x
        for power, count in ((24, 14), (38, 28), (52, 42)):
            if power < x.dtype.bits:
                low = (1 << count) - 1
                short = select(size < 2.0**power, short, (x | (x & low) + low) >> count << count)
        return short.to(f32)
    nearest = x.to(f32)
    back = nearest.to(f64)
    toward_zero = nearest.bitcast(u32) - (abs(back) > abs(x)).to(u32)
    odd = toward_zero | ((back != x) & (x == x)).to(u32)
    return odd.bitcast(f32)


def _half_type(lanes: int) -> object:
    return ir.VectorType.get([lanes], ir.F16Type.get()) if lanes else ir.F16Type.get()


def _from_half_bits(bits: SimdValue) -> SimdValue:
    half = mlir.value("arith.bitcast", [bits.value], _half_type(bits.lanes))
    return make("arith.extf", [SimdValue(half, dtypes.f16, bits.lanes)], f32, bits.lanes)


def _widen(x: SimdValue) -> SimdValue:
    """A narrow float as an f32, which is exact."""
    if x.dtype is dtypes.f16:
        return _from_half_bits(x)
    if x.dtype is dtypes.bf16:  # the top half of an f32
        return (x.bitcast(u16).to(u32) << 16).bitcast(f32)
    format = FLOAT_FORMATS[x.dtype]
    if x.dtype.bits != 8 or format.exponent_bits > _HALF.exponent_bits:
        raise CompileError(f"codegen/common/conversions.py cannot decode {x.dtype}")
    return _decode_fp8(x.bitcast(u8).to(u16), format)


def _decode_fp8(bits: SimdValue, format: FloatFormat) -> SimdValue:
    """Moves the fields into an f16, whose conversion handles subnormals, then mends the bias."""
    has_half_exponent = format.exponent_bits == _HALF.exponent_bits
    if has_half_exponent and (format.bias, format.encoding) == (_HALF.bias, _HALF.encoding):
        return _from_half_bits(bits << 8)

    def finite(magnitude: SimdValue) -> SimdValue:
        half = (bits & 0x80) << 8 | magnitude << _HALF.mantissa_bits - format.mantissa_bits
        return _from_half_bits(half) * 2.0 ** (_HALF.bias - format.bias)

    magnitude = bits & 0x7F
    value = finite(magnitude)
    if has_half_exponent:  # f16 would take the highest exponent for infinity, so use one less
        step = 1 << format.mantissa_bits
        value = select(magnitude < 0x80 - step, value, finite(magnitude - step) * 2.0)
    match format.encoding:
        case Encoding.IEEE:
            special = select(magnitude == format.overflow, value * math.inf, math.nan)
            return select(magnitude < format.overflow, value, special)
        case Encoding.FN:
            return select(magnitude == format.nan, math.nan, value)
        case Encoding.FNUZ:
            return select(bits == format.nan, math.nan, value)
    assert_never(format.encoding)


def _narrow(x: SimdValue, dtype: DType) -> SimdValue:
    if dtype is dtypes.f16 and mlir.current_target().rounds_to_f16:
        half = mlir.value("arith.truncf", [x.value], _half_type(x.lanes))
        return make("arith.bitcast", [SimdValue(half, dtype, x.lanes)], dtype, x.lanes)
    bits = x.bitcast(u32)
    if dtype is dtypes.bf16:
        return select(x != x, bits >> 16 | 0x40, _round_off(bits, 16)).to(u16).bitcast(dtype)
    format = FLOAT_FORMATS[dtype]
    mantissa, bias, overflow = format.mantissa_bits, format.bias, format.overflow
    sign = 1 << dtype.bits - 1
    size = abs(x)
    normal = _round_off(size.bitcast(u32), 23 - mantissa) - (127 - bias << mantissa)
    # Adding a number whose last place is the subnormals' spacing makes the hardware round.
    spacer = 2.0 ** (1 - bias - mantissa + 23)
    subnormal = (size + spacer).bitcast(u32) & sign - 1
    code = select(size < 2.0 ** (1 - bias), subnormal, select(normal < overflow, normal, overflow))
    signed = select(x != x, format.nan, code) | (bits >> 32 - dtype.bits & sign)
    if format.encoding is Encoding.FNUZ:
        signed = select(size <= 2.0 ** -(bias + mantissa), 0, signed)  # it has no -0.0
    return signed.to(dtypes.UNSIGNED[dtype.bits]).bitcast(dtype)


def _round_off(bits: SimdValue, count: int) -> SimdValue:
    """Drop the low bits, rounding to nearest even."""
    return (bits + ((1 << count - 1) - 1) + (bits >> count & 1)) >> count
