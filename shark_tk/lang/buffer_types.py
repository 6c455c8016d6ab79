"""The annotations of kernel parameters."""

from __future__ import annotations

import functools
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, ClassVar

from shark_tk.errors import BadTypeError, BadValueError
from shark_tk.ir import dtypes, symbolic
from shark_tk.ir.core import BufferRole
from shark_tk.ir.dtypes import DType
from shark_tk.ir.symbolic import Shape
from shark_tk.lang.symbols import Expr, as_dim, show_dim


@dataclass(frozen=True)
class DTypeVar:
    """A dtype that each launch takes from its arrays, unless `kernel.bind` has given it one.

    It stands wherever a dtype can: in a buffer's annotation, for a scalar parameter, and inside
    the kernel.

    Args:
        name: Identifies the variable. Two of one name are the same.

    Example:
        >>> T = tkl.DTypeVar("T")
        >>> @tk.gen.kernel(1)
        ... def f(x: tkl.InputBuffer[2, T], y: tkl.OutputBuffer[2, T]):
        ...     y[:] = 2 * x[:]
        >>> f(np.int8([1, 2])).tolist()
        [2, 4]
    """

    name: str

    def __repr__(self) -> str:
        return self.name


class Const:
    """Annotates a parameter that stays a Python value, such as a flag, a string or a function.

    The value must be hashable. Each value is traced and compiled separately.

    Example:
        >>> @tk.gen.kernel(1)
        ... def f(x: tkl.InputBuffer[2], function: tkl.Const, y: tkl.OutputBuffer[2]):
        ...     y[:] = function(x[:])
        >>> f(np.float32([1, 4]), tkl.sqrt).tolist()
        [1.0, 2.0]
    """


class ShapedType(type):
    """The metaclass of `Grid[M, N]` and of the buffer types."""

    declared: Shape | None = None
    _has_batch_dims = False  # whether `...` comes before those

    def __repr__(cls) -> str:
        return cls.__name__

    @property
    def symbolic_shape(cls) -> tuple[int | Expr, ...]:
        """The declared dims, each an int or an expression. Batch dims are not among them."""
        if cls.declared is None:
            raise BadTypeError(f"{cls} has no dims. Write {cls}[M, N].")
        return tuple(map(show_dim, cls.declared))

    @property
    def rank(cls) -> int:
        """The number of dims."""
        return len(cls.symbolic_shape)


def has_batch_dims(type: ShapedType) -> bool:
    return type._has_batch_dims


def dims_as_written(type: ShapedType) -> tuple[Any, ...]:
    return (...,) * has_batch_dims(type) + type.symbolic_shape


def declare_dims(owner: type, items: tuple[Any, ...]) -> Shape:
    shape = tuple(as_dim(item, f"a dim of {owner}") for item in items)
    if any(isinstance(dim, int) and dim < 0 for dim in shape):
        raise BadValueError(f"a dim of {owner} cannot be negative, but got {items}")
    return shape


class BufferType(ShapedType):
    role: BufferRole
    dtype: DType | DTypeVar

    def __getitem__(cls, items: Any) -> BufferType:
        items = items if isinstance(items, tuple) else (items,)
        dtype = cls.dtype
        if items and isinstance(last := dtypes.find(items[-1]) or items[-1], DType | DTypeVar):
            items, dtype = items[:-1], last
        elif items and isinstance(items[-1], type):
            raise BadTypeError(f"{items[-1]} is not a dtype. Use one of ours, such as tkl.f32.")
        is_batched = bool(items) and items[0] is ...
        if any(item is ... for item in items[is_batched:]):
            raise BadTypeError(f"`...` can only come first, as in {cls}[..., N, tkl.f32]")
        shape = declare_dims(cls, items[is_batched:])
        return _buffer_type(_BASES[cls.role], is_batched, shape, dtype)

    def of(cls, dtype: DType | DTypeVar) -> BufferType:
        """The buffer type with the same dims and another dtype.

        Args:
            dtype: The new dtype.

        Example:
            >>> tkl.InputBuffer[4].of(tkl.i8) is tkl.InputBuffer[4, tkl.i8]
            True
        """
        return cls[(*dims_as_written(cls), dtype)]


