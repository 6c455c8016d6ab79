"""Stands for `tkl`. Like it, this module shadows some of Python's own names."""

import builtins
import math

import ml_dtypes
import numpy as np

from tests.fuzz.oracle import memory, tiles
from tests.fuzz.oracle.tiles import (
    Tile,
    as_tile,
    compute,
    computed_in,
    converted,
    elementwise,
    extremes,
    is_float,
    moved,
    result_dtype,
)

bool = np.dtype(np.bool_)
i8, i16, i32, i64, index = map(np.dtype, ("i1", "i2", "i4", "i8", "i8"))
u8, u16, u32, u64 = map(np.dtype, ("u1", "u2", "u4", "u8"))
f16, f32, f64, bf16 = map(np.dtype, ("f2", "f4", "f8", ml_dtypes.bfloat16))
f8e4m3fn, f8e5m2 = map(np.dtype, (ml_dtypes.float8_e4m3fn, ml_dtypes.float8_e5m2))

s_ = InputBuffer = OutputBuffer = KernelBuffer = TemporaryBuffer = np.s_
load, store, gather, scatter = memory.load, memory.store, memory.gather, memory.scatter
atomic_xchg, atomic_cas = memory.atomic(None), memory.compare_and_swap
atomic_add, atomic_max, atomic_min = map(memory.atomic, (np.add, np.maximum, np.minimum))

position = ()  # of the program that is running


def program_id(axis):
    return tiles.index(position[axis])


def range(*bounds):
    return map(tiles.index, builtins.range(*bounds))


def for_loop(*bounds, init_args):
    def run(body):
        values = init_args
        for counter in range(*bounds):
            values = body(counter, *values)
            values = values if isinstance(values, tuple) else (values,)
        return tuple(values)

    return run


def _math(function):
    return elementwise(lambda x: function(x).astype(x.dtype), gives_floats=True)


exp, exp2, tanh, sin, cos, sqrt = map(_math, (np.exp, np.exp2, np.tanh, np.sin, np.cos, np.sqrt))
erf, sigmoid = _math(np.vectorize(math.erf, "d")), _math(lambda x: 1 / (1 + np.exp(-x)))
floor, ceil, maximum, minimum = map(elementwise, (np.floor, np.ceil, np.maximum, np.minimum))
tan, atan, asin, acos, cbrt = map(_math, (np.tan, np.arctan, np.arcsin, np.arccos, np.cbrt))
sinh, cosh, expm1, log10 = map(_math, (np.sinh, np.cosh, np.expm1, np.log10))
erfc = _math(np.vectorize(math.erfc, "d"))
atan2, hypot, copysign = map(elementwise, (np.arctan2, np.hypot, np.copysign))
round, trunc, sign = map(elementwise, (np.rint, np.trunc, np.sign))
isinf, isfinite = map(elementwise, (np.isinf, np.isfinite))
fma = elementwise(lambda a, b, c: a * b + c)  # it is only drawn where the product is exact


def clip(x, low, high):
    return minimum(maximum(x, low), high)


