"""The source of version1.vmfb, which uses every part of the format.

That file stands for those that users hold. Never export it again: add another beside it.
"""

import sys

import shark_tk as tk
import shark_tk.lang as tkl

M, N, K, B, ROWS = tkl.sym.M, tkl.sym.N, tkl.sym.K, tkl.sym.B, tkl.sym.ROWS
T = tkl.DTypeVar("T")


@tk.gen.kernel(tkl.cdiv(M, B), constants={B: 4}, requires=[N % 2 == 0, ROWS <= M])
def affine(
    a: tkl.InputBuffer[M, K, T],
    b: tkl.InputBuffer[K, 2 * N + 1, T],
    /,
    y: tkl.OutputBuffer[M, 2 * N + 1, T],
    scratch: tkl.TemporaryBuffer[M, tkl.f32],
    scalars: tkl.OutputBuffer[N / 2 + M // 4 + 4, tkl.f64],
    rows: ROWS,
    bias: tkl.InputBuffer[2 * N + 1, tkl.f32] | None = None,
    *,
    scale: T = 1.5,
    offset: tkl.f64 = float("inf"),
    seed: tkl.u64 = 2**63,
    flag: tkl.bool = True,
    options: tkl.Const = ("scaled", 2, tkl.f32, tkl.abs),
):
    m = tkl.program_id(0) * B
    _, factor, dtype, finish = options
    for n in range(0, 2 * N + 1, B):
        total = tkl.constant((B, B), dtype, 0) + scratch[m]
        for k in range(0, K, B):
            total = tkl.dot(tkl.load(a, (m, k), (B, B)), tkl.load(b, (k, n), (B, B)), total)
        if bias is not None:
            total += bias[n : n + B]
        is_wanted = (m + tkl.arange(B) < rows)[:, None]
        tkl.store(y, (m, n), finish(total * scale * factor), where=is_wanted)
    if m == 0:
        scalars[0], scalars[1], scalars[2] = offset, seed, flag


if __name__ == "__main__":
    affine.export(sys.argv[1], "cpu:x86-64-v3", variants={T: [tkl.f32, tkl.f16]})
