"""What `torch.compile` traces in place of a launch.

It calls the kernel's operator, and breaks the graph where that would be wrong: for an array that is
no tensor, a Const that the trace cannot identify, or a setting whose change is deferred.
"""

from __future__ import annotations

import enum
import functools
from collections.abc import Callable, Collection, Iterable, Mapping
from types import CodeType, FunctionType, MethodType, ModuleType
from typing import Any

import numpy as np
import torch
from torch.fx.experimental import symbolic_shapes

from shark_tk.interop.torch import private, routing, schema
from shark_tk.interop.torch.operators import OPERATORS, operator_of
from shark_tk.interop.torch.private import TAKES_OBJECTS, handle_of, is_transformed, object_of
from shark_tk.ir import dtypes
from shark_tk.ir.dtypes import DType
from shark_tk.jit.launcher import Launcher
from shark_tk.lang.signature import ScalarParameter, Signature
from shark_tk.lang.state.reachability import ReachableState, instructions_of
from shark_tk.lang.state.storage import WHOLE, ArrayBytes, DictEntry, Storage

Binds = tuple[Any, ...]  # a symbol, its value and its `on`, for each constant in turn
_DTYPES = {x.name: x for x in dtypes.ALL}
_BREAK = (
    "a kernel needs tensors for all its arrays, and Const objects made before the compiled call"
)
_CHANGED = (
    "a kernel may read a setting that the compiled function has changed, and a graph would run "
    "before that change. Pass the value as a scalar or a tkl.Const, or change it outside"
)


def _call(launcher: Launcher, args: tuple[Any, ...], kwargs: dict[str, Any], binds: Binds) -> Any:
    return routing.launch(_bound(launcher, binds), args, kwargs)


_call_untraced = torch.compiler.disable(_call, reason=_BREAK)
_call_after_changes = torch.compiler.disable(_call, reason=_CHANGED)
untraced: Callable[[Any], Any] = torch.compiler.disable


def call(
    launcher: Launcher, args: tuple[Any, ...], kwargs: dict[str, Any], binds: Binds = ()
) -> Any:
    """A call of a kernel while `torch.compile` traces. `binds` is from `TracedKernel.bind`."""
    signature, values = launcher.signature, args
    if kwargs or len(args) != launcher.arity:
        # Not `in_order`: a trace would guard on its table, and write wrong entries to it.
        matched = launcher.match(args, kwargs)
        matched.apply_defaults()
        values = tuple(matched.arguments.values())
    if not schema.are_tensors(signature, values):
        return _call_untraced(launcher, args, kwargs, binds)
    pairs = zip(signature.passed, values, strict=True)
    values = tuple(
        _scalar(x) if isinstance(parameter, ScalarParameter) else x for parameter, x in pairs
    )
    # After a graph break PyTorch may give up on this frame, and run it as plain Python.
    encoded = _encoded(signature, values) if torch.compiler.is_dynamo_compiling() else None
    if encoded is None or not torch.compiler.is_dynamo_compiling():
        return _call_untraced(launcher, args, kwargs, binds)
    handles = [x if n % 3 else handle_of(x) for n, x in enumerate(binds)]
    name = _operator_name(handle_of(launcher), handle_of(launcher.backward.formula()), *handles)
    if _reads_changed_setting(name, *[x for x in encoded[: len(values)] if isinstance(x, str)]):
        return _call_after_changes(launcher, args, kwargs, binds)
    # Under a transform, `requires_grad` does not tell whether the graph will hold a backward.
    for position, value in enumerate(encoded):
        if isinstance(value, torch.Tensor) and (
            is_transformed() or (value.requires_grad and torch.is_grad_enabled())
        ):
            encoded[position] = _uncached(value)
            break
    return getattr(torch.ops.shark_tk, name).default(*encoded)


class TracedKernel:
    """What `bind` gives in a trace, where no kernel can be made. The operator does the binding."""

    def __init__(
        self, kernel_class: Callable[[Launcher], Any], launcher: Launcher, binds: Binds = ()
    ) -> None:
        self._kernel_class, self._launcher, self._binds = kernel_class, launcher, binds

    def bind(self, constants: Mapping[Any, Any], *, on: str | None = None) -> TracedKernel:
        added = [x for key, value in constants.items() for x in (key, _bound_value(value), on)]
        return TracedKernel(self._kernel_class, self._launcher, (*self._binds, *added))

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        if torch.compiler.is_dynamo_compiling():
            return call(self._launcher, args, kwargs, self._binds)
        return _call_untraced(self._launcher, args, kwargs, self._binds)

    def __getattr__(self, name: str) -> Any:
        """Once the compiled function has returned it, it acts as the bound kernel."""
        if name.startswith("_"):
            raise AttributeError(name)
        return getattr(self._kernel_class(_bound(self._launcher, self._binds)), name)


