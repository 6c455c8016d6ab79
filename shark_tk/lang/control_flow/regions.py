"""Traces loops and branches into IR operations with regions, or runs them in the debugger.

Tracing joins the variables of the two arms of a branch, and traces a loop's body until its
variables reach a fixed point.

The debugger must give variables the same types, and those can depend on code that does not run, as
in a loop of no iterations. So the first time that a number passes through a loop, or any value
through a branch, it also traces that code in a dry run.
"""

from __future__ import annotations

import contextlib
import contextvars
import functools
from collections.abc import Callable, Collection, Hashable, Iterator, Sequence
from typing import NamedTuple, TypeAlias

from shark_tk.errors import Error, LimitError, Location
from shark_tk.ir import ops
from shark_tk.ir.core import Region, Value
from shark_tk.lang.control_flow import carry
from shark_tk.lang.control_flow.carry import CarrySpec, Phi, Specs, Static, TypeStrength, Undefined
from shark_tk.lang.control_flow.variables import (
    RETURN_VALUE,
    RETURNED,
    SKIP,
    LocalVariable,
    Variable,
    read_variables,
    register_copies,
    write_variables,
)
from shark_tk.lang.debugger.executor import Executor
from shark_tk.lang.state.aliases import note_back_edge
from shark_tk.lang.state.effects import RegionEffects, on_line
from shark_tk.lang.state.provenance import PREFIX
from shark_tk.lang.state.recorder import IrreversibleError, Recorder, active_recorder
from shark_tk.lang.symbols import Expr
from shark_tk.lang.tile import Tile, known_value, value_of
from shark_tk.lang.tracing.builder import Scope, current_builder

Arm: TypeAlias = Callable[[], None]
# The names that each arm may assign, or None for an arm that may jump.
ArmNames: TypeAlias = Sequence[Collection[str] | None]
# The variables' specs, the region, and the snapshots that an iteration ends with.
TracedBody: TypeAlias = tuple[Specs, Region, Specs]


class KernelLoop(NamedTuple):
    """A loop of the kernel that is not unrolled."""

    primitive: ops.Loop
    header: Sequence[Tile]  # the bounds of a `for`, or the first test of a `while`
    # A `for`'s body takes the counter and returns no tiles. A `while`'s returns its next test.
    body: Callable[..., Sequence[Tile]]
    variables: Sequence[Variable]

    def perform(self) -> None:
        """Trace the loop, or in the debugger run it."""
        (_run_loop if current_builder().is_running else _trace_loop)(self)


# Tracing


def trace_branch(condition: Tile, arms: Sequence[Arm], variables: Sequence[Variable]) -> None:
    specs, regions, exits = _trace_arms(arms, variables)
    op = current_builder().emit(ops.If(), [value_of(condition)], regions)
    write_variables(variables, specs, op.results)
    register_copies(variables, *exits)


def _trace_arms(
    arms: Sequence[Arm], variables: Sequence[Variable]
) -> tuple[Specs, list[Region], Sequence[Specs]]:
    """The variables' joined specs, the arms' regions, and the snapshots that each arm ends with."""
    builder, effects = current_builder(), RegionEffects("branch", variables)
    entry = read_variables(variables)
    scopes, exits = [Scope(), Scope()], []
    for arm, scope in zip(arms, scopes, strict=True):
        with builder.inside(scope), effects.path():
            write_variables(variables, entry)
            register_copies(variables, entry)
            arm()
            exits.append(_read_arm_exit(variables))
    effects.finish()
    specs = [
        carry.strengthen(_join_variable(*column, is_loop=False), TypeStrength.LITERAL)
        for column in zip(variables, *exits, strict=True)
    ]
    for scope, snapshots in zip(scopes, exits, strict=True):
        with builder.inside(scope):
            scope.region.yields = carry.flatten(specs, snapshots)
    return specs, [scope.region for scope in scopes], exits


def _read_arm_exit(variables: Sequence[Variable]) -> list[CarrySpec]:
    """Snapshot the variables at the end of an arm, marking those that a jump has made dead."""
    snapshots = read_variables(variables)
    pairs = zip(variables, snapshots, strict=True)
    jumps = [x.name for x, taken in pairs if x.is_flag and taken == Static(True)]
    for position, variable in enumerate(variables):
        if not jumps or variable.name.startswith(PREFIX):
            continue
        if RETURNED in jumps:
            snapshots[position] = carry.DEAD if variable.ends_at_return else snapshots[position]
        elif isinstance(snapshots[position], Undefined):
            snapshots[position] = carry.DEAD
            message = _partly_defined(variable, is_loop=False).message
            current_builder().after_iteration.append(functools.partial(variable.undefine, message))
    return snapshots


