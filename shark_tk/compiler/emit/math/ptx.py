"""NVIDIA instructions that LLVM does not select by itself."""

from __future__ import annotations

from shark_tk.compiler.emit import mlir
from shark_tk.compiler.emit.numbers import Num, from_lanes, intrinsic, make
from shark_tk.ir.dtypes import f32


def handles(x: Num) -> bool:
    return x.dtype is f32 and mlir.current_target().kind == "cuda"


def exp2(x: Num) -> Num:
    """Within 2 ulp, in place of a polynomial. It overflows, underflows and passes NaN on."""
    code = {"asm_string": mlir.text("ex2.approx.ftz.f32 $0, $1;"), "constraints": mlir.text("=f,f")}
    return from_lanes([make("llvm.inline_asm", [lane], f32, 0, **code) for lane in x.each_lane()])


def sqrt(x: Num) -> Num:
    """Correctly rounded. IREE's is an approximation, which LLVM also merges with a division."""
    return from_lanes([intrinsic("llvm.nvvm.sqrt.rn.f", lane) for lane in x.each_lane()])
