"""Each mistake gets a tk.Error that says what to do, and shows the user's line."""

import inspect
import math
import pickle
import re

import numpy as np
import pytest

import shark_tk as tk
import shark_tk.lang as tkl

M, K, B = tkl.sym.M, tkl.sym.K, tkl.sym.B


def launch(body):
    @tk.gen.thread(M)
    def kernel(x: tkl.InputBuffer[M, K, tkl.f32], y: tkl.KernelBuffer[M, K, tkl.f32]):
        y[tkl.program_id(0)] = 5
        body(x, y, tkl.program_id(0))

    y = np.zeros((2, 4), np.float32)
    with pytest.raises(tk.Error) as caught:
        kernel(np.ones((2, 4), np.float32), y)
    assert not y.any()
    return caught.value


def check(body, kind, message):
    """The faulty line is the one marked `# here`, or else the last."""
    error = launch(body)
    assert isinstance(error, kind)
    assert re.search(message, error.args[0]), error
    lines, first = inspect.getsourcelines(body)
    offset = next((n for n, line in enumerate(lines) if "# here" in line), len(lines) - 1)
    assert f'File "{__file__}", line {first + offset}\n    {lines[offset].strip()}' in str(error)


def block(x, *shape):
    return tkl.load(x, (0, 0), shape)


TYPE_MISTAKES = [
    (lambda x, y, i: np.median(x[i]), r"np.median cannot take a traced value"),
    (lambda x, y, i: np.add.reduce(x[i]), r"np.add.reduce cannot take a traced value"),
    (lambda x, y, i: np.sum(x[i], dtype=int), r"np.sum takes only \(a, axis, .*'dtype'"),
    (lambda x, y, i: np.exp(x[i], out=x[i]), r"np.exp takes only \(x\)"),
    (lambda x, y, i: np.exp(x), r"the buffer `x`. Load a tile"),
    (lambda x, y, i: np.zeros((M, K)), r"Use tkl.zeros"),
    (lambda x, y, i: np.ones(4) * x[i], r"an array. Pass arrays .* as buffer parameters"),
    (lambda x, y, i: math.sqrt(x[i, 0]), r"math.sqrt .* Use tkl.sqrt"),
    (lambda x, y, i: math.ceil(K / 4), r"tkl.cdiv"),
    (lambda x, y, i: float(x[i]), r"cannot become a Python number"),
    (lambda x, y, i: x[i].exp(), r"no attribute `exp`. Use tkl.exp"),
    (lambda x, y, i: x[i].half(), r"tkl.to_dtype"),
    (lambda x, y, i: tkl.f16(x[i]), r"tkl.to_dtype"),
    (lambda x, y, i: sum(x[i]), r"f32\[K\] has no length.*tkl.sum"),
    (lambda x, y, i: tkl.sqr(x[i]), r"Did you mean tkl.sqrt\?"),
    (lambda x, y, i: tkl.ones((4,)), r"Use tkl.constant"),
    (lambda x, y, i: tkl.BLOCK, r"tkl.sym.BLOCK"),
    (lambda x, y, i: tkl.sum(x[i], dim=0), r"'dim'. The signature is tkl.sum\(x, axis=None"),
    (lambda x, y, i: tkl.load(x, (i, 0)), r"'shape'. The signature is tkl.load\(buf, offsets"),
    (lambda x, y, i: tkl.max(x[i], 0.0), r"tkl.maximum"),
    (lambda x, y, i: tkl.arange(0, K), r"one extent"),
    (lambda x, y, i: tkl.arange(K / 2), r"Use `//`"),
    (lambda x, y, i: tkl.arange(i), r"an extent must be an int or an expression"),
    (lambda x, y, i: tkl.constant(4, np.complex64, 0), r"a dtype such as tkl.f32"),
    (lambda x, y, i: x * 2, r"the buffer `x`. Load a tile"),
    (lambda x, y, i: tkl.exp(x), r"the buffer `x`. Load a tile"),
    (lambda x, y, i: tkl.store(x, (i, 0), x[i]), r"`x`, which is an InputBuffer"),
    (lambda x, y, i: tkl.store(y[i], 0, 1.0), r"expected a buffer parameter"),
    (lambda x, y, i: tkl.store(y, (i, 0), x[i], where=i), r"`where=` must be boolean"),
    (lambda x, y, i: x[i / 2], r"index of `x` .* must be an integer"),
    (lambda x, y, i: x[x[:, 0] > 0], r"cannot be boolean"),
    (lambda x, y, i: x[i, ::K], r"step must be a Python int"),
    (lambda x, y, i: x[i] > 0 & x[i] < 1, r"parentheses"),
    (lambda x, y, i: [1, 2][i], r"not Python lists"),
    (lambda x, y, i: {0: 1}.get(i), r"key of a dict"),
    (lambda x, y, i: pow(i, 2, 3), r"no modulus"),
    (lambda x, y, i: [x[j] for j in range(M)], r"cannot be a comprehension"),
    (lambda x, y, i: list(K), r"for i in range"),
    (lambda x, y, i: tkl.for_loop(K, init_args=[0])(lambda j: j), r"must take 2 arguments"),
    (lambda x, y, i: tkl.for_loop(K, init_args=[0])(lambda j, n: j) * x[i], r"`result\[0\]`"),
]

