"""A kernel's parameters, read from its annotations."""

from __future__ import annotations

import inspect
import sys
import types
import typing
from collections import ChainMap
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

from shark_tk.errors import BadTypeError, Location
from shark_tk.ir import dtypes
from shark_tk.ir.core import Role
from shark_tk.ir.dtypes import DType
from shark_tk.ir.symbolic import Symbol
from shark_tk.lang.buffer_types import BufferType, Const, DTypeVar
from shark_tk.lang.symbols import Expr

_CHOICES = (
    "Annotate it as a buffer (tkl.InputBuffer[M, N, tkl.f32]), a scalar (tkl.f32), a symbol "
    "(tkl.sym.N) or tkl.Const."
)


@dataclass(frozen=True)
class Parameter:
    """Exactly one of `buffer`, `scalar` and `symbol` is set, or none for a `Const`."""

    declaration: inspect.Parameter
    buffer: BufferType | None = None
    is_optional: bool = False
    scalar: DType | DTypeVar | None = None
    symbol: Symbol | None = None

    @property
    def name(self) -> str:
        return self.declaration.name

    @property
    def role(self) -> Role | None:
        return self.buffer.role if self.buffer else None


def definition_of(function: Callable[..., Any]) -> Location:
    code = inspect.unwrap(function).__code__
    return Location(code, code.co_firstlineno)


def read_parameters(function: Callable[..., Any]) -> tuple[Parameter, ...]:
    if not inspect.isfunction(function):
        raise BadTypeError(f"a kernel must be a Python function, but got {function!r}")
    location = definition_of(function)
    if inspect.isgeneratorfunction(function) or inspect.iscoroutinefunction(function):
        raise BadTypeError("a kernel cannot be a generator or a coroutine", location)
    parameters = []
    for declaration in inspect.signature(function).parameters.values():
        try:
            annotation = _evaluated(declaration.annotation, inspect.unwrap(function))
            parameters.append(_parameter(declaration, annotation))
        except (NameError, TypeError, AttributeError, SyntaxError) as error:
            problem = f"parameter `{declaration.name}` of `{function.__name__}`: {error}"
            raise BadTypeError(problem, location) from None
    return tuple(parameters)


def _parameter(declaration: inspect.Parameter, annotation: Any) -> Parameter:
    if declaration.kind in (declaration.VAR_POSITIONAL, declaration.VAR_KEYWORD):
        raise TypeError("a kernel cannot take *args or **kwargs. Name each parameter.")
    if annotation is declaration.empty:
        raise TypeError(f"it has no annotation. {_CHOICES}")
    is_optional = False
    if typing.get_origin(annotation) in (typing.Union, types.UnionType):
        options = [x for x in typing.get_args(annotation) if x is not types.NoneType]
        if len(options) == 1 and isinstance(options[0], BufferType):
            annotation, is_optional = options[0], True
    if isinstance(annotation, BufferType):
        if annotation.declared is None:
            raise TypeError(f"{annotation} needs dims and a dtype: {annotation}[M, N, tkl.f32].")
        return Parameter(declaration, buffer=annotation, is_optional=is_optional)
    if isinstance(annotation, DType | DTypeVar) and annotation is not dtypes.i4:
        return Parameter(declaration, scalar=annotation)
    if isinstance(annotation, Expr) and annotation._sympy_().is_Symbol:
        return Parameter(declaration, symbol=annotation._sympy_())
    if annotation is Const:
        return Parameter(declaration)
    raise TypeError(f"{annotation!r} is not a type that a kernel takes. {_CHOICES}")


def _evaluated(annotation: Any, function: Any) -> Any:
    """Under `from __future__ import annotations`, an annotation arrives as its source text."""
    for _ in range(2):  # twice, for one that was written in quotes as well
        if isinstance(annotation, str):
            annotation = eval(annotation, function.__globals__, _enclosing_names(function))
    return annotation


def _enclosing_names(function: Any) -> Mapping[str, Any]:
    """The locals of the functions that enclose this one, which are still running as we decorate."""
    scopes: list[Any] = []
    code = function.__code__
    frame: types.FrameType | None = sys._getframe(1)
    while frame is not None:
        if any(constant is code for constant in frame.f_code.co_consts):
            scopes.append(frame.f_locals)
            code = frame.f_code
        frame = frame.f_back
    return ChainMap(*scopes)
