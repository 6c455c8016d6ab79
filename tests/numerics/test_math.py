"""The math functions stay within 4 ulp, on each path that the compiler has for them."""

import functools
import math

import mpmath as mp
import numpy as np
import pytest

import shark_tk as tk
import shark_tk.lang as tkl
from shark_tk.compiler.codegen.math import exponentials, intrinsics
from tests.compiler.codegen.gpu import tools
from tests.devices import gpu_device, needs_avx2, unless_the_host_is_avx2
from tests.numerics.checking import Case, check, evaluate, special_values, ulp

COUNT = 1001  # for each range of arguments


def _sigmoid(exp):
    return lambda x: 1 / (1 + exp(-x))


# NumPy's in f64, which is exact enough for f32 and right on special values, then mpmath's.
REFERENCES = {
    "exp": (np.exp, mp.exp),
    "exp2": (np.exp2, lambda x: 2**x),
    "log": (np.log, mp.log),
    "log2": (np.log2, lambda x: mp.log(x, 2)),
    "log1p": (np.log1p, mp.log1p),
    "sqrt": (np.sqrt, mp.sqrt),
    "rsqrt": (lambda x: 1 / np.sqrt(x), lambda x: 1 / mp.sqrt(x)),
    "sin": (np.sin, mp.sin),
    "cos": (np.cos, mp.cos),
    "tanh": (np.tanh, mp.tanh),
    "erf": (np.vectorize(math.erf), mp.erf),
    "sigmoid": (_sigmoid(np.exp), _sigmoid(mp.exp)),
    "pow": (np.power, mp.power),
    "tan": (np.tan, mp.tan),
    "asin": (np.arcsin, mp.asin),
    "acos": (np.arccos, mp.acos),
    "atan": (np.arctan, mp.atan),
    "atan2": (np.arctan2, mp.atan2),
    "sinh": (np.sinh, mp.sinh),
    "cosh": (np.cosh, mp.cosh),
    "expm1": (np.expm1, mp.expm1),
    "log10": (np.log10, mp.log10),
    "cbrt": (np.cbrt, lambda x: mp.sign(x) * mp.cbrt(abs(x))),
    "hypot": (np.hypot, mp.hypot),
    "erfc": (np.vectorize(math.erfc), lambda x: mp.erfc(max(x, -30))),
}
# Small constant exponents need no logarithm. NumPy's own `**` takes short cuts for some of them.
POWERS = {f"x ** {n}": n for n in (1.5, -1.5, 2.5, -2.5, -2, -3, 5, 12, -31)}
REFERENCES |= {
    name: (lambda x, n=n: np.power(x, np.full_like(x, n)), lambda x, n=n: x**n)
    for name, n in POWERS.items()
}


ON_AVX2 = pytest.param("avx2", marks=[needs_avx2, unless_the_host_is_avx2])


@pytest.fixture(params=["vectors", "scalars", ON_AVX2, "debugger", "gpu"])
def path(request):
    contexts = {
        "avx2": lambda: tk.gen.TestLaunchContext(target="cpu:x86-64-v3"),
        "debugger": tk.gen.DebugLaunchContext,
        "gpu": lambda: tk.gen.LaunchContext(device=gpu_device()),
    }
    with contexts.get(request.param, tk.gen.LaunchContext)():
        yield request.param


@functools.cache
@np.errstate(all="ignore")
def arguments(dtype):
    """Rows of equal length: any numbers, angles up to 1e5, bases and exponents."""
    rng, info = np.random.default_rng(0), np.finfo(dtype.numpy)
    count = COUNT * (20 if dtype is tkl.f32 else 1)
    special = special_values(dtype).astype(np.float64)
    special = np.concatenate([special, [1e30, -1e30, 2**24 - 1, 2**53 - 1, 1 - 2**53]])

    def between(low, high):
        return rng.uniform(low, high, count)

    def of_any_size(low=info.minexp, high=info.maxexp):
        return rng.choice([-1, 1], count) * 2 ** between(low, high)

    limits = [np.log(info.max), np.log(info.tiny), info.maxexp, info.minexp]
    near_limits = rng.choice(np.array(limits, float), count) + between(-1, 1)
    near_one = 1 + of_any_size(-info.nmant, 0)
    common = [np.repeat(special, len(special)), between(-1, 1), between(-7, 7), between(-28, 28)]
    x = np.concatenate([*common, of_any_size(), near_one, near_limits, of_any_size(-30, 10)])
    quarter_turns = rng.integers(-63000, 63000, (2, count)) * (np.pi / 2)
    angle = np.concatenate([*common, of_any_size(high=16), between(-1e5, 1e5), *quarter_turns])
    x, angle = x.astype(dtype.numpy), np.where(abs(angle) > 1e5, angle * np.inf, angle)

    # Powers of every size, where the logarithm's error is magnified most. Half are whole.
    exponent = rng.uniform(-1.1, 1.1, len(x)) * info.maxexp / np.log2(abs(x))
    exponent[::2] = np.round(exponent[::2])
    exponent[: len(special) ** 2] = np.tile(special, len(special))
    return x, angle.astype(dtype.numpy), exponent.astype(dtype.numpy)


