"""Launches through NVIDIA's or AMD's driver, since IREE's cannot follow another's streams."""

from __future__ import annotations

import contextlib
import ctypes
import math
import operator
import struct
import threading
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from shark_tk.errors import DeviceError
from shark_tk.runtime.arrays.device_arrays import Array
from shark_tk.runtime.arrays.memory import DeviceAllocation
from shark_tk.runtime.devices.backends.vendor import THREADS_STREAM, VendorBackend
from shark_tk.runtime.devices.device import Device
from shark_tk.targets.gpu import spread_workgroups

_ERROR_LOG_BUFFER, _ERROR_LOG_BYTES = 5, 6  # options of a load


class VendorCode(NamedTuple):
    """A compiled dispatch function. It takes the arrays' addresses, and then 32-bit words."""

    image: str  # PTX, or AMD's ELF file, with a character for each byte
    entry: str
    threads: int  # in a workgroup
    shared_bytes: int  # what a launch must ask for
    # How many programs a workgroup runs: along each axis of the grid, and then of what is left.
    coarsening: Sequence[int]
    programs_per_workgroup: int

    def workgroups(self, grid: Sequence[int]) -> tuple[int, int, int]:
        """The counts along x, y and z. `grid` ends with the size of the batch."""
        pairs = zip(grid, [*self.coarsening, *[1] * len(grid)], strict=False)
        programs = math.prod([_ceil_divide(extent, factor) for extent, factor in pairs])
        count = max(_ceil_divide(programs, self.programs_per_workgroup), 1)
        return spread_workgroups(count, _ceil_divide, operator.mul)


def _ceil_divide(a: int, b: int) -> int:
    return -(-a // b)


class VendorKernel:
    """Code that is loaded on one device. It is never unloaded, as a CUDA graph may still run it."""

    def __init__(self, code: VendorCode, device: Device) -> None:
        assert isinstance(device._backend, VendorBackend)
        self.code, self.device, self.driver = code, device, device._backend
        self.function, module = ctypes.c_void_p(), ctypes.c_void_p()
        call, names = self.driver.call, self.driver.functions
        log = ctypes.create_string_buffer(1024)
        options = (ctypes.c_int * 2)(_ERROR_LOG_BUFFER, _ERROR_LOG_BYTES)
        values = (ctypes.c_void_p * 2)(ctypes.addressof(log), len(log))
        self._image = image = code.image.encode("latin-1")  # AMD's driver may read it later
        try:
            with self.driver.activated(device._require()):
                call(names.load_module, ctypes.byref(module), image, len(options), options, values)
                call(names.get_function, ctypes.byref(self.function), module, code.entry.encode())
                self.driver.allow_shared_memory(self.function, code.shared_bytes)
        except DeviceError as error:
            details = log.value.decode(errors="replace")
            raise DeviceError(f"{device} could not load the kernel: {error}. {details}") from None


class VendorDispatch:
    """A kernel with one grid."""

    def __init__(self, kernel: VendorKernel, grid: Sequence[int], buffers: int, words: int) -> None:
        self.kernel, self.workgroups, self.words = kernel, kernel.code.workgroups(grid), words
        self._pack = struct.Struct(f"{buffers}Q{4 * words}s").pack_into
        self._operands = ctypes.create_string_buffer(8 * buffers + 4 * words)
        starts = *range(0, 8 * buffers, 8), *range(8 * buffers, len(self._operands), 4)
        places = [ctypes.addressof(self._operands) + start for start in starts]
        self._pointers = (ctypes.c_void_p * len(places))(*places)
        self._lock = threading.Lock()  # the driver reads the operands with the GIL released

    def run(self, arrays: Sequence[Array], constants: bytes) -> None:
        """Returns once the kernel has run."""
        kernel, addresses = self.kernel, []
        for array in arrays:
            assert isinstance(array._memory, DeviceAllocation)
            array._memory.require_own_process()
            addresses.append(array._memory.address)
        kernel.device._foreign_launches.wait()
        with self._calling("run"):
            self._launch(addresses, constants, THREADS_STREAM)
            kernel.driver.call(
                kernel.driver.functions.synchronize_stream, ctypes.c_void_p(THREADS_STREAM)
            )

    def enqueue(self, addresses: Sequence[int], constants: bytes, stream: int) -> None:
        """The owner of `stream` keeps the memory from any other use until the kernel has run."""
        with self._calling("queue"):
            self._launch(addresses, constants, stream)
        self.kernel.device._foreign_launches.queued.value += 1

    def _launch(self, addresses: Sequence[int], constants: bytes, stream: int) -> None:
        code, function = self.kernel.code, self.kernel.function
        sizes = *self.workgroups, code.threads, 1, 1, code.shared_bytes
        with self._lock:
            self._pack(self._operands, 0, *addresses, constants)
            operands = function, *sizes, ctypes.c_void_p(stream), self._pointers, None
            self.kernel.driver.call(self.kernel.driver.functions.launch, *operands)

    @contextlib.contextmanager
    def _calling(self, action: str) -> Iterator[None]:
        device = self.kernel.device
        try:
            with self.kernel.driver.activated(device._require()):
                yield
        except DeviceError as error:
            raise DeviceError(f"{device} could not {action} the kernel: {error}") from None
