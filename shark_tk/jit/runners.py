"""The ways to run a checked launch: compiled, on the CPU or a device, and in the debugger."""

from __future__ import annotations

import functools
import math
import operator
import struct
from collections.abc import Callable, Sequence
from functools import partial
from typing import TYPE_CHECKING, Any

import numpy as np

from shark_tk.compiler.analysis.dispatch_limits import operand_words
from shark_tk.errors import LimitError
from shark_tk.ir import dtypes
from shark_tk.ir.dtypes import Array, Number
from shark_tk.jit.arguments import encode_scalar, pack_scalar
from shark_tk.jit.spec import LaunchSpec
from shark_tk.lang.tracing.tracer import Tracer
from shark_tk.native import launches
from shark_tk.native.launches import NativeDispatch
from shark_tk.runtime.arrays import device_arrays
from shark_tk.runtime.arrays.adapter import NUMPY, Argument
from shark_tk.runtime.devices.backends.cuda import Cuda
from shark_tk.runtime.devices.device import CPU
from shark_tk.runtime.devices.timelines import Timeline
from shark_tk.runtime.launch import staging
from shark_tk.runtime.launch.cuda import CudaDispatch
from shark_tk.runtime.layouts import address_of

if TYPE_CHECKING:
    from shark_tk.compiler.toolchain.remote import RemoteCompiler
    from shark_tk.runtime.launch.executable import DeviceDispatch, Dispatch

# A function that runs the kernel on scratch copies, and one that restores the copy at a position.
ScratchRun = tuple[Callable[[], object], Callable[[int], object]]
# One launch's arrays, their addresses, its scalars and its stream. A plain tuple is quick to make.
Call = tuple[list[Argument], list[int], list[Number], Timeline | None]


class Runner:
    """Runs the launches that share one spec. A launcher keeps it for as long as it is current."""

    direct_runs = 0  # the launches that the native launcher could have made
    repeats = 0  # the keys that the native launcher has for it

    def __init__(self, spec: LaunchSpec) -> None:
        self.spec = spec
        self.is_current = spec.guards.is_current
        self._names = [buffer.name for buffer in spec.buffers]

    def load(self, remote: RemoteCompiler | None = None) -> None:
        """Compiles now, and not in the first run. Raises LimitError if the kernel is too large."""

    def temporary(
        self, first: Argument, shape: tuple[int, ...], dtype: dtypes.DType, zeroed: bool
    ) -> Any:
        """`first` is the launch's first array."""
        return NUMPY.allocate(shape, dtype, zeroed=zeroed)

    def run(self, call: Call) -> bool:
        """Runs one launch, or returns False. The call has an array for every buffer."""
        raise NotImplementedError

    def _operands(self, arrays: Sequence[Argument]) -> staging.Operands:
        return staging.Operands(self._names, arrays, self.spec.written)


class CompiledRunner(Runner):
    """A runner that has a build. Making one traces the kernel, unless a trace is cached."""

    def __init__(self, spec: LaunchSpec) -> None:
        spec, self.build = spec.traced()
        super().__init__(spec)
        self._dtypes = [scalar.dtype for scalar in spec.scalars]
        self._has_effect = bool(spec.programs and spec.written)

    @functools.cached_property
    def on_copies(self) -> CompiledRunner:
        """The runner for a launch whose views turn out to need copying."""
        return type(self)(self.spec.on_copies())

    @functools.cached_property
    def dense(self) -> DryRunner:
        """Test dispatch IR is this runner's, since its tensors have no strides."""
        return DryRunner(self.spec)

    def load(self, remote: RemoteCompiler | None = None) -> None:
        self.build.executable(remote)

    def encoded(self, scalars: Sequence[Number]) -> list[Number]:
        return list(map(encode_scalar, scalars, self._dtypes))

    def on_scratch(self, starts: Sequence[Array], scalars: Sequence[Number]) -> ScratchRun:
        """Copies these host arrays to where the launch would run, for timing it on no stream."""
        raise NotImplementedError

    def _operands(self, arrays: Sequence[Argument]) -> staging.Operands:
        """In a dense launch, each broadcast array becomes a view of its whole batch on the host."""
        if self.spec.is_dense and not self.spec.is_direct:
            arrays = [
                (np.broadcast_to(adapter.view(array), x.shape), NUMPY)
                if x.batch_rank and adapter.inspect(x.name, array)[0][1] != x.shape
                else (array, adapter)
                for x, (array, adapter) in zip(self.spec.buffers, arrays, strict=True)
            ]
        return super()._operands(arrays)


