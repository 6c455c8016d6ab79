"""Every primitive of the tile IR: its operands, type rule, effects, meaning and derivative.

In order: helpers for the type rules, leaves, pointwise operations, changes of shape, reductions,
indexing, and control flow. `Primitive`, in core.py, says what each class declares.
Operands arrive already promoted. Only pointwise operations and accesses broadcast them.
"""

from __future__ import annotations

import dataclasses
import math
from collections.abc import Callable, Sequence
from dataclasses import field
from typing import ClassVar, Literal, NamedTuple, Self, TypeAlias

import numpy as np
import sympy

from shark_tk.errors import BadTypeError, BadValueError
from shark_tk.ir import dtypes, functions, symbolic
from shark_tk.ir.core import (
    Buffer,
    Environment,
    Op,
    OperandDef,
    Primitive,
    RegionType,
    Term,
    TileType,
    Value,
    VariadicDef,
)
from shark_tk.ir.dtypes import Array, DType, Number
from shark_tk.ir.functions import FUNCTIONS, REDUCTIONS
from shark_tk.ir.symbolic import Dim, Shape, Symbol, show, show_shape

INDEX = TileType((), dtypes.index)
BOOL = TileType((), dtypes.bool)
AtomicKind: TypeAlias = Literal["add", "maximum", "minimum", "exchange"]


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
    """A hint for a shape error, if the extents in it are not spelled as the kernel spelled them."""
    if symbolic.value_symbols_in(dims):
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


class ShapedPrimitive(Primitive):
    """A primitive that states the shape it works on."""

    shape: Shape

    def dims(self) -> Shape:
        return self.shape

    def map_dims(self, change: Callable[[Dim], Dim]) -> Self:
        return dataclasses.replace(self, shape=tuple(map(change, self.shape)))


# Leaves


class Constant(Primitive):
    dtype: DType
    value: Number = field(compare=False)
    f64_value: float | None = field(default=None, compare=False)  # if it is a default float
    _text: str = field(init=False, repr=False)  # tells 0.0 from -0.0, and equates NaNs

    def __post_init__(self) -> None:
        object.__setattr__(self, "_text", repr((self.value, self.f64_value)))

    def infer(self) -> Sequence[TileType]:
        return [TileType((), self.dtype)]

    def evaluate(self, env: Environment) -> Array:
        return np.array(self.value, self.dtype.numpy)

    def details(self) -> str:
        is_rounded = self.f64_value is not None and repr(self.f64_value) != repr(self.value)
        return repr(self.value) + f" from {self.f64_value!r}" * is_rounded


class Symbolic(Primitive):
    """The value of an expression."""

    expr: Dim

    def infer(self) -> Sequence[TileType]:
        return [INDEX]

    def evaluate(self, env: Environment) -> Array:
        return np.array(dtypes.wrap_integer(env.size(self.expr), dtypes.index), np.int64)

    def details(self) -> str:
        return show(self.expr)

    def dims(self) -> Shape:
        return (self.expr,)

    def map_dims(self, change: Callable[[Dim], Dim]) -> Self:
        return dataclasses.replace(self, expr=change(self.expr))


class Define(Primitive):
    """Gives a symbol the value of an index scalar, so that later shapes can depend on data."""

    value = OperandDef()
    symbol: Symbol

    def infer(self, value: TileType) -> Sequence[TileType]:
        require_dtype("an extent", dtypes.index, value)
        return []

    def details(self) -> str:
        return show(self.symbol)


class Argument(Primitive):
    """The value of a scalar parameter."""

    name: str
    dtype: DType

    def infer(self) -> Sequence[TileType]:
        return [TileType((), self.dtype)]

    def evaluate(self, env: Environment) -> Array:
        return env.argument(self.name)

    def details(self) -> str:
        return self.name


class ProgramId(Primitive):
    axis: int

    def infer(self) -> Sequence[TileType]:
        return [INDEX]

    def evaluate(self, env: Environment) -> Array:
        return np.array(env.program_id(self.axis), np.int64)

    def details(self) -> str:
        return str(self.axis)


