# RUN: %python %s | FileCheck %s
from stages import show, traced, zeros

import shark_tk as tk
import shark_tk.lang as tkl
from shark_tk.compiler.passes.dead_code import remove_dead_code


@tk.gen.thread(1)
def wasteful(x: tkl.InputBuffer[8, tkl.f32], y: tkl.OutputBuffer[8, tkl.f32]):
    tkl.log(x[:])

    @tkl.for_loop(4, init_args=[x[:], x[:]])
    def state(i, used, unused):
        return tkl.sqrt(used), tkl.exp(unused)

    y[:] = state[0]


show(traced(wasteful, zeros(8), zeros(8)), remove_dead_code)
# CHECK: = log
# CHECK: = exp
# CHECK-LABEL: after
# CHECK-NOT: = log
# CHECK: [[RESULT:%\w+]] = for {{.*}} : f32[8] {
# CHECK-NEXT: ^({{.*}}: index, [[USED:%\w+]]: f32[8])
# CHECK-NEXT: [[NEXT:%\w+]] = sqrt [[USED]]
# CHECK-NEXT: yield [[NEXT]]
# CHECK: store y[d0] {{.*}}, [[RESULT]]
