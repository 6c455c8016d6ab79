"""The text form of the loop IR, for dumps and tests."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterable, Sequence

from shark_tk.compiler.loop_ir import nodes
from shark_tk.compiler.loop_ir import statements as st
from shark_tk.compiler.loop_ir.nodes import ArrayBinding, Axis, Element, Memory, Node, Var
from shark_tk.compiler.loop_ir.storage import lifetimes


def print_loop_ir(loop_ir: st.LoopProgram) -> str:
    return LoopIrPrinter(loop_ir).text


class LoopIrPrinter:
    """Prints a program into `text`. Other dumps can then use the same names."""

    def __init__(self, loop_ir: st.LoopProgram) -> None:
        self._names: dict[object, str] = {var: var.name for var in loop_ir.given}
        self._counts: Counter[str] = Counter()
        self._lines = [f"loop IR {loop_ir.program.name}"]
        for slot in lifetimes(loop_ir):
            type = f"{slot.dtype}{list(slot.capacity)}"
            self._lines.append(f"  materialised {self.name(slot)}: {type}")
        self._block(loop_ir.body, "  ")
        self.text = "\n".join([*self._lines, ""])

    def name(self, thing: Node | Memory) -> str:
        """What `text` calls it."""
        match thing:
            case nodes.Immediate():
                return repr(thing.value)
            case nodes.Linear():
                pairs = zip(thing.factors, map(self.name, thing.args), strict=True)
                parts = [name if factor == 1 else f"{factor}*{name}" for factor, name in pairs]
                return " + ".join(parts + [str(thing.offset)] * bool(thing.offset))
            case Var():
                return self._numbered(thing, "%" + thing.name)
            case ArrayBinding():
                return thing.buffer.name
            case nodes.Slot():
                return self._numbered(thing.storage, "s")
        return self._numbered(thing, "d" if isinstance(thing, Axis) else "%")

    def _numbered(self, thing: object, prefix: str) -> str:
        if thing not in self._names:
            self._names[thing] = f"{prefix}{self._counts[prefix]}"
            self._counts[prefix] += 1
        return self._names[thing]

    def _list(self, items: Iterable[Node]) -> str:
        return ", ".join(map(self.name, items))

    def _axes(self, axes: Iterable[Axis]) -> str:
        return ", ".join(f"{self.name(axis)} < {self.name(axis.extent)}" for axis in axes)

    def _place(self, place: st.Place) -> str:
        if not isinstance(place, Element):
            return self.name(place)
        guards = f" if {self._list(place.guards)}" if place.guards else ""
        return f"{self.name(place.memory)}[{self._list(place.indices)}]{guards}"

    def _definition(self, node: Node) -> str | None:
        match node:
            case nodes.Apply():
                return f"{node.name}({self._list(node.args)})"
            case nodes.Read():
                pad = f" else {self.name(node.pad)}" if node.element.guards else ""
                return self._place(node.element) + pad
            case nodes.ReadOrRecompute():
                return f"read_or_recompute({self._list(node.args)})"
            case nodes.Fold():
                return f"{node.monoid.name}({self._list(node.values)}) for {self._axes(node.over)}"
            case nodes.Pack():
                return f"pack({self._list(node.args)}) for {self._axes([node.part])}"
            case nodes.InlineScan():
                along = f"{'down' if node.reverse else 'up'} {self.name(node.axis)}"
                return f"scan {node.monoid.name}({self._list(node.values)}) {along}"
            case nodes.Projection():
                return f"{self.name(node.args[0])}.{node.position}"
        return None

    def _define(self, roots: Iterable[Node], indent: str) -> None:
        for node in nodes.walk(roots):
            if text := self._definition(node):
                self._lines.append(f"{indent}{self.name(node)} = {text}")

    def _block(self, block: Sequence[st.Statement], indent: str) -> None:
        for statement in block:
            if isinstance(statement, st.Nest):
                self._nest(statement, indent)
                continue
            self._define(statement.roots(), indent)
            self._lines.append(indent + self._heading(statement))
            for position, nested in enumerate(statement.blocks()):
                self._lines += [f"{indent}else"] * position
                self._block(nested, indent + "  ")

    def _nest(self, nest: st.Nest, indent: str) -> None:
        if nest.axes:
            self._define((axis.extent for axis in nest.axes), indent)
            self._lines.append(f"{indent}nest {self._axes(nest.axes)}")
            indent += "  "
        self._define(nest.roots(), indent)
        for step in nest.steps:
            if isinstance(step, st.Reduction):
                terms = self._list(step.values)
                value = f"{step.monoid.name}({terms}) over {self._list(nest.reduced)}"
            elif step.atomically:
                old = f", old value to {self._place(step.old)}" if step.old else ""
                value = f"atomic {step.atomically} {self._list(step.values)}{old}"
            else:
                value = self.name(step.value)
            self._lines.append(f"{indent}{self._place(step.target)} <- {value}")

    def _heading(self, statement: st.Statement) -> str:
        if isinstance(statement, st.Contraction):
            product = f"{self.name(statement.left)} @ {self.name(statement.right)}"
            value = f"{self.name(statement.start)} + {product} live({self._list(statement.live)})"
            return f"{self._place(statement.result)} <- {value}"
        if isinstance(statement, st.Branch):
            results = [f" ({self._list(result)})" for result in statement.results]
            return f"if {self.name(statement.condition)}{''.join(results)}"
        assert isinstance(statement, st.LoopStatement)
        carried = [f" ({self._list((x.var, x.initial, x.yielded))})" for x in statement.carried]
        if isinstance(statement, st.ForLoop):
            bounds = self._list(statement.bounds)
            return f"for {self.name(statement.counter)} in range({bounds}){''.join(carried)}"
        return f"while{''.join(carried)}"
