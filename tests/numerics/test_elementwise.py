"""Operators and elementwise functions on every dtype."""

import math
import operator
from fractions import Fraction

import numpy as np
import pytest

import shark_tk as tk
import shark_tk.lang as tkl
from tests.numerics.checking import (
    EACH_DTYPE,
    FLOATS,
    INTEGERS,
    NARROW_FLOATS,
    Case,
    check,
    launch,
    operand_pairs,
    random_values,
    special_values,
    wrapped,
)

COMPARISONS = operator.eq, operator.ne, operator.lt, operator.le, operator.gt, operator.ge
BITWISE = operator.and_, operator.or_, operator.xor


def on_first(function):
    return lambda a, b: function(a)


def comparison_cases(a, b):
    return {
        "isnan": Case(on_first(tkl.isnan), np.asarray(a != a, bool)),
        **{f.__name__: Case(f, np.asarray(f(a, b), bool)) for f in COMPARISONS},
    }


def integer_cases(dtype, a, b):
    """The references work on Python's ints."""
    a, b, bits = np.array(a.tolist(), object), np.array(b.tolist(), object), dtype.bits

    def power(x, y):
        return pow(x, y, 1 << bits) if y >= 0 else x ** (y & 1) if abs(x) == 1 else 0

    def case(function, reference=None):
        return Case(function, wrapped(list(map(reference or function, a, b)), dtype))

    return {
        **comparison_cases(a, b),
        **{f.__name__: case(f) for f in (operator.add, operator.sub, operator.mul, *BITWISE)},
        "neg": case(lambda x, y: -x),
        "invert": case(lambda x, y: ~x),
        "abs": case(lambda x, y: abs(x)),
        "//": case(operator.floordiv, lambda x, y: y and x // y),
        "%": case(operator.mod, lambda x, y: y and x % y),
        "// 3": case(lambda x, y: x // 3),
        "% 4": case(lambda x, y: x % 4),
        "cdiv": case(tkl.cdiv, lambda x, y: y and -(-x // y)),
        "**": case(operator.pow, power),
        "** 3": case(lambda x, y: x**3),
        "<<": case(operator.lshift, lambda x, y: x << y if 0 <= y < bits else 0),
        ">>": case(operator.rshift, lambda x, y: x >> (y if 0 <= y < bits else bits)),
        "minimum": case(tkl.minimum, min),
        "maximum": case(tkl.maximum, max),
        "clip": case(lambda x, y: tkl.clip(x, 2, y), lambda x, y: min(max(x, 2), y)),
        "fma": case(lambda x, y: tkl.fma(x, y, x), lambda x, y: x * y + x),
        "where": case(lambda x, y: tkl.where(x & 1, x, y), lambda x, y: x if x & 1 else y),
        "floor and ceil": case(lambda x, y: tkl.floor(x) - tkl.ceil(y), operator.sub),
        "/": Case(operator.truediv, a.astype(np.float32) / b.astype(np.float32)),
        "sqrt": Case(on_first(tkl.sqrt), np.sqrt(a.astype(np.float32))),
    }


def bool_cases(a, b):
    same_as_numpy = operator.add, operator.mul, operator.floordiv, operator.mod, operator.pow
    return {
        **comparison_cases(a, b),
        **{f.__name__: Case(f, f(a, b)) for f in (*same_as_numpy, *BITWISE, operator.lshift)},
        "invert": Case(lambda x, y: ~x, ~a),
        "abs": Case(lambda x, y: abs(x), a),
        "minimum": Case(tkl.minimum, a & b),
        "maximum": Case(tkl.maximum, a | b),
        "where": Case(lambda x, y: tkl.where(x, y, True), ~a | b),
        "/": Case(operator.truediv, a.astype(np.float32) / b),
    }


def float_cases(dtype, a, b):
    """Narrow floats compute in f32, and round each result."""
    a, b = (x.astype(np.float32) if dtype in NARROW_FLOATS else x for x in (a, b))

    def case(function, reference=None, **tolerance):
        return Case(function, (reference or function)(a, b).astype(dtype.numpy), **tolerance)

    arithmetic = operator.add, operator.sub, operator.mul, operator.truediv
    cases = {
        **comparison_cases(a, b),
        **{f.__name__: case(f) for f in (*arithmetic, operator.floordiv, operator.mod)},
        "neg": case(lambda x, y: -x),
        "abs": case(lambda x, y: abs(x)),
        "** 2": case(lambda x, y: x**2),
        "** -1": case(lambda x, y: x**-1, lambda x, y: 1 / x),
        "minimum": case(tkl.minimum, np.minimum, any_zero=True),
        "maximum": case(tkl.maximum, np.maximum, any_zero=True),
        "clip": case(lambda x, y: tkl.clip(x, -1, y), lambda x, y: x.clip(-1, y), any_zero=True),
        "where": case(lambda x, y: tkl.where(x, x, y), lambda x, y: np.where(x, x, y)),
        "floor": case(on_first(tkl.floor), on_first(np.floor)),
        "ceil": case(on_first(tkl.ceil), on_first(np.ceil)),
        "sqrt": case(on_first(tkl.sqrt), on_first(np.sqrt)),
    }
    if dtype in NARROW_FLOATS:  # test_math.py has the others
        references = {
            tkl.exp: np.exp,
            tkl.exp2: np.exp2,
            tkl.log: np.log,
            tkl.log2: np.log2,
            tkl.log1p: np.log1p,
            tkl.tanh: np.tanh,
            tkl.erf: np.vectorize(math.erf),
            tkl.rsqrt: lambda x: 1 / np.sqrt(x),
            tkl.sigmoid: lambda x: 1 / (1 + np.exp(-x)),
            lambda x: tkl.sin(tkl.clip(x, -96, 96)): lambda x: np.sin(x.clip(-96, 96)),
            lambda x: tkl.cos(tkl.clip(x, -96, 96)): lambda x: np.cos(x.clip(-96, 96)),
        }
        for number, (function, reference) in enumerate(references.items()):
            name = f"{number}: {function.__name__}"
            cases[name] = case(on_first(function), on_first(reference), ulps=1)
        cases["**"] = case(operator.pow, ulps=1)
        cases["fma"] = case(lambda x, y: tkl.fma(x, y, 1), lambda x, y: x * y + 1)
    return cases


@np.errstate(all="ignore")
def cases_for(dtype, a, b):
    if dtype is tkl.bool:
        return bool_cases(a, b)
    return (float_cases if dtype.is_float else integer_cases)(dtype, a, b)


@pytest.mark.parametrize("dtype", EACH_DTYPE, ids=str)
def test_on_tiles(mode, dtype):
    a, b = operand_pairs(dtype)
    check([a, b], cases_for(dtype, a, b))


@pytest.mark.parametrize("dtype", [tkl.bool, tkl.u8, tkl.i32, tkl.i64, tkl.f64], ids=str)
def test_on_scalars(dtype):
    a, b = operand_pairs(dtype)
    check([a, b], cases_for(dtype, a, b), one_by_one=True)


def test_fma_rounds_once(mode):
    a, b = (random_values(tkl.f64, 37, seed) for seed in (1, 2))
    c, d = a.astype(np.float32), b.astype(np.float32)

    def product_errors(xs, ys):
        pairs = zip(xs.tolist(), ys.tolist(), (xs * ys).tolist(), strict=True)
        return np.array([Fraction(x) * Fraction(y) - Fraction(p) for x, y, p in pairs], xs.dtype)

    # The true value is just below a tie, and a sum in f64 would round up to that tie.
    odd = 2.0**24 + 2
    near_one = np.array([1 + 2.0**-23, 1 - 2.0**-23], np.float32)
    cases = {
        "f64": Case(lambda a, b, c, d, e: tkl.fma(a, b, -(a * b)), product_errors(a, b)),
        "f32": Case(lambda a, b, c, d, e: tkl.fma(c, d, -(c * d)), product_errors(c, d)),
        "tie": Case(lambda a, b, c, d, e: tkl.fma(e[0], e[1], odd), np.float32(odd)),
    }
    check([a, b, c, d, near_one], cases)


@pytest.mark.parametrize(
    ("function", "dtypes"),
    [
        (operator.sub, [tkl.bool]),
        (on_first(operator.neg), [tkl.bool]),
        *((f, FLOATS) for f in (*BITWISE, operator.lshift, operator.rshift)),
        (on_first(operator.invert), FLOATS),
        (lambda a, b: a**-1, INTEGERS[1:]),
    ],
)
def test_an_operator_refuses_dtypes_that_it_has_no_meaning_for(mode, function, dtypes):
    for dtype in dtypes:

        def body(x, dtype=dtype):
            tile = tkl.to_dtype(x[:], dtype)
            x[:] = function(tile, tile)

        with pytest.raises(tk.Error, match=dtype.name):
            launch(body, [], [np.zeros(4, np.float32)])


@pytest.mark.parametrize(
    "dtype", [tkl.f32, pytest.param(tkl.f64, marks=pytest.mark.thorough)], ids=str
)
@np.errstate(all="ignore")
def test_exact_functions_and_saturation(mode, dtype):
    halves = np.arange(-4, 4) + 0.5
    large = 2.0 ** np.array([22, 23, 24, 51, 52, 53]) + np.array([[0.5], [1], [-0.5]])
    x = np.concatenate([special_values(dtype), halves, *large, [465, -7e4]]).astype(dtype.numpy)
    n, fp8 = np.int32(np.clip(np.nan_to_num(x), -1e5, 1e5)), tkl.f8e4m3fn
    cases = {
        name: Case(lambda x, n, name=name: getattr(tkl, name)(x), getattr(np, name)(x))
        for name in ("round", "trunc", "sign", "isinf", "isfinite")
    }

    def saturated(tile, target):
        return tkl.to_dtype(tkl.to_dtype(tile, target, saturate=True), tkl.f32)

    cases |= {
        "copysign": Case(lambda x, n: tkl.copysign(x[::-1], x), np.copysign(x[::-1], x)),
        "integer sign": Case(lambda x, n: tkl.sign(n), np.sign(n)),
        "fp8": Case(
            lambda x, n: saturated(x, fp8), np.float32(x.clip(-448, 448).astype(fp8.numpy))
        ),
        "f16": Case(
            lambda x, n: saturated(n, tkl.f16), np.float32(np.float16(n.clip(-65504, 65504)))
        ),
        "u8": Case(lambda x, n: saturated(n, tkl.u8), np.float32(n.clip(0, 255))),
    }
    check([x, n], cases)
