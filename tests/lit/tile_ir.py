# RUN: %python %s | FileCheck %s
from stages import show, traced, zeros

import shark_tk as tk
import shark_tk.lang as tkl
from examples.matmul import BK, BM, BN, matmul
from examples.softmax import K, M, softmax

show(traced(softmax, zeros(3, 5), zeros(3, 5)))
# CHECK-LABEL: kernel softmax(x: input f32[M, K], y: output f32[M, K]) grid=(M,) workload=(K, M)
# CHECK: [[I:%\w+]] = program_id 0 : index
# CHECK: [[ROW:%\w+]] = load x[_, d0] [[I]], {{.*}} : f32[K]
# CHECK-NEXT: [[TOP:%\w+]] = reduce max axes=[0] [[ROW]] : f32
# CHECK-NEXT: [[SHIFTED:%\w+]] = sub [[ROW]], [[TOP]] : f32[K]
# CHECK-NEXT: [[E:%\w+]] = exp [[SHIFTED]] : f32[K]
# CHECK-NEXT: [[SUM:%\w+]] = reduce sum axes=[0] [[E]] : f32
# CHECK-NEXT: [[Y:%\w+]] = div [[E]], [[SUM]] : f32[K]
# CHECK: store y[_, d0] shape=(K,) [[I]], {{.*}}, [[Y]]

show(traced(softmax.bind({M: 3, K: 5}), zeros(3, 5), zeros(3, 5)))
# CHECK-LABEL: kernel softmax(x: input f32[3, 5], y: output f32[3, 5]) grid=(3,) workload=()
# CHECK: load x[_, d0] {{.*}} : f32[5]
# CHECK: store y[_, d0] shape=(5,)

show(traced(matmul.bind({BM: 8, BN: 16, BK: 4}), zeros(3, 5), zeros(5, 7), zeros(3, 7)))
# CHECK-LABEL: kernel matmul(
# CHECK: grid=(cdiv(M, 8), cdiv(N, 16)) workload=(K, M, N)
# CHECK: [[DEPTH:%\w+]] = symbolic K : index
# CHECK: [[TOTAL:%\w+]] = for %{{[0-9]+}}, [[DEPTH]], {{.*}} : f32[8, 16] {
# CHECK-NEXT: ^([[STEP:%\w+]]: index, [[ACC:%\w+]]: f32[8, 16])
# CHECK: [[A:%\w+]] = load a[d0, d1] %{{[0-9]+}}, [[STEP]], {{.*}} : f32[8, 4]
# CHECK: [[B:%\w+]] = load b[d0, d1] [[STEP]], {{.*}} : f32[4, 16]
# CHECK-NEXT: [[NEXT:%\w+]] = dot [[A]], [[B]], [[ACC]] : f32[8, 16]
# CHECK-NEXT: yield [[NEXT]]
# CHECK: store c[d0, d1] shape=(8, 16) {{.*}}, [[TOTAL]]


@tk.gen.thread(1)
def parameters(
    y: tkl.KernelBuffer[4, tkl.f16], t: tkl.TemporaryBuffer[K, tkl.i8], scale: tkl.f16, steps: K
):
    if steps > 2:
        y[0] = scale


show(traced(parameters, zeros(4, dtype="f2"), 1.0, 3))
# CHECK-LABEL: kernel parameters(y: inout f16[4], t: temporary i8[K], scale: f16, steps: index = K)
# CHECK: [[SCALE:%\w+]] = argument scale : f16
# CHECK: [[STEPS:%\w+]] = symbolic K : index
# CHECK: [[IS_MORE:%\w+]] = gt [[STEPS]], {{.*}} : bool
# CHECK-NEXT: if [[IS_MORE]] {
# CHECK: store y[_] shape=() {{.*}}, [[SCALE]]
# CHECK-NEXT: } else {
