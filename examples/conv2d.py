"""A 2-D convolution as a sum of matrix products, one per tap. Channels come last.

The output is as large as the image. A load outside the image reads zeros, which is the padding.
"""

import numpy as np

import shark_tk as tk
import shark_tk.lang as tkl

H, W, C, F = tkl.sym.H, tkl.sym.W, tkl.sym.C, tkl.sym.F
R, S, BW = tkl.sym.R, tkl.sym.S, tkl.sym.BW


@tk.gen.kernel(tkl.cdiv(W, BW), H, constants={BW: 64}, requires=[R % 2 == 1, S % 2 == 1])
def conv2d(
    image: tkl.InputBuffer[H, W, C, tkl.f32],
    filters: tkl.InputBuffer[R, S, C, F, tkl.f32],
    out: tkl.OutputBuffer[H, W, F, tkl.f32],
):
    w, h = tkl.program_id(0) * BW, tkl.program_id(1)
    total = tkl.constant((BW, F), tkl.f32, 0.0)
    for r in range(R):
        for s in range(S):
            pixels = tkl.load(image, (h + r - R // 2, w + s - S // 2, 0), (BW, C))
            total += pixels @ filters[r, s]
    tkl.store(out, (h, w, 0), total)


def reference(image, filters):
    rows, columns = filters.shape[:2]
    padded = np.pad(image, [(rows // 2,) * 2, (columns // 2,) * 2, (0, 0)])
    windows = np.lib.stride_tricks.sliding_window_view(padded, (rows, columns), axis=(0, 1))
    return np.einsum("hwcrs,rscf->hwf", windows, filters, dtype=np.float64)


if __name__ == "__main__":
    rng = np.random.default_rng(0)
    image = rng.standard_normal((23, 75, 5), np.float32)
    for taps in (3, 3), (1, 7):
        filters = rng.standard_normal((*taps, 5, 19), np.float32)
        np.testing.assert_allclose(conv2d(image, filters), reference(image, filters), atol=2e-5)
    print("conv2d matches NumPy")
