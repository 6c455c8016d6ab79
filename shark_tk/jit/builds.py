"""A build: one compilation, and its machine code for each way of launching it."""

from __future__ import annotations

import contextlib
import functools
import json
import struct
from collections.abc import Callable, Hashable, Mapping, Sequence
from typing import TYPE_CHECKING, TypeVar

from shark_tk.compiler.analysis.dependence import wholly_written
from shark_tk.compiler.analysis.privatization import privatizable
from shark_tk.compiler.dump import is_dumping
from shark_tk.compiler.passes import row_padding
from shark_tk.compiler.pipeline import Compilation
from shark_tk.compiler.toolchain import iree_compiler
from shark_tk.compiler.toolchain.concurrency import ProcessLock, current_cancellation
from shark_tk.errors import CompileError, DeviceError, Error
from shark_tk.ir import ops
from shark_tk.ir.core import Op
from shark_tk.ir.symbolic import Symbol
from shark_tk.lang.symbols import Relation
from shark_tk.native import linking
from shark_tk.native.launches import NativeLauncher
from shark_tk.native.loader import Library, is_whole
from shark_tk.runtime import cache, exiting, interrupts, iree_runtime
from shark_tk.runtime.devices.device import Device
from shark_tk.runtime.launch.vendor import VendorCode, VendorKernel

if TYPE_CHECKING:
    from shark_tk.compiler.toolchain.remote import RemoteCompiler
    from shark_tk.runtime.launch.executable import Executable

_HEADER = struct.Struct("<Q")  # the scratch bytes, ahead of the module
_LINKING = ProcessLock()
_Result = TypeVar("_Result")


