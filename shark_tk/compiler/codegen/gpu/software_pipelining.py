"""Loads a product's operands an iteration ahead, so that the wait for them overlaps arithmetic.

The next iteration's tile is loaded into registers, and is copied to shared memory in its turn.
"""

from __future__ import annotations

import math
from dataclasses import dataclass, replace

from shark_tk.compiler.codegen.gpu.async_pipelining import can_load_early, load_at
from shark_tk.compiler.codegen.gpu.thread_layout import choose_thread_count
from shark_tk.compiler.loop_ir import indices, nodes
from shark_tk.compiler.loop_ir import statements as st
from shark_tk.compiler.loop_ir.nodes import Apply, Element, Node, Slot, Var
from shark_tk.compiler.loop_ir.statements import Assign, ForLoop, Nest, Statement
from shark_tk.ir import dtypes
from shark_tk.targets.gpu import GpuTarget

_BYTES_PER_THREAD = 128  # the most that is loaded ahead in one loop: 32 registers


@dataclass(eq=False, kw_only=True)
class PipelineBuffer(Slot):
    """Holds the next iteration's value of an operand."""

    operand: Slot


def pipeline_operand_loads(loop_ir: st.LoopProgram, target: GpuTarget) -> None:
    """Rewrites each loop that loads the operands of a product straight from arrays."""
    room = choose_thread_count(loop_ir, target) * _BYTES_PER_THREAD
    st.add_prologues(loop_ir.body, lambda loop: _pipeline(loop, room))


def _pipeline(loop: ForLoop, room: int) -> list[Statement]:
    """Rewrites the loop's body, and returns the loads for the first iteration."""
    products = [statement for statement in loop.body if isinstance(statement, st.Contraction)]
    operands = {slot.storage for product in products for slot in (product.left, product.right)}
    if not operands or loop.counter.upper_bound is None:  # only an upward count has that bound
        return []
    changing = st.effects_of(loop).writes
    start, stop, _ = loop.bounds
    first: list[Statement] = []
    body: list[Statement] = []
    ahead: list[Statement] = []
    for statement in loop.body:
        if isinstance(statement, st.Contraction) and ahead:
            body += _load_ahead(loop, ahead)
            ahead = []
        body.append(statement)
        match statement:
            case Nest(steps=[Assign(Element(Slot() as slot) as place, value) as write]):
                source = _strip_casts(value)
                size = math.prod(slot.capacity) * source.dtype.itemsize
                if slot in operands and size <= room and can_load_early(source, changing):
                    room -= size
                    buffer = PipelineBuffer(
                        source.dtype, slot.extents, slot.capacity, slot.location, operand=slot
                    )
                    buffered = Element(buffer, place.indices, ())
                    write.value = _with_source(value, nodes.read(buffered))
                    for loads in (first, ahead):  # a nest each, since each gets its own schedule
                        loads.append(replace(statement, steps=[Assign(buffered, source)]))
    is_entered = nodes.apply("lt", dtypes.bool, start, stop)
    loop.body[:] = body
    return [load_at(loop, is_entered, start, first)] if first else []


def _load_ahead(loop: ForLoop, loads: list[Statement]) -> list[Statement]:
    """Does the loads for the next iteration, and then restores the loop's counter."""
    _, stop, step = loop.bounds
    has_next = nodes.apply("lt", dtypes.bool, step, indices.sub(stop, loop.counter))
    following, present = indices.add(loop.counter, step), Var(dtypes.index, (), "v")
    return [
        Nest(loop.location, (), [Assign(present, loop.counter)]),
        load_at(loop, has_next, following, loads),
        Nest(loop.location, (), [Assign(loop.counter, present)]),
    ]


def _strip_casts(node: Node) -> Node:
    """A cast would wait for its load, so it is left in the iteration that uses the value."""
    while isinstance(node, Apply) and node.name == "cast":
        node = node.args[0]
    return node


def _with_source(node: Node, source: Node) -> Node:
    if isinstance(node, Apply) and node.name == "cast":
        return nodes.apply("cast", node.dtype, _with_source(node.args[0], source))
    return source
