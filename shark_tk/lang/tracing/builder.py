"""The builder that a running kernel function adds its operations to.

It knows which scopes are open, shares equal scalars, folds constants and enforces the limits.
"""

from __future__ import annotations

import contextlib
import math
import sys
from collections.abc import Callable, Collection, Hashable, Iterator, Mapping, Sequence
from contextvars import ContextVar, copy_context
from dataclasses import dataclass, field
from typing import Any, cast

import numpy as np

from shark_tk import limits
from shark_tk.errors import BadTypeError, BadValueError, LimitError, Location
from shark_tk.ir import default_floats, dtypes, ops, symbolic
from shark_tk.ir.core import Environment, Op, Primitive, Region, Value
from shark_tk.ir.dtypes import Array, DType
from shark_tk.ir.polynomials import Polynomials
from shark_tk.ir.symbolic import Dim, Shape, Symbol

active: ContextVar[TraceBuilder | None] = ContextVar("shark_tk builder", default=None)
active_builder: Callable[[], TraceBuilder | None] = active.get  # no wrapper: every launch asks


def current_builder() -> TraceBuilder:
    builder = active.get()
    if builder is None:
        raise BadTypeError(
            "this works only inside a running kernel. Call it from a function that is decorated "
            "with @tk.gen.thread or @tk.gen.kernel.",
            Location.of_caller(),
        )
    return builder


@dataclass(eq=False)
class Scope:
    """A region being built. A tile may be used only while its scope is open."""

    region: Region = field(default_factory=Region)
    path: Hashable = ()  # names this loop or branch, alike each time that the kernel reaches it
    children: int = 0  # the loops and branches that have been opened directly in it
    iterations: int = 0  # of the loops that have been unrolled directly in it
    is_open: bool = False
    scalars: dict[tuple[Any, ...], Op] = field(default_factory=dict)  # for sharing equal ones
    symbols: set[Symbol] = field(default_factory=set)  # those that a `define` in it binds


class TraceBuilder:
    """Records operations. The debugger's subclass runs them instead."""

    is_running = False  # operations are evaluated at once, so tiles have values
    is_dry_run = False  # the kernel is traced only to learn something, so `print` is silent

    def __init__(
        self, grid: Shape, constants: dict[Symbol, int], workload: Collection[Symbol]
    ) -> None:
        self.grid = grid
        self.constants = constants
        self.dtypes: dict[Any, DType] = {}  # what each DTypeVar stands for
        self.scopes: list[Scope] = []
        self.polynomials = Polynomials()
        # For each variable that control flow left without a value: its cell, and the reason.
        self.undefined: dict[str, tuple[object, str]] = {}
        self.after_iteration: list[Callable[[], None]] = []  # to call when an unrolled one ends
        # Constants that Python may read, but whose operations must stay. See `_fold`.
        self.unfolded: dict[Value, ops.Constant] = {}
        self._workload = workload
        self._operations = 0
        self.iterations = 0

    def run(self, function: Callable[[], None]) -> Region:
        """Call a function with this builder active, and give what it recorded.

        It runs in a copy of the context, so that not even Ctrl-C can leave the builder active.
        """
        context = copy_context()
        context.run(active.set, self)
        with self.inside(Scope()) as scope:
            context.run(function)
        return scope.region

    def audit(self) -> Collection[Hashable]:
        """In the debugger, raise what tracing would for the kernel's use of Python state.

        It gives the addresses of the state from outside that loops and branches do not carry.
        """
        return ()

    @contextlib.contextmanager
    def inside(self, scope: Scope) -> Iterator[Scope]:
        self.scopes.append(scope)
        scope.is_open = True
        try:
            yield scope
        finally:
            scope.is_open = False
            self.scopes.pop()

    @contextlib.contextmanager
    def recording(self) -> Iterator[None]:
        """Record operations for a while, in the debugger too."""
        was_running, self.is_running = self.is_running, False
        try:
            yield
        finally:
            self.is_running = was_running

    def emit(
        self, primitive: Primitive, operands: Sequence[Value], regions: Sequence[Region] = ()
    ) -> Op:
        """Add an operation. The result may be an equal earlier one, or a folded constant."""
        self.count_operation()
        # Equal scalars are one value, so that `x[lo:hi]` and `y[lo:hi]` get one extent.
        key = (primitive, *operands)
        is_shared = primitive.is_pure and not any(x.shape for x in operands)
        if is_shared:
            for scope in self.scopes:
                if known := scope.scalars.get(key):
                    return known
        op = Op(primitive, operands, Location.of_caller(), regions)
        if any(len(result.shape) > limits.TILE_AXES for result in op.results):
            raise LimitError(f"this tile exceeds the limit of {limits.TILE_AXES} axes")
        if folded := _fold(op, self.unfolded):
            constant, is_final = folded
            if is_final:
                return self.emit(constant, [])
            self.unfolded[op.result] = constant
        self._record(op)
        if is_shared and not any(result.shape for result in op.results):
            self.scopes[-1].scalars[key] = op
        return op

    def resolve(self, dim: Dim) -> Dim:
        """Fold the constants into an expression, and check that the rest will have values."""
        resolved = symbolic.substitute(dim, self.constants)
        if not isinstance(resolved, int) and resolved.is_Number:
            raise BadValueError(f"`{symbolic.show(dim)}` is {resolved}, which is not an integer")
        for sym in symbolic.symbols_in([resolved]):
            if not symbolic.is_value_symbol(sym) and sym not in self._workload:
                raise BadValueError(no_value_message(sym))
        if not self.sees([resolved]):
            raise BadValueError("this extent comes from a loop or branch that has ended")
        return resolved

    def sees(self, dims: Sequence[Dim]) -> bool:
        """Whether the data that these extents depend on is in scope."""
        computed = symbolic.value_symbols_in(dims)
        return all(any(sym in scope.symbols for scope in self.scopes) for sym in computed)

    def define(self, dim: Dim) -> None:
        """Make the scalars in a polynomial available as symbols."""
        for sym in symbolic.by_name(symbolic.symbols_in([dim])):
            if not self.sees([sym]):
                value = self.polynomials.opaque[sym]
                if value.dtype is not dtypes.index:
                    value = self.emit(ops.Cast(dtypes.index), [value]).result
                self.emit(ops.Define(sym), [value])
                self.scopes[-1].symbols.add(sym)

    def array_of(self, value: Value) -> Array | None:
        """The elements of a value, in the debugger."""
        return None

    def origin_of(self, value: Value) -> Location | None:
        return value.op.location if value.op else None

    def value_of(self, dim: Dim) -> int | None:
        """The value of an expression, in the debugger."""
        return None

    def note_mean(self, total: Value, terms: Value, axes: tuple[int, ...]) -> None:
        """Lets the debugger see that padding changes a mean, though it leaves the sum alone."""

    def count_iteration(self) -> None:
        self.iterations += 1
        self.scopes[-1].iterations += 1
        if self.iterations > limits.UNROLLED_ITERATIONS:
            raise _runaway(f"{limits.UNROLLED_ITERATIONS:,} unrolled iterations")

    def count_operation(self) -> None:
        self._operations += not self.is_running
        if self._operations > limits.TRACED_OPERATIONS:
            raise _runaway(f"{limits.TRACED_OPERATIONS:,} traced operations")

    def _record(self, op: Op) -> None:
        self.scopes[-1].region.ops.append(op)


