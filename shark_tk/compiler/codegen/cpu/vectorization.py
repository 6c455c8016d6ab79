"""The vectoriser's cost model: which axis runs along the lanes, how many, and the unrolling."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from typing import NamedTuple

from shark_tk.compiler.analysis.lane_costs import SHORT_AXIS
from shark_tk.compiler.codegen.common import scheduling
from shark_tk.compiler.codegen.common.scheduling import elements_read, elements_written, find
from shark_tk.compiler.loop_ir import indices, nodes
from shark_tk.compiler.loop_ir.nodes import Apply, Axis, Element, Fold, Node, Read
from shark_tk.compiler.loop_ir.statements import Assign, Nest
from shark_tk.ir import dtypes
from shark_tk.targets.cpu import CpuTarget

# Costs and weights are rough counts of instructions.
_ASSUMED_EXTENT = 256  # of an axis whose extent is known only at run time
_SHORT_EXTENT = 3
_SHORT_FORM_WEIGHT = 40  # a heavier nest is not compiled twice
_LIGHT_WEIGHT = 16  # a body this light may be repeated for each row of a micro-tile
_GATHER_COST = 1.5  # per lane
_ACROSS_LANES_COST = 16  # to combine the lanes of one vector
# The unroll factor for a body of up to each weight. Unrolling hides latency in a light body. A
# heavy one has enough to overlap already. A heavier one than these gets no main loop, so that it is
# emitted only once, which bounds the compile time.
_UNROLL_BY_WEIGHT = ((64, 4), (160, 2), (600, 1))


class VectorAxis(NamedTuple):
    cost: float
    axis: Axis | None  # None for scalar loops


class ShortForm(NamedTuple):
    extent: Node
    limit: int  # the form suits an extent under this
    axis: Axis | None


class Transposition(NamedTuple):
    write_axis: Axis  # the store is contiguous along this axis
    read_axis: Axis  # and the `reads` along this one
    reads: Sequence[Node]  # reads, and words that are packed from reads


def stride_along(address: Node, axis: Axis) -> int | None:
    """How far an address moves for each step of an axis, or None if that is not a constant.

    Along an axis of words, it is the step from one of their parts to the next.
    """
    if not (parts := indices.split_off(address, axis)):
        return None
    if part := part_axis(address, axis):
        stride = stride_along(address, part)
        return stride if stride and stride * _extent(part) == parts[0] else None
    return parts[0]


def is_affine_in(node: Node, axis: Axis) -> bool:
    """Whether each step of the axis moves an address by one amount, which need not be constant."""
    moving = [x for x in node.args if axis in x.axes]
    is_scaled = isinstance(node, Apply) and node.name == "mul" and len(moving) == 1
    is_linear = node is axis or is_scaled or isinstance(node, nodes.Linear)
    return is_linear and all(is_affine_in(x, axis) for x in moving)


def part_axis(node: Node, word: Axis) -> nodes.PartAxis | None:
    """The axis over the parts of a word, if the node depends on one."""
    return next((x for x in node.axes if isinstance(x, nodes.PartAxis) and x.word is word), None)


class Repetition(NamedTuple):
    """An index that is `rest + quotient`, and so moves on by one in every `times` steps."""

    quotient: Node
    times: int
    rest: Node


def divisor_along(node: Node, axis: Axis) -> int | None:
    """For a division or remainder, its divisor if the axis's steps fall into whole groups of it."""
    if not (divisor := indices.power_of_two_divisor(node)):
        return None
    factors, offset = indices.terms(node.args[0])
    is_grouped = factors.pop(axis, 0) == 1 and not any(axis in term.axes for term in factors)
    return (
        divisor
        if is_grouped and not any(x % divisor for x in (offset, *factors.values()))
        else None
    )


def repetition_along(index: Node, axis: Axis) -> Repetition | None:
    """Recognises an index such as `i // 2`, with which packed values and their scales are read."""
    for term, factor in indices.terms(index)[0].items():
        if (times := divisor_along(term, axis)) and factor == 1 and isinstance(term, Apply):
            rest = indices.sub(index, term)
            is_found = term.name == "floordiv" and axis not in rest.axes
            return Repetition(term, times, rest) if is_found else None
    return None


