"""Every private part of PyTorch that we use, and the least version that operators need.

Any release of PyTorch may drop one of these. Each that a plain launch uses has a public fallback.
Without one of the others, `require_operators` says so, and plain launches still work.
"""

from __future__ import annotations

import contextlib
import operator
import re
import sys
from collections.abc import Callable, Collection, Iterator, Sequence
from types import CodeType
from typing import Any

import torch
from torch.autograd import forward_ad

from shark_tk.errors import Error

VERSION = tuple(map(int, re.findall(r"\d+", torch.__version__)[:2]))
LEAST_VERSION = 2, 8
_LEAST = "{}.{}".format(*LEAST_VERSION)
_ADVICE = f"Upgrade shark_tk, or use PyTorch {_LEAST} to 2.14"
_missing: list[str] = []


class PyTorchVersionError(Error, RuntimeError):
    """This PyTorch lacks something that operators need."""


def _find(path: str) -> Any:
    found: Any = torch
    for name in path.split("."):
        found = getattr(found, name, None)
    return found


def _required(path: str) -> Any:
    if (found := _find(path)) is None:
        _missing.append(f"torch.{path}")
    return found


def require_operators() -> None:
    if VERSION < LEAST_VERSION:
        problem = f"needs PyTorch {_LEAST} or later, but this is {torch.__version__}"
    elif _missing:
        problem = f"needs `{_missing[0]}`, which PyTorch {torch.__version__} lacks. {_ADVICE}"
    else:
        return
    raise PyTorchVersionError(
        "a kernel under autograd, torch.compile, torch.export, torch.func, a mode or a tensor "
        f"subclass {problem}. A plain launch still works, as under `torch.no_grad()`."
    )


# What a plain launch uses.


def _are_tensors_faked() -> bool:
    """A public test for a tracing dispatch mode, which changes the type of a new tensor.

    A mode that traces and leaves the type alone is also a function mode, which `routing` sees.
    """
    return type(torch.empty(0)) is not torch.Tensor


def _are_tensors_wrapped() -> bool:
    """A public test for `torch.func`, whose `grad` and `jvp` wrap every new tensor.

    It misses `vmap`, where a direct launch refuses the batched tensors and so falls back.
    """
    return not has_storage(torch.empty(0))


def _has_address(tensor: torch.Tensor) -> bool:
    try:
        tensor.data_ptr()
    except RuntimeError:
        return False
    return True


class _Unknown:
    """Stands in for a module that has lost its flag."""

    _current_level = 0  # so the tensors themselves are asked for tangents
    _is_profiler_enabled = False


_forward_ad: Any = forward_ad if hasattr(forward_ad, "_current_level") else _Unknown
_profiler: Any = _Unknown
# In an older PyTorch the operator would raise, and a profile is not worth that.
if hasattr(torch.autograd.profiler, "_is_profiler_enabled") and VERSION >= LEAST_VERSION:
    _profiler = torch.autograd.profiler
dispatch_modes = _find("_C._len_torch_dispatch_stack") or _are_tensors_faked
_is_jit_tracing = _find("_C._is_tracing") or _find("jit.is_tracing")
is_transformed = _required("_C._are_functorch_transforms_active") or _are_tensors_wrapped
has_storage: Callable[[torch.Tensor], bool] = _find("_C._has_storage") or _has_address
# What `torch.compile` calls on each new frame, while a compiled function is running.
frame_hook = _find("_C._dynamo.eval_frame.get_eval_frame_callback") or (lambda: None)
vendor_device_type = _find("_C._get_privateuse1_backend_name") or (lambda: "privateuseone")
raw_stream = _find("_C._cuda_getCurrentRawStream") or (  # with no `Stream` object to make
    lambda index: torch.cuda.current_stream(index).cuda_stream
)
empty_strided_cpu = _find("_C._dynamo.guards._empty_strided_cpu")  # three times `empty`'s speed
EXTENSION_PATH: str = torch._C.__file__

# `is_intercepted` is false if the calls give these results, and the variables have these values.
UNINTERCEPTED_CALLS = (dispatch_modes, 0), (is_transformed, False), (_is_jit_tracing, False)
UNINTERCEPTED_VARIABLES = (
    (_forward_ad, "_current_level", -1),
    (_profiler, "_is_profiler_enabled", False),
)


