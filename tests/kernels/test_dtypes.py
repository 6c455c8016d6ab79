"""Values, gradients and result dtypes of calls whose operands have several dtypes.

The debugger runs the sweeps, since each combination of dtypes is a compile.
"""

import functools
import itertools

import numpy as np
import pytest
import torch
import torch.nn.functional as F  # noqa: N812
from torch.testing import assert_close

import shark_tk as tk
from shark_tk import kernels
from shark_tk.kernels import promotion
from tests.kernels import references
from tests.kernels.cases import FUNCTIONS
from tests.kernels.comparing import SMALL, assert_agree, compare, evaluate, exactly, operands
from tests.kernels.references import normal

FLOATS = F16, BF16, F32, F64 = torch.float16, torch.bfloat16, torch.float32, torch.float64
INTEGERS = torch.uint8, torch.int8, torch.int16, torch.int32, torch.int64
thorough = pytest.mark.thorough


@pytest.fixture
def debugger():
    with tk.gen.DebugLaunchContext():
        yield


def promoted(*dtypes):
    return functools.reduce(torch.promote_types, dtypes)


def result_dtype(name, dtypes):
    """The rule in docs/library.md. The exceptions to promotion are what release 0.1 gave."""
    if name in ("sum", "cross_entropy"):
        return F32
    if name in ("layernorm", "rmsnorm", "rope"):
        return dtypes[0]
    if name == "add_rmsnorm":
        return promoted(*dtypes[:2])
    if name.startswith("matmul"):
        a, _, *rest = dtypes
        if rest == [a, F32][: len(rest)]:
            return a
    return promoted(*dtypes)


def check(name, dtypes):
    dtype = result_dtype(name, dtypes)
    limit = F64 if dtype == F64 else F32
    results = compare(SMALL[name][0], *operands(name, dtypes), limited_by=limit)
    assert {x.dtype for x in results[: -len(dtypes)]} == {dtype}


def test_the_cases_cover_the_library():
    assert {name.split()[0] for name in SMALL} == FUNCTIONS - {"pack_int4"}


@thorough
@pytest.mark.parametrize("name", SMALL)
def test_every_combination_of_floats(name, debugger):
    combinations = list(itertools.product(FLOATS, repeat=len(SMALL[name][1])))
    # Of four operands' 256, every seventh still gives each two operands each pair of dtypes.
    for dtypes in combinations[:: 7 if len(combinations) > 64 else 1]:
        try:
            check(name, dtypes)
        except Exception as error:
            raise AssertionError(f"with {dtypes}") from error


@pytest.mark.parametrize("name", SMALL)
def test_some_combinations_of_floats(name, debugger):
    for dtypes in [(F64,) * 4, (BF16, F32, F32, F16), (F16, BF16, F64, F32)]:
        check(name, dtypes[: len(SMALL[name][1])])


@pytest.mark.parametrize(
    ("name", "dtypes"),
    [
        ("add", (F16, BF16)),
        ("layernorm", (BF16, F32, F32)),
        pytest.param("swiglu", (BF16, F64), marks=thorough),
        pytest.param("stencil", (F64,), marks=thorough),
        pytest.param("add_rmsnorm", (F16, F64, BF16), marks=thorough),
        pytest.param("matmul fused", (F16, BF16, F32, F16), marks=thorough),
        pytest.param("attention", (BF16, F64, F16), marks=thorough),
    ],
    ids=str,
)
def test_compiled_kernels(name, dtypes):
    check(name, dtypes)


@pytest.mark.parametrize("name", SMALL)
@pytest.mark.parametrize("narrow", [BF16, pytest.param(F16, marks=thorough)], ids=str)
def test_autocast_of_narrow_activations_and_f32_parameters(name, narrow, debugger):
    call, shapes = SMALL[name]
    dtypes = [narrow, *[F32] * (len(shapes) - 1)]
    inputs, autocast = operands(name, dtypes), torch.autocast("cpu", narrow)
    results = evaluate(lambda *xs: call(kernels, *xs), inputs, autocast)
    theirs = {
        "matmul transposed": F.linear,
        "matmul fused": lambda a, b, bias, _: F.linear(a, b.T, bias),
        "attention": F.scaled_dot_product_attention,
        "attention decoding": functools.partial(F.scaled_dot_product_attention, enable_gqa=True),
        "rope": lambda x, *angles: call(references, x, *(y.to(narrow) for y in angles)),
        "sum": lambda x: x.float().sum(),
    }.get(name, lambda *xs: call(references, *xs))
    with autocast:
        wanted = theirs(*inputs)
    assert results[0].dtype == (wanted[0] if name == "add_rmsnorm" else wanted).dtype
    assert_agree(results, exactly(call, inputs), limited_by=narrow)


@pytest.mark.parametrize("name", SMALL)
def test_autocast_leaves_operands_of_one_dtype_alone(name, debugger):
    call, inputs = functools.partial(SMALL[name][0], kernels), operands(name)
    got = evaluate(call, inputs, torch.autocast("cpu", BF16))
    assert_close(got, evaluate(call, inputs), rtol=0, atol=0)


