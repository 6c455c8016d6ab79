"""Joins autograd to the function that `register_backward` was given, or to a derived backward."""

from __future__ import annotations

import itertools
from collections.abc import Callable, Hashable, Sequence
from typing import Any

import torch

from shark_tk.errors import BadTypeError, BadValueError, GradientError
from shark_tk.interop.torch import private
from shark_tk.interop.torch.schema import Decoder, with_settings
from shark_tk.jit.backward import backward_of
from shark_tk.jit.contexts import DebugLaunchContext, entered
from shark_tk.jit.derivatives import backward_arguments, one_per_input
from shark_tk.jit.launcher import Formula, Launcher
from shark_tk.lang.signature import ScalarParameter, Signature

Caller = Callable[[Launcher, Sequence[Any]], Any]  # launches, with a value for each parameter
_Backward = tuple[Launcher | None, list[int]]  # with the argument that each of its results is for

# An operator, so that a compiled graph raises when its backward runs and not when it is traced.
_LIBRARY = torch.library.Library("shark_tk", "FRAGMENT")
_LIBRARY.define("missing_gradient(Tensor[] grads, Tensor like, str problem) -> Tensor")


def _raise_missing(grads: Sequence[Any], like: Any, problem: str) -> None:
    raise GradientError(problem)


def _missing_in_batch(info: Any, dims: Any, *args: Any) -> tuple[Any, int | None]:
    return torch.ops.shark_tk.missing_gradient(*args), dims[1]


torch.library.register_vmap("shark_tk::missing_gradient", _missing_in_batch, lib=_LIBRARY)
_LIBRARY.impl("missing_gradient", _raise_missing, "CompositeExplicitAutograd")
torch.library.register_fake(
    "shark_tk::missing_gradient", lambda grads, like, problem: torch.empty_like(like), lib=_LIBRARY
)


class Gradient:
    """The two halves of an autograd function, for a kernel that mutates nothing."""

    def __init__(self, launcher: Launcher, formula: Formula | None, call: Caller) -> None:
        """`call` launches a derived backward."""
        self._launcher, self._formula, self._call = launcher, formula, call
        self._signature = signature = launcher.signature
        self._name, self._passed = signature.name, signature.passed
        self._decoder = Decoder(signature)
        self._is_derived = formula is None and launcher.definition.can_compile
        self._backwards: dict[Hashable, _Backward] = {}

    def function(self, overload: Any) -> type:
        """The autograd function. It takes the dispatcher's key set and the operator's arguments."""

        def forward(ctx: Any, keyset: Any, *encoded: Any) -> Any:
            output = private.call_from_forward(overload, keyset, encoded)
            self._save(ctx, *self._decoder.decode(encoded), output)
            return output

        def backward(ctx: Any, *grads: Any) -> tuple[Any, ...]:
            return None, *self._backward(ctx, ctx.needs_input_grad[1:], grads)

        return self._class(forward, backward)

    def eager_function(self) -> Any:
        """The same with no operator. It takes the kernel's own arguments."""

        def forward(ctx: Any, *values: Any) -> Any:
            output, state = self._launcher.run(values), entered.get()
            self._save(ctx, values, state.spelled, output)
            is_traced = not isinstance(state.context, DebugLaunchContext)
            # If no trace is current, the kernel has changed its own settings.
            if self._is_derived and is_traced and not ctx.guards:
                ctx.guards = self._launcher.definition.guards_for(values)
            return output

        def backward(ctx: Any, *grads: Any) -> tuple[Any, ...]:
            return tuple(self._backward(ctx, ctx.needs_input_grad, grads))

        return self._class(forward, backward)

    def _class(self, forward: Callable[..., Any], backward: Callable[..., Any]) -> type:
        methods = {"forward": staticmethod(forward), "backward": staticmethod(backward)}
        return type(self._name, (private.SingleLevelFunction,), methods)

    def _save(self, ctx: Any, values: Sequence[Any], constants: str, output: Any) -> None:
        outputs = output if isinstance(output, tuple) else (output,)
        is_kept = self._formula is not None and self._formula.keeps_outputs
        ctx.settings = constants, entered.get().tensor_cores
        if self._is_derived:
            ctx.set_materialize_grads(False)
            ctx.guards = [x for x in self._launcher.definition.guards_for(values) if x.is_current()]
        ctx.values = [None if isinstance(x, torch.Tensor) else x for x in values]
        tensors = [x if isinstance(x, torch.Tensor) else None for x in values]
        ctx.save_for_backward(*tensors, *(x if is_kept else None for x in outputs))

    def _backward(self, ctx: Any, needed: Sequence[bool], grads: tuple[Any, ...]) -> list[Any]:
        saved, count = ctx.saved_tensors, self._decoder.count
        inputs = tuple(x if t is None else t for x, t in zip(ctx.values, saved, strict=False))
        if self._is_derived:
            with with_settings(*ctx.settings):
                return self._derived(ctx, needed, inputs, grads)
        gradients: Sequence[Any] = [None] * count
        if self._formula:
            with with_settings(*ctx.settings):
                returned = self._formula.function(inputs, tuple(saved[count:]), grads)
            gradients = one_per_input(self._signature, returned)
        results = [None] * len(needed)
        for position, (value, gradient) in enumerate(zip(inputs, gradients, strict=True)):
            slot = self._decoder.stand_ins.get(position, position)
            if slot < len(results) and needed[slot]:
                results[slot] = self._checked(position, value, gradient, grads)
        return results

    def _derived(
        self, ctx: Any, needed: Sequence[bool], inputs: Sequence[Any], grads: Sequence[Any]
    ) -> list[Any]:
        if private.frame_hook():  # `torch.compile` would trace the derivation
            return torch.compiler.disable(self._derived)(ctx, needed, inputs, grads)  # type: ignore[no-any-return]
        if not all(x.is_current() for x in ctx.guards):
            raise GradientError(
                f"a Python value that `{self._name}` reads has changed since its launch, so its "
                "backward would be that of another function. Pass the value as an argument.",
                self._signature.location,
            )
        is_used = tuple([x is not None and x.is_floating_point() for x in grads])
        if (key := (tuple(needed), is_used)) not in self._backwards:
            self._backwards[key] = self._backward_for(needed, is_used)
        (backward, slots), results = self._backwards[key], [None] * len(needed)
        if backward:
            cotangents = list(itertools.compress(grads, is_used))
            found = self._call(backward, backward_arguments(self._signature, inputs, cotangents))
            for slot, gradient in zip(slots, found if len(slots) > 1 else [found], strict=True):
                results[slot] = gradient
        return results

    def _backward_for(self, needed: Sequence[bool], is_used: Sequence[bool]) -> _Backward:
        slots = {x.name: self._decoder.stand_ins.get(n, n) for n, x in enumerate(self._passed)}
        wanted = {name: slot for name, slot in slots.items() if slot < len(needed) and needed[slot]}
        used = tuple(x.name for x in itertools.compress(self._signature.returned, is_used))
        backward = backward_of(self._launcher, tuple(wanted), used) if wanted and used else None
        return backward, list(wanted.values())

    def _checked(self, position: int, value: Any, gradient: Any, grads: Sequence[Any]) -> Any:
        parameter = self._passed[position]
        if isinstance(gradient, torch.Tensor) and gradient.shape == value.shape:
            return gradient
        if self._formula is None:
            problem = (
                f"`{self._name}` has no backward, so `{parameter.name}` cannot get a gradient. "
                "A loaded kernel needs one from `register_backward`."
            )
        elif gradient is None and isinstance(parameter, ScalarParameter):
            # A formula's author expects a number there, so None does not mean zero.
            problem = (
                f"the scalar `{parameter.name}` requires grad, but the backward of `{self._name}` "
                "gives it none. Detach it."
            )
        elif gradient is None:
            return None
        else:
            what = f"the gradient that the backward of `{self._name}` gives `{parameter.name}`"
            if not isinstance(gradient, torch.Tensor):
                raise BadTypeError(f"{what} must be a tensor, but is a {type(gradient).__name__}")
            if gradient.shape == self._with_whole_batch(parameter, value, grads):
                return gradient.sum_to_size(value.shape)
            # Autograd would silently sum over any extra dims.
            shapes = f"{tuple(value.shape)}, but has {tuple(gradient.shape)}"
            raise BadValueError(f"{what} must have shape {shapes}")
        if any(x is not None and private.is_legacy_batch(x) for x in grads):
            raise GradientError(problem)
        given = [x.detach() for x in grads if x is not None]
        return torch.ops.shark_tk.missing_gradient(given, value.detach(), problem)

    def _with_whole_batch(self, parameter: Any, value: Any, grads: Sequence[Any]) -> Any:
        """The shape that an input was broadcast to, or None if it has no batch dims."""
        for output, grad in zip(self._signature.returned, grads, strict=True):
            if output.is_batched and parameter.name in self._signature.batched:
                batch = grad.shape[: grad.ndim - len(output.dims)]
                return batch + value.shape[value.ndim - len(parameter.dims) :]
        return None


