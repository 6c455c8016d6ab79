"""A kernel's signature, and a specialisation of it, which is all that a trace depends on."""

from __future__ import annotations

import inspect
import sys
import types
import typing
from collections import ChainMap
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from contextvars import copy_context
from dataclasses import dataclass, field, replace
from typing import Any, TypeAlias

from shark_tk.errors import BadTypeError, Location
from shark_tk.ir import dtypes, symbolic
from shark_tk.ir.core import Buffer, BufferRole, Scalar
from shark_tk.ir.dtypes import DType
from shark_tk.ir.symbolic import Shape, Symbol
from shark_tk.lang.buffer_types import BufferType, Const, DTypeVar, has_batch_dims
from shark_tk.lang.grid import GridType
from shark_tk.lang.indexing import context_with
from shark_tk.lang.symbols import Expr, Relation, as_dim

_CHOICES = (
    "Annotate it as a buffer (tkl.InputBuffer[M, N, tkl.f32]), a scalar (tkl.f32), a symbol "
    "(tkl.sym.N) or tkl.Const."
)


@dataclass(frozen=True)
class _ParameterBase:
    declaration: inspect.Parameter  # its name, its default, and how Python passes it

    @property
    def name(self) -> str:
        return self.declaration.name

    @property
    def is_keyword_only(self) -> bool:
        return self.declaration.kind is inspect.Parameter.KEYWORD_ONLY


@dataclass(frozen=True)
class BufferParameter(_ParameterBase):
    """An array. If it is optional, the caller may pass None."""

    type: BufferType
    is_optional: bool = False
    # For a gradient, the name of its input. It has that input's batch dims, not the whole batch.
    like: str | None = None

    @property
    def role(self) -> BufferRole:
        return self.type.role

    @property
    def dtype(self) -> DType | DTypeVar:
        return self.type.dtype

    @property
    def dims(self) -> Shape:
        assert self.type.declared is not None
        return self.type.declared

    @property
    def is_batched(self) -> bool:
        return has_batch_dims(self.type)


@dataclass(frozen=True)
class ScalarParameter(_ParameterBase):
    """A number that the compiled code reads at run time."""

    dtype: DType | DTypeVar


@dataclass(frozen=True)
class SymbolParameter(_ParameterBase):
    """An integer that gives a symbol its value."""

    symbol: Symbol


@dataclass(frozen=True)
class ConstParameter(_ParameterBase):
    """A hashable Python object. Each value gets a trace of its own."""


Parameter: TypeAlias = BufferParameter | ScalarParameter | SymbolParameter | ConstParameter


@dataclass(eq=False)
class Signature:
    """All that a kernel declares, without its body.

    A functional kernel is one from `tk.gen.kernel`, which returns its outputs. The launch allocates
    those and every temporary, and the caller passes the other parameters. `constants` are the
    decorator's, and `location` is where errors point.
    """

    name: str
    parameters: Sequence[Parameter]
    grid: GridType
    constants: dict[Symbol, int]
    requires: Sequence[Relation]
    is_functional: bool
    location: Location | None = None
    dtypes: Mapping[DTypeVar, DType] = field(default_factory=dict)  # those that `bind` has given

    def __post_init__(self) -> None:
        roles = {BufferRole.TEMPORARY}  # those that the launch allocates
        if self.is_functional:
            roles.add(BufferRole.OUTPUT)
        self.buffers = tuple(x for x in self.parameters if isinstance(x, BufferParameter))
        self.allocated = tuple(x for x in self.buffers if x.role in roles)
        self.returned = tuple(x for x in self.allocated if x.role is BufferRole.OUTPUT)
        self.passed_buffers = tuple(x for x in self.buffers if x.role not in roles)
        self.mutated = tuple(x for x in self.passed_buffers if x.role is not BufferRole.INPUT)
        allocated = {x.name for x in self.allocated}
        self.passed = tuple(x for x in self.parameters if x.name not in allocated)
        self.call_signature = inspect.Signature([x.declaration for x in self.passed])
        self.batched = tuple(x.name for x in self.buffers if x.is_batched)

    @property
    def grid_dims(self) -> Shape:
        assert self.grid.declared is not None
        return self.grid.declared

    def with_dtypes(self, given: Mapping[DTypeVar, DType]) -> Signature:
        """The signature with these dtypes in place of their variables."""
        parameters = []
        for x in self.parameters:
            dtype = next(map(given.get, dtype_variables([x])), None)
            if dtype and isinstance(x, BufferParameter):
                x = replace(x, type=x.type.of(dtype))
            elif dtype and isinstance(x, ScalarParameter):
                x = replace(x, dtype=dtype)
            parameters.append(x)
        return replace(self, parameters=tuple(parameters), dtypes=given)


