"""The CPU's schedule, which says how each statement of the loop IR runs, and its text form.

A new transform adds a record here, the rule that chooses it to a `schedule_` module, and the code
that follows it to an `emit_` module. The printer at the end of this file puts it in the dump.
"""

from __future__ import annotations

import enum
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Literal, NamedTuple, TypeAlias, assert_never

from shark_tk.compiler.codegen.common.scheduling import Leaf, LoopRange, LoopVersion, leaves_of
from shark_tk.compiler.codegen.cpu.layout import ScratchLayout
from shark_tk.compiler.codegen.cpu.narrow_products import DotForm
from shark_tk.compiler.dump import on_line
from shark_tk.compiler.loop_ir.nodes import (
    ArrayBinding,
    Axis,
    Element,
    Fold,
    InlineScan,
    Memory,
    Node,
    Slot,
    Var,
)
from shark_tk.compiler.loop_ir.printer import LoopIrPrinter
from shark_tk.compiler.loop_ir.statements import Contraction, ForLoop, LoopProgram, Nest


class CpuSchedule(NamedTuple):
    """All that the emitter needs to know of one program."""

    loop_ir: LoopProgram
    layout: ScratchLayout
    grid: GridSchedule
    statements: Mapping[Leaf, StatementSchedule]
    versions: Mapping[ForLoop, LoopVersion]
    private_copies: Mapping[ArrayBinding, PrivateCopy]
    operand_caches: Mapping[Slot, OperandCache]
    streamed: Mapping[Memory, Node]  # the outputs that bypass the cache, if their conditions hold
    notes: Sequence[str]  # what the passes before it have done, for the dump


class GridSchedule(NamedTuple):
    """The flattened grid is cut into chunks of consecutive programs. A workgroup runs one chunk."""

    order: Sequence[int]  # the grid's axes, the fastest first
    programs: Node  # in the whole grid
    chunk: Node  # the programs in one chunk
    max_chunks: int
    spacing: int  # only one workgroup in this many has a chunk, and the others do nothing


class PrivateCopy(NamedTuple):
    """Where a thread collects its atomic updates of a buffer, if the buffer fits."""

    slot: Slot
    reduction: str
    updates: int  # a guess at how many one program makes


# Nests


class NestSchedule(NamedTuple):
    """A nest that runs as one loop for each axis."""

    nest: Nest
    limits: Mapping[Axis, Node]  # the axes that bounds inference has cut short
    preconditions: Sequence[Node]  # the whole nest is skipped unless these hold
    prefetches: Sequence[RowPrefetch]
    prefetch_condition: Node
    body: LoopBody
    short_form: tuple[Node, LoopBody] | None  # a condition under which other loops run instead


class LoopBody(NamedTuple):
    """One level of a nest. The innermost has no loop, and runs the nest's steps."""

    roots: Sequence[Node]  # what the innermost level computes, from which this one hoists
    folds: Mapping[Fold, AxisLoop]  # those that can first be computed at this level
    loop: AxisLoop | None


class CountedLoop(NamedTuple):
    """A plain loop, or one of the two parts of a `VectorLoop`."""

    axis: Axis
    lanes: int  # of the accumulators, or 0 for scalars
    bounds: LoopRange
    body: LoopBody


class VectorLoop(NamedTuple):
    """The axis along the lanes, partitioned into a main loop and a remainder loop.

    The main loop has no masks. It is unrolled by taking vectors that are several registers wide,
    which LLVM splits. The remainder loop is masked, and covers what lies on both sides of the main
    loop: when its counter reaches `main_start`, it jumps over `main_length` elements.

    If it `overlaps`, the main loop's last step is moved back to end where the guards do, and so
    repeats some stores. Its vectors and the remainder's may then start at any element.
    """

    axis: Axis
    lanes: int
    main: CountedLoop | None
    remainder: CountedLoop
    main_start: Node
    main_length: Node
    proved: frozenset[Node]  # the guards that hold throughout the main loop
    overlaps: bool
    total_lanes: int  # of the main loop's totals. Wider terms are first combined down to this.
    versioned_on: Node | None  # the main loop is emitted for each value of this condition
    prefetching_step: int  # of the version in which it holds
    streams_if: Sequence[Node]  # the main loop is emitted once more, for when any of these holds


