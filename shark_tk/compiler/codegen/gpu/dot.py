"""Emits products, by fused multiply-adds or on tensor cores.

Each thread accumulates a block of the result in registers. The operands are in shared memory, but
for a left one that has the layout of `mma.sync`'s result.
"""

from __future__ import annotations

import functools
import itertools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, TypeAlias

from iree.compiler import ir

from shark_tk.compiler.codegen.common import control, mlir, simd
from shark_tk.compiler.codegen.common.simd import SimdValue, Values, constant, from_lanes, lesser
from shark_tk.compiler.codegen.gpu.accesses import ThreadAccesses
from shark_tk.compiler.codegen.gpu.memory import SharedArray, lanes_for
from shark_tk.compiler.codegen.gpu.schedule import ProductForm
from shark_tk.compiler.codegen.gpu.transposed_views import TransposedView
from shark_tk.compiler.loop_ir.statements import Contraction
from shark_tk.ir import dtypes
from shark_tk.ir.dtypes import DType, f32
from shark_tk.targets.gpu import MFMA, MMA_SYNC, MMA_SYNC_BYTES, MatrixInstruction


class SharedOperand:
    """An operand in shared memory, as a thread reads it.

    Its *side* is the dim that it shares with the result, and its *depth* the contracted one.
    """

    def __init__(self, accesses: ThreadAccesses, product: Contraction, side_dim: int) -> None:
        slot, memory = (product.left, product.right)[side_dim], accesses.layout
        self.arena, self.dtype = accesses.arena(slot), slot.dtype
        self.workgroup = accesses.position.workgroup
        self.layout = memory.threads.layouts[product][product.axes[side_dim]]
        self.side, self.depth = slot.capacity[side_dim], slot.capacity[1 - side_dim]
        self.iterations = self.layout.iterations(self.side)
        strides = memory.strides[slot.storage][:: -1 if isinstance(slot, TransposedView) else 1]
        self._start = accesses.evaluator.value(memory.start(slot.storage))
        self._side_stride, self.depth_stride = strides[side_dim], strides[1 - side_dim]

    def address(self, position: SimdValue, k: SimdValue) -> SimdValue:
        return position * self._side_stride + k * self.depth_stride + self._start

    def position(self, iteration: SimdValue) -> SimdValue:
        """Where on the side this thread's vector starts. Past the edge, it repeats the last one."""
        (bits, width), stride = self.layout, self.layout.stride
        position = self.workgroup.coordinate(bits) * width + iteration * stride
        return lesser(position, self.side - width) if self.side % stride else position

    def subgroup_coordinate(self, instruction: MatrixInstruction) -> SimdValue:
        """Which fragment along the side this thread's subgroup has, in each iteration."""
        lane_bits = instruction.row_bits + instruction.column_bits
        return self.workgroup.coordinate([bit for bit in self.layout.bits if bit not in lane_bits])

    def load_along_depth(self, position: SimdValue, k: SimdValue, count: int) -> SimdValue:
        return self._load(self.address(position, k), self.depth_stride, count)

    def load_along_side(self, position: SimdValue, k: SimdValue) -> SimdValue:
        return self._load(self.address(position, k), self._side_stride, self.layout.vector_width)

    def _load(self, address: SimdValue, stride: int, count: int) -> SimdValue:
        if stride == 1:
            return self.arena.load(address, self.dtype, lanes_for(count))
        return from_lanes([self.arena.load(address + n * stride, self.dtype) for n in range(count)])


class RegisterOperand:
    """A left operand in registers, where each thread has the pairs that it supplies."""

    def __init__(self, accesses: ThreadAccesses, product: Contraction) -> None:
        registers, (side, depth) = accesses.registers(product.left), product.left.capacity
        assert registers
        self.layout, along = accesses.layout.threads.registers[product.left.storage]
        self.iterations, self._pairs = self.layout.iterations(side), along.iterations(depth)
        self._registers, self._stride = registers, along.stride

    def fragment(self, iteration: SimdValue, k: SimdValue) -> Values:
        first = iteration * self._pairs + k / self._stride
        return [self._registers.load(first + x) for x in (0, self._pairs, 1, self._pairs + 1)]


class RegisterBlock(NamedTuple):
    """The part of a product that one run of the inner loop computes."""

    left: SharedOperand | RegisterOperand
    right: SharedOperand
    # The iterations of the thread layout that it covers.
    rows: Values
    columns: Values
    depth: int  # what one iteration of the inner loop consumes


# One iteration of the inner loop: adds the products from depth k to the block's row-major sums.
_Multiplier: TypeAlias = Callable[[RegisterBlock, SimdValue, Values], Values]