def dtype_variables(parameters: Iterable[Parameter]) -> list[DTypeVar]:
    """The DTypeVars of these parameters, in order of first use."""
    found = (x.dtype for x in parameters if isinstance(x, BufferParameter | ScalarParameter))
    return list(dict.fromkeys(x for x in found if isinstance(x, DTypeVar)))


@dataclass(eq=False)
class Specialization:
    """A signature with a value for everything that is decided before tracing.

    `workload` has the symbols that get their values at run time. `fixed` has the Const arguments,
    and None for each optional buffer that is absent. `grid`, `buffers` and `scalars` are then those
    of the tile IR's `Program`.
    """

    signature: Signature
    constants: dict[Symbol, int]
    workload: Collection[Symbol]
    dtypes: Mapping[DTypeVar, DType]
    fixed: Mapping[str, Any]

    def __post_init__(self) -> None:
        present = [x for x in self.signature.parameters if x.name not in self.fixed]
        self.declared = {x.name: self._declare(x) for x in present}
        self.buffers = tuple(x for x in self.declared.values() if isinstance(x, Buffer))
        self.scalars = tuple(x for x in self.declared.values() if isinstance(x, Scalar))

    @property
    def grid(self) -> Shape:
        """Worked out on demand, since a launch needs it only when it traces."""
        return copy_context().run(self._grid)  # so that Ctrl-C cannot leave a context entered

    def _grid(self) -> Shape:
        with context_with(self.constants):
            return tuple(map(as_dim, self.signature.grid()))

    def _declare(self, parameter: Parameter) -> Buffer | Scalar:
        if isinstance(parameter, BufferParameter):
            shape = tuple(symbolic.substitute(dim, self.constants) for dim in parameter.dims)
            return Buffer(parameter.name, parameter.role, self._dtype(parameter.dtype), shape)
        if isinstance(parameter, SymbolParameter):
            return Scalar(parameter.name, dtypes.index, parameter.symbol)
        assert isinstance(parameter, ScalarParameter), "every Const is fixed"
        return Scalar(parameter.name, self._dtype(parameter.dtype))

    def _dtype(self, dtype: DType | DTypeVar) -> DType:
        if not isinstance(dtype, DTypeVar):
            return dtype
        if dtype not in self.dtypes:
            is_passed = dtype in dtype_variables(self.signature.passed_buffers)
            why = "each array that has it is None" if is_passed else "no array argument has it"
            raise BadTypeError(
                f"the DTypeVar {dtype} has no value: {why}. Give it one, as in "
                f"`kernel.bind({{{dtype}: tkl.f32}})`.",
                self.signature.location,
            )
        return self.dtypes[dtype]


def definition_of(function: Callable[..., Any]) -> Location:
    """The line where a function is defined."""
    code = inspect.unwrap(function).__code__
    return Location(code, code.co_firstlineno)


def read_parameters(function: Callable[..., Any]) -> tuple[Parameter, ...]:
    """A function's parameters, from its annotations."""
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
        return BufferParameter(declaration, annotation, is_optional)
    annotation = dtypes.find(annotation) or annotation
    if isinstance(annotation, DType | DTypeVar) and annotation not in dtypes.TILE_ONLY:
        return ScalarParameter(declaration, annotation)
    if isinstance(annotation, Expr) and annotation._sympy_().is_Symbol:
        return SymbolParameter(declaration, annotation._sympy_())
    if annotation is Const:
        return ConstParameter(declaration)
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
