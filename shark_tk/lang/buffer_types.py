"""The annotations of kernel parameters."""

from __future__ import annotations

import copyreg
import functools
import operator
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, ClassVar

from shark_tk.errors import BadTypeError, BadValueError
from shark_tk.ir import dtypes, symbolic
from shark_tk.ir.core import Role
from shark_tk.ir.dtypes import DType
from shark_tk.ir.symbolic import Shape
from shark_tk.lang.symbols import Expr, as_dim, show_dim


@dataclass(frozen=True)
class DTypeVar:
    """A dtype that each launch takes from the arguments."""

    name: str

    def __repr__(self) -> str:
        return self.name


class Const:
    """Annotates a parameter that takes any hashable Python value, with one trace per value."""


class ShapedType(type):
    """The type of `Grid[M, N]` and of the buffer types."""

    declared: Shape | None = None

    def __repr__(cls) -> str:
        return cls.__name__

    @property
    def symbolic_shape(cls) -> tuple[int | Expr, ...]:
        if cls.declared is None:
            raise BadTypeError(f"{cls} has no dims. Write {cls}[M, N].")
        return tuple(map(show_dim, cls.declared))

    @property
    def rank(cls) -> int:
        return len(cls.symbolic_shape)


def declare_dims(owner: type, items: tuple[Any, ...]) -> Shape:
    shape = tuple(as_dim(item, f"a dim of {owner}") for item in items)
    if any(isinstance(dim, int) and dim < 0 for dim in shape):
        raise BadValueError(f"a dim of {owner} cannot be negative, but got {items}")
    return shape


class BufferType(ShapedType):
    role: Role
    dtype: DType | DTypeVar

    def __getitem__(cls, items: Any) -> BufferType:
        items = items if isinstance(items, tuple) else (items,)
        dtype = cls.dtype
        if items and isinstance(items[-1], DType | DTypeVar):
            items, dtype = items[:-1], items[-1]
        elif items and isinstance(items[-1], type):
            raise BadTypeError(f"{items[-1]} is not a dtype. Use one of ours, such as tkl.f32.")
        return _buffer_type(_BASES[cls.role], declare_dims(cls, items), dtype)

    def of(cls, dtype: DType | DTypeVar) -> BufferType:
        """The same dims with another dtype."""
        return cls[(*cls.symbolic_shape, dtype)]


@functools.cache
def _buffer_type(base: BufferType, shape: Shape, dtype: DType | DTypeVar) -> BufferType:
    if dtype is dtypes.i4:
        raise BadTypeError("i4 is for tiles only. Pack pairs into an i8 buffer and tkl.bitcast.")
    name = f"{base.__name__}[{', '.join(map(symbolic.show, shape))}].of({dtype})"
    return BufferType(name, (base,), {"declared": shape, "dtype": dtype})


def reduce_shaped(type: ShapedType) -> str | tuple[Any, ...]:
    """A subscripted type pickles as its subscript, and so comes back as the same object."""
    if type.declared is None:
        return type.__name__
    dtype = [type.dtype] if isinstance(type, BufferType) else []
    return operator.getitem, (type.__base__, (*type.symbolic_shape, *dtype))


copyreg.pickle(BufferType, reduce_shaped)


class _Buffer(metaclass=BufferType):
    dtype: ClassVar[DType | DTypeVar] = dtypes.f32

    if TYPE_CHECKING:  # a type checker takes the annotation for the type of the argument
        shape: tuple[Any, ...]
        ndim: int

        def __getitem__(self, subscript: Any) -> Any: ...
        def __setitem__(self, subscript: Any, value: Any) -> None: ...


class InputBuffer(_Buffer):
    """A read-only array. It is read as it was at launch."""

    role = Role.INPUT


class OutputBuffer(_Buffer):
    """An array that the kernel writes, and may read. Elements not written keep their values."""

    role = Role.OUTPUT


class KernelBuffer(_Buffer):
    """An array that the kernel updates in place."""

    role = Role.IN_PLACE


class TemporaryBuffer(_Buffer):
    """Zeroed scratch that all programs share. The caller does not pass it."""

    role = Role.TEMPORARY


_BASES: dict[Role, BufferType] = {
    base.role: base for base in (InputBuffer, OutputBuffer, KernelBuffer, TemporaryBuffer)
}
