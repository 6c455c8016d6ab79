"""Lowers each elementwise function to the machine's arithmetic. Float math is in codegen/math/."""

from __future__ import annotations

import functools
import operator
from collections.abc import Callable, Sequence

from shark_tk.compiler.codegen import math
from shark_tk.compiler.codegen.common import control, conversions, mlir, simd
from shark_tk.compiler.codegen.common.simd import SimdValue, Values, select
from shark_tk.errors import CompileError
from shark_tk.ir import dtypes
from shark_tk.ir.dtypes import DType
from shark_tk.ir.functions import FUNCTIONS


def lower(name: str, dtype: DType, args: Sequence[SimdValue]) -> SimdValue:
    """Emit the loop IR's `Apply` of this name, whose result has `dtype`."""
    if name == "cast":
        return conversions.cast(args[0], dtype)
    if name == "bitcast":
        return args[0].bitcast(dtype)
    if args[0].dtype.is_float and name in math.FUNCTIONS:
        return math.FUNCTIONS[name](*simd.unify(*args))
    if name in _LOWERINGS:
        return _LOWERINGS[name](*args)
    if instruction := FUNCTIONS[name].instruction:
        return simd.call(instruction, *args)
    raise CompileError(
        f"the operation `{name}` has no lowering for {args[0].dtype}. Name an instruction in its "
        "row, or add one to codegen/common/arithmetic.py or codegen/math/."
    )


def _add(a: SimdValue, b: SimdValue) -> SimdValue:
    if isinstance(b, simd.ProductTerm):
        return simd.fma(*b.factors, a)
    return a | b if a.dtype is dtypes.bool else a + b


def _extreme(
    name: str, choose: Callable[[SimdValue, SimdValue], SimdValue], a: SimdValue, b: SimdValue
) -> SimdValue:
    """Propagates NaN, in half the instructions of arith.maximumf, which also orders the zeros."""
    target = mlir.current_target()
    if a.dtype is dtypes.f32 and target.has_nan_extremes:
        return simd.call(name, a, b)
    chosen = choose(a, b)
    if not a.dtype.is_float:
        return chosen
    # LLVM would merge the two selects, and so lose the one that is a single instruction.
    is_x86 = target.has_only_avx2 or target.has_avx512
    return select(a != a, a, simd.fence(chosen) if is_x86 else chosen)


def _integer_divmod(a: SimdValue, b: SimdValue) -> tuple[SimdValue, SimdValue]:
    """Floored. Dividing by 0 or -1 could trap, so those divide by 1 and are corrected after."""
    by_zero = b == 0
    if a.dtype.kind == "unsigned":
        safe = select(by_zero, 1, b)
        return select(by_zero, 0, a / safe), a % safe
    is_special = by_zero | (b == -1)
    safe = select(is_special, 1, b)
    quotient = a / safe
    remainder = a - quotient * safe  # SPIR-V's own is wrong for the least integer
    is_low = (remainder != 0) & ((remainder ^ safe) < 0)
    floored = select(is_low, quotient - 1, quotient)
    return select(is_special, a * b, floored), select(is_low, remainder + safe, remainder)


def _integer_power(base: SimdValue, exponent: SimdValue) -> SimdValue:
    base, exponent = simd.unify(base, exponent)

    def step(_: SimdValue, carried: Values) -> Values:
        result, square, rest = carried
        return [select((rest & 1) != 0, result * square, result), square * square, rest >> 1]

    one = simd.constant(1, base.dtype, base.lanes)
    result, _, _ = control.loop(0, base.dtype.bits, 1, [one, base, exponent], step)
    if base.dtype.kind == "unsigned":
        return result
    return select((exponent < 0) & (abs(base) != 1), 0, result)


def _is_short_shift(count: SimdValue) -> SimdValue:
    """As in NumPy, a negative count or one beyond the width shifts everything out."""
    return count.bitcast(dtypes.UNSIGNED[count.dtype.bits]) < count.dtype.bits


def _shift_left(a: SimdValue, count: SimdValue) -> SimdValue:
    return select(_is_short_shift(count), a << (count & a.dtype.bits - 1), 0)


def _shift_right(a: SimdValue, count: SimdValue) -> SimdValue:
    shifted = a >> select(_is_short_shift(count), count, a.dtype.bits - 1)
    return shifted if a.dtype.kind == "signed" else select(_is_short_shift(count), shifted, 0)


_LOWERINGS: dict[str, Callable[..., SimdValue]] = {
    "add": _add,
    "sub": operator.sub,
    "mul": operator.mul,
    "term": simd.term,
    "div": operator.truediv,
    "floordiv": lambda a, b: _integer_divmod(a, b)[0],
    "mod": lambda a, b: _integer_divmod(a, b)[1],
    "pow": _integer_power,
    "neg": operator.neg,
    "abs": abs,
    "stop_gradient": lambda x: x,
    "and": operator.and_,
    "or": operator.or_,
    "xor": operator.xor,
    "not": operator.invert,
    "shl": _shift_left,
    "shr": _shift_right,
    "eq": operator.eq,
    "ne": operator.ne,
    "lt": operator.lt,
    "le": operator.le,
    "gt": operator.gt,
    "ge": operator.ge,
    "minimum": functools.partial(_extreme, "arith.minimumf", simd.lesser),
    "maximum": functools.partial(_extreme, "arith.maximumf", simd.greater),
    "where": select,
    "in_range": lambda index, size: index.bitcast(dtypes.u64) < size.bitcast(dtypes.u64),
}
