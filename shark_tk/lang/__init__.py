"""The kernel language. The names in `__all__` are public; the modules here are internal.

The values come first: symbols.py has expressions, tile.py tiles, and buffer_types.py and grid.py
the declarations. ops/ has the functions on them, which add IR through tracing/builder.py.
habits.py gives those the spellings of NumPy and PyTorch.

Three packages run a kernel's own Python, each built on the one before. state/ records the Python
state that a kernel reads and changes, control_flow/ turns its loops and branches into IR, and
instrumentation/ rewrites its functions to call both. tracing/tracer.py drives them, and debugger/
runs the same code on NumPy.
"""

import typing as _typing

from shark_tk.ir.dtypes import (
    DType,
    bf16,
    bool,
    f8e4m3fn,
    f8e5m2,
    f16,
    f32,
    f64,
    i4,
    i8,
    i16,
    i32,
    i64,
    index,
    u4,
    u8,
    u16,
    u32,
    u64,
)
from shark_tk.lang import diagnostics, habits, ops
from shark_tk.lang.buffer_types import (
    Const,
    DTypeVar,
    InputBuffer,
    KernelBuffer,
    OutputBuffer,
    TemporaryBuffer,
)
from shark_tk.lang.control_flow.statements import for_loop, range
from shark_tk.lang.debugger import is_debug
from shark_tk.lang.grid import Grid
from shark_tk.lang.indexing import IndexingContext
from shark_tk.lang.ops.memory import *  # noqa: F403
from shark_tk.lang.ops.ordering import *  # noqa: F403
from shark_tk.lang.ops.pointwise import *  # noqa: F403
from shark_tk.lang.ops.products import *  # noqa: F403
from shark_tk.lang.ops.random import *  # noqa: F403
from shark_tk.lang.ops.reductions import *  # noqa: F403
from shark_tk.lang.ops.shapes import *  # noqa: F403
from shark_tk.lang.ops.special import *  # noqa: F403
from shark_tk.lang.symbols import Expr, sym
from shark_tk.lang.tile import Tile

__all__ = [
    "Const", "DType", "DTypeVar", "Expr", "Grid", "IndexingContext", "InputBuffer", "KernelBuffer",
    "OutputBuffer", "TemporaryBuffer", "Tile", "bf16", "bool", "f8e4m3fn", "f8e5m2", "f16",
    "f32", "f64", "for_loop", "i4", "i8", "i16", "i32", "i64", "index", "is_debug", "range", "sym",
    "u4", "u8", "u16", "u32", "u64",
]  # fmt: skip
__all__ += ops.memory.__all__
__all__ += ops.ordering.__all__
__all__ += ops.pointwise.__all__
__all__ += ops.products.__all__
__all__ += ops.random.__all__
__all__ += ops.reductions.__all__
__all__ += ops.shapes.__all__
__all__ += ops.special.__all__

# TK's spellings.
Index, IndexExpr, IndexSymbol, Vector = index, Expr, Expr, Tile
__all__ += ["Index", "IndexExpr", "IndexSymbol", "Vector"]

habits.install()
diagnostics.PUBLIC_API.update((name, globals()[name]) for name in __all__)

if not _typing.TYPE_CHECKING:  # a type checker should still see a misspelt name
    __getattr__ = diagnostics.refuse_name
