"""What people bring from NumPy and PyTorch: their functions on tiles, and a tile's methods.

Each entry has that library's own parameters and meaning. An option that it lacks is refused.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, NamedTuple

from shark_tk.errors import BadTypeError, BadValueError
from shark_tk.ir import dtypes
from shark_tk.lang import operators
from shark_tk.lang.ops import ordering, pointwise, products, reductions, shapes, special
from shark_tk.lang.ops.arguments import as_axis, as_extent, as_sequence
from shark_tk.lang.symbols import is_integer
from shark_tk.lang.tile import Tile, as_tile, cast, operate

_Function = Callable[..., Any]


class ValuesAndIndices(NamedTuple):
    values: Tile
    indices: Tile


def _named(module: Any, names: str) -> dict[str, _Function]:
    """Each word is a function's name, or `theirs=ours`."""
    pairs = (word.split("=") for word in names.split())
    return {pair[0]: getattr(module, pair[-1]) for pair in pairs}


def _operators(names: str) -> dict[str, _Function]:
    def binary(name: str) -> _Function:
        return lambda a, b: operate(name, a, b)

    return {pair[0]: binary(pair[-1]) for pair in (word.split("=") for word in names.split())}


def _truth(x: Any) -> Tile:
    return cast(x, dtypes.bool)


def _rounded(x: Any, decimals: int = 0) -> Any:
    tile = as_tile(x)
    if decimals < 0 and not tile.dtype.is_float:
        raise BadValueError(f"only floats can be rounded to {decimals} digits, not {tile.dtype}")
    scale, rounded = 10.0 ** abs(decimals), pointwise.round
    if decimals and tile.dtype.is_float:
        return rounded(tile * scale) / scale if decimals > 0 else rounded(tile / scale) * scale
    return rounded(tile)


def _filled_like(value: int) -> _Function:
    return lambda x, dtype=None: shapes.constant(x.shape, dtype or x.dtype, value)


def _stack(tiles: Any, axis: int = 0) -> Tile:
    pieces = list(map(as_tile, tiles))
    axis = as_axis(axis, pieces[0].ndim + 1, "the stacked tile")
    return shapes.concatenate([x[(slice(None),) * axis + (None,)] for x in pieces], axis)


def _swap_axes(x: Any, first: int, second: int) -> Tile:
    a, b = (as_axis(axis, x.ndim, "the tile") for axis in (first, second))
    return shapes.transpose(x, [{a: b, b: a}.get(axis, axis) for axis in range(x.ndim)])


def _numpy_dot(a: Any, b: Any) -> Tile:
    if as_tile(b).ndim > 2:
        raise BadValueError("np.dot does not take a stack of matrices here. Use `@`.")
    return products.dot(a, b)


_SHARED: dict[str, _Function] = {
    **_named(special, " ".join(special.__all__)),
    **_named(special, "arcsin=asin arccos=acos arctan=atan arctan2=atan2"),
    **_named(pointwise, "abs absolute=abs floor ceil trunc copysign isnan isinf isfinite"),
    **_named(pointwise, "maximum minimum where"),
    **_named(shapes, "reshape"),
    **_operators("add subtract=sub multiply=mul divide=div true_divide=div remainder=mod"),
    **_operators("floor_divide=floordiv bitwise_and=and bitwise_or=or bitwise_xor=xor"),
    **_operators("less=lt less_equal=le greater=gt greater_equal=ge not_equal=ne"),
    "negative": lambda x: operate("neg", x),
    "square": lambda x: operate("mul", x, x),
    "reciprocal": lambda x: operate("div", 1, x),
    "logical_and": lambda a, b: _truth(a) & _truth(b),
    "logical_or": lambda a, b: _truth(a) | _truth(b),
    "logical_xor": lambda a, b: _truth(a) ^ _truth(b),
    "logical_not": lambda x: ~_truth(x),
    "round": _rounded,
    "matmul": lambda a, b: products.dot(a, b),
    "zeros_like": _filled_like(0),
    "ones_like": _filled_like(1),
    "swapaxes": _swap_axes,
}
_REDUCTIONS = _named(reductions, "sum prod mean any all argmax argmin amax=max amin=min")


def _numpy_reduction(reduce: _Function) -> _Function:
    return lambda a, axis=None, *, keepdims=False, where=None: reduce(
        a, axis, keepdims=keepdims, where=where
    )


