"""Each object as the name of a form and its parts, and back.

A kernel goes by name where another process can import it, and else by value. No trace or machine
code goes along, so each process compiles for its own CPU. Pickles outlive releases: a form keeps
its name and its parts, whatever becomes of the classes behind it.
"""

from __future__ import annotations

import functools
import importlib
import io
import operator
import pickle
import sys
from collections.abc import Callable, Mapping
from types import CodeType, FunctionType, ModuleType, UnionType
from typing import Any, NamedTuple

import cloudpickle

from shark_tk import lang
from shark_tk.export import manifest
from shark_tk.export.loading import LoadedLauncher, StoredDefinition
from shark_tk.gen.kernels import Kernel, LoadedKernel, TunedKernel, launcher_of
from shark_tk.gen.pickling import code, old_names
from shark_tk.gen.vjp import VjpKernel, arguments_of, vjp
from shark_tk.ir.symbolic import Symbol, symbol
from shark_tk.jit.autotuning import TunedLauncher, Tuning
from shark_tk.jit.definition import Definition
from shark_tk.jit.launcher import Formula, Launcher
from shark_tk.lang.buffer_types import BufferType, ShapedType, dims_as_written
from shark_tk.lang.debugger import DEBUG
from shark_tk.lang.signature import (
    BufferParameter,
    ConstParameter,
    Parameter,
    ScalarParameter,
    Signature,
    SymbolParameter,
    definition_of,
)
from shark_tk.lang.symbols import Relation, as_dim
from shark_tk.runtime.arrays import device_arrays
from shark_tk.runtime.devices.device import Device

Form = tuple[Any, ...]  # its name, and then its parts

_PUBLIC_PACKAGES = "shark_tk.lang", "shark_tk.kernels", "shark_tk.gen", "shark_tk"
_REMEMBERED_KERNELS = 256


# Writing.


class FormWriter(NamedTuple):
    """Reduces each object to a call `restore(version, *form)`."""

    restore: Callable[..., Any]
    version: int

    def reduce(self, value: Any) -> tuple[Any, ...]:
        """The reduction of an object that a user can hold."""
        if not isinstance(value, Kernel):
            return self.call(_form_of(value))
        definition = launcher_of(value).definition
        if not isinstance(value, VjpKernel) and _importable(definition) is value:
            return self.call(("named", *_name_of(definition)))
        stream = io.BytesIO()  # a pickle inside the pickle, so that plain `pickle` takes it too
        _ByValuePickler(stream, self).dump(value)
        return self.call(("pickled", stream.getvalue()))

    def call(self, form: Form) -> tuple[Any, ...]:
        return self.restore, (self.version, *form)


class _ByValuePickler(cloudpickle.Pickler):  # type: ignore[misc]
    def __init__(self, stream: io.BytesIO, writer: FormWriter) -> None:
        super().__init__(stream)
        self._writer = writer

    def reducer_override(self, value: Any) -> Any:
        if isinstance(value, Kernel):
            return self._reduce_kernel(value)
        if isinstance(value, ShapedType):
            return self._writer.reduce(value)  # cloudpickle would copy the class
        if isinstance(value, UnionType):  # Python 3.14 writes what earlier ones cannot read
            return functools.reduce, (operator.or_, value.__args__)
        if form := _form_of_part(value):
            return self._writer.call(form)
        return super().reducer_override(value)

    def _reduce_kernel(self, kernel: Kernel) -> tuple[Any, ...]:
        launcher = launcher_of(kernel)
        definition = launcher.definition
        form: Form
        if isinstance(kernel, VjpKernel):
            form = "vjp", *arguments_of(kernel)
        elif _importable(definition) is kernel:
            return self._writer.reduce(kernel)
        elif isinstance(definition, StoredDefinition):
            form = "exported kernel", definition.content, definition.origin
        else:
            layers = [(on, _by_name(values)) for on, values in launcher.bound]
            tuning = launcher.tuning if isinstance(launcher, TunedLauncher) else None
            form = "kernel", definition, layers, tuning
        # The backward follows the kernel as its state, because it may call the kernel.
        formula = launcher.backward.formula()
        state = formula and (formula.function, formula.keeps_outputs)
        set_state = functools.partial(self._writer.restore, self._writer.version, "backward")
        return *self._writer.call(form), state, None, None, set_state


