"""Calls a kernel's Python function on traced arguments."""

from __future__ import annotations

import functools
import sys
from collections.abc import Callable, Collection
from typing import Any

from shark_tk.errors import BadTypeError
from shark_tk.ir import ops, symbolic
from shark_tk.ir.core import Buffer, Program, Region
from shark_tk.lang.diagnostics import explain, warn_of_rebound_outputs
from shark_tk.lang.indexing import context_with
from shark_tk.lang.instrumentation.calls import traceable
from shark_tk.lang.ops.memory import BufferRef
from shark_tk.lang.signature import Specialization
from shark_tk.lang.state.guards import Guards
from shark_tk.lang.state.provenance import is_ours
from shark_tk.lang.state.recorder import BEFORE_TRACE, IrreversibleError, Recorder, active_recorder
from shark_tk.lang.state.storage import Address
from shark_tk.lang.state.verification import audit, verified_trace
from shark_tk.lang.symbols import Expr
from shark_tk.lang.tile import emit
from shark_tk.lang.tracing.builder import TraceBuilder, unstepped


class Tracer:
    """Runs a kernel's function, for one specialisation, against a builder."""

    def __init__(self, function: Callable[..., Any], specialization: Specialization) -> None:
        self.function, self.specialization = function, specialization
        self._grid, self._indexing = specialization.grid, context_with(specialization.constants)

    def trace(self) -> tuple[Program, Guards]:
        """The program, and guards on the Python state that it was made from."""
        program, guards = verified_trace(self.record)
        warn_of_rebound_outputs(self.function, program)
        # The library's kernels read only our own constants, so their launches need no guards.
        is_library_kernel = is_ours(self.function.__globals__.get("__name__"))
        return program, Guards() if is_library_kernel else guards

    def run(self, builder: TraceBuilder, recorder: Recorder | None = None) -> Region:
        """Calls the function once."""
        builder.dtypes = {**self.specialization.dtypes, **self.specialization.signature.dtypes}
        return builder.run(functools.partial(self._call, builder, recorder))

    def dry_run(self, builder: TraceBuilder) -> Region | None:
        """For the debugger: a trace that leaves no mark. None if the kernel cannot be traced."""
        recorder, builder.is_dry_run = Recorder(is_dry_run=True), True
        try:
            with unstepped():
                return self.run(builder, recorder)
        except (Exception, IrreversibleError):  # a real mistake is raised again when the code runs
            return None
        finally:
            recorder.roll_back()

    def audit(self) -> Collection[Address]:
        """For the debugger: see `TraceBuilder.audit`."""
        with unstepped():
            attempt = audit(self.record)
        if attempt.refusal is not None:
            raise attempt.refusal
        return attempt.recorder.uncarried

    def record(self, recorder: Recorder, is_dry_run: bool) -> Program:
        """One trace, whose use of Python state is recorded but not yet checked."""
        given = self.specialization
        builder = TraceBuilder(self._grid, given.constants, given.workload)
        builder.is_dry_run = is_dry_run
        return Program(
            name=given.signature.name,
            grid=self._grid,
            buffers=given.buffers,
            scalars=given.scalars,
            body=self.run(builder, recorder),
            workload=symbolic.by_name(given.workload),
            constants=given.constants,
        )

    def _call(self, builder: TraceBuilder, recorder: Recorder | None) -> None:
        active_recorder.set(recorder)
        if recorder is not None:
            recorder.root, recorder.is_partial = sys._getframe(), False
            for given in (self.function, *self.specialization.fixed.values()):
                recorder.note_birth(given, BEFORE_TRACE)
        args, kwargs = [], {}
        for parameter in self.specialization.signature.parameters:
            argument = self._argument(parameter.name)
            if parameter.is_keyword_only:
                kwargs[parameter.name] = argument
            else:
                args.append(argument)
        try:
            with self._indexing:
                result = traceable(self.function)(*args, **kwargs)
        except Exception as error:
            explained = explain(error, builder)
            if explained is error:
                raise
            raise explained.with_traceback(error.__traceback__) from None
        finally:
            if recorder is not None:  # the frame would keep its callers', and the launch's arrays
                recorder.root = None
        if result is not None:
            raise BadTypeError(
                f"a kernel cannot return a value, but this one returned {result!r}. Write results "
                "to an OutputBuffer; @tk.gen.kernel returns those to the caller.",
                self.specialization.signature.location,
            )

    def _argument(self, name: str) -> Any:
        if name in self.specialization.fixed:
            return self.specialization.fixed[name]
        declared = self.specialization.declared[name]
        if isinstance(declared, Buffer):
            return BufferRef(declared)
        if declared.binds is not None:
            return Expr(declared.binds)
        return emit(ops.Argument(name, declared.dtype))
