"""Index arithmetic on nodes, and bounds checks.

Sums are kept in a linear normal form, which shows each access's stride. `locate` gives an access a
bounds check on each dim, and `in_range` drops the check wherever `_is_proved_in_range` allows.
"""

from __future__ import annotations

import functools
from collections.abc import Iterable, Iterator, Mapping, Sequence

from shark_tk.compiler.loop_ir import nodes
from shark_tk.compiler.loop_ir.nodes import (
    Apply,
    ArrayBinding,
    Axis,
    Element,
    Immediate,
    Linear,
    Node,
    Var,
)
from shark_tk.ir import dtypes, symbolic
from shark_tk.ir.symbolic import Dim, Symbol

ZERO, ONE = nodes.const(0), nodes.const(1)
TRUE = nodes.const(True, dtypes.bool)

Index = Node | int


def terms(node: Index) -> tuple[dict[Node, int], int]:
    """The factor of each non-constant term, and the constant one."""
    if isinstance(node, int):
        return {}, node
    if isinstance(node, Immediate):
        return {}, int(node.value)
    if isinstance(node, Linear):
        return dict(zip(node.args, node.factors, strict=True)), node.offset
    return {node: 1}, 0


def _exact_sum(parts: Iterable[tuple[Index, int]]) -> tuple[dict[Node, int], int]:
    """The `terms` of a weighted sum, with no wrapping."""
    total: dict[Node, int] = {}
    offset = 0
    for part, weight in parts:
        factors, constant = terms(part)
        offset += weight * constant
        for term, factor in factors.items():
            total[term] = total.get(term, 0) + weight * factor
    return total, offset


def weighted_sum(parts: Iterable[tuple[Index, int]]) -> Node:
    exact, offset = _exact_sum(parts)
    total = {term: dtypes.wrap_integer(factor, dtypes.index) for term, factor in exact.items()}
    args = tuple(sorted((term for term in total if total[term]), key=lambda term: term.serial))
    weights, offset = tuple(total[arg] for arg in args), dtypes.wrap_integer(offset, dtypes.index)
    if not args:
        return nodes.const(offset)
    if (weights, offset) == ((1,), 0):
        return args[0]
    key = weights, offset, *(arg.serial for arg in args)
    return nodes.intern(key, lambda: Linear(dtypes.index, args, weights, offset))


def add(*parts: Index) -> Node:
    return weighted_sum((part, 1) for part in parts)


def sub(a: Index, b: Index) -> Node:
    return weighted_sum([(a, 1), (b, -1)])


def mul(a: Index, b: Index) -> Node:
    for factor, other in ((a, b), (b, a)):
        factors, constant = terms(factor)
        if not factors:
            return weighted_sum([(other, constant)])
    return _apply("mul", *sorted(map(add, (a, b)), key=lambda node: node.serial))


def minimum(a: Index, b: Index) -> Node:
    if _is_at_most(a, b):
        return add(a)
    return add(b) if _is_at_most(b, a) else _apply("minimum", a, b)


def maximum(a: Index, b: Index) -> Node:
    if _is_at_most(a, b):
        return add(b)
    return add(a) if _is_at_most(b, a) else _apply("maximum", a, b)


def clamp(value: Index, greatest: Index) -> Node:
    return maximum(0, minimum(value, greatest))