def _form_of(value: Any) -> Form:
    match value:
        case lang.Expr():
            return "expression", manifest.write_dim(as_dim(value))
        case Relation():
            return "relation", manifest.write_relation(value)
        case lang.DTypeVar():
            return "dtype variable", value.name
        case ShapedType() if value.declared is not None:
            dtype = [value.dtype] if isinstance(value, BufferType) else []
            return "subscripted", value.__base__, (*dims_as_written(value), *dtype)
        case Device():
            return "device", str(value)
        case device_arrays.Array():
            return "array", value.numpy(), value.device
    # An old pickle made a second object of a class that otherwise has one.
    twins = (x for x in (lang.s_, DEBUG) if type(x) is type(value))
    if name := _public_name(next(twins, value)):
        return "named", *name
    raise TypeError(f"cannot pickle {value!r}")


def _form_of_part(value: Any) -> Form | None:
    """The form of an object that is found only inside a kernel."""
    match value:
        case Definition() if value.generic is not value:
            return "definition with dtypes", value.generic, dict(value.signature.dtypes)
        case Definition():
            kernel, signature = _importable(value), value.signature
            if kernel and launcher_of(kernel).definition is value:
                return "definition of", kernel
            # The parameters go too, since an annotation that is text may name what others lack.
            declared = signature.grid, _by_name(signature.constants), signature.requires
            rest = signature.is_functional, signature.parameters
            return "definition", value.function, *declared, *rest
        case BufferParameter():
            return "parameter", value.declaration, value.type, value.is_optional, None, None
        case ScalarParameter():
            return "parameter", value.declaration, None, False, value.dtype, None
        case SymbolParameter():
            return "parameter", value.declaration, None, False, None, value.symbol.name
        case ConstParameter():
            return "parameter", value.declaration, None, False, None, None
        case Tuning():  # another process has its own machine to tune for, and its own executor
            key = None if value.key is None else list(map(manifest.write_dim, value.key))
            return "tuning", list(map(_by_name, value.configs)), key, value.budget
        case CodeType():
            return "code", sys.version_info[:2], code.fields_of(value), code.excerpt_of(value)
        case FunctionType() | type() if name := _public_name(value):
            return "named", *name
    return None


def _public_name(value: Any) -> tuple[str, str] | None:
    for package in _PUBLIC_PACKAGES:
        names = vars(sys.modules[package]) if package in sys.modules else {}
        for name in names.get("__all__", ()):
            if names[name] is value:
                return package, name
    return None


def _name_of(definition: Definition) -> tuple[str, str]:
    function = definition.require_function("be pickled. Export it instead")
    return function.__module__, function.__qualname__


def _importable(definition: Definition) -> Kernel | None:
    """The kernel that another process would find under the name of this function."""
    module, name = _name_of(definition)
    if module not in sys.modules or module in ("__main__", "__mp_main__"):
        return None
    copied = cloudpickle.list_registry_pickle_by_value()
    if any(f"{module}.".startswith(f"{package}.") for package in copied):
        return None
    found: Any = sys.modules[module]
    for part in name.split("."):
        found = getattr(found, part, None)
    # A module that was made by hand, or loaded from a path, is in `sys.modules` too.
    package = module.partition(".")[0]
    finders = [x for x in sys.meta_path if hasattr(x, "find_spec")]
    is_found = isinstance(found, Kernel) and any(x.find_spec(package, None) for x in finders)
    return found if is_found else None


def _by_name(constants: Mapping[Symbol, int]) -> dict[str, int]:
    return {sym.name: value for sym, value in constants.items()}


# Reading.


def imported(module: str, name: str) -> Any:
    __import__(module)
    return functools.reduce(getattr, name.split("."), sys.modules[module])


@functools.lru_cache(maxsize=_REMEMBERED_KERNELS)
def _unpickled(unpickler: type[pickle.Unpickler], payload: bytes) -> Any:
    """A worker gets the kernel again with every task, and should trace it only once."""
    return unpickler(io.BytesIO(payload)).load()


class _Unpickler(pickle.Unpickler):
    def find_class(self, module: str, name: str) -> Any:
        if module.startswith("cloudpickle") and name == "subimport":
            return _module
        return super().find_class(module, name)


def _module(name: str) -> ModuleType:
    """Imports a submodule that cloudpickle listed, or stands in for one of ours that is gone.

    cloudpickle lists `shark_tk.lang.random` for any function that uses `tkl` and `np.random`.
    """
    try:
        return importlib.import_module(name)
    except ModuleNotFoundError:
        if name.startswith("shark_tk."):
            return ModuleType(name)
        raise


