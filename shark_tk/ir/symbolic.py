"""Integer expressions over symbols, on sympy.

Division, remainder, minimum and maximum are our own nodes: sympy's `Mod` simplifies some
expressions to wrong values, and its `Min` and `Max` are slow.
"""

from __future__ import annotations

import functools
import math
import operator
from collections.abc import Callable, Iterable, Mapping
from fractions import Fraction
from typing import Any, TypeAlias

import sympy
from sympy.printing.str import StrPrinter

Symbol: TypeAlias = sympy.Symbol
Dim: TypeAlias = int | sympy.Expr
Shape: TypeAlias = tuple[Dim, ...]

_VALUE_PREFIX = "$"


def symbol(name: str) -> Symbol:
    return sympy.Symbol(name, integer=True, nonnegative=True)


def value_symbol(name: str) -> Symbol:
    """Stands for an integer that a program computes, such as a loaded row length."""
    return sympy.Symbol(f"{_VALUE_PREFIX}{name}", integer=True)


def is_symbol(dim: Dim) -> bool:
    return isinstance(dim, sympy.Symbol)


def is_value_symbol(sym: Symbol) -> bool:
    return bool(sym.name.startswith(_VALUE_PREFIX))


class IntegerFunction(sympy.Function):  # type: ignore[misc]
    """A function of two integers."""

    is_integer = True
    operation: str  # the elementwise operation of the same meaning
    compute: Callable[[int, int], int]

    @classmethod
    def eval(cls, a: sympy.Expr, b: sympy.Expr) -> sympy.Expr | None:
        if b == 0 and issubclass(cls, _Division):
            return None  # it is an error in a dim but 0 in a kernel, so `evaluate` decides
        if a.is_Integer and b.is_Integer:
            return sympy.Integer(cls.compute(int(a), int(b)))
        return cls.reduce(a, b)

    @classmethod
    def reduce(cls, a: sympy.Expr, b: sympy.Expr) -> sympy.Expr | None:
        """A simpler equal expression, if there is one."""
        raise NotImplementedError

    def _eval_is_nonnegative(self) -> bool | None:
        return all(arg.is_nonnegative for arg in self.args) or None


class _Division(IntegerFunction):
    @classmethod
    def reduce(cls, a: sympy.Expr, b: sympy.Expr) -> sympy.Expr | None:
        """Takes out the multiples of the divisor: `cdiv(2 * N - 1, 2)` is `N + cdiv(-1, 2)`."""
        if not b.is_Integer:
            return None
        if b == 1:  # also for an exact `M / 2`, which sympy does not know to be an integer
            return sympy.S.Zero if cls is FloorMod else a
        terms = a.as_coefficients_dict().items()
        whole = sum(n * term for term, n in terms if term.is_integer and (n / b).is_Integer)
        rest = a - whole
        if not rest.is_Integer:  # sympy could no longer tell that the result is not negative
            return None
        return cls(rest, b) + (0 if cls is FloorMod else whole / b)


