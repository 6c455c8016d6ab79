"""Scalars and vectors in MLIR, with Python's operators for the machine's own arithmetic.

Nothing here guards against undefined cases, such as a shift beyond the width or a division by
zero: arithmetic.py adds the language's rules on top. Each float operator rounds by itself, so a
multiply is fused with an add only where `fma` is written.
"""

from __future__ import annotations

import functools
import operator
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, TypeAlias

import numpy as np
from iree.compiler import ir

from shark_tk.compiler.codegen.common import mlir
from shark_tk.ir import dtypes
from shark_tk.ir.dtypes import DType, Number

# The predicates of arith.cmpf, then of arith.cmpi for signed and unsigned operands.
_PREDICATES = {
    "eq": (1, 0, 0),
    "ne": (13, 1, 1),
    "lt": (4, 2, 6),
    "le": (5, 3, 7),
    "gt": (2, 4, 8),
    "ge": (3, 5, 9),
}
# For a target that `relaxes_floats`, the SPIR-V operations on which that can be forbidden.
_UNRELAXED = {
    "arith.addf": "spirv.FAdd",
    "arith.subf": "spirv.FSub",
    "arith.mulf": "spirv.FMul",
    "math.fma": "spirv.GL.Fma",
}
# On CPUs, IREE lets LLVM fuse any multiply into an add, and LLVM turns `x / 2` into a multiply. For
# CUDA and HIP it does not at present, and the fence is a precaution.
_FENCED = "arith.mulf", "arith.divf"


_Method: TypeAlias = "Callable[[SimdValue, ValueOrLiteral], SimdValue]"


def _operator(*names: str, is_reflected: bool = False) -> _Method:
    """`names` are the operations for floats, signed and unsigned integers."""

    def method(self: SimdValue, other: ValueOrLiteral) -> SimdValue:
        name = "arith." + names[self.family]
        return call(name, other, self) if is_reflected else call(name, self, other)

    return method


def _comparison(name: str) -> _Method:
    def method(self: SimdValue, other: ValueOrLiteral) -> SimdValue:
        a, b = unify(self, other)
        predicate = mlir.integer(_PREDICATES[name][a.family])
        operation = "arith.cmpi" if a.family else "arith.cmpf"
        return make(operation, [a, b], dtypes.bool, a.lanes, predicate=predicate)

    return method


