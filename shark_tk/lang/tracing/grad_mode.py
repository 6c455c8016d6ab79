"""Finds where a kernel computes under `torch.no_grad` or the like, which its IR does not show."""

from __future__ import annotations

import sys
from collections.abc import Callable
from typing import Any

from shark_tk.errors import GradientError, Location
from shark_tk.ir.core import Op
from shark_tk.lang.signature import Specialization
from shark_tk.lang.tracing.builder import TraceBuilder
from shark_tk.lang.tracing.tracer import Tracer


class _GradModeBuilder(TraceBuilder):
    """Notes the place of each operation on floats that is made while grad is off."""

    def __init__(self, given: Specialization, is_grad_enabled: Callable[[], bool]) -> None:
        super().__init__(given.grid, given.constants, given.workload)
        self._is_grad_enabled = is_grad_enabled
        self.untracked: list[Location | None] = []

    def _record(self, op: Op) -> None:
        super()._record(op)
        if any(x.dtype.is_float for x in op.operands) and not self._is_grad_enabled():
            self.untracked.append(op.location)


def refuse_grad_modes(function: Callable[..., Any], given: Specialization) -> None:
    """It traces again with grad on, since the launch that first traced may have had it off."""
    if (torch := sys.modules.get("torch")) is None:
        return
    builder = _GradModeBuilder(given, torch.is_grad_enabled)
    with torch.enable_grad():
        Tracer(function, given).dry_run(builder)
    if builder.untracked:
        raise GradientError(
            "this runs under `torch.no_grad` or the like, which a derived backward cannot follow. "
            "Use tkl.stop_gradient or `.detach()` on each tile that is to get no gradient.",
            builder.untracked[0],
        )
