"""Checks a program against IREE's limits on the arguments of one dispatch."""

from collections.abc import Iterable

from shark_tk import limits
from shark_tk.errors import LimitError
from shark_tk.ir import dtypes
from shark_tk.ir.core import Program, Scalar
from shark_tk.targets import Target


def operand_words(symbols: int, scalars: Iterable[Scalar]) -> int:
    """The 32-bit words that a dispatch takes for these."""
    return 2 * symbols + sum(
        [dtypes.carrier(x.dtype).bits // 32 for x in scalars if x.binds is None]
    )


def check_dispatch_limits(program: Program, target: Target) -> None:
    """Raises LimitError if the program has too many buffers, or too many scalars and symbols."""
    if len(program.buffers) > limits.BUFFERS:
        raise LimitError(
            f"`{program.name}` has {len(program.buffers)} buffers; the limit is {limits.BUFFERS}"
        )
    words = operand_words(len(program.workload), program.scalars)
    if words > (limit := target.operand_words):
        raise LimitError(
            f"the scalar arguments and workload symbols of `{program.name}` take {words} 32-bit "
            f"words, but the limit is {limit}. A symbol or a 64-bit scalar takes "
            "two. Make some of them constants, or pass them in a buffer."
        )


def check_driver_limits(program: Program, target: Target) -> None:
    """Raises LimitError if IREE's driver would not load the program, though it compiles."""
    if len(program.buffers) > target.driver_buffers:
        raise LimitError(
            f"`{program.name}` has {len(program.buffers)} buffers, but IREE's {target.driver} "
            f"driver takes at most {target.driver_buffers}. Stack arrays of one dtype."
        )
