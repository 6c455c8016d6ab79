"""The debugger's buffers, which detect races by remembering who touched each element."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Literal, NamedTuple, TypeAlias

import numpy as np

from shark_tk.errors import Location, RaceError
from shark_tk.ir import dtypes
from shark_tk.ir.core import Buffer
from shark_tk.ir.dtypes import Array
from shark_tk.ir.functions import FUNCTIONS

AccessKind: TypeAlias = Literal["reads", "writes", "atomically updates"]

_CONFLICTS: dict[AccessKind, tuple[AccessKind, ...]] = {
    "reads": ("writes", "atomically updates"),
    "writes": ("writes", "reads", "atomically updates"),
    "atomically updates": ("writes", "reads"),
}


class Accessor(NamedTuple):
    """Who makes an access: a program, by its number, at a source line."""

    program: int
    location: Location | None


class TrackedBuffer:
    """One buffer, or one item of its batch. `grid` is the batch's shape and then the grid's."""

    def __init__(self, buffer: Buffer, array: Array, grid: Sequence[int]) -> None:
        self.buffer, self.array = buffer, array
        self.written = 0  # how many distinct elements
        self._elements = self.array.reshape(-1)
        self._grid = grid
        self._sites: dict[Location | None, int] = {}  # a number for each source line
        # For each kind of access and each element: the first program to make it, counted from 1,
        # and its source line. Programs run in turn, so that is enough to find any other program.
        self._first: dict[AccessKind, tuple[Array, Array]] = {}

    def load(self, positions: Array, who: Accessor) -> Array:
        if self.buffer.is_written:
            self._touch("reads", positions, who)
        return self._elements[positions]

    def store(self, positions: Array, values: Array, who: Accessor) -> None:
        self._touch("writes", positions, who)
        self._elements[positions] = values

    def update(
        self, combine: str, positions: Array, values: Array, expected: Array | None, who: Accessor
    ) -> Array:
        """Apply each value in turn, and give what each one found."""
        self._touch("atomically updates", positions, who)
        dtype = self.buffer.dtype
        wide = dtypes.arithmetic_dtype(dtype)
        old = np.empty_like(values)
        for chosen in _rounds(positions):
            targets = positions[chosen]
            old[chosen] = self._elements[targets]
            if combine == "exchange":
                bits = f"u{dtype.itemsize}"
                matches = expected is None or old[chosen].view(bits) == expected[chosen].view(bits)
                self._elements[targets] = np.where(matches, values[chosen], old[chosen])
                continue
            with np.errstate(all="ignore"):
                operands = (dtypes.convert(x[chosen], wide) for x in (old, values))
                self._elements[targets] = dtypes.convert(FUNCTIONS[combine].numpy(*operands), dtype)
        return old

    def first_unwritten(self) -> tuple[int, ...] | None:
        """None if all were written, or if atomics were used: those build on the zero fill."""
        if self.written == self._elements.size or "atomically updates" in self._first:
            return None
        position = int(np.argmin(self._first["writes"][0])) if self.written else 0
        return _unravel(position, self.array.shape)

    def _touch(self, touch: AccessKind, positions: Array, who: Accessor) -> None:
        for earlier in _CONFLICTS[touch]:
            if earlier in self._first:
                owners = self._first[earlier][0][positions]
                clashes = np.flatnonzero((owners != 0) & (owners != who.program + 1))
                if clashes.size:
                    raise self._race(earlier, touch, int(positions[clashes[0]]), who)
        if touch not in self._first:
            size = self._elements.size
            self._first[touch] = np.zeros(size, np.uint32), np.zeros(size, np.uint16)
        owners, sites = self._first[touch]
        fresh = positions[owners[positions] == 0]
        owners[fresh] = who.program + 1
        sites[fresh] = self._sites.setdefault(who.location, len(self._sites))
        if touch == "writes":
            is_distinct = fresh.size < 2 or bool(np.all(fresh[1:] > fresh[:-1]))
            self.written += fresh.size if is_distinct else np.unique(fresh).size

    def _race(
        self, earlier: AccessKind, touch: AccessKind, position: int, who: Accessor
    ) -> RaceError:
        owners, sites = self._first[earlier]
        other, there = int(owners[position]) - 1, list(self._sites)[sites[position]]
        element = ", ".join(map(str, _unravel(position, self.array.shape))) or "()"
        return RaceError(
            f"race on `{self.buffer.name}[{element}]`. Programs run in any order, so use an "
            "atomic, or give each program elements of its own.\n"
            f"Program {_unravel(other, self._grid)} {earlier} it:\n"
            f"{there.excerpt() if there else ''}\n"
            f"Program {_unravel(who.program, self._grid)} {touch} it:",
            who.location,
        )


def _rounds(positions: Array) -> list[Array]:
    """The first occurrence of each position, then the second, and so on."""
    order = np.argsort(positions, kind="stable")
    ordered = positions[order]
    ranks = np.arange(ordered.size) - np.searchsorted(ordered, ordered)
    return np.split(order[np.argsort(ranks, kind="stable")], np.cumsum(np.bincount(ranks))[:-1])


def _unravel(position: int, shape: Sequence[int]) -> tuple[int, ...]:
    return tuple(map(int, np.unravel_index(position, shape)))
