"""A builder that runs each operation on NumPy as soon as the kernel makes it."""

from __future__ import annotations

import math
from collections.abc import Callable, Collection, Hashable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, TypeVar, cast
from weakref import WeakKeyDictionary

import numpy as np

from shark_tk import limits
from shark_tk.errors import LimitError, Location, warn_at
from shark_tk.ir import default_floats, dtypes, ops, symbolic
from shark_tk.ir.core import Op, Region, TileType, Value
from shark_tk.ir.dtypes import Array
from shark_tk.ir.symbolic import Dim, Symbol
from shark_tk.lang.debugger import padding, shadows
from shark_tk.lang.debugger.memory import Accessor, TrackedBuffer
from shark_tk.lang.debugger.padding import Taint
from shark_tk.lang.debugger.shadows import F64Shadow, Lookahead, OverflowShadow
from shark_tk.lang.signature import Specialization
from shark_tk.lang.tracing.builder import Scope, TraceBuilder, unstepped

Result = TypeVar("Result")


@dataclass
class LaunchState:
    """What all the programs of one launch share."""

    specialization: Specialization
    workload: Mapping[Symbol, int]
    buffers: Mapping[str, TrackedBuffer]
    scalars: Mapping[str, Array]
    lookahead: Lookahead
    audit: Callable[[], Collection[Hashable]]  # see `TraceBuilder.audit`
    dry_runs: dict[Hashable, Any] = field(default_factory=dict)  # the result at each site
    warned: set[tuple[str, Location | None]] = field(default_factory=set)

    def warn(self, message: str, location: Location | None) -> None:
        """Warn once for each source line, however many programs get there."""
        if (message, location) not in self.warned:
            self.warned.add((message, location))
            warn_at(message, location)


@dataclass
class _Datum:
    """All that the debugger knows of a value."""

    array: Array
    taint: Taint | None = None
    f64: F64Shadow | None = None
    overflow: OverflowShadow | None = None
    origin: Location | None = None  # for a value that has been cut off from its operation


