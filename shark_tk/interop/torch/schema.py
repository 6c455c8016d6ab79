"""A kernel's arguments in the types that an operator's schema has, and back.

An operator takes the kernel's arguments in order, each `Const` as JSON. Then come the launch
context's constants, and for each scalar a tensor of rank 0 that can stand in for it.

The constants can size an output or change a gradient. So they go into a graph, as text such as
"BM=64 BN=32", and a backward gets those of its forward. The rest of the context is read as each
launch runs.

`torch.compile` traces `are_tensors` and `encode`, so they keep to plain Python.
"""

from __future__ import annotations

import contextlib
import dataclasses
import functools
import json
import re
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import numpy as np
import torch

from shark_tk.errors import BadTypeError, BadValueError
from shark_tk.interop.torch.naming import Names, object_name
from shark_tk.interop.torch.private import VERSION, require_operators
from shark_tk.ir import dtypes
from shark_tk.ir.core import BufferRole
from shark_tk.ir.symbolic import Symbol, symbol
from shark_tk.jit import contexts
from shark_tk.jit.arguments import ConstKey
from shark_tk.lang.signature import (
    BufferParameter,
    ConstParameter,
    Parameter,
    ScalarParameter,
    Signature,
    SymbolParameter,
)
from shark_tk.lang.state.guards import fingerprint
from shark_tk.lang.state.reachability import is_stateless
from shark_tk.lang.symbols import as_symbol_value
from shark_tk.runtime.devices.device import placement

require_operators()  # every module that defines or calls an operator imports this one

_PLAIN_NAME = re.compile(r"(?!(self|Ellipsis|NoneType)$)[A-Za-z]\w*", re.ASCII)
_SIGNED_SCALARS = VERSION < (2, 9)  # a Scalar of PyTorch 2.8 holds no more than an i64
_SCHEMA_TYPES = {ScalarParameter: "Scalar", SymbolParameter: "SymInt", ConstParameter: "str"}
_UNCHANGED = contextlib.nullcontext()
_OBJECTS: Names[ConstKey] = Names()  # the Const arguments that JSON cannot spell


def schema_text(signature: Signature) -> str:
    """Saved programs depend on this text, and operators' names digest it. It must not change."""
    declared, stand_ins = [], []
    for position, parameter in enumerate(signature.passed):
        name = parameter.name if _PLAIN_NAME.fullmatch(parameter.name) else f"_{position}"
        declared.append(f"{_schema_type(parameter, position)} {name}")
        if isinstance(parameter, ScalarParameter):
            stand_ins.append(f"Tensor? _{name}_tensor=None")
    results = ", ".join("Tensor" for _ in signature.returned)
    listed = ", ".join([*declared, 'str _constants=""', *stand_ins])
    return f"({listed}) -> ({results})"


def _schema_type(parameter: Parameter, position: int) -> str:
    if isinstance(parameter, BufferParameter):
        written = "" if parameter.role is BufferRole.INPUT else f"(a{position}!)"
        return f"Tensor{written}{'?' * parameter.is_optional}"
    return _SCHEMA_TYPES[type(parameter)]


def are_tensors(signature: Signature, values: Sequence[Any]) -> bool:
    """Whether there are arrays, and all of them are tensors."""
    found = False
    for parameter, value in zip(signature.passed, values, strict=True):
        if isinstance(parameter, BufferParameter) and not (value is None and parameter.is_optional):
            if not isinstance(value, torch.Tensor):
                return False
            found = True
    return found


def encode(
    signature: Signature, values: Sequence[Any], spell: Callable[[str, Any], str]
) -> tuple[Any, ...]:
    encoded, stand_ins = [], []
    for parameter, value in zip(signature.passed, values, strict=True):
        if isinstance(parameter, ScalarParameter):
            if _SIGNED_SCALARS and parameter.dtype is dtypes.u64 and _is_over_i64(value):
                value = torch.tensor(int(value), dtype=torch.uint64)
            is_tensor = isinstance(value, torch.Tensor)
            stand_ins.append(value if is_tensor else None)
            value = 0 if is_tensor else _number(parameter.name, value)
        elif isinstance(parameter, SymbolParameter):
            if isinstance(value, bool) or not isinstance(value, (int, torch.SymInt)):
                value = as_symbol_value(f"`{parameter.name}`", value)
        elif isinstance(parameter, ConstParameter):
            value = spell(parameter.name, value)
        encoded.append(value)
    return *encoded, _spell_constants(), *stand_ins


def _is_over_i64(value: Any) -> bool:
    return isinstance(value, (int, np.integer)) and 2**63 <= int(value) < 2**64


def _number(name: str, value: Any) -> Any:
    if isinstance(value, (int, float, torch.SymInt, torch.SymFloat, torch.SymBool)):
        return value
    if getattr(value, "ndim", None) == 0:
        return value.item()
    raise BadTypeError(f"`{name}` is a scalar, so it takes a number, but got {value!r}")


