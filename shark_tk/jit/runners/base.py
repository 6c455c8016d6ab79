"""What all runners share, and the one that only generates IR."""

from __future__ import annotations

import functools
import struct
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any

import numpy as np

from shark_tk.ir import dtypes
from shark_tk.ir.dtypes import Array, Number
from shark_tk.jit.arguments import encode_scalar, pack_scalar
from shark_tk.jit.spec import LaunchSpec
from shark_tk.runtime.arrays.adapter import NUMPY, Argument
from shark_tk.runtime.devices.timelines import Timeline
from shark_tk.runtime.launch import staging

if TYPE_CHECKING:
    from shark_tk.compiler.toolchain.remote import RemoteCompiler

# A function that runs the kernel on scratch copies, and one that restores the copy at a position.
ScratchRun = tuple[Callable[[], object], Callable[[int], object]]
# One launch's arrays, their addresses, its scalars and its stream. A plain tuple is quick to make.
Call = tuple[list[Argument], list[int], list[Number], Timeline | None]


class Runner:
    """Runs the launches that share one spec. A launcher keeps it for as long as it is current."""

    direct_runs = 0  # the launches that the native launcher could have made
    repeat_attempts = 0  # how often a launch of it has been offered to the native launcher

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