VALUE_MISTAKES = [
    (lambda x, y, i: x[i] + tkl.arange(4), r"shapes \(K,\) and \(4,\)"),
    (lambda x, y, i: x[i, :4] + tkl.arange(4), r"literal bounds is clipped"),
    (lambda x, y, i: x[:, :] / tkl.sum(x[:, :], axis=1), r"shapes \(M, K\) and \(M,\)"),
    (lambda x, y, i: block(x, 2, 3) @ block(x, 2, 3), r"f32\[2, 3\] by f32\[2, 3\].*`.T`"),
    (lambda x, y, i: tkl.dot(x[i], 2), r"takes no scalar"),
    (lambda x, y, i: tkl.topk(tkl.arange(4), 5), r"top 5 along an extent of 4"),
    (lambda x, y, i: tkl.load(x, (i, 0), (B,)), r"B has no value.*constants=\{B"),
    (lambda x, y, i: x[i, 0, 0], r"too many indices for `x`"),
    (lambda x, y, i: x[..., 0, ...], r"only one `...`"),
    (lambda x, y, i: x[i, ::0], r"step cannot be 0"),
    (lambda x, y, i: x[:][tkl.arange(2), None, tkl.arange(2)], r"must be adjacent"),
    (lambda x, y, i: tkl.arange(4)[4], r"index 4 is out of range"),
    (lambda x, y, i: tkl.load(x, i, 4), r"needs 2 offsets"),
    (lambda x, y, i: tkl.load(x, (i, tkl.arange(4)), 4), r"To gather or scatter, subscript"),
    (lambda x, y, i: tkl.program_id(1), r"axis 1 is out of range for the grid"),
    (lambda x, y, i: tkl.reshape(x[i], (-1, 2)), r"declare an even dim"),
    (lambda x, y, i: tkl.to_dtype(i, tkl.i8) + 300, r"300 does not fit i8"),
    (lambda x, y, i: x[i] > 0 and x[i] < 1, r"must be a scalar.*tkl.where"),
    (lambda x, y, i: x[i] if i else x[i, 0], r"f32\[K\] on one side .* but f32 on the other"),
    (lambda x, y, i: tkl.to_dtype(i, tkl.i4) ** -1, r"\(i4\) cannot be raised to the negative"),
    (lambda x, y, i: tkl.range(0, K, 0), r"step cannot be zero"),
    (lambda x, y, i: tkl.for_loop(K, init_args=[0])(lambda j, n: None), r"returns 0 values"),
    (lambda x, y, i: tkl.constant((1,) * 70, tkl.f32, 0), r"limit of 32 axes"),
]


@pytest.mark.parametrize(("body", "message"), TYPE_MISTAKES)
def test_type_errors(mode, body, message):
    check(body, TypeError, message)


@pytest.mark.parametrize(("body", "message"), VALUE_MISTAKES)
def test_value_errors(mode, body, message):
    check(body, ValueError, message)


def test_torch_functions(mode):
    torch = pytest.importorskip("torch")
    check(lambda x, y, i: torch.median(x[i]), TypeError, "torch.median cannot take")
    check(lambda x, y, i: torch.add(x[i], 1, alpha=2), TypeError, "torch.add takes only .*'alpha'")
    check(lambda x, y, i: torch.nn.functional.relu(x[i], inplace=True), TypeError, "immutable")


def assigns_to_a_tile(x, y, i):
    y[i][0] = 1


def leaks_from_a_loop(x, y, i):
    rows = []
    for j in range(M):
        rows.append(x[j])
    y[i] = rows[-1]


def changes_dtype_round_a_loop(x, y, i):
    total = tkl.constant((), tkl.i32, 0)
    for j in range(K):
        total = total + x[i, j]


def changes_shape_in_for_loop(x, y, i):
    @tkl.for_loop(M, init_args=[x[0, 0]])  # here
    def _(j, total):
        return total + x[j]


