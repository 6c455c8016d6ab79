"""Element expressions: what one element of a tile is, as a function of loop axes.

Nodes are immutable and pure. Make them with the functions here and in indices.py, which intern
them: equal nodes are one object, so a value that many others reuse is emitted once.
"""

from __future__ import annotations

import itertools
from collections.abc import Callable, Hashable, Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import TypeVar, dataclass_transform
from weakref import WeakValueDictionary

from shark_tk.errors import CompileError, Location
from shark_tk.ir import dtypes, functions
from shark_tk.ir.core import Buffer
from shark_tk.ir.dtypes import DType, Number
from shark_tk.ir.functions import REDUCTIONS

_serials = itertools.count()
_interned: WeakValueDictionary[Hashable, Node] = WeakValueDictionary()

Made = TypeVar("Made", bound="Node")


@dataclass_transform(eq_default=False, field_specifiers=(field,))
@dataclass(eq=False, repr=False)
class Node:
    """Every subclass is made a dataclass that compares by identity, which interning relies on."""

    dtype: DType
    args: tuple[Node, ...]  # every node that it reads, also those that a subclass names
    axes: frozenset[Axis] = field(init=False)  # the loop axes that it varies with
    serial: int = field(init=False)  # the order of creation, by which a sum's terms are sorted

    def __init_subclass__(cls) -> None:
        dataclass(eq=False, repr=False)(cls)

    def __post_init__(self) -> None:
        self.serial = next(_serials)
        self.axes = frozenset().union(*(arg.axes for arg in self.args))


class Immediate(Node):
    """A constant."""

    value: Number


class Var(Node):
    """A scalar that a statement, or the launch, gives a value."""

    name: str
    is_nonnegative: bool = False
    upper_bound: Node | None = None  # which it is always less than


class Axis(Node):
    """A loop index that runs from 0 to `extent`."""

    extent: Node

    def __post_init__(self) -> None:
        super().__post_init__()
        self.axes = frozenset([self])


class Linear(Node):
    """`offset + sum(factor * arg)`, in wrapping 64-bit arithmetic."""

    factors: tuple[int, ...]
    offset: int


class Apply(Node):
    """A row of `FUNCTIONS`, or `where`, `cast`, `bitcast`, `in_range` or `term`.

    `in_range(index, size)` is a bounds check. `term(a, b)` is a product that the sum which reads it
    may fuse into an FMA.
    """

    name: str


@dataclass(eq=False)
class Slot:
    """The scratch of a materialised tile. `capacity` is its static shape, and bounds `extents`."""

    dtype: DType
    extents: tuple[Node, ...]
    capacity: tuple[int, ...]
    location: Location | None
    alias_of: Slot | None = None  # the slot that this one updates in place

    @property
    def storage(self) -> Slot:
        """The slot that owns the memory."""
        return self.alias_of.storage if self.alias_of else self


@dataclass(eq=False)
class ArrayBinding:
    """A buffer parameter, with its dims as nodes."""

    buffer: Buffer
    extents: tuple[Node, ...]
    strides: tuple[Node, ...] = ()  # none if it is row-major

    @property
    def dtype(self) -> DType:
        return self.buffer.dtype

    @property
    def storage(self) -> ArrayBinding:
        return self


Memory = Slot | ArrayBinding


@dataclass(frozen=True)
class Element:
    """A place in memory. It is touched only where all its guards hold: bounds checks and masks."""

    memory: Memory
    indices: tuple[Node, ...]
    guards: tuple[Node, ...]

    @property
    def nodes(self) -> tuple[Node, ...]:
        return self.indices + self.guards


class Read(Node):
    """The element, or `pad` where one of its guards fails."""

    element: Element
    pad: Node


class ReadOrRecompute(Node):
    """An element of a tile of run-time extent, which is materialised only if it fits its slot."""

    fits: Node
    stored: Node
    computed: Node


