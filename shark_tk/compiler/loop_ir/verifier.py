"""Checks that a loop IR program is well formed. A failure is a fault in shark_tk, not in a kernel.

It checks types, that every variable, axis and slot is defined where it is read, and that every
access to an array has the bounds checks that are not proved.
"""

from __future__ import annotations

from collections.abc import Iterable, Sequence

from shark_tk.compiler.loop_ir import indices, nodes
from shark_tk.compiler.loop_ir import statements as st
from shark_tk.compiler.loop_ir.nodes import Apply, ArrayBinding, Axis, Element, Node, Slot, Var
from shark_tk.errors import CompileError, Location
from shark_tk.ir import dtypes
from shark_tk.ir.dtypes import DType
from shark_tk.ir.functions import FUNCTIONS


def verify_loop_ir(loop_ir: st.LoopProgram) -> None:
    """Raise CompileError at the first fault."""
    _LoopIrVerifier(loop_ir).block(loop_ir.body, set(loop_ir.given))


class _LoopIrVerifier:
    """Each method takes the variables in scope, and adds those that its subject defines."""

    def __init__(self, loop_ir: st.LoopProgram) -> None:
        self._arrays = set(loop_ir.arrays.values())
        self._written: set[Slot] = set()
        self._checked: set[Node] = set()  # a node's type does not depend on where it is used
        self._location: Location | None = None

    def block(self, block: Sequence[st.Statement], scope: set[Var]) -> None:
        for statement in block:
            self._location = statement.location
            match statement:
                case st.Nest():
                    self._nest(statement, scope)
                case st.Contraction():
                    self._contraction(statement, scope)
                case st.LoopStatement():
                    self._loop(statement, scope)
                case st.Branch():
                    self._branch(statement, scope)
                case _:
                    self._require(False, f"{type(statement).__name__} is not a known statement")

    def _nest(self, nest: st.Nest, scope: set[Var]) -> None:
        self._require(set(nest.reduced) <= set(nest.axes), "a nest reduces an axis that it lacks")
        self._read([axis.extent for axis in nest.axes], scope)
        for step in nest.steps:
            if isinstance(step, st.Reduction):
                self._read(step.values, scope, nest.axes)
                self._monoid(step.monoid, step.values, scope)
                kept = [axis for axis in nest.axes if axis not in nest.reduced]
                self._write(step.target, step.values[-1].dtype, scope, kept)
                continue
            self._read(step.values, scope, nest.axes)
            for place in filter(None, (step.target, step.old)):
                self._write(place, step.value.dtype, scope, nest.axes)

    def _contraction(self, product: st.Contraction, scope: set[Var]) -> None:
        left, right = product.left, product.right
        shapes = left.capacity, right.capacity
        self._require(
            [len(shape) for shape in shapes] == [2, 2]
            and (left.capacity[1], left.dtype) == (right.capacity[0], right.dtype),
            "a product's operands do not fit each other",
        )
        self._require_written(left, right)
        self._read(product.live, scope)
        self._read([product.start], scope, product.axes)
        self._write(product.result, product.start.dtype, scope, product.axes)

    def _loop(self, loop: st.LoopStatement, scope: set[Var]) -> None:
        carried = [carry.var for carry in loop.carried]
        inner = scope.union(carried)
        if isinstance(loop, st.ForLoop):
            self._read(loop.bounds, scope)
            self._require_dtype("a loop's bound", dtypes.index, loop.bounds)
            inner.add(loop.counter)
        else:
            self._require(bool(carried), "a while loop carries no condition")
            self._require_dtype("a condition", dtypes.bool, carried[:1])
        self._read([carry.initial for carry in loop.carried], scope)
        self.block(loop.body, inner)
        self._location = loop.location
        self._read([carry.yielded for carry in loop.carried], inner)
        for carry in loop.carried:
            self._require_dtype("a carried value", carry.var.dtype, [carry.initial, carry.yielded])
        scope.update(carried)

    def _branch(self, branch: st.Branch, scope: set[Var]) -> None:
        self._read([branch.condition], scope)
        self._require_dtype("a condition", dtypes.bool, [branch.condition])
        for side, arm in enumerate(branch.arms):
            self.block(arm, inner := set(scope))
            self._location = branch.location
            for var, *choices in branch.results:
                self._read([choices[side]], inner)
                self._require_dtype("a branch's result", var.dtype, choices)
        scope.update(var for var, _, _ in branch.results)

    def _write(self, place: st.Place, dtype: DType, scope: set[Var], axes: Sequence[Axis]) -> None:
        wanted = place.dtype if isinstance(place, Var) else place.memory.dtype
        self._require(dtype is wanted, f"{dtype} is written to a place of {wanted}")
        if isinstance(place, Var):
            self._require(not axes, "a variable is written by every iteration of a nest")
            scope.add(place)
            return
        self._read(place.nodes, scope, axes)
        self._element(place)
        if isinstance(place.memory, Slot):
            self._written.add(place.memory.storage)
        else:
            self._require(place.memory.buffer.is_written, "an input buffer is written")

    def _read(self, roots: Sequence[Node], scope: set[Var], axes: Sequence[Axis] = ()) -> None:
        self._require(all(x.axes.issubset(axes) for x in roots), "an axis is used outside its loop")
        for node in nodes.walk(roots):
            if isinstance(node, Var):
                self._require(node in scope, f"the variable `{node.name}` is not defined here")
            elif isinstance(node, nodes.Fold | nodes.InlineScan):
                self._monoid(node.monoid, node.values, scope)
            elif node not in self._checked:
                self._checked.add(node)
                self._node(node)

    def _node(self, node: Node) -> None:
        if isinstance(node, nodes.Linear):
            self._require_dtype("a term of an index", dtypes.index, node.args)
        elif isinstance(node, nodes.Read):
            self._element(node.element)
            self._require_dtype("a read's padding", node.dtype, [node.pad])
            if isinstance(node.element.memory, Slot):
                self._require_written(node.element.memory)
        elif isinstance(node, Apply):
            found = [arg.dtype for arg in node.args], node.dtype
            self._require(found == _signature(node), f"`{node.name}` breaks its type rule")

    def _monoid(self, monoid: nodes.Monoid, values: Sequence[Node], scope: set[Var]) -> None:
        parts = monoid.identity, monoid.earlier, monoid.later, monoid.combined
        self._require(
            all([x.dtype for x in part] == [x.dtype for x in values] for part in parts),
            f"the monoid `{monoid.name}` does not fit the values that it combines",
        )
        self._read(monoid.combined, scope.union(monoid.earlier, monoid.later))

    def _element(self, element: Element) -> None:
        memory = element.memory
        self._require(len(element.indices) == len(memory.extents), "an access has the wrong rank")
        self._require_dtype("an index", dtypes.index, element.indices)
        self._require_dtype("a guard", dtypes.bool, element.guards)
        if isinstance(memory, ArrayBinding):
            self._require(memory in self._arrays, "an array is not a parameter")
            needed = set(map(indices.in_range, element.indices, memory.extents))
            self._require(
                needed <= {indices.TRUE, *element.guards},
                f"an access to `{memory.buffer.name}` lacks a bounds check",
            )

    def _require_written(self, *slots: Slot) -> None:
        is_written = all(slot.storage in self._written for slot in slots)
        self._require(is_written, "a slot is read before it is written")

    def _require_dtype(self, what: str, dtype: DType, found: Iterable[Node]) -> None:
        self._require(all(node.dtype is dtype for node in found), f"{what} is not {dtype}")

    def _require(self, holds: bool, problem: str) -> None:
        if not holds:
            raise CompileError(f"invalid loop IR: {problem}", self._location)


def _signature(node: Apply) -> tuple[list[DType], DType]:
    """The dtypes that its arguments and its result must have."""
    first = node.args[0].dtype
    match node.name:
        case "cast" | "bitcast":
            return [first], node.dtype
        case "where":
            return [dtypes.bool, node.dtype, node.dtype], node.dtype
        case "in_range":
            return [dtypes.index] * 2, dtypes.bool
        case "term":
            return [first] * 2, first
    function = FUNCTIONS[node.name]
    return [first] * function.arity, dtypes.bool if function.is_predicate else first
