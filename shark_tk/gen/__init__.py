"""Decorators and launch contexts. The names in `__all__` are public; the modules are internal."""

from shark_tk.gen.contexts import DebugLaunchContext, LaunchContext, TestLaunchContext
from shark_tk.gen.decorators import kernel, thread

__all__ = ["DebugLaunchContext", "LaunchContext", "TestLaunchContext", "kernel", "thread"]
