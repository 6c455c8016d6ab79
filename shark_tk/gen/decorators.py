"""The two ways to declare a kernel."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from typing import Any

from shark_tk.errors import BadTypeError
from shark_tk.gen.binding import Bindings
from shark_tk.gen.definition import Definition
from shark_tk.gen.kernels import Kernel
from shark_tk.lang.grid import Grid
from shark_tk.lang.symbols import Expr, Relation, as_constants

Decorator = Callable[[Callable[..., Any]], Kernel]


def thread(
    *grid: int | Expr, constants: Mapping[Expr, int] | None = None, requires: Sequence[Any] = ()
) -> Decorator:
    """A kernel that writes to arrays that the caller passes, with one program per grid point.

    `constants` gives symbols their values at compile time. `requires` lists relations between
    symbols, such as `H % HK == 0`, that are checked before each launch.
    """
    return _decorator(grid, constants, requires, is_functional=False)


def kernel(
    *grid: int | Expr, constants: Mapping[Expr, int] | None = None, requires: Sequence[Any] = ()
) -> Decorator:
    """Like `thread`, but the caller leaves out the OutputBuffers and gets them back."""
    return _decorator(grid, constants, requires, is_functional=True)


def _decorator(
    grid: tuple[Any, ...], constants: Any, requires: Sequence[Any], *, is_functional: bool
) -> Decorator:
    if len(grid) == 1 and callable(grid[0]):
        raise BadTypeError("the decorator needs a grid, as in `@tk.gen.thread(M)`")
    if not isinstance(requires, tuple | list) or not all(isinstance(x, Relation) for x in requires):
        raise BadTypeError(
            f"`requires` must be a list of comparisons of symbols, such as `[N % 4 == 0]`, but "
            f"got {requires!r}"
        )
    grid_type, values = Grid[grid], as_constants(constants)

    def decorate(function: Callable[..., Any]) -> Kernel:
        return Kernel(
            Definition(function, grid_type, values, tuple(requires), is_functional), Bindings()
        )

    return decorate
