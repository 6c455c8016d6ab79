"""Integer scalars as polynomials, which shows that `a + B` lies exactly `B` beyond `a`."""

from __future__ import annotations

import operator
from typing import Any, NamedTuple

import sympy

from shark_tk.ir import ops, symbolic
from shark_tk.ir.core import Value
from shark_tk.ir.symbolic import Symbol

# Beyond these a value counts as opaque, so that repeated squaring cannot explode.
_MAX_DEGREE = 4
_MAX_TERMS = 12

_OPERATORS: dict[str, Any] = {
    "add": operator.add,
    "sub": operator.sub,
    "mul": operator.mul,
    "neg": operator.neg,
    "shl": lambda value, count: value * 2**count,
}


class _Form(NamedTuple):
    expr: sympy.Expr
    degree: int


class Polynomials:
    """Each value that is not arithmetic on others gets a symbol of its own."""

    def __init__(self, tag: str = "") -> None:
        self._tag = tag  # keeps the symbols of two analyses apart
        self.opaque: dict[Symbol, Value] = {}
        self._forms: dict[Value, _Form] = {}

    def of(self, value: Value) -> sympy.Expr:
        pending = [value]  # a stack of our own, because chains can be thousands long
        while pending:
            top = pending[-1]
            if unknown := [x for x in _inputs(top) if x not in self._forms]:
                pending.extend(unknown)
            elif pending.pop() not in self._forms:
                self._forms[top] = self._combine(top) or self._name(top)
        return self._forms[value].expr

    def _combine(self, value: Value) -> _Form | None:
        kind = value.kind
        if isinstance(kind, ops.Constant):
            return _Form(sympy.Integer(int(kind.value)), 0)
        if isinstance(kind, ops.Symbolic):
            return _Form(sympy.expand(kind.expr), 1)
        forms = [self._forms[x] for x in _inputs(value)]
        if not forms:
            return None
        if not isinstance(kind, ops.Elementwise):
            return forms[0]
        expr = _OPERATORS[kind.name](*(form.expr for form in forms))
        degrees = [form.degree for form in forms]
        degree = sum(degrees) if kind.name == "mul" else max(degrees)
        if degree > _MAX_DEGREE:
            return None
        if kind.name == "mul" and min(degrees) > 0:
            expr = sympy.expand(expr)
        return _Form(expr, degree) if len(expr.args) <= _MAX_TERMS else None

    def _name(self, value: Value) -> _Form:
        name = symbolic.value_symbol(f"{self._tag}{len(self.opaque)}")
        self.opaque[name] = value
        return _Form(name, 1)


def _inputs(value: Value) -> list[Value]:
    """The operands of arithmetic that is wide enough for an index not to wrap."""
    op = value.op
    if op is None or not all(_is_wide(x) for x in (value, *op.operands)):
        return []
    if isinstance(op.kind, ops.Cast):
        return op.operands if op.operands[0].dtype.bits <= value.dtype.bits else []
    if op.kind == ops.Elementwise("shl") and ops.constant_of(op.operands[1].kind) not in range(31):
        return []
    is_arithmetic = isinstance(op.kind, ops.Elementwise) and op.kind.name in _OPERATORS
    return op.operands if is_arithmetic else []


def _is_wide(value: Value) -> bool:
    return not value.shape and value.dtype.kind == "signed" and value.dtype.bits >= 32
