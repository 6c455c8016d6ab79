"""Turns a backward into dispatches that add in a fixed order.

Programs that share part of a gradient cannot all add to it at once. So each grid axis along which
they do is cut into *chunks*, whose programs run in turn. Each chunk adds to a *copy* of the
gradient, and the launch sums the copies. Chunks that are too far apart to meet use the same copy.
"""

from __future__ import annotations

import dataclasses
import functools
import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import TypeAlias

from shark_tk.compiler.autodiff.accumulation import additions_to, lower_additions, store_first_terms
from shark_tk.compiler.autodiff.footprints import Footprints, SlidingWindow
from shark_tk.compiler.autodiff.slicing import sliced
from shark_tk.compiler.autodiff.tapes import Gauge, TapeBuilder, UniqueNames
from shark_tk.compiler.autodiff.terms import expand_scales
from shark_tk.compiler.passes.specialize import clone_program
from shark_tk.ir import dtypes, ops, symbolic
from shark_tk.ir.buffers import buffer_accesses, change_buffers, prepend_indices
from shark_tk.ir.builder import OpBuilder
from shark_tk.ir.core import Buffer, BufferRole, Op, Program, Value
from shark_tk.ir.dtypes import DType
from shark_tk.ir.symbolic import Dim, Shape, Symbol

Sharing: TypeAlias = dict[int, SlidingWindow | None]  # see `Footprints.sharing`
_MOST_TAPES = 8  # beyond this, tapes of one type are stacked, since a kernel has few buffers
_SUM_BLOCK = 1024
_HEAVY = ops.Dot, ops.Reducing, ops.Scan, ops.ArgSort  # too costly to repeat in more programs


@dataclass
class ChunkedProgram:
    """One dispatch. A launch gives `chunk_symbol` and `copies_symbol` their values."""

    program: Program
    grid: Shape  # before it was cut into chunks
    chunked: list[int]  # the axes that were cut
    copied: dict[str, Sharing]  # the gradients that it gives as a stack of copies
    tapes: list[str]

    @functools.cached_property
    def has_tiles(self) -> bool:
        return any(x.shape for op in self.program.body.walk() for x in op.results)


def chunk_symbol(axis: int) -> Symbol:
    """How many programs each chunk has along an axis."""
    return symbolic.symbol(f"chunk.{axis}")


def copies_symbol(name: str, axis: int) -> Symbol:
    """After how many chunks along an axis a gradient's copy is used again."""
    return symbolic.symbol(f"{name}.copies{axis}")


def plan_dispatches(
    backward: Program, declared: Mapping[str, DType], prefers_atomics: bool
) -> list[ChunkedProgram]:
    """`declared` has the dtype in which each gradient is wanted."""
    parts = map(_with_loops_in_grid, _split(_without_gauges(backward)))
    return [_chunked(part, declared, prefers_atomics, is_serial=False) for part in parts]


def single_dispatch(backward: Program, declared: Mapping[str, DType]) -> Program:
    """A dispatch that needs nothing else from its launch, since each shared axis is one chunk."""
    program = _without_gauges(backward)
    return _chunked(program, declared, prefers_atomics=False, is_serial=True).program


def measuring_dispatch(backward: Program) -> Program | None:
    """The dispatch that fills the gauges, or None if no tape's size depends on data."""
    if not (names := [x.name for x in backward.buffers if isinstance(x, Gauge)]):
        return None
    program = sliced(backward, names)
    outputs = dict.fromkeys(names, lambda x: Buffer(x.name, BufferRole.OUTPUT, x.dtype, x.shape))
    change_buffers(program, outputs)
    return _chunked(program, {}, prefers_atomics=False, is_serial=True).program


def summing_dispatch(wide: DType, dtype: DType) -> Program:
    """Sums the rows of a matrix of copies."""
    count, size, b = symbolic.symbol("P"), symbolic.symbol("N"), OpBuilder()
    copies = Buffer("copies", BufferRole.INPUT, wide, (count, size))
    total = Buffer("total", BufferRole.OUTPUT, dtype, (size,))
    start, mask = b.apply("mul", b.value(ops.ProgramId(0)), _SUM_BLOCK), b.constant(1, dtypes.bool)
    load = ops.Load((count, _SUM_BLOCK), (ops.Ramp(0), ops.Ramp(1)), copies)
    sums = b.reduce("sum", b.value(load, b.constant(0), start, mask, b.constant(0, wide)), 0)
    store = ops.Store((_SUM_BLOCK,), (ops.Ramp(0),), total)
    b.add(store, start, mask, b.value(ops.Cast(dtype), sums))
    grid = (symbolic.CeilDiv(size, _SUM_BLOCK),)
    return Program("sum_copies", grid, (copies, total), (), b.region, (size, count))


def _gradients(program: Program) -> list[str]:
    return [x.name for x in program.buffers if x.role is BufferRole.OUTPUT]


def _without_gauges(program: Program) -> Program:
    return sliced(program, _gradients(program), keeps_gauges=False)