class AddressingRunner(CompiledRunner):
    """A runner that passes the code its arrays' addresses, as the native launcher can."""

    def __init__(self, spec: LaunchSpec) -> None:
        super().__init__(spec)
        spans = [buffer.span() for buffer in self.spec.buffers]
        self.offsets, self.sizes = [x for x, _ in spans], [x for _, x in spans]
        # What the launch allocates overlaps nothing.
        self.overlap_tests = staging.overlap_tests(self.sizes, spec.mutated) if spec.mutated else []
        self.workload = struct.pack(f"{len(self.spec.workload)}q", *self.spec.workload)

    def _constants(self, scalars: Sequence[Number]) -> bytes:
        return b"".join([self.workload, *map(pack_scalar, scalars, self._dtypes)])

    def _any_overlap(self, firsts: list[int], addresses: list[int]) -> bool:
        """`firsts` has each array's first element, and `addresses` the start of its binding."""
        for first, second, low, high, safe in self.overlap_tests:
            distance = addresses[first] - addresses[second]
            if low < distance < high and distance not in safe:
                one, other = (self.spec.buffers[n].layout(firsts[n]) for n in (first, second))
                if not self.spec.has_views or one.overlaps(other):
                    return True
                safe.append(distance)
        return False


class CpuRunner(AddressingRunner):
    """Runs on the CPU through IREE's VM. Direct arrays are used in place."""

    _dispatch: Dispatch | None = None

    def run(self, call: Call) -> bool:
        arrays, firsts, scalars, timeline = call
        spec, addresses = self.spec, list(map(operator.add, firsts, self.offsets))
        if not spec.is_direct or self._any_overlap(firsts, addresses):
            if spec.has_views:
                return self.on_copies.run(call)
            with staging.on_host(self._operands(arrays), timeline) as staged:
                self._run_now(list(map(address_of, staged)), scalars)
        elif timeline is None and spec.is_all_host:
            self._run_now(addresses, scalars)
            self.direct_runs += 1
        elif not self._has_effect:
            self.load()
        elif timeline is None:
            operands = self._operands(arrays)
            operands.wait(operands.residents(), None)
            self._run_now(addresses, scalars)
        else:
            operands = self._operands(arrays)
            submit = partial(self._vm_dispatch().enqueue, addresses, self.encoded(scalars))
            operands.enqueue(submit, operands.residents(), timeline)
        return True

    def on_scratch(self, starts: Sequence[Array], scalars: Sequence[Number]) -> ScratchRun:
        self.load()
        arrays = [x.copy() if n in self.spec.written else x for n, x in enumerate(starts)]
        run = partial(self._run_now, list(map(address_of, arrays)), scalars)
        return run, lambda n: np.copyto(arrays[n], starts[n])

    def _run_now(self, addresses: list[int], scalars: Sequence[Number]) -> None:
        (self._dispatch or self._vm_dispatch()).run(addresses, scalars and self.encoded(scalars))

    def _vm_dispatch(self) -> Dispatch:
        if self._dispatch is None:
            spec, executable = self.spec, self.build.executable()
            from shark_tk.runtime.launch.executable import Dispatch  # once IREE's runtime is loaded

            self._dispatch = Dispatch(executable, self.sizes, spec.workload, spec.programs)
        return self._dispatch


