"""What the library's functions share: `out=`, checks of shapes, and operators' names.

`torch.compile` traces those functions, on sizes that may be symbolic. So they build no kernel, and
compare sizes only to refuse them or through `is_statically_true`.
"""

from __future__ import annotations

import copy
import inspect
import math
import operator
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import shark_tk as tk
import shark_tk.lang as tkl
from shark_tk.gen.kernels import launcher_of, name_operator
from shark_tk.interop.torch import is_traced
from shark_tk.native import launches

MISS = launches.MISS
Shape = tuple[int, ...]
Constants = Mapping[Any, int]
TENSOR_CORES = tkl.sym.TENSOR_CORES  # `sized` makes it 1 where products use them, and else 0
Formula = Callable[[Any, Any, Any], Any]
_NO_KEYWORDS: dict[str, Any] = {}


class ShapeError(tk.Error, ValueError):
    """Arrays that a library function cannot take together."""


class DTypeError(tk.Error, TypeError):
    """An array of a dtype that a library function does not take."""


class Operation:
    """A kernel whose last parameters are its outputs, in its functional and its in-place form."""

    def __init__(self, body: Callable[..., None], grid: Sequence[Any]) -> None:
        self.allocating = tk.gen.kernel(*grid)(body)
        self._in_place = tk.gen.thread(*grid)(body)
        forms = self._in_place, self.allocating
        self._outputs = operator.sub(*(len(inspect.signature(x).parameters) for x in forms))

    def sized(self, *blocks: Constants) -> Operation:
        result = copy.copy(self)
        result.allocating = sized(self.allocating, *blocks)
        result._in_place = sized(self._in_place, *blocks)
        return result

    def named(self, name: str) -> Operation:
        named(self.allocating, name)
        named(self._in_place, f"{name}_out")
        self._launchers = launcher_of(self.allocating), launcher_of(self._in_place)
        return self

    def backward(self, *, keep_outputs: bool = False) -> Callable[[Formula], Formula]:
        return lambda formula: self.allocating.register_backward(formula, keep_outputs=keep_outputs)

    def __call__(self, *args: Any, out: Any, shape: Shape) -> Any:
        """`shape` is that of each output. The kernel itself would broadcast into a larger one."""
        if out is None:
            return self.allocating(*args)
        self._in_place(*args, *checked_outputs(out, shape, self._outputs))
        return out

    def repeat(self, args: tuple[Any, ...], out: Any) -> Any:
        """Repeats a call of this operation on such arguments, or gives MISS if there was none.

        That call passed its function's checks, which would cost a small launch as much again.
        """
        if is_traced():
            return MISS
        if out is None:
            return self._launchers[0].repeat(args, _NO_KEYWORDS)
        args += out if type(out) is tuple else (out,)  # unpacking would go through a list
        return MISS if self._launchers[1].repeat(args, _NO_KEYWORDS) is MISS else out


def repeat(kernel: Any, *args: Any) -> Any:
    """`Operation.repeat`, for a kernel whose outputs only the library sees."""
    return MISS if is_traced() else launcher_of(kernel).repeat(args, _NO_KEYWORDS)


def operation(
    name: str, *grid: Any, cpu: Constants | None = None, gpu: Constants | None = None
) -> Callable[[Callable[..., None]], Operation]:
    """Declares an Operation. `name` is as for `named`, and `cpu` and `gpu` are block sizes."""

    def decorate(body: Callable[..., None]) -> Operation:
        result = Operation(body, grid).sized(cpu, gpu or {}) if cpu else Operation(body, grid)
        return result.named(name)

    return decorate


def internal_kernel(
    name: str, *grid: Any, cpu: Constants | None = None, gpu: Constants | None = None
) -> Callable[[Callable[..., None]], Any]:
    """A kernel whose outputs only the library sees. `name` is as for `named`."""

    def decorate(body: Callable[..., None]) -> Any:
        kernel = tk.gen.kernel(*grid)(body)
        return named(sized(kernel, cpu, gpu or {}) if cpu else kernel, name)

    return decorate


