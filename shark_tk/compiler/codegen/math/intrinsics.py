"""Math instructions that LLVM does not select by itself: AVX-512's and NVIDIA's."""

from __future__ import annotations

from collections.abc import Callable, Sequence

from iree.compiler import ir

from shark_tk.compiler.codegen.common import mlir, simd
from shark_tk.compiler.codegen.common.simd import SimdValue, constant, from_lanes, intrinsic
from shark_tk.ir import dtypes
from shark_tk.ir.dtypes import f32

_CURRENT_ROUNDING = 4
_LESSER_MAGNITUDE_WITH_FIRST_SIGN = 2
# `vfixupimm` has a digit for each class of input. A 5 gives +inf, an 8 gives +0, and a 0 no change.
_INVERTING_TABLE = 0x00880500


def has_avx512(x: SimdValue) -> bool:
    """Whether the target has AVX-512, and x fills a whole number of its registers."""
    return mlir.current_target().has_avx512 and x.lanes > 0 and x.lanes % _register_lanes(x) == 0


def avx512_scale(x: SimdValue, exponent: SimdValue) -> SimdValue:
    """x * 2**exponent, for any exponent: it overflows, underflows and passes NaN on."""
    return _masked("scalef", x, exponent)


def avx512_clamp(x: SimdValue, limit: float) -> SimdValue:
    """Clamps x to [-limit, limit]. Even a quiet NaN gives a number in that range."""
    x, bound = simd.unify(x, limit)
    return _masked("range", x, bound, constant(_LESSER_MAGNITUDE_WITH_FIRST_SIGN, dtypes.i32))


def avx512_estimate_rsqrt(x: SimdValue) -> SimdValue:
    """1 / sqrt(x), within 2**-14, for any number of lanes."""
    name = f"llvm.x86.avx512.rsqrt14.{_suffix(x)}"
    return _by_registers(lambda y: intrinsic(name, y, y, _every_lane(y)), x)


def avx512_invert_extremes(result: SimdValue, x: SimdValue) -> SimdValue:
    """The result, but with +inf where x is zero, and +0 where x is infinite."""

    def fix_up(result: SimdValue, x: SimdValue) -> SimdValue:
        table = constant(_INVERTING_TABLE, dtypes.SIGNED[x.dtype.bits], x.lanes)
        no_flags, rounding = constant(0, dtypes.i32), constant(_CURRENT_ROUNDING, dtypes.i32)
        name = f"llvm.x86.avx512.mask.fixupimm.{_suffix(x)}"
        return intrinsic(name, result, x, table, no_flags, _every_lane(x), rounding)

    return _by_registers(fix_up, result, x)


def _by_registers(function: Callable[..., SimdValue], *operands: SimdValue) -> SimdValue:
    """Applies a function of whole registers. Fewer lanes are repeated to fill one."""
    lanes, whole = operands[0].lanes, _register_lanes(operands[0])
    if lanes >= whole:
        return simd.concatenate(list(map(function, *map(_registers, operands))))
    if not lanes:
        return function(*(x.broadcast(whole) for x in operands)).lane(0)
    filled = (x.shuffle([lane % lanes for lane in range(whole)]) for x in operands)
    return function(*filled).shuffle(range(lanes))


def _suffix(x: SimdValue) -> str:
    return f"{'ps' if x.dtype is f32 else 'pd'}.512"


def _every_lane(x: SimdValue) -> SimdValue:
    return constant(-1, dtypes.SIGNED[_register_lanes(x)])


def avx512_look_up(table: Sequence[float], index: SimdValue) -> SimdValue:
    """The entry that each lane's low four bits choose, among sixteen of f32."""
    entries = from_lanes([constant(float(x), f32) for x in table])
    name = "llvm.x86.avx512.permvar.sf.512"
    return simd.concatenate([intrinsic(name, entries, x) for x in _registers(index)])


def _register_lanes(x: SimdValue) -> int:
    return 512 // x.dtype.bits


def _masked(instruction: str, a: SimdValue, b: SimdValue, *immediates: SimdValue) -> SimdValue:
    name = f"llvm.x86.avx512.mask.{instruction}.{_suffix(a)}"
    every_lane = _every_lane(a)
    rounding = constant(_CURRENT_ROUNDING, dtypes.i32)
    pairs = zip(_registers(a), _registers(b), strict=True)
    pieces = [intrinsic(name, x, y, *immediates, x, every_lane, rounding) for x, y in pairs]
    return simd.concatenate(pieces)


def _registers(x: SimdValue) -> list[SimdValue]:
    return x.split(_register_lanes(x))


def in_lockstep(x: SimdValue) -> SimdValue:
    """The same vector. On AVX2, all its registers are computed before any is used.

    To spare registers, LLVM would finish one's chain of operations before it starts the next. The
    CPU's scheduler then fills with instructions that wait.
    """
    lanes = 256 // x.dtype.bits
    if not mlir.current_target().has_only_avx2 or x.lanes // lanes not in (2, 4):
        return x
    parts = x.split(lanes)
    count, type = len(parts), parts[0].type
    tied = mlir.value(
        "llvm.inline_asm",
        [part.value for part in parts],
        ir.Type.parse(f"!llvm.struct<({', '.join([str(type)] * count)})>"),
        asm_string=mlir.text(""),
        constraints=mlir.text(",".join(["=x"] * count + [str(n) for n in range(count)])),
    )
    places = (ir.DenseI64ArrayAttr.get([n]) for n in range(count))
    values = (mlir.value("llvm.extractvalue", [tied], type, position=n) for n in places)
    return simd.concatenate([SimdValue(value, x.dtype, lanes) for value in values])


def has_ptx(x: SimdValue) -> bool:
    """Whether the target has NVIDIA's instructions for the dtype of x."""
    return x.dtype is f32 and mlir.current_target().has_ptx_math


def ptx_exp2(x: SimdValue) -> SimdValue:
    """2**x, within 2 ulp. It overflows, underflows and passes NaN on."""
    return simd.inline_assembly("ex2.approx.ftz.f32 $0, $1;", "=f,f", x)


def ptx_sqrt(x: SimdValue) -> SimdValue:
    """A correctly rounded root. IREE's is approximate, and LLVM merges it with a division."""
    return from_lanes([intrinsic("llvm.nvvm.sqrt.rn.f", lane) for lane in x.each_lane()])
