"""Runs a launch in the debugger."""

from __future__ import annotations

import numpy as np

from shark_tk.ir import dtypes
from shark_tk.jit.runners.base import Call, Runner
from shark_tk.jit.spec import LaunchSpec
from shark_tk.lang.tracing.tracer import Tracer
from shark_tk.runtime.launch import staging


class DebugRunner(Runner):
    """Runs the kernel's Python function on NumPy, or its IR if it has none."""

    def __init__(self, spec: LaunchSpec) -> None:
        super().__init__(spec)
        from shark_tk.lang.debugger.interpreter import IrInterpreter

        definition, given = spec.definition, spec.specialization
        self._tracer: Tracer | IrInterpreter
        if definition.function or not definition.can_compile:
            self._tracer = Tracer(definition.require_function("run in the debugger"), given)
        else:
            trace = definition.trace(given)
            self._tracer, self.is_current = (
                IrInterpreter(trace.program, given),
                trace.guards.is_current,
            )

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
