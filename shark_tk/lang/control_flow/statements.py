"""The control flow that a kernel runs: `tkl.range`, `tkl.for_loop`, and what rewritten code calls.

Each replacement for a Python statement or operator behaves just as Python would on Python values.
On traced values it builds IR, or refuses where the answer is not known while tracing.
"""

from __future__ import annotations

import builtins
import collections
import contextlib
import functools
import inspect
import operator
from collections.abc import Callable, Iterable, Iterator, Sequence
from types import FunctionType
from typing import Any, TypeAlias

from shark_tk.errors import BadTypeError, BadValueError, BadVariableError
from shark_tk.ir import dtypes, ops
from shark_tk.lang.control_flow import carry, regions
from shark_tk.lang.control_flow.carry import DEAD as NOT_RETURNED
from shark_tk.lang.control_flow.regions import Arm, ArmNames, KernelLoop
from shark_tk.lang.control_flow.variables import (
    Variable,
    attribute_of,
    items_of,
    nonlocals_of,
    variables_of,
)
from shark_tk.lang.ops import pointwise
from shark_tk.lang.ops.arguments import as_scalar_index
from shark_tk.lang.promotion import as_literal, default_dtype
from shark_tk.lang.signature import definition_of
from shark_tk.lang.state import keys, protocols
from shark_tk.lang.state.aliases import note_identity_test
from shark_tk.lang.state.effects import RegionEffects
from shark_tk.lang.state.reachability import is_stateless
from shark_tk.lang.state.storage import MISSING, Contents
from shark_tk.lang.symbols import Expr, as_dim
from shark_tk.lang.tile import Operand, Tile, as_tile, cast, known_value, require_scalar_condition
from shark_tk.lang.tracing.builder import active_builder, current_builder

# Rewritten code finds these here too.
__all__ = ["NOT_RETURNED", "attribute_of", "items_of", "variables_of"]

Thunk: TypeAlias = Callable[[], Any]
ForBody: TypeAlias = Callable[[Any], None]  # takes the item
Variables: TypeAlias = Callable[[], list[Variable]]  # gathered only if a region is built

_SEARCHED: Any = tuple, list, set, frozenset, builtins.range, collections.deque, type({}.values())


# Explicit loops


class Range:
    """The bounds of a real loop."""

    def __init__(self, start: Operand, stop: Operand | None, step: Operand | None) -> None:
        bounds = (0, start) if stop is None else (start, stop)
        self.bounds = [
            as_scalar_index(x, "a loop bound") for x in (*bounds, 1 if step is None else step)
        ]
        if known_value(self.bounds[2]) == 0:
            raise BadValueError("a loop's step cannot be zero")

    def trip_count(self) -> Tile:
        start, stop, step = self.bounds
        return as_tile(pointwise.maximum(pointwise.cdiv(stop - start, step), 0))

    def __iter__(self) -> Iterator[int]:
        """Iterate in Python, for a comprehension or a function that could not be rewritten."""
        return iter(builtins.range(*map(operator.index, self.bounds)))

    def __reversed__(self) -> Range:
        start, _, step = self.bounds
        return Range(start + (self.trip_count() - 1) * step, start - step, -step)


def range(start: Operand, stop: Operand | None = None, step: Operand | None = None) -> Any:
    """Like Python's `range`, but a `for` over it is a real loop even if the bounds are literals.

    Args:
        start: The first value of the counter. Given alone, it is the stop, and the start is 0.
        stop: The bound, which the counter never reaches.
        step: What each iteration adds to the counter. It is 1 by default.

    Example:
        >>> @tk.gen.kernel(1)
        ... def f(x: tkl.InputBuffer[3], y: tkl.OutputBuffer[1]):
        ...     total = 0.0
        ...     for i in tkl.range(3):
        ...         total += x[i]
        ...     y[0] = total
        >>> f(np.float32([1, 2, 3])).tolist()
        [6.0]
    """
    return Range(start, stop, step)


