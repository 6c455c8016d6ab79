"""Attention's grouped heads, masks and few queries, with gradients, against PyTorch in f64."""

import math

import numpy as np
import pytest
import torch
import torch.nn.functional as F  # noqa: N812
from torch.testing import assert_close

import shark_tk as tk
from shark_tk import kernels
from tests.kernels.comparing import compare, function
from tests.kernels.references import normal

few_and_many = pytest.mark.parametrize("length", [2, 70])


def operands(length, keys, heads=6, groups=2, dtype=torch.float32):
    return normal(dtype, (2, heads, length, 24), *[(2, groups, keys, 24)] * 2)


@few_and_many
@pytest.mark.parametrize("groups", [1, 3])
def test_heads_are_grouped_as_in_pytorch(length, groups):
    q, k, v = operands(length, 300, groups=groups)
    got, *_ = compare(function("attention"), q, k, v)
    assert_close(got, F.scaled_dot_product_attention(q, k, v, enable_gqa=True))
    out = np.zeros((2, length, 6, 24), np.float32).swapaxes(1, 2)
    assert kernels.attention(q.numpy(), k.numpy(), v.numpy(), out=out) is out
    assert_close(torch.from_numpy(out), got)


@few_and_many
@pytest.mark.parametrize("is_bool", [True, False])
@pytest.mark.thorough
def test_a_mask_broadcasts_and_may_hide_every_key(length, is_bool):
    for shape in (300,), (length, 300), (2, 1, 1, 300), (6, length, 300):
        (noise,) = normal(torch.float32, shape)
        seen = noise > 0
        seen[..., :64] = False
        if len(shape) > 1:
            seen[0] = False
        mask = seen if is_bool else noise.masked_fill(~seen, -math.inf)
        compare(function("attention", mask=mask, scale=1.5), *operands(length, 300))


@few_and_many
def test_a_mask_combines_with_causal_and_a_huge_finite_one_hides_nothing(length):
    mask = normal(torch.float32, (length, 90))[0] * 3
    with tk.gen.DebugLaunchContext():
        q, k, v = operands(length, 90, 2, 1)
        compare(function("attention", mask=mask, causal=True), q, k, v)
        got = kernels.attention(q, k, v, mask=torch.full([90], torch.finfo().min))
    assert_close(got, v.mean(-2, keepdim=True).expand_as(got))


def test_a_few_queries_on_each_length_of_a_cache():
    q, k, v = operands(3, 600)
    for keys in 0, 1, 2, 3, 63, 256, 257, 258, 259, 600:
        compare(function("attention", causal=True), q, k[:, :, :keys], v[:, :, :keys])


def test_a_repeated_call_still_checks_out_and_sees_gradients():
    q, k, v = operands(2, 300)
    first, *others = (kernels.attention(q, k, v) for _ in range(5))
    assert all(torch.equal(x, first) for x in others)
    with pytest.raises(tk.Error, match="`out` must have shape"):
        kernels.attention(q, k, v, out=torch.empty(3, *q.shape))
    assert torch.equal(compare(function("attention"), q, k, v)[0], first)


def test_an_export_for_one_query_serves_every_length_of_cache():
    class Decode(torch.nn.Module):
        def forward(self, q, k, v):
            return kernels.attention(q, k, v)

    keys = {2: torch.export.Dim("keys", max=5000)}
    program = torch.export.export(Decode(), (*operands(1, 30),), dynamic_shapes=({}, keys, keys))
    inputs = operands(1, 600)
    assert_close(
        program.module()(*inputs), F.scaled_dot_product_attention(*inputs, enable_gqa=True)
    )


@pytest.mark.parametrize("scale", [0, -0.3, 1e-30, 3e30])
@few_and_many
def test_any_scale(length, scale):
    q, k, v = operands(length, 300)
    want = (q.double() @ k.double().repeat_interleave(3, 1).mT * scale).softmax(-1)
    got = kernels.attention(q, k, v, scale=scale)
    assert_close(got, (want @ v.double().repeat_interleave(3, 1)).float())


def test_bf16_takes_the_dot_product_instruction_for_its_scores(tmp_path, monkeypatch):
    monkeypatch.setenv("SHARK_TK_DUMP_DIR", str(tmp_path))
    with tk.gen.TestLaunchContext(target="cpu:x86-64-v4-vnni-bf16", run=False) as context:
        kernels.attention(*normal(torch.bfloat16, *[(70, 64)] * 3))
    assert "dpbf16ps" in context.launches[0].mlir
    (schedule,) = tmp_path.rglob("*schedule.txt")
    assert schedule.read_text().count("by llvm.x86.avx512bf16") == 1


@pytest.mark.parametrize(
    ("heads", "mask", "message"),
    [
        (5, None, "may be a multiple"),
        (6, torch.ones(3, 9, dtype=torch.bool), r"`mask` has shape \(3, 9\), which does not"),
        (6, torch.ones(4, 1, 1, 1, 9), "does not broadcast"),
        (6, torch.ones(2, 1), "must have all 9 keys"),
        (6, torch.ones(9, dtype=torch.int64), "bools or floats"),
    ],
)
def test_misfits_are_refused(heads, mask, message):
    with pytest.raises(tk.Error, match=message):
        kernels.attention(*operands(2, 9, heads), mask=mask)


@few_and_many
def test_a_gradient_of_the_mask_is_refused(length):
    with tk.gen.DebugLaunchContext():
        y = kernels.attention(*operands(length, 9, 2), mask=torch.ones(9, requires_grad=True))
        with pytest.raises(tk.Error, match="`mask` requires grad"):
            y.sum().backward()
