"""Python's operators, shared by tiles and expressions."""

from __future__ import annotations

from typing import Any, NoReturn

import numpy as np

from shark_tk.errors import BadTypeError

# What NumPy calls when one of its scalars stands on the left of an operator.
_UFUNC_OPERATORS = {
    "add": "add", "subtract": "sub", "multiply": "mul", "divide": "div", "power": "pow",
    "floor_divide": "floordiv", "remainder": "mod", "bitwise_and": "and", "bitwise_or": "or",
    "bitwise_xor": "xor", "left_shift": "shl", "right_shift": "shr", "equal": "eq",
    "not_equal": "ne", "less": "lt", "less_equal": "le", "greater": "gt", "greater_equal": "ge",
}  # fmt: skip


def _forward(name: str) -> Any:
    return lambda self, *other: self._operate(name, self, *other)


def _reflected(name: str) -> Any:
    return lambda self, other: self._operate(name, other, self)


class Operators:
    __slots__ = ()

    def _operate(self, name: str, *operands: Any) -> Any:
        raise NotImplementedError

    __add__, __radd__ = _forward("add"), _reflected("add")
    __sub__, __rsub__ = _forward("sub"), _reflected("sub")
    __mul__, __rmul__ = _forward("mul"), _reflected("mul")
    __truediv__, __rtruediv__ = _forward("div"), _reflected("div")
    __floordiv__, __rfloordiv__ = _forward("floordiv"), _reflected("floordiv")
    __mod__, __rmod__ = _forward("mod"), _reflected("mod")
    __pow__, __rpow__ = _forward("pow"), _reflected("pow")
    __and__, __rand__ = _forward("and"), _reflected("and")
    __or__, __ror__ = _forward("or"), _reflected("or")
    __xor__, __rxor__ = _forward("xor"), _reflected("xor")
    __lshift__, __rlshift__ = _forward("shl"), _reflected("shl")
    __rshift__, __rrshift__ = _forward("shr"), _reflected("shr")
    __eq__, __ne__ = _forward("eq"), _forward("ne")
    __lt__, __le__ = _forward("lt"), _forward("le")
    __gt__, __ge__ = _forward("gt"), _forward("ge")
    __neg__, __abs__, __invert__ = _forward("neg"), _forward("abs"), _forward("not")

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
        refuse_numpy(ufunc.__name__)


def refuse_numpy(function: str) -> NoReturn:
    from shark_tk import lang

    name = {"absolute": "abs", "matmul": "dot", "amax": "max", "amin": "min"}.get(
        function, function
    )
    advice = f"tkl.{name}" if name in lang.__all__ else "operators and the functions in tkl"
    raise BadTypeError(f"np.{function} cannot take a traced value. Use {advice}.")
