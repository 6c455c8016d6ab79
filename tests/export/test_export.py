"""`kernel.export`, and launches of what `tk.load` makes of the file."""

import enum
import inspect
import pickle

import numpy as np
import pytest
import torch
from numpy.testing import assert_allclose, assert_array_equal

import shark_tk as tk
import shark_tk.lang as tkl
from examples.attention import D, attention, reference
from tests.devices import vulkan_device
from tests.launching import B, K, M, N, T, ramp, run_python, scaled


@pytest.fixture
def reloaded(tmp_path):
    def export_and_load(kernel, *args, **options):
        kernel.export(tmp_path / "kernel.vmfb", *args, **options)
        return tk.load(tmp_path / "kernel.vmfb")

    return export_and_load


@tk.gen.thread(tkl.cdiv(N, B), constants={B: 4}, requires=[K <= N, N % 2 == 0])
def pairs(
    x: tkl.InputBuffer[2 * N + 1, tkl.f32],
    /,
    scratch: tkl.TemporaryBuffer[N / 2, tkl.f32],
    total: tkl.KernelBuffer[N, tkl.f32],
    count: K,
    *,
    scale: tkl.f64 = 0.5,
    top: tkl.u8 = 200,
):
    i = tkl.program_id(0) * B + tkl.arange(B)
    total[i] += tkl.where(i < count, (x[2 * i] + x[2 * i + 1]) * scale, top) + scratch[0]


@pytest.fixture(scope="module")
def pairs_file(tmp_path_factory):
    pairs.export(path := tmp_path_factory.mktemp("exported") / "pairs.vmfb")
    return path


def test_one_file_serves_every_shape_and_kind_of_array(pairs_file):
    loaded = tk.load(pairs_file)
    assert list(inspect.signature(loaded).parameters) == ["x", "total", "count", "scale", "top"]
    assert loaded(ramp(5), total := ramp(2), 1) is None
    assert total.tolist() == [0.5, 201]
    x, expected, actual = np.sin(ramp(402))[::2], ramp(100), torch.arange(100.0)
    pairs(x, expected, 77, scale=0.1, top=3)
    loaded(x, count=77, total=actual, scale=0.1, top=3)
    assert_array_equal(actual, expected)


def read_only(array):
    array.flags.writeable = False
    return array


@pytest.mark.parametrize(
    ("args", "options"),
    [
        ((ramp(5, dtype=int), ramp(2), 1), {}),
        ((ramp(5, 1), ramp(2), 1), {}),
        ((ramp(6), ramp(2), 1), {}),
        ((ramp(7), ramp(3), 1), {}),
        ((ramp(5), ramp(2), 3), {}),
        ((ramp(5), ramp(2), -1), {}),
        ((ramp(5), read_only(ramp(2)), 1), {}),
        ((ramp(5), np.lib.stride_tricks.as_strided(ramp(2), strides=[0]), 1), {}),
        ((ramp(5), None, 1), {}),
        ((ramp(5), ramp(2), 1), {"top": 256}),
        ((ramp(5), ramp(2), 1), {"top": 1.5}),
        ((ramp(5), ramp(2), 1, 0.5), {}),
        ((), {"x": ramp(5), "total": ramp(2), "count": 1}),
    ],
)
def test_a_wrong_argument_gets_the_original_kernels_error(pairs_file, args, options):
    errors = []
    for kernel in pairs, tk.load(pairs_file):
        with pytest.raises(tk.Error) as caught:
            kernel(*args, **options)
        errors.append((caught.type, str(caught.value)))
    assert errors[0] == errors[1]


def test_loading_needs_no_compiler(pairs_file, tmp_path):
    script = """
        import subprocess, sys
        sys.modules["iree.compiler"] = subprocess.Popen = None
        import numpy as np
        import shark_tk as tk

        tk.load(sys.argv[1])(np.arange(5, dtype="f4"), total := np.zeros(2, "f4"), 2)
        print(total)
    """
    cache = tmp_path / "cache"
    assert run_python(tmp_path, script, pairs_file, SHARK_TK_CACHE_DIR=cache) == "[0.5 2.5]"
    assert not cache.exists()


