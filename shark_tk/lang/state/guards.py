"""Guards: the Python state that a trace read, which every launch compares."""

from __future__ import annotations

from collections.abc import Iterable
from typing import Any

import numpy as np

from shark_tk.lang.state.storage import (
    MISSING,
    UNSET,
    ArrayBytes,
    Element,
    Entry,
    Field,
    Storage,
    is_same,
)

_BYTES_PER_PIECE = 4096  # comparing so many takes about as long as one more guard


class _Table(ArrayBytes):
    """Many pieces of one array. They are compared only when the whole of it has changed."""

    def __init__(self, pieces: list[tuple[Storage, Any]]) -> None:
        super().__init__(pieces[0][0].owner)
        self._pieces, self._accepted = pieces, None

    def has(self, state: Any) -> bool:
        if not super().has(self._accepted):
            whole = self.load()
            if not all(piece.has(state) for piece, state in self._pieces):
                return False
            self._accepted = whole
        return True


class Guards:
    """Flat tables of storages and their states. Checking them runs none of the user's code."""

    def __init__(self, states: Iterable[tuple[Storage, Any]] = ()) -> None:
        self._entries: list[tuple[Any, Any, Any]] = []
        self._absent: list[tuple[dict[Any, Any], Any]] = []
        self._fields: list[tuple[Any, Any, Any]] = []
        self._others: list[tuple[Storage, Any]] = []
        pieces: dict[int, list[tuple[Storage, Any]]] = {}  # of each array
        for storage, state in states:
            is_entry = isinstance(storage, Entry) and type(storage.owner) is dict
            is_element = isinstance(storage, Element) and type(storage.owner) is list
            if is_entry and state is MISSING:
                self._absent.append((storage.owner, storage.key))
            elif is_entry or (is_element and state is not MISSING):
                self._entries.append((storage.owner, storage.key, state))
            elif isinstance(storage, Field) and state is not MISSING:
                self._fields.append((storage.key.__get__, storage.owner, state))
            elif isinstance(storage, ArrayBytes) and type(storage.owner) is np.ndarray:
                pieces.setdefault(id(storage.owner), []).append((storage, state))
            elif not storage.is_external:
                self._others.append((storage, state))
        for group in pieces.values():
            is_dense = 1 < len(group) >= group[0][0].owner.nbytes / _BYTES_PER_PIECE
            self._others += [(_Table(group), None)] if is_dense else group

    def is_current(self) -> bool:
        try:
            for table, key, state in self._entries:
                if table[key] is not state and not is_same(table[key], state):
                    return False
            for get, owner, state in self._fields:
                if get(owner) is not state and not is_same(get(owner), state):
                    return False
        except UNSET:
            return False
        for table, key in self._absent:
            if key in table:
                return False
        return not self._others or all(x.has(state) for x, state in self._others)
