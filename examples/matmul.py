"""A blocked matrix product. Tiles that reach past an edge are padded, so any shape works."""

import numpy as np

import shark_tk as tk
import shark_tk.lang as tkl

M, N, K = tkl.sym.M, tkl.sym.N, tkl.sym.K
BM, BN, BK = tkl.sym.BM, tkl.sym.BN, tkl.sym.BK


@tk.gen.thread(tkl.cdiv(M, BM), tkl.cdiv(N, BN), constants={BM: 256, BN: 256, BK: 256})
def matmul(
    a: tkl.InputBuffer[M, K, tkl.f32],
    b: tkl.InputBuffer[K, N, tkl.f32],
    c: tkl.OutputBuffer[M, N, tkl.f32],
):
    m, n = tkl.program_id(0) * BM, tkl.program_id(1) * BN

    @tkl.for_loop(0, K, BK, init_args=[tkl.constant((BM, BN), tkl.f32, 0.0)])
    def total(k, acc):
        return tkl.dot(tkl.load(a, (m, k), (BM, BK)), tkl.load(b, (k, n), (BK, BN)), acc)

    tkl.store(c, (m, n), total[0])


if __name__ == "__main__":
    rng = np.random.default_rng(0)
    a, b = rng.standard_normal((300, 500), np.float32), rng.standard_normal((500, 270), np.float32)
    c = np.empty((300, 270), np.float32)
    matmul(a, b, c)
    np.testing.assert_allclose(c, a @ b, atol=2e-4)
    print("matmul matches NumPy")