def for_loop(
    start: Operand,
    stop: Operand | None = None,
    step: Operand | None = None,
    init_args: Sequence[Operand] = (),
) -> Callable[[Callable[..., Any]], tuple[Any, ...]]:
    """A real loop, written as a decorator of its body. Unlike `for`, it needs no source text.

    The body takes the counter and the carried values, and returns the next carried values. Its
    name then holds the final values, always as a tuple.

    Args:
        start: The first value of the counter. Given alone, it is the stop, and the start is 0.
        stop: The bound, which the counter never reaches.
        step: What each iteration adds to the counter. It is 1 by default.
        init_args: The first value of each carried variable.

    Example:
        >>> @tk.gen.kernel(1)
        ... def fibonacci(y: tkl.OutputBuffer[1, tkl.i64]):
        ...     @tkl.for_loop(10, init_args=[0, 1])
        ...     def pair(i, a, b):
        ...         return b, a + b
        ...     y[0] = pair[0]
        >>> fibonacci().tolist()
        [55]
    """
    if callable(start):
        raise BadTypeError("tkl.for_loop needs bounds: write `@tkl.for_loop(0, N)`")
    if not isinstance(init_args, tuple | list):
        raise BadTypeError(f"`init_args` must be a list, but got {init_args!r}")
    bounds = Range(start, stop, step).bounds

    def run(function: Callable[..., Any]) -> tuple[Any, ...]:
        variables = list(map(Variable, _carried_names(function, len(init_args)), init_args))
        for leaf in carry.leaves([carry.snapshot(list(init_args))]):
            if isinstance(leaf, carry.Static) and carry.as_phi(leaf) is leaf:
                as_tile(leaf.value)  # raises the usual error for a value that is not a tile
        traced_body = protocols.hooks.traceable(function)

        def body(counter: Tile) -> list[Tile]:
            result = traced_body(counter, *(variable.get() for variable in variables))
            values = _returned_values(result, len(variables), function)
            for variable, value in zip(variables, values, strict=True):
                variable.set(value)
            return []

        KernelLoop(ops.For(), bounds, body, [*variables, *nonlocals_of(function)]).perform()
        values = (variable.get() for variable in variables)
        return tuple(x if isinstance(x, tuple | list | dict) else as_tile(x) for x in values)

    return run


def _carried_names(function: Callable[..., Any], count: int) -> list[str]:
    try:
        names = list(inspect.signature(function).bind(*builtins.range(count + 1)).arguments)[1:]
    except TypeError:
        raise BadTypeError(
            f"the body of this tkl.for_loop must take {count + 1} arguments: the counter, then "
            "one for each of `init_args`"
        ) from None
    if len(names) != count:
        return [f"carried value {position}" for position in builtins.range(count)]
    return [f"the carried value `{name}`" for name in names]


def _returned_values(result: Any, count: int, function: Callable[..., Any]) -> Sequence[Any]:
    values = result if isinstance(result, tuple | list) else () if result is None else (result,)
    if len(values) != count:
        raise BadValueError(
            f"the body of this tkl.for_loop returns {len(values)} values, but `init_args` has "
            f"{count}. Return the next value of each.",
            definition_of(function) if inspect.isfunction(function) else None,
        )
    return values


# Statements and expressions


def is_traced(value: object) -> bool:
    return isinstance(value, Tile | Expr) and active_builder() is not None


def truth(value: Any) -> bool | Tile:
    if not is_traced(value):
        protocols.read_truth(value, None)
        return bool(value)
    tile = as_tile(value)
    require_scalar_condition(tile)
    return cast(tile, dtypes.bool)


def folded_truth(value: Any) -> bool | Tile:
    """The truth of a value, as a Python bool if it is known while tracing."""
    condition = truth(value)
    known = known_value(condition) if isinstance(condition, Tile) else None
    return condition if known is None else bool(known)


def if_(
    test: Any, arms: Sequence[Arm], variables: Variables, defined: ArmNames = (None, None)
) -> None:
    condition = folded_truth(test)
    if isinstance(condition, bool):
        arms[not condition]()
    elif current_builder().is_running:
        regions.run_branch(condition, arms, variables(), defined)
    else:
        regions.trace_branch(condition, arms, variables())


def if_exp(test: Any, chosen: Thunk, other: Thunk) -> Any:
    result = Variable("the value of this expression")
    if_(test, (lambda: result.set(chosen()), lambda: result.set(other())), lambda: [result])
    return result.get()


def and_(left: Any, right: Thunk) -> Any:
    return if_exp(left, right, lambda: left)