def operands(name, x, angle, exponent):
    if name in ("pow", "atan2", "hypot"):
        return x, exponent
    return (angle,) if name in ("sin", "cos", "tan") else (x,)


@functools.cache
@np.errstate(all="ignore")
def reference(name, dtype):
    """The true values, as the sum of two f64."""
    rough, precise = REFERENCES[name]
    inputs = [x.astype(np.float64) for x in operands(name, *arguments(dtype))]
    high = rough(*inputs)
    low = np.zeros_like(high)
    if dtype is tkl.f64:
        is_ordinary = np.isfinite([high, *inputs]).all(axis=0) & (high != 0) & (abs(high) != 1)
        is_ordinary &= inputs[0] != 0  # mpmath has no -0.0
        with mp.workprec(150):
            for i in np.flatnonzero(is_ordinary):
                low[i] = precise(*(mp.mpf(x[i]) for x in inputs)) - high[i]
    return high, low


@np.errstate(all="ignore")
def errors_in_ulps(got, high, low):
    info, rounded = np.finfo(got.dtype), high.astype(got.dtype)
    errors = abs(got - high - low) / ulp(high, got.dtype)
    errors[np.isinf(rounded) & (got == rounded) | np.isnan(high) & np.isnan(got)] = 0
    errors[(abs(high) < info.tiny) & (got == 0)] = 0
    errors[(np.signbit(got) != np.signbit(high)) & ~np.isnan(high)] = np.inf
    return np.where(np.isnan(errors), np.inf, errors)


@pytest.mark.parametrize("dtype", [tkl.f32, tkl.f64], ids=str)
def test_functions_are_within_4_ulp(path, dtype):
    def case(name):
        if name in POWERS:
            return Case(lambda x, *_: x ** POWERS[name], inputs[0])
        function = pow if name == "pow" else getattr(tkl, name)
        return Case(lambda *tiles: function(*operands(name, *tiles)), inputs[0])

    inputs = arguments(dtype)
    cases = {name: case(name) for name in REFERENCES}
    cases["any sin"] = Case(lambda x, *_: tkl.sin(x), inputs[0])
    cases["any cos"] = Case(lambda x, *_: tkl.cos(x), inputs[0])
    results = evaluate(inputs, cases, one_by_one=path == "scalars")

    faults = {}
    for name in REFERENCES:
        errors = errors_in_ulps(results[name], *reference(name, dtype))
        if errors.max() > 4:
            faults[name] = errors.max(), [x[errors.argmax()] for x in operands(name, *inputs)]
    assert not faults
    for name in ("any sin", "any cos", "tanh", "erf", "sigmoid"):
        assert (abs(results[name][np.isfinite(inputs[0])]) <= 1).all(), name


@pytest.mark.parametrize("path", ["vectors", ON_AVX2, "debugger", "gpu"], indirect=True)
@pytest.mark.parametrize("dtype", [tkl.f32, tkl.f64], ids=str)
def test_exact_values(path, dtype):
    info = np.finfo(dtype.numpy)
    whole = np.arange(info.minexp, info.maxexp)
    n, power = whole.astype(dtype.numpy), np.ldexp(1.0, whole).astype(dtype.numpy)
    one, zero = np.ones_like(n), np.zeros_like(n)
    cases = {
        "exp2": Case(lambda n, power, zero: tkl.exp2(n), power),
        "log2": Case(lambda n, power, zero: tkl.log2(power), n),
        "exp(0)": Case(lambda n, power, zero: tkl.exp(zero), one),
        "cos(0)": Case(lambda n, power, zero: tkl.cos(zero), one),
        "cosh(0)": Case(lambda n, power, zero: tkl.cosh(zero), one),
        "erfc(0)": Case(lambda n, power, zero: tkl.erfc(zero), one),
        "cbrt": Case(lambda n, power, zero: tkl.cbrt(n % 200 * (n % 200) * (n % 200)), n % 200),
        "log10": Case(lambda n, power, zero: tkl.log10(tkl.round(10 ** (n % 6))), n % 6),
        "log(1)": Case(lambda n, power, zero: tkl.log(zero + 1), zero),
        "sigmoid(0)": Case(lambda n, power, zero: tkl.sigmoid(zero), one / 2),
        "tanh(inf)": Case(lambda n, power, zero: tkl.tanh(1 / zero), one),
        "erf(inf)": Case(lambda n, power, zero: tkl.erf(1 / zero), one),
        "2 ** n": Case(lambda n, power, zero: 2**n, power),
        "n ** 2": Case(lambda n, power, zero: n ** (zero + 2), n * n),
        "n ** 1": Case(lambda n, power, zero: n ** (zero + 1), n),
    }
    check([n, power, zero], cases)