class Arange(ShapedPrimitive):
    """The indices 0, 1, 2 and so on, along its one axis."""

    def infer(self) -> Sequence[TileType]:
        return [TileType(self.shape, dtypes.index)]

    def evaluate(self, env: Environment) -> Array:
        return np.arange(env.size(self.shape[0]), dtype=np.int64)


def constant_of(primitive: Primitive | None) -> Number | None:
    """The value that a leaf gives, if it is known at compile time."""
    if isinstance(primitive, Constant):
        return primitive.value
    if isinstance(primitive, Symbolic) and symbolic.is_static([primitive.expr]):
        return dtypes.wrap_integer(int(primitive.expr), dtypes.index)
    return None


# Pointwise operations


class Pointwise(Primitive):
    """Each result element depends on the operands' elements at the same place."""


class Elementwise(Pointwise):
    """Applies a row of `FUNCTIONS`."""

    args = VariadicDef()
    name: str
    # For minimum and maximum: the first operand's share of the gradient at a tie. None is a half.
    tie: float | None = None

    def infer(self, *args: TileType) -> Sequence[TileType]:
        function, dtype = FUNCTIONS[self.name], args[0].dtype
        require_dtype(function.spelling, dtypes.arithmetic_dtype(dtype), *args)
        if len(args) != function.arity or dtype.kind not in function.domain.value:
            raise BadTypeError(
                f"`{function.spelling}` does not take {' and '.join(map(str, args))}. "
                "Convert with tkl.to_dtype."
            )
        shape = broadcast_shapes([x.shape for x in args], f"`{function.spelling}`")
        return [TileType(shape, dtypes.bool if function.is_predicate else dtype)]

    def evaluate(self, env: Environment, *args: Array) -> Array:
        with np.errstate(all="ignore"):
            return np.asarray(FUNCTIONS[self.name].numpy(*args))

    def vjp(self, g: Term, result: Term, *args: Term) -> Sequence[Term | None]:
        rule = FUNCTIONS[self.name].vjp
        assert rule is not None
        found = rule(g, result, *args, *([] if self.tie is None else [self.tie]))
        return found if isinstance(found, tuple) else [found]

    @property
    def mnemonic(self) -> str:
        return self.name


class Where(Pointwise):
    condition, chosen, other = OperandDef(), OperandDef(), OperandDef()

    def infer(self, condition: TileType, chosen: TileType, other: TileType) -> Sequence[TileType]:
        require_dtype("the condition of tkl.where", dtypes.bool, condition)
        require_dtype("tkl.where", chosen.dtype, other)
        shape = broadcast_shapes([condition.shape, chosen.shape, other.shape], "tkl.where")
        return [TileType(shape, chosen.dtype)]

    def evaluate(self, env: Environment, condition: Array, chosen: Array, other: Array) -> Array:
        return np.where(condition, chosen, other)

    def vjp(self, g: Term, result: Term, condition: Term, *_: Term) -> Sequence[Term | None]:
        return None, condition.where(g, 0), condition.where(0, g)


class Cast(Pointwise):
    source = OperandDef()
    dtype: DType
    is_explicit: bool = False  # the kernel asked for f32, so the result is not a default float

    def infer(self, source: TileType) -> Sequence[TileType]:
        return [TileType(source.shape, self.dtype)]

    def evaluate(self, env: Environment, source: Array) -> Array:
        return dtypes.convert(source, self.dtype)

    def vjp(self, g: Term, result: Term, source: Term) -> Sequence[Term | None]:
        return [g.to(dtypes.arithmetic_dtype(source.dtype))]

    def details(self) -> str:
        return "explicit" * self.is_explicit


class Bitcast(Pointwise):
    source = OperandDef()
    dtype: DType

    def infer(self, source: TileType) -> Sequence[TileType]:
        if source.dtype.bits != self.dtype.bits:
            raise BadTypeError(f"cannot bitcast {source} to {self.dtype}: the widths differ")
        return [TileType(source.shape, self.dtype)]

    def evaluate(self, env: Environment, source: Array) -> Array:
        return source.view(self.dtype.numpy)


