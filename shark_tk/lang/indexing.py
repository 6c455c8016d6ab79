"""The IndexingContext, which works out what each symbol stands for."""

from __future__ import annotations

from collections.abc import Hashable, Sequence
from contextvars import ContextVar
from fractions import Fraction
from typing import NamedTuple, Self

from shark_tk.errors import BadTypeError, BadValueError
from shark_tk.ir import symbolic
from shark_tk.ir.symbolic import Dim, Shape, Symbol, show
from shark_tk.lang.buffer_types import ShapedType
from shark_tk.lang.symbols import Expr, as_dim, as_symbol, as_symbol_value, show_dim

_entered: ContextVar[tuple[IndexingContext, ...]] = ContextVar("shark_tk indexing", default=())


class _BoundDim(NamedTuple):
    key: Hashable
    position: int
    declared: Dim
    actual: Dim | None

    def __str__(self) -> str:
        return f"dim {self.position} of `{self.key}`"


class IndexingContext:
    """Binds symbols to constants and to the dims of arrays, and solves for the rest."""

    def __init__(self) -> None:
        self.dyn_dims: list[Expr] = []
        self.values: dict[Symbol, int] = {}
        self._origins: dict[Symbol, object] = {}
        self._dynamic: dict[Symbol, Dim] = {}
        self._shapes: dict[Hashable, list[_BoundDim]] = {}

    def __enter__(self) -> Self:
        _entered.set((*_entered.get(), self))
        return self

    def __exit__(self, *exception: object) -> None:
        _entered.set(_entered.get()[:-1])

    @staticmethod
    def current() -> IndexingContext:
        if not (entered := _entered.get()):
            raise BadValueError("no IndexingContext is current. Enter one with `with`.")
        return entered[-1]

    def next_dyn_dim(self) -> Expr:
        """A new dim whose size is known only at run time."""
        self.dyn_dims.append(Expr(symbolic.symbol(f"?{len(self.dyn_dims)}")))
        return self.dyn_dims[-1]

    def bind_constant(self, sym: Expr, value: int) -> None:
        self.bind_value(as_symbol(sym), as_symbol_value(sym, value), "a constant")

    def bind_value(self, sym: Symbol, value: int, origin: object) -> None:
        """Bind a symbol, and remember for error messages where the value came from."""
        if self.values.setdefault(sym, value) != value:
            raise BadValueError(f"{sym} is {value} from {origin}, but {self.explain([sym])}")
        self._origins.setdefault(sym, origin)

    def bind_shaped(
        self, key: Hashable, buffer_type: ShapedType, dims: Sequence[int | Expr | None]
    ) -> None:
        """Give the dims of one array: each an int, `next_dyn_dim()`, or None to infer it."""
        declared = _declared(buffer_type)
        if len(dims) != len(declared):
            raise BadValueError(
                f"`{key}` is declared as {buffer_type}, of rank {len(declared)}, but has shape "
                f"{tuple(dims)}, of rank {len(dims)}"
            )
        if key in self._shapes:
            raise BadValueError(f"`{key}` is already bound")
        self._shapes[key] = [
            _BoundDim(key, position, expr, None if size is None else as_dim(size))
            for position, (expr, size) in enumerate(zip(declared, dims, strict=True))
        ]

    def finalize(self) -> None:
        """Solve for the symbols, and check that every bound dim agrees with them."""
        dims = [dim for shape in self._shapes.values() for dim in shape]
        pending = [dim for dim in dims if isinstance(dim.actual, int)]
        # A plain symbol is the most direct evidence, so conflicts are reported against it.
        pending.sort(key=lambda dim: not symbolic.is_symbol(dim.declared))
        while len(stuck := [dim for dim in pending if not self._solve(dim)]) < len(pending):
            pending = stuck
        dynamic = [dim for dim in dims if not isinstance(dim.actual, int | None)]
        for dim in dynamic * len(dynamic):  # one may need a symbol that a later one gives
            self._link(dim)
        for dim in dims:
            unknown = self._unknowns(dim.declared)
            if not unknown:
                self.size_of(dim.declared, dim)
            elif dim.actual is None or isinstance(dim.actual, int):
                self._require_dynamic(dim, unknown)

    def eval_dim(self, key: Hashable, buffer_type: ShapedType, pos: int) -> int | Expr:
        """One dim of a bound array: an int, or an expression over the dynamic dims."""
        if key not in self._shapes:
            raise BadValueError(f"`{key}` was not bound with bind_shaped")
        known = symbolic.substitute(_declared(buffer_type)[pos], self.values)
        dim = symbolic.substitute(known, self._dynamic)
        actual = self._shapes[key][pos].actual
        is_open = symbolic.symbols_in([dim]) - symbolic.symbols_in(map(as_dim, self.dyn_dims))
        return show_dim(actual if is_open and actual is not None else dim)

    def eval_static_dim(self, key: Hashable, buffer_type: ShapedType, pos: int) -> int | None:
        dim = self.eval_dim(key, buffer_type, pos)
        return dim if isinstance(dim, int) else None

    def simplify_expr(self, expr: int | Expr) -> Expr:
        """The expression with every known value folded in."""
        return Expr(symbolic.substitute(as_dim(expr), self.values))

    def get_static_value(self, expr: int | Expr) -> int | None:
        dim = symbolic.substitute(as_dim(expr), self.values)
        return dim if isinstance(dim, int) else None

    def size_of(self, dim: Dim, what: object) -> int:
        """The value of an expression whose symbols are all known, which must be a size."""
        try:
            size = symbolic.evaluate(dim, self.values)
        except ArithmeticError:
            problem = "divides by zero or has a fractional operand"
        else:
            if size.denominator == 1 and size >= 0:
                return int(size)
            problem = f"is {size}, not a non-negative integer"
        known = self.explain(symbolic.by_name(symbolic.symbols_in([dim])))
        raise BadValueError(f"{what} is `{show(dim)}`, which {problem}: {known}")

    def explain(self, symbols: Sequence[Symbol]) -> str:
        return ", and ".join(f"{s} = {self.values[s]} from {self._origins[s]}" for s in symbols)

    def _unknowns(self, dim: Dim) -> set[Symbol]:
        return symbolic.symbols_in([dim]) - self.values.keys()

    def _solve(self, dim: _BoundDim) -> bool:
        """Check a dim, or solve it for its one unknown. False if neither is possible yet."""
        unknown = self._unknowns(dim.declared)
        if not unknown:
            self._check(dim)
            return True
        parts = symbolic.linear_parts(dim.declared, *unknown) if len(unknown) == 1 else None
        if parts is None:
            return False
        try:
            slope, offset = (symbolic.evaluate(part, self.values) for part in parts)
            assert isinstance(dim.actual, int)
            value = Fraction(dim.actual - offset, slope)
        except ArithmeticError:
            return False  # a slope of zero says nothing of the unknown
        (sym,) = unknown
        if value.denominator != 1 or value < 0:
            raise BadValueError(
                f"{dim} is {dim.actual}, but is declared as `{show(dim.declared)}`, which would "
                f"make {sym} = {value}. A symbol is a non-negative integer."
            )
        self.bind_value(sym, int(value), dim)
        return True

    def _check(self, dim: _BoundDim) -> None:
        expected = self.size_of(dim.declared, dim)
        if expected != dim.actual:
            symbols = symbolic.by_name(symbolic.symbols_in([dim.declared]))
            worked_out = "" if dim.declared in (expected, *symbols) else f" = {expected}"
            reason = f", with {self.explain(symbols)}" if symbols else ""
            raise BadValueError(
                f"{dim} is {dim.actual}, but is declared as `{show(dim.declared)}`"
                f"{worked_out}{reason}"
            )

    def _link(self, dim: _BoundDim) -> None:
        """Express a symbol by the dynamic dim that determines it."""
        declared = symbolic.substitute(dim.declared, self.values)
        unknown = symbolic.symbols_in([declared]) - self._dynamic.keys()
        if len(unknown) == 1 and (parts := symbolic.linear_parts(declared, *unknown)):
            slope, offset = (symbolic.substitute(part, self._dynamic) for part in parts)
            assert dim.actual is not None
            self._dynamic[unknown.pop()] = (dim.actual - offset) / slope

    def _require_dynamic(self, dim: _BoundDim, unknown: set[Symbol]) -> None:
        if missing := symbolic.by_name(unknown - self._dynamic.keys()):
            given = "" if dim.actual is None else f" = {dim.actual}"
            raise BadValueError(
                f"{dim} is `{show(dim.declared)}`{given}, which does not determine "
                f"{' or '.join(map(str, missing))}. Give it a value with `constants=`, or with a "
                "parameter annotated with the symbol."
            )


def _declared(buffer_type: object) -> Shape:
    if not isinstance(buffer_type, ShapedType) or buffer_type.declared is None:
        raise BadTypeError(f"expected a type such as InputBuffer[M, N], but got {buffer_type!r}")
    return buffer_type.declared
