"""Keeps the threads of a subgroup in the same iteration of a loop, where LLVM would part them.

If an iteration ends with a masked store, LLVM may merge that with one before the loop. The threads
that skip the store then have a loop of their own, which it copies, barriers and all.
"""

from __future__ import annotations

from typing import Any

from iree.compiler import ir

from shark_tk.compiler.codegen.common import simd

_COLLECTIVES = "gpu.barrier", "gpu.shuffle"
_LOOPS = "scf.for", "scf.while"


def keep_latches(op: Any) -> bool:
    """Ends each loop that has a collective with empty assembly. Returns whether `op` has one."""
    blocks = [block for region in op.regions for block in region]
    found = [keep_latches(inner.operation) for block in blocks for inner in list(block)]
    if any(found) and op.name in _LOOPS:
        with ir.InsertionPoint.at_block_terminator(blocks[-1]):
            simd.assembly_statement("", [], [])
    return any(found) or op.name in _COLLECTIVES
