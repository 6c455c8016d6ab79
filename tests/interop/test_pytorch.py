import ml_dtypes
import numpy as np
import pytest
import torch

import shark_tk as tk
from tests.launching import copy, ramp, scaled, two_outputs


def tensor(*shape):
    return torch.from_numpy(ramp(*shape)).clone()


LAYOUTS = {
    "contiguous": lambda: tensor(3, 20),
    "transposed": lambda: tensor(20, 3).T,
    "stepped": lambda: tensor(6, 41)[::2, 1::2],
    "offset": lambda: tensor(61)[1:].view(3, 20),
    "unaligned": lambda: (
        torch.frombuffer(bytearray(241), dtype=torch.float32, offset=1).view(3, 20).fill_(7)
    ),
    "expanded": lambda: tensor(20).expand(3, 20),
    "negated": lambda: torch.complex(tensor(3, 20), tensor(3, 20)).conj().imag,
}


@pytest.mark.parametrize("layout", LAYOUTS)
def test_input_layout(mode, layout):
    x, y = LAYOUTS[layout](), torch.zeros(3, 20)
    copy(x, y)
    assert y.tolist() == x.tolist()


@pytest.mark.parametrize("layout", LAYOUTS)
def test_output_layout(mode, layout):
    y = LAYOUTS[layout]()
    expected = y.tolist()
    if layout in ("expanded", "negated"):
        with pytest.raises(tk.Error, match="`y` is written"):
            copy(-ramp(3, 20), y)
    else:
        copy(-ramp(3, 20), y)
        expected = (-ramp(3, 20)).tolist()
    assert y.tolist() == expected


def test_a_tensor_that_shares_memory_with_an_array(mode):
    x = ramp(3, 2)
    two_outputs(x, torch.from_numpy(x), torch.zeros(3, 2))
    assert x.tolist() == [[4, 5], [2, 3], [0, 1]]


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float8_e4m3fn, torch.bool, torch.uint16])
def test_dtypes(mode, dtype):
    for x in tensor(3, 4).to(dtype), tensor(4, 3).to(dtype).T:
        y = torch.zeros(3, 4, dtype=dtype)
        copy(x, y)
        assert y.float().tolist() == x.float().tolist()


def test_outputs_follow_the_first_input(mode):
    y = scaled(tensor(3, 2).bfloat16().T, torch.tensor(1.5))
    assert (type(y), y.dtype, y.is_contiguous()) == (torch.Tensor, torch.bfloat16, True)
    assert y.tolist() == [[0, 3, 6], [1.5, 4.5, 7.5]]
    assert scaled(ramp(1, 2, dtype=ml_dtypes.bfloat16)).dtype == ml_dtypes.bfloat16
    assert scaled(tensor(0, 2)).shape == (0, 2)


@pytest.mark.parametrize("layout", ["contiguous", "transposed"])
def test_overwriting_a_saved_tensor_fails_at_backward(mode, layout):
    weight, saved = torch.ones(3, 20, requires_grad=True), LAYOUTS[layout]()
    read_only, overwritten = (weight * saved).sum(), (weight * saved).sum()
    copy(saved, torch.zeros(3, 20))
    read_only.backward()
    assert weight.grad.tolist() == saved.tolist()
    copy(torch.zeros(3, 20), saved)
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        overwritten.backward()


def test_a_tensor_that_requires_grad(mode):
    x, y = torch.nn.Parameter(tensor(1, 3)), torch.zeros(1, 3)
    with torch.no_grad():
        copy(x, y)
    assert y.tolist() == [[0, 1, 2]]
    with pytest.raises(tk.Error, match="`x` requires grad"):
        copy(x, y)
    with torch.inference_mode():
        copy(x, inferred := torch.zeros(1, 3))
    assert inferred.tolist() == [[0, 1, 2]]


def freed():
    x = tensor(2, 3)
    x.untyped_storage().resize_(0)
    return x


@pytest.mark.parametrize(
    "make",
    [
        lambda: tensor(2, 3).long(),
        lambda: tensor(2, 3).cfloat(),
        lambda: tensor(6),
        lambda: tensor(3, 3),
        lambda: tensor(2, 3).to("meta"),
        lambda: tensor(2, 3).to_sparse(),
        freed,
    ],
    ids=["dtype", "complex", "rank", "shape", "meta", "sparse", "freed"],
)
def test_a_wrong_tensor_is_named_and_nothing_is_written(mode, make):
    y = torch.zeros(2, 3)
    with pytest.raises(tk.Error, match="`z`"):
        two_outputs(tensor(2, 3), y, make())
    assert (y._version, np.count_nonzero(y)) == (0, 0)
