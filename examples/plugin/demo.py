"""Runs a kernel on the plug-in's device. Nothing here imports the plug-in."""

import numpy as np

import shark_tk as tk
import shark_tk.lang as tkl

M, N = tkl.sym.M, tkl.sym.N


@tk.gen.kernel(M)
def centred(x: tkl.InputBuffer[M, N, tkl.f32], y: tkl.OutputBuffer[M, N, tkl.f32]):
    row = x[tkl.program_id(0), :]
    y[tkl.program_id(0), :] = row - tkl.mean(row)


if __name__ == "__main__":
    toy = tk.Device("toy")
    x = np.arange(12, dtype=np.float32).reshape(3, 4)
    expected = x - x.mean(axis=1, keepdims=True)

    y = centred(tk.asarray(x, toy))  # a launch runs where its arrays are
    np.testing.assert_array_equal(y.numpy(), expected)
    with tk.gen.LaunchContext(device=toy):  # host arrays are copied there and back
        np.testing.assert_array_equal(centred(x), expected)
    print(f"{y.device}, of DLPack type {y.__dlpack_device__()[0]}, matches NumPy")