# Changes of shape


class Rearrange(ShapedPrimitive):
    """Transposes and broadcasts: operand axis `i` runs along result axis `axes[i]`."""

    source = OperandDef()
    axes: tuple[int, ...]

    @property
    def is_transpose(self) -> bool:
        return list(self.axes) != sorted(self.axes)

    def infer(self, source: TileType) -> Sequence[TileType]:
        placed = tuple(self.shape[axis] for axis in self.axes)
        if len(placed) != len(source.shape) or not broadcasts_to(source.shape, placed):
            raise BadValueError(
                f"cannot broadcast {source} to shape {show_shape(self.shape)} along axes "
                f"{self.axes}: each extent must be 1 or equal the one that it lands on"
            )
        return [TileType(self.shape, source.dtype)]

    def evaluate(self, env: Environment, source: Array) -> Array:
        ordered = source.transpose(np.argsort(self.axes).tolist())
        added = tuple(axis for axis in range(len(self.shape)) if axis not in self.axes)
        return np.broadcast_to(np.expand_dims(ordered, added), [env.size(d) for d in self.shape])

    def vjp(self, g: Term, result: Term, source: Term) -> Sequence[Term | None]:
        kept = sorted(axis for axis, dim in zip(self.axes, source.shape, strict=True) if dim != 1)
        total = g.sum([axis for axis in range(len(self.shape)) if axis not in kept])
        return [total.rearrange(source.shape, tuple(map(self.axes.index, kept)))]

    def details(self) -> str:
        return f"axes={list(self.axes)}"


class Reshape(ShapedPrimitive):
    source = OperandDef()

    def infer(self, source: TileType) -> Sequence[TileType]:
        if sympy.expand(math.prod(source.shape) - math.prod(self.shape)) != 0:
            raise self.misfit(source, show_shape(self.shape))
        return [TileType(self.shape, source.dtype)]

    def evaluate(self, env: Environment, source: Array) -> Array:
        return source.reshape([env.size(dim) for dim in self.shape])

    def vjp(self, g: Term, result: Term, source: Term) -> Sequence[Term | None]:
        return [g.emit(Reshape(source.shape), g)]

    @staticmethod
    def misfit(source: TileType, wanted: str) -> BadValueError:
        advice = ". They must agree for every value of a symbol: declare an even dim as `2 * N`."
        return BadValueError(
            f"cannot reshape {source} to {wanted}: the sizes differ"
            + ("" if symbolic.is_static(source.shape) else advice)
        )


class Concatenate(ShapedPrimitive):
    pieces = VariadicDef()
    axis: int

    def infer(self, *pieces: TileType) -> Sequence[TileType]:
        require_dtype("tkl.concatenate", pieces[0].dtype, *pieces)
        before, after = self.shape[: self.axis], self.shape[self.axis + 1 :]
        for piece in pieces:
            if piece.shape != (*before, *piece.shape[self.axis : self.axis + 1], *after):
                raise BadValueError(
                    f"cannot concatenate {', '.join(map(str, pieces))} along axis {self.axis}: "
                    "their other extents must match"
                )
        return [TileType(self.shape, pieces[0].dtype)]

    def evaluate(self, env: Environment, *pieces: Array) -> Array:
        return np.concatenate(pieces, self.axis)

    def vjp(self, g: Term, result: Term, *pieces: Term) -> Sequence[Term | None]:
        lengths = [piece.shape[self.axis] for piece in pieces]
        return [g.window(self.axis, sum(lengths[:n]), length) for n, length in enumerate(lengths)]

    def details(self) -> str:
        return f"axis={self.axis}"


# Reductions, products and scans


