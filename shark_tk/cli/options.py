"""The options that commands share, and what they say of a kernel and its arguments."""

from __future__ import annotations

import argparse
import ast
import contextlib
import io
import re
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np

from shark_tk import lang, targets
from shark_tk.cli.loader import find_kernel
from shark_tk.errors import BadValueError
from shark_tk.export import exporting, variants
from shark_tk.export.files import read_file
from shark_tk.gen.kernels import Kernel, launcher_of
from shark_tk.ir import dtypes, symbolic
from shark_tk.ir.core import BufferRole
from shark_tk.ir.dtypes import Array, DType
from shark_tk.ir.symbolic import Symbol
from shark_tk.jit.builds import Build
from shark_tk.jit.launcher import Launcher
from shark_tk.jit.strides import broadcast_batch
from shark_tk.lang import signature
from shark_tk.lang.buffer_types import DTypeVar
from shark_tk.lang.indexing import context_with
from shark_tk.lang.symbols import Expr, as_symbol_value
from shark_tk.targets import Target

_SHAPE = re.compile(r"((?:[0-9]+(?:[x,][0-9]+)*)?)(?:(?:^|x)([a-z]\w*))?")


def add_command(
    commands: Any, name: str, run: Callable[[argparse.Namespace], str], help: str
) -> Any:
    """`run` takes the parsed options, and returns what to print."""
    parser = commands.add_parser(name, help=help, description=f"{help[0].upper()}{help[1:]}.")
    parser.set_defaults(command=run)
    return parser


def add_kernel_command(commands: Any, *description: Any) -> Any:
    """Like `add_command`, with the options that `KernelOptions` reads."""
    parser = add_command(commands, *description)
    parser.add_argument("kernel", metavar="FILE.py:KERNEL")
    parser.add_argument("--target", help=f"one of {', '.join(targets.NAMES)}. Default: cpu.")
    for flag, name, form, help in (
        ("-D", "defines", "NAME=VALUE", "a constant, DTypeVar, scalar or Const: BM=64, T=f16"),
        ("--shape", "shapes", "NAME=DIMS", "an array's shape: x=128x64, or x=128x64xf16"),
        ("--input", "inputs", "NAME=FILE", "an array's contents, from a .npy file"),
    ):
        parser.add_argument(
            flag, dest=name, metavar=form, help=help, type=_pair, action="append", default=[]
        )
    return parser


