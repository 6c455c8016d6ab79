"""Refuses a Python number that a traced loop or branch changes behind the tracer's back.

The tracer carries what a body assigns by name. A number that a method or an alias changes would
change once, while tracing, and the kernel would silently be wrong.
"""

from __future__ import annotations

import collections
import contextlib
import itertools
from collections.abc import Iterable, Iterator, Sequence
from types import FunctionType, MethodType, ModuleType
from typing import Any, NamedTuple

from shark_tk.errors import BadVariableError
from shark_tk.lang.builder import current_builder
from shark_tk.lang.flow.variables import Variable

_MAX_OBJECTS = 300  # the nearest ones, so that tracing stays linear


class _Holder(NamedTuple):
    name: str
    entries: Any  # a list, or a dict of items or of attributes


@contextlib.contextmanager
def unchanged(code: Sequence[Any], variables: Sequence[Variable]) -> Iterator[None]:
    """Checks the numbers that `code` can reach, other than those in `variables`."""
    carried = {variable.place for variable in variables}
    before = [
        (holder, key, value)
        for holder in _holders(code)
        for key, value in _entries(holder.entries)
        if isinstance(value, int | float) and (id(holder.entries), key) not in carried
    ]
    yield
    for holder, key, value in before:
        with contextlib.suppress(LookupError):
            if holder.entries[key] is value:
                continue
        # What was made outside the kernel, such as a count of traces, is the user's own business.
        if not any(
            holder.entries is outside.entries for outside in _holders(current_builder().given)
        ):
            raise BadVariableError(
                f"a number in `{holder.name}`, at {key!r}, changes inside this traced loop or "
                "branch, but not by an assignment that stands in it, so it cannot be carried. "
                "Assign it there by name, or have the helper return the new value."
            )


def _holders(roots: Iterable[Any]) -> Iterator[_Holder]:
    pending = collections.deque(("", root) for root in roots)
    seen: set[int] = set()
    while pending and len(seen) < _MAX_OBJECTS:
        name, item = pending.popleft()
        is_ours = type(item).__module__.startswith("shark_tk")
        if id(item) in seen or is_ours or isinstance(item, int | float | str | type | ModuleType):
            continue
        seen.add(id(item))
        if isinstance(item, FunctionType):
            for free, cell in zip(item.__code__.co_freevars, item.__closure__ or (), strict=True):
                with contextlib.suppress(ValueError):  # an empty cell
                    pending.append((free, cell.cell_contents))
        elif isinstance(item, MethodType):
            pending.append((name, item.__self__))
        else:
            entries = (
                item if isinstance(item, list | tuple | dict) else getattr(item, "__dict__", {})
            )
            yield _Holder(name, entries)
            pending.extend((name, value) for _, value in _entries(entries))


def _entries(entries: Any) -> Iterable[tuple[Any, Any]]:
    pairs = enumerate(entries) if isinstance(entries, list | tuple) else entries.items()
    return itertools.islice(pairs, _MAX_OBJECTS)
