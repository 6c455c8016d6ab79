"""Stores a narrow result of tensor cores through shared memory, so that it fills whole sectors.

In the instruction's own layout, each row's piece of such a store is only half of one.
"""

from __future__ import annotations

from dataclasses import dataclass

from shark_tk.compiler.codegen.common.scheduling import leaves_of
from shark_tk.compiler.loop_ir import nodes
from shark_tk.compiler.loop_ir import statements as st
from shark_tk.compiler.loop_ir.nodes import ArrayBinding, Element, Slot
from shark_tk.compiler.loop_ir.statements import Assign, Contraction, Nest, Statement
from shark_tk.targets.gpu import GpuTarget


@dataclass(eq=False)
class CoalescingBuffer(Slot):
    """It is written in one layout and read in another."""


def coalesce_result_stores(loop_ir: st.LoopProgram, target: GpuTarget) -> None:
    results: dict[object, object] = {
        x.result.memory.storage: x.axes
        for x in leaves_of(loop_ir)
        if isinstance(x, Contraction) and x.left.dtype.name in target.tensor_core_instructions
    }
    body: list[Statement] = []
    for nest in loop_ir.body:
        match nest:
            case Nest(steps=[Assign(Element(ArrayBinding() as array), _, None) as store]):
                is_result = any(results.get(x) == nest.axes for x in st.effects_of(nest).reads)
                if is_result and array.dtype.itemsize == 2:
                    extents = tuple(axis.extent for axis in nest.axes)
                    capacity = tuple(nodes.static_value(x) or 0 for x in extents)
                    buffer = CoalescingBuffer(array.dtype, extents, capacity, nest.location)
                    place = Element(buffer, nest.axes, ())
                    body.append(Nest(nest.location, nest.axes, [Assign(place, store.value)]))
                    store.value = nodes.read(place)
        body.append(nest)
    loop_ir.body[:] = body
