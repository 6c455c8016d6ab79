# RUN: %python %s | FileCheck %s
from stages import show_dispatch, zeros

import shark_tk as tk
import shark_tk.lang as tkl

M, N, K = tkl.sym.M, tkl.sym.N, tkl.sym.K


@tk.gen.thread(M)
def scale(x: tkl.InputBuffer[M, N, tkl.f32], y: tkl.OutputBuffer[M, N, tkl.f32], by: tkl.f32):
    y[tkl.program_id(0), :] = x[tkl.program_id(0), :] * by


show_dispatch(scale, zeros(3, 64), zeros(3, 64), 2)
# M and N are workload: the workgroup count comes from them, and they come from the input.
# CHECK: // iree-compile kernel.mlir {{.*}} --iree-input-demote-f64-to-f32=false {{.*}} -o kernel.vmfb
# CHECK-NEXT: // iree-run-module --module=kernel.vmfb {{.*}} --input=8x8xf32=1 --input=1
# CHECK-LABEL: module attributes
# CHECK: min_buffer_offset_alignment = 1,
# CHECK: stream.executable private @scale {
# CHECK-NEXT: stream.executable.export public @scale_dispatch workgroups(%arg0: index{{.*}}, %arg1: index{{.*}}) -> (index, index, index)
# CHECK: arith.index_cast %arg0
# CHECK: stream.return
# CHECK: func.func @scale_dispatch(%arg0: !stream.binding{{.*}}, %arg1: !stream.binding{{.*}}, %arg2: index{{.*}}, %arg3: index{{.*}}, %arg4: f32
# CHECK: stream.binding.subspan %arg0[{{.*}}] : !stream.binding -> memref<?xf32>
# CHECK: stream.dispatch.workgroup.id[0]
# CHECK: arith.mulf {{.*}} : vector<{{[0-9]+}}xf32>
# CHECK: util.func public @isolated_benchmark(%arg0: tensor<?x?xf32>{{.*}}, %arg1: f32{{.*}}) -> tensor<?x?xf32>
# CHECK: [[ROWS:%\w+]] = tensor.dim %arg0
# CHECK: [[COLUMNS:%\w+]] = tensor.dim %arg0
# CHECK: [[ZEROS:%\w+]] = flow.tensor.splat
# CHECK: [[Y:%\w+]] = flow.dispatch @scale::@scale_dispatch{{.}}[[ROWS]], [[COLUMNS]]{{.}}(%arg0, [[ZEROS]], {{.*}} -> [[ZEROS]]
# CHECK: util.return [[Y]]

show_dispatch(scale.bind({M: 3, N: 64}), zeros(3, 64), zeros(3, 64), 2)
# As constants, they leave no workload and no dynamic size.
# CHECK-LABEL: module attributes
# CHECK: stream.executable.export public @scale_dispatch workgroups() -> (index, index, index)
# CHECK: func.func @scale_dispatch(%arg0: !stream.binding{{.*}}, %arg1: !stream.binding{{.*}}, %arg2: f32
# CHECK: stream.binding.subspan %arg0[{{.*}}] : !stream.binding -> memref<192xf32>
# CHECK: arith.mulf {{.*}} : vector<{{[0-9]+}}xf32>
# CHECK: util.func public @isolated_benchmark(%arg0: tensor<3x64xf32>{{.*}}, %arg1: f32{{.*}}) -> tensor<3x64xf32>
# CHECK-NOT: tensor.dim
# CHECK: flow.dispatch @scale::@scale_dispatch(%arg0,


@tk.gen.thread(K)
def count(y: tkl.OutputBuffer[K, tkl.i32], total: tkl.KernelBuffer[1, tkl.i32]):
    y[tkl.program_id(0)] = tkl.atomic_add(total, 0, 1)


show_dispatch(count, zeros(3, dtype="i4"), zeros(1, dtype="i4"))
# No input gives K, so it is an argument. The KernelBuffer goes in and comes back.
# CHECK-LABEL: module attributes
# CHECK: stream.executable private @count {
# CHECK: util.func public @isolated_benchmark(%arg0: tensor<1xi32>{{.*}}, %arg1: index{{.*}}) -> (tensor<?xi32>, tensor<1xi32>)
# CHECK: cf.assert {{.*}} "the argument `K` must not be negative"
# CHECK: flow.dispatch @count::@count_dispatch[%arg1]({{.*}}, %arg0, {{.*}}) : {{.*}} -> ({{.*}}, %arg0)
