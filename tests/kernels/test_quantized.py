"""Products of 8-bit integers, and of weights packed to four bits."""

import math

import numpy as np
import pytest
import torch
import torch.nn.functional as F  # noqa: N812
from torch.testing import assert_close

import shark_tk as tk
from shark_tk import kernels
from tests.kernels.comparing import assert_agree
from tests.kernels.references import normal


def integers(dtype, shape):
    limits = np.iinfo(dtype)
    values = np.random.default_rng(0).integers(limits.min, limits.max + 1, shape)
    values[..., 0, :] = limits.max  # sums that f32 could not hold exactly
    return values.astype(dtype)


@pytest.mark.parametrize(
    ("left", "right", "is_transposed"),
    [
        (np.int8, np.int8, True),
        (np.uint8, np.int8, False),
        pytest.param(np.uint8, np.uint8, True, marks=pytest.mark.thorough),
    ],
)
def test_bytes_multiply_exactly(left, right, is_transposed):
    for rows in 1, 37:
        a, b = integers(left, (rows, 1301)), integers(right, (45, 1301))
        got = kernels.matmul(a, b if is_transposed else b.T.copy(), transpose_b=is_transposed)
        assert got.dtype == np.int32
        np.testing.assert_array_equal(got, a.astype(np.int64) @ b.T)


def test_bytes_with_scales_and_a_bias_give_floats_and_their_gradients():
    a, b = (torch.from_numpy(integers(np.int8, x)) for x in ((5, 70), (70, 9)))
    bias, scales = (x.requires_grad_() for x in normal(torch.float32, 9, 9))
    with tk.gen.DebugLaunchContext():
        ours, exact = kernels.matmul(a, b, bias, scales=scales), a.int() @ b.int() * scales + bias
        assert_close(ours, exact)
        assert_close(*(torch.autograd.grad(y.sum(), (bias, scales)) for y in (ours, exact)))


