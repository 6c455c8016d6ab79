"""How dtypes promote, how literals enter, and how narrow floats round."""

import itertools

import ml_dtypes
import numpy as np
import pytest

import shark_tk as tk
import shark_tk.lang as tkl
from tests.numerics.checking import DTYPES, INTEGERS, Case, check, integer_range, launch

K = tkl.sym.K


@pytest.fixture(params=["tracer", "debugger"])
def trace(request):
    """Runs a function as the body of a kernel, without compiling it."""

    def run(function):
        is_debug = request.param == "debugger"
        with tk.gen.DebugLaunchContext() if is_debug else tk.gen.TestLaunchContext(run=False):
            launch(lambda x: function(), [], [np.zeros(1, np.float32)])

    return run


def one(dtype):
    return tkl.constant((2,), dtype, 1)


def promoted(a, b):
    """None where there is no such dtype."""
    if a.is_float and b.is_float:
        return (tkl.f32 if a.bits == b.bits and a is not b else max(a, b, key=bits_of)).numpy
    if a.is_float or b.is_float:
        return (a if a.is_float else b).numpy
    if {a, b} <= {tkl.i4, tkl.bool} or (tkl.u4 in (a, b) and tkl.i4 not in (a, b)):
        return max(a, b, key=bits_of).numpy
    result = np.result_type(*(np.int8 if x.bits == 4 else x.numpy for x in (a, b)))
    return None if result.kind == "f" else result


def bits_of(dtype):
    return dtype.bits


def test_every_pair_of_dtypes_promotes(trace):
    found = {}

    def body():
        for a, b in itertools.product([*DTYPES, tkl.index], repeat=2):
            if promoted(a, b) is None:
                with pytest.raises(TypeError, match="u64"):
                    one(a) + one(b)
            else:
                found[a, b] = (one(a) + one(b)).dtype, tkl.where(True, one(a), one(b)).dtype

    trace(body)
    assert len(found) == 18 * 18 - 2 * 6
    for (a, b), dtypes in found.items():
        assert [dtype.numpy for dtype in dtypes] == [promoted(a, b)] * 2, (a, b)


def test_a_literal_takes_the_other_operands_dtype(trace):
    found = {}

    def body():
        for dtype in DTYPES:
            x = one(dtype)
            results = x * True, 1 + x, x * 0.5, x / x, np.float64(2) * x, x + np.int64(1)
            found[dtype] = [result.dtype for result in results]
        found[None] = [tkl.exp(1).dtype, tkl.abs(-1.0).dtype, tkl.where(True, 1, 2).dtype]

    trace(body)
    assert found.pop(None) == [tkl.f32, tkl.f32, tkl.index]
    assert len(found) == len(DTYPES)
    for dtype, dtypes in found.items():
        whole = tkl.index if dtype is tkl.bool else dtype
        real = dtype if dtype.is_float else tkl.f32
        assert dtypes == [dtype, whole, real, real, real, whole]


@pytest.mark.parametrize("dtype", INTEGERS, ids=str)
def test_an_integer_literal_that_does_not_fit_is_an_error(trace, dtype):
    least, greatest = integer_range(dtype)
    trace(lambda: (one(dtype) + least, one(dtype) + greatest))
    for literal in (least - 1, greatest + 1):
        with pytest.raises(tk.Error, match=f"{literal} does not fit {dtype}"):
            trace(lambda literal=literal: one(dtype) + literal)


