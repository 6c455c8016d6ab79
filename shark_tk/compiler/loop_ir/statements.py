"""The statements of the loop IR, and the ways to traverse, query and rewrite them."""

from __future__ import annotations

import dataclasses
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field

from shark_tk.compiler.loop_ir import indices, nodes
from shark_tk.compiler.loop_ir.nodes import ArrayBinding, Axis, Element, Memory, Node, Slot, Var
from shark_tk.errors import Location
from shark_tk.ir.core import Op, Program
from shark_tk.ir.dtypes import DType
from shark_tk.ir.symbolic import Symbol

Place = Element | Var


@dataclass(eq=False)
class Assign:
    """A step of a nest that writes one value."""

    target: Place
    value: Node
    atomically: str | None = None  # the function that combines the value with what is there
    old: Place | None = None  # where an atomic write puts what it found
    expected: Node | None = None  # what an exchange must find, if it compares

    @property
    def values(self) -> tuple[Node, ...]:
        return (self.value, self.expected) if self.expected else (self.value,)


@dataclass(eq=False)
class Reduction:
    """A step that combines `values` over the nest's reduced axes, and writes the last component."""

    target: Place
    monoid: nodes.Monoid
    values: tuple[Node, ...]


@dataclass(eq=False)
class Statement:
    location: Location | None

    def roots(self) -> Sequence[Node]:
        """The nodes that the statement itself evaluates."""
        raise NotImplementedError

    def targets(self) -> Sequence[Place]:
        """What the statement itself writes."""
        return ()

    def blocks(self) -> Sequence[list[Statement]]:
        return ()


@dataclass(eq=False)
class Nest(Statement):
    """Loops over `axes`, in any order. With no axes it is one scalar step."""

    axes: tuple[Axis, ...]
    steps: list[Assign | Reduction]
    reduced: tuple[Axis, ...] = ()

    def roots(self) -> Sequence[Node]:
        found = [node for x in self.targets() if isinstance(x, Element) for node in x.nodes]
        return found + [value for step in self.steps for value in step.values]

    def targets(self) -> Sequence[Place]:
        olds = [step.old for step in self.steps if isinstance(step, Assign) and step.old]
        return [step.target for step in self.steps] + olds

    @property
    def is_atomic(self) -> bool:
        return any(isinstance(step, Assign) and step.atomically for step in self.steps)


@dataclass(eq=False)
class Contraction(Statement):
    """`result[i, j] = start + left[i, :] @ right[:, j]`.

    Beyond `live` rows, columns and depth, the products are known to be zero. If it is `packed`,
    the operands' elements are words of those two dtypes, and their product is a dot product.
    """

    result: Element
    left: Slot
    right: Slot
    start: Node
    axes: tuple[Axis, Axis]
    live: tuple[Node, Node, Node]
    packed: tuple[DType, DType] | None = None

    def roots(self) -> Sequence[Node]:
        return (self.start, *self.live)

    def targets(self) -> Sequence[Place]:
        return (self.result,)


@dataclass(eq=False)
class Carry:
    """A scalar that a loop carries. Tiles are carried in slots."""

    var: Var
    initial: Node
    yielded: Node  # its value at the end of an iteration


@dataclass(eq=False)
class LoopStatement(Statement):
    body: list[Statement]
    carried: list[Carry]

    def roots(self) -> Sequence[Node]:
        return [node for carry in self.carried for node in (carry.initial, carry.yielded)]

    def targets(self) -> Sequence[Place]:
        return [carry.var for carry in self.carried]

    def blocks(self) -> Sequence[list[Statement]]:
        return (self.body,)


@dataclass(eq=False)
class ForLoop(LoopStatement):
    counter: Var
    bounds: tuple[Node, Node, Node]  # start, stop and step

    def roots(self) -> Sequence[Node]:
        return (*super().roots(), *self.bounds)


@dataclass(eq=False)
class WhileLoop(LoopStatement):
    """Runs while its first carried value is true."""


