# RUN: %python %s | FileCheck %s
from stages import show, traced, zeros

import shark_tk as tk
import shark_tk.lang as tkl
from shark_tk.compiler.passes.branches import sink_branch_results
from shark_tk.compiler.passes.dead_code import remove_dead_code

N = tkl.sym.N


@tk.gen.thread(1)
def either(x: tkl.InputBuffer[N, tkl.f32], y: tkl.OutputBuffer[N, tkl.f32], flag: tkl.bool):
    row = x[:]
    if flag:
        row = row / tkl.sum(row)
    y[:] = row


show(traced(either, zeros(8), zeros(8), True), sink_branch_results, remove_dead_code)
# CHECK: = if {{.*}} : f32[N] {
# CHECK-LABEL: after
# CHECK: [[FLAG:%\w+]] = argument flag
# CHECK: [[ROW:%\w+]] = load x
# CHECK: [[SUM:%\w+]] = if [[FLAG]] : f32 {
# CHECK-NEXT: reduce sum axes=[0] [[ROW]]
# CHECK: [[SCALED:%\w+]] = div [[ROW]], [[SUM]] : f32[N]
# CHECK-NEXT: [[EITHER:%\w+]] = where [[FLAG]], [[SCALED]], [[ROW]] : f32[N]
# CHECK-NEXT: store y[d0] {{.*}}, [[EITHER]]
