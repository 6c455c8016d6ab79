"""Tile kernels written in Python, compiled through IREE.

The public API is what this package, `shark_tk.lang` and `shark_tk.gen` list in `__all__`.
"""

from shark_tk import gen, lang
from shark_tk.errors import CompileError, Error, KernelWarning, LimitError, RaceError
from shark_tk.gen.tuning import autotune
from shark_tk.lang.debugger.mode import DEBUG
from shark_tk.runtime.threads import set_num_threads
from shark_tk.runtime.timing import benchmark

__version__ = "0.1.0"

__all__ = [
    "DEBUG",
    "CompileError",
    "Error",
    "KernelWarning",
    "LimitError",
    "RaceError",
    "autotune",
    "benchmark",
    "gen",
    "lang",
    "set_num_threads",
]
