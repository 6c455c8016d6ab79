# RUN: %python %s | FileCheck %s
from stages import show, traced, zeros

import shark_tk as tk
import shark_tk.lang as tkl
from shark_tk.compiler.passes.accumulate import fuse_accumulators
from shark_tk.compiler.passes.dead_code import remove_dead_code


@tk.gen.thread(1)
def update(x: tkl.InputBuffer[4, 4, tkl.f32], y: tkl.KernelBuffer[4, 4, tkl.f32]):
    a = x[:, :]
    total = y[:, :] + a @ a  # no running sum yet
    total += a.T @ a
    for _ in tkl.range(3):
        total = total + a @ a.T + a * a
    y[:, :] = total


show(traced(update, zeros(4, 4), zeros(4, 4)), fuse_accumulators, remove_dead_code)
# CHECK-LABEL: after
# CHECK: [[Y:%\w+]] = load y
# CHECK: [[PRODUCT:%\w+]] = dot
# CHECK-NEXT: [[FIRST:%\w+]] = add [[Y]], [[PRODUCT]]
# CHECK: [[SECOND:%\w+]] = dot {{.*}}, [[FIRST]] : f32[4, 4]
# CHECK: = for {{.*}}, [[SECOND]] : f32[4, 4] {
# CHECK-NEXT: ^({{.*}}: index, [[TOTAL:%\w+]]: f32[4, 4])
# CHECK: [[THIRD:%\w+]] = dot {{.*}}, [[TOTAL]] : f32[4, 4]
# CHECK-NEXT: [[NEXT:%\w+]] = multiply_add {{.*}}, [[THIRD]] : f32[4, 4]
# CHECK-NEXT: yield [[NEXT]]
