"""The schedule that a GPU's dump shows. No device is needed."""

import numpy as np
import pytest

import shark_tk as tk
import shark_tk.lang as tkl
from shark_tk.compiler import dump
from shark_tk.lang import InputBuffer, OutputBuffer
from tests.launching import K, T


def dispatch_ir(target, dtype, depth=16):
    @tk.gen.kernel(1)
    def product(
        a: InputBuffer[64, K, T], b: InputBuffer[K, 64, T], c: OutputBuffer[64, 64, tkl.f32]
    ):
        total = tkl.constant((64, 64), tkl.f32, 0)
        for k in range(0, K, depth):
            total += a[:, k : k + depth] @ b[k : k + depth, :]
        c[:, :] = total

    with tk.gen.TestLaunchContext(target=target, run=False) as context:
        product(np.zeros((64, 32), dtype), np.zeros((32, 64), dtype))
    return context.launches[0].mlir


def test_it_shows_threads_storage_barriers_and_layouts(last_schedule):
    dispatch_ir("cuda:sm_90+tensor-cores", np.float16)
    assert last_schedule().startswith(
        """\
schedule product for cuda:sm_90+tensor-cores
  128 threads for each program, in subgroups of 32
  16128 bytes of shared memory, 0 of them for exchanges
  s0: f32[64, 64] in registers, 128 bytes a thread
  s1: f16[64, 16] in shared memory at element 0, strides [24, 1], in 3 stages
  s2: f16[16, 64] in shared memory at element 4608, strides [72, 1], in 3 stages
"""
    )
    assert "    wait, leaving 1\n    barrier shared\n" in last_schedule()
    assert """
    product to s0: s1 @ s2 by mma.sync, in blocks of 4 x 4 vectors and depth 16
      d0: thread bits [2, 3, 4, 5], vector width 1
      d1: thread bits [0, 1, 6], vector width 2
""" in last_schedule()


@pytest.mark.parametrize(
    ("target", "dtype", "depth", "form", "operation"),
    [
        ("cuda:sm_90+tensor-cores", np.float16, 16, "mma.sync", "nvgpu.mma.sync"),
        ("hip:gfx942+tensor-cores", np.float16, 16, "mfma", "amdgpu.mfma"),
        ("hip:gfx942", np.float16, 16, "fma", "math.fma"),
        ("cuda:sm_90+tensor-cores", np.float32, 16, "fma", "math.fma"),
        ("cuda:sm_90+tensor-cores", np.float16, 8, "fma", "math.fma"),
    ],
    ids=["NVIDIA", "AMD", "not asked for", "no row for the dtype", "no whole fragment"],
)
def test_a_product_takes_the_form_that_it_names(
    last_schedule, target, dtype, depth, form, operation
):
    assert operation in dispatch_ir(target, dtype, depth)
    assert f" by {form}," in last_schedule()


def test_printing_it_changes_no_code():
    with dump.capturing():
        dumped = dispatch_ir("vulkan", np.float32)
    assert dumped == dispatch_ir("vulkan", np.float32)
