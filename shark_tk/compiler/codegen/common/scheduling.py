"""The queries and decisions that both back ends' schedules share. Nothing here emits MLIR."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import NamedTuple, TypeAlias, TypeVar

from shark_tk.compiler.loop_ir import indices, nodes
from shark_tk.compiler.loop_ir import statements as st
from shark_tk.compiler.loop_ir.nodes import Axis, Element, Fold, InlineScan, Monoid, Node, Slot
from shark_tk.compiler.loop_ir.storage import first_fit
from shark_tk.ir.functions import FUNCTIONS

# A statement that contains no others. Each back end emits these in its own way.
Leaf: TypeAlias = st.Nest | st.Contraction

_NodeT = TypeVar("_NodeT", bound=Node)

_SUM_BLOCK = 128  # the terms that one accumulator takes


# Queries of the loop IR.


def leaves_of(loop_ir: st.LoopProgram) -> list[Leaf]:
    return [x for x in st.flattened(loop_ir.body) if isinstance(x, Leaf)]


def find(node_type: type[_NodeT], roots: Iterable[Node]) -> list[_NodeT]:
    """The nodes of one type in some expressions."""
    return [node for node in nodes.walk(roots) if isinstance(node, node_type)]


def elements_read(roots: Iterable[Node]) -> list[Element]:
    return [read.element for read in find(nodes.Read, roots)]


def elements_written(leaf: Leaf) -> list[Element]:
    return [target for target in leaf.targets() if isinstance(target, Element)]


def scans_along(axis: Axis, roots: Iterable[Node]) -> list[InlineScan]:
    return [scan for scan in find(InlineScan, roots) if scan.axis is axis]


def has_inner_loop(roots: Iterable[Node]) -> bool:
    return any(isinstance(node, Fold | InlineScan) for node in nodes.walk(roots))


def monoid_of(nest: st.Nest) -> Monoid:
    """The monoids of a nest's reductions, side by side."""
    return nodes.product_monoid([x.monoid for x in nest.steps if isinstance(x, st.Reduction)])


def weight_of(node: Node) -> int:
    """A rough count of a node's instructions."""
    row = FUNCTIONS.get(node.name) if isinstance(node, nodes.Apply) else None
    return row.cost if row and not indices.power_of_two_divisor(node) else 1


def arithmetic_weight(parts: Iterable[Node]) -> int:
    """The weight of the arithmetic among these nodes that cannot be hoisted out of their nest."""
    return sum(weight_of(node) for node in parts if isinstance(node, nodes.Apply) and node.axes)


# Loops.


def loop_order(
    axes: Sequence[Axis], roots: Sequence[Node], depth: Callable[[Axis], int]
) -> list[Axis]:
    """Orders a nest's loops, outermost first.

    The axes that inner folds depend on go outside, so that those folds can be hoisted. A scan's
    axis goes innermost. Among the rest, an axis of greater `depth` goes further in.
    """
    folds, streamed = find(Fold, roots), {scan.axis for scan in find(InlineScan, roots)}
    return sorted(
        axes, key=lambda x: (x in streamed, -sum(x in fold.axes for fold in folds), depth(x))
    )


class LoopRange(NamedTuple):
    """The values of a loop's counter."""

    start: Node
    stop: Node
    step: int
    sum_block: int = 0  # the counter's span for each partial sum, or 0 for a single sum

    def is_known_at_most(self, length: int) -> bool:
        known = nodes.static_value(indices.sub(self.stop, self.start))
        return known is not None and known <= length

    def blocked_for(self, monoid: Monoid) -> LoopRange:
        """A long float sum is split into blocks, which keeps it accurate."""
        block = self.step * _SUM_BLOCK
        is_long_sum = monoid.is_float_sum and not self.is_known_at_most(2 * block)
        return self._replace(sum_block=block) if is_long_sum else self


class LoopVersion(NamedTuple):
    """A second copy of a loop, without some guards. It runs if `condition` holds."""

    condition: Node
    proved: frozenset[Node]


# Tiles in memory.


def tile_strides(slot: Slot, is_column_major: bool, pitch: Callable[[int], int]) -> list[int]:
    """Only a matrix can be column-major. `pitch` pads the length of the contiguous dim."""
    order = [dim for dim, size in enumerate(slot.capacity) if size != 1]
    strides, stride = [0] * len(slot.capacity), 1
    for count, dim in enumerate(order if is_column_major and len(order) == 2 else order[::-1]):
        strides[dim] = pitch(stride) if count == 1 else stride
        stride = strides[dim] * slot.capacity[dim]
    return strides


def place_tiles(
    spans: Mapping[Slot, range], size: Callable[[Slot], int], arena: Callable[[Slot], object]
) -> Iterator[tuple[Slot, range]]:
    """Places each tile by first fit, among those of its arena whose lifetimes overlap its own."""
    live: dict[Slot, range] = {}
    for slot, span in spans.items():
        live = {other: place for other, place in live.items() if spans[other].stop > span.start}
        live[slot] = first_fit(size(slot), [live[x] for x in live if arena(x) is arena(slot)])
        yield slot, live[slot]
