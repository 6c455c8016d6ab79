"""The manifest: a kernel's signature and target as plain data, and back. See docs/export.md.

Files outlive releases: every word that is stored is spelled out here, so that no renaming
elsewhere changes the format. A change of meaning needs a new FORMAT_VERSION.
"""

from __future__ import annotations

import enum
import inspect
import math
import re
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, assert_never

import numpy as np
import sympy

from shark_tk import lang
from shark_tk.errors import BadValueError, DeviceError, Location
from shark_tk.ir import dtypes, symbolic
from shark_tk.ir.dtypes import DType
from shark_tk.ir.symbolic import Dim
from shark_tk.jit.contexts import target_of
from shark_tk.lang.buffer_types import DTypeVar
from shark_tk.lang.signature import (
    BufferParameter,
    ConstParameter,
    Parameter,
    ScalarParameter,
    Signature,
    SymbolParameter,
)
from shark_tk.lang.symbols import Relation, show_dim
from shark_tk.runtime.devices.device import CPU, Device, devices_of, what_is_present
from shark_tk.targets import Target, cpu
from shark_tk.targets.cpu import CpuTarget
from shark_tk.targets.gpu import GpuTarget

_OPERATIONS: dict[str, Any] = {
    "+": sympy.Add,
    "*": sympy.Mul,
    "**": sympy.Pow,
    "//": symbolic.FloorDiv,
    "%": symbolic.FloorMod,
    "cdiv": symbolic.CeilDiv,
    "min": symbolic.Least,
    "max": symbolic.Greatest,
}
_COMPARISONS = {"==": "eq", "!=": "ne", "<": "lt", "<=": "le", ">": "gt", ">=": "ge"}
_BUFFERS: dict[str, Any] = {
    "InputBuffer": lang.InputBuffer,
    "OutputBuffer": lang.OutputBuffer,
    "KernelBuffer": lang.KernelBuffer,
    "TemporaryBuffer": lang.TemporaryBuffer,
}
_PASSING: dict[str, Any] = {
    "position": inspect.Parameter.POSITIONAL_ONLY,
    "either": inspect.Parameter.POSITIONAL_OR_KEYWORD,
    "keyword": inspect.Parameter.KEYWORD_ONLY,
}
_DTYPES = {x.name: x for x in dtypes.ALL}


def _word(table: dict[str, Any], meaning: Any) -> str:
    return next(word for word, other in table.items() if other == meaning)


def write_dim(dim: Dim) -> Any:
    dim = sympy.S(dim)
    if dim.is_Symbol:
        return dim.name
    if dim.is_Rational:
        return int(dim) if dim.is_Integer else ["/", int(dim.p), int(dim.q)]
    return [_word(_OPERATIONS, type(dim)), *map(write_dim, dim.args)]


def read_dim(data: Any) -> Dim:
    """The inverse of `write_dim`. No text reaches sympy, which would evaluate it."""
    match data:
        case int():
            return data
        case str():
            return symbolic.symbol(data)
        case ["/", int(numerator), int(denominator)]:
            return sympy.Rational(numerator, denominator)
    operation, *operands = data
    return symbolic.as_dim(_OPERATIONS[operation](*map(read_dim, operands)))


def write_relation(relation: Relation) -> list[Any]:
    relation.check_is_whole()
    return [_word(_COMPARISONS, relation.comparison), *map(write_dim, relation.sides)]


def read_relation(data: Any) -> Relation:
    comparison, left, right = data
    return Relation(_COMPARISONS[comparison], sympy.S(read_dim(left)), sympy.S(read_dim(right)))


def write_dtype(dtype: DType | DTypeVar) -> Any:
    return {"variable": dtype.name} if isinstance(dtype, DTypeVar) else dtype.name


def read_dtype(data: Any) -> DType | DTypeVar:
    return _DTYPES[data] if isinstance(data, str) else DTypeVar(data["variable"])


@dataclass(frozen=True)
class CompiledIn:
    """Stands for a Python object that was compiled in. Only a name can be stored."""

    name: str | None

    def __repr__(self) -> str:
        return self.name or "its default"