def test_on_a_stream_and_through_a_pickle(pairs_file):
    loaded, total = pickle.loads(pickle.dumps(tk.load(pairs_file))), np.zeros(2, np.float32)
    with tk.Device("cpu").create_stream() as stream:
        for _ in range(10):
            loaded(ramp(5), total, 2)
        stream.sync()
    assert total.tolist() == [5, 25]


def test_what_was_compiled_in_stays(pairs_file, tmp_path):
    loaded, total = tk.load(pairs_file), np.zeros(6, np.float32)
    with tk.gen.LaunchContext({B: 1}):
        loaded(np.ones(13, np.float32), total, 6)
    assert total.tolist() == [1] * 6
    with pytest.raises(tk.Error, match="its constants are compiled in"):
        loaded.bind({B: 2})
    with pytest.raises(tk.Error, match="cannot be compiled again"):
        loaded.export(tmp_path / "again.vmfb")
    for context in tk.gen.DebugLaunchContext(), tk.gen.TestLaunchContext():
        with context, pytest.raises(tk.Error, match="no Python to debug"):
            loaded(ramp(5), ramp(2), 1)


def test_unbound_constants_are_all_named(tmp_path):
    @tk.gen.kernel(tkl.cdiv(N, B))
    def open_ended(x: tkl.InputBuffer[N, N, tkl.f32], y: tkl.OutputBuffer[M, tkl.f32]):
        y[0] = tkl.sum(x[:, :] @ x[:, :]) + tkl.sum(tkl.arange(K))

    with pytest.raises(ValueError, match=r"B gets its.*K gets.*M gets.*N sizes a tkl\.dot operand"):
        open_ended.export(tmp_path / "kernel.vmfb")
    with pytest.raises(ValueError, match="requires `K <= N`, but K = 3 and N = 2"):
        pairs.bind({K: 3, N: 2}).export(tmp_path / "kernel.vmfb")
    assert not list(tmp_path.iterdir())


def test_an_implicit_constant_is_bound_and_then_checked(reloaded):
    with pytest.raises(ValueError, match=r"D sizes .*kernel\.bind\(\{D: \.\.\.\}\)"):
        reloaded(attention)
    with tk.gen.LaunchContext({D: 8}):
        loaded = reloaded(attention)
    q, k, v = np.sin(ramp(3, 2, 70, 8))
    loaded(q, k, v, out := np.empty_like(q), 0.3)
    assert_allclose(out, reference(q, k, v, 0.3), atol=1e-5)
    with pytest.raises(ValueError, match="D = 8 from a constant"):
        loaded(*np.zeros((4, 2, 70, 4), np.float32), 0.3)


class Sign(enum.IntEnum):
    PLUS, MINUS = 1, -1


@tk.gen.kernel(1)
def flexible(
    x: tkl.InputBuffer[N, T],
    bias: tkl.InputBuffer[N, T] | None,
    y: tkl.OutputBuffer[N + 1, T],
    factor: tkl.Const,
    then: tkl.Const = lambda tile: tile,
):
    result = then(x[:] * int(factor))
    tkl.store(y, (0,), result if bias is None else result + bias[:])


def test_variants(reloaded):
    loaded = reloaded(flexible, variants={T: [tkl.f32, tkl.i8], "factor": [1, Sign.MINUS]})
    for dtype in np.float32, np.int8:
        x = ramp(2, dtype=dtype) + 1
        assert loaded(x, None, 1).tolist() == [1, 2, 0]
        assert loaded(x, 3 * x, Sign.MINUS).tolist() == [2, 4, 0]
        assert loaded(x, x, 1).dtype == dtype
    with pytest.raises(TypeError, match=r"no variant .* T=f64.*It has: T=f32, bias=an array, f"):
        loaded(np.ones(1), None, 1)
    for others in [2], [1.0], [True], [-1], [Sign.PLUS], [1, lambda tile: -tile], [1, tkl.abs]:
        with pytest.raises(ValueError, match="no variant of `flexible`"):
            loaded(ramp(2), None, *others)


def test_an_optional_array_with_a_dtype_and_a_size_of_its_own(reloaded):
    @tk.gen.kernel(1)
    def total(x: tkl.InputBuffer[N, T] | None, y: tkl.OutputBuffer[1, tkl.i64], sized: tkl.Const):
        y[0] = N if sized else -1 if x is None else tkl.sum(x[:])

    loaded = reloaded(total, variants={T: [tkl.i8, tkl.u8], "sized": False})
    assert [loaded(x, False) for x in (None, np.int8([-2, -3]), np.uint8([255]))] == [-1, -5, 255]
    with pytest.raises(ValueError, match=r"without `x`, .* N gets .*variants=\{'x': True\}"):
        reloaded(total, variants={T: tkl.i8, "sized": True})


