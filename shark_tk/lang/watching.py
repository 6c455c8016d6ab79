"""Notices when a global or closure variable that a trace read has changed."""

from __future__ import annotations

import contextlib
import dis
from collections.abc import Iterable, Iterator, Mapping
from types import CellType, FunctionType, ModuleType
from typing import Any

from shark_tk.lang.flow.source import instructions_of
from shark_tk.lang.promotion import as_literal

_MISSING = object()
_STORES = ("STORE_GLOBAL", "STORE_DEREF")


class Watch:
    """A snapshot of the variables that some functions read. Checking it is part of every launch."""

    def __init__(self, functions: Iterable[FunctionType]) -> None:
        self._entries: list[tuple[Mapping[str, Any], str, Any]] = []
        self._cells: list[tuple[CellType, Any]] = []
        for function in functions:
            cells = dict(
                zip(function.__code__.co_freevars, function.__closure__ or (), strict=True)
            )
            instructions = list(instructions_of(function.__code__))
            # What the trace itself assigns, such as a count of traces, is not an input to it.
            assigned = {x.argval for x in instructions if x.opname in _STORES}
            for is_global, name, *attributes in set(_reads(instructions)):
                if name in assigned:
                    continue
                if is_global:
                    self._watch(function.__globals__, name, attributes)
                elif name in cells:
                    with contextlib.suppress(ValueError):  # an empty cell
                        value = cells[name].cell_contents
                        if not isinstance(value, ModuleType):
                            self._cells.append((cells[name], value))
                        self._watch_attributes(value, attributes)

    def _watch(self, names: Mapping[str, Any], name: str, attributes: list[str]) -> None:
        value = names.get(name, _MISSING)
        if value is not _MISSING and not isinstance(value, ModuleType):
            self._entries.append((names, name, value))
        self._watch_attributes(value, attributes)

    def _watch_attributes(self, owner: Any, attributes: list[str]) -> None:
        """Follow `config.size` to a number, where it is stored in a plain `__dict__`."""
        path = []
        for attribute in attributes:
            names = getattr(owner, "__dict__", {})
            owner = names.get(attribute, _MISSING)
            path.append((names, attribute, owner))
            if as_literal(owner) is not None:
                self._entries.extend(path)
                return

    def is_current(self) -> bool:
        for names, name, value in self._entries:
            if names.get(name) is not value:
                return False
        try:
            for cell, value in self._cells:
                if cell.cell_contents is not value:
                    return False
        except ValueError:  # the variable was deleted
            return False
        return True


def _reads(instructions: Iterable[dis.Instruction]) -> Iterator[tuple[Any, ...]]:
    """`(is_global, name, *attributes)` for each dotted name read from outside the function."""
    chain: list[Any] = []
    for instruction in instructions:
        if chain and instruction.opname == "LOAD_ATTR":
            chain.append(instruction.argval)
        elif instruction.opname != "EXTENDED_ARG":
            if chain:
                yield tuple(chain)
            is_read = instruction.opname in ("LOAD_GLOBAL", "LOAD_DEREF")
            chain = [instruction.opname == "LOAD_GLOBAL", instruction.argval] if is_read else []
