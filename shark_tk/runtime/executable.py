"""A compiled kernel, and the call into it."""

from __future__ import annotations

import ctypes
import time
from collections.abc import Sequence
from typing import Any

import iree.runtime as rt

from shark_tk.errors import Error
from shark_tk.runtime import cpu

_MEMORY, _USAGE = int(rt.MemoryType.DEVICE_LOCAL), int(rt.BufferUsage.DEFAULT)

# Waking the workers takes 20 to 60 microseconds, so a launch shorter than this is better off alone.
_SHORT_SECONDS = 100e-6
_SMALL_BYTES = 512 << 10
_TRIES = 3


class _Caller:
    """One VM context. It is not thread-safe, so a launch has it to itself."""

    def __init__(self, vmfb: bytes, device: cpu.Device) -> None:
        module = rt.VmModule.copy_buffer(device.instance, vmfb)
        self._device = device
        self._context = rt.VmContext(device.instance, [device.module, module])
        self._function: Any = module.lookup_function("launch")
        self._results = rt.VmVariantList(0)
        self._last: object = None
        self._arguments = self._results

    def call(
        self, addresses: Sequence[int], sizes: Sequence[int], numbers: Sequence[int | float]
    ) -> None:
        # An imported buffer is only an address, so it is good again whenever that one comes back.
        # repr, because 0.0 equals -0.0.
        key = addresses, sizes, repr(numbers) if 0 in numbers else numbers
        if key != self._last:
            self._last, self._arguments = None, self._pack(addresses, sizes, numbers)
            self._last = key
        self._context.invoke(self._function, self._arguments, self._results)

    def _pack(
        self, addresses: Sequence[int], sizes: Sequence[int], numbers: Sequence[int | float]
    ) -> Any:
        """Raw buffers, because IREE's own invoker copies arrays and so loses the writes."""
        arguments = rt.VmVariantList(len(addresses) + len(numbers))
        import_memory = self._device.hal.allocator.import_host_allocation
        for address, size in zip(addresses, sizes, strict=True):
            # Through ctypes, because IREE refuses an array that is read-only.
            memory = memoryview(_Memory.from_address(address))[:size] if size else bytearray(0)
            arguments.push_ref(import_memory(memory, _MEMORY, _USAGE))
        for number in numbers:
            if isinstance(number, float):
                arguments.push_float(number)
            else:
                arguments.push_int(number)
        return arguments


# One type for all sizes: ctypes would otherwise make, and keep, a class for each.
_Memory = ctypes.c_char * (1 << 60)


class Executable:
    def __init__(self, vmfb: bytes, scratch_bytes: int) -> None:
        self._vmfb, self._scratch_bytes = vmfb, scratch_bytes
        self._idle: tuple[list[_Caller], list[_Caller]] = [], []  # by `is_threaded`
        self._callers: list[_Caller] = []
        cpu.register(self)

    def abandon(self) -> object:
        held, self._idle, self._callers = self._callers, ([], []), []
        return held

    def run(
        self,
        addresses: Sequence[int],
        sizes: Sequence[int],
        numbers: Sequence[int | float],
        is_threaded: bool,
    ) -> float:
        """The caller keeps the arrays alive. Returns the seconds that the call took."""
        idle = self._idle[is_threaded]
        try:
            try:
                caller = idle.pop()
            except IndexError:
                caller = _Caller(
                    self._vmfb, cpu.device(self._scratch_bytes, is_threaded=is_threaded)
                )
                self._callers.append(caller)
            start = time.perf_counter()
            caller.call(addresses, sizes, numbers)
        except (RuntimeError, ValueError, IndexError) as error:
            raise Error(f"IREE's runtime could not run the kernel: {error}") from error
        idle.append(caller)
        return time.perf_counter() - start


class Dispatch:
    """An executable with one workload. It learns whether that is worth waking the workers for."""

    def __init__(
        self, executable: Executable, sizes: Sequence[int], workload: Sequence[int], programs: int
    ) -> None:
        self._executable, self._sizes, self._workload = executable, sizes, list(workload)
        self._programs = programs
        self.is_threaded = programs > 1 and sum(sizes) > _SMALL_BYTES
        self._slow_runs = 0

    def run(self, addresses: Sequence[int], scalars: list[int | float]) -> None:
        if not self._programs:
            return
        seconds = self._executable.run(
            addresses, self._sizes, self._workload + scalars, self.is_threaded
        )
        if not self.is_threaded and self._programs > 1:
            # One slow run may be noise, such as a page fault.
            self._slow_runs = self._slow_runs + 1 if seconds > _SHORT_SECONDS else 0
            self.is_threaded = self._slow_runs >= _TRIES or seconds > 100 * _SHORT_SECONDS
