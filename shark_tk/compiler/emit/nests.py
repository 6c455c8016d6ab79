"""What every back end needs inside a loop nest: the axes that are bound, and running totals."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Iterable, Iterator, Sequence

from shark_tk.compiler.emit import control
from shark_tk.compiler.emit.evaluator import Evaluator
from shark_tk.compiler.emit.numbers import Num, lesser
from shark_tk.compiler.plan import indices, nodes
from shark_tk.compiler.plan.nodes import Axis, Cached, Monoid, Node

_SUM_BLOCK = 128  # terms that one accumulator takes, so that long float sums stay accurate


class NestEvaluator(Evaluator):
    def __init__(self) -> None:
        super().__init__()
        self.bound: list[Axis] = []
        self.assumed: frozenset[Node] = frozenset()  # guards that are known to hold here
        self.components: dict[Node, list[Num]] = {}  # of each fold and scan

    @contextlib.contextmanager
    def assuming(self, guards: Iterable[Node]) -> Iterator[None]:
        outer, self.assumed = self.assumed, self.assumed.union(guards)
        yield
        self.assumed = outer

    def hoist(self, roots: Sequence[Node]) -> None:
        """Emit, ahead of a loop, all that does not depend on it."""
        bound = frozenset(self.bound)

        def is_ready(node: Node) -> bool:
            return node.axes <= bound

        def children(node: Node) -> Sequence[Node]:
            if is_ready(node):
                return ()
            return (node.args[0], node.args[2]) if isinstance(node, Cached) else node.args

        self.values(filter(is_ready, nodes.walk(roots, children)))

    def identity(self, monoid: Monoid, width: int) -> list[Num]:
        return [value.broadcast(width) for value in self.values(monoid.identity)]

    def accumulate(
        self,
        bounds: tuple[Node, Node, int],
        monoid: Monoid,
        total: list[Num],
        body: Callable[[Num], list[Num]],
        *,
        is_short: bool = False,
    ) -> list[Num]:
        start, stop, step = bounds
        length, block = nodes.static_value(indices.sub(stop, start)), step * _SUM_BLOCK
        if length is not None and length <= 0:
            return total
        first, last = self.values((start, stop))

        def add(counter: Num, so_far: list[Num]) -> list[Num]:
            with self.scope():
                return self.combine(monoid, so_far, body(counter))

        def add_block(counter: Num, so_far: list[Num]) -> list[Num]:
            with self.scope():
                end = counter + lesser(last - counter, block)
                part = control.loop(counter, end, step, self.identity(monoid, total[0].lanes), add)
                return self.combine(monoid, so_far, part)

        if is_short or not monoid.rounds or (length is not None and length <= 2 * block):
            return control.loop(first, last, step, total, add)
        return control.loop(first, last, block, total, add_block)
