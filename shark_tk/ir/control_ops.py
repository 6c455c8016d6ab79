"""Loops and branches."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass

from shark_tk.errors import BadTypeError
from shark_tk.ir.core import Kind, Op, TileType, Value
from shark_tk.ir.ops import BOOL


@dataclass(frozen=True)
class Control(Kind):
    is_pure = False


@dataclass(frozen=True)
class Loop(Control):
    """The last operands, region arguments and yields are the carried values."""

    def leading(self) -> tuple[int, int, int]:
        """How many operands, region arguments and yields come before the carried values."""
        raise NotImplementedError

    def infer(self, *operands: TileType) -> Sequence[TileType]:
        first, _, yielded = self.leading()
        return operands[first : first + (len(operands) - first - yielded) // 2]

    def carried(self, op: Op) -> list[tuple[Value, Value, Value, Value]]:
        """Each carried value before the loop, as a trip starts, as it ends, and after the loop."""
        (body,), (operands, arguments, yields) = op.regions, self.leading()
        columns = op.operands[operands:], body.arguments[arguments:], body.yields[yields:]
        return list(zip(*columns, op.results, strict=True))


@dataclass(frozen=True)
class For(Loop):
    """Takes start, stop and step as `range` does. The region's first argument is the counter."""

    mnemonic = "for"

    def leading(self) -> tuple[int, int, int]:
        return 3, 1, 0


@dataclass(frozen=True)
class While(Loop):
    """The first operand says whether to enter, and the first yield whether to go round again."""

    mnemonic = "while"

    def leading(self) -> tuple[int, int, int]:
        return 1, 0, 1


@dataclass(frozen=True)
class If(Control):
    mnemonic = "if"

    def infer(self, *operands: TileType) -> Sequence[TileType]:
        if operands[0] != BOOL:
            raise BadTypeError(f"a condition must be a bool scalar, but got {operands[0]}")
        return operands[1:]
