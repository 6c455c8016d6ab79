"""Values with operators, so that a derivative reads as a formula."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass

from shark_tk.compiler.autodiff.tapes import TapeBuilder
from shark_tk.ir import dtypes, ops
from shark_tk.ir.builder import OpBuilder
from shark_tk.ir.core import Op, OperandDef, Primitive, Program, TileType, Value
from shark_tk.ir.dtypes import DType, Number
from shark_tk.ir.functions import FUNCTIONS
from shark_tk.ir.symbolic import Dim, Shape

_BOUNDED_FUNCTIONS = "add", "sub", "mul", "neg"  # they give finite results on ordinary data


class Scale(ops.Pointwise):
    """A cotangent times a slope. Where the cotangent is zero so is this, whatever the slope.

    Padding and the unchosen side of a `where` often have slopes that are infinite or NaN.
    """

    cotangent, slope = OperandDef(), OperandDef()

    def infer(self, cotangent: TileType, slope: TileType) -> Sequence[TileType]:
        return ops.Elementwise("mul").infer(cotangent, slope)

    def vjp(self, g: Term, result: Term, cotangent: Term, slope: Term) -> Sequence[Term | None]:
        return g * slope, g.emit(self, cotangent, g)


def expand_scales(program: Program) -> None:
    """Makes each `Scale` a `where`. It comes last, since that has a wrong derivative at zero."""

    def expanded(op: Op) -> list[Op]:
        if not isinstance(op.primitive, Scale):
            return [op]
        b, cotangent = OpBuilder(location=op.location), op[Scale.cotangent]
        b.where(b.apply("eq", cotangent, 0), 0, b.apply("mul", *op.operands))
        b.region.ops[-1].set_result(0, op.result)
        return b.region.ops

    program.body.replace_ops(expanded)


def pull_back(
    b: TapeBuilder, primitive: Primitive, g: Value, result: Value, operands: Sequence[Value]
) -> list[Value | None]:
    """Applies a primitive's rule. Each cotangent has its operand's shape."""
    terms = [Term(b, x) for x in (result, *operands)]
    found = primitive.vjp(Term(b, g, is_cotangent=True), *terms)
    return [
        term.sum_to(x.shape).value if term and x.dtype.is_float else None
        for term, x in zip(found, operands, strict=True)
    ]


def _operator(name: str) -> Callable[[Term, Term | Number], Term]:
    return lambda a, b: a.apply(name, a, b)


@dataclass(frozen=True, eq=False)
class Term:
    """Each row of `FUNCTIONS` is a method too. A cotangent times anything is a `Scale`."""

    builder: TapeBuilder
    value: Value
    is_cotangent: bool = False

    @property
    def shape(self) -> Shape:
        return self.value.shape

    @property
    def dtype(self) -> DType:
        return self.value.dtype

    def emit(self, primitive: Primitive, *operands: Term) -> Term:
        value = self.builder.value(primitive, *(x.value for x in operands))
        return Term(self.builder, value, any(x.is_cotangent for x in operands))

    def constant(self, number: Number, dtype: DType | None = None) -> Term:
        return Term(self.builder, self.builder.constant(number, dtype or self.dtype))

    def _term(self, x: Term | Number) -> Term:
        return x if isinstance(x, Term) else self.constant(x)

    def apply(self, name: str, *args: Term | Number) -> Term:
        return self.emit(ops.Elementwise(name), *map(self._term, args))

    def __getattr__(self, name: str) -> Callable[..., Term]:
        if name not in FUNCTIONS:
            raise AttributeError(name)
        return functools.partial(self.apply, name, self)

    __add__, __and__, __or__ = _operator("add"), _operator("and"), _operator("or")
    __lt__, __gt__, __ge__ = _operator("lt"), _operator("gt"), _operator("ge")

    def __neg__(self) -> Term:
        return self.apply("neg", self)

    def __sub__(self, other: Term | Number) -> Term:
        """Constants are folded, so that the derivative of a fixed power is a fixed power."""
        number = ops.constant_of(self.value.primitive)
        if number is not None and not isinstance(other, Term):
            return self.constant(number - other)
        return self.apply("sub", self, other)

    def __rsub__(self, other: Number) -> Term:
        return self.apply("sub", other, self)

    def __mul__(self, other: Term | Number) -> Term:
        factor = self._term(other)
        number = ops.constant_of(factor.value.primitive)
        if self.is_cotangent and (number is None or not math.isfinite(number)):
            return self.emit(Scale(), self, factor)
        return self.apply("mul", self, factor)

    def __truediv__(self, other: Term) -> Term:
        return self * (1 / other) if self.is_cotangent else self.apply("div", self, other)

    def __rtruediv__(self, other: Number) -> Term:
        return self.apply("div", other, self)

    def __matmul__(self, other: Term) -> Term:
        return self.emit(ops.Dot(), self, other, self.constant(0))

    def where(self, chosen: Term | Number, other: Term | Number) -> Term:
        like = next(x for x in (chosen, other) if isinstance(x, Term))
        return self.emit(ops.Where(), self, like._term(chosen), like._term(other))

    def to(self, dtype: DType) -> Term:
        return self if dtype is self.dtype else self.emit(ops.Cast(dtype), self)

    # Shapes

    def rearrange(self, shape: Shape, axes: Sequence[int]) -> Term:
        return self.emit(ops.Rearrange(shape, tuple(axes)), self)

    @property
    def T(self) -> Term:  # noqa: N802 (NumPy's name)
        """A widening stays outermost, where a product looks for its narrow operands."""
        if (op := self.value.op) and isinstance(op.primitive, ops.Cast | ops.Rearrange):
            source = Term(self.builder, op[op.primitive.source], self.is_cotangent)
            if isinstance(op.primitive, ops.Cast):
                return source.T.to(self.dtype)
            if op.primitive == ops.Rearrange(source.shape[::-1], (1, 0)):
                return source
        return self.rearrange(self.shape[::-1], (1, 0))

    def positions(self, shape: Shape, axis: int) -> Term:
        """Each element's index along an axis, in a tile that broadcasts to `shape`."""
        return Term(self.builder, self.builder.positions(shape, axis))

    def window(self, axis: int, start: Dim, length: Dim) -> Term:
        """A slice along an axis, with zeros where it is out of range."""
        shape = (*self.shape[:axis], length, *self.shape[axis + 1 :])
        starts = [self.builder.size(start if n == axis else 0) for n in range(len(shape))]
        take = ops.Take(shape, tuple(map(ops.Ramp, range(len(shape)))))
        return self.emit(take, *(Term(self.builder, x) for x in starts), self)

    def is_first(self, axis: int, reverse: bool) -> Term:
        """Whether each element is the one that a scan starts from."""
        first = self.builder.size(self.shape[axis] - 1 if reverse else 0)
        return self.positions(self.shape, axis).eq(Term(self.builder, first))

    def earlier(self, axis: int, reverse: bool) -> Term:
        """The element that a scan meets just before each one, or zero."""
        return self.window(axis, 1 if reverse else -1, self.shape[axis])

    def spilled(self) -> Term:
        return Term(self.builder, self.builder.spill(self.value), self.is_cotangent)

    # Reductions

    def sum(self, axes: Sequence[int]) -> Term:
        return self.emit(ops.Reduce("sum", tuple(axes)), self) if axes else self

    def unreduced(self, axes: Sequence[int]) -> Term:
        """With an axis of one element at each of these places."""
        rank = len(self.shape) + len(axes)
        kept = [axis for axis in range(rank) if axis not in axes]
        dims = dict(zip(kept, self.shape, strict=True))
        shape = tuple(dims.get(axis, 1) for axis in range(rank))
        return self.rearrange(shape, kept) if kept else self

    def reduce(self, reduction: str, axes: tuple[int, ...]) -> Term:
        """The result broadcasts against this tile."""
        return self.emit(ops.Reduce(reduction, axes), self).unreduced(axes)

    def sum_to(self, shape: Shape) -> Term:
        """Sums along each axis that `shape` lacks or has as 1, and broadcasts along any other."""
        extra = len(self.shape) - len(shape)
        summed = [
            axis
            for axis, dim in enumerate(self.shape)
            if axis < extra or (shape[axis - extra] == 1 and dim != 1)
        ]
        total, kept = self.sum(summed), [n for n in range(len(self.shape)) if n not in summed]
        return total if total.shape == shape else total.rearrange(shape, [n - extra for n in kept])

    def exclusive_product(self, axis: int, reverse: bool) -> Term:
        b = self.builder
        with b.nested(*[TileType((), self.dtype)] * 2) as combine:
            combine.yields = [b.apply("mul", *combine.arguments)]
        running = b.add(ops.Scan(axis, reverse), self.value, regions=[combine]).result
        shifted = Term(b, running).spilled().earlier(axis, reverse)
        return self.is_first(axis, reverse).where(1, shifted)

    def finite_where_unused(self, g: Term, axis: int) -> Term:
        """A product's operand, with no NaN in a line whose cotangent is zero all along `axis`.

        This does for a product what `Scale` does for an element.
        """
        if _is_plain_data(self.value) and _is_unmasked_load(g.value):
            return self
        is_used = g.ne(0).reduce("max", (axis,))
        return (is_used | (self.abs() < math.inf)).where(self, 0)


