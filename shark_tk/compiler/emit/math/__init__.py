"""Float functions, written once for every target in terms of the machine's arithmetic."""

from __future__ import annotations

import functools
from collections.abc import Callable

from shark_tk.compiler.emit.numbers import Num, call

# Each takes f32 or f64 operands of one type, scalar or vector.
FUNCTIONS: dict[str, Callable[..., Num]] = {
    name: functools.partial(call, f"math.{name}")
    for name in ("exp", "exp2", "log", "log2", "log1p", "sin", "cos", "tanh", "erf")
}
