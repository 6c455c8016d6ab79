"""The two ways to run a checked launch: compiled, and in the debugger."""

from __future__ import annotations

import contextlib
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

import numpy as np

from shark_tk.gen.resolving import Resolved
from shark_tk.ir import dtypes
from shark_tk.ir.dtypes import Array, Number
from shark_tk.runtime import staging
from shark_tk.runtime.arrays import Library
from shark_tk.runtime.scalars import encode_scalar
from shark_tk.targets import Target

if TYPE_CHECKING:
    from shark_tk.runtime.executable import Dispatch

# An array and its library. A plain tuple, because every launch makes some.
Argument = tuple[Any, Library]


class Runner:
    def __init__(self, resolved: Resolved) -> None:
        self.resolved = resolved

    def is_current(self) -> bool:
        return True

    def needs_zeros(self, output: str) -> bool:
        return True

    def load(self) -> None:
        """Do now what the first run would. Raises LimitError if the kernel is too large."""

    def run(self, arrays: list[Argument], addresses: list[int], scalars: list[Number]) -> bool:
        """The first two have one entry per buffer of the kernel. False if nothing was run."""
        raise NotImplementedError

    def _staged(self, arrays: Sequence[Argument]) -> contextlib.AbstractContextManager[list[Array]]:
        names = [buffer.name for buffer in self.resolved.buffers]
        views = [library.view(array) for array, library in arrays]
        return staging.staged(names, views, self.resolved.written)


class CompiledRunner(Runner):
    def __init__(self, resolved: Resolved, target: Target) -> None:
        super().__init__(resolved)
        trace, self.build = resolved.build(target)
        self.is_current = trace.watch.is_current  # type: ignore[method-assign]
        self._dtypes = [scalar.dtype for scalar in resolved.scalars]
        self._dispatch: Dispatch | None = None

    def needs_zeros(self, output: str) -> bool:
        return not (self.resolved.programs and output in self.build.wholly_written)

    def load(self) -> None:
        self.dispatch()

    def dispatch(self) -> Dispatch:
        from shark_tk.runtime.executable import Dispatch

        if self._dispatch is None:
            resolved, executable = self.resolved, self.build.executable()
            workload = [resolved.values[sym] for sym in self.build.compilation.program.workload]
            self._dispatch = Dispatch(executable, resolved.sizes, workload, resolved.programs)
        return self._dispatch

    def encoded(self, scalars: Sequence[Number]) -> list[Number]:
        return list(map(encode_scalar, scalars, self._dtypes))

    def run(self, arrays: list[Argument], addresses: list[int], scalars: list[Number]) -> bool:
        resolved, dispatch = self.resolved, self._dispatch or self.dispatch()
        numbers = scalars and self.encoded(scalars)
        if resolved.is_direct and not staging.any_overlap(addresses, resolved.neighbours):
            dispatch.run(addresses, numbers)
        else:
            with self._staged(arrays) as staged:
                dispatch.run([array.ctypes.data for array in staged], numbers)
        return True


class DryRunner(CompiledRunner):
    """Generates IR, and runs nothing."""

    def needs_zeros(self, output: str) -> bool:
        return True

    def load(self) -> None:
        self.build.compilation.test_dispatch_ir()

    def run(self, arrays: list[Argument], addresses: list[int], scalars: list[Number]) -> bool:
        return False


class DebugRunner(Runner):
    def run(self, arrays: list[Argument], addresses: list[int], scalars: list[Number]) -> bool:
        from shark_tk.lang.debugger.launch import run_programs

        resolved = self.resolved
        arguments = {
            scalar.name: np.array(dtypes.round_number(number, scalar.dtype), scalar.dtype.numpy)
            for scalar, number in zip(resolved.scalars, scalars, strict=True)
        }
        workload = {sym: resolved.values[sym] for sym in resolved.invocation.variant.workload}
        with self._staged(arrays) as staged:
            arguments.update(zip((x.name for x in resolved.buffers), staged, strict=True))
            run_programs(resolved.invocation, resolved.grid, workload, arguments)
        return True
