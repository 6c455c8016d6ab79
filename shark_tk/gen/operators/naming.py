"""Names that never collide, and that another process running the same source arrives at too.

PyTorch's caches and exported programs know an operator by its name alone.
"""

from __future__ import annotations

import enum
import hashlib
import itertools
import re
import threading
from collections.abc import Callable, Hashable, Iterator
from types import CodeType, FunctionType
from typing import Any, Generic, TypeVar

from shark_tk.ir.dtypes import DType
from shark_tk.lang.symbols import Expr

Key = TypeVar("Key", bound=Hashable)
_MAX_DEPTH = 6
_LITERALS = type(None), bool, int, float, complex, str, bytes, enum.Enum, DType, Expr


class Names(Generic[Key]):
    def __init__(self) -> None:
        self.named: dict[str, Key] = {}
        self._names: dict[Key, str] = {}
        self._lock = threading.Lock()

    def name(self, key: Key, describe: Callable[[], str]) -> str:
        """`describe` gives the name that the key asks for. Keys that share one are numbered."""
        if key not in self._names:
            stem = describe()
            with self._lock:
                choices = itertools.chain([stem], (f"{stem}_{n}" for n in itertools.count(2)))
                name = next(x for x in choices if self.named.setdefault(x, key) == key)
                self._names[key] = name
        return self._names[key]


def digest_name(label: str, *values: Any) -> str:
    stem = re.sub("[^A-Za-z0-9_]", "", label).strip("_0123456789") or "kernel"
    return f"{stem}_{_fingerprint(*values)}"


def _fingerprint(*values: Any) -> str:
    """A digest of what can be read from values, with no address, file name or line number."""
    text = "\0".join(_parts(values, _MAX_DEPTH))
    return hashlib.sha256(text.encode(errors="replace")).hexdigest()[:12]


def _parts(value: Any, depth: int) -> Iterator[str]:
    yield type(value).__name__
    if isinstance(value, _LITERALS):
        yield repr(value)
    elif isinstance(value, CodeType):
        yield from (value.co_code.hex(), *value.co_names)
    if depth:
        for item in _contents(value):
            yield from _parts(item, depth - 1)


def _contents(value: Any) -> Iterator[Any]:
    if isinstance(value, tuple):
        yield from value
    elif isinstance(value, CodeType):
        yield from value.co_consts
    elif isinstance(value, FunctionType):
        yield from (value.__code__, value.__defaults__)
        for cell in value.__closure__ or ():
            try:
                yield cell.cell_contents
            except ValueError:  # not assigned yet
                yield None
