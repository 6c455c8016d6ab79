"""Whose code a function or a type is: ours, a library's or the user's."""

from __future__ import annotations

import sys
from types import CodeType, FunctionType
from typing import Any

from shark_tk.errors import is_internal

PREFIX = "_tk_"  # of every name that we add to a function
ACCESSES = PREFIX + "state"  # the name under which instrumented code finds accesses.py

# These never hold kernel code, and their own globals are not a kernel's settings.
_LIBRARIES = sys.stdlib_module_names | {
    *("numpy", "scipy", "sympy", "mpmath", "pandas", "ml_dtypes"),
    *("torch", "jax", "jaxlib", "_pytest"),
}
# Users keep settings in these libraries' containers, so their methods are followed closely.
_CONTAINER_MODULES = "collections", "enum", "torch.nn.modules.container", "torch.nn.modules.module"


def is_library(module: Any) -> bool:
    """`module` is a name, as `__module__` gives it."""
    return str(module).partition(".")[0] in _LIBRARIES


def is_container_library(module: Any) -> bool:
    return module in _CONTAINER_MODULES


def is_ours(module: Any) -> bool:
    return str(module).partition(".")[0] == "shark_tk"


def is_instrumented(code: CodeType) -> bool:
    """Such code reports what it reads and writes as it runs."""
    return ACCESSES in code.co_freevars


def is_users(function: FunctionType) -> bool:
    """The kernel library counts as a user."""
    is_foreign = is_library(function.__globals__.get("__name__"))
    return not (is_foreign or is_internal(function.__code__.co_filename))
