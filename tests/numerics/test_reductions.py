"""Reductions and scans on every dtype."""

import functools

import ml_dtypes
import numpy as np
import pytest

import shark_tk as tk
import shark_tk.lang as tkl
from tests.numerics.checking import (
    EACH_DTYPE,
    Case,
    check,
    integer_range,
    launch,
    random_values,
    special_values,
)

SHAPE = 7, 37
N = tkl.sym.N


def extremes(dtype):
    if dtype is tkl.bool:
        return False, True
    if dtype.is_integer:
        return integer_range(dtype)
    return (-448, 448) if dtype is tkl.f8e4m3fn else (-np.inf, np.inf)


def widened(x, dtype):
    """In the dtype of a sum."""
    if dtype.is_float:
        return x if dtype is tkl.f64 else x.astype(np.float32)
    return x.astype(np.uint64 if dtype.kind == "unsigned" else np.int64)


def data(dtype):
    """Floats are small powers of two, whose sums and products are exact in any order."""
    rng = np.random.default_rng(0)
    x = random_values(dtype, SHAPE)
    if dtype.is_float:
        x = rng.choice([-2, -1, -0.5, 0.5, 1, 2], SHAPE).astype(dtype.numpy)
        x[3, [20, 33]], x[4, 35] = np.nan, extremes(dtype)[1]
    x[1], x[2] = extremes(dtype)  # rows that look like no element at all
    if dtype is tkl.f8e4m3fn:
        x[1:3, 5:] = 1  # or the products would overflow in some orders
    mask = rng.random(SHAPE) < 0.6
    mask[5], mask[:, 0], mask[3, 20] = False, False, False
    return x, mask


def first_extreme(function, x, mask):
    """Along the last axis."""
    positions = [np.flatnonzero(row) for row in mask]
    return np.array(
        [at[function(row[at])] if len(at) else -1 for row, at in zip(x, positions, strict=True)]
    )


@np.errstate(all="ignore")
def reduction_cases(dtype, x, mask):
    wide, (least, greatest) = widened(x, dtype), extremes(dtype)

    def own(values):
        return np.asarray(values).astype(dtype.numpy)

    return {
        "sum": Case(lambda x, m: tkl.sum(x, 1), wide.sum(1)),
        "sum where": Case(lambda x, m: tkl.sum(x, 0, where=m), wide.sum(0, where=mask)),
        "prod where": Case(lambda x, m: tkl.prod(x, -1, where=m), wide.prod(1, where=mask)),
        "max": Case(lambda x, m: tkl.max(x, 1), own(wide.max(1))),
        "min": Case(lambda x, m: tkl.min(x, 0), own(wide.min(0))),
        "max where": Case(
            lambda x, m: tkl.max(x, 0, where=m), own(wide.max(0, where=mask, initial=least))
        ),
        "min where": Case(
            lambda x, m: tkl.min(x, 1, where=m), own(wide.min(1, where=mask, initial=greatest))
        ),
        "any": Case(lambda x, m: tkl.any(x, 1, where=m), wide.any(1, where=mask)),
        "all": Case(lambda x, m: tkl.all(x, 1), wide.all(1)),
        "argmax": Case(lambda x, m: tkl.argmax(x, 1), wide.argmax(1)),
        "argmin": Case(lambda x, m: tkl.argmin(x, 0), wide.argmin(0)),
        "argmin where": Case(
            lambda x, m: tkl.argmin(x, 1, where=m), first_extreme(np.argmin, wide, mask)
        ),
        "cumsum": Case(lambda x, m: tkl.cumsum(x, 1), wide.cumsum(1)),
        "scan": Case(
            lambda x, m: tkl.scan(tkl.maximum, x, 1, reverse=True),
            own(np.maximum.accumulate(wide[:, ::-1], 1)[:, ::-1]),
        ),
    }


@pytest.mark.parametrize("dtype", EACH_DTYPE, ids=str)
def test_each_dtype(mode, dtype):
    x, mask = data(dtype)
    cases = reduction_cases(dtype, x, mask)
    check([x, mask], {name: case._replace(any_zero=True) for name, case in cases.items()})


