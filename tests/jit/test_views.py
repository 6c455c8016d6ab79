"""Arrays with strides are used where they lie."""

import itertools
import tracemalloc
from unittest import mock

import numpy as np
import pytest
import torch
from numpy.testing import assert_allclose, assert_array_equal

import shark_tk as tk
import shark_tk.lang as tkl
from shark_tk import kernels
from shark_tk.compiler.pipeline import Compilation
from shark_tk.jit.builds import Build, with_compiler
from shark_tk.targets import find_target
from tests.launching import K, M, N, copy, count_compiles, ramp, scaled, two_outputs

VIEWS = {
    "columns": lambda x: x[:5, 3:40],
    "transposed": lambda x: x[:37, :5].T,
    "steps": lambda x: x[:10:2, :111:3],
    "reversed": lambda x: x[9:4:-1, 50:13:-1],
    "reversed in steps": lambda x: x[:5, 80:6:-2],
    "one column": lambda x: x[:5, 7:8],
    "broadcast rows": lambda x: np.broadcast_to(x[0, :37], (5, 37)),
    "broadcast columns": lambda x: np.broadcast_to(x[:5, :1], (5, 37)),
    "windows": lambda x: np.lib.stride_tricks.sliding_window_view(x[0, :41], 37),
}


@tk.gen.thread(M)
def neighbours(x: tkl.InputBuffer[M, N], y: tkl.OutputBuffer[M, N]):
    i = tkl.program_id(0)
    around = tkl.load(x, (i - 1, -1), (N,)) + tkl.load(x, (i + 1, 1), (N,))
    tkl.store(y, (i, 1), around + tkl.sum(x[i, :]))


@pytest.mark.parametrize("name", VIEWS)
def test_a_view_has_its_own_bounds(mode, name):
    x, whole = VIEWS[name](ramp(40, 120)), np.full((40, 120), -1, np.float32)
    written = VIEWS["columns" if "broadcast" in name or name == "windows" else name]
    expected, padded = whole.copy(), np.pad(x, 1)
    written(expected)[:, 1:] = (padded[:-2, :-2] + padded[2:, 2:] + x.sum(1)[:, None])[:, :-1]
    if mode == "debugger":
        with pytest.warns(tk.KernelWarning):
            neighbours(x, written(whole))
        assert_array_equal(whole, expected)
        return
    for _ in range(3):
        neighbours(x, written(whole))
        assert_array_equal(whole, expected)


def centring(x, target="cpu"):
    """Checks a launch on the CPU. Gives a fresh compilation of its program, strides and all."""

    @tk.gen.kernel(M)
    def centred(x: tkl.InputBuffer[..., M, N], y: tkl.OutputBuffer[..., M, N]):
        row = x[tkl.program_id(0), :]
        y[tkl.program_id(0), :] = row - tkl.max(row)

    with mock.patch.object(Build, "__init__", autospec=True, side_effect=Build.__init__) as build:
        assert_array_equal(centred(x), x - x.max(-1, keepdims=True))
    return Compilation(build.call_args.args[1].program, {}, find_target(target))


@pytest.mark.parametrize("length", [100, 32769])  # the second has no room in scratch
def test_a_scattered_row_is_gathered_once_for_all_its_passes(length):
    assert "s0: f32[32768]" in centring(ramp(length, 3).T).lower().print_schedule()


@pytest.mark.parametrize("target", ["cuda:sm_80", "hip:gfx942", "metal"])
def test_strides_and_batch_dims_compile_for_a_gpu(target):
    compilation = centring(ramp(4, 6, 9, 40)[::2, :4, ::-1, ::3], target)
    assert {"x.stride0", "x.stride3", "...1"} <= set(map(str, compilation.program.workload))
    assert with_compiler(compilation.vmfb)


def peak_bytes(call):
    for _ in range(2):  # the first compiles, and the second records a repeat
        call()
    tracemalloc.start()
    try:
        call()
        return tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()


@pytest.mark.thorough
def test_the_library_copies_no_view():
    random = np.random.default_rng(0)
    wide, cache = (random.random(x, np.float32) for x in [(4, 100, 1024), (2, 2, 4, 900, 32)])
    gate, up, weight = wide[..., :512], wide[..., 512:], wide[0, 0, :512]
    images = random.random((4, 30, 30, 64), np.float32).transpose(0, 3, 1, 2)
    (keys, values), queries = cache[..., :700, :], cache[0, ..., 700:701, :]
    for function, inputs, shape in [
        (kernels.swiglu, (gate, up), gate.shape),
        (kernels.softmax, (gate,), gate.shape),
        (kernels.layernorm, (up, weight), gate.shape),
        (kernels.sum, (gate,), ()),
        (kernels.add, (images, images), images.shape),
        (kernels.attention, (queries, keys, values), queries.shape),
        (kernels.matmul, (gate[:, :50], up[0].T), (4, 50, 100)),
    ]:
        out = np.empty((*shape, 2), np.float32)[..., 0]
        assert peak_bytes(lambda: function(*inputs, out=out)) < 30_000, function  # noqa: B023
        assert_allclose(out, function(*map(np.ascontiguousarray, inputs)), rtol=1e-4, atol=1e-5)