def no_value_message(sym: Symbol) -> str:
    return (
        f"the symbol {sym} has no value: no argument's shape gives it. Make it a constant with "
        f"`constants={{{sym}: ...}}` or `kernel.bind({{{sym}: ...}})`, or add a parameter "
        f"annotated with {sym}."
    )


def _runaway(limit: str) -> LimitError:
    return LimitError(
        f"the kernel exceeds the limit of {limit}. A loop over Python values is unrolled while "
        "tracing: use tkl.range for a real loop."
    )


@contextlib.contextmanager
def unstepped() -> Iterator[None]:
    """Suspends pdb, which should not stop in a dry run, since tiles have no values there."""
    stepper = sys.gettrace()
    sys.settrace(None)
    try:
        yield
    finally:
        sys.settrace(stepper)


def _fold(op: Op, unfolded: Mapping[Value, ops.Constant]) -> tuple[ops.Constant, bool] | None:
    """Arithmetic on constants is constant, so `if BM % 2 == 0` picks its branch while tracing.

    It gives the constant, and whether that can replace the operation. It cannot where a decision
    differs between default floats and their f64 versions: only the whole trace says which counts.
    """
    if not isinstance(op.primitive, ops.Pointwise):
        return None
    arrays, wide_arrays = [], []
    for operand in op.operands:
        primitive = unfolded.get(operand, operand.primitive)
        if (number := ops.constant_of(primitive)) is None:
            return None
        arrays.append(np.array(number, operand.dtype.numpy))
        if not operand.dtype.is_float:
            wide_arrays.append(arrays[-1])
        elif isinstance(primitive, ops.Constant) and primitive.f64_value is not None:
            wide_arrays.append(np.array(primitive.f64_value))
    env, is_default = cast(Environment, None), len(wide_arrays) == len(arrays)
    reads_wide = is_default and default_floats.is_widening(op)
    result = op.primitive.evaluate(env, *(wide_arrays if reads_wide else arrays)).item()
    if math.isnan(result):
        return None  # a Python float would lose the NaN's bits
    wide = default_floats.f64_primitive(op) if is_default else None
    f64_value = wide.evaluate(env, *wide_arrays).item() if wide else None
    is_final = not any(x in unfolded for x in op.operands)
    if is_default and default_floats.is_decision(op):
        is_final &= op.primitive.evaluate(env, *wide_arrays).item() == result
    return ops.Constant(op.result.dtype, result, f64_value), is_final
