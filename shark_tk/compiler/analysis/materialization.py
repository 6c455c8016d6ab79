"""Decides which tiles are materialised: computed once, into a slot of scratch memory.

By default a tile is *lazy*. It has no storage: the expression for one element is inlined into each
reader, so it may have any size, or a run-time extent. A tile is materialised for these reasons:

1. Its operation `is_eager`: a `dot`, sort, loop, branch or atomic, or a small reduction or scan.
2. It must be: it is an operand of `dot`, or a load whose elements are overwritten before use.
3. It is cheaper: it is costly, would be computed more than once, and the back end has room.
4. Inlining it would make the code grow exponentially.

`choose_materialized` finds the last three. A slot has a static size, so the symbols in the shape of
a materialised tile become `implicit_constants`. The third case is the exception: there a tile of
run-time extent gets a fixed `capacity`, and its readers recompute it whenever it does not fit.

loop_ir/lowering.py follows these decisions, and a back end affects them only through its policy.
"""

from __future__ import annotations

import math
from collections import Counter
from collections.abc import Collection, Hashable, Iterator, Mapping
from dataclasses import dataclass, field
from typing import NamedTuple

from shark_tk import limits
from shark_tk.compiler.analysis import dependence
from shark_tk.errors import BadValueError, Location
from shark_tk.ir import dtypes, ops, symbolic, use_def
from shark_tk.ir.core import Op, Program, Region, TileType, Value
from shark_tk.ir.functions import FUNCTIONS
from shark_tk.ir.symbolic import Symbol

_SMALL_BYTES = limits.SCRATCH_BYTES // 8  # a tile of this size finds room in scratch easily

# A value that costs this many additions is cheaper to store and load than to compute again.
_WORTH_MATERIALIZING = 10
_WORTH_VECTORIZING = 3  # the same, if it would otherwise be computed an element at a time
_GATHER_COST = 8
_MANY_SCALARS = 16  # taking this many from a tile costs more than filling a slot with it

# How many extra copies of a tile's expression are allowed. Materialising a large tile may not fit,
# and one of run-time extent costs a compile for each size, so that is a last resort.
_SLACK_IF_SMALL = 8
_SLACK_OTHERWISE = 60
_LOOPS_PER_FOLD = 10  # a reduction that is inlined brings its own loops along

_REPEATED = object()


@dataclass(frozen=True)
class MaterializationPolicy:
    """How much a back end wants materialised. The defaults suit a CPU."""

    optional_bytes: int = 256 << 10  # the largest tile to materialise because that is cheaper
    run_time_bytes: int = 128 << 10  # the room that a tile of run-time extent is given
    scan_bytes: int = 30 << 20  # the room that scans share, if they would otherwise be quadratic
    operand_bytes: float = math.inf  # a product with larger operands takes its depth in chunks
    skips_padding: bool = True  # a product finds out how much of its operands is zero padding
    folds_thin_products: bool = True  # if not, a nest reduces them, which can read GPU registers
    # Whether a tile that is read an element at a time, as by atomics, is first computed in vectors.
    vectorizes_scalar_reads: bool = True
    keeps_rows: bool = False  # whether a row that is read more than once is loaded only once
    # The dtypes, by name, that a matrix unit takes unwidened, and what every dim must divide by.
    narrow_operands: Mapping[str, int] = field(default_factory=dict)

    def operands(self, dot: Op) -> list[Value]:
        """The two tiles that a product reads: its operands, or those that they were cast from."""
        wide = [dot[ops.Dot.left], dot[ops.Dot.right]]
        narrow = [x.op[ops.Cast.source] for x in wide if x.op and isinstance(x.primitive, ops.Cast)]
        if len(narrow) < 2 or narrow[0].dtype is not narrow[1].dtype:
            return wide
        multiple = self.narrow_operands.get(narrow[0].dtype.name)
        is_whole = multiple and all(dim % multiple == 0 for x in wide for dim in x.shape)
        accumulator = dtypes.f32 if narrow[0].dtype.is_float else dtypes.i32
        return narrow if is_whole and dot.result.dtype is accumulator else wide

    def depth_chunk(self, dot: Op) -> int | None:
        """How much of its depth a product materialises at a time. None for all of it."""
        left, right = self.operands(dot)
        depth = int(left.shape[1])
        room = self.operand_bytes / ((left.shape[0] + right.shape[1]) * left.dtype.itemsize)
        least = 1 if left is dot[ops.Dot.left] else self.narrow_operands[left.dtype.name]
        chunk = max(least, 1 << max(int(min(room, depth)).bit_length() - 1, 0))
        return None if depth <= max(room, chunk) else chunk


