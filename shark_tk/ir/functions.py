"""The tables of elementwise functions and of reductions, with their meanings and derivatives.

A new one is a row here, and a public function in lang/ops/. An elementwise function that is not a
single MLIR instruction also needs a lowering, in codegen/common/arithmetic.py or codegen/math/.
"""

from __future__ import annotations

import enum
import math
from collections.abc import Callable
from dataclasses import dataclass
from fractions import Fraction
from typing import Any, NoReturn, TypeVar

import numpy as np

from shark_tk.errors import CompileError
from shark_tk.ir import dtypes
from shark_tk.ir.core import Term
from shark_tk.ir.dtypes import Array, DType, Number

Row = TypeVar("Row")


class _OperationTable(dict[str, Row]):
    def __missing__(self, name: str) -> NoReturn:
        raise CompileError(f"the operation `{name}` has no row in its table in ir/functions.py")


class Domain(enum.Enum):
    """The operands that an operation computes on, as a set of dtype kinds."""

    ANY = frozenset({"bool", "signed", "unsigned", "float"})
    NUMBER = frozenset({"signed", "unsigned", "float"})
    FLOAT = frozenset({"float"})
    INTEGER = frozenset({"signed", "unsigned"})
    BITS = frozenset({"bool", "signed", "unsigned"})


@dataclass(frozen=True)
class ScalarFunction:
    """An elementwise function. All its operands have one dtype."""

    spelling: str  # how a kernel writes it, for error messages
    arity: int
    domain: Domain
    numpy: Callable[..., Any]
    # From the result's cotangent `g`, the result `y` and the operands, each operand's cotangent.
    # None if it passes none on, as when it is constant between its jumps.
    vjp: Callable[..., Any] | None
    is_predicate: bool = False  # it gives a bool
    cost: int = 1  # roughly, in additions. A costly tile that is reused is materialised.
    instruction: str | None = None  # the MLIR operation that computes it, if one does


def _in_f64(function: Callable[..., Any]) -> Callable[..., Array]:
    """NumPy's f32 routines are up to 4 ulp off. Rounding the f64 result is a fair reference."""
    return lambda *xs: np.asarray(function(*(x.astype(np.float64) for x in xs))).astype(xs[0].dtype)


def _cube_root(x: Array) -> Array:
    """The C library's can miss an exact root, so it runs in the widest float."""
    return np.asarray(np.cbrt(x.astype(np.longdouble)))


def _power(base: Array, exponent: Array) -> Array:
    if base.dtype.kind == "f":
        return _in_f64(np.power)(base, exponent)
    # A negative exponent gives the true power, truncated: 0 unless the base is 1 or -1.
    result = np.power(base, np.where(exponent < 0, exponent & 1, exponent))
    return np.where((exponent < 0) & (np.abs(base) != 1), np.zeros_like(result), result)


def _fma(a: Array, b: Array, c: Array) -> Array:
    def exactly(x: float, y: float, z: float) -> float:
        if not (math.isfinite(x) and math.isfinite(y)):
            return x * y + z
        if not math.isfinite(z):
            return z
        total = Fraction(x) * Fraction(y) + Fraction(z)
        try:
            return float(total) if total else x * y + z  # the latter has the right sign of zero
        except OverflowError:
            return math.inf if total > 0 else -math.inf

    if a.dtype == np.float64:
        return np.asarray(np.vectorize(exactly, otypes=[np.float64])(a, b, c))
    return _in_f64(lambda x, y, z: _sum_rounded_to_odd(x * y, z))(a, b, c)


def _sum_rounded_to_odd(a: Array, b: Array) -> Array:
    """An f64 that rounds to f32 as the exact sum would: where inexact, its last bit is set."""
    total = np.asarray(a + b)
    from_b = total - a
    error = (a - (total - from_b)) + (b - from_b)
    must_move = np.isfinite(total) & (error != 0) & (total.view(np.int64) & 1 == 0)
    return np.where(must_move, np.nextafter(total, np.copysign(np.inf, error)), total)


def _power_vjp(g: Term, y: Term, base: Term, exponent: Term) -> tuple[Term, Term]:
    """As in PyTorch, `x ** 0` and `0 ** x` are flat."""
    by_base = exponent.eq(0).where(0, exponent * base.pow(exponent - 1))
    return g * by_base, g * (base.eq(0) & (exponent >= 0)).where(0, y * base.log())


def _maximum_vjp(g: Term, y: Term, a: Term, b: Term, tie: float = 0.5) -> tuple[Term, Term]:
    """`tie` is the first operand's share where the two are equal."""
    first, second = (a.eq(b).where(g * share, g) for share in (tie, 1 - tie))
    return (a < b).where(0, first), (b < a).where(0, second)


