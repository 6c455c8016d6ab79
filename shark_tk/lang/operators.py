"""Python's operators, shared by all the values that stand for data in a kernel."""

from __future__ import annotations

import inspect
from collections.abc import Callable, Mapping, Sequence
from typing import Any, Self

import numpy as np

from shark_tk.errors import BadTypeError
from shark_tk.lang.diagnostics import refuse_function
from shark_tk.lang.tracing.builder import active_builder

# habits.py fills these in, since it builds on the operations, which build on this module.
FOREIGN_FUNCTIONS: dict[str, dict[str, Callable[..., Any]]] = {}  # by library and name
TILE_METHODS: dict[str, Callable[..., Any]] = {}

# NumPy calls these ufuncs when one of its scalars stands on the left of an operator.
_UFUNC_OPERATORS = {
    "add": "add", "subtract": "sub", "multiply": "mul", "divide": "div", "power": "pow",
    "floor_divide": "floordiv", "remainder": "mod", "bitwise_and": "and", "bitwise_or": "or",
    "bitwise_xor": "xor", "left_shift": "shl", "right_shift": "shr", "equal": "eq",
    "not_equal": "ne", "less": "lt", "less_equal": "le", "greater": "gt", "greater_equal": "ge",
}  # fmt: skip


def call_foreign(library: str, name: str, args: Sequence[Any], options: Mapping[str, Any]) -> Any:
    """Calls our version of a function of NumPy or PyTorch."""
    if not (function := FOREIGN_FUNCTIONS[library].get(name)) or not active_builder():
        refuse_function(library, name)
    signature = inspect.signature(function)
    try:
        signature.bind(*args, **options)
    except TypeError as error:
        raise BadTypeError(
            f"on a traced value, {library}.{name} takes only ({', '.join(signature.parameters)}): "
            f"{error}"
        ) from None
    return function(*args, **options)


def _forward(name: str) -> Any:
    return lambda self, other: self._operate(name, self, other)


def _unary(name: str) -> Any:
    return lambda self: self._operate(name, self)


def _reflected(name: str) -> Any:
    return lambda self, other: self._operate(name, other, self)


class SymbolicValue:
    """The base of tiles, expressions and buffers. Each operator is a call of `_operate`."""

    __slots__ = ()

    def _operate(self, name: str, *operands: Any) -> Any:
        """Apply the row `name` of the elementwise table. One of the operands is `self`."""
        raise NotImplementedError

    def _describe_as_operand(self) -> str:
        """Complete the message "expected a tile, but got ..."."""
        return repr(self)

    __add__, __radd__ = _forward("add"), _reflected("add")
    __sub__, __rsub__ = _forward("sub"), _reflected("sub")
    __mul__, __rmul__ = _forward("mul"), _reflected("mul")
    __truediv__, __rtruediv__ = _forward("div"), _reflected("div")
    __floordiv__, __rfloordiv__ = _forward("floordiv"), _reflected("floordiv")
    __mod__, __rmod__ = _forward("mod"), _reflected("mod")
    __rpow__ = _reflected("pow")
    __and__, __rand__ = _forward("and"), _reflected("and")
    __or__, __ror__ = _forward("or"), _reflected("or")
    __xor__, __rxor__ = _forward("xor"), _reflected("xor")
    __lshift__, __rlshift__ = _forward("shl"), _reflected("shl")
    __rshift__, __rrshift__ = _forward("shr"), _reflected("shr")
    __eq__, __ne__ = _forward("eq"), _forward("ne")
    __lt__, __le__ = _forward("lt"), _forward("le")
    __gt__, __ge__ = _forward("gt"), _forward("ge")
    __neg__, __abs__, __invert__ = _unary("neg"), _unary("abs"), _unary("not")

    def __pow__(self, other: Any, modulus: Any = None) -> Any:
        if modulus is not None:
            raise BadTypeError("pow() of a traced value takes no modulus. Use `%` on its result.")
        return self._operate("pow", self, other)

    def __pos__(self) -> Any:
        return self

    def __divmod__(self, other: Any) -> tuple[Any, Any]:
        return self // other, self % other

    def __rdivmod__(self, other: Any) -> tuple[Any, Any]:
        return other // self, other % self

    def __array_ufunc__(self, ufunc: np.ufunc, method: str, *inputs: Any, **options: Any) -> Any:
        name = _UFUNC_OPERATORS.get(ufunc.__name__)
        if name and method == "__call__" and not options and inputs[0] is not self:
            return self._operate(name, *inputs)
        suffix = "" if method == "__call__" else f".{method}"
        return call_foreign("np", ufunc.__name__ + suffix, inputs, options)

    def __array_function__(self, function: Any, types: Any, args: Any, kwargs: Any) -> Any:
        is_top_level = function.__module__ == "numpy"
        name = (
            function.__name__ if is_top_level else f"{function.__module__[6:]}.{function.__name__}"
        )
        return call_foreign("np", name, args, kwargs)

    @classmethod
    def __torch_function__(
        cls, function: Any, types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        return call_foreign("torch", function.__name__.removeprefix("special_"), args, kwargs or {})

    def __copy__(self) -> Self:
        return self

    def __deepcopy__(self, memo: Any) -> Self:
        return self