_NUMPY: dict[str, _Function] = {
    **_SHARED,
    **{x: _numpy_reduction(f) for x, f in (_REDUCTIONS | _named(reductions, "max min")).items()},
    **_operators("power=pow equal=eq left_shift=shl right_shift=shr"),
    **_named(pointwise, "sign rint=round fabs=abs"),
    **_named(shapes, "concatenate"),
    **_named(reductions, "cumsum"),
    "invert": lambda x: operate("not", x),
    "around": _rounded,
    "clip": lambda a, a_min=None, a_max=None: pointwise.clip(a, a_min, a_max),
    "transpose": lambda a, axes=None: shapes.transpose(a, axes),
    "sort": lambda a, axis=-1, kind=None: ordering.sort(a, axis),
    "argsort": lambda a, axis=-1, kind=None: ordering.argsort(a, axis),
    "astype": lambda x, dtype: pointwise.to_dtype(x, dtype),
    "stack": _stack,
    "dot": _numpy_dot,
    "shape": lambda a: a.shape,
    "ndim": lambda a: a.ndim,
}


def _torch_reduction(reduce: _Function) -> _Function:
    # To PyTorch, an empty tuple of dims means all of them.
    return lambda input, dim=None, keepdim=False: reduce(
        input, None if dim in ((), []) else dim, keepdims=keepdim
    )


def _torch_extreme(name: str) -> _Function:
    reduce, find = getattr(reductions, name), getattr(reductions, f"arg{name}")

    def extreme(input: Any, dim: Any = None, keepdim: bool = False) -> Any:
        if dim is None:
            return reduce(input)
        if not is_integer(dim):
            return operate(f"{name}imum", input, dim)
        return ValuesAndIndices(*(f(input, dim, keepdims=keepdim) for f in (reduce, find)))

    return extreme


def _torch_sort(input: Any, dim: int = -1, descending: bool = False, stable: bool = True) -> Any:
    return ValuesAndIndices(*ordering.ordered(input, dim, descending))


def _torch_topk(input: Any, k: Any, dim: int = -1, largest: bool = True) -> Any:
    return ValuesAndIndices(*ordering.ordered(input, dim, largest, as_extent(k)))


def _torch_clamp(input: Any, min: Any = None, max: Any = None) -> Tile:
    return pointwise.clip(input, min, max)


def _torch_relu(input: Any, inplace: bool = False) -> Any:
    if inplace:
        raise BadTypeError("a tile is immutable, so relu cannot be `inplace`. Use its result.")
    return operate("maximum", input, 0, tie=0)


_TORCH: dict[str, _Function] = {
    **_SHARED,
    **{name: _torch_reduction(reduce) for name, reduce in _REDUCTIONS.items()},
    **_operators(
        "sub mul div pow eq ne lt le gt ge bitwise_left_shift=shl bitwise_right_shift=shr"
    ),
    "max": _torch_extreme("max"),
    "min": _torch_extreme("min"),
    "sort": _torch_sort,
    "argsort": lambda input, dim=-1, descending=False, stable=True: _torch_sort(
        input, dim, descending
    )[1],
    "topk": _torch_topk,
    "clamp": _torch_clamp,
    "clip": _torch_clamp,
    "neg": _SHARED["negative"],
    "bitwise_not": _NUMPY["invert"],
    "sign": lambda input: pointwise.where(pointwise.isnan(input), False, pointwise.sign(input)),
    "relu": _torch_relu,
    "detach": pointwise.stop_gradient,
    "cumsum": lambda input, dim: reductions.cumsum(input, dim),
    "cat": lambda tensors, dim=0: shapes.concatenate(tensors, dim),
    "stack": lambda tensors, dim=0: _stack(tensors, dim),
    "permute": lambda input, dims: shapes.transpose(input, dims),
    "transpose": _swap_axes,
    **dict.fromkeys(("mm", "bmm", "mv", "dot"), _SHARED["matmul"]),
}


def _method(name: str) -> _Function:
    """It is PyTorch's if it is called with `dim=` or `keepdim=`, and otherwise NumPy's."""

    def method(*args: Any, **options: Any) -> Any:
        library = "torch" if options.keys() & {"dim", "keepdim"} else "np"
        return operators.call_foreign(library, name, args, options)

    return method


def _reshape(x: Tile, *shape: Any) -> Tile:
    return shapes.reshape(x, as_sequence(shape[0]) if len(shape) == 1 else shape)


def install() -> None:
    operators.FOREIGN_FUNCTIONS.update(np=_NUMPY, torch=_TORCH)
    operators.TILE_METHODS.update(
        {x: _method(x) for x in (*_REDUCTIONS, "max", "min", "cumsum")},
        reshape=_reshape,
        astype=pointwise.to_dtype,
        to=pointwise.to_dtype,
        detach=pointwise.stop_gradient,
        __round__=_rounded,
        __matmul__=products.dot,
    )
