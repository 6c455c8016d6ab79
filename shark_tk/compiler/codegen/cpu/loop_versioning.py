"""Loop versioning: takes the bounds checks out of a scalar loop, behind one test before it."""

from __future__ import annotations

from shark_tk.compiler.analysis.uniformity import MAX_STEP
from shark_tk.compiler.codegen.common.scheduling import (
    LoopVersion,
    elements_read,
    elements_written,
)
from shark_tk.compiler.loop_ir import indices, nodes
from shark_tk.compiler.loop_ir import statements as st
from shark_tk.compiler.loop_ir.nodes import Apply, Node, Read

_LONGEST = 1 << 40  # an index that is in range at both ends of a loop this long has not wrapped


def version_loops(loop_ir: st.LoopProgram) -> dict[st.ForLoop, LoopVersion]:
    loops = (x for x in st.flattened(loop_ir.body) if isinstance(x, st.ForLoop))
    return {loop: version for loop in loops if (version := _version(loop))}


def _version(loop: st.ForLoop) -> LoopVersion | None:
    """The checks in a branch stay, since it may be there to avoid an edge."""
    inside, (start, stop, _) = list(st.flattened(loop.body)), loop.bounds
    step = nodes.static_value(loop.bounds[2])
    if not step or abs(step) > MAX_STEP:
        return None
    if not all(isinstance(x, st.Branch) or (isinstance(x, st.Nest) and not x.axes) for x in inside):
        return None
    changing = {x for statement in (loop, *inside) for x in statement.targets()} | {loop.counter}

    def is_invariant(*roots: Node) -> bool:
        return not any(x in changing or isinstance(x, Read) or x.axes for x in nodes.walk(roots))

    span = indices.sub(indices.mul(indices.sub(stop, start), 1 if step > 0 else -1), 1)
    last = indices.add(start, indices.mul(indices.divide(span, abs(step))[0], step))
    nests = [x for x in loop.body if isinstance(x, st.Nest)]
    elements = [x for nest in nests for x in elements_read(nest.roots()) + elements_written(nest)]
    proved, tests = [], [indices.in_range(span, nodes.const(_LONGEST))]
    for guard in dict.fromkeys(guard for element in elements for guard in element.guards):
        if isinstance(guard, Apply) and guard.name == "in_range":
            index, size = guard.args
            factor = indices.terms(index)[0].get(loop.counter, 0)
            rest = indices.weighted_sum([(index, 1), (loop.counter, -factor)])
            if abs(factor) <= MAX_STEP and is_invariant(rest, size):
                proved.append(guard)
                ends = (indices.add(rest, indices.mul(x, factor)) for x in (start, last))
                tests += [indices.in_range(end, size) for end in ends]
    condition = indices.all_of(dict.fromkeys(tests))
    return LoopVersion(condition, frozenset(proved)) if proved else None
