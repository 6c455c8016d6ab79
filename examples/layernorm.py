"""Layer normalisation over rows. One kernel serves f32, f16 and bf16, and computes in f32."""

import numpy as np

import shark_tk as tk
import shark_tk.lang as tkl

M, K = tkl.sym.M, tkl.sym.K
T = tkl.DTypeVar("T")


@tk.gen.kernel(M)
def layernorm(
    x: tkl.InputBuffer[M, K, T],
    weight: tkl.InputBuffer[K, T],
    bias: tkl.InputBuffer[K, T],
    y: tkl.OutputBuffer[M, K, T],
    eps: tkl.f32 = 1e-5,
):
    i = tkl.program_id(0)
    row = tkl.to_dtype(x[i, :], tkl.f32)
    centred = row - tkl.mean(row)
    variance = tkl.mean(centred * centred)
    y[i, :] = centred * tkl.rsqrt(variance + eps) * weight[:] + bias[:]


def reference(x, weight, bias, eps=1e-5):
    x = x.astype(np.float64)
    centred = x - x.mean(axis=-1, keepdims=True)
    return centred / np.sqrt(x.var(axis=-1, keepdims=True) + eps) * weight + bias


if __name__ == "__main__":
    rng = np.random.default_rng(0)
    for dtype, tolerance in (np.float32, 1e-5), (np.float16, 1e-3):
        x = rng.standard_normal((37, 1001)).astype(dtype)
        weight, bias = rng.standard_normal((2, 1001)).astype(dtype)
        y = layernorm(x, weight, bias)
        np.testing.assert_allclose(y, reference(x, weight, bias), rtol=tolerance, atol=1e-5)
    print("layernorm matches NumPy")
