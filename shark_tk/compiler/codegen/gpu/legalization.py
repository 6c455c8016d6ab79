"""Refuses dtypes and atomics that the target lacks, on the user's line. Some would crash IREE."""

from __future__ import annotations

from shark_tk.errors import BadTypeError, Location
from shark_tk.ir import dtypes, ops
from shark_tk.ir.core import Buffer, Program, Scalar
from shark_tk.ir.dtypes import DType
from shark_tk.targets.gpu import Feature, GpuTarget


def check_support(program: Program, target: GpuTarget) -> None:
    """Raises `BadTypeError` for the first thing that the target cannot do."""
    if "i64" not in target.features:
        raise BadTypeError(f"this {target.name} device has no 64-bit integers, which indices need")
    for op in program.body.walk():
        if isinstance(op.primitive, ops.Argument):  # it has no line in the kernel, but its users do
            continue
        for value in (*op.results, *op.operands):
            _check_dtype(value.dtype, target, "", op.location)
        if isinstance(op.primitive, ops.Atomic):
            _check_atomic(op.primitive, target, op.location)
    parameters: list[Buffer | Scalar] = [*program.buffers, *program.scalars]
    for parameter in parameters:
        _check_dtype(parameter.dtype, target, f", the dtype of `{parameter.name}`", None)


def _check_dtype(dtype: DType, target: GpuTarget, detail: str, location: Location | None) -> None:
    if not target.features.issuperset(_features_needed(dtype)):
        usable = "f32" if dtype.is_float else "i32"
        raise BadTypeError(
            f"the target {target.name} cannot compute with {dtype}{detail}. Use {usable}.", location
        )


def _features_needed(dtype: DType) -> list[Feature]:
    """A narrow float is kept as an integer. All but bf16 are converted through f16."""
    if dtype is dtypes.f64:
        return ["f64"]
    if dtypes.is_narrow_float(dtype) and dtype is not dtypes.bf16:
        return ["i16", "f16", "i8"] if dtype.bits == 8 else ["i16", "f16"]
    return ["i16"] if dtype.bits == 16 else ["i8"] if dtype.bits in (4, 8) else []


def _check_atomic(atomic: ops.Atomic, target: GpuTarget, location: Location | None) -> None:
    def is_possible(dtype: DType) -> bool:
        if atomic.combine == "exchange":
            return "atomic_swap" in target.features
        if dtype.bits != 32:
            return ("atomic_i64" if dtype.bits == 64 else "atomic_swap") in target.features
        return not dtype.is_float or atomic.combine != "add" or "atomic_f32_add" in target.features

    if not is_possible(atomic.buffer.dtype):
        usable = [x.name for x in (dtypes.i32, dtypes.u32, dtypes.f32) if is_possible(x)]
        name = atomic.spelling
        if not usable:
            raise BadTypeError(f"the target {target.name} has no tkl.{name}", location)
        raise BadTypeError(
            f"the target {target.name} has no tkl.{name} on "
            f"{atomic.buffer.dtype}, the dtype of `{atomic.buffer.name}`. It has one on "
            f"{', '.join(usable[:-1])} and {usable[-1]}.",
            location,
        )