class Reducing(Primitive):
    """Removes `axes`, by a row of `REDUCTIONS`."""

    source: ClassVar[OperandDef]
    reduction: str
    axes: tuple[int, ...]

    def kept(self, shape: Shape) -> Shape:
        return tuple(dim for axis, dim in enumerate(shape) if axis not in self.axes)

    def check_source(self, source: TileType) -> None:
        require_dtype("a reduction", dtypes.arithmetic_dtype(source.dtype), source)
        if source.dtype.kind not in FUNCTIONS[REDUCTIONS[self.reduction].combiner].domain.value:
            raise BadTypeError(f"the reduction `{self.reduction}` does not take {source}")

    def details(self) -> str:
        return f"{self.reduction} axes={list(self.axes)}"


class Reduce(Reducing):
    source = OperandDef()

    def infer(self, source: TileType) -> Sequence[TileType]:
        self.check_source(source)
        return [TileType(self.kept(source.shape), source.dtype)]

    def evaluate(self, env: Environment, source: Array) -> Array:
        reduce = REDUCTIONS[self.reduction].numpy
        start = functions.identity(self.reduction, dtypes.OF_NUMPY[source.dtype])
        with np.errstate(all="ignore"):
            return np.asarray(reduce(source, self.axes, source.dtype, initial=start))

    def vjp(self, g: Term, result: Term, source: Term) -> Sequence[Term | None]:
        g, result = (x.unreduced(self.axes) for x in (g, result))
        return [REDUCTIONS[self.reduction].vjp(g, result, source, self.axes)]


class ArgReduce(Reducing):
    """The row-major position of the first extreme or NaN where the mask holds, else -1."""

    source, mask = OperandDef(), OperandDef()

    def infer(self, source: TileType, mask: TileType) -> Sequence[TileType]:
        self.check_source(source)
        require_dtype("`where=`", dtypes.bool, mask)
        return [TileType(self.kept(source.shape), dtypes.index)]

    def evaluate(self, env: Environment, source: Array, mask: Array) -> Array:
        kept = self.kept(source.shape)
        length = math.prod(source.shape[axis] for axis in self.axes)
        if length == 0:
            return np.full(kept, -1, np.int64)
        last = range(-len(self.axes), 0)
        source, mask = (
            np.moveaxis(x, self.axes, last).reshape(*kept, length)
            for x in np.broadcast_arrays(source, mask)
        )
        start = functions.identity(self.reduction, dtypes.OF_NUMPY[source.dtype])
        extreme = REDUCTIONS[self.reduction].numpy
        best = extreme(source, -1, where=mask, initial=start, keepdims=True)
        hits = mask & ((source == best) | (source != source))
        return np.where(hits.any(-1), hits.argmax(-1), -1).astype(np.int64)


class Dot(Primitive):
    """`acc + left @ right`."""

    left, right, acc = OperandDef(), OperandDef(), OperandDef()

    def infer(self, left: TileType, right: TileType, acc: TileType) -> Sequence[TileType]:
        shape = self.result_shape(left, right)
        require_dtype("tkl.dot", dtypes.arithmetic_dtype(acc.dtype), left, right, acc)
        if not broadcasts_to(acc.shape, shape):
            raise BadValueError(
                f"tkl.dot of {left} and {right} has shape {show_shape(shape)}, but `acc` is {acc}"
            )
        return [TileType(shape, acc.dtype)]

    @staticmethod
    def result_shape(a: TileType, b: TileType) -> Shape:
        if len(a.shape) != 2 or len(b.shape) != 2 or a.shape[1] != b.shape[0]:
            raise BadValueError(f"cannot multiply {a} by {b} as matrices")
        return a.shape[0], b.shape[1]

    def evaluate(self, env: Environment, left: Array, right: Array, acc: Array) -> Array:
        with np.errstate(all="ignore"):
            return np.asarray(acc + left @ right)

    def vjp(self, g: Term, result: Term, left: Term, right: Term, _: Term) -> Sequence[Term | None]:
        return g @ right.finite_where_unused(g, 0).T, left.finite_where_unused(g, 1).T @ g, g


