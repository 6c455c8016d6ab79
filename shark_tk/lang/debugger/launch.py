"""One launch in the debugger."""

from __future__ import annotations

import functools
import itertools
from collections.abc import Mapping, Sequence
from typing import Any

from shark_tk.ir.core import Buffer, BufferRole
from shark_tk.ir.dtypes import Array
from shark_tk.ir.symbolic import Symbol
from shark_tk.lang.debugger.executor import Executor, LaunchState
from shark_tk.lang.debugger.interpreter import IrInterpreter
from shark_tk.lang.debugger.memory import TrackedBuffer
from shark_tk.lang.debugger.shadows import Lookahead
from shark_tk.lang.tracing.tracer import Tracer


def run_programs(
    tracer: Tracer | IrInterpreter,
    batch: tuple[int, ...],
    grid: tuple[int, ...],
    workload: Mapping[Symbol, int],
    arguments: Mapping[str, Array],
) -> None:
    """Run every program on contiguous arrays, which change only if all of them succeed."""
    given, numbers = tracer.specialization, itertools.count()
    arrays = {
        x.name: arguments[x.name].copy() if x.is_written else arguments[x.name]
        for x in given.buffers
    }
    batched = [x for x in given.buffers if x.name in given.signature.batched]
    shared = [x for x in given.buffers if x not in batched]
    buffers = {x.name: TrackedBuffer(x, arrays[x.name], batch + grid) for x in shared}
    lookahead, audit = Lookahead(given, tracer.dry_run), functools.cache(tracer.audit)
    launch = LaunchState(given, workload, buffers, arguments, lookahead, audit)
    is_warned = isinstance(tracer, Tracer)  # a gradient leaves alone the elements that stay zero
    for index in itertools.product(*map(range, batch)):
        for x in batched:
            buffers[x.name] = TrackedBuffer(
                x, _item(arrays[x.name], len(x.shape), index), batch + grid
            )
        for position in itertools.product(*map(range, grid)):
            tracer.run(Executor(launch, next(numbers), position))
        _warn_of_unwritten(launch, batched * is_warned)
    _warn_of_unwritten(launch, shared * is_warned)
    for x in given.buffers:
        if x.is_written:
            arguments[x.name][...] = arrays[x.name]


def _item(array: Array, rank: int, index: tuple[int, ...]) -> Array:
    """The view of this rank at an index of the whole batch."""
    own = array.shape[: array.ndim - rank]
    pairs = zip(index[len(index) - len(own) :], own, strict=True)
    subscript: Any = *(0 if size == 1 else n for n, size in pairs), ...
    item: Array = array[subscript]
    return item


def _warn_of_unwritten(launch: LaunchState, buffers: Sequence[Buffer]) -> None:
    for name in (x.name for x in buffers if x.role is BufferRole.OUTPUT):
        tracked = launch.buffers[name]
        if (first := tracked.first_unwritten()) is not None:
            launch.warn(
                f"the OutputBuffer `{name}` is left partly unwritten: {tracked.written} of its "
                f"{tracked.array.size} elements were written, and `{name}{list(first)}` was not. "
                "Check the grid. If that is intended, store zeros first, or use a KernelBuffer.",
                launch.specialization.signature.location,
            )
