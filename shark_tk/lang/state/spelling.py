"""Tells apart `Const` arguments that are equal in Python, and could yet be traced differently."""

from __future__ import annotations

import decimal
import functools
from collections.abc import Hashable, Iterator
from types import MemberDescriptorType, MethodType
from typing import Any

import numpy as np

from shark_tk.lang.state.reachability import is_mutable_class, is_stateless
from shark_tk.lang.state.storage import CONTAINERS, Contents, Field

_PLAIN = frozenset({type(None), bool, int, str, bytes})
_SPELLED_BY_REPR = float, complex, range, decimal.Decimal, np.generic


def spelling(value: Any) -> Hashable:
    """Such as the type of `1.0`, or a field that a dataclass leaves out of its comparison.

    Guards watch only the object that was traced, so another may stand in only if it is alike.
    """
    cls: type = type(value)
    return cls if cls in _PLAIN or _is_by_identity(cls) else _structure(value, ())


def _structure(value: Any, parents: tuple[int, ...]) -> Hashable:
    cls: type = type(value)
    if cls in _PLAIN:
        return cls, value
    if isinstance(value, _SPELLED_BY_REPR):
        return cls, repr(value)
    if _is_by_identity(cls) or hasattr(cls, "__dlpack__"):
        return id(value)
    if id(value) in parents:
        return "parent", parents.index(id(value))
    inside = (*parents, id(value))
    return cls, *[_structure(part, inside) for part in _parts(value)]


def _is_by_identity(cls: Any) -> bool:
    return cls.__eq__ is object.__eq__


def _parts(value: Any) -> Iterator[Any]:
    cls: type = type(value)
    if cls is tuple:
        yield from value
        return
    if cls is MethodType:
        yield from (value.__func__, value.__self__)
    elif issubclass(cls, tuple | frozenset):
        yield from value
    elif issubclass(cls, CONTAINERS):
        yield from Contents(value).load()
    elif is_stateless(value) or issubclass(cls, int | str | bytes) or not is_mutable_class(cls):
        yield repr(value)
        return
    if cls is not MethodType and (attributes := getattr(value, "__dict__", None)):
        yield from attributes
        yield from attributes.values()
    for slot in _slots(cls):
        yield Field(value, slot).load()


@functools.lru_cache(maxsize=256)
def _slots(cls: type) -> list[Any]:
    members = (x for base in filter(is_mutable_class, cls.__mro__) for x in vars(base).values())
    return [x for x in members if isinstance(x, MemberDescriptorType)]
