"""`tk.vjp` as a kernel: its arguments, its results, and all else that a kernel can do."""

import pickle

import numpy as np
import pytest

import shark_tk as tk
import shark_tk.lang as tkl
from shark_tk.cli import main
from tests.devices import device_for
from tests.gradients import checking
from tests.gradients.checking import B, N, T, Vector, affine, arrays, batched
from tests.launching import copy, run_python

Label = tkl.DTypeVar("Label")
X, W, GRAD = arrays((5, 3), 3, (5, 3))
EXPECTED = 4 * X * W * GRAD, (2 * X * X * GRAD).sum(0), (X * X * W * GRAD).sum()


def assert_expected(found):
    for got, want in zip(found, EXPECTED, strict=True):
        np.testing.assert_allclose(got, want, rtol=1e-5, strict=True)


@tk.gen.kernel(1, constants={B: 1})
def mixed(
    x: Vector,
    shift: tkl.InputBuffer[N, Label],
    count: tkl.OutputBuffer[tkl.i32],
    y: tkl.OutputBuffer[N, T],
    z: tkl.OutputBuffer[T],
    bias: Vector | None = None,
    power: tkl.Const = 1,
    *,
    scale: tkl.f32,
):
    count[()] = N
    y[:] = x[:] ** power * scale * B + shift[:] + (0 if bias is None else bias[:])
    z[()] = tkl.sum(x[:])


def test_arrays_and_scalars(mode):
    assert_expected(tk.vjp(affine)(X, W, GRAD))


def test_the_order_of_arguments_and_results():
    x, ones, three = np.float32([1, 2]), np.ones(2, np.float32), np.array(3, np.float32)

    def run(*args, wrt=None, **kwargs):
        with tk.gen.DebugLaunchContext():
            found = tk.vjp(mixed, wrt)(*args, ones, three, scale=10, **kwargs)
        return [x if x is None else x.tolist() for x in found]

    assert run(x, ones, bias=ones) == [[13, 13], [1, 1], [1, 1], 3]
    assert run(x, np.int8([1, 1]), power=2) == [[23, 43], None, 5]
    assert run(x, ones, wrt=["scale", "x"]) == [3, [13, 13]]
    assert run(x, ones, wrt=["x"]) == [13, 13]
    with pytest.raises(tk.Error, match="`shift` is not a float"):
        run(x, np.int8([1, 1]), wrt=["shift"])


def test_constants_come_from_the_kernel_the_context_and_bind():
    x, zero = np.float32([1]), np.array(0, np.float32)
    backwards = [
        tk.vjp(mixed, "x"),
        tk.vjp(mixed.bind({B: 3}), "x"),
        tk.vjp(mixed, "x").bind({B: 4}),
    ]
    backwards.append(tk.vjp(tk.autotune({B: [5, 6]})(mixed), "x"))
    for constants, expected in ({}, [1, 3, 4, 5]), ({B: 2}, [2, 3, 4, 2]):
        with tk.gen.DebugLaunchContext(constants):
            assert [f(x, x, x, zero, bias=x, scale=1).item() for f in backwards] == expected


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: tk.vjp(print), "takes a kernel"),
        (lambda: tk.vjp(copy), "`copy` writes to its argument `y`"),
        (lambda: tk.vjp(affine, ["y"]), "'y', which is no float input.*x, w, factor"),
        (lambda: tk.vjp(affine, []), "must name some"),
        (lambda: tk.vjp(affine, ["x", "x"]), "each once"),
        (lambda: tk.vjp(affine, 0), "list of names"),
        (lambda: tk.vjp(affine)(X, W), "missing a required argument: 'grad_y'"),
        (lambda: tk.vjp(affine)(X, W, GRAD[1:]), "dim 0 of `grad_y` is 4"),
        (lambda: tk.vjp(affine)(X, W, GRAD.astype(float)), "`grad_y` is declared"),
        (lambda: tk.vjp(affine)(*(x.astype(int) for x in (X, W, GRAD))), "no float input"),
        (lambda: tk.vjp(batched).export("unwritten.vmfb"), "it has batch dims"),
    ],
)
def test_mistakes(call, message):
    with pytest.raises(tk.Error, match=message):
        call()


def test_a_changed_setting_is_seen():
    settings = {"factor": 2}

    @tk.gen.kernel(1)
    def scaled(x: Vector, y: tkl.OutputBuffer[N, T]):
        y[:] = x[:] * settings["factor"]

    backward = tk.vjp(scaled)
    for settings["factor"] in 2, 2, 2, 3, 2:  # the third launch is a native repeat
        np.testing.assert_array_equal(backward(W, W), settings["factor"] * W)


def test_it_can_be_pickled_and_differentiated_again():
    backward = pickle.loads(pickle.dumps(tk.vjp(affine, ["x"])))
    with tk.gen.DebugLaunchContext():
        np.testing.assert_allclose(backward(X, W, GRAD), EXPECTED[0], rtol=1e-6)
        second = tk.vjp(backward, ["x", "grad_y"])(X, W, GRAD, X)
    np.testing.assert_allclose(second, [4 * W * GRAD * X, 4 * X * W * X], rtol=1e-6)


@pytest.mark.parametrize("device", ["cpu", "gpu"])
def test_on_a_stream_with_arrays_on_its_device(device):
    device = device_for(device)
    with device.create_stream():
        found = tk.vjp(affine)(*(tk.asarray(x, device) for x in (X, W, GRAD)))
        assert {x.device for x in found} == {device}
        assert_expected([x.numpy() for x in found])


@pytest.mark.parametrize(("dtype", "tolerance"), [(np.float32, 1e-5), (np.float16, 1e-2)])
def test_export(dtype, tolerance, tmp_path):
    tk.vjp(affine).export(path := tmp_path / "backward.vmfb", variants={T: dtype})
    found = tk.load(path)(*(x.astype(dtype) for x in (X, W, GRAD)), factor=2)
    for got, want in zip(found, EXPECTED, strict=True):
        np.testing.assert_allclose(got, want.astype(dtype), rtol=tolerance, strict=True)
    with pytest.raises(tk.Error, match="loaded from a file"):
        tk.vjp(tk.load(path))


def test_the_command_prints_it(capsys):
    main(["ir", f"{checking.__file__}:affine", "--grad", "--stage", "simplified"])
    assert "kernel affine_vjp(x: input f32[M, N]" in capsys.readouterr().out
    main(["ir", f"{checking.__file__}:batched", "--grad"])
    assert "stream.executable private @batched_vjp" in capsys.readouterr().out


def test_it_needs_no_pytorch(tmp_path):
    source = """
        import sys
        import numpy as np
        import shark_tk as tk
        from examples.layernorm import layernorm

        x = np.float32([[1, 2]])
        with tk.gen.DebugLaunchContext():
            print(tk.vjp(layernorm, ["bias"])(x, x[0], x[0], x), "torch" in sys.modules)
    """
    assert run_python(tmp_path, source) == "[1. 2.] False"
