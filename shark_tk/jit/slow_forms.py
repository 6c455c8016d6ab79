"""Warns, on the user's line, of a launch whose time grows with the square of a scan's length."""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence

from shark_tk.compiler.analysis.materialization import MaterializationPolicy, is_eager, scan_room
from shark_tk.errors import warn_at
from shark_tk.ir import ops, symbolic
from shark_tk.ir.core import Op, Program
from shark_tk.ir.symbolic import Symbol
from shark_tk.jit.builds import Build, with_compiler
from shark_tk.targets.cpu import CpuTarget

_LONG_SCAN = 1 << 16  # a shorter one is not worth a warning, even where no room is kept for it


def lazy_scans(program: Program) -> list[Op]:
    """The scans that are too long to be materialised whatever reads them."""
    return [x for x in program.body.walk() if isinstance(x.primitive, ops.Scan) and not is_eager(x)]


def warn_of_quadratic_scans(
    build: Build, scans: Sequence[Op], values: Mapping[Symbol, int]
) -> None:
    """Only a launch with a long scan lowers the program, to see how that is read."""
    if all(_elements(op, values) <= _LONG_SCAN for op in scans):
        return
    compilation = build.compilation
    if build.rescanned is None:
        loop_ir = with_compiler(compilation.lower).loop_ir
        room = scan_room(loop_ir.program, loop_ir.rescanned, MaterializationPolicy())
        limit = room if isinstance(compilation.target, CpuTarget) else _LONG_SCAN
        build.rescanned = dict.fromkeys(loop_ir.rescanned, limit)
    for op, limit in build.rescanned.items():
        if _elements(op, values) > limit:
            warn_at(
                "this scan is not read in order, and is too long to keep in scratch, so its time "
                "grows with the square of its length. Store it in a TemporaryBuffer first.",
                op.location,
            )


def _elements(scan: Op, values: Mapping[Symbol, int]) -> int:
    """An extent that depends on data counts as 1."""
    known = (x for x in scan.results[0].shape if symbolic.symbols_in([x]) <= values.keys())
    return math.prod(int(symbolic.evaluate(x, values, in_kernel=True)) for x in known)