def named(kernel: Any, name: str) -> Any:
    """Makes the kernel `torch.ops.shark_tk.<name>`. Every kernel that is launched needs a name.

    Users' `.pt2` files hold these names, and those of backward kernels too. So a name keeps its
    parameters, the meaning of its outputs, and their shapes and dtypes on the inputs that it has
    ever taken. Its body and block sizes may change, and it may take more dtypes or dims. For any
    other change, add a kernel under a new name and keep the old one. Name a kernel last, since
    `bind` gives a new one. tests/gen/stored/operators.txt lists every name with its signature.
    """
    name_operator(kernel, name)
    return kernel


def sized(
    kernel: Any, cpu: Constants, gpu: Constants, tensor_cores: Constants | None = None
) -> Any:
    """Binds block sizes, so that a caller's launch context cannot change one of the same name."""
    kernel = kernel.bind(cpu).bind(gpu, on="gpu")
    if tensor_cores is None:
        return kernel
    return kernel.bind({TENSOR_CORES: 0}).bind({**tensor_cores, TENSOR_CORES: 1}, on="tensor-cores")


def is_statically_true(condition: Any) -> bool:
    """Whether a comparison of sizes holds, for all that PyTorch's graph will be run on."""
    if type(condition) is bool and not is_traced():
        return condition
    from torch.fx.experimental.symbolic_shapes import statically_known_true

    return statically_known_true(condition)


def wait_for_stream() -> None:
    """Must precede a copy in Python, since a queued launch may still be writing the array."""
    if not is_traced() and (stream := tk.Stream.current()):
        stream.sync()


def shape_of(name: str, array: Any, least_rank: int = 0) -> Shape:
    shape = getattr(array, "shape", None)
    if shape is None:
        raise ShapeError(f"`{name}` must be an array, but got {type(array).__name__}")
    if len(shape) < least_rank:
        raise ShapeError(f"`{name}` needs {least_rank} dims or more, but has {tuple(shape)}")
    return tuple(shape)


def require_shape(name: str, array: Any, shape: Shape) -> None:
    if shape_of(name, array) != shape:
        raise ShapeError(f"`{name}` must have shape {shape}, but has {tuple(array.shape)}")


def require_broadcast(name: str, shape: Shape, target: Shape) -> None:
    pairs = zip(shape[::-1], target[::-1], strict=False)
    if len(shape) > len(target) or not all(mine == 1 or mine == other for mine, other in pairs):
        raise ShapeError(f"`{name}` has shape {shape}, which does not broadcast to {target}")


def checked_outputs(out: Any, shape: Shape, count: int = 1) -> tuple[Any, ...]:
    """The arrays of `out`, which is one or a tuple of them. Each must have `shape`."""
    outputs = out if isinstance(out, tuple) else (out,)
    if len(outputs) != count:
        raise ShapeError(f"`out` must be {count} arrays, but got {len(outputs)}")
    for output in outputs:
        require_shape("out", output, shape)
    return outputs


def reshaped_out(out: Any, shape: Shape, view: Shape) -> Any:
    """`out`, which must have `shape`, with some of its dims split. None stays None."""
    if out is None:
        return None
    (out,) = checked_outputs(out, shape)
    if isinstance(out, tk.Array) and not out.is_contiguous():  # its `reshape` would copy
        raise ShapeError("for this call, a `tk.Array` must be contiguous to be `out`")
    return out.reshape(view)


def as_matrix(tensor: Any) -> Any:
    """A tensor with its leading dims as one, for a gradient that sums over them."""
    if tensor is None or tensor.ndim == 2:
        return tensor
    return tensor.reshape(math.prod(tensor.shape[:-1]), tensor.shape[-1])


def needs_gradient(tensor: Any) -> bool:
    return tensor is not None and tensor.requires_grad


def upcast(tile: Any, *others: Any) -> Any:
    """The tile in f32, or in f64 if it or one of the other tiles or buffers is.

    Narrow floats compute in f32, and round once as they are stored.
    """
    if tile.dtype not in (tkl.f16, tkl.bf16, tkl.f32, tkl.f64):
        raise DTypeError(f"this function takes floats of 16 bits or more, but got {tile.dtype}")
    is_f64 = any(x.dtype is tkl.f64 for x in (tile, *others))
    return tkl.to_dtype(tile, tkl.f64 if is_f64 else tkl.f32)


def is_contiguous(array: Any) -> bool:
    if hasattr(array, "is_contiguous"):
        return bool(array.is_contiguous())
    return bool(hasattr(array, "flags") and array.flags.c_contiguous)
