"""The variables that a loop or a branch assigns."""

from __future__ import annotations

from collections.abc import Callable, Collection, Iterable, Sequence
from types import CellType
from typing import Any

from shark_tk.errors import BadValueError
from shark_tk.ir.core import Value
from shark_tk.lang.builder import current_builder
from shark_tk.lang.flow import carried
from shark_tk.lang.flow.carried import Fixed, Layout, Lost

# The variables that stand in for `return`, `break` and `continue`.
PREFIX = "_tk_"
RETURNED = PREFIX + "returned"
RETURN_VALUE = PREFIX + "value"
SKIP = PREFIX + "skip"
STOP = PREFIX + "stop"


class Variable:
    """Holds its value itself. Nothing can read it by name, so losing it is an error at once."""

    def __init__(self, subject: str, value: Any = None) -> None:
        self.name = self.subject = subject
        self.value = value

    @property
    def is_flag(self) -> bool:
        return self.name.startswith(PREFIX) and self.name != RETURN_VALUE

    def get(self) -> Any:
        return self.value

    def set(self, value: Any) -> None:
        self.value = value

    def lose(self, message: str) -> None:
        raise BadValueError(message)


class Local(Variable):
    """A Python variable. Losing it is an error only if it is then read."""

    def __init__(self, name: str, cell: CellType) -> None:
        super().__init__("the returned value" if name == RETURN_VALUE else f"`{name}`")
        self.name, self._cell = name, cell

    def get(self) -> Any:
        try:
            return self._cell.cell_contents
        except ValueError:
            cell, message = current_builder().lost.get(self.name, (None, ""))
            return Lost(message if cell is self._cell else "")

    def set(self, value: Any) -> None:
        self._cell.cell_contents = value

    def lose(self, message: str) -> None:
        if message:
            current_builder().lost[self.name] = self._cell, message
        self._cell.cell_contents = None
        del self._cell.cell_contents


class Item(Variable):
    """An entry of a list or dict that is updated in place, as in `sums[j] += x`."""

    def __init__(self, name: str, container: Any, key: Any) -> None:
        super().__init__(f"`{name}[{key!r}]`")
        self.name, self._container, self._key = name, container, key

    def get(self) -> Any:
        return self._container[self._key]

    def set(self, value: Any) -> None:
        self._container[self._key] = value


def locals_of(assigned: Callable[[], Any], updated: Callable[[], Any]) -> list[Variable]:
    """The variables that two functions mention: those rebound, and those subscripted."""
    variables: list[Variable] = [*_cells(assigned)]
    for local in _cells(updated):
        container = local.get()
        if isinstance(container, list | dict):
            keys = range(len(container)) if isinstance(container, list) else container
            variables += [Item(local.name, container, key) for key in keys]
    return variables


def _cells(function: Any) -> list[Local]:
    return list(map(Local, function.__code__.co_freevars, function.__closure__ or ()))


def read(variables: Sequence[Variable]) -> list[Layout]:
    return [carried.snapshot(variable.get()) for variable in variables]


def write(
    variables: Sequence[Variable], layouts: Sequence[Layout], values: Iterable[Value] = ()
) -> None:
    remaining = iter(values)
    for variable, layout in zip(variables, layouts, strict=True):
        if isinstance(layout, Lost):
            variable.lose(layout.message)
        else:
            variable.set(carried.rebuild(layout, remaining))


def jumps_taken(variables: Sequence[Variable], snapshots: Sequence[Layout]) -> Collection[str]:
    """The flags that are certainly set."""
    pairs = zip(variables, snapshots, strict=True)
    return [variable.name for variable, taken in pairs if variable.is_flag and taken == Fixed(True)]
