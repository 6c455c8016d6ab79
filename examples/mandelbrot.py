"""The Mandelbrot set, with a plain Python loop that each block of pixels leaves when it is done."""

import numpy as np

import shark_tk as tk
import shark_tk.lang as tkl

H, W, BLOCK = tkl.sym.H, tkl.sym.W, tkl.sym.BLOCK


@tk.gen.kernel(tkl.cdiv(W, BLOCK), H, constants={BLOCK: 32})
def mandelbrot(
    xs: tkl.InputBuffer[W, tkl.f64],
    ys: tkl.InputBuffer[H, tkl.f64],
    steps: tkl.OutputBuffer[H, W, tkl.i32],
    limit: tkl.i32,
):
    w, h = tkl.program_id(0) * BLOCK, tkl.program_id(1)
    # The padding lies outside the set, so it never keeps the loop going.
    x, y = tkl.load(xs, (w,), (BLOCK,), pad=3.0), ys[h]
    real = imag = tkl.constant((BLOCK,), tkl.f64, 0.0)
    count = tkl.constant((BLOCK,), tkl.i32, 0)
    for _ in range(limit):
        is_inside = real * real + imag * imag <= 4
        if not tkl.any(is_inside):
            break
        count += is_inside
        real, imag = real * real - imag * imag + x, 2 * real * imag + y
    steps[h, w : w + BLOCK] = count


def reference(xs, ys, limit):
    c = xs + 1j * ys[:, None]
    z, steps = np.zeros_like(c), np.zeros(c.shape, np.int32)
    for _ in range(limit):
        is_inside = z.real**2 + z.imag**2 <= 4
        steps += is_inside
        z[is_inside] = z[is_inside] ** 2 + c[is_inside]
    return steps


if __name__ == "__main__":
    xs, ys = np.linspace(-2.1, 0.7, 77), np.linspace(-1.15, 1.15, 27)
    steps = mandelbrot(xs, ys, limit=40)
    np.testing.assert_array_equal(steps, reference(xs, ys, 40))
    for row in steps:
        print("".join(" .:-=+*%@"[count // 5] for count in row))
    print("mandelbrot matches NumPy")