class Scan(Primitive):
    """An inclusive scan. Its region takes a scalar of each source twice: earlier, then later."""

    sources = VariadicDef()
    axis: int
    reverse: bool
    is_sum: bool = False  # the region adds, so it has an identity and commutes

    def infer(self, *sources: TileType) -> Sequence[TileType]:
        return sources

    def region_types(self, results: list[TileType]) -> list[RegionType]:
        scalars = [TileType((), result.dtype) for result in results]
        return [(scalars * 2, scalars)]

    def details(self) -> str:
        return f"axis={self.axis}" + " reverse" * self.reverse + " sum" * self.is_sum


class ArgSort(ShapedPrimitive):
    """The positions that sort the last axis, stably, with NaN as the greatest.

    It gives as many as its shape has room for, and -1 for any that the axis is too short to have.
    """

    source = OperandDef()
    descending: bool

    def infer(self, source: TileType) -> Sequence[TileType]:
        require_dtype("a sort", dtypes.arithmetic_dtype(source.dtype), source)
        if not source.shape or source.shape[:-1] != self.shape[:-1]:
            raise BadValueError(f"cannot sort {source} into shape {show_shape(self.shape)}")
        return [TileType(self.shape, dtypes.index)]

    def evaluate(self, env: Environment, source: Array) -> Array:
        length, count = source.shape[-1], env.size(self.shape[-1])
        if self.descending:
            order = length - 1 - np.argsort(source[..., ::-1], kind="stable")[..., ::-1]
        else:
            order = np.argsort(source, kind="stable")
        result = np.full((*source.shape[:-1], count), -1, np.int64)
        result[..., :length] = order[..., :count]
        return result

    def details(self) -> str:
        return "descending" * self.descending


# Indexing of tiles and buffers


class Ramp(NamedTuple):
    """Moves an index by `step` for each element along the tile's `axis`."""

    axis: int
    step: int = 1

    def __str__(self) -> str:
        return f"d{self.axis}" if self.step == 1 else f"{self.step}*d{self.axis}"


Ramps: TypeAlias = tuple[Ramp | None, ...]


class Access(ShapedPrimitive):
    """Indexes a source, for each element of a tile of `shape`.

    Each dim of the source has a start and, unless it has a single index, a ramp. In that dim,
    element `e` lies at `start[e] + ramp.step * e[ramp.axis]`. A start is usually a scalar. One
    that is a tile broadcasts to `shape`, and makes the access a gather or a scatter.
    """

    starts: ClassVar[VariadicDef]
    ramps: Ramps

    def is_indirect(self, op: Op) -> bool:
        """Whether it is a gather or a scatter."""
        return any(start.shape for start in op[self.starts])

    def check_starts(self, operands: Sequence[TileType]) -> None:
        starts = self.starts.of(operands)
        require_dtype("an index", dtypes.index, *starts)
        for start, _ in zip(starts, self.ramps, strict=True):
            self.check_fits("an index", start)

    def check_fits(self, what: str, operand: TileType) -> None:
        if not broadcasts_to(operand.shape, self.shape):
            raise BadValueError(
                f"{what} has shape {show_shape(operand.shape)}, which does not broadcast to the "
                f"indexed shape {show_shape(self.shape)}.{advice_on([*operand.shape, *self.shape])}"
            )

    def locate(
        self, env: Environment, operands: Sequence[Array], source_shape: Sequence[int]
    ) -> tuple[Array, Array]:
        """Each element's row-major position in the source, and whether it is in range."""
        starts, shape = self.starts.of(operands), [env.size(dim) for dim in self.shape]
        position, inside = np.zeros(shape, np.int64), np.ones(shape, np.bool_)
        with np.errstate(over="ignore"):
            for start, ramp, size in zip(starts, self.ramps, source_shape, strict=True):
                at = start
                if ramp:
                    trailing = (1,) * (len(shape) - 1 - ramp.axis)
                    at = start + (np.arange(shape[ramp.axis]) * ramp.step).reshape(-1, *trailing)
                inside &= (at >= 0) & (at < size)
                position *= size
                position += at
        return position, inside

    def details(self) -> str:
        return f"[{', '.join(str(ramp or '_') for ramp in self.ramps)}]"