def assigns_on_one_side(x, y, i):
    if i > 0:
        scale = 2
    y[i] = scale


def assigns_on_the_other_side(x, y, i):
    if i == 0:
        scale = 2
    y[i] = scale


def assigns_only_in_a_loop(x, y, i):
    for j in range(i):
        last = x[j]
    y[i] = last


def assigns_after_continue(x, y, i):
    for j in range(2):
        if i <= j:
            continue
        last = x[j]
    y[i] = last


def returns_on_one_side(x, y, i):
    if i > 0:  # here
        return x[i]


def carries_an_extent_out(x, y, i):
    part = x[i, :i]
    for j in range(K):
        part = x[i, :j]
    y[i] = tkl.sum(part)


@pytest.mark.parametrize(
    ("body", "kind", "message"),
    [
        (assigns_to_a_tile, TypeError, r"immutable.*`y\[i, j\] = ...`"),
        (leaks_from_a_loop, ValueError, r"f32\[K\], made at .*py:\d+, has leaked out"),
        (changes_dtype_round_a_loop, TypeError, r"`total` is i32 before the loop .* f32 after"),
        (changes_shape_in_for_loop, ValueError, r"`total` is f32 before .* f32\[K\] after"),
        (assigns_on_one_side, ValueError, r"`scale` is assigned on only one side"),
        (assigns_on_the_other_side, ValueError, r"`scale` is assigned on only one side"),
        (assigns_only_in_a_loop, ValueError, r"`last` is assigned only inside the loop"),
        (assigns_after_continue, ValueError, r"`last` is assigned on only one side"),
        (returns_on_one_side, ValueError, r"the returned value is .*None"),
        (carries_an_extent_out, ValueError, r"`part` "),
    ],
)
def test_mistakes_in_statements(mode, body, kind, message):
    check(body, kind, message)


def test_a_compiled_kernel_cannot_assert_a_traced_value():
    def asserts(x, y, i):
        assert x[i, 0] > 0

    check(asserts, TypeError, r"`requires=`.*`if tk.DEBUG:`")


def test_a_tile_cannot_outlive_its_launch(mode):
    kept = []
    launch(lambda x, y, i: kept.append(x[i]) or x + 1)
    check(lambda x, y, i: kept[0] + 1, ValueError, "has leaked out")


def test_a_kernel_returns_nothing(mode):
    @tk.gen.thread(1)
    def double(x: tkl.InputBuffer[K, tkl.f32]):
        return x[:] * 2

    with pytest.raises(TypeError, match=r"cannot return a value.*OutputBuffer"):
        double(np.ones(2, np.float32))


def forgotten(x): ...
def python_type(n: int): ...
def no_dims(x: tkl.InputBuffer): ...
def variadic(*xs: tkl.f32): ...
def misspelt(x: "tkl.InputBufer[M]"): ...


@pytest.mark.parametrize(
    ("function", "message"),
    [
        (forgotten, "`x` of `forgotten`: it has no annotation. Annotate it as a buffer"),
        (python_type, "`n` of `python_type`.* is not a type that a kernel takes"),
        (no_dims, "needs dims and a dtype"),
        (variadic, r"cannot take \*args"),
        (misspelt, r"Did you mean tkl.InputBuffer\?"),
    ],
)
def test_mistakes_in_annotations(function, message):
    with pytest.raises(TypeError, match=message) as caught:
        tk.gen.thread(1)(function)
    assert isinstance(caught.value, tk.Error)
    assert f"def {function.__name__}(" in str(caught.value)


def test_operations_need_a_running_kernel():
    with pytest.raises(tk.Error, match=r"(?s)only inside a running kernel.*tkl.program_id\(0\)"):
        tkl.program_id(0)


def test_carets_mark_the_expression_and_errors_pickle():
    error = launch(lambda x, y, i: ("é", x[i] + x[:, i]))
    *_, line, carets = str(error).splitlines()
    assert line[carets.index("^") : len(carets)] == "x[i] + x[:, i]"
    assert str(pickle.loads(pickle.dumps(error))) == str(error)


def test_assigning_to_an_outputs_name_in_place_of_a_store_warns_once():
    @tk.gen.thread(1)
    def kernel(x: tkl.KernelBuffer[2], y: tkl.OutputBuffer[2], z: tkl.OutputBuffer[2]):
        x, z = x[:], z if len(z) > 2 else None
        y = x * 2
        y = y + 1

    with pytest.warns(tk.KernelWarning, match=r"as in `y\[:\] = ") as caught:
        kernel(*np.ones((3, 2), np.float32))
    assert [x.lineno for x in caught] == [kernel.__wrapped__.__code__.co_firstlineno + 3]
