"""A GPU's schedule: the decisions that emission follows, and their text for `schedule.txt`."""

from __future__ import annotations

import math
from collections.abc import Iterator, Mapping, Sequence
from typing import NamedTuple

from shark_tk.compiler.codegen.common.scheduling import Leaf
from shark_tk.compiler.codegen.gpu import thread_layout
from shark_tk.compiler.codegen.gpu.async_pipelining import AsyncCopy, RingBuffer, StageChange
from shark_tk.compiler.codegen.gpu.barriers import BarrierScope
from shark_tk.compiler.codegen.gpu.memory_layout import MemoryLayout
from shark_tk.compiler.codegen.gpu.software_pipelining import PipelineBuffer
from shark_tk.compiler.codegen.gpu.staging import StagingBuffer
from shark_tk.compiler.codegen.gpu.thread_layout import MOST_RESULTS, ThreadAssignment
from shark_tk.compiler.loop_ir import statements as st
from shark_tk.compiler.loop_ir.nodes import Element, Slot
from shark_tk.compiler.loop_ir.printer import LoopIrPrinter
from shark_tk.compiler.loop_ir.statements import Contraction, LoopProgram, Nest, Statement
from shark_tk.targets.gpu import MatrixInstruction

_BLOCK_ROWS = 8
_MOST_UNROLLED_STEPS = 8  # of a tensor-core instruction's depth
_FMA_BLOCK = 64  # the results in a register block without tensor cores, leaving room for operands


class ProductForm(NamedTuple):
    """How a thread computes its part of a product: a register block at a time."""

    instruction: MatrixInstruction | None  # None means fused multiply-adds
    # A block's size, in iterations of the thread layout.
    rows: int
    columns: int
    depth: int  # what one iteration of the inner loop consumes
    is_unrolled: bool  # the loop over blocks is unrolled, so that the result can be in registers
    is_depth_unrolled: bool  # so is the inner loop, which lets a driver load operands early


class GpuSchedule(NamedTuple):
    loop_ir: LoopProgram
    memory: MemoryLayout  # with the thread layouts, in `memory.threads`
    products: Mapping[Contraction, ProductForm]
    barriers: Mapping[Statement, BarrierScope]  # the one before each statement that needs one


def choose_product_forms(threads: ThreadAssignment) -> dict[Contraction, ProductForm]:
    """Each product's instruction, and the largest register block that divides a thread's part."""
    return {x: _product_form(x, threads) for x in threads.layouts if isinstance(x, Contraction)}


def _product_form(product: Contraction, threads: ThreadAssignment) -> ProductForm:
    down, across = (threads.layouts[product][axis] for axis in product.axes)
    row_count = down.iterations(product.left.capacity[0])
    column_count = across.iterations(product.right.capacity[1])
    if instruction := thread_layout.matrix_instruction(product, threads.target):
        depth, most = instruction.depth, MOST_RESULTS
        least = [instruction.size // x.stride for x in thread_layout.fragment_layout(instruction)]
    else:
        depth, most, least = math.gcd(product.left.capacity[1], 4), _FMA_BLOCK, [1, 1]
    rows = _largest_divisor(row_count, _BLOCK_ROWS, least[0])
    columns = _largest_divisor(column_count, most // (rows * across.vector_width), least[1])
    fits_registers = row_count * column_count * across.vector_width <= MOST_RESULTS
    is_short = product.left.capacity[1] <= _MOST_UNROLLED_STEPS * depth
    is_left_in_registers = product.left.storage in threads.registers
    unrolls_depth = bool(instruction) and fits_registers and (is_short or is_left_in_registers)
    return ProductForm(instruction, rows, columns, depth, fits_registers, unrolls_depth)


def _largest_divisor(number: int, most: int, multiple_of: int) -> int:
    candidates = range(multiple_of, max(most, multiple_of) + 1, multiple_of)
    return max(candidate for candidate in candidates if number % candidate == 0)


def print_schedule(schedule: GpuSchedule) -> str:
    """The schedule as text, in which tiles and axes have the names that the loop IR prints."""
    return "".join(f"{line}\n" for line in _GpuSchedulePrinter(schedule).lines())


class _GpuSchedulePrinter:
    def __init__(self, schedule: GpuSchedule) -> None:
        self._schedule, self._memory = schedule, schedule.memory
        self._threads = schedule.memory.threads
        self._name = LoopIrPrinter(schedule.loop_ir).name

    def lines(self) -> Iterator[str]:
        threads, memory, loop_ir = self._threads, self._memory, self._schedule.loop_ir
        yield f"schedule {loop_ir.program.name} for {threads.target.name}"
        owner = "with a program each" if threads.is_program_per_thread else "for each program"
        lanes, exchange = threads.target.subgroup_size, 4 * memory.exchange_words
        yield f"  {threads.thread_count} threads {owner}, in subgroups of {lanes}"
        yield f"  {memory.shared_bytes} bytes of shared memory, {exchange} of them for exchanges"
        for slot in (*threads.registers, *memory.places):
            yield f"  {self._name(slot)}: {slot.dtype}{list(slot.capacity)} {self._storage(slot)}"
        yield from self._block(loop_ir.body, "  ")

    def _storage(self, slot: Slot) -> str:
        memory = self._memory
        if slot in memory.places:
            start, strides = memory.places[slot].start, memory.strides[slot]
            text = f"in shared memory at element {start}, strides {strides}"
        else:
            text = f"in registers, {memory.bytes_per_thread(slot)} bytes a thread"
        if isinstance(slot, PipelineBuffer):
            text += f", pipelines {self._name(slot.operand)}"
        if isinstance(slot, RingBuffer):
            text += f", in {slot.stages} stages"
        if isinstance(slot, StagingBuffer):
            text += f", stages {self._name(slot.tile)}"
        return text

    def _block(self, block: Sequence[Statement], indent: str) -> Iterator[str]:
        for statement in block:
            if isinstance(statement, StageChange):
                pending = statement.pending
                yield indent + ("commit" if pending is None else f"wait, leaving {pending}")
            if scope := self._schedule.barriers.get(statement):
                yield f"{indent}barrier {scope.name.lower()}"
            yield indent + self._heading(statement)
            if isinstance(statement, Leaf):
                layout = self._threads.layouts[statement]
                for axis in statement.axes:
                    bits, width = layout[axis]
                    text = f"thread bits {list(bits)}, vector width {width}"
                    yield f"{indent}  {self._name(axis)}: {text}"
            for position, nested in enumerate(statement.blocks()):
                if position and nested:
                    yield f"{indent}else"
                yield from self._block(nested, indent + "  ")

    def _heading(self, statement: Statement) -> str:
        if isinstance(statement, st.ForLoop):
            return f"for {self._name(statement.counter)}"
        if not isinstance(statement, Leaf):
            return "if" if isinstance(statement, st.Branch) else "while"
        places = (x.memory if isinstance(x, Element) else x for x in statement.targets())
        written = ", ".join(map(self._name, places))
        if isinstance(statement, AsyncCopy):
            return f"asynchronous copy to {written}"
        if isinstance(statement, Nest):
            return f"nest to {written}" + ", broadcast" * (statement in self._memory.broadcasts)
        form = self._schedule.products[statement]
        return (
            f"product to {written}: {self._name(statement.left)} @ {self._name(statement.right)} "
            f"by {form.instruction.name if form.instruction else 'fma'}, "
            f"in blocks of {form.rows} x {form.columns} vectors and depth {form.depth}"
        )
