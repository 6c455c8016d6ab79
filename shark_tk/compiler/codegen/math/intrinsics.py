"""Math instructions that LLVM does not select by itself: AVX-512's and NVIDIA's."""

from __future__ import annotations

from collections.abc import Sequence

from shark_tk.compiler.codegen.common import mlir, simd
from shark_tk.compiler.codegen.common.simd import SimdValue, constant, from_lanes, intrinsic
from shark_tk.ir import dtypes
from shark_tk.ir.dtypes import f32

_CURRENT_ROUNDING = 4
_LESSER_MAGNITUDE_WITH_FIRST_SIGN = 2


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


def avx512_look_up(table: Sequence[float], index: SimdValue) -> SimdValue:
    """The entry that each lane's low four bits choose, among sixteen of f32."""
    entries = from_lanes([constant(float(x), f32) for x in table])
    name = "llvm.x86.avx512.permvar.sf.512"
    return simd.concatenate([intrinsic(name, entries, x) for x in _registers(index)])


def _register_lanes(x: SimdValue) -> int:
    return 512 // x.dtype.bits


def _masked(instruction: str, a: SimdValue, b: SimdValue, *immediates: SimdValue) -> SimdValue:
    name = f"llvm.x86.avx512.mask.{instruction}.{'ps' if a.dtype is f32 else 'pd'}.512"
    every_lane = constant(-1, dtypes.SIGNED[_register_lanes(a)])
    rounding = constant(_CURRENT_ROUNDING, dtypes.i32)
    pairs = zip(_registers(a), _registers(b), strict=True)
    pieces = [intrinsic(name, x, y, *immediates, x, every_lane, rounding) for x, y in pairs]
    return simd.concatenate(pieces)


def _registers(x: SimdValue) -> list[SimdValue]:
    lanes = _register_lanes(x)
    return [x.shuffle(range(start, start + lanes)) for start in range(0, x.lanes, lanes)]


def has_ptx(x: SimdValue) -> bool:
    """Whether the target has NVIDIA's instructions for the dtype of x."""
    return x.dtype is f32 and mlir.current_target().has_ptx_math


def ptx_exp2(x: SimdValue) -> SimdValue:
    """2**x, within 2 ulp. It overflows, underflows and passes NaN on."""
    return simd.inline_assembly("ex2.approx.ftz.f32 $0, $1;", "=f,f", x)


def ptx_sqrt(x: SimdValue) -> SimdValue:
    """A correctly rounded root. IREE's is approximate, and LLVM merges it with a division."""
    return from_lanes([intrinsic("llvm.nvvm.sqrt.rn.f", lane) for lane in x.each_lane()])
