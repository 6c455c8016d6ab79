"""Names that never collide, and that another process running the same source arrives at too.

PyTorch's caches and exported programs know an operator by its name alone. So every release must
give a user's kernel the name that release 0.1 gave it, and each word that goes into a digest is
spelled out here, where no edit or renaming elsewhere reaches it.
"""

from __future__ import annotations

import enum
import functools
import hashlib
import itertools
import re
import sys
import threading
from collections.abc import Callable, Hashable, Iterator, Mapping
from importlib import resources
from types import CodeType, FunctionType
from typing import Any, Generic, TypeVar

from shark_tk import lang
from shark_tk.ir import symbolic
from shark_tk.ir.core import BufferRole
from shark_tk.jit.launcher import Launcher
from shark_tk.lang.debugger import DEBUG
from shark_tk.lang.signature import BufferParameter, Parameter, ScalarParameter, SymbolParameter
from shark_tk.lang.symbols import Relation, as_dim

Key = TypeVar("Key", bound=Hashable)
_MAX_DEPTH = 6
_PUBLIC_PACKAGES = "shark_tk", "shark_tk.gen", "shark_tk.lang", "shark_tk.kernels"
_LITERALS = type(None), bool, int, float, complex, str, bytes, enum.Enum
_BUFFERS = {
    BufferRole.INPUT: "InputBuffer",
    BufferRole.OUTPUT: "OutputBuffer",
    BufferRole.IN_PLACE: "KernelBuffer",
    BufferRole.TEMPORARY: "TemporaryBuffer",
}
# The internal classes of objects that users hold. The classes of kernels keep their own names.
_TYPE_NAMES: dict[type, str] = {
    Relation: "Relation",
    type(lang.InputBuffer): "BufferType",
    type(lang.Grid): "GridType",
    type(lang.sym): "_Symbols",
    type(lang.s_): "_Subscripts",
    type(DEBUG): "_Debug",
}


class Names(Generic[Key]):
    """Gives each key a name of its own, for the life of the process."""

    def __init__(self) -> None:
        self.named: dict[str, Key] = {}
        self._names: dict[Key, str] = {}
        self._lock = threading.Lock()

    def name(self, key: Key, describe: Callable[[], str]) -> str:
        """`describe` gives the name that the key asks for. Keys that share one are numbered."""
        if key not in self._names:
            stem = describe()
            with self._lock:
                choices = itertools.chain([stem], (f"{stem}_{n}" for n in itertools.count(2)))
                name = next(x for x in choices if self.named.setdefault(x, key) == key)
                self._names[key] = name
        return self._names[key]


def operator_name(launcher: Launcher, schema: str) -> str:
    """The name digests all that decides the outputs' shapes, since cached graphs build those in."""
    if launcher.operator_name:
        return launcher.operator_name
    signature, formula = launcher.signature, launcher.backward.formula()
    types = ", ".join(map(_spell_parameter, signature.parameters))
    grid = _spell_dims(signature.grid_dims)
    declared = f"[{schema!r}, [{types}], Grid[{grid}], {spell_bindings(launcher)!r}]"
    defaults = " ".join(map(_spell_constants, [signature.constants, *launcher.configs]))
    defaults += "".join(sorted(f" {x}={dtype.name}" for x, dtype in signature.dtypes.items()))
    functions = launcher.definition.traced_function, formula and formula.function
    return _digest_name(launcher.name, declared, defaults, *functions)


def spell_bindings(launcher: Launcher) -> tuple[tuple[str | None, str], ...]:
    return tuple((on, _spell_constants(values)) for on, values in launcher.bound)


def object_name(value: Any) -> str:
    """The name of a Const argument."""
    return _digest_name(str(getattr(value, "__name__", _type_name(value))), value)


def _spell_constants(values: Mapping[symbolic.Symbol, int]) -> str:
    return repr(sorted((sym.name, value) for sym, value in values.items()))


def _spell_parameter(parameter: Parameter) -> str:
    buffer = scalar = symbol = None
    if isinstance(parameter, BufferParameter):
        dims = "..., " * parameter.is_batched + _spell_dims(parameter.dims)
        buffer = f"{_BUFFERS[parameter.role]}[{dims}].of({parameter.dtype.name})"
    elif isinstance(parameter, ScalarParameter):
        scalar = parameter.dtype.name
    elif isinstance(parameter, SymbolParameter):
        symbol = parameter.symbol.name
    return f"({parameter.name!r}, {buffer}, {scalar}, {symbol})"


def _spell_dims(dims: symbolic.Shape) -> str:
    return ", ".join(map(symbolic.show, dims))


def _digest_name(label: str, *values: Any) -> str:
    """The label, and a digest of the values that leaves out addresses, files and line numbers."""
    text = "\0".join(_parts(values, _MAX_DEPTH, _stand_ins()))
    stem = re.sub("[^A-Za-z0-9_]", "", label).strip("_0123456789") or "kernel"
    return f"{stem}_{hashlib.sha256(text.encode(errors='replace')).hexdigest()[:12]}"


def _type_name(value: Any) -> str:
    return _TYPE_NAMES.get(type(value), type(value).__name__)


def _parts(value: Any, depth: int, stand_ins: Mapping[int, FunctionType | str]) -> Iterator[str]:
    value = stand_ins.get(id(value), value)
    yield _type_name(value)
    if isinstance(value, _LITERALS):
        yield repr(value)
    elif isinstance(value, lang.DType):
        yield value.name
    elif isinstance(value, lang.Expr):
        yield symbolic.show(as_dim(value))
    elif isinstance(value, CodeType):
        yield from (value.co_code.hex(), *value.co_names)
    if depth:
        for item in _contents(value):
            yield from _parts(item, depth - 1, stand_ins)


def _contents(value: Any) -> Iterator[Any]:
    if isinstance(value, tuple):
        yield from value
    elif isinstance(value, CodeType):
        yield from value.co_consts
    elif isinstance(value, FunctionType):
        yield from (value.__code__, value.__defaults__)
        for cell in value.__closure__ or ():
            try:
                yield cell.cell_contents
            except ValueError:  # not assigned yet
                yield None


def _stand_ins() -> dict[int, FunctionType | str]:
    """What is digested for each of our public functions, by id, so that an edit changes no name.

    That is the function as release 0.1 had it, or the name of a later one.
    """
    packages = [sys.modules[x] for x in _PUBLIC_PACKAGES if x in sys.modules]
    public = (vars(x).get(name) for x in packages for name in getattr(x, "__all__", ()))
    names = {id(x): f"shark_tk {x.__name__}" for x in public if isinstance(x, FunctionType)}
    return names | {
        id(getattr(sys.modules[package], name)): function
        for (package, name), function in _released_functions().items()
        if hasattr(sys.modules.get(package), name)
    }


@functools.cache
def _released_functions() -> dict[tuple[str, str], FunctionType]:
    text = resources.files(__package__).joinpath("released_functions.txt").read_text("utf-8")
    functions: dict[tuple[str, str], FunctionType] = {}
    for part in text.split("\n## ")[1:]:
        package, _, source = part.partition("\n")
        names: dict[str, Any] = {}
        exec(source, names)
        functions |= {(package, n): x for n, x in names.items() if isinstance(x, FunctionType)}
    return functions
