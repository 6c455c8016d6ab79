# RUN: %python %s | FileCheck %s
from stages import show, traced, zeros

import shark_tk as tk
import shark_tk.lang as tkl
from shark_tk.compiler.passes.cse import eliminate_common_subexpressions
from shark_tk.compiler.passes.dead_code import remove_dead_code


@tk.gen.thread(1)
def twice(x: tkl.InputBuffer[8, tkl.f32], y: tkl.KernelBuffer[8, tkl.f32]):
    y[:] = tkl.exp(x[:]) + tkl.exp(x[:]) + y[:]
    y[:] = y[:] * y[:]


show(traced(twice, zeros(8), zeros(8)), eliminate_common_subexpressions, remove_dead_code)
# CHECK: = exp
# CHECK: = exp
# CHECK-LABEL: after
# CHECK: [[E:%\w+]] = exp
# CHECK-NEXT: add [[E]], [[E]]
# A load after a store is not the load before it.
# CHECK: store y
# CHECK: [[NEW:%\w+]] = load y
# CHECK: mul [[NEW]],


@tk.gen.thread(1)
def squared(y: tkl.KernelBuffer[8, tkl.f32]):
    y[0] = y[1] * y[1]
    y[2] = y[1]


show(traced(squared, zeros(8)), eliminate_common_subexpressions, remove_dead_code)
# CHECK-LABEL: after
# CHECK: [[ONCE:%\w+]] = load y
# CHECK-NEXT: mul [[ONCE]], [[ONCE]]
# CHECK: store y
# CHECK: = load y