class FloorDiv(_Division):
    operation = "floordiv"
    compute = staticmethod(lambda a, b: a // b)


class CeilDiv(_Division):
    operation = "cdiv"
    compute = staticmethod(lambda a, b: -(-a // b))


class FloorMod(_Division):
    operation = "mod"
    compute = staticmethod(lambda a, b: a % b)


class Least(IntegerFunction):
    operation = "minimum"
    compute = staticmethod(lambda a, b: min(a, b))

    @classmethod
    def reduce(cls, a: sympy.Expr, b: sympy.Expr) -> sympy.Expr | None:
        if is_nonnegative(a - b):
            return b
        return a if is_nonnegative(b - a) else None


class Bounded(Least):
    """An extent of at most its first argument, a number. A slot makes room for that many."""


class Greatest(IntegerFunction):
    operation = "maximum"
    compute = staticmethod(lambda a, b: max(a, b))

    @classmethod
    def reduce(cls, a: sympy.Expr, b: sympy.Expr) -> sympy.Expr | None:
        if is_nonnegative(a - b):
            return a
        if is_nonnegative(b - a):
            return b
        # max(0, max(0, x) - c) is max(0, x - c), so a slice of a slice matches a single one.
        offset, inner = b.as_coeff_Add()
        if a == 0 and offset < 0 and isinstance(inner, Greatest) and inner.args[0] == 0:
            return Greatest(0, inner.args[1] + offset)
        return None

    def _eval_is_nonnegative(self) -> bool | None:
        return any(arg.is_nonnegative for arg in self.args) or None


# The expression for each integer operation, by its name.
ALGEBRA: dict[str, Callable[..., sympy.Expr]] = {
    "add": operator.add,
    "sub": operator.sub,
    "mul": operator.mul,
    "neg": operator.neg,
    "floordiv": FloorDiv,
    "mod": FloorMod,
    "cdiv": CeilDiv,
    "minimum": Least,
    "maximum": Greatest,
}


def is_nonnegative(expr: sympy.Expr) -> bool:
    """Unlike sympy, this proves `N - N // 2 >= 0`, so that a tile's halves add up to the whole."""
    if expr.is_nonnegative:
        return True
    least = sympy.S.Zero
    for term, count in expr.as_coefficients_dict().items():
        if isinstance(term, _Division) and count < 0 and _is_natural_quotient(*term.args):
            a, b = term.args
            term = a / b if isinstance(term, FloorDiv) else a  # an upper bound
        least += count * term
    return bool(least.is_nonnegative)


def _is_natural_quotient(a: sympy.Expr, b: sympy.Expr) -> bool:
    return bool(a.is_integer and a.is_nonnegative and b.is_Integer and b > 0)


def as_dim(value: Dim) -> Dim:
    """The canonical form: a Python int where the value is known."""
    return int(value) if isinstance(value, int) or value.is_Integer else value


def as_extent(value: Dim) -> Dim:
    """`max(0, value)`. Every tile extent has this form, so equal ones compare equal."""
    return max(0, value) if isinstance(value, int) else as_dim(Greatest(0, value))


def unclamped(extent: Dim) -> Dim:
    """An extent without its `max(0, ...)`. Where that is negative, the tile has no element."""
    return extent.args[1] if isinstance(extent, Greatest) and extent.args[0] == 0 else extent


def is_static(shape: Iterable[Dim]) -> bool:
    return all(isinstance(dim, int) for dim in shape)


def bounds_of(shape: Iterable[Dim]) -> Shape:
    """The shape with each `Bounded` extent at its greatest."""
    return tuple(int(dim.args[0]) if isinstance(dim, Bounded) else dim for dim in shape)


def is_nonpositive(dim: Dim) -> bool:
    """Whether that is known for every value of its symbols."""
    return bool(sympy.S(dim).is_nonpositive)


def symbols_in(dims: Iterable[Dim]) -> set[Symbol]:
    return {sym for dim in dims if not isinstance(dim, int) for sym in _free_symbols(dim)}


def value_symbols_in(dims: Iterable[Dim]) -> set[Symbol]:
    return set(filter(is_value_symbol, symbols_in(dims)))


@functools.lru_cache(maxsize=4096)
def _free_symbols(expr: sympy.Expr) -> frozenset[Symbol]:
    return frozenset(expr.free_symbols)


def by_name(symbols: Iterable[Symbol]) -> tuple[Symbol, ...]:
    return tuple(sorted(symbols, key=lambda sym: str(sym.name)))


def substitute(dim: Dim, values: Mapping[Symbol, Dim]) -> Dim:
    if isinstance(dim, int):
        return dim
    known = {sym: sympy.S(values[sym]) for sym in _free_symbols(dim) if sym in values}
    return as_dim(dim.xreplace(known) if known else dim)


def evaluate(dim: Dim, values: Mapping[Symbol, int], *, in_kernel: bool = False) -> int | Fraction:
    """The value of an expression, without sympy's algebra, which is too slow for a launch.

    Division by zero gives 0 in a kernel, and raises ArithmeticError elsewhere.
    """
    if isinstance(dim, int):
        return dim
    if dim.is_Symbol:
        return values[dim]
    if dim.is_Rational:
        return int(dim.p) if dim.q == 1 else Fraction(int(dim.p), int(dim.q))
    args = [evaluate(arg, values, in_kernel=in_kernel) for arg in dim.args]
    if dim.is_Add:
        return sum(args)
    if dim.is_Mul:
        return math.prod(args)
    if dim.is_Pow:
        return Fraction(args[0]) ** int(args[1])
    if any(arg.denominator != 1 for arg in args):
        raise ArithmeticError("an operand is not an integer")
    if in_kernel and isinstance(dim, _Division) and args[1] == 0:
        return 0
    return int(dim.compute(*map(int, args)))


@functools.lru_cache(maxsize=1024)
def linear_parts(expr: sympy.Expr, unknown: Symbol) -> tuple[Dim, Dim] | None:
    """`(slope, offset)` if `expr` is `slope * unknown + offset`."""
    if expr == unknown:
        return 1, 0
    offset, rest = sympy.expand(expr).as_independent(unknown, as_Add=True)
    slope = sympy.expand(rest / unknown)
    return None if slope.has(unknown) else (as_dim(slope), as_dim(offset))


class _ExprPrinter(StrPrinter):  # type: ignore[misc]
    def _print_Function(self, expr: Any) -> str:  # noqa: N802 (sympy's naming)
        infix = {FloorDiv: "//", FloorMod: "%"}.get(type(expr))
        if infix:
            a, b = (self.parenthesize(arg, 60) for arg in expr.args)
            return f"({a} {infix} {b})"
        name = {CeilDiv: "cdiv", Least: "min", Bounded: "min", Greatest: "max"}[type(expr)]
        return f"{name}({self.stringify(expr.args, ', ')})"


@functools.lru_cache(maxsize=1024)
def show(dim: Dim) -> str:
    """An expression as a kernel author would write it."""
    if isinstance(dim, int):
        return str(dim)
    text = str(_ExprPrinter().doprint(dim))
    return text[1:-1] if isinstance(dim, FloorDiv | FloorMod) else text


def show_shape(shape: Iterable[Dim]) -> str:
    dims = [show(dim) for dim in shape]
    return f"({dims[0]},)" if len(dims) == 1 else f"({', '.join(dims)})"
