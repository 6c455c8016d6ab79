"""The object that a decorator returns. Calling it is the path that every launch takes."""

from __future__ import annotations

import functools
from collections.abc import Mapping
from typing import Any

from shark_tk.errors import BadTypeError, LimitError
from shark_tk.gen import contexts
from shark_tk.gen.definition import Definition
from shark_tk.gen.resolving import ConstKey, Resolved
from shark_tk.gen.runners import Argument, Runner
from shark_tk.interop import libraries
from shark_tk.ir.core import Role
from shark_tk.ir.symbolic import Symbol
from shark_tk.lang.builder import active_builder
from shark_tk.lang.symbols import Expr, as_constants, as_symbol_value
from shark_tk.runtime.arrays import NUMPY
from shark_tk.runtime.scalars import check_scalar

_MAX_SHAPES = 1024


class Kernel:
    """Call it to launch it. It compiles on first use."""

    __name__: str

    def __init__(self, definition: Definition, bound: dict[Symbol, int]) -> None:
        functools.update_wrapper(self, definition.function, updated=())
        self.__signature__ = definition.signature
        self._definition, self._bound = definition, bound
        self._runners: dict[tuple[Any, ...], Runner] = {}
        # Unpacked ahead of time, because attribute lookups are a good part of a small launch.
        self._passed = [(x.name, x.buffer is not None, x) for x in definition.passed]
        kinds = [x.declaration.kind is x.declaration.KEYWORD_ONLY for x in definition.passed]
        self._positional = -1 if any(kinds) else len(kinds)

    def __repr__(self) -> str:
        return f"<kernel {self.__name__} on {self._definition.grid}>"

    def bind(self, constants: Mapping[Expr, int]) -> Kernel:
        """A new kernel with these constants, which override the context's and the decorator's."""
        return Kernel(self._definition, self._bound | as_constants(constants))

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        if active_builder():
            raise BadTypeError(
                f"the kernel `{self.__name__}` cannot be launched from inside another. Put the "
                "code that they share in a plain function."
            )
        if kwargs or len(args) != self._positional:
            args = self._in_order(args, kwargs)
        entered = contexts.entered.get()
        described: list[Any] = [entered.key]
        arrays: list[Argument] = []
        scalars = []
        for (name, is_buffer, parameter), value in zip(self._passed, args, strict=True):
            description: Any = None
            if is_buffer:
                if value is not None or not parameter.is_optional:
                    library = libraries.KNOWN.get(type(value)) or libraries.library_of(name, value)
                    description, address = library.inspect(name, value)
                    arrays.append((value, library, address))
            elif parameter.scalar:
                scalars.append(value)
            elif parameter.symbol is not None:
                description = as_symbol_value(f"`{name}`", value)
            else:
                description = ConstKey.of(name, value)
            described.append(description)
        key = tuple(described)
        runner = self._runners.get(key)
        if runner is None or not runner.is_current():
            runner = self._prepare(entered, key)
        resolved = runner.resolved
        if scalars:
            pairs = zip(resolved.scalars, scalars, strict=True)
            scalars = [check_scalar(scalar.name, value, scalar.dtype) for scalar, value in pairs]
        outputs = self._provide(runner, arrays) if self._definition.provided else None
        entered.context._note(runner)
        if runner.run(arrays, scalars):
            for position in resolved.written:
                array, library, _ = arrays[position]
                library.note_written(array)
        return outputs() if outputs else None

    def _in_order(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> tuple[Any, ...]:
        definition = self._definition
        try:
            bound = definition.signature.bind(*args, **kwargs)
        except TypeError as error:
            message = f"{self.__name__}({', '.join(definition.signature.parameters)}): {error}"
            if names := " and ".join(f"`{x.name}`" for x in definition.provided):
                message += f". The launch provides {names}."
            raise BadTypeError(message) from None
        bound.apply_defaults()
        return tuple(bound.arguments.values())

    def _prepare(self, entered: contexts.Entered, key: tuple[Any, ...]) -> Runner:
        constants = self._definition.constants | entered.constants | self._bound
        runner = entered.context._runner(Resolved(self._definition, constants, key[1:]))
        if len(self._runners) >= _MAX_SHAPES:
            self._runners.clear()
        self._runners[key] = runner
        return runner

    def _provide(self, runner: Runner, arrays: list[Argument]) -> Any:
        """Add the temporaries and outputs to `arrays`. Returns what hands the outputs over."""
        first, home, _ = arrays[0] if arrays else (None, NUMPY, 0)
        provided, outputs = {x.name for x in self._definition.provided}, []
        for position, buffer in enumerate(runner.resolved.buffers):
            if buffer.name not in provided:
                continue
            is_output = buffer.role is Role.OUTPUT
            library, shape = home if is_output else NUMPY, runner.resolved.shapes[buffer.name]
            try:
                array = library.allocate(
                    shape, buffer.dtype, zeroed=runner.needs_zeros(buffer.name)
                )
            except (MemoryError, ValueError, OverflowError):
                raise LimitError(
                    f"`{buffer.name}`, of shape {shape}, does not fit in memory"
                ) from None
            library = libraries.KNOWN.get(type(array)) or libraries.library_of(buffer.name, array)
            arrays.insert(position, (array, library, library.inspect(buffer.name, array)[1]))
            outputs += [array] * is_output

        def results() -> Any:
            finished = tuple(home.finish(output, first) for output in outputs)
            return finished[0] if len(finished) == 1 else finished or None

        return results
