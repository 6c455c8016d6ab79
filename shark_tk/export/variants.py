"""Traces a kernel with no arguments at hand, for export and for the command line.

A variant gives each DTypeVar a dtype and each Const a value, and leaves out some optional arrays.
"""

from __future__ import annotations

import itertools
from collections.abc import Mapping
from typing import Any, NamedTuple

from shark_tk.errors import BadTypeError, BadValueError, Error
from shark_tk.ir import dtypes, symbolic
from shark_tk.ir.dtypes import DType
from shark_tk.ir.symbolic import Symbol
from shark_tk.jit.arguments import ConstKey
from shark_tk.jit.builds import Build
from shark_tk.jit.definition import Definition, Trace, variant_key
from shark_tk.jit.strides import dense_addressing
from shark_tk.lang.buffer_types import DTypeVar
from shark_tk.lang.indexing import solvable
from shark_tk.lang.signature import (
    BufferParameter,
    ConstParameter,
    Parameter,
    Signature,
    Specialization,
    SymbolParameter,
    dtype_variables,
)
from shark_tk.targets import Target

_MAX_VARIANTS = 64
_PRESENT = object()  # an optional array that is passed


class Variant(NamedTuple):
    dtypes: dict[DTypeVar, DType]
    fixed: dict[str, Any]  # the Const arguments, and None for each absent array


class UnboundError(BadValueError):
    """Symbols that must be constants have no value. `reasons` says why, by name."""

    problem: str  # the message, without its advice
    reasons: dict[str, str]


class RequirementError(BadValueError):
    """The constants alone fail one of `requires`."""


def selects_variant(parameter: Parameter) -> bool:
    """Whether it is a Const or an optional array."""
    if isinstance(parameter, BufferParameter):
        return parameter.is_optional
    return isinstance(parameter, ConstParameter)


def expand(signature: Signature, wanted: Mapping[Any, Any] | None) -> list[Variant]:
    """Every combination of what is wanted. The first has the first of each, and all its arrays."""
    if not isinstance(wanted, Mapping | None):
        raise BadTypeError(f"`variants` must be a dict, such as {{T: tkl.f32}}, but got {wanted!r}")
    given = {key: x if isinstance(x, list) else [x] for key, x in (wanted or {}).items()}
    options: dict[Any, list[Any]] = {
        variable: _dtype_options(variable, given.pop(_key_of(variable, signature, given), []))
        for variable in dtype_variables(signature.parameters)
    }
    for parameter in signature.passed:
        if selects_variant(parameter):
            options[parameter.name] = _options(parameter, given.pop(parameter.name, None))
    name = signature.name
    for key in given:
        raise BadValueError(
            f"`variants` names {key!r}, which is no DTypeVar of `{name}`, nor the name of a Const "
            "or an optional array. Give a symbol its value with `kernel.bind`."
        )
    if missing := [key for key, values in options.items() if not values]:
        shown = (f"{x!r}: {'tkl.f32' if isinstance(x, DTypeVar) else '...'}" for x in missing)
        raise BadValueError(
            f"`{name}` is compiled for each value of {' and '.join(f'`{x}`' for x in missing)}. "
            f"Say which, as in `variants={{{', '.join(shown)}}}`, with one value or a list."
        )
    combinations = list(itertools.islice(itertools.product(*options.values()), _MAX_VARIANTS + 1))
    if len(combinations) > _MAX_VARIANTS:
        raise BadValueError(
            f"`{name}` would have over {_MAX_VARIANTS} variants. Ask for fewer in `variants`, "
            "where True or None says that an optional array is always or never passed."
        )
    made = (_variant(signature, dict(zip(options, x, strict=True))) for x in combinations)
    return list({variant_key(*variant): variant for variant in made}.values())


def _key_of(variable: DTypeVar, signature: Signature, given: Mapping[Any, Any]) -> Any:
    """The DTypeVar's key in `given`. Its name will do, unless a parameter has that too."""
    is_named = variable not in given and variable.name not in signature.call_signature.parameters
    return variable.name if is_named else variable


def _dtype_options(variable: DTypeVar, values: list[Any]) -> list[DType]:
    values = [dtypes.find(value) or value for value in values]
    for value in values:
        if not isinstance(value, DType) or value in dtypes.TILE_ONLY:
            raise BadTypeError(
                f"{variable} takes a dtype such as tkl.f32, or a list of them, but got {value!r}"
            )
    # As at a launch, where it comes from an array: `index` is then i64.
    return list(dict.fromkeys(dtypes.OF_NUMPY[value.numpy] for value in values))


