"""The kernel objects that users hold. Each is a thin public face on a `Launcher`."""

from __future__ import annotations

import functools
import os
import sys
import weakref
from collections.abc import Callable, Mapping
from typing import TYPE_CHECKING, Any, TypeVar, cast

from shark_tk.errors import BadTypeError
from shark_tk.interop.jax import has_tracer
from shark_tk.interop.torch import is_traced, load_routing
from shark_tk.ir.core import Program
from shark_tk.jit.autotuning import TunedLauncher
from shark_tk.jit.definition import Definition, ProgramSource
from shark_tk.jit.launcher import Formula, Launcher
from shark_tk.lang.signature import Signature
from shark_tk.lang.symbols import Expr
from shark_tk.native.launches import MISS

if TYPE_CHECKING:
    from shark_tk.export.loading import LoadedLauncher

_Function = TypeVar("_Function", bound=Callable[..., Any])
_ALIVE: weakref.WeakKeyDictionary[Launcher, None] = weakref.WeakKeyDictionary()  # oldest first


# Operators' names can digest the names of these three classes, which must therefore not change.
class Kernel:
    """What `tk.gen.thread` and `tk.gen.kernel` return. It compiles when it is first called.

    Example:
        >>> N = tkl.sym.N
        >>> @tk.gen.kernel(1)
        ... def double(x: tkl.InputBuffer[N, tkl.f32], y: tkl.OutputBuffer[N, tkl.f32]):
        ...     y[:] = 2 * x[:]
        >>> double(np.ones(2, np.float32))
        array([2., 2.], dtype=float32)
    """

    def __init__(self, launcher: Launcher) -> None:
        self._launcher = launcher
        if function := launcher.definition.function:
            functools.update_wrapper(self, function, updated=())
        self.__signature__ = launcher.signature.call_signature
        _ALIVE[launcher] = None

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        """Launches the kernel. A `tk.gen.kernel` returns its output, or a tuple of several."""
        if is_traced():
            from shark_tk.interop.torch import dynamo

            return dynamo.call(self._launcher, args, kwargs)
        if (result := self._launcher.repeat(args, kwargs)) is not MISS:
            return result
        if "jax" in sys.modules and has_tracer(args, kwargs):
            from shark_tk.interop.jax import transforms

            return transforms.launch(self._launcher, args, kwargs)
        if sys.modules.get("torch.compiler") is None:
            return self._launcher.launch(args, kwargs)
        return load_routing().launch(self._launcher, args, kwargs)

    @property
    def __name__(self) -> str:
        return self._launcher.name

    @__name__.setter
    def __name__(self, name: str) -> None:
        self._launcher.name = name

    def __repr__(self) -> str:
        return f"<kernel {self.__name__} on {self._launcher.signature.grid}>"

    def __deepcopy__(self, memo: object) -> Kernel:
        return self  # as for a function, so that a model that holds a kernel can be copied

    def __copy__(self) -> Kernel:
        return self

    def __setstate__(self, state: dict[str, Any]) -> None:
        """Only release 0.1's pickles call this. See `gen.pickling` for today's."""
        self._launcher.backward = state["_backward"]

    def bind(self, constants: Mapping[Any, Any], *, on: str | None = None) -> Kernel:
        """A new kernel with these constants, which override the context's and the decorator's.

        Args:
            constants: A value for each of some symbols, and a dtype for each of some DTypeVars.
            on: The targets that they hold for: "cpu", "gpu", a kind such as "cuda", one target
                such as "cuda:sm_90", or "tensor-cores" for those that use them. By default, all.

        Example:
            >>> N = tkl.sym.N
            >>> @tk.gen.kernel(1)
            ... def count(y: tkl.OutputBuffer[N, tkl.i64]):
            ...     y[:] = tkl.arange(N)
            >>> count.bind({N: 3}).bind({N: 256}, on="gpu")()
            array([0, 1, 2])
        """
        if is_traced():
            from shark_tk.interop.torch import dynamo

            bound = dynamo.TracedKernel(type(self), self._launcher).bind(constants, on=on)
            return cast(Kernel, bound)
        return type(self)(self._launcher.bind(constants, on))

    def register_backward(self, function: _Function, *, keep_outputs: bool = True) -> _Function:
        """Gives the kernel a gradient in PyTorch and JAX, in place of the derived one.

        Args:
            function: `function(inputs, outputs, grads)` takes three tuples, and returns a gradient
                or None for each input.
            keep_outputs: If False, each output is None there. That saves memory, and lets the
                caller change outputs in place.

        Returns:
            `function`, so that this can decorate it.

        Example:
            >>> import torch
            >>> N = tkl.sym.N
            >>> @tk.gen.kernel(1)
            ... def double(x: tkl.InputBuffer[N, tkl.f32], y: tkl.OutputBuffer[N, tkl.f32]):
            ...     y[:] = 2 * x[:]
            >>> @double.register_backward
            ... def backward(inputs, outputs, grads):
            ...     return [double(grads[0])]
            >>> x = torch.ones(2, requires_grad=True)
            >>> torch.autograd.grad(double(x).sum(), x)
            (tensor([2., 2.]),)
        """
        if not callable(function):
            raise BadTypeError(f"a backward must be a function, but got {function!r}")
        if mutated := self._launcher.signature.mutated:
            raise BadTypeError(
                f"`{self.__name__}` writes to its argument `{mutated[0].name}`, so it cannot have "
                "a backward. Declare it with @tk.gen.kernel, and write only to OutputBuffers."
            )
        self._launcher.backward.own = Formula(function, bool(keep_outputs))
        return function

    def torch_op(self, /, *args: Any, **kwargs: Any) -> tuple[Any, tuple[Any, ...]]:
        """The PyTorch operator and its arguments for a call, as `torch.library.opcheck` takes them.

        Args:
            *args: The kernel's positional arguments. Every array must be a tensor.
            **kwargs: Its keyword arguments.

        Example:
            >>> import torch
            >>> N = tkl.sym.N
            >>> @tk.gen.kernel(1)
            ... def double(x: tkl.InputBuffer[N, tkl.f32], y: tkl.OutputBuffer[N, tkl.f32]):
            ...     y[:] = 2 * x[:]
            >>> operator, arguments = double.torch_op(torch.ones(2))
            >>> operator(*arguments)
            tensor([2., 2.])
        """
        from shark_tk.interop.torch.operators import operator_call

        return operator_call(self._launcher, args, kwargs)

    def export(
        self,
        path: str | os.PathLike[str],
        target: str | None = None,
        *,
        variants: Mapping[Any, Any] | None = None,
    ) -> None:
        """Writes a `.vmfb` that `tk.load` opens, with no compiler.

        Args:
            path: The file to write.
            target: What to compile for, such as "cuda:sm_90". By default, the target of the
                current device.
            variants: A value, or a list of them, for each DTypeVar and for each Const's name. An
                optional array's name takes True if it is always passed, or None if it never is.

        Example:
            >>> N = tkl.sym.N
            >>> @tk.gen.kernel(N)
            ... def double(x: tkl.InputBuffer[N, tkl.f32], y: tkl.OutputBuffer[N, tkl.f32]):
            ...     i = tkl.program_id(0)
            ...     y[i] = 2 * x[i]
            >>> double.export("double.vmfb", "cpu:x86-64-v3")
            >>> import os
            >>> os.path.isfile("double.vmfb")
            True
        """
        from shark_tk.export.exporting import export_kernel

        export_kernel(self._launcher, path, target, variants)


