"""Softmax over the rows of a matrix. One compile serves every shape."""

import numpy as np

import shark_tk as tk
import shark_tk.lang as tkl

M, K = tkl.sym.M, tkl.sym.K


@tk.gen.thread(M)
def softmax(x: tkl.InputBuffer[M, K, tkl.f32], y: tkl.OutputBuffer[M, K, tkl.f32]):
    i = tkl.program_id(0)
    row = x[i, :]
    e = tkl.exp(row - tkl.max(row))
    y[i, :] = e / tkl.sum(e)


def reference(x):
    e = np.exp(x - x.max(axis=-1, keepdims=True))
    return e / e.sum(axis=-1, keepdims=True)


if __name__ == "__main__":
    x = np.random.default_rng(0).standard_normal((37, 1000), np.float32)
    y = np.empty_like(x)
    softmax(x, y)
    np.testing.assert_allclose(y, reference(x), rtol=1e-5)
    print("softmax matches NumPy")
