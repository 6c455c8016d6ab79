"""The structure of the tile IR: typed SSA values, operations, regions and programs."""

from __future__ import annotations

import dataclasses
import enum
import itertools
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import ClassVar, Protocol, Self

from shark_tk.errors import Location
from shark_tk.ir import symbolic
from shark_tk.ir.dtypes import Array, DType
from shark_tk.ir.symbolic import Dim, Shape, Symbol


@dataclass(frozen=True, slots=True)
class TileType:
    shape: Shape
    dtype: DType

    def __str__(self) -> str:
        if not self.shape:
            return str(self.dtype)
        return f"{self.dtype}[{', '.join(map(symbolic.show, self.shape))}]"


class Value:
    """The result of an operation, or an argument of a region."""

    __slots__ = ("__weakref__", "op", "type")

    def __init__(self, type: TileType, op: Op | None = None) -> None:
        self.type = type
        self.op = op

    @property
    def shape(self) -> Shape:
        return self.type.shape

    @property
    def dtype(self) -> DType:
        return self.type.dtype

    @property
    def kind(self) -> Kind | None:
        return self.op.kind if self.op else None


class Environment(Protocol):
    """What the NumPy meaning of an operation may ask of the running program."""

    def size(self, dim: Dim) -> int: ...
    def program_id(self, axis: int) -> int: ...
    def argument(self, name: str) -> Array: ...


@dataclass(frozen=True)
class Kind:
    """What an operation does, with its attributes. Subclasses are in ops.py and memory_ops.py."""

    mnemonic: ClassVar[str]
    is_pure: ClassVar[bool] = True

    def infer(self, *operands: TileType) -> Sequence[TileType]:
        """The result types. Raises the user-facing error if the operands do not fit."""
        raise NotImplementedError

    def evaluate(self, env: Environment, *operands: Array) -> Array:
        """The NumPy meaning of an operation with one result and no region."""
        raise NotImplementedError

    def details(self) -> str:
        """The attributes that the result types do not show, for the printer."""
        return ""

    def dims(self) -> Shape:
        """The expressions among the attributes."""
        return ()

    def map_dims(self, change: Callable[[Dim], Dim]) -> Self:
        return self


@dataclass(frozen=True)
class ShapedKind(Kind):
    """A kind that states the shape it works on."""

    shape: Shape

    def dims(self) -> Shape:
        return self.shape

    def map_dims(self, change: Callable[[Dim], Dim]) -> Self:
        return dataclasses.replace(self, shape=tuple(map(change, self.shape)))


@dataclass(eq=False)
class Region:
    arguments: list[Value] = field(default_factory=list)
    ops: list[Op] = field(default_factory=list)
    yields: list[Value] = field(default_factory=list)

    def walk(self) -> Iterator[Op]:
        """Every operation in program order, each before those nested in it."""
        for op in self.ops:
            yield op
            for region in op.regions:
                yield from region.walk()

    def replace_ops(self, replace: Callable[[Op], Sequence[Op]]) -> None:
        """Put `replace(op)` in each operation's place, after doing so for those nested in it."""
        result: list[Op] = []
        for op in self.ops:
            for region in op.regions:
                region.replace_ops(replace)
            result += replace(op)
        self.ops = result


class Op:
    __slots__ = ("kind", "location", "operands", "regions", "results")

    def __init__(
        self,
        kind: Kind,
        operands: Sequence[Value],
        location: Location | None,
        regions: Sequence[Region] = (),
    ) -> None:
        self.kind = kind
        self.operands = list(operands)
        self.location = location
        self.regions = list(regions)
        self.results = [Value(type, self) for type in self.infer()]

    def infer(self) -> Sequence[TileType]:
        """Type rules see the operands, then what the first region yields."""
        yields = self.regions[0].yields if self.regions else ()
        return self.kind.infer(*(value.type for value in itertools.chain(self.operands, yields)))

    @property
    def result(self) -> Value:
        (result,) = self.results
        return result

    def inputs(self) -> list[Value]:
        """The operands, and all that the regions read."""
        inner = [x for region in self.regions for op in region.ops for x in op.inputs()]
        return [*self.operands, *inner, *(x for region in self.regions for x in region.yields)]


def clone(op: Op, copies: dict[Value, Value]) -> Op:
    """A copy that reads the values in `copies` in place of their keys. Its own are added there."""
    regions = []
    for region in op.regions:
        arguments = [Value(x.type) for x in region.arguments]
        copies.update(zip(region.arguments, arguments, strict=True))
        body = [clone(nested, copies) for nested in region.ops]
        regions.append(Region(arguments, body, [copies.get(x, x) for x in region.yields]))
    copy = Op(op.kind, [copies.get(x, x) for x in op.operands], op.location, regions)
    copies.update(zip(op.results, copy.results, strict=True))
    return copy


class Role(enum.Enum):
    INPUT = "input"
    OUTPUT = "output"
    IN_PLACE = "inout"
    TEMPORARY = "temporary"


@dataclass(frozen=True)
class Buffer:
    """An array parameter."""

    name: str
    role: Role
    dtype: DType
    shape: Shape

    @property
    def is_written(self) -> bool:
        return self.role is not Role.INPUT

    def map_dims(self, change: Callable[[Dim], Dim]) -> Buffer:
        return dataclasses.replace(self, shape=tuple(map(change, self.shape)))


@dataclass(frozen=True)
class Scalar:
    """A run-time scalar parameter. One that binds a symbol arrives as part of the workload."""

    name: str
    dtype: DType
    binds: Symbol | None = None


@dataclass(eq=False)
class Program:
    """A traced kernel: what each point of the grid does."""

    name: str
    grid: Shape
    buffers: tuple[Buffer, ...]
    scalars: tuple[Scalar, ...]
    body: Region
    workload: tuple[Symbol, ...]  # the symbols without a constant, sorted by name
    constants: dict[Symbol, int] = field(default_factory=dict)  # already folded in; for errors