@dataclass(frozen=True)
class Monoid:
    """An associative way to combine tuples of scalars. `combined` reads `earlier` and `later`."""

    name: str
    identity: tuple[Node, ...]
    earlier: tuple[Var, ...]
    later: tuple[Var, ...]
    combined: tuple[Node, ...]
    commutes: bool = True
    is_float_sum: bool = False  # which loses accuracy if it is added in one long chain


class Fold(Node):
    """Combines `values` over the axes in `over`: a reduction computed where it is read."""

    monoid: Monoid
    values: tuple[Node, ...]
    over: tuple[Axis, ...]

    def __post_init__(self) -> None:
        super().__post_init__()
        self.axes -= frozenset(self.over)


class PartAxis(Axis):
    """Runs over the narrow values in the word that `word` numbers."""

    word: Axis


class Pack(Node):
    """A word with the bits of its one argument at each position of `part`, the first lowest."""

    part: PartAxis

    def __post_init__(self) -> None:
        super().__post_init__()
        self.axes -= {self.part}


class InlineScan(Node):
    """`start` combined with the `values` so far along `axis`, which is a loop of its reader."""

    monoid: Monoid
    values: tuple[Node, ...]
    start: tuple[Node, ...]
    axis: Axis
    reverse: bool


class Projection(Node):
    """One component of a Fold or an InlineScan."""

    position: int


def intern(key: Hashable, make: Callable[[], Made]) -> Made:
    node = _interned.get(key)
    if node is None:
        node = _interned[key] = make()
    return node  # type: ignore[return-value]


def const(value: Number, dtype: DType = dtypes.index) -> Immediate:
    if not dtype.is_float:
        value = dtypes.round_number(value, dtype)
    return intern((dtype, repr(value)), lambda: Immediate(dtype, (), value))


def zero(dtype: DType) -> Immediate:
    return const(dtypes.round_number(0, dtype), dtype)


def is_zero(node: Node) -> bool:
    return isinstance(node, Immediate) and node.value == 0


def static_value(node: Node) -> int | None:
    return int(node.value) if isinstance(node, Immediate) else None


def apply(name: str, dtype: DType, *args: Node) -> Node:
    if name == "where" and isinstance(args[0], Immediate):
        return args[1] if args[0].value else args[2]
    # A key of nodes would keep them alive, so a chain would take one garbage collection a link.
    key = name, dtype, *(arg.serial for arg in args)
    return intern(key, lambda: Apply(dtype, args, name))


def where(condition: Node, chosen: Node, other: Node) -> Node:
    return apply("where", chosen.dtype, condition, chosen, other)


def as_term(node: Node) -> Node:
    """Marks a float product as one that a sum may fuse. Any other node is returned as it is."""
    is_product = isinstance(node, Apply) and node.name == "mul" and node.dtype.is_float
    # A product with a literal zero must stay a product: see `Target.folds_literal_zeros`.
    if not is_product or any(map(is_zero, node.args)):
        return node
    return apply("term", node.dtype, *node.args)


def read(element: Element, pad: Node | None = None) -> Node:
    dtype = element.memory.dtype
    fill = pad if pad and element.guards else zero(dtype)
    args = (*element.nodes, fill)
    key = id(element.memory), len(element.indices), *(arg.serial for arg in args)
    return intern(key, lambda: Read(dtype, args, element, fill))


def project(source: Fold | InlineScan, position: int) -> Node:
    return Projection(source.values[position].dtype, (source,), position)


def fold(monoid: Monoid, values: Sequence[Node], over: Sequence[Axis]) -> list[Node]:
    if not over:
        return list(values)
    args = (*values, *(axis.extent for axis in over))
    node = Fold(values[0].dtype, args, monoid, tuple(values), tuple(over))
    return [project(node, position) for position in range(len(values))]


EMPTY_MONOID = Monoid("nothing", (), (), (), ())  # for a loop that reduces nothing


