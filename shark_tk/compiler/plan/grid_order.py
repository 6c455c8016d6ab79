"""The order in which the programs of a flattened grid are numbered."""

from __future__ import annotations

from shark_tk.compiler.plan import nodes
from shark_tk.compiler.plan.nodes import Array, Element, Node
from shark_tk.compiler.plan.statements import Plan, flattened


def fastest_first(plan: Plan) -> list[int]:
    """The grid's axes, so that consecutive programs write neighbouring memory."""
    dims: dict[Node, int] = {}
    for statement in flattened(plan.body):
        for target in statement.targets():
            if isinstance(target, Element) and isinstance(target.memory, Array):
                for from_last, index in enumerate(reversed(target.indices)):
                    for node in nodes.walk([index]):
                        dims.setdefault(node, from_last)
    ids = plan.program_ids
    return sorted(range(len(ids)), key=lambda axis: dims.get(ids[axis], -1))