def is_eager(op: Op) -> bool:
    """Whether an operation runs where it stands in the program, and not inside its readers."""
    if isinstance(op.primitive, ops.Reducing | ops.Scan):
        return sum(_size_in_bytes(x.type) for x in op.results) <= _SMALL_BYTES
    is_scalar = not any(x.shape for x in op.results)
    return is_scalar or isinstance(
        op.primitive, ops.BufferWrite | ops.Dot | ops.ArgSort | ops.Control
    )


def is_thin(dot: Op) -> bool:
    """A product with one row or column reads each element once, so it is a plain reduction."""
    (rows, depth), columns = dot[ops.Dot.left].shape, dot.result.shape[1]
    return min(rows, depth, columns) <= 1


def choose_materialized(program: Program, policy: MaterializationPolicy) -> set[Value]:
    """The tiles to materialise, besides the results of eager operations."""
    order = list(_with_loop_depth(program.body, 0))
    chosen = {op.result for op in dependence.overwritten_loads(program, is_eager)}
    for op, _ in order:
        if isinstance(op.primitive, ops.Dot) and not is_thin(op) and not policy.depth_chunk(op):
            chosen.update(policy.operands(op))
    repeated = _repeated_values(order, chosen)
    scalar_reads = _scalar_reads(program) if policy.vectorizes_scalar_reads else {}
    costs: dict[Value, int] = {}
    for op, _ in order:
        if is_eager(op):
            continue
        cost = _cost(op) + sum(costs.get(operand, 0) for operand in set(op.operands))
        if policy.keeps_rows and isinstance(op.primitive, ops.Load) and len(op.result.shape) == 1:
            cost += _WORTH_MATERIALIZING
        for result in op.results:
            is_costly = result in repeated and cost >= _WORTH_MATERIALIZING
            is_costly |= cost >= scalar_reads.get(result, math.inf)
            if is_costly and capacity(result, policy):
                chosen.add(result)
            if result not in chosen:
                costs[result] = min(cost, _WORTH_MATERIALIZING)
    return chosen.union(x for x in _overgrown_tiles(program) if _size_in_bytes(x.type) < math.inf)


