"""A kernel's definition, and its caches: a trace for each specialisation, and its builds."""

from __future__ import annotations

import dataclasses
import weakref
from collections.abc import Callable, Hashable, Mapping, Sequence
from typing import Any, TypeAlias

from shark_tk.compiler.analysis.materialization import implicit_constants
from shark_tk.compiler.dump import is_dumping
from shark_tk.compiler.passes.addressing import Addressing, apply_addressing
from shark_tk.compiler.passes.specialize import specialize
from shark_tk.compiler.pipeline import Compilation, simplify
from shark_tk.compiler.toolchain.concurrency import ProcessLock
from shark_tk.errors import BadValueError, warn_at
from shark_tk.ir.core import Program
from shark_tk.ir.dtypes import DType
from shark_tk.ir.printer import print_program
from shark_tk.ir.symbolic import Symbol, by_name
from shark_tk.jit import slow_forms
from shark_tk.jit.arguments import ConstKey
from shark_tk.jit.builds import Build
from shark_tk.lang.buffer_types import DTypeVar
from shark_tk.lang.signature import ConstParameter, Signature, Specialization
from shark_tk.lang.state.guards import Guards
from shark_tk.lang.tracing.builder import no_value_message
from shark_tk.lang.tracing.tracer import Tracer
from shark_tk.targets import Target

# Gives a new program for a specialisation, and guards on the Python state that it was made from.
ProgramSource: TypeAlias = Callable[[Specialization], tuple[Program, Guards]]

_MAX_TRACES = 512
_COMPILES_BEFORE_WARNING = 8


class Definition:
    """A signature and a body. A kernel shares its definition with all that `bind` makes from it.

    `function` is the Python function that the body is traced from, if there is one. `parent` is
    the definition that it is derived from, if it is.
    """

    can_compile = True

    def __init__(
        self,
        signature: Signature,
        source: ProgramSource,
        function: Callable[..., Any] | None = None,
        parent: Definition | None = None,
    ) -> None:
        self.signature, self.source, self.function = signature, source, function
        self.traced_function: Callable[..., Any] | None = (
            parent.traced_function if parent else function
        )
        self.backwards: dict[Hashable, Definition] = {}  # see derivatives.py
        self.plans: dict[Hashable, Any] = {}  # a backward has these in place of builds
        # The guards of each trace that is still in use, with a key of its Const arguments.
        self._guards: weakref.WeakKeyDictionary[Guards, Hashable] = weakref.WeakKeyDictionary()
        self.lock = ProcessLock()
        self._traces: dict[Hashable, Trace] = {}
        self._builds: dict[str, Build] = {}
        # The latest request to `build` and its answer, if that holds for any sizes.
        self._latest: tuple[Specialization, Target, Addressing, Build, Guards] | None = None
        self.generic = self  # the definition before `bind` gave it dtypes
        self._typed: dict[Hashable, Definition] = {}

    @staticmethod
    def of_function(signature: Signature, function: Callable[..., Any]) -> Definition:
        return Definition(signature, lambda given: Tracer(function, given).trace(), function)

    @staticmethod
    def of_ir(signature: Signature, body: Program | ProgramSource) -> Definition:
        """From one program that serves every specialisation, or from what makes one for each."""

        def source(given: Specialization) -> tuple[Program, Guards]:
            program, guards = (body, Guards()) if isinstance(body, Program) else body(given)
            return _conformed(program, given), guards

        return Definition(signature, source)

    def with_dtypes(self, given: Mapping[DTypeVar, DType]) -> Definition:
        """The definition in which these variables have values, which override earlier ones."""
        generic, dtypes = self.generic, {**self.signature.dtypes, **given}
        typed = Definition(generic.signature.with_dtypes(dtypes), generic.source, generic.function)
        typed.generic, typed.traced_function = generic, generic.traced_function
        return generic._typed.setdefault(frozenset(dtypes.items()), typed)

    def require_function(self, action: str) -> Callable[..., Any]:
        """The Python function. `action` ends the sentence "it cannot ..." if there is none."""
        if self.function is None:
            raise BadValueError(
                f"`{self.signature.name}` was made from IR and has no Python function, so it "
                f"cannot {action}"
            )
        return self.function

    def build(
        self,
        given: Specialization,
        values: Mapping[Symbol, int],
        target: Target,
        addressing: Addressing,
    ) -> tuple[Build, Guards]:
        """The build for a launch, and its guards. It traces if it must, but does not compile."""
        if latest := self._latest:
            specialization, *place, build, guards = latest
            if specialization is given and place == [target, addressing] and guards.is_current():
                return build, guards
        trace = self.trace(given)
        with self.lock:
            found = trace.build(values, target, addressing), trace.guards
            depends_on_sizes = trace.implicit_constants or trace.lazy_scans
            self._latest = None if depends_on_sizes else (given, target, addressing, *found)
            return found

    def guards_for(self, values: Sequence[Any]) -> list[Guards]:
        """The guards of each trace that a launch with these arguments may have used."""
        if len(references := self._guards.keyrefs()) < 2:  # `items` would cost more than a launch
            return [guards for x in references if (guards := x()) is not None]
        pairs = zip(self.signature.passed, values, strict=True)
        fixed = {x.name: y for x, y in pairs if y is None or isinstance(x, ConstParameter)}
        wanted = variant_key({}, fixed)
        return [guards for guards, key in list(self._guards.items()) if key == wanted]

    def trace(self, given: Specialization) -> Trace:
        """It traces unless the cached trace is current."""
        variant = variant_key(given.dtypes, given.fixed)
        key = frozenset(given.constants.items()), tuple(given.workload), variant
        with self.lock:
            trace = self._traces.get(key)
            if trace is None or not trace.guards.is_current():
                if len(self._traces) >= _MAX_TRACES:
                    self._traces.clear()
                    self._builds.clear()
                trace = self._traces[key] = Trace(*self.source(given), self._builds)
                self._guards[trace.guards] = variant_key({}, given.fixed)
            return trace