def _trace_loop(loop: KernelLoop) -> None:
    effects = RegionEffects("loop", loop.variables, can_skip=_can_skip(loop))
    entry = read_variables(loop.variables)
    specs, region, after = effects.repeated(functools.partial(_trace_body, loop, entry))
    operands = [*map(value_of, loop.header), *carry.flatten(specs, entry)]
    op = current_builder().emit(loop.primitive, operands, [region])
    write_variables(loop.variables, specs, op.results)
    register_copies(loop.variables, entry, after)


def _can_skip(loop: KernelLoop) -> bool:
    """Whether the loop might run no iterations."""
    bounds = [known_value(x) for x in loop.header]
    if None in bounds:
        return True
    return not (range(*bounds) if isinstance(loop.primitive, ops.For) else bounds[0])  # type: ignore[arg-type]


def _trace_body(loop: KernelLoop, entry: Specs, effects: RegionEffects) -> TracedBody:
    """Trace a loop's body, first with phis for Python ints, and if that fails with the ints."""
    guess = list(map(_first_guess, loop.variables, entry))
    try:
        return _trace_to_fixed_point(loop, entry, guess, effects)
    except Error as error:
        # The body may need an int as a static size, and turn out never to change it.
        literal = carry.map_specs(_keep_int, guess, entry)
        if literal != guess and not isinstance(error, LimitError):
            with contextlib.suppress(Exception):
                return _trace_to_fixed_point(loop, entry, literal, effects)
        raise


def _keep_int(guess: CarrySpec, entry: CarrySpec) -> CarrySpec:
    return entry if isinstance(entry, Static) and type(entry.value) is int else guess


def _trace_to_fixed_point(
    loop: KernelLoop, entry: Specs, specs: Specs, effects: RegionEffects
) -> TracedBody:
    """Trace until the variables leave the body with the specs that they entered with."""
    builder, variables, attempt = current_builder(), loop.variables, 0
    while True:
        counters = [Value(ops.INDEX)] if loop.primitive.has_counter else []
        arguments = [Value(phi.type) for phi in carry.phis(specs)]
        scope = Scope(Region([*counters, *arguments]))
        with builder.inside(scope), effects.path():
            write_variables(variables, specs, arguments)
            before = register_copies(variables, entry)
            leading = loop.body(*map(Tile, counters))
            after = read_variables(variables)
            note_back_edge(*(carry.source_containers(x, before) for x in (before, after)))
        widened = specs
        # This many passes let a type spread along the longest chain of variables.
        if attempt <= len(arguments):
            widened = carry.map_specs(_widen, specs, entry, after)
        joined = _join_iteration(variables, widened, after)
        if not attempt:
            joined = carry.map_specs(_keep_unchanged_number, joined, entry, before, after)
        if carry.map_specs(_weaken, joined) == carry.map_specs(_weaken, specs):
            strengthened = [carry.strengthen(spec) for spec in joined]
            if strengthened == joined:
                with builder.inside(scope):
                    scope.region.yields = [*map(value_of, leading), *carry.flatten(joined, after)]
                return joined, scope.region, after
            joined = strengthened
        specs, attempt = joined, attempt + 1


def _first_guess(variable: Variable, entry: CarrySpec) -> CarrySpec:
    """The spec to try first. A wrong guess costs another pass over the body and its inner loops."""
    if variable.name.startswith(SKIP):
        return entry  # this flag is cleared at the end of each iteration
    spec = carry.map_leaves(carry.as_phi, entry)
    return carry.strengthen(spec) if variable.is_flag else spec


def _weaken(leaf: CarrySpec) -> CarrySpec:
    """Treat a literal as weak, to compare specs as the body sees them: it gets a tile for both."""
    if isinstance(leaf, Phi) and leaf.strength is TypeStrength.LITERAL:
        return Phi(leaf.type, TypeStrength.WEAK)
    return leaf


def _widen(spec: CarrySpec, entry: CarrySpec, after: CarrySpec) -> CarrySpec:
    """Let a number's type change again, once the numbers that it is computed from have theirs."""
    new = carry.as_phi(after)
    if not (carry.is_weak(entry) and isinstance(spec, Phi) and isinstance(new, Phi)):
        return spec
    is_strong = spec.strength is new.strength is TypeStrength.STRONG
    return new if is_strong and ops.broadcasts_to(spec.type.shape, new.type.shape) else spec


def _keep_unchanged_number(
    joined: CarrySpec, entry: CarrySpec, before: CarrySpec, after: CarrySpec
) -> CarrySpec:
    """Keep a Python value static if the body did not change it."""
    is_number = isinstance(entry, Static) and not isinstance(entry.value, Tile)
    return entry if is_number and after in (entry, before) else joined


def _join_iteration(variables: Sequence[Variable], specs: Specs, after: Specs) -> list[CarrySpec]:
    columns = zip(variables, specs, after, strict=True)
    return [_join_variable(*column, is_loop=True) for column in columns]