def emit_product(accesses: ThreadAccesses, product: Contraction, form: ProductForm) -> None:
    position, evaluator = accesses.position, accesses.position.evaluator
    left: SharedOperand | RegisterOperand
    if accesses.registers(product.left):
        left = RegisterOperand(accesses, product)
    else:
        left = SharedOperand(accesses, product, 0)
    right = SharedOperand(accesses, product, 1)
    multiply = _MULTIPLIERS[form.instruction]
    across, lanes = right.iterations // form.columns, lanes_for(right.layout.vector_width)

    def emit_block(number: SimdValue) -> None:
        rows = [number / across * form.rows + n for n in range(form.rows)]
        columns = [number % across * form.columns + n for n in range(form.columns)]

        def for_each_vector(action: Callable[[], None]) -> None:
            for row, column in itertools.product(rows, columns):
                with (
                    position.at(product.axes[0], left.layout, row),
                    position.at(product.axes[1], right.layout, column),
                ):
                    action()

        sums: Values = []
        for_each_vector(lambda: sums.append(evaluator.value(product.start).broadcast(lanes)))
        body = functools.partial(multiply, RegisterBlock(left, right, rows, columns, form.depth))
        if form.is_depth_unrolled:
            for k in range(0, right.depth, form.depth):
                sums = body(constant(k), sums)
        else:
            sums = control.loop(0, right.depth, form.depth, sums, body)
        results = iter(sums)
        for_each_vector(lambda: accesses.store(product.result, next(results)))

    count = left.iterations // form.rows * across
    evaluator.hoist([product.start])
    if form.is_unrolled:
        for number in range(count):
            emit_block(constant(number))
    else:
        control.repeat(count, 1, emit_block)


def _multiply_by_fma(block: RegisterBlock, k: SimdValue, sums: Values) -> Values:
    """Outer products, so that each value that is loaded serves a whole row or column."""
    left, right, rows, columns, depth = block
    assert isinstance(left, SharedOperand)
    factors = [left.load_along_depth(left.position(x), k, depth).each_lane() for x in rows]
    for offset in range(depth):
        vectors = [right.load_along_side(right.position(x), k + offset) for x in columns]
        terms = zip(itertools.product(factors, vectors), sums, strict=True)
        sums = [simd.multiply_add(a[offset], b, total) for (a, b), total in terms]
    return sums


# On tensor cores a subgroup multiplies square fragments, of which each lane holds a fixed part.
# A subgroup's rows need not be adjacent, so they follow the thread layout as usual.


def _multiply_by_mma(block: RegisterBlock, k: SimdValue, sums: Values) -> Values:
    """One instruction's result is two of the block's rows by one of its columns."""
    left, right, rows, columns, _ = block
    sums, width = list(sums), len(columns)
    lefts = [_load_mma_fragment(left, x, k, side_bit=3) for x in rows[::2]]
    rights = [_load_mma_fragment(right, x, k, side_bit=4) for x in columns[::2]]
    halves = [half for fragment in rights for half in (fragment[:2], fragment[2:])]
    for (pair, a), (column, b) in itertools.product(enumerate(lefts), enumerate(halves)):
        upper, lower = 2 * pair * width + column, (2 * pair + 1) * width + column
        sums[upper], sums[lower] = mma(a, b, [sums[upper], sums[lower]])
    return sums


def _load_mma_fragment(
    operand: SharedOperand | RegisterOperand, iteration: SimdValue, k: SimdValue, *, side_bit: int
) -> Values:
    """Loads four 8 by 8 matrices: two iterations along the side, by two halves of the depth.

    Bits 3 and 4 of a lane's id say which matrix it addresses a row of. `side_bit` is the one that
    chooses the iteration.
    """
    if isinstance(operand, RegisterOperand):
        return operand.fragment(iteration, k)
    group, layout = operand.workgroup, operand.layout
    position = 8 * operand.subgroup_coordinate(MMA_SYNC)
    if operand.dtype.itemsize == 1:  # `ldmatrix` cannot transpose bytes, so lanes load their own
        position += group.coordinate(MMA_SYNC.row_bits) + iteration * layout.stride
        k += 4 * group.coordinate(MMA_SYNC.column_bits)
        steps = [(n >> side_bit - 3 & 1, n >> 4 - side_bit & 1) for n in range(4)]
        return [
            operand.load_along_depth(position + a * layout.stride, k + b * 16, 4) for a, b in steps
        ]
    position += (iteration + group.coordinate([side_bit])) * layout.stride
    depth, line = k + 8 * group.coordinate([3 + 4 - side_bit]), group.coordinate([0, 1, 2])
    transposed = operand.depth_stride != 1
    at = (position, depth + line) if transposed else (position + line, depth)
    return load_matrices(operand.arena, operand.address(*at), operand.dtype, transposed=transposed)


