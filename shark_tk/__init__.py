"""Tile kernels written in Python, compiled through IREE.

The public API is what this package and its `lang`, `gen` and `kernels` list in `__all__`.
"""

from shark_tk import gen, lang
from shark_tk.errors import (
    CompileError,
    DeviceError,
    Error,
    KernelWarning,
    LimitError,
    OutOfMemoryError,
    PluginWarning,
    RaceError,
)
from shark_tk.gen.decorators import autotune
from shark_tk.gen.kernels import load
from shark_tk.gen.vjp import vjp
from shark_tk.interop import asarray
from shark_tk.lang.debugger import DEBUG
from shark_tk.runtime.arrays.device_arrays import Array
from shark_tk.runtime.devices.backends.protocol import Backend
from shark_tk.runtime.devices.device import Device, Stream, devices
from shark_tk.runtime.devices.threads import set_num_threads
from shark_tk.runtime.timing import benchmark
from shark_tk.version import __version__ as __version__

__all__ = [
    "DEBUG",
    "Array",
    "Backend",
    "CompileError",
    "Device",
    "DeviceError",
    "Error",
    "KernelWarning",
    "LimitError",
    "OutOfMemoryError",
    "PluginWarning",
    "RaceError",
    "Stream",
    "asarray",
    "autotune",
    "benchmark",
    "devices",
    "gen",
    "lang",
    "load",
    "set_num_threads",
    "vjp",
]
