"""Tiles, and the operations that their operators stand for: arithmetic, `[]` and `.T`."""

from __future__ import annotations

import itertools
from collections.abc import Iterator, Sequence
from types import MethodType
from typing import Any, NoReturn, TypeAlias

import numpy as np

from shark_tk.errors import BadTypeError, BadValueError, BadVariableError, NoSuchNameError
from shark_tk.ir import dtypes, ops
from shark_tk.ir.core import Primitive, Value
from shark_tk.ir.dtypes import Array, DType, Number
from shark_tk.ir.functions import FUNCTIONS, Domain
from shark_tk.ir.symbolic import Shape
from shark_tk.lang import promotion, subscripts
from shark_tk.lang.diagnostics import equivalent_of
from shark_tk.lang.operators import TILE_METHODS, SymbolicValue
from shark_tk.lang.symbols import Expr, TileFunctions, as_dim, show_dim
from shark_tk.lang.tracing.builder import current_builder

_SERIALS = itertools.count()


class Tile(SymbolicValue):
    """An immutable array value inside a kernel. A scalar is a tile of rank 0.

    Tiles come from loads and from the functions in `tkl`, and are never constructed directly. They
    take NumPy's operators, subscripts and broadcasting. Their methods are the reductions,
    `reshape`, `detach`, and `astype` or `to`.

    Example:
        >>> @tk.gen.kernel(1)
        ... def f(x: tkl.InputBuffer[2, 2], y: tkl.OutputBuffer[2]):
        ...     t = x[:, :]
        ...     assert (t.shape, t.dtype, t.ndim) == ((2, 2), tkl.f32, 2)
        ...     y[:] = 10 * t[0] + t.T[0]
        >>> f(np.float32([[1, 2], [3, 4]])).tolist()
        [11.0, 23.0]
    """

    __slots__ = ("_builder", "_is_weak", "_scope", "_serial", "_value")

    def __init__(self, value: Value, *, is_weak: bool = False) -> None:
        self._value = value
        self._builder = current_builder()
        self._scope = self._builder.scopes[-1]
        # A weakly typed tile stands for a Python number whose dtype a loop has yet to infer.
        self._is_weak = is_weak
        self._serial = next(_SERIALS)  # orders tiles by creation, for the check of `is`

    @property
    def shape(self) -> tuple[int | Expr, ...]:
        """The extents, each an int or an expression."""
        return tuple(map(show_dim, self._value.shape))

    @property
    def dtype(self) -> DType:
        """The type of the elements."""
        return self._value.dtype

    @property
    def ndim(self) -> int:
        """The number of axes."""
        return len(self._value.shape)

    @property
    def T(self) -> Tile:  # noqa: N802 (NumPy's name)
        """The tile with its axes reversed."""
        return permute(self, tuple(reversed(range(self.ndim))))

    def __getitem__(self, subscript: Any) -> Tile:
        source = value_of(self)
        what = f"this {source.type}"
        chosen = subscripts.select(subscript, source.shape, what, index_value, check_literals=True)
        if chosen.is_whole:
            axes = tuple(ramp.axis for ramp in chosen.ramps if ramp)
            return emit(ops.Rearrange(chosen.shape, axes), self)
        return emit(ops.Take(chosen.shape, chosen.ramps), *map(Tile, chosen.starts), self)

    def __setitem__(self, subscript: Any, value: Any) -> NoReturn:
        raise BadTypeError(
            f"a tile is immutable, so this {self._value.type} cannot be assigned to. Build a new "
            "one with tkl.where, or assign to the buffer in one subscript: `y[i, j] = ...`."
        )

    def __matmul__(self, other: Any) -> Tile:
        return TILE_METHODS["__matmul__"](self, other)  # type: ignore[no-any-return]

    def __len__(self) -> int:
        shape = self._value.shape
        if not shape or not isinstance(shape[0], int):
            raise BadTypeError(
                f"{self._value.type} has no length that is known while tracing. Use `.shape`, "
                "loop with `for i in range(...)`, and reduce with tkl.sum, tkl.max and the like."
            )
        return shape[0]

    def _length(self) -> int | Expr:
        """What `len` gives in a kernel, where it need not be an int."""
        return self.shape[0] if self.ndim else len(self)

    def __iter__(self) -> Iterator[Tile]:
        return iter([self[i] for i in range(len(self))])

    def __hash__(self) -> NoReturn:
        raise BadVariableError(
            f"a traced {self._value.type} cannot be a key of a dict or a set, because its value "
            "is not known while tracing. Choose with `if` or tkl.where."
        )

    def _operate(self, name: str, *operands: Any) -> Any:
        return operate(name, *operands)

    def __bool__(self) -> bool:
        require_scalar_condition(self)
        if (known := known_value(self)) is None:
            raise BadTypeError(
                "the truth of a traced value is not known while tracing. Plain `if`, `while` and "
                "`for` need the function's source, and do not work in comprehensions, generators "
                "or library code. Use tkl.where for a choice and tkl.for_loop for a loop."
            )
        return bool(known)

    def __index__(self) -> int:
        known = known_value(self)
        if known is None or self.dtype.is_float:
            raise BadTypeError(
                f"a traced {self._value.type} cannot serve as a Python int. It can index buffers "
                "and tiles, but not Python lists. `for i in range(...)` over it needs the "
                "function's source and cannot be a comprehension; otherwise use tkl.for_loop. "
                "A loop over `range(int(B))` is unrolled, if B is a constant."
            )
        return int(known)

    def __int__(self) -> int:
        return int(self._python_number())

    def __float__(self) -> float:
        primitive = self._value.primitive
        if isinstance(primitive, ops.Constant) and primitive.f64_value is not None:
            return primitive.f64_value  # a default float keeps all the precision of a Python float
        return float(self._python_number())

    def __round__(self, digits: int | None = None) -> Any:
        if known_value(self) is None:
            return TILE_METHODS["__round__"](self, digits or 0)
        return round(self._python_number(), digits)

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> Array:
        if (array := self._array()) is None:
            raise BadTypeError(
                "a traced tile has no elements to give NumPy. Use the functions in tkl, or look "
                "at the values under tk.gen.DebugLaunchContext."
            )
        return np.array(array, dtype)

    def __getattr__(self, name: str) -> Any:
        if name in TILE_METHODS:
            return MethodType(TILE_METHODS[name], self)
        advice = equivalent_of(name)
        raise NoSuchNameError(
            f"a tile has no attribute `{name}`" + (f". Use {advice}." if advice else "")
        )

    def __repr__(self) -> str:
        array = self._array()
        return f"Tile({self._value.type}{'' if array is None else f', {array}'})"

    def __str__(self) -> str:
        array = self._array()
        return repr(self) if array is None else str(array)

    def __format__(self, spec: str) -> str:
        array = self._array()
        if not spec or array is None:
            return str(self)
        numbers = array.astype(dtypes.arithmetic_dtype(self.dtype).numpy)
        return np.array2string(numbers, formatter={"all": lambda x: format(x, spec)})

    def _array(self) -> Array | None:
        """The elements, which only the debugger has."""
        return self._builder.array_of(self._value)

    def _python_number(self) -> Number:
        array = self._array()
        known = array.item() if array is not None and array.size == 1 else known_value(self)
        if known is None:
            raise BadTypeError(
                f"a traced {self._value.type} cannot become a Python number, which `math` "
                "functions, `int` and `float` need. Use tkl.sqrt, tkl.exp and the like, and "
                "tkl.to_dtype to convert."
            )
        return known


