"""Lets slots share scratch: by liveness, and by updating a tile in place."""

from __future__ import annotations

import dataclasses
import itertools
from collections.abc import Callable, Iterable, Sequence

from shark_tk.compiler.loop_ir import statements as st
from shark_tk.compiler.loop_ir.nodes import Element, Read, Slot

EffectsQuery = Callable[[st.Statement], st.MemoryEffects]


def lifetimes(loop_ir: st.LoopProgram) -> dict[Slot, range]:
    """The numbers of the statements during which each slot holds a value, in order of first use."""
    spans: dict[Slot, range] = {}
    numbers = itertools.count()

    def visit(block: Sequence[st.Statement]) -> None:
        for statement in block:
            number = next(numbers)
            if not statement.blocks():
                effects = st.effects_of(statement)
                for slot in (*effects.writes, *effects.reads):
                    if isinstance(slot, Slot):
                        first = spans[slot].start if slot in spans else number
                        spans[slot] = range(first, number + 1)
            for nested in statement.blocks():
                visit(nested)
            if isinstance(statement, st.LoopStatement):  # what enters a loop must survive it
                end = next(numbers)
                for slot, span in spans.items():
                    if span.start < number < span.stop:
                        spans[slot] = range(span.start, end)

    visit(loop_ir.body)
    return spans


def first_fit(size: int, taken: Iterable[range]) -> range:
    """The lowest place of this size that is clear of those taken."""
    start = 0
    for place in sorted(taken, key=lambda place: place.start):
        if start + size > place.start:
            start = max(start, place.stop)
    return range(start, start + size)


def coalesce(
    block: Sequence[st.Statement], source: Slot, target: Slot, effects_of: EffectsQuery
) -> bool:
    """Make `source` an alias of `target` if that is safe, which saves a copy after the block.

    `effects_of` is a cache, for the calls on one block to share.
    """

    def written_after(statements: Sequence[st.Statement], is_written: bool) -> bool | None:
        """Whether the source is written by the end. None if the target is read after that."""
        for statement in statements:
            if isinstance(statement, st.Branch):
                arms = [written_after(arm, is_written) for arm in statement.arms]
                if None in arms:
                    return None
                is_written = any(arms)
                continue
            effects = effects_of(statement)
            reads, writes = effects.reads.get(target), effects.writes.get(source)
            # One statement may read the old and write the new, but only element by element.
            is_in_place = reads == writes and _is_elementwise(statement)
            if reads and (is_written or (writes and not is_in_place)):
                return None
            is_written |= bool(writes)
        return is_written

    if source.alias_of or written_after(block, False) is None:
        return False
    source.alias_of = target
    return True


def coalesce_branch_results(loop_ir: st.LoopProgram) -> None:
    """Lets a branch update a tile in place, if one arm only passes that tile on.

    The arm's copy is then from a slot to itself, which fusion removes.
    """
    nested = (x for statement in st.flattened(loop_ir.body) for x in statement.blocks())
    for block in (loop_ir.body, *nested):
        for position, branch in enumerate(block):
            if isinstance(branch, st.Branch):
                for copy in itertools.chain(*branch.arms):
                    _coalesce_copy(loop_ir, block[:position], branch, copy, block[position + 1 :])


def _coalesce_copy(
    loop_ir: st.LoopProgram,
    before: Sequence[st.Statement],
    branch: st.Branch,
    copy: st.Statement,
    after: Sequence[st.Statement],
) -> None:
    """The old tile must die in the branch, and the new one start there, in every iteration."""
    match copy:
        case st.Nest(steps=[st.Assign(Element(Slot()) as target, Read(element=source), None)]):
            new, old = target.memory.storage, source.memory.storage
        case _:
            return
    if not (isinstance(new, Slot) and isinstance(old, Slot)) or source.guards or target.guards:
        return
    if (target.indices, new.extents, new.capacity) != (source.indices, old.extents, old.capacity):
        return
    users = st.users_of(loop_ir.body)
    spans = (old, [*before, branch]), (new, [branch, *after])
    (earlier,) = (arm[: arm.index(copy)] for arm in branch.arms if copy in arm)
    if old in st.effects_of(branch).writes or new in st.effects_of(*earlier).writes:
        return
    if all(set(users[slot]) <= set(st.flattened(span)) for slot, span in spans):
        first, second = ([x for x in arm if x is not copy] for arm in branch.arms)
        coalesce([dataclasses.replace(branch, arms=(first, second))], new, old, st.effects_of)


def _is_elementwise(statement: st.Statement) -> bool:
    """Whether it has one target, and visits each element of that once."""
    is_several = isinstance(statement, st.LoopStatement) or len(statement.targets()) > 1
    return not (is_several or (isinstance(statement, st.Nest) and statement.reduced))