def _join_variable(
    variable: Variable, first: CarrySpec, second: CarrySpec, *, is_loop: bool
) -> CarrySpec:
    """Join two specs. If that fails, the variable is undefined, and its message says why."""
    try:
        spec = carry.join(first, second)
    except carry.JoinError as error:
        a, b = error.args
        if variable.name == RETURN_VALUE:
            problem = f"is {a} on one path through this function, but {b} on another"
        elif is_loop:
            problem = f"is {a} before the loop{_here()}, but {b} after an iteration"
        else:
            problem = f"is {a} on one side of the branch{_here()}, but {b} on the other"
        return Undefined(
            f"{variable.description} {problem}. It must be a tile of one shape and dtype, or a "
            "tuple, list or dict of such: see tkl.constant, tkl.to_dtype and tkl.broadcast."
        )
    if isinstance(spec, Undefined):
        is_one_sided = isinstance(first, Undefined) != isinstance(second, Undefined)
        return _partly_defined(variable, is_loop) if is_one_sided and not spec.message else spec
    shapes = [dim for phi in carry.phis([spec]) for dim in phi.type.shape]
    if not current_builder().sees(shapes):
        return Undefined(
            f"{variable.description} has an extent that is computed inside the loop or branch"
            f"{_here()}, so it cannot leave it. Take the slice outside."
        )
    return spec


def _partly_defined(variable: Variable, is_loop: bool) -> Undefined:
    place = "only inside the loop" if is_loop else "on only one side of the branch"
    return Undefined(
        f"{variable.description} is assigned {place}{_here()}, so it may have no value here. "
        "Give it one beforehand."
    )


def _here() -> str:
    return on_line(Location.of_caller())


# Running in the debugger


def run_branch(
    condition: Tile, arms: Sequence[Arm], variables: Sequence[Variable], defined: ArmNames
) -> None:
    """Run the arm that the condition picks, and give the variables the types that a trace would."""
    executor, site, entry = _executor(), _next_site(), _read_entry(variables)
    side = 0 if int(condition) else 1
    scope = Scope(path=(site, side))
    with executor.inside(scope):
        arms[side]()
        after = _read_arm_exit(variables)
    specs: list[CarrySpec] = []
    for variable, before, taken in zip(variables, entry, after, strict=True):
        elsewhere = defined[1 - side]
        is_unset = isinstance(variable, LocalVariable) and isinstance(before, Undefined)
        is_set_here = not isinstance(taken, Undefined)
        if is_unset and elsewhere is not None and is_set_here != (variable.name in elsewhere):
            specs.append(_partly_defined(variable, is_loop=False))
        else:
            specs.append(carry.map_leaves(carry.as_phi, taken))
    write_variables(variables, entry)
    if carry.phis(specs):  # the arm not taken may give another type, which is an error
        traced = _dry_run(site, lambda: _trace_arms(arms, variables)[0])
        specs = _with_traced_types(variables, specs, after, traced)
    specs = [carry.strengthen(spec, TypeStrength.LITERAL) for spec in specs]
    with executor.inside(scope):
        values = _carry(variables, specs, entry, after)
    write_variables(variables, specs, values)


def _run_loop(loop: KernelLoop) -> None:
    variables = loop.variables
    executor, site, entry = _executor(), _next_site(), _read_entry(variables)
    specs = carry.map_specs(carry.as_phi, entry)
    if any(carry.is_weak(leaf) or _is_expression(leaf) for leaf in carry.leaves(entry)):
        traced = _dry_run(
            site, lambda: _trace_body(loop, entry, RegionEffects("loop", variables))[0]
        )
        specs = _with_traced_types(variables, specs, entry, traced)
    values = _carry(variables, specs, entry, entry)
    continues, unrolled = [int(loop.header[0])], executor.iterations
    for counters in _iterations(loop, continues):
        # Count unrolled iterations as a trace does, which passes over this body only once.
        scope, executor.iterations = Scope(path=site), unrolled
        with executor.inside(scope):
            write_variables(variables, specs, values)
            continues[:] = map(int, loop.body(*map(Tile, counters)))
            after = read_variables(variables)
        specs = _join_iteration(variables, specs, after)
        with executor.inside(scope):
            values = _carry(variables, specs, entry, after)
    # If no iteration ran, a name that only the body assigns has no message yet.
    for position, variable in enumerate(variables):
        if isinstance(spec := specs[position], Undefined) and not spec.message:
            specs[position] = _partly_defined(variable, is_loop=True)
    write_variables(variables, [carry.strengthen(x) for x in specs], values)


