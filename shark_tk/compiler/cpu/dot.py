"""The matrix product: blocks of the result are held in registers along the whole depth."""

from __future__ import annotations

import itertools
from collections.abc import Callable

from shark_tk.compiler.cpu.loops import LoopEmitter
from shark_tk.compiler.cpu.vectorize import stride_along
from shark_tk.compiler.emit import control
from shark_tk.compiler.emit.numbers import Num, constant, fma, select
from shark_tk.compiler.plan import indices, nodes
from shark_tk.compiler.plan.nodes import Apply, Axis, Const, Element, Node, Read, Slot, Var
from shark_tk.compiler.plan.statements import Contraction, Nest, Write

_MAX_ROWS = 12
_MAX_START_NODES = 10


def emit_product(emitter: LoopEmitter, product: Contraction) -> None:
    with emitter.scope():
        _Product(emitter, product).emit()


class _Product:
    """In its own terms: `rows` are broadcast and `columns` run along the lanes, flipped or not."""

    def __init__(self, emitter: LoopEmitter, product: Contraction) -> None:
        self._emitter, self._product = emitter, product
        layout = emitter.layout
        self._order = slice(None, None, -1 if layout.is_flipped else 1)
        self._row_axis, self._column_axis = list(product.axes)[self._order]
        self._scalars, self._vectors = layout.operands(product)
        self._lanes = layout.target.vector_bytes // product.left.dtype.itemsize
        self._start = product.start

    def emit(self) -> None:
        emitter, product = self._emitter, self._product
        if not self._is_simple(self._start):
            emitter.nest(Nest(product.location, product.axes, [Write(product.result, self._start)]))
            self._start = nodes.read(product.result)
        self._live_rows, self._live_columns = emitter.values(product.live[:2])[self._order]
        self._depth = emitter.value(product.live[2])
        rows, columns = (nodes.static_value(x.extent) or 0 for x in list(product.axes)[self._order])
        vectors = -(-columns // self._lanes)
        # The registers hold the block, one row of vectors, and a broadcast scalar.
        registers = emitter.layout.target.registers
        width = min(vectors, registers // 8)
        height = min((registers - width - 1) // width, _MAX_ROWS)

        def panel(vector: Num, count: int) -> None:
            column = vector * self._lanes
            _in_blocks(rows, height, lambda row, size: self._block(row, size, column, count))

        _in_blocks(vectors, width, panel)

    def _block(self, row: Num, height: int, column: Num, width: int) -> None:
        emitter, lanes = self._emitter, self._lanes
        rows = [row + r for r in range(height)]
        columns = [column + v * lanes for v in range(width)]
        initial = []
        for r in rows:
            with emitter.at(self._row_axis, r):
                for c in columns:
                    with emitter.at(self._column_axis, c, lanes):
                        initial.append(emitter.value(self._start).broadcast(lanes))

        def step(k: Num, sums: list[Num]) -> list[Num]:
            vectors = [self._load(self._vectors, k, c, lanes) for c in columns]
            following: list[Num] = []
            for r in rows:
                scalar = self._load(self._scalars, r, k, 0).broadcast(lanes)
                for vector in vectors:
                    total = sums[len(following)]
                    following.append(
                        fma(scalar, vector, total)
                        if total.dtype.is_float
                        else scalar * vector + total
                    )
            return following

        is_live = (row < self._live_rows) & (column < self._live_columns)
        sums = control.loop(0, select(is_live, self._depth, 0), 1, initial, step)
        result = self._product.result.memory
        assert isinstance(result, Slot)
        for total, (r, c) in zip(sums, itertools.product(rows, columns), strict=True):
            emitter.memories.store(result, self._address(result, r, c), total)

    def _address(self, slot: Slot, first: Num, second: Num) -> Num:
        layout = self._emitter.layout
        origin = nodes.static_value(layout.address(Element(slot, (indices.ZERO,) * 2, ())))
        a, b = layout.strides(slot.storage)[self._order]
        address: Num = first * a + second * b + origin
        return address

    def _load(self, slot: Slot, first: Num, second: Num, lanes: int) -> Num:
        return self._emitter.memories.load(slot, self._address(slot, first, second), lanes)

    def _is_simple(self, start: Node) -> bool:
        """Whether it is cheap to repeat for each register, and safe past the last column."""
        parts = list(nodes.walk([start], lambda node: () if isinstance(node, Read) else node.args))
        for node in parts:
            if isinstance(node, Read):
                element = node.element
                address = self._emitter.layout.address(element)
                is_direct = all(isinstance(index, Axis | Const) for index in element.indices)
                is_held = isinstance(element.memory, Slot) and not element.guards
                is_wide = node.dtype is start.dtype or self._column_axis not in node.axes
                if not (is_held and is_direct and is_wide) or stride_along(
                    address, self._column_axis
                ) not in (0, 1):
                    return False
            elif not isinstance(node, Const | Var) and not (
                isinstance(node, Apply) and node.name in ("add", "sub", "mul")
            ):
                return False
        return len(parts) <= _MAX_START_NODES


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
