"""NumPy's and PyTorch's spellings give on tiles what they give on those libraries' own arrays."""

import numpy as np
import pytest

import shark_tk as tk
import shark_tk.lang as tkl
from shark_tk.lang.operators import FOREIGN_FUNCTIONS
from tests.numerics.checking import Case, check

torch = pytest.importorskip("torch")

M, N, T = tkl.sym.M, tkl.sym.N, tkl.DTypeVar("T")
X = np.array([[0.25, -0.5, 0.75], [0.5, 0.125, -0.875]])
INTEGERS = np.array([[5, 0, 3], [1, 2, 7]])

# The calls of the functions that do not take just one or two operands.
NUMPY_CALLS = {
    "where": lambda f, x: f(x > 0, x, 2),
    "reshape": lambda f, x: f(x, (3, -1)),
    "round": lambda f, x: f(x, 1),
    "around": lambda f, x: f(x * 100, -1),
    "swapaxes": lambda f, x: f(x, 0, -1),
    "clip": lambda f, x: f(x, 0, 0.5),
    "astype": lambda f, x: f(x * 4, np.int16),
    **dict.fromkeys(("matmul", "dot"), lambda f, x: f(x, x[0])),
    **dict.fromkeys(("concatenate", "stack"), lambda f, x: f([x, 2 * x], axis=1)),
    **dict.fromkeys(("sum", "amax", "min", "argmin"), lambda f, x: f(x, 1, keepdims=True)),
    "shape": lambda f, x: x * f(x)[1],
    "ndim": lambda f, x: x * f(x),
}
TORCH_CALLS = NUMPY_CALLS | {
    "round": lambda f, x: f(x, decimals=1),
    "clamp": lambda f, x: f(x, max=0.5),
    "max": lambda f, x: f(x, dim=1).indices,
    "min": lambda f, x: f(x, x * x),
    "sort": lambda f, x: f(x, 0, descending=True).values,
    "topk": lambda f, x: f(x, 2, largest=False)[1],
    "cumsum": lambda f, x: f(x, 1),
    "permute": lambda f, x: f(x, (1, 0)),
    "transpose": lambda f, x: f(x, 0, 1),
    "mm": lambda f, x: f(x, x.T),
    "bmm": lambda f, x: f(x[None], x.T[None]),
    "mv": lambda f, x: f(x, x[0]),
    "dot": lambda f, x: f(x[0], x[1]),
    **dict.fromkeys(("cat", "stack"), lambda f, x: f([x, 2 * x], dim=1)),
    **dict.fromkeys(("sum", "amax", "argmin"), lambda f, x: f(x, 1, keepdim=True)),
}


def called(function, x):
    try:
        return function(x)
    except TypeError:
        return function(x, x * x + 1)


@pytest.mark.parametrize(
    ("library", "name"),
    [
        (library, name)
        for library, module in (("np", np), ("torch", torch))
        for name in FOREIGN_FUNCTIONS[library]
        if hasattr(module, name)
    ],
)
@np.errstate(all="ignore")
def test_a_function_of_another_library(library, name):
    module, calls = (np, NUMPY_CALLS) if library == "np" else (torch, TORCH_CALLS)
    x = INTEGERS if "bitwise" in name or "shift" in name or name == "invert" else X

    def call(operand):
        return calls.get(name, called)(getattr(module, name), operand)

    with tk.gen.DebugLaunchContext():
        check([x], {name: Case(call, np.asarray(call(module.asarray(x))), ulps=4)})


def test_methods_lengths_and_foreign_dtypes(mode):
    @tk.gen.kernel(1)
    def summary(
        x: tkl.InputBuffer[M, N, np.float32],
        scale: torch.float32,
        y: tkl.OutputBuffer[7, T],
    ):
        t = x[:, :]
        y[0], y[1] = t.sum(axis=0).max() * scale, len(x) * 10 + len(t[0])
        y[2], y[3] = t.max(dim=1).indices[1], t.reshape(N, M).T.argmin()
        y[4] = (t * 4).astype(np.int8).sum() + (t * 2).to(torch.int32).prod(keepdims=True)[0, 0]
        y[5], y[6] = round(t[1, 0] * 5), round(t[1, 1], 2)

    found = summary.bind({T: np.dtype("f4")})(X.astype(np.float32), 2)
    assert found.dtype == np.float32
    np.testing.assert_allclose(found, [1.5, 23, 0, 5, 1, 2, 0.12], rtol=1e-6)


def test_the_spellings_of_tk():
    @tk.gen.kernel(1)
    def shifted(x: tkl.InputBuffer[N], by: tkl.Index, y: tkl.OutputBuffer[N]):
        assert isinstance(x[:], tkl.Vector) and isinstance(N + 1, tkl.IndexExpr)
        y[:] = x[by : by + N]

    assert tkl.sym.M is tkl.sym.M and isinstance(M, tkl.IndexSymbol)
    with tk.gen.DebugLaunchContext():
        assert shifted(np.float32([1, 2, 3]), 1).tolist() == [2, 3, 0]