def _options(parameter: Parameter, values: list[Any] | None) -> list[Any]:
    name, declaration = parameter.name, parameter.declaration
    if isinstance(parameter, BufferParameter):
        values = [True, None] if values is None else values
        if not all(value is True or value is None for value in values):
            raise BadValueError(
                f"`{name}` is an optional array, so `variants` takes True if it is always passed, "
                "or None if it never is"
            )
        return [_PRESENT if value else None for value in dict.fromkeys(values)]
    if values is None:
        values = [] if declaration.default is declaration.empty else [declaration.default]
    return [key.value for key in dict.fromkeys(ConstKey.of(name, value) for value in values)]


def _variant(signature: Signature, values: dict[Any, Any]) -> Variant:
    """One combination as a variant. A DTypeVar has no value if all its arrays are absent."""
    fixed = {key: x for key, x in values.items() if isinstance(key, str) and x is not _PRESENT}
    present = [x for x in signature.passed_buffers if x.name not in fixed]
    return Variant({variable: values[variable] for variable in dtype_variables(present)}, fixed)


class _OpenWorkload(set[Symbol]):
    """A workload that takes in any symbol, so that one trace finds all that have no value."""

    def __contains__(self, sym: object) -> bool:
        self.add(sym)
        return True


def build_variant(
    definition: Definition,
    variant: Variant,
    constants: dict[Symbol, int],
    sizes: Mapping[Symbol, int],
    target: Target,
) -> Build:
    """Traces one variant. `sizes` has values for symbols that may turn out to be constants."""
    signature = definition.signature
    _check_requirements(signature, constants)
    workload = workload_of(signature, variant, constants)
    used = _OpenWorkload(declared_symbols(signature, variant) - constants.keys())
    reasons: dict[Symbol, str] = {}
    try:
        given = Specialization(signature, constants, used, *variant)
        trace = Trace(*definition.source(given), {})
    except Error:
        if used == workload:  # else the missing value is the likelier cause
            raise
    else:
        for sym, reason in trace.implicit_constants.items():
            if sym not in sizes:
                reasons[sym] = f"sizes {reason.sizes}, at {reason.location}"
    reasons |= dict.fromkeys(set(used) - workload, "gets its value from no argument")
    if reasons:
        raise _unbound(signature, {sym.name: reasons[sym] for sym in symbolic.by_name(reasons)})
    return trace.build(sizes, target, dense_addressing(signature.batched, 1)[0])


def declared_symbols(signature: Signature, variant: Variant) -> set[Symbol]:
    """The symbols in the decorator and the annotations. The body may use more."""
    dims = list(signature.grid_dims)
    dims += [side for relation in signature.requires for side in relation.sides]
    for parameter in signature.parameters:
        if isinstance(parameter, SymbolParameter):
            dims.append(parameter.symbol)
        elif isinstance(parameter, BufferParameter) and parameter.name not in variant.fixed:
            dims += parameter.dims
    return symbolic.symbols_in(dims)


def _check_requirements(signature: Signature, constants: dict[Symbol, int]) -> None:
    """Checks the requirements that the constants alone decide."""
    for relation in signature.requires:
        symbols = symbolic.by_name(symbolic.symbols_in(relation.sides))
        if constants.keys() >= set(symbols) and not relation.holds(constants):
            values = " and ".join(f"{sym} = {constants[sym]}" for sym in symbols)
            raise RequirementError(f"`{signature.name}` requires `{relation}`, but {values}")


def workload_of(
    signature: Signature, variant: Variant, constants: dict[Symbol, int]
) -> set[Symbol]:
    """The symbols that the arguments of a launch will give a value."""
    known = {*constants, *(x.symbol for x in signature.passed if isinstance(x, SymbolParameter))}
    dims = [dim for x in signature.passed_buffers if x.name not in variant.fixed for dim in x.dims]
    return solvable(dims, known) - constants.keys()


def _unbound(signature: Signature, reasons: dict[str, str]) -> UnboundError:
    listed = "; ".join(f"{name} {reason}" for name, reason in reasons.items())
    problem = f"`{signature.name}` has unbound constants: {listed}"
    example = ", ".join(f"{name}: ..." for name in reasons)
    error = UnboundError(f"{problem}. Bind them first, as in `kernel.bind({{{example}}})`.")
    error.problem, error.reasons = problem, reasons
    return error
