"""Writes the IR of every stage under SHARK_TK_DUMP_DIR."""

from __future__ import annotations

import contextlib
import os
import re
import warnings
from collections.abc import Callable, Iterator
from contextvars import ContextVar
from pathlib import Path

from shark_tk.errors import KernelWarning, Location

_VARIABLE = "SHARK_TK_DUMP_DIR"

# The text of each stage, for each compilation by its key.
Captured = dict[str, dict[str, str]]
_captured: ContextVar[Captured | None] = ContextVar("shark_tk captured dumps", default=None)


def identifier(name: str) -> str:
    """A user's name as something safe in a path, a symbol table or assembly."""
    safe = re.sub(r"[^A-Za-z0-9_]", "_", name)[:100]
    return safe if re.match(r"[A-Za-z_]", safe) else f"kernel{safe}"


def is_dumping() -> bool:
    return _captured.get() is not None or bool(os.environ.get(_VARIABLE))


@contextlib.contextmanager
def capturing() -> Iterator[Captured]:
    """Makes the compilations that start inside keep their stages in memory, not in files."""
    token = _captured.set(captured := Captured())
    try:
        yield captured
    finally:
        _captured.reset(token)


class Dump:
    """One folder for one compilation, with its files numbered in order."""

    def __init__(self, name: str, key: str, *, is_wanted: bool = True) -> None:
        self.is_on = is_wanted and is_dumping()
        self._folder = Path(os.environ.get(_VARIABLE, ""), f"{identifier(name)}-{key[:8]}")
        self._count = 0
        captured = _captured.get() if is_wanted else None
        self._texts = None if captured is None else captured.setdefault(key, {})

    def write(self, stage: str, text: Callable[[], str]) -> None:
        """Calls `text` only if dumping is on, since printing IR takes time."""
        if not self.is_on:
            return
        if self._texts is not None:
            self._texts[stage] = text()
            return
        self._count += 1
        try:
            self._folder.mkdir(parents=True, exist_ok=True)
            (self._folder / f"{self._count}-{stage}").write_text(text(), "utf-8", "replace")
        except OSError as error:
            self.is_on = False
            warnings.warn(f"cannot write to {_VARIABLE}: {error}", KernelWarning, stacklevel=2)


def on_line(location: Location | None) -> str:
    """What follows a statement's name in a schedule."""
    return f" (line {location.line})" if location else ""