@dataclass(frozen=True, eq=False, slots=True)
class SimdValue:
    """A scalar, or with `lanes` a vector. Python numbers and scalars broadcast against it."""

    value: Any
    dtype: DType
    lanes: int = 0

    @property
    def family(self) -> int:
        """The column in tables of operations: 0 for floats, 1 for signed, 2 for unsigned."""
        return 0 if self.dtype.is_float else 1 if self.dtype.kind == "signed" else 2

    @property
    def type(self) -> Any:
        return self.value.type

    __add__ = __radd__ = _operator("addf", "addi", "addi")
    __mul__ = __rmul__ = _operator("mulf", "muli", "muli")
    __sub__ = _operator("subf", "subi", "subi")
    __rsub__ = _operator("subf", "subi", "subi", is_reflected=True)
    __truediv__ = _operator("divf", "divsi", "divui")  # integers truncate
    __rtruediv__ = _operator("divf", "divsi", "divui", is_reflected=True)
    __mod__ = _operator("", "remsi", "remui")
    __and__ = __rand__ = _operator("", "andi", "andi")
    __or__ = __ror__ = _operator("", "ori", "ori")
    __xor__ = __rxor__ = _operator("", "xori", "xori")
    __lshift__ = _operator("", "shli", "shli")
    __rshift__ = _operator("", "shrsi", "shrui")
    __eq__, __ne__ = _comparison("eq"), _comparison("ne")  # type: ignore[assignment]
    __lt__, __le__ = _comparison("lt"), _comparison("le")
    __gt__, __ge__ = _comparison("gt"), _comparison("ge")

    def __neg__(self) -> SimdValue:
        return call("arith.negf", self) if self.dtype.is_float else 0 - self

    def __abs__(self) -> SimdValue:
        if self.dtype.is_float and mlir.current_target().drops_float_abs:
            bits = dtypes.SIGNED[self.dtype.bits]
            return (self.bitcast(bits) & dtypes.integer_range(bits)[1]).bitcast(self.dtype)
        if self.dtype.is_float:
            return call("math.absf", self)
        return select(self < 0, -self, self) if self.dtype.kind == "signed" else self

    def __invert__(self) -> SimdValue:
        return self ^ -1

    def __bool__(self) -> bool:
        raise TypeError("an emitted value has no truth value: use select")

    def broadcast(self, lanes: int) -> SimdValue:
        return self if self.lanes == lanes else make("vector.broadcast", [self], self.dtype, lanes)

    def bitcast(self, dtype: DType) -> SimdValue:
        if mlir.register_type(dtype, self.lanes) == self.type:
            return SimdValue(self.value, dtype, self.lanes)
        return make("arith.bitcast", [self], dtype, self.lanes)

    def regrouped(self, dtype: DType) -> SimdValue:
        """A vector's bits, in lanes of another width."""
        return make("llvm.bitcast", [self], dtype, self.lanes * self.dtype.bits // dtype.bits)

    def to(self, dtype: DType) -> SimdValue:
        """The machine's conversion among integers, f32 and f64. A float must be in range."""
        sign = "s" if self.dtype.kind == "signed" else "u"
        if self.dtype.is_float != dtype.is_float:
            name = f"{sign}itofp" if dtype.is_float else f"fpto{dtype.kind[0]}i"
        elif mlir.register_type(dtype, self.lanes) == self.type:
            return SimdValue(self.value, dtype, self.lanes)
        elif dtype.bits < self.dtype.bits:
            name = "truncf" if dtype.is_float else "trunci"
        else:
            name = "extf" if dtype.is_float else f"ext{sign}i"
        return make(f"arith.{name}", [self], dtype, self.lanes)

    def as_index(self) -> Any:
        return mlir.value("arith.index_cast", [self.value], mlir.index_type())

    def shuffle(self, positions: Sequence[int], other: SimdValue | None = None) -> SimdValue:
        """Picks from the lanes of this vector followed by those of `other`."""
        mask = ir.DenseI64ArrayAttr.get(list(positions))
        operands = [self, self if other is None else other]
        return make("vector.shuffle", operands, self.dtype, len(positions), mask=mask)

    def split(self, lanes: int) -> Values:
        """Consecutive vectors of this many lanes. It undoes `concatenate`."""
        return [self.shuffle(range(start, start + lanes)) for start in range(0, self.lanes, lanes)]

    def lane(self, position: int) -> SimdValue:
        """One element of a vector. A scalar is the same in every lane."""
        if not self.lanes:
            return self
        at = ir.DenseI64ArrayAttr.get([position])
        return make("vector.extract", [self], self.dtype, 0, static_position=at)

    def each_lane(self) -> Values:
        return [self.lane(position) for position in range(self.lanes or 1)]


@dataclass(frozen=True, eq=False, slots=True, kw_only=True)
class ProductTerm(SimdValue):
    """A product that only a sum reads. The sum takes its factors, for one fused instruction."""

    factors: tuple[SimdValue, SimdValue]


ValueOrLiteral: TypeAlias = SimdValue | Number
Values: TypeAlias = list[SimdValue]
Mask: TypeAlias = SimdValue | None  # bools, or None for all true


def make(
    name: str, operands: Sequence[SimdValue], dtype: DType, lanes: int, **attributes: Any
) -> SimdValue:
    """An MLIR operation whose result has this dtype and these lanes."""
    type, values = mlir.register_type(dtype, lanes), [x.value for x in operands]
    return SimdValue(mlir.value(name, values, type, **attributes), dtype, lanes)


def constant(literal: Number, dtype: DType = dtypes.index, lanes: int = 0) -> SimdValue:
    attribute = mlir.number(literal, dtype)
    if lanes:
        attribute = ir.DenseElementsAttr.get_splat(mlir.register_type(dtype, lanes), attribute)
    return make("arith.constant", [], dtype, lanes, value=attribute)


def iota(lanes: int, dtype: DType = dtypes.index) -> SimdValue:
    type = mlir.register_type(dtype, lanes)
    attribute = ir.DenseElementsAttr.get(np.arange(lanes, dtype=dtype.numpy), type=type)
    return make("arith.constant", [], dtype, lanes, value=attribute)


def from_lanes(scalars: Sequence[SimdValue]) -> SimdValue:
    """A vector of the scalars. A single scalar is returned as it is."""
    if len(scalars) == 1:
        return scalars[0]
    return make("vector.from_elements", scalars, scalars[0].dtype, len(scalars))


def concatenate(vectors: Sequence[SimdValue]) -> SimdValue:
    """Joins vectors end to end."""
    if len(vectors) == 1:
        return vectors[0]
    half = len(vectors) // 2
    low, high = concatenate(vectors[:half]), concatenate(vectors[half:])
    return low.shuffle(range(low.lanes + high.lanes), high)


def all_of(conditions: Sequence[SimdValue]) -> Mask:
    """The conjunction of the conditions, or None if there are none."""
    return functools.reduce(operator.and_, conditions) if conditions else None


def any_of(conditions: Sequence[SimdValue]) -> SimdValue:
    """The disjunction of at least one condition."""
    return functools.reduce(operator.or_, conditions)


def same_bits(a: SimdValue, b: SimdValue) -> SimdValue:
    """Unlike `==`, it tells the two zeros apart, and finds a NaN equal to itself."""
    bits = dtypes.SIGNED[a.dtype.bits] if a.dtype.is_float else a.dtype
    return a.bitcast(bits) == b.bitcast(bits)


def any_lane(flags: SimdValue) -> SimdValue:
    if mlir.current_target().is_spirv or not flags.lanes:
        return any_of(flags.each_lane())
    kind = ir.Attribute.parse("#vector.kind<or>")
    return make("vector.reduction", [flags], flags.dtype, 0, kind=kind)


def from_index(value: Any) -> SimdValue:
    """Converts from MLIR's `index` type. Our own indices are 64-bit integers."""
    integer = mlir.value("arith.index_cast", [value], mlir.register_type(dtypes.index))
    return SimdValue(integer, dtypes.index)


def base_address(memref: Any) -> SimdValue:
    name = "memref.extract_aligned_pointer_as_index"
    return from_index(mlir.value(name, [memref], mlir.index_type()))


def unflatten(number: SimdValue, sizes: Sequence[SimdValue]) -> Values:
    """The position with this number, in a space whose sizes are given fastest first."""
    position = []
    for size in sizes[:-1]:
        position.append(number % size)
        number = number / size
    return [*position, number]


def unify(*operands: ValueOrLiteral, lanes: int = 0) -> Values:
    """Gives the operands one type: the first value's dtype, and the widest vector's lanes."""
    emitted = [x for x in operands if isinstance(x, SimdValue)]
    dtype, lanes = emitted[0].dtype, max(lanes, *(x.lanes for x in emitted))
    return [
        x.broadcast(lanes) if isinstance(x, SimdValue) else constant(x, dtype, lanes)
        for x in operands
    ]


def call(name: str, *operands: ValueOrLiteral) -> SimdValue:
    """An MLIR operation whose operands and result have one type."""
    result = _unfenced(name, *operands)
    return fence(result) if name in _FENCED else result


def _unfenced(name: str, *operands: ValueOrLiteral) -> SimdValue:
    unified = unify(*operands)
    dtype, lanes = unified[0].dtype, unified[0].lanes
    if name in _UNRELAXED and mlir.current_target().relaxes_floats:
        return make(_UNRELAXED[name], unified, dtype, lanes, no_contraction=ir.UnitAttr.get())
    return make(name, unified, dtype, lanes)


def intrinsic(name: str, *operands: SimdValue) -> SimdValue:
    """A call of an LLVM intrinsic whose result has the type of its first operand."""
    first, values = operands[0], [x.value for x in operands]
    return SimdValue(mlir.call_intrinsic(name, values, first.type), first.dtype, first.lanes)


def inline_assembly(code: str, constraints: str, x: SimdValue) -> SimdValue:
    """Applies a line of assembly, with one operand and one result, to each lane."""
    asm = {"asm_string": mlir.text(code), "constraints": mlir.text(constraints)}
    return from_lanes([make("llvm.inline_asm", [y], x.dtype, 0, **asm) for y in x.each_lane()])


def assembly_statement(
    code: str, constraints: Sequence[str], operands: Sequence[SimdValue]
) -> None:
    """A line of assembly with no result. For all that LLVM knows, it reads and writes memory."""
    mlir.create(
        "llvm.inline_asm",
        [x.value for x in operands],
        asm_string=mlir.text(code),
        constraints=mlir.text(",".join([*constraints, "~{memory}"])),
        has_side_effects=ir.UnitAttr.get(),
    )


def fence(x: SimdValue) -> SimdValue:
    """The same float, which LLVM cannot fuse into its readers. It costs no instruction."""
    target = mlir.current_target()
    if target.crashes_on_uniform_fence:  # empty inline assembly is as opaque as a fence
        return inline_assembly("", "=v,0", x)
    return x if target.is_spirv else make("llvm.intr.arithmetic.fence", [x], x.dtype, x.lanes)


def term(a: SimdValue, b: SimdValue) -> ProductTerm:
    product = _unfenced("arith.mulf", a, b)
    return ProductTerm(product.value, product.dtype, product.lanes, factors=(a, b))


def select(condition: SimdValue, chosen: ValueOrLiteral, other: ValueOrLiteral) -> SimdValue:
    a, b = unify(chosen, other, lanes=condition.lanes)
    return make("arith.select", [condition, a, b], a.dtype, a.lanes)


def fma(a: ValueOrLiteral, b: ValueOrLiteral, c: ValueOrLiteral) -> SimdValue:
    return call("math.fma", a, b, c)


def multiply_add(a: SimdValue, b: SimdValue, total: SimdValue) -> SimdValue:
    """One step of a matrix product, on floats or integers."""
    return fma(a, b, total) if total.dtype.is_float else a * b + total


def lesser(a: ValueOrLiteral, b: ValueOrLiteral) -> SimdValue:
    """The minimum. With a NaN on either side it is `b`, as x86's instruction has it."""
    x, y = unify(a, b)
    return select(x < y, x, y)


def greater(a: ValueOrLiteral, b: ValueOrLiteral) -> SimdValue:
    """The maximum. With a NaN on either side it is `b`."""
    x, y = unify(a, b)
    return select(x > y, x, y)
