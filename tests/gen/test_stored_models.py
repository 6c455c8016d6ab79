"""Programs and models that PyTorch saved with release 0.1. Every release must open them."""

import contextlib
import hashlib
import io
import sys
import types
import zipfile
from pathlib import Path

import numpy as np
import pytest
import torch
from numpy.testing import assert_array_equal
from torch.testing import assert_close

import shark_tk as tk
import shark_tk.lang as tkl
from shark_tk import kernels
from shark_tk.gen.pickling import forms, old_names
from tests.devices import needs_avx2
from tests.gen.stored import release_0_1 as made
from tests.gen.stored import user_kernels as user
from tests.kernels import references
from tests.launching import B, N, T, ramp

STORED = Path(__file__).with_name("stored")
DIGESTS = {
    "by_name.pt": "5b34ab9e3efe2385",
    "by_value.pt": "ee0590e677f85dc0",
    "by_value_python_3_13.pt": "d53b76f44516c952",
    "library.pt2": "274227d6926a9675",
    "library_gradients.pt2": "198abb64c90f845f",
    "library_out.pt2": "33be7da1a85d97e6",
    "loaded.pt": "c0c7360cf18a1558",
    "user.pt2": "04ea2e97187367ca",
}
on_their_python = pytest.mark.skipif(sys.version_info[:2] != (3, 11), reason="digests bytecode")
# The library's functions in PyTorch, which take `out` and ignore it.
PLAIN = types.SimpleNamespace(
    **{
        name: lambda *args, out, name=name, **options: getattr(references, name)(*args, **options)
        for name in [
            "add",
            "add_rmsnorm",
            "attention",
            "cross_entropy",
            "layernorm",
            "matmul",
            "softmax",
            "stencil",
            "sum",
            "swiglu",
            "transpose",
        ]
    }
)


def program(name):
    if torch.__version__ < (2, 9):
        pytest.skip("this PyTorch cannot read the archives of a later one")
    tk.gen.register_operators()
    return torch.export.load(STORED / f"{name}.pt2").module()


def model(name):
    return torch.load(STORED / f"{name}.pt", weights_only=False)


@pytest.fixture(params=["debugger", pytest.param("compiled", marks=pytest.mark.thorough)])
def anywhere(request):
    with tk.gen.DebugLaunchContext() if request.param == "debugger" else contextlib.nullcontext():
        yield


def test_the_files_are_the_originals():
    found = {x.name: hashlib.sha256(x.read_bytes()).hexdigest()[:16] for x in STORED.glob("*.pt*")}
    assert found == DIGESTS


@pytest.mark.parametrize("name", ["library", "library_out"])
def test_a_program_of_every_library_function(name, anywhere):
    got = program(name)(*made.inputs())
    want = made.library_calls(PLAIN, *(x.double() for x in made.inputs()))
    assert_close(got, [y.float() for y in want])


@pytest.mark.thorough
def test_a_program_of_the_librarys_gradients(anywhere):
    got = program("library_gradients")(*made.inputs())
    want = made.library_gradients(PLAIN, *(x.double() for x in made.inputs()))
    assert_close(list(got), [y.float() for y in want], atol=1e-5, rtol=1e-4)


@on_their_python
def test_a_program_of_a_users_kernels(anywhere):
    x, v = made.inputs()
    x.requires_grad_()
    user.root_of_exp.torch_op(v)  # these pass the Const objects
    user.applied.torch_op(v, tkl.sigmoid, tkl.f64, user.Sign.MINUS)
    got, u = program("user")(x, v), v[:8]
    want = (
        0.5 * x[:3, :4] + v[:4],
        u.view(2, 4).sum(1),
        u.view(4, 2).sum(1),
        3 * u,
        1 + 3 * u.sum().expand(2),
        u.sigmoid().sqrt() + 8,
        u.exp().sqrt() + 8,
        -u.sigmoid(),
    )
    assert_close(got, want)
    assert_close(*(torch.autograd.grad(y[0].sum(), x) for y in (got, want)))


def test_a_model_that_holds_kernels_by_name(anywhere):
    held, x = model("by_name"), torch.ones(2, 4, requires_grad=True)
    assert held.named is user.affine
    assert held.tuned is user.tuned
    assert held.bound(ramp(4)).tolist() == held.tuned_here(ramp(4)).tolist() == [1, 5]
    held.bound_with_backward(x, factor=5).sum().backward()
    assert x.grad.eq(5).all()
    with pytest.raises(tk.Error, match="N = 4 from a constant"):
        held.bound_with_backward(ramp(2, 3))


def test_a_model_that_holds_our_functions_and_types():
    held = model("by_name")
    assert (len(held.library), len(held.language)) == (11, 85)
    assert all(x is getattr(kernels, name) for name, x in held.library.items())
    for name, x in held.language.items():
        assert type(x) is type(tkl.s_) if name == "s_" else x is getattr(tkl, name)
    dims = 2 * N + 1, N // 2, N % 3, tkl.cdiv(N, B), tkl.minimum(N, B), tkl.maximum(N, B)
    assert held.dims == dims
    buffers = tkl.InputBuffer[N, T], tkl.OutputBuffer[N / 2, tkl.bf16] | None
    assert held.types == (*buffers, tkl.Grid[N, 3])
    assert repr(held.relation) == "N % 2 == 0"
    assert held.device is tk.Device("cpu")
    assert held.array.numpy().tolist() == [1, 2]


@needs_avx2
def test_a_model_that_holds_an_export():
    a, b = ramp(9, 6) % 5, 2 - ramp(6, 5) % 7
    assert_array_equal(model("loaded").loaded(a, b, 9)[0], abs(3 * a @ b))


@pytest.mark.parametrize("name", ["by_value", "by_value_python_3_13"])
def test_a_model_that_holds_kernels_by_value(name, anywhere):
    held, x = model(name), -ramp(6)
    assert held.hail(np.array([4, 6, 27])).tolist() == [2, 8, 111]
    assert_array_equal(held.shift(x, x, k=2), ramp(6) + 14)
    assert_array_equal(held.bound(x), ramp(6) + 12)
    assert_array_equal(held.tuned(x), ramp(6) + 10 + held.tuned.best_config[B])
    with pytest.raises(tk.Error, match="`shift` requires `N % 2 == 0`"):
        held.bound(ramp(3))
    held.bound(tensor := torch.ones(2, requires_grad=True)).sum().backward()
    assert tensor.grad.tolist() == [2, 2]


@pytest.mark.parametrize("name", [x.stem for x in sorted(STORED.glob("*.pt"))])
def test_the_table_of_old_names_has_all_that_a_file_uses(name):
    with zipfile.ZipFile(STORED / f"{name}.pt") as archive:
        (member,) = (x for x in archive.namelist() if x.endswith("data.pkl"))
        payloads, used = [archive.read(member)], set()

    class Recording(forms.OldUnpickler):
        def find_class(self, module, name):
            used.add((module, name))
            if name == "_unpickled":
                return payloads.append
            return (lambda *_: None) if "_rebuild" in name else super().find_class(module, name)

        def persistent_load(self, storage):
            return None

    for payload in payloads:
        Recording(io.BytesIO(payload)).load()
    ours = {x for x in used if x[0].startswith("shark_tk")}
    assert len(payloads) > 1
    assert not ours - old_names.OLD_NAMES.keys()
