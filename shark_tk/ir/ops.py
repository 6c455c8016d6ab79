"""Operations that make, convert and rearrange tiles: each with its type rule and NumPy meaning.

Operands arrive already promoted. Only pointwise operations broadcast.
"""

from __future__ import annotations

import dataclasses
import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Self

import numpy as np
import sympy

from shark_tk.errors import BadTypeError, BadValueError
from shark_tk.ir import dtypes, symbolic
from shark_tk.ir.core import Environment, Kind, ShapedKind, TileType
from shark_tk.ir.dtypes import Array, DType, Number
from shark_tk.ir.elementwise import FUNCTIONS
from shark_tk.ir.symbolic import Dim, Shape, Symbol, show, show_shape

INDEX = TileType((), dtypes.index)
BOOL = TileType((), dtypes.bool)


def broadcast_shapes(shapes: Sequence[Shape], what: str) -> Shape:
    rank = max(map(len, shapes), default=0)
    result: list[Dim] = [1] * rank
    for shape in shapes:
        for axis, dim in enumerate(shape, rank - len(shape)):
            if result[axis] == 1:
                result[axis] = dim
            elif dim != 1 and dim != result[axis]:
                raise BadValueError(
                    f"{what} cannot broadcast shapes {' and '.join(map(show_shape, shapes))}: "
                    f"{show(result[axis])} and {show(dim)} differ. Extents match if they are the "
                    "same expression or equal constants, or one is 1."
                    + advice_on([*shape, *result])
                )
    return tuple(result)


def advice_on(dims: Sequence[Dim]) -> str:
    """For extents that failed to match, where they are not what the author wrote."""
    if any(map(symbolic.is_value_symbol, symbolic.symbols_in(dims))):
        return (
            " A name such as $0 stands for an integer that the kernel computes. To give two slices"
            " one extent, load their bounds once, into variables."
        )
    if any(isinstance(dim, sympy.Expr) and dim.has(symbolic.Least) for dim in dims):
        return " A slice with literal bounds is clipped to its dim; tkl.load gives a fixed shape."
    return ""


def broadcasts_to(shape: Shape, target: Shape) -> bool:
    pairs = zip(reversed(shape), reversed(target), strict=False)
    return len(shape) <= len(target) and all(dim in (1, wanted) for dim, wanted in pairs)


def require_dtype(what: str, dtype: DType, *operands: TileType) -> None:
    for operand in operands:
        if operand.dtype is not dtype:
            raise BadTypeError(f"{what} needs {dtype}, but got {operand}")


@dataclass(frozen=True)
class Constant(Kind):
    mnemonic = "constant"
    dtype: DType
    value: Number = field(compare=False)
    twin: float | None = field(default=None, compare=False)  # a default float's value in f64
    _text: str = field(init=False, repr=False)  # tells 0.0 from -0.0, and equates NaNs

    def __post_init__(self) -> None:
        object.__setattr__(self, "_text", repr((self.value, self.twin)))

    def infer(self, *operands: TileType) -> Sequence[TileType]:
        return [TileType((), self.dtype)]

    def evaluate(self, env: Environment, *operands: Array) -> Array:
        return np.array(self.value, self.dtype.numpy)

    def details(self) -> str:
        is_rounded = self.twin is not None and repr(self.twin) != repr(self.value)
        return repr(self.value) + f" from {self.twin!r}" * is_rounded


@dataclass(frozen=True)
class Symbolic(Kind):
    """The value of an expression."""

    mnemonic = "symbolic"
    expr: Dim

    def infer(self, *operands: TileType) -> Sequence[TileType]:
        return [INDEX]

    def evaluate(self, env: Environment, *operands: Array) -> Array:
        return np.array(dtypes.wrap_integer(env.size(self.expr), dtypes.index), np.int64)

    def details(self) -> str:
        return show(self.expr)

    def dims(self) -> Shape:
        return (self.expr,)

    def map_dims(self, change: Callable[[Dim], Dim]) -> Self:
        return dataclasses.replace(self, expr=change(self.expr))


@dataclass(frozen=True)
class Define(Kind):
    """Gives a symbol the value of an index scalar, so that later shapes can depend on data."""

    mnemonic = "define"
    symbol: Symbol

    def infer(self, *operands: TileType) -> Sequence[TileType]:
        require_dtype("an extent", dtypes.index, *operands)
        return []

    def details(self) -> str:
        return show(self.symbol)


@dataclass(frozen=True)
class Argument(Kind):
    mnemonic = "argument"
    name: str
    dtype: DType

    def infer(self, *operands: TileType) -> Sequence[TileType]:
        return [TileType((), self.dtype)]

    def evaluate(self, env: Environment, *operands: Array) -> Array:
        return env.argument(self.name)

    def details(self) -> str:
        return self.name


@dataclass(frozen=True)
class ProgramId(Kind):
    mnemonic = "program_id"
    axis: int

    def infer(self, *operands: TileType) -> Sequence[TileType]:
        return [INDEX]

    def evaluate(self, env: Environment, *operands: Array) -> Array:
        return np.array(env.program_id(self.axis), np.int64)

    def details(self) -> str:
        return str(self.axis)


@dataclass(frozen=True)
class Arange(ShapedKind):
    mnemonic = "arange"

    def infer(self, *operands: TileType) -> Sequence[TileType]:
        return [TileType(self.shape, dtypes.index)]

    def evaluate(self, env: Environment, *operands: Array) -> Array:
        return np.arange(env.size(self.shape[0]), dtype=np.int64)


@dataclass(frozen=True)
class Pointwise(Kind):
    """Each result element depends on the operands' elements at the same place."""


