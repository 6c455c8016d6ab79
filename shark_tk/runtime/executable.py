"""A compiled kernel, and the call into it."""

from __future__ import annotations

import collections
from collections.abc import Sequence
from time import perf_counter
from typing import Any, NamedTuple

import iree.runtime as rt

from shark_tk.errors import Error
from shark_tk.runtime import cpu
from shark_tk.runtime.threads import num_threads, without_preempting

# Waking the workers takes up to 100 microseconds, so a short launch is better off alone.
_SHORT_SECONDS, _LONG_SECONDS = 200e-6, 10e-3
_SMALL_BYTES = 4 << 20
_TRIES = 3


class _Caller(NamedTuple):
    """One VM context. It is not thread-safe, so a launch has it to itself."""

    device: cpu.Device
    context: Any
    function: Any
    no_results: Any


class Executable:
    def __init__(self, vmfb: bytes, scratch_bytes: int) -> None:
        self._vmfb, self._scratch_bytes = vmfb, scratch_bytes
        self.idle: dict[int, list[_Caller]] = collections.defaultdict(list)  # by thread count
        self._callers: list[_Caller] = []
        cpu.register(self)

    def abandon(self) -> object:
        held, self._callers = self._callers, []
        self.idle.clear()
        return held

    def new_caller(self, threads: int) -> _Caller:
        device = cpu.device(self._scratch_bytes, threads)
        module = rt.VmModule.copy_buffer(device.instance, self._vmfb)
        context = rt.VmContext(device.instance, [device.module, module])
        caller = _Caller(device, context, module.lookup_function("launch"), rt.VmVariantList(0))
        self._callers.append(caller)
        return caller


class Dispatch:
    """An executable with one workload. It learns whether that is worth waking the workers for."""

    def __init__(
        self, executable: Executable, sizes: Sequence[int], workload: Sequence[int], programs: int
    ) -> None:
        num_threads()  # a bad setting is refused by the first launch, however small
        self._executable, self._sizes, self._workload = executable, sizes, workload
        self._programs = programs
        self.is_threaded = programs > 1 and sum(sizes) > _SMALL_BYTES
        self._slow_runs = 0
        self._packed: tuple[object, Any] = None, None  # the latest launch, and its argument list

    def run(self, addresses: Sequence[int], scalars: Sequence[int | float]) -> None:
        """The caller keeps the arrays alive, and does not change the two lists afterwards."""
        if not self._programs:
            return
        threads = num_threads() if self.is_threaded else 1
        idle = self._executable.idle[threads]
        try:
            try:
                caller = idle.pop()
            except IndexError:
                caller = self._executable.new_caller(threads)
            device, context, function, no_results = caller
            launch, (previous, arguments) = (device, addresses, scalars), self._packed
            if launch != previous or 0 in scalars:  # 0.0 equals -0.0
                arguments = self._pack(device, addresses, scalars)
                self._packed = launch, arguments
            start = perf_counter()
            if threads == 1:
                context.invoke(function, arguments, no_results)
            else:
                without_preempting(context.invoke, function, arguments, no_results)
        except (RuntimeError, ValueError, IndexError) as error:
            raise Error(f"IREE's runtime could not run the kernel: {error}") from error
        idle.append(caller)
        if self._programs > 1 and not self.is_threaded:
            # One slow run may be noise, such as a page fault.
            seconds = perf_counter() - start
            self._slow_runs = self._slow_runs + 1 if seconds > _SHORT_SECONDS else 0
            self.is_threaded = self._slow_runs >= _TRIES or seconds > _LONG_SECONDS

    def _pack(
        self, device: cpu.Device, addresses: Sequence[int], scalars: Sequence[int | float]
    ) -> Any:
        """Raw buffers, because IREE's own invoker copies arrays and so loses the writes."""
        arguments = rt.VmVariantList(len(addresses) + len(self._workload) + len(scalars))
        for buffer in map(device.buffer, addresses, self._sizes):
            arguments.push_ref(buffer)
        for number in (*self._workload, *scalars):
            if isinstance(number, float):
                arguments.push_float(number)
            else:
                arguments.push_int(number)
        return arguments
