"""Launches a derived backward, which can take several dispatches."""

from __future__ import annotations

import dataclasses
import functools
import inspect
import math
import operator
from collections.abc import Hashable, Mapping, Sequence
from typing import Any, NamedTuple

from shark_tk.compiler.autodiff import dispatches
from shark_tk.compiler.autodiff.tapes import Gauge, UniqueNames
from shark_tk.compiler.passes.addressing import batch_symbol
from shark_tk.compiler.passes.batching import add_batch_dims
from shark_tk.compiler.passes.specialize import clone_program
from shark_tk.ir import dtypes, symbolic
from shark_tk.ir.core import Buffer, BufferRole, Program
from shark_tk.ir.dtypes import DType
from shark_tk.ir.symbolic import Symbol
from shark_tk.jit.arguments import as_argument, describe_value
from shark_tk.jit.chunking import choose_chunks
from shark_tk.jit.contexts import ContextState, entered
from shark_tk.jit.definition import Definition, variant_key
from shark_tk.jit.derivatives import backward_definition, buffer_parameter
from shark_tk.jit.launcher import Bindings, Constants, Launcher
from shark_tk.lang.buffer_types import InputBuffer, OutputBuffer, TemporaryBuffer
from shark_tk.lang.grid import unlimited_grid
from shark_tk.lang.signature import (
    BufferParameter,
    Parameter,
    Signature,
    Specialization,
    SymbolParameter,
)
from shark_tk.lang.state.guards import Guards
from shark_tk.lang.symbols import show_dim
from shark_tk.native.launches import MISS
from shark_tk.runtime.devices.device import placement
from shark_tk.targets import Target
from shark_tk.targets.gpu import GpuTarget

_KINDS = {
    BufferRole.INPUT: InputBuffer,
    BufferRole.OUTPUT: OutputBuffer,
    BufferRole.TEMPORARY: TemporaryBuffer,
}
_MOST_CACHED = 1024
# For each buffer with batch dims, whether it is broadcast along each of its own.
BatchPattern = Mapping[str, tuple[bool, ...]]


class DispatchLauncher(Launcher):
    """Takes a backward's arguments, and then the values of `symbols`."""

    def __init__(self, program: Program, given: Specialization, guards: Guards) -> None:
        """The program has each buffer's batch dims written out."""
        signature, buffers = given.signature, {x.name: x for x in program.buffers}
        inputs = [x for x in program.buffers if not x.is_written]
        known = {*given.workload, *symbolic.symbols_in(dim for x in inputs for dim in x.shape)}
        self.symbols = [x for x in program.workload if x not in known]
        names = UniqueNames([*buffers, *(x.name for x in signature.parameters)])
        parameters: list[Parameter] = [
            dataclasses.replace(x, type=_parameter(buffers[x.name]).type.of(x.dtype))
            if isinstance(x, BufferParameter) and x.is_batched and x.name in buffers
            else x
            for x in signature.passed
        ]
        for sym in self.symbols:
            declaration = inspect.Parameter(names.fresh("size"), inspect.Parameter.KEYWORD_ONLY)
            parameters.append(SymbolParameter(declaration, sym))
        order = dict.fromkeys([*(x.name for x in signature.returned), *buffers])
        parameters += [
            _parameter(buffers[x]) for x in order if x in buffers and buffers[x].is_written
        ]
        grid = unlimited_grid(program.grid)
        own = dataclasses.replace(signature, parameters=parameters, grid=grid)

        def source(case: Specialization) -> tuple[Program, Guards]:
            copy = clone_program(program)
            copy.buffers, copy.scalars = case.buffers, case.scalars
            copy.workload = symbolic.by_name(case.workload)
            return copy, guards

        super().__init__(Definition(own, source), ((None, given.constants),))

    def outputs(self, values: Sequence[Any]) -> dict[str, Any]:
        result, returned = self.run(values), self.signature.returned
        results = (result,) if len(returned) == 1 else result
        return {x.name: y for x, y in zip(returned, results, strict=True)}


def _parameter(buffer: Buffer) -> BufferParameter:
    dims = list(map(show_dim, buffer.shape))
    return buffer_parameter(buffer.name, _KINDS[buffer.role], dims, buffer.dtype)


class BackwardPlan:
    """The dispatches for one specialisation and one pattern of batch dims."""

    def __init__(
        self, definition: Definition, given: Specialization, pattern: BatchPattern, is_gpu: bool
    ) -> None:
        program, self.guards = definition.source(given)
        self.dtypes = {x.name: x.dtype for x in given.buffers if x.role is BufferRole.OUTPUT}
        self.is_gpu = is_gpu
        program = _with_batch(program, given.signature, pattern)
        launcher = functools.partial(DispatchLauncher, given=given, guards=self.guards)
        measuring = dispatches.measuring_dispatch(program)
        self.measuring = launcher(measuring) if measuring else None
        self.gauges = {x.name: x.symbol for x in program.buffers if isinstance(x, Gauge)}
        self.dispatches = dispatches.plan_dispatches(program, self.dtypes, is_gpu)
        self.launchers = [launcher(x.program) for x in self.dispatches]
        first, *others = self.launchers
        is_whole = not (others or self.measuring or first.symbols or self.dispatches[0].copied)
        self.only = first if is_whole else None  # if that takes and gives just what a backward does

    def sizes(self, values: Mapping[Symbol, int]) -> list[tuple[int, ...]]:
        """The further arguments of each dispatch."""
        return [
            tuple(map({**values, **choose_chunks(x, values, self.is_gpu)}.__getitem__, y.symbols))
            for x, y in zip(self.dispatches, self.launchers, strict=True)
        ]

    def measured(self, arguments: Sequence[Any]) -> dict[Symbol, int]:
        """The values of the symbols that depend on data. This waits for the device."""
        assert self.measuring is not None
        found = self.measuring.outputs(arguments)
        if stream := placement.get().stream:
            stream.sync()
        arrays = {self.gauges[name]: as_argument(name, x) for name, x in found.items()}
        return {sym: int(y.view(x).max(initial=0)) for sym, (x, y) in arrays.items()}


