"""Whose code a function or a type is: ours, a library's or the user's."""

from __future__ import annotations

import os
import sys
from types import CodeType, FunctionType, ModuleType
from typing import Any

from shark_tk.errors import is_internal

PREFIX = "_tk_"  # of every name that we add to a function
ACCESSES = PREFIX + "state"  # the name under which instrumented code finds accesses.py

# These never hold kernel code, and their own globals are not a kernel's settings.
_LIBRARIES = {
    *("numpy", "scipy", "sympy", "mpmath", "pandas", "ml_dtypes"),
    *("torch", "jax", "jaxlib", "_pytest"),
}
_STANDARD_FOLDER = os.path.dirname(os.__file__) + os.sep
_PACKAGE_FOLDERS = f"{os.sep}site-packages{os.sep}", f"{os.sep}dist-packages{os.sep}"
# Users keep settings in these libraries' containers, so their methods are followed closely.
_CONTAINER_MODULES = "collections", "enum", "torch.nn.modules.container", "torch.nn.modules.module"


def is_library(module: Any) -> bool:
    """`module` is a name, as `__module__` gives it."""
    package = str(module).partition(".")[0]
    if package in sys.stdlib_module_names and package in sys.modules:
        path = _path_of(package)  # a user's file may have the name of a standard module
        return not path.endswith(".py") or path.startswith(_STANDARD_FOLDER)
    return package in _LIBRARIES


def is_dependency(module: Any) -> bool:
    """A library, or any installed module that does not import ours.

    Following the globals of such code would reach most of the process.
    """
    if is_library(module):
        return True
    if not any(folder in _path_of(str(module)) for folder in _PACKAGE_FOLDERS):
        return False
    imported = (x for x in vars(sys.modules[module]).values() if type(x) is ModuleType)
    return not (is_ours(module) or any(is_ours(x.__name__) for x in imported))


def _path_of(module: str) -> str:
    return str(getattr(sys.modules.get(module), "__dict__", {}).get("__file__"))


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
