"""Hands a launch that Python has checked to the native launcher, which can then repeat it."""

from __future__ import annotations

import ctypes
import functools
import operator
from collections.abc import Sequence
from typing import Any

from shark_tk.ir import dtypes
from shark_tk.ir.core import BufferRole, Scalar
from shark_tk.jit.arguments import ADAPTERS, check_scalar, pack_scalar
from shark_tk.jit.builds import link_launcher
from shark_tk.jit.contexts import ContextState, entered
from shark_tk.jit.runners.cpu import NativeRunner
from shark_tk.jit.runners.devices import VendorRunner
from shark_tk.lang.signature import BufferParameter, ConstParameter, ScalarParameter, Signature
from shark_tk.lang.state.guards import Guards, is_immutable
from shark_tk.lang.tracing import builder
from shark_tk.native import launches, repeat
from shark_tk.native.launches import MISS, NativeDispatch, Repeats, counted
from shark_tk.runtime.arrays.adapter import NUMPY
from shark_tk.runtime.devices.device import CPU, placement
from shark_tk.runtime.launch.staging import REMEMBERED_DISTANCES

_, _GREATEST_WORD = dtypes.integer_range(dtypes.i64)

launches.watch_variables(builder.active, placement, entered, ContextState._fields.index("key"))


def new_repeats(signature: Signature) -> Repeats | None:
    if len(signature.passed) > repeat.MAX_PARAMETERS:
        return None
    parameters = []
    for x in signature.passed:
        kinds = {BufferParameter: repeat.BUFFER, ScalarParameter: repeat.SCALAR}
        default = [] if x.declaration.default is x.declaration.empty else [x.declaration.default]
        parameters.append(
            repeat.PassedParameter(kinds.get(type(x), repeat.VALUE), x.name, *default)
        )
    return Repeats(parameters)


def can_repeat(runner: NativeRunner | VendorRunner) -> bool:
    has_work = bool(runner.dispatch and runner.spec.programs)
    return (
        has_work and launches.is_enabled() and link_launcher(runner.spec.definition.signature.name)
    )


def repeat_of(runner: NativeRunner | VendorRunner, values: Sequence[Any]) -> repeat.Repeat | None:
    """None if the native launcher could not tell this launch from a wrong one.

    `values` has the argument for each passed parameter.
    """
    spec, passed = runner.spec, runner.spec.definition.signature.passed
    consts = [x for p, x in zip(passed, values, strict=True) if isinstance(p, ConstParameter)]
    if not all(map(is_immutable, consts)):  # the key has only their addresses
        return None
    positions = {x.name: n for n, x in enumerate(passed)}
    arrays = [values[positions[x.name]] for x in spec.buffers if x.name in positions]
    first, home = (arrays[0], ADAPTERS[type(arrays[0])]) if arrays else (None, NUMPY)
    stream, alignment = home.current_stream(first), (spec.device or CPU)._backend.alignment
    buffers = []
    for x in spec.buffers:
        source = repeat.BufferSource(offset=runner.offsets[x.position], itemsize=x.dtype.itemsize)
        source.misalignment = max(x.dtype.itemsize, alignment) - 1
        if x.name in positions:
            source.parameter = positions[x.name]
            is_tensor = ADAPTERS[type(values[source.parameter])] is not NUMPY
            source.is_written_tensor = is_tensor and x.position in spec.written
        else:
            adapter = home if x.role is BufferRole.OUTPUT or stream else NUMPY
            zeroed = x.position not in spec.overwritten
            source.allocate = adapter.allocator(first, x.shape, x.dtype, zeroed)
        buffers.append(source)
    scalars, word = [], len(runner.workload) // 4
    for scalar in spec.scalars:
        scalars.append(_scalar_source(scalar, positions[scalar.name], word))
        word += 1 + scalars[-1].is_wide
    constants = repeat.OperandWords()
    ctypes.memmove(constants.words, runner.workload, len(runner.workload))
    overlaps = [
        (one, other, low, high, (*safe, *[low] * (REMEMBERED_DISTANCES - len(safe))))
        for one, other, low, high, safe in runner.overlap_tests
    ]
    results = [x.position for x in spec.allocated if x.role is BufferRole.OUTPUT]
    found = repeat.Repeat(
        constants,
        _guard_list(spec.guards),
        spec.guards.is_current,
        *counted(repeat.BufferSource, buffers),
        *counted(ctypes.c_int64, results),
        *counted(repeat.ScalarSource, scalars),
        *counted(repeat.OverlapTest, overlaps),
        (runner.dispatch, consts),
    )
    if isinstance(runner.dispatch, NativeDispatch):
        found.workload = ctypes.pointer(runner.dispatch.workload)
    else:
        assert runner.dispatch and stream
        found.vendor = launches.vendor_launch(runner.dispatch, stream)
    return found


def _scalar_source(scalar: Scalar, parameter: int, word: int) -> repeat.ScalarSource:
    dtype, is_wide = scalar.dtype, dtypes.carrier(scalar.dtype).bits == 64
    if dtype.is_float:
        encoding = {dtypes.f32: repeat.F32, dtypes.f64: repeat.F64}.get(dtype, repeat.CONVERTED)
        least, greatest = 0, 0
    else:
        encoding, (least, greatest) = repeat.INTEGER, dtypes.integer_range(dtype)
    greatest, convert = min(greatest, _GREATEST_WORD), functools.partial(_bits_of, scalar)
    return repeat.ScalarSource(parameter, encoding, word, is_wide, least, greatest, convert)


def _bits_of(scalar: Scalar, value: Any) -> int:
    number = check_scalar(scalar.name, value, scalar.dtype)
    return int.from_bytes(pack_scalar(number, scalar.dtype), "little")


def _guard_list(guards: Guards) -> Any:
    """Comparisons of identity. If there are other guards, one that fails makes Python decide."""
    dicts: list[tuple[Any, ...]] = [(table, key) for table, key in guards.absent]
    calls: list[tuple[Any, ...]] = [(get, (owner,), state) for get, owner, state in guards.fields]
    for table, key, state in guards.entries:
        if type(table) is dict:
            dicts.append((table, key, state))
        else:
            calls.append((operator.getitem, (table, key), state))
    if guards.others:
        dicts = [({}, "", MISS)]
    return launches.guard_list(dicts, calls)