class Take(Access):
    """Indexes a tile, as `np.take` does an array. Elements out of range are zero."""

    starts, source = VariadicDef(), OperandDef()

    def infer(self, *operands: TileType) -> Sequence[TileType]:
        self.check_starts(operands)
        return [TileType(self.shape, self.source.of(operands).dtype)]

    def evaluate(self, env: Environment, *operands: Array) -> Array:
        source = self.source.of(operands)
        position, inside = self.locate(env, operands, source.shape)
        result = np.zeros(position.shape, source.dtype)
        result[inside] = source.reshape(-1)[position[inside]]
        return result

    def vjp(self, g: Term, result: Term, *operands: Term) -> Sequence[Term | None]:
        """The inverse of a slice is another. A gather needs memory, and so is not done here."""
        starts, shape = self.starts.of(operands), self.source.of(operands).shape
        inverse: dict[int, tuple[Term, Ramp | None]] = {}  # for each axis of the result
        is_taken = g.constant(True, dtypes.bool)
        for dim, (start, ramp) in enumerate(zip(starts, self.ramps, strict=True)):
            distance = g.positions(shape, dim) - start
            if ramp is None:
                is_taken &= distance.eq(0)
            elif abs(ramp.step) == 1:
                inverse[ramp.axis] = start * -ramp.step, Ramp(dim, ramp.step)
            else:
                inverse[ramp.axis] = distance.floordiv(ramp.step), None
                is_taken &= distance.mod(ramp.step).eq(0)
        total = g.sum([axis for axis in range(len(self.shape)) if axis not in inverse])
        back = [inverse[axis] for axis in sorted(inverse)]
        taken = g.emit(Take(shape, tuple(x for _, x in back)), *(x for x, _ in back), total)
        return [*[None] * len(starts), is_taken.where(taken, 0)]


class BufferAccess(Access):
    """Indexes a buffer. It skips the elements that are out of range, or whose mask is false."""

    mask: ClassVar[OperandDef]
    buffer: Buffer

    def check(self, operands: Sequence[TileType], value: TileType, what: str) -> TileType:
        """`value` is the padding or what is written, and `what` names it for errors."""
        mask = self.mask.of(operands)
        self.check_starts(operands)
        require_dtype("`where=`", dtypes.bool, mask)
        require_dtype(what, self.buffer.dtype, value)
        self.check_fits("`where=`", mask)
        self.check_fits(what, value)
        return TileType(self.shape, self.buffer.dtype)

    def details(self) -> str:
        return self.buffer.name + super().details()

    def map_dims(self, change: Callable[[Dim], Dim]) -> Self:
        return dataclasses.replace(super().map_dims(change), buffer=self.buffer.map_dims(change))


class Load(BufferAccess):
    """Gives `pad` for the elements that it skips."""

    starts, mask, pad = VariadicDef(), OperandDef(), OperandDef()
    has_default_pad: bool = False  # the debugger warns if such padding changes a result

    @property
    def reads(self) -> Buffer:
        return self.buffer

    def infer(self, *operands: TileType) -> Sequence[TileType]:
        return [self.check(operands, self.pad.of(operands), "`pad=`")]


class BufferWrite(BufferAccess):
    """A store or an atomic."""

    starts, mask, value = VariadicDef(), OperandDef(), OperandDef()

    @property
    def writes(self) -> Buffer:
        return self.buffer

    def infer(self, *operands: TileType) -> Sequence[TileType]:
        name = self.buffer.name
        if not self.buffer.is_written:
            raise BadTypeError(
                f"cannot write to `{name}`, which is an InputBuffer. Annotate it as a "
                "KernelBuffer to update it in place, or write to an OutputBuffer."
            )
        return [self.check(operands, self.value.of(operands), f"the value written to `{name}`")]


