# RUN: %python %s | FileCheck %s
from stages import show_schedule, zeros

from examples.matmul import matmul
from examples.softmax import softmax

show_schedule(softmax, zeros(3, 50), zeros(3, 50))
# Three passes along a row. The second stores the exponentials, and while it is busy with them it
# prefetches the next program's row and this one's output.
# CHECK-LABEL: schedule softmax for cpu:x86-64-v3
# CHECK-NEXT: grid: pid0 (fastest first), in at most 256 chunks
# CHECK-NEXT: scratch: 131200 bytes
# CHECK-NEXT:   s0: f32[32768] at 0, strides [1]
# CHECK-NEXT: nest %v0
# CHECK-NEXT:   for d0: 8 lanes
# CHECK-NEXT:     main loop: unrolling 4, guards dropped 0
# CHECK-NEXT:     remainder loop
# CHECK-NEXT: nest s0, %v1
# CHECK-NEXT:   prefetch x at pid0 + 1
# CHECK-NEXT:   prefetch y at pid0 + 0
# CHECK-NEXT:   for d0: 8 lanes
# CHECK-NEXT:     main loop: unrolling 4, guards dropped 1, with and without prefetches, summed in blocks of 4096
# CHECK-NEXT:     remainder loop, summed in blocks of 1024
# CHECK-NEXT: nest y

show_schedule(matmul, zeros(3, 5), zeros(5, 7), zeros(3, 7))
# The product takes over the nests that load its operands. How much of its result is stored then
# chooses among three forms, at run time.
# CHECK-LABEL: schedule matmul for cpu:x86-64-v3
# CHECK-NEXT: grid: pid0, pid1 (fastest first), in at most 256 chunks, 8 workgroups apart
# CHECK-NEXT: operand s2: 14 kept for later programs, by (pid1, %i0)
# CHECK:        s2: f32[256, 256] at {{[0-9]+}}, strides [16, 1], in panels of 16
# CHECK:      nest s1 (line {{[0-9]+}}): left to its product
# CHECK-NEXT: nest s2 (line {{[0-9]+}}): left to its product
# CHECK:      product s0
# CHECK-NEXT:   only as far as is stored: d0, d1
# CHECK-NEXT:   skinny GEMM: outer products, micro-tile 4x16, if d0 stops by 24
# CHECK-NEXT:     operand s1: packed
# CHECK-NEXT:     operand s2: read in place, prefetched
# CHECK:        skinny GEMM: inner products, micro-tile 4x8, if d1 stops by 8
# CHECK-NEXT:     operand s1: read in place, prefetched
# CHECK-NEXT:     operand s2: packed
# CHECK-NEXT:   register-blocked GEMM: micro-tile 6x16
# CHECK-NEXT:     operand s1: packed a strip at a time, prefetched
# CHECK-NEXT:     operand s2: packed, prefetched
# CHECK:      nest c
# CHECK:          main loop: unrolling 4, guards dropped 2
