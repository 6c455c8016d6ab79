"""The launch context's constants, which go into a graph as text such as "BM=64 BN=32".

They can size an output or change a gradient. So a graph keeps those that it was traced with, and a
backward gets those of its forward.
"""

from __future__ import annotations

import contextlib
import copy
from typing import Any

from torch.compiler import is_dynamo_compiling

from shark_tk.errors import BadValueError
from shark_tk.gen import contexts
from shark_tk.ir.symbolic import Symbol, symbol


class _Current:
    # `torch.compile` cannot trace a ContextVar, but it reads and guards a property written in C.
    # The getter is passed the instance, which it returns when no context was ever entered.
    entered: Any = property(contexts.entered.get)


_CURRENT = _Current()


def spell_current() -> str:
    entered = _CURRENT.entered
    if entered is _CURRENT:
        return ""
    return " ".join([f"{sym.name}={_fixed(value)}" for sym, value in entered.constants.items()])


def _fixed(value: int) -> Any:
    if not is_dynamo_compiling():
        return value
    from torch.fx.experimental.symbolic_shapes import guard_scalar

    return guard_scalar(value)


def read(text: str) -> dict[Symbol, int]:
    pairs = [item.partition("=") for item in text.split()]
    if not all(name.isidentifier() and value.isdecimal() for name, _, value in pairs):
        raise BadValueError(f'constants are written as "BM=64 BN=32", but got {text!r}')
    return {symbol(name): int(value) for name, _, value in pairs}


def applied(text: str) -> contextlib.AbstractContextManager[Any]:
    """Launches inside it get these constants, and otherwise run as they would have."""
    if not text or text == spell_current():
        return contextlib.nullcontext()
    context = copy.copy(contexts.entered.get().context)
    context._constants = read(text)
    return context