def divide(a: Index, b: Index) -> tuple[Node, Node]:
    """The floored quotient and the remainder. What is known to divide evenly is kept linear."""
    (factors, offset), (varying, divisor) = terms(a), terms(b)
    if not varying and divisor > 0:
        even = [(x, factor // divisor) for x, factor in factors.items() if factor % divisor == 0]
        quotient = weighted_sum([*even, (offset // divisor, 1)])
        remainder = sub(a, mul(quotient, divisor))
        if divisor == 1 or (_is_small(a) and _is_proved_in_range(remainder, add(divisor))):
            return quotient, remainder
    return _apply("floordiv", a, b), _apply("mod", a, b)


def power_of_two_divisor(node: Node) -> int | None:
    """The divisor of an index's quotient or remainder, if a shift or a mask will do for it."""
    if not (isinstance(node, Apply) and node.name in ("floordiv", "mod")):
        return None
    divisor = nodes.static_value(node.args[1]) if node.dtype is dtypes.index else None
    return divisor if divisor and divisor > 0 and not divisor & divisor - 1 else None


def ceil_divide(a: Index, b: Index) -> Node:
    quotient, remainder = divide(a, b)
    if isinstance(remainder, Immediate):
        return add(quotient, int(remainder.value != 0))
    inexact = nodes.apply("ne", dtypes.bool, remainder, ZERO)
    return add(quotient, nodes.apply("cast", dtypes.index, inexact))


def flatten(indices: Sequence[Index], sizes: Sequence[Index]) -> Node:
    """The row-major position."""
    position: Node = ZERO
    for index, size in zip(indices, sizes, strict=True):
        position = add(mul(position, size), index)
    return position


def address_in(array: ArrayBinding, indices: Sequence[Index]) -> Node:
    """An element's distance from the start of the binding."""
    if not array.strides:
        return flatten(indices, array.extents)
    return add(origin_of(array), *map(mul, indices, array.strides))


def address_parts(array: ArrayBinding, indices: Sequence[Node]) -> tuple[Node, Node]:
    """The same as a sum: the address of a tile's corner, and the element's distance from that."""
    inner = [weighted_sum(x for x in terms(index)[0].items() if x[0].axes) for index in indices]
    corner = address_in(array, list(map(sub, indices, inner)))
    return corner, sub(address_in(array, inner), origin_of(array))


def origin_of(array: ArrayBinding) -> Node:
    """The address of the first element, which comes last along each dim that runs backward."""
    return sub(0, add(*(reach for reach, is_backward in _reaches(array) if is_backward)))


def span_of(array: ArrayBinding) -> Node:
    """How many elements the binding covers."""
    if not array.strides:
        return functools.reduce(mul, array.extents, add(1))
    return weighted_sum(
        [(1, 1), *((x, -1 if is_backward else 1) for x, is_backward in _reaches(array))]
    )


def _reaches(array: ArrayBinding) -> Iterator[tuple[Node, bool]]:
    """The distance from each dim's first element to its last, and whether it runs backward."""
    for extent, stride, dim in zip(
        array.extents, array.strides, array.buffer.strides or (), strict=False
    ):
        yield mul(sub(extent, 1), stride), symbolic.is_nonpositive(dim)


def unit_dim(array: ArrayBinding) -> int | None:
    """The dim along which the elements are adjacent and in order, if there is one."""
    moving = [dim for dim, extent in enumerate(array.extents) if extent is not ONE]
    return next((x for x in reversed(moving) if not array.strides or array.strides[x] is ONE), None)


def all_of(conditions: Iterable[Node]) -> Node:
    both = functools.partial(nodes.apply, "and", dtypes.bool)
    open_conditions = [condition for condition in conditions if condition is not TRUE]
    return functools.reduce(both, open_conditions) if open_conditions else TRUE


def negated(condition: Node) -> Node:
    return nodes.apply("not", dtypes.bool, condition)


def split_off(index: Node, axis: Axis) -> tuple[int, Node] | None:
    """`(factor, rest)` if the index is `factor * axis + rest`, and `rest` ignores the axis."""
    factor = terms(index)[0].get(axis, 0)
    rest = weighted_sum([(index, 1), (axis, -factor)])
    return None if axis in rest.axes else (factor, rest)


def from_dim(dim: Dim, symbols: Mapping[Symbol, Node]) -> Node:
    """A symbolic expression as a node."""
    if isinstance(dim, int) or dim.is_Integer:
        return nodes.const(int(dim))
    if dim.is_Symbol:
        return symbols[dim]
    numerator, denominator = dim.as_numer_denom()
    if denominator != 1:  # an exact `/`, which the launch has checked
        return divide(from_dim(numerator, symbols), from_dim(denominator, symbols))[0]
    args = [from_dim(arg, symbols) for arg in dim.args]
    if dim.is_Add:
        return add(*args)
    if dim.is_Mul or dim.is_Pow:
        return functools.reduce(mul, args if dim.is_Mul else args[:1] * int(dim.exp))
    if isinstance(dim, symbolic.FloorDiv | symbolic.FloorMod):
        return divide(*args)[isinstance(dim, symbolic.FloorMod)]
    functions = {symbolic.CeilDiv: ceil_divide, symbolic.Least: minimum, symbolic.Greatest: maximum}
    return functions[symbolic.Least if isinstance(dim, symbolic.Bounded) else type(dim)](*args)


def _apply(name: str, a: Index, b: Index) -> Node:
    return nodes.apply(name, dtypes.index, add(a), add(b))


def _is_at_most(a: Index, b: Index) -> bool:
    """Whether `a <= b` is proved, without arithmetic that could wrap."""
    (left, low), (right, high) = terms(a), terms(b)
    if not left and not right:
        return low <= high
    return (left, low) == (right, high) or (not left and low <= 0 and _is_nonnegative_term(add(b)))


def _is_small(index: Index) -> bool:
    """Whether an index is made of static axes only, and so cannot wrap."""
    factors, offset = terms(index)
    is_static = all(isinstance(x, Axis) and isinstance(x.extent, Immediate) for x in factors)
    return is_static and all(abs(number) < 1 << 31 for number in (*factors.values(), offset))


# Bounds checks


def in_range(index: Node, size: Node) -> Node:
    """The bounds check `0 <= index < size`. It is `TRUE`, and so dropped, if it is proved."""
    if _is_proved_in_range(index, size):
        return TRUE
    return nodes.apply("in_range", dtypes.bool, index, size)


def locate(memory: nodes.Memory, indices: Sequence[Node], *conditions: Node) -> Element:
    """An element of memory, guarded by `conditions` and by the bounds checks that remain."""
    checks = (*map(in_range, indices, memory.extents), *conditions)
    return Element(memory, tuple(indices), tuple(check for check in checks if check is not TRUE))


def as_guards(mask: Node) -> list[Node]:
    """A mask's terms, with `axis < n` as a bounds check, which loop partitioning can drop."""

    def factors(node: Node) -> Sequence[Node]:
        return node.args if isinstance(node, Apply) and node.name == "and" else ()

    guards, rest = [], []
    for node in nodes.walk([mask], factors):
        is_limit = isinstance(node, Apply) and node.name == "lt" and isinstance(node.args[0], Axis)
        if is_limit and not node.args[1].axes:
            guards.append(in_range(node.args[0], maximum(0, node.args[1])))
        elif not factors(node):
            rest.append(node)
    return [*guards, all_of(rest)] if guards else [mask]


def _is_proved_in_range(index: Node, size: Node) -> bool:
    """Interval analysis: puts each term at its least and at its greatest, and tests both ends."""
    if isinstance(index, Axis | Var) and _is_nonnegative_term(index):
        limit = index.extent if isinstance(index, Axis) else index.upper_bound
        if limit is not None and _unclamped(limit) is _unclamped(size):
            return True
    factors, offset = terms(index)
    least: list[tuple[Index, int]] = [(offset, 1)]
    greatest = list(least)
    for term, factor in factors.items():
        if not _is_nonnegative_term(term):
            return False
        bound = _upper_bound(term)
        if bound is not None and _may_wrap_upward(bound):
            return False
        if bound is None:  # a symbol: it may yet cancel against the size
            least.append((term, factor))
            greatest.append((term, factor))
        else:
            (greatest if factor > 0 else least).append((sub(bound, 1), factor))
    room: list[tuple[Index, int]] = [(_unclamped(size), 1), (-1, 1)]
    room += [(part, -weight) for part, weight in greatest]
    return _is_nonnegative_sum(least) and _is_nonnegative_sum(room)


def _is_nonnegative_sum(parts: Iterable[tuple[Index, int]]) -> bool:
    """It adds without wrapping, since a wrapped sum would prove a huge offset to be in range."""
    total, offset = _exact_sum(parts)
    return offset >= 0 and all(f > 0 and _is_nonnegative_term(t) for t, f in total.items() if f)


def _may_wrap_upward(limit: Node) -> bool:
    """With a huge K, `N - 2 * K` wraps to more than N, though on paper it is less."""
    return isinstance(limit, Linear) and not _is_nonnegative_sum([(limit, 1), (1 << 62, 1)])


def _is_nonnegative_term(term: Node) -> bool:
    if isinstance(term, Apply) and term.name == "minimum":
        return _constant_limit(term) is not None
    if isinstance(term, Apply) and term.name in ("maximum", "mod"):
        bound = nodes.static_value(term.args[term.name == "mod"])
        return bound is not None and bound >= 0
    return isinstance(term, Axis) or (isinstance(term, Var) and term.is_nonnegative)


def _upper_bound(term: Node) -> Node | None:
    """What the term is always less than, if that is known."""
    if isinstance(term, Axis):
        return _unclamped(term.extent)  # inside the loop, the extent is positive
    if (limit := _constant_limit(term)) is not None:
        return nodes.const(limit + 1)
    if isinstance(term, Apply) and term.name == "mod" and term.args[1] is not ZERO:
        return term.args[1]
    return term.upper_bound if isinstance(term, Var) else None


def _constant_limit(term: Node) -> int | None:
    """`n`, if the term is `min(n, max(0, x))`, as a bounded extent is."""
    if not (isinstance(term, Apply) and term.name == "minimum"):
        return None
    limit, value = nodes.static_value(term.args[0]), term.args[1]
    is_small = limit is not None and 0 <= limit < 1 << 31
    return limit if is_small and _unclamped(value) is not value else None


def _unclamped(extent: Node) -> Node:
    """`x`, if the extent is `max(0, x)`."""
    is_clamped = isinstance(extent, Apply) and extent.name == "maximum" and extent.args[0] is ZERO
    return extent.args[1] if is_clamped else extent