class Executor(TraceBuilder):
    """Runs one program. It is also the `Environment` of the operations that it evaluates."""

    is_running = True

    def __init__(self, launch: LaunchState, number: int, position: Sequence[int]) -> None:
        given = launch.specialization
        super().__init__(given.grid, given.constants, launch.workload)
        self._launch, self._number, self._position = launch, number, position
        self._symbols = dict(launch.workload)
        self._data: WeakKeyDictionary[Value, _Datum] = WeakKeyDictionary()

    def size(self, dim: Dim) -> int:
        return int(symbolic.evaluate(dim, self._symbols, in_kernel=True))

    def program_id(self, axis: int) -> int:
        return self._position[axis]

    def argument(self, name: str) -> Array:
        return self._launch.scalars[name]

    def array_of(self, value: Value) -> Array | None:
        datum = self._data.get(value)
        return datum.array if datum and self.is_running else None

    def origin_of(self, value: Value) -> Location | None:
        datum = self._data.get(value)
        return (datum and datum.origin) or super().origin_of(value)

    def audit(self) -> Collection[Hashable]:
        return self._launch.audit()

    def value_of(self, dim: Dim) -> int | None:
        known = symbolic.substitute(dim, self.constants | self._symbols)
        return known if isinstance(known, int) else None

    def copy_of(self, value: Value) -> Value:
        """The same elements with no history, as a region's argument or result has."""
        copy, datum = Value(value.type), self._data[value]
        f64 = datum.f64 and datum.f64._replace(is_carried=True)
        self._data[copy] = _Datum(datum.array, datum.taint, f64, datum.overflow)
        return copy

    def has_shadow(self, value: Value) -> bool:
        """Whether it is computed from a Python int that took a narrow dtype."""
        return value in self._data and self._data[value].overflow is not None

    def carry_python_int(self, value: Value, subject: str) -> Value:
        """The next value of a variable that began as a Python int. Warns if it has overflowed."""
        datum = self._data[value]
        if (shadow := datum.overflow) and shadow.overflow:
            self._launch.warn(
                f"{subject} began as a Python int, took the dtype {value.dtype} from what it met, "
                "and has overflowed it. Start it as a tile of the dtype that you mean, as in "
                f"`tkl.constant((), tkl.{'f32' if value.dtype.is_float else 'i64'}, 0)`.",
                shadow.overflow,
            )
        copy = self.copy_of(value)
        self._data[copy].overflow = shadows.start_overflow_shadow(datum.array, copy.dtype) or shadow
        return copy

    def index_value(self, number: int) -> Value:
        value = Value(ops.INDEX)
        self._data[value] = _Datum(np.array(number, np.int64))
        return value

    def dry_run(self, site: Hashable, trace: Callable[[], Result]) -> Result | None:
        """Trace some code without running it, once per launch. None if it cannot be traced."""
        dry_runs = self._launch.dry_runs
        if site not in dry_runs:
            self.is_dry_run = True
            pending, self.after_iteration = self.after_iteration, []
            try:
                with unstepped(), self.recording(), self.inside(Scope()):
                    dry_runs[site] = trace()
            except Exception:  # a real mistake is raised again when the code runs
                dry_runs[site] = None
            finally:
                self.is_dry_run, self.after_iteration = False, pending
        return cast("Result | None", dry_runs[site])

    def note_mean(self, total: Value, terms: Value, axes: tuple[int, ...]) -> None:
        if self.is_running and (taint := self._data[terms].taint):
            levels = padding.of_lines(taint.levels, axes, True)
            self._data[total].taint = padding.combine([taint], levels, Location.of_caller())

    def execute(self, op: Op) -> list[Value]:
        """Runs an operation that is not control flow, as it is."""
        self._record(op)
        return op.results

    def _record(self, op: Op) -> None:
        if not self.is_running:
            super()._record(op)
            return
        data = [self._data[operand] for operand in op.operands]
        arrays, taints = [x.array for x in data], [x.taint for x in data]
        primitive = op.primitive
        self._check_size(op)
        if isinstance(primitive, ops.Define):
            self._symbols[primitive.symbol] = int(primitive.value.of(arrays))
        elif isinstance(primitive, ops.BufferAccess):
            self._access(op, primitive, arrays, taints)
        elif isinstance(primitive, ops.Scan):
            taint = padding.of_scan(primitive, taints, arrays, op.location)
            scanned = self._scan(primitive, op.regions[0], arrays)
            for value, array in zip(op.results, scanned, strict=True):
                self._data[value] = _Datum(array, taint)
            self._scan_in_f64(op, primitive)
        else:
            lookahead, f64s = self._launch.lookahead, [x.f64 for x in data]
            array, f64 = shadows.evaluate_with_f64(op, self, arrays, f64s, lookahead)
            overflow = shadows.follow_overflow(op, self, arrays, [x.overflow for x in data], array)
            taint = padding.propagate(op, self, arrays, taints, array)
            self._data[op.result] = _Datum(array, taint, f64, overflow)
        if any(value.shape for value in (*op.operands, *op.results)):
            for value in op.results:
                self._data[value].origin = op.location
                value.op = None  # so that an array is freed as soon as no tile refers to it

    def _check_size(self, op: Op) -> None:
        shapes = [value.shape for value in op.results]
        for shape in [op.primitive.shape] if isinstance(op.primitive, ops.BufferAccess) else shapes:
            sizes = tuple(map(self.size, shape))
            if math.prod(sizes) > limits.DEBUG_TILE_ELEMENTS:
                raise LimitError(
                    f"the debugger holds every tile in memory, and one of shape {sizes} exceeds "
                    f"its limit of {limits.DEBUG_TILE_ELEMENTS:,} elements. Use smaller tiles."
                )

    def _access(
        self, op: Op, access: ops.BufferAccess, arrays: list[Array], taints: list[Taint | None]
    ) -> None:
        buffer = self._launch.buffers[access.buffer.name]
        positions, inside = access.locate(self, arrays, buffer.array.shape)
        active = np.asarray(inside & access.mask.of(arrays))
        data = access.pad if isinstance(access, ops.Load) else ops.BufferWrite.value
        values = np.array(np.broadcast_to(data.of(arrays), active.shape))
        who = Accessor(self._number, op.location)
        if isinstance(access, ops.Load):
            values[active] = buffer.load(positions[active], who)
            self._data[op.result] = _Datum(values, padding.of_load(op, access, taints, active))
            return
        for message, location in padding.write_warnings(op, access, taints, inside, active):
            self._launch.warn(message, location)
        if isinstance(access, ops.Atomic):
            old = np.zeros_like(values)
            expected = None
            if isinstance(access, ops.CompareAndSwap):
                expected = np.broadcast_to(access.expected.of(arrays), active.shape)[active]
            changes = access.combine, positions[active], values[active]
            old[active] = buffer.update(*changes, expected, who)
            self._data[op.result] = _Datum(old)
        else:
            buffer.store(positions[active], values[active], who)

    def _scan(self, scan: ops.Scan, combine: Region, arrays: list[Array]) -> list[Array]:
        """A Hillis-Steele scan: each step doubles the distance that every element has combined."""
        order = slice(None, None, -1 if scan.reverse else 1)
        results = [array.copy() for array in arrays]
        lines = [np.moveaxis(result, scan.axis, 0)[order] for result in results]
        distance = 1
        while distance < len(lines[0]):
            pairs = [x[:-distance].copy() for x in lines] + [x[distance:].copy() for x in lines]
            combined = self._interpret(combine, dict(zip(combine.arguments, pairs, strict=True)))
            for line, values in zip(lines, combined, strict=True):
                line[distance:] = values
            distance *= 2
        return results

    def _scan_in_f64(self, op: Op, scan: ops.Scan) -> None:
        """Scans again with the default floats in f64, for their shadows and the f64 results."""
        known = {x: f64 for x in op.inputs() if x in self._data and (f64 := self._data[x].f64)}
        if not known and not default_floats.is_f64_scan(op):
            return
        values = {x: Value(TileType(x.shape, dtypes.f64)) for x in known}
        self._data.update((values[x], _Datum(shadow.array)) for x, shadow in known.items())
        wide = default_floats.widened_scan(op, values)
        arrays = self._scan(scan, wide.regions[0], [self._data[x].array for x in wide.operands])
        is_carried = any(shadow.is_carried for shadow in known.values())
        for result, other, array in zip(op.results, wide.results, arrays, strict=True):
            if result.dtype is dtypes.f64:
                self._data[result].array = array
            elif other.dtype is dtypes.f64:
                self._data[result].f64 = F64Shadow(array, is_carried)

    def _interpret(self, region: Region, known: dict[Value, Array]) -> list[Array]:
        """Run a region of scalar arithmetic on whole arrays."""

        def fetch(values: Sequence[Value]) -> list[Array]:
            return [known[x] if x in known else self._data[x].array for x in values]

        for op in region.ops:
            operands = fetch(op.operands)
            if op.regions:
                chosen, other = (self._interpret(arm, known) for arm in op.regions)
                condition = ops.If.condition.of(operands)
                results = [np.where(condition, a, b) for a, b in zip(chosen, other, strict=True)]
            else:
                results = [op.primitive.evaluate(self, *operands)]
            known.update(zip(op.results, results, strict=True))
        return fetch(region.yields)