def capacity(value: Value, policy: MaterializationPolicy) -> tuple[int, ...] | None:
    """The shape of the slot for a tile that is materialised by choice. None if there is no room."""
    shape = symbolic.bounds_of(value.shape)
    static = [dim for dim in shape if isinstance(dim, int)]
    size = math.prod(static) * value.dtype.itemsize
    if len(static) == len(value.shape):
        return tuple(static) if size <= policy.optional_bytes else None
    room = policy.run_time_bytes
    if len(static) < len(value.shape) - 1 or not 0 < size <= room // 16:
        return None
    return tuple(dim if isinstance(dim, int) else room // size for dim in shape)


def scan_room(program: Program, scans: Collection[Op], policy: MaterializationPolicy) -> int:
    """How many elements of each of these scans can be kept."""
    used = use_def.used_values(program.body) if scans else ()
    sizes = [x.dtype.itemsize for op in scans for x in op.results if x in used]
    return policy.scan_bytes // max(sum(sizes), 1)


def _size_in_bytes(type: TileType) -> float:
    """Infinite for a run-time extent."""
    if not symbolic.is_static(shape := symbolic.bounds_of(type.shape)):
        return math.inf
    return math.prod(map(int, shape)) * type.dtype.itemsize


# Implicit constants


class Reason(NamedTuple):
    """Why a symbol must be a constant."""

    sizes: str  # the kind of tile whose shape it is in, as a message names it
    location: Location | None


def implicit_constants(program: Program) -> dict[Symbol, Reason]:
    """The symbols that must be constants, because they size a tile that must be materialised."""
    reasons: dict[Symbol, Reason] = {}
    for op, values, sizes in _static_tiles(program):
        for sym in symbolic.by_name(symbolic.symbols_in(d for x in values for d in x.shape)):
            if symbolic.is_value_symbol(sym):
                raise BadValueError(
                    f"{sizes} needs a constant shape, but this one has an extent that the kernel "
                    "computes. Load it in blocks of a fixed size with tkl.load, in a loop.",
                    op.location,
                )
            reasons.setdefault(sym, Reason(sizes, op.location))
    return reasons


def can_materialize(program: Program) -> bool:
    """Whether each tile that must be materialised has a size that is known, and is small."""
    tiles = (x for _, values, _ in _static_tiles(program) for x in values)
    return all(_size_in_bytes(x.type) <= _SMALL_BYTES for x in tiles)


def _static_tiles(program: Program) -> Iterator[tuple[Op, list[Value], str]]:
    """The tiles that need a static shape, with the operation to blame and a description."""
    overwritten = dependence.overwritten_loads(program, is_eager)
    used = use_def.used_values(program.body)
    for op in program.body.walk():
        if isinstance(op.primitive, ops.Dot):
            yield op, [op[ops.Dot.left], op[ops.Dot.right]], "a tkl.dot operand"
        elif isinstance(op.primitive, ops.ArgSort):
            yield op, op.results, "the result of a sort"
        elif isinstance(op.primitive, ops.Loop):
            yield op, op.results, "a loop-carried value"
        elif isinstance(op.primitive, ops.If):
            yield op, op.results, "a value that a branch both loads and overwrites"
        elif op in overwritten or (isinstance(op.primitive, ops.Atomic) and op.result in used):
            yield op, op.results, "a load whose elements are overwritten before they are read"
    for value in _overgrown_tiles(program):
        assert value.op is not None
        yield value.op, [value], "a tile that a long chain of steps reads again and again"


# What is cheaper to materialise


def _with_loop_depth(region: Region, depth: int) -> Iterator[tuple[Op, int]]:
    for op in region.ops:
        if isinstance(op.primitive, ops.Control):
            for nested in op.regions:
                yield from _with_loop_depth(nested, depth + isinstance(op.primitive, ops.Loop))
        yield op, depth


def _repeated_values(order: list[tuple[Op, int]], chosen: set[Value]) -> set[Value]:
    """The values that would be computed more than once if all were lazy.

    Each use is labelled with the operation that fixes its nest and its indices. Uses with the same
    label share one computation. `_REPEATED` labels a use that computes the value again by itself.
    """
    depths = {result: depth for op, depth in order for result in op.results}
    labels: dict[Value, set[object]] = {}
    repeated = set()
    for op, depth in reversed(order):
        uses = set().union(*(labels.get(result, ()) for result in op.results))
        if len(uses) > 1 or _REPEATED in uses:
            repeated.update(op.results)
        is_inlined = isinstance(op.primitive, ops.Pointwise) and not is_eager(op)
        passes_on = is_inlined and uses and op.result not in repeated and op.result not in chosen
        label = uses.pop() if passes_on else op
        for operand in op.operands:
            is_again = depths.get(operand, depth) < depth or _rereads(op, operand)
            labels.setdefault(operand, set()).add(_REPEATED if is_again else label)
        inner = depth + isinstance(op.primitive, ops.Loop)
        for position, value in enumerate(x for region in op.regions for x in region.yields):
            is_again = depths.get(value, inner) < inner
            labels.setdefault(value, set()).add(_REPEATED if is_again else (op, position))
    return repeated


def _scalar_reads(program: Program) -> dict[Value, int]:
    """The tiles that are read an element at a time, each with the cost from which vectors pay."""
    every = list(program.body.walk())
    atomics = (op for op in every if isinstance(op.primitive, ops.Atomic))
    found = {x: _WORTH_VECTORIZING for op in atomics for x in op.operands}
    takes = (op for op in every if isinstance(op.primitive, ops.Take) and not op.result.shape)
    for tile, count in Counter(op[ops.Take.source] for op in takes).items():
        if count >= _MANY_SCALARS and 2 * count * tile.dtype.itemsize >= _size_in_bytes(tile.type):
            found[tile] = 1
    return found


def _rereads(op: Op, operand: Value) -> bool:
    """Whether an operation reads some element of its operand more than once."""
    if isinstance(op.primitive, ops.Take) and operand is op[ops.Take.source]:
        return op.primitive.is_indirect(op)
    if isinstance(op.primitive, ops.Access):
        shape = op.primitive.shape
    elif isinstance(op.primitive, ops.Pointwise | ops.Rearrange):
        shape = op.result.shape
    else:
        return False
    return sum(dim != 1 for dim in operand.shape) < sum(dim != 1 for dim in shape)


def _cost(op: Op) -> int:
    primitive = op.primitive
    if isinstance(primitive, ops.Elementwise):
        return FUNCTIONS[primitive.name].cost
    if isinstance(primitive, ops.Reducing | ops.Scan):
        return _WORTH_MATERIALIZING
    if isinstance(primitive, ops.Access) and primitive.is_indirect(op):
        return _GATHER_COST
    if isinstance(primitive, ops.Load) and (_is_scattered(primitive) or _is_transposed(primitive)):
        return _WORTH_MATERIALIZING
    return 0 if isinstance(primitive, ops.Rearrange | ops.Arange) else 1


def _is_scattered(load: ops.Load) -> bool:
    """Whether it reads a view along no dim that is contiguous, so that each element is a miss."""
    pairs = zip(load.ramps, load.buffer.strides or (), strict=False)
    strides = [stride for ramp, stride in pairs if ramp]
    return bool(strides) and not any(stride in (-1, 0, 1) for stride in strides)


def _is_transposed(load: ops.Load) -> bool:
    """Whether it gives the buffer's dims in another order, as when each lane reads its own row."""
    axes = [ramp.axis for ramp in load.ramps if ramp]
    return axes != sorted(axes)


# Code size


class _IndexPath(NamedTuple):
    """One way in which an element's index leads back to a source. Each is a copy of the source."""

    name: int = 0  # a number for the operations that it goes through, apart from shifts
    shifts: int = 0  # a sum of hashes, because shifts in any order end at the same element
    last_loop: Hashable = None  # the axes of the reduction or scan that it last went through


class _Growth(NamedTuple):
    """How much code it takes to inline a lazy tile."""

    paths: frozenset[_IndexPath] = frozenset([_IndexPath()])
    reindexing: frozenset[Op] = frozenset()  # the operations behind it that change the index
    loops: int = 0  # how many go over it, one after or inside another


def _overgrown_tiles(program: Program) -> list[Value]:
    """The tiles at which to stop inlining, so that the code does not grow exponentially.

    Inlining writes a tile's expression out again for each index at which it is read, and in each
    nest that reads it. Along a chain such as `x = x + x[order]` the copies double at every step.
    """
    order = list(program.body.walk())
    read = {x for op in order if is_eager(op) for x in op.operands}
    growths: dict[Value, _Growth] = {}
    names: dict[Hashable, int] = {}
    found = []
    for op in order:
        if is_eager(op):
            continue
        behind = [growths.get(x, _Growth()) for x in op.operands if x.shape]
        if isinstance(op.primitive, ops.Concatenate):  # each later piece is read at a shifted index
            behind[1:] = [_shifted(x, hash((n,))) for n, x in enumerate(behind[1:])]
        growth = _through(op, _joined(behind), names)
        for value in op.results:
            is_small = _size_in_bytes(value.type) <= _SMALL_BYTES
            slack = _SLACK_IF_SMALL if is_small else _SLACK_OTHERWISE
            linear = 2 * max(len(growth.reindexing), len(behind))  # paths that grow linearly
            if len(growth.paths) > slack + linear or growth.loops > slack:
                found.append(value)
            else:
                growths[value] = growth._replace(loops=growth.loops + (value in read))
    return found


def _joined(growths: list[_Growth]) -> _Growth:
    if len(growths) < 2:
        return growths[0] if growths else _Growth()
    paths, reindexing, loops = zip(*growths, strict=True)
    return _Growth(frozenset().union(*paths), frozenset().union(*reindexing), max(loops))


def _shifted(growth: _Growth, shift: int) -> _Growth:
    paths = frozenset(_IndexPath(x.name, x.shifts + shift) for x in growth.paths)
    return growth._replace(paths=paths)


def _through(op: Op, growth: _Growth, names: dict[Hashable, int]) -> _Growth:
    """The growth of an operation's result, given that of its operands."""

    def number(key: Hashable) -> int:
        return names.setdefault(key, len(names) + 1)

    def reindexed(path: _IndexPath, loop: Hashable = None) -> _IndexPath:
        return _IndexPath(number((path, op)), 0, loop)

    primitive, loops = op.primitive, growth.loops
    if isinstance(primitive, ops.Reducing | ops.Scan):
        loop: Hashable  # loops over the same axes share what the earlier one found
        if isinstance(primitive, ops.Reducing):
            loop, loops = primitive.axes, loops + _LOOPS_PER_FOLD
        else:
            loop, loops = (primitive.axis, primitive.reverse, "scan"), loops + 1
        paths = {x if x.last_loop == loop else reindexed(x, loop) for x in growth.paths}
    elif isinstance(primitive, ops.Access) and not primitive.is_indirect(op):
        if not op[primitive.source if isinstance(primitive, ops.Take) else ops.Load.pad].shape:
            return growth  # a plain load
        shift = hash((number((primitive.ramps, *op[primitive.starts])),))
        paths = set(_shifted(growth, shift).paths)
    elif isinstance(primitive, ops.Access | ops.Reshape | ops.Concatenate):
        paths = set(map(reindexed, growth.paths))
    elif isinstance(primitive, ops.Rearrange) and primitive.is_transpose:
        # A tile has only a few transposes, but after one a loop runs along other axes.
        return growth._replace(paths=frozenset(x._replace(last_loop=None) for x in growth.paths))
    else:
        return growth
    return _Growth(frozenset(paths), growth.reindexing | {op}, loops)