Operand: TypeAlias = Tile | Expr | Number


def value_of(tile: Tile) -> Value:
    """The tile's IR value. Raises if the tile has leaked out of the region that made it."""
    if tile._scope.is_open and tile._builder is current_builder():
        return tile._value
    made = tile._builder.origin_of(tile._value)
    origin = f", made at {made}," if made else ""
    raise BadVariableError(
        f"this {tile._value.type}{origin} has leaked out of the loop, branch or launch that made "
        "it. Carry it out by assigning, in the loop or branch itself, to a variable that is set "
        "beforehand, or return it from the tkl.for_loop body."
    )


def known_value(tile: Tile) -> Number | None:
    """The value of a scalar if it is known while tracing, and otherwise None."""
    return ops.constant_of(tile._builder.unfolded.get(tile._value, tile._value.primitive))


def require_scalar_condition(tile: Tile) -> None:
    if tile.ndim:
        raise BadValueError(
            f"a condition must be a scalar, but this is {tile._value.type}. Use tkl.where to "
            "choose by element, `&`, `|` and `~` to combine masks, or tkl.any and tkl.all."
        )


def emit(primitive: Primitive, *operands: Tile) -> Tile:
    return Tile(current_builder().emit(primitive, [value_of(x) for x in operands]).result)


def as_operand(value: object) -> Tile | Number:
    """A tile, or a Python number that can still take its dtype from the other operands."""
    if isinstance(value, Tile):
        return value
    if isinstance(value, Expr):
        return emit(ops.Symbolic(current_builder().resolve(as_dim(value))))
    if (literal := promotion.as_literal(value)) is not None:
        return literal
    raise BadTypeError(f"expected a tile or a number, but got {_describe_misfit(value)}")


