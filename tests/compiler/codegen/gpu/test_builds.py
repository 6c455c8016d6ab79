"""Every library kernel, forward and backward, builds for the GPU targets that nothing simulates."""

import itertools

import numpy as np
import pytest
import torch

import shark_tk as tk
import shark_tk.lang as tkl
from tests.compiler.codegen.gpu import tools
from tests.kernels.cases import CASES

# Between them, the targets cover each dtype.
TARGETS = {
    "vulkan": torch.float32,
    "metal": torch.float16,
    "cuda:sm_90": torch.bfloat16,
    "hip:gfx1100": torch.float16,
}
NEVER_SPILL = "softmax", "matmul", "attention"


def builds():
    """A function's other forms, which run on Vulkan and on CUDA, take two targets in turn."""
    turns = itertools.cycle([{"metal": torch.float16}, {"hip:gfx942+tensor-cores": torch.float16}])
    for name in CASES:
        for target, dtype in (next(turns) if " " in name else TARGETS).items():
            marks = () if name == "softmax" else pytest.mark.thorough
            yield pytest.param(name, target, dtype, marks=marks, id=f"{name}-{target}")
    for chip in "gfx1030", "gfx1102", "gfx1152":
        yield pytest.param("add", f"hip:{chip}", torch.float32, marks=pytest.mark.thorough)


@pytest.mark.parametrize(("name", "target", "dtype"), list(builds()))
def test_it_builds(tmp_path, name, target, dtype):
    with tk.gen.TestLaunchContext(target=target, run=False) as context:
        CASES[name].launch(dtype)
    assert context.launches
    for number, launch in enumerate({x.mlir: x for x in context.launches}.values()):
        binary = tools.build(launch, tmp_path / str(number))
        if target == "vulkan":
            tools.validate_spirv(binary)
        elif target.startswith("cuda"):
            spilled = tools.spilled_bytes(binary, target.removeprefix("cuda:"))
            assert not (spilled and name.startswith(NEVER_SPILL))


@pytest.mark.thorough
@pytest.mark.parametrize("target", ["metal", "cuda:sm_90", "hip:gfx942"])
def test_sorts_exchanges_and_the_rarer_math_build(tmp_path, target):
    @tk.gen.thread(1)
    def kernel(x: tkl.InputBuffer[tkl.sym.N], y: tkl.KernelBuffer[64]):
        t = tkl.sort(tkl.topk(x[:], 64)[0] + y[:])
        t = tkl.atan2(tkl.tan(t), tkl.erfc(t)) + tkl.round(tkl.cbrt(t)) * tkl.sinh(t) ** -1.5
        if target != "metal":
            t = tkl.atomic_xchg(y, 0, t[0]) + tkl.atomic_cas(y, tkl.s_[:], 1, t)
        y[:] = t

    with tk.gen.TestLaunchContext(target=target, run=False) as context:
        kernel(np.zeros(100, np.float32), np.zeros(64, np.float32))
    assert tools.build(context.launches[0], tmp_path / "kernel")
