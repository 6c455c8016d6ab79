"""Runs every example, and tries the main ones on the shapes that kernels tend to get wrong."""

import os
import runpy
import shutil
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
import torch

import shark_tk as tk
from examples import attention, layernorm, matmul, softmax
from tests.devices import device_for, vulkan_device

FOLDER = Path(__file__).parents[1] / "examples"
OPERATORS = {path.stem for path in FOLDER.glob("custom_op_*.py")}
STANDALONE = sorted(
    {path.stem for path in FOLDER.glob("*.py")} - {"demo", "gpt2", "llama"} - OPERATORS
)
MILLION = 1_000_000


def normal(*shapes):
    rng = np.random.default_rng(0)
    return [rng.standard_normal(shape, np.float32) for shape in shapes]


def unwritten(*shape):
    return np.full(shape, np.nan, np.float32)


def assert_close(actual, expected, **tolerances):
    np.testing.assert_allclose(actual.astype(np.float64), expected, **tolerances, strict=True)


@pytest.mark.parametrize("device", ["cpu", "gpu"])
@pytest.mark.parametrize("name", STANDALONE)
def test_example_checks_itself(name, device, capsys):
    with tk.gen.LaunchContext(device=device_for(device)):
        runpy.run_path(str(FOLDER / f"{name}.py"), run_name="__main__")
    assert capsys.readouterr().out.endswith(f"{name} matches NumPy\n")


@pytest.mark.parametrize("name", ["histogram", "rotary", "spmv"])
def test_example_has_no_race_or_missing_mask(name, capsys):
    with tk.gen.DebugLaunchContext():
        runpy.run_path(str(FOLDER / f"{name}.py"), run_name="__main__")
    assert capsys.readouterr().out.endswith(f"{name} matches NumPy\n")


def run_copy(name, folder):
    return runpy.run_path(str(shutil.copy(FOLDER / f"{name}.py", folder)), run_name="__main__")


@pytest.mark.parametrize("device", ["cpu", "vulkan"])
def test_custom_operator_runs_alone(device, tmp_path, capsys):
    if device == "vulkan":
        vulkan_device()
    run_copy(f"custom_op_{device}", tmp_path)
    assert "matches PyTorch" in capsys.readouterr().out


@pytest.mark.parametrize("device", ["cuda", "vulkan"])
def test_custom_operator_says_that_its_device_is_absent(device, tmp_path, monkeypatch):
    monkeypatch.setattr(tk.Device, "exist", False)
    with pytest.raises(SystemExit, match=f"(?i)needs a {device} device"):
        run_copy(f"custom_op_{device}", tmp_path)


def test_the_cuda_operator_is_right_on_the_cpu_and_lowers_for_cuda(capsys):
    example = runpy.run_path(str(FOLDER / "custom_op_cuda.py"))
    example["check"]("cpu")
    assert "matches PyTorch" in capsys.readouterr().out
    x = torch.ones(2, 3, requires_grad=True)
    with tk.gen.TestLaunchContext(target="cuda:sm_80", run=False) as context:
        example["softcap"](x, 2.0).sum().backward()
    assert ["gpu.thread_id" in launch.mlir for launch in context.launches] == [True, True]


def test_demo_runs_without_pytorch(tmp_path):
    (tmp_path / "torch.py").write_text("raise SystemExit('the demo imported PyTorch')")
    path = os.pathsep.join([str(tmp_path), str(FOLDER.parent)])
    done = subprocess.run(
        [sys.executable, FOLDER / "demo.py"],
        env=os.environ | {"PYTHONPATH": path},
        capture_output=True,
        text=True,
    )
    assert done.returncode == 0, done.stderr
    timed = [line.split()[0] for line in done.stdout.splitlines() if line.endswith(" ms")]
    assert timed == ["softmax", "matmul", "attention"]


ROW_SHAPES = [(1, 1), (1, 17), (5, 1), (3, 15), (3, 16), (7, 1001), (0, 5), (5, 0), (0, 0)]


def check_softmax(shape, offset=0.0):
    (x,), y = normal(shape), unwritten(*shape)
    x += offset
    softmax.softmax(x, y)
    exact = x.astype(np.float64)
    assert_close(y, softmax.reference(exact) if x.size else exact, rtol=1e-5)


@pytest.mark.parametrize("shape", ROW_SHAPES, ids=str)
def test_softmax(shape, mode):
    check_softmax(shape)


@pytest.mark.parametrize("offset", [-200.0, 200.0])
def test_softmax_far_from_zero(offset, mode):
    check_softmax((3, 37), offset)


@pytest.mark.parametrize("length", [32_768, 32_769, MILLION])  # the first is the longest cached
def test_softmax_of_long_rows(length):
    check_softmax((2, length))


def check_layernorm(rows, length):
    x, weight, bias = normal((rows, length), length, length)
    x += 3
    y = layernorm.layernorm(x, weight, bias)
    expected = layernorm.reference(x, weight, bias) if x.size else x.astype(np.float64)
    assert_close(y, expected, rtol=1e-5, atol=1e-5)


@pytest.mark.parametrize("shape", ROW_SHAPES, ids=str)
def test_layernorm(shape, mode):
    check_layernorm(*shape)


def test_layernorm_of_long_rows():
    check_layernorm(2, MILLION)


def check_matmul(m, k, n):
    (a, b), c = normal((m, k), (k, n)), unwritten(m, n)
    matmul.matmul(a, b, c)
    a, b = a.astype(np.float64), b.astype(np.float64)
    # Each of the k additions rounds a partial sum of about sqrt(k), and the errors add randomly.
    assert_close(c, a @ b, rtol=0, atol=4 * k * np.finfo(np.float32).eps)


@pytest.mark.parametrize(
    "shape",
    [(1, 1, 1), (1, 130, 7), (7, 130, 1), (5, 1, 9), (257, 129, 259), (0, 3, 4), (4, 3, 0)],
    ids=str,
)
def test_matmul(shape, mode):
    check_matmul(*shape)


def test_matmul_over_nothing_gives_zeros(mode):
    c = unwritten(4, 4)
    matmul.matmul(np.ones((4, 0), np.float32), np.ones((0, 4), np.float32), c)
    np.testing.assert_array_equal(c, np.zeros((4, 4)))


@pytest.mark.parametrize("shape", [(1, 3, MILLION), (1, MILLION, 1)], ids=str)
def test_matmul_of_long_rows(shape):
    check_matmul(*shape)


def check_attention(shape):
    q, k, v = normal(shape, shape, shape)
    o, scale = unwritten(*shape), shape[-1] ** -0.5
    attention.attention(q, k, v, o, scale)
    exact = (x.astype(np.float64) for x in (q, k, v))
    assert_close(o, attention.reference(*exact, scale), rtol=0, atol=1e-5)


# Each head size is one compile.
@pytest.mark.parametrize(
    "shape",
    [(1, 1, 64), (2, 64, 64), (3, 65, 64), (0, 5, 64), (2, 0, 64), (2, 131, 19), (1, 70, 1)],
    ids=str,
)
def test_attention(shape, mode):
    check_attention(shape)
