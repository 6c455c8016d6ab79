"""The matrix product: blocks of the result are held in registers along the whole depth."""

from __future__ import annotations

import itertools
from collections.abc import Callable, Sequence
from typing import NamedTuple

from shark_tk.compiler.cpu.loops import LoopEmitter
from shark_tk.compiler.cpu.memory import Pointer
from shark_tk.compiler.cpu.vectorize import stride_along
from shark_tk.compiler.emit import control
from shark_tk.compiler.emit.numbers import Num, constant, fma, select
from shark_tk.compiler.plan import nodes
from shark_tk.compiler.plan.nodes import Apply, Axis, Const, Element, Node, Read, Slot, Var
from shark_tk.compiler.plan.statements import Contraction, Nest, Write

_MAX_ROWS = 12
_MAX_START_NODES = 10


def emit_product(emitter: LoopEmitter, product: Contraction) -> None:
    with emitter.scope():
        _Product(emitter, product).emit()


class _View(NamedTuple):
    """A matrix from some corner on. Constant offsets from it cost no register."""

    corner: Pointer
    row_stride: int
    column_stride: int

    def moved(self, rows: Num | int, columns: Num | int) -> _View:
        corner = self.corner.moved(rows * self.row_stride + columns * self.column_stride)
        return self._replace(corner=corner)

    def load(self, row: int, column: int, lanes: int = 0) -> Num:
        return self.moved(row, column).corner.load(lanes)

    def store(self, row: int, column: int, value: Num) -> None:
        self.moved(row, column).corner.store(value)


class _Product:
    """In its own terms: rows are broadcast and columns run along the lanes, flipped or not."""

    def __init__(self, emitter: LoopEmitter, product: Contraction) -> None:
        self._emitter, self._product, self._layout = emitter, product, emitter.layout
        self._order = slice(None, None, -1 if self._layout.is_flipped else 1)
        self._axes = list(product.axes)[self._order]
        self._lanes = self._layout.target.vector_bytes // product.left.dtype.itemsize
        self._start = product.start

    def emit(self) -> None:
        emitter, product = self._emitter, self._product
        if not self._is_simple(self._start):
            emitter.nest(Nest(product.location, product.axes, [Write(product.result, self._start)]))
            self._start = nodes.read(product.result)
        rows, columns = (nodes.static_value(axis.extent) or 0 for axis in self._axes)
        vectors = -(-columns // self._lanes)
        width = min(vectors, self._layout.block_width(product.left.dtype) // self._lanes)
        # The registers hold the block, one row of vectors, and a broadcast scalar.
        height = min((self._layout.target.registers - width - 1) // width, _MAX_ROWS)
        emitter.values(product.live)

        def panel(vector: Num, count: int) -> None:
            column = vector * self._lanes
            _in_blocks(rows, height, lambda row, size: self._block(row, size, column, count))

        _in_blocks(vectors, width, panel)

    def _block(self, row: Num, height: int, column: Num, width: int) -> None:
        product, lanes = self._product, self._lanes
        cells = list(itertools.product(range(height), range(0, width * lanes, lanes)))
        broadcast, streamed = self._layout.operands(product)
        scalars, vectors = (
            self._view(broadcast, row, constant(0)),
            self._view(streamed, constant(0), column),
        )

        def step(k: Num, sums: list[Num]) -> list[Num]:
            left, right = scalars.moved(0, k), vectors.moved(k, 0)
            loaded = [right.load(0, v * lanes, lanes) for v in range(width)]
            following: list[Num] = []
            for r in range(height):
                scalar = left.load(r, 0).broadcast(lanes)
                following += map(_multiply_add, [scalar] * width, loaded, sums[r * width :])
            return following

        live_rows, live_columns = self._emitter.values(product.live[:2])[self._order]
        depth = select(
            (row < live_rows) & (column < live_columns), self._emitter.value(product.live[2]), 0
        )
        sums = control.loop(0, depth, 1, self._initial(row, column, cells), step)
        assert isinstance(product.result.memory, Slot)
        results = self._view(product.result.memory, row, column)
        for total, cell in zip(sums, cells, strict=True):
            results.store(*cell, total)

    def _initial(self, row: Num, column: Num, cells: Sequence[tuple[int, int]]) -> list[Num]:
        emitter, views, values = self._emitter, {}, []
        with emitter.at(self._axes[0], row), emitter.at(self._axes[1], column):
            for read in _parts(self._start):
                if isinstance(read, Read):
                    address = self._layout.address(read.element)
                    corner = emitter.memories.at(read.element.memory, emitter.value(address))
                    views[read] = _View(
                        corner, *(stride_along(address, x) or 0 for x in self._axes)
                    )
        for cell in cells:
            with emitter.scope():
                for read, view in views.items():
                    emitter.bind(read, view.load(*cell, self._lanes * view.column_stride))
                values.append(emitter.value(self._start).broadcast(self._lanes))
        return values

    def _view(self, slot: Slot, row: Num, column: Num) -> _View:
        emitter = self._emitter
        with emitter.at(self._axes[0], row), emitter.at(self._axes[1], column):
            address = emitter.value(self._layout.address(Element(slot, self._product.axes, ())))
        strides = self._layout.strides(slot.storage)[self._order]
        return _View(emitter.memories.at(slot, address), *strides)

    def _is_simple(self, start: Node) -> bool:
        """Whether it is cheap to repeat for each register, and safe past the last column."""
        parts = _parts(start)
        return len(parts) <= _MAX_START_NODES and all(map(self._is_simple_part, parts))

    def _is_simple_part(self, node: Node) -> bool:
        if not isinstance(node, Read):
            is_arithmetic = isinstance(node, Apply) and node.name in ("add", "sub", "mul")
            return is_arithmetic or isinstance(node, Const | Var)
        element = node.element
        is_held = isinstance(element.memory, Slot) and not element.guards
        is_direct = all(isinstance(index, Axis | Const) for index in element.indices)
        stride = stride_along(self._layout.address(element), self._axes[1])
        return is_held and is_direct and stride in (0, 1)


def _parts(start: Node) -> list[Node]:
    return list(nodes.walk([start], lambda node: () if isinstance(node, Read) else node.args))


def _multiply_add(a: Num, b: Num, total: Num) -> Num:
    result: Num = fma(a, b, total) if total.dtype.is_float else a * b + total
    return result


def _in_blocks(total: int, size: int, body: Callable[[Num, int], None]) -> None:
    """Whole blocks in a loop, then a smaller one."""

    def step(start: Num, _: list[Num]) -> list[Num]:
        body(start, size)
        return []

    whole = total - total % size
    if whole:
        control.loop(0, whole, size, [], step)
    if total % size:
        body(constant(whole), total % size)
