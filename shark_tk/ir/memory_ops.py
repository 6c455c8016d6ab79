"""Operations that index: loads, stores, atomics, and indexing of tiles."""

from __future__ import annotations

import dataclasses
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Literal, NamedTuple, Self

import numpy as np

from shark_tk.errors import BadTypeError, BadValueError
from shark_tk.ir import dtypes
from shark_tk.ir.core import Buffer, Environment, ShapedKind, TileType
from shark_tk.ir.dtypes import Array
from shark_tk.ir.ops import advice_on, broadcasts_to, require_dtype
from shark_tk.ir.symbolic import Dim, show_shape


class Walk(NamedTuple):
    """How one source dim is traversed: `step` elements for each one along the tile's `axis`."""

    axis: int
    step: int = 1


@dataclass(frozen=True)
class Access(ShapedKind):
    """Element `e` of a tile of `shape` lies at `start[d][e] + step * e[axis]` in source dim `d`.

    The first operands are the starts, one for each source dim. A start is usually a scalar;
    a tile, which broadcasts to `shape`, makes the access a gather or a scatter.
    """

    walks: tuple[Walk | None, ...]

    def check_starts(self, operands: Sequence[TileType]) -> None:
        starts = operands[: len(self.walks)]
        require_dtype("an index", dtypes.index, *starts)
        for start in starts:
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
        shape = [env.size(dim) for dim in self.shape]
        position, inside = np.zeros(shape, np.int64), np.ones(shape, np.bool_)
        with np.errstate(over="ignore"):
            for start, walk, size in zip(operands, self.walks, source_shape, strict=False):
                at = start
                if walk:
                    trailing = (1,) * (len(shape) - 1 - walk.axis)
                    at = start + (np.arange(shape[walk.axis]) * walk.step).reshape(-1, *trailing)
                inside &= (at >= 0) & (at < size)
                position *= size
                position += at
        return position, inside

    def details(self) -> str:
        def describe(walk: Walk | None) -> str:
            if walk is None:
                return "_"
            return f"d{walk.axis}" if walk.step == 1 else f"{walk.step}*d{walk.axis}"

        return f"[{', '.join(map(describe, self.walks))}]"


@dataclass(frozen=True)
class Take(Access):
    """Indexes the last operand, a tile. Elements out of range are zero."""

    mnemonic = "take"

    def infer(self, *operands: TileType) -> Sequence[TileType]:
        self.check_starts(operands)
        return [TileType(self.shape, operands[-1].dtype)]

    def evaluate(self, env: Environment, *operands: Array) -> Array:
        source = operands[-1]
        position, inside = self.locate(env, operands, source.shape)
        result = np.zeros(position.shape, source.dtype)
        result[inside] = source.reshape(-1)[position[inside]]
        return result


@dataclass(frozen=True)
class BufferAccess(Access):
    """After the starts come a mask, then the padding of a load or the value to write."""

    buffer: Buffer

    def check(self, operands: Sequence[TileType], what: str) -> TileType:
        *_, mask, value = operands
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


@dataclass(frozen=True)
class Load(BufferAccess):
    mnemonic = "load"
    has_default_pad: bool = field(default=False)  # the debugger watches such padding

    @property
    def is_pure(self) -> bool:  # type: ignore[override]
        return not self.buffer.is_written

    def infer(self, *operands: TileType) -> Sequence[TileType]:
        return [self.check(operands, "`pad=`")]


@dataclass(frozen=True)
class Write(BufferAccess):
    is_pure = False

    def check_written(self, operands: Sequence[TileType]) -> TileType:
        name = self.buffer.name
        if not self.buffer.is_written:
            raise BadTypeError(
                f"cannot write to `{name}`, which is an InputBuffer. Annotate it as a "
                "KernelBuffer to update it in place, or write to an OutputBuffer."
            )
        return self.check(operands, f"the value written to `{name}`")


@dataclass(frozen=True)
class Store(Write):
    mnemonic = "store"

    def infer(self, *operands: TileType) -> Sequence[TileType]:
        self.check_written(operands)
        return []

    def details(self) -> str:
        return f"{super().details()} shape={show_shape(self.shape)}"


@dataclass(frozen=True)
class Atomic(Write):
    """Combines each element into the buffer, and gives the old values, or zero where dropped."""

    mnemonic = "atomic"
    combine: Literal["add", "maximum", "minimum"]

    def infer(self, *operands: TileType) -> Sequence[TileType]:
        return [self.check_written(operands)]

    def details(self) -> str:
        return f"{self.combine} {super().details()}"