def monoid_parameters(types: Sequence[DType]) -> tuple[tuple[Var, ...], tuple[Var, ...]]:
    earlier, later = (tuple(Var(dtype, (), name) for dtype in types) for name in ("a", "b"))
    return earlier, later


def reduction_monoid(reduction: str, dtype: DType, start: Node | None = None) -> Monoid:
    """From a row of `REDUCTIONS`. `start` replaces its identity."""
    earlier, later = monoid_parameters([dtype])
    # An extreme tests its first operand for NaN. A test of the total would delay each next step.
    operands = (*later, *earlier) if reduction in ("max", "min") else (*earlier, *later)
    combined = apply(REDUCTIONS[reduction].combiner, dtype, *operands)
    identity = start or const(functions.identity(reduction, dtype), dtype)
    is_float_sum = reduction == "sum" and dtype.is_float
    return Monoid(reduction, (identity,), earlier, later, (combined,), is_float_sum=is_float_sum)


def arg_reduction_monoid(reduction: str, dtype: DType) -> Monoid:
    """Combines (value, position) pairs. The lower position wins a tie, and -1 is the highest."""
    earlier, later = monoid_parameters([dtype, dtypes.index])
    (a, at), (b, bt) = earlier, later
    if (comparison := REDUCTIONS[reduction].comparison) is None:
        raise CompileError(f"the reduction `{reduction}` picks no element, so it has no position")
    better = _predicate(comparison, b, a)
    tied = _predicate("eq", a, b)
    if dtype.is_float:
        a_is_nan, b_is_nan = _predicate("ne", a, a), _predicate("ne", b, b)
        better = _predicate("or", better, _predicate("and", b_is_nan, _predicate("not", a_is_nan)))
        tied = _predicate("or", tied, _predicate("and", a_is_nan, b_is_nan))
    wins = _predicate("or", better, _predicate("and", tied, _predicate("in_range", bt, at)))
    identity = const(functions.identity(reduction, dtype), dtype), const(-1)
    combined = where(wins, b, a), where(wins, bt, at)
    return Monoid(f"arg{reduction}", identity, earlier, later, combined)


def custom_monoid(earlier: Sequence[Var], later: Sequence[Var], combined: Sequence[Node]) -> Monoid:
    """A user's function has no known identity, so a last component says if there is a value."""
    (has_a,), (has_b,) = monoid_parameters([dtypes.bool])
    values = [
        where(has_a, where(has_b, both, a), b)
        for a, b, both in zip(earlier, later, combined, strict=True)
    ]
    identity = tuple(zero(var.dtype) for var in (*earlier, has_a))
    results = (*values, _predicate("or", has_a, has_b))
    return Monoid("custom", identity, (*earlier, has_a), (*later, has_b), results, commutes=False)


def _predicate(name: str, *args: Node) -> Node:
    return apply(name, dtypes.bool, *args)


def product_monoid(parts: Sequence[Monoid]) -> Monoid:
    """Several reductions side by side."""
    return Monoid(
        name=", ".join(part.name for part in parts),
        identity=tuple(x for part in parts for x in part.identity),
        earlier=tuple(x for part in parts for x in part.earlier),
        later=tuple(x for part in parts for x in part.later),
        combined=tuple(x for part in parts for x in part.combined),
        is_float_sum=any(part.is_float_sum for part in parts),
    )


def walk(
    roots: Iterable[Node], children: Callable[[Node], Sequence[Node]] = lambda node: node.args
) -> Iterator[Node]:
    """Each node once, after its children. Not recursive: a chain can be thousands long."""
    seen: set[Node] = set()
    stack: list[tuple[Node | None, Iterator[Node]]] = [(None, iter(roots))]
    while stack:
        parent, pending = stack[-1]
        for node in pending:
            if node not in seen:
                seen.add(node)
                stack.append((node, iter(children(node))))
                break
        else:
            stack.pop()
            if parent is not None:
                yield parent