def add_json_flag(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--json", action="store_true", help="print JSON")


def _pair(text: str) -> tuple[str, str]:
    name, equals, value = text.partition("=")
    if not equals or not name.isidentifier():
        raise argparse.ArgumentTypeError(f"expected NAME=VALUE, but got {text!r}")
    return name, value


class KernelOptions:
    """A kernel, with all that the command line says about it."""

    def __init__(self, options: argparse.Namespace, target: Target) -> None:
        unbound, self.target = find_kernel(options.kernel), target
        self.signature, self.name = launcher_of(unbound).signature, unbound.__name__
        self.arrays: dict[str, Array] = {}  # from --input
        self.scalars: dict[str, Any] = {}
        self._parameters = {x.name: x for x in self.signature.parameters}
        self._buffers = {x.name: x for x in self.signature.buffers}
        self._variables = {x.name: x for x in signature.dtype_variables(self.signature.parameters)}
        self._wanted: dict[Any, Any] = {}
        self._from_arrays: set[DTypeVar] = set()
        self._shapes: dict[str, tuple[int, ...]] = {}
        self._constants: dict[Symbol, int] = {}
        for name, text in options.defines:
            self._define(name, text)
        for name, text in options.shapes:
            self._note_array(name, *_parse_shape(name, text))
        for name, path in options.inputs:
            array = self.arrays[name] = _load_array(path)
            self._note_array(name, array.shape, dtypes.OF_NUMPY[array.dtype])
        self.variants = self._variants()
        self.kernel = _bound(unbound, self._constants)
        self.launcher = launcher_of(self.kernel)
        constants = self.launcher.constants_to_compile(target)[0]
        self.sizes = {x: n for x, n in self._solved(constants).items() if x not in constants}
        batches = {
            name: shape[: len(shape) - len(self._buffers[name].dims)]
            for name, shape in self._shapes.items()
            if self._buffers[name].is_batched
        }
        self.batch = broadcast_batch(
            batches, [x.name for x in self.signature.buffers if x.role is not BufferRole.INPUT]
        )
        self._check_constants_are_used(unbound)

    def lower(self, launcher: Launcher | None = None) -> tuple[dict[Symbol, int], Build]:
        """Takes the first variant as far as MLIR. Gives its constants and its build."""
        with self.explaining():
            first, launcher = self.variants[:1], launcher or self.launcher
            constants, (build,) = exporting.lower(launcher, self.target, first, self.sizes)
        return constants, build

    @contextlib.contextmanager
    def explaining(self) -> Iterator[None]:
        """Gives advice in the command line's terms."""
        try:
            yield
        except variants.UnboundError as error:
            flags = " ".join(f"-D {name}=..." for name in error.reasons)
            raise BadValueError(
                f"{error.problem}. Pass {flags}, or --shape for an array that has such a dim."
            ) from None

    def _define(self, name: str, text: str) -> None:
        parameter, value = self._parameters.get(name), _parse_value(text)
        if name in self._variables and parameter is None:
            self._wanted[self._variables[name]] = list(map(_parse_dtype, text.split(",")))
        elif parameter is None:
            self._constants[symbolic.symbol(name)] = as_symbol_value(f"-D {name}", value)
        elif variants.selects_variant(parameter):
            self._wanted[name] = value
        elif isinstance(parameter, signature.BufferParameter):
            raise BadValueError(f"`{name}` is an array. Describe it with --shape or --input.")
        else:
            self.scalars[name] = value

    def _note_array(self, name: str, shape: tuple[int, ...], dtype: DType | None) -> None:
        if name not in self._buffers:
            arrays = ", ".join(self._buffers)
            raise BadValueError(f"`{self.name}` has no array `{name}`. Its arrays: {arrays}.")
        if self._shapes.setdefault(name, shape) != shape:
            raise BadValueError(f"`{name}` is given two shapes, {self._shapes[name]} and {shape}")
        declared = self._buffers[name].dtype
        if dtype and isinstance(declared, DTypeVar):
            declared = self._note_dtype(declared, dtype)
        if dtype and isinstance(declared, DType) and dtype.numpy != declared.numpy:
            raise BadValueError(f"`{name}` must have dtype {declared}, but is given {dtype}")

    def _note_dtype(self, variable: DTypeVar, dtype: DType) -> DType:
        """The variable's dtype in the first variant, which is the one that a test case runs.

        The first array that has the variable moves its own dtype to the front of the options.
        """
        options: list[DType] = self._wanted.setdefault(variable, [dtype])
        if variable not in self._from_arrays:
            self._from_arrays.add(variable)
            options.sort(key=lambda option: option.numpy != dtype.numpy)
        return options[0]

    def _variants(self) -> list[variants.Variant]:
        for parameter in self.signature.passed:
            name, declaration = parameter.name, parameter.declaration
            has_value = name in self._wanted or declaration.default is not declaration.empty
            if isinstance(parameter, signature.ConstParameter) and not has_value:
                raise BadValueError(f"`{name}` is a Const with no default. Pass -D {name}=...")
        defaults = dict.fromkeys(self._variables.values(), dtypes.f32)
        return variants.expand(self.signature, defaults | self._wanted)

    def _solved(self, constants: dict[Symbol, int]) -> dict[Symbol, int]:
        context = context_with(constants)
        for name, value in self.scalars.items():
            if isinstance(parameter := self._parameters[name], signature.SymbolParameter):
                flag = f"-D {name}"
                context.bind_value(parameter.symbol, as_symbol_value(flag, value), flag)
        for name, shape in self._shapes.items():
            context.bind_shaped(name, self._buffers[name].type, shape)
        context.finalize()
        return context.values

    def _check_constants_are_used(self, kernel: Kernel) -> None:
        """Refuses a -D that names nothing. Only a trace finds the symbols of the kernel's body."""
        known = variants.declared_symbols(self.signature, variants.Variant({}, {}))
        known.update(*launcher_of(kernel).constants_to_compile(self.target))
        while unknown := self._constants.keys() - known:
            given = {sym: value for sym, value in self._constants.items() if sym in known}
            try:
                launcher = launcher_of(_bound(kernel, given))
                exporting.lower(launcher, self.target, self.variants, self.sizes)
            except variants.UnboundError as error:
                known |= set(map(symbolic.symbol, error.reasons))
            if not unknown & known:
                required = [x.name for x in self.signature.buffers if not x.is_optional]
                others = [x.name for x in self.signature.passed if x.name not in required]
                names = [*map(str, symbolic.by_name(known)), *self._variables, *others]
                raise BadValueError(
                    f"`{self.name}` has no `{symbolic.by_name(unknown)[0]}` for -D to set. It has "
                    f"{', '.join(names) or 'nothing'}."
                )


def _bound(kernel: Kernel, constants: dict[Symbol, int]) -> Kernel:
    return kernel.bind({Expr(x): n for x, n in constants.items()}) if constants else kernel


def _parse_value(text: str) -> Any:
    """A Python literal, a float such as `inf`, a dtype, or else the text itself."""
    for parse in ast.literal_eval, float, _parse_dtype:
        with contextlib.suppress(ValueError, SyntaxError, TypeError):
            return parse(text)
    return text


def _parse_dtype(text: str) -> DType:
    if not isinstance(dtype := vars(lang).get(text), DType):
        raise BadValueError(f"{text!r} is not a dtype, such as f32, bf16 or i32")
    return dtype


def _parse_shape(name: str, text: str) -> tuple[tuple[int, ...], DType | None]:
    if not (match := _SHAPE.fullmatch(text)):
        raise BadValueError(f"--shape {name}={text} must look like 128x64, or 128x64xf16")
    dims = tuple(map(int, re.findall("[0-9]+", match[1])))
    return dims, _parse_dtype(match[2]) if match[2] else None


def _load_array(path: str) -> Array:
    content = read_file(path)
    try:
        array: Array = np.lib.format.read_array(io.BytesIO(content), allow_pickle=False)
    except ValueError as error:
        raise BadValueError(f"{path} is not a .npy file of numbers: {error}") from None
    if (native := array.dtype.newbyteorder("=")) not in dtypes.OF_NUMPY:
        advice = ". Save its real and imaginary parts as two arrays." * (native.kind == "c")
        raise BadValueError(f"{path} has dtype {array.dtype}, which kernels do not support{advice}")
    return np.asarray(array, native, order="C")
