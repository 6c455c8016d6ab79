"""The structure of the tile IR: typed SSA values, operations, regions and programs."""

from __future__ import annotations

import dataclasses
import enum
import re
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any, ClassVar, Protocol, Self, TypeAlias, TypeVar, dataclass_transform, overload

from shark_tk.errors import Location
from shark_tk.ir import symbolic
from shark_tk.ir.dtypes import Array, DType
from shark_tk.ir.symbolic import Dim, Shape, Symbol

T = TypeVar("T")
# A value with operators, in which derivatives are written. See compiler/autodiff/terms.py.
Term: TypeAlias = Any


@dataclass(frozen=True, slots=True)
class TileType:
    shape: Shape
    dtype: DType

    def map_dims(self, change: Callable[[Dim], Dim]) -> TileType:
        return TileType(tuple(map(change, self.shape)), self.dtype)

    def __str__(self) -> str:
        if not self.shape:
            return str(self.dtype)
        return f"{self.dtype}[{', '.join(map(symbolic.show, self.shape))}]"


RegionType: TypeAlias = tuple[list[TileType], list[TileType]]  # its arguments, and what it yields


@dataclass(eq=False, repr=False, slots=True, weakref_slot=True)
class Value:
    """The result of an operation, or an argument of a region."""

    type: TileType
    op: Op | None = None

    @property
    def shape(self) -> Shape:
        return self.type.shape

    @property
    def dtype(self) -> DType:
        return self.type.dtype

    @property
    def primitive(self) -> Primitive | None:
        """What computes it. None for a region's argument."""
        return self.op.primitive if self.op else None


class Environment(Protocol):
    """What the NumPy meaning of an operation may ask of the running program."""

    def size(self, dim: Dim) -> int: ...
    def program_id(self, axis: int) -> int: ...
    def argument(self, name: str) -> Array: ...


class OperandDef:
    """Names one operand of a primitive. `op[Load.mask]` is its value in an operation."""

    owner: type[Primitive]
    position: int

    def of(self, operands: Sequence[T]) -> T:
        """This operand's entry in a list that has one for each: their types, say, or arrays."""
        return operands[self.position]


class VariadicDef:
    """Names a run of operands, of any length. A primitive has at most one."""

    owner: type[Primitive]
    position: slice

    def of(self, operands: Sequence[T]) -> list[T]:
        return list(operands[self.position])


@dataclass_transform(frozen_default=True, field_specifiers=(field,))
class Primitive:
    """What an operation does. The subclasses are in ops.py.

    Every subclass is made a frozen dataclass, whose fields are the operation's attributes. So two
    primitives are equal only if all their attributes are, which CSE relies on.

    A subclass names its operands, in order, with class attributes that are each an `OperandDef` or
    a `VariadicDef`. It names all of them or none.
    """

    def __init_subclass__(cls) -> None:
        dataclass(frozen=True)(cls)
        defs = [x for x in vars(cls).values() if isinstance(x, OperandDef | VariadicDef)]
        origin = 0  # operands after the variadic ones count from the end
        for number, definition in enumerate(defs):
            definition.owner = cls
            if isinstance(definition, VariadicDef):
                origin = len(defs)
                definition.position = slice(number, number + 1 - origin or None)
            else:
                definition.position = number - origin

    @property
    def mnemonic(self) -> str:
        """Its name in printed IR: `ProgramId` is `program_id`."""
        return re.sub(r"\B(?=[A-Z])", "_", type(self).__name__).lower()

    @property
    def reads(self) -> Buffer | None:
        """The buffer that the operation itself reads, apart from what its regions do."""
        return None

    @property
    def writes(self) -> Buffer | None:
        """The buffer that the operation itself writes, apart from what its regions do."""
        return None

    @property
    def is_pure(self) -> bool:
        """Whether it may be moved, merged or removed: it touches no memory that can change."""
        return not (self.writes or (self.reads and self.reads.is_written))

    def infer(self, *operands: Any, **_: Any) -> Sequence[TileType]:
        """The result types for these operand types. Raises the user's error if they do not fit."""
        raise NotImplementedError(f"{type(self).__name__} has no type rule")

    def result_types(self, op: Op) -> Sequence[TileType]:
        """Override this in place of `infer` if the types depend on the regions."""
        return self.infer(*[value.type for value in op.operands])

    def region_types(self, results: list[TileType]) -> list[RegionType]:
        """What each region must take and yield, for an operation with these results."""
        return []

    def evaluate(self, env: Environment, *operands: Any, **_: Any) -> Array:
        """The NumPy meaning of an operation with one result, no region and no memory effect."""
        raise NotImplementedError(f"{type(self).__name__} has no NumPy meaning")

    def vjp(self, g: Term, result: Term, *operands: Any, **_: Any) -> Sequence[Term | None]:
        """Each operand's cotangent, given the result's. It may still have the broadcast shape.

        Operations with a region or a memory effect have their rules in compiler/autodiff/.
        """
        raise NotImplementedError(f"{type(self).__name__} has no derivative")

    def details(self) -> str:
        """The attributes that the result types do not show, for the printer."""
        return ""

    def dims(self) -> Shape:
        """The symbolic expressions among the attributes."""
        return ()

    def map_dims(self, change: Callable[[Dim], Dim]) -> Self:
        """A copy with each of those expressions changed."""
        return self


