"""Test dispatch IR goes through the stock `iree-compile` and `iree-run-module`."""

import platform
import subprocess
import sysconfig
from pathlib import Path

import numpy as np
import pytest
from numpy.testing import assert_allclose

import shark_tk as tk
import shark_tk.lang as tkl
from examples.softmax import reference, softmax
from tests.launching import B, K, M, N, ramp

SCRIPTS = Path(sysconfig.get_path("scripts"))


def run_tool(name, *args):
    done = subprocess.run([SCRIPTS / name, *args], capture_output=True, text=True, timeout=300)
    assert done.returncode == 0, done.stderr


def compile_launch(folder, launch):
    (folder / "kernel.mlir").write_text(launch.mlir)
    run_tool("iree-compile", folder / "kernel.mlir", *launch.flags, "-o", folder / "kernel.vmfb")
    return folder / "kernel.vmfb"


def run_module(module, inputs, outputs=1):
    options, results = [], [module.with_name(f"out{n}.npy") for n in range(outputs)]
    for n, value in enumerate(inputs):
        if isinstance(value, np.ndarray):
            np.save(path := module.with_name(f"in{n}.npy"), value)
            value = f"@{path}"
        options.append(f"--input={value}")
    options += [f"--output=@{path}" for path in results]
    run_tool("iree-run-module", f"--module={module}", "--function=isolated_benchmark", *options)
    return [np.load(path) for path in results]


@pytest.mark.parametrize("constants", [{}, {M: 3, K: 37}], ids=["workload", "constant"])
def test_softmax(tmp_path, constants):
    x = np.sin(ramp(3, 37))
    with tk.gen.TestLaunchContext(constants, run=False) as ctx:
        softmax(x, np.empty_like(x))
    module = compile_launch(tmp_path, ctx.launches[0])
    for rows in [x] if constants else [x, np.cos(ramp(300, 5))]:
        assert_allclose(run_module(module, [rows])[0], reference(rows), rtol=1e-5)


def test_the_order_of_arguments_and_results(tmp_path):
    @tk.gen.thread(1)
    def mixed(
        scale: tkl.f32,
        padded: tkl.OutputBuffer[K, tkl.f64],
        x: tkl.InputBuffer[2 * N + 1, tkl.f32],
        rows: M,
        scratch: tkl.TemporaryBuffer[N, tkl.f32],
        total: tkl.KernelBuffer[N, tkl.f32],
        offset: tkl.f64,
        sizes: tkl.OutputBuffer[B, tkl.i64],
        big: tkl.i64,
    ):
        scratch[:] = scratch[:] + tkl.load(x, (0,), (N,)) * scale
        total[:] = total[:] + scratch[:]
        padded[0] = offset
        sizes[0], sizes[1], sizes[2] = rows, K, big

    with tk.gen.TestLaunchContext(run=False) as ctx:
        mixed(1, np.ones(1), ramp(3), 1, ramp(1), 0, np.ones(1, np.int64), 0)
    assert ctx.launches[0].workload == {B: 1, K: 1, M: 1, N: 1}
    module = compile_launch(tmp_path, ctx.launches[0])
    results = run_module(module, [ramp(7), 10 + ramp(3), 1.5, 9, 0.1, -(2**40), 4, 2], outputs=4)
    assert [x.tolist() for x in results] == [
        [0.1, 0],
        [0, 1.5, 3],
        [10, 12.5, 15],
        [9, 2, -(2**40), 0],
    ]


def test_bool_half_and_unsigned(tmp_path):
    @tk.gen.kernel(1)
    def narrow(
        keep: tkl.InputBuffer[N, tkl.bool],
        x: tkl.InputBuffer[N, tkl.f16],
        small: tkl.InputBuffer[N, tkl.u8],
        kept: tkl.OutputBuffer[N, tkl.f16],
        is_large: tkl.OutputBuffer[N + 1, tkl.bool],
        wide: tkl.OutputBuffer[N, tkl.u32],
        other: tkl.f16,
        bound: tkl.u8,
    ):
        kept[:] = tkl.where(keep[:], x[:], other)
        tkl.store(is_large, (0,), small[:] > bound)
        wide[:] = tkl.to_dtype(small[:], tkl.u32) << 24

    inputs = [np.array([True, False, True]), ramp(3, dtype=np.float16), np.uint8([1, 130, 255])]
    expected = [[0, -2.5, 2], [False, False, True, False], [1 << 24, 130 << 24, 255 << 24]]
    with tk.gen.TestLaunchContext() as ctx:
        assert [x.tolist() for x in narrow(*inputs, -2.5, 200)] == expected
    module = compile_launch(tmp_path, ctx.launches[0])
    kept, is_large, wide = run_module(module, [*inputs, -2.5, 200], outputs=3)
    # IREE's integers have no sign, so the tool saves them as signed.
    assert [kept.tolist(), is_large.tolist(), wide.view(np.uint32).tolist()] == expected


def test_another_architecture_cannot_run():
    foreign = "cpu:aarch64" if platform.machine() == "x86_64" else "cpu:x86-64-v3"
    with pytest.raises(tk.Error, match="Pass `run=False`"):
        tk.gen.TestLaunchContext(target=foreign)
