"""Unrolls short trailing axes, as in N x 3 points, so that vectors run along the long axis.

The copies then share their loads, and nests that differed only in such an axis can be fused.
"""

from __future__ import annotations

import dataclasses
from collections.abc import Iterable, Mapping, Sequence
from typing import TypeAlias

from shark_tk.compiler.analysis.lane_costs import SHORT_AXIS
from shark_tk.compiler.dump import on_line
from shark_tk.compiler.loop_ir import nodes
from shark_tk.compiler.loop_ir import statements as st
from shark_tk.compiler.loop_ir.collapsing import collapsible_axes
from shark_tk.compiler.loop_ir.nodes import ArrayBinding, Axis, Element, Fold, Monoid, Node, Read

_LONG_AXIS = 16
_MAX_NODES = 100  # in each copy

_Step: TypeAlias = st.Assign | st.Reduction


def unroll_short_axes(loop_ir: st.LoopProgram, notes: list[str]) -> None:
    """Works in place. It leaves a program with products, which recognise their operands' nests."""
    statements = list(st.flattened(loop_ir.body))
    if any(isinstance(x, st.Contraction) for x in statements):
        return
    for nest in statements:
        if isinstance(nest, st.Nest) and nest.axes and _is_plain(nest):
            st.rewrite_nodes(nest, _without_short_fold)
            targets = [x for x in nest.targets() if isinstance(x, Element)]
            axis = _short_axis(nest.axes, nest.roots(), targets)
            if axis and not collapsible_axes(nest, lambda _: True):
                _unroll(nest, axis)
                notes.append(f"nest{on_line(nest.location)}: a short axis unrolled")


def _is_plain(nest: st.Nest) -> bool:
    """Whether it is short, and no inner loop depends on the order or the place of an iteration."""
    parts = list(nodes.walk(nest.roots()))
    is_ordered = any(
        isinstance(x, nodes.InlineScan) or (isinstance(x, Fold) and _is_triangular(x))
        for x in parts
    )
    return len(parts) <= _MAX_NODES and not is_ordered and not nest.is_atomic


def _is_triangular(fold: Fold) -> bool:
    return any(axis.extent.axes for axis in fold.over)


def _short_axis(
    axes: Iterable[Axis], roots: Sequence[Node], targets: Sequence[Element] = ()
) -> Axis | None:
    """One that runs along an array's short last dim, while a long one runs along another."""
    reads = [x.element for x in nodes.walk(roots) if isinstance(x, Read)]
    for element in (*targets, *reads):
        if isinstance(element.memory, ArrayBinding) and element.indices:
            *others, last = element.indices
            lengths = [nodes.static_value(axis.extent) for index in others for axis in index.axes]
            if any(length is None or length >= _LONG_AXIS for length in lengths):
                for axis in axes:
                    if (
                        axis in last.axes
                        and 0 < (nodes.static_value(axis.extent) or 0) <= SHORT_AXIS
                    ):
                        return axis
    return None


def _positions(axis: Axis) -> list[dict[Node, Node]]:
    return [{axis: nodes.const(n)} for n in range(nodes.static_value(axis.extent) or 0)]


def _combined(monoid: Monoid, values: Sequence[Node], axis: Axis) -> tuple[Node, ...]:
    return st.combined(monoid, (st.substituted(values, at) for at in _positions(axis)))


def _without_short_fold(node: Node) -> Node:
    if isinstance(node, nodes.Projection) and isinstance(fold := node.args[0], Fold):
        axis = _short_axis(fold.over, fold.values) if len(fold.over) == 1 else None
        return _combined(fold.monoid, fold.values, axis)[node.position] if axis else node
    return node


def _unroll(nest: st.Nest, axis: Axis) -> None:
    is_reduced, steps = axis in nest.reduced, list[_Step]()
    nest.axes, nest.reduced = (
        tuple(x for x in y if x is not axis) for y in (nest.axes, nest.reduced)
    )
    for step in nest.steps:
        if is_reduced and isinstance(step, st.Reduction):
            step.values = _combined(step.monoid, step.values, axis)
            steps.append(step if nest.reduced else st.Assign(step.target, step.values[-1]))
            continue
        steps += [_step_at(step, position) for position in _positions(axis)]
    nest.steps = steps


def _step_at(step: _Step, position: Mapping[Node, Node]) -> _Step:
    copy = dataclasses.replace(step)
    st.rewrite_nodes(st.Nest(None, (), [copy]), lambda node: position.get(node, node))
    if isinstance(copy, st.Reduction):  # the monoids of one nest must not share their parameters
        old = copy.monoid
        earlier, later = nodes.monoid_parameters([x.dtype for x in old.earlier])
        renaming = zip((*old.earlier, *old.later), (*earlier, *later), strict=True)
        combined = st.substituted(old.combined, dict(renaming))
        copy.monoid = dataclasses.replace(old, earlier=earlier, later=later, combined=combined)
    return copy
