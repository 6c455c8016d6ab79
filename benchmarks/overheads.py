"""What a user waits for besides the kernel: a launch, a compile, and the start of a process."""

import os
import statistics
import subprocess
import sys
import tempfile
from pathlib import Path

import numpy as np
import torch

import shark_tk as tk
import shark_tk.lang as tkl
from benchmarks import timing

_CALLS = 100
_RUNS = 5
_FIRST_LAUNCH = """
import time
start = time.perf_counter()
import numpy as np
from examples.{name} import *
x = np.ones((2, 64, 64), np.float32)
imported = time.perf_counter()
{call}
print(time.perf_counter() - imported, time.perf_counter() - start)
"""
_FIRST_CALLS = {
    "softmax": "softmax(x[0], x[1])",
    "matmul": "matmul(x[0], x[0], x[1])",
    "attention": "attention(x, x, x, x.copy(), 1.0)",
}

N = tkl.sym.N


@tk.gen.thread(1)
def add(
    a: tkl.InputBuffer[N, tkl.f32],
    b: tkl.InputBuffer[N, tkl.f32],
    out: tkl.OutputBuffer[N, tkl.f32],
):
    out[:] = a[:] + b[:]


def table(rounds):
    rows = [*_launch_costs(rounds)]
    for name in _FIRST_CALLS:
        cold, warm = zip(*(_first_launches(name) for _ in range(_RUNS)), strict=True)
        rows.append(
            (f"Cold first call of the tutorial's {name}", f"{statistics.median(cold):.2f} s")
        )
        if name == "softmax":
            rows.append(("Import and first call, warm cache", f"{statistics.median(warm):.2f} s"))
    return "\n".join(["| Overhead | |", "|---|--:|", *(f"| {a} | {b} |" for a, b in rows)])


def _launch_costs(rounds):
    arrays, tensors = list(np.ones((3, 64), np.float32)), list(torch.ones(3, 64).clone())

    def repeated(call, a, b, out):
        return lambda: [call(a, b, out) for _ in range(_CALLS)]

    def torch_adds(a=tensors[0], b=tensors[1], out=tensors[2]):
        return [torch.add(a, b, out=out) for _ in range(_CALLS)]

    contenders = {"NumPy arrays": repeated(add, *arrays), "tensors": repeated(add, *tensors)}
    for call in contenders.values():
        call()
    np.testing.assert_array_equal([arrays[2], tensors[2]], 2)
    seconds = timing.race(contenders | {"torch": torch_adds}, rounds)
    for name in contenders:
        cost = f"{seconds[name] / _CALLS * 1e6:.0f} us, {seconds[name] / seconds['torch']:.1f}"
        yield f"Repeat launch of a 64-element add on {name}", f"{cost} times `torch.add(out=)`"


def _first_launches(name):
    """In new processes: the first call with an empty cache, then a whole start with it warm."""
    script = _FIRST_LAUNCH.format(name=name, call=_FIRST_CALLS[name])
    with tempfile.TemporaryDirectory() as cache:
        options = {
            "cwd": Path(__file__).parents[1],
            "env": os.environ | {"SHARK_TK_CACHE_DIR": cache},
        }
        cold, warm = (
            subprocess.check_output([sys.executable, "-c", script], **options) for _ in "cw"
        )
    return float(cold.split()[0]), float(warm.split()[1])
