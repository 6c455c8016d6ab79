# RUN: %python %s | FileCheck %s
from stages import show, traced, zeros

import shark_tk as tk
import shark_tk.lang as tkl
from shark_tk.compiler.passes.accumulate import fuse_accumulators
from shark_tk.compiler.passes.dead_code import remove_dead_code


@tk.gen.thread(1)
def update(x: tkl.InputBuffer[4, 4, tkl.f32], y: tkl.KernelBuffer[4, 4, tkl.f32]):
    y[:, :] = y[:, :] + x[:, :] @ x[:, :]


show(traced(update, zeros(4, 4), zeros(4, 4)), fuse_accumulators, remove_dead_code)
# CHECK: = dot
# CHECK-NEXT: = add
# CHECK-LABEL: after
# CHECK: [[Y:%\w+]] = load y
# CHECK: [[SUM:%\w+]] = dot {{.*}}, [[Y]] : f32[4, 4]
# CHECK-NEXT: store y[d0, d1] {{.*}}, [[SUM]]