def _describe_misfit(value: object) -> str:
    if isinstance(value, SymbolicValue):
        return value._describe_as_operand()
    if isinstance(value, tuple):
        return "a tuple. If it comes from tkl.for_loop, which always gives one, take `result[0]`."
    if isinstance(value, list) or hasattr(value, "__dlpack__"):
        kind = "a list" if isinstance(value, list) else "an array"
        return f"{kind}. Pass arrays to the kernel as buffer parameters."
    return "None. Does a function lack a `return`?" if value is None else repr(value)


def as_tile(value: object) -> Tile:
    operand = as_operand(value)
    if isinstance(operand, Tile):
        return operand
    return _literal_tile(operand, promotion.default_dtype(operand))


def _literal_tile(literal: Number, dtype: DType) -> Tile:
    promotion.check_fits(literal, dtype)
    f64_value = float(literal) if dtype is dtypes.f32 else None
    return emit(ops.Constant(dtype, dtypes.round_number(literal, dtype), f64_value))


def cast(value: object, dtype: DType) -> Tile:
    """Convert as a store does. An integer literal must fit, and a float one is truncated."""
    operand = as_operand(value)
    if isinstance(operand, Tile):
        is_ready = operand.dtype is dtype and not operand._is_weak
        return operand if is_ready else emit(ops.Cast(dtype), operand)
    if dtype is dtypes.bool or (isinstance(operand, float) and not dtype.is_float):
        operand = dtypes.round_number(operand, dtype)
    return _literal_tile(operand, dtype)


def cast_exactly(value: object, dtype: DType) -> Tile:
    """Like `cast`, but a literal must be representable in the dtype, rounding of floats aside."""
    operand = as_operand(value)
    return cast(operand, dtype) if isinstance(operand, Tile) else _literal_tile(operand, dtype)


def as_index(value: object, what: str = "an index") -> Tile:
    tile = as_tile(value)
    if tile.dtype is dtypes.bool:
        raise BadTypeError(f"{what} cannot be boolean. Mask with `where=` or tkl.where instead.")
    if not tile.dtype.is_integer:
        raise BadTypeError(
            f"{what} must be an integer, but got {value_of(tile).type}. Use `//` to divide, or "
            "convert with tkl.to_dtype."
        )
    return cast(tile, dtypes.index)


def index_value(value: object, what: str) -> Value:
    return value_of(as_index(value, what))


def explicit(tile: Tile) -> Tile:
    """Mark the dtype as one that the kernel asked for, so that an f32 is no default float."""
    return emit(ops.Cast(dtypes.f32, is_explicit=True), tile) if tile.dtype is dtypes.f32 else tile


def broadcast_to(tile: Tile, shape: Shape) -> Tile:
    if tile._value.shape == shape:
        return tile
    return emit(ops.Rearrange(shape, tuple(range(len(shape) - tile.ndim, len(shape)))), tile)


