"""Fused attention: a running softmax over blocks of keys, so no L x L matrix is ever made."""

import numpy as np

import shark_tk as tk
import shark_tk.lang as tkl

H, L, D = tkl.sym.H, tkl.sym.L, tkl.sym.D
BM, BN = tkl.sym.BM, tkl.sym.BN


@tk.gen.thread(tkl.cdiv(L, BM), H, constants={BM: 64, BN: 64})
def attention(
    q: tkl.InputBuffer[H, L, D, tkl.f32],
    k: tkl.InputBuffer[H, L, D, tkl.f32],
    v: tkl.InputBuffer[H, L, D, tkl.f32],
    o: tkl.OutputBuffer[H, L, D, tkl.f32],
    scale: tkl.f32,
):
    m, h = tkl.program_id(0) * BM, tkl.program_id(1)
    queries = tkl.load(q, (h, m, 0), (BM, D)) * scale
    start = [
        tkl.constant((BM, 1), tkl.f32, float("-inf")),
        tkl.constant((BM, 1), tkl.f32, 0.0),
        tkl.constant((BM, D), tkl.f32, 0.0),
    ]

    @tkl.for_loop(0, L, BN, init_args=start)
    def state(n, top, total, acc):
        scores = tkl.dot(queries, tkl.load(k, (h, n, 0), (BN, D)).T)
        scores = tkl.where(n + tkl.arange(BN) < L, scores, float("-inf"))
        new_top = tkl.maximum(top, tkl.max(scores, axis=1, keepdims=True))
        p, decay = tkl.exp(scores - new_top), tkl.exp(top - new_top)
        total = total * decay + tkl.sum(p, axis=1, keepdims=True)
        return new_top, total, tkl.dot(p, tkl.load(v, (h, n, 0), (BN, D)), acc * decay)

    tkl.store(o, (h, m, 0), state[2] / state[1])


def reference(q, k, v, scale):
    scores = scale * q @ k.swapaxes(-1, -2)
    weights = np.exp(scores - scores.max(axis=-1, keepdims=True, initial=-np.inf))
    return weights / weights.sum(axis=-1, keepdims=True) @ v


if __name__ == "__main__":
    q, k, v = np.random.default_rng(0).standard_normal((3, 4, 200, 64), np.float32)
    o = np.empty_like(q)
    attention(q, k, v, o, scale=64**-0.5)
    np.testing.assert_allclose(o, reference(q, k, v, 64**-0.5), atol=1e-5)
    print("attention matches NumPy")