@pytest.mark.parametrize("name", ["sum", "max", "mean", "argmax"])
def test_axes_and_keepdims(mode, name):
    x = np.random.default_rng(0).integers(-50, 50, (3, 5, 19)).astype(np.float32)
    axes = [None, 0, -2, 2, *([] if name == "argmax" else [(0, 2), (2, 1), ()])]
    cases = {
        f"{axis}": Case(
            functools.partial(getattr(tkl, name), axis=axis, keepdims=number % 2 == 1),
            getattr(np, name)(x, axis, keepdims=number % 2 == 1),
            any_zero=True,
        )
        for number, axis in enumerate(axes)
    }
    check([x], cases)


def test_acc_is_folded_in(mode):
    x = np.array([[1, 2, 3], [-4, 5, -6]], np.float32)
    acc = np.array([10, np.nan], np.float32)
    small = np.array([100, 100, 100], np.int8)
    cases = {
        "sum": Case(lambda x, a, s: tkl.sum(x, 1, a), np.float32([16, np.nan])),
        "prod": Case(lambda x, a, s: tkl.prod(x, 1, 2), np.float32([12, 240])),
        "max": Case(lambda x, a, s: tkl.max(x, 1, a), np.float32([10, np.nan])),
        "min": Case(lambda x, a, s: tkl.min(x, 0, 0), np.float32([-4, 0, -6])),
        "keepdims": Case(
            lambda x, a, s: tkl.sum(x, 1, a[:, None], keepdims=True), np.float32([[16], [np.nan]])
        ),
        "masked": Case(lambda x, a, s: tkl.max(x, None, -9, where=x > 9), np.float32(-9)),
        "widened": Case(lambda x, a, s: tkl.sum(s, 0, s[0]), np.int64(400)),
    }
    check([x, acc, small], cases)


def test_means(mode):
    x = np.array([[100, 101, 105], [-128, -128, -128]])
    inputs = [x.astype(dtype) for dtype in (np.int8, ml_dtypes.bfloat16, np.float64)]
    cases = {
        "i8": Case(lambda i, b, d: tkl.mean(i, 1), np.float64([102, -128])),
        "bf16": Case(lambda i, b, d: tkl.mean(b, 0), np.float32([-14, -13.5, -11.5])),
        "f64": Case(lambda i, b, d: tkl.mean(d / 4, 1), np.float64([25.5, -32])),
        "bool": Case(lambda i, b, d: tkl.mean(i > 100), np.float64(1 / 3)),
        "where": Case(lambda i, b, d: tkl.mean(d, 1, where=i > 100), np.float64([103, np.nan])),
        "where by column": Case(
            lambda i, b, d: tkl.mean(d, where=tkl.arange(3) == 0), np.float64(-14)
        ),
    }
    check(inputs, cases)


@pytest.mark.parametrize("is_constant", [False, True])
def test_an_empty_reduction_gives_its_identity(mode, is_constant):
    @tk.gen.thread(1, constants={N: 0} if is_constant else {})
    def reduce(x: tkl.InputBuffer[N, tkl.f32], out: tkl.OutputBuffer[12, tkl.f64]):
        functions = tkl.sum, tkl.prod, tkl.max, tkl.min, tkl.mean, tkl.any, tkl.all
        for row, function in enumerate([*functions, tkl.argmax, tkl.argmin]):
            out[row] = function(x[:])
        out[9] = tkl.max(tkl.to_dtype(x[:], tkl.i16))
        out[10] = tkl.min(tkl.to_dtype(x[:], tkl.u8))
        out[11] = tkl.sum(tkl.cumsum(x[:], 0), acc=5)

    out = np.full(12, 99.0)
    reduce(np.zeros(0, np.float32), out)
    np.testing.assert_array_equal(
        out, [0, 1, -np.inf, np.inf, np.nan, 0, 1, -1, -1, -32768, 255, 5]
    )