def _sharing(program: Program, footprints: Footprints) -> dict[str, Sharing]:
    terms = {name: additions_to(program, name) for name in _gradients(program)}
    return {name: footprints.sharing(found) if found else {} for name, found in terms.items()}


def _split(backward: Program) -> list[Program]:
    """A part for each set of shared axes, if that repeats no product. So a matmul has two."""

    def products(program: Program) -> int:
        return sum(isinstance(op.primitive, ops.Dot) for op in program.body.walk())

    groups: dict[tuple[int, ...], list[str]] = {}
    if products(backward) > 1:
        for name, sharing in _sharing(backward, Footprints(backward)).items():
            groups.setdefault(tuple(sharing), []).append(name)
    parts = [sliced(backward, names) for names in groups.values()]
    return parts if parts and sum(map(products, parts)) == products(backward) else [backward]


def _with_loops_in_grid(program: Program) -> Program:
    """Makes an outermost loop a grid axis, if programs share a gradient but its iterations do not.

    That gives the launch programs to run at once, which it could otherwise get only from copies.
    """
    copy = clone_program(program)
    top = copy.body.ops
    is_light = [op.primitive.is_pure and not isinstance(op.primitive, _HEAVY) for op in top]
    if not all(is_light[:-1]) or not top or not isinstance((loop := top[-1]).primitive, ops.For):
        return program
    start, stop, step = map(_known_to_launch, loop.operands[:3])
    is_independent = all(x.is_private or x.role is not BufferRole.TEMPORARY for x in copy.buffers)
    if loop.results or None in (start, stop) or not (is_independent and isinstance(step, int)):
        return program
    if step < 1 or not any(_sharing(program, Footprints(program)).values()):
        return program
    b, axis, (body,) = OpBuilder(location=loop.location), len(copy.grid), loop.regions
    b.apply("add", loop[ops.For.start], b.apply("mul", b.value(ops.ProgramId(axis)), step))
    b.region.ops[-1].set_result(0, body.arguments[0])
    top[-1:] = [*b.region.ops, *body.ops]
    copy.grid += (symbolic.as_extent(symbolic.CeilDiv(stop - start, step)),)  # type: ignore[operator]
    if any(axis in x for x in _sharing(copy, Footprints(copy)).values()):
        return program
    return _with_loops_in_grid(copy)


def _known_to_launch(value: Value) -> Dim | None:
    if isinstance(primitive := value.primitive, ops.Symbolic):
        is_computed = symbolic.value_symbols_in([primitive.expr])
        return None if is_computed else primitive.expr
    return ops.constant_of(primitive)


def _chunked(
    program: Program, declared: Mapping[str, DType], prefers_atomics: bool, is_serial: bool
) -> ChunkedProgram:
    """Lowers a backward's additions, and cuts its shared axes into chunks, in place."""
    grid, footprints = program.grid, Footprints(program)
    sharing = {name: x for name, x in _sharing(program, footprints).items() if name in declared}
    contended = [
        name
        for name, axes in sharing.items()
        if axes and any(map(footprints.is_indexed_by_data, additions_to(program, name)))
    ]
    store_first_terms(program, footprints, [name for name, axes in sharing.items() if not axes])
    narrow = [x for x in program.buffers if declared.get(x.name, x.dtype) is not x.dtype]
    summed = [x for x in narrow if additions_to(program, x.name)]  # these stay wide until the end
    lower_additions(program, footprints, contended, prefers_atomics)
    expand_scales(program)
    _narrow_stores(program, {x.name: declared[x.name] for x in narrow if x not in summed})

    copied = {name: axes for name, axes in sharing.items() if axes and name not in contended}
    axes = {axis for x in copied.values() for axis in x}
    # A serial dispatch rounds its sums once, at its end. Otherwise chunks bound the tapes' memory.
    chunks_every_axis = bool(summed) if is_serial else any(x.is_private for x in program.buffers)
    if chunks_every_axis:
        axes.update(axis for axis, size in enumerate(grid) if size != 1)
    sizes = {n: grid[n] if is_serial else chunk_symbol(n) for n in sorted(axes)}
    ids = _run_in_chunks(program, sizes)
    if is_serial:
        copied = {}
        for buffer in summed:
            _narrow_at_end(program, buffer, declared[buffer.name])
    else:
        copied = {x.name: {} for x in summed} | copied
    tapes = _add_copies(program, ids, copied)
    dims = [*program.grid, *(dim for x in program.buffers for dim in x.shape)]
    program.workload = symbolic.by_name(symbolic.symbols_in(dims).union(program.workload))
    return ChunkedProgram(program, grid, list(sizes), copied, tapes)