def is_intercepted(values: Sequence[Any]) -> bool:
    """Whether a dispatch mode, transform, tracer, forward mode or the profiler must see this."""
    return bool(
        dispatch_modes()
        or is_transformed()
        or _is_jit_tracing()
        or (_forward_ad._current_level >= 0 and any(map(has_tangent, values)))
        or _profiler._is_profiler_enabled
    )


def has_tangent(value: Any) -> bool:
    return (
        _forward_ad._current_level >= 0
        and isinstance(value, torch.Tensor)
        and forward_ad.unpack_dual(value).tangent is not None
    )


# What only operators use.

# A batch of gradients, as `jacobian(vectorize=True)` makes. It takes few operators.
is_legacy_batch = _required("_C._functorch.is_legacy_batchedtensor")
# An autograd function that records at one level of `torch.func`, as PyTorch's own operators do.
SingleLevelFunction = _required("autograd.function._SingleLevelFunction")
_allow_single_level = _required("_functorch.utils.enable_single_level_autograd_function")
_set_forward_mode = _required("autograd.forward_ad._set_fwd_grad_enabled")
_below_autograd = _required("_C._AutoDispatchBelowAutograd")
_AFTER_AUTOGRAD = _required("_C._after_autograd_keyset")


_unwrap_batch, wrap_batch, _peek_transform, _pop_transform, _push_transform, _TransformType = (
    _required(f"_C._functorch.{name}")
    for name in (
        "_unwrap_batched",
        "_add_batch_dim",
        "peek_interpreter_stack",
        "pop_dynamic_layer_stack",
        "push_dynamic_layer_stack",
        "TransformType",
    )
)
_unwrap_if_dead = _required("_C._functorch.unwrap_if_dead")
_transforms = _required("_C._functorch.get_interpreter_stack")
is_exporting = _required("compiler.is_exporting")


def unwrap_batch(tensor: torch.Tensor, level: int) -> tuple[torch.Tensor, int | None]:
    """The tensor as it is outside a `vmap`, and its mapped dim.

    One that a backward has saved may still be wrapped by a `torch.func.vjp` that has ended.
    """
    while (inner := _unwrap_if_dead(tensor)) is not tensor:
        tensor = inner
    return _unwrap_batch(tensor, level)  # type: ignore[no-any-return]


def innermost_vmap() -> int | None:
    """Its level, if the innermost transform is a `vmap` and nothing else must see operators."""
    transform = _peek_transform()
    if transform is None or transform.key() != _TransformType.Vmap:
        return None
    is_watched = dispatch_modes() or _is_jit_tracing() or _profiler._is_profiler_enabled
    return None if is_watched else transform.level()


def is_under_grad_transform() -> bool:
    return any(x.key() == _TransformType.Grad for x in _transforms() or ())


class OutsideInnermostTransform:
    def __enter__(self) -> None:
        self._transform = _pop_transform()

    def __exit__(self, *exception: object) -> None:
        _push_transform(self._transform)


def is_forward_mode() -> bool:
    return bool(_forward_ad._current_level >= 0)


def is_compiler_imported() -> bool:
    return "torch._dynamo" in sys.modules


def apply_single_level(function: Any, *args: Any) -> Any:
    with _allow_single_level() if is_transformed() else contextlib.nullcontext():
        return function.apply(*args)


def call_below_autograd(overload: Any, keyset: Any, args: Sequence[Any]) -> Any:
    with _below_autograd():
        return overload.redispatch(keyset & _AFTER_AUTOGRAD, *args)


def call_from_forward(overload: Any, keyset: Any, args: Sequence[Any]) -> Any:
    """A function's forward runs with both modes of AD off, but the outer transforms need them."""
    if not is_transformed():
        return call_below_autograd(overload, keyset, args)
    with torch.enable_grad(), _set_forward_mode(True):
        return call_below_autograd(overload, keyset, args)


def example_of(size: torch.SymInt) -> int | None:
    """The size in the call that is being traced, with no guard. None if it depends on data."""
    return size.node.hint  # type: ignore[no-any-return]


