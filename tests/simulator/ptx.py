"""Launches PTX that shark_tk did not compile, on the CUDA device."""

import ctypes
import re
import struct

import numpy as np

import shark_tk as tk
from shark_tk.runtime.launch.vendor import VendorCode, VendorKernel


def launch(ptx, grid, threads, shared_bytes, *arguments):
    """Each argument is an array, which is copied there and back, an int, or a float for an f32.

    Two null pointers follow them, for the scratch that Triton may ask for.
    """
    device, (entry,) = tk.Device("cuda"), re.findall(r"\.entry (\w+)", ptx)
    kernel = VendorKernel(VendorCode(ptx, entry, threads, shared_bytes, (), 1), device)
    copies = {n: tk.asarray(x, device) for n, x in enumerate(arguments) if np.ndim(x)}
    values = [copies[n]._memory.address if n in copies else x for n, x in enumerate(arguments)]
    packed = [struct.pack("f" if isinstance(x, float) else "q", x) for x in [*values, 0, 0]]
    sizes = *grid, *[1] * (3 - len(grid)), threads, 1, 1, shared_bytes
    with kernel.driver.activated(device._require()):
        pointers = (ctypes.c_char_p * len(packed))(*packed)
        kernel.driver.call("cuLaunchKernel", kernel.function, *sizes, None, pointers, None)
        kernel.driver.call("cuCtxSynchronize")
    for n, array in copies.items():
        arguments[n][...] = array.numpy()