class ScanLoop(NamedTuple):
    """A loop that goes in order, and carries the running value of each of its scans."""

    axis: Axis
    lanes: int  # of the accumulators
    is_vectorized: bool  # whether this is the axis along the lanes
    scans: Sequence[InlineScan]
    body: LoopBody


AxisLoop: TypeAlias = CountedLoop | VectorLoop | ScanLoop


class RowPrefetch(NamedTuple):
    """Prefetches what `element` will be once `counter` has grown by `distance`."""

    element: Element
    counter: Var | Axis
    distance: int


class InBoundsRange(NamedTuple):
    """The part of an axis in which some guards are known to hold."""

    start: Node
    stop: Node
    guards: frozenset[Node]


class TiledAxis(NamedTuple):
    """One axis of a matrix that is covered with micro-tiles. Only those at an edge are guarded."""

    axis: Axis
    stop: Node
    step: int  # a power of two, which divides the extent
    in_bounds: InBoundsRange


class TransposeSchedule(NamedTuple):
    """A nest that loads square micro-tiles and transposes them in registers, to avoid gathers."""

    nest: Nest
    reads: Sequence[Node]  # those to transpose
    outer: TiledAxis  # the reads are contiguous along this axis
    inner: TiledAxis  # and the store along this one


# Products


class OperandSource(NamedTuple):
    """A nest that fills an operand from arrays, for one product alone.

    The product takes the nest over. It packs the operand when it needs it, or reads it in place.
    """

    nest: Nest
    value: Node  # one element of the operand
    axis: Axis  # the left operand's rows, or the right one's columns
    depth: Axis


class MatrixPrefetch(NamedTuple):
    """Prefetches some rows of an array that an operand comes from, or that the result goes to."""

    source: OperandSource | None  # None for the result
    element: Element
    across: Axis  # it counts the rows
    along: Axis  # the direction of a row
    rows: range  # counted from the product's current position
    offsets: Sequence[int]  # the elements to touch in each row
    # For an operand of words: the axis over their parts, and those that have rows of their own.
    part: Axis | None = None
    parts: range = range(1)

    @property
    def is_write(self) -> bool:
        """The result's lines are fetched for writing, or each store would have to claim its line.

        The core that computes the next block often has a copy, from its hardware's prefetcher.
        """
        return self.source is None


class OperandCache(NamedTuple):
    """Where a thread keeps an operand, as each of a loop's first iterations has packed it."""

    key: Sequence[Var]  # the operand depends on nothing else that varies in a launch
    loop: ForLoop | None
    entries: int
    users: Node  # how many consecutive programs need the same operands


class InPlaceOperand(NamedTuple):
    """An operand that is an array's own rows, wherever both of these ranges hold it."""

    element: Element
    rows: InBoundsRange
    depth: InBoundsRange


class StripPacking(NamedTuple):
    """The broadcast operand is packed one micro-tile's rows at a time, at the top of its slot."""

    source: OperandSource
    row: Var  # which row of the strip `nest` fills
    nest: NestSchedule
    in_place: InPlaceOperand | None  # a strip that lies wholly in this needs no packing


class Epilogue(NamedTuple):
    """The nest that stores a product's result. The last product runs it on each finished strip."""

    nest: Nest
    row: NestSchedule  # for one row of it


class Fill(NamedTuple):
    """The nest that sets a result to a constant, before the loop that accumulates in it.

    A register-blocked GEMM starts from the value instead. The nest runs only if none does.
    """

    nest: Nest
    value: Node


class BlockedGemm(NamedTuple):
    """A micro-tile of the result stays in registers along the whole depth."""

    rows: int  # of the micro-tile
    vectors: int  # in each of its rows
    unrolling: int  # of a whole micro-tile's loop along the depth
    prologue: Sequence[NestSchedule | TransposeSchedule]  # packs operands and fills the result
    strip: StripPacking | None
    start: Node  # the accumulators' first value
    live: Sequence[Node]  # the row and column from which a micro-tile adds only zeros
    prefetches: Sequence[MatrixPrefetch]
    prefetch_interval: int | None  # of an outer loop for those. With None they are in the inner.
    loop: ForLoop | None  # the innermost one around the product
    fill: Fill | None
    epilogue: Epilogue | None


