"""Every library kernel, forward and backward, builds for the GPU targets."""

import numpy as np
import pytest
import torch

import shark_tk as tk
import shark_tk.lang as tkl
from tests.compiler.codegen.gpu import tools
from tests.kernels.cases import CASES, FUNCTIONS

# Between them, the targets cover each dtype.
TARGETS = {
    "vulkan": torch.float32,
    "metal": torch.float16,
    "cuda:sm_80": torch.float32,
    "cuda:sm_90": torch.bfloat16,
    "hip:gfx942": torch.float32,
    "hip:gfx1100": torch.float16,
}
WITH_TENSOR_CORES = {
    "cuda:sm_80+tensor-cores": torch.bfloat16,
    "cuda:sm_90+tensor-cores": torch.float16,
    "hip:gfx942+tensor-cores": torch.float16,
}
FOR_VARIANTS = "metal", "cuda:sm_90", "hip:gfx942"  # test_backward.py runs those on Vulkan
NEVER_SPILL = "softmax", "matmul", "attention"


def builds():
    for name in CASES:
        targets = {x: TARGETS[x] for x in (FOR_VARIANTS if " " in name else TARGETS)}
        targets |= WITH_TENSOR_CORES if name.startswith("matmul") else {}
        for target, dtype in targets.items():
            marks = () if name == "softmax" else pytest.mark.thorough
            yield pytest.param(name, target, dtype, marks=marks, id=f"{name}-{target}")


def test_the_cases_cover_the_library():
    assert {name.split()[0] for name in CASES} == FUNCTIONS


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
            spilled = tools.spilled_bytes(binary, target[len("cuda:") :].partition("+")[0])
            assert not (spilled and name.startswith(NEVER_SPILL))


@pytest.mark.thorough
@pytest.mark.parametrize("target", FOR_VARIANTS)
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
