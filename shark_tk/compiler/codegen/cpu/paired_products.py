"""Recognises two integer products that take the same bits of their words' low and high halves.

x86 has one instruction for both products and their sum, on halves that stay where they are.
"""

from __future__ import annotations

from typing import NamedTuple

from shark_tk.compiler.codegen.common import mlir
from shark_tk.compiler.codegen.common.evaluator import Evaluator
from shark_tk.compiler.codegen.common.simd import SimdValue, concatenate, constant
from shark_tk.compiler.codegen.cpu import dot_instructions
from shark_tk.compiler.loop_ir.nodes import Apply, Immediate, Node
from shark_tk.ir import dtypes
from shark_tk.targets.cpu import CpuTarget

_WORD, _HALF = 32, 16  # bits


class _BitField(NamedTuple):
    """Consecutive bits of a word, taken as an integer."""

    word: Node
    offset: int
    bits: int
    is_signed: bool


def emit(evaluator: Evaluator, node: Apply, lanes: int) -> SimdValue | None:
    """The node's value by the target's instruction, or None if that does not apply."""
    if not (lanes and (found := _match(node))):
        return None
    target = mlir.current_target()
    assert isinstance(target, CpuTarget)
    instruction = next((x for x in target.dot_instructions if x.operands == ("i16", "i16")), None)
    size = target.vector_bytes // dtypes.i32.itemsize
    if not instruction or lanes % size:
        return None
    fields, addend = found
    total = evaluator.value(addend) if addend else constant(0, dtypes.i32)
    operands = [_halves(evaluator.value(x.word).broadcast(lanes), x) for x in fields]
    operands.append(total.broadcast(lanes))
    registers = zip(*(x.split(size) for x in operands), strict=True)
    return concatenate([dot_instructions.emit(instruction, *x) for x in registers])


def _match(node: Apply) -> tuple[list[_BitField], Node | None] | None:
    """The factors of the low product, and anything else that the two are added to."""
    if node.name != "add" or node.dtype is not dtypes.i32:
        return None
    (one, other), addend = node.args, None
    if isinstance(one, Apply) and one.name == "add":
        addend, one = one.args
    for low, high in (one, other), (other, one):
        fields = _factors(low)
        moved = [x._replace(offset=x.offset + _HALF) for x in fields]
        if fields and all(map(_fits_i16, fields)) and _factors(high) in (moved, moved[::-1]):
            return fields, addend
    return None


def _factors(node: Node) -> list[_BitField]:
    is_product = isinstance(node, Apply) and node.name == "mul"
    return [_field(x) for x in node.args] if is_product else []


def _field(node: Node) -> _BitField:
    """An i32 as a field. At the least, it is all of itself."""
    match node:
        case Apply(name="cast", args=(Apply(name="cast", args=(source,)) as narrow,)):
            if source.dtype is dtypes.i32 and narrow.dtype.kind in ("signed", "unsigned"):
                return _BitField(
                    *_unshifted(source), narrow.dtype.bits, narrow.dtype.kind == "signed"
                )
        case Apply(name="and", args=(source, Immediate(value=int(mask)))):
            if mask > 0 and not mask & mask + 1:
                return _BitField(*_unshifted(source), mask.bit_length(), is_signed=False)
    word, offset = _unshifted(node)
    return _BitField(word, offset, _WORD - offset, is_signed=True)


def _unshifted(node: Node) -> tuple[Node, int]:
    match node:
        case Apply(name="shr", args=(word, Immediate(value=int(offset)))) if 0 <= offset < _WORD:
            return word, offset
    return node, 0


def _fits_i16(field: _BitField) -> bool:
    return field.offset + field.bits <= _HALF and (field.is_signed or field.bits < _HALF)


def _halves(words: SimdValue, field: _BitField) -> SimdValue:
    """Each half of each word, replaced by its field."""
    halves = words.regrouped(dtypes.i16 if field.is_signed else dtypes.u16)
    spare = _HALF - field.bits
    return (halves << spare - field.offset >> spare).regrouped(dtypes.i32)
