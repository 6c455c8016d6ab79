"""Rewrites products of narrow operands for the target's dot-product instructions.

Each operand becomes a matrix of 32-bit words, in which a word holds several steps of the depth. The
product is then an ordinary one of less depth, with the instruction in place of its multiply-add.
"""

from __future__ import annotations

import dataclasses
from collections.abc import Sequence
from typing import NamedTuple

from shark_tk.compiler.codegen.common import scheduling
from shark_tk.compiler.codegen.cpu.layout import ScratchLayout
from shark_tk.compiler.loop_ir import indices, nodes
from shark_tk.compiler.loop_ir import statements as st
from shark_tk.compiler.loop_ir.nodes import Apply, Axis, Element, Node, Read, Slot
from shark_tk.ir import dtypes
from shark_tk.ir.dtypes import DType
from shark_tk.targets.cpu import CpuTarget, DotInstruction

WORD = dtypes.i32
SIGN_BITS = dtypes.wrap_integer(0x80808080, WORD)  # of each byte in a word

_Users = dict[nodes.Memory | nodes.Var, list[st.Statement]]  # the statements that touch each slot


class DotForm(NamedTuple):
    """How a product uses an instruction. Pairs are in the micro-kernel's order."""

    instruction: DotInstruction
    dtypes: tuple[DType, DType]  # as which the instruction reads each operand's parts
    # Whether the second operand has had its sign bits flipped, since the instruction takes one
    # signed and one unsigned. Each result is then off by the first operand's product with those.
    is_flipped: bool


def pack_narrow_operands(loop_ir: st.LoopProgram, target: CpuTarget) -> bool:
    """Rewrites every product that an instruction suits. Returns whether there was one."""
    leaves, users = scheduling.leaves_of(loop_ir), st.users_of(loop_ir.body)
    products = [x for x in leaves if isinstance(x, st.Contraction)]
    for product in products:
        checks = [x for x in leaves if any(x.targets() == [live] for live in product.live[:2])]
        fills = [_fill(x, product, checks, users) for x in (product.left, product.right)]
        if fills[0] and fills[1] and _pack(product, (fills[0], fills[1]), target):
            _remove(checks, loop_ir.body)
    return any(product.packed for product in products)


def flip_signs(loop_ir: st.LoopProgram, layout: ScratchLayout) -> None:
    """Flips the operands that `dot_form` says are flipped, which only the layout can tell."""
    users = st.users_of(loop_ir.body)
    for product in layout.products:
        if (form := dot_form(product, layout)) and form.is_flipped:
            fill, _ = users[layout.operands(product)[1]]
            step = _only_step(fill)
            step.value = nodes.apply("xor", WORD, step.value, nodes.const(SIGN_BITS, WORD))


def dot_form(product: st.Contraction, layout: ScratchLayout) -> DotForm | None:
    if not product.packed:
        return None
    first, second = layout.oriented(product.packed)
    instruction = next(x for x in layout.target.dot_instructions if first.name in x.operands)
    one, other = operand_dtypes(instruction)
    other = other if first is one else one
    return DotForm(instruction, (first, other), is_flipped=other is not second)


def operand_dtypes(instruction: DotInstruction) -> tuple[DType, DType]:
    first, second = (getattr(dtypes, name) for name in instruction.operands)
    return first, second


def _only_step(fill: st.Statement) -> st.Assign:
    assert isinstance(fill, st.Nest)
    (step,) = fill.steps
    assert isinstance(step, st.Assign)
    return step


