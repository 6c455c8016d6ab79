"""Loop fusion: joins nests over the same axes, so that they share one pass over their inputs."""

from __future__ import annotations

from collections.abc import Iterable

from shark_tk.compiler.loop_ir import statements as st
from shark_tk.compiler.loop_ir.nodes import Axis, Element, Read, Slot
from shark_tk.compiler.loop_ir.statements import MemoryEffects, Nest, Statement

_LOOK_BACK = 12  # how many earlier statements are tried, which keeps the pass linear
_MAX_NODES = 200  # beyond this, a fused body would spill registers


def fuse_nests(loop_ir: st.LoopProgram, *, only_independent: bool = False) -> None:
    """Fuse in place. With `only_independent`, no step of a nest depends on another of its steps."""
    _fuse_block(loop_ir.body, only_independent)


def _fuse_block(block: list[Statement], only_independent: bool) -> None:
    kept: list[tuple[Statement, MemoryEffects]] = []
    for statement in block:
        for nested in statement.blocks():
            _fuse_block(nested, only_independent)
        effects = st.effects_of(statement)
        if _is_copy_to_itself(statement):
            continue
        if not _fuse_into_earlier(kept, statement, effects, only_independent):
            kept.append((statement, effects))
    block[:] = [statement for statement, _ in kept]


def _is_copy_to_itself(statement: Statement) -> bool:
    """What is left of a copy whose two slots came to share storage."""
    match statement:
        case Nest(steps=[st.Assign(Element() as target, Read(element=source), None)]):
            is_same = target.memory.storage is source.memory.storage
            return is_same and target.indices == source.indices and not source.guards
    return False


def _fuse_into_earlier(
    kept: list[tuple[Statement, MemoryEffects]],
    nest: Statement,
    effects: MemoryEffects,
    only_independent: bool,
) -> bool:
    """Moves the nest's steps into an earlier one, if nothing between them depends on it."""
    if not isinstance(nest, Nest) or not nest.axes or (only_independent and nest.is_atomic):
        return False
    for position in reversed(range(max(0, len(kept) - _LOOK_BACK), len(kept))):
        host, theirs = kept[position]
        if only_independent and _conflicts(theirs, effects):
            return False
        if isinstance(host, Nest) and _can_fuse(host, theirs, nest, effects):
            host.steps += nest.steps
            host.reduced = host.reduced or nest.reduced
            kept[position] = host, st.effects_of(host)
            return True
        if _conflicts(theirs, effects):
            return False
    return False


def _conflicts(a: MemoryEffects, b: MemoryEffects) -> set[object]:
    """What one writes and the other touches."""
    touched_by_b = b.reads.keys() | b.writes.keys()
    return (a.writes.keys() & touched_by_b) | (b.writes.keys() & a.reads.keys())


def _can_fuse(first: Nest, a: MemoryEffects, second: Nest, b: MemoryEffects) -> bool:
    if first.axes != second.axes or first.is_atomic != second.is_atomic or a.has_scan or b.has_scan:
        return False
    reductions = {x.reduced for x in (first, second) if _reduces(x)}
    if len(reductions) > 1 or () in reductions or a.node_count + b.node_count > _MAX_NODES:
        return False
    if not _have_a_common_element(first.axes, a, b) and not _are_siblings(first, a, second, b):
        return False  # there is nothing to gain, and each may prefer its own vector axis
    # They may share only tiles that both touch once, at the element of the present iteration.
    for memory in _conflicts(a, b):
        if not isinstance(memory, Slot):
            return False
        tables = a.reads, a.writes, b.reads, b.writes
        used = set().union(*(table.get(memory, ()) for table in tables))
        if len(used) > 1 or not set(used.pop() or ()).issuperset(first.axes):
            return False
    return True


def _are_siblings(first: Nest, a: MemoryEffects, second: Nest, b: MemoryEffects) -> bool:
    """Whether both reduce with one shared operand and read alike, as in `x @ A` and `x @ B`."""
    if not (_reduces(first) and _reduces(second) and _have_a_common_element(first.reduced, a, b)):
        return False
    return _access_patterns(a) == _access_patterns(b)


def _access_patterns(effects: MemoryEffects) -> set[tuple[frozenset[Axis], ...]]:
    points = (point for used in effects.reads.values() for point in used if point)
    return {tuple(index.axes for index in point) for point in points}


def _have_a_common_element(axes: Iterable[Axis], a: MemoryEffects, b: MemoryEffects) -> bool:
    """Whether `b` reads an element that `a` touches, at indices that use all these axes."""
    for memory, used in (*a.reads.items(), *a.writes.items()):
        for point in used.intersection(b.reads.get(memory, ())):
            if point and frozenset(axes) <= frozenset().union(*(x.axes for x in point)):
                return True
    return False


def _reduces(nest: Nest) -> bool:
    return any(isinstance(step, st.Reduction) for step in nest.steps)
