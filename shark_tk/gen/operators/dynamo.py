"""What `torch.compile` traces in place of a launch."""

from __future__ import annotations

import functools
from collections.abc import Mapping
from typing import TYPE_CHECKING, Any

import torch
from torch.fx.experimental.symbolic_shapes import guard_scalar, has_static_value

from shark_tk.gen.definition import Definition
from shark_tk.gen.launching import Launcher
from shark_tk.gen.operators import arguments, traced_consts
from shark_tk.gen.operators.deferred_changes import is_change_deferred
from shark_tk.gen.operators.registry import OPERATORS, operator_of
from shark_tk.interop.torch_private import handle_of, is_transformed, object_of
from shark_tk.lang.symbols import Expr

if TYPE_CHECKING:
    from shark_tk.gen.kernels import Kernel

Binds = tuple[Any, ...]  # a symbol, its value and its `on`, for each constant in turn
launch_untraced = torch.compiler.disable(Launcher.__call__)
_BREAK = (
    "a kernel needs tensors for all its arrays, and Const objects made before the compiled call"
)
_CHANGED = (
    "a kernel may read a setting that the compiled function has changed, and a graph would run "
    "before that change. Pass the value as a scalar or a tkl.Const, or change it outside"
)


def _call(kernel: Kernel, args: tuple[Any, ...], kwargs: dict[str, Any], binds: Binds) -> Any:
    return _bound(kernel, binds)(*args, **kwargs)


_call_untraced = torch.compiler.disable(_call, reason=_BREAK)
_call_after_changes = torch.compiler.disable(_call, reason=_CHANGED)


def call(kernel: Kernel, args: tuple[Any, ...], kwargs: dict[str, Any], binds: Binds = ()) -> Any:
    definition, values = kernel._definition, args
    if kwargs or len(args) != kernel._positional:
        # Not `_in_order`: a trace would guard on its table, and write wrong entries to it.
        matched = kernel._match(args, kwargs)
        matched.apply_defaults()
        values = tuple(matched.arguments.values())
    if not arguments.are_tensors(definition, values):
        return _call_untraced(kernel, args, kwargs, binds)
    pairs = zip(definition.passed, values, strict=True)
    values = tuple(x if parameter.scalar is None else _scalar(x) for parameter, x in pairs)
    # After a graph break PyTorch may give up on this frame, and run it as plain Python.
    encoded = _encoded(definition, values) if torch.compiler.is_dynamo_compiling() else None
    if encoded is None or not torch.compiler.is_dynamo_compiling():
        return _call_untraced(kernel, args, kwargs, binds)
    handles = [x if n % 3 else handle_of(x) for n, x in enumerate(binds)]
    name = _operator_name(handle_of(kernel), handle_of(kernel._backward.formula()), *handles)
    if _reads_changed_setting(name, *[x for x in encoded[: len(values)] if isinstance(x, str)]):
        return _call_after_changes(kernel, args, kwargs, binds)
    # Under a transform, `requires_grad` does not tell whether the graph will hold a backward.
    for position, value in enumerate(encoded):
        if isinstance(value, torch.Tensor) and (
            is_transformed() or (value.requires_grad and torch.is_grad_enabled())
        ):
            encoded[position] = _uncached(value)
            break
    return getattr(torch.ops.shark_tk, name).default(*encoded)


class Bound:
    """What `bind` gives in a trace, where no kernel can be made. The operator does the binding."""

    def __init__(self, kernel: Kernel, binds: Binds = ()) -> None:
        self._kernel, self._binds = kernel, binds

    def bind(self, constants: Mapping[Expr, int], *, on: str | None = None) -> Bound:
        added = [x for sym, n in constants.items() for x in (sym, guard_scalar(n), on)]
        return Bound(self._kernel, (*self._binds, *added))

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        if torch.compiler.is_dynamo_compiling():
            return call(self._kernel, args, kwargs, self._binds)
        return _bound(self._kernel, self._binds)(*args, **kwargs)

    def __getattr__(self, name: str) -> Any:
        """For one that the compiled function has handed out."""
        if name.startswith("_"):
            raise AttributeError(name)
        return getattr(_bound(self._kernel, self._binds), name)


@functools.lru_cache(maxsize=256)
def _bound(kernel: Kernel, binds: Binds) -> Kernel:
    for sym, value, on in zip(binds[::3], binds[1::3], binds[2::3], strict=True):
        kernel = kernel.bind({sym: value}, on=on)
    return kernel


def _encoded(definition: Definition, values: tuple[Any, ...]) -> list[Any] | None:
    try:
        return list(arguments.encode(definition, values, traced_consts.spell))
    except traced_consts.OpaqueError:
        return None


@torch.compiler.assume_constant_result
def _operator_name(kernel: Any, formula: Any, *handles: Any) -> str:
    """`formula` is there to be guarded: a graph holds the backward that it was traced with."""
    binds = tuple(x if n % 3 else object_of(x) for n, x in enumerate(handles))
    return operator_of(_bound(object_of(kernel), binds)).name


@torch.compiler.assume_constant_result
def _reads_changed_setting(name: str, *consts: str) -> bool:
    function = OPERATORS[name].definition.function
    return is_change_deferred([function, *map(arguments.read_const, consts)])


@torch.compiler.allow_in_graph
def _uncached(tensor: torch.Tensor) -> torch.Tensor:
    """Keeps a graph out of AOTAutograd's disk cache, which takes none with a foreign function.

    That cache knows a backward by its forward alone. It would outlive an edit of the backward,
    and call operators that nothing in the new process has defined.
    """
    return tensor


def _scalar(value: Any) -> Any:
    """A float that varies goes as a tensor. As a number, each value would compile a new graph."""
    if isinstance(value, float):
        return value if has_static_value(value) else torch.ones((), dtype=torch.float64) * value
    return torch.as_tensor(value) if hasattr(value, "ndim") else value
