"""Runs many expressions in one kernel, since each compile takes about a second."""

import collections
from collections.abc import Callable
from typing import Any, NamedTuple

import ml_dtypes
import numpy as np
import pytest

import shark_tk as tk
import shark_tk.lang as tkl

SIGNED = tkl.i4, tkl.i8, tkl.i16, tkl.i32, tkl.i64
UNSIGNED = tkl.u4, tkl.u8, tkl.u16, tkl.u32, tkl.u64
INTEGERS = SIGNED + UNSIGNED
NARROW_FLOATS = tkl.f8e4m3fn, tkl.f8e5m2, tkl.f16, tkl.bf16
FLOATS = (*NARROW_FLOATS, tkl.f32, tkl.f64)
DTYPES = (tkl.bool, *INTEGERS, *FLOATS)
# For a slow test of each dtype, `make test` takes one of each kind, and leaves the rest.
_QUICK = tkl.bool, tkl.u8, tkl.i32, tkl.bf16, tkl.f32
EACH_DTYPE = [x if x in _QUICK else pytest.param(x, marks=pytest.mark.thorough) for x in DTYPES]

_OF_NUMPY = {dtype.numpy: dtype for dtype in DTYPES}


class Case(NamedTuple):
    function: Callable  # of the input tiles
    expected: Any  # has the shape and dtype that the result must have
    ulps: float = 0
    any_zero: bool = False  # whether either sign of zero will do


def check(inputs, cases, *, one_by_one=False):
    """Asserts that each case gives what it expects, and reports all that do not."""
    results = evaluate(inputs, cases, one_by_one=one_by_one)
    faults = []
    for name, case in cases.items():
        got, expected = results[name], np.asarray(case.expected)
        wrong = np.argwhere(np.atleast_1d(~_agrees(got, expected, case)))
        if len(wrong):
            at = tuple(wrong[0])[: got.ndim]
            operands = [x[at] for x in inputs if x.shape == got.shape]
            faults.append(
                f"{name}: {len(wrong)} wrong. At {list(map(int, at))}, from {operands}: "
                f"{got[at]} in place of {expected[at]}"
            )
    assert not faults, "\n".join(faults)


def evaluate(inputs, cases, *, one_by_one=False):
    """With `one_by_one` the functions get scalars, from 1-D inputs, and not whole tiles."""
    groups = collections.defaultdict(list)
    for name, case in cases.items():
        groups[np.asarray(case.expected).dtype, np.shape(case.expected)].append(name)
    outputs = [
        np.zeros((len(names), *shape), _stored(dtype)) for (dtype, shape), names in groups.items()
    ]

    def compute(buffers, at):
        tiles = [
            tkl.to_dtype(buffer[at], _OF_NUMPY[x.dtype])
            for buffer, x in zip(buffers, inputs, strict=False)
        ]
        for buffer, (dtype, shape) in zip(buffers[len(inputs) :], groups, strict=True):
            for row, name in enumerate(groups[dtype, shape]):
                result = cases[name].function(*tiles)
                assert (name, result.dtype.numpy) == (name, dtype)
                assert (name, result.shape) == (name, () if one_by_one else shape)
                buffer[row, at] = result

    def body(*buffers):
        if one_by_one:
            tkl.for_loop(len(inputs[0]))(lambda i: compute(buffers, i))
        else:
            compute(buffers, ...)

    launch(body, [x.astype(_stored(x.dtype)) for x in inputs], outputs)
    return {
        name: np.asarray(output[row]).astype(dtype)
        for ((dtype, _), names), output in zip(groups.items(), outputs, strict=True)
        for row, name in enumerate(names)
    }


def launch(body, inputs, updated, programs=1):
    """Runs `body(*buffers)` as a kernel with a parameter for each array."""
    types = [tkl.InputBuffer[(*x.shape, _OF_NUMPY[x.dtype])] for x in inputs]
    types += [tkl.KernelBuffer[(*x.shape, _OF_NUMPY[x.dtype])] for x in updated]
    names = [f"buffer{number}" for number in range(len(types))]
    scope = {"body": body}
    exec(f"def cases({', '.join(names)}): body({', '.join(names)})", scope)
    scope["cases"].__annotations__ = dict(zip(names, types, strict=True))
    tk.gen.thread(programs)(scope["cases"])(*inputs, *updated)


def _stored(dtype):
    return {ml_dtypes.int4: np.int8, ml_dtypes.uint4: np.uint8}.get(dtype.type, dtype)


@np.errstate(all="ignore")
def _agrees(got, expected, case):
    if not _OF_NUMPY[expected.dtype].is_float:
        return got == expected
    spacing = ulp(expected.astype(np.float64), expected.dtype)
    can_flush = ml_dtypes.finfo(expected.dtype).nexp >= 8  # others are normal numbers in f32
    least_normal = float(ml_dtypes.finfo(expected.dtype).tiny)
    got, expected = got.astype(np.float64), expected.astype(np.float64)
    is_near = (got == expected) | (abs(got - expected) <= case.ulps * spacing)
    is_near |= can_flush & (got == 0) & (abs(expected) < least_normal)
    has_sign = (np.signbit(got) == np.signbit(expected)) | case.any_zero
    return (is_near & has_sign) | (np.isnan(got) & np.isnan(expected))


def ulp(values, dtype):
    """The spacing of `dtype` at each value."""
    info = ml_dtypes.finfo(dtype)
    _, exponent = np.frexp(np.clip(abs(values), float(info.tiny), float(info.max)))
    return np.ldexp(1.0, exponent - 1 - info.nmant)


def integer_range(dtype):
    info = ml_dtypes.iinfo(dtype.numpy)
    return int(info.min), int(info.max)


def wrapped(values, dtype):
    """Python ints as an array, modulo the width."""
    least, _ = integer_range(dtype)
    exact = (np.asarray(values, object) - least) % (1 << dtype.bits) + least
    return np.array(exact, np.uint64 if least == 0 else np.int64).astype(dtype.numpy)


@np.errstate(all="ignore")
def special_values(dtype):
    if dtype is tkl.bool:
        return np.array([False, True])
    if dtype.is_integer:
        least, greatest = integer_range(dtype)
        small = [0, 1, 2, 3, 7, -1, -2, -3, -7, dtype.bits - 1, dtype.bits, dtype.bits + 1]
        return wrapped([*small, least, least + 1, greatest - 1, greatest, greatest // 3], dtype)
    info = ml_dtypes.finfo(dtype.numpy)
    sizes = [0, 0.1, 0.5, 1, 1.5, 2, 3, 7, 100, float(info.tiny), float(info.max), np.inf]
    return np.array([*sizes, *(-float(x) for x in sizes), np.nan]).astype(dtype.numpy)


def random_values(dtype, shape, seed=0):
    rng = np.random.default_rng(seed)
    if dtype is tkl.bool:
        return rng.random(shape) < 0.5
    if dtype.is_integer:
        bits = rng.integers(-(1 << 63), 1 << 63, shape) >> rng.integers(0, 60, shape)
        return wrapped(bits.astype(object), dtype)
    return (rng.standard_normal(shape) * 4).astype(dtype.numpy)


def operand_pairs(dtype):
    """Every pair of special values, then random ones. The length is odd, so it has a tail."""
    special = special_values(dtype)
    count = 201 + len(special) % 2
    left = np.concatenate([np.repeat(special, len(special)), random_values(dtype, count, 1)])
    right = np.concatenate([np.tile(special, len(special)), random_values(dtype, count, 2)])
    return left, right