@dataclass(eq=False)
class Region:
    """A list of operations, which may also read the values that are defined before its owner."""

    arguments: list[Value] = field(default_factory=list)
    ops: list[Op] = field(default_factory=list)
    yields: list[Value] = field(default_factory=list)

    def walk(self) -> Iterator[Op]:
        """Every operation in program order, each before those nested in it."""
        for op in self.ops:
            yield op
            for region in op.regions:
                yield from region.walk()

    def all_regions(self) -> list[Region]:
        """This region, and all that are nested in it."""
        return [self, *(nested for op in self.walk() for nested in op.regions)]

    def replace_ops(self, replace: Callable[[Op], Sequence[Op]]) -> None:
        """Put `replace(op)` in each operation's place, after doing so for those nested in it."""
        result: list[Op] = []
        for op in self.ops:
            for region in op.regions:
                region.replace_ops(replace)
            result += replace(op)
        self.ops = result


class Op:
    """A primitive applied to operands. Read one by name, as in `op[Store.mask]`."""

    __slots__ = ("location", "operands", "primitive", "regions", "results")

    def __init__(
        self,
        primitive: Primitive,
        operands: Sequence[Value],
        location: Location | None,
        regions: Sequence[Region] = (),
    ) -> None:
        self.primitive = primitive
        self.operands = list(operands)
        self.location = location
        self.regions = list(regions)
        self.results = [Value(type, self) for type in primitive.result_types(self)]

    @overload
    def __getitem__(self, operand: OperandDef) -> Value: ...
    @overload
    def __getitem__(self, operand: VariadicDef) -> list[Value]: ...
    def __getitem__(self, operand: OperandDef | VariadicDef) -> Value | list[Value]:
        assert isinstance(self.primitive, operand.owner), self.primitive
        return self.operands[operand.position]

    def __setitem__(self, operand: OperandDef, value: Value) -> None:
        assert isinstance(self.primitive, operand.owner), self.primitive
        self.operands[operand.position] = value

    @property
    def result(self) -> Value:
        (result,) = self.results
        return result

    def set_result(self, position: int, value: Value) -> None:
        """Take over an existing value, so that its users need no change."""
        self.results[position], value.op = value, self

    def inputs(self) -> list[Value]:
        """The operands, and all that the regions read."""
        inner = [x for region in self.regions for op in region.ops for x in op.inputs()]
        return [*self.operands, *inner, *(x for region in self.regions for x in region.yields)]


class BufferRole(enum.Enum):
    """What a kernel does with a buffer, and so who provides its contents."""

    INPUT = "input"
    OUTPUT = "output"
    IN_PLACE = "inout"
    TEMPORARY = "temporary"


@dataclass(frozen=True)
class Buffer:
    """An array parameter. Its binding starts at its lowest address."""

    name: str
    role: BufferRole
    dtype: DType
    shape: Shape
    strides: Shape | None = None  # in elements, each of a known sign. None means row-major.
    is_private: ClassVar[bool] = False  # whether each program has one of its own

    @property
    def is_written(self) -> bool:
        return self.role is not BufferRole.INPUT

    def map_dims(self, change: Callable[[Dim], Dim]) -> Buffer:
        strides = self.strides and tuple(map(change, self.strides))
        return dataclasses.replace(self, shape=tuple(map(change, self.shape)), strides=strides)


@dataclass(frozen=True)
class Scalar:
    """A run-time scalar parameter. One that binds a symbol arrives as part of the workload."""

    name: str
    dtype: DType
    binds: Symbol | None = None


@dataclass(eq=False)
class Program:
    """A kernel in the tile IR. Its body is what each point of the grid does."""

    name: str
    grid: Shape
    buffers: tuple[Buffer, ...]
    scalars: tuple[Scalar, ...]
    body: Region
    workload: tuple[Symbol, ...]  # the symbols that a launch gives values, sorted by name
    constants: dict[Symbol, int] = field(default_factory=dict)  # folded in; kept for messages
    covered: frozenset[str] = frozenset()  # the buffers that a pass knows to be wholly written
