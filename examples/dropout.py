"""Dropout with no stored mask: each element's fate follows from the seed and its position."""

import numpy as np

import shark_tk as tk
import shark_tk.lang as tkl

N, BLOCK = tkl.sym.N, tkl.sym.BLOCK


@tk.gen.kernel(tkl.cdiv(N, BLOCK), constants={BLOCK: 1024})
def dropout(
    x: tkl.InputBuffer[N, tkl.f32], y: tkl.OutputBuffer[N, tkl.f32], p: tkl.f32, seed: tkl.u64
):
    positions = tkl.program_id(0) * BLOCK + tkl.arange(BLOCK)
    is_kept = tkl.rand(seed, positions) >= p
    y[positions] = tkl.where(is_kept, x[positions] / (1 - p), 0.0)


if __name__ == "__main__":
    x = np.random.default_rng(0).uniform(1, 2, 100_003).astype(np.float32)
    y = dropout(x, p=0.25, seed=7)
    is_kept = y != 0
    np.testing.assert_allclose(y[is_kept], x[is_kept] / 0.75, rtol=1e-6)
    np.testing.assert_allclose(is_kept.mean(), 0.75, atol=0.005)

    # The same seed gives the same mask, as a backward pass needs. Another is independent of it.
    np.testing.assert_array_equal(dropout(np.ones_like(x), p=0.25, seed=7) != 0, is_kept)
    is_kept_twice = is_kept & (dropout(x, p=0.25, seed=8) != 0)
    np.testing.assert_allclose(is_kept_twice.mean(), 0.75**2, atol=0.005)
    print("dropout matches NumPy")