def test_mixed_operands_convert_before_the_operation(mode):
    inputs = np.int8([-1]), np.uint8([255]), np.uint32([2**32 - 1]), np.uint64([2**64 - 1])
    cases = {
        "i8 + u8": Case(lambda i, u, w, q: i + u, np.int16([254])),
        "i8 == u8": Case(lambda i, u, w, q: i == u, [False]),
        "i8 < u32": Case(lambda i, u, w, q: i < w, [True]),
        "i8 * u32": Case(lambda i, u, w, q: i * w, np.int64([1 - 2**32])),
        "u8 wraps": Case(lambda i, u, w, q: u + 1, np.uint8([0])),
        "u64 - u8": Case(lambda i, u, w, q: q - u, np.uint64([2**64 - 256])),
        "u64 literal": Case(lambda i, u, w, q: q == 2**64 - 1, [True]),
        "u64 / 2": Case(lambda i, u, w, q: q / 2, np.float32([2**63])),
        "arange": Case(lambda i, u, w, q: tkl.arange(3) * 0.5, np.float32([0, 0.5, 1])),
        "on the left": Case(lambda i, u, w, q: 7 // (i * 2) + (1 << -i) + 2**-i, np.int8([0])),
    }
    check(inputs, cases)


def test_narrow_floats_compute_in_f32_and_round_each_result(mode):
    half, brain = np.float16([7]), np.array([1.0859375], ml_dtypes.bfloat16)
    inputs = half, brain, np.int32([70000]), np.float64([0])

    def bf16(value):
        return np.array([value], ml_dtypes.bfloat16)

    cases = {
        "square": Case(lambda h, b, n, d: b * b, bf16(1.1796875)),
        "rounded between": Case(lambda h, b, n, d: b * b - 1.1796875, bf16(0)),
        "absorbed": Case(lambda h, b, n, d: (h + 32768) - 32768, np.float16([0])),
        "overflow": Case(lambda h, b, n, d: h * 10000 / 10000, np.float16([np.inf])),
        "large literal": Case(lambda h, b, n, d: h / 70000, np.float16([1e-4])),
        "large integer": Case(lambda h, b, n, d: h / n, np.float16([1e-4])),
        "fine literal": Case(lambda h, b, n, d: h - 7.0009765625, np.float16([-(2**-10)])),
        "compared unrounded": Case(lambda h, b, n, d: h < 7.0001, [True]),
        "f16 with bf16": Case(lambda h, b, n, d: h + b, np.float32([8.0859375])),
        "f64 literal": Case(lambda h, b, n, d: d + 1e60, np.float64([1e60])),
        "f64 tenth": Case(lambda h, b, n, d: tkl.where(d == 0, 0.1, d), np.float64([0.1])),
        "f64 clip": Case(lambda h, b, n, d: tkl.clip(d, 0.1, 1e300), np.float64([0.1])),
    }
    check(inputs, cases)


def test_a_symbol_enters_unrounded(mode):
    @tk.gen.kernel(1)
    def divide(x: tkl.InputBuffer[1, tkl.f16], k: K, y: tkl.OutputBuffer[1, tkl.f16]):
        y[:] = x[:] / K

    assert divide(np.float16([7]), 70000) == np.float16(1e-4)


def test_operations_on_constants_follow_the_same_rules(mode):
    """These can be folded while compiling, by code other than that which runs."""

    def i32(value):
        return tkl.constant((), tkl.i32, value)

    def f32(value):
        return tkl.constant((), tkl.f32, value)

    expressions = {
        "-7 // 2": (lambda: i32(-7) // 2, np.int32(-4)),
        "7 % -2": (lambda: i32(7) % -2, np.int32(-1)),
        "1 // 0": (lambda: i32(1) // 0, np.int32(0)),
        "least // -1": (lambda: i32(-(2**31)) // -1, np.int32(-(2**31))),
        "wraps": (lambda: i32(2**31 - 1) + 1, np.int32(-(2**31))),
        "long shift": (lambda: i32(1) << 32, np.int32(0)),
        "saturates": (lambda: tkl.to_dtype(f32(1e20), tkl.i32), np.int32(2**31 - 1)),
        "NaN to int": (lambda: tkl.to_dtype(f32(np.nan), tkl.u8), np.uint8(0)),
        "to bool": (lambda: tkl.to_dtype(i32(256), tkl.bool), np.True_),
        "1 / 0": (lambda: 1 / f32(-0.0), np.float32(-np.inf)),
        "overflows": (lambda: f32(1) * 1e60, np.float32(np.inf)),
        "-0 + 0": (lambda: f32(-0.0) + 0, np.float32(0)),
        "maximum": (lambda: tkl.maximum(1, f32(np.nan)), np.float32(np.nan)),
        "-7.5 % 2": (lambda: f32(-7.5) % 2, np.float32(0.5)),
        "0 ** 0": (lambda: f32(0) ** 0, np.float32(1)),
        "-2 ** -2": (lambda: f32(-2) ** -2, np.float32(0.25)),
        "exp": (lambda: tkl.exp(-np.inf), np.float32(0)),
        "log": (lambda: tkl.log(0), np.float32(-np.inf)),
        "sin": (lambda: tkl.sin(-0.0), np.float32(-0.0)),
    }
    check([], {name: Case(*pair) for name, pair in expressions.items()})


@np.errstate(all="ignore")
def test_a_literal_operand_is_never_simplified_wrongly(mode):
    x = np.float32([0, -0.0, 3, -5, np.inf, -np.inf, np.nan])
    expressions = {
        "x + 0": lambda x: x + 0,
        "0 - x": lambda x: 0 - x,
        "x * 0": lambda x: x * 0,
        "x * -0.0": lambda x: x * -0.0,
        "x - x": lambda x: x - x,
        "x / x": lambda x: x / x,
        "x / 3": lambda x: x / 3,
        "x == x": lambda x: x == x,
        "not less": lambda x: ~(x < 1),
        "x ** 0": lambda x: x**0,
        "1 ** x": lambda x: 1**x,
        "x ** 0.5": lambda x: x**0.5,
        "x ** 5": lambda x: x**5,
    }
    check([x], {name: Case(f, f(x)) for name, f in expressions.items()})
