"""Makes tile IR directly, and copies it. This is what a pass from IR to IR is written with.

A kernel's Python goes through lang/tracing/builder.py instead, which also promotes and folds.
"""

from __future__ import annotations

import contextlib
import itertools
from collections.abc import Callable, Iterator, Sequence
from typing import TypeAlias

from shark_tk.errors import Location
from shark_tk.ir import dtypes, ops, symbolic
from shark_tk.ir.core import Op, Primitive, Region, TileType, Value
from shark_tk.ir.dtypes import DType, Number
from shark_tk.ir.symbolic import Dim, Shape, Symbol

_Body: TypeAlias = Callable[..., Sequence[Value]]  # takes the carried values, and gives the next


class OpBuilder:
    """Appends operations to `region`, at the source line `location`. Types are checked at once."""

    def __init__(
        self, region: Region | None = None, location: Location | None = None, tag: str = "b"
    ) -> None:
        """`tag` keeps the symbols that it defines apart from those of other passes."""
        self._tag, self._numbers = tag, itertools.count()
        self.region = region or Region()
        self.location = location

    def add(self, primitive: Primitive, *operands: Value, regions: Sequence[Region] = ()) -> Op:
        """The operands go in the order in which the primitive names them."""
        self.region.ops.append(op := Op(primitive, operands, self.location, regions))
        return op

    def value(self, primitive: Primitive, *operands: Value) -> Value:
        """Add an operation that has one result, and give that."""
        return self.add(primitive, *operands).result

    def apply(self, function: str, *args: Value | Number) -> Value:
        """A number takes the dtype of the values beside it."""
        return self.value(ops.Elementwise(function), *self._alike(args))

    def where(self, condition: Value, chosen: Value | Number, other: Value | Number) -> Value:
        return self.value(ops.Where(), condition, *self._alike([chosen, other]))

    def _alike(self, args: Sequence[Value | Number]) -> list[Value]:
        dtype = next(x.dtype for x in args if isinstance(x, Value))
        return [x if isinstance(x, Value) else self.constant(x, dtype) for x in args]

    def size(self, dim: Dim) -> Value:
        return self.value(ops.Symbolic(symbolic.as_dim(dim)))

    def define(self, value: Value) -> Symbol:
        """A new symbol that has the value of an index scalar."""
        symbol = symbolic.value_symbol(f"{self._tag}{next(self._numbers)}")
        self.add(ops.Define(symbol), value)
        return symbol

    def constant(self, number: Number, dtype: DType = dtypes.index) -> Value:
        return self.value(ops.Constant(dtype, dtypes.round_number(number, dtype)))

    def zeros(self, type: TileType) -> Value:
        return self.broadcast(self.constant(0, type.dtype), type.shape)

    def broadcast(self, value: Value, shape: Shape) -> Value:
        axes = tuple(range(len(shape) - len(value.shape), len(shape)))
        return value if value.shape == shape else self.value(ops.Rearrange(shape, axes), value)

    def positions(self, shape: Shape, axis: int) -> Value:
        """Each element's index along an axis, in a tile that broadcasts to `shape`."""
        column = shape[axis], *[1] * (len(shape) - 1 - axis)
        return self.value(ops.Rearrange(column, (0,)), self.value(ops.Arange(column[:1])))

    def reduce(self, reduction: str, value: Value, axis: int | None = None) -> Value:
        """Reduces along one axis, or along all."""
        every = tuple(range(len(value.shape)))
        return self.value(ops.Reduce(reduction, every if axis is None else (every[axis],)), value)

    def branch(self, condition: Value, *arms: Callable[[], Sequence[Value]]) -> list[Value]:
        """Each of the two arms adds its operations, and gives its results."""
        regions = []
        for arm in arms:
            with self.nested() as region:
                region.yields = list(arm())
            regions.append(region)
        return self.add(ops.If(), condition, regions=regions).results

    def loop(self, bounds: Sequence[Value], initial: Sequence[Value], body: _Body) -> list[Value]:
        """A `For` over a start, a stop and a step. `body` takes the counter first."""
        with self.nested(ops.INDEX, *(x.type for x in initial)) as region:
            region.yields = list(body(*region.arguments))
        return self.add(ops.For(), *bounds, *initial, regions=[region]).results

    def loop_while(self, condition: Value, initial: Sequence[Value], body: _Body) -> list[Value]:
        """`body` gives the next condition first."""
        with self.nested(*(x.type for x in initial)) as region:
            region.yields = list(body(*region.arguments))
        return self.add(ops.While(), condition, *initial, regions=[region]).results

    def trip_count(self, start: Value, stop: Value, step: int) -> Value:
        """`len(range(start, stop, step))`. It is wrong only if their distance overflows."""
        low, high = (start, stop) if step > 0 else (stop, start)
        count = self.apply("sub", high, low)
        if abs(step) > 1:
            whole = self.apply("floordiv", self.apply("sub", count, 1), abs(step))
            count = self.apply("add", whole, 1)
        return self.where(self.apply("lt", low, high), count, 0)

    @contextlib.contextmanager
    def nested(self, *argument_types: TileType) -> Iterator[Region]:
        """Append to a new region for a while. Set its yields, then pass it to `add`."""
        outer, self.region = self.region, Region([Value(type) for type in argument_types])
        try:
            yield self.region
        finally:
            self.region = outer

    def clone(
        self,
        op: Op,
        copies: dict[Value, Value],
        *,
        primitive: Primitive | None = None,
        map_dims: Callable[[Dim], Dim] | None = None,
    ) -> Op:
        """Add a copy of an operation and its regions, at the original's source line.

        The copy reads `copies[x]` in place of each `x` that is there, and its own values are added.
        `primitive` replaces the original's. `map_dims` changes every extent, in regions too.
        """
        regions = []
        for region in op.regions:
            types = [x.type.map_dims(map_dims) if map_dims else x.type for x in region.arguments]
            with self.nested(*types) as copy:
                copies.update(zip(region.arguments, copy.arguments, strict=True))
                for nested in region.ops:
                    self.clone(nested, copies, map_dims=map_dims)
                copy.yields = [copies.get(x, x) for x in region.yields]
            regions.append(copy)
        primitive = primitive or op.primitive
        if map_dims:
            primitive = primitive.map_dims(map_dims)
        cloned = self.add(primitive, *[copies.get(x, x) for x in op.operands], regions=regions)
        cloned.location = op.location
        copies.update(zip(op.results, cloned.results, strict=True))
        return cloned
