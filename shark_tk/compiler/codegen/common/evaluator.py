"""Emits the loop IR's expressions, each once for as long as its value is in scope."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import Any, TypeVar

from shark_tk.compiler.codegen.common import arithmetic, mlir
from shark_tk.compiler.codegen.common.simd import (
    ProductTerm,
    SimdValue,
    Values,
    constant,
    select,
    term,
)
from shark_tk.compiler.codegen.math import exact, powers
from shark_tk.compiler.loop_ir import indices, nodes
from shark_tk.compiler.loop_ir.nodes import Apply, Axis, Linear, Monoid, Node
from shark_tk.ir import dtypes

_NodeT = TypeVar("_NodeT", bound=Node)

_KEEP_SIGN = "mul", "floordiv", "mod", "minimum", "maximum"


class Evaluator:
    """Turns nodes into MLIR values, by a rule for each type of node.

    It starts with the rules for arithmetic. A back end adds those for memory and inner loops.
    """

    def __init__(self, variables: Mapping[Node, SimdValue] | None = None) -> None:
        self.variables = dict(variables or {})
        self.bound: list[Axis] = []  # the axes of the enclosing loops, outermost first
        self.assumed: frozenset[Node] = frozenset()  # the conditions that are known to hold here
        self.components: dict[Node, Values] = {}  # all the results of each fold and scan
        self._values: dict[Node, SimdValue] = {}
        self._emitters: dict[type[Node], Callable[[Any], SimdValue]] = {
            nodes.Immediate: lambda node: constant(node.value, node.dtype),
            nodes.Var: lambda node: self.variables[node],
            Linear: self._linear,
            Apply: self.apply,
            nodes.Projection: lambda node: self.components[node.args[0]][node.position],
        }
        self._inputs: dict[type[Node], Callable[[Any], Sequence[Node]]] = {}

    def add_rule(
        self,
        node_type: type[_NodeT],
        emit: Callable[[_NodeT], SimdValue],
        inputs: Callable[[_NodeT], Sequence[Node]] = lambda node: node.args,
    ) -> None:
        """Sets how a type of node is emitted. `inputs` gives the nodes to emit before it."""
        self._emitters[node_type], self._inputs[node_type] = emit, inputs

    @contextlib.contextmanager
    def scope(self) -> Iterator[None]:
        """Forgets the values emitted inside, as is needed after an MLIR block or a store."""
        count = len(self._values)
        yield
        while len(self._values) > count:
            self._values.popitem()

    @contextlib.contextmanager
    def iteration(self, axis: Axis, index: SimdValue) -> Iterator[None]:
        """Enters the body of a loop over the axis. The caller opens the scope."""
        self.bind(axis, index)
        self.bound.append(axis)
        yield
        self.bound.pop()

    @contextlib.contextmanager
    def assuming(self, conditions: Iterable[Node]) -> Iterator[None]:
        """Enters code that runs only where the conditions hold."""
        outer, self.assumed = self.assumed, self.assumed.union(conditions)
        yield
        self.assumed = outer

    def bind(self, node: Node, value: SimdValue) -> None:
        """Gives a node its value until the scope ends."""
        assert node not in self._values
        self._values[node] = value

    @contextlib.contextmanager
    def rebinding(self, axis: Axis, value: SimdValue) -> Iterator[None]:
        """Gives a bound axis another value. Nothing that was emitted from it may be read inside."""
        outer, self._values[axis] = self._values[axis], value
        with self.scope():
            yield
        self._values[axis] = outer

    def bind_components(self, node: Node, values: Values) -> None:
        """Gives a fold or a scan all its results."""
        self.components[node] = values
        self.bind(node, values[0])

    def has(self, node: Node) -> bool:
        return node in self._values

    def value(self, root: Node) -> SimdValue:
        if root not in self._values:
            for node in nodes.walk([root], self._pending):
                if node not in self._values:
                    self._values[node] = self._emit(node)
        return self._values[root]

    def values(self, roots: Iterable[Node]) -> Values:
        return [self.value(root) for root in roots]

    def hoist(self, roots: Sequence[Node]) -> None:
        """Emits, ahead of a loop, the parts of the roots that depend on no unbound axis."""
        bound = frozenset(self.bound)

        def is_ready(node: Node) -> bool:
            return node.axes <= bound

        def children(node: Node) -> Sequence[Node]:
            if is_ready(node):
                return ()
            if isinstance(node, nodes.ReadOrRecompute):  # its read is valid only if the tile fits
                return node.fits, node.computed
            return node.args

        self.values(filter(is_ready, nodes.walk(roots, children)))

    def combine(self, monoid: Monoid, earlier: Values, later: Values) -> Values:
        """Applies the monoid's operator."""
        operands = *earlier, *later
        lanes = max((value.lanes for value in operands), default=0)
        with self.scope():
            for var, value in zip((*monoid.earlier, *monoid.later), operands, strict=True):
                self.bind(var, value)
            return [value.broadcast(lanes) for value in self.values(monoid.combined)]

    def identity(self, monoid: Monoid, lanes: int) -> Values:
        return [value.broadcast(lanes) for value in self.values(monoid.identity)]

    def neutral_unless(self, mask: SimdValue, values: Values, monoid: Monoid) -> Values:
        """The values where the mask is true, and the monoid's identity elsewhere."""
        pairs = zip(values, self.values(monoid.identity), strict=True)
        return [_masked(mask, value, neutral) for value, neutral in pairs]

    def apply(self, node: Apply) -> SimdValue:
        """The rule for an elementwise operation."""
        operands = self.values(node.args)
        if exact.has_literal_zero(node) and mlir.current_target().folds_literal_zeros:
            return exact.with_literal_zero(node, operands)
        if exponent := powers.small_exponent(node):
            return powers.small_power(operands[0], exponent)
        if divisor := indices.power_of_two_divisor(node):
            is_quotient = node.name == "floordiv"
            return (
                operands[0] >> divisor.bit_length() - 1
                if is_quotient
                else operands[0] & divisor - 1
            )
        return arithmetic.lower(node.name, node.dtype, operands)

    def _emit(self, node: Node) -> SimdValue:
        if type(node) not in self._emitters:
            raise NotImplementedError(f"no rule emits a {type(node).__name__} here")
        return self._emitters[type(node)](node)

    def _pending(self, node: Node) -> Sequence[Node]:
        """The nodes to emit before this one."""
        # A fold or a scan evaluates its operands in its own loop.
        if node in self._values or isinstance(node, nodes.Fold | nodes.InlineScan):
            return ()
        return self._inputs[type(node)](node) if type(node) in self._inputs else node.args

    def _linear(self, node: Linear) -> SimdValue:
        terms = zip(self.values(node.args), node.factors, strict=True)
        total = constant(node.offset) if node.offset else None
        for value, factor in sorted(terms, key=lambda pair: pair[0].lanes):  # scalars first
            scaled = value if factor == 1 else value * factor
            total = scaled if total is None else total + scaled
        assert total is not None
        return total