def test_a_special_value_is_found_wherever_it_lies(mode):
    """A reduction has separate code for its unrolled vectors, its single ones and its tail."""

    @tk.gen.thread(N)
    def reduce(x: tkl.InputBuffer[N, N, tkl.f32], out: tkl.OutputBuffer[4, N, tkl.f32]):
        i = tkl.program_id(0)
        for row, function in enumerate([tkl.max, tkl.min, tkl.argmax, tkl.argmin]):
            out[row, i] = function(x[i, :])

    for size in (1, 15, 16, 17, 151):
        out, at = np.zeros((4, size), np.float32), np.arange(size)
        reduce(np.where(at >= at[:, None], np.nan, -3).astype(np.float32), out)
        np.testing.assert_array_equal(out, [at * np.nan, at * np.nan, at, at])
        reduce(np.where(at == at[:, None], np.nan, -3).astype(np.float32), out)
        np.testing.assert_array_equal(out, [at * np.nan, at * np.nan, at, at])
        reduce(np.where(at >= at[:, None], -2, -np.inf).astype(np.float32), out)
        np.testing.assert_array_equal(out, [at * 0 - 2, np.where(at, -np.inf, -2), at, at * 0])


def test_a_long_sum_is_accurate_and_repeats(mode):
    @tk.gen.thread(1)
    def total(x: tkl.InputBuffer[N, tkl.f32], out: tkl.OutputBuffer[1, tkl.f32]):
        out[0] = tkl.sum(x[:])

    x, outs = np.full(3_000_001, 0.1, np.float32), np.zeros((2, 1), np.float32)
    for out in outs:
        total(x, out)
    assert outs[0] == outs[1]
    np.testing.assert_allclose(outs[0], x.sum(dtype=np.float64), rtol=1e-5)


def test_scans_keep_their_order(mode):
    rng = np.random.default_rng(0)
    a, b = rng.integers(-99, 99, (2, 5, 37), np.int32)

    def compose(earlier, later):
        return earlier[0] * later[0], earlier[1] * later[0] + later[1]

    @np.errstate(all="ignore")
    def recurrence(axis, reverse):
        scales, offsets = (np.moveaxis(x, axis, 0)[:: -1 if reverse else 1] for x in (a, b))
        states = [offsets[0]]
        for scale, offset in zip(scales[1:], offsets[1:], strict=True):
            states.append(states[-1] * scale + offset)
        return np.moveaxis(np.array(states)[:: -1 if reverse else 1], 0, axis)

    cases = {
        f"{axis} {reverse}": Case(
            lambda a, b, axis=axis, r=reverse: tkl.scan(compose, (a, b), axis, reverse=r)[1],
            recurrence(axis, reverse),
        )
        for axis in (0, -1)
        for reverse in (False, True)
    }
    cases["first"] = Case(
        lambda a, b: tkl.scan(lambda x, y: x, a, 1), np.broadcast_to(a[:, :1], a.shape)
    )
    cases["cumsum down"] = Case(lambda a, b: tkl.cumsum(a, 0), a.cumsum(0))
    cases["cumsum flat"] = Case(lambda a, b: tkl.cumsum(a), a.cumsum())
    check([a, b], cases)


def test_a_masked_special_value_leaves_no_trace(mode):
    x = special_values(tkl.f32)
    mask = abs(x) == 7

    def case(function, expected):
        return Case(lambda x, m: function(x, where=m), np.float32(expected))

    expectations = {tkl.sum: 0, tkl.prod: -49, tkl.max: 7, tkl.min: -7, tkl.mean: 0}
    check([x, mask], {f.__name__: case(f, value) for f, value in expectations.items()})


@pytest.mark.parametrize(
    ("function", "message"),
    [
        (lambda x: tkl.sum(x, 2), "axis"),
        (lambda x: tkl.sum(x, (0, -2)), "ax[ie]s"),
        (lambda x: tkl.cumsum(x, -3), "axis"),
        (lambda x: tkl.max(x, where=tkl.arange(5) > 0), "broadcast"),
        (lambda x: tkl.sum(x, 1, tkl.arange(5)), "broadcast"),
        (lambda x: tkl.scan(lambda a, b: a > b, x, 0), "must return a f32"),
        (lambda x: tkl.scan(lambda a, b: a[0], (x, x), 0), "2 values"),
        (lambda x: tkl.scan(lambda a, b: tkl.sum(x), x, 0), "elementwise"),
        (lambda x: tkl.scan(x, x, 0), "function"),
    ],
)
def test_refusals(mode, function, message):
    with pytest.raises(tk.Error, match=message):
        launch(lambda x: function(x[:, :]), [], [np.zeros((2, 3), np.float32)])
