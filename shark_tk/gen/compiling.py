"""From a trace to an executable, through the caches."""

from __future__ import annotations

import functools
import struct
import warnings
from collections.abc import Callable, Mapping
from typing import TYPE_CHECKING

from shark_tk.compiler.dump import is_dumping
from shark_tk.compiler.locking import ProcessLock
from shark_tk.compiler.passes.coverage import wholly_written
from shark_tk.compiler.pipeline import Compilation, Compiled, Simplified
from shark_tk.errors import KernelWarning
from shark_tk.ir.symbolic import Symbol
from shark_tk.lang.tracing import Invocation, trace
from shark_tk.runtime import cache
from shark_tk.targets import Target

if TYPE_CHECKING:
    from shark_tk.runtime.executable import Executable

_COMPILES_BEFORE_WARNING = 8
_HEADER = struct.Struct("<Q")  # the scratch bytes, ahead of the module


class Build:
    """One compilation and its executable."""

    def __init__(self, compilation: Compilation) -> None:
        self.compilation = compilation
        self.workload = compilation.program.workload  # in the order of the dispatch's operands
        self._executable: Executable | None = None
        self._lock = ProcessLock()

    @functools.cached_property
    def wholly_written(self) -> frozenset[str]:
        return wholly_written(self.compilation.program)

    def executable(self, compile: Callable[[Compilation], Compiled] | None = None) -> Executable:
        """It opens no device. Different builds can compile at once, on different threads."""
        from shark_tk.runtime.executable import Executable

        with self._lock:
            if self._executable is None:
                entry = self._cached_or(compile or Compilation.compile)
                self._executable = Executable(entry[_HEADER.size :], *_HEADER.unpack_from(entry))
            return self._executable

    def _cached_or(self, compile: Callable[[Compilation], Compiled]) -> bytes:
        key = self.compilation.key
        entry = None if is_dumping() else cache.read(key)
        if entry is None:
            compiled = compile(self.compilation)
            entry = _HEADER.pack(compiled.scratch_bytes) + compiled.vmfb
            cache.write(key, entry)
        return entry


class Trace:
    """One run of the kernel's function, and a build for each value of its implicit constants."""

    def __init__(self, invocation: Invocation, shared: dict[str, Build]) -> None:
        program, self.watch = trace(invocation)
        self._source = Simplified(program)
        self._builds: dict[tuple[Target, tuple[int, ...]], Build] = {}
        self._shared = shared  # by cache key, for traces that turn out the same

    def implicit_constants(self, values: Mapping[Symbol, int]) -> dict[Symbol, int]:
        return {sym: values[sym] for sym in self._source.implicit_constants}

    def build(self, values: Mapping[Symbol, int], target: Target) -> Build:
        constants = self.implicit_constants(values)
        key = target, tuple(constants.values())
        if key not in self._builds:
            compilation = Compilation(self._source, constants, target)
            self._builds[key] = self._shared.setdefault(compilation.key, Build(compilation))
            self._warn_of_recompiles(target)
        return self._builds[key]

    def _warn_of_recompiles(self, target: Target) -> None:
        seen = [values for other, values in self._builds if other == target]
        if len(seen) != _COMPILES_BEFORE_WARNING:
            return
        reasons = self._source.implicit_constants.items()
        for (sym, reason), values in zip(reasons, zip(*seen, strict=True), strict=True):
            if len(set(values)) > 1:
                place = reason.location
                warnings.warn_explicit(
                    f"`{self._source.program.name}` has been compiled {len(seen)} times, because "
                    f"{sym} sizes {reason.sizes} at {place}, and so is a constant with one compile "
                    f"for each value. Loop over {sym} in blocks of a fixed size to compile once.",
                    KernelWarning,
                    place.filename if place else "<kernel>",
                    place.line if place else 0,
                )