def _by_symbol(constants: Mapping[str, int]) -> dict[Symbol, int]:
    return {symbol(str(name)): value for name, value in constants.items()}


def _kernel(definition: Definition, layers: Any, tuning: Tuning | None) -> Kernel:
    bound = tuple((on, _by_symbol(values)) for on, values in layers)
    if isinstance(definition, StoredDefinition):
        return LoadedKernel(LoadedLauncher(definition))
    if tuning is None:
        return Kernel(Launcher(definition, bound))
    return TunedKernel(TunedLauncher(definition, bound, tuning))


def _set_backward(kernel: Kernel, state: Any) -> None:
    launcher_of(kernel).backward.own = Formula(*state)


def _definition(function: Any, grid: Any, constants: Any, *rest: Any) -> Definition:
    requires, is_functional, parameters = rest
    declared = parameters, grid, _by_symbol(constants), requires, is_functional
    signature = Signature(function.__name__, *declared, definition_of(function))
    return Definition.of_function(signature, function)


def _parameter(
    declaration: Any, buffer: Any, is_optional: bool, scalar: Any, name: str | None
) -> Parameter:
    if buffer is not None:
        return BufferParameter(declaration, buffer, is_optional)
    if scalar is not None:
        return ScalarParameter(declaration, scalar)
    if name is not None:
        return SymbolParameter(declaration, symbol(str(name)))
    return ConstParameter(declaration)


def _tuning(configs: Any, key: Any, budget: float) -> Tuning:
    dims = None if key is None else list(map(manifest.read_dim, key))
    return Tuning(list(map(_by_symbol, configs)), dims, budget)


RESTORERS: dict[str, Callable[..., Any]] = {
    "array": device_arrays.copied,
    "backward": _set_backward,
    "code": code.restore_code,
    "definition": _definition,
    "definition of": lambda kernel: launcher_of(kernel).definition,
    "definition with dtypes": Definition.with_dtypes,
    "device": Device,
    "dtype variable": lang.DTypeVar,
    "exported kernel": lambda *file: _kernel(StoredDefinition(*file), (), None),
    "expression": lambda dim: lang.Expr(manifest.read_dim(dim)),
    "kernel": _kernel,
    "named": imported,
    "parameter": _parameter,
    "pickled": functools.partial(_unpickled, _Unpickler),
    "relation": manifest.read_relation,
    "subscripted": lambda base, items: base[items],
    "tuning": _tuning,
    "vjp": vjp,
}


# Release 0.1 pickled a kernel's parts as instances of its own classes. These stand in for the
# classes that have changed shape since. They are named only in the pickle inside a pickle.


class OldRecord:
    """A parameter, or the constants from `bind`. `pickle` gives it the attributes read below."""


def _old_definition(*parts: Any) -> Definition:
    parameters = [
        _parameter(x.declaration, x.buffer, x.is_optional, x.scalar, x.symbol) for x in parts[-1]
    ]
    return _definition(*parts[:-1], parameters)


def _old_kernel(definition: Definition, bound: Any, tuning: Tuning | None = None) -> Kernel:
    return _kernel(definition, bound.layers, tuning)


def _old_getattr(owner: Any, name: str, *default: Any) -> Any:
    if isinstance(owner, Kernel) and name == "_definition":
        return launcher_of(owner).definition
    return getattr(owner, name, *default)


_RESHAPED: dict[tuple[str, str], Any] = {
    ("builtins", "getattr"): _old_getattr,
    ("shark_tk.gen.definition", "Definition"): _old_definition,
    ("shark_tk.gen.export.loading", "LoadedKernel"): _old_kernel,
    ("shark_tk.gen.kernels", "Kernel"): _old_kernel,
    ("shark_tk.gen.tuning", "TunedKernel"): _old_kernel,
    ("shark_tk.lang.signature", "Parameter"): OldRecord,
}


class OldUnpickler(_Unpickler):
    def find_class(self, module: str, name: str) -> Any:
        if (module, name) in _RESHAPED:
            return _RESHAPED[module, name]
        if (module, name) in old_names.OLD_NAMES:
            return old_names.find(module, name)
        return super().find_class(module, name)


old_unpickled = functools.partial(_unpickled, OldUnpickler)
