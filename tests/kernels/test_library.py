"""The kernel library against PyTorch in f64."""

import tracemalloc

import numpy as np
import pytest
import torch
import torch.nn.functional as F  # noqa: N812

import shark_tk as tk
from shark_tk import kernels
from tests.kernels import references
from tests.kernels.references import normal

# One rounding of the result to the dtype, plus f32 arithmetic.
TOLERANCE = {torch.float32: 2e-5, torch.float16: 1e-3, torch.bfloat16: 8e-3}
# Each pair is a compile of every kernel. Attention tries f16 on a GPU.
every_dtype = pytest.mark.parametrize(
    ("device", "dtype"),
    [*(("cpu", x) for x in TOLERANCE), ("gpu", torch.float32), ("gpu", torch.bfloat16)],
    indirect=["device"],
    ids=str,
)
MATRICES = [(37, 333), (1, 1), (3, 40000), (0, 5)]


def check(got, want, dtype):
    assert got.dtype == dtype
    scale = float(want.abs().mean()) if want.numel() else 0
    torch.testing.assert_close(got.double(), want, rtol=TOLERANCE[dtype], atol=2e-5 * scale + 1e-7)


@every_dtype
def test_elementwise(dtype, device):
    for shape in [*MATRICES, (), (2, 3, 5000), (5, 1000)]:
        a, b = normal(dtype, shape, shape)
        assert torch.equal(kernels.add(a, b), a + b)
        check(kernels.swiglu(a, b), F.silu(a.double()) * b.double(), dtype)


@every_dtype
def test_normalisations(dtype, device):
    for shape in [*MATRICES, (2, 3, 70), (9,)]:
        x, residual, weight, bias = normal(dtype, shape, shape, shape[-1:], shape[-1:])
        check(kernels.softmax(x), x.double().softmax(-1), dtype)
        want = F.layer_norm(x.double(), shape[-1:], weight.double(), bias.double())
        check(kernels.layernorm(x, weight, bias), want, dtype)
        normed, total = kernels.add_rmsnorm(x, residual, weight)
        assert torch.equal(total, x + residual)
        check(normed, F.rms_norm(total.double(), shape[-1:], weight.double(), 1e-6), dtype)


@every_dtype
def test_cross_entropy_and_sum(dtype, device):
    for shape in MATRICES:
        (x,) = normal(dtype, shape)
        labels = torch.arange(shape[0]) * 7 % shape[1]
        labels[2:3] = -100
        want = F.cross_entropy(x.double(), labels, reduction="none")
        check(kernels.cross_entropy(x, labels), want, torch.float32)
        check(kernels.sum(x.abs()), x.double().abs().sum(), torch.float32)


@every_dtype
def test_stencil_and_transpose(dtype, device):
    for shape in [*MATRICES, (130, 200)]:
        (x,) = normal(dtype, shape)
        assert torch.equal(kernels.transpose(x), x.T)
        check(kernels.stencil(x, 0.5, 0.125), references.stencil(x.double(), 0.5, 0.125), dtype)


@every_dtype
def test_matmul(dtype, device):
    shapes = [
        ((70, 131), (131, 150)),
        ((3, 5, 7), (3, 7, 2)),
        ((2, 5, 7), (7, 3)),
        ((4, 0), (0, 4)),
    ]
    for left, right in shapes:
        a, b = normal(dtype, left, right)
        check(kernels.matmul(a, b), a.double() @ b.double(), dtype)


@pytest.mark.parametrize(
    ("left", "device"),
    [((520, 300), "cpu"), ((300,), "cpu"), ((300,), "gpu")],
    indirect=["device"],
    ids=["large blocks", "one row", "one row on a gpu"],
)
@pytest.mark.parametrize("is_transposed", [False, True])
def test_matmul_with_everything_fused(left, is_transposed, device):
    a, b, bias, scales = normal(torch.float32, left, (300, 515), (515,), (515,))
    weights, scales = (b * 40).clamp(-127, 127).to(torch.int8), scales / 500
    passed = weights.T.contiguous() if is_transposed else weights
    got = kernels.matmul(a, passed, bias, scales=scales, transpose_b=is_transposed, gelu=True)
    check(got, F.gelu(a.double() @ weights.double() * scales + bias), torch.float32)