def _fill(
    slot: Slot, product: st.Contraction, checks: Sequence[st.Statement], users: _Users
) -> st.Nest | None:
    """The nest that fills an operand, if nothing but the product needs the operand as it is."""
    in_start = any(x.memory.storage is slot for x in scheduling.elements_read([product.start]))
    # A slot that is an alias of a carried value has no users of its own.
    match [x for x in users.get(slot, ()) if x not in checks]:
        case [st.Nest(steps=[st.Assign(target, value, None)]) as nest, reader]:
            is_whole = target == Element(slot, nest.axes, ())
            is_private = reader is product and product.left is not product.right and not in_start
            has_control_flow = scheduling.has_inner_loop([value]) or scheduling.find(
                nodes.ReadOrRecompute, [value]
            )
            return nest if is_whole and is_private and not has_control_flow else None
    return None


def _pack(product: st.Contraction, fills: tuple[st.Nest, st.Nest], target: CpuTarget) -> bool:
    values, depth = [_narrowest(_only_step(x).value) for x in fills], product.left.capacity[1]
    for instruction in target.dot_instructions:
        left, right = (_holder(x.dtype, operand_dtypes(instruction)) for x in values)
        if left and right and instruction.result == product.result.memory.dtype.name:
            break
    else:
        return False
    if depth <= (group := WORD.bits // left.bits):
        return False
    words = Axis(dtypes.index, (), nodes.const(-(-depth // group)))
    product.left = _fill_with_words(fills[0], 1, _cast(values[0], left), words)
    product.right = _fill_with_words(fills[1], 0, _cast(values[1], right), words)
    # Skipped rows or columns would need their floats checked, or their flipped signs put right.
    rows, columns = (axis.extent for axis in product.axes)
    product.live = rows, columns, indices.ceil_divide(product.live[2], group)
    product.packed = left, right
    return True


def _narrowest(value: Node) -> Node:
    """The same number, from before the casts that only widened it."""
    while isinstance(value, Apply) and value.name == "cast":
        if not _holds(value.dtype, value.args[0].dtype):
            break
        value = value.args[0]
    return value


def _holds(wide: DType, narrow: DType) -> bool:
    if wide.is_float or narrow.is_float:
        return wide is narrow or (wide, narrow) == (dtypes.f32, dtypes.bf16)
    (least, greatest), (low, high) = map(dtypes.integer_range, (wide, narrow))
    return least <= low and high <= greatest


def _holder(dtype: DType, candidates: Sequence[DType]) -> DType | None:
    return next((x for x in candidates if _holds(x, dtype)), None)


def _cast(value: Node, dtype: DType) -> Node:
    return value if value.dtype is dtype else nodes.apply("cast", dtype, value)


def _fill_with_words(nest: st.Nest, dim: int, value: Node, words: Axis) -> Slot:
    """Makes the nest pack `value` along one of its dims. Returns the slot that it now fills."""
    step, depth, group = _only_step(nest), nest.axes[dim], WORD.bits // value.dtype.bits
    part = nodes.PartAxis(dtypes.index, (), nodes.const(group), words)
    position = indices.add(indices.mul(words, group), part)

    def moved(node: Node) -> Node:
        if not isinstance(node, Read):
            return position if node is depth else node
        # The last word may reach past the depth, where a read was never thought to go.
        element = indices.locate(node.element.memory, node.element.indices, *node.element.guards)
        guards = tuple(dict.fromkeys(element.guards))
        return nodes.read(dataclasses.replace(element, guards=guards), node.pad)

    is_inside = indices.in_range(position, depth.extent)
    value = nodes.where(is_inside, st.rewritten([value], moved)[value], nodes.zero(value.dtype))
    nest.axes = (nest.axes[0], words) if dim else (words, nest.axes[1])
    extents = tuple(axis.extent for axis in nest.axes)
    slot = Slot(WORD, extents, tuple(nodes.static_value(x) or 0 for x in extents), nest.location)
    step.target, step.value = Element(slot, nest.axes, ()), nodes.Pack(WORD, (value,), part)
    return slot


def _remove(statements: Sequence[st.Statement], block: list[st.Statement]) -> None:
    block[:] = [x for x in block if x not in statements]
    for statement in block:
        for nested in statement.blocks():
            _remove(statements, nested)