class Decoder:
    """The inverse of `encode`."""

    def __init__(self, signature: Signature) -> None:
        passed = signature.passed
        scalars = [n for n, x in enumerate(passed) if isinstance(x, ScalarParameter)]
        self.count = len(passed)
        # For each scalar's position, that of the tensor that can stand in for it.
        self.stand_ins = {position: self.count + 1 + n for n, position in enumerate(scalars)}
        self._consts = [n for n, x in enumerate(passed) if isinstance(x, ConstParameter)]

    def decode(self, encoded: Sequence[Any]) -> tuple[list[Any], str]:
        """The kernel's arguments, and the constants. PyTorch leaves out trailing defaults."""
        values = list(encoded[: self.count])
        for position in self._consts:
            values[position] = read_const(values[position])
        for position, stand_in in self.stand_ins.items():
            if stand_in < len(encoded) and encoded[stand_in] is not None:
                values[position] = encoded[stand_in]
        return values, encoded[self.count] if len(encoded) > self.count else ""


def spell_const(name: str, value: Any, *, is_kept: bool = False) -> str:
    """A Const as JSON. With `is_kept`, a graph may pass it again after the object has changed."""
    if type(value) is tuple:
        return spell_tuple([spell_const(name, item, is_kept=is_kept) for item in value])
    if value is None or type(value) in (bool, int, float, str):
        return json.dumps(value)
    key = ConstKey.of(name, value)
    describe = functools.partial(object_name, value)
    label = _OBJECTS.name(key, describe)
    # An equal object that came first stands in for this one, but only while the two are alike.
    first = _OBJECTS.named[label].value
    if (
        first is not value
        and _may_change(value)
        and (is_kept or fingerprint(first) != key.fingerprint)
    ):
        label = _OBJECTS.name(key._replace(fingerprint=id(value)), describe)
    return json.dumps({"object": label})


def _may_change(value: Any) -> bool:
    """Whether two objects that are equal now could come to differ."""
    cls: Any = type(value)
    if isinstance(value, tuple | frozenset):
        return any(map(_may_change, value))
    if dataclasses.is_dataclass(cls) and cls.__dataclass_params__.frozen:  # type: ignore[union-attr]
        return any(_may_change(getattr(value, x.name, None)) for x in dataclasses.fields(cls))
    return not (is_stateless(value) or cls.__eq__ is object.__eq__)


def spell_tuple(items: list[str]) -> str:
    return "[" + ", ".join(items) + "]"


@functools.lru_cache(maxsize=1024)
def read_const(text: str) -> Any:
    try:
        return _from_json(json.loads(text))
    except (ValueError, KeyError, TypeError):
        raise BadValueError(
            f"the tkl.Const argument {text} is neither JSON, nor an object that this process has "
            "passed to an operator. `kernel.torch_op(...)` passes one."
        ) from None


def _from_json(value: Any) -> Any:
    if isinstance(value, list):
        return tuple(map(_from_json, value))
    return _OBJECTS.named[value["object"]].value if isinstance(value, dict) else value


class _Current:
    # `torch.compile` cannot trace a ContextVar, but it reads and guards a property written in C.
    # The getter is passed the instance, which it returns when no context was ever entered.
    entered: Any = property(contexts.entered.get)


_CURRENT = _Current()


def _spell_constants() -> str:
    entered = _CURRENT.entered
    return "" if entered is _CURRENT else entered.spelled


def read_constants(text: str) -> dict[Symbol, int]:
    pairs = [item.partition("=") for item in text.split()]
    if not all(name.isidentifier() and value.isdecimal() for name, _, value in pairs):
        raise BadValueError(f'constants are written as "BM=64 BN=32", but got {text!r}')
    return {symbol(name): int(value) for name, _, value in pairs}


def with_settings(
    text: str, tensor_cores: bool | None = None
) -> contextlib.AbstractContextManager[None]:
    """Launches inside it get these settings, and are complete on return, as PyTorch expects."""
    is_new = tensor_cores is not None or (text and text != contexts.entered.get().spelled)
    return _changed_context(text, tensor_cores) if is_new or placement.get().stream else _UNCHANGED


@contextlib.contextmanager
def _changed_context(text: str, tensor_cores: bool | None) -> Iterator[None]:
    with contextlib.ExitStack() as stack:
        entered, placed = contexts.entered.get(), placement.get()
        if text and text != entered.spelled:
            entered = entered.with_constants(read_constants(text))
        if tensor_cores not in (None, entered.tensor_cores):
            entered = entered.with_tensor_cores(tensor_cores)
        stack.callback(contexts.entered.reset, contexts.entered.set(entered))
        if placed.stream:
            placed.stream.sync()
            stack.callback(placement.reset, placement.set(placed._replace(stream=None)))
        yield