class Store(BufferWrite):
    def infer(self, *operands: TileType) -> Sequence[TileType]:
        super().infer(*operands)  # for its checks
        return []

    def details(self) -> str:
        return f"{super().details()} shape={show_shape(self.shape)}"


class Atomic(BufferWrite):
    """Combines each element into the buffer, and gives the old values, or zero where skipped."""

    combine: AtomicKind

    @property
    def reads(self) -> Buffer:
        return self.buffer

    @property
    def spelling(self) -> str:
        """How a kernel writes it, for error messages."""
        short = {"add": "add", "maximum": "max", "minimum": "min", "exchange": "xchg"}
        return f"atomic_{short[self.combine]}"

    def details(self) -> str:
        return f"{self.combine} {super().details()}"


class CompareAndSwap(Atomic):
    """An exchange of only those elements that have the bits of `expected`."""

    starts, expected, mask, value = VariadicDef(), OperandDef(), OperandDef(), OperandDef()
    spelling = "atomic_cas"

    def infer(self, *operands: TileType) -> Sequence[TileType]:
        self.check(operands, self.expected.of(operands), "`expected`")
        return super().infer(*operands)


# Control flow


class Control(Primitive):
    """A loop or a branch. Each region's last yields correspond to the results."""

    is_pure = False  # its regions may have effects


class CarriedValue(NamedTuple):
    """The four values that stand for one variable that a loop carries."""

    initial: Value  # before the loop
    argument: Value  # as an iteration starts
    yielded: Value  # as it ends
    result: Value  # after the loop


class Loop(Control):
    """The body's last arguments and last yields are the carried values."""

    initial: ClassVar[VariadicDef]
    has_counter: ClassVar[bool]

    def infer(self, *operands: TileType) -> Sequence[TileType]:
        return self.initial.of(operands)

    def carried(self, op: Op) -> list[CarriedValue]:
        (body,) = op.regions
        arguments, yields = (x[len(x) - len(op.results) :] for x in (body.arguments, body.yields))
        rows = zip(op[self.initial], arguments, yields, op.results, strict=True)
        return list(map(CarriedValue._make, rows))

    def controls(self, op: Op) -> list[Value]:
        """The values that decide how many iterations there are."""
        raise NotImplementedError


class For(Loop):
    """Counts as `range` does. The body's first argument is the counter."""

    start, stop, step, initial = OperandDef(), OperandDef(), OperandDef(), VariadicDef()
    has_counter = True

    def region_types(self, results: list[TileType]) -> list[RegionType]:
        return [([INDEX, *results], results)]

    def controls(self, op: Op) -> list[Value]:
        return [op[self.start], op[self.stop], op[self.step]]

    def counter(self, op: Op) -> Value:
        return op.regions[0].arguments[0]


class While(Loop):
    """Enters if `condition` holds. The body's first yield is the condition for going on."""

    condition, initial = OperandDef(), VariadicDef()
    has_counter = False

    def region_types(self, results: list[TileType]) -> list[RegionType]:
        return [(results, [BOOL, *results])]

    def controls(self, op: Op) -> list[Value]:
        return [op[self.condition], self.next_condition(op)]

    def next_condition(self, op: Op) -> Value:
        return op.regions[0].yields[0]


class If(Control):
    """Runs its first region if `condition` holds, and its second if not."""

    condition = OperandDef()

    def result_types(self, op: Op) -> Sequence[TileType]:
        if (condition := op[self.condition].type) != BOOL:
            raise BadTypeError(f"a condition must be a bool scalar, but got {condition}")
        return [value.type for value in op.regions[0].yields]

    def region_types(self, results: list[TileType]) -> list[RegionType]:
        return [([], results)] * 2

    def choices(self, op: Op) -> dict[Value, list[Value]]:
        """For each result, what each arm yields for it."""
        rows = zip(op.results, *(arm.yields for arm in op.regions), strict=True)
        return {result: yielded for result, *yielded in rows}
