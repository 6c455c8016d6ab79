# RUN: %python %s | FileCheck %s
from stages import show_dispatch, zeros

import shark_tk as tk
import shark_tk.lang as tkl

M, N, K = tkl.sym.M, tkl.sym.N, tkl.sym.K


@tk.gen.thread(M, constants={N: 1024})
def total(x: tkl.InputBuffer[M, N, tkl.f32], y: tkl.OutputBuffer[M, tkl.f32]):
    y[tkl.program_id(0)] = tkl.sum(x[tkl.program_id(0), :])


show_dispatch(total, zeros(3, 1024), zeros(3), target="cuda:sm_80")
# Each of 256 threads loads four neighbours. Five shuffles sum a warp, and shared memory the rest.
# CHECK: workgroup_size = [256, 1, 1] subgroup_size = 32
# CHECK: stream.executable private @total
# CHECK: memref.load {{.*}} : memref<?xvector<4xf32>>
# CHECK-COUNT-5: gpu.shuffle xor
# CHECK-NOT: gpu.shuffle
# CHECK: memref.store {{.*}} #gpu.address_space<workgroup>
# CHECK-NEXT: }
# CHECK-NEXT: gpu.barrier
# CHECK-COUNT-2: vector.load {{.*}} #gpu.address_space<workgroup>>, vector<4xi32>
# CHECK-NOT: gpu.barrier
# CHECK: isolated_benchmark

show_dispatch(total, zeros(3, 1024), zeros(3), target="hip:gfx942")
# CHECK: subgroup_size = 64
# CHECK: stream.executable private @total
# CHECK-COUNT-6: gpu.shuffle xor
# CHECK-NOT: gpu.shuffle
# CHECK: isolated_benchmark


@tk.gen.thread(1)
def running(x: tkl.InputBuffer[32, tkl.i32], y: tkl.OutputBuffer[32, tkl.i32]):
    y[:] = tkl.cumsum(x[:], 0)


show_dispatch(running, zeros(32, dtype="i4"), zeros(32, dtype="i4"), target="metal")
# A scan within one subgroup is all shuffles, and its result stays in registers.
# CHECK-LABEL: stream.executable private @running
# CHECK-NOT: gpu.barrier
# CHECK-COUNT-5: gpu.shuffle xor
# CHECK-NOT: gpu.barrier
# CHECK: memref.store {{.*}} #spirv.storage_class<Function>
# CHECK-NOT: gpu.barrier
# CHECK: isolated_benchmark


@tk.gen.thread(1)
def read_back(x: tkl.KernelBuffer[64, tkl.i32], y: tkl.OutputBuffer[64, tkl.i32]):
    x[:] = tkl.arange(64)
    y[:] = x[::-1]


show_dispatch(read_back, zeros(64, dtype="i4"), zeros(64, dtype="i4"), target="vulkan")
# Other threads read what each stored, so the barrier must order the arrays too.
# CHECK-LABEL: stream.executable private @read_back
# CHECK: memref.store
# CHECK-NOT: memref.load
# CHECK: spirv.ControlBarrier {{.*}}UniformMemory
# CHECK: memref.load
# CHECK: isolated_benchmark


@tk.gen.thread(1)
def product(
    a: tkl.InputBuffer[64, K, tkl.f16],
    b: tkl.InputBuffer[K, 64, tkl.f16],
    c: tkl.OutputBuffer[64, 64, tkl.f32],
):
    result = tkl.constant((64, 64), tkl.f32, 0)
    for k in range(0, K, 16):
        result += a[:, k : k + 16] @ b[k : k + 16, :]
    c[:, :] = result


operands = zeros(64, 32, dtype="f2"), zeros(32, 64, dtype="f2"), zeros(64, 64)
show_dispatch(product, *operands, target="cuda:sm_75")
# Tensor cores are opt-in. An iteration waits for the last one's readers, fills shared memory,
# starts the next iteration's loads, and multiplies.
# CHECK-LABEL: stream.executable private @product
# CHECK: scf.for
# CHECK: gpu.barrier
# CHECK: vector.store {{.*}} #gpu.address_space<workgroup>
# CHECK: memref.load {{.*}} : memref<?xvector<4xi16>>
# CHECK: gpu.barrier
# CHECK-NOT: nvgpu
# CHECK: vector.load {{.*}} #gpu.address_space<workgroup>
# CHECK-COUNT-16: math.fma {{.*}} : vector<4xf32>
# CHECK-NOT: nvgpu
# CHECK: isolated_benchmark

show_dispatch(product, *operands, target="cuda:sm_90")
# CHECK-LABEL: stream.executable private @product
# CHECK: cp.async.wait_group 1
# CHECK-NEXT: gpu.barrier
# CHECK: cp.async.cg.shared.global
# CHECK: cp.async.commit_group
# CHECK-NOT: gpu.barrier
# CHECK-COUNT-2: nvgpu.ldmatrix {{.*}}transpose = false
# CHECK-COUNT-2: nvgpu.ldmatrix {{.*}}transpose = true
# CHECK-COUNT-8: nvgpu.mma.sync{{.*}}[16, 8, 16]
# CHECK-NOT: math.fma
# CHECK: isolated_benchmark

show_dispatch(product, *operands, target="hip:gfx942+tensor-cores")
# CHECK-LABEL: stream.executable private @product
# CHECK-COUNT-8: amdgpu.mfma 16x16x16
# CHECK-NOT: math.fma
# CHECK: isolated_benchmark
