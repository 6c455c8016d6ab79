"""A kernel under `jax.jit`, `jax.vmap` and `jax.grad`: a callback to the host, with a backward."""

from __future__ import annotations

import contextvars
import functools
from collections.abc import Callable, Sequence
from typing import Any

import jax
import numpy as np

from shark_tk.errors import BadTypeError, BadValueError
from shark_tk.interop.jax import has_tracer
from shark_tk.ir.core import BufferRole
from shark_tk.jit.arguments import describe_value
from shark_tk.jit.backward import backward_of
from shark_tk.jit.contexts import entered
from shark_tk.jit.derivatives import backward_arguments, check_differentiable, one_per_input
from shark_tk.jit.launcher import Launcher
from shark_tk.jit.mapping import mapped_definition
from shark_tk.jit.spec import LaunchSpec
from shark_tk.lang.signature import BufferParameter, ScalarParameter
from shark_tk.runtime.arrays.device_arrays import ArraySpec
from shark_tk.runtime.devices.device import placement


def launch(launcher: Launcher, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    signature = launcher.signature
    if signature.mutated or not signature.returned:
        raise BadTypeError(
            f"`{launcher.name}` returns nothing or writes to an argument, so JAX cannot transform "
            "it. Declare it with @tk.gen.kernel, and write only to OutputBuffers."
        )
    context = contextvars.copy_context()
    context.run(placement.set, placement.get()._replace(stream=None))
    outputs = _TracedLaunch(launcher, launcher.in_order(args, kwargs), context).run()
    return outputs[0] if len(outputs) == 1 else outputs


class _TracedLaunch:
    """One call. JAX sees only its *operands*: its own arrays, and traced scalars.

    JAX runs a backward later, and a callback on another thread, so both are given `context`.
    """

    def __init__(
        self, launcher: Launcher, values: Sequence[Any], context: contextvars.Context
    ) -> None:
        self._launcher, self._context, self._signature = launcher, context, launcher.signature
        self._given = values
        self._positions = []
        for position, (x, value) in enumerate(zip(self._signature.passed, values, strict=True)):
            if isinstance(x, BufferParameter):
                if isinstance(value, jax.Array):
                    self._positions.append(position)
                elif not (hasattr(value, "dtype") or (value is None and x.is_optional)):
                    raise BadTypeError(f"`{x.name}` takes an array, but got {type(value).__name__}")
            elif isinstance(value, jax.core.Tracer):
                if not isinstance(x, ScalarParameter):
                    raise BadTypeError(
                        f"`{x.name}` decides what is compiled, so JAX must not trace it. Pass a "
                        "Python value, or list it in `static_argnames`."
                    )
                self._positions.append(position)

    def run(self) -> tuple[Any, ...]:
        operands = [self._given[n] for n in self._positions]
        try:
            self._spec = self._context.copy().run(self._checked)
        except BadTypeError as error:
            if "64." in error.args[0] and jax.dtypes.canonicalize_dtype(np.int64) != np.int64:
                error.args = (f"{error.args[0]} JAX needs `jax_enable_x64` for that.",)
            raise
        self._given = self._with([None] * len(operands))  # JAX keeps a callback, but no tracer
        function = jax.custom_vjp(self._call)
        function.defvjp(self._forward, self._backward, symbolic_zeros=True)
        return tuple(function(*operands))

    def _checked(self) -> LaunchSpec:
        """An error in a callback would lose its type, so all that can be checked is checked now."""
        parts: list[Any] = []
        for x, value in zip(self._signature.passed, self._given, strict=True):
            if isinstance(x, BufferParameter) and value is not None:
                dtype, shape = np.dtype(value.dtype), tuple(value.shape)
                parts.append(ArraySpec(dtype, shape, is_direct=True, is_writable=False))
            else:
                parts.append(describe_value(x, value))
        spec = self._launcher.checked(entered.get(), parts)
        scalars = zip(self._signature.passed, self._given, strict=True)
        spec.check_scalars([_example(y) for x, y in scalars if isinstance(x, ScalarParameter)])
        if self._launcher.definition.can_compile:
            self._launcher.definition.trace(spec.specialization)
        return spec

    def _with(self, operands: Sequence[Any]) -> list[Any]:
        replaced = dict(zip(self._positions, operands, strict=True))
        return [replaced.get(n, x) for n, x in enumerate(self._given)]

    def _call(self, *operands: Any) -> tuple[Any, ...]:
        shapes = {x.name: x.shape for x in self._spec.buffers}
        for x in self._signature.returned:
            if x.like in shapes:
                shapes[x.name] = shapes[x.like]
        results = [
            jax.ShapeDtypeStruct(shapes[x.name], jax.dtypes.canonicalize_dtype(x.dtype.numpy))
            for x in self._spec.allocated
            if x.role is BufferRole.OUTPUT
        ]
        ranks = [np.ndim(x) for x in operands]

        def on_host(*arrays: Any) -> tuple[Any, ...]:
            levels = np.ndim(arrays[0]) - ranks[0] if arrays else 0
            values = self._with(list(map(np.asarray, arrays)))
            found = self._context.copy().run(self._mapped, self._launcher, values, levels)
            return tuple(np.asarray(x, y.dtype) for x, y in zip(found, results, strict=True))

        if not has_tracer(operands, {}):
            return tuple(map(jax.numpy.asarray, on_host(*operands)))
        return tuple(jax.pure_callback(on_host, results, *operands, vmap_method="expand_dims"))

    def _mapped(self, launcher: Launcher, values: list[Any], levels: int) -> Sequence[Any]:
        """Each operand has a leading dim for each `vmap`, which is 1 if that does not map it."""
        if not levels:
            found = launcher.run(values)
            return found if isinstance(found, tuple) else [found]
        lengths = {n: len(values[n]) for n in self._positions}
        size = next((x for x in lengths.values() if x != 1), 1)
        if levels > 1 or not launcher.definition.can_compile:
            items = [
                [x[item % lengths[n]] if n in lengths else x for n, x in enumerate(values)]
                for item in range(size)
            ]
            results = [self._mapped(launcher, x, levels - 1) for x in items]
            return list(map(np.stack, zip(*results, strict=True)))
        passed, declared = launcher.signature.passed, self._spec.specialization.declared
        mapped = [n for n, length in lengths.items() if length == size]
        moved = [x[0] if n in lengths and n not in mapped else x for n, x in enumerate(values)]
        for n in mapped:
            if isinstance(x := passed[n], BufferParameter):
                moved[n] = np.moveaxis(values[n], 0, -1 - len(x.dims))
            else:
                moved[n] = values[n].astype(declared[x.name].dtype.numpy)
        found = self._mapped(_vmapped(launcher, tuple(passed[n].name for n in mapped)), moved, 0)
        pairs = zip(found, launcher.signature.returned, strict=True)
        return [np.moveaxis(y, -1 - len(x.dims), 0) for y, x in pairs]

    def _forward(self, *primals: Any) -> tuple[Any, Any]:
        operands = [x.value for x in primals]
        outputs = self._inner(self._launcher, self._with(operands))
        formula = self._formula()
        kept = outputs if formula and formula.keeps_outputs else [None] * len(outputs)
        # Which are wanted travels as structure, since JAX would trace a bool.
        return outputs, (operands, kept, [() if x.perturbed else None for x in primals])

    def _inner(self, launcher: Launcher, values: Sequence[Any]) -> tuple[Any, ...]:
        """A launch that an outer transformation can differentiate in its turn."""
        return _TracedLaunch(launcher, values, self._context).run()

    def _formula(self) -> Any:
        """The library's own backwards are written for PyTorch."""
        return None if self._launcher.operator_name else self._launcher.backward.formula()

    def _backward(self, saved: Any, cotangents: Sequence[Any]) -> tuple[Any, ...]:
        (operands, outputs, marks), passed = saved, self._signature.passed
        values, is_zero = self._with(operands), jax.custom_derivatives.SymbolicZero
        pairs = zip(self._positions, operands, marks, strict=True)
        wanted = tuple(passed[n].name for n, x, mark in pairs if mark == () and _is_float(x))
        if formula := self._formula():
            grads = [_zeros(x) if isinstance(x, is_zero) else x for x in cotangents]
            call: Callable[..., Any] = self._context.copy().run
            returned = call(formula.function, tuple(values), tuple(outputs), tuple(grads))
            names = [x.name for x in passed]
            gradients = dict(zip(names, one_per_input(self._signature, returned), strict=True))
            for x in passed:
                if (
                    isinstance(x, ScalarParameter)
                    and x.name in wanted
                    and gradients[x.name] is None
                ):
                    raise BadValueError(
                        f"the scalar `{x.name}` is being differentiated, but the backward of "
                        f"`{self._launcher.name}` gives it no gradient"
                    )
        else:
            check_differentiable(self._launcher.definition)
            given = zip(self._signature.returned, cotangents, strict=True)
            used = {x.name: g for x, g in given if not isinstance(g, is_zero) and _is_float(g)}
            gradients = {}
            if wanted and used:
                backward = backward_of(self._launcher, wanted, tuple(used))
                arguments = backward_arguments(self._signature, values, list(used.values()))
                gradients = dict(zip(wanted, self._inner(backward, arguments), strict=True))
        found = [
            gradients.get(passed[n].name) if passed[n].name in wanted else None
            for n in self._positions
        ]
        return tuple(
            x if x is None else x.astype(y.dtype) for x, y in zip(found, operands, strict=True)
        )


@functools.lru_cache(maxsize=256)
def _vmapped(launcher: Launcher, names: tuple[str, ...]) -> Launcher:
    return launcher.derived(mapped_definition(launcher.definition, names), launcher.bound)


def _is_float(x: Any) -> bool:
    return bool(jax.numpy.issubdtype(x.dtype, jax.numpy.floating))


def _zeros(cotangent: Any) -> Any:
    """An integer output's cotangent has JAX's `float0`, which no array can have."""
    return jax.numpy.zeros(cotangent.shape, cotangent.dtype if _is_float(cotangent) else None)


def _example(scalar: Any) -> Any:
    return np.zeros(scalar.shape, scalar.dtype) if isinstance(scalar, jax.core.Tracer) else scalar
