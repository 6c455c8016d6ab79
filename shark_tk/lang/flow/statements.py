"""What a rewritten function calls in place of Python's own control flow.

Each behaves just as Python would on Python values, and builds a region on traced ones.
"""

from __future__ import annotations

import builtins
import functools
import math
from collections.abc import Callable, Collection, Iterable, Sequence
from types import BuiltinFunctionType
from typing import Any, TypeAlias

import numpy as np

from shark_tk.errors import BadTypeError
from shark_tk.ir import control_ops, dtypes
from shark_tk.lang import pointwise
from shark_tk.lang.advice import refuse_function
from shark_tk.lang.arguments import as_sequence
from shark_tk.lang.builder import active_builder, current_builder
from shark_tk.lang.flow import functions, loops, regions, running
from shark_tk.lang.flow.carried import ANYTHING as NOT_RETURNED
from shark_tk.lang.flow.regions import Arm
from shark_tk.lang.flow.variables import Variable, attribute_of, items_of, variables_of
from shark_tk.lang.symbols import Expr
from shark_tk.lang.tile import Tile, as_tile, cast, known_value, require_scalar_condition

__all__ = ["NOT_RETURNED", "attribute_of", "items_of", "variables_of"]

Thunk: TypeAlias = Callable[[], Any]
Variables: TypeAlias = Callable[[], list[Variable]]  # gathered only if a region is built

_ARRAY_MAKERS = np.arange, np.empty, np.full, np.ones, np.zeros


def _is_traced(value: object) -> bool:
    return isinstance(value, Tile | Expr) and active_builder() is not None


def truth(value: Any) -> bool | Tile:
    if not _is_traced(value):
        return bool(value)
    tile = as_tile(value)
    require_scalar_condition(tile)
    return cast(tile, dtypes.bool)


def _decided(value: Any) -> bool | Tile:
    """The truth of a value, as a Python bool if the constants settle it."""
    condition = truth(value)
    known = known_value(condition) if isinstance(condition, Tile) else None
    return condition if known is None else bool(known)


def if_(
    test: Any,
    arms: Sequence[Arm],
    variables: Variables,
    defined: Sequence[Collection[str] | None] = (None, None),
) -> None:
    condition = _decided(test)
    if isinstance(condition, bool):
        arms[not condition]()
    elif current_builder().is_running:
        running.run_branch(condition, arms, variables(), defined)
    else:
        regions.trace_branch(condition, arms, variables())


def choose(test: Any, chosen: Thunk, other: Thunk) -> Any:
    result = Variable("the value of this expression")
    if_(test, (lambda: result.set(chosen()), lambda: result.set(other())), lambda: [result])
    return result.get()


def and_(left: Any, right: Thunk) -> Any:
    return choose(left, right, lambda: left)


def or_(left: Any, right: Thunk) -> Any:
    return choose(left, lambda: left, right)


def not_(value: Any) -> Any:
    condition = truth(value)
    return not condition if isinstance(condition, bool) else ~condition


def compare(left: Any, *links: tuple[Callable[[Any, Any], Any], Thunk]) -> Any:
    """A chain such as `0 <= i < n`."""
    (comparison, operand), *rest = links
    right = operand()
    result = comparison(left, right)
    return and_(result, lambda: compare(right, *rest)) if rest else result


def contains(item: Any, container: Any) -> Any:
    if _is_traced(item) and isinstance(container, tuple | list | set | builtins.range):
        return _quantified(any, (item == other for other in container))
    return item in container


def asserted(test: Any) -> bool:
    condition = _decided(test)
    if isinstance(condition, bool):
        return condition
    builder = current_builder()
    if not (builder.is_running or builder.is_rehearsing):
        raise BadTypeError(
            "a compiled kernel cannot assert a traced value. Check symbols with `requires=` on "
            "the decorator, or put the assertion under `if tk.DEBUG:`."
        )
    return builder.is_rehearsing or bool(int(condition))


def raised(error: Any) -> Any:
    """An exception may be a check of Python values, so it stays what it is, with a note."""
    builder = active_builder()
    if builder is None or builder.is_running or len(builder.scopes) == 1:
        return error
    error = error() if isinstance(error, type) else error
    if isinstance(error, BaseException):
        error.add_note(
            "This was raised while tracing, which runs both sides of a traced `if` and the body "
            "of every loop. A compiled kernel cannot raise: check symbols with `requires=` on the "
            "decorator, or put the check under `if tk.DEBUG:`."
        )
    return error