def _is_unmasked_load(value: Value) -> bool:
    """Whether a cotangent is the caller's own, and so has zeros only where that or padding does."""
    while value.op and isinstance(value.primitive, ops.Cast | ops.Rearrange):
        (value,) = value.op.operands
    is_load = value.op and isinstance(value.primitive, ops.Load)
    return bool(is_load and value.op and ops.constant_of(value.op[ops.Load.mask].primitive))


def _is_plain_data(value: Value, depth: int = 8) -> bool:
    """Whether it is finite if the kernel's arguments are."""
    if (op := value.op) is None or not depth:
        return False
    primitive, sources = op.primitive, op.operands
    if isinstance(primitive, ops.Constant):
        return math.isfinite(primitive.value)
    if isinstance(primitive, ops.Load) and not primitive.buffer.is_written:
        sources = [op[ops.Load.pad]]
    elif isinstance(primitive, ops.Elementwise):
        if primitive.name not in _BOUNDED_FUNCTIONS:
            return False
    elif not isinstance(primitive, ops.Argument | ops.Cast | ops.Where | ops.Rearrange | ops.Take):
        return False
    return all(_is_plain_data(x, depth - 1) for x in sources if x.dtype.is_float)


def cotangent_type(value: Value, change: Callable[[Dim], Dim]) -> TileType:
    """A narrow float's cotangent is summed in f32."""
    return TileType(value.shape, dtypes.arithmetic_dtype(value.dtype)).map_dims(change)
