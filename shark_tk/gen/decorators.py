"""The decorators: the two that declare a kernel, and `tk.autotune`."""

from __future__ import annotations

import itertools
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import TYPE_CHECKING, Any

from shark_tk.errors import BadTypeError, BadValueError
from shark_tk.gen.kernels import Kernel, TunedKernel, launcher_of
from shark_tk.jit.autotuning import TunedLauncher, Tuning
from shark_tk.jit.definition import Definition
from shark_tk.jit.launcher import Constants, Launcher
from shark_tk.lang.grid import Grid
from shark_tk.lang.signature import Signature, definition_of, read_parameters
from shark_tk.lang.symbols import Expr, Relation, as_constants, as_dim
from shark_tk.runtime.timing import check_seconds

if TYPE_CHECKING:
    from concurrent.futures import Executor

Decorator = Callable[[Callable[..., Any]], Kernel]


def thread(
    *grid: int | Expr, constants: Mapping[Expr, int] | None = None, requires: Sequence[Any] = ()
) -> Decorator:
    """Declares a kernel that writes to the caller's arrays, with a program for each grid point.

    Args:
        *grid: The extent of each axis of the grid: an int, or an expression over symbols.
        constants: Values that symbols have at compile time.
        requires: Relations between symbols, such as `H % HK == 0`, which each launch must meet.

    Example:
        >>> N = tkl.sym.N
        >>> @tk.gen.thread(N)
        ... def square(x: tkl.InputBuffer[N, tkl.f64], y: tkl.OutputBuffer[N, tkl.f64]):
        ...     i = tkl.program_id(0)
        ...     y[i] = x[i] * x[i]
        >>> square(np.arange(3.0), y := np.empty(3))
        >>> y
        array([0., 1., 4.])
    """
    return _decorator(grid, constants, requires, is_functional=False)


def kernel(
    *grid: int | Expr, constants: Mapping[Expr, int] | None = None, requires: Sequence[Any] = ()
) -> Decorator:
    """Like `thread`, but the caller leaves out the OutputBuffers and gets them back.

    Args:
        *grid: The extent of each axis of the grid: an int, or an expression over symbols.
        constants: Values that symbols have at compile time.
        requires: Relations between symbols, such as `H % HK == 0`, which each launch must meet.

    Example:
        >>> N = tkl.sym.N
        >>> @tk.gen.kernel(N)
        ... def square(x: tkl.InputBuffer[N, tkl.f64], y: tkl.OutputBuffer[N, tkl.f64]):
        ...     i = tkl.program_id(0)
        ...     y[i] = x[i] * x[i]
        >>> square(np.arange(3.0))
        array([0., 1., 4.])
    """
    return _decorator(grid, constants, requires, is_functional=True)


def _decorator(
    grid: tuple[Any, ...], constants: Any, requires: Sequence[Any], *, is_functional: bool
) -> Decorator:
    if len(grid) == 1 and callable(grid[0]):
        name = "kernel" if is_functional else "thread"
        raise BadTypeError(f"the decorator needs a grid, as in `@tk.gen.{name}(M)`")
    if not isinstance(requires, tuple | list) or not all(isinstance(x, Relation) for x in requires):
        raise BadTypeError(
            f"`requires` must be a list of comparisons of symbols, such as `[N % 4 == 0]`, but "
            f"got {requires!r}"
        )
    grid_type, values = Grid[grid], as_constants(constants)

    def decorate(function: Callable[..., Any]) -> Kernel:
        declared = read_parameters(function), grid_type, values, tuple(requires), is_functional
        signature = Signature(function.__name__, *declared, definition_of(function))
        return Kernel(Launcher(Definition.of_function(signature, function)))

    return decorate


def autotune(
    configs: Sequence[Mapping[Expr, int]] | Mapping[Expr, Iterable[int]],
    key: Sequence[Expr] | None = None,
    *,
    budget: float = 60.0,
    executor: Executor | None = None,
) -> Callable[[Kernel], TunedKernel]:
    """Goes above `@tk.gen.thread` or `@tk.gen.kernel`, and picks the fastest of some constants.

    Args:
        configs: A list of constants dicts, or a dict from symbol to candidate values.
        key: The choice is made again when one of these expressions passes a power of two. By
            default they are all the symbols that the arguments bind.
        budget: The seconds after which a search starts nothing new.
        executor: A `concurrent.futures.Executor` or a Dask client, whose workers do the compiles.

    Example:
        >>> N, B = tkl.sym.N, tkl.sym.B
        >>> @tk.autotune({B: [64, 256]})
        ... @tk.gen.kernel(tkl.cdiv(N, B))
        ... def negate(x: tkl.InputBuffer[N, tkl.f64], y: tkl.OutputBuffer[N, tkl.f64]):
        ...     start = tkl.program_id(0) * B
        ...     y[start : start + B] = -x[start : start + B]
        >>> negate(np.ones(3))
        array([-1., -1., -1.])
        >>> negate.best_config[B] in (64, 256)
        True
    """
    check_seconds("budget", budget)
    executor = _as_executor(executor)
    candidates, dims = _as_configs(configs), None
    if key is not None:
        if not isinstance(key, tuple | list):
            raise BadTypeError(f"`key` must be a list of symbols, such as [M, N], but got {key!r}")
        dims = [as_dim(item, "each item of `key`") for item in key]

    def decorate(kernel: Kernel) -> TunedKernel:
        if type(kernel) is not Kernel:
            raise BadTypeError(
                "@tk.autotune goes once, directly above @tk.gen.thread or @tk.gen.kernel, but it "
                f"is above {kernel!r}"
            )
        plain, tuning = launcher_of(kernel), Tuning(candidates, dims, budget, executor)
        tuned = TunedLauncher(plain.definition, plain.bound, tuning)
        tuned.backward.inherited = plain.backward
        return TunedKernel(tuned)

    return decorate


def _as_executor(given: Any) -> Executor | None:
    if given is None:
        return None
    is_instance = not isinstance(given, type)
    executor: Executor = (
        given.get_executor() if is_instance and hasattr(given, "get_executor") else given
    )
    if not (is_instance and hasattr(executor, "submit")):
        raise BadTypeError(
            f"`executor` must be a concurrent.futures.Executor or a Dask client, but got {given!r}"
        )
    return executor


def _as_configs(configs: Any) -> list[Constants]:
    if isinstance(configs, Mapping):
        for sym, values in configs.items():
            if not isinstance(values, Iterable):
                raise BadTypeError(f"the candidates for {sym} must be a list, but got {values!r}")
        combinations = itertools.product(*configs.values())
        configs = [dict(zip(configs, values, strict=True)) for values in combinations]
    elif not isinstance(configs, Iterable):
        raise BadTypeError(
            "`configs` must be a list of constants dicts, or a dict from symbol to candidate "
            f"values, as in `@tk.autotune({{BM: [32, 64]}})`, but got {configs!r}"
        )
    if not (checked := list(map(as_constants, configs))):
        raise BadValueError("`configs` has no candidate")
    return checked
