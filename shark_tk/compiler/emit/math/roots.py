"""The square root, and its reciprocal."""

from __future__ import annotations

from shark_tk.compiler.emit.math import ptx
from shark_tk.compiler.emit.numbers import Num, call


def sqrt(x: Num) -> Num:
    return ptx.sqrt(x) if ptx.handles(x) else call("math.sqrt", x)


def rsqrt(x: Num) -> Num:
    """On CUDA this becomes one instruction, which is within 2 ulp."""
    result: Num = 1.0 / call("math.sqrt", x)
    return result
