"""Program slicing: keeps only what the contents of some buffers depend on."""

from __future__ import annotations

import dataclasses
from collections.abc import Collection
from typing import Any

from shark_tk.compiler.autodiff.tapes import Gauge
from shark_tk.compiler.passes.cse import eliminate_common_subexpressions
from shark_tk.compiler.passes.dead_code import remove_dead_code
from shark_tk.compiler.passes.licm import hoist_invariants
from shark_tk.compiler.passes.specialize import clone_program
from shark_tk.ir import symbolic, use_def
from shark_tk.ir.core import Program


def sliced(program: Program, wanted: Collection[str], *, keeps_gauges: bool = True) -> Program:
    """A copy with no other written buffer, unless these need it. It is tidied too."""
    copy = clone_program(program)
    eliminate_common_subexpressions(copy)
    needs: dict[Any, list[Any]] = {**use_def.use_def_graph(copy.body)}
    gauges = {x.symbol: x.name for x in copy.buffers if isinstance(x, Gauge)}
    for buffer in copy.buffers if keeps_gauges else ():
        needs[buffer.name] = [gauges.get(x, x) for x in symbolic.symbols_in(buffer.shape)]
    for op in copy.body.walk():
        if written := op.primitive.writes:
            needs.setdefault(written.name, []).append(op)
        if read := op.primitive.reads:
            needs[op.result].append(read.name)
    live = use_def.reachable(wanted, needs)

    def is_dead(buffer: Any) -> bool:
        return bool(buffer and buffer.is_written and buffer.name not in live)

    copy.body.replace_ops(lambda op: [] if is_dead(op.primitive.writes) else [op])
    remove_dead_code(copy)
    hoist_invariants(copy)
    eliminate_common_subexpressions(copy)
    buffers = tuple(x for x in copy.buffers if not is_dead(x))
    sizes = symbolic.symbols_in(dim for x in buffers for dim in x.shape)
    kept = [x for x in copy.workload if x not in gauges or x in sizes]
    return dataclasses.replace(copy, buffers=buffers, workload=tuple(kept))