def write_value(value: Any) -> Any:
    """A default or a Const as data. Values that trace differently are written differently."""
    if isinstance(value, np.generic):
        value = value.item()
    if isinstance(value, enum.Enum):  # before the types that it may derive from
        return {"object": f"{type(value).__qualname__}.{value.name}"}
    if isinstance(value, float):
        return value if math.isfinite(value) else {"float": str(value)}
    if value is None or isinstance(value, int | str):
        return value
    if isinstance(value, tuple):
        return list(map(write_value, value))
    if isinstance(value, DType | DTypeVar):
        return {"dtype": write_dtype(value)}
    if isinstance(value, lang.Expr):
        return {"expression": write_dim(value._sympy_())}
    if isinstance(value, CompiledIn):
        return {"object": value.name}
    for public in lang.__all__:  # not by its module, which a later release may change
        if getattr(lang, public) is value:
            return {"object": f"tkl.{public}"}
    is_named = inspect.isfunction(value) or inspect.isclass(value)
    name = f"{value.__module__}.{value.__qualname__}" if is_named else "<"
    return {"object": None if "<" in name else name}  # a lambda's name does not tell it apart


def read_value(data: Any) -> Any:
    match data:
        case list():
            return tuple(map(read_value, data))
        case {"float": text}:
            return float(text)
        case {"dtype": dtype}:
            return read_dtype(dtype)
        case {"expression": dim}:
            return lang.Expr(read_dim(dim))
        case dict():
            return CompiledIn(data["object"])
    return data


def is_nameless(value: Any) -> bool:
    """Whether a file cannot say which value this is."""
    if isinstance(value, tuple):
        return any(map(is_nameless, value))
    return not isinstance(value, CompiledIn) and write_value(value) == {"object": None}


def write_variant(variables: Mapping[DTypeVar, DType], fixed: Mapping[str, Any]) -> dict[str, Any]:
    """The dtypes and Const arguments that select a variant."""
    return {
        "dtypes": {variable.name: dtype.name for variable, dtype in variables.items()},
        "fixed": {name: write_value(value) for name, value in fixed.items()},
    }


def write_parameter(parameter: Parameter) -> dict[str, Any]:
    declaration = parameter.declaration
    data: dict[str, Any] = {"name": parameter.name, "passed_by": _word(_PASSING, declaration.kind)}
    match parameter:
        case BufferParameter():
            data["type"] = _word(_BUFFERS, parameter.type.__base__)
            data["shape"] = list(map(write_dim, parameter.dims))
            data |= {"dtype": write_dtype(parameter.dtype), "optional": parameter.is_optional}
            data |= {"batch_dims": True} if parameter.is_batched else {}
        case ScalarParameter():
            data |= {"type": "scalar", "dtype": write_dtype(parameter.dtype)}
        case SymbolParameter():
            data |= {"type": "symbol", "symbol": parameter.symbol.name}
        case ConstParameter():
            data["type"] = "Const"
        case _:
            assert_never(parameter)
    if declaration.default is not declaration.empty:
        if data["type"] != "Const" and is_nameless(declaration.default):
            raise BadValueError(
                f"the default of `{parameter.name}` is a {type(declaration.default).__name__}, "
                "which an exported file cannot hold. Pass it as an argument instead."
            )
        data["default"] = write_value(declaration.default)
    return data


def read_parameter(data: Any) -> Parameter:
    default = read_value(data["default"]) if "default" in data else inspect.Parameter.empty
    declaration = inspect.Parameter(data["name"], _PASSING[data["passed_by"]], default=default)
    match data["type"]:
        case "scalar":
            return ScalarParameter(declaration, read_dtype(data["dtype"]))
        case "symbol":
            return SymbolParameter(declaration, symbolic.symbol(data["symbol"]))
        case "Const":
            return ConstParameter(declaration)
    dims = (...,) * bool(data.get("batch_dims")) + _read_shape(data["shape"])
    buffer = _BUFFERS[data["type"]][(*dims, read_dtype(data["dtype"]))]
    return BufferParameter(declaration.replace(annotation=buffer), buffer, data["optional"])


