"""Chooses how large the chunks of a backward's dispatch are.

More chunks run more programs at once, and need more copies of each shared gradient. The choice
depends on the shapes alone, so that the bits of a sum do not depend on the number of threads.
"""

from __future__ import annotations

import math
from collections.abc import Mapping
from typing import NamedTuple

from shark_tk.compiler.autodiff.dispatches import ChunkedProgram, chunk_symbol, copies_symbol
from shark_tk.ir import symbolic
from shark_tk.ir.core import Buffer, BufferRole
from shark_tk.ir.symbolic import Dim, Symbol


class ChunkBudget(NamedTuple):
    needed: int  # programs, for which copies may take `copy_ratio` times the bytes of the inputs
    copy_ratio: int
    wanted: int  # programs, if the memory for them is cheap
    cheap_tape_bytes: int


_CPU = ChunkBudget(8, 4, 256, 4 << 20)
_CPU_LANES = ChunkBudget(8, 4, 2048, 64 << 20)  # programs of scalars run side by side, if many
_GPU = ChunkBudget(512, 16, 1 << 16, 256 << 20)
_CHEAP_SHARE = 1 / 32  # of the inputs' bytes
_MOST_TAPE_BYTES = 1 << 30


def choose_chunks(
    dispatch: ChunkedProgram, values: Mapping[Symbol, int], is_gpu: bool
) -> dict[Symbol, int]:
    """The values of its own symbols. The cheapest axis is halved, for as long as that pays."""
    budget = _GPU if is_gpu else _CPU if dispatch.has_tiles else _CPU_LANES
    buffers = dispatch.program.buffers

    def size(dim: Dim) -> int:
        return int(symbolic.evaluate(dim, values, in_kernel=True))

    def item_bytes(buffer: Buffer, first_dim: int) -> int:
        return math.prod(map(size, buffer.shape[first_dim:])) * buffer.dtype.itemsize

    grid = list(map(size, dispatch.grid))
    inputs = sum(item_bytes(x, 0) for x in buffers if x.role is BufferRole.INPUT)
    copy_bytes = {x.name: item_bytes(x, 1) for x in buffers if x.name in dispatch.copied}
    tape_bytes = sum(item_bytes(x, 1) for x in buffers if x.name in dispatch.tapes)
    windows = {
        (name, axis): window and (size(window.stride), size(window.width))
        for name, sharing in dispatch.copied.items()
        for axis, window in sharing.items()
    }

    def copies(name: str, axis: int, sizes: Mapping[int, int]) -> int:
        count, window = _cdiv(grid[axis], sizes[axis]), windows[name, axis]
        if window and window[0]:
            stride, width = window
            count = min(count, _cdiv((sizes[axis] - 1) * stride + width, sizes[axis] * stride))
        return max(count, 1)

    def extra_bytes(sizes: Mapping[int, int]) -> int:
        return sum(
            copy_bytes[name] * (math.prod(copies(name, axis, sizes) for axis in sharing) - 1)
            for name, sharing in dispatch.copied.items()
        )

    def programs(sizes: Mapping[int, int]) -> int:
        return math.prod(_cdiv(x, sizes.get(axis, 1)) for axis, x in enumerate(grid))

    def pays(old: Mapping[int, int], new: Mapping[int, int]) -> bool:
        count, extra, tapes = programs(old), extra_bytes(new), tape_bytes * programs(new)
        if count < budget.needed:
            return extra <= budget.copy_ratio * inputs and tapes <= _MOST_TAPE_BYTES
        is_cheap = extra <= max(extra_bytes(old), inputs * _CHEAP_SHARE)
        return count < budget.wanted and is_cheap and tapes <= max(budget.cheap_tape_bytes, inputs)

    sizes = {axis: max(grid[axis], 1) for axis in dispatch.chunked}
    while options := [sizes | {axis: _cdiv(x, 2)} for axis, x in sizes.items() if x > 1]:
        if not pays(sizes, best := min(options, key=extra_bytes)):
            break
        sizes = best
    periods = {copies_symbol(*key): copies(*key, sizes) for key, x in windows.items() if x}
    return {chunk_symbol(axis): x for axis, x in sizes.items()} | periods


def _cdiv(a: int, b: int) -> int:
    return -(-a // b)
