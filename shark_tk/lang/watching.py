"""Notices when a global or closure variable that a trace read has changed."""

from __future__ import annotations

import contextlib
import dis
import functools
import operator
from collections.abc import Iterable, Iterator, Mapping
from types import CellType, CodeType, FunctionType, ModuleType
from typing import Any

import numpy as np

from shark_tk.lang.flow.source import instructions_of
from shark_tk.lang.promotion import as_literal

_MISSING = object()
_STORES = ("STORE_GLOBAL", "STORE_DEREF")
_MAX_DEPTH = 4
_MAX_ITEMS = 4096  # a launch compares each, so the contents of larger tables are not watched


class Watch:
    """A snapshot of the variables that some functions read. Checking it is part of every launch."""

    def __init__(self) -> None:
        self._functions: set[FunctionType] = set()
        self._entries: list[tuple[Mapping[str, Any], str, Any]] = []
        self._cells: list[tuple[CellType, Any]] = []
        self._tables: dict[int, tuple[Any, Any]] = {}  # lists, dicts and arrays of numbers

    def add(self, function: FunctionType) -> None:
        """Call this before the function runs."""
        if function in self._functions:
            return
        self._functions.add(function)
        cells = dict(zip(function.__code__.co_freevars, function.__closure__ or (), strict=True))
        for is_global, name, *attributes in _outside_reads(function.__code__):
            if is_global:
                value = function.__globals__.get(name, _MISSING)
                if value is not _MISSING and not isinstance(value, ModuleType):
                    self._entries.append((function.__globals__, name, value))
                self._follow(value, attributes)
            elif name in cells and (value := _contents_of(cells[name])) is not _MISSING:
                if not isinstance(value, ModuleType):
                    self._cells.append((cells[name], value))
                self._follow(value, attributes)

    def finish(self) -> None:
        """What the trace itself changed, such as a count of traces, is not an input to it."""
        self._functions.clear()
        self._entries = [(d, key, x) for d, key, x in self._entries if d.get(key) is x]
        self._cells = [(cell, x) for cell, x in self._cells if _contents_of(cell) is x]
        self._tables = {key: x for key, x in self._tables.items() if _is_unchanged(*x)}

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
        return not self._tables or all(_is_unchanged(*x) for x in self._tables.values())

    def _follow(self, value: Any, attributes: list[str]) -> None:
        """Follow `config.size` to numbers, where each step is stored in a plain `__dict__`."""
        path = []
        for attribute in attributes:
            if isinstance(value, list | dict):
                break  # a method, such as `items`
            classes = (value if isinstance(value, type) else type(value)).__mro__
            for names in [getattr(value, "__dict__", {}), *map(vars, classes)]:
                path.append((names, attribute, names.get(attribute)))
                if attribute in names:
                    value = names[attribute]
                    break
            else:
                return
        if self._watch_numbers(value, _MAX_DEPTH):
            self._entries.extend(path)

    def _watch_numbers(self, value: Any, depth: int) -> bool:
        """Whether the value is a number, or holds one."""
        if isinstance(value, np.ndarray) and value.size <= _MAX_ITEMS:
            self._tables[id(value)] = value, value.tobytes()
            return True
        if not isinstance(value, tuple | list | dict) or not depth or len(value) > _MAX_ITEMS:
            return as_literal(value) is not None
        items = _items_of(value)
        if not sum(self._watch_numbers(item, depth - 1) for item in items):
            return False
        if not isinstance(value, tuple):
            self._tables[id(value)] = value, items
        return True


def _contents_of(cell: CellType) -> Any:
    with contextlib.suppress(ValueError):  # an empty cell
        return cell.cell_contents
    return _MISSING


def _items_of(table: Any) -> tuple[Any, ...]:
    return (*table, *table.values()) if isinstance(table, dict) else tuple(table)


def _is_unchanged(table: Any, saved: Any) -> bool:
    if isinstance(table, np.ndarray):
        return bool(table.tobytes() == saved)
    items = _items_of(table)
    return len(items) == len(saved) and all(map(operator.is_, items, saved))


@functools.lru_cache(maxsize=1024)
def _outside_reads(code: CodeType) -> frozenset[tuple[Any, ...]]:
    """`(is_global, name, *attributes)` for each dotted name that is read and never assigned."""
    instructions = list(instructions_of(code))
    assigned = {(x.opname == "STORE_GLOBAL", x.argval) for x in instructions if x.opname in _STORES}
    return frozenset(read for read in _reads(instructions) if read[:2] not in assigned)


def _reads(instructions: Iterable[dis.Instruction]) -> Iterator[tuple[Any, ...]]:
    chain: list[Any] = []
    for instruction in instructions:
        if chain and instruction.opname in ("LOAD_ATTR", "LOAD_METHOD"):
            chain.append(instruction.argval)
        elif instruction.opname != "EXTENDED_ARG":
            if chain:
                yield tuple(chain)
            is_read = instruction.opname in ("LOAD_GLOBAL", "LOAD_DEREF")
            chain = [instruction.opname == "LOAD_GLOBAL", instruction.argval] if is_read else []
