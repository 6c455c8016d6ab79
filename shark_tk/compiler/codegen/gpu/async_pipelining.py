"""Copies a product's operands to shared memory asynchronously, some iterations before their use.

Each such operand becomes a ring of *stages*. An iteration waits for its own stage, starts the copy
into the one that the last iteration has finished with, and then computes.
"""

from __future__ import annotations

import math
from collections.abc import Container, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from shark_tk.compiler.codegen.common.scheduling import elements_read, find
from shark_tk.compiler.loop_ir import indices, nodes
from shark_tk.compiler.loop_ir import statements as st
from shark_tk.compiler.loop_ir.nodes import Element, Node, Read, Slot, Var
from shark_tk.compiler.loop_ir.statements import Assign, ForLoop, Nest, Statement
from shark_tk.ir import dtypes
from shark_tk.targets.gpu import GpuTarget

_MOST_STAGES = 3
_SHARE = 2  # of the shared memory, so that a second workgroup fits beside this one
_MOST_STEP = 1 << 20  # so that a few steps cannot wrap
_LEAST, _ = dtypes.integer_range(dtypes.index)


@dataclass(eq=False, kw_only=True)
class RingBuffer(Slot):
    """Has room for several values of a tile. `stage` says which of them is being accessed."""

    stages: int
    stage: Var


@dataclass(eq=False)
class AsyncCopy(Nest):
    """Its stores may land at any time until a `StageChange` waits for them."""

    def ends(self) -> tuple[Element, Element]:
        """Its destination, and its source."""
        (step,) = self.steps
        assert isinstance(step.target, Element) and isinstance(step.values[0], Read)
        return step.target, step.values[0].element


@dataclass(eq=False, kw_only=True)
class StageChange(Nest):
    """Sets a ring's stage. It first ends the group of copies, or else waits for earlier groups."""

    pending: int | None = None  # if it waits: how many of the latest groups may be unfinished


def pipeline_async_copies(loop_ir: st.LoopProgram, target: GpuTarget) -> None:
    """Rewrites each loop that copies the operands of a product, unchanged, from arrays."""
    users = st.users_of(loop_ir.body)

    def prologue(loop: ForLoop) -> list[Statement]:
        if not (fills := _fills(loop, users)):
            return []
        size = sum(math.prod(x.capacity) * x.dtype.itemsize for x in fills)
        stages = min(target.shared_bytes // _SHARE // size, _MOST_STAGES)
        return _pipeline(loop, fills, stages) if stages > 1 else []

    st.add_prologues(loop_ir.body, prologue)


def _fills(loop: ForLoop, users: Mapping[Any, list[Statement]]) -> dict[Slot, Nest]:
    """The operands that only the loop's products read, each with the nest that copies it."""
    if not 0 < (nodes.static_value(loop.bounds[2]) or 0) <= _MOST_STEP:
        return {}
    changing, found = st.effects_of(loop).writes, {}
    for nest in loop.body:
        match nest:
            case Nest(steps=[Assign(Element(Slot() as slot), Read() as source, None)]):
                readers = [x for x in users[slot.storage] if x is not nest]
                is_private = all(x in loop.body and st.is_only_operand(slot, x) for x in readers)
                is_private &= bool(readers) and slot.alias_of is None
                if is_private and can_load_early(source, changing) and _pads_with_zero(source):
                    found[slot] = nest
    return found


def _pads_with_zero(source: Read) -> bool:
    return nodes.is_zero(source.pad) and math.copysign(1, getattr(source.pad, "value", 0)) > 0


def _pipeline(loop: ForLoop, fills: dict[Slot, Nest], stages: int) -> list[Statement]:
    """Rewrites the loop's body, and returns the copies for its first iterations."""
    (start, stop, step), location = loop.bounds, loop.location
    stage, current, present = (Var(x, (), "v") for x in (dtypes.u32, dtypes.u32, dtypes.index))
    numbers = [nodes.const(n, dtypes.u32) for n in range(stages)]
    rings = {
        x: RingBuffer(x.dtype, x.extents, x.capacity, x.location, stages=stages, stage=stage)
        for x in fills
    }

    def change(to: Node, pending: int | None = None) -> StageChange:
        return StageChange(location, (), [Assign(stage, to)], pending=pending)

    def copy_ahead(counter: Node, iterations: int) -> Statement:
        """The test amounts to `counter + distance < stop`, but cannot wrap."""
        distance = indices.mul(step, iterations)
        limit = indices.sub(indices.maximum(stop, indices.add(_LEAST, distance)), distance)
        is_reached = nodes.apply("lt", dtypes.bool, counter, limit)
        copies = [_copy_to(rings[slot], nest) for slot, nest in fills.items()]
        return load_at(loop, is_reached, indices.add(counter, distance), copies)

    first: list[Statement] = [Nest(location, (), [Assign(stage, numbers[0])])]
    for number in range(stages - 1):
        first += [copy_ahead(start, number), change(numbers[number + 1])]
    previous = Var(dtypes.u32, (), "v")
    following = nodes.apply("add", dtypes.u32, current, numbers[1])
    is_last = nodes.apply("eq", dtypes.bool, current, numbers[-1])
    loop.carried += [
        st.Carry(current, numbers[0], nodes.where(is_last, numbers[0], following)),
        st.Carry(previous, numbers[-1], current),
    ]
    rest = [x for x in loop.body if x not in fills.values()]
    for slot, ring in rings.items():
        slot.alias_of = ring  # so the products now read it
    loop.body[:] = [
        change(previous, pending=stages - 2),
        Nest(location, (), [Assign(present, loop.counter)]),
        copy_ahead(present, stages - 1),
        Nest(location, (), [Assign(loop.counter, present)]),
        change(current),
        *rest,
    ]
    return first


def _copy_to(ring: RingBuffer, fill: Nest) -> AsyncCopy:
    (step,) = fill.steps
    assert isinstance(step, Assign) and isinstance(step.target, Element)
    place = Element(ring, step.target.indices, ())
    return AsyncCopy(fill.location, fill.axes, [Assign(place, step.value)])


def load_at(loop: ForLoop, condition: Node, counter: Node, loads: Sequence[Statement]) -> st.Branch:
    """Does the loads with this counter, if the loop will reach it: their bounds rely on that."""
    move = Nest(loop.location, (), [Assign(loop.counter, counter)])
    return st.Branch(loop.location, condition, ([move, *loads], []), [])


def can_load_early(source: Node, changing: Container[object]) -> bool:
    if not (isinstance(source, Read) and isinstance(source.element.memory, nodes.ArrayBinding)):
        return False
    inputs = [*find(Var, [source]), *(x.memory.storage for x in elements_read([source]))]
    return not find(nodes.Fold, [source]) and not any(x in changing for x in inputs)