@dataclass(frozen=True)
class Elementwise(Pointwise):
    """A row of the table in elementwise.py."""

    mnemonic = ""
    name: str

    def infer(self, *operands: TileType) -> Sequence[TileType]:
        function, dtype = FUNCTIONS[self.name], operands[0].dtype
        require_dtype(function.spelling, dtypes.arithmetic_dtype(dtype), *operands)
        if len(operands) != function.arity or dtype.kind not in function.domain.value:
            raise BadTypeError(
                f"`{function.spelling}` does not take {' and '.join(map(str, operands))}. "
                "Convert with tkl.to_dtype."
            )
        shape = broadcast_shapes([x.shape for x in operands], f"`{function.spelling}`")
        return [TileType(shape, dtypes.bool if function.is_predicate else dtype)]

    def evaluate(self, env: Environment, *operands: Array) -> Array:
        with np.errstate(all="ignore"):
            return np.asarray(FUNCTIONS[self.name].numpy(*operands))

    def details(self) -> str:
        return self.name


@dataclass(frozen=True)
class Where(Pointwise):
    mnemonic = "where"

    def infer(self, *operands: TileType) -> Sequence[TileType]:
        condition, chosen, other = operands
        require_dtype("the condition of tkl.where", dtypes.bool, condition)
        require_dtype("tkl.where", chosen.dtype, other)
        return [TileType(broadcast_shapes([x.shape for x in operands], "tkl.where"), chosen.dtype)]

    def evaluate(self, env: Environment, *operands: Array) -> Array:
        return np.where(operands[0], operands[1], operands[2])


@dataclass(frozen=True)
class Cast(Pointwise):
    mnemonic = "cast"
    dtype: DType
    is_explicit: bool = False  # the kernel asked for f32, so the result is no default float

    def infer(self, *operands: TileType) -> Sequence[TileType]:
        return [TileType(operands[0].shape, self.dtype)]

    def evaluate(self, env: Environment, *operands: Array) -> Array:
        return dtypes.convert(operands[0], self.dtype)

    def details(self) -> str:
        return "explicit" * self.is_explicit


@dataclass(frozen=True)
class Bitcast(Pointwise):
    mnemonic = "bitcast"
    dtype: DType

    def infer(self, *operands: TileType) -> Sequence[TileType]:
        if operands[0].dtype.bits != self.dtype.bits:
            raise BadTypeError(f"cannot bitcast {operands[0]} to {self.dtype}: the widths differ")
        return [TileType(operands[0].shape, self.dtype)]

    def evaluate(self, env: Environment, *operands: Array) -> Array:
        return operands[0].view(self.dtype.numpy)


@dataclass(frozen=True)
class Rearrange(ShapedKind):
    """Transposes and broadcasts: operand axis `i` runs along result axis `axes[i]`."""

    mnemonic = "rearrange"
    axes: tuple[int, ...]

    def infer(self, *operands: TileType) -> Sequence[TileType]:
        (source,) = operands
        placed = tuple(self.shape[axis] for axis in self.axes)
        if len(placed) != len(source.shape) or not broadcasts_to(source.shape, placed):
            raise BadValueError(
                f"cannot broadcast {source} to shape {show_shape(self.shape)} along axes "
                f"{self.axes}: each extent must be 1 or equal the one that it lands on"
            )
        return [TileType(self.shape, source.dtype)]

    def evaluate(self, env: Environment, *operands: Array) -> Array:
        ordered = operands[0].transpose(np.argsort(self.axes).tolist())
        added = tuple(axis for axis in range(len(self.shape)) if axis not in self.axes)
        return np.broadcast_to(np.expand_dims(ordered, added), [env.size(d) for d in self.shape])

    def details(self) -> str:
        return f"axes={list(self.axes)}"


@dataclass(frozen=True)
class Reshape(ShapedKind):
    mnemonic = "reshape"

    def infer(self, *operands: TileType) -> Sequence[TileType]:
        (source,) = operands
        if sympy.expand(math.prod(source.shape) - math.prod(self.shape)) != 0:
            raise self.misfit(source, show_shape(self.shape))
        return [TileType(self.shape, source.dtype)]

    def evaluate(self, env: Environment, *operands: Array) -> Array:
        return operands[0].reshape([env.size(dim) for dim in self.shape])

    @staticmethod
    def misfit(source: TileType, wanted: str) -> BadValueError:
        advice = ". They must agree for every value of a symbol: declare an even dim as `2 * N`."
        return BadValueError(
            f"cannot reshape {source} to {wanted}: the sizes differ"
            + ("" if symbolic.is_static(source.shape) else advice)
        )


@dataclass(frozen=True)
class Concatenate(ShapedKind):
    mnemonic = "concatenate"
    axis: int

    def infer(self, *operands: TileType) -> Sequence[TileType]:
        require_dtype("tkl.concatenate", operands[0].dtype, *operands)
        before, after = self.shape[: self.axis], self.shape[self.axis + 1 :]
        for piece in operands:
            if piece.shape != (*before, *piece.shape[self.axis : self.axis + 1], *after):
                raise BadValueError(
                    f"cannot concatenate {', '.join(map(str, operands))} along axis {self.axis}: "
                    "their other extents must match"
                )
        return [TileType(self.shape, operands[0].dtype)]

    def evaluate(self, env: Environment, *operands: Array) -> Array:
        return np.concatenate(operands, self.axis)

    def details(self) -> str:
        return f"axis={self.axis}"


def constant_of(kind: Kind | None) -> Number | None:
    """The value of a scalar operation that is known while tracing."""
    if isinstance(kind, Constant):
        return kind.value
    if isinstance(kind, Symbolic) and symbolic.is_static([kind.expr]):
        return dtypes.wrap_integer(int(kind.expr), dtypes.index)
    return None