def for_(iterable: Any, body: Callable[[Any], None], variables: Variables, stops: Thunk) -> None:
    """`stops` gives the flags that `break` and `return` set."""
    if not isinstance(iterable, loops.Range):
        _unroll(iterable, body, variables, stops)
    elif stops():
        _loop_with_exit(iterable, body, variables, stops)
    else:
        loops.loop(control_ops.For(), iterable.bounds, lambda i: _iterate(body, i), variables())


def while_(test: Thunk, body: Arm, variables: Variables, stops: Thunk) -> None:
    def goes_on() -> Any:
        return and_(not_(_any_set(stops)), lambda: truth(test()))

    # Trips are unrolled until the test is traced, as after a traced `break` in `while True`.
    while (condition := goes_on()) is True:
        _count_unrolled()
        _iterate(body)
    if condition is not False:
        loops.loop(
            control_ops.While(),
            [condition],
            lambda: [*_iterate(body), as_tile(goes_on())],
            variables(),
        )


def _unroll(
    items: Iterable[Any], body: Callable[[Any], None], variables: Variables, stops: Thunk
) -> None:
    stopped: Any = False
    for item in items:
        _count_unrolled()
        if_(stopped, (lambda: None, functools.partial(_iterate, body, item)), variables)
        if (stopped := _decided(_any_set(stops))) is True:
            return


def _count_unrolled() -> None:
    if builder := active_builder():
        builder.count_iteration()


def _loop_with_exit(
    bounds: loops.Range, body: Callable[[Any], None], variables: Variables, stops: Thunk
) -> None:
    start, _, step = bounds.bounds
    trips, done = bounds.trips(), Variable("the trip count", as_tile(0))

    def trip() -> list[Tile]:
        _iterate(body, start + done.get() * step)
        done.set(done.get() + 1)
        return [(done.get() < trips) & not_(_any_set(stops))]

    loops.loop(control_ops.While(), [trips > 0], trip, [*variables(), done])


def _iterate(body: Callable[..., None], *item: Any) -> Any:
    """One trip. Afterwards, a name that a `break` or `continue` may have skipped is lost."""
    builder = active_builder()
    if builder is None:
        return body(*item)
    outer, builder.after_iteration = builder.after_iteration, []
    try:
        body(*item)
        for lose in builder.after_iteration:
            lose()
    finally:
        builder.after_iteration = outer
    return []


def _any_set(stops: Thunk) -> Any:
    flags = [flag for flag in stops() if flag is not False]
    return any(flag is True for flag in flags) or functools.reduce(lambda a, b: b | a, flags, False)


def callee(function: Any) -> Any:
    """What a call in a rewritten function really calls."""
    if function is builtins.range:
        return _range
    if function is builtins.min or function is builtins.max:
        return functools.partial(_extreme, function)
    if function is builtins.any or function is builtins.all:
        return functools.partial(_quantified, function)
    if function is builtins.map or function is functools.reduce:
        return lambda applied, *args, **options: function(callee(applied), *args, **options)
    if type(function) is BuiltinFunctionType and function.__self__ is math:
        return functools.partial(_on_numbers, "math", function)
    if any(function is maker for maker in _ARRAY_MAKERS):
        return functools.partial(_on_numbers, "np", function)
    if function is builtins.bool:
        return lambda value=False: _decided(value)
    if function is builtins.print or function is builtins.breakpoint:
        builder = active_builder()
        return (lambda *_, **__: None) if builder and builder.is_rehearsing else function
    return functions.traceable(function)


def _range(*bounds: Any) -> Any:
    return loops.range(*bounds) if any(map(_is_traced, bounds)) else builtins.range(*bounds)


def _quantified(function: Callable[..., Any], items: Iterable[Any]) -> Any:
    """`any` or `all`. After a traced item, the rest are evaluated whatever its value."""
    decisive = function is any
    result: Any = not decisive
    for item in items:
        condition = _decided(item)
        if condition is decisive:
            return decisive
        if isinstance(condition, Tile):
            result = result | condition if decisive else result & condition
    return result


def _on_numbers(library: str, function: Callable[..., Any], /, *args: Any, **options: Any) -> Any:
    """The debugger could run these on traced values, but the same kernel would not compile."""
    if function is not math.prod:
        items = (x for arg in args for x in as_sequence(arg))
        if any(_is_traced(x) and known_value(as_tile(x)) is None for x in items):
            refuse_function(library, function.__name__)
    return function(*args, **options)


def _extreme(function: Callable[..., Any], *args: Any, **options: Any) -> Any:
    if options or not args:
        return function(*args, **options)
    items = list(args[0]) if len(args) == 1 else args
    if not any(map(_is_traced, items)):
        return function(items)
    return functools.reduce(pointwise.minimum if function is min else pointwise.maximum, items)