def _with_batch(program: Program, signature: Signature, pattern: BatchPattern) -> Program:
    """A gradient has its input's batch dims, so one that is broadcast is shared like any other."""
    if not (rank := max(map(len, pattern.values()), default=0)):
        return program
    patterns = {
        **pattern,
        **{x.name: pattern[x.like] for x in signature.returned if x.like and x.like in pattern},
    }
    temporaries = (x for x in program.buffers if x.role is BufferRole.TEMPORARY)
    patterns |= {x.name: (False,) * rank for x in temporaries if not x.is_private}
    return add_batch_dims(program, patterns, list(map(batch_symbol, range(rank))), patterns)


class _SizedPlan(NamedTuple):
    plan: BackwardPlan
    values: dict[Symbol, int]
    sizes: list[tuple[int, ...]] | None  # None if they depend on data


class BackwardLauncher(Launcher):
    """Its constants are its forward's, and so are those that autotuning has chosen."""

    def __init__(self, definition: Definition, bound: Bindings, forward: Launcher) -> None:
        super().__init__(definition, bound)
        self.forward, self.configs = forward, forward.configs
        self._sized: dict[Hashable, _SizedPlan] = {}

    def derived(self, definition: Definition, bound: Bindings) -> BackwardLauncher:
        return BackwardLauncher(definition, bound, self.forward)

    def ranked_configs(self, target: Target) -> Sequence[Constants]:
        return self.forward.ranked_configs(target)

    def launch(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        arguments, state, parts = self.in_order(args, kwargs), entered.get(), []
        for (_, name, is_buffer, _, parameter), value in zip(self._passed, arguments, strict=True):
            if is_buffer and not (value is None and parameter.is_optional):
                array, adapter = as_argument(name, value)
                parts.append(adapter.inspect(name, array)[0])
            else:
                parts.append(describe_value(parameter, value))  # type: ignore[arg-type]
        sized = self._sized.get(key := (state.key, placement.get().device, *parts))
        if sized is None or not sized.plan.guards.is_current():
            if len(self._sized) >= _MOST_CACHED:
                self._sized.clear()
            sized = self._sized[key] = self._new_sized_plan(state, parts)
        plan, values, sizes = sized
        if only := plan.only:
            result = only.repeat(args, kwargs)
            result = only.launch(args, kwargs) if result is MISS else result
            self.repeat = only.repeat  # it has the forward's guards
            return result
        gradients: dict[str, Any] = {}
        sizes = sizes or plan.sizes(values | plan.measured(arguments))
        for dispatch, launcher, own in zip(plan.dispatches, plan.launchers, sizes, strict=True):
            for name, x in launcher.outputs((*arguments, *own)).items():
                is_stack = name in dispatch.copied
                gradients[name] = _summed(x, plan.dtypes[name]) if is_stack else x
        results = [gradients[x.name] for x in self.signature.returned]
        return results[0] if len(results) == 1 else tuple(results)

    def _new_sized_plan(self, state: ContextState, parts: Sequence[Any]) -> _SizedPlan:
        spec = self.checked(state, parts)
        pattern = {
            x.name: tuple(map(operator.ne, x.shape, spec.batch[len(spec.batch) - x.batch_rank :]))
            for x in spec.buffers
            if x.batch_rank is not None and x.role is BufferRole.INPUT
        }
        plan = self.plan(spec.specialization, spec.target, pattern)
        values = spec.values | {batch_symbol(axis): x for axis, x in enumerate(spec.batch)}
        return _SizedPlan(plan, values, None if plan.measuring else plan.sizes(values))

    def plan(self, given: Specialization, target: Target, pattern: BatchPattern) -> BackwardPlan:
        definition, is_gpu = self.definition, isinstance(target, GpuTarget)
        variant = variant_key(given.dtypes, given.fixed)
        key = frozenset(given.constants.items()), variant, *pattern.items(), is_gpu
        with definition.lock:
            plan = definition.plans.get(key)
            if plan is None or not plan.guards.is_current():
                if len(definition.plans) >= _MOST_CACHED:
                    definition.plans.clear()
                plan = definition.plans[key] = BackwardPlan(definition, given, pattern, is_gpu)
        return plan


@functools.lru_cache(maxsize=256)
def backward_of(
    forward: Launcher, wanted: tuple[str, ...], outputs: tuple[str, ...]
) -> BackwardLauncher:
    """The arguments are as for `backward_definition`."""
    definition = backward_definition(forward.definition, wanted, outputs)
    return BackwardLauncher(definition, forward.bound, forward)


def _summed(copies: Any, dtype: DType) -> Any:
    count, *shape = copies.shape
    wide = dtypes.arithmetic_dtype(dtype)
    if count == 1 and wide is dtype:
        return copies.reshape(tuple(shape))
    launcher = _summing_launcher(wide, dtype)
    if len(shape) == 1:
        return launcher.run((copies,))
    return launcher.run((copies.reshape((count, math.prod(shape))),)).reshape(tuple(shape))


@functools.cache
def _summing_launcher(wide: DType, dtype: DType) -> Launcher:
    program = dispatches.summing_dispatch(wide, dtype)
    declared = list(map(_parameter, program.buffers)), unlimited_grid(program.grid)
    signature = Signature(program.name, *declared, {}, (), is_functional=True)
    return Launcher(Definition.of_ir(signature, program))
