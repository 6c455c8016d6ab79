# RUN: %python %s | FileCheck %s
from stages import show, traced, zeros

import shark_tk as tk
import shark_tk.lang as tkl
from shark_tk.compiler.analysis.lane_costs import LaneCosts
from shark_tk.compiler.passes.licm import hoist_invariants
from shark_tk.compiler.passes.loop_vectorization import vectorize_loops
from shark_tk.compiler.passes.scalar_promotion import promote_accumulators

N = tkl.sym.N


@tk.gen.thread(1)
def total(x: tkl.InputBuffer[N, tkl.f32], y: tkl.KernelBuffer[1, tkl.f32]):
    for j in range(N):
        y[0] += x[j]


def vectorize(program):
    hoist_invariants(program)
    promote_accumulators(program)
    program.body = vectorize_loops(program, LaneCosts(vector_bytes=32), []).body


show(traced(total, zeros(8), zeros(1)), vectorize)
# CHECK: for %
# CHECK: store y
# CHECK-LABEL: after
# The total is loaded and stored once, round a choice of the tile's sum or the original loop.
# CHECK: load y
# CHECK: if
# CHECK: [[X:%\w+]] = load x[d0] {{.*}} : f32[N]
# CHECK: reduce sum
# CHECK: for %
# CHECK-NOT: load y
# CHECK: }
# CHECK: store y