# What `torch.compile` knows of the function that it is tracing.

_is_alias = _required("_C._is_alias_of")


@contextlib.contextmanager
def reading_the_trace() -> Iterator[None]:
    """The parts below exist only during a trace, so `require_operators` cannot look for them."""
    try:
        yield
    except (AttributeError, ImportError) as error:
        raise PyTorchVersionError(
            f"a kernel under torch.compile needs a part that PyTorch {torch.__version__} lacks: "
            f"{error}. {_ADVICE}."
        ) from error


def _translator() -> Any:
    from torch._dynamo.symbolic_convert import InstructionTranslator

    return InstructionTranslator.current_tx()


def changed_objects() -> Iterator[tuple[Any, Collection[str]]]:
    """Each object that the function has changed so far, with the attributes or globals it set."""
    from torch._dynamo.variables import NewGlobalVariable

    output = _translator().output
    effects = output.side_effects
    objects = {id(x): x for x in effects.keepalive}
    for identity, variable in effects.id_to_variable.items():
        if variable.source is not None and effects.is_modified(variable):
            is_global = isinstance(variable, NewGlobalVariable)
            owner = output.global_scope if is_global else objects.get(identity)
            yield owner, effects.store_attr_mutations.get(variable, ())


def changed_tensors() -> Iterator[torch.Tensor]:
    """The graph's inputs that it has written to so far. A NumPy array shows as a tensor."""
    graph = _translator().output.root_tracer.graph
    # An older PyTorch leaves a tensor's version alone when it traces an assignment to an item.
    assignments = graph.find_nodes(op="call_function", target=operator.setitem)
    assigned = [getattr(x.args[0], "meta", {}).get("example_value") for x in assignments]
    for node in graph.find_nodes(op="placeholder"):
        argument = node.meta.get("grapharg")
        fake = getattr(argument, "fake_tensor", None)
        if isinstance(fake, torch.Tensor) and (
            fake.is_inference()  # it has no version to tell by
            or fake._version
            or any(torch.is_tensor(x) and _is_alias(x, fake) for x in assigned)
        ):
            yield argument.example


def traced_callers() -> Iterator[CodeType]:
    frame = _translator().output.current_tx
    while frame is not None:
        yield frame.f_code
        frame = frame.parent


# What `torch.compile` needs before 2.13. Those releases will not change any more.

TAKES_OBJECTS = VERSION >= (2, 13)
_held: list[Any] = []  # traces take turns, under PyTorch's lock


def handle_of(value: Any) -> Any:
    """Guards a traced object's identity, and makes it fit for `assume_constant_result`.

    Before 2.13 such a function takes no instance of a Python class, and the guard of a function is
    on its code alone, which two closures share. The handle is then a place in `_held`.
    """
    if TAKES_OBJECTS:
        return value
    from torch._dynamo.comptime import comptime

    comptime(_hold)
    return _last_held()


def object_of(handle: Any) -> Any:
    """Redeems a handle, once. None if the object exists only in the trace."""
    if TAKES_OBJECTS:
        return handle
    value, _held[handle] = _held[handle], None
    return value


def _hold(context: Any) -> None:
    from torch._dynamo.guards import GuardBuilder, install_guard
    from torch._dynamo.variables import NestedUserFunctionVariable

    local = context.get_local("value")
    variable = local._i_will_not_complain_if_bc_breaks_VariableTracker().realize()
    is_made_here = variable.source is None
    try:
        is_function = is_made_here and isinstance(variable, NestedUserFunctionVariable)
        value = variable.get_function() if is_function else variable.as_python_constant()
    except NotImplementedError:
        value = None if is_made_here else vars(variable).get("value")
    # A tuple's items have guards of their own.
    if not (is_made_here or value is None or isinstance(value, tuple)):
        install_guard(variable.source.make_guard(GuardBuilder.ID_MATCH))
    _held.append(value)


def _last_held() -> int:
    return len(_held) - 1


# `assume_constant_result` does just this, but would import the compiler, which is slow.
vars(_last_held)["_dynamo_marked_constant"] = True
