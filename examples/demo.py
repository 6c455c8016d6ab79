"""Runs softmax, matmul and attention, checks them against NumPy, and prints their times."""
# ruff: noqa: E402

import os
import time

# Such variables could hold NumPy's products to one thread. OpenBLAS reads them as it loads.
for name in [x for x in os.environ if x.startswith("OPENBLAS_")]:
    del os.environ[name]

import attention
import matmul
import numpy as np
import softmax


def timed(function, *args):
    start = time.perf_counter()
    function(*args)
    return time.perf_counter() - start


def best_time(function, *args):
    return min(timed(function, *args) for _ in range(5))


def show(name, shape, first, later, numpy):
    print(f"{name:<10}{shape:<20}{first:>12}{later:>13}{numpy:>11}", flush=True)


def compare(kernel, reference, shape, inputs, output, *scalars, rtol=0, atol=0):
    first = timed(kernel, *inputs, output, *scalars)
    later = best_time(kernel, *inputs, output, *scalars)
    np.testing.assert_allclose(output, reference(*inputs, *scalars), rtol=rtol, atol=atol)
    numpy = best_time(reference, *inputs, *scalars)
    show(kernel.__name__, shape, f"{first:.2f} s", f"{later * 1e3:.1f} ms", f"{numpy * 1e3:.1f} ms")
    time.sleep(0.2)  # NumPy's BLAS threads spin after a call, and would slow the next kernel


def main():
    rng = np.random.default_rng(0)
    show("kernel", "f32 shape", "first call", "later calls", "NumPy")

    x = rng.standard_normal((2000, 1000), np.float32)
    compare(softmax.softmax, softmax.reference, "2000 x 1000", [x], np.empty_like(x), rtol=1e-5)

    a, b = rng.standard_normal((2, 1000, 1000), np.float32)
    compare(matmul.matmul, np.matmul, "1000 x 1000 x 1000", [a, b], np.empty_like(a), atol=5e-4)

    q, k, v = rng.standard_normal((3, 4, 1000, 64), np.float32)
    o = np.empty_like(q)
    compare(
        attention.attention, attention.reference, "4 x 1000 x 64", [q, k, v], o, 1 / 8, atol=1e-5
    )

    print("\nAll three match NumPy. A first call compiles, unless the kernel is in the disk cache.")


if __name__ == "__main__":
    main()