def test_layernorm_of_a_linear_layer_under_autocast():
    def block(library, x, matrix, weight, bias):
        return library.layernorm(F.linear(x, matrix), weight, bias)

    inputs, autocast = normal(F32, (3, 8), (19, 8), 19, 19), torch.autocast("cpu", BF16)
    ours, theirs = (
        evaluate(functools.partial(block, x), inputs, autocast) for x in (kernels, references)
    )
    assert ours[0].dtype == theirs[0].dtype == BF16
    assert_agree(ours, exactly(block, inputs), limited_by=BF16)


def test_autocast_never_narrows_f64_or_an_f32_out(debugger):
    a, b, bias = operands("matmul transposed", (BF16, F32, F32))
    out, exact = torch.empty(3, 5), F.linear(a.double(), b.double(), bias.double())
    with torch.autocast("cpu", BF16):
        double = kernels.matmul(a, b, bias.double(), transpose_b=True)
        scaled = kernels.matmul(a, b, bias, scales=torch.ones(5, dtype=F64), transpose_b=True)
        kernels.matmul(a, b, bias, transpose_b=True, out=out)
    assert double.dtype == scaled.dtype == F64
    assert_agree([double, scaled, out], [exact] * 3)


@pytest.mark.parametrize(("name", "sum_dtypes"), [("layernorm", []), ("add_rmsnorm", [BF16])])
def test_cuda_s_autocast_gives_norms_in_f32(name, sum_dtypes, monkeypatch, debugger):
    """The tensors stay on the CPU, and only the answer about autocast is CUDA's."""
    monkeypatch.setattr(promotion, "_autocast_device", lambda array: "cuda")
    results = compare(SMALL[name][0], *operands(name, (BF16, BF16, F32)), limited_by=BF16)
    assert [x.dtype for x in results[:-3]] == [F32, *sum_dtypes]


@thorough
def test_add_of_every_pair_of_dtypes(debugger):
    (values,) = normal(F64, (2, 50))
    for first, second in itertools.permutations((torch.bool, *INTEGERS, *FLOATS), 2):
        a, b = (
            (x * 3000).to(y) if y.is_floating_point else (x * 3000).long().to(y)
            for x, y in zip(values, (first, second), strict=True)
        )
        got = kernels.add(a, b)
        assert got.dtype == (a + b).dtype
        if got.is_floating_point():
            assert_agree([got], [a.double() + b.double()])
        else:
            assert torch.equal(got, a + b)


def test_numpy_arrays_promote_as_tensors_do(debugger):
    ones = np.ones(3, np.float16)
    for other, wanted in (np.int64, np.float16), (np.float32, np.float32):
        got = kernels.add(ones, ones.astype(other))
        assert got.dtype == wanted and got.tolist() == [2, 2, 2]


def test_an_elementwise_result_is_converted_to_out(debugger):
    a, b = operands("add")
    for dtype in F16, F64:
        ours, theirs = torch.empty(2, *a.shape, dtype=dtype)
        assert torch.equal(kernels.add(a, b, out=ours), torch.add(a, b, out=theirs))
    with pytest.raises(tk.Error, match="int32, which cannot hold a result of float32"):
        kernels.add(a, b, out=a.int())


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda x: kernels.swiglu(x.int(), x), "takes floats .* got i32"),
        (lambda x: kernels.layernorm(x, x[0].int()), "takes floats .* got i32"),
        (lambda x: kernels.add_rmsnorm(x.int(), x.long(), x[0]), "takes floats .* got i64"),
        (lambda x: kernels.attention(x, x.int(), x), "takes floats .* got i32"),
        (lambda x: kernels.matmul(x.int(), x, x[0]), "takes floats .* got i32"),
        (lambda x: kernels.layernorm(x, out=x.double()), "`out` .* dtype is float64"),
        (lambda x: kernels.add(x, x.cfloat()), "no complex dtypes"),
    ],
)
def test_what_pytorch_refuses_is_refused(call, message):
    with pytest.raises(tk.Error, match=message):
        call(torch.ones(3, 3))


@pytest.mark.parametrize("is_autocast", [True, pytest.param(False, marks=thorough)])
def test_torch_compile_follows_the_same_rules(is_autocast, debugger):
    def block(x, matrix, weight):
        normed, total = kernels.add_rmsnorm(x, kernels.layernorm(x, weight, weight), weight)
        y = kernels.matmul(normed, matrix, weight)
        return kernels.add(kernels.attention(y, matrix, matrix), matrix[:3]), total

    x, matrix, weight = normal(F32, (3, 24), (24, 24), 24)
    inputs, autocast = (x.bfloat16(), matrix / 5, weight), torch.autocast("cpu", BF16, is_autocast)
    compiled = torch.compile(block, backend="aot_eager", fullgraph=True)
    ours, eager = (evaluate(f, inputs, autocast) for f in (compiled, block))
    assert [y.dtype for y in ours] == [y.dtype for y in eager]
    assert_agree(ours, [y.double() for y in eager], limited_by=BF16 if is_autocast else F32)