@pytest.mark.parametrize("path", ["vectors", ON_AVX2, "gpu"], indirect=True)
@pytest.mark.parametrize("dtype", [tkl.f32, tkl.f64], ids=str)
@np.errstate(all="ignore")
def test_exponentials_overflow_and_underflow_at_the_right_float(path, dtype):
    info = np.finfo(dtype.numpy)
    limits = np.log([[info.max], [info.tiny]], dtype=np.float64).astype(dtype.numpy)
    x = (limits + np.spacing(limits) * np.arange(-32, 32, dtype=dtype.numpy)).ravel()
    n = np.full_like(x, info.maxexp)
    cases = {
        "exp": Case(lambda x, n: tkl.exp(x), x),
        "exp2": Case(lambda x, n: tkl.exp2(n), x),
        "pow": Case(lambda x, n: (n / info.maxexp * 2) ** n, x),
    }
    results = evaluate([x, n], cases)
    assert errors_in_ulps(results["exp"], np.exp(x.astype(np.float64)), 0).max() <= 4
    assert np.isinf([results["exp2"], results["pow"]]).all()


@pytest.mark.parametrize("dtype", [tkl.f32, tkl.f64], ids=str)
@np.errstate(all="ignore")
def test_floor_division_has_numpys_bits_at_any_magnitude(mode, dtype):
    rng, info = np.random.default_rng(0), np.finfo(dtype.numpy)
    sizes = 2 ** rng.uniform(info.minexp + info.nmant, info.maxexp, (2, COUNT))
    a, b = (sizes * rng.choice([-1, 1], sizes.shape)).astype(dtype.numpy)
    multiple = b * np.round(2 ** rng.uniform(0, info.nmant + 4, COUNT)).astype(dtype.numpy)
    a = np.concatenate([a, multiple, np.nextafter(multiple, 0), np.nextafter(-multiple, np.inf)])
    b = np.tile(b, 4)
    cases = {"//": Case(lambda a, b: a // b, a // b), "%": Case(lambda a, b: a % b, a % b)}
    check([a, b], cases)


def test_a_product_may_be_fused_into_the_function_that_takes_it(mode):
    """Whether or not the product is rounded first, all steps must see one value of it."""
    x = np.random.default_rng(0).uniform(0.01, 1, 203).astype(np.float32)
    product = x.astype(np.float64) * np.float32(0.7)
    cases = {
        name: Case(
            lambda x, name=name: getattr(tkl, name)(x * 0.7),
            REFERENCES[name][0](product).astype(np.float32),
            ulps=4,
        )
        for name in ("exp", "exp2", "log1p", "sin", "cos", "tanh", "erf")
    }
    check([x], cases)


def test_cudas_exp_adds_little_to_the_error_of_its_instruction(monkeypatch, tmp_path):
    """On the CPU, with an exact exp2 in place of NVIDIA's, which may be off by 2 ulp."""
    monkeypatch.setenv("SHARK_TK_CACHE_DIR", str(tmp_path))
    monkeypatch.setattr(intrinsics, "has_ptx", lambda x: x.dtype is tkl.f32)
    monkeypatch.setattr(
        intrinsics, "ptx_exp2", lambda x: exponentials.exp2(x.to(tkl.f64)).to(tkl.f32)
    )
    x = arguments(tkl.f32)[0]
    found = evaluate([x], {"exp": Case(tkl.exp, x)})["exp"]
    errors = errors_in_ulps(found, *reference("exp", tkl.f32))
    assert errors.max() <= 2, x[errors.argmax()]


def test_avx512_has_instructions_of_its_own(tmp_path):
    """The other tests run them only on a CPU that has them."""

    @tk.gen.kernel(1)
    def mixed(x: tkl.InputBuffer[64], y: tkl.OutputBuffer[64]):
        y[:] = tkl.exp(x[:]) + x[:] ** -1.5

    with tk.gen.TestLaunchContext(target="cpu:x86-64-v4", run=False) as context:
        mixed(np.ones(64, np.float32))
    code = tools.assembly(context.launches[0], tmp_path)
    assert "vscalefps" in code and "vrsqrt14ps" in code