def _run_in_chunks(program: Program, sizes: Mapping[int, Dim]) -> list[Value]:
    """Puts the body in a loop for each of these axes. Gives the ids of the new grid."""
    b, body, grid = OpBuilder(), program.body, program.grid
    ids = [b.value(ops.ProgramId(axis)) for axis in range(len(grid))]

    def nest(axes: Sequence[int], counters: dict[int, Value]) -> list[Value]:
        if not axes:
            copies: dict[Value, Value] = {}
            for op in body.walk():
                if isinstance(old := op.primitive, ops.ProgramId) and old.axis in counters:
                    op.primitive, op.operands = ops.Reshape(()), [counters[old.axis]]
            for op in body.ops:
                b.clone(op, copies)
            return []
        axis, size = axes[0], b.size(sizes[axes[0]])
        start = b.apply("mul", ids[axis], size)
        stop = b.apply("minimum", b.apply("add", start, size), b.size(grid[axis]))
        bounds = start, stop, b.constant(1)
        return b.loop(bounds, [], lambda counter: nest(axes[1:], counters | {axis: counter}))

    nest(list(sizes), {})
    counts = {n: 1 if x == grid[n] else symbolic.CeilDiv(grid[n], x) for n, x in sizes.items()}
    program.body, program.grid = b.region, tuple(counts.get(n, x) for n, x in enumerate(grid))
    return ids


def _add_copies(program: Program, ids: Sequence[Value], copied: Mapping[str, Sharing]) -> list[str]:
    """Gives each copied gradient and each tape a leading dim. Returns the tapes' names."""
    b = OpBuilder()
    places: dict[str, tuple[Value, Dim]] = {}

    def place(parts: Sequence[tuple[Value, Dim]]) -> tuple[Value, Dim]:
        index = b.constant(0)
        for digit, base in parts:
            index = b.apply("add", b.apply("mul", index, b.size(base)), digit)
        return index, symbolic.as_dim(math.prod(base for _, base in parts))

    def digit(name: str, axis: int, window: SlidingWindow | None) -> tuple[Value, Dim]:
        if window is None:
            return ids[axis], program.grid[axis]
        return b.apply("mod", ids[axis], b.size(period := copies_symbol(name, axis))), period

    for name, sharing in copied.items():
        places[name] = place([digit(name, *x) for x in sharing.items()])
    _stack_tapes(program, b)
    tapes = [x.name for x in program.buffers if x.is_private]
    places |= dict.fromkeys(tapes, place(list(zip(ids, program.grid, strict=True))))
    first: dict[str, ops.BufferAccess] = {}
    for op, access in buffer_accesses(program):
        first.setdefault(access.buffer.name, access)
        if found := places.get(access.buffer.name):
            prepend_indices(op, access, found[0])

    def stacked(x: Buffer) -> Buffer:
        return Buffer(x.name, x.role, x.dtype, (places[x.name][1], *x.shape))

    change_buffers(program, dict.fromkeys(places, stacked))
    program.body.ops[len(ids) : len(ids)] = b.region.ops
    # The shadow of a tape, in a second derivative, is the one that is read before it is written.
    program.covered |= {x for x in tapes if isinstance(first.get(x), ops.Store)}
    return tapes


def _stack_tapes(program: Program, b: OpBuilder) -> None:
    if len(tapes := [x for x in program.buffers if x.is_private]) <= _MOST_TAPES:
        return
    is_read_first = {x.buffer.name: x.reads for _, x in reversed(list(buffer_accesses(program)))}
    groups: dict[object, list[Buffer]] = {}
    for tape in tapes:
        key = tape.dtype, tape.shape, bool(is_read_first.get(tape.name))
        groups.setdefault(key, []).append(tape)
    slots: dict[str, Value] = {}
    changes: dict[str, Callable[[Buffer], Buffer]] = {}
    for group in groups.values():
        slots |= {x.name: b.constant(number) for number, x in enumerate(group)}
        stack = _replacer(name=group[0].name, shape=(len(group), *group[0].shape))
        changes |= {x.name: stack for x in group}
    for op, access in buffer_accesses(program):
        if slot := slots.get(access.buffer.name):
            prepend_indices(op, access, slot)
    change_buffers(program, changes)


def _narrow_stores(program: Program, narrow: Mapping[str, DType]) -> None:
    """These buffers are only stored to, so each value can be rounded on its way."""

    def converted(op: Op) -> list[Op]:
        if not (isinstance(store := op.primitive, ops.Store) and store.buffer.name in narrow):
            return [op]
        cast = Op(ops.Cast(narrow[store.buffer.name]), [op[store.value]], op.location)
        op[store.value] = cast.result
        return [cast, op]

    program.body.replace_ops(converted)
    change_buffers(program, {name: _replacer(dtype=dtype) for name, dtype in narrow.items()})


def _narrow_at_end(program: Program, wide: Buffer, dtype: DType) -> None:
    """The one program sums in a temporary, and then rounds that into the gradient."""
    b = TapeBuilder(program, UniqueNames(x.name for x in program.buffers + program.scalars))
    total = b.temporary(f"{wide.name}_sum", wide.dtype, wide.shape)
    change_buffers(program, {wide.name: lambda _: total})
    program.buffers += (gradient := dataclasses.replace(wide, dtype=dtype),)
    whole = b.read(total, tuple(map(symbolic.as_extent, total.shape)))
    b.write(gradient, b.value(ops.Cast(dtype), whole))
    program.body.ops += b.region.ops


def _replacer(**fields: object) -> Callable[[Buffer], Buffer]:
    return functools.partial(dataclasses.replace, **fields)