def _minimum_vjp(g: Term, y: Term, a: Term, b: Term, tie: float = 0.5) -> tuple[Term, Term]:
    return _maximum_vjp(g, y, b, a, tie)


def _angle_vjp(g: Term, y: Term, a: Term, b: Term) -> tuple[Term, Term]:
    """As in PyTorch, it is zero at the origin."""
    length = a.hypot(b)
    length = length.eq(0).where(1, length)
    return g * (b / length) / length, -g * (a / length) / length


def _sign(x: Term) -> Term:
    return (x > 0).to(x.dtype) - (x < 0).to(x.dtype)


def _bell(x: Term) -> Term:
    return (-x * x).exp() * (2 / math.sqrt(math.pi))


def _math(
    name: str,
    function: Callable[..., Any],
    cost: int,
    vjp: Callable[..., Any] | None,
    arity: int = 1,
) -> ScalarFunction:
    return ScalarFunction(f"tkl.{name}", arity, Domain.FLOAT, _in_f64(function), vjp, cost=cost)


def _rounding(name: str, function: Callable[..., Any], **options: Any) -> ScalarFunction:
    return ScalarFunction(f"tkl.{name}", 1, Domain.FLOAT, function, None, **options)


def _comparison(spelling: str, function: Callable[..., Any]) -> ScalarFunction:
    return ScalarFunction(spelling, 2, Domain.ANY, function, None, is_predicate=True)


FUNCTIONS = _OperationTable[ScalarFunction]({
    "add": ScalarFunction("+", 2, Domain.ANY, np.add, lambda g, y, a, b: (g, g)),
    "sub": ScalarFunction("-", 2, Domain.NUMBER, np.subtract, lambda g, y, a, b: (g, -g)),
    "mul": ScalarFunction("*", 2, Domain.ANY, np.multiply, lambda g, y, a, b: (g * b, g * a)),
    "div": ScalarFunction(
        "/", 2, Domain.FLOAT, np.divide, lambda g, y, a, b: (g / b, g / b * -(a * (1 / b))), cost=10
    ),
    "floordiv": ScalarFunction("//", 2, Domain.NUMBER, np.floor_divide, None, cost=60),
    "mod": ScalarFunction(
        "%", 2, Domain.NUMBER, np.mod, lambda g, y, a, b: (g, g * -a.floordiv(b)), cost=40
    ),
    "pow": ScalarFunction("**", 2, Domain.NUMBER, _power, _power_vjp, cost=100),
    "neg": ScalarFunction("-", 1, Domain.NUMBER, np.negative, lambda g, y, x: -g),
    "abs": ScalarFunction("abs", 1, Domain.ANY, np.abs, lambda g, y, x: g * _sign(x)),
    "and": ScalarFunction("&", 2, Domain.BITS, np.bitwise_and, None),
    "or": ScalarFunction("|", 2, Domain.BITS, np.bitwise_or, None),
    "xor": ScalarFunction("^", 2, Domain.BITS, np.bitwise_xor, None),
    "not": ScalarFunction("~", 1, Domain.BITS, np.invert, None),
    "shl": ScalarFunction("<<", 2, Domain.INTEGER, np.left_shift, None),
    "shr": ScalarFunction(">>", 2, Domain.INTEGER, np.right_shift, None),
    "eq": _comparison("==", np.equal),
    "ne": _comparison("!=", np.not_equal),
    "lt": _comparison("<", np.less),
    "le": _comparison("<=", np.less_equal),
    "gt": _comparison(">", np.greater),
    "ge": _comparison(">=", np.greater_equal),
    "minimum": ScalarFunction("tkl.minimum", 2, Domain.ANY, np.minimum, _minimum_vjp),
    "maximum": ScalarFunction("tkl.maximum", 2, Domain.ANY, np.maximum, _maximum_vjp),
    "fma": ScalarFunction(
        "tkl.fma", 3, Domain.FLOAT, _fma, lambda g, y, a, b, c: (g * b, g * a, g)
    ),
    # Only the compiler makes this one, for a running sum. A target may round it once or twice.
    "multiply_add": ScalarFunction(
        "+", 3, Domain.FLOAT, lambda a, b, c: a * b + c, lambda g, y, a, b, c: (g * b, g * a, g)
    ),
    "floor": _rounding("floor", np.floor, instruction="math.floor"),
    "ceil": _rounding("ceil", np.ceil, instruction="math.ceil"),
    "round": _rounding("round", np.rint, cost=5),
    "trunc": _rounding("trunc", np.trunc, cost=3),
    "stop_gradient": ScalarFunction("tkl.stop_gradient", 1, Domain.FLOAT, np.asarray, None),
    "copysign": ScalarFunction(
        "tkl.copysign", 2, Domain.FLOAT, np.copysign,
        lambda g, y, a, b: (g * (_sign(a) * _sign(y)), None),
    ),
    "sqrt": _math("sqrt", np.sqrt, 10, lambda g, y, x: g * (0.5 / y)),
    "rsqrt": _math("rsqrt", lambda x: 1 / np.sqrt(x), 20, lambda g, y, x: g * (y * -0.5) * (y * y)),
    "exp": _math("exp", np.exp, 12, lambda g, y, x: g * y),
    "exp2": _math("exp2", np.exp2, 10, lambda g, y, x: g * (y * math.log(2))),
    # Only a CPU's back end makes these two, where no argument is positive.
    "exp_nonpositive": _math("exp", np.exp, 12, None),
    "exp2_nonpositive": _math("exp2", np.exp2, 10, None),
    "log": _math("log", np.log, 25, lambda g, y, x: g / x),
    "log2": _math("log2", np.log2, 25, lambda g, y, x: g * (1 / math.log(2) / x)),
    "log1p": _math("log1p", np.log1p, 40, lambda g, y, x: g / (x + 1)),
    "sin": _math("sin", np.sin, 25, lambda g, y, x: g * x.cos()),
    "cos": _math("cos", np.cos, 25, lambda g, y, x: g * -x.sin()),
    "tanh": _math("tanh", np.tanh, 22, lambda g, y, x: g * (1 - y * y)),
    "erf": _math(
        "erf", np.vectorize(math.erf, otypes=[np.float64]), 24, lambda g, y, x: g * _bell(x)
    ),
    "erfc": _math(
        "erfc", np.vectorize(math.erfc, otypes=[np.float64]), 60, lambda g, y, x: g * -_bell(x)
    ),
    "expm1": _math("expm1", np.expm1, 20, lambda g, y, x: g * x.exp()),
    "sinh": _math("sinh", np.sinh, 35, lambda g, y, x: g * x.cosh()),
    "cosh": _math("cosh", np.cosh, 30, lambda g, y, x: g * x.sinh()),
    "log10": _math("log10", np.log10, 70, lambda g, y, x: g * (1 / math.log(10) / x)),
    "cbrt": _math("cbrt", _cube_root, 55, lambda g, y, x: g / (y * y * 3)),
    "hypot": _math(
        "hypot", np.hypot, 25, lambda g, y, a, b: (g * (a / y), g * (b / y)), arity=2
    ),
    "tan": _math("tan", np.tan, 35, lambda g, y, x: g * (y * y + 1)),
    "asin": _math("asin", np.arcsin, 50, lambda g, y, x: g * ((1 - x) * (x + 1)).rsqrt()),
    "acos": _math("acos", np.arccos, 50, lambda g, y, x: g * -((1 - x) * (x + 1)).rsqrt()),
    "atan": _math("atan", np.arctan, 35, lambda g, y, x: g / (x * x + 1)),
    "atan2": _math("atan2", np.arctan2, 40, _angle_vjp, arity=2),
})  # fmt: skip