class SkinnyGemm(NamedTuple):
    """A form for at most `limit` rows (`dim` 0) or columns (1). It reads `large` in place.

    Such a product is bound by reading its large operand, so packing that would double its cost.
    """

    method: Literal["outer products", "inner products"]
    dim: int
    limit: int
    rows: int  # of the small operand in one step: always 1 for outer products
    prologue: Sequence[NestSchedule | TransposeSchedule]
    large: OperandSource
    outer: TiledAxis
    inner: TiledAxis  # the large operand's array is contiguous along this axis
    prefetches: Sequence[MatrixPrefetch]


class ProductSchedule(NamedTuple):
    """A product in the micro-kernel's terms: rows are broadcast, and columns lie along the lanes.

    Each pair is for the rows and then the columns. If the layout is transposed, those are the loop
    IR's columns and rows.
    """

    product: Contraction
    axes: Sequence[Axis]
    stops: Sequence[Node]  # how much of the result anything reads
    sources: Sequence[OperandSource | None]  # None for an operand that is in scratch already
    forms: Sequence[SkinnyGemm | BlockedGemm]  # the first that suits `stops` runs, or else the last
    dot: DotForm | None  # None means multiply-adds

    @property
    def fused_nests(self) -> list[Nest]:
        """Those whose work the register-blocked GEMM does, whenever it runs."""
        last = self.forms[-1]
        parts = (last.fill, last.epilogue) if isinstance(last, BlockedGemm) else ()
        return [part.nest for part in parts if part]


class Omitted(enum.Enum):
    """Why a nest is not emitted where it stands."""

    OPERAND_SOURCE = "left to its product"
    PADDING_CHECK = "dropped, as the padding that it checks is never stored"


StatementSchedule: TypeAlias = NestSchedule | TransposeSchedule | ProductSchedule | Omitted


def print_schedule(schedule: CpuSchedule) -> str:
    """The text for a dump. It names axes and slots as the loop IR's own text does."""
    return "".join(f"{line}\n" for line in _SchedulePrinter(schedule).lines())


