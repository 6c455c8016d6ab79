"""A histogram of integers, counted with atomics. Values that name no bin are ignored."""

import numpy as np

import shark_tk as tk
import shark_tk.lang as tkl

N, BINS, BLOCK = tkl.sym.N, tkl.sym.BINS, tkl.sym.BLOCK


@tk.gen.kernel(tkl.cdiv(N, BLOCK), constants={BLOCK: 1024})
def histogram(
    values: tkl.InputBuffer[N, tkl.i32], counts: tkl.OutputBuffer[BINS, tkl.i32], bins: BINS
):
    # The last block reaches past the end. Padding it with 0 would add to bin 0, and -1 is no bin.
    block = tkl.load(values, (tkl.program_id(0) * BLOCK,), (BLOCK,), pad=-1)
    tkl.atomic_add(counts, block, 1)


def reference(values, bins):
    return np.bincount(values[(values >= 0) & (values < bins)], minlength=bins)


if __name__ == "__main__":
    values = np.random.default_rng(0).integers(-5, 60, 100_003, np.int32)
    np.testing.assert_array_equal(histogram(values, bins=50), reference(values, 50))
    print("histogram matches NumPy")
