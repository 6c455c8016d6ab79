"""Pickles kernels: by name where another process can import them, and else by value.

No trace or machine code goes along, so each process compiles for its own CPU.
"""

from __future__ import annotations

import functools
import io
import marshal
import pickle
import sys
from types import CodeType
from typing import Any

import cloudpickle

from shark_tk.errors import BadValueError
from shark_tk.gen.definition import Definition
from shark_tk.gen.excerpts import excerpt_of, with_excerpt
from shark_tk.gen.kernels import Kernel
from shark_tk.gen.tuning import TunedKernel
from shark_tk.lang.buffer_types import ShapedType, reduce_shaped

_REMEMBERED_KERNELS = 256


def reduce_kernel(kernel: Kernel) -> tuple[Any, ...]:
    """The by-value form is a pickle inside the pickle, so that plain `pickle` takes it too."""
    if _importable(kernel._definition) is kernel:
        return _imported, _name_of(kernel._definition)
    stream = io.BytesIO()
    _Pickler(stream).dump(kernel)
    return _unpickled, (stream.getvalue(),)


class _Pickler(cloudpickle.Pickler):  # type: ignore[misc]
    def reducer_override(self, value: Any) -> Any:
        if isinstance(value, Kernel):
            if _importable(value._definition) is value:
                return _imported, _name_of(value._definition)
            # The state follows the kernel, because a backward function may call it.
            tuning = [value._tuning] if isinstance(value, TunedKernel) else []
            arguments = value._definition, value._bound, *tuning
            return type(value), arguments, {"_backward": value._backward}
        if isinstance(value, Definition):
            if (kernel := _importable(value)) and kernel._definition is value:
                return getattr, (kernel, "_definition")
        elif isinstance(value, ShapedType):
            return reduce_shaped(value)  # cloudpickle would copy the class
        elif isinstance(value, CodeType):
            return _code, (sys.version_info[:2], marshal.dumps(value, 2), excerpt_of(value))
        return super().reducer_override(value)


def _name_of(definition: Definition) -> tuple[str, str]:
    return definition.function.__module__, definition.function.__qualname__


def _importable(definition: Definition) -> Kernel | None:
    """The kernel that another process would find under the name of this function."""
    module, name = _name_of(definition)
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


def _imported(module: str, name: str) -> Any:
    __import__(module)
    return functools.reduce(getattr, name.split("."), sys.modules[module])


@functools.lru_cache(maxsize=_REMEMBERED_KERNELS)
def _unpickled(payload: bytes) -> Any:
    """A worker gets the kernel again with every task, and should trace it only once."""
    return pickle.loads(payload)


def _code(version: tuple[int, int], marshalled: bytes, excerpt: str | None) -> CodeType:
    if version != sys.version_info[:2]:  # foreign bytecode would crash the interpreter
        raise BadValueError(
            "this kernel was pickled by value in Python {}.{}, and cannot run in Python {}.{}. Use "
            "one version, or define it in a module.".format(*version, *sys.version_info[:2])
        )
    code: CodeType = marshal.loads(marshalled)
    return with_excerpt(code, excerpt) if excerpt else code
