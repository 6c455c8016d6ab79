"""Finds a change to a kernel's settings that `torch.compile` has put off.

A compiled function's changes to Python objects, and its writes to its inputs, may happen only after
its graph has run. A kernel in that graph would still read the old values.
"""

from __future__ import annotations

from collections.abc import Collection, Iterable
from types import CodeType, FunctionType, ModuleType
from typing import Any

import torch

from shark_tk.interop import torch_private
from shark_tk.lang.state.reachability import Reach, instructions_of
from shark_tk.lang.state.storage import WHOLE, ArrayBytes, Entry, Storage


def is_change_deferred(roots: Iterable[Any]) -> bool:
    """Whether the trace so far has changed anything that these functions and objects reach."""
    with torch_private.reading_the_trace():
        objects = list(torch_private.changed_objects())
        tensors = list(torch_private.changed_tensors())
        callers = set(torch_private.traced_callers())
    if not objects and not tensors:
        return False
    read = Reach(roots).read
    # A model holds much besides settings, so its attributes count only where some code names them.
    models = [x.owner for x in read if isinstance(x.owner, torch.nn.Module)]
    named = _names_read(read, models, callers)
    unnamed = {id(x) for model in models for name, x in _tensors_of(model) if name not in named}
    read = [x for x in read if id(x.owner) not in unnamed]
    return any(_reads_object(read, named, *x) for x in objects) or any(
        _reads_tensor(storage, x) for x in tensors for storage in read
    )


def _tensors_of(model: torch.nn.Module) -> list[tuple[str, torch.Tensor]]:
    return [*model.named_buffers(recurse=False), *model.named_parameters(recurse=False)]


def _reads_object(read: list[Storage], named: set[str], owner: Any, names: Collection[str]) -> bool:
    owner = vars(owner) if isinstance(owner, ModuleType) else owner
    storages = [x for x in read if x.owner is owner]
    if storages and names and isinstance(owner, torch.nn.Module):
        return not named.isdisjoint(names)
    return any(x.key in (WHOLE, *names) or not (names and isinstance(x, Entry)) for x in storages)


def _names_read(read: list[Storage], models: list[Any], callers: set[CodeType]) -> set[str]:
    """By any function that the kernel could call. Its callers and models' constructors are not."""
    functions = {x.owner for x in read if isinstance(x.owner, FunctionType)}
    functions -= {vars(cls).get("__init__") for model in models for cls in type(model).__mro__}
    codes = {x.__code__ for x in functions} - callers
    steps = (step for code in codes for step in instructions_of(code))
    return {x.argval for x in steps if x.opname.startswith("LOAD") and isinstance(x.argval, str)}


def _reads_tensor(storage: Storage, tensor: torch.Tensor) -> bool:
    if isinstance(storage, ArrayBytes):
        start, stop = storage.key[:2]
    elif isinstance(storage.owner, torch.Tensor):
        start, stop = _bounds(storage.owner)
    else:
        return False
    first, last = _bounds(tensor)
    return bool(first < stop and start < last)


def _bounds(tensor: torch.Tensor) -> tuple[int, int]:
    try:
        memory = tensor.untyped_storage()
        return memory.data_ptr(), memory.data_ptr() + memory.nbytes()
    except RuntimeError:  # it is sparse, or a wrapper
        return 0, 0