class Vectorizer:
    """Compares ways to vectorise a nest, given where its elements lie."""

    def __init__(
        self, target: CpuTarget, address: Callable[[Element], Node], short: Node | None = None
    ) -> None:
        """`short` is a run-time extent that is taken to be short. Others are taken to be long."""
        self._target, self._address, self._short = target, address, short
        self._vector_bytes = target.vector_bytes
        self.lanes = target.vector_bytes // 4  # costs are estimated for 32-bit elements
        self._folds: dict[Fold, VectorAxis] = {}

    def for_nest(self, nest: Nest) -> VectorAxis:
        targets = elements_written(nest)
        candidates = () if nest.is_atomic else nest.axes  # no CPU has vector atomics
        return self._best(candidates, nest.roots(), targets, nest.reduced, frozenset(nest.axes))

    def for_fold(self, fold: Fold) -> VectorAxis:
        if fold not in self._folds:
            candidates = fold.over if fold.monoid.commutes else ()
            every = fold.axes | frozenset(fold.over)
            self._folds[fold] = self._best(candidates, fold.values, [], fold.over, every)
        return self._folds[fold]

    def lanes_along(self, axis: Axis, roots: Sequence[Node], written: Sequence[Element]) -> int:
        """The lanes that fill one register with the widest data, or two if that has 64 bits."""
        sizes = [x.dtype.itemsize for x in nodes.walk(roots) if axis in x.axes and _is_data(x)]
        sizes += [element.memory.dtype.itemsize for element in written]
        lanes = self._vector_bytes // min(max(sizes, default=4), 4)
        known = nodes.static_value(axis.extent)
        return lanes if known is None else min(lanes, 1 << max(known - 1, 1).bit_length())

    def transposition(self, nest: Nest) -> Transposition | None:
        """Recognises a light nest that reads columns and writes rows, in whole micro-tiles."""
        step, *others = nest.steps
        sizes = [nodes.static_value(axis.extent) for axis in nest.axes]
        if others or len(sizes) != 2 or any(not size or size % self.lanes for size in sizes):
            return None
        if not isinstance(step, Assign) or not isinstance(step.target, Element) or step.atomically:
            return None
        if not self.is_light(*nest.roots()):
            return None
        parts = nodes.walk(nest.roots(), lambda x: () if isinstance(x, nodes.Pack) else x.args)
        every_read = [x for x in parts if isinstance(x, Read | nodes.Pack)]
        for along, across in (nest.axes, nest.axes[::-1]):
            reads = [x for x in every_read if not self.needs_no_gather(x, along)]
            if reads and stride_along(self._address(step.target), along) == 1:
                addresses = map(self._address, elements_read(reads))
                is_across = all(stride_along(address, across) == 1 for address in addresses)
                return Transposition(along, across, reads) if is_across else None
        return None

    def is_light(self, *roots: Node) -> bool:
        """Whether the code is short and straight enough to be repeated many times."""
        weight = scheduling.arithmetic_weight(filter(_is_arithmetic, nodes.walk(roots)))
        has_control_flow = scheduling.has_inner_loop(roots) or find(nodes.ReadOrRecompute, roots)
        return weight <= _LIGHT_WEIGHT and not has_control_flow

    def short_form(self, nest: Nest) -> ShortForm | None:
        """Another way to run a light nest, for when the axis that it vectorises proves short.

        A sparse row then runs as scalars, and points with a few coordinates run side by side.
        """
        roots, chosen = nest.roots(), self.for_nest(nest).axis
        weight = scheduling.arithmetic_weight(filter(_is_arithmetic, nodes.walk(roots)))
        own = [self.for_fold(x).axis for x in find(Fold, roots) if chosen not in x.axes]
        axis = next((x for x in (*own, chosen) if x and _has_run_time_extent(x)), None)
        if axis is None or weight > _SHORT_FORM_WEIGHT:
            return None
        addresses = map(self._address, elements_read(roots))
        if nest.axes == (axis,) and any(read.axes for read in find(Read, addresses)):
            return ShortForm(axis.extent, 2 * self.lanes, None)
        other = Vectorizer(self._target, self._address, axis.extent).for_nest(nest).axis
        is_other = other and other is not chosen and other.extent is not axis.extent
        return ShortForm(axis.extent, self.lanes // 2 + 1, other) if is_other else None

    def needs_wide_totals(self, varying: Sequence[Node]) -> bool:
        """Whether each register of an unrolled body is to have a total of its own.

        A heavy body hides the latency of a single total, and on AVX2 has no registers for more. A
        product is fused only with its own total.
        """
        has_terms = any(isinstance(x, Apply) and x.name == "term" for x in varying)
        return has_terms or is_light_body(varying) or not self._target.has_only_avx2

    def needs_no_gather(self, value: Node, axis: Axis) -> bool:
        return all(self._is_contiguous(element, axis) for element in elements_read([value]))

    def cost(self, nest: Nest) -> float:
        """The cost of the best way to run a nest."""
        if found := self.transposition(nest):
            shuffles = len(found.reads) * math.log2(self.lanes)
            return (3 + shuffles) * self._executions(frozenset(nest.axes), found.write_axis)
        return self.for_nest(nest).cost

    def _is_contiguous(self, element: Element, axis: Axis) -> bool:
        address = self._address(element)
        is_repeated = repetition_along(address, part_axis(address, axis) or axis)
        return bool(is_repeated) or stride_along(address, axis) in (-1, 0, 1)

    def _best(
        self,
        candidates: Sequence[Axis],
        roots: Sequence[Node],
        targets: Sequence[Element],
        reduced: Sequence[Axis],
        every: frozenset[Axis],
    ) -> VectorAxis:
        # Lanes run in lockstep, so the length of an inner loop must not vary along them.
        barred = {x for fold in find(Fold, roots) for inner in fold.over for x in inner.extent.axes}
        choices = []
        for axis in (*reversed([x for x in candidates if x not in barred]), None):
            cost = self._cost(roots, axis) + self._executions(every, axis)
            cost += sum(self._access_cost(target, axis) for target in targets)
            if axis in reduced:
                cost += _ACROSS_LANES_COST * self._executions(every - set(reduced), None)
            choices.append(VectorAxis(cost, axis))
        return min(choices, key=lambda choice: choice.cost)

    def _cost(self, roots: Sequence[Node], axis: Axis | None) -> float:
        def is_own_loop(node: Node) -> bool:
            return isinstance(node, Fold) and axis not in node.axes

        total = 0.0
        for node in nodes.walk(roots, lambda node: () if is_own_loop(node) else node.args):
            if isinstance(node, Fold) and is_own_loop(node):
                total += self.for_fold(node).cost
            elif isinstance(node, Read):
                total += self._access_cost(node.element, axis)
            elif isinstance(node, nodes.InlineScan):
                steps = 2 * math.log2(self.lanes) if node.axis is axis else 1
                total += steps * self._executions(node.axes, axis)
            elif _is_arithmetic(node):
                total += scheduling.weight_of(node) * self._executions(node.axes, axis)
        return total

    def _access_cost(self, element: Element, axis: Axis | None) -> float:
        address = self._address(element)
        count = self._executions(address.axes, axis)
        if axis is None or self._is_contiguous(element, axis):
            return count
        if 1 < (stride := stride_along(address, axis) or 0) <= SHORT_AXIS:
            return count * 2 * stride  # it loads that many vectors, and shuffles them
        return count * _GATHER_COST * min(self.lanes, self._extent(axis))

    def _executions(self, axes: frozenset[Axis], vector: Axis | None) -> float:
        """How often code that depends on these axes runs."""
        steps = (self._extent(x) / (self.lanes if x is vector else 1) for x in axes)
        return math.prod(map(math.ceil, steps))

    def _extent(self, axis: Axis) -> int:
        return _SHORT_EXTENT if axis.extent is self._short else _extent(axis)


def main_loop_body(axis: Axis, roots: Sequence[Node]) -> tuple[list[Node], list[Node]]:
    """The nodes that vary in a vector loop's main loop, and the conditions that it should assume.

    A tile that may not fit in scratch comes with the code to recompute it. If that code is long,
    the main loop assumes that the tile fits, and only the remainder loop has the code.
    """
    varying = [node for node in nodes.walk(roots) if axis in node.axes]
    if _weight(varying) <= _UNROLL_BY_WEIGHT[0][0]:
        return varying, []
    parts = nodes.walk(roots, _without_recomputation)
    varying = [node for node in parts if axis in node.axes]
    return varying, [node.fits for node in varying if isinstance(node, nodes.ReadOrRecompute)]


def _without_recomputation(node: Node) -> Sequence[Node]:
    return (node.fits, node.stored) if isinstance(node, nodes.ReadOrRecompute) else node.args


def unroll_factor(varying: Sequence[Node], lanes: int, axis: Axis) -> int:
    """How many vectors the main loop takes at once, or 0 for no main loop."""
    weight = _weight(varying)
    factor = next((factor for limit, factor in _UNROLL_BY_WEIGHT if weight <= limit), 0)
    wide = (x for x in varying if _is_data(x) and x.dtype.itemsize == 8)
    if factor > 1 and any(x.dtype is not dtypes.index for x in wide):
        factor //= 2
    known = nodes.static_value(axis.extent)
    while factor and known is not None and known < lanes * factor:
        factor //= 2
    return factor


def is_light_body(varying: Sequence[Node]) -> bool:
    return _weight(varying) <= _LIGHT_WEIGHT


def _weight(varying: Sequence[Node]) -> int:
    return sum(map(scheduling.weight_of, filter(_is_data, varying)))


def _is_arithmetic(node: Node) -> bool:
    """Bounds checks do not count, since the main loop drops them."""
    return isinstance(node, Apply) and node.name != "in_range"


def _is_data(node: Node) -> bool:
    return isinstance(node, Read | nodes.Projection | nodes.Pack) or _is_arithmetic(node)


def _has_run_time_extent(axis: Axis) -> bool:
    return nodes.static_value(axis.extent) is None and not axis.extent.axes


def _extent(axis: Axis) -> int:
    known = nodes.static_value(axis.extent)
    return _ASSUMED_EXTENT if known is None else known
