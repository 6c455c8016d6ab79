"""The variables that a loop or a branch assigns."""

from __future__ import annotations

import contextlib
import itertools
from collections.abc import Callable, Collection, Iterable, Sequence
from types import CellType, FunctionType
from typing import Any

from shark_tk.errors import BadVariableError
from shark_tk.ir.core import Value
from shark_tk.lang.builder import current_builder
from shark_tk.lang.flow import carried
from shark_tk.lang.flow.carried import Fixed, Layout, Lost
from shark_tk.lang.flow.source import assigned_cells
from shark_tk.lang.operators import Operators

# The variables that stand in for `return`, `break` and `continue`.
PREFIX = "_tk_"
RETURNED = PREFIX + "returned"
RETURN_VALUE = PREFIX + "value"
SKIP = PREFIX + "skip"
STOP = PREFIX + "stop"


class Variable:
    """Holds its value itself. Nothing can read it by name, so losing it is an error at once."""

    place: tuple[int, Any] | None = None  # the list or dict that it lives in, and its key
    ends_at_return = False  # only a function's own variables are never read after it returns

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
        raise BadVariableError(message)


class Local(Variable):
    """A Python variable. Losing it is an error only if it is then read."""

    def __init__(self, name: str, cell: CellType, *, is_own: bool) -> None:
        super().__init__("the returned value" if name == RETURN_VALUE else f"`{name}`")
        self.name, self._cell, self.ends_at_return = name, cell, is_own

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
        super().__init__(f"`{name}`")
        self._container, self._key = container, key
        self.place = id(container), key

    def get(self) -> Any:
        return self._container[self._key]

    def set(self, value: Any) -> None:
        self._container[self._key] = value


class Attribute(Variable):
    """An attribute that is assigned, as in `self.total += x`."""

    def __init__(self, name: str, owner: Any) -> None:
        super().__init__(f"`{name}`")
        self._owner, self._attribute = owner, name.rpartition(".")[2]
        self.place = id(getattr(owner, "__dict__", owner)), self._attribute

    def get(self) -> Any:
        owner, message = current_builder().lost.get(self._attribute, (None, ""))
        return getattr(self._owner, self._attribute, Lost(message if owner is self._owner else ""))

    def set(self, value: Any) -> None:
        setattr(self._owner, self._attribute, value)

    def lose(self, message: str) -> None:
        if message:
            current_builder().lost[self._attribute] = self._owner, message
        with contextlib.suppress(AttributeError):
            delattr(self._owner, self._attribute)
        if hasattr(self._owner, self._attribute):  # the class's value would be read silently
            super().lose(message)


def variables_of(own: Any, nonlocals: Any, *places: list[Variable]) -> list[Variable]:
    """The variables that two functions mention, and those of `places`."""
    return [*_cells(own, is_own=True), *_cells(nonlocals, is_own=False), *itertools.chain(*places)]


def _cells(function: Any, *, is_own: bool) -> list[Variable]:
    pairs = zip(function.__code__.co_freevars, function.__closure__ or (), strict=True)
    return [Local(name, cell, is_own=is_own) for name, cell in pairs]


def items_of(name: str, find: Callable[[], Any]) -> list[Variable]:
    """The entries of a list or dict, and of those nested in it."""
    return _items(name, _found(find))


def attribute_of(name: str, find_owner: Callable[[], Any]) -> list[Variable]:
    owner = _found(find_owner)
    return [] if owner is None or isinstance(owner, Operators) else [Attribute(name, owner)]


def nonlocals_of(function: Any) -> list[Variable]:
    """The variables of enclosing functions that a function assigns."""
    if not isinstance(function, FunctionType):
        return []
    assigned = assigned_cells(function.__code__)
    return [local for local in _cells(function, is_own=False) if local.name in assigned]


def _found(find: Callable[[], Any]) -> Any:
    try:
        return find()
    except (NameError, AttributeError):  # the code that uses it will say so, if it runs
        return None


def _items(name: str, container: Any) -> list[Variable]:
    if not isinstance(container, list | dict):
        return []
    items: list[Variable] = []
    for key in range(len(container)) if isinstance(container, list) else container:
        entry = f"{name}[{key!r}]"
        items += _items(entry, container[key]) or [Item(entry, container, key)]
    return items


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