def test_a_stride_is_no_reason_to_compile(monkeypatch, tmp_path):
    @tk.gen.kernel(M)
    def negated(x: tkl.InputBuffer[M, N], y: tkl.OutputBuffer[M, N]):
        y[tkl.program_id(0), :] = -x[tkl.program_id(0), :]

    scaled(ramp(1, 1))
    monkeypatch.setenv("SHARK_TK_CACHE_DIR", str(tmp_path))
    compiles = count_compiles(monkeypatch)
    for width, step in itertools.product([20, 33, 64], [1, 2, 5]):
        for x in ramp(9, width)[::step, :7], ramp(4, width)[:, :: step + 1]:
            assert_array_equal(y := negated(x), -x)
            assert y.flags.c_contiguous
    assert len(compiles) == 2


def test_views_that_interleave_are_used_in_place_and_those_that_overlap_are_not():
    x = ramp(300, 200)
    for first, second in [(0, 1), (1, 0)] * 3:
        x[:, first::2] += 1
        assert peak_bytes(lambda: copy(x[:, first::2], x[:, second::2])) < 30_000  # noqa: B023
        assert_array_equal(x[:, ::2], x[:, 1::2])
    for shift in 100, 100, 100, 3, 3, 3, 100:
        x = ramp(4, 200)
        two_outputs(x[:, :100], x[:, shift : shift + 100], np.zeros((4, 100), np.float32))
        assert_array_equal(x[:, shift : shift + 100], ramp(4, 200)[::-1, :100])
    with pytest.raises(tk.Error, match="both written"):
        two_outputs(ramp(4, 100), x[:, :100], x[:, 99:199])
    with pytest.raises(tk.Error, match="share memory"):
        copy(torch.ones(3, 4), torch.ones(4).expand(3, 4))


def test_strides_beyond_the_operand_limit_are_copied():
    def total(*buffers):
        buffers[-1][:, :, :] = sum(x[:, :, :] for x in buffers[:-1])

    names = [f"x{n}" for n in range(16)]
    scope = {"total": total}
    exec(f"def many({', '.join(names)}, y): total({', '.join(names)}, y)", scope)
    scope["many"].__annotations__ = dict.fromkeys(names, tkl.InputBuffer[M, N, K])
    scope["many"].__annotations__["y"] = tkl.OutputBuffer[M, N, K]
    x = ramp(4, 6, 8)[::2, ::2, ::2]
    assert_array_equal(tk.gen.kernel(1)(scope["many"])(*[x] * 16), 16 * x)


def test_a_view_on_a_stream_in_test_dispatch_ir_and_in_a_loaded_or_tuned_kernel(tmp_path):
    x = ramp(6, 8)[::-1, 1::2]
    with tk.Stream("cpu") as stream:
        queued = scaled(x)
    stream.sync()
    with tk.gen.TestLaunchContext() as context:
        recorded, _ = scaled(x), scaled(x.copy())
    assert context.launches[0] == context.launches[1]
    scaled.export(tmp_path / "scaled.vmfb", variants={"T": tkl.f32})
    tuned = tk.autotune({K: [1, 2]}, budget=1)(scaled)
    for y in queued, recorded, tk.load(tmp_path / "scaled.vmfb")(x), tuned(x):
        assert_array_equal(y, 2 * x)


def test_sizes_that_differ_only_a_little_get_the_full_checks():
    @tk.gen.kernel(N - 2, requires=[N != 7])
    def halves(
        x: tkl.InputBuffer[2 * N + 1], w: tkl.InputBuffer[N // 2], y: tkl.OutputBuffer[N - 2]
    ):
        y[tkl.program_id(0)] = N + w[0]

    for n in 4, 5, 9, 2:
        assert halves(ramp(2 * n + 1), ramp(n // 2)).tolist() == [n] * (n - 2)
    for sizes, message in [
        ((8, 2), "7/2"),
        ((9, 3), "`w`"),
        ((15, 3), "requires"),
        ((3, 0), "grid"),
    ]:
        with pytest.raises(tk.Error, match=message):
            halves(*map(ramp, sizes))
