"""A checked launch as flat data, and what it shares with launches of other sizes."""

from __future__ import annotations

import dataclasses
import functools
import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from shark_tk import limits
from shark_tk.compiler.analysis.dispatch_limits import operand_words
from shark_tk.compiler.passes.addressing import Addressing
from shark_tk.errors import DeviceError, LimitError, OutOfMemoryError
from shark_tk.ir.core import BufferRole, Scalar
from shark_tk.ir.dtypes import DType, Number
from shark_tk.ir.symbolic import Symbol
from shark_tk.jit import strides
from shark_tk.jit.arguments import ArgumentSpec, check_scalar
from shark_tk.jit.builds import Build
from shark_tk.jit.definition import Definition
from shark_tk.jit.shapes import ShapeFunction, SolvedShapes, compile_shapes
from shark_tk.lang.signature import Specialization
from shark_tk.lang.state.guards import Guards
from shark_tk.runtime.arrays.device_arrays import ArraySpec
from shark_tk.runtime.devices.device import CPU, Device
from shark_tk.runtime.layouts import ArrayLayout
from shark_tk.targets import Target

_NO_GUARDS = Guards()


# Neither kind of spec changes once a runner has it. Frozen classes would be slow to make.
@dataclass(slots=True)
class BufferSpec:
    """One buffer of a checked launch."""

    position: int  # among the buffers that the compiled code takes
    name: str
    role: BufferRole
    dtype: DType
    shape: tuple[int, ...]  # with its own batch dims
    batch_rank: int | None = None  # how many those are, or None if it is not declared with any
    strides: tuple[int, ...] | None = None  # in elements, if it is a view that is used in place

    def layout(self, address: int = 0) -> ArrayLayout:
        size = self.dtype.itemsize
        if self.strides is None:
            return ArrayLayout.dense(address, self.shape, size)
        return ArrayLayout(address, self.shape, tuple([x * size for x in self.strides]), size)

    def span(self) -> tuple[int, int]:
        """Where its binding starts, in bytes from its first element, and how long it is."""
        if self.strides is None:
            return 0, math.prod(self.shape) * self.dtype.itemsize
        return self.layout().span()

    def allocate(self, make: Callable[[tuple[int, ...], DType, bool], Any], zeroed: bool) -> Any:
        """An array for this buffer, from `make(shape, dtype, zeroed)`."""
        try:
            return make(self.shape, self.dtype, zeroed)
        except DeviceError:
            raise
        except (MemoryError, ValueError, OverflowError):
            raise OutOfMemoryError(
                f"`{self.name}`, of shape {self.shape}, does not fit in memory"
            ) from None


@dataclass(slots=True, eq=False)
class LaunchSpec:
    """A checked launch, as flat data.

    In the same launch context, it holds for every call whose arguments have these `arguments` as
    their specs, for as long as `guards` hold. Only addresses and scalars are then left to check.
    """

    family: LaunchFamily
    definition: Definition
    specialization: Specialization
    target: Target
    device: Device | None  # None for a target that is only compiled for

    arguments: tuple[ArgumentSpec, ...]  # one for each parameter that the caller passes
    values: dict[Symbol, int]  # of the constants and the workload
    grid: tuple[int, ...]
    batch: tuple[int, ...]
    programs: int  # in the grids of the whole batch

    buffers: tuple[BufferSpec, ...]  # all that are present, in the signature's order
    allocated: tuple[BufferSpec, ...]  # the temporaries and outputs that the launch allocates
    written: tuple[int, ...]  # positions in `buffers`
    mutated: tuple[int, ...]  # those of them that the caller passes
    scalars: tuple[Scalar, ...]  # the scalar parameters, without the symbols

    is_direct: bool  # whether every array can be used where it lies, unless it overlaps another
    is_all_host: bool
    has_views: bool
    # Whether the code takes only contiguous arrays that each have the whole batch, as in an export.
    is_dense: bool = False

    # These depend on the kernel's body, so `traced` fills them in.
    guards: Guards = _NO_GUARDS
    workload: tuple[int, ...] = ()  # the symbols' values, as the compiled code takes them
    overwritten: frozenset[int] = frozenset()  # the buffers whose old contents do not matter

    def on_copies(self) -> LaunchSpec:
        """The same launch, on contiguous copies of its views."""
        if not self.has_views:
            return self
        buffers = tuple(dataclasses.replace(x, strides=None) for x in self.buffers)
        return dataclasses.replace(self, buffers=buffers, is_direct=False, has_views=False)

    def as_dense(self) -> LaunchSpec:
        """The same launch, on copies in which broadcast batch dims are expanded too."""
        spec = self.on_copies()
        buffers = tuple(map(self._expanded, spec.buffers))
        is_direct = spec.is_direct and buffers == spec.buffers
        return dataclasses.replace(spec, buffers=buffers, is_direct=is_direct, is_dense=True)

    def _expanded(self, buffer: BufferSpec) -> BufferSpec:
        if buffer.batch_rank is None:
            return buffer
        shape = (*self.batch, *buffer.shape[buffer.batch_rank :])
        return dataclasses.replace(buffer, shape=shape, batch_rank=len(self.batch))

    def traced(self) -> tuple[LaunchSpec, Build]:
        """Completes the spec, or gives one on copies if no build can reach the arrays."""
        definition, given = self.definition, self.specialization
        if not (definition.can_compile or self.is_dense):
            return self.as_dense().traced()
        addressing, values = self._addressing()
        if addressing.strides and not self._has_room_for(len(values)):
            return (self.on_copies() if self.has_views else self.as_dense()).traced()
        build, guards = definition.build(given, self.values, self.target, addressing)
        values |= self.values
        self.guards, self.workload = guards, tuple([values[sym] for sym in build.workload])
        whole = build.wholly_written if self.programs else ()
        self.overwritten = frozenset([x.position for x in self.buffers if x.name in whole])
        return self, build

    def _addressing(self) -> tuple[Addressing, dict[Symbol, int]]:
        signature = self.definition.signature
        if self.is_dense or not (signature.batched or self.has_views):
            return strides.dense_addressing(signature.batched, math.prod(self.batch))
        return strides.choose_addressing(self.buffers, self.batch)

    def _has_room_for(self, symbols: int) -> bool:
        """Whether a dispatch can take this many more."""
        words = operand_words(len(self.specialization.workload) + symbols, self.scalars)
        return words <= self.target.operand_words

    def check_scalars(self, values: Sequence[Any]) -> list[Number]:
        pairs = zip(self.scalars, values, strict=True)
        return [check_scalar(scalar.name, value, scalar.dtype) for scalar, value in pairs]


