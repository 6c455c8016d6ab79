"""Finds by name what another process can import, and opens a kernel that came by value."""

from __future__ import annotations

import functools
import io
import sys
from typing import Any

import cloudpickle

from shark_tk.gen.definition import Definition
from shark_tk.gen.kernels import Kernel
from shark_tk.gen.pickling.old_names import Unpickler

_PUBLIC_PACKAGES = "shark_tk.lang", "shark_tk.kernels", "shark_tk.gen", "shark_tk"
_REMEMBERED_KERNELS = 256


def public_name(value: Any) -> tuple[str, str] | None:
    for package in _PUBLIC_PACKAGES:
        names = vars(sys.modules[package]) if package in sys.modules else {}
        for name in names.get("__all__", ()):
            if names[name] is value:
                return package, name
    return None


def name_of(definition: Definition) -> tuple[str, str]:
    return definition.function.__module__, definition.function.__qualname__


def importable(definition: Definition) -> Kernel | None:
    """The kernel that another process would find under the name of this function."""
    module, name = name_of(definition)
    if module not in sys.modules or module in ("__main__", "__mp_main__"):
        return None
    copied = cloudpickle.list_registry_pickle_by_value()
    if any(f"{module}.".startswith(f"{package}.") for package in copied):
        return None
    found: Any = sys.modules[module]
    for part in name.split("."):
        found = getattr(found, part, None)
    # A module that was made by hand, or loaded from a path, is in `sys.modules` too.
    package = module.partition(".")[0]
    finders = [x for x in sys.meta_path if hasattr(x, "find_spec")]
    is_found = isinstance(found, Kernel) and any(x.find_spec(package, None) for x in finders)
    return found if is_found else None


def imported(module: str, name: str) -> Any:
    __import__(module)
    return functools.reduce(getattr, name.split("."), sys.modules[module])


@functools.lru_cache(maxsize=_REMEMBERED_KERNELS)
def unpickled(payload: bytes) -> Any:
    """A worker gets the kernel again with every task, and should trace it only once."""
    return Unpickler(io.BytesIO(payload)).load()