def cdiv(a, b):
    return -(-a // b)


def where(condition, a, b):
    return elementwise(lambda x, y: np.where(converted(condition, bool), x, y))(a, b)


def to_dtype(x, dtype):
    return Tile(converted(x, dtype))


def bitcast(x, dtype):
    return Tile(x.array.view(dtype))


def _ints(shape):
    return tuple(map(int, shape))


def constant(shape, dtype, value):
    return Tile(np.broadcast_to(converted(value, dtype), _ints(shape)))


def arange(n):
    return Tile(np.arange(int(n)))


def rand(seed, offsets):
    """Philox4x32-10, on Python's ints."""

    def first_word(offset):
        high, low = divmod(int(offset) % 2**64, 2**32)
        words, key = [low, high, 0, 0], list(divmod(int(seed) % 2**64, 2**32))[::-1]
        for _ in builtins.range(10):
            high0, low0 = divmod(words[0] * 0xD2511F53, 2**32)
            high1, low1 = divmod(words[2] * 0xCD9E8D57, 2**32)
            words = [high1 ^ words[1] ^ key[0], low1, high0 ^ words[3] ^ key[1], low0]
            key = [(key[0] + 0x9E3779B9) % 2**32, (key[1] + 0xBB67AE85) % 2**32]
        return words[0]

    return Tile(np.array([(first_word(x) >> 8) / 2**24 for x in offsets.array], f32))


def transpose(x, permutation):
    return moved(x, lambda array: array.transpose(permutation))


def reshape(x, shape):
    return moved(x, lambda array: array.reshape(_ints(shape)))


def broadcast(x, leading):
    return moved(x, lambda array: np.broadcast_to(array, _ints(leading) + array.shape))


def broadcast_in_dim(x, shape, dims):
    added = [axis for axis in builtins.range(len(shape)) if axis not in dims]
    return moved(x, lambda array: np.broadcast_to(np.expand_dims(array, added), _ints(shape)))


def concatenate(pieces, axis):
    return elementwise(lambda *arrays: np.concatenate(arrays, axis))(*pieces)


def _summed_in(dtype):
    if is_float(dtype):
        return computed_in(dtype)
    return u64 if dtype.kind == "u" else i64


def _mask(where):
    return converted(True if where is None else where, bool)


def _reduction(ufunc, dtype_of, start_of):
    def reduce(x, axis=None, acc=None, *, keepdims=False, where=None):
        dtype = dtype_of(x.dtype)
        options = {"keepdims": keepdims, "where": _mask(where), "initial": start_of(dtype)}
        result = compute(lambda a: ufunc.reduce(a, axis, a.dtype, **options), [x], dtype)
        return result if acc is None else elementwise(ufunc)(acc, result)

    return reduce


sum = _reduction(np.add, _summed_in, lambda _: 0)
prod = _reduction(np.multiply, _summed_in, lambda _: 1)
max = _reduction(np.maximum, np.dtype, lambda dtype: extremes(dtype)[0])
min = _reduction(np.minimum, np.dtype, lambda dtype: extremes(dtype)[1])
any = _reduction(np.logical_or, lambda _: bool, lambda _: False)
all = _reduction(np.logical_and, lambda _: bool, lambda _: True)


def mean(x, axis, **options):
    terms = x if is_float(x.dtype) else to_dtype(x, f64)
    return sum(terms, axis, **options) / sum(constant(x.shape, index, 1), axis, **options)


def _position_of(choose):
    def find(x, axes, *, keepdims=False, where=None):
        array = converted(x, computed_in(x.dtype))
        last = builtins.range(-len(axes), 0)
        values, wanted = (
            np.moveaxis(np.broadcast_to(a, array.shape), axes, last) for a in (array, _mask(where))
        )
        result = np.full(values.shape[: -len(axes)], -1)
        for at in np.ndindex(result.shape):
            if len(candidates := np.flatnonzero(wanted[at])):
                result[at] = candidates[choose(values[at].reshape(-1)[candidates])]
        return Tile(np.expand_dims(result, axes) if keepdims else result)

    return find


argmax, argmin = _position_of(np.argmax), _position_of(np.argmin)


def argsort(x, axis, *, descending):
    def positions(line):
        keys = [(y != y, y if y == y else 0) for y in line.tolist()]
        return sorted(builtins.range(len(keys)), key=keys.__getitem__, reverse=descending)

    array = converted(x, computed_in(x.dtype))
    return Tile(np.apply_along_axis(positions, axis, array) if array.size else array.astype(i64))


def sort(x, axis, **options):
    return moved(
        x, lambda array: np.take_along_axis(array, argsort(x, axis, **options).array, axis)
    )


def topk(x, k, axis):
    def first(array, fill):
        padding = np.full((*array.shape[:axis], k, *array.shape[axis + 1 :]), fill, array.dtype)
        return np.concatenate([array, padding], axis).take(np.arange(k), axis)

    values, positions = (f(x, axis, descending=True) for f in (sort, argsort))
    return moved(values, lambda array: first(array, 0)), Tile(first(positions.array, -1))


def cumsum(x, axis):
    return compute(lambda array: np.cumsum(array, axis, array.dtype), [x], _summed_in(x.dtype))


def scan(combine, xs, axis, *, reverse):
    if not isinstance(xs, tuple):
        return scan(lambda a, b: (combine(a[0], b[0]),), (xs,), axis, reverse=reverse)[0]
    order = slice(None, None, -1 if reverse else 1)
    arrays = np.broadcast_arrays(*(as_tile(x).array for x in xs))
    results = _scan_halves(combine, [np.moveaxis(x, axis, 0)[order] for x in arrays])
    return tuple(Tile(np.moveaxis(x[order], 0, axis)) for x in results)


def _scan_halves(combine, arrays):
    """Scans each pair of neighbours, then fills in the elements between."""

    def combined(earlier, later):
        return [x.array for x in combine(list(map(Tile, earlier)), list(map(Tile, later)))]

    results, count = [x.copy() for x in arrays], len(arrays[0])
    if count > 1:
        pairs = combined([x[:-1:2] for x in arrays], [x[1::2] for x in arrays])
        odd = _scan_halves(combine, pairs)
        even = combined([x[: (count - 1) // 2] for x in odd], [x[2::2] for x in arrays])
        for result, at_odd, at_even in zip(results, odd, even, strict=True):
            result[1::2], result[2::2] = at_odd, at_even
    return results


def dot(a, b, acc=None):
    dtype = result_dtype(a, b)
    if dtype.itemsize < 4:
        dtype = f32 if is_float(dtype) else i32
    if acc is not None:
        dtype = acc.dtype
    return compute(lambda x, y, z: z + x @ y, [a, b, 0 if acc is None else acc], dtype)
