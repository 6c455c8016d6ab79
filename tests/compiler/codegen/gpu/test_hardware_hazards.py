"""Faults that lavapipe would hide, and that show only in the code that is generated."""

import re

import numpy as np
import pytest
from numpy.testing import assert_array_equal

import shark_tk as tk
import shark_tk.lang as tkl
from shark_tk.lang import InputBuffer, KernelBuffer, OutputBuffer
from tests.compiler.codegen.gpu import tools
from tests.launching import N


def launch_for(target, kernel, *args):
    with tk.gen.TestLaunchContext(target=target, run=False) as context:
        kernel(*args)
    return context.launches[0]


def test_llvm_loads_again_what_another_thread_may_have_overwritten(tmp_path):
    @tk.gen.kernel(1)
    def relay(x: KernelBuffer[33, tkl.i32], y: OutputBuffer[32, tkl.i32]):
        x[:32] = 7
        x[1:] = tkl.arange(32)
        y[:] = x[:32]

    ptx = tools.build(launch_for("cuda:sm_80", relay, np.zeros(33, np.int32)), tmp_path).read_text()
    steps = re.findall(r"\b(?:st\.global|ld\.global|bar)\b", ptx)
    assert steps == ["st.global", "bar", "st.global", "bar", "ld.global", "st.global"]


@pytest.mark.parametrize("iterations", [0, 1], ids=["from the array", "through registers"])
def test_all_threads_branch_on_the_same_reading_of_an_array_that_programs_share(
    iterations, last_schedule
):
    """Two subgroups would each sum the flags, and only one might come to the barriers."""

    @tk.gen.thread(4)
    def poll(flags: KernelBuffer[8, tkl.i32], y: OutputBuffer[4, 1024, tkl.i32]):
        seen = flags[:]
        for _ in tkl.range(1) if iterations else ():
            seen = seen * 2
        if tkl.sum(seen) > 0:
            y[tkl.program_id(0), :] = tkl.arange(1024)
        tkl.atomic_add(flags, 0, 1)

    arrays = np.zeros(8, np.int32), np.zeros((4, 1024), np.int32)
    _, after_the_sum = launch_for("cuda:sm_80", poll, *arrays).mlir.rsplit("gpu.shuffle", 1)
    before_the_branch, _ = after_the_sum.split("arith.cmpi sgt", 1)
    assert re.search(r"memref.load .*address_space<workgroup>", before_the_branch)
    assert ", broadcast" in last_schedule()


@pytest.mark.usefixtures("vulkan")
def test_rounding_to_f16_is_not_left_to_a_vulkan_driver():
    @tk.gen.kernel(tkl.cdiv(N, 4096))
    def narrow(x: InputBuffer[N, tkl.f32], y: OutputBuffer[N, tkl.f16]):
        start = tkl.program_id(0) * 4096
        y[start : start + 4096] = x[start : start + 4096]

    halves = np.append(np.arange(0x7C00, dtype=np.uint16).view(np.float16), np.float32(65536))
    ties = (halves[:-1] + halves[1:]) / 2
    x = np.concatenate([halves, ties, np.nextafter(ties, 0), np.nextafter(ties, np.inf)])
    x = np.concatenate([x, -x, np.float32([np.inf, 3e38, np.nan])])
    with tk.gen.TestLaunchContext() as context, np.errstate(over="ignore"):
        assert_array_equal(narrow(x).view(np.uint16), x.astype(np.float16).view(np.uint16))
    assert "arith.truncf" not in context.launches[0].mlir


@pytest.mark.parametrize(
    ("target", "expected"), [("cuda:sm_75", set()), ("cuda:sm_80", {"max.NaN", "min.NaN"})]
)
def test_no_extreme_drops_a_nan(target, expected, tmp_path):
    @tk.gen.kernel(1)
    def spread(x: InputBuffer[64, tkl.f32], y: OutputBuffer[tkl.f32]):
        y[...] = tkl.max(x[:]) - tkl.min(x[:])

    ptx = tools.build(launch_for(target, spread, np.zeros(64, np.float32)), tmp_path).read_text()
    assert set(re.findall(r"\b(m(?:ax|in)\S*)\.f32", ptx)) == expected