@dataclass(frozen=True)
class ReductionRule:
    """A reduction. Its combiner must be associative and commutative."""

    combiner: str  # a row of FUNCTIONS, which also says what dtypes it takes
    identity: Callable[[DType], Number]
    numpy: Callable[..., Any]  # takes the arguments of a ufunc's `reduce`
    vjp: Callable[..., Term]  # takes `g`, `y`, the source and the axes. All have the source's rank.
    comparison: str | None = None  # by which an element beats another, if the result is one of them


def _extreme_vjp(g: Term, y: Term, x: Term, axes: tuple[int, ...]) -> Term:
    """Ties share it evenly. If the result is NaN there are none, and the cotangent is NaN too."""
    hits = x.eq(y).to(x.dtype)
    return g / hits.reduce("sum", axes) * hits


def _product_vjp(g: Term, y: Term, x: Term, axes: tuple[int, ...]) -> Term:
    """It multiplies the other elements together, since dividing by one would fail at zero."""
    for axis in axes:
        g = g * (x.exclusive_product(axis, False) * x.exclusive_product(axis, True))
        x = x.reduce("prod", (axis,))
    return g


REDUCTIONS = _OperationTable[ReductionRule]({
    "sum": ReductionRule("add", lambda _: 0, np.add.reduce, lambda g, y, x, axes: g),
    "prod": ReductionRule("mul", lambda _: 1, np.multiply.reduce, _product_vjp),
    "max": ReductionRule(
        "maximum", lambda x: dtypes.value_range(x)[0], np.maximum.reduce, _extreme_vjp, "gt"
    ),
    "min": ReductionRule(
        "minimum", lambda x: dtypes.value_range(x)[1], np.minimum.reduce, _extreme_vjp, "lt"
    ),
})  # fmt: skip


def identity(reduction: str, dtype: DType) -> Number:
    """What a reduction of no elements gives."""
    return dtypes.round_number(REDUCTIONS[reduction].identity(dtype), dtype)