def or_(left: Any, right: Thunk) -> Any:
    return if_exp(left, lambda: left, right)


def not_(value: Any) -> Any:
    condition = truth(value)
    return not condition if isinstance(condition, bool) else ~condition


def compare_chain(left: Any, *links: tuple[Callable[[Any, Any], Any], Thunk]) -> Any:
    """A chained comparison, such as `0 <= i < n`."""
    (comparison, operand), *rest = links
    right = operand()
    result = comparison(left, right)
    return and_(result, lambda: compare_chain(right, *rest)) if rest else result


def assert_(test: Any) -> bool:
    condition = folded_truth(test)
    if isinstance(condition, bool):
        return condition
    builder = current_builder()
    if not (builder.is_running or builder.is_dry_run):
        raise BadTypeError(
            "a compiled kernel cannot assert a traced value. Check symbols with `requires=` on "
            "the decorator, or put the assertion under `if tk.DEBUG:`."
        )
    return builder.is_dry_run or bool(int(condition))


def raise_(error: Any) -> Any:
    """The exception to raise. Under a traced region it gains a note, and keeps its type.

    It may come from a check of Python values, which the caller expects to catch.
    """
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


def for_(iterable: Any, body: ForBody, variables: Variables, exit_flags: Thunk) -> None:
    """A `for` statement. `exit_flags` gives the flags that its `break` and `return` set."""
    if not isinstance(iterable, Range):
        _unroll(iterable, body, variables, exit_flags)
    elif exit_flags():
        _loop_with_exit(iterable, body, variables, exit_flags)
    else:
        iteration = functools.partial(_run_iteration, body)
        KernelLoop(ops.For(), iterable.bounds, iteration, variables()).perform()


def while_(test: Thunk, body: Arm, variables: Variables, exit_flags: Thunk) -> None:
    def continues() -> Any:
        return and_(not_(_any_set(exit_flags)), lambda: truth(test()))

    def iteration() -> list[Tile]:
        _run_iteration(body)
        return [as_tile(continues())]

    # Unroll while the test is a Python bool. A traced `break` in `while True` makes it a tile.
    while (condition := continues()) is True:
        _count_unrolled()
        _run_iteration(body)
    if condition is not False:
        KernelLoop(ops.While(), [condition], iteration, variables()).perform()


def _unroll(items: Iterable[Any], body: ForBody, variables: Variables, exit_flags: Thunk) -> None:
    stopped: Any = False
    for item in _speculatively(items, lambda: stopped is not False):
        _count_unrolled()
        if_(stopped, (lambda: None, functools.partial(_run_iteration, body, item)), variables)
        if (stopped := folded_truth(_any_set(exit_flags))) is True:
            return


def _speculatively(iterable: Any, may_have_left: Callable[[], bool]) -> Iterator[Any]:
    """Iterate past a traced exit, after which Python might have stopped taking items.

    Once `may_have_left()`, whatever the iterator changes counts as a side effect.
    """
    if is_stateless(iterable):
        yield from iterable
        return
    iterator = iter(protocols.as_iterable(iterable, None))
    is_own = type(iterable) in (tuple, list)  # nothing else can see this iterator
    effects = RegionEffects("iteration")
    try:
        while True:
            is_speculative = not is_own and may_have_left()
            if is_speculative:
                current_builder().audit()
            with effects.path() if is_speculative else contextlib.nullcontext():
                item = protocols.next_item(iterator)
            if item is MISSING:
                return
            yield item
    finally:
        effects.finish()


def _count_unrolled() -> None:
    if builder := active_builder():
        builder.count_iteration()


def _loop_with_exit(bounds: Range, body: ForBody, variables: Variables, exit_flags: Thunk) -> None:
    """Lower a real `for` that has a `break` or a `return` to a `while`."""
    start, _, step = bounds.bounds
    trip_count, done = bounds.trip_count(), Variable("the trip count", as_tile(0))

    def iteration() -> list[Tile]:
        _run_iteration(body, start + done.get() * step)
        done.set(done.get() + 1)
        return [(done.get() < trip_count) & not_(_any_set(exit_flags))]

    KernelLoop(ops.While(), [trip_count > 0], iteration, [*variables(), done]).perform()


