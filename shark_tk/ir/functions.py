"""The tables of elementwise functions and of reductions, with the NumPy meaning of each.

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
    is_predicate: bool = False  # it gives a bool
    cost: int = 1  # roughly, in additions. A costly tile that is reused is materialised.
    instruction: str | None = None  # the MLIR operation that computes it, if one does


def _in_f64(function: Callable[..., Any]) -> Callable[..., Array]:
    """NumPy's f32 routines are up to 4 ulp off. Rounding the f64 result is a fair reference."""
    return lambda *xs: np.asarray(function(*(x.astype(np.float64) for x in xs))).astype(xs[0].dtype)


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


def _math(name: str, function: Callable[..., Any], cost: int, arity: int = 1) -> ScalarFunction:
    return ScalarFunction(f"tkl.{name}", arity, Domain.FLOAT, _in_f64(function), cost=cost)


def _comparison(spelling: str, function: Callable[..., Any]) -> ScalarFunction:
    return ScalarFunction(spelling, 2, Domain.ANY, function, is_predicate=True)


FUNCTIONS = _OperationTable[ScalarFunction]({
    "add": ScalarFunction("+", 2, Domain.ANY, np.add),
    "sub": ScalarFunction("-", 2, Domain.NUMBER, np.subtract),
    "mul": ScalarFunction("*", 2, Domain.ANY, np.multiply),
    "div": ScalarFunction("/", 2, Domain.FLOAT, np.divide, cost=10),
    "floordiv": ScalarFunction("//", 2, Domain.NUMBER, np.floor_divide, cost=60),
    "mod": ScalarFunction("%", 2, Domain.NUMBER, np.mod, cost=40),
    "pow": ScalarFunction("**", 2, Domain.NUMBER, _power, cost=100),
    "neg": ScalarFunction("-", 1, Domain.NUMBER, np.negative),
    "abs": ScalarFunction("abs", 1, Domain.ANY, np.abs),
    "and": ScalarFunction("&", 2, Domain.BITS, np.bitwise_and),
    "or": ScalarFunction("|", 2, Domain.BITS, np.bitwise_or),
    "xor": ScalarFunction("^", 2, Domain.BITS, np.bitwise_xor),
    "not": ScalarFunction("~", 1, Domain.BITS, np.invert),
    "shl": ScalarFunction("<<", 2, Domain.INTEGER, np.left_shift),
    "shr": ScalarFunction(">>", 2, Domain.INTEGER, np.right_shift),
    "eq": _comparison("==", np.equal),
    "ne": _comparison("!=", np.not_equal),
    "lt": _comparison("<", np.less),
    "le": _comparison("<=", np.less_equal),
    "gt": _comparison(">", np.greater),
    "ge": _comparison(">=", np.greater_equal),
    "minimum": ScalarFunction("tkl.minimum", 2, Domain.ANY, np.minimum),
    "maximum": ScalarFunction("tkl.maximum", 2, Domain.ANY, np.maximum),
    "fma": ScalarFunction("tkl.fma", 3, Domain.FLOAT, _fma),
    # Only the compiler makes this one, for a running sum. A target may round it once or twice.
    "multiply_add": ScalarFunction("+", 3, Domain.FLOAT, lambda a, b, c: a * b + c),
    "floor": ScalarFunction("tkl.floor", 1, Domain.FLOAT, np.floor, instruction="math.floor"),
    "ceil": ScalarFunction("tkl.ceil", 1, Domain.FLOAT, np.ceil, instruction="math.ceil"),
    "round": ScalarFunction("tkl.round", 1, Domain.FLOAT, np.rint, cost=5),
    "trunc": ScalarFunction("tkl.trunc", 1, Domain.FLOAT, np.trunc, cost=3),
    "copysign": ScalarFunction("tkl.copysign", 2, Domain.FLOAT, np.copysign),
    "sqrt": _math("sqrt", np.sqrt, 10),
    "rsqrt": _math("rsqrt", lambda x: 1 / np.sqrt(x), 20),
    "exp": _math("exp", np.exp, 12),
    "exp2": _math("exp2", np.exp2, 10),
    "log": _math("log", np.log, 25),
    "log2": _math("log2", np.log2, 25),
    "log1p": _math("log1p", np.log1p, 40),
    "sin": _math("sin", np.sin, 25),
    "cos": _math("cos", np.cos, 25),
    "tanh": _math("tanh", np.tanh, 22),
    "erf": _math("erf", np.vectorize(math.erf, otypes=[np.float64]), 24),
    "erfc": _math("erfc", np.vectorize(math.erfc, otypes=[np.float64]), 60),
    "expm1": _math("expm1", np.expm1, 20),
    "sinh": _math("sinh", np.sinh, 35),
    "cosh": _math("cosh", np.cosh, 30),
    "log10": _math("log10", np.log10, 70),
    "cbrt": _math("cbrt", np.cbrt, 55),
    "hypot": _math("hypot", np.hypot, 25, arity=2),
    "tan": _math("tan", np.tan, 35),
    "asin": _math("asin", np.arcsin, 50),
    "acos": _math("acos", np.arccos, 50),
    "atan": _math("atan", np.arctan, 35),
    "atan2": _math("atan2", np.arctan2, 40, arity=2),
})  # fmt: skip


@dataclass(frozen=True)
class ReductionRule:
    """A reduction. Its combiner must be associative and commutative."""

    combiner: str  # a row of FUNCTIONS, which also says what dtypes it takes
    identity: Callable[[DType], Number]
    numpy: Callable[..., Any]  # takes the arguments of a ufunc's `reduce`
    comparison: str | None = None  # by which an element beats another, if the result is one of them


REDUCTIONS = _OperationTable[ReductionRule]({
    "sum": ReductionRule("add", lambda _: 0, np.add.reduce),
    "prod": ReductionRule("mul", lambda _: 1, np.multiply.reduce),
    "max": ReductionRule("maximum", lambda x: dtypes.value_range(x)[0], np.maximum.reduce, "gt"),
    "min": ReductionRule("minimum", lambda x: dtypes.value_range(x)[1], np.minimum.reduce, "lt"),
})  # fmt: skip


def identity(reduction: str, dtype: DType) -> Number:
    """What a reduction of no elements gives."""
    return dtypes.round_number(REDUCTIONS[reduction].identity(dtype), dtype)
