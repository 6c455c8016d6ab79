"""Runs a launch on a device with memory of its own, through IREE's VM or a vendor's driver."""

from __future__ import annotations

import functools
import math
import operator
from collections.abc import Sequence
from functools import partial
from typing import TYPE_CHECKING, Any

from shark_tk.compiler.analysis.dispatch_limits import operand_words
from shark_tk.errors import LimitError
from shark_tk.ir import dtypes
from shark_tk.ir.dtypes import Array, Number
from shark_tk.jit.runners.base import AddressingRunner, Call, CompiledRunner, ScratchRun
from shark_tk.jit.spec import LaunchSpec
from shark_tk.runtime.arrays import device_arrays
from shark_tk.runtime.arrays.adapter import Argument
from shark_tk.runtime.launch import staging
from shark_tk.runtime.launch.vendor import VendorDispatch

if TYPE_CHECKING:
    from shark_tk.compiler.toolchain.remote import RemoteCompiler
    from shark_tk.runtime.launch.executable import DeviceDispatch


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


class VendorRunner(DeviceRunner, AddressingRunner):
    """Calls NVIDIA's or AMD's driver, and joins the stream of the arrays' library if that has one.

    It takes the VM for a `tk.Stream`.
    """

    dispatch: VendorDispatch | None = None

    def load(self, remote: RemoteCompiler | None = None) -> None:
        if self.dispatch is None:
            spec = self.spec
            build = self.build.with_padded_rows(
                dict(zip(self.build.workload, spec.workload, strict=True))
            )
            kernel = build.vendor_kernel(self._device, remote)
            grid = *spec.grid, math.prod(spec.batch)
            words = operand_words(len(spec.workload), spec.scalars)
            self.dispatch = VendorDispatch(kernel, grid, len(spec.buffers), words)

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
