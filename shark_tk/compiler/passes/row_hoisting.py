"""Loads a program's row of an input once, if an inner loop reads it again for each outer iteration.

When programs run side by side, that row is then gathered once, into a tile that lies along lanes.
"""

from __future__ import annotations

from shark_tk.compiler.analysis.lane_costs import trip_count
from shark_tk.ir import ops, use_def
from shark_tk.ir.builder import OpBuilder
from shark_tk.ir.core import Op, Program, Value


def hoist_rows(program: Program, varying: set[Value]) -> None:
    """Works in place. `varying` are the values that differ from one lane to the next."""
    program.body.replace_ops(lambda op: [*_take_rows(op, varying), op])


def _take_rows(outer: Op, varying: set[Value]) -> list[Op]:
    """Makes the loads in a loop's inner loops read from rows, and returns the loads of those."""
    if not isinstance(outer.primitive, ops.Loop):
        return []
    (body,), builder = outer.regions, OpBuilder(location=outer.location)
    local = use_def.local_values(body)
    for inner in (op for op in body.walk() if isinstance(op.primitive, ops.For)):
        counter, width = inner.regions[0].arguments[0], trip_count(inner)
        for op in inner.regions[0].walk():
            load = op.primitive
            if not isinstance(load, ops.Load) or load.shape or load.buffer.is_written:
                continue
            rows, mask, pad = op[load.starts][:-1], op[load.mask], op[load.pad]
            is_along_row = op[load.starts][-1:] == [counter] and counter not in varying
            is_zero = repr(ops.constant_of(pad.primitive)) in ("0", "0.0", "False")  # not -0.0
            is_plain = ops.constant_of(mask.primitive) and is_zero
            is_own = local.isdisjoint(rows) and not varying.isdisjoint(rows)
            if is_along_row and is_plain and is_own and width == load.buffer.shape[-1]:
                whole = ops.Load(
                    (load.buffer.shape[-1],), (*load.ramps[:-1], ops.Ramp(0)), load.buffer
                )
                always, zero = builder.constant(True, mask.dtype), builder.zeros(pad.type)
                row = builder.value(whole, *rows, builder.constant(0), always, zero)
                op.primitive, op.operands = ops.Take((), (None,)), [counter, row]
    return builder.region.ops
