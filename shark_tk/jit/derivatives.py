"""The definition of a kernel's derived backward, and how any backward is called."""

from __future__ import annotations

import dataclasses
import inspect
from collections.abc import Collection, Iterable, Mapping, Sequence
from typing import Any

from shark_tk.compiler.autodiff.reverse import differentiate
from shark_tk.compiler.autodiff.tapes import UniqueNames
from shark_tk.errors import BadTypeError, BadValueError, GradientError
from shark_tk.ir.core import Buffer, Program
from shark_tk.ir.dtypes import DType
from shark_tk.jit.definition import Definition
from shark_tk.lang.buffer_types import (
    BufferType,
    DTypeVar,
    InputBuffer,
    OutputBuffer,
    dims_as_written,
)
from shark_tk.lang.signature import (
    BufferParameter,
    Parameter,
    ScalarParameter,
    Signature,
    Specialization,
)
from shark_tk.lang.state.guards import Guards
from shark_tk.lang.tracing.grad_mode import refuse_grad_modes

_POSITIONAL, _KEYWORD = inspect.Parameter.POSITIONAL_OR_KEYWORD, inspect.Parameter.KEYWORD_ONLY


def float_names(
    parameters: Iterable[Parameter], integers: Collection[DTypeVar] = ()
) -> tuple[str, ...]:
    """The arrays and scalars that are floats, if every DTypeVar but these is one."""
    typed = (x for x in parameters if isinstance(x, BufferParameter | ScalarParameter))
    return tuple(
        x.name
        for x in typed
        if (x.dtype not in integers if isinstance(x.dtype, DTypeVar) else x.dtype.is_float)
    )


def is_required(parameter: Parameter) -> bool:
    """Whether it is one of the positional arguments that a backward takes before the cotangents."""
    declaration = parameter.declaration
    return declaration.default is declaration.empty and not parameter.is_keyword_only


def backward_definition(
    forward: Definition, wanted: tuple[str, ...], outputs: tuple[str, ...]
) -> Definition:
    """It takes a cotangent for each of these outputs, and gives the gradient of each wanted input.

    Its programs have temporaries that its signature lacks, so it needs a `BackwardLauncher`.
    """
    if known := forward.backwards.get((wanted, outputs)):
        return known
    original = forward.signature
    declared = {x.name: x for x in original.parameters}
    names = UniqueNames(declared)
    given = {x: _like(declared[x], InputBuffer, names.fresh(f"grad_{x}")) for x in outputs}
    gradients = {x: _like(declared[x], OutputBuffer, names.fresh(f"grad_{x}")) for x in wanted}
    gradients = {name: dataclasses.replace(x, like=name) for name, x in gradients.items()}
    rest = [_as_keyword(x) for x in original.passed if not is_required(x)]
    parameters = [*filter(is_required, original.passed), *given.values(), *rest]
    signature = dataclasses.replace(
        original, name=f"{original.name}_vjp", parameters=[*parameters, *gradients.values()]
    )

    def source(case: Specialization) -> tuple[Program, Guards]:
        def buffers(parameters: Mapping[str, BufferParameter]) -> dict[str, Buffer]:
            return {name: by_name[x.name] for name, x in parameters.items()}

        by_name = {x.name: x for x in case.buffers}
        trace = forward.trace(forward_case := dataclasses.replace(case, signature=original))
        if forward.function:
            refuse_grad_modes(forward.function, forward_case)
        taken = UniqueNames([*declared, *by_name, *(x.name for x in trace.program.buffers)])
        program = differentiate(trace.program, buffers(gradients), buffers(given), taken)
        return dataclasses.replace(program, name=signature.name), trace.guards

    derived = Definition(signature, source, parent=forward)
    return forward.backwards.setdefault((wanted, outputs), derived)


def check_differentiable(definition: Definition) -> None:
    signature = definition.signature
    if signature.mutated:
        raise BadTypeError(
            f"`{signature.name}` writes to its argument `{signature.mutated[0].name}`, so it has "
            "no backward. Declare it with @tk.gen.kernel, and write only to OutputBuffers.",
            signature.location,
        )
    if not definition.can_compile:
        raise GradientError(
            f"`{signature.name}` was loaded from a file, which holds no IR to differentiate. "
            "Export `tk.vjp` of the original too."
        )


def _like(parameter: Parameter, kind: BufferType, name: str) -> BufferParameter:
    assert isinstance(parameter, BufferParameter | ScalarParameter)
    dims = dims_as_written(parameter.type) if isinstance(parameter, BufferParameter) else ()
    return buffer_parameter(name, kind, dims, parameter.dtype)


def buffer_parameter(
    name: str, kind: BufferType, dims: Sequence[object], dtype: DType | DTypeVar
) -> BufferParameter:
    type = BufferType.__getitem__(kind, (*dims, dtype))
    return BufferParameter(inspect.Parameter(name, _POSITIONAL, annotation=type), type)


def _as_keyword(parameter: Parameter) -> Parameter:
    return dataclasses.replace(parameter, declaration=parameter.declaration.replace(kind=_KEYWORD))


def backward_arguments(
    forward: Signature, values: Sequence[object], cotangents: Sequence[object]
) -> tuple[object, ...]:
    """One value for each parameter that a backward is passed, from those of its forward."""
    count = sum(map(is_required, forward.passed))
    return *values[:count], *cotangents, *values[count:]


def one_per_input(signature: Signature, returned: Any) -> Sequence[Any]:
    """What a formula returned, as a gradient or None for each passed parameter."""
    gradients = returned if isinstance(returned, tuple | list) else [returned]
    if len(gradients) == len(signature.passed):
        return gradients
    if len(gradients) != len(signature.passed_buffers):
        names = ", ".join(x.name for x in signature.passed)
        raise BadValueError(
            f"the backward of `{signature.name}` must return a gradient or None for each input "
            f"({names}), but returned {len(gradients)}"
        )
    by_name = {x.name: y for x, y in zip(signature.passed_buffers, gradients, strict=True)}
    return [by_name.get(x.name) for x in signature.passed]