class NativeRunner(CpuRunner):
    """Calls the kernel's code directly. It takes the VM for a stream, or if that cannot load."""

    dispatch: NativeDispatch | None = None
    _is_loaded = False

    def load(self, remote: RemoteCompiler | None = None) -> None:
        if self._is_loaded:
            return
        if library := self.build.library(remote):
            spec, nbytes = self.spec, sum(self.sizes)
            self.dispatch = NativeDispatch(library, spec.programs, nbytes, self.build.has_loops)
        else:
            super().load(remote)
        self._is_loaded = True

    def _run_now(self, addresses: list[int], scalars: Sequence[Number]) -> None:
        self.load()
        if self.dispatch is None:
            return super()._run_now(addresses, scalars)
        return self.dispatch.run(addresses, self._constants(scalars))


class DeviceRunner(CompiledRunner):
    """Runs on a device with memory of its own."""

    def __init__(self, spec: LaunchSpec) -> None:
        assert spec.device
        self._device = device = spec.device
        limit = device._max_argument_bytes
        if limit is not None and any(buffer.span()[1] > limit for buffer in spec.buffers):
            spec = spec.on_copies()  # a view may span far more than its elements
        super().__init__(spec)
        for buffer in self.spec.buffers:
            if limit is not None and (size := buffer.span()[1]) > limit:
                raise LimitError(
                    f"`{buffer.name}` has {size} bytes, but a kernel on {device} takes at most "
                    f"{limit} in one argument. Launch on a part of it at a time."
                )
        self._views = [buffer.position for buffer in self.spec.buffers if buffer.strides]
        self._dispatch: DeviceDispatch | None = None

    def temporary(
        self, first: Argument, shape: tuple[int, ...], dtype: dtypes.DType, zeroed: bool
    ) -> Any:
        return device_arrays.allocated(shape, dtype.numpy, self._device, zeroed=zeroed)

    def run(self, call: Call) -> bool:
        arrays, _, scalars, timeline = call
        operands = self._operands(arrays)
        placed = staging.OnDevice(operands, self._device, self.spec.overwritten, self._views)
        if placed.copies_a_view:
            return self.on_copies.run(call)
        residents = placed.arrays
        if not self._has_effect:
            self.load()
        elif timeline is None or placed.needs_copies:
            self.load()
            operands.wait(residents, timeline)
            with placed as direct:
                self._run_now(direct, scalars)
        else:
            submit = partial(self._vm_dispatch().enqueue, residents.values(), self.encoded(scalars))
            operands.enqueue(submit, residents, timeline)
        return True

    def on_scratch(self, starts: Sequence[Array], scalars: Sequence[Number]) -> ScratchRun:
        arrays = [device_arrays.copied(start, self._device) for start in starts]
        run = partial(self._run_now, arrays, scalars)
        run()  # the driver compiles the kernel as it first runs
        return run, lambda n: arrays[n]._assign(starts[n])

    def _run_now(self, arrays: Sequence[device_arrays.Array], scalars: Sequence[Number]) -> None:
        self._vm_dispatch().run(arrays, self.encoded(scalars))

    def _vm_dispatch(self) -> DeviceDispatch:
        if self._dispatch is None:
            executable = self.build.executable()
            from shark_tk.runtime.launch.executable import DeviceDispatch

            self._dispatch = DeviceDispatch(executable, self.spec.workload, self._device)
        return self._dispatch


