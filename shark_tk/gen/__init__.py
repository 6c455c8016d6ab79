"""Decorators and launch contexts. The names in `__all__` are public; the modules are internal."""

from shark_tk.gen.contexts import DebugLaunchContext, LaunchContext, TestLaunchContext
from shark_tk.gen.decorators import kernel, thread
from shark_tk.gen.kernels import register_operators

__all__ = [
    "DebugLaunchContext",
    "LaunchContext",
    "TestLaunchContext",
    "kernel",
    "register_operators",
    "thread",
]