def _run_iteration(body: Callable[..., None], *item: Any) -> Any:
    """Run a loop's body once, then undefine the names whose assignment a jump may have skipped."""
    builder = active_builder()
    if builder is None:
        return body(*item)
    outer, builder.after_iteration = builder.after_iteration, []
    try:
        body(*item)
        for undefine in builder.after_iteration:
            undefine()
    finally:
        builder.after_iteration = outer
    return []


def _any_set(exit_flags: Thunk) -> Any:
    """Whether any of the flags is set: a bool if that is known while tracing, or else a tile."""
    flags = [flag for flag in exit_flags() if flag is not False]
    return any(flag is True for flag in flags) or functools.reduce(lambda a, b: b | a, flags, False)


def any_or_all(function: Callable[..., Any], items: Iterable[Any]) -> Any:
    """`any` or `all`. After a traced item, the rest are evaluated whatever its value."""
    decisive = function is any
    result: Any = not decisive

    def may_be_decided() -> bool:
        return isinstance(result, Tile)

    for item in _speculatively(items, may_be_decided):
        condition = folded_truth(item)
        if condition is decisive:
            return decisive
        if isinstance(condition, Tile):
            result = result | condition if decisive else result & condition
    return result


# `is` and `in`


def is_(a: Any, b: Any) -> bool:
    """`a is b`. Raises where tracing has two objects, but plain Python might have had one."""
    if a is b or a is None or b is None or active_builder() is None:
        return a is b
    if isinstance(a, Expr) and isinstance(b, Expr):
        return bool(as_dim(a) == as_dim(b))
    traced, other = (a, b) if isinstance(a, Tile | Expr) else (b, a)
    if not isinstance(traced, Tile | Expr):
        note_identity_test(a, b)
        return False
    tile = as_tile(traced)
    if isinstance(other, Tile | Expr):
        older, newer = sorted((tile, as_tile(other)), key=lambda x: x._serial)
        # A phi may stand for any older object. A newer object differs from it, unless that is an
        # integer, since Python reuses small ints.
        may_be_shared = not newer.ndim and not newer.dtype.is_float
        is_unknown = carry.is_carried(newer) or (carry.is_carried(older) and may_be_shared)
        is_unknown &= older._value.type == newer._value.type or older._is_weak or newer._is_weak
    elif type(other) in (bool, int, float):
        known, kind = known_value(tile), default_dtype(other).kind
        if known is not None and not isinstance(other, float):
            return type(known) is type(other) and known == other
        is_unknown = carry.is_carried(tile) or (not tile.ndim and tile.dtype.kind == kind)
    else:
        is_unknown = as_literal(other) is not None and carry.is_carried(tile)
    if is_unknown:
        raise BadVariableError(
            "`is` compares Python objects, and which one this traced value stands for is not known "
            "while tracing. Use `==`, or for a flag, `if flag:`."
        )
    return False


def contains(item: Any, container: Any) -> Any:
    """`item in container`, as a traced comparison where either holds traced numbers."""
    is_dynamic = is_traced(item)
    if not is_stateless(container):
        method = protocols.type_attribute(container, "__contains__")
        if isinstance(method, FunctionType):
            return folded_truth(protocols.call_method(method, None, container, item))
    if isinstance(container, dict):
        item = keys.lookup_key(container, item)
        protocols.read(protocols.entry_of(container, item), None)
        return item in container
    is_searched = isinstance(container, _SEARCHED)
    if is_searched and isinstance(container, set) and not isinstance(item, tuple):
        protocols.read(Contents(container), None)
    else:
        protocols.read_reachable([container], None)
    if is_searched and not isinstance(container, builtins.range):
        is_dynamic |= as_literal(item) is not None and any(map(is_traced, container))
    if is_searched and is_dynamic:
        numbers = (x for x in container if isinstance(x, Tile | Expr) or as_literal(x) is not None)
        return any_or_all(any, (item == other for other in numbers))
    if isinstance(container, tuple | list) and any(map(is_traced, container)):
        # The item is not a number, so no traced element can equal it.
        return item in [x for x in container if not is_traced(x)]
    if isinstance(container, keys.KEYED):
        item = keys.lookup_key(container, item)
    return item in container
