"""A nest that transposes: squares are loaded by rows and turned in registers, not gathered."""

from __future__ import annotations

from shark_tk.compiler.cpu.interior import find_interior
from shark_tk.compiler.cpu.loops import LoopEmitter
from shark_tk.compiler.cpu.vectorize import Transposition
from shark_tk.compiler.emit import control
from shark_tk.compiler.emit.numbers import Num
from shark_tk.compiler.plan import nodes
from shark_tk.compiler.plan.nodes import Read
from shark_tk.compiler.plan.statements import Nest, Write


def emit_in_squares(emitter: LoopEmitter, nest: Nest, squares: Transposition) -> None:
    """A tile that reaches past an edge takes the ordinary path."""
    (step,), (along, across, reads) = nest.steps, squares
    assert isinstance(step, Write)
    size = emitter.layout.target.vector_bytes // 4
    elements = [x.element for x in nodes.walk(nest.roots()) if isinstance(x, Read)]
    guards = [guard for place in (*elements, step.target) for guard in getattr(place, "guards", ())]
    interior = find_interior(along, guards, ())

    def loaded(read: Read, row: Num, column: Num) -> Num:
        with emitter.at(along, column), emitter.at(across, row, size):
            return emitter.value(read)

    def square(row: Num, column: Num) -> list[Num]:
        turned = [_turn([loaded(read, row, column + n) for n in range(size)]) for read in reads]
        for n, vectors in enumerate(zip(*turned, strict=True)):
            with emitter.at(across, row + n), emitter.at(along, column, size):
                for read, vector in zip(reads, vectors, strict=True):
                    emitter.bind(read, vector)
                emitter.write(step)
        return []

    def strip(row: Num, _: list[Num]) -> list[Num]:
        return control.loop(0, columns, size, [], lambda column, _: square(row, column))

    def whole() -> list[Num]:
        with emitter.assuming(interior.guards):
            return control.loop(0, rows, size, [], strip)

    def ragged() -> list[Num]:
        emitter.nest(nest)
        return []

    with emitter.scope():
        emitter.hoist(nest.roots())
        rows, columns = emitter.values((across.extent, along.extent))
        if not interior.guards:
            whole()
            return
        start, stop = emitter.values((interior.start, interior.stop))
        control.branch((start == 0) & (stop == columns), [], whole, ragged)


def _turn(vectors: list[Num]) -> list[Num]:
    """Interleaving the two halves log2(n) times transposes a square."""
    size, half = len(vectors), len(vectors) // 2
    zips = [
        [n for lane in range(first, first + half) for n in (lane, size + lane)]
        for first in (0, half)
    ]
    for _ in range(size.bit_length() - 1):
        pairs = zip(vectors[:half], vectors[half:], strict=True)
        vectors = [a.shuffle(order, b) for a, b in pairs for order in zips]
    return vectors
