"""Symbols, and the expressions and relations built from them."""

from __future__ import annotations

import functools
import operator
from collections.abc import Callable, Mapping
from typing import TYPE_CHECKING, Any, ClassVar, NamedTuple

import numpy as np
import sympy

from shark_tk.errors import BadTypeError, BadValueError, NoSuchNameError
from shark_tk.ir import symbolic
from shark_tk.ir.functions import FUNCTIONS
from shark_tk.ir.symbolic import Dim, Symbol
from shark_tk.lang.operators import SymbolicValue
from shark_tk.lang.tracing.builder import active_builder

_COMPARISONS = ("eq", "ne", "lt", "le", "gt", "ge")
_MAX_POWER = 8  # a higher power is not kept symbolic


class TileFunctions(NamedTuple):
    """What an expression needs to act as a scalar. tile.py builds on this module and gives it."""

    as_tile: Callable[[object], Any]
    operate: Callable[..., Any]


class Expr(SymbolicValue):
    """An integer expression over symbols, such as a dim, a grid axis, an extent or a loop bound.

    Build one from `tkl.sym` symbols and ints, with `+ - * // %`, `tkl.cdiv`, `tkl.minimum` and
    `tkl.maximum`. Outside a kernel, `/` is an exact division and a comparison gives a relation for
    `requires=`. Inside a kernel, an expression is also an `index` scalar.

    Example:
        >>> N = tkl.sym.N
        >>> 2 * (N + 1) - N
        N + 2
        >>> @tk.gen.kernel(1)
        ... def f(x: tkl.InputBuffer[N], y: tkl.OutputBuffer[N]):
        ...     y[:] = x[:] / N
        >>> f(np.float32([1, 2])).tolist()
        [0.5, 1.0]
    """

    __slots__ = ("_expr",)
    _tiles: ClassVar[TileFunctions]

    def __init__(self, expr: Dim) -> None:
        self._expr: sympy.Expr = sympy.S(expr)

    def _sympy_(self) -> sympy.Expr:
        return self._expr

    def __reduce__(self) -> tuple[Any, ...]:
        return Expr, (self._expr,)

    def __hash__(self) -> int:
        return hash(self._expr)

    def __repr__(self) -> str:
        return symbolic.show(self._expr)

    def __str__(self) -> str:
        return format(self)

    def __format__(self, spec: str) -> str:
        """In the debugger, format the expression's value, as for a tile."""
        builder = active_builder()
        value = builder.value_of(self._expr) if builder else None
        return repr(self) if value is None else format(value, spec)

    def __bool__(self) -> bool:
        return bool(self._as_tile()) if active_builder() else bool(self._expr != 0)

    def __index__(self) -> int:
        return operator.index(self._as_tile()) if active_builder() else self.__int__()

    def __int__(self) -> int:
        if active_builder():
            return int(self._as_tile())
        if not self._expr.is_Integer:
            raise BadTypeError(f"`{self}` has no value until a kernel is launched")
        return int(self._expr)

    def __float__(self) -> float:
        return float(self._as_tile()) if active_builder() else float(int(self))

    if not TYPE_CHECKING:

        def __getattr__(self, name: str) -> Any:
            """Inside a kernel it has a scalar's `shape` and `dtype`."""
            if name.startswith("_") or not active_builder():
                raise NoSuchNameError(f"an expression has no attribute `{name}`")
            return getattr(self._as_tile(), name)

    def _as_tile(self) -> Any:
        return self._tiles.as_tile(self)

    def _operate(self, name: str, *operands: Any) -> Any:
        if (result := algebra(name, *operands)) is not None:
            return result
        if active_builder():
            return self._tiles.operate(name, *operands)
        if name in ("eq", "ne"):
            return NotImplemented
        raise BadTypeError(
            f"cannot apply `{FUNCTIONS[name].spelling}` to {' and '.join(map(repr, operands))} "
            "outside a kernel. Expressions are built from integers with + - * // % / and tkl.cdiv."
        )