def attention_reference(q, k, v, causal):
    return references.attention(q.double(), k.double(), v.double(), causal=causal)


@pytest.mark.parametrize(
    ("dtype", "causal"),
    [(torch.float32, False), (torch.float32, True), (torch.float16, True), (torch.bfloat16, False)],
)
def test_attention(dtype, causal, device):
    for length, keys in [(200, 200), (128, 128), (1, 77), (70, 3), (5, 0), (0, 5)]:
        q, k, v = normal(dtype, (2, 3, length, 32), (2, 3, keys, 32), (2, 3, keys, 24))
        # Tensor cores also round the weights, and tests/simulator/test_library.py checks those.
        with tk.gen.LaunchContext(tensor_cores=False):
            result = kernels.attention(q, k, v, causal=causal)
        check(result, attention_reference(q, k, v, causal), dtype)


def test_attention_allocates_only_its_result():
    q = np.ones((1, 4096, 32), np.float32)
    v = np.ones((1, 4096, 24), np.float32)
    kernels.attention(q[:, :9], q[:, :9], v[:, :9])
    with tk.gen.TestLaunchContext(run=False) as context:
        kernels.attention(q, q, v)
    assert tk.lang.sym.L in context.launches[0].workload  # so the static scratch is not sized by it
    tracemalloc.start()
    out = kernels.attention(q, q, v)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    np.testing.assert_allclose(out, 1, rtol=1e-5)
    assert peak < 2 * out.nbytes


def test_out_receives_the_result_whatever_its_strides():
    a = np.arange(24, dtype=np.float32).reshape(2, 3, 4)
    for out in (np.zeros_like(a), np.zeros((4, 3, 2), np.float32).T):
        assert kernels.add(a, a, out=out) is out
        np.testing.assert_array_equal(out, 2 * a)


def test_arrays_that_stay_on_a_device(device):
    x, v = normal(torch.float32, (2, 2, 5, 32), (2, 2, 5, 24))

    def chain(library, x, v):
        attended = library.softmax(library.attention(x, x, v))
        return library.layernorm(attended), library.sum(library.add(attended, attended))

    got = chain(kernels, tk.asarray(x, device), tk.asarray(v, device))
    assert [(type(y), y.device) for y in got] == [(tk.Array, tk.Device(device))] * 2
    for y, want in zip(got, chain(references, x.double(), v.double()), strict=True):
        check(torch.from_numpy(y.numpy()), want, x.dtype)


def test_on_a_stream_no_copy_is_made_too_early():
    a = np.ones((4, 1000, 1000), np.float32)
    out = np.zeros_like(a).T
    with tk.Device("cpu").create_stream() as stream:
        turned = kernels.add(a, a).T
        kernels.add(turned, turned, out=out)
    stream.sync()
    np.testing.assert_array_equal(out, 4)


def test_the_sum_of_f64_cancels_in_f64():
    x = np.zeros(40000)
    x[0], x[-1] = 1e12 + 1, -1e12
    assert kernels.sum(x) == 1


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda a: kernels.add(a, a.T), r"`b` must have shape \(2, 3\)"),
        (lambda a: kernels.add(a, a, out=a.T), r"`out` must have shape \(2, 3\)"),
        (lambda a: kernels.add(a, [1.0]), "`b` must be an array"),
        (lambda a: kernels.matmul(a, a), "`b`.*K"),
        (lambda a: kernels.matmul(a, np.stack([a.T, a.T])), "leading dims"),
        (lambda a: kernels.softmax(a.astype(np.int32)), "float"),
        (lambda a: kernels.add_rmsnorm(a, a, a[0], out=a), "2 arrays"),
        (lambda a: kernels.attention(a[None], a, a), "leading dims"),
    ],
)
def test_misfits_are_refused(call, message):
    a = np.ones((2, 3), np.float32)
    with pytest.raises(tk.Error, match=message):
        call(a)
    np.testing.assert_array_equal(a, 1)
