"""How programs that share an input sum its gradient, and the tutorial's kernels."""

import tracemalloc

import pytest
import torch
from torch.nn import functional

import shark_tk as tk
import shark_tk.lang as tkl
from benchmarks.gradients import blocked_matmul, fused_attention, row_softmax
from examples import conv2d, layernorm, rotary
from shark_tk.runtime.devices.threads import num_threads
from tests.gradients.checking import (
    B,
    K,
    M,
    N,
    T,
    Vector,
    affine,
    affine_reference,
    arrays,
    backward_ir,
    batched,
    check_against,
    normal,
)

BM, BN, BK = tkl.sym.BM, tkl.sym.BN, tkl.sym.BK


def convolution(image, filters):
    planes, weights = image.permute(2, 0, 1), filters.permute(3, 2, 0, 1)
    return functional.conv2d(planes, weights, padding="same").permute(1, 2, 0)


def rotation(x, positions):
    first, second = x.chunk(2, -1)
    angles = positions[:, None, None] * 10_000 ** (-torch.arange(5.0, dtype=x.dtype) / 5)
    cos, sin = angles.cos(), angles.sin()
    return torch.cat([first * cos - second * sin, first * sin + second * cos], -1)


EXAMPLES = {
    "softmax": (row_softmax, lambda x: x.softmax(-1), [(37, 101)], []),
    "matmul": (blocked_matmul.bind({BM: 32, BN: 32, BK: 16}), torch.mm, [(70, 50), (50, 45)], []),
    "attention": (
        fused_attention.bind({BM: 16, BN: 16}),
        lambda q, k, v, scale: (q @ k.mT * scale).softmax(-1) @ v,
        [(2, 37, 8), (2, 37, 8), (2, 37, 8), ()],
        [],
    ),
    "layernorm": (
        layernorm.layernorm,
        lambda x, w, b: functional.layer_norm(x, w.shape, w, b),
        [(37, 101), 101, 101],
        [],
    ),
    "conv2d": (conv2d.conv2d.bind({conv2d.BW: 8}), convolution, [(7, 19, 5), (3, 5, 5, 6)], []),
    "rotary": (rotary.rotary, rotation, [(9, 3, 10)], [torch.arange(9)]),
}


@pytest.mark.parametrize(
    "mode", ["debugger", pytest.param("compiled", marks=pytest.mark.thorough), "gpu"], indirect=True
)
@pytest.mark.parametrize("name", EXAMPLES)
def test_the_examples_give_pytorchs_gradients(name, mode):
    kernel, reference, shapes, rest = EXAMPLES[name]
    check_against(kernel, reference, [*normal(*shapes, dtype=torch.float32), *rest])


@tk.gen.kernel(tkl.cdiv(N, B), constants={B: 4})
def windows(x: Vector, read: tkl.Const, y: tkl.OutputBuffer[N, T]):
    start = tkl.program_id(0) * B
    y[start : start + B] = read(x, start) ** 2


def shifted(x, distance):
    return functional.pad(x, (9, 9))[9 + distance :][: len(x)]


@pytest.mark.parametrize(
    ("read", "reference", "copies"),
    [
        (lambda x, at: x[at : at + B], lambda x: x, None),
        (lambda x, at: x[at + 1 + tkl.arange(B)], lambda x: shifted(x, 1), None),
        (lambda x, at: x[N - 1 - at - tkl.arange(B)], lambda x: x.flip(0), None),
        (
            lambda x, at: x[at - 1 : at - 1 + B] * x[at + 5 : at + 5 + B],
            lambda x: shifted(x, -1) * shifted(x, 5),
            2,
        ),
        (lambda x, at: x[(at + tkl.arange(B)) // 3], lambda x: x[torch.arange(len(x)) // 3], 8),
        (lambda x, at: x[at : at + B] * x[0], lambda x: x * x[0], 8),
    ],
)
def test_no_atomic_and_as_few_copies_as_the_indices_allow(read, reference, copies):
    with tk.gen.DebugLaunchContext():  # which reports two programs that meet
        check_against(lambda x: windows(x, read), lambda x: reference(x) ** 2, normal(127), 1e-12)
    (x,) = arrays(127)
    text, (_, *sums) = backward_ir(windows, x, read, x)
    assert "atomic" not in text
    assert ("load grad_x" in text) == bool(copies)
    assert [x.workload[tkl.sym.P] for x in sums] == ([copies] if copies else [])


@tk.gen.kernel(M)
def embed(
    table: tkl.InputBuffer[K, N], ids: tkl.InputBuffer[M, tkl.i64], y: tkl.OutputBuffer[M, N]
):
    y[tkl.program_id(0), :] = table[ids[tkl.program_id(0)], :]


def test_indices_from_data_use_atomics(mode):
    (table,), ids = normal((5, 7), dtype=torch.float32), torch.tensor([4, 0, 4, 4, 2, 0])
    check_against(embed, lambda table, ids: table[ids], [table, ids])


def test_a_shared_gradient_has_the_same_bits_on_any_number_of_threads():
    x, w, grad = arrays((3001, 130), 130, (3001, 130))
    before, results = num_threads(), set()
    try:
        for threads in 1, 2, 2, 3:
            tk.set_num_threads(threads)
            results.add(b"".join(y.tobytes() for y in tk.vjp(affine)(x, w, grad)))
    finally:
        tk.set_num_threads(before)
    assert len(results) == 1


def test_a_narrow_gradient_is_summed_in_f32_and_rounded_once(mode):
    inputs = normal((300, 9), 9, dtype=torch.bfloat16)
    with torch.no_grad():
        inputs[0].fill_(1)  # so that the forward's own roundings are exact
    check_against(affine, affine_reference, inputs, 2**-8)


@pytest.mark.parametrize("shapes", [[(0, 3), 3], [(3, 0), 0]], ids=str)
def test_empty_arrays(shapes):
    check_against(affine, affine_reference, normal(*shapes, dtype=torch.float32))


@pytest.mark.parametrize(
    "shapes",
    [[(2, 3, 4), 4], [(2, 1, 4), (3, 4)], [(1, 4), (1, 4)], [4, 4], [(0, 4), (1, 4)]],
    ids=str,
)
def test_a_gradient_has_the_shape_of_its_input_in_a_broadcast_batch(shapes):
    with tk.gen.DebugLaunchContext():
        check_against(batched, affine_reference, normal(*shapes, dtype=torch.float32))
        x, w = arrays(*shapes)
        assert [y.shape for y in tk.vjp(batched)(x, w, x * w)] == [x.shape, w.shape]


@pytest.mark.thorough
@pytest.mark.parametrize("wrt", [["q"], ["q", "k", "v"]], ids=str)
def test_the_memory_of_attention_grows_with_its_length_and_no_faster(wrt):
    def peak(length):
        q, k, v = arrays(*[(1, length, 64)] * 3)
        tk.vjp(fused_attention, wrt)(q, k, v, 0.1, q)
        tracemalloc.start()
        tk.vjp(fused_attention, wrt)(q, k, v, 0.1, q)
        _, most = tracemalloc.get_traced_memory()
        tracemalloc.stop()
        return most

    short, long = peak(1024), peak(4096)
    assert short > 1024 * 64 * 4
    assert long < 4.5 * short