def _multiply_by_mfma(block: RegisterBlock, k: SimdValue, sums: Values) -> Values:
    """Lane l supplies line l % 16 of each operand, at the four depths from 4 * (l / 16)."""
    assert isinstance(block.left, SharedOperand)
    group = block.left.workgroup
    line, depth = group.coordinate(MFMA.row_bits), k + 4 * group.coordinate(MFMA.column_bits)

    def fragments(operand: SharedOperand, iterations: Values) -> Values:
        first, stride = MFMA.size * operand.subgroup_coordinate(MFMA) + line, operand.layout.stride
        return [operand.load_along_depth(first + x * stride, depth, 4) for x in iterations]

    lefts, rights = fragments(block.left, block.rows), fragments(block.right, block.columns)
    terms = zip(itertools.product(lefts, rights), sums, strict=True)
    return [mfma(b, a, total) for (a, b), total in terms]


# The emitter of each instruction in targets/gpu.py.
_MULTIPLIERS: dict[MatrixInstruction | None, _Multiplier] = {
    None: _multiply_by_fma,
    MMA_SYNC: _multiply_by_mma,
    MMA_SYNC_BYTES: _multiply_by_mma,
    MFMA: _multiply_by_mfma,
}


def load_matrices(
    memory: SharedArray, address: SimdValue, dtype: DType, *, transposed: bool
) -> Values:
    """`ldmatrix.x4`: lanes 8m to 8m + 7 address matrix m's rows. Each gets a pair from each."""
    loaded = mlir.value(
        "nvgpu.ldmatrix",
        [memory.memref, address.as_index()],
        ir.VectorType.get([4, 2], mlir.register_type(dtype)),
        numTiles=mlir.int32(4),
        transpose=ir.BoolAttr.get(transposed),
    )
    return _as_pairs(loaded, dtype)


def mma(a: Values, b: Values, c: Values) -> Values:
    """`mma.sync.m16n8k16`, on four, two and two pairs of values of each lane."""
    if a[0].dtype.itemsize == 1:
        return _mma_on_bytes(a, b, c)
    matrices = [[*map(_as_floats, a)], [*map(_as_floats, b)], [pair.value for pair in c]]
    operands = [_as_matrix(pairs) for pairs in matrices]
    shape = ir.ArrayAttr.get([mlir.integer(size) for size in (16, 8, 16)])
    return _as_pairs(mlir.value("nvgpu.mma.sync", operands, operands[2].type, mmaShape=shape), f32)


def _mma_on_bytes(a: Values, b: Values, c: Values) -> Values:
    """`mma.sync.m16n8k32`, on fours of bytes. MLIR's own operation would saturate the sums."""
    word, kind = mlir.register_type(dtypes.i32), "s8" if a[0].dtype is dtypes.i8 else "u8"
    words = [mlir.value("llvm.bitcast", [x.value], word) for x in (*a, *b)]
    words += [lane.value for pair in c for lane in pair.each_lane()]
    four_words = ir.Type.parse("!llvm.struct<(i32, i32, i32, i32)>")
    sums = mlir.call_intrinsic(f"llvm.nvvm.mma.m16n8k32.row.col.{kind}", words, four_words)
    places = (ir.DenseI64ArrayAttr.get([n]) for n in range(4))
    lanes = [
        SimdValue(mlir.value("llvm.extractvalue", [sums], word, position=x), dtypes.i32)
        for x in places
    ]
    return [from_lanes(lanes[:2]), from_lanes(lanes[2:])]


def mfma(a: SimdValue, b: SimdValue, c: SimdValue) -> SimdValue:
    """`v_mfma_f32_16x16x16`, on four values of each lane."""
    sizes = {"m": 16, "n": 16, "k": 16, "blocks": 1}
    attributes = {name: mlir.int32(size) for name, size in sizes.items()}
    operands = [_as_floats(a), _as_floats(b), c.value]
    return SimdValue(mlir.value("amdgpu.mfma", operands, c.type, **attributes), f32, 4)


def _as_floats(bits: SimdValue) -> Any:
    scalar = ir.Type.parse(dtypes.MLIR_NAMES[bits.dtype])
    return mlir.value("arith.bitcast", [bits.value], ir.VectorType.get([bits.lanes], scalar))


def _as_pairs(matrix: Any, dtype: DType) -> Values:
    type = mlir.register_type(dtype, 2)
    rows = (ir.DenseI64ArrayAttr.get([row]) for row in range(matrix.type.shape[0]))
    pairs = (mlir.value("vector.extract", [matrix], type, static_position=row) for row in rows)
    return [SimdValue(pair, dtype, 2) for pair in pairs]


def _as_matrix(pairs: Sequence[Any]) -> Any:
    type = ir.VectorType.get([len(pairs), 2], pairs[0].type.element_type)
    matrix = mlir.value("vector.broadcast", [pairs[0]], type)
    for row, pair in enumerate(pairs[1:], 1):
        position = ir.DenseI64ArrayAttr.get([row])
        matrix = mlir.value("vector.insert", [pair, matrix], type, static_position=position)
    return matrix