def refuse_gradients(signature: Signature, values: Sequence[Any]) -> None:
    """Raises if a kernel that writes to its arguments is given a tensor that requires grad."""
    if not torch.is_grad_enabled():
        return
    for parameter, value in zip(signature.passed, values, strict=True):
        if isinstance(value, torch.Tensor) and value.requires_grad:
            raise BadValueError(
                f"`{parameter.name}` requires grad, but `{signature.name}` writes to "
                "its arguments, so it has no backward and would drop the gradient. Use "
                "@tk.gen.kernel and write only to OutputBuffers, detach the tensor, or launch "
                "under `torch.no_grad()`."
            )


def refuse_tangents(signature: Signature, values: Sequence[Any]) -> None:
    """Raises for a tangent, since PyTorch would take the operator's derivative to be zero."""
    for parameter, value in zip(signature.passed, values, strict=True):
        if private.has_tangent(value):
            raise GradientError(
                f"`{parameter.name}` has a forward-mode tangent, which "
                f"`{signature.name}` would drop. Kernels have reverse mode only."
            )


def refuse_wrapped_scalars(signature: Signature, values: Sequence[Any]) -> None:
    """Raises if a launch that bypasses the operator would drop a scalar's derivative.

    Each of `torch.func`'s wrappers shows only its own transform's, so all are unwrapped.
    """
    for parameter, value in zip(signature.passed, values, strict=True):
        if not isinstance(parameter, ScalarParameter) or not isinstance(value, torch.Tensor):
            continue
        while (inner := torch.func.debug_unwrap(value, recurse=False)) is not value:
            if inner.requires_grad or private.is_forward_mode():
                raise BadValueError(
                    f"`{parameter.name}` is being differentiated, but the arrays of "
                    f"`{signature.name}` are not all tensors, so it would drop the "
                    f"gradient. Pass tensors, or `{parameter.name}.item()`."
                )
            value = inner