def _read_shape(data: Any) -> tuple[Any, ...]:
    return tuple(show_dim(read_dim(dim)) for dim in data)


def write_signature(signature: Signature, constants: dict[symbolic.Symbol, int]) -> Any:
    return {
        "name": signature.name,
        "returns_outputs": signature.is_functional,
        "parameters": list(map(write_parameter, signature.parameters)),
        "grid": list(map(write_dim, signature.grid_dims)),
        "constants": {sym.name: constants[sym] for sym in symbolic.by_name(constants)},
        "requires": list(map(write_relation, signature.requires)),
    }


def read_signature(data: Any, location: Location) -> Signature:
    return Signature(
        data["name"],
        tuple(map(read_parameter, data["parameters"])),
        lang.Grid[_read_shape(data["grid"])],
        {symbolic.symbol(name): int(value) for name, value in data["constants"].items()},
        tuple(map(read_relation, data["requires"])),
        is_functional=bool(data["returns_outputs"]),
        location=location,
    )


def portable(target: Target) -> Target:
    """For the host, the widest named CPU target that it runs, whose needs are known exactly.

    Among those it is the one that most machines run.
    """
    levels = [x for x in cpu.NAMED.values() if x.runs_here()]
    widest = max(levels, key=lambda x: (x.vector_bytes, -len(x.needs)), default=target)
    return widest if target == cpu.host() else target


def write_target(target: Target) -> dict[str, Any]:
    if isinstance(target, CpuTarget):
        present = [name for name, has in cpu.host_features().items() if has]
        return {"name": target.name, "features": sorted(target.needs or present)}
    assert isinstance(target, GpuTarget)
    return {
        "name": target.name,
        "features": sorted(target.features),
        "subgroup_size": target.subgroup_size,
        "threads": target.max_threads,
        "shared_bytes": target.shared_bytes,
    }


class DeviceRequirements:
    """What a file needs of the device that runs it, from the data of `write_target`."""

    def __init__(self, data: Any) -> None:
        self.name, self._features = str(data["name"]), list(data["features"])
        self._kind, _, self._architecture = self.name.partition("+")[0].partition(":")
        if self._kind != "cpu":
            self._subgroup_size, self._threads = int(data["subgroup_size"]), int(data["threads"])
            self._shared_bytes = int(data["shared_bytes"])

    def first_device(self, origin: str) -> Device:
        reasons = []
        for device in [CPU] if self._kind == "cpu" else devices_of(self._kind):
            if not (shortfall := self.shortfall(target_of(device))):
                return device
            reasons.append(f"{'this machine' if device is CPU else device} {shortfall}")
        if not reasons:
            raise DeviceError(
                f"{origin} is for {self.name}, but there is no such device. {what_is_present()}"
            )
        raise DeviceError(
            f"{origin} is for {self.name}, but {' and '.join(reasons)}. Export it for this machine."
        )

    def shortfall(self, target: Target) -> str | None:
        """Why a device with this target cannot run the file, as the end of a sentence."""
        if self._kind != target.kind:
            return f"runs code for {target.kind}"
        if isinstance(target, CpuTarget):
            lacking = [x for x in self._features if not cpu.host_features().get(x)]
            return f"lacks the CPU features {', '.join(lacking)}" if lacking else None
        assert isinstance(target, GpuTarget)
        wanted, actual = self._architecture, target.architecture
        is_older = target.runs_older_architectures and _number(wanted) <= _number(actual)
        if wanted != actual and not is_older:
            return f"is {actual}"
        if lacking := [x for x in self._features if x not in target.features]:
            return f"lacks the features {', '.join(lacking)}"
        if self._subgroup_size not in (1, target.subgroup_size):
            return f"has subgroups of {target.subgroup_size}, not {self._subgroup_size}"
        if self._threads > target.max_threads:
            return f"allows {target.max_threads} threads in a workgroup, not {self._threads}"
        if self._shared_bytes > target.shared_bytes:
            return f"has {target.shared_bytes} bytes of shared memory, not {self._shared_bytes}"
        return None


def _number(architecture: str) -> int:
    return int(re.sub(r"\D", "", architecture))
