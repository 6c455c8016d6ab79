"""Gives the version of a Python function whose control flow works on traced values."""

from __future__ import annotations

import functools
import sys
from types import CellType, CodeType, FunctionType, MethodType
from typing import Any

from shark_tk.errors import is_internal
from shark_tk.lang.builder import active_builder
from shark_tk.lang.flow import rewrite, source

# These never hold kernel code, so they run as they are.
_LIBRARIES = sys.stdlib_module_names | {"numpy", "sympy", "torch", "ml_dtypes", "_pytest"}
_MAX_CACHED = 4096
_UNSEEN: Any = object()

_rewritten: dict[tuple[CodeType, str], CodeType | None] = {}


def traceable(function: Any) -> Any:
    """Anything that cannot be rewritten is returned as it is."""
    if isinstance(function, FunctionType):
        return _traceable_function(function)
    if isinstance(function, MethodType):
        return MethodType(traceable(function.__func__), function.__self__)
    if type(function) is functools.partial:
        return functools.partial(traceable(function.func), *function.args, **function.keywords)
    if type(function) is type and isinstance(function.__init__, FunctionType):  # type: ignore[misc]
        return functools.partial(_construct, function)
    call = type(function).__call__
    return MethodType(traceable(call), function) if isinstance(call, FunctionType) else function


def _construct(cls: Any, /, *args: Any, **kwargs: Any) -> Any:
    instance = cls.__new__(cls, *args, **kwargs)
    if isinstance(instance, cls):
        traceable(instance.__init__)(*args, **kwargs)
    return instance


def _traceable_function(function: FunctionType) -> FunctionType:
    from shark_tk.lang.flow import statements

    code, builder = function.__code__, active_builder()
    library = str(function.__globals__.get("__name__")).partition(".")[0]
    is_ours = rewrite.RUNTIME in code.co_freevars or is_internal(code.co_filename)
    if builder is None or is_ours or library in _LIBRARIES:
        return function
    if builder.watch:
        builder.watch.add(function)
    rewritten = _rewritten_code(code, function.__globals__)
    if rewritten is None:
        return function
    cells = dict(zip(code.co_freevars, function.__closure__ or (), strict=True))
    cells[rewrite.RUNTIME] = CellType(statements)
    closure = tuple(cells[name] for name in rewritten.co_freevars)
    result = FunctionType(rewritten, function.__globals__, None, function.__defaults__, closure)
    result.__kwdefaults__ = function.__kwdefaults__
    return result


def _rewritten_code(code: CodeType, module_globals: dict[str, Any]) -> CodeType | None:
    key = code, code.co_filename  # code objects from two files can compare equal
    if (known := _rewritten.get(key, _UNSEEN)) is not _UNSEEN:
        return known
    result = None
    try:
        node = source.find_definition(code, module_globals)
        if node is not None and rewrite.can_rewrite(node):
            result = source.compile_definition(rewrite.rewrite(node), code, [rewrite.RUNTIME])
    except RecursionError:  # too deep to rewrite, yet it may need no rewriting
        return None
    if len(_rewritten) >= _MAX_CACHED:
        _rewritten.clear()
    _rewritten[key] = result
    return result