class _SchedulePrinter:
    def __init__(self, schedule: CpuSchedule) -> None:
        self._schedule, self._layout = schedule, schedule.layout
        self._name = LoopIrPrinter(schedule.loop_ir).name

    def lines(self) -> Iterator[str]:
        loop_ir, layout, grid, statements, versions, private_copies, caches, streamed, notes = (
            self._schedule
        )
        yield f"schedule {loop_ir.program.name} for {layout.target.name}"
        order = ", ".join(self._name(loop_ir.program_ids[axis]) for axis in grid.order)
        spacing = f", {grid.spacing} workgroups apart" * (grid.spacing > 1)
        yield f"grid: {order} (fastest first), in at most {grid.max_chunks} chunks{spacing}"
        yield from notes
        for loop, version in versions.items():
            yield f"loop{on_line(loop.location)}: {len(version.proved)} guards tested before it"
        for array in private_copies:
            yield f"atomics on {self._name(array)}: in a copy for each thread"
        for slot, cache in caches.items():
            key = ", ".join(map(self._name, cache.key))
            yield f"operand {self._name(slot)}: {cache.entries} kept for later programs, by ({key})"
        for output in streamed:
            yield f"stores to {self._name(output)}: streamed, if the cache cannot keep them"
        yield f"scratch: {layout.scratch_bytes} bytes"
        for slot, offset in layout.offsets.items():
            place = f"{slot.dtype}{list(slot.capacity)} at {offset}, strides {layout.strides(slot)}"
            panels = f", in panels of {layout.panels[slot].width}" if slot in layout.panels else ""
            yield f"  {self._name(slot)}: {place}{panels}"
        for statement in leaves_of(loop_ir):
            yield from self._statement(statement, statements[statement])

    def _statement(self, statement: Leaf, schedule: StatementSchedule) -> Iterator[str]:
        targets = (x.memory if isinstance(x, Element) else x for x in statement.targets())
        line = on_line(statement.location)
        heading = f"{', '.join(map(self._name, targets))}{line}"
        match schedule:
            case Omitted():
                yield f"nest {heading}: {schedule.value}"
            case TransposeSchedule(outer=outer, inner=inner):
                yield f"nest {heading}: transposed in registers, {outer.step}x{inner.step}"
            case NestSchedule():
                is_collapsed = len(schedule.nest.axes) < len(statement.axes)
                yield f"nest {heading}{': two axes collapsed' * is_collapsed}"
                yield from _indented(self._nest(schedule))
            case ProductSchedule():
                yield f"product {heading}{': runs transposed' * self._layout.is_transposed}"
                yield from _indented(self._product(schedule))
            case _:
                assert_never(schedule)

    def _nest(self, schedule: NestSchedule) -> Iterator[str]:
        yield from self._limits(schedule.limits)
        for element, counter, distance in schedule.prefetches:
            yield f"prefetch {self._name(element.memory)} at {self._name(counter)} + {distance}"
        if schedule.short_form:
            yield "if an axis is short"
            yield from _indented(self._body(schedule.short_form[1]))
        yield from self._body(schedule.body)

    def _limits(self, axes: Iterable[Axis]) -> Iterator[str]:
        if names := ", ".join(map(self._name, axes)):
            yield f"only as far as is stored: {names}"

    def _body(self, body: LoopBody) -> Iterator[str]:
        for fold, loop in body.folds.items():
            yield f"fold {self._name(fold)}: {fold.monoid.name}"
            yield from _indented(self._loop(loop))
        if body.loop:
            yield from self._loop(body.loop)

    def _loop(self, loop: AxisLoop) -> Iterator[str]:
        heading = f"for {self._name(loop.axis)}"
        match loop:
            case CountedLoop():
                yield from self._counted_loop(heading, loop)
            case ScanLoop():
                yield f"{heading}: scan{f', {loop.lanes} lanes' * loop.is_vectorized}"
                yield from _indented(self._body(loop.body))
            case VectorLoop(main=main):
                yield f"{heading}: {loop.lanes} lanes"
                if main:
                    unrolling, dropped = main.lanes // loop.lanes, len(loop.proved)
                    heading = f"main loop: unrolling {unrolling}, guards dropped {dropped}"
                    heading += ", last step overlaps" * loop.overlaps
                    heading += ", with and without prefetches" * bool(loop.versioned_on)
                    if loop.prefetching_step < main.lanes:
                        heading += f" (then unrolling {loop.prefetching_step // loop.lanes})"
                    yield from _indented(self._counted_loop(heading, main))
                yield from _indented(self._counted_loop("remainder loop", loop.remainder))
            case _:
                assert_never(loop)

    def _counted_loop(self, heading: str, loop: CountedLoop) -> Iterator[str]:
        if not loop.bounds.is_known_at_most(0):
            block = loop.bounds.sum_block
            yield heading + f", summed in blocks of {block}" * bool(block)
            yield from _indented(self._body(loop.body))

    def _product(self, schedule: ProductSchedule) -> Iterator[str]:
        lanes = self._layout.lanes(schedule.product.left.dtype)
        stops = zip(schedule.axes, schedule.stops, strict=True)
        yield from self._limits(axis for axis, stop in stops if stop is not axis.extent)
        if dot := schedule.dot:
            yield f"by {dot.instruction.intrinsic}{', with signs flipped' * dot.is_flipped}"
        for form in schedule.forms:
            nests = list(form.prologue)
            if isinstance(form, BlockedGemm):
                nests += [form.strip.nest] if form.strip else []
                yield f"register-blocked GEMM: micro-tile {form.rows}x{form.vectors * lanes}"
            else:
                test = f", if {self._name(schedule.axes[form.dim])} stops by {form.limit}"
                tile = f"micro-tile {form.outer.step}x{form.inner.step}"
                yield f"skinny GEMM: {form.method}, {tile}{test * (form is not schedule.forms[-1])}"
            operands = self._layout.operands(schedule.product)
            for slot, source in zip(operands, schedule.sources, strict=True):
                prefetched = ", prefetched" * any(x.source is source for x in form.prefetches)
                yield f"  operand {self._name(slot)}: {_loading(form, source)}{prefetched}"
            if isinstance(form, BlockedGemm) and form.fill:
                yield "  result: starts in registers"
            if isinstance(form, BlockedGemm) and form.epilogue:
                yield "  result: stored a strip at a time"
            for nest in nests:
                yield from _indented(self._statement(nest.nest, nest))


def _loading(form: SkinnyGemm | BlockedGemm, source: OperandSource | None) -> str:
    if source is None:
        return "in scratch"
    if isinstance(form, SkinnyGemm):
        return "read in place" if source is form.large else "packed"
    if not (form.strip and source is form.strip.source):
        return "packed"
    return "read in place or " * bool(form.strip.in_place) + "packed a strip at a time"


def _indented(lines: Iterable[str]) -> Iterator[str]:
    return (f"  {line}" for line in lines)
