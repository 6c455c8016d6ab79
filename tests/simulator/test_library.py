"""The library, forward and backward, on each vendor's code."""

import pytest
import torch

import shark_tk as tk
from shark_tk import kernels
from shark_tk.compiler import dump
from tests.compiler.codegen.gpu import tools
from tests.devices import GPU
from tests.kernels import comparing
from tests.kernels.cases import CASES

pytestmark = [pytest.mark.thorough, pytest.mark.usefixtures("simulator")]

DTYPES = torch.float16, torch.float32, torch.bfloat16
NEVER_SPILL = "softmax", "matmul", "attention"
ALSO = [("attention 64", torch.float16), ("attention 128", torch.bfloat16)]


def runs():
    """The cases take the dtypes in turn. HIP has one for each function, and its tensor cores."""
    chosen = {name: DTYPES[n % 3] for n, name in enumerate(CASES)}
    every = (chosen | {"matmul large": torch.bfloat16}).items()  # in f32 it takes a minute
    plain = [(name, dtype) for name, dtype in every if " " not in name]
    return dict.fromkeys([*(every if GPU == "cuda" else plain), *ALSO])


@pytest.mark.parametrize(("name", "dtype"), runs(), ids=str)
def test_forward_and_backward(name, dtype, tmp_path):
    case = CASES[name]
    inputs = case.inputs(dtype)
    with dump.capturing() as captured, tk.gen.LaunchContext(device=GPU, tensor_cores=True):
        results = comparing.evaluate(lambda *xs: case.call(kernels, *xs), inputs)
    comparing.assert_agree(results, comparing.exactly(case.call, inputs), limited_by=dtype)
    for stages in captured.values() if name.startswith(NEVER_SPILL) else ():
        if text := stages.get("assembly.ptx"):
            (path := tmp_path / "kernel.ptx").write_text(text)
            assert not tools.spilled_bytes(path, tk.Device(GPU)._target.architecture)
