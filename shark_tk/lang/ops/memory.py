"""Buffers inside a kernel: loads, stores and atomics."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, NoReturn

from shark_tk.errors import BadIndexError, BadTypeError, BadValueError, NoSuchNameError
from shark_tk.ir import dtypes, ops, symbolic
from shark_tk.ir.core import Buffer, Op, TileType
from shark_tk.ir.dtypes import DType
from shark_tk.ir.ops import Atomic, BufferAccess, Load, Ramp, Store
from shark_tk.ir.symbolic import Shape
from shark_tk.lang import subscripts
from shark_tk.lang.operators import SymbolicValue
from shark_tk.lang.ops.arguments import as_mask, as_scalar_index, as_sequence, as_shape
from shark_tk.lang.ops.shapes import ShapeLike
from shark_tk.lang.subscripts import Selection
from shark_tk.lang.symbols import Expr, show_dim
from shark_tk.lang.tile import Operand, Tile, cast, cast_exactly, index_value, value_of
from shark_tk.lang.tracing.builder import current_builder

__all__ = [
    "atomic_add", "atomic_cas", "atomic_max", "atomic_min", "atomic_xchg", "gather", "load", "s_",
    "scatter", "store",
]  # fmt: skip


class BufferRef(SymbolicValue):
    """What a kernel receives for a buffer parameter."""

    __slots__ = ("_buffer", "_extents")

    def __init__(self, buffer: Buffer) -> None:
        self._buffer = buffer
        self._extents = tuple(map(symbolic.as_extent, buffer.shape))

    @property
    def shape(self) -> tuple[int | Expr, ...]:
        return tuple(map(show_dim, self._buffer.shape))

    @property
    def dtype(self) -> DType:
        return self._buffer.dtype

    @property
    def ndim(self) -> int:
        return len(self._extents)

    def __repr__(self) -> str:
        return f"`{self._buffer.name}` ({TileType(self._buffer.shape, self.dtype)})"

    __hash__ = object.__hash__

    def __getitem__(self, subscript: Any) -> Tile:
        return _load(self, self._select(subscript), _DEFAULT_PAD, None)

    def __setitem__(self, subscript: Any, value: Operand) -> None:
        tile = cast(value, self.dtype)
        _store(self, self._select_for(subscript, tile), tile, None)

    def _select(self, subscript: Any, *, clips: bool = True) -> Selection:
        return subscripts.select(subscript, self._extents, repr(self), index_value, clips=clips)

    def _select_for(self, subscript: Any, value: Tile) -> Selection:
        """The selection to write `value` to.

        A literal slice keeps its written length if clipping it would not fit the value. So
        `y[0:2] = pair` works with a run-time dim: a write past its end is dropped anyway.
        """
        chosen = self._select(subscript)
        shape = value_of(value).shape[-len(chosen.shape) :]
        if not ops.broadcasts_to(shape, chosen.shape):
            unclipped = self._select(subscript, clips=False)
            if ops.broadcasts_to(shape, unclipped.shape) or symbolic.is_static(shape):
                return unclipped
        return chosen

    def _describe_as_operand(self) -> str:
        name = self._buffer.name
        return f"the buffer `{name}`. Load a tile from it first: `{name}[i, :]` or tkl.load."

    def _refuse(self, *_: Any, **__: Any) -> NoReturn:
        raise BadTypeError(f"expected a tile, but got {self._describe_as_operand()}")

    _operate = __matmul__ = __rmatmul__ = __iter__ = __float__ = __array__ = _refuse

    def __len__(self) -> int:
        if not isinstance(length := self._length(), int):
            raise BadTypeError(f"the buffer {self} has no length here. Use `.shape[0]`.")
        return length

    def _length(self) -> int | Expr:
        if not self.ndim:
            raise BadTypeError(f"the buffer {self} has no dims, and so no length")
        return self.shape[0]

    def __bool__(self) -> NoReturn:
        raise BadTypeError(f"the buffer {self} has no truth value. Test it with `is None`.")

    def __getattr__(self, name: str) -> NoReturn:
        if name.startswith("_"):
            raise AttributeError(name)
        raise NoSuchNameError(f"`.{name}` does not work on {self._describe_as_operand()}")


class _DefaultPad(int):
    """The default of `pad=`: a zero that the debugger can tell from one that the user passed."""


_DEFAULT_PAD = _DefaultPad()


class _Subscripts:
    """`tkl.s_[...]` gives its subscript as a value, for an `index` argument.

    Example:
        >>> tkl.s_[2:4, 0]
        (slice(2, 4, None), 0)
    """

    def __getitem__(self, subscript: Any) -> Any:
        return subscript


s_ = _Subscripts()


def load(
    buf: Any,
    offsets: Operand | Sequence[Operand],
    shape: ShapeLike,
    pad: Operand = _DEFAULT_PAD,
    where: Operand | None = None,
) -> Tile:
    """Load a block of a buffer, with a choice of padding and a mask.

    Args:
        buf: A buffer parameter of the kernel.
        offsets: Where the block starts, one scalar for each dim. A negative one does not wrap.
        shape: The extents of the block. If there are fewer than dims, it runs along the last dims.
        pad: The value of each element that is out of range or masked off.
        where: A boolean mask that broadcasts to `shape`.

    Example:
        >>> @tk.gen.kernel(1)
        ... def f(x: tkl.InputBuffer[2], y: tkl.OutputBuffer[3]):
        ...     y[:] = tkl.load(x, (-1,), (3,), pad=9)
        >>> f(np.float32([1, 2])).tolist()
        [9.0, 1.0, 2.0]
    """
    return _load(buf, _block(_as_buffer(buf), offsets, as_shape(shape)), pad, where)


def store(
    buf: Any, offsets: Operand | Sequence[Operand], tile: Operand, where: Operand | None = None
) -> None:
    """Store a block of a buffer. Elements that are out of range or masked off are skipped.

    Args:
        buf: A buffer parameter of the kernel.
        offsets: Where the block starts, one scalar for each dim. A negative one does not wrap.
        tile: The values, which are converted to the buffer's dtype. A tile of lower rank than the
            buffer runs along the last dims, and a scalar fills the mask's shape.
        where: A boolean mask that broadcasts to the tile's shape.

    Example:
        >>> @tk.gen.kernel(1)
        ... def f(x: tkl.InputBuffer[3], y: tkl.OutputBuffer[3]):
        ...     y[:] = 0
        ...     tkl.store(y, (0,), x[:], where=x[:] > 0)
        >>> f(np.float32([1, -2, 3])).tolist()
        [1.0, 0.0, 3.0]
    """
    value = cast(tile, _as_buffer(buf).dtype)
    shape = value_of(value).shape or value_of(as_mask(where)).shape  # a scalar fills its mask
    _store(buf, _block(buf, offsets, shape), value, where)


def gather(buf: Any, index: Any, pad: Operand = _DEFAULT_PAD, where: Operand | None = None) -> Tile:
    """Load `buf[index]`, with a choice of padding and a mask.

    Args:
        buf: A buffer parameter of the kernel.
        index: A subscript, as in `buf[index]`. Write one that has slices with `tkl.s_`.
        pad: The value of each element that is out of range or masked off.
        where: A boolean mask of the elements to load.

    Example:
        >>> @tk.gen.kernel(1)
        ... def f(x: tkl.InputBuffer[3], y: tkl.OutputBuffer[3]):
        ...     y[:] = tkl.gather(x, 2 * tkl.arange(3), pad=9)
        >>> f(np.float32([1, 2, 3])).tolist()
        [1.0, 3.0, 9.0]
    """
    return _load(buf, _as_buffer(buf)._select(index), pad, where)


def scatter(buf: Any, index: Any, value: Operand, where: Operand | None = None) -> None:
    """Store to `buf[index]`. Elements that are out of range or masked off are skipped.

    Args:
        buf: A buffer parameter of the kernel.
        index: A subscript, as in `buf[index]`. Write one that has slices with `tkl.s_`.
        value: What to store. If the index names an element twice, one of its values is kept.
        where: A boolean mask of the elements to store.

    Example:
        >>> @tk.gen.kernel(1)
        ... def f(x: tkl.InputBuffer[3], y: tkl.OutputBuffer[3]):
        ...     y[:] = 0
        ...     tkl.scatter(y, 2 - tkl.arange(3), x[:], where=x[:] > 1)
        >>> f(np.float32([1, 2, 3])).tolist()
        [3.0, 2.0, 0.0]
    """
    tile = cast(value, _as_buffer(buf).dtype)
    _store(buf, buf._select_for(index, tile), tile, where)


def atomic_add(buf: Any, index: Any, value: Operand, where: Operand | None = None) -> Tile:
    """Add to `buf[index]` atomically.

    Args:
        buf: A buffer parameter of the kernel.
        index: A subscript, as in `buf[index]`. Write one that has slices with `tkl.s_`.
        value: What to add. An element that the index names twice gets both values.
        where: A boolean mask of the elements to update.

    Returns:
        The values that the elements had before.

    Example:
        >>> @tk.gen.thread(3)
        ... def f(x: tkl.InputBuffer[3], result: tkl.KernelBuffer[1]):
        ...     tkl.atomic_add(result, 0, x[tkl.program_id(0)])
        >>> result = np.float32([0])
        >>> f(np.float32([4, 7, 2]), result)
        >>> result.tolist()
        [13.0]
    """
    return _atomic("add", buf, index, value, where)


def atomic_max(buf: Any, index: Any, value: Operand, where: Operand | None = None) -> Tile:
    """Replace `buf[index]` with the greater of itself and a value, atomically.

    Args:
        buf: A buffer parameter of the kernel.
        index: A subscript, as in `buf[index]`. Write one that has slices with `tkl.s_`.
        value: What to compare with.
        where: A boolean mask of the elements to update.

    Returns:
        The values that the elements had before.

    Example:
        >>> @tk.gen.thread(3)
        ... def f(x: tkl.InputBuffer[3], result: tkl.KernelBuffer[1]):
        ...     tkl.atomic_max(result, 0, x[tkl.program_id(0)])
        >>> result = np.float32([5])
        >>> f(np.float32([4, 7, 2]), result)
        >>> result.tolist()
        [7.0]
    """
    return _atomic("maximum", buf, index, value, where)


def atomic_min(buf: Any, index: Any, value: Operand, where: Operand | None = None) -> Tile:
    """Replace `buf[index]` with the lesser of itself and a value, atomically.

    Args:
        buf: A buffer parameter of the kernel.
        index: A subscript, as in `buf[index]`. Write one that has slices with `tkl.s_`.
        value: What to compare with.
        where: A boolean mask of the elements to update.

    Returns:
        The values that the elements had before.

    Example:
        >>> @tk.gen.thread(3)
        ... def f(x: tkl.InputBuffer[3], result: tkl.KernelBuffer[1]):
        ...     tkl.atomic_min(result, 0, x[tkl.program_id(0)])
        >>> result = np.float32([5])
        >>> f(np.float32([4, 7, 2]), result)
        >>> result.tolist()
        [2.0]
    """
    return _atomic("minimum", buf, index, value, where)


def atomic_xchg(buf: Any, index: Any, value: Operand, where: Operand | None = None) -> Tile:
    """Replace `buf[index]` with a value, atomically.

    Args:
        buf: A buffer parameter of the kernel.
        index: A subscript, as in `buf[index]`. Write one that has slices with `tkl.s_`.
        value: What to store.
        where: A boolean mask of the elements to replace.

    Returns:
        The values that the elements had before.

    Example:
        >>> @tk.gen.kernel(1)
        ... def f(x: tkl.KernelBuffer[1], old: tkl.OutputBuffer[1]):
        ...     old[0] = tkl.atomic_xchg(x, 0, 7)
        >>> x = np.float32([5])
        >>> f(x).tolist(), x.tolist()
        ([5.0], [7.0])
    """
    return _atomic("exchange", buf, index, value, where)


def atomic_cas(
    buf: Any, index: Any, expected: Operand, value: Operand, where: Operand | None = None
) -> Tile:
    """Compare and swap: replace `buf[index]` with a value if it is as expected, atomically.

    Args:
        buf: A buffer parameter of the kernel.
        index: A subscript, as in `buf[index]`. Write one that has slices with `tkl.s_`.
        expected: What the element must be. It is converted as a value is, and compared bit by bit.
        value: What to store.
        where: A boolean mask of the elements to try.

    Returns:
        The values that the elements had before, whether or not they were replaced.

    Example:
        >>> @tk.gen.thread(1)
        ... def f(x: tkl.KernelBuffer[2, tkl.i32]):
        ...     tkl.atomic_cas(x, tkl.arange(2), 5, 7)
        >>> x = np.int32([5, 6])
        >>> f(x)
        >>> x.tolist()
        [7, 6]
    """
    wanted, tile = (cast(x, _as_buffer(buf).dtype) for x in (expected, value))
    chosen = buf._select_for(index, tile)
    primitive = ops.CompareAndSwap(chosen.shape, chosen.ramps, buf._buffer, "exchange")
    operands = [*chosen.starts, *map(value_of, (wanted, as_mask(where), tile))]
    return Tile(current_builder().emit(primitive, operands).result)


def _as_buffer(buf: object) -> BufferRef:
    if not isinstance(buf, BufferRef):
        advice = " Test an optional buffer with `is not None` first." if buf is None else ""
        raise BadTypeError(f"expected a buffer parameter of the kernel, but got {buf!r}.{advice}")
    return buf


def _block(buf: BufferRef, offsets: object, shape: Shape) -> Selection:
    what, advice = f"an offset into {buf}", ". To gather or scatter, subscript with index tiles."
    starts = tuple(value_of(as_scalar_index(x, what, advice)) for x in as_sequence(offsets))
    if len(starts) != buf.ndim:
        raise BadIndexError(f"{buf} needs {buf.ndim} offsets, one per dim, but got {len(starts)}")
    if len(shape) > buf.ndim:
        raise BadValueError(
            f"a tile of shape {symbolic.show_shape(shape)} has more dims than {buf}"
        )
    ramps = (None,) * (buf.ndim - len(shape)) + tuple(map(Ramp, range(len(shape))))
    return Selection(shape, ramps, starts)


def _load(buf: BufferRef, chosen: Selection, pad: object, where: object) -> Tile:
    primitive = Load(chosen.shape, chosen.ramps, buf._buffer, has_default_pad=pad is _DEFAULT_PAD)
    return Tile(_emit_access(primitive, chosen, where, cast_exactly(pad, buf.dtype)).result)


def _store(buf: BufferRef, chosen: Selection, value: Tile, where: object) -> None:
    while value.ndim > len(chosen.shape) and value_of(value).shape[0] == 1:
        value = value[0]  # as NumPy does
    _emit_access(Store(chosen.shape, chosen.ramps, buf._buffer), chosen, where, value)


def _atomic(combine: ops.AtomicKind, buf: Any, index: Any, value: Any, where: Any) -> Tile:
    tile = cast(value, _as_buffer(buf).dtype)
    chosen = buf._select_for(index, tile)
    if buf.dtype is dtypes.bool and combine == "add":
        combine = "maximum"
    primitive = Atomic(chosen.shape, chosen.ramps, buf._buffer, combine)
    return Tile(_emit_access(primitive, chosen, where, tile).result)


def _emit_access(primitive: BufferAccess, chosen: Selection, where: object, value: Tile) -> Op:
    operands = [*chosen.starts, value_of(as_mask(where)), value_of(value)]
    return current_builder().emit(primitive, operands)