class Build:
    """Each form of its code is compiled when it is first needed, unless the disk cache has it."""

    def __init__(self, compilation: Compilation) -> None:
        self.compilation = compilation
        self.workload = compilation.program.workload  # in the order of the dispatch's operands
        self.wholly_written = wholly_written(compilation.program)
        self.has_loops = any(
            isinstance(op.primitive, ops.Loop) for op in compilation.program.body.walk()
        )
        self.has_merges = bool(privatizable(compilation.program))
        self.rescanned: dict[Op, int] | None = None  # the length at which each turns quadratic
        self._library: Library | None = None
        self._executable: Executable | None = None
        self._vendor_kernels: dict[Device, VendorKernel] = {}
        self._row_lengths: list[Symbol] | None = None
        self._padded: dict[Hashable, Build] = {}
        self._dispatch_ir = ""
        self._lock = ProcessLock()

    def dispatch_ir(self, requires: Sequence[Relation]) -> str:
        if not self._dispatch_ir:
            self._dispatch_ir = with_compiler(lambda: self.compilation.test_dispatch_ir(requires))
        return self._dispatch_ir

    def library(self, remote: RemoteCompiler | None = None) -> Library | None:
        """The code for the native path, with the launcher linked. None if either cannot load."""
        if self._library is None:
            with self._lock:
                self._library = self._library or self._load_library(remote)
        return self._library

    def _load_library(self, remote: RemoteCompiler | None) -> Library | None:
        name, key = self.compilation.program.name, f"library-{self.compilation.key}"
        stored = _read_cached(key)
        if stored and is_whole(stored):
            if not link_launcher(name):
                return None
            with contextlib.suppress(OSError):
                return Library(stored)
        compile_kernel = functools.partial(self.compilation.library, remote)
        link = functools.partial(_link_launcher, lambda: linking.compile_launcher(name))
        if NativeLauncher.current:
            elf = with_compiler(compile_kernel)
        else:
            elf, _ = with_compiler(lambda: interrupts.beside(compile_kernel, link))
        if not is_whole(elf):
            raise iree_compiler.damaged_module(name)
        cache.write(key, elf)
        with contextlib.suppress(OSError):
            return Library(elf) if NativeLauncher.current else None
        return None

    def with_padded_rows(self, values: Mapping[Symbol, int]) -> Build:
        """A build for rows up to the next power of two, if they could then stay in registers."""
        with self._lock:
            if self._row_lengths is None:
                self._row_lengths = row_padding.row_lengths(self.compilation.program)
            paddings = {
                x: n for x in self._row_lengths if (n := row_padding.padding_for(values[x]))
            }
            if paddings and (key := tuple(paddings.items())) not in self._padded:
                self._padded[key] = Build(self.compilation.with_padded_rows(paddings))
            return self._padded[key] if paddings else self

    def vendor_kernel(self, device: Device, remote: RemoteCompiler | None = None) -> VendorKernel:
        """The code for a launch through a vendor's driver."""
        with self._lock:
            if device not in self._vendor_kernels:
                self._vendor_kernels[device] = self._load_vendor_kernel(device, remote)
            return self._vendor_kernels[device]

    def _load_vendor_kernel(self, device: Device, remote: RemoteCompiler | None) -> VendorKernel:
        key = f"vendor-{self.compilation.key}"
        if stored := _read_cached(key):
            with contextlib.suppress(ValueError, TypeError, DeviceError):  # compile it again
                return VendorKernel(VendorCode(**json.loads(stored)), device)
        fields = with_compiler(lambda: self.compilation.vendor_code(remote))
        cache.write(key, json.dumps(fields).encode())
        return VendorKernel(VendorCode(**fields), device)

    def executable(self, remote: RemoteCompiler | None = None) -> Executable:
        """Compiles if it must, but opens no device. Different builds can compile at once."""
        iree_runtime.load_runtime()
        with self._lock:
            self._executable = self._executable or self._cached() or self._compiled(remote)
            return self._executable

    def _cached(self) -> Executable | None:
        from shark_tk.runtime.launch.executable import Executable, is_loadable

        entry = _read_cached(self.compilation.key)
        if entry is None:
            return None
        vmfb = entry[_HEADER.size :]
        if not is_loadable(vmfb):
            cache.drop(self.compilation.key)
            return None
        return Executable(vmfb, *_HEADER.unpack_from(entry), rebuild=self._rebuilt)

    def _rebuilt(self) -> Executable:
        """Replaces a cache entry whose machine code turns out not to load."""
        cache.drop(self.compilation.key)
        return self._compiled(None)

    def _compiled(self, remote: RemoteCompiler | None) -> Executable:
        from shark_tk.runtime.launch.executable import Executable, is_loadable

        compilation = self.compilation
        vmfb, scratch = with_compiler(lambda: (compilation.vmfb(remote), compilation.scratch_bytes))
        if not is_loadable(vmfb):
            name = compilation.program.name
            raise iree_compiler.damaged_module(name)
        cache.write(self.compilation.key, _HEADER.pack(scratch) + vmfb)
        return Executable(vmfb, scratch)


def _read_cached(key: str) -> bytes | None:
    """A dump needs every stage to run, so it skips the disk cache."""
    return None if is_dumping() else cache.read(key)


def link_launcher(name: str) -> bool:
    """Whether the native launcher is there. `name` is that of the kernel that needs it."""
    return _link_launcher(lambda: with_compiler(lambda: linking.compile_launcher(name)))


def _link_launcher(compile_launcher: Callable[[], bytes]) -> bool:
    with _LINKING:
        if not (NativeLauncher.current or NativeLauncher.is_broken):
            elf = linking.cached_launcher() or compile_launcher()
            try:
                NativeLauncher.current = NativeLauncher(elf)
            except OSError:
                NativeLauncher.is_broken = True
        return NativeLauncher.current is not None


def with_compiler(work: Callable[[], _Result]) -> _Result:
    """Every use of MLIR or IREE's compiler goes through here. Ctrl-C and exit cancel it cleanly."""
    cancellation = current_cancellation()

    def run() -> _Result:
        with exiting.Awaited(cancellation.cancel):
            iree_compiler.load_bindings()
            try:
                return cancellation.run(work)
            except MemoryError as error:
                if isinstance(error, Error):
                    raise
                raise CompileError("there is too little memory to compile the kernel") from error

    return interrupts.shielded(run, cancellation.cancel)
