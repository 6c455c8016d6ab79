"""to_dtype between all pairs of dtypes, and bitcast."""

import math
from fractions import Fraction

import ml_dtypes
import numpy as np
import pytest

import shark_tk as tk
import shark_tk.lang as tkl
from tests.numerics.checking import (
    DTYPES,
    EACH_DTYPE,
    FLOATS,
    INTEGERS,
    Case,
    check,
    integer_range,
    launch,
    random_values,
    special_values,
    wrapped,
)


def nearest(number, dtype):
    """Rounds once, to even, in exact arithmetic. Overflow gives infinity."""
    if number == 0 or not math.isfinite(number):
        return float(number)
    info = ml_dtypes.finfo(dtype.numpy)
    exponent = abs(number).bit_length() if isinstance(number, int) else math.frexp(number)[1]
    spacing = Fraction(2) ** (max(exponent - 1, info.minexp) - info.nmant)
    size = round(abs(Fraction(number)) / spacing) * spacing
    return math.copysign(math.inf if size > float(info.max) else size, number)


def saturated(number, dtype):
    least, greatest = integer_range(dtype)
    return 0 if math.isnan(number) else int(max(least, min(greatest, number)))


def converted(numbers, source, dtype):
    if dtype is tkl.bool:
        return np.array([number != 0 for number in numbers])
    if dtype.is_float:
        return np.array([nearest(number, dtype) for number in numbers]).astype(dtype.numpy)
    return wrapped([saturated(x, dtype) if source.is_float else int(x) for x in numbers], dtype)


def boundaries():
    """Where some conversion changes its answer: ties, and the ends of ranges."""
    for dtype in INTEGERS:
        yield Fraction(integer_range(dtype)[1] + 1)
    for dtype in FLOATS[:-1]:
        info = ml_dtypes.finfo(dtype.numpy)
        half = Fraction(float(info.eps)) / 2
        yield Fraction(float(info.max)) + half * 2 ** (info.maxexp - 1)
        for power in (0, 7, 13, 30, 62):
            yield from ((1 + odd * half) * 2**power for odd in (1, 3))
        if info.nexp < 8:
            yield from (Fraction(float(info.smallest_subnormal)) * odd / 2 for odd in (1, 3, 7))


@np.errstate(all="ignore")
def samples(dtype):
    if dtype is tkl.bool:
        return random_values(dtype, 37)
    if dtype.bits == 8:
        return np.arange(256, dtype=np.uint8).view(dtype.numpy)
    edges = [sign * edge for edge in boundaries() for sign in (1, -1)]
    if dtype.is_integer:
        near = wrapped([int(edge) + step for edge in edges for step in (-1, 0, 1)], dtype)
    else:
        at = np.array(edges, np.float64).astype(dtype.numpy)
        at = at[at != 0].view(f"i{dtype.itemsize}")
        near = np.concatenate([at - 1, at, at + 1]).view(dtype.numpy)
    return np.concatenate([special_values(dtype), near, random_values(dtype, 50)])


@np.errstate(all="ignore")
def conversion_cases(source, values):
    numbers = (values.astype(np.float64) if source.is_float else values).tolist()
    return {
        f"to {dtype}": Case(
            lambda x, t=dtype: tkl.to_dtype(x, t), converted(numbers, source, dtype)
        )
        for dtype in (*DTYPES, tkl.index)
    }


@pytest.mark.parametrize("source", EACH_DTYPE, ids=str)
def test_to_dtype(mode, source):
    values = samples(source)
    check([values], conversion_cases(source, values))


@pytest.mark.parametrize("source", [tkl.f16, tkl.f64], ids=str)
def test_to_dtype_on_scalars(source):
    values = samples(source)
    check([values], conversion_cases(source, values), one_by_one=True)


@np.errstate(all="ignore")
def test_every_16_bit_float_widens_exactly_and_comes_back(mode):
    bits = np.arange(1 << 16, dtype=np.uint16)
    half, brain = bits.view(np.float16), bits.view(ml_dtypes.bfloat16)
    cases = {
        "f16": Case(lambda h, b: tkl.to_dtype(h, tkl.f32), half.astype(np.float32)),
        "bf16": Case(lambda h, b: tkl.to_dtype(b, tkl.f32), brain.astype(np.float32)),
        "f16 back": Case(lambda h, b: -h, -half),
        "bf16 back": Case(lambda h, b: -b, -brain),
    }
    for dtype in (tkl.f8e4m3fn, tkl.f8e5m2, tkl.bf16):
        expected = half.astype(np.float32).astype(dtype.numpy)
        cases[f"f16 to {dtype}"] = Case(lambda h, b, t=dtype: tkl.to_dtype(h, t), expected)
    check([half, brain], cases)


def viewed(raw, dtype):
    if dtype.bits != 4:
        return raw.view(dtype.numpy)
    nibbles = np.stack([raw & 15, raw >> 4], axis=-1).reshape(len(raw), -1)
    return wrapped(nibbles.astype(object), dtype)


RAW = np.random.default_rng(0).integers(0, 256, (3, 40), np.uint8)


def test_bitcast_between_equal_widths_keeps_every_bit(mode):
    sources = [dtype for dtype in DTYPES if dtype.bits >= 8]
    signalling = np.array([0x7FF0_0001_7F80_0001, 0xFF81_FC01_0001_8001], np.uint64).view(np.uint8)
    raw = np.concatenate([RAW, np.resize(signalling, (1, 40))])

    def case(position, dtype):
        unsigned = getattr(tkl, f"u{dtype.bits}")
        return Case(
            lambda *tiles: tkl.bitcast(tkl.bitcast(tiles[position], dtype), unsigned),
            viewed(raw, unsigned),
        )

    cases = {
        f"{source} as {dtype}": case(position, dtype)
        for position, source in enumerate(sources)
        for dtype in sources
        if dtype.bits == source.bits
    }
    check([viewed(raw, source) for source in sources], cases)


@pytest.mark.parametrize("source", [tkl.i4, tkl.u4, tkl.bf16, tkl.i64], ids=str)
def test_bitcast_scales_the_last_extent(mode, source):
    targets = tkl.i4, tkl.u4, tkl.i8, tkl.f8e5m2, tkl.u16, tkl.f16, tkl.i32, tkl.u64, tkl.f64
    cases = {str(t): Case(lambda x, t=t: tkl.bitcast(x, t), viewed(RAW, t)) for t in targets}
    check([viewed(RAW, source)], cases)


@pytest.mark.parametrize(
    ("function", "message"),
    [
        (lambda x: tkl.bitcast(x, tkl.f64), "multiple of 2"),
        (lambda x: tkl.bitcast(x[0], tkl.i8), "widths differ"),
        (lambda x: tkl.bitcast(x, tkl.bool), "to_dtype"),
        (lambda x: tkl.bitcast(x > 0, tkl.i8), "to_dtype"),
    ],
)
def test_bitcast_refuses(mode, function, message):
    with pytest.raises(tk.Error, match=message):
        launch(lambda x: function(x[:]), [], [np.zeros(3, np.float32)])