def permute(tile: Tile, order: tuple[int, ...]) -> Tile:
    """Axis `i` of the result is axis `order[i]` of the tile."""
    shape = tuple(value_of(tile).shape[axis] for axis in order)
    return emit(ops.Rearrange(shape, tuple(map(order.index, range(tile.ndim)))), tile)


def result_dtype(operands: Sequence[Tile | Number]) -> DType:
    """The promoted dtype. A weakly typed tile counts as a literal."""
    typed = [x.dtype for x in operands if isinstance(x, Tile) and not x._is_weak]
    literals = [
        x.dtype if isinstance(x, Tile) else promotion.default_dtype(x)
        for x in operands
        if not isinstance(x, Tile) or x._is_weak
    ]
    return promotion.common_dtype(typed, literals)


def widen(operands: Sequence[Tile | Number], dtype: DType) -> list[Tile]:
    """Cast operands to the dtype in which a result of `dtype` is computed, such as f32 for f16."""
    for operand in operands:
        if not isinstance(operand, Tile):
            promotion.check_fits(operand, dtype)
    return [cast(operand, dtypes.arithmetic_dtype(dtype)) for operand in operands]


def keep_weak(result: Tile, operands: Sequence[Tile | Number]) -> Tile:
    """Make a scalar result weakly typed if all the tiles among its operands are."""
    tiles = [x for x in operands if isinstance(x, Tile)]
    is_weak = bool(tiles) and all(x._is_weak for x in tiles) and not result.ndim
    return Tile(result._value, is_weak=True) if is_weak else result


def operate(name: str, *values: object, tie: float | None = None) -> Tile:
    """Apply a row of the elementwise table, with promotion and broadcasting."""
    function = FUNCTIONS[name]
    operands = [as_operand(value) for value in values]
    dtype = result_dtype(operands)
    if function.domain is Domain.FLOAT and not dtype.is_float:
        dtype = dtypes.f32
    elif dtype is dtypes.bool and name in ("floordiv", "mod", "pow", "shl", "shr"):
        dtype = dtypes.i8  # as in NumPy
    if dtype.kind not in function.domain.value:
        advice = "`^` or `~`" if dtype is dtypes.bool else "tkl.to_dtype or tkl.bitcast first"
        if name in ("and", "or"):
            advice = f"parentheses round comparisons, as in `(a < b) {function.spelling} (b < c)`"
            advice += ", or tkl.bitcast first"
        raise BadTypeError(f"`{function.spelling}` does not take {dtype}. Use {advice}.")
    wide = widen(operands, dtype)
    if name == "pow" and not isinstance(operands[1], Tile):
        if operands[1] < 0 and not dtype.is_float:
            raise BadValueError(
                f"an integer ({dtype}) cannot be raised to the negative power {operands[1]}. "
                "Convert it to a float with tkl.to_dtype."
            )
        result = _power_of_literal(wide[0], wide[1], operands[1])
    else:
        result = emit(ops.Elementwise(name, tie if dtype.is_float else None), *wide)
    return keep_weak(result if function.is_predicate else cast(result, dtype), operands)


def _power_of_literal(base: Tile, exponent: Tile, literal: Number) -> Tile:
    """Expand a small power into a few multiplications, which are at least as accurate."""
    if literal == 0.5:
        return operate("sqrt", base)
    if literal == -0.5:  # unlike rsqrt, a power gives +inf at -0.0 and 0 at -inf
        root = abs(operate("rsqrt", base))
        return emit(ops.Where(), base == float("-inf"), cast(0, base.dtype), root)
    if literal == -1:
        return operate("div", 1, base)
    if literal not in (1, 2, 3, 4):
        return emit(ops.Elementwise("pow"), base, exponent)
    if literal == 1:
        return base
    square = operate("mul", base, base)
    return square if literal == 2 else operate("mul", square, base if literal == 3 else square)


Expr._tiles = TileFunctions(as_tile, operate)
