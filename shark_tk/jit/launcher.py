"""The launcher: all of a kernel's state, and the path that every launch takes."""

from __future__ import annotations

import functools
import inspect
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from shark_tk import targets
from shark_tk.errors import BadTypeError, BadValueError
from shark_tk.ir import dtypes
from shark_tk.ir.core import BufferRole
from shark_tk.ir.dtypes import DType
from shark_tk.ir.symbolic import Symbol
from shark_tk.jit import repeats
from shark_tk.jit.arguments import ADAPTERS, ConstKey, as_argument, describe_value
from shark_tk.jit.checks import check_launch
from shark_tk.jit.contexts import ContextState, entered
from shark_tk.jit.definition import Definition
from shark_tk.jit.runners.base import Runner
from shark_tk.jit.runners.cpu import NativeRunner
from shark_tk.jit.runners.devices import VendorRunner
from shark_tk.jit.spec import LaunchFamily, LaunchSpec
from shark_tk.lang.buffer_types import DTypeVar
from shark_tk.lang.signature import BufferParameter, ScalarParameter, SymbolParameter
from shark_tk.lang.state.guards import is_immutable
from shark_tk.lang.symbols import as_constants
from shark_tk.lang.tracing.builder import active_builder
from shark_tk.native.launches import MISS, RepeatFunction, Repeats
from shark_tk.runtime.arrays.adapter import NUMPY, Argument
from shark_tk.runtime.arrays.device_arrays import ArraySpec
from shark_tk.runtime.devices.device import CPU, Device, placement
from shark_tk.targets import Target

Constants = dict[Symbol, int]
# The constants from each `Kernel.bind` in turn, with the group of targets that they are for, or
# None for all targets.
Bindings = tuple[tuple[str | None, Constants], ...]
Check = Callable[[Constants], LaunchSpec]  # checks one launch's arguments under these constants

_MAX_RUNNERS = 1024
_MAX_REPEATS = 16  # for one runner, whose calls can differ in form, library and flags
_EXPECTED_REPEATS = 15  # after this many new sizes, one must show again that they repeat


@dataclass(frozen=True, eq=False)
class Formula:
    """A kernel's gradient, as `Kernel.register_backward` was given it."""

    function: Callable[..., Any]
    keeps_outputs: bool


@dataclass(eq=False)
class Backward:
    """Holds a kernel's formula. A kernel from `bind` or `tk.autotune` inherits its parent's."""

    inherited: Backward | None = None
    own: Formula | None = None
    eager: tuple[Formula | None, Any] | None = None  # the autograd function made for a formula

    def formula(self) -> Formula | None:
        if self.own is None and self.inherited is not None:
            return self.inherited.formula()
        return self.own