def variant_key(dtypes: Mapping[Any, Any], fixed: Mapping[str, Any]) -> Hashable:
    """Equal for dtypes and Const arguments that trace alike."""
    return *dtypes.items(), *((name, ConstKey.of(name, x)) for name, x in fixed.items())


def _conformed(program: Program, given: Specialization) -> Program:
    """A copy with the constants folded in. Raises unless it is a program of this specialisation.

    A launch checks its arguments against the signature, and the program's bounds checks trust that.
    """
    name, folded = given.signature.name, specialize(program, given.constants)
    for sym in folded.workload:
        if sym not in given.workload:
            raise BadValueError(no_value_message(sym))
    for part, actual, declared in (
        ("constants", program.constants, {x: given.constants.get(x) for x in program.constants}),
        ("grid", folded.grid, given.grid),
        ("buffers", folded.buffers, given.buffers),
        ("scalars", folded.scalars, given.scalars),
    ):
        if actual != declared:
            raise BadValueError(
                f"the IR of `{name}` has the {part} {actual}, but this launch needs {declared}"
            )
    return dataclasses.replace(folded, name=name, workload=by_name(given.workload))


class Trace:
    """One specialisation's program, with a build for each target, layout and implicit constants."""

    def __init__(self, program: Program, guards: Guards, shared: dict[str, Build]) -> None:
        self._traced_text = print_program(program, locations=True) if is_dumping() else ""
        simplify(program)
        self.program, self.guards = program, guards
        self.implicit_constants = implicit_constants(program)
        self.lazy_scans = slow_forms.lazy_scans(program)
        self._builds: dict[tuple[Target, Addressing, tuple[int, ...]], Build] = {}
        self._shared = shared  # all the definition's builds, since two traces may turn out alike

    def build(self, values: Mapping[Symbol, int], target: Target, addressing: Addressing) -> Build:
        """`values` must include those of the implicit constants."""
        constants = {sym: values[sym] for sym in self.implicit_constants}
        key = target, addressing, tuple(constants.values())
        if (build := self._builds.get(key)) is None:
            addressed = apply_addressing(self.program, addressing)
            compilation = Compilation(addressed, constants, target, self._traced_text)
            # Test dispatch IR checks a parameter's constant, even one that the code does not use.
            program = compilation.program
            checked = [program.constants.get(scalar.binds) for scalar in program.scalars]
            identity = f"{compilation.key} {checked}"
            build = self._builds[key] = self._shared.setdefault(identity, Build(compilation))
            self._warn_of_recompiles(target, addressing)
        slow_forms.warn_of_quadratic_scans(build, self.lazy_scans, values)
        return build

    def _warn_of_recompiles(self, target: Target, addressing: Addressing) -> None:
        seen = [values for *other, values in self._builds if other == [target, addressing]]
        if len(seen) != _COMPILES_BEFORE_WARNING:
            return
        reasons = self.implicit_constants.items()
        for (sym, reason), values in zip(reasons, zip(*seen, strict=True), strict=True):
            if len(set(values)) > 1:
                place = reason.location
                warn_at(
                    f"`{self.program.name}` has been compiled {len(seen)} times, because "
                    f"{sym} sizes {reason.sizes} at {place}, and so is a constant with one compile "
                    f"for each value. Loop over {sym} in blocks of a fixed size to compile once.",
                    place,
                )