def _masked(mask: SimdValue, value: SimdValue, neutral: SimdValue) -> SimdValue:
    """A product is masked factor by factor, so that its sum can still fuse the multiplication."""
    if isinstance(value, ProductTerm):
        return term(*(select(mask, factor, neutral) for factor in value.factors))
    return select(mask, value, neutral)


class SizeEvaluator(Evaluator):
    """An evaluator for the sizes of arrays and grids.

    Most of those are provably not negative. It divides them in one operation, where floored
    division in general takes a dozen.
    """

    def apply(self, node: Apply) -> SimdValue:
        is_division = node.name in ("floordiv", "mod")
        if not (is_division and all(map(_keeps_sign, nodes.walk([node], _integer_operands)))):
            return super().apply(node)
        dividend, divisor = self.values(node.args)
        safe = select(divisor > 1, divisor, 1)
        if node.name == "mod":
            # IREE passes a size as two halves. Given `N % 64`, LLVM reads the low half alone and
            # never joins them, and then it cannot step addresses by a stride of N.
            return dividend - dividend / safe * safe
        return select(divisor == 0, 0, dividend / safe)


def _integer_operands(node: Node) -> tuple[Node, ...]:
    return () if _is_cast_of_bool(node) else node.args


def _is_cast_of_bool(node: Node) -> bool:
    return isinstance(node, Apply) and node.name == "cast" and node.args[0].dtype is dtypes.bool


def _keeps_sign(node: Node) -> bool:
    """Whether the node is non-negative when its operands are."""
    match node:
        case nodes.Immediate():
            return node.value >= 0
        case nodes.Var():
            return node.is_nonnegative
        case Linear():
            return min(node.offset, *node.factors) >= 0
    return _is_cast_of_bool(node) or (isinstance(node, Apply) and node.name in _KEEP_SIGN)
