"""Lets tensor cores read one tile as both `x` and `x.T`, since they take either order."""

from __future__ import annotations

from dataclasses import dataclass

from shark_tk.compiler.loop_ir import statements as st
from shark_tk.compiler.loop_ir.nodes import Element, Read, Slot
from shark_tk.compiler.loop_ir.statements import Assign, Contraction, Nest, Statement
from shark_tk.targets.gpu import GpuTarget


@dataclass(eq=False)
class TransposedView(Slot):
    """An operand that is the slot `alias_of`, with its two dims swapped."""


def view_transposed_operands(loop_ir: st.LoopProgram, target: GpuTarget) -> None:
    users = st.users_of(loop_ir.body)

    def visit(block: list[Statement]) -> None:
        for statement in list(block):
            for nested in statement.blocks():
                visit(nested)
            match statement:
                case Nest(steps=[Assign(Element(Slot() as copy, place), Read(element=read), None)]):
                    is_transpose = read == Element(read.memory, place[::-1], ()) and len(place) == 2
                    if (
                        is_transpose
                        and isinstance(read.memory, Slot)
                        and can_view(read.memory, copy)
                    ):
                        block.remove(statement)
                        _read_through_view(users[copy][1:], copy, read.memory)

    def can_view(tile: Slot, copy: Slot) -> bool:
        """The tile must keep its value, and only products may read the copy, as an operand."""
        is_constant = sum(tile.storage in st.effects_of(x).writes for x in users[tile.storage]) == 1
        is_whole = tile.capacity[::-1] == copy.capacity and tile.alias_of is copy.alias_of is None
        is_operand = all(st.is_only_operand(copy, x) for x in users[copy.storage][1:])
        is_narrow = copy.dtype.name in target.tensor_core_instructions
        return is_constant and is_whole and is_operand and is_narrow

    visit(loop_ir.body)


def _read_through_view(products: list[Statement], copy: Slot, tile: Slot) -> None:
    view = TransposedView(copy.dtype, copy.extents, copy.capacity, copy.location, alias_of=tile)
    for product in products:
        assert isinstance(product, Contraction)
        product.left, product.right = (
            view if x is copy else x for x in (product.left, product.right)
        )