def _bound_value(value: Any) -> Any:
    """A dtype goes by its name, which a trace can hold as a constant."""
    return value.name if isinstance(value, DType) else symbolic_shapes.guard_scalar(value)


@functools.lru_cache(maxsize=256)
def _bound(launcher: Launcher, binds: Binds) -> Launcher:
    for sym, value, on in zip(binds[::3], binds[1::3], binds[2::3], strict=True):
        launcher = launcher.bind({sym: _DTYPES.get(value, value)}, on)
    return launcher


def _encoded(signature: Signature, values: tuple[Any, ...]) -> list[Any] | None:
    try:
        return list(schema.encode(signature, values, _spell_const))
    except _OpaqueError:
        return None


@torch.compiler.assume_constant_result
def _operator_name(launcher: Any, formula: Any, *handles: Any) -> str:
    """`formula` is there to be guarded: a graph holds the backward that it was traced with."""
    binds = tuple(x if n % 3 else object_of(x) for n, x in enumerate(handles))
    return operator_of(_bound(object_of(launcher), binds)).name


@torch.compiler.assume_constant_result
def _reads_changed_setting(name: str, *consts: str) -> bool:
    function = OPERATORS[name].launcher.definition.traced_function
    return _is_change_deferred([function, *map(schema.read_const, consts)])


@torch.compiler.allow_in_graph
def _uncached(tensor: torch.Tensor) -> torch.Tensor:
    """Keeps a graph out of AOTAutograd's disk cache, which takes none with a foreign function.

    That cache knows a backward by its forward alone. It would outlive an edit of the backward,
    and call operators that nothing in the new process has defined.
    """
    return tensor


def _scalar(value: Any) -> Any:
    """A float that varies goes as a tensor. As a number, each value would compile a new graph."""
    if isinstance(value, float) and not symbolic_shapes.has_static_value(value):
        return torch.ones((), dtype=torch.float64) * value
    is_array = not isinstance(value, (int, float)) and hasattr(value, "ndim")
    return torch.as_tensor(value) if is_array else value


# Const arguments, each spelled as text with a guard on its value.

# The trace hands these over as they are, wherever they were made.
_PASSED_INTACT = str, bytes, frozenset, enum.Enum, torch.dtype


class _OpaqueError(Exception):
    """The trace cannot tell the value."""


def _spell_const(name: str, value: Any) -> Any:
    if type(value) is tuple:
        return schema.spell_tuple([_spell_const(name, item) for item in value])
    if type(value) in (bool, int, float):
        text = _spell_plain(name, symbolic_shapes.guard_scalar(value))
    elif value is None or type(value) in (str, bytes, frozenset):
        text = _spell_plain(name, value)
    elif isinstance(value, (np.ndarray, np.generic, torch.Tensor, MethodType)):
        text = ""
    elif isinstance(value, (FunctionType, type, functools.partial)):
        if TAKES_OBJECTS:
            id(value)  # guards the object, where two closures would pass for their one code
        text = _spell_object(name, handle_of(value), None)
    else:
        for item in value if isinstance(value, tuple) else ():
            _spell_const(name, item)  # for its guard
        text = _spell_object(name, handle_of(value), _size(value) if TAKES_OBJECTS else None)
    if not text:
        raise _OpaqueError
    return text


def _size(value: Any) -> int | None:
    """How many items or attributes a value has. None if the trace always passes it intact."""
    if isinstance(value, tuple):
        return len(value)
    if isinstance(value, _PASSED_INTACT):
        return None
    slots = getattr(type(value), "__slots__", ())
    return len(getattr(value, "__dict__", ())) + len([x for x in slots if hasattr(value, x)])


@torch.compiler.assume_constant_result
def _spell_plain(name: str, value: Any) -> str:
    return schema.spell_const(name, value)


@torch.compiler.assume_constant_result
def _spell_object(name: str, handle: Any, size: int | None) -> str:
    """A Const object as text, or "" if the trace itself made the object.

    Such an object arrives with no attributes, and so lacks the `size` that it has in the trace.
    """
    value = object_of(handle)
    is_whole = value is not None and size in (None, _size(value))
    return schema.spell_const(name, value, is_kept=True) if is_whole else ""


# Deferred changes. A compiled function's changes to Python objects, and its writes to its inputs,
# may happen only after its graph has run. A kernel in that graph would still read the old values.


def _is_change_deferred(roots: Iterable[Any]) -> bool:
    """Whether the trace so far has changed anything that these functions and objects reach."""
    with private.reading_the_trace():
        objects = list(private.changed_objects())
        tensors = list(private.changed_tensors())
        callers = set(private.traced_callers())
    if not objects and not tensors:
        return False
    read = ReachableState(roots).read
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
    return any(
        x.key in (WHOLE, *names) or not (names and isinstance(x, DictEntry)) for x in storages
    )


def _names_read(read: list[Storage], models: list[Any], callers: set[CodeType]) -> set[str]:
    """The names that the kernel's functions load. Its callers and constructors are left out."""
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
