"""What a rewritten function calls in place of Python's own control flow.

Each behaves just as Python would on Python values, and builds a region on traced ones.
"""

from __future__ import annotations

import builtins
import functools
from collections.abc import Callable, Collection, Iterable, Sequence
from typing import Any, TypeAlias

from shark_tk.errors import BadTypeError
from shark_tk.ir import dtypes, ops
from shark_tk.lang import pointwise
from shark_tk.lang.builder import active_builder, current_builder
from shark_tk.lang.flow import functions, loops, regions, running
from shark_tk.lang.flow.carried import ANYTHING as NOT_RETURNED
from shark_tk.lang.flow.regions import Arm
from shark_tk.lang.flow.variables import Variable, locals_of
from shark_tk.lang.symbols import Expr
from shark_tk.lang.tile import Tile, as_tile, cast, known_value, require_scalar_condition

__all__ = ["NOT_RETURNED", "locals_of"]

Thunk: TypeAlias = Callable[[], Any]
Variables: TypeAlias = Callable[[], list[Variable]]  # gathered only if a region is built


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


def for_(iterable: Any, body: Callable[[Any], None], variables: Variables, stops: Thunk) -> None:
    """`stops` gives the flags that `break` and `return` set."""
    if not isinstance(iterable, loops.Range):
        _unroll(iterable, body, variables, stops)
    elif stops():
        _loop_with_exit(iterable, body, variables, stops)
    else:
        loops.loop(ops.For(), iterable.bounds, lambda i: _iterate(body, i), variables())


def while_(test: Thunk, body: Arm, variables: Variables, stops: Thunk) -> None:
    def goes_on() -> Any:
        return and_(not_(_any_set(stops)), lambda: truth(test()))

    # Trips are unrolled until the test is traced, as after a traced `break` in `while True`.
    while (condition := goes_on()) is True:
        _iterate(body)
    if condition is not False:
        loops.loop(
            ops.While(), [condition], lambda: [*_iterate(body), as_tile(goes_on())], variables()
        )


def _unroll(
    items: Iterable[Any], body: Callable[[Any], None], variables: Variables, stops: Thunk
) -> None:
    stopped: Any = False
    for item in items:
        if_(stopped, (lambda: None, functools.partial(_iterate, body, item)), variables)
        stopped = _decided(_any_set(stops))
        if stopped is True or (stopped is not False and _is_running() and int(stopped)):
            return


def _loop_with_exit(
    bounds: loops.Range, body: Callable[[Any], None], variables: Variables, stops: Thunk
) -> None:
    start, _, step = bounds.bounds
    trips, done = bounds.trips(), Variable("the trip count", as_tile(0))

    def trip() -> list[Tile]:
        _iterate(body, start + done.get() * step)
        done.set(done.get() + 1)
        return [(done.get() < trips) & not_(_any_set(stops))]

    loops.loop(ops.While(), [trips > 0], trip, [*variables(), done])


def _iterate(body: Callable[..., None], *item: Any) -> Any:
    """One trip. Afterwards, a name that a `break` or `continue` may have skipped is lost."""
    builder = active_builder()
    if builder is None:
        return body(*item)
    builder.count_iteration()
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


def _is_running() -> bool:
    return current_builder().is_running


def callee(function: Any) -> Any:
    """What a call in a rewritten function really calls."""
    if function is builtins.range:
        return _range
    if function is builtins.min or function is builtins.max:
        return functools.partial(_extreme, function)
    if function is builtins.bool:
        return lambda value=False: _decided(value)
    if function is builtins.print or function is builtins.breakpoint:
        builder = active_builder()
        return (lambda *_, **__: None) if builder and builder.is_rehearsing else function
    return functions.traceable(function)


def _range(*bounds: Any) -> Any:
    return loops.range(*bounds) if any(map(_is_traced, bounds)) else builtins.range(*bounds)


def _extreme(function: Callable[..., Any], *args: Any, **options: Any) -> Any:
    if options or not args:
        return function(*args, **options)
    items = list(args[0]) if len(args) == 1 else args
    if not any(map(_is_traced, items)):
        return function(items)
    return functools.reduce(pointwise.minimum if function is min else pointwise.maximum, items)
