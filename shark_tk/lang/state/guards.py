"""Guards: the Python state that a trace read, which every launch compares."""

from __future__ import annotations

from collections.abc import Iterable
from typing import Any

from shark_tk.lang.state.storage import MISSING, UNSET, Entry, Field, Storage, is_same


class Guards:
    """Flat tables of storages and their states. Checking them runs none of the user's code."""

    def __init__(self, states: Iterable[tuple[Storage, Any]] = ()) -> None:
        self._entries: list[tuple[dict[Any, Any], Any, Any]] = []
        self._absent: list[tuple[dict[Any, Any], Any]] = []
        self._fields: list[tuple[Any, Any, Any]] = []
        self._others: list[tuple[Storage, Any]] = []
        for storage, state in states:
            is_entry = isinstance(storage, Entry) and type(storage.owner) is dict
            if is_entry and state is MISSING:
                self._absent.append((storage.owner, storage.key))
            elif is_entry:
                self._entries.append((storage.owner, storage.key, state))
            elif isinstance(storage, Field) and state is not MISSING:
                self._fields.append((storage.key.__get__, storage.owner, state))
            elif not storage.is_external:
                self._others.append((storage, state))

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
