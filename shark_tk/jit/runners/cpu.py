"""Runs a launch on the CPU, through IREE's VM or straight from the kernel's code."""

from __future__ import annotations

import operator
from collections.abc import Sequence
from functools import partial
from typing import TYPE_CHECKING

import numpy as np

from shark_tk.ir.dtypes import Array, Number
from shark_tk.jit.runners.base import AddressingRunner, Call, ScratchRun
from shark_tk.native.launches import NativeDispatch
from shark_tk.runtime.launch import staging
from shark_tk.runtime.layouts import address_of

if TYPE_CHECKING:
    from shark_tk.compiler.toolchain.remote import RemoteCompiler
    from shark_tk.runtime.launch.executable import Dispatch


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
            self.dispatch = NativeDispatch(
                library, spec.programs, nbytes, self.build.has_loops, self.build.has_merges
            )
        else:
            super().load(remote)
        self._is_loaded = True

    def _run_now(self, addresses: list[int], scalars: Sequence[Number]) -> None:
        self.load()
        if self.dispatch is None:
            return super()._run_now(addresses, scalars)
        return self.dispatch.run(addresses, self._constants(scalars))