def _read_entry(variables: Sequence[Variable]) -> list[CarrySpec]:
    """Snapshot the variables, bringing into scope any tile left by an outer loop's last iteration.

    Only an item or an attribute can hold such a tile, and only in the debugger. Carrying it is not
    a leak, since the audit refuses any use of it.
    """
    entry = read_variables(variables)
    for position, variable in enumerate(variables):
        rescoped = carry.map_leaves(_rescope, entry[position]) if variable.is_shared else None
        if rescoped is not None and rescoped != entry[position]:
            entry[position] = rescoped
            write_variables([variable], [rescoped])
    return entry


def _rescope(leaf: CarrySpec) -> CarrySpec:
    tile = leaf.value if isinstance(leaf, Static) else None
    if isinstance(tile, Tile) and tile._builder is _executor() and not tile._scope.is_open:
        return Static(Tile(tile._value, is_weak=tile._is_weak))
    return leaf


def _carry(
    variables: Sequence[Variable], specs: Specs, entry: Specs, snapshots: Specs
) -> list[Value]:
    """Flatten the snapshots into fresh values, like a region's arguments, checking for overflow."""
    executor, values = _executor(), []
    for variable, spec, before, taken in zip(variables, specs, entry, snapshots, strict=True):
        origins = carry.leaves([carry.map_leaves(_origin_of_phi, spec, before)])
        were_ints = [_is_python_int(x.value) for x in origins if isinstance(x, Static)]
        for value, was_int in zip(carry.flatten([spec], [taken]), were_ints, strict=True):
            if was_int:
                values.append(executor.carry_python_int(value, variable.description))
            else:
                values.append(executor.copy_of(value))
    return values


def _origin_of_phi(leaf: CarrySpec, before: CarrySpec) -> CarrySpec:
    """For a phi, its value on entry as a Static, which holds None if it had none."""
    if not isinstance(leaf, Phi):
        return Undefined()
    return before if isinstance(before, Static) else Static(None)


def _is_python_int(value: object) -> bool:
    """Whether a value is a Python int, or a tile that an earlier region made from one."""
    if not isinstance(value, Tile):
        return type(value) is int
    return _executor().has_shadow(value._value) or (value._is_weak and value.dtype.is_integer)


def _iterations(loop: KernelLoop, continues: list[int]) -> Iterator[list[Value]]:
    """The counters of each iteration. A `while` runs until the caller clears `continues[0]`."""
    if isinstance(loop.primitive, ops.While):
        while continues[0]:
            yield []
        return
    start, stop, step = map(int, loop.header)
    for counter in range(start, stop, step) if step else ():
        yield [_executor().index_value(counter)]


def _with_traced_types(
    variables: Sequence[Variable], specs: Specs, snapshots: Specs, traced: Specs | None
) -> list[CarrySpec]:
    """Give the weak leaves of `specs` the types that a dry run found, if it succeeded."""
    pairs = zip(variables, specs, strict=True)
    specs = [carry.strengthen(x) if variable.is_flag else x for variable, x in pairs]
    if traced is None or len(traced) != len(specs):
        return specs

    def adopt(leaf: CarrySpec, taken: CarrySpec, known: CarrySpec) -> CarrySpec:
        if leaf is carry.DEAD:  # dry runs of later code need the value that the other path gives
            shapes = [dim for phi in carry.phis([known]) for dim in phi.type.shape]
            return known if _executor().sees(shapes) and not isinstance(known, Undefined) else leaf
        if not (carry.is_weak(leaf) or _is_expression(taken)):
            return leaf
        return known if isinstance(known, Phi) else taken  # static if every path agrees

    columns = zip(specs, snapshots, traced, strict=True)
    return [
        known if isinstance(known, Undefined) else carry.map_leaves(adopt, spec, taken, known)
        for spec, taken, known in columns
    ]


def _dry_run(site: Hashable, trace: Callable[[], Specs]) -> Specs | None:
    """The specs that tracing gives at a site, found once for each launch. None if tracing fails."""
    return _executor().dry_run(site, functools.partial(_rolling_back, trace))


def _rolling_back(trace: Callable[[], Specs]) -> Specs | None:
    """Call `trace` and roll back its changes to Python state, since the same code also runs."""
    recorder, context = Recorder(is_dry_run=True), contextvars.copy_context()
    context.run(active_recorder.set, recorder)
    try:
        return context.run(trace)
    except IrreversibleError:
        return None
    finally:
        recorder.roll_back()


def _is_expression(leaf: CarrySpec) -> bool:
    return isinstance(leaf, Static) and isinstance(leaf.value, Expr)


def _next_site() -> Hashable:
    """A name for the loop or branch that is starting, the same in every iteration and program."""
    current_builder().audit()
    scope = current_builder().scopes[-1]
    scope.children += 1
    return scope.path, scope.children, Location.of_caller()


def _executor() -> Executor:
    builder = current_builder()
    assert isinstance(builder, Executor)
    return builder