@pytest.mark.parametrize("group_size", [32, pytest.param(96, marks=pytest.mark.thorough)])
def test_packing_rounds_each_group_by_its_own_scale(group_size):
    (b,) = normal(torch.float32, (200, 70))
    b = b * 10.0 ** (torch.arange(200)[:, None] // group_size * 5 - 10)
    b[:, 3] = 0
    packed = kernels.pack_int4(b, group_size=group_size)
    assert packed.words.nbytes == -(-200 // group_size) * group_size * 128 // 2
    for got, want in zip(packed.unpack().split(group_size), b.split(group_size), strict=True):
        # It does no worse than the plain choice, which makes each group's extreme -8.
        scale = (want.gather(0, want.abs().argmax(0, keepdim=True)) / -8).bfloat16()
        plain = (want / scale).nan_to_num().round().clamp(-8, 7) * scale
        errors = [(x - want).double().norm(dim=0) for x in (got, plain)]
        assert (errors[0] <= errors[1] * (1 + 1e-5)).all() and errors[0].sum() < errors[1].sum()
    turned = kernels.pack_int4(b.T.contiguous(), group_size=group_size, transpose_b=True)
    assert turned.shape == (200, 70) and torch.equal(turned.unpack(), packed.unpack())


def test_what_four_bits_can_hold_is_kept_and_what_is_not_finite_shows():
    b = (np.arange(64 * 3).reshape(3, 64).T % 16 - 8).astype(np.float32) * np.float32([1, -4, 0.5])
    np.testing.assert_array_equal(kernels.pack_int4(b).unpack(), b)
    spoiled, expected = b.copy(), b.copy()
    spoiled[3, 0], spoiled[40, 1] = math.nan, math.inf
    expected[:32, 0] = expected[32:, 1] = math.nan
    np.testing.assert_array_equal(kernels.pack_int4(spoiled).unpack(), expected)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
def test_a_product_with_packed_weights_is_that_with_the_unpacked(dtype):
    for left in (131,), (2, 2, 131), (300, 131), (0, 131):
        a, b, bias = normal(dtype, left, (131, 77), 77)
        packed = kernels.pack_int4(b.float())
        exact = F.gelu(a.double() @ packed.unpack().double() + bias)
        for _ in range(3):  # the last is a repeat
            got = kernels.matmul(a, packed, bias, gelu=True)
            assert got.dtype == dtype
            assert_agree([got], [exact])


def quantized(a):
    """As the manual describes it."""
    steps = F.pad(a.double(), (0, -a.shape[-1] % 32)).unflatten(-1, (-1, 32))
    unit = 2 ** (steps.abs().amax(-1, keepdim=True).log2().floor() - 14)
    rounded = (steps / unit).round().clamp(max=2**15 - 1).nan_to_num() * unit
    return rounded.flatten(-2)[..., : a.shape[-1]]


def test_a_few_rows_are_quantized_in_steps_if_asked():
    a, b = normal(torch.float32, (4, 163), (163, 77))
    a = a * 10.0 ** torch.tensor([[0], [-20], [20], [0]])
    a[0, 32:64], a[0, 70], a[3, 5], a[3, 40] = 0, 3000, 8 - 2**-20, -8 + 2**-20
    b[70] = 0  # so that only the rounding of its neighbours shows
    packed = kernels.pack_int4(b, group_size=64)
    matrix = packed.unpack().double()
    for rows in a, a[:1], a[3]:
        bound = 2e-7 * (rows.double().abs() @ matrix.abs())
        for _ in range(3):  # the last is a repeat
            got = kernels.matmul(rows, packed, quantize_a=True)
            assert ((got - quantized(rows) @ matrix).abs() <= bound).all()
    assert_agree([kernels.matmul(a[:1], packed)], [a[:1].double() @ matrix])
    assert (quantized(a[:1]) @ matrix - a[:1].double() @ matrix).abs().max() > 0.1


def test_a_row_that_is_not_finite_is_quantized_to_nan():
    a, b = normal(torch.float32, (3, 163), (163, 77))
    a[0, 162], a[1, 0] = math.inf, math.nan
    got = kernels.matmul(a, kernels.pack_int4(b, group_size=64), quantize_a=True)
    assert got[:2].isnan().all() and got[2].isfinite().all()


def test_huge_weights_by_a_tiny_quantized_row_do_not_overflow():
    packed = kernels.pack_int4(torch.full((163, 77), 2.0**124), group_size=64)
    got = kernels.matmul(torch.full((3, 163), 2.0**-100), packed, quantize_a=True)
    assert (got == 163 * 2.0**24).all()


def test_many_rows_and_f64_are_never_quantized():
    packed = kernels.pack_int4(normal(torch.float32, (40, 9))[0])
    with tk.gen.DebugLaunchContext():
        (many,) = normal(torch.float32, (2, 3, 40))
        for a in many, many.transpose(0, 1), many[0].double():
            assert torch.equal(
                kernels.matmul(a, packed, quantize_a=True), kernels.matmul(a, packed)
            )


@pytest.mark.parametrize("quantize_a", [False, True])
def test_torch_compile_takes_packed_weights(quantize_a):
    a, b = normal(torch.float32, (1, 64), (64, 9))
    packed = kernels.pack_int4(torch.nn.Parameter(b))
    compiled = torch.compile(kernels.matmul, backend="aot_eager", fullgraph=True)
    with tk.gen.DebugLaunchContext():
        rounded = quantized(a).float() if quantize_a else a
        assert_close(compiled(a, packed, quantize_a=quantize_a), rounded @ packed.unpack())


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda x, b: kernels.pack_int4(x[0]), "must be a matrix"),
        (lambda x, b: kernels.pack_int4(x, group_size=48), "multiple of 32"),
        (lambda x, b: kernels.pack_int4(x.int()), "floats"),
        (lambda x, b: kernels.matmul(x[:, 1:], b), r"`a` is \(40, 39\) and `b` is \(40, 40\)"),
        (lambda x, b: kernels.matmul(x, b, transpose_b=True), "is packed"),
        (lambda x, b: kernels.matmul(x, b, scales=x[0]), "is packed"),
        (lambda x, b: kernels.matmul(x, x, quantize_a=True), "needs a `b` from `pack_int4`"),
        (lambda x, b: kernels.matmul(x[:1].int(), b, quantize_a=True), "floats"),
        (lambda x, b: kernels.matmul(x, b._replace(group_size=128)), "words|scales"),
    ],
)
def test_misfits_are_refused(call, message):
    x = torch.ones(40, 40)
    with pytest.raises(tk.Error, match=message):
        call(x, kernels.pack_int4(x))