class TunedKernel(Kernel):
    """What `tk.autotune` returns."""

    _launcher: TunedLauncher

    @property
    def best_config(self) -> dict[Expr, int] | None:
        """The candidate that was chosen for the latest new shape, or None before any launch."""
        return self._launcher.best_config

    @best_config.setter
    def best_config(self, config: dict[Expr, int] | None) -> None:
        self._launcher.best_config = config


class LoadedKernel(Kernel):
    """What `tk.load` returns."""

    _launcher: LoadedLauncher

    def __repr__(self) -> str:
        definition = self._launcher.definition
        return f"<kernel {self.__name__} for {definition.needs.name}, from {definition.origin}>"


def launcher_of(kernel: Kernel) -> Launcher:
    """The only way in for the rest of the package, which never reads a kernel's private members."""
    return kernel._launcher


def kernel_from_ir(signature: Signature, body: Program | ProgramSource) -> Kernel:
    """A kernel whose body is tile IR, such as a pass makes from another kernel's.

    It works as any other, but cannot be pickled, and the debugger has no Python to step through.
    """
    return Kernel(Launcher(Definition.of_ir(signature, body)))


def load(path: str | os.PathLike[str]) -> Kernel:
    """Opens a file from `kernel.export`, as a kernel that needs no compiler.

    Args:
        path: The file. It holds machine code, so load only one that you trust.

    Example:
        >>> N = tkl.sym.N
        >>> @tk.gen.kernel(N)
        ... def double(x: tkl.InputBuffer[N, tkl.f32], y: tkl.OutputBuffer[N, tkl.f32]):
        ...     i = tkl.program_id(0)
        ...     y[i] = 2 * x[i]
        >>> double.export("double.vmfb")
        >>> loaded = tk.load("double.vmfb")
        >>> with tk.gen.LaunchContext(device="cpu"):
        ...     loaded(np.ones(2, np.float32))
        array([2., 2.], dtype=float32)
    """
    from shark_tk.export.loading import load_launcher

    return LoadedKernel(load_launcher(path))


def name_operator(kernel: Kernel, name: str) -> None:
    """Gives the kernel's operator a fixed name, in place of a digest of its code."""
    launcher_of(kernel).operator_name = name


def register_operators() -> None:
    """Defines the PyTorch operator of every kernel that exists, as `torch.export.load` needs.

    Example:
        >>> import torch
        >>> tk.gen.register_operators()
        >>> hasattr(torch.ops.shark_tk, "softmax")
        True
    """
    from shark_tk.interop.torch.operators import define_aliases, operator_of

    for reference in _ALIVE.keyrefs():
        if (launcher := reference()) is not None:
            define_aliases(operator_of(launcher))
