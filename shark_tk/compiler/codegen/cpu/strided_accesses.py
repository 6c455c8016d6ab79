"""Accesses to every second, third or fourth element, as contiguous vectors and a shuffle."""

from __future__ import annotations

from typing import NamedTuple

from shark_tk.compiler.codegen.common import simd
from shark_tk.compiler.codegen.common.simd import Mask, SimdValue, constant, select
from shark_tk.compiler.codegen.cpu.memory import FlatMemory
from shark_tk.compiler.loop_ir.nodes import Memory
from shark_tk.ir import dtypes


class StridedAccess(NamedTuple):
    flat: FlatMemory
    memory: Memory
    first: SimdValue  # the first lane's address
    stride: int
    lanes: int
    column: int | None  # if each lane has a row of `stride` elements, its place in that row

    def load(self, mask: Mask, pad: SimdValue) -> SimdValue:
        flat, memory, first, stride, lanes, column = self
        wanted, zero = range(0, lanes * stride, stride), constant(0, memory.dtype)
        if mask is not None or lanes < stride:
            loaded = flat.load(memory, first, lanes * stride, self._spread(mask), zero)
            return (
                loaded.shuffle(wanted)
                if mask is None
                else select(mask, loaded.shuffle(wanted), pad)
            )
        if column is not None and 0 <= column < stride:  # the other columns share these loads
            rows = flat.load(memory, first - column, lanes * stride, None, zero)
            return rows.shuffle([x + column for x in wanted])
        # The last vector is moved back, so that it ends with the last element that is wanted.
        starts, end = list(range(0, lanes * stride, lanes)), lanes * (stride - 1)
        starts[-1] -= stride - 1
        loaded = simd.concatenate([flat.load(memory, first + x, lanes, None, zero) for x in starts])
        return loaded.shuffle([x if x < end else x + stride - 1 for x in wanted])

    def store(self, value: SimdValue, mask: Mask) -> None:
        spread = value.shuffle([x // self.stride for x in range(self.lanes * self.stride)])
        self.flat.store(self.memory, self.first, spread, self._spread(mask))

    def _spread(self, mask: Mask) -> SimdValue:
        """The mask for all the elements in the span, which is off between the lanes' own."""
        on, off = (constant(x, dtypes.bool, self.lanes) for x in (True, False))
        places = (divmod(x, self.stride) for x in range(self.lanes * self.stride))
        positions = [self.lanes if between else lane for lane, between in places]
        return (on if mask is None else mask).shuffle(positions, off)
