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


class _Polynomial(NamedTuple):
    expr: sympy.Expr
    degree: int


class Polynomials:
    """Expands values on demand. One that is not arithmetic on others is `opaque`: a new symbol."""

    def __init__(self, tag: str = "", least_bits: int = 32) -> None:
        """Arithmetic on integers of `least_bits` or more is taken not to wrap."""
        self._least_bits = least_bits
        self._tag = tag  # keeps the symbols of two analyses apart
        self.opaque: dict[Symbol, Value] = {}
        self._known: dict[Value, _Polynomial] = {}

    def of(self, value: Value) -> sympy.Expr:
        pending = [value]  # a stack of our own, because chains can be thousands long
        while pending:
            top = pending[-1]
            if unknown := [x for x in _inputs(top, self._least_bits) if x not in self._known]:
                pending.extend(unknown)
            elif pending.pop() not in self._known:
                self._known[top] = self._combine(top) or self._name(top)
        return self._known[value].expr

    def _combine(self, value: Value) -> _Polynomial | None:
        primitive = value.primitive
        if isinstance(primitive, ops.Constant):
            return _Polynomial(sympy.Integer(int(primitive.value)), 0)
        if isinstance(primitive, ops.Symbolic):
            return _Polynomial(sympy.expand(primitive.expr), 1)
        inputs = [self._known[x] for x in _inputs(value, self._least_bits)]
        if not inputs:
            return None
        if not isinstance(primitive, ops.Elementwise):
            return inputs[0]
        expr = _OPERATORS[primitive.name](*(x.expr for x in inputs))
        degrees = [x.degree for x in inputs]
        degree = sum(degrees) if primitive.name == "mul" else max(degrees)
        if degree > _MAX_DEGREE:
            return None
        if primitive.name == "mul" and min(degrees) > 0:
            expr = sympy.expand(expr)
        return _Polynomial(expr, degree) if len(expr.args) <= _MAX_TERMS else None

    def _name(self, value: Value) -> _Polynomial:
        name = symbolic.value_symbol(f"{self._tag}{len(self.opaque)}")
        self.opaque[name] = value
        return _Polynomial(name, 1)


def _inputs(value: Value, least_bits: int) -> list[Value]:
    """The operands of arithmetic that is wide enough for an index not to wrap."""
    op = value.op
    if op is None or not all(_is_wide(x, least_bits) for x in (value, *op.operands)):
        return []
    if isinstance(op.primitive, ops.Cast):
        return op.operands if op[ops.Cast.source].dtype.bits <= value.dtype.bits else []
    if op.primitive == ops.Elementwise("shl"):
        _, count = op[ops.Elementwise.args]
        if ops.constant_of(count.primitive) not in range(31):
            return []
    is_arithmetic = isinstance(op.primitive, ops.Elementwise) and op.primitive.name in _OPERATORS
    return op.operands if is_arithmetic else []


def _is_wide(value: Value, least_bits: int) -> bool:
    return not value.shape and value.dtype.kind == "signed" and value.dtype.bits >= least_bits