def test_a_function_is_matched_by_its_name(reloaded):
    loaded = reloaded(
        flexible, variants={"T": tkl.f32, "factor": -2, "then": tkl.abs, "bias": None}
    )
    assert loaded(ramp(2), None, -2, tkl.abs).tolist() == [0, 2, 0]
    for args in (None, -2), (None, -2, abs), (ramp(2), -2, tkl.abs):
        with pytest.raises(ValueError, match=r"It has: T=f32, bias=None, factor=-2, then=tkl\.abs"):
            loaded(ramp(2), *args)


@pytest.mark.parametrize(
    ("variants", "message"),
    [
        (None, r"each value of `T` and `factor`.*variants=\{T: tkl.f32, 'factor': ...\}"),
        ([tkl.f32], "must be a dict"),
        ({T: np.complex64}, "T takes a dtype"),
        ({T: tkl.f32, "factor": 1, N: 3}, "names N, which is no DTypeVar"),
        ({T: tkl.f32, "factor": 1, "bias": ramp(2)}, "`bias` is an optional array"),
        ({T: tkl.f32, "factor": {}}, "must be hashable"),
        ({T: tkl.f32, "factor": 1, "then": lambda tile: -tile}, "cannot name"),
        ({T: tkl.f32, "factor": list(range(33))}, "over 64 variants"),
    ],
)
def test_wrong_variants(reloaded, variants, message):
    with pytest.raises(tk.Error, match=message):
        reloaded(flexible, variants=variants)


def test_names_stay_text(reloaded):
    def body(größe: tkl.OutputBuffer[1, tkl.i32], tag: tkl.Const = '{"sha256": \\ \0 é'):
        größe[0] = len(tag)

    body.__name__ = name = 'launch" {"shark_tk_format_version": 2, '
    loaded = reloaded(tk.gen.kernel(1)(body))
    assert (loaded.__name__, loaded()) == (name, 16)


def test_a_loaded_kernel_is_a_pytorch_operator(reloaded):
    loaded = reloaded(scaled, variants={T: tkl.f32})
    loaded.register_backward(lambda inputs, outputs, grads: (loaded(grads[0], inputs[1]), None))
    model = torch.compile(lambda x: loaded(x, 3.0).sum(), fullgraph=True, backend="aot_eager")
    model(x := torch.ones(2, 2, requires_grad=True)).backward()
    assert x.grad.tolist() == [[3, 3], [3, 3]]


def test_a_context_does_not_change_the_shape_that_pytorch_expects_of_a_loaded_kernel(reloaded):
    @tk.gen.kernel(1, constants={B: 2})
    def head(x: tkl.InputBuffer[N, tkl.f32], y: tkl.OutputBuffer[B, tkl.f32]):
        y[:] = x[:B]

    loaded = reloaded(head)
    with tk.gen.LaunchContext({B: 3}):
        assert loaded(torch.ones(4)).tolist() == [1, 1]
        assert loaded(torch.ones(4, device="meta")).shape == (2,)


def test_for_vulkan(reloaded, pairs_file):
    device = vulkan_device()
    loaded = reloaded(scaled, "vulkan", variants={T: [tkl.f32, tkl.i8]})
    assert_array_equal(loaded(ramp(3, 5)), 2 * ramp(3, 5))  # with no context
    x = ramp(3, 7, dtype=np.int8)
    with device.create_stream():
        result = loaded(loaded(tk.asarray(x, device)), 3)
    assert (result.device, result.numpy().tolist()) == (device, (6 * x).tolist())
    with tk.gen.LaunchContext(device="cpu"), pytest.raises(tk.Error, match="is for vulkan, but"):
        loaded(x)
    with tk.gen.LaunchContext(device=device):
        with pytest.raises(tk.Error, match="launch is on vulkan:0, which runs code for vulkan"):
            tk.load(pairs_file)(ramp(5), ramp(2), 1)
        loaded = reloaded(pairs)  # for this device, which has f64
    loaded(ramp(5), total := ramp(2), 1)
    assert total.tolist() == [0.5, 201]