@dataclass(eq=False)
class Branch(Statement):
    condition: Node
    arms: tuple[list[Statement], list[Statement]]
    results: list[tuple[Var, Node, Node]]  # a scalar, and its value after each arm

    def roots(self) -> Sequence[Node]:
        return (self.condition, *(node for _, *sides in self.results for node in sides))

    def targets(self) -> Sequence[Place]:
        return [var for var, _, _ in self.results]

    def blocks(self) -> Sequence[list[Statement]]:
        return self.arms


@dataclass(eq=False)
class LoopProgram:
    """A program in the loop IR. The fields before `body` are what a launch gives it."""

    program: Program
    symbols: dict[Symbol, Var]
    scalars: dict[str, Var]
    arrays: dict[str, ArrayBinding]
    grid: tuple[Node, ...]
    program_ids: tuple[Var, ...]
    body: list[Statement] = field(default_factory=list)
    # The scans that start again for each element that is read, unless they fit a slot.
    rescanned: set[Op] = field(default_factory=set)

    @property
    def given(self) -> tuple[Var, ...]:
        """The variables that have values before the body starts."""
        return (*self.symbols.values(), *self.scalars.values(), *self.program_ids)


def flattened(block: Sequence[Statement]) -> Iterator[Statement]:
    """Every statement in program order, each before those nested in it."""
    for statement in block:
        yield statement
        for nested in statement.blocks():
            yield from flattened(nested)


def add_prologues(block: list[Statement], prologue: Callable[[ForLoop], list[Statement]]) -> None:
    """Puts what `prologue` gives for each counted loop before that loop. Inner loops go first."""
    result: list[Statement] = []
    for statement in block:
        for nested in statement.blocks():
            add_prologues(nested, prologue)
        result += prologue(statement) if isinstance(statement, ForLoop) else []
        result.append(statement)
    block[:] = result


def innermost_loops(block: Sequence[Statement]) -> dict[Statement, ForLoop]:
    """The innermost counted loop around each statement that is in one."""
    loops = (x for x in flattened(block) if isinstance(x, ForLoop))
    return {statement: loop for loop in loops for statement in flattened(loop.body)}


@dataclass
class MemoryEffects:
    """What some statements touch: each storage, with the indices used, or None for all of it."""

    reads: dict[Memory | Var, set[tuple[Node, ...] | None]] = field(default_factory=dict)
    writes: dict[Memory | Var, set[tuple[Node, ...] | None]] = field(default_factory=dict)
    node_count: int = 0
    has_scan: bool = False


def effects_of(*block: Statement) -> MemoryEffects:
    effects = MemoryEffects()
    for statement in flattened(block):
        monoids = [x.monoid for x in getattr(statement, "steps", ()) if isinstance(x, Reduction)]
        extents = [axis.extent for axis in getattr(statement, "axes", ())]
        roots = [*statement.roots(), *extents, *(x for monoid in monoids for x in monoid.combined)]
        for node in nodes.walk(roots, _with_combiners):
            effects.node_count += 1
            effects.has_scan |= isinstance(node, nodes.InlineScan)
            if isinstance(node, nodes.Read):
                _note(effects.reads, node.element)
            elif isinstance(node, Var):
                _note(effects.reads, node)
        for target in statement.targets():
            _note(effects.writes, target)
        if isinstance(statement, Contraction):
            for operand in (statement.left, statement.right):
                effects.reads.setdefault(operand.storage, set()).add(None)
    return effects


def users_of(block: Sequence[Statement]) -> dict[Memory | Var, list[Statement]]:
    """The nests and products that touch each storage, in order."""
    users: dict[Memory | Var, list[Statement]] = {}
    for leaf in flattened(block):
        if not leaf.blocks():
            effects = effects_of(leaf)
            for memory in dict.fromkeys((*effects.reads, *effects.writes)):
                users.setdefault(memory, []).append(leaf)
    return users


def is_only_operand(slot: Slot, user: Statement) -> bool:
    """Whether the user of a slot is a product, which touches it only as an operand."""
    if not isinstance(user, Contraction) or user.result.memory.storage is slot:
        return False
    reads = (x for x in nodes.walk(user.roots()) if isinstance(x, nodes.Read))
    return all(x.element.memory.storage is not slot for x in reads)