@functools.cache
def _buffer_type(
    base: BufferType, is_batched: bool, shape: Shape, dtype: DType | DTypeVar
) -> BufferType:
    if dtype in dtypes.TILE_ONLY:
        raise BadTypeError(
            f"{dtype} is for tiles only. Pack pairs into an i8 buffer and tkl.bitcast."
        )
    dims = ", ".join(["..."] * is_batched + [*map(symbolic.show, shape)])
    members = {"declared": shape, "dtype": dtype, "_has_batch_dims": is_batched}
    return BufferType(f"{base.__name__}[{dims}].of({dtype})", (base,), members)


class _BufferBase(metaclass=BufferType):
    dtype: ClassVar[DType | DTypeVar] = dtypes.f32

    if TYPE_CHECKING:  # type checkers take the annotation to be the argument's class
        shape: tuple[Any, ...]
        ndim: int

        def __getitem__(self, subscript: Any) -> Any: ...
        def __setitem__(self, subscript: Any, value: Any) -> None: ...


class InputBuffer(_BufferBase):
    """Annotates a read-only array. The kernel sees it as it was at the launch.

    Write `InputBuffer[M, N, tkl.f32]`: the dims, each an int or an expression, then the dtype,
    which is f32 if left out. Add `| None` for an optional array. `...` before the dims stands for
    any number of batch dims, which the kernel does not see.

    Example:
        >>> N = tkl.sym.N
        >>> @tk.gen.kernel(1)
        ... def f(x: tkl.InputBuffer[N, tkl.i32], y: tkl.OutputBuffer[N, tkl.i32]):
        ...     y[:] = x[::-1]
        >>> f(np.int32([1, 2, 3])).tolist()
        [3, 2, 1]
    """

    role = BufferRole.INPUT


class OutputBuffer(_BufferBase):
    """Annotates an array that the kernel writes, and may read back.

    Write `OutputBuffer[M, N, tkl.f32]`: the dims, each an int or an expression, then the dtype,
    which is f32 if left out. Elements that no program writes are left alone. Under
    `tk.gen.kernel`, a launch allocates the array and returns it.

    Example:
        >>> @tk.gen.kernel(1)
        ... def f(y: tkl.OutputBuffer[2, tkl.i32]):
        ...     y[0] = 3
        ...     y[1] = y[0] + 1
        >>> f().tolist()
        [3, 4]
    """

    role = BufferRole.OUTPUT


class KernelBuffer(_BufferBase):
    """Annotates an array that the kernel reads and updates in place.

    Write `KernelBuffer[M, N, tkl.f32]`: the dims, each an int or an expression, then the dtype,
    which is f32 if left out.

    Example:
        >>> @tk.gen.thread(1)
        ... def double(x: tkl.KernelBuffer[2, tkl.f32]):
        ...     x[:] = 2 * x[:]
        >>> x = np.float32([1, 2])
        >>> double(x)
        >>> x.tolist()
        [2.0, 4.0]
    """

    role = BufferRole.IN_PLACE


class TemporaryBuffer(_BufferBase):
    """Annotates scratch memory that all programs share. The caller passes nothing for it.

    Write `TemporaryBuffer[M, N, tkl.f32]`: the dims, each an int or an expression, then the dtype,
    which is f32 if left out. Each launch starts it at zero.

    Example:
        >>> @tk.gen.kernel(1)
        ... def f(counts: tkl.TemporaryBuffer[2, tkl.i32], y: tkl.OutputBuffer[2, tkl.i32]):
        ...     counts[1] += 5
        ...     y[:] = counts[:]
        >>> f().tolist()
        [0, 5]
    """

    role = BufferRole.TEMPORARY


_BASES: dict[BufferRole, BufferType] = {
    base.role: base for base in (InputBuffer, OutputBuffer, KernelBuffer, TemporaryBuffer)
}