def algebra(name: str, *operands: Any) -> Any:
    """The symbolic result of an operation on integers and expressions, or None if it has none."""
    if not all(isinstance(x, Expr) or is_integer(x) for x in operands):
        return None
    args = [sympy.S(as_dim(x)) for x in operands]
    if builder := active_builder():
        builder.count_operation()
    if name in symbolic.ALGEBRA:
        return Expr(symbolic.ALGEBRA[name](*args))
    if name == "pow" and args[1].is_Integer and 0 <= args[1] <= _MAX_POWER:
        return Expr(args[0] ** args[1])
    if builder:
        if name in _COMPARISONS and (difference := args[0] - args[1]).is_Integer:
            return Expr._tiles.as_tile(getattr(operator, name)(int(difference), 0))
        return None
    if name == "div":
        if args[1] == 0:
            raise BadValueError(f"`{operands[0]} / 0` divides by zero")
        return Expr(args[0] / args[1])
    return Relation(name, *args) if name in _COMPARISONS else None


class Relation:
    """A comparison made outside a kernel, for `requires=`."""

    def __init__(self, comparison: str, left: sympy.Expr, right: sympy.Expr) -> None:
        self.comparison = comparison
        self.sides = (left, right)
        self._was_tested = False

    def __bool__(self) -> bool:
        """Whether the relation holds by its structure, whatever the symbols' values."""
        left, right = self.sides
        self._was_tested = True
        if self.comparison in ("eq", "ne"):
            return bool(getattr(operator, self.comparison)(left, right))
        difference = left - right
        return bool(difference.is_Number and getattr(operator, self.comparison)(difference, 0))

    def check_is_whole(self) -> None:
        """Raise if Python has tested this relation, as it does the first half of `1 <= N <= 8`."""
        if self._was_tested:
            raise BadValueError(
                f"the requirement `{self}` was used as a truth value, as in a chained comparison "
                "or `and`, which drops the rest. List each comparison on its own."
            )

    def holds(self, values: Mapping[Symbol, int]) -> bool:
        self.check_is_whole()
        try:
            left, right = (symbolic.evaluate(side, values) for side in self.sides)
        except ArithmeticError:
            return False
        return bool(getattr(operator, self.comparison)(left, right))

    def __repr__(self) -> str:
        left, right = map(symbolic.show, self.sides)
        return f"{left} {FUNCTIONS[self.comparison].spelling} {right}"


class _Symbols:
    """`tkl.sym.NAME` is a symbol: a named integer that is never negative.

    Two symbols of one name are the same symbol. A launch takes its value from the arguments,
    unless it is given as a constant.

    Example:
        >>> N = tkl.sym.N
        >>> @tk.gen.kernel(1)
        ... def f(x: tkl.InputBuffer[N], y: tkl.OutputBuffer[N + 1]):
        ...     y[:] = N
        >>> f(np.float32([0, 0])).tolist()
        [2.0, 2.0, 2.0]
    """

    def __getattr__(self, name: str) -> Expr:
        if name.startswith("__") or not name.isidentifier():
            raise AttributeError(f"{name!r} cannot name a symbol")
        return _named(name)

    def __reduce__(self) -> str:
        return "sym"


@functools.cache
def _named(name: str) -> Expr:
    return Expr(symbolic.symbol(name))


sym = _Symbols()


def is_integer(value: object) -> bool:
    return isinstance(value, int | np.integer) and not isinstance(value, bool)


def as_dim(value: object, what: str = "a dim") -> Dim:
    if isinstance(value, Expr):
        return symbolic.as_dim(value._sympy_())
    if isinstance(value, int | np.integer) and not isinstance(value, bool):
        return int(value)
    raise BadTypeError(
        f"{what} must be an int or an expression over tkl.sym symbols, but got {value!r}, of type "
        f"{type(value).__name__}"
    )


def show_dim(dim: Dim) -> int | Expr:
    """A dim of the IR as users see it. `as_dim` is the inverse."""
    return dim if isinstance(dim, int) else Expr(dim)


def as_symbol(value: object) -> Symbol:
    if isinstance(value, Expr) and value._sympy_().is_Symbol:
        return value._sympy_()
    raise BadTypeError(f"expected a symbol such as tkl.sym.M, but got {value!r}")


def as_symbol_value(name: object, value: Any) -> int:
    if not is_integer(value):
        raise BadTypeError(f"{name} must be an integer, but got {value!r}")
    if not 0 <= value < 1 << 63:
        raise BadValueError(f"{name} must be a non-negative 64-bit integer, but got {value}")
    return int(value)


def as_constants(constants: Mapping[Any, int] | None) -> dict[Symbol, int]:
    if constants is None:
        return {}
    if not isinstance(constants, Mapping):
        raise BadTypeError(f"constants must be a dict from symbol to int, but got {constants!r}")
    return {
        as_symbol(key): as_symbol_value(f"the constant {key}", value)
        for key, value in constants.items()
    }