class LaunchFamily:
    """The launches that pass the same checks of dtypes, ranks and flags, and differ in sizes."""

    is_resized = False  # whether it has had more than its first launch's sizes
    expected_repeats = 0  # how many more new sizes will be cached at their first launch

    def __init__(
        self,
        definition: Definition,
        specialization: Specialization,
        target: Target,
        device: Device | None,
        arrays: Mapping[str, ArraySpec],
    ) -> None:
        signature, buffers = definition.signature, specialization.buffers
        self._definition, self._specialization = definition, specialization
        self._target, self._device = target, device
        # For each buffer, its place among the passed parameters, or else among the allocated.
        places = {
            x.name: n
            for each in (signature.passed, signature.allocated)
            for n, x in enumerate(each)
        }
        self._buffers = [(n, x, places[x.name], x.name in arrays) for n, x in enumerate(buffers)]
        self._batched = {
            x.name: (places[x.name], len(arrays[x.name].shape) - len(x.shape))
            for x in buffers
            if x.name in signature.batched and x.name in arrays
        }
        # A host array is copied to any device but the CPU.
        self._in_place = {
            name for name, x in arrays.items() if (x.device or CPU) is (device or CPU)
        }
        self._written = tuple(n for n, x in enumerate(buffers) if x.is_written)
        self._mutated = tuple(n for n in self._written if buffers[n].name in arrays)
        self._mutated_names = [x.name for x in signature.mutated]
        self._scalars = tuple(x for x in specialization.scalars if x.binds is None)
        self._is_direct = all(array.is_direct for array in arrays.values())
        self._is_all_host = not any(array.device for array in arrays.values())

    def resized(self, arguments: Sequence[Any]) -> LaunchSpec | None:
        """The spec of another launch in the family. None if its sizes need the full checks."""
        try:
            solved = self._solve(arguments)
        except ArithmeticError:
            return None
        self.is_resized = True
        return self.spec(arguments, solved)

    @functools.cached_property
    def _solve(self) -> ShapeFunction:
        return compile_shapes(self._specialization)

    def spec(self, arguments: Sequence[Any], solved: SolvedShapes) -> LaunchSpec:
        """Raises if the batch dims do not fit together, or make too many programs."""
        (values, grid, sizes), batched = solved, self._definition.signature.batched
        batch: tuple[int, ...] = ()
        if self._batched:
            own = {x: tuple(arguments[n].shape)[:rank] for x, (n, rank) in self._batched.items()}
            batch = strides.broadcast_batch(own, self._mutated_names)
        if (programs := math.prod(grid + batch)) > limits.PROGRAMS:
            what = f"the grid {grid}" + f", for a batch of shape {batch}," * bool(batch)
            raise LimitError(f"{what} exceeds the limit of {limits.PROGRAMS} programs")
        buffers, allocated, has_views = [], [], False
        for position, x, place, is_passed in self._buffers:
            name, view = x.name, None
            if is_passed:
                shape = tuple(arguments[place].shape)
                if name in self._in_place and (view := arguments[place].strides):
                    has_views = True
            else:
                shape = batch + sizes[place] if name in batched else sizes[place]
            rank = len(shape) - len(x.shape) if name in batched else None
            buffers.append(BufferSpec(position, name, x.role, x.dtype, shape, rank, view))
            if not is_passed:
                allocated.append(buffers[-1])
        spec = LaunchSpec(
            self,
            self._definition,
            self._specialization,
            self._target,
            self._device,
            tuple(arguments),
            values,
            grid,
            batch,
            programs,
            tuple(buffers),
            tuple(allocated),
            self._written,
            self._mutated,
            self._scalars,
            self._is_direct,
            self._is_all_host,
            has_views,
        )
        # The launch on copies is also the one that refuses an output whose elements share memory.
        written = map(buffers.__getitem__, self._mutated) if has_views else ()
        if self._is_direct and not any(x.strides and x.layout().overlaps_itself() for x in written):
            return spec
        return spec.on_copies()
