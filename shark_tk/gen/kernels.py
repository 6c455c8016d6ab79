"""The object that a decorator returns."""

from __future__ import annotations

import functools
import os
import sys
import weakref
from collections.abc import Callable, Mapping, Sequence
from typing import Any, Self, TypeVar, cast

from shark_tk.errors import BadTypeError, Error
from shark_tk.gen import pickling
from shark_tk.gen.backward import Backward, Formula
from shark_tk.gen.binding import Bindings
from shark_tk.gen.definition import Definition
from shark_tk.gen.launching import Launcher
from shark_tk.ir.core import Role
from shark_tk.ir.symbolic import Symbol
from shark_tk.lang.symbols import Expr

Function = TypeVar("Function", bound=Callable[..., Any])
_NO_CONFIGS: tuple[dict[Symbol, int], ...] = ({},)
_ALIVE: weakref.WeakKeyDictionary[Kernel, None] = weakref.WeakKeyDictionary()  # oldest first
_launch = Launcher.__call__


class Kernel(Launcher):
    """Call it to launch it. It compiles on first use."""

    def __init__(self, definition: Definition, bound: Bindings) -> None:
        super().__init__(definition, bound)
        functools.update_wrapper(self, definition.function, updated=())
        self.__signature__ = definition.signature
        self._backward = Backward()
        self._operator_name: str | None = None
        _ALIVE[self] = None

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        if sys.modules.get("torch.compiler") is None:
            return _launch(self, *args, **kwargs)
        if _is_traced():
            from shark_tk.gen.operators import dynamo

            return dynamo.call(self, args, kwargs)
        routing, values = _routing(), (*args, *kwargs.values()) if kwargs else args
        if not routing.is_watched(values):
            try:
                return _launch(self, *args, **kwargs)
            except Error:
                if not routing.only_operator_takes(values):
                    raise
        from shark_tk.gen.operators import eager

        return eager.call(self, args, kwargs)

    def __repr__(self) -> str:
        return f"<kernel {self.__name__} on {self._definition.grid}>"

    def __deepcopy__(self, memo: object) -> Kernel:
        return self  # as for a function, so that a model that holds a kernel can be copied

    def __copy__(self) -> Kernel:
        return self

    def __reduce__(self) -> Any:
        return pickling.reduce(self)

    def bind(self, constants: Mapping[Expr, int], *, on: str | None = None) -> Kernel:
        """A new kernel with these constants, which override the context's and the decorator's.

        With `on`, they hold only for some targets: "cpu", "gpu", a kind such as "cuda", or one
        target such as "cuda:sm_90".
        """
        if _is_traced():
            from shark_tk.gen.operators import dynamo

            return cast(Kernel, dynamo.Bound(self).bind(constants, on=on))
        return self._rebound(self._bound.extended(constants, on))._inheriting(self)

    def register_backward(self, function: Function, *, keep_outputs: bool = True) -> Function:
        """Give the kernel a gradient in PyTorch. It returns `function`, so it can decorate one.

        `function(inputs, outputs, grads)` takes three tuples, and returns a gradient or None for
        each input. Without `keep_outputs` each output is None there, which saves memory and lets
        the caller change outputs in place.
        """
        definition = self._definition
        if not callable(function):
            raise BadTypeError(f"a backward must be a function, but got {function!r}")
        if written := [x.name for x in definition.passed if x.role not in (None, Role.INPUT)]:
            raise BadTypeError(
                f"`{self.__name__}` writes to its argument `{written[0]}`, so it cannot have a "
                "backward. Declare it with @tk.gen.kernel, and write only to OutputBuffers."
            )
        self._backward.own = Formula(function, bool(keep_outputs))
        return function

    def torch_op(self, /, *args: Any, **kwargs: Any) -> tuple[Any, tuple[Any, ...]]:
        """The PyTorch operator and its arguments for this call, as `opcheck` takes them."""
        from shark_tk.gen.operators import eager

        return eager.operator_call(self, args, kwargs)

    def export(
        self,
        path: str | os.PathLike[str],
        target: str | None = None,
        *,
        variants: Mapping[Any, Any] | None = None,
    ) -> None:
        """Write a `.vmfb` that `tk.load` opens, with no compiler."""
        from shark_tk.gen.export.exporting import export_kernel

        export_kernel(self, path, target, variants)

    def _rebound(self, bound: Bindings) -> Kernel:
        return Kernel(self._definition, bound)

    def _inheriting(self, origin: Kernel) -> Self:
        self._backward.inherited = origin._backward
        return self

    def _configs(self) -> Sequence[dict[Symbol, int]]:
        """The constants among which a launch chooses."""
        return _NO_CONFIGS


def name_operator(kernel: Kernel, name: str) -> None:
    """Gives the kernel's operator a fixed name, in place of a digest of its code."""
    kernel._operator_name = name


def register_operators() -> None:
    """Define the PyTorch operator of every kernel that exists, as `torch.export.load` needs."""
    from shark_tk.gen.operators.registry import define_aliases, operator_of

    for reference in _ALIVE.keyrefs():
        if (kernel := reference()) is not None:
            define_aliases(operator_of(kernel))


def _is_traced() -> bool:
    """Whether `torch.compile` is tracing the caller."""
    try:
        return sys.modules["torch.compiler"].is_dynamo_compiling()  # type: ignore[no-any-return]
    except (KeyError, AttributeError):  # it is not imported, or another thread is still at that
        return False


@functools.cache
def _routing() -> Any:
    """An import statement would cost a launch more than all that the module does."""
    from shark_tk.interop import torch_routing

    return torch_routing