class CudaRunner(DeviceRunner, AddressingRunner):
    """Calls NVIDIA's driver, and joins the stream of the arrays' library if that has one.

    It takes the VM for a `tk.Stream`.
    """

    dispatch: CudaDispatch | None = None

    def load(self, remote: RemoteCompiler | None = None) -> None:
        if self.dispatch is None:
            spec, kernel = self.spec, self.build.cuda_kernel(self._device, remote)
            grid = *spec.grid, math.prod(spec.batch)
            words = operand_words(len(spec.workload), spec.scalars)
            self.dispatch = CudaDispatch(kernel, grid, len(spec.buffers), words)

    def temporary(
        self, first: Argument, shape: tuple[int, ...], dtype: dtypes.DType, zeroed: bool
    ) -> Any:
        like, adapter = first
        if adapter.current_stream(like):
            return adapter.allocate_like(like, shape, dtype, zeroed)
        return super().temporary(first, shape, dtype, zeroed)

    def run(self, call: Call) -> bool:
        arrays, addresses, scalars, timeline = call
        streams = [adapter.current_stream(array) for array, adapter in arrays]
        if timeline or not (streams and streams[0] and all(streams)):
            return super().run(call)
        spec, alignment = self.spec, self._device._backend.alignment
        is_direct = spec.is_direct and not functools.reduce(operator.or_, addresses) % alignment
        if is_direct and not self._any_overlap(addresses, addresses):
            self._enqueue(arrays[0], addresses, scalars, streams[0]())
            self.direct_runs += 0 not in self.sizes
        elif spec.has_views:
            return self.on_copies.run(call)
        else:
            operands = staging.Operands(self._names, arrays, spec.written)
            with staging.on_stream(operands, [x.shape for x in spec.buffers], alignment) as staged:
                self._enqueue(arrays[0], staged, scalars, streams[0]())
        return True

    def _enqueue(
        self, first: Argument, addresses: list[int], scalars: Sequence[Number], stream: int
    ) -> None:
        self.load()
        assert self.dispatch
        if 0 in self.sizes:  # a GPU's code takes every array to have an element
            spare = self.temporary(first, (1,), dtypes.i64, False)
            _, address = first[1].inspect("spare", spare)
            addresses = [
                x if size else address for x, size in zip(addresses, self.sizes, strict=True)
            ]
        if self._has_effect:
            self.dispatch.enqueue(addresses, self._constants(scalars), stream)

    def _run_now(self, arrays: Sequence[device_arrays.Array], scalars: Sequence[Number]) -> None:
        self.load()
        assert self.dispatch
        self.dispatch.run(arrays, self._constants(scalars))


def compiled_runner(spec: LaunchSpec, *, on_vm: bool = False) -> CompiledRunner:
    may_skip_vm = not on_vm and spec.definition.can_compile
    if spec.device is CPU:
        return NativeRunner(spec) if may_skip_vm and launches.is_enabled() else CpuRunner(spec)
    assert spec.device
    is_cuda = isinstance(spec.device._backend, Cuda) and spec.target.kind == "cuda"
    return CudaRunner(spec) if may_skip_vm and is_cuda else DeviceRunner(spec)


class DryRunner(CompiledRunner):
    """Generates IR, and runs nothing."""

    def __init__(self, spec: LaunchSpec) -> None:
        super().__init__(spec.as_dense())
        self.spec.overwritten = frozenset()  # outputs are zeros

    def dispatch_ir(self) -> str:
        return self.build.dispatch_ir(self.spec.definition.signature.requires)

    def load(self, remote: RemoteCompiler | None = None) -> None:
        self.dispatch_ir()

    def run(self, call: Call) -> bool:
        return False


class DebugRunner(Runner):
    """Runs the kernel's Python function on NumPy."""

    def __init__(self, spec: LaunchSpec) -> None:
        super().__init__(spec)
        function = spec.definition.require_function("run in the debugger")
        self._tracer = Tracer(function, spec.specialization)

    def run(self, call: Call) -> bool:
        from shark_tk.lang.debugger.launch import run_programs

        spec, (arrays, _, scalars, timeline) = self.spec, call
        arguments = {
            scalar.name: np.array(dtypes.round_number(number, scalar.dtype), scalar.dtype.numpy)
            for scalar, number in zip(spec.scalars, scalars, strict=True)
        }
        workload = {sym: spec.values[sym] for sym in spec.specialization.workload}
        with staging.on_host(self._operands(arrays), timeline) as staged:
            arguments.update(zip(self._names, staged, strict=True))
            run_programs(self._tracer, spec.batch, spec.grid, workload, arguments)
        return True