class Launcher:
    """The inside of a `Kernel`. Autotuned and loaded kernels each have a subclass."""

    configs: Sequence[Constants] = ({},)  # the constants among which autotuning chooses

    def __init__(self, definition: Definition, bound: Bindings = ()) -> None:
        self.definition, self.signature, self.bound = definition, definition.signature, bound
        self.name = self.signature.name
        self.backward = Backward()
        self.operator_name: str | None = None  # in PyTorch. By default it is made from a digest.
        passed = self.signature.passed
        self._keywords = [x.name for x in passed if x.is_keyword_only]
        # A call with this many arguments and no keywords has them in order already.
        self.arity = -1 if self._keywords else len(passed)
        # Unpacked ahead of time, because attribute lookups are a good part of a small launch.
        self._passed: list[tuple[int, str, bool, bool, Any]] = [
            (n, x.name, isinstance(x, BufferParameter), isinstance(x, ScalarParameter), x)
            for n, x in enumerate(passed)
        ]
        self._defaults = [x.declaration.default for x in passed]
        self._orders: dict[tuple[Any, ...], list[int]] = {}  # for each form of call
        self._runners: dict[tuple[Any, ...], Runner] = {}
        self._families: dict[tuple[Any, ...], LaunchFamily] = {}
        self._seen: set[int] = set()
        self._latest: tuple[object, Runner | None] = None, None  # of those that were not kept
        self._repeats: Repeats | None = None
        # A call tries this first, and goes to `launch` if it gives MISS.
        self.repeat: RepeatFunction = _always_miss

    def launch(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        """The Python path, which has every check and message. Each call and attribute counts."""
        if active_builder():
            raise BadTypeError(
                f"the kernel `{self.name}` cannot be launched from inside another. Put the "
                "code that they share in a plain function."
            )
        values = self.in_order(args, kwargs)
        state = entered.get()
        device, stream = placement.get()
        timeline = stream._timeline() if stream else None
        # The key is the context and the device, and then `LaunchSpec.arguments`. An ArraySpec is a
        # plain tuple here, which compares equal to one and is quicker to make.
        parts: list[Any] = [state.key, device]
        arrays: list[Argument] = []
        addresses, scalars = [], []
        for position, name, is_buffer, is_scalar, parameter in self._passed:
            value = values[position]
            if is_buffer and not (value is None and parameter.is_optional):
                adapter = ADAPTERS.get(type(value))
                if adapter is None:
                    value, adapter = as_argument(name, value)
                fields, address = adapter.inspect(name, value)
                parts.append(fields)
                arrays.append((value, adapter))
                addresses.append(address)
            elif is_scalar:
                parts.append(None)
                scalars.append(value)
            else:
                parts.append(None if is_buffer else describe_value(parameter, value))

        # A repeat launch is checked here: it has the key of an earlier one, whose guards hold.
        key = tuple(parts)
        runner = self._runners.get(key)
        if runner is None or not runner.is_current():
            latest, runner = self._latest
            if not (runner and latest == key and runner.is_current()):
                runner = self._new_runner(state, key[2:], arrays, scalars)
            self._keep(key, runner)

        spec = runner.spec
        if scalars:
            scalars = spec.check_scalars(scalars)
        first, home = arrays[0] if arrays else (None, NUMPY)
        outputs = _allocate(runner, arrays, addresses) if spec.allocated else ()
        state.context._on_launch(runner)
        direct_runs = runner.direct_runs
        if runner.run((arrays, addresses, scalars, timeline)):
            for position in spec.mutated:
                array, adapter = arrays[position]
                adapter.note_written(array)
        # Only a second launch is handed to the native launcher, since a record is costly to make.
        if runner.direct_runs > direct_runs > 0 and runner.repeat_attempts < _MAX_REPEATS:
            self._add_repeat(state, runner, args, kwargs)
        if len(outputs) == 1:
            return home.finish(outputs[0], first, stream)
        return tuple([home.finish(output, first, stream) for output in outputs]) or None

    def run(self, values: Sequence[Any]) -> Any:
        """Launches with one value for each passed parameter."""
        args, kwargs = self.as_call(values)
        result = self.repeat(args, kwargs)
        return self.launch(args, kwargs) if result is MISS else result

    def _keep(self, key: tuple[Any, ...], runner: Runner) -> None:
        """Caches a runner, unless only its sizes are new and they have not come before.

        Most such sizes never come again, and runners that outlived them would set off Python's
        slowest garbage collection. After sizes that came twice running, as in a model's layers,
        the next few are expected to do so too.
        """
        family = runner.spec.family
        if family.is_resized and key not in self._runners:
            if runner is self._latest[1]:
                family.expected_repeats = _EXPECTED_REPEATS
            elif family.expected_repeats > 0:
                family.expected_repeats -= 1
            elif (digest := hash(key)) not in self._seen:
                if len(self._seen) >= _MAX_RUNNERS:
                    self._seen.clear()
                self._seen.add(digest)
                self._latest = key, runner
                return
            runner.direct_runs = 1  # its next run makes the native launcher's record
        if len(self._runners) >= _MAX_RUNNERS:
            self.forget_shapes()
        self._runners[key] = runner

    def forget_shapes(self) -> None:
        """Drops the runners, so that each shape is checked again. Compiled code is kept."""
        self._runners.clear()
        self._seen.clear()
        if self._repeats:
            self._repeats.clear()

    def _add_repeat(
        self, state: ContextState, runner: Runner, args: tuple[Any, ...], kwargs: dict[str, Any]
    ) -> None:
        """Lets the native launcher repeat this call, if it can read the arguments."""
        runner.repeat_attempts += 1
        if not (isinstance(runner, NativeRunner | VendorRunner) and repeats.can_repeat(runner)):
            return
        if table := self._repeats or repeats.new_repeats(self.signature):
            self._repeats, self.repeat = table, table.launch
            key = table.key_of(args, kwargs)
            if key is not MISS and (
                found := repeats.repeat_of(runner, self.in_order(args, kwargs))
            ):
                table.add(state.key, key, found)

    def bind(self, constants: Mapping[Any, Any], on: str | None = None) -> Launcher:
        definition, group = self.definition, _target_group(on)
        if given := _dtypes_in(constants, group):
            definition = definition.with_dtypes(given)
            constants = {key: x for key, x in constants.items() if key not in given}
        launcher = self.derived(definition, (*self.bound, (group, as_constants(constants))))
        launcher.backward.inherited = self.backward
        return launcher

    @functools.cached_property
    def unchecked(self) -> Launcher:
        """The launcher for a call that may not have passed the checks of a library function.

        The library takes a repeat as proof that its own checks passed, so it must share none.
        """
        if self.operator_name is None:
            return self
        twin = self.derived(self.definition, self.bound)
        twin.backward, twin.operator_name = Backward(self.backward), self.operator_name
        vars(twin)["unchecked"] = twin
        return twin

    def constants(
        self, context: Constants, groups: Collection[str | None], config: Constants
    ) -> Constants:
        """All the constants of a launch on a target in these groups.

        This is the order of precedence, from the lowest: the decorator, the autotuning config, the
        launch context, and `bind`.
        """
        constants = self.signature.constants | config | context
        for on, values in self.bound:
            if on is None or on in groups:
                constants |= values
        return constants

    def constants_to_compile(self, target: Target) -> list[Constants]:
        """The choices of constants when there is no launch to time, as in an export, best first."""
        context = entered.get().constants
        return [self.constants(context, target.groups, x) for x in self.ranked_configs(target)]

    def in_order(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> tuple[Any, ...]:
        """One value for each passed parameter, with the defaults filled in."""
        if not kwargs and len(args) == self.arity:
            return args
        form: tuple[Any, ...] = len(args), *kwargs
        order = self._orders.get(form) or self._orders.setdefault(form, self._order(*form))
        return tuple(map((*args, *kwargs.values(), *self._defaults).__getitem__, order))

    def as_call(self, values: Sequence[Any]) -> tuple[tuple[Any, ...], dict[str, Any]]:
        """The inverse of `in_order`."""
        if not self._keywords:
            return tuple(values), {}
        split = len(values) - len(self._keywords)
        return tuple(values[:split]), dict(zip(self._keywords, values[split:], strict=True))

    def match(self, args: Sequence[Any], kwargs: Mapping[str, Any]) -> inspect.BoundArguments:
        """Matches a call's arguments to the parameters. Unlike `in_order`, it caches nothing."""
        signature = self.signature
        try:
            return signature.call_signature.bind(*args, **kwargs)
        except TypeError as error:
            provided = " and ".join(f"`{x.name}`" for x in signature.allocated)
            note = f". The launch provides {provided}." if provided else ""
            names = ", ".join(signature.call_signature.parameters)
            raise BadTypeError(f"{self.name}({names}): {error}{note}") from None

    def _order(self, count: int, *names: str) -> list[int]:
        """Where each parameter is, among the positional arguments, keywords and defaults."""
        given = self.match(range(count), {x: n for n, x in enumerate(names, count)}).arguments
        defaults = enumerate(self.signature.passed, count + len(names))
        return [given.get(parameter.name, default) for default, parameter in defaults]

    def checked(self, state: ContextState, parts: Sequence[Any]) -> LaunchSpec:
        """A launch on arguments of these specs, under the best known config that fits."""
        choices, check = self._checker(state, parts)
        specs, errors = {}, []
        for config, constants in zip(self.configs, choices, strict=True):
            try:
                specs[id(config)] = spec = check(constants)
            except BadValueError as error:
                errors.append(error)
        if not specs:
            raise errors[0]
        return next(specs[id(x)] for x in self.ranked_configs(spec.target) if id(x) in specs)

    def _checker(self, state: ContextState, parts: Sequence[Any]) -> tuple[list[Constants], Check]:
        """Places a new launch. Gives its constants under each config, and the check of a choice."""
        named = {
            name: ArraySpec(*part) if is_buffer and part else part
            for (_, name, is_buffer, _, _), part in zip(self._passed, parts, strict=True)
        }
        homes = {name: x.device for name, x in named.items() if type(x) is ArraySpec and x.device}
        target, device = self._place(state, homes)
        check = functools.partial(check_launch, self.definition, [*named.values()], target, device)
        return [self.constants(state.constants, target.groups, x) for x in self.configs], check

    # Subclasses override the rest.

    def _place(
        self, state: ContextState, homes: Mapping[str, Device]
    ) -> tuple[Target, Device | None]:
        return state.place(homes, CPU)

    def _new_runner(
        self, state: ContextState, parts: Sequence[Any], arrays: list[Argument], scalars: list[Any]
    ) -> Runner:
        """Called once for each context and set of shapes. `parts` describes each argument.

        Only autotuning needs the `arrays` and `scalars` themselves, to time its candidates on.
        """
        arguments, unsized = list(parts), [state.key, placement.get().device]
        for position, _, is_buffer, _, parameter in self._passed:
            if is_buffer and (part := parts[position]):
                arguments[position] = ArraySpec._make(part)
                unsized.append((part[0], len(part[1]), part[2:5]))
            elif type(part := parts[position]) is ConstKey:
                # A family retraces with its own Const object, which may since have been changed.
                unsized.append(part if is_immutable(part.value) else (part, id(part.value)))
            elif not isinstance(parameter, SymbolParameter):
                unsized.append(part)
        family = self._families.get(key := tuple(unsized))
        if not (spec := family and family.resized(arguments)):
            (constants,), check = self._checker(state, parts)
            spec = check(constants)
            if len(self._families) >= _MAX_RUNNERS:
                self._families.clear()
            self._families.setdefault(key, spec.family)
        return state.context._runner(spec)

    def derived(self, definition: Definition, bound: Bindings) -> Launcher:
        """A launcher of the same kind."""
        return Launcher(definition, bound)

    def ranked_configs(self, target: Target) -> Sequence[Constants]:
        """The configs, with the likeliest winner on this target first."""
        return self.configs


def _always_miss(args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    return MISS


def _dtypes_in(constants: object, group: str | None) -> dict[DTypeVar, DType]:
    """The dtypes among what `bind` was given."""
    items = constants.items() if isinstance(constants, Mapping) else ()
    found = {key: dtypes.find(value) or value for key, value in items if isinstance(key, DTypeVar)}
    for variable, dtype in found.items():
        if not isinstance(dtype, DType) or dtype in dtypes.TILE_ONLY:
            raise BadTypeError(f"{variable} takes a dtype such as tkl.f32, but got {dtype!r}")
        if group:
            raise BadValueError(
                f"the dtype {variable} cannot depend on the target. Leave out `on`."
            )
    return found


def _target_group(on: str | None) -> str | None:
    """The group that `bind`'s `on` names. A single target is the narrowest of its groups."""
    if on is None or on in targets.GROUPS:
        return on
    try:
        return targets.find_target(on).groups[-1]
    except BadValueError:
        raise BadValueError(
            f"`on` must be one of {', '.join(targets.GROUPS)}, or a target such as cuda:sm_90, "
            f"but got {on!r}"
        ) from None


def _allocate(runner: Runner, arrays: list[Argument], addresses: list[int]) -> list[Any]:
    """Adds the temporaries and outputs to the lists, and returns the outputs.

    Those belong to the library and the device of the first array.
    """
    first, home = arrays[0] if arrays else (None, NUMPY)
    spec, outputs, temporary = runner.spec, [], functools.partial(runner.temporary, (first, home))
    for buffer in spec.allocated:
        position, name, is_output = buffer.position, buffer.name, buffer.role is BufferRole.OUTPUT
        make = functools.partial(home.allocate_like, first) if is_output else temporary
        array = buffer.allocate(make, position not in spec.overwritten)
        argument = _, adapter = as_argument(name, array)
        arrays.insert(position, argument)
        addresses.insert(position, adapter.inspect(name, array)[1])
        outputs += [array] * is_output
    return outputs
