"""The matrix product on every dtype."""

import ml_dtypes
import numpy as np
import pytest

import shark_tk as tk
import shark_tk.lang as tkl
from tests.numerics.checking import (
    FLOATS,
    SIGNED,
    UNSIGNED,
    Case,
    check,
    launch,
    random_values,
    wrapped,
)


def whole_numbers(shape, dtype, seed=0):
    """Small enough that every order of summing is exact."""
    return np.random.default_rng(seed).integers(-8, 9, shape).astype(dtype)


def product_of(position):
    return lambda *tiles: tiles[2 * position] @ tiles[2 * position + 1]


@pytest.mark.parametrize("dtypes", [FLOATS, (tkl.bool, *SIGNED), UNSIGNED], ids=str)
def test_each_dtype(mode, dtypes):
    inputs, cases = [], {}
    for position, dtype in enumerate(dtypes):
        if dtype.is_float:
            a, b = whole_numbers((7, 45), dtype.numpy), whole_numbers((45, 19), dtype.numpy, 1)
            wide = np.float64 if dtype is tkl.f64 else np.float32
            expected = a.astype(wide) @ b.astype(wide)
        else:
            a, b = random_values(dtype, (7, 45)), random_values(dtype, (45, 19), 1)
            exact = np.array(a.tolist(), object) @ np.array(b.tolist(), object)
            expected = wrapped(exact, tkl.i32 if dtype.bits < 32 else dtype)
        inputs += a, b
        cases[dtype.name] = Case(product_of(position), expected, any_zero=True)
    check(inputs, cases)


def test_the_result_has_the_dtype_of_acc(mode):
    a, b = whole_numbers((5, 300), np.int8), whole_numbers((300, 3), np.int8, 1)
    a[0], b[:, 0] = 7, 7  # a sum in bf16 would stall long before it reached 14700
    exact = a.astype(np.int64) @ b

    def case(left, right, dtype, start=1):
        def function(a, b):
            acc = tkl.constant((5, 3), dtype, start)
            return tkl.dot(tkl.to_dtype(a, left), tkl.to_dtype(b, right), acc)

        return Case(function, (exact + start).astype(dtype.numpy), any_zero=True)

    cases = {
        "bf16": case(tkl.bf16, tkl.bf16, tkl.bf16),
        "f32 into f64": case(tkl.f32, tkl.f32, tkl.f64, 2.0**-30),
        "f64 into f16": case(tkl.f64, tkl.f64, tkl.f16),
        "i8 into i64": case(tkl.i8, tkl.i8, tkl.i64, 1 << 40),
        "i8 wraps": case(tkl.i8, tkl.i8, tkl.i8),
        "i8 into f32": case(tkl.i8, tkl.i8, tkl.f32, 0.5),
        "f16 by i8": case(tkl.f16, tkl.i8, tkl.f32),
        "a literal": Case(lambda a, b: tkl.dot(a, b, 0.5), (exact + 0.5).astype(np.float32)),
        "a row": Case(lambda a, b: tkl.dot(a, b, tkl.arange(3)), exact + np.arange(3)),
    }
    check([a, b], cases)


def test_thin_shapes(mode):
    a, b = whole_numbers((33, 21), np.float32), whole_numbers((21, 70), np.float32, 1)
    products = {
        "row by column": lambda a, b: a[:1] @ b[:, :1],
        "by a column": lambda a, b: a @ b[:, :1],
        "row by": lambda a, b: a[:1] @ b,
        "outer": lambda a, b: a[:, :1] @ b[:1],
        "no terms": lambda a, b: a[:, :0] @ b[:0],
        "transposed": lambda a, b: b.T @ a.T,
    }
    check([a, b], {name: Case(f, f(a, b), any_zero=True) for name, f in products.items()})


@np.errstate(all="ignore")
def test_precision_and_special_values(mode):
    """Every bit of an f32 counts, and an infinity or NaN spoils only its own row or column."""
    a, b = random_values(tkl.f32, (9, 17)), np.eye(17, dtype=np.float32)
    a[2, 16], a[8, 0], b[16, 3] = np.inf, np.nan, -np.inf
    ones = np.ones((16, 16), ml_dtypes.bfloat16)
    cases = {
        "f32": Case(lambda a, b, ones: a @ b, (a[:, :, None] * b).sum(1)),
        "bf16": Case(lambda a, b, ones: ones @ ones, np.full((16, 16), 16, np.float32)),
    }
    check([a, b, ones], cases)


@pytest.mark.parametrize(
    ("function", "message"),
    [
        (lambda x: x @ x, r"2, 3"),
        (lambda x: x @ x[0, 0], "no scalar"),
        (lambda x: tkl.dot(x, x.T, x), r"2, 3"),
        (lambda x: tkl.dot(x, x.T, tkl.constant((2, 2), tkl.i32, 0)), "cannot accumulate in i32"),
    ],
)
def test_refusals(mode, function, message):
    with pytest.raises(tk.Error, match=message):
        launch(lambda x: function(x[:, :]), [], [np.zeros((2, 3), np.float32)])


def test_vectors_and_stacks_as_in_matmul(mode):
    rng = np.random.default_rng(0)
    a, b = (rng.integers(-9, 9, shape).astype(np.int8) for shape in ((9, 2, 3), (2, 3, 4)))
    forms = {
        "two vectors": lambda a, b: a[0, 0] @ a[1, 1],
        "stack by vector": lambda a, b: a @ a[0, 0],
        "vector by stack": lambda a, b: a[0, 0] @ b,
        "stack by matrix": lambda a, b: a @ b[1],
        "matrix by stack": lambda a, b: a[3] @ b,
        "broadcast stacks": lambda a, b: a[:, None] @ b,
    }
    wide = a.astype(np.int32), b.astype(np.int32)
    cases = {name: Case(form, form(*wide)) for name, form in forms.items()}
    cases["acc"] = Case(lambda a, b: tkl.dot(a[:2], b, 0.5), np.float32(wide[0][:2] @ b + 0.5))
    check([a, b], cases)