def _with_combiners(node: Node) -> Sequence[Node]:
    if isinstance(node, nodes.Fold | nodes.InlineScan):
        return (*node.args, *node.monoid.combined)
    return node.args


def _note(touched: dict[Memory | Var, set[tuple[Node, ...] | None]], place: Place) -> None:
    if isinstance(place, Var):
        touched.setdefault(place, set()).add(None)
    else:
        touched.setdefault(place.memory.storage, set()).add(place.indices)


def fastest_first(loop_ir: LoopProgram) -> list[int]:
    """The order in which to flatten the grid, so that consecutive programs write nearby memory."""
    dims: dict[Node, int] = {}
    for statement in flattened(loop_ir.body):
        for target in statement.targets():
            if isinstance(target, Element) and isinstance(target.memory, ArrayBinding):
                for from_last, index in enumerate(reversed(target.indices)):
                    for node in nodes.walk([index]):
                        dims.setdefault(node, from_last)
    ids = loop_ir.program_ids
    is_unit = [nodes.static_value(extent) == 1 for extent in loop_ir.grid]
    return sorted(range(len(ids)), key=lambda axis: (is_unit[axis], dims.get(ids[axis], -1)))


def rewritten(roots: Sequence[Node], change: Callable[[Node], Node]) -> dict[Node, Node]:
    """What `change` makes of each node. It sees a node's inputs already changed."""
    done: dict[Node, Node] = {}
    for node in nodes.walk(roots):
        args = tuple(done[arg] for arg in node.args)
        done[node] = change(node if args == node.args else _with_args(node, args))
    return done


def substituted(roots: Sequence[Node], values: Mapping[Node, Node]) -> tuple[Node, ...]:
    done = rewritten(roots, lambda node: values.get(node, node))
    return tuple(done[root] for root in roots)


def combined(monoid: nodes.Monoid, terms: Iterable[Sequence[Node]]) -> tuple[Node, ...]:
    """A reduction that is written out, with no loop."""
    total = monoid.identity
    for values in terms:
        pairs = zip((*monoid.earlier, *monoid.later), (*total, *values), strict=True)
        total = substituted(monoid.combined, dict(pairs))
    return total


def rewrite_nodes(statement: Nest | Contraction, change: Callable[[Node], Node]) -> None:
    """Replaces each node of a statement, as `rewritten` does."""
    done = rewritten(statement.roots(), change)

    def changed(roots: Sequence[Node]) -> tuple[Node, ...]:
        return tuple(done[root] for root in roots)

    if isinstance(statement, Contraction):
        statement.start = done[statement.start]
        return
    for step in statement.steps:
        if isinstance(step, Assign):
            step.value, step.expected = done[step.value], step.expected and done[step.expected]
        else:
            step.values = changed(step.values)
        if isinstance(place := step.target, Element):
            step.target = Element(place.memory, changed(place.indices), changed(place.guards))


def _with_args(node: Node, args: tuple[Node, ...]) -> Node:
    match node:
        case nodes.Linear():
            return indices.weighted_sum([*zip(args, node.factors, strict=True), (node.offset, 1)])
        case nodes.Read(element=element):
            rank = len(element.indices)
            return nodes.read(Element(element.memory, args[:rank], args[rank:-1]), args[-1])
        case nodes.Fold():  # its axes keep their extents
            values = args[: len(node.values)]
            return dataclasses.replace(node, args=values + node.args[len(values) :], values=values)
        case nodes.InlineScan():
            count = len(node.values)
            return dataclasses.replace(node, args=args, values=args[:count], start=args[count:-1])
        case nodes.Apply():
            return nodes.apply(node.name, node.dtype, *args)
        case nodes.ReadOrRecompute():
            return nodes.ReadOrRecompute(node.dtype, args, *args)
    assert isinstance(node, nodes.Projection), node
    return dataclasses.replace(node, args=args)
